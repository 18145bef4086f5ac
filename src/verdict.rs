//! Whether a profile has enough samples, judged by how well two halves of them agree.
//!
//! No number of samples is enough in itself: one loop settles in hundreds, a database in tens of thousands.
//! `docs/report.md` has the calibration against exact counts, and `scripts/calibrate-verdict` repeats it.

use foldhash::HashMap;
use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use crate::address::FileOffset;
use crate::counts::{Counts, Method, Weight};

/// Below this many samples no profile is written.
pub const LEAST_SAMPLES: u64 = 100;

/// A profile that has settled by this percentage is good.
pub const SETTLED: f64 = 90.0;

/// Executions are estimated from plain samples, which magnifies their chance error. Until there are plenty,
/// a profile must have settled further.
const PLENTY_OF_PLAIN_SAMPLES: u64 = 5000;
const SETTLED_EARLY: f64 = 97.0;

/// Fewer samples can agree and yet miss code that takes 1% of the time, one time in twenty.
const LEAST_FOR_GOOD: u64 = 300;

/// Sampled addresses are compared in blocks of this many bytes, as profiles count lines, not instructions.
const BLOCK: u32 = 64;

/// Sampling error falls with the square root of the samples, and a little slower while rare code still turns up.
const CONVERGENCE: f64 = 2.6;

/// How far a profile can be trusted, from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// No profile was written.
    Unusable,
    /// One was written, but more samples would change it.
    Thin,
    /// It has settled.
    Good,
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A verdict, its evidence, and what would improve it.
#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    /// The verdict.
    pub verdict: Verdict,
    /// The percentage of the counts that endless recording of the same work would leave where they are.
    pub settled_percent: f64,
    /// What to do about it.
    pub advice: Vec<String>,
}

/// Judges counts by themselves, without the binary, in one pass over them.
pub fn assess(counts: &Counts, method: Method) -> Assessment {
    let (samples, noun) = (counts.samples, if method == Method::Traces { "traces" } else { "samples" });
    if samples < LEAST_SAMPLES {
        let noun = if samples == 1 { noun.trim_end_matches('s') } else { noun };
        let advice = format!(
            "only {samples} {noun}, where {LEAST_SAMPLES} are needed; record for longer, while it is busy"
        );
        return Assessment { verdict: Verdict::Unusable, settled_percent: 0.0, advice: vec![advice] };
    }
    // Rounded, so that the order in which a table is summed cannot show.
    let settled_percent = (1000.0 * (1.0 - sampling_error(counts, method))).round() / 10.0;
    let plenty = if method == Method::Samples { PLENTY_OF_PLAIN_SAMPLES } else { 0 };
    let goal = if samples < plenty { SETTLED_EARLY } else { SETTLED };
    if settled_percent >= goal && samples >= LEAST_FOR_GOOD {
        return Assessment { verdict: Verdict::Good, settled_percent, advice: Vec::new() };
    }
    let to_settle = |goal: f64| ((100.0 - settled_percent) / (100.0 - goal)).powf(CONVERGENCE);
    let to_have = |wanted: u64| wanted as f64 / samples as f64;
    let times = to_settle(SETTLED).max(to_have(plenty)).min(to_settle(SETTLED_EARLY));
    let times = times.max(to_have(LEAST_FOR_GOOD)).ceil().max(2.0);
    let cause = match settled_percent < SETTLED {
        true => format!("are {}% settled, and {SETTLED}% is good", settled_percent.floor()),
        false => "are too few to show rarer code".into(),
    };
    let or_trace = if method == Method::Samples { ", or record with --trace" } else { "" };
    let advice =
        format!("its {} {noun} {cause}; record about {times} times as long{or_trace}", HumanCount(samples));
    Assessment { verdict: Verdict::Thin, settled_percent, advice: vec![advice] }
}

/// The places that a profile is made from, each with how much code ran there. Places may repeat.
pub fn executed(counts: &Counts, method: Method) -> impl Iterator<Item = (FileOffset, Weight)> {
    // A longer range is not straight-line code, and must not outweigh all that is.
    const LONGEST_RANGE: u32 = 4096;
    let ranges = counts.runs.iter().filter_map(|(run, weight)| {
        let length = run.end.inside()?.0.checked_sub(run.to.0).filter(|&length| length < LONGEST_RANGE)?;
        Some((run.to, weight.scaled((length + 1).into())))
    });
    let hits = (method == Method::Samples).then_some(&counts.hits).into_iter().flatten();
    ranges
        .chain(hits.map(|(&offset, &weight)| (offset, weight)))
        .map(|(at, weight)| (FileOffset(at.0 / BLOCK * BLOCK), weight))
}

/// The share of the weight that chance has put in the wrong block.
fn sampling_error(counts: &Counts, method: Method) -> f64 {
    let (mut blocks, mut all) = (HashMap::<_, Weight>::default(), Weight::default());
    for (block, weight) in executed(counts, method) {
        *blocks.entry(block).or_default() += weight;
        all += weight;
    }
    let Weight([first, second]) = all;
    if all.total() <= 0.0 {
        return 1.0;
    }
    let apart = |block: &Weight| match first > 0.0 && second > 0.0 {
        true => (block.0[0] / first - block.0[1] / second).abs(),
        // Samples without times all fall in one half. This is how far apart halves of independent ones would be.
        false => {
            let share = block.total() / all.total();
            (1.6 * (share * (1.0 - share) / counts.samples as f64).sqrt()).min(2.0 * share)
        }
    };
    // Each misplaced share is counted twice, and two halves lie twice as far apart as their sum from the truth.
    let error = blocks.values().map(apart).sum::<f64>() / 4.0;
    // That fails as most blocks come down to one sample: halves with nothing in common give 1/2, and show nothing.
    error + 8.0 * (error - 0.25).max(0.0).powi(2)
}
