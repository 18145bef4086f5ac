//! From records in the order of their arrival to counts by binary. No threads and no channels here.
//!
//! Only addresses are counted. Whatever needs symbols or disassembly waits for a roll.

mod attribute;
pub mod chunk;
mod clock;
mod count;
mod recording;
mod survey;
mod window;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::attribute::Attributor;
use self::chunk::{Chunk, Input};
use self::recording::Recording;
use self::survey::Survey;
use self::window::Window;
use crate::binary::Module;
use crate::binary::chosen::Chosen;
use crate::binary::identity::BinaryId;
use crate::binary::search::Search;
use crate::process::residency::Reading;
use crate::process::store::Store;
use crate::stack::{self, Stacks};
use crate::tally::Tally;

/// With more table entries than this, or more open binaries, the counts are handed on before a roll.
const MAX_ENTRIES: usize = 400_000;
const MAX_MODULES: usize = 512;

/// How often a live recording looks for tasks whose exit was lost.
const LIVENESS_INTERVAL: Duration = Duration::from_secs(10);

/// What ingestion needs to be told.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The binaries that the user named.
    pub chosen: Chosen,
    /// Where else binaries may be.
    pub search: Search,
    /// How stacks are joined.
    pub stacks: stack::Settings,
    /// Whether branches are also counted by calling context.
    pub contexts: bool,
}

/// What has been counted since the last one.
#[derive(Debug, Default)]
pub struct Snapshot {
    /// Counts that are final.
    pub news: Tally,
    /// Counts of the records that still wait for older ones, as things stand. They are published, but
    /// come again as `news`, so a roll has all that was read and yet cannot change the final profile.
    pub preview: Tally,
    /// The modules of both.
    pub modules: Vec<Arc<Module>>,
    /// The newest readings of text in live processes.
    pub residency: BTreeMap<BinaryId, Reading>,
}

/// The state of ingestion.
pub struct Ingest {
    window: Window,
    attributor: Attributor,
    recording: Recording,
    survey: Survey,
    /// The counts of earlier recordings, until the next snapshot.
    finished: Snapshot,
    modules_kept: usize,
    liveness_checked: Instant,
}

impl Ingest {
    /// A stage that has seen nothing.
    pub fn new(settings: Settings) -> Self {
        let store = Store::new(settings.chosen, settings.search);
        Self {
            window: Window::default(),
            attributor: Attributor::default(),
            recording: Recording::new(store, Stacks::new(settings.stacks), settings.contexts),
            survey: Survey::default(),
            finished: Snapshot::default(),
            modules_kept: 0,
            liveness_checked: Instant::now(),
        }
    }

    /// Takes in the next input. Chunks that have been used up go to `recycle`.
    pub fn push(&mut self, input: Input, recycle: impl FnMut(Chunk)) {
        let Self { window, attributor, recording, survey, .. } = self;
        match input {
            Input::Description(description) => recording.describe(description),
            Input::Attached(pid, tid) => attributor.attach(recording, pid, tid),
            Input::Chunk(chunk) => {
                recording.note_arrival(&chunk);
                let tally = &mut attributor.counter.tally;
                tally.samples += chunk.shed;
                tally.dropped.overload += chunk.shed;
                tally.lost += chunk.lost;
                tally.records.late += window.push(chunk);
                window.release(|entry, record| attributor.record(recording, entry, record), recycle);
                survey.run(attributor, &recording.store, false);
            }
            Input::End => {
                std::mem::take(window).peek(|entry, record| attributor.record(recording, entry, record));
                attributor.settle_all(recording);
                survey.run(attributor, &recording.store, true);
                attributor.processes.clear();
                self.collect();
                self.recording.end();
            }
        }
        if self.recording.store.provenance.live && self.liveness_checked.elapsed() > LIVENESS_INTERVAL {
            self.attributor.processes.drop_dead();
            self.liveness_checked = Instant::now();
        }
    }

    /// Whether [`Self::take`] should be called now, to bound memory and descriptors.
    pub fn is_full(&self) -> bool {
        self.attributor.counter.entries() + self.recording.stacks.as_ref().map_or(0, Stacks::entries)
            > MAX_ENTRIES
            || self.recording.store.module_count() > self.modules_kept + MAX_MODULES
            || !self.finished.news.binaries.is_empty()
    }

    /// Hands over the final counts since the last call.
    pub fn take(&mut self) -> Snapshot {
        self.collect();
        self.finished.residency = std::mem::take(&mut self.survey.readings);
        std::mem::take(&mut self.finished)
    }

    /// Like [`Self::take`], with a preview of all else that has been read.
    pub fn roll(&mut self) -> Snapshot {
        self.survey.run(&mut self.attributor, &self.recording.store, true);
        let mut snapshot = self.take();
        let (mut copy, recording) = (self.attributor.clone(), &mut self.recording);
        // Joining learns from each stack, which must happen only once.
        let stacks = recording.stacks.take();
        self.window.peek(|entry, record| copy.record(recording, entry, record));
        copy.settle_all(recording);
        snapshot.preview = recording.tally(copy.counter, &mut snapshot.modules);
        recording.stacks = stacks;
        snapshot
    }

    fn collect(&mut self) {
        let news =
            self.recording.tally(std::mem::take(&mut self.attributor.counter), &mut self.finished.modules);
        self.finished.news.add(&news, 1.0);
        self.attributor.processes.forget_modules();
        self.recording.store.sweep();
        self.modules_kept = self.recording.store.module_count();
    }
}
