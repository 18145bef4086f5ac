//! Decides when to roll and when to stop. One roll is in flight at a time, and further requests merge into one.

use std::convert::Infallible;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, after, never, select, tick};

use super::terminal::Display;
use crate::output::summary::Summary;
use crate::source::feed::{Remote, Request};

/// Sends nothing. Its receiver learns that something is over when the last copy is dropped.
pub type Token = Sender<Infallible>;

/// What a pipeline can be told.
pub enum Order {
    /// Publish all that has been counted, then drop the token, unless a later one has taken its place.
    Roll(Option<Token>),
    /// Publish, and end.
    Stop {
        /// Whether SIGINT asked for it.
        interrupted: bool,
    },
}

/// Runs until the roller has ended, and gives its last summary.
pub fn run(
    source: &Remote,
    mut orders: Receiver<Order>,
    summaries: &Receiver<Summary>,
    (interval, duration): (Duration, Option<Duration>),
    display: &Display,
) -> Option<Summary> {
    let (interval, deadline, redraw) = (tick(interval), duration.map_or_else(never, after), display.ticks());
    // Each is a roll, for which somebody may be waiting.
    let (mut in_flight, mut wanted) = (None, None::<Option<Token>>);
    let mut last = None;
    loop {
        select! {
            recv(orders) -> order => match order {
                Ok(Order::Roll(token)) => wanted = Some(token.or(wanted.flatten())),
                Ok(Order::Stop { interrupted }) => source.ask(Request::Stop { interrupted }),
                Err(_) => orders = never(),
            },
            recv(interval) -> _ => wanted = Some(wanted.flatten()),
            recv(deadline) -> _ => source.ask(Request::Stop { interrupted: false }),
            recv(redraw) -> _ => display.redraw(last.as_ref()),
            recv(summaries) -> summary => {
                let Ok(summary) = summary else { return last };
                display.rolled(&summary, last.as_ref());
                (in_flight, last) = (None, Some(summary));
            }
        }
        if wanted.is_some() && in_flight.is_none() {
            source.ask(Request::Roll);
            in_flight = wanted.take();
        }
    }
}
