//! The loop of a live recording: sweep the rings, follow the target, and answer requests.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

use super::Target;
use super::attach::Attached;
use super::cgroup::Followed;
use super::feed::{Feed, Request};
use super::launch::Launched;
use super::machine::Machine;
use super::plan::{self, Density, Plan, Rate, Sampling};
use super::sampler::{self, Sampler};
use super::traces::Traces;
use crate::ingest::chunk::{Description, Input};
use crate::process::provenance::Provenance;

/// The longest that records stay in a ring. Tracing learns of busy threads from their samples, so it needs them sooner.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL_TRACING: Duration = Duration::from_millis(50);
const SWEEP_INTERVAL_TRACING_A_COMMAND: Duration = Duration::from_millis(5);

/// The longest that samples are kept from the next stage, since waking it takes a CPU from the target.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

/// How long after its timestamp a record may reach its ring, if its CPU is taken away in between.
const SLACK: Duration = Duration::from_millis(10);

/// How often to look for events whose threads have all ended.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// How long a command has to end by itself after Ctrl-C, and then after our SIGTERM.
const GRACE_AFTER_INTERRUPT: Duration = Duration::from_millis(500);
const GRACE_AFTER_TERMINATE: Duration = Duration::from_secs(5);

/// The target, once it is being sampled.
enum Watched {
    Attached(Attached),
    Followed(Followed),
    Launched(Launched),
}

impl Watched {
    /// What becomes readable when the target changes.
    fn handles(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Attached(attached) => attached.handles().collect(),
            Self::Followed(followed) => vec![followed.handle()],
            Self::Launched(launched) => vec![launched.handle()],
        }
    }
}

struct Recorder<'a> {
    sampler: Sampler,
    traces: Option<Traces>,
    watched: Watched,
    feed: &'a mut Feed,
    upkeep: Instant,
}

/// Why recording paused.
enum Turn {
    /// The target has ended, a command with this status.
    Over(u8),
    Stop {
        interrupted: bool,
    },
    Timeout,
}

pub fn record(target: &Target, sampling: &Sampling, feed: &mut Feed) -> anyhow::Result<Option<u8>> {
    let machine = Machine::read();
    let plan = sampler::choose(plan::plans(&machine, sampling)?, sampling, &machine)?;
    let launched = matches!(target, Target::Command(..));
    let mut traces = Traces::start(&plan, sampling, launched, feed);
    let density = Density { launched, tracing: traces.is_some() };
    let mut sampler = Sampler::new(&plan, sampling, density, &machine)?;
    traces.iter_mut().for_each(|traces| traces.declare(&mut sampler.events));
    let provenance = Provenance { live: true, ..Provenance::default() };
    feed.send(Input::Description(Description { events: sampler.events.list().to_vec(), provenance }));
    if matches!(sampling.rate, Some(Rate::Frequency(hertz)) if hertz > machine.max_rate) {
        feed.warn(format!(
            "the rate was lowered to {} Hz, which is kernel.perf_event_max_sample_rate",
            machine.max_rate
        ));
    }
    let watched = match target {
        Target::Processes(pids) => Watched::Attached(Attached::start(pids, &mut sampler, feed)?),
        Target::Group(group) => Watched::Followed(Followed::start(group, &mut sampler, feed)?),
        Target::Command(words, inheritance) => {
            Watched::Launched(Launched::start(words, *inheritance, &mut sampler)?)
        }
    };
    announce(&plan, sampling, density, &machine);
    feed.progress.is_ready.store(true, Ordering::Release);

    let mut recorder = Recorder { sampler, traces, watched, feed, upkeep: Instant::now() };
    let status = match recorder.run(None) {
        Turn::Over(status) => status,
        Turn::Stop { interrupted } => recorder.end_command(interrupted),
        Turn::Timeout => 0,
    };
    let Recorder { sampler, traces, .. } = recorder;
    if let Some(traces) = traces {
        traces.sweep(feed);
        traces.report(feed);
    }
    sampler.finish(feed);
    feed.send(Input::End);
    Ok((status != 0).then_some(status))
}

