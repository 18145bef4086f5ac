//! Builds the ordinary kind of profile, whose locations are source lines.
//!
//! Within one compiled function a location takes the largest count of its instructions. Compiled functions
//! of one name are clones or copies, and their counts add up.
//!
//! GCC splits a function into a cheap test and a `.part` with the rest, and may inline either. The next build
//! reads the profile before it splits anything, so the two are put back together here.

use std::collections::BTreeMap;

use foldhash::HashMap;
use rayon::prelude::*;

use super::dialect::{Dialect, Site};
use super::fallback::Fallbacks;
use super::flow::{Flow, Transfer};
use super::heads::{self, Loops};
use super::model::{self, Body, Context, Line, Location, Name, Profile};
use super::names::Names;
use super::sampled::Sampled;
use super::spread::Spread;
use super::statements;
use crate::address::LinkAddress;
use crate::binary::decode::Kind;
use crate::binary::dwarf::{Function, Producer, Row, Scope};

/// Deeper inlining is folded into its caller, so that a damaged file cannot overflow a writer's stack.
const DEEPEST: usize = 256;

/// So many functions are counted in parallel, and held until they join the profile.
const BATCH: usize = 512;

/// What one execution counts for in a profile for GCC 16.
const GCC_16_SCALE: u64 = 1000;

/// The line-based profile of `sampled`.
pub fn build(sampled: &Sampled, dialect: Dialect, names: &Names) -> Profile {
    let mut profile = Profile {
        files: names.files(),
        flow_sensitive: dialect == Dialect::Llvm { flow_sensitive: true },
        ..Profile::default()
    };
    let mut heads = vec![0u64; sampled.functions.len()];
    let mut calls = vec![Vec::new(); sampled.functions.len()];
    for transfer in &sampled.flow.transfers {
        let Some(callee) = sampled.entered_at(transfer.to) else { continue };
        heads[callee] = heads[callee].saturating_add(transfer.count);
        if let Some(caller) = transfer.from.and_then(|from| sampled.function_at(from)) {
            calls[caller].push((transfer, &*sampled.functions[callee]));
        }
    }
    let fallbacks = Fallbacks::new(sampled, dialect, names);
    let mut loops = HashMap::default();
    let counted = |(function, calls): (_, &Vec<_>)| {
        let mut builder = Builder::new(sampled, function, dialect, names, fallbacks.records(function));
        builder.count_rows();
        builder.count_statements();
        builder.add_calls(calls);
        builder
    };
    let batches = sampled.functions.chunks(BATCH).zip(calls.chunks(BATCH));
    let builders = batches.flat_map(|(functions, calls)| {
        functions.par_iter().map(|function| &**function).zip(calls).map(counted).collect::<Vec<_>>()
    });
    for (builder, mut head) in builders.zip(heads) {
        let function = builder.function;
        let body = builder.finish(&mut profile, &fallbacks, &mut loops);
        let entered = sampled.coverage.count(function.entry);
        if is_part(sampled, function) {
            head = 0;
        } else if matches!(dialect, Dialect::Gcc(_)) && entered > 0 {
            // A stack has one branch more than it has ranges, and GCC wants the head to fit the first block.
            head = entered;
        }
        if body.total > 0 || head > 0 {
            add_record(&mut profile, &names.top_level(function.declaration()), head, body);
        }
    }
    for part in sampled.functions.iter().filter(|function| is_part(sampled, function)) {
        if let Some(whole) = profile.functions.get_mut(&Context::new([], names.top_level(part.declaration())))
        {
            whole.head = whole.head.max(sampled.coverage.count(part.entry));
        }
    }
    if matches!(dialect, Dialect::Gcc(_)) {
        // GCC 12 scales a function by its head count, and zero would erase a loop that was entered unseen.
        profile.functions.values_mut().for_each(|function| function.head = function.head.max(1));
    }
    if dialect == Dialect::Gcc(12) {
        for (context, function) in &mut profile.functions {
            let loops = loops.get(context.name()).copied().unwrap_or_default();
            heads::fit(function, loops, fallbacks.is_recursive(context.name()));
        }
    }
    if matches!(dialect, Dialect::Gcc(16..)) {
        lift_zeros(&mut profile);
    }
    profile
}

/// GCC 16 takes a zero for "unknown", and guesses. It believes a one, which the other counts are made to dwarf.
fn lift_zeros(profile: &mut Profile) {
    let mut largest = 1;
    for function in profile.functions.values() {
        function
            .body
            .walk(&mut |body| largest = body.lines.values().fold(largest, |most, line| line.count.max(most)));
    }
    let factor = (Flow::LARGEST_COUNT / largest).clamp(1, GCC_16_SCALE);
    let scale = |count: u64| count.saturating_mul(factor).max(1);
    for function in profile.functions.values_mut() {
        function.head = scale(function.head);
        function.body.map_counts(&scale);
    }
}

