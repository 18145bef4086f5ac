//! Runs a pipeline for each target, passes signals on to all of them, and answers to systemd.

mod manager;
mod privileges;

use crossbeam_channel::{Receiver, bounded, never, select};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};

use self::manager::Manager;
pub use self::privileges::shed_privileges;
use crate::pipeline::{Order, Outcome, Pipeline};
use crate::settings::{Settings, WrongCall};

/// The signals that we have been sent.
pub struct Signals(signal_hook::iterator::Signals);

impl Signals {
    /// Starts catching signals. Do it early: SIGUSR1 kills by default.
    pub fn catch() -> std::io::Result<Self> {
        // With SIGXFSZ caught, a file size limit is an error like a full disk.
        signal_hook::iterator::Signals::new([SIGUSR1, SIGHUP, SIGINT, SIGTERM, SIGXFSZ]).map(Self)
    }

    fn into_channel(mut self) -> std::io::Result<Receiver<i32>> {
        let (sender, receiver) = bounded(4);
        let forward = move || self.0.forever().try_for_each(|signal| sender.send(signal));
        std::thread::Builder::new().name("signals".into()).spawn(forward)?;
        Ok(receiver)
    }
}

/// Reports a target that cannot start, and gives its exit status. Only a wrong call stops the others too.
pub fn give_up(name: Option<String>, error: anyhow::Error) -> anyhow::Result<u8> {
    match name {
        None => Err(error),
        Some(name) if error.is::<WrongCall>() => Err(error.context(name)),
        Some(name) => {
            log::error!("{name}: {error:#}");
            Ok(1)
        }
    }
}

/// Records or converts each of `targets` until all have ended, and gives the exit status.
pub fn run(targets: Vec<Settings>, signals: Signals) -> anyhow::Result<u8> {
    let signals = signals.into_channel()?;
    let (running, all_ended) = bounded(0);
    let (mut pipelines, mut status) = (Vec::new(), 0);
    for settings in targets {
        let name = settings.name.clone();
        match Pipeline::start(settings, running.clone()) {
            Ok(pipeline) => pipelines.push(pipeline),
            Err(error) => status = give_up(name, error)?,
        }
    }
    drop(running);

    let mut manager = Manager::find();
    let (mut reloaded, mut was_stopped) = (never(), false);
    loop {
        let due = manager.as_ref().map_or_else(never, Manager::due);
        select! {
            recv(signals) -> signal => match signal {
                Ok(signal @ (SIGUSR1 | SIGHUP)) => {
                    let (token, rolled) = bounded(0);
                    let is_reload = signal == SIGHUP && manager.as_ref().is_some_and(Manager::begin_reload);
                    let roll = || Order::Roll(is_reload.then(|| token.clone()));
                    pipelines.iter().for_each(|pipeline| pipeline.order(roll()));
                    if is_reload {
                        reloaded = rolled;
                    }
                }
                Ok(signal @ (SIGINT | SIGTERM)) => {
                    was_stopped = true;
                    manager.iter_mut().for_each(Manager::begin_stop);
                    let stop = || Order::Stop { interrupted: signal == SIGINT };
                    pipelines.iter().for_each(|pipeline| pipeline.order(stop()));
                }
                _ => {}
            },
            recv(reloaded) -> _ => {
                reloaded = never();
                manager.iter().for_each(Manager::end_reload);
            }
            recv(due) -> _ => manager.iter_mut().for_each(|manager| manager.report(&pipelines)),
            recv(all_ended) -> _ => break,
        }
    }

    // A target that was stripped, idle or never started is no failure of a unit that was told to stop.
    let needs_profile = !(was_stopped && manager.is_some());
    for pipeline in pipelines {
        status = status.max(match pipeline.finish()? {
            Outcome::Done => 0,
            Outcome::NoProfile => needs_profile.into(),
            Outcome::Failed => 1,
            Outcome::CommandFailed(status) => status,
        });
    }
    Ok(status)
}
