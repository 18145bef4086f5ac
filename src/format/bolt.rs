//! BOLT's `.fdata` format, the one that `llvm-bolt -data` reads with no further flag.
//!
//! Its records are edges of the control-flow graph, fall-throughs included. An edge into the middle of what
//! BOLT takes for a block makes it discard the function's whole profile.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use foldhash::HashMap;

use crate::address::LinkAddress;
use crate::binary::decode::{Instruction, Kind};
use crate::binary::symbols::Symbols;
use crate::profile::code::Extent;
use crate::profile::sampled::Sampled;

/// The file's bytes, for a flow that was counted from branches.
pub fn write_branches(sampled: &Sampled) -> Vec<u8> {
    let mut edges = BTreeMap::<(Option<LinkAddress>, LinkAddress), u64>::new();
    let mut add = |from, to, count: u64| {
        let sum = edges.entry((from, to)).or_default();
        *sum = sum.saturating_add(count);
    };
    let mut leaders = static_leaders(sampled);
    for transfer in &sampled.flow.transfers {
        let source = transfer.from.and_then(|from| sampled.code.instruction(from));
        let is_entry = !sampled.symbols.starting_at(transfer.to).is_empty();
        if source.map_or(is_entry, |source| source.kind != Kind::Return) {
            add(transfer.from, transfer.to, transfer.count);
            leaders.insert(transfer.to);
        }
    }
    for range in &sampled.flow.ranges {
        let Some(extent) = sampled.code.extent(range.first) else { continue };
        let (Some(first), Some(last)) = (extent.index(range.first), extent.index(range.last)) else {
            continue;
        };
        for index in (first + 1..=last).filter(|&index| leaders.contains(&extent.instructions[index].address))
        {
            if let Some(from) = last_real(&extent.instructions[..index], &leaders) {
                add(Some(from), extent.instructions[index].address, range.count);
            }
        }
    }
    // No range spans a call, so the edge from a call to the block after it has the count of the call.
    for pair in sampled.code.extents().iter().flat_map(|extent| extent.instructions.windows(2)) {
        if pair[0].kind.is_call() && leaders.contains(&pair[1].address) {
            let calls = sampled.coverage.count(pair[0].address);
            add(Some(pair[0].address), pair[1].address, calls.min(sampled.coverage.count(pair[1].address)));
        }
    }

    let places = Places::new(sampled.symbols);
    let mut text = String::new();
    for ((from, to), count) in edges.into_iter().filter(|(_, count)| *count > 0) {
        if let Some(to) = places.of(to) {
            let from = from.and_then(|from| places.of(from));
            _ = writeln!(text, "{} {to} 0 {count}", from.as_deref().unwrap_or("0 [unknown] 0"));
        }
    }
    text.into_bytes()
}

/// The file's bytes, for a flow that was estimated from plain samples: one count for each block.
pub fn write_samples(sampled: &Sampled) -> Vec<u8> {
    let places = Places::new(sampled.symbols);
    let mut text = String::new();
    for leader in static_leaders(sampled) {
        let count = sampled.coverage.count(leader);
        if let Some(place) = places.of(leader).filter(|_| count > 0) {
            _ = writeln!(text, "{place} {count}");
        }
    }
    if text.is_empty() { Vec::new() } else { format!("no_lbr\n{text}").into_bytes() }
}

/// Where blocks start, but for the targets of indirect jumps.
fn static_leaders(sampled: &Sampled) -> BTreeSet<LinkAddress> {
    let mut leaders = Vec::new();
    for Extent { range, instructions } in sampled.code.extents() {
        leaders.push(range.start);
        let mut block_ended = false;
        for instruction in instructions {
            // Padding after a jump belongs to no block.
            if block_ended && instruction.kind != Kind::Padding {
                leaders.push(instruction.address);
            }
            block_ended = match instruction.kind {
                Kind::Padding => block_ended,
                Kind::Plain | Kind::Call | Kind::IndirectCall => false,
                _ => true,
            };
            leaders.extend(instruction.target.filter(|_| instruction.kind != Kind::Call));
        }
    }
    leaders.into_iter().collect()
}

/// The last of `instructions` that is no padding, unless a block starts after it.
fn last_real(instructions: &[Instruction], leaders: &BTreeSet<LinkAddress>) -> Option<LinkAddress> {
    let last =
        instructions.iter().rfind(|one| one.kind != Kind::Padding || leaders.contains(&one.address))?;
    Some(last.address)
}

/// Writes addresses as BOLT's locations.
struct Places<'a> {
    symbols: &'a Symbols,
    /// BOLT numbers the local symbols of each name from 1, in the order of their addresses.
    numbers: HashMap<(&'a str, LinkAddress), u32>,
}

impl<'a> Places<'a> {
    fn new(symbols: &'a Symbols) -> Self {
        let mut counts = HashMap::<&str, u32>::default();
        let numbers = symbols.iter().filter(|symbol| symbol.local).map(|symbol| {
            let count = counts.entry(&symbol.name).or_default();
            *count += 1;
            ((&*symbol.name, symbol.start), *count)
        });
        Self { symbols, numbers: numbers.collect() }
    }

    fn of(&self, address: LinkAddress) -> Option<String> {
        let symbol =
            self.symbols.containing(address).filter(|symbol| !symbol.name.contains(char::is_control))?;
        let name = symbol.name.replace('\\', "\\\\").replace(' ', "\\ ");
        let number = self.numbers.get(&(&*symbol.name, symbol.start)).map(|number| format!("/{number}"));
        Some(format!("1 {name}{} {:x}", number.unwrap_or_default(), address.0 - symbol.start.0))
    }
}
