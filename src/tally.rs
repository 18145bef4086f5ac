//! Everything counted in a stretch of recording. A roll's news, the running totals and a fleet's sum
//! are all tallies, and adding them gives the same as counting their samples in one go.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::binary::identity::BinaryId;
use crate::counters::counters;
use crate::counts::{Counts, Method};
use crate::stack;
use crate::stack::tree::CallTree;
use crate::unit::{Unit, Units};

counters! {
    /// The samples that were read but counted in no binary, by reason.
    DroppedSamples {
        /// Taken in the kernel, a hypervisor or a guest.
        kernel,
        /// In executable memory that is no file's.
        jit,
        /// At an address with no known mapping.
        unmapped,
        /// Too short for their event's fields.
        malformed,
        /// With an id that no event has.
        unknown_event,
        /// Left out so that a live recording could keep up.
        overload,
        /// Of builds that the totals have let go, to stay within their bounds.
        retired,
    }
}

counters! {
    /// The entries of branch stacks that were left out, by reason.
    DroppedBranches {
        /// To or from the kernel. Their user-mode end still counts.
        kernel,
        /// The newest entry again, as some Intel CPUs record it.
        repeated,
        /// Only speculated on.
        wrong_path,
    }
}

counters! {
    /// Records other than samples that are worth knowing of.
    Records {
        /// Mappings.
        mmap,
        /// Context switches.
        switch,
        /// Namespace records.
        namespaces,
        /// Times that the kernel throttled an event.
        throttle,
        /// Of a type that is newer than we are.
        unknown,
        /// Too short for their type.
        malformed,
        /// Of any type, that came after newer ones had been applied.
        late,
    }
}

counters! {
    /// What the totals have let go, to stay within their bounds.
    Shed {
        /// Whole builds. Their samples are among the dropped ones.
        builds,
        /// The coldest entries of tables.
        entries,
        /// The weight of those entries, as the counts of a profile.
        counts,
        /// The coldest frames of call stacks, whose weight went to their callers.
        frames,
    }
}

/// One event's samples.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EventTotal {
    /// As perf prints it.
    pub name: String,
    /// How many were read.
    pub samples: u64,
}

/// Which counts of a binary belong together. Those of different series are never added.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    /// The event, under the name that its twins on other kinds of core share.
    pub event: String,
    /// How it was counted.
    pub method: Method,
}

/// One build's counts.
#[derive(Clone, Debug, PartialEq)]
pub struct BinaryTally {
    /// Where it ran from; of several places, the most sampled.
    pub path: PathBuf,
    /// The samples at each of its most sampled places. Empty if it has only one.
    pub paths: BTreeMap<PathBuf, u64>,
    /// Its samples in text that had been moved onto huge pages.
    pub hugepage_samples: u64,
    /// When it was first sampled, in nanoseconds since 1970. This orders the builds of a path.
    pub first_seen: u64,
    /// When it was last sampled.
    pub last_seen: u64,
    /// Its counts.
    pub series: BTreeMap<Series, Counts>,
}

impl BinaryTally {
    /// No counts yet, of the binary at `path`.
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            paths: BTreeMap::new(),
            hugepage_samples: 0,
            first_seen: u64::MAX,
            last_seen: 0,
            series: BTreeMap::new(),
        }
    }

    /// The places that it ran from, [`Self::path`] first.
    pub fn places(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.path].into_iter().chain(self.paths.keys().filter(|&path| *path != self.path))
    }

    /// Its samples, of all events.
    pub fn samples(&self) -> u64 {
        self.series.values().fold(0, |sum, counts| sum.saturating_add(counts.samples))
    }

    /// The entries of its tables, which is what memory follows.
    pub fn entries(&self) -> usize {
        self.series.values().map(Counts::entries).sum()
    }

    /// Adds `other`, with its weights multiplied by `factor`.
    pub fn add(&mut self, other: &Self, factor: f64) {
        self.add_paths(other, other.samples());
        self.add_counts(other, factor);
    }

    /// Adds the places of `other`, which has `samples`. It must come before its counts are added.
    pub fn add_paths(&mut self, other: &Self, samples: u64) {
        const MAX_PATHS: usize = 16;
        if self.path == other.path && self.paths.is_empty() && other.paths.is_empty() {
            return;
        }
        let mut paths = BTreeMap::<PathBuf, u64>::new();
        for (binary, samples) in [(&*self, self.samples()), (other, samples)] {
            let only = binary.paths.is_empty().then_some((&binary.path, &samples));
            for (path, &samples) in binary.paths.iter().chain(only) {
                paths
                    .entry(path.clone())
                    .and_modify(|sum| *sum = sum.saturating_add(samples))
                    .or_insert(samples);
            }
        }
        let mut ranked = Vec::from_iter(paths);
        ranked.sort_by_key(|&(_, samples)| std::cmp::Reverse(samples));
        self.path.clone_from(&ranked[0].0);
        self.paths = ranked.into_iter().take(MAX_PATHS).collect();
    }

    /// Adds all of `other` but its places.
    pub fn add_counts(&mut self, other: &Self, factor: f64) {
        self.first_seen = self.first_seen.min(other.first_seen);
        self.last_seen = self.last_seen.max(other.last_seen);
        self.hugepage_samples = self.hugepage_samples.saturating_add(other.hugepage_samples);
        for (series, counts) in &other.series {
            self.series.entry(series.clone()).or_default().add(counts, factor);
        }
    }
}

