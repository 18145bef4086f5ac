//! From counted branch records to a [`Flow`], leaving out what the instructions show to be impossible.
//!
//! Hardware repeats entries, keeps some from wrong paths, and loses others across interrupts.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::code::Code;
use super::flow::{Flow, Range, Transfer};
use crate::address::{FileOffset, LinkAddress};
use crate::binary::decode::{Instruction, Kind};
use crate::counts::{Run, Weight};

/// How many branch records were used, and how many were left out, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dropped {
    /// Ranges that were sound.
    pub kept_ranges: u64,
    /// Ranges that end before they start.
    pub backward_ranges: u64,
    /// Ranges that run past a call, a jump or a return, leave their function, or split an instruction.
    pub impossible_ranges: u64,
    /// Branches whose source is no branch instruction, or one that goes elsewhere.
    pub impossible_branches: u64,
    /// Entries that the hardware recorded twice in a row.
    pub repeated_branches: u64,
}

impl Dropped {
    /// The share of ranges that were left out.
    pub fn share(&self) -> f64 {
        let dropped = self.backward_ranges as f64 + self.impossible_ranges as f64;
        dropped / (dropped + self.kept_ranges as f64).max(1.0)
    }
}

/// The executions that `runs` show, counted in `unit`s of weight. `link` gives an offset's address.
///
/// An address that `code` does not hold, such as one in the PLT, is taken to be outside the binary.
pub fn flow(
    runs: &HashMap<Run, Weight>,
    unit: f64,
    link: impl Fn(FileOffset) -> Option<LinkAddress>,
    code: &Code,
) -> (Flow, Dropped) {
    let count = |weight: f64| ((weight / unit).round() as u64).clamp(1, Flow::LARGEST_COUNT);
    let inside = |offset| link(offset).filter(|&address| code.extent(address).is_some());
    // Decayed weights are not whole, so the order of their addition must be fixed.
    let mut runs: Vec<_> = runs.iter().map(|(run, weight)| (*run, weight.total())).collect();
    runs.sort_unstable_by_key(|(run, _)| (run.to, run.from, run.end));

    let mut dropped = Dropped::default();
    let (mut ranges, mut transfers) = (Vec::new(), Vec::new());
    for (run, weight) in runs {
        let Some(to) = inside(run.to) else { continue };
        if let Some(end) = link(run.end) {
            if is_straight(code, to, end) {
                dropped.kept_ranges += count(weight);
                ranges.push(((to, end), weight));
            } else if run.end == run.from {
                dropped.repeated_branches += count(weight);
                continue;
            } else if end < to {
                dropped.backward_ranges += count(weight);
            } else {
                dropped.impossible_ranges += count(weight);
            }
        }
        match inside(run.from).map(|from| branch_at(code, from, to)) {
            Some(None) => dropped.impossible_branches += count(weight),
            from => transfers.push(((to, from.flatten()), weight)),
        }
    }
    let ranges = sums(ranges).map(|((first, last), weight)| Range { first, last, count: count(weight) });
    let transfers = sums(transfers).map(|((to, from), weight)| Transfer { from, to, count: count(weight) });
    (
        Flow {
            ranges: ranges.collect(),
            transfers: transfers.collect(),
            exact_zeros: true,
            is_of_events: false,
        },
        dropped,
    )
}

fn sums<K: Ord + Copy>(mut weights: Vec<(K, f64)>) -> impl Iterator<Item = (K, f64)> {
    weights.sort_by_key(|(key, _)| *key);
    weights.dedup_by(|next, kept| {
        let same = next.0 == kept.0;
        kept.1 += if same { next.1 } else { 0.0 };
        same
    });
    weights.into_iter()
}

/// Whether control can get from `first` to `last` without a taken branch.
fn is_straight(code: &Code, first: LinkAddress, last: LinkAddress) -> bool {
    let Some(extent) = code.extent(first).filter(|extent| (first..extent.range.end).contains(&last)) else {
        return false;
    };
    let Some(start) = extent.index(first) else { return extent.instructions.is_empty() };
    // A jump that lands on the next instruction is invisible to tools that only watch addresses.
    let passes = |one: &Instruction| match one.kind {
        Kind::IndirectJump => true,
        Kind::Jump => one.target == Some(one.end()),
        kind => kind.falls_through(),
    };
    let stop = extent.instructions[start..].iter().find(|one| one.address >= last || !passes(one));
    stop.is_some_and(|one| one.address == last)
}

