//! The counting tables. A branch costs one hash update, which later gives both its edge and its range.

use std::hash::Hash;

use foldhash::HashMap;

use crate::address::{Branch, FileOffset, Pid, RuntimeAddress};
use crate::counts::{Counts, Method, Run, Weight};
use crate::perf::event::Event;
use crate::perf::sample::{self, BranchEntry, Sample};
use crate::process::resolve::{Resolver, Span};
use crate::process::space::ModuleKey;
use crate::tally::Tally;
use crate::unit::Unit;

/// Where a sample fell.
#[derive(Clone, Copy)]
pub struct Sighting {
    pub pid: Pid,
    pub address: RuntimeAddress,
    pub offset: FileOffset,
}

/// The counts of one module, event and method.
#[derive(Clone, Default)]
pub struct Table {
    pub counts: Counts,
    pub hugepage_samples: u64,
    /// The sum of its samples' own periods.
    pub periods: u64,
    /// The times of its first and last samples.
    pub seen: Option<(u64, u64)>,
    /// Its last sample, until the survey of residency takes it.
    pub sighting: Option<Sighting>,
}

impl Table {
    /// What its weights stand for, if samples of `event` can be weighed in more than one way.
    pub fn unit(&self, event: &Event) -> Option<Unit> {
        let time = Unit::Time { nanoseconds: self.counts.weight.total() as u64, occurrences: self.periods };
        match event {
            Event { is_timer: true, .. } | Event { traces: true, .. } => None,
            Event { weighs_time: true, .. } => (self.periods > 0).then_some(time),
            _ => Some(Unit::Occurrences),
        }
    }
}

/// A module, the index of an event, and a method.
pub type TableKey = (ModuleKey, u16, Method);

/// The tables, with the two that were used last close at hand: a program and its C library take turns.
#[derive(Clone, Default)]
pub struct Tables {
    pub list: Vec<(TableKey, Table)>,
    positions: HashMap<TableKey, usize>,
    recent: [usize; 2],
}

impl Tables {
    #[inline(always)]
    fn get(&mut self, key: TableKey) -> &mut Table {
        let is_it = |&position: &usize| self.list.get(position).is_some_and(|(known, _)| *known == key);
        let position = self.recent.into_iter().find(is_it).unwrap_or_else(|| self.look_up(key));
        &mut self.list[position].1
    }

    fn look_up(&mut self, key: TableKey) -> usize {
        let position = *self.positions.entry(key).or_insert(self.list.len());
        if position == self.list.len() {
            self.list.push((key, Table::default()));
        }
        self.recent = [position, self.recent[0]];
        position
    }
}

/// Adds to a key that is nearly always there already, which `entry` is slower at.
#[inline(always)]
fn add<K: Hash + Eq>(table: &mut HashMap<K, Weight>, key: K, weight: Weight) {
    match table.get_mut(&key) {
        Some(sum) => *sum += weight,
        None => drop(table.insert(key, weight)),
    }
}

/// All that has been counted since the last snapshot.
#[derive(Clone, Default)]
pub struct Counter {
    /// What became of the records. Its binaries, events and stacks are filled in for a snapshot.
    pub tally: Tally,
    pub tables: Tables,
    pub samples_by_event: Vec<u64>,
}

#[inline]
pub fn weight_of(sample: &Sample, event: &Event) -> Weight {
    Weight::of_sample(event.weight.unwrap_or(sample.period) as f64, is_in_second_half(sample, event))
}

/// A sample's time picks its half, so that the choice is the same however a run is split up. The tracer
/// sets the lowest bit of a trace's.
#[inline]
fn is_in_second_half(sample: &Sample, event: &Event) -> bool {
    let mixed = (sample.time ^ sample.time >> 17).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (if event.traces { sample.time & 1 } else { mixed >> 63 }) == 1
}

#[inline]
pub fn method_of(sample: &Sample, event: &Event) -> Method {
    match (event.traces, event.has_all_branches() && !sample.branches.is_empty()) {
        (true, _) => Method::Traces,
        (false, true) => Method::Branches,
        (false, false) => Method::Samples,
    }
}

impl Counter {
    /// Notes that a sample was read.
    #[inline]
    pub fn read(&mut self, event: Option<u16>) {
        self.tally.samples += 1;
        if let Some(index) = event.map(usize::from) {
            if self.samples_by_event.len() <= index {
                self.samples_by_event.resize(index + 1, 0);
            }
            self.samples_by_event[index] += 1;
        }
    }

