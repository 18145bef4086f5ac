//! The `afdo-live` program: picks what to do, and turns the outcome into an exit status.

use std::process::ExitCode;

use afdo_live::cli::{Cli, MergeArgs, Task};
use afdo_live::log_output;
use afdo_live::pipeline::{self, Signals};
use afdo_live::settings::{self, Settings, WrongCall};
use afdo_live::source::Inheritance;
use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

fn main() -> ExitCode {
    let mut cli = Cli::parse();
    log_output::start(cli.output.quiet);
    let status = match cli.task.take() {
        None => record(cli),
        Some(Task::Merge(args)) => merge(*args),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        log::error!("{error:#}");
        if error.is::<WrongCall>() { 2 } else { 1 }
    }))
}

fn merge(args: MergeArgs) -> anyhow::Result<u8> {
    log_output::start(args.output.quiet);
    afdo_live::merge::run(settings::of_merge(args)?)
}

fn record(cli: Cli) -> anyhow::Result<u8> {
    let inheritance = Inheritance::note()?;
    let signals = Signals::catch()?;
    // Each thread of a target takes a descriptor for each CPU.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    pipeline::run(Settings::new(cli, inheritance)?, signals)
}
