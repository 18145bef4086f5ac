//! What samples say about how often a block ran.
//!
//! A count here is in samples: a block with a count of 1 is expected to gather as many samples as its
//! instructions cost. The constants were fitted to exact counts of C and C++ programs, on AMD Zen 5.

use std::ops::AddAssign;

use super::network::Evidence;
use crate::binary::decode::{Instruction, Kind, Work};

/// Samples beyond this many times the expected number, plus a margin for chance, are mostly a stall.
const STALL_FACTOR: f64 = 3.0;
const STALL_MARGIN: f64 = 30.0;
/// The share of those that still count, which keeps a loop hot when all its time falls on one instruction.
const STALL_CREDIT: f64 = 0.03;

/// A measurement that should equal a count times `cost`, but may be off by a wide margin.
#[derive(Clone, Copy, Debug, Default)]
pub struct Clue {
    /// What was measured.
    samples: f64,
    /// What one execution is expected to give.
    cost: f64,
    /// The most that it is worth, in samples. Costs are only guesses, so past this more samples add nothing.
    trust: f64,
}

impl AddAssign for Clue {
    fn add_assign(&mut self, other: Self) {
        self.samples += other.samples;
        self.cost += other.cost;
        self.trust += other.trust;
    }
}

impl Clue {
    /// The clue that another function's estimate of `count` gives. It rests on `samples`, and covers `share`
    /// of the calls.
    pub fn of_estimate(count: f64, samples: f64, share: f64) -> Self {
        let trust = 8.0 * share * share * (samples + 0.3) / (samples + 10.0);
        let cost = 4.0 * trust / (count + 0.001);
        Self { samples: count * cost, cost, trust }
    }

    /// The clue as evidence, if the count is near `count`.
    pub fn evidence(&self, count: f64) -> Evidence {
        if self.trust == 0.0 {
            return Evidence::default();
        }
        let expected = count * self.cost;
        let weight = self.trust / (self.trust + expected);
        let plausible = self.samples / (1.0 + self.samples / (STALL_FACTOR * expected + STALL_MARGIN));
        let believed = plausible + STALL_CREDIT * (self.samples - plausible);
        Evidence { events: weight * believed, exposure: weight * self.cost }
    }
}

/// The samples of one block.
#[derive(Clone, Copy, Debug, Default)]
pub struct BlockSamples {
    /// Those that follow instructions of a steady cost. A CPU retires several at once, so only their sum tells.
    steady: Clue,
    /// Those that follow an instruction that may take one cycle or hundreds.
    erratic: Clue,
}

impl BlockSamples {
    /// `samples` gives those at one instruction. An interrupt waits for the instruction in progress and
    /// reports the next, so they measure the instruction before it.
    pub fn new(block: &[Instruction], is_entry: bool, mut samples: impl FnMut(&Instruction) -> f64) -> Self {
        let mut sums = Self::default();
        let before = [None].into_iter().chain(block.iter().map(Some));
        for (before, instruction) in before.zip(block) {
            let (clue, cost, trust) = match before.map(|before| (before.kind, before.work)) {
                None if is_entry => (&mut sums.steady, 3.0, 1.5),
                None => (&mut sums.steady, 0.15, 0.5),
                Some((Kind::Call | Kind::IndirectCall, _)) => (&mut sums.steady, 0.7, 1.5),
                Some((_, Work::Register)) => (&mut sums.steady, 0.8, 1.0),
                Some((_, Work::Compare)) => (&mut sums.steady, 0.35, 1.5),
                Some((_, Work::Stack)) => (&mut sums.steady, 0.6, 1.5),
                Some((_, Work::Store)) => (&mut sums.steady, 0.5, 1.0),
                Some((_, Work::Load)) => (&mut sums.erratic, 1.5, 0.2),
                Some((_, Work::Slow)) => (&mut sums.erratic, 8.0, 0.2),
            };
            *clue += Clue { samples: samples(instruction), cost, trust };
        }
        sums
    }

    /// How many there are.
    pub fn total(&self) -> f64 {
        self.steady.samples + self.erratic.samples
    }

    /// The samples as evidence, if the block's count is near `count`.
    pub fn evidence(&self, count: f64) -> Evidence {
        self.steady.evidence(count) + self.erratic.evidence(count)
    }
}
