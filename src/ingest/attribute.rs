//! Applies records, in order of time, to the processes, and finds the binary of each sample.
//!
//! A sample that lies in no binary is held back, under a cap: a mapping that comes later may show its
//! memory to be moved text, or its own mapping may have been delayed.

use foldhash::HashMap;
use perf_event_open_sys::bindings::PERF_RECORD_SAMPLE;

use super::chunk::{Chunk, Entry};
use super::count::Counter;
use super::recording::Recording;
use crate::address::{Pid, Tid};
use crate::perf::record::{Header, Record};
use crate::process::resolve::{Miss, Resolver};
use crate::process::table::Processes;

/// The most bytes of held samples, for one process and for all.
const MAX_HELD: usize = 1 << 20;
const MAX_HELD_IN_ALL: usize = 4 << 20;

/// One process's held samples, and why each could not be counted.
#[derive(Clone, Default)]
struct Held {
    samples: Chunk,
    misses: Vec<Miss>,
}

#[derive(Clone, Default)]
pub struct Attributor {
    pub processes: Processes,
    pub counter: Counter,
    held: HashMap<Pid, Held>,
    held_bytes: usize,
}

impl Attributor {
    pub fn attach(&mut self, recording: &mut Recording, pid: Pid, tid: Tid) {
        Resolver { process: self.processes.running(pid, tid).0, tid, store: &mut recording.store }
            .read_maps(0);
    }

    #[inline(always)]
    pub fn record(&mut self, recording: &mut Recording, entry: Entry, bytes: &[u8]) {
        match Header::parse(bytes) {
            Some(header) if header.kind == PERF_RECORD_SAMPLE => self.sample(recording, entry, bytes),
            header => match header.and_then(|header| Record::parse(header, bytes)) {
                Some(record) => self.apply(recording, record, entry.time),
                None => self.counter.tally.records.malformed += 1,
            },
        }
    }

    fn apply(&mut self, recording: &mut Recording, record: Record, time: u64) {
        let tally = &mut self.counter.tally;
        match record {
            Record::Mmap { pid, tid, mmap } => {
                tally.records.mmap += 1;
                Resolver { process: self.processes.running(pid, tid).0, tid, store: &mut recording.store }
                    .map(mmap, time);
            }
            Record::Comm { pid, tid, name, exec } => {
                if exec {
                    self.settle(recording, pid);
                }
                self.processes.rename(pid, tid, name, exec);
            }
            Record::Fork { pid, tid, parent, made_up } => {
                // Old versions of perf mark the forks that they make up only by time 0.
                let is_new = pid != parent && !made_up && (time != 0 || self.processes.get(pid).is_none());
                if is_new {
                    self.settle(recording, pid);
                }
                self.processes.fork(pid, tid, if is_new { parent } else { pid });
            }
            Record::Exit { pid, tid } => {
                if self.processes.exit(pid, tid) {
                    self.settle(recording, pid);
                }
            }
            Record::Lost { records } => {
                tally.lost = tally.lost.saturating_add(records);
                self.processes.distrust();
            }
            // Since 6.2, perf ends a recording with totals of what the LOST records have already told.
            Record::LostSamples { samples } if time != 0 => tally.lost = tally.lost.saturating_add(samples),
            Record::Throttle => tally.records.throttle += 1,
            Record::Switch => tally.records.switch += 1,
            Record::Namespaces => tally.records.namespaces += 1,
            Record::Unknown => tally.records.unknown += 1,
            Record::LostSamples { .. } | Record::Irrelevant => {}
        }
    }

    #[inline]
    fn sample(&mut self, recording: &mut Recording, entry: Entry, bytes: &[u8]) {
        let Self { processes, counter, .. } = self;
        counter.read(entry.event);
        let Some((index, sample)) = recording.parse(entry, bytes) else {
            let dropped = &mut counter.tally.dropped;
            *if entry.event.is_some() { &mut dropped.malformed } else { &mut dropped.unknown_event } += 1;
            return;
        };
        if sample.in_kernel {
            counter.tally.dropped.kernel += 1;
            // It may have slipped into the kernel with a stack full of the program's branches.
            return recording.credit_branches(counter, processes.get(sample.pid), index, &sample);
        }
        let (process, thread) = processes.running(sample.pid, sample.tid);
        if let Err(miss) = recording.credit(counter, (process, thread), index, &sample, u64::MAX) {
            let held = self.held.entry(sample.pid).or_default();
            held.samples.push(entry.time, entry.event, bytes);
            held.misses.push(miss);
            self.held_bytes += bytes.len();
            if held.samples.size() > MAX_HELD {
                self.settle(recording, sample.pid);
            } else if self.held_bytes > MAX_HELD_IN_ALL {
                self.settle_all(recording);
            }
        }
    }

    /// Counts or drops the held samples of a process, for good.
    fn settle(&mut self, recording: &mut Recording, pid: Pid) {
        let Some(held) = self.held.remove(&pid) else { return };
        self.held_bytes -= held.samples.size();
        let Self { processes, counter, .. } = self;
        for (position, (&entry, then)) in held.samples.entries().iter().zip(held.misses).enumerate() {
            let Some((index, sample)) = recording.parse(entry, held.samples.record(position)) else {
                continue;
            };
            let now = processes.get(pid).map_or(Err(then), |process| {
                let thread = process.incarnation(sample.tid);
                recording.credit(counter, (process, thread), index, &sample, entry.time)
            });
            match (then, now) {
                (_, Ok(())) => {}
                (_, Err(Miss::Jit)) => {
                    counter.tally.dropped.jit += 1;
                    recording.credit_branches(counter, processes.get(pid), index, &sample);
                }
                (Miss::Jit, Err(Miss::Unmapped)) => counter.tally.dropped.jit += 1,
                (Miss::Unmapped, Err(Miss::Unmapped)) => counter.tally.dropped.unmapped += 1,
            }
        }
    }

    pub fn settle_all(&mut self, recording: &mut Recording) {
        let mut pids: Vec<_> = self.held.keys().copied().collect();
        pids.sort_unstable();
        pids.into_iter().for_each(|pid| self.settle(recording, pid));
    }
}
