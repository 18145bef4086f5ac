//! Estimates how often code ran from samples, which only say where time went.
//!
//! Each block's samples are a rough clue to its count (`clues`). Control leaves a block as often as it
//! enters (`graph`), so the likeliest balanced flow (`network`) lets neighbours correct one another. Stacks
//! then carry the estimates between callers and callees (`calls`).

mod calls;
mod clues;
mod function;
mod graph;
mod network;
mod untraced;

use rayon::prelude::*;

use self::calls::Stacks;
use self::function::{Function, LEAST_ESTIMATE};
pub use self::untraced::untraced;
use super::flow::{Flow, Range, Transfer};
use crate::address::LinkAddress;
use crate::binary::decode::decode;
use crate::binary::elf::Elf;
use crate::binary::symbols::Symbols;
use crate::counts::Counts;

/// Profiles hold whole numbers, and estimates are often a fraction of a sample.
const COUNT_PER_SAMPLE: f64 = 1000.0;
/// Samples gather on about one instruction in this many, since a CPU retires several at once.
const RETIRED_TOGETHER: f64 = 4.0;

/// The executions that best explain the samples in `counts`.
pub fn infer(counts: &Counts, elf: &Elf, symbols: &Symbols) -> Flow {
    let unit = counts.unit();
    let mut hits = sorted_hits(counts, elf);
    let mut seen: Vec<_> = (counts.calls.iter())
        .filter_map(|(call, weight)| {
            Some((elf.link_address(call.site), elf.link_address(call.callee)?, weight.total() / unit))
        })
        .collect();
    seen.retain(|&(.., samples)| samples > 0.0);
    seen.sort_unstable_by(|a, b| (a.0, a.1).cmp(&(b.0, b.1)).then(a.2.total_cmp(&b.2)));

    let addresses = hits.iter().map(|hit| hit.0).chain(seen.iter().filter_map(|call| call.0));
    let mut functions: Vec<_> = (function_ranges(addresses.collect(), symbols).into_par_iter())
        .filter_map(|range| {
            let code = decode(elf, range.clone()).ok()?;
            let [first, end] = [range.start, range.end].map(|at| hits.partition_point(|hit| hit.0 < at));
            let mut function = Function::new(range, &code, &hits[first..end]);
            function.estimate();
            Some(function)
        })
        .collect();
    let stacks = Stacks::new(&functions, &seen);
    if !seen.is_empty() {
        stacks.share_clues(&mut functions);
        functions.par_iter_mut().for_each(Function::estimate);
    }

    let mut flow = Flow::default();
    for function in &functions {
        flow.ranges.extend(function.blocks.iter().enumerate().filter_map(|(index, block)| {
            let count = function.count(index);
            (count >= LEAST_ESTIMATE).then(|| Range {
                first: block.first,
                last: block.last,
                count: whole(count),
            })
        }));
    }
    flow.transfers.extend(stacks.calls(&functions).into_iter().map(|calls| Transfer {
        from: calls.from,
        to: functions[calls.to].range.start,
        count: whole(calls.count),
    }));
    hits.retain(|&(address, _)| calls::containing(&functions, address).is_none());
    add_each(&hits, symbols, &mut flow, |samples| whole(samples / RETIRED_TOGETHER));
    flow
}

/// The samples themselves, for an event such as cache misses, which does not flow from block to block.
pub fn as_sampled(counts: &Counts, elf: &Elf, symbols: &Symbols) -> Flow {
    let mut flow = Flow { is_of_events: true, ..Flow::default() };
    add_each(&sorted_hits(counts, elf), symbols, &mut flow, |samples| samples.round().max(1.0) as u64);
    flow
}

fn sorted_hits(counts: &Counts, elf: &Elf) -> Vec<(LinkAddress, f64)> {
    let unit = counts.unit();
    let mut hits: Vec<_> = (counts.hits.iter())
        .filter_map(|(&offset, weight)| Some((elf.link_address(offset)?, weight.total() / unit)))
        .collect();
    hits.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    hits
}

/// The functions that hold `addresses`, in order and apart.
fn function_ranges(mut addresses: Vec<LinkAddress>, symbols: &Symbols) -> Vec<std::ops::Range<LinkAddress>> {
    addresses.sort_unstable();
    let mut ranges: Vec<_> = (addresses.into_iter())
        .filter_map(|address| symbols.containing(address).map(|symbol| symbol.start..symbol.end()))
        .collect();
    ranges.dedup_by(|next, kept| next.start < kept.end);
    ranges
}

/// Lets each sampled address stand for itself, and a function's first for its head.
fn add_each(hits: &[(LinkAddress, f64)], symbols: &Symbols, flow: &mut Flow, count_of: fn(f64) -> u64) {
    let mut entered = None;
    for &(address, samples) in hits {
        let count = count_of(samples);
        flow.ranges.push(Range { first: address, last: address, count });
        if let Some(to) = symbols.containing(address).map(|symbol| symbol.start)
            && entered.replace(to) != Some(to)
        {
            flow.transfers.push(Transfer { from: None, to, count });
        }
    }
}

/// A count as profiles give it.
fn whole(estimate: f64) -> u64 {
    (estimate * COUNT_PER_SAMPLE).ceil() as u64
}
