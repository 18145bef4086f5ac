//! Puts records in order of time, and of arrival where times are equal, without moving their bytes.
//!
//! Each CPU's ring is in order, so the input is a series of sorted runs, which a heap merges. A record
//! is released once its time is settled, or earlier if the window outgrows its bound.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};

use super::chunk::{Chunk, Entry};

/// The most memory in waiting chunks: two of perf's rounds on 32 CPUs whose rings are all full.
const MAX_MEMORY: usize = 32 << 20;

/// The rest of one sorted run. The order of the fields is the order of release.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    time: u64,
    chunk: usize,
    next: usize,
    end: usize,
}

type Cursors = BinaryHeap<Reverse<Cursor>>;

#[derive(Default)]
pub struct Window {
    /// Each with the time of its newest record, oldest arrival first.
    chunks: VecDeque<(Chunk, u64)>,
    /// The number of the first of `chunks`.
    first: usize,
    cursors: Cursors,
    memory: usize,
    settled: u64,
    /// The time of the newest record released.
    released: u64,
}

impl Window {
    /// Adds a chunk, and says how many of its records are older than one already released.
    pub fn push(&mut self, chunk: Chunk) -> u64 {
        let (number, mut next, mut newest, mut late) = (self.first + self.chunks.len(), 0, 0, 0);
        for run in chunk.entries().chunk_by(|a, b| a.time <= b.time) {
            self.cursors.push(Reverse(Cursor {
                time: run[0].time,
                chunk: number,
                next,
                end: next + run.len(),
            }));
            next += run.len();
            newest = newest.max(run[run.len() - 1].time);
            late += run
                .iter()
                .take_while(|entry| entry.time < self.released)
                .filter(|entry| entry.time > 0)
                .count();
        }
        self.settled = self.settled.max(chunk.settled);
        self.memory += chunk.memory();
        self.chunks.push_back((chunk, newest));
        late as u64
    }

    /// Visits the records whose time has come, and passes the chunks that this empties to `recycle`.
    pub fn release(&mut self, mut visit: impl FnMut(Entry, &[u8]), mut recycle: impl FnMut(Chunk)) {
        let mut cursors = std::mem::take(&mut self.cursors);
        while let Some(&(_, newest)) = self.chunks.front() {
            let until = if self.memory > MAX_MEMORY { newest.max(self.settled) } else { self.settled };
            self.released = self.released.max(self.merge(&mut cursors, until, &mut visit));
            let Some((chunk, _)) = self.chunks.pop_front_if(|_| newest <= until) else { break };
            self.first += 1;
            self.memory -= chunk.memory();
            recycle(chunk);
        }
        self.cursors = cursors;
    }

    /// Visits all waiting records, and leaves them waiting.
    pub fn peek(&self, mut visit: impl FnMut(Entry, &[u8])) {
        self.merge(&mut self.cursors.clone(), u64::MAX, &mut visit);
    }

    /// Visits the records up to time `until`, and gives the time of the last.
    fn merge(&self, cursors: &mut Cursors, until: u64, visit: &mut impl FnMut(Entry, &[u8])) -> u64 {
        let mut last = 0;
        while let Some(mut top) = cursors.peek_mut().filter(|top| top.0.time <= until) {
            let (cursor, chunk) = (&mut top.0, &self.chunks);
            let chunk = &chunk[cursor.chunk - self.first].0;
            last = cursor.time;
            visit(chunk.entries()[cursor.next], chunk.record(cursor.next));
            cursor.next += 1;
            match chunk.entries()[..cursor.end].get(cursor.next) {
                Some(entry) => cursor.time = entry.time,
                None => drop(PeekMut::pop(top)),
            }
        }
        last
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::ingest::chunk::CHUNK_BYTES;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_chunking_releases_records_by_time_then_arrival(
            times in prop::collection::vec(1..50u64, 0..200),
            chunk_size in 1..40usize,
        ) {
            let records: Vec<(u64, u8)> = times.into_iter().zip(0..).collect();
            let (mut window, mut seen) = (Window::default(), Vec::new());
            for (index, part) in records.chunks(chunk_size).enumerate() {
                let mut chunk = Chunk::default();
                part.iter().for_each(|&(time, arrival)| chunk.push(time, None, &[arrival]));
                let to_come = records.iter().skip((index + 1) * chunk_size);
                chunk.settled = to_come.map(|&(time, _)| time).min().unwrap_or(25);
                prop_assert_eq!(window.push(chunk), 0);
                window.release(|entry, record| seen.push((entry.time, record[0])), drop);
            }
            window.peek(|entry, record| seen.push((entry.time, record[0])));
            let mut expected = records;
            expected.sort();
            prop_assert_eq!(seen, expected);
        }
    }

    #[test]
    fn a_stream_without_rounds_is_released_when_the_window_is_full() {
        let (mut window, mut released) = (Window::default(), 0);
        let pushed = 2 * MAX_MEMORY / CHUNK_BYTES;
        for time in 1..=pushed {
            let mut chunk = Chunk::with_room();
            chunk.push(time as u64, None, &[0]);
            window.push(chunk);
            window.release(|_, _| released += 1, drop);
            assert!(window.memory <= MAX_MEMORY);
        }
        assert_eq!(released + window.chunks.len(), pushed);
    }
}
