//! BOLT's `.fdata` format, the one that `llvm-bolt -data` reads with no further flag.
//!
//! Its records are edges of the control-flow graph, fall-throughs included. An edge into the middle of what
//! BOLT takes for a block makes it discard the function's whole profile.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use foldhash::{HashMap, HashSet};

use crate::address::LinkAddress;
use crate::binary::decode::Kind;
use crate::binary::symbols::Symbols;
use crate::profile::code::Extent;
use crate::profile::flow::Transfer;
use crate::profile::sampled::Sampled;

/// The file's bytes, for a flow that was counted from branches.
pub fn write_branches(sampled: &Sampled) -> Vec<u8> {
    let places = Places::new(sampled.symbols);
    let mut text = String::new();
    for ((from, to), count) in edges(sampled) {
        if let Some(to) = places.of(to) {
            let from = from.and_then(|from| places.of(from));
            _ = writeln!(text, "{} {to} 0 {count}", from.as_deref().unwrap_or("0 [unknown] 0"));
        }
    }
    text.into_bytes()
}

fn edges(sampled: &Sampled) -> BTreeMap<(Option<LinkAddress>, LinkAddress), u64> {
    let Sampled { flow, code, .. } = sampled;
    let source = |transfer: &Transfer| Some(code.instruction(transfer.from?)?.kind);
    let mut leaders = static_leaders(sampled);
    let from_tables = flow.transfers.iter().filter(|transfer| {
        let holder = transfer.from.and_then(|from| code.extent(from));
        source(transfer) == Some(Kind::IndirectJump)
            && holder.is_some_and(|one| one.range.contains(&transfer.to))
    });
    leaders.extend(from_tables.map(|transfer| transfer.to));

    let mut edges = BTreeMap::new();
    let mut add = |from, to, count: u64| {
        let sum: &mut u64 = edges.entry((from, to)).or_default();
        *sum = sum.saturating_add(count);
    };
    for transfer in &flow.transfers {
        let returns = source(transfer) == Some(Kind::Return);
        if !returns {
            add(transfer.from, transfer.to, transfer.count);
        }
        // No range spans a call, so only returns show the edge from a call to the block after it.
        if (returns || transfer.from.is_none()) && leaders.contains(&transfer.to) {
            let call = code
                .extent(transfer.to)
                .and_then(|extent| extent.instructions[..extent.index(transfer.to)?].last());
            if let Some(call) = call.filter(|call| call.kind.is_call()) {
                add(Some(call.address), transfer.to, transfer.count);
            }
        }
    }
    for range in &flow.ranges {
        let covered = code.extent(range.first).and_then(|extent| {
            extent.instructions.get(extent.index(range.first)?..=extent.index(range.last)?)
        });
        for [one, next] in covered.unwrap_or_default().array_windows() {
            if leaders.contains(&next.address) {
                add(Some(one.address), next.address, range.count);
            }
        }
    }
    // A range that runs through an indirect jump is either a lost record or a jump to the next instruction.
    edges.retain(|&(from, to), count| match from.and_then(|from| code.instruction(from)) {
        Some(jump) if jump.kind == Kind::IndirectJump && jump.end() == to => {
            *count >= (sampled.coverage.count(jump.address) / 100).max(10)
        }
        _ => true,
    });
    edges
}

/// The file's bytes, for a flow that was estimated from plain samples: one count for each block.
pub fn write_samples(sampled: &Sampled) -> Vec<u8> {
    let places = Places::new(sampled.symbols);
    let mut text = String::new();
    for leader in BTreeSet::from_iter(static_leaders(sampled)) {
        let count = sampled.coverage.count(leader);
        if let Some(place) = places.of(leader).filter(|_| count > 0) {
            _ = writeln!(text, "{place} {count}");
        }
    }
    if text.is_empty() { Vec::new() } else { format!("no_lbr\n{text}").into_bytes() }
}

/// Where BOLT starts blocks, but for the targets of indirect jumps.
fn static_leaders(sampled: &Sampled) -> HashSet<LinkAddress> {
    let mut leaders = HashSet::default();
    for Extent { range, instructions } in sampled.code.extents() {
        leaders.insert(range.start);
        leaders.extend(instructions.iter().filter(|one| !one.kind.is_call()).filter_map(|one| one.target));
        let after_branches = instructions.array_windows().filter(|[one, next]| match (one.kind, next.kind) {
            // A conditional jump and the jump after it end one block together.
            (Kind::ConditionalJump, Kind::Jump) => !next.target.is_some_and(|to| range.contains(&to)),
            (kind, _) => !matches!(kind, Kind::Plain | Kind::Padding) && !kind.is_call(),
        });
        leaders.extend(after_branches.map(|[_, next]| next.address));
    }
    leaders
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
