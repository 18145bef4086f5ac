//! The loops of the ingest and roller threads. Each ends when the channel that feeds it closes.

use crossbeam_channel::{Receiver, Sender};

use crate::ingest::chunk::{CHUNK_BYTES, Chunk};
use crate::ingest::{self, Ingest, Snapshot};
use crate::output::publish::Publisher;
use crate::output::summary::Summary;
use crate::pulse::Pulse;
use crate::source::feed::{Message, Report};

/// Counts for the roller, and with a report, the order to publish.
pub struct Job {
    snapshot: Snapshot,
    report: Option<Report>,
}

pub fn count(
    settings: ingest::Settings,
    messages: &Receiver<Message>,
    recycle: &Sender<Chunk>,
    jobs: &Sender<Job>,
    pulse: &Pulse,
) {
    let mut ingest = Ingest::new(settings);
    while let Ok(message) = pulse.waiting(|| messages.recv()) {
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

pub fn roll(
    mut publisher: Publisher,
    is_conversion: impl Fn(&Report) -> bool,
    jobs: &Receiver<Job>,
    summaries: &Sender<Summary>,
    pulse: &Pulse,
) {
    while let Ok(Job { snapshot, report }) = pulse.waiting(|| jobs.recv()) {
        let preview = publisher.absorb(snapshot);
        if let Some(report) = report {
            let is_conversion = is_conversion(&report);
            let _ = summaries.send(publisher.roll(&preview, report, is_conversion));
        }
    }
    // The process is about to end, and freeing large tables entry by entry would only delay that.
    std::mem::forget(publisher);
}