fn add_record(profile: &mut Profile, name: &Name, head: u64, body: Body) {
    let record = profile.function(name);
    if *record == model::Function::default() {
        record.body = body;
    } else {
        record.body.add(&body);
    }
    record.head = record.head.saturating_add(head);
}

fn is_part(sampled: &Sampled, function: &Function) -> bool {
    matches!(function.producer, Producer::Gcc(_))
        && sampled.symbols.containing(function.entry).is_some_and(|symbol| symbol.name.contains(".part."))
}

/// DWARF shows a part that was inlined back as the function calling itself from its first line.
fn is_inlined_part(function: &Function, outer: &Scope, inner: &Scope) -> bool {
    matches!(function.producer, Producer::Gcc(_))
        && inner.call.line == outer.declaration.first_line()
        && inner.declaration == outer.declaration
}

/// A body in the making. Several scopes can share one.
#[derive(Default)]
struct Node {
    /// The index of the node that it is inlined into, with the place and the name.
    call: Option<(usize, Location, Name)>,
    /// If only the test was inlined here, and the rest called: the name of the function's own record.
    split: Option<Name>,
    /// The name of a top-level record that gets its counts as well.
    fallback: Option<Name>,
    /// The distance from the entry, and the count, of its first row that ran.
    first: Option<(u64, u64)>,
    /// How often it was entered, if GCC marked that. Otherwise `first` stands for it.
    entries: Option<u64>,
    /// Whether it stands for several calls, such as two on one line.
    is_shared: bool,
    total: u64,
    /// Only for GCC 11 and 12.
    spreads: BTreeMap<Location, Spread>,
    /// The largest count by location and copy.
    counts: BTreeMap<(Location, u32), u64>,
    calls: BTreeMap<Location, Vec<Call>>,
    /// Where it has indirect calls or jumps. Only for GCC.
    indirect: BTreeMap<Location, Indirect>,
}

impl Node {
    fn omit_blurred_lines(&self, body: &mut Body, callees: &[Entered]) -> Loops {
        let entered = || callees.iter().map(|one| (one.location, one.count));
        let inlined_entries = entered().fold(0, |sum, (_, count)| count.saturating_add(sum));
        let mut loops = Loops { inlined_entries, ..Loops::default() };
        for (location, spread) in &self.spreads {
            loops.turns = loops.turns.max(spread.turns());
            if !self.indirect.contains_key(location) && spread.omit_if_blurred(*location, body, entered()) {
                loops.first_omitted.get_or_insert(*location);
            }
        }
        loops
    }
}

/// The indirect calls and jumps of one line.
#[derive(Clone, Copy, Default)]
struct Indirect {
    /// How often they ran, if at all.
    count: u64,
    has_call: bool,
}

struct Call {
    callee: Name,
    count: u64,
    indirect: bool,
}

/// An inlined call, as its caller sees it.
#[derive(Clone)]
struct Entered {
    location: Location,
    count: u64,
    /// Whether the count is that of GCC's marks, and not a guess.
    is_marked: bool,
}

/// Builds the body of one compiled function.
struct Builder<'a> {
    sampled: &'a Sampled<'a>,
    function: &'a Function,
    dialect: Dialect,
    names: &'a Names,
    /// Callers come before their callees.
    nodes: Vec<Node>,
    /// The node of each scope.
    node_of: Vec<usize>,
}

impl<'a> Builder<'a> {
    fn new(
        sampled: &'a Sampled,
        function: &'a Function,
        dialect: Dialect,
        names: &'a Names,
        mut fallbacks: BTreeMap<usize, Name>,
    ) -> Self {
        let (mut nodes, mut node_of, mut depths) = (vec![Node::default()], vec![0], vec![0]);
        let mut known = HashMap::default();
        for (index, scope) in function.scopes.iter().enumerate().skip(1) {
            let parent = scope.parent.unwrap_or(0) as usize;
            let (caller, outer) = (node_of[parent], &function.scopes[parent]);
            if is_inlined_part(function, outer, scope) || depths[caller] == DEEPEST {
                node_of.push(caller);
                continue;
            }
            let Site { location, copy, .. } = dialect.site(&outer.declaration, scope.call);
            let call = (caller, location, names.of(&scope.declaration));
            let node = known
                .entry((call.clone(), copy))
                .and_modify(|node: &mut usize| nodes[*node].is_shared = true);
            node_of.push(*node.or_insert_with(|| {
                nodes.push(Node { call: Some(call), fallback: fallbacks.remove(&index), ..Node::default() });
                depths.push(depths[caller] + 1);
                nodes.len() - 1
            }));
        }
        Self { sampled, function, dialect, names, nodes, node_of }
    }

