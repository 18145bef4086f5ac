//! A source's end of the pipeline: it packs records into chunks, and hears the requests to roll and stop.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use perf_event_open_sys::bindings::PERF_RECORD_SAMPLE;

use crate::ingest::chunk::{CHUNK_BYTES, Chunk, Input};
use crate::perf::event::Stamp;
use crate::pulse::Pulse;
use crate::trace;

/// What a source can be asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Pass on all that has come so far, then a [`Message::Roll`].
    Roll,
    /// End the recording. If `interrupted`, the terminal has sent SIGINT to the programs around us too.
    Stop {
        /// Whether SIGINT asked for it.
        interrupted: bool,
    },
}

/// What a source sends. A roll travels in line with the records, so that it cuts them at one place.
#[derive(Debug)]
pub enum Message {
    /// A step of the recording.
    Input(Input),
    /// Publish all that came before.
    Roll(Report),
}

/// What a source has to say about the recording as a whole.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// What the user should know, each with its remedy. There is at most a handful per recording.
    pub warnings: Vec<String>,
    /// Why the recording could not be made, or ended early.
    pub error: Option<String>,
    /// How software tracing has gone, if it is on.
    pub traces: Option<trace::Statistics>,
    /// Whether the recording is over.
    pub is_last: bool,
}

/// How far a source has got.
#[derive(Debug, Default)]
pub struct Progress {
    /// The bytes read.
    pub bytes: AtomicU64,
    /// The bytes to read, if that is known.
    pub total_bytes: AtomicU64,
    /// The samples read.
    pub samples: AtomicU64,
    /// Whether it waits for its unit or cgroup to start.
    pub is_waiting: AtomicBool,
    /// Whether it has begun to record.
    pub is_ready: AtomicBool,
    /// Whether it is stuck.
    pub pulse: Pulse,
}

/// Makes requests of a source.
pub struct Remote {
    requests: Sender<Request>,
    wake: Arc<EventFd>,
    /// How far the source has got.
    pub progress: Arc<Progress>,
}

impl Remote {
    /// Asks, and wakes the source if it is waiting for input. A source that has ended ignores it.
    pub fn ask(&self, request: Request) {
        if self.requests.try_send(request).is_ok() {
            let _ = self.wake.write(1);
        }
    }
}

/// See the module's description.
pub struct Feed {
    /// Goes out with each roll.
    pub report: Report,
    /// How far the source has got.
    pub progress: Arc<Progress>,
    messages: Sender<Message>,
    spare: Receiver<Chunk>,
    requests: Receiver<Request>,
    wake: Arc<EventFd>,
    chunk: Chunk,
    samples: u64,
    has_news: bool,
    last_time: u64,
    /// The newest time so far, and what that was when the last round ended.
    newest: (u64, u64),
}

impl Feed {
    /// A feed into `messages`, which reuses the chunks that come back through `spare`.
    pub fn new(messages: Sender<Message>, spare: Receiver<Chunk>) -> nix::Result<(Self, Remote)> {
        let (asker, requests) = crossbeam_channel::bounded(8);
        let wake = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let (report, progress, chunk) = (Report::default(), Arc::<Progress>::default(), Chunk::with_room());
        let remote = Remote { requests: asker, wake: wake.clone(), progress: progress.clone() };
        let feed = Self {
            report,
            progress,
            messages,
            spare,
            requests,
            wake,
            chunk,
            samples: 0,
            has_news: false,
            last_time: 0,
            newest: (0, 0),
        };
        Ok((feed, remote))
    }

    /// Adds a record. It waits while the pipeline is full, so nothing is lost.
    #[inline]
    pub fn push(&mut self, stamp: Stamp, record: &[u8]) {
        if self.chunk.size() + record.len() > CHUNK_BYTES {
            self.flush();
        }
        self.last_time = stamp.time.unwrap_or(self.last_time);
        self.newest.0 = self.newest.0.max(self.last_time);
        let is_sample = record.starts_with(&PERF_RECORD_SAMPLE.to_le_bytes());
        self.samples += u64::from(is_sample);
        self.has_news |= !is_sample;
        self.chunk.push(self.last_time, stamp.event, record);
    }

