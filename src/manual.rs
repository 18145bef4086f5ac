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
    let man = Man::new(command.clone());
    man.render_title(out)?;
    man.render_name_section(out)?;
    section("SYNOPSIS", &usage(&command), out)?;
    man.render_options_section(out)?;
    for task in command.get_subcommands() {
        let mut page = Vec::new();
        Man::new(task.clone()).render_options_section(&mut page)?;
        let about = task.get_about().map(ToString::to_string).unwrap_or_default();
        let heading = format!("THE {} TASK", task.get_name().to_uppercase());
        section(&heading, &format!("{}\n{about}", usage(task)), out)?;
        out.write_all(String::from_utf8_lossy(&page).replace("\n.SH ", "\n.SS ").as_bytes())?;
    }
    let examples = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let examples = roman(examples.trim_start_matches("Examples:\n"));
    Roff::new().control("SH", ["EXAMPLES"]).control("nf", []).text([examples]).to_writer(out)
}

/// The ways to call `command`, with spaces at which a long one can be wrapped.
fn usage(command: &clap::Command) -> String {
    command.clone().render_usage().to_string().trim_start_matches("Usage:").replace('|', " | ")
}

/// A section with a paragraph for each line of `text`.
fn section(heading: &str, text: &str, out: &mut dyn Write) -> io::Result<()> {
    let mut roff = Roff::new();
    roff.control("SH", [heading]);
    for line in text.lines() {
        roff.control("PP", []).text([roman(line.trim())]);
    }
    roff.to_writer(out)
}
