//! Works out what share of a profile's counts a compiler applied.
//!
//! A count is read if the compiler shows it at its own line, alone or in a sum of inlined copies. A record is
//! applied if one of its larger counts is read. A compiler takes one count for a block, and skips jumps and
//! intrinsics, so a line is also applied with another of its block: one in the same compiled function that has
//! exactly the same count.

use std::collections::{BTreeMap, BTreeSet};

use tempfile::TempDir;

use super::compilers::{Location, Record};
use super::sightings::{Sightings, stem};

/// What a compiler made of a profile.
#[derive(Debug)]
pub struct Applied {
    /// The percentage of all counts that it applied.
    pub percent: f64,
    /// The percentage that it was seen to read at their own line.
    pub percent_read: f64,
    /// The names of the records of which it read one of the larger counts.
    pub names: Vec<String>,
    /// The sum of the counts that were not applied, by the name of their records, largest first.
    pub missed: Vec<(String, u64)>,
    /// What was weighed.
    pub records: Vec<Record>,
    /// Its remarks or its dumps.
    pub output: String,
    /// The folder that holds the new program, which is called `rebuilt`.
    pub folder: TempDir,
    sightings: Sightings,
    /// The weight of each record that was not applied.
    lost: Vec<u64>,
}

impl Applied {
    pub fn new(records: Vec<Record>, sightings: Sightings, output: String, folder: TempDir) -> Self {
        let read = read_lines(&records, &sightings);
        let (lost, all) = (lost_weights(&records, &read), || records.iter().zip(&read));
        let mut missed = BTreeMap::<String, u64>::new();
        for (record, lost) in records.iter().zip(&lost).filter(|(_, lost)| **lost > 0) {
            *missed.entry(record.name.clone()).or_default() += lost;
        }
        let mut missed = Vec::from_iter(missed);
        missed.sort_by_key(|(_, sum)| std::cmp::Reverse(*sum));
        let read_weight: u64 = all().flat_map(|(record, read)| read_counts(record, read)).sum();
        let matched = all().filter(|(record, read)| is_mostly_read(record, read));
        Self {
            percent: percent_applied(records.iter().zip(&lost)),
            percent_read: 100.0 * read_weight as f64 / weight(&records) as f64,
            names: matched.map(|(record, _)| record.name.clone()).collect(),
            missed,
            records,
            output,
            folder,
            sightings,
            lost,
        }
    }

    /// What the same output shows of other `records`.
    pub fn of(self, records: Vec<Record>) -> Self {
        Self::new(records, self.sightings, self.output, self.folder)
    }

    /// The percentage that was applied of the records that are not `left_out`.
    pub fn percent_without(&self, left_out: impl Fn(&Record) -> bool) -> f64 {
        percent_applied(self.records.iter().zip(&self.lost).filter(|(record, _)| !left_out(record)))
    }

    /// The percentages that the same output gives if each count is wrong by 37%, and if each name is another's.
    pub fn controls(&self) -> [f64; 2] {
        let (mut miscounted, mut misnamed) = (self.records.clone(), self.records.clone());
        miscounted
            .iter_mut()
            .flat_map(|record| &mut record.counts)
            .for_each(|count| *count += *count * 37 / 100);
        let names =
            Vec::from_iter(BTreeSet::from_iter(self.records.iter().map(|record| record.name.clone())));
        for record in &mut misnamed {
            let index = names.binary_search(&record.name).unwrap();
            record.name.clone_from(&names[(index + names.len() / 2) % names.len()]);
        }
        [miscounted, misnamed].map(|records| {
            percent_applied(
                records.iter().zip(&lost_weights(&records, &read_lines(&records, &self.sightings))),
            )
        })
    }

    /// Fails unless at least `percent` of the weight was applied.
    #[track_caller]
    pub fn assert_at_least(&self, percent: f64) {
        assert!(self.percent >= percent, "only {:.1}% was applied; missed: {:?}", self.percent, self.missed);
    }
}

/// The sum of all counts.
pub fn weight(records: &[Record]) -> u64 {
    records.iter().flat_map(|record| &record.counts).sum()
}

fn percent_applied<'a>(losses: impl Iterator<Item = (&'a Record, &'a u64)>) -> f64 {
    let (all, lost) = losses
        .fold((0, 0), |(all, lost), (record, more)| (all + record.counts.iter().sum::<u64>(), lost + more));
    100.0 - 100.0 * lost as f64 / all as f64
}

fn lost_weights(records: &[Record], read: &[BTreeSet<Location>]) -> Vec<u64> {
    let all = || records.iter().zip(read);
    let blocks: BTreeSet<_> = all()
        .flat_map(|(record, read)| read_counts(record, read).map(|count| (record.outermost(), count)))
        .collect();
    let apart = |record: &Record| {
        record.counts.iter().filter(|&&count| !blocks.contains(&(record.outermost(), count))).sum()
    };
    all().map(|(record, read)| if is_mostly_read(record, read) { 0 } else { apart(record) }).collect()
}

/// The lines of each record that the compiler read.
///
/// Where it does not inline a call again, the callee is compiled by itself, with the sum of such copies. So
/// each copy is looked for in its outermost caller first, then in the next, and last as a function of its own.
fn read_lines(records: &[Record], sightings: &Sightings) -> Vec<BTreeSet<Location>> {
    let mut copies = BTreeMap::<_, Vec<usize>>::new();
    for (index, record) in records.iter().enumerate() {
        let callers = record.callers.iter().map(|(name, at)| (stem(name), *at));
        let path: Vec<_> = callers.chain([(stem(&record.name), (0, 0))]).collect();
        for start in 0..path.len() {
            copies.entry((path.len() - start, path[start..].to_vec())).or_default().push(index);
        }
    }
    let mut read = vec![BTreeSet::new(); records.len()];
    for ((depth, path), copies) in copies.iter().rev() {
        let unread = |read: &[BTreeSet<_>]| {
            Vec::from_iter(copies.iter().copied().filter(|&one| !is_mostly_read(&records[one], &read[one])))
        };
        let look_for = |group: &[usize], read: &mut [BTreeSet<Location>]| {
            let mut sums = BTreeMap::<_, u64>::new();
            for (at, count) in group.iter().flat_map(|&one| records[one].lines()) {
                *sums.entry(at).or_default() += count;
            }
            for (at, sum) in sums {
                // A sum can lack a small copy that the compiler met too late.
                let slack =
                    if sightings.of_blocks { sum / 50 } else { sum / 100 * u64::from(group.len() > 1) };
                if sum > 0 && sightings.has(&path[0].0, &path[depth - 1].0, at.0, sum, slack) {
                    group.iter().for_each(|&one| _ = read[one].insert(at));
                }
            }
        };
        unread(&read).into_iter().for_each(|one| look_for(&[one], &mut read));
        look_for(&unread(&read), &mut read);
        look_for(copies, &mut read);
    }
    read
}

fn is_mostly_read(record: &Record, read: &BTreeSet<Location>) -> bool {
    let largest = record.counts.iter().copied().max().unwrap_or(0);
    read_counts(record, read).any(|count| count > largest / 2)
}

fn read_counts(record: &Record, read: &BTreeSet<Location>) -> impl Iterator<Item = u64> {
    record.lines().filter(|(at, _)| read.contains(at)).map(|(_, count)| count)
}
