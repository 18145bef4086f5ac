//! Whether there are enough samples for a profile.

use serde::{Deserialize, Serialize};

use crate::counts::{Counts, Method};

/// Below this many samples no profile is written.
pub const LEAST_SAMPLES: u64 = 100;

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

/// A verdict, and what would improve it.
#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    /// The verdict.
    pub verdict: Verdict,
    /// What to do about it.
    pub advice: Vec<String>,
}

/// Judges counts by themselves, without the binary.
pub fn assess(counts: &Counts, method: Method) -> Assessment {
    let enough = if method == Method::Samples { 10_000 } else { 1_000 };
    let more = |wanted| {
        format!(
            "only {} samples, where {wanted} are needed; record for longer, while it is busy",
            counts.samples
        )
    };
    match counts.samples {
        ..LEAST_SAMPLES => Assessment { verdict: Verdict::Unusable, advice: vec![more(LEAST_SAMPLES)] },
        samples if samples < enough => Assessment { verdict: Verdict::Thin, advice: vec![more(enough)] },
        _ => Assessment { verdict: Verdict::Good, advice: Vec::new() },
    }
}
