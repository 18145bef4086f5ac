//! The man page and the shell completions, made from the definition of the command line.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::cli::{Cli, Generated};

/// The text of `what`.
pub fn generate(what: Generated) -> io::Result<Vec<u8>> {
    let (mut command, mut text) = (Cli::command(), Vec::new());
    let shell = match what {
        Generated::Man => return man_page(command, &mut text).map(|()| text),
        Generated::Bash => Shell::Bash,
        Generated::Zsh => Shell::Zsh,
        Generated::Fish => Shell::Fish,
    };
    clap_complete::generate(shell, &mut command, env!("CARGO_PKG_NAME"), &mut text);
    // For Bash, clap_complete 4.6 spells the hyphen of our name in two ways, and no task's options would complete.
    Ok(String::from_utf8_lossy(&text).replace("afdo__subcmd__live", "afdo__live").into())
}

/// One page with every task in it, since a package then has only one to install.
fn man_page(command: clap::Command, out: &mut dyn Write) -> io::Result<()> {
    let mut command = command.disable_help_subcommand(true).disable_colored_help(true);
    command.build();
    let man = Man::new(command.clone()).manual("User Commands");
    man.render_title(out)?;
    man.render_name_section(out)?;
    let usage = command.render_usage().to_string();
    let calls: Vec<_> = usage.trim_start_matches("Usage:").lines().map(str::trim).collect();
    verbatim("SYNOPSIS", &calls.join("\n"), out)?;
    man.render_options_section(out)?;
    for task in command.get_subcommands() {
        let mut page = Vec::new();
        Man::new(task.clone()).render_options_section(&mut page)?;
        let about = task.get_about().map(ToString::to_string).unwrap_or_default();
        let usage = task.clone().render_usage().to_string();
        let introduction = format!("{}\n\n{about}", usage.trim_start_matches("Usage: "));
        verbatim(&format!("THE {} TASK", task.get_name().to_uppercase()), &introduction, out)?;
        out.write_all(String::from_utf8_lossy(&page).replace("\n.SH ", "\n.SS ").as_bytes())?;
    }
    let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    verbatim("EXAMPLES", examples.trim_start_matches("Examples:\n"), out)
}

fn verbatim(heading: &str, text: &str, out: &mut dyn Write) -> io::Result<()> {
    let mut roff = Roff::new();
    roff.control("SH", [heading]).control("nf", []).text([roman(text)]).control("fi", []);
    out.write_all(roff.to_roff().as_bytes())
}
