//! Estimates how often code ran from samples, which only say where time went.
//!
//! All instructions of a basic block run equally often, so a block's count is its samples divided by
//! its instructions.

use std::collections::BTreeMap;

use super::flow::{Flow, Range, Transfer};
use crate::address::LinkAddress;
use crate::binary::decode::{Instruction, Kind, decode};
use crate::binary::elf::Elf;
use crate::binary::symbols::Symbols;
use crate::counts::Counts;

/// The count that one sample gives a block of one instruction. Profiles hold whole numbers.
const COUNT_PER_SAMPLE: f64 = 1000.0;

/// The executions that best explain the samples in `counts`.
pub fn infer(counts: &Counts, elf: &Elf, symbols: &Symbols) -> Flow {
    let scale = COUNT_PER_SAMPLE / counts.unit();
    let mut hits: BTreeMap<_, _> = (counts.hits.iter())
        .filter_map(|(&offset, weight)| Some((elf.link_address(offset)?, weight.total() * scale)))
        .collect();
    let mut flow = Flow::default();
    while let Some((&address, &weight)) = hits.first_key_value() {
        let function = symbols.containing(address).map(|symbol| symbol.start..symbol.end());
        match function.and_then(|range| decode(elf, range).ok()) {
            Some(code) => {
                add_function(&code, &hits, symbols, &mut flow);
                hits = hits.split_off(&code[code.len() - 1].end());
            }
            None => {
                flow.ranges.push(Range { first: address, last: address, count: weight as u64 / 4 });
                hits.pop_first();
            }
        }
    }
    share_out_heads(&mut flow);
    flow
}

/// Each function has one transfer from nowhere, for its whole head count. Its callers take that over.
fn share_out_heads(flow: &mut Flow) {
    flow.transfers.sort_unstable_by_key(|transfer| (transfer.to, transfer.from));
    for group in flow.transfers.chunk_by_mut(|a, b| a.to == b.to) {
        if let [head @ Transfer { from: None, .. }, calls @ ..] = group {
            head.count = head.count.saturating_sub(calls.iter().map(|call| call.count).sum());
        }
    }
    flow.transfers.retain(|transfer| transfer.count > 0);
}

fn add_function(code: &[Instruction], hits: &BTreeMap<LinkAddress, f64>, symbols: &Symbols, flow: &mut Flow) {
    let mut targets: Vec<_> = code.iter().filter_map(|instruction| instruction.target).collect();
    targets.sort_unstable();
    let same_block = |a: &Instruction, b: &Instruction| {
        (matches!(a.kind, Kind::Plain | Kind::Padding) || a.kind.is_call())
            && targets.binary_search(&b.address).is_err()
    };
    let mut head = None;
    for block in code.chunk_by(same_block) {
        let (first, last) = (block[0], block[block.len() - 1]);
        let samples: f64 = hits.range(first.address..last.end()).map(|(_, weight)| weight).sum();
        let count = (samples / block.len() as f64) as u64;
        if count == 0 {
            continue;
        }
        head.get_or_insert(count);
        flow.ranges.push(Range { first: first.address, last: last.address, count });
        flow.transfers.extend(block.iter().filter_map(|call| {
            let to = call.target.filter(|&to| call.kind.is_call() && !symbols.starting_at(to).is_empty())?;
            Some(Transfer { from: Some(call.address), to, count })
        }));
    }
    flow.transfers.push(Transfer { from: None, to: code[0].address, count: head.unwrap_or(0) });
}
