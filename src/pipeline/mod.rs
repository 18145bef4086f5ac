//! The threads, and the bounded channels between them.
//!
//! ```text
//! control --Request--> source --Message--> ingest --Job--> roller --Summary--> control
//!                         ^---spare chunks---'
//! ```
//!
//! The end is a last roll, which follows from the source's channel closing.

mod control;
mod terminal;

use std::thread;

use crossbeam_channel::{Receiver, Sender, bounded};

pub use self::control::Signals;
use crate::ingest::chunk::{CHUNK_BYTES, Chunk};
use crate::ingest::{self, Ingest, Snapshot};
use crate::output::folder::Folder;
use crate::output::publish::Publisher;
use crate::output::summary::Summary;
use crate::settings::Settings;
use crate::source::Source;
use crate::source::feed::{Feed, Message, Report};

/// Chunks in flight. A file needs only enough to keep both threads busy, and few stay in the cache; a
/// live source needs enough to ride out a slow moment.
const CHUNKS_FROM_FILES: usize = 16;
const CHUNKS_LIVE: usize = 64;

/// The most threads that read debug information. More would take cores from a watched program.
const SYMBOLISERS: usize = 4;

/// Counts for the roller, and with a report, the order to publish.
struct Job {
    snapshot: Snapshot,
    report: Option<Report>,
}

/// Records or converts as `settings` say, and gives the exit status.
pub fn run(settings: Settings, signals: Signals) -> anyhow::Result<u8> {
    let Settings { source, ingest, publish, folder, resume: _, interval, duration } = settings;
    let out = folder.path.clone();
    let is_live = matches!(source, Source::Live(..));
    let publisher = Publisher::new(publish, Folder::open(&out, folder.keep)?);
    let symbolisers = thread::available_parallelism().map_or(1, usize::from).min(SYMBOLISERS);
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(symbolisers).thread_name(|_| "roller".into()).build()?;

    let depth = if is_live { CHUNKS_LIVE } else { CHUNKS_FROM_FILES };
    let (to_ingest, messages) = bounded(depth);
    let (recycle, spare) = bounded(depth);
    let (to_roller, jobs) = bounded(1);
    let (to_control, summaries) = bounded(1);
    let (mut feed, remote) = Feed::new(to_ingest, spare)?;

    let source = spawn("source", move || {
        let status = source.run(&mut feed).unwrap_or_else(|error| {
            feed.report.error = Some(format!("{error:#}"));
            None
        });
        feed.report.is_last = true;
        feed.roll();
        status
    })?;
    let ingest = spawn("ingest", move || count(ingest, &messages, &recycle, &to_roller))?;
    let roller = spawn("roller", move || pool.install(|| roll(publisher, is_live, &jobs, &to_control)))?;

    let display = terminal::Display::new(remote.progress.clone());
    let summary = control::run(&remote, signals, &summaries, (interval, duration), &display);
    drop(display);
    let died = |_| anyhow::anyhow!("a stage has died, which is a fault in afdo-live");
    roller.join().and(ingest.join()).map_err(died)?;
    let command_status = source.join().map_err(died)?;
    let succeeded = summary.is_some_and(|summary| terminal::conclude(&summary, &out));
    Ok(command_status.unwrap_or(if succeeded { 0 } else { 1 }))
}

fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<thread::JoinHandle<T>> {
    thread::Builder::new().name(name.into()).spawn(work)
}

fn count(
    settings: ingest::Settings,
    messages: &Receiver<Message>,
    recycle: &Sender<Chunk>,
    jobs: &Sender<Job>,
) {
    let mut ingest = Ingest::new(settings);
    for message in messages {
        let job = match message {
            Message::Input(input) => {
                ingest.push(input, |mut chunk| {
                    if chunk.room() >= CHUNK_BYTES {
                        chunk.clear();
                        let _ = recycle.try_send(chunk);
                    }
                });
                ingest.is_full().then(|| Job { snapshot: ingest.take(), report: None })
            }
            Message::Roll(report) => Some(Job { snapshot: ingest.roll(), report: Some(report) }),
        };
        if job.is_some_and(|job| jobs.send(job).is_err()) {
            return;
        }
    }
}

fn roll(mut publisher: Publisher, is_live: bool, jobs: &Receiver<Job>, summaries: &Sender<Summary>) {
    for Job { snapshot, report } in jobs {
        let preview = publisher.absorb(snapshot);
        if let Some(report) = report {
            let is_conversion = report.is_last && !is_live;
            let _ = summaries.send(publisher.roll(&preview, report, is_conversion));
        }
    }
    // The process is about to end, and freeing large tables entry by entry would only delay that.
    std::mem::forget(publisher);
}
