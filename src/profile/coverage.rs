//! How often each byte of code ran: the overlapping ranges of a [`Flow`], swept into disjoint spans.

use std::ops::Range;

use super::code::Code;
use super::flow::Flow;
use crate::address::LinkAddress;

/// Addresses with one count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Span {
    start: LinkAddress,
    end: LinkAddress,
    count: u64,
}

/// What is known of a stretch of code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heat {
    /// The largest count of any of its instructions.
    pub count: u64,
    /// The sum of the counts of its bytes, which is how LLVM's tools weigh code.
    pub weight: u64,
}

/// Execution counts by address.
#[derive(Debug)]
pub struct Coverage {
    spans: Vec<Span>,
    exact_zeros: bool,
}

impl Coverage {
    /// Sweeps the ranges of `flow`. `code` gives the length of each one's last instruction.
    pub fn new(flow: &Flow, code: &Code) -> Self {
        let mut steps = Vec::with_capacity(2 * flow.ranges.len());
        for range in &flow.ranges {
            let end =
                code.instruction(range.last).map_or(range.last.0.saturating_add(1), |last| last.end().0);
            let count = i128::from(range.count);
            steps.extend([(range.first, count, 1), (LinkAddress(end), -count, -1)]);
        }
        steps.sort_unstable_by_key(|(address, ..)| *address);
        let (mut spans, mut count, mut open) = (Vec::new(), 0, 0);
        for &[(start, more, opened), (end, ..)] in steps.array_windows() {
            count += more;
            open += opened;
            if open > 0 && start < end {
                spans.push(Span { start, end, count: count.clamp(0, Flow::LARGEST_COUNT.into()) as u64 });
            }
        }
        Self { spans, exact_zeros: flow.exact_zeros }
    }

    /// The count of the instruction at `address`; zero if no range covers it.
    pub fn count(&self, address: LinkAddress) -> u64 {
        self.from(address).first().filter(|span| span.start <= address).map_or(0, |span| span.count)
    }

    /// The heat of `range`, unless nothing is known of it.
    pub fn heat(&self, range: Range<LinkAddress>) -> Option<Heat> {
        let mut heat = self.exact_zeros.then(Heat::default);
        for span in self.from(range.start).iter().take_while(|span| span.start < range.end) {
            let bytes = span.end.min(range.end).0.saturating_sub(span.start.max(range.start).0);
            let heat = heat.get_or_insert_default();
            heat.count = heat.count.max(span.count);
            heat.weight = heat.weight.saturating_add(span.count.saturating_mul(bytes));
        }
        heat
    }

    /// The weight of all of `ranges`.
    pub fn weight(&self, ranges: &[Range<LinkAddress>]) -> u64 {
        let heats = ranges.iter().filter_map(|range| self.heat(range.clone()));
        heats.fold(0, |sum, heat| sum.saturating_add(heat.weight))
    }

    fn from(&self, address: LinkAddress) -> &[Span] {
        &self.spans[self.spans.partition_point(|span| span.end <= address)..]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::profile::flow;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn an_address_counts_the_ranges_over_it(ranges in prop::collection::vec((0..30u64, 0..9u64, 0..5u64), 0..12)) {
            let ranges = ranges.iter().map(|&(first, more, count)| {
                flow::Range { first: LinkAddress(first), last: LinkAddress(first + more), count }
            });
            let flow = Flow { ranges: ranges.collect(), ..Flow::default() };
            let coverage = Coverage::new(&flow, &Code::default());
            for address in (0..40).map(LinkAddress) {
                let over = flow.ranges.iter().filter(|range| (range.first..=range.last).contains(&address));
                let expected = over.map(|range| range.count).reduce(|a, b| a + b);
                let heat = coverage.heat(address..LinkAddress(address.0 + 1));
                prop_assert_eq!(heat.map(|heat| heat.count), expected);
                prop_assert_eq!(coverage.count(address), expected.unwrap_or(0));
            }
        }
    }
}