    /// Adds a live sample, unless the pipeline is nearly full. The rest of the room is for mappings and
    /// lifecycle records, without which later samples would be wrong, and which a full ring would lose.
    pub fn offer_sample(&mut self, stamp: Stamp, record: &[u8]) {
        if self.messages.capacity().is_some_and(|room| self.messages.len() >= room * 3 / 4) {
            self.chunk.shed += 1;
        } else {
            self.push(stamp, record);
        }
    }

    /// Counts samples that there was no room for on their way here.
    pub fn add_shed(&mut self, samples: u64) {
        self.chunk.shed += samples;
    }

    /// Counts records that the kernel lost without saying so in a record.
    pub fn add_lost(&mut self, records: u64) {
        self.chunk.lost += records;
    }

    /// Says that no record to come is older than `time`.
    pub fn settle(&mut self, time: u64) {
        self.chunk.settled = time;
    }

    /// Says that perf has read each ring once more, which settles all that it had read before this round.
    pub fn end_round(&mut self) {
        self.settle(self.newest.1);
        self.newest.1 = self.newest.0;
    }

    /// Whether any record but a sample has been added since the last call.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// Sends the records so far, unless the pipeline is busy with earlier ones anyway.
    pub fn flush_if_idle(&mut self) {
        if self.messages.is_empty() {
            self.flush();
        }
    }

    fn flush(&mut self) {
        // A chunk that is mostly empty goes as a copy of its own size, as it may wait long in the window.
        let chunk = if self.chunk.size() < CHUNK_BYTES / 2 {
            self.chunk.clone()
        } else {
            std::mem::replace(&mut self.chunk, self.spare.try_recv().unwrap_or_else(|_| Chunk::with_room()))
        };
        self.chunk.clear();
        self.progress.samples.store(self.samples, Ordering::Relaxed);
        self.post(Message::Input(Input::Chunk(chunk)));
    }

    /// Sends `input` after the records so far.
    pub fn send(&mut self, input: Input) {
        self.flush();
        if matches!(input, Input::End) {
            (self.last_time, self.newest) = (0, (0, 0));
        }
        self.post(Message::Input(input));
    }

    /// Has all that was fed so far published.
    pub fn roll(&mut self) {
        self.flush();
        self.post(Message::Roll(self.report.clone()));
    }

    fn post(&self, message: Message) {
        // The receiver goes only if its stage has died, and then the process is ending.
        self.progress.pulse.waiting(|| _ = self.messages.send(message));
    }

    /// Tells the user now, and again in the summary.
    pub fn warn(&mut self, warning: String) {
        if !self.report.warnings.contains(&warning) {
            log::warn!("{warning}");
            self.report.warnings.push(warning);
        }
    }

    /// The next request, if there is one.
    pub fn request(&self) -> Option<Request> {
        self.requests.try_recv().ok()
    }

    /// Waits for a request or for one of `descriptors`, at most for `timeout`. Says whether one of those is ready.
    pub fn wait<'a>(
        &'a self,
        descriptors: impl IntoIterator<Item = BorrowedFd<'a>>,
        timeout: Duration,
    ) -> bool {
        let all = [self.wake.as_fd()].into_iter().chain(descriptors);
        let mut polled: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout = if self.requests.is_empty() { timeout } else { Duration::ZERO };
        // A signal ends the wait early, which is as good as a timeout.
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        self.progress.pulse.waiting(|| _ = poll(&mut polled, timeout));
        if polled[0].any() == Some(true) {
            let _ = self.wake.read();
        }
        polled[1..].iter().any(|fd| fd.any() == Some(true))
    }
}