/// Counts of all binaries, and what became of every sample.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    /// The samples read. Each is counted in a binary or in `dropped`.
    pub samples: u64,
    /// The records that the kernel had no room for, and the samples that hardware lost.
    pub lost: u64,
    /// The samples that no binary has.
    pub dropped: DroppedSamples,
    /// The branches that no binary has.
    pub dropped_branches: DroppedBranches,
    /// Other records.
    pub records: Records,
    /// The events, in the order in which they were first declared.
    pub events: Vec<EventTotal>,
    /// What became of the stacks.
    pub stacks: stack::Statistics,
    /// What was let go.
    pub shed: Shed,
    /// What weights stand for, by the event of their [`Series`].
    pub units: Units,
    /// Call stacks, by the event of their [`Series`].
    pub trees: BTreeMap<String, Arc<CallTree>>,
    /// The binaries. Sharing them makes a copy of a tally cheap.
    pub binaries: BTreeMap<BinaryId, Arc<BinaryTally>>,
}

impl Tally {
    /// Adds `other`, with its weights multiplied by `factor`. Numbers of samples are never scaled.
    pub fn add(&mut self, other: &Self, factor: f64) {
        self.convert_to(&other.units);
        if !other.units.factors_to(&self.units).is_empty() {
            let mut converted = other.clone();
            converted.convert_to(&self.units);
            return self.add(&converted, factor);
        }
        other.units.0.iter().for_each(|(event, &unit)| self.units.add(event, unit));
        self.samples = self.samples.saturating_add(other.samples);
        self.lost = self.lost.saturating_add(other.lost);
        self.dropped.add(&other.dropped);
        self.dropped_branches.add(&other.dropped_branches);
        self.records.add(&other.records);
        self.stacks.add(&other.stacks);
        self.shed.add(&other.shed);
        other.events.iter().for_each(|event| self.add_event(&event.name, event.samples));
        other.trees.iter().for_each(|(event, tree)| self.add_tree(event, tree, factor));
        other.binaries.iter().for_each(|(id, binary)| self.add_binary(id, binary, factor));
    }

    /// Turns its weights that are in time into occurrences, for the events that `units` has in those.
    pub fn convert_to(&mut self, units: &Units) {
        for (event, factor) in self.units.factors_to(units) {
            let series = self.binaries.values_mut().flat_map(|binary| &mut Arc::make_mut(binary).series);
            series.filter(|(series, _)| series.event == event).for_each(|(_, counts)| counts.scale(factor));
            self.scale_tree(&event, factor);
            self.units.add(&event, Unit::Occurrences);
        }
    }

    /// Multiplies the weights of one event's stacks by `factor`.
    pub fn scale_tree(&mut self, event: &str, factor: f64) {
        if let Some(tree) = self.trees.get_mut(event) {
            Arc::make_mut(tree).scale(factor);
        }
    }

    /// Adds samples to the event called `name`.
    pub fn add_event(&mut self, name: &str, samples: u64) {
        match self.events.iter_mut().find(|event| event.name == name) {
            Some(event) => event.samples = event.samples.saturating_add(samples),
            None => self.events.push(EventTotal { name: name.into(), samples }),
        }
    }

    /// Adds the stacks of one event, with their weights multiplied by `factor`.
    pub fn add_tree(&mut self, event: &str, tree: &Arc<CallTree>, factor: f64) {
        match self.trees.entry(event.into()) {
            Entry::Vacant(entry) if factor == 1.0 => drop(entry.insert(tree.clone())),
            entry => Arc::make_mut(entry.or_default()).add(tree, factor),
        }
    }

    /// Adds the counts of one build, with their weights multiplied by `factor`.
    pub fn add_binary(&mut self, id: &BinaryId, binary: &Arc<BinaryTally>, factor: f64) {
        match self.binaries.entry(id.clone()) {
            Entry::Vacant(entry) if factor == 1.0 => drop(entry.insert(binary.clone())),
            entry => Arc::make_mut(entry.or_insert_with(|| Arc::new(BinaryTally::new(&binary.path))))
                .add(binary, factor),
        }
    }

    /// The counts of one series of build `id`, if it has any.
    pub fn counts_mut(&mut self, id: &BinaryId, series: &Series) -> Option<&mut Counts> {
        Arc::make_mut(self.binaries.get_mut(id)?).series.get_mut(series)
    }

    /// The percentage of samples that lay in a known mapping, the kernel or JIT code.
    pub fn mapped_percent(&self) -> f64 {
        100.0 - 100.0 * self.dropped.unmapped as f64 / self.samples.max(1) as f64
    }
}
