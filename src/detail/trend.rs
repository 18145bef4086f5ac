//! How a profile develops from roll to roll.

use serde::{Deserialize, Serialize};

use crate::counts::{Counts, Method};
use crate::verdict;

/// With more rolls than this, every second one is forgotten.
const MAX_ROLLS: usize = 64;

/// Blocks are hashed into this many bins, so that the last roll's profile takes little room.
const BINS: usize = 1 << 13;

/// A roll that brought new samples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Roll {
    /// The samples that the profile was made from.
    pub samples: u64,
    /// As in the summary.
    pub settled_percent: f64,
    /// The percentage of the counts that moved since the roll before. The first has none.
    pub moved_percent: Option<f64>,
}

/// One binary's rolls so far.
#[derive(Default)]
pub struct Trend {
    /// The oldest first.
    pub rolls: Vec<Roll>,
    shares: Vec<f32>,
    method: Option<Method>,
}

impl Trend {
    /// Notes a roll of `counts`, unless they have not grown. Another method starts another trend.
    pub fn note(&mut self, counts: &Counts, method: Method, settled_percent: f64) {
        if self.method != Some(method) {
            *self = Self { method: Some(method), ..Self::default() };
        }
        if self.rolls.last().is_some_and(|last| last.samples == counts.samples) {
            return;
        }
        let mut shares = vec![0.0; BINS];
        for (block, weight) in verdict::executed(counts, method) {
            shares[(block.0.wrapping_mul(0x9e37_79b9) >> (32 - BINS.ilog2())) as usize] += weight.total();
        }
        let total = shares.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        shares.iter_mut().for_each(|share| *share /= total);
        let apart: f64 =
            shares.iter().zip(&self.shares).map(|(new, old)| (new - f64::from(*old)).abs()).sum();
        let moved_percent = self.rolls.last().map(|_| (500.0 * apart).round() / 10.0);
        if self.rolls.len() == MAX_ROLLS {
            self.rolls = self.rolls.iter().copied().step_by(2).collect();
        }
        self.rolls.push(Roll { samples: counts.samples, settled_percent, moved_percent });
        self.shares = shares.into_iter().map(|share| share as f32).collect();
    }
}
