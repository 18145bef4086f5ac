//! Executions by link address, from which every kind of profile is built.
//!
//! Branch records give a flow directly, and plain samples give an estimate of one.

use std::borrow::Cow;

use crate::address::LinkAddress;

/// Straight-line code that ran from end to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Range {
    /// Its first instruction.
    pub first: LinkAddress,
    /// The start of its last instruction.
    pub last: LinkAddress,
    /// How often it ran.
    pub count: u64,
}

/// A taken branch: a jump, a call or a return.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Transfer {
    /// The start of the branch instruction, unless it lies in another binary or is not known.
    pub from: Option<LinkAddress>,
    /// Its target. A transfer to a function's entry adds to that function's head count.
    pub to: LinkAddress,
    /// How often it was taken.
    pub count: u64,
}

/// How often the code of one binary ran.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    /// In any order. They may overlap: an instruction's count is the sum of the ranges that cover it.
    pub ranges: Vec<Range>,
    /// In any order. Repeats add up.
    pub transfers: Vec<Transfer>,
    /// Whether code of a sampled function that no range covers is known to be cold, rather than merely
    /// missed. If not, profiles leave such code out and the compiler infers its count; only a range with
    /// a count of zero then gives an explicit zero.
    pub exact_zeros: bool,
    /// Whether the counts are of an event such as cache misses, so that one instruction's say nothing of the next.
    pub is_of_events: bool,
}

impl Flow {
    /// GCC scales counts within signed 64-bit integers, and needs the headroom above this.
    pub const LARGEST_COUNT: u64 = 1 << 48;

    /// This flow and `more` together.
    pub fn with(&self, more: &Self) -> Cow<'_, Self> {
        let mut sum = Cow::Borrowed(self);
        if !more.ranges.is_empty() {
            sum.to_mut().ranges.extend(&more.ranges);
            sum.to_mut().transfers.extend(&more.transfers);
        }
        sum
    }

    /// An address in each function that it touches.
    pub fn addresses(&self) -> impl Iterator<Item = LinkAddress> {
        let ends = self.transfers.iter().flat_map(|transfer| [transfer.from, Some(transfer.to)]).flatten();
        self.ranges.iter().map(|range| range.first).chain(ends)
    }
}
