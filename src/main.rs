//! The `afdo-live` program: picks what to do, and turns the outcome into an exit status.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use afdo_live::binary::search::Search;
use afdo_live::cli::{Cli, DoctorArgs, MergeArgs, ReportArgs, Task};
use afdo_live::report::Report;
use afdo_live::service::{self, Signals};
use afdo_live::settings::{self, Settings, WrongCall};
use afdo_live::source::Inheritance;
use afdo_live::{config, doctor, log_output, manual, merge, pipeline};
use anyhow::Context;
use clap::Parser;

fn main() -> ExitCode {
    let mut cli = Cli::parse();
    log_output::start(cli.output.quiet);
    let status = match cli.task.take() {
        None => record(cli),
        Some(Task::Merge(args)) => merge(*args),
        Some(Task::Doctor(args)) => doctor(args),
        Some(Task::Report(args)) => report(&args),
        Some(Task::Generate { what }) => {
            manual::generate(what).map_err(Into::into).and_then(|text| print(&text))
        }
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        log::error!("{error:#}");
        if error.is::<WrongCall>() { 2 } else { 1 }
    }))
}

fn merge(args: MergeArgs) -> anyhow::Result<u8> {
    log_output::start(args.output.quiet);
    let settings = settings::of_merge(args)?;
    let out = settings.folder.path.clone();
    Ok(if pipeline::conclude(&merge::run(settings)?, &out) { 0 } else { 1 })
}

fn doctor(args: DoctorArgs) -> anyhow::Result<u8> {
    let search = Search { debug_dirs: args.debug_dir, debuginfod: args.debuginfod };
    let (findings, can_profile) = doctor::examine(args.binary.as_deref(), &search);
    print(findings.as_bytes()).map(|_| if can_profile { 0 } else { 1 })
}

fn report(args: &ReportArgs) -> anyhow::Result<u8> {
    let report = Report::read(&args.folder)?;
    if let Some(page) = &args.html {
        std::fs::write(page, report.html()).with_context(|| format!("cannot write {}", page.display()))?;
    }
    print(report.text(args.all).as_bytes())
}

/// A reader that has seen enough, such as `head`, is no failure.
fn print(text: &[u8]) -> anyhow::Result<u8> {
    match std::io::stdout().write_all(text) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error).context("cannot print"),
        _ => Ok(0),
    }
}

fn record(cli: Cli) -> anyhow::Result<u8> {
    let inheritance = Inheritance::take_over()?;
    let signals = Signals::catch()?;
    let targets = match &cli.input.config {
        Some(path) => config::targets(path, &Vec::from_iter(std::env::args_os())).map_err(WrongCall)?,
        None => vec![(None, cli)],
    };
    log_output::start(targets.iter().all(|(_, cli)| cli.output.quiet));
    // A launched command must get all that we were given.
    if targets.iter().all(|(_, cli)| cli.input.command.is_empty()) {
        service::shed_privileges()?;
    }
    let (mut usable, mut status) = (Vec::new(), 0);
    for (name, cli) in targets {
        match Settings::new(name.clone(), cli, inheritance) {
            Ok(settings) => usable.push(settings),
            Err(error) => status = service::give_up(name, error)?,
        }
    }
    Ok(service::run(usable, signals)?.max(status))
}