impl Recorder<'_> {
    fn run(&mut self, timeout: Option<Duration>) -> Turn {
        let started = Instant::now();
        let (mut last_news, mut last_flush) = (started, started);
        let interval = match (&self.traces, &self.watched) {
            (None, _) => SWEEP_INTERVAL,
            (Some(_), Watched::Launched(_)) => SWEEP_INTERVAL_TRACING_A_COMMAND,
            (Some(_), _) => SWEEP_INTERVAL_TRACING,
        };
        while timeout.is_none_or(|timeout| started.elapsed() < timeout) {
            // Early sweeps come sooner, so that a short command is still there when its residency is read.
            let interval = (started.elapsed() / 4).clamp(SLACK / 2, interval);
            self.feed.wait(self.sampler.rings().chain(self.watched.handles()), interval);
            let request = self.feed.request();
            // Read before the sweep, so that an idle ring cannot hold up the others.
            let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
            self.sampler.sweep(self.feed, |pid, tid| {
                self.traces.iter_mut().for_each(|traces| traces.notice(pid, tid))
            });
            self.traces.iter().for_each(|traces| traces.sweep(self.feed));
            self.feed.settle(now.saturating_sub(SLACK).as_nanos() as u64);
            if self.feed.take_news() {
                last_news = Instant::now();
            }
            // A process that has just started or mapped a file may soon be gone, and its files with it.
            let hold = (last_news.elapsed() / 2).min(LONGEST_HOLD);
            match request {
                Some(Request::Roll) => {
                    self.traces.iter().for_each(|traces| traces.report(self.feed));
                    self.feed.roll();
                }
                Some(Request::Stop { interrupted }) => return Turn::Stop { interrupted },
                None if last_flush.elapsed() < hold => {}
                None => {
                    self.feed.flush_if_idle();
                    last_flush = Instant::now();
                }
            }
            if let Some(status) = self.target_status() {
                return Turn::Over(status);
            }
        }
        Turn::Timeout
    }

    fn target_status(&mut self) -> Option<u8> {
        let is_time = self.upkeep.elapsed() >= UPKEEP_INTERVAL;
        if is_time {
            self.upkeep = Instant::now();
        }
        match &mut self.watched {
            Watched::Attached(attached) => {
                attached.is_over(&mut self.sampler, self.feed, is_time).then_some(0)
            }
            Watched::Followed(followed) => {
                followed.follow(&mut self.sampler, self.feed, is_time);
                None
            }
            Watched::Launched(launched) => launched.status(),
        }
    }

    /// A launched command ends with us, as under `perf record`. That is no failure of its own.
    fn end_command(&mut self, interrupted: bool) -> u8 {
        let grace = if interrupted { GRACE_AFTER_INTERRUPT } else { Duration::ZERO };
        if matches!(self.watched, Watched::Launched(_))
            && !matches!(self.run(Some(grace)), Turn::Over(_))
            && let Watched::Launched(launched) = &self.watched
        {
            launched.terminate();
            if !matches!(self.run(Some(GRACE_AFTER_TERMINATE)), Turn::Over(_)) {
                self.feed.warn("the command has been sent SIGTERM, and is still running".into());
            }
        }
        0
    }
}

/// Says what is being sampled, and what that means for the profile.
fn announce(plan: &Plan, sampling: &Sampling, density: Density, machine: &Machine) {
    let describe = |counter: &plan::Counter| match plan::rate(counter, sampling, density, machine) {
        Rate::Period(period) if counter.is_timer() => {
            format!("{} at {:.0} Hz", counter.name, 1e9 / period as f64)
        }
        Rate::Period(period) => format!("{} once in {period}", counter.name),
        Rate::Frequency(hertz) => format!("{} at {hertz} Hz", counter.name),
    };
    let mut events: Vec<_> = plan.counters.iter().map(describe).collect();
    events.dedup();
    let traced = "software branch traces, which pause threads briefly, give nearly exact execution counts";
    log::info!("recording {}: {}", events.join(", "), if density.tracing { traced } else { plan.meaning });
}
