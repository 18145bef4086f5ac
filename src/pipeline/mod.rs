//! The threads, and the bounded channels between them.
//!
//! ```text
//! control --Request--> source --Message--> ingest --Job--> roller --Summary--> control
//!                         ^---spare chunks---'
//! ```
//!
//! The end is a last roll, which follows from the source's channel closing.

mod control;
mod stages;
mod terminal;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Sender, bounded, unbounded};

pub use self::control::{Order, Token};
pub use self::terminal::conclude;
use crate::aging::Bounds;
use crate::log_output::label_thread;
use crate::output::folder::Folder;
use crate::output::publish::Publisher;
use crate::pulse::Pulse;
use crate::settings::Settings;
use crate::source::Source;
use crate::source::feed::{Feed, Progress, Report};

/// Chunks in flight. A file needs only enough to keep both threads busy, and few stay in the cache; a
/// live source needs enough to ride out a slow moment.
const CHUNKS_FROM_FILES: usize = 16;
const CHUNKS_LIVE: usize = 64;

/// The most threads that read debug information. More would take cores from a watched program.
const SYMBOLISERS: usize = 4;

/// How far a pipeline has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Phase {
    Starting,
    Running,
    Ended,
}

/// How a pipeline has ended.
#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// With a usable profile.
    Done,
    /// With no fault of ours, but the samples or the binaries make no profile.
    NoProfile,
    /// It could not record, or could not write.
    Failed,
    /// A launched command has failed, with this status.
    CommandFailed(u8),
}

/// The recording or conversion of one target, on threads of its own.
pub struct Pipeline {
    label: String,
    orders: Sender<Order>,
    progress: Arc<Progress>,
    /// Those of ingest and the roller.
    pulses: [Arc<Pulse>; 2],
    last_roll: Arc<Mutex<String>>,
    control: JoinHandle<anyhow::Result<Outcome>>,
}

impl Pipeline {
    /// Starts what `settings` say. `running` is dropped when that has ended.
    pub fn start(settings: Settings, running: Token) -> anyhow::Result<Self> {
        let Settings { name, source, ingest, publish, folder, resume, interval, duration } = settings;
        let label = name.map(|name| name + ": ").unwrap_or_default();
        let out = folder.path.clone();
        let (is_live, from_files) = (matches!(source, Source::Live(..)), matches!(source, Source::Files(_)));
        // A stream is a running recorder until it ends.
        let is_conversion = move |report: &Report| from_files || report.is_last && !is_live;
        let bounds = if from_files {
            Bounds::BATCH
        } else {
            return_freed_tables();
            Bounds::RECORDING
        };
        let mut publisher = Publisher::new(publish, Folder::open(folder)?, bounds, resume)?;
        publisher.adds_to_own = from_files && resume;
        let pool = symbolisers(label.clone())?;

        let depth = if is_live { CHUNKS_LIVE } else { CHUNKS_FROM_FILES };
        let (to_ingest, messages) = bounded(depth);
        let (recycle, spare) = bounded(depth);
        let (to_roller, jobs) = bounded(1);
        let (to_control, summaries) = bounded(1);
        // Control never blocks, so orders cannot pile up.
        let (orders, ordered) = unbounded();
        let (mut feed, remote) = Feed::new(to_ingest, spare)?;
        let (progress, pulses) = (remote.progress.clone(), <[Arc<Pulse>; 2]>::default());
        let [ingest_pulse, roller_pulse] = pulses.clone();

        let source = spawn("source", &label, move || {
            let status = source.run(&mut feed).unwrap_or_else(|error| {
                feed.report.error = Some(format!("{error:#}"));
                None
            });
            feed.report.is_last = true;
            feed.roll();
            status
        })?;
        let ingest = spawn("ingest", &label, move || {
            stages::count(ingest, &messages, &recycle, &to_roller, &ingest_pulse)
        })?;
        let roller = spawn("roller", &label, move || {
            pool.install(|| stages::roll(publisher, is_conversion, &jobs, &to_control, &roller_pulse))
        })?;

        let display = terminal::Display::new(progress.clone());
        let last_roll = display.last_roll.clone();
        let control = spawn("control", &label, move || {
            let _running = running;
            let summary = control::run(&remote, ordered, &summaries, (interval, duration), &display);
            drop(display);
            roller.join().and(ingest.join()).map_err(died)?;
            let command_status = source.join().map_err(died)?;
            let outcome = match summary {
                Some(summary) if terminal::conclude(&summary, &out) => Outcome::Done,
                Some(summary) if summary.lacks_only_a_profile() => Outcome::NoProfile,
                _ => Outcome::Failed,
            };
            Ok(command_status.map_or(outcome, Outcome::CommandFailed))
        })?;
        Ok(Self { label, orders, progress, pulses, last_roll, control })
    }

    /// Gives an order, which a pipeline that has ended ignores.
    pub fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    /// How far it has got.
    pub fn phase(&self) -> Phase {
        match self.progress.is_ready.load(Ordering::Acquire) {
            _ if self.control.is_finished() => Phase::Ended,
            true => Phase::Running,
            false => Phase::Starting,
        }
    }

    /// What it is doing, and what its last roll gave.
    pub fn status(&self) -> String {
        let doing = match self.phase() {
            Phase::Starting => "starting".into(),
            Phase::Ended => "ended".into(),
            Phase::Running if self.progress.is_waiting.load(Ordering::Relaxed) => {
                "waiting for the target".into()
            }
            Phase::Running => format!("recording, {} samples", self.progress.samples.load(Ordering::Relaxed)),
        };
        format!("{}{doing}{}", self.label, self.last_roll.lock().map(|text| text.clone()).unwrap_or_default())
    }

    /// Where each stage is now.
    pub fn marks(&self) -> [u64; 3] {
        self.stages().map(Pulse::mark)
    }

    /// Whether a stage has got nowhere since it had its mark, though it has work.
    pub fn is_stuck_at(&self, marks: [u64; 3]) -> bool {
        self.phase() != Phase::Ended
            && self.stages().iter().zip(marks).any(|(stage, mark)| stage.is_stuck_at(mark))
    }

    fn stages(&self) -> [&Pulse; 3] {
        [&self.progress.pulse, &self.pulses[0], &self.pulses[1]]
    }

    /// Waits for its end.
    pub fn finish(self) -> anyhow::Result<Outcome> {
        self.control.join().map_err(died)?
    }
}

/// glibc otherwise learns to keep freed blocks of up to 32 MiB, in each thread's arena. With full totals
/// that is a third of our memory.
fn return_freed_tables() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)] {
        // SAFETY: it takes two integers, and locks the allocator itself.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// The threads that make a roll's profiles.
fn symbolisers(label: String) -> anyhow::Result<rayon::ThreadPool> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(SYMBOLISERS);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "roller".into());
    Ok(pool.start_handler(move |_| label_thread(label.clone())).build()?)
}

fn died<Panic>(_: Panic) -> anyhow::Error {
    anyhow::anyhow!("a stage has died, which is a fault in afdo-live")
}

fn spawn<T: Send + 'static>(
    name: &str,
    label: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<JoinHandle<T>> {
    let label = label.to_owned();
    thread::Builder::new().name(name.into()).spawn(move || {
        label_thread(label);
        work()
    })
}
