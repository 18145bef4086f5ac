//! Counts for the code that software traces missed, from the samples taken beside them.
//!
//! No trace covers the first milliseconds of a thread, nor any of a thread that cannot be paused. Traces
//! start where time is spent, as samples do, so the two accounts of a function's time show what is missing.

use std::collections::BTreeMap;

use super::{infer, sorted_hits};
use crate::address::LinkAddress;
use crate::binary::elf::Elf;
use crate::binary::symbols::Symbols;
use crate::counts::{Counts, Weight};
use crate::profile::flow::Flow;

/// With fewer samples, a function that no trace ran may really be cold.
const LEAST_SAMPLES: f64 = 2.5;
/// An estimate is rougher than a trace, so a shortfall must be this large a share, and this many deviations.
const LEAST_SHORTFALL: f64 = 0.25;
const LEAST_DEVIATIONS: f64 = 2.0;

/// What is known of one function. Times are in nanoseconds, and executions in bytes of code.
#[derive(Default)]
struct Seen {
    sampled_time: f64,
    traced_time: f64,
    traced_bytes: f64,
}

impl Seen {
    /// The share of its time that no trace stands for, if that is more than chance, given the time of one
    /// sample and of one trace.
    fn shortfall(&self, sample: f64, trace: f64) -> Option<f64> {
        if self.traced_bytes == 0.0 {
            return (self.sampled_time > LEAST_SAMPLES * sample).then_some(1.0);
        }
        let (missing, deviation) =
            (self.sampled_time - self.traced_time, (self.sampled_time * (sample + trace)).sqrt());
        (missing > (LEAST_DEVIATIONS * deviation).max(LEAST_SHORTFALL * self.sampled_time))
            .then(|| missing / self.sampled_time)
    }
}

/// The executions that `samples` saw and `traces` did not, in the scale of the counts of `traces`.
pub fn untraced(traces: &Counts, samples: &Counts, elf: &Elf, symbols: &Symbols) -> Flow {
    let function_at = |address| symbols.containing(address).map(|symbol| symbol.start);
    let mut functions = BTreeMap::<_, Seen>::new();
    let mut runs = Vec::from_iter(&traces.runs);
    // Weights are not whole, so the order of their addition must be fixed.
    runs.sort_unstable_by_key(|(run, _)| **run);
    for (run, weight) in runs {
        let Some((first, last)) = elf.link_address(run.to).zip(elf.link_address(run.end)) else { continue };
        functions.entry(function_at(first)).or_default().traced_bytes +=
            weight.total() / traces.unit() * bytes(first, last);
    }
    times(samples, elf)
        .for_each(|(at, time)| functions.entry(function_at(at)).or_default().sampled_time += time);
    times(traces, elf)
        .for_each(|(at, time)| functions.entry(function_at(at)).or_default().traced_time += time);
    let [sample, trace] = [samples, traces].map(time_of_one);
    let shortfalls: BTreeMap<_, _> = functions
        .iter()
        .filter_map(|(&function, seen)| Some((function, seen.shortfall(sample, trace)?)))
        .collect();
    if shortfalls.is_empty() {
        return Flow::default();
    }

    // The time that both saw gives the rate between an estimate and a trace's count.
    let mut flow = infer(samples, elf, symbols);
    let shortfall_at = |address| shortfalls.get(&function_at(address)).copied().unwrap_or(0.0);
    let estimated: f64 = (flow.ranges.iter())
        .map(|range| range.count as f64 * bytes(range.first, range.last) * (1.0 - shortfall_at(range.first)))
        .sum();
    let rate = functions.values().map(|seen| seen.traced_bytes).sum::<f64>() / estimated;
    if !rate.is_finite() {
        return Flow::default();
    }
    let keep = |address, count: &mut u64| {
        *count = ((*count as f64 * rate * shortfall_at(address)).ceil() as u64).min(Flow::LARGEST_COUNT);
        *count > 0
    };
    flow.ranges.retain_mut(|range| keep(range.first, &mut range.count));
    flow.transfers.retain_mut(|transfer| keep(transfer.to, &mut transfer.count));
    flow
}

/// How the time for which tracing was on divides among addresses.
fn times(counts: &Counts, elf: &Elf) -> impl Iterator<Item = (LinkAddress, f64)> {
    let hits = sorted_hits(counts, elf);
    let each = counts.traced_time as f64 / hits.iter().map(|hit| hit.1).sum::<f64>();
    hits.into_iter().map(move |(address, samples)| (address, samples * each))
}

/// The time that one sample or trace stands for. Fading lowers the mean, but the squared difference
/// between the halves of an address is still expected to be the sum of its squared weights.
fn time_of_one(counts: &Counts) -> f64 {
    let mut hits = Vec::from_iter(&counts.hits);
    hits.sort_unstable_by_key(|(offset, _)| **offset);
    let total: f64 = hits.iter().map(|(_, weight)| weight.total()).sum();
    let squares: f64 = hits.iter().map(|(_, Weight([first, second]))| (first - second).powi(2)).sum();
    counts.traced_time as f64 * (squares / total.powi(2)).max(1.0 / counts.samples.max(1) as f64)
}

/// A range ends where its last instruction starts, which is taken to be of the usual length.
fn bytes(first: LinkAddress, last: LinkAddress) -> f64 {
    last.0.saturating_sub(first.0) as f64 + 4.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shortfall_that_is_large_and_beyond_chance_counts() {
        let shortfall = |sampled_time, traced_time, traced_bytes| {
            Seen { sampled_time, traced_time, traced_bytes }.shortfall(1.0, 3.0)
        };
        assert_eq!(shortfall(100.0, 20.0, 5.0), Some(0.8));
        assert_eq!(shortfall(10.0, 2.0, 5.0), None);
        assert_eq!(shortfall(100_000.0, 90_000.0, 5.0), None);
        assert_eq!([shortfall(3.0, 0.0, 0.0), shortfall(2.0, 0.0, 0.0)], [Some(1.0), None]);
    }
}