    fn site(&mut self, row: &Row) -> (&mut Node, Site) {
        let site = self.dialect.site(&self.function.scopes[row.scope as usize].declaration, row.position);
        (&mut self.nodes[self.node_of[row.scope as usize]], site)
    }

    fn count_rows(&mut self) {
        let keeps_line_zero = matches!(self.dialect, Dialect::Llvm { .. });
        for row in &self.function.rows {
            let Some(heat) = self.sampled.coverage.heat(row.start..row.end) else { continue };
            let spread = matches!(self.dialect, Dialect::Gcc(..=12))
                .then(|| Spread::of(row, heat.count, self.sampled.code));
            let first =
                (heat.count > 0).then_some((row.start.0.wrapping_sub(self.function.entry.0), heat.count));
            let (node, site) = self.site(row);
            if let Some(spread) = spread {
                node.spreads.entry(site.location).or_insert(spread).widen(spread);
            }
            node.first = node.first.into_iter().chain(first).min();
            node.total = node.total.saturating_add(heat.weight);
            if row.position.line != 0 || keeps_line_zero {
                let count = node.counts.entry((site.location, site.copy)).or_default();
                *count = heat.count.saturating_mul(site.factor.into()).max(*count);
            }
        }
    }

    /// Replaces the counts of rows by those of statements, which suit GCC better.
    fn count_statements(&mut self) {
        let Self { sampled, function, dialect, ref node_of, ref mut nodes, .. } = *self;
        let Dialect::Gcc(release) = dialect else { return };
        // The parts of a line are told apart even for a release that takes one count for all of them.
        let finest = Dialect::Gcc(release.max(13));
        let site = |scope: u32, position| {
            (node_of[scope as usize], finest.site(&function.scopes[scope as usize].declaration, position))
        };
        let Some(counts) = statements::counts(sampled, function, site) else { return };
        nodes.iter_mut().for_each(|node| node.counts.clear());
        for (node, count) in counts.entries {
            nodes[node].entries = Some(count).filter(|count| *count > 0);
        }
        for ((node, mut location), count) in counts.places {
            if dialect != finest {
                location.discriminator = 0;
                nodes[node].spreads.entry(location).and_modify(|spread| spread.add_statement(count));
            }
            let largest = nodes[node].counts.entry((location, 0)).or_default();
            *largest = count.max(*largest);
        }
    }

    fn add_calls(&mut self, calls: &[(&Transfer, &Function)]) {
        let Self { sampled, function, names, .. } = *self;
        let is_indirect = |kind| matches!(kind, Kind::IndirectCall | Kind::IndirectJump);
        let row_of = |from: Option<LinkAddress>| Some((from?, function.row_at(from?)?));
        for &(transfer, callee) in calls {
            let Some((from, row)) = row_of(transfer.from) else { continue };
            let (node, site) = self.site(row);
            let declaration = callee.declaration();
            if *function.scopes[row.scope as usize].declaration == *declaration && is_part(sampled, callee) {
                node.split = Some(names.top_level(declaration));
                continue;
            }
            let indirect = sampled.code.instruction(from).is_none_or(|call| is_indirect(call.kind));
            let call = Call { callee: names.of(declaration), count: transfer.count, indirect };
            node.calls.entry(site.location).or_default().push(call);
        }
        if matches!(self.dialect, Dialect::Gcc(_)) {
            let extents = function.ranges.iter().filter_map(|range| sampled.code.extent(range.start));
            let calls = extents.flat_map(|extent| &extent.instructions).filter(|one| is_indirect(one.kind));
            for (call, row) in calls.filter_map(|call| Some((call, function.row_at(call.address)?))) {
                let (node, site) = self.site(row);
                let indirect = node.indirect.entry(site.location).or_default();
                indirect.count = indirect.count.saturating_add(sampled.coverage.count(call.address));
                indirect.has_call |= call.kind.is_call();
            }
        }
    }

