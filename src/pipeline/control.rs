//! Decides when to roll and when to stop. One roll is in flight at a time, and further requests merge into one.

use std::time::Duration;

use crossbeam_channel::{Receiver, after, bounded, never, select, tick};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXFSZ};

use super::terminal::Display;
use crate::output::summary::Summary;
use crate::source::feed::{Remote, Request};

/// The signals that we have been sent.
pub struct Signals(Receiver<i32>);

impl Signals {
    /// Starts catching signals. Do it early: SIGUSR1 kills by default.
    pub fn catch() -> std::io::Result<Self> {
        // With SIGXFSZ caught, a file size limit is an error like a full disk.
        let mut caught = signal_hook::iterator::Signals::new([SIGUSR1, SIGHUP, SIGINT, SIGTERM, SIGXFSZ])?;
        let (sender, receiver) = bounded(4);
        super::spawn("signals", move || caught.forever().try_for_each(|signal| sender.send(signal)))?;
        Ok(Self(receiver))
    }
}

/// Runs until the roller has ended, and gives its last summary.
pub fn run(
    source: &Remote,
    signals: Signals,
    summaries: &Receiver<Summary>,
    (interval, duration): (Duration, Option<Duration>),
    display: &Display,
) -> Option<Summary> {
    let (interval, deadline, redraw) = (tick(interval), duration.map_or_else(never, after), display.ticks());
    let (mut in_flight, mut wanted, mut last) = (false, false, None);
    loop {
        select! {
            recv(signals.0) -> signal => match signal {
                Ok(SIGUSR1 | SIGHUP) => wanted = true,
                Ok(signal @ (SIGINT | SIGTERM)) => source.ask(Request::Stop { interrupted: signal == SIGINT }),
                _ => {}
            },
            recv(interval) -> _ => wanted = true,
            recv(deadline) -> _ => source.ask(Request::Stop { interrupted: false }),
            recv(redraw) -> _ => display.redraw(last.as_ref()),
            recv(summaries) -> summary => {
                let Ok(summary) = summary else { return last };
                display.rolled(&summary, last.as_ref());
                (in_flight, last) = (false, Some(summary));
            }
        }
        if wanted && !in_flight {
            source.ask(Request::Roll);
            (in_flight, wanted) = (true, false);
        }
    }
}
