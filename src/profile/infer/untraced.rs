//! Counts for the code that software traces missed, from the samples taken beside them.
//!
//! No trace covers the first milliseconds of a thread, nor any of a thread that cannot be paused. The two
//! accounts of CPU time tell how much was missed, and it goes to the functions that lack traces the most.

use std::collections::BTreeMap;

use super::{infer, sorted_hits};
use crate::address::LinkAddress;
use crate::binary::elf::Elf;
use crate::binary::symbols::Symbols;
use crate::counts::Counts;
use crate::profile::flow::Flow;

/// With fewer samples, a function may be as cold as its traces say.
const LEAST_SAMPLES: f64 = 2.5;
/// An estimate can be this many times too large, as for code that waits on memory.
const LEAST_SHORTFALL: f64 = 4.0;
/// The share of time by which the two accounts differ by chance.
const CHANCE: f64 = 0.03;

/// What is known of one function. Executions are weighed by the bytes of their code.
#[derive(Default)]
struct Seen {
    samples: f64,
    traced: f64,
    estimated: f64,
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
        functions.entry(function_at(first)).or_default().traced +=
            weight.total() / traces.unit() * bytes(first, last);
    }
    for (address, samples) in sorted_hits(samples, elf) {
        functions.entry(function_at(address)).or_default().samples += samples;
    }
    let missed = 1.0 - CHANCE - traces.traced_time as f64 / samples.traced_time.max(1) as f64;
    if missed <= 0.0 && !functions.values().any(|seen| seen.traced == 0.0 && seen.samples >= LEAST_SAMPLES) {
        return Flow::default();
    }

    let mut flow = infer(samples, elf, symbols);
    for range in &flow.ranges {
        functions.entry(function_at(range.first)).or_default().estimated +=
            range.count as f64 * bytes(range.first, range.last);
    }
    let factors = factors(&functions, missed * samples.samples as f64);
    let keep = |address, count: &mut u64| {
        let factor = factors.get(&function_at(address));
        factor
            .inspect(|&factor| {
                *count = ((*count as f64 * factor).round() as u64).clamp(1, Flow::LARGEST_COUNT)
            })
            .is_some()
    };
    flow.ranges.retain_mut(|range| keep(range.first, &mut range.count));
    flow.transfers.retain_mut(|transfer| keep(transfer.to, &mut transfer.count));
    flow
}

/// What to multiply each function's estimate by, if the traces missed the time of so many samples.
fn factors<Key: Ord + Copy>(functions: &BTreeMap<Key, Seen>, mut missed_samples: f64) -> BTreeMap<Key, f64> {
    let traced = functions.values().filter(|seen| seen.traced > 0.0);
    let (by_traces, by_samples) =
        traced.fold((0.0, 0.0), |sums, seen| (sums.0 + seen.traced, sums.1 + seen.estimated));
    let rate = if by_samples > 0.0 { by_traces / by_samples } else { 0.0 };
    let mut lacking: Vec<_> = (functions.iter())
        .map(|(&key, seen)| (seen.traced / (seen.estimated * rate), key, seen.samples))
        .filter(|&(covered, _, samples)| covered < 1.0 / LEAST_SHORTFALL && samples >= LEAST_SAMPLES)
        .collect();
    lacking.sort_by(|a, b| a.0.total_cmp(&b.0));
    let factors = lacking.into_iter().map(|(covered, key, samples)| {
        let share = if covered == 0.0 { 1.0 } else { (missed_samples / samples).min(1.0 - covered) };
        missed_samples -= share.max(0.0) * samples;
        (key, share * rate)
    });
    factors.filter(|&(_, factor)| factor > 0.0).collect()
}

/// A range ends where its last instruction starts, which is taken to be of the usual length.
fn bytes(first: LinkAddress, last: LinkAddress) -> f64 {
    last.0.saturating_sub(first.0) as f64 + 4.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missed_time_goes_to_the_functions_with_the_fewest_traces_and_no_further() {
        let seen = |samples, traced| Seen { samples, traced, estimated: samples };
        let functions = BTreeMap::from([
            ("main", seen(800.0, 1978.0)),
            ("stalled", seen(100.0, 20.0)),
            ("brief", seen(100.0, 2.0)),
            ("start", seen(10.0, 0.0)),
            ("rare", seen(1.0, 0.0)),
        ]);
        assert_eq!(factors(&functions, -30.0), [("start", 2.0)].into());
        assert_eq!(factors(&functions, 60.0), [("brief", 1.0), ("start", 2.0)].into());
    }
}