    /// The function's body. Inlined tests of split functions go to their own records in `profile`. `all_loops`
    /// gets those of each record.
    fn finish(
        self,
        profile: &mut Profile,
        fallbacks: &Fallbacks,
        all_loops: &mut HashMap<Name, Loops>,
    ) -> Body {
        let own_record = self.names.top_level(self.function.declaration());
        let mut bodies = vec![Body::default(); self.nodes.len()];
        let mut firsts: Vec<_> = self.nodes.iter().map(|node| node.first).collect();
        let mut entered = vec![Vec::<Entered>::new(); self.nodes.len()];
        for (index, node) in self.nodes.into_iter().enumerate().rev() {
            let mut body = std::mem::take(&mut bodies[index]);
            body.total = body.total.saturating_add(node.total);
            for copies in Vec::from_iter(&node.counts).chunk_by(|a, b| a.0.0 == b.0.0) {
                let line = body.lines.entry(copies[0].0.0).or_default();
                line.count =
                    copies.iter().fold(0u64, |sum, (_, count)| sum.saturating_add(**count)).max(line.count);
            }
            // A line ran as often as it entered a callee, though its own instructions may follow that seldom.
            let callees = std::mem::take(&mut entered[index]);
            for callee in callees.iter().filter(|callee| callee.is_marked) {
                body.lines
                    .entry(callee.location)
                    .and_modify(|line| line.count = line.count.max(callee.count));
            }
            let loops = node.omit_blurred_lines(&mut body, &callees);
            let record =
                node.split.as_ref().or(node.fallback.as_ref()).or((index == 0).then_some(&own_record));
            if let Some(record) = record.filter(|_| !node.spreads.is_empty()) {
                all_loops.entry(record.clone()).or_default().add(loops);
            }
            for (location, mut calls) in node.calls {
                let Some(line) = body.lines.get_mut(&location) else { continue };
                match self.dialect {
                    // GCC 11 reads past the end of its own record of a target, and now and then crashes.
                    Dialect::Gcc(..=11) => calls.clear(),
                    Dialect::Gcc(_) => {
                        keep_promotable(&mut calls, line, node.indirect.contains_key(&location))
                    }
                    // As llvm-profgen does.
                    Dialect::Llvm { .. } if index == 0 => line.count = line.count.max(sum(&calls)),
                    Dialect::Llvm { .. } => {}
                }
                calls.into_iter().for_each(|call| line.add_target(call.callee, call.count));
            }
            if matches!(self.dialect, Dialect::Gcc(12..=15)) {
                for callee in &callees {
                    if let Some((line, indirect)) =
                        body.lines.get_mut(&callee.location).zip(node.indirect.get(&callee.location))
                    {
                        leave_out_promoted(line, *indirect, callee.count);
                    }
                }
            }
            let Some((caller, location, name)) = node.call else { return body };
            firsts[caller] = firsts[caller].into_iter().chain(firsts[index]).min();
            let first = firsts[index].map_or(0, |(_, count)| count);
            let (head, marked) = (node.entries.unwrap_or(first), node.entries.filter(|_| !node.is_shared));
            let count = marked.unwrap_or(first.min(head));
            entered[caller].push(Entered { location, count, is_marked: marked.is_some() });
            let caller = &mut bodies[caller];
            if let Some(record) = node.fallback.filter(|_| node.split.is_none() && head > 0) {
                let call = caller.lines.entry(location).or_default();
                call.count = call.count.max(count);
                add_record(profile, &record, head, fallbacks.copy(&name, &body));
            }
            if let Some(record) = node.split {
                let call = caller.lines.entry(location).or_default();
                call.count = call.count.max(head);
                add_record(profile, &record, head, body);
            } else if !body.lines.is_empty() || !body.inlined.is_empty() {
                caller.total = caller.total.saturating_add(body.total);
                match caller.inlined.get_mut(&(location, name.clone())) {
                    Some(other_copy) => other_copy.add(&body),
                    None => _ = caller.inlined.insert((location, name), body.into()),
                }
            }
        }
        Body::default()
    }
}

fn sum(calls: &[Call]) -> u64 {
    calls.iter().fold(0, |sum, call| sum.saturating_add(call.count))
}

/// GCC promotes an inlined target again before it reads the counts, and gives the line's count to the indirect
/// call that is left. The target shows by the `entries` that the line's calls fall short of.
fn leave_out_promoted(line: &mut Line, indirect: Indirect, entries: u64) {
    // A jump that reached no function may be a `switch` on what the callee gave.
    if !indirect.has_call && line.targets.is_empty() {
        return;
    }
    let calls = line.targets.values().fold(0, |sum, calls| calls.saturating_add(sum)).max(indirect.count);
    if calls.saturating_add(entries).abs_diff(line.count) <= line.count / 8 && entries > line.count / 8 {
        line.count = calls;
    }
}

/// GCC uses targets only to promote an indirect call, and weighs one against all that are listed. A direct
/// call beside an indirect one is a target that the last build promoted, unless the line makes both calls.
fn keep_promotable(calls: &mut Vec<Call>, line: &Line, has_indirect_call: bool) {
    if !has_indirect_call || sum(calls) / 5 * 4 > line.count {
        calls.retain(|call| call.indirect);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_promoted_target_is_taken_off_a_call_but_not_off_a_switch() {
        let left = |has_call| {
            let mut line = Line { count: 1000, ..Line::default() };
            leave_out_promoted(&mut line, Indirect { count: 50, has_call }, 950);
            line.count
        };
        assert_eq!([left(true), left(false)], [50, 1000]);
    }
}