    /// Counts a sample's own address.
    #[inline(always)]
    pub fn hit(&mut self, span: &Span, offset: FileOffset, sample: &Sample, index: u16, event: &Event) {
        let table = self.tables.get((span.module, index, method_of(sample, event)));
        let mut weight = weight_of(sample, event);
        table.counts.samples += 1;
        table.counts.weight += weight;
        if event.traces {
            table.counts.traced_time = table.counts.traced_time.saturating_add(sample.cpu_time);
            weight = Weight::of_sample(sample.cpu_time as f64, is_in_second_half(sample, event));
        }
        add(&mut table.counts.hits, offset, weight);
        table.periods = table.periods.saturating_add(sample.period);
        table.hugepage_samples += u64::from(span.deduced);
        table.seen.get_or_insert((sample.time, 0)).1 = sample.time;
        table.sighting = Some(Sighting { pid: sample.pid, address: sample.ip, offset });
    }

    /// Counts a sample's branches, each in the binaries at its two ends.
    pub fn branches(&mut self, resolver: &mut Resolver, sample: &Sample, index: u16, event: &Event) {
        let method = method_of(sample, event);
        if method == Method::Samples {
            return;
        }
        let (weight, dropped) = (weight_of(sample, event), &mut self.tally.dropped_branches);
        let mut entries = without_repeat(sample, event);
        dropped.repeated += (sample.branches.len() - entries.len()) as u64;
        // The source of the next newer branch, which ends this branch's range.
        let mut newer: Option<(ModuleKey, FileOffset)> = None;
        while let Some(entry) = entries.split_off_first() {
            if sample::is_wrong_path(entry) {
                dropped.wrong_path += 1;
                continue;
            }
            let Branch { from, to } = sample::branch(entry);
            let in_kernel = |address: RuntimeAddress| address.0 >> 63 == 1;
            dropped.kernel += u64::from(in_kernel(from) || in_kernel(to));
            let mut find = |address| resolver.find(address).ok();
            let (target, source) = (find(to), find(from).map(|(span, offset)| (span.module, offset)));
            if let Some((module, from)) =
                source.filter(|source| target.is_none_or(|(span, _)| span.module != source.0))
            {
                let leaving = Run { from, to: FileOffset::OUTSIDE, end: FileOffset::OUTSIDE };
                add(&mut self.tables.get((module, index, method)).counts.runs, leaving, weight);
            }
            let end = std::mem::replace(&mut newer, source);
            let Some((span, to)) = target else { continue };
            let within = |place: Option<(ModuleKey, FileOffset)>| {
                place.filter(|place| place.0 == span.module).map_or(FileOffset::OUTSIDE, |place| place.1)
            };
            let runs = &mut self.tables.get((span.module, index, method)).counts.runs;
            add(runs, Run { from: within(source), to, end: within(end) }, weight);
            if let Some(end) = within(source).inside() {
                newer = Some((span.module, count_within(runs, &span, &mut entries, end, weight)));
            }
        }
    }

    /// The number of table entries.
    pub fn entries(&self) -> usize {
        self.tables.list.iter().map(|(_, table)| table.counts.entries()).sum()
    }
}

/// Counts the leading `entries` that stay within `span`, which is nearly all of them, and takes them off.
/// `end` is the source of the next newer branch; the source of the last one counted is given back.
#[inline(never)]
fn count_within(
    runs: &mut HashMap<Run, Weight>,
    span: &Span,
    entries: &mut &[BranchEntry],
    mut end: FileOffset,
    weight: Weight,
) -> FileOffset {
    while let Some((entry, older)) = entries.split_first() {
        let branch = sample::branch(entry);
        let (Some(from), Some(to), false) =
            (span.offset(branch.from), span.offset(branch.to), sample::is_wrong_path(entry))
        else {
            break;
        };
        add(runs, Run { from, to, end }, weight);
        (end, *entries) = (from, older);
    }
    end
}

/// The branches of a sample that truly ran, newest first.
pub fn sound_branches<'a>(sample: &Sample<'a>, event: &Event) -> impl Iterator<Item = Branch> + use<'a> {
    without_repeat(sample, event).iter().filter(|entry| !sample::is_wrong_path(entry)).map(sample::branch)
}

/// A sample's entries, less the newest if hardware has recorded it twice. Only a short loop can truly repeat a branch.
#[inline]
fn without_repeat<'a>(sample: &Sample<'a>, event: &Event) -> &'a [BranchEntry] {
    const LONGEST_LOOP: u64 = 0x1000;
    let [newest, second, ..] = sample.branches else { return sample.branches };
    let branch = sample::branch(newest);
    let repeats = branch == sample::branch(second) && branch.from.0.wrapping_sub(branch.to.0) > LONGEST_LOOP;
    &sample.branches[usize::from(repeats && !event.traces)..]
}