/// The instruction that a record of a branch from `from` to `to` can mean.
fn branch_at(code: &Code, from: LinkAddress, to: LinkAddress) -> Option<LinkAddress> {
    if code.extent(from)?.instructions.is_empty() {
        return Some(from);
    }
    let source = code.instruction(from)?;
    match source.kind {
        // AMD records a comparison that it fused with a jump under the comparison's address.
        Kind::Plain => {
            code.instruction(source.end()).filter(|next| next.target == Some(to)).map(|next| next.address)
        }
        Kind::Padding | Kind::Trap => None,
        _ => source.target.is_none_or(|target| target == to).then_some(from),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const OUTSIDE: u32 = FileOffset::OUTSIDE.0;
    const LOOP: [u8; 15] = [
        0x85, 0xff, //                    0: test %edi,%edi
        0x74, 0x0a, //                    2: je 14
        0xe8, 0xf7, 0xff, 0xff, 0xff, //  4: call 0
        0xff, 0xcf, //                    9: dec %edi
        0x75, 0xfc, //                   11: jne 9
        0x90, //                         13: nop
        0xc3, //                         14: ret
    ];

    /// Each run is `[from, to, end]`, and was seen once.
    fn flow_of(runs: &[[u32; 3]]) -> (Flow, Dropped) {
        let runs = runs.iter().map(|run| run.map(FileOffset));
        let runs = runs.map(|[from, to, end]| (Run { from, to, end }, Weight([3.0, 4.0]))).collect();
        let link = |offset: FileOffset| Some(LinkAddress(offset.inside()?.0.into()));
        flow(&runs, 7.0, link, &Code::of_bytes(LinkAddress(0), &LOOP))
    }

    fn transfer(from: Option<u64>, to: u64) -> Transfer {
        Transfer { from: from.map(LinkAddress), to: LinkAddress(to), count: 1 }
    }

    #[test]
    fn equal_ranges_add_up_whoever_entered_them() {
        let (flow, dropped) = flow_of(&[[OUTSIDE, 0, 4], [4, 0, 4]]);
        assert_eq!(flow.ranges, [Range { first: LinkAddress(0), last: LinkAddress(4), count: 2 }]);
        assert_eq!(flow.transfers, [transfer(None, 0), transfer(Some(4), 0)]);
        assert_eq!(dropped, Dropped { kept_ranges: 2, ..Dropped::default() });
    }

    #[test]
    fn bogus_ranges_are_counted_and_their_branches_kept() {
        let (backward, past_a_call, in_mid_instruction, past_the_end) =
            ([11, 9, 2], [4, 0, 11], [4, 0, 3], [2, 14, 99]);
        let (flow, dropped) = flow_of(&[backward, past_a_call, in_mid_instruction, past_the_end]);
        assert_eq!((flow.ranges.len(), flow.transfers.len()), (0, 3));
        assert_eq!(dropped, Dropped { backward_ranges: 1, impossible_ranges: 3, ..Dropped::default() });
    }

    #[test]
    fn a_repeated_entry_is_dropped_and_a_loop_is_not() {
        let (flow, dropped) = flow_of(&[[2, 14, 2], [11, 9, 11]]);
        assert_eq!(flow.transfers, [transfer(Some(11), 9)]);
        assert_eq!((dropped.repeated_branches, dropped.kept_ranges), (1, 1));
    }

    #[test]
    fn a_branch_must_match_its_instruction_or_the_one_fused_with_it() {
        let (flow, dropped) = flow_of(&[[2, 0, OUTSIDE], [13, 0, OUTSIDE], [0, 14, OUTSIDE]]);
        assert_eq!(flow.transfers, [transfer(Some(2), 14)]);
        assert_eq!(dropped.impossible_branches, 2);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn no_kept_range_runs_past_the_call(runs in prop::collection::vec([0..17u32, 0..17u32, 0..17u32], 0..40)) {
            for range in flow_of(&runs).0.ranges {
                prop_assert!(range.first <= range.last && (range.last.0 <= 4 || range.first.0 >= 9));
            }
        }
    }
}
