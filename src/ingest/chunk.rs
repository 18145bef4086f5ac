//! What every source produces. Records travel in chunks, so that none costs a message or an allocation.

use crate::address::{Pid, Tid};
use crate::perf::event::Event;
use crate::process::provenance::Provenance;

/// The room for records in a chunk. A record is under 64 KiB.
pub const CHUNK_BYTES: usize = 256 << 10;

/// One step of a recording.
#[derive(Debug)]
pub enum Input {
    /// What is known of the recording. It may come again, with more.
    Description(Description),
    /// A running process is now being sampled, so its mappings must be read through this thread.
    Attached(Pid, Tid),
    /// Records.
    Chunk(Chunk),
    /// The recording is over. Another may follow.
    End,
}

/// What is known of a recording apart from its records.
#[derive(Clone, Debug, Default)]
pub struct Description {
    /// Its events, which [`Entry::event`] refers to.
    pub events: Vec<Event>,
    /// Where it comes from.
    pub provenance: Provenance,
}

/// Where a record lies in its chunk, and its place in time.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// Its time; for a record without one, that of the record before.
    pub time: u64,
    /// The index of its event, if it has a known one.
    pub event: Option<u16>,
    start: u32,
}

/// Whole records, in the order of their arrival.
#[derive(Clone, Debug, Default)]
pub struct Chunk {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    /// No record of a later chunk should be older than this.
    pub settled: u64,
    /// Samples that were read but left out for lack of room.
    pub shed: u64,
    /// Records that the kernel lost without saying so in a record.
    pub lost: u64,
}

impl Chunk {
    /// An empty chunk with all its room.
    pub fn with_room() -> Self {
        Self { bytes: Vec::with_capacity(CHUNK_BYTES), ..Self::default() }
    }

    /// Adds a record.
    #[inline]
    pub fn push(&mut self, time: u64, event: Option<u16>, record: &[u8]) {
        self.entries.push(Entry { time, event, start: self.bytes.len() as u32 });
        self.bytes.extend_from_slice(record);
    }

    /// Empties it, and keeps its room.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.entries.clear();
        (self.settled, self.shed, self.lost) = (0, 0, 0);
    }

    /// The size of its records.
    #[inline]
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The size of the records that it could hold.
    pub fn room(&self) -> usize {
        self.bytes.capacity()
    }

    /// The memory that it holds.
    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity() + self.entries.capacity() * size_of::<Entry>()
    }

    /// Its records.
    #[inline]
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The bytes of the record at `index`.
    #[inline]
    pub fn record(&self, index: usize) -> &[u8] {
        let end = self.entries.get(index + 1).map_or(self.bytes.len(), |next| next.start as usize);
        &self.bytes[self.entries[index].start as usize..end]
    }
}
