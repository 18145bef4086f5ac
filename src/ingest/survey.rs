//! Decides when to read the residency of each binary's text, and in which process.
//!
//! A binary is read in the process that last gave a sample in it, so the cost follows the number of binaries,
//! not of processes. Nothing can be read after an exit, so readings are also taken between rolls: often at
//! first, for short commands, and then ever more rarely.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use nix::time::{ClockId, clock_gettime};

use super::attribute::Attributor;
use super::count::Sighting;
use crate::address::{Pid, Tid};
use crate::binary::identity::BinaryId;
use crate::process::residency::{PageTables, Reading};
use crate::process::space::ModuleKey;
use crate::process::store::Store;

/// The longest time between two readings of a binary that is being sampled.
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);

/// Between rolls, a round is followed by a rest of this many times its CPU time.
const REST: u32 = 100;

/// The most processes that one round reads. The others go first in the next.
const MAX_PROCESSES: usize = 64;

/// How many of a process's threads are tried, as some may have ended.
const THREADS: usize = 8;

struct Watch {
    sighting: Sighting,
    since: Instant,
    due: Instant,
}

#[derive(Default)]
pub struct Survey {
    /// A module is dropped once its process has gone or no longer maps it.
    watched: HashMap<ModuleKey, Watch>,
    rests_until: Option<Instant>,
    /// The readings that have not been handed on.
    pub readings: BTreeMap<BinaryId, Reading>,
}

impl Survey {
    /// Reads the binaries whose turn has come, or for a roll, all of them.
    pub fn run(&mut self, attributor: &mut Attributor, store: &Store, is_roll: bool) {
        let Attributor { counter, processes, .. } = attributor;
        let now = Instant::now();
        if !store.provenance.live || !is_roll && self.rests_until.is_some_and(|end| now < end) {
            return;
        }
        for &mut ((key, ..), ref mut table) in &mut counter.tables.list {
            if let Some(sighting) = table.sighting.take() {
                self.watched.entry(key).or_insert(Watch { sighting, since: now, due: now }).sighting =
                    sighting;
            }
        }
        let mut due: Vec<_> = self.watched.iter().filter(|(_, watch)| is_roll || watch.due <= now).collect();
        if due.is_empty() {
            return;
        }
        let began = cpu_time();
        due.sort_by_key(|(_, watch)| watch.due);
        let mut by_process = BTreeMap::<Pid, Vec<_>>::new();
        for (&key, watch) in due {
            if by_process.len() < MAX_PROCESSES || by_process.contains_key(&watch.sighting.pid) {
                by_process.entry(watch.sighting.pid).or_default().push((key, watch.sighting));
            }
        }
        for (pid, sightings) in by_process {
            let opened = processes.get(pid).and_then(|process| {
                let mut threads = [Tid(pid.0)].into_iter().chain(process.threads().take(THREADS));
                let tables = threads.find_map(|tid| PageTables::open(pid, tid));
                drop(threads);
                Some((tables?, process.space()))
            });
            for (key, sighting) in sightings {
                let read = opened.as_ref().and_then(|(tables, space)| {
                    let file = &space.find(sighting.address.0)?.origin.file;
                    let module = store.module(file.module.get().filter(|&mapped| mapped == key)?);
                    let elf = &module.file.as_ref().ok()?.elf;
                    let bias = sighting.address.0.wrapping_sub(elf.link_address(sighting.offset)?.0);
                    Some((module.id.clone(), tables.read(elf, file, bias)?))
                });
                if let (Some((id, reading)), Some(watch)) = (read, self.watched.get_mut(&key)) {
                    watch.due = now + ((now - watch.since) / 4).min(LONGEST_INTERVAL);
                    self.readings.insert(id, reading);
                } else {
                    self.watched.remove(&key);
                }
            }
        }
        self.rests_until = Some(now + cpu_time().saturating_sub(began) * REST);
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}
