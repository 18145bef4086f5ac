//! Raw counts of one binary under one event, by file offset.
//!
//! These add up across rolls, runs and hosts, which finished profiles cannot: a line's count is a
//! maximum. Their size follows the distinct addresses seen, never the number of samples.

use std::hash::{Hash, Hasher};
use std::ops::AddAssign;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::address::FileOffset;

/// How counts were gathered, from the least exact to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// Sampled addresses alone.
    Samples,
    /// Branch traces made in software.
    Traces,
    /// The CPU's branch records.
    Branches,
}

impl std::fmt::Display for Method {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A sum of sampling periods, so that counts taken at different rates can be added.
///
/// Each sample falls wholly into one of two halves. How well the halves agree tells whether there are
/// enough samples. Periods are whole numbers, so sums are exact, in any order, up to 2^53.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Weight(pub [f64; 2]);

impl Weight {
    /// The weight of one sample.
    #[inline]
    pub fn of_sample(period: f64, second_half: bool) -> Self {
        // The half is random, so a branch on it would be mispredicted every other time.
        let second = period * f64::from(u8::from(second_half));
        Self([period - second, second])
    }

    /// Both halves together.
    pub fn total(self) -> f64 {
        self.0[0] + self.0[1]
    }

    /// This weight times `factor`.
    pub fn scaled(self, factor: f64) -> Self {
        Self(self.0.map(|half| half * factor))
    }
}

impl AddAssign for Weight {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.0 = [self.0[0] + other.0[0], self.0[1] + other.0[1]];
    }
}

/// A taken branch and the straight-line code after it. One count gives both an edge and a range.
///
/// Any field may be [`FileOffset::OUTSIDE`]. Nothing has checked the range against the instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Run {
    /// The branch instruction.
    pub from: FileOffset,
    /// Its target, where the range starts.
    pub to: FileOffset,
    /// The next taken branch, where the range ends, inclusive. The newest branch of a sample has none.
    pub end: FileOffset,
}

impl Hash for Run {
    // One write is one multiplication in foldhash, and this runs once per branch.
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state
            .write_u128(u128::from(self.from.0) | u128::from(self.to.0) << 32 | u128::from(self.end.0) << 64);
    }
}

/// A call that was in progress in a sampled stack. Its weight is time spent below it, not calls made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Call {
    /// The last byte of the call instruction, or [`FileOffset::OUTSIDE`] for a caller in another binary.
    pub site: FileOffset,
    /// Some address inside the callee: its own sampled address or call site.
    pub callee: FileOffset,
}

/// The call instructions that lead to a function, outermost first, back to where the binary was entered.
pub type Context = Box<[FileOffset]>;

/// Stands for the context of a sample whose stack may lack a caller.
pub const DOUBTFUL_CONTEXT: &[FileOffset] = &[FileOffset::OUTSIDE];

/// Removes every immediate repeat of a sequence of calls, shortest first, as llvm-profgen does. Recursion
/// would otherwise make a context of each depth.
pub fn fold_recursion<T: Copy + PartialEq>(calls: &mut Vec<T>) {
    let mut period = 1;
    while 2 * period <= calls.len() {
        let (mut kept, mut repeated) = (period, 0);
        for index in period..calls.len() {
            calls[kept] = calls[index];
            repeated = if calls[kept] == calls[kept - period] { repeated + 1 } else { 0 };
            kept += 1;
            if repeated == period {
                (kept, repeated) = (kept - period, 0);
            }
        }
        calls.truncate(kept);
        period += 1;
    }
}

/// Everything counted for one binary, event and [`Method`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counts {
    /// Samples whose own address lay in the binary. Never scaled.
    pub samples: u64,
    /// Their weight.
    pub weight: Weight,
    /// Nanoseconds of CPU time while tracing was on: what the traces stand for, or what the samples beside
    /// them show. The two tell how much the traces missed. Scaled as weights are.
    pub traced_time: u64,
    /// Weight by sampled address. For [`Method::Traces`], CPU time by the address at which they start.
    pub hits: HashMap<FileOffset, Weight>,
    /// Weight by taken branch. Empty for [`Method::Samples`].
    pub runs: HashMap<Run, Weight>,
    /// Weight by call. Only for [`Method::Samples`], and only where samples have stacks.
    pub calls: HashMap<Call, Weight>,
    /// `runs` again, by the context of each range. Only when a context-sensitive profile is wanted.
    pub contexts: HashMap<Context, HashMap<Run, Weight>>,
}

impl Counts {
    /// The weight of an average sample. A weight divided by this is a count, as profiles give them.
    pub fn unit(&self) -> f64 {
        if self.samples == 0 { 1.0 } else { self.weight.total() / self.samples as f64 }
    }

    /// Adds `other`, with its weights multiplied by `factor`.
    pub fn add(&mut self, other: &Self, factor: f64) {
        self.samples = self.samples.saturating_add(other.samples);
        self.traced_time = self.traced_time.saturating_add((other.traced_time as f64 * factor) as u64);
        self.weight += other.weight.scaled(factor);
        add_table(&mut self.hits, &other.hits, factor);
        add_table(&mut self.runs, &other.runs, factor);
        add_table(&mut self.calls, &other.calls, factor);
        for (context, runs) in &other.contexts {
            add_table(self.contexts.entry(context.clone()).or_default(), runs, factor);
        }
    }

    /// Multiplies its weights by `factor`.
    pub fn scale(&mut self, factor: f64) {
        self.traced_time = (self.traced_time as f64 * factor) as u64;
        let runs = self.contexts.values_mut().chain([&mut self.runs]).flat_map(HashMap::values_mut);
        let entries = self.hits.values_mut().chain(self.calls.values_mut()).chain(runs);
        entries.chain([&mut self.weight]).for_each(|weight| *weight = weight.scaled(factor));
    }

    /// The weight of each table entry, in no particular order.
    pub fn weights(&self) -> impl Iterator<Item = Weight> {
        let runs = self.contexts.values().chain([&self.runs]).flat_map(HashMap::values);
        self.hits.values().chain(self.calls.values()).chain(runs).copied()
    }

    /// The number of table entries, which is what memory follows.
    pub fn entries(&self) -> usize {
        self.hits.len()
            + self.runs.len()
            + self.calls.len()
            + self.contexts.values().map(HashMap::len).sum::<usize>()
    }
}

fn add_table<K: Copy + Eq + Hash>(sum: &mut HashMap<K, Weight>, other: &HashMap<K, Weight>, factor: f64) {
    for (key, weight) in other {
        *sum.entry(*key).or_default() += weight.scaled(factor);
    }
}
