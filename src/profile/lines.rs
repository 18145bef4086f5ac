//! Builds the ordinary kind of profile, whose locations are source lines.
//!
//! Within one compiled function a location takes the largest count of its instructions. Compiled functions
//! of one name are clones or copies, and their counts add up.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::dialect::{Dialect, Site};
use super::flow::Transfer;
use super::model::{Body, Line, Location, Name, Profile};
use super::names::Names;
use super::sampled::Sampled;
use crate::binary::decode::Kind;
use crate::binary::dwarf::{Function, Producer, Row, Scope};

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
        let caller = transfer.from.and_then(|from| sampled.function_at(from));
        let callee_function = &sampled.functions[callee];
        if caller
            .is_some_and(|caller| continues(sampled, transfer, &sampled.functions[caller], callee_function))
        {
            continue;
        }
        heads[callee] = heads[callee].saturating_add(transfer.count);
        if let Some(caller) = caller {
            calls[caller].push((transfer, names.of(callee_function.declaration())));
        }
    }
    for ((function, head), calls) in sampled.functions.iter().zip(heads).zip(calls) {
        let mut builder = Builder::new(function, dialect, names);
        builder.count_rows(sampled);
        builder.add_calls(sampled, calls);
        let body = builder.finish();
        if body.total > 0 || head > 0 {
            let record = profile.function(&names.top_level(function.declaration()));
            record.head = record.head.saturating_add(head);
            if record.body.total == 0 && record.body.lines.is_empty() {
                record.body = body;
            } else {
                record.body.add(&body);
            }
        }
    }
    profile
}

/// Whether `transfer` goes on with one call of a function: into the part that GCC split off it.
fn continues(sampled: &Sampled, transfer: &Transfer, caller: &Function, callee: &Function) -> bool {
    let is_part = |function: &Function| {
        sampled.symbols.containing(function.entry).is_some_and(|symbol| symbol.name.contains(".part."))
    };
    transfer.from.is_some()
        && caller.declaration() == callee.declaration()
        && is_part(callee)
        && !is_part(caller)
}

/// A body in the making. Several scopes can share one.
#[derive(Default)]
struct Node {
    /// The index of the node that it is inlined into, with the place and the name.
    call: Option<(usize, Location, Name)>,
    total: u64,
    /// The largest count by location and copy.
    counts: BTreeMap<(Location, u32), u64>,
    targets: BTreeMap<Location, Targets>,
}

/// The calls made at one location: whether indirectly, to whom, and how often.
type Targets = Vec<(bool, Name, u64)>;

/// Builds the body of one compiled function.
struct Builder<'a> {
    function: &'a Function,
    dialect: Dialect,
    /// Callers come before their callees.
    nodes: Vec<Node>,
    /// The node of each scope.
    node_of: Vec<usize>,
}

/// Deeper inlining is folded into its caller, so that a damaged file cannot overflow a writer's stack.
const DEEPEST: usize = 256;

impl<'a> Builder<'a> {
    fn new(function: &'a Function, dialect: Dialect, names: &Names) -> Self {
        let (mut nodes, mut node_of, mut depths) = (vec![Node::default()], vec![0], vec![0]);
        let mut known = HashMap::default();
        for scope in &function.scopes[1..] {
            let parent = scope.parent.unwrap_or(0) as usize;
            let (caller, outer) = (node_of[parent], &function.scopes[parent]);
            if is_rejoined_part(function, outer, scope) || depths[caller] == DEEPEST {
                node_of.push(caller);
                continue;
            }
            let Site { location, copy, .. } = dialect.site(&outer.declaration, scope.call);
            let call = (caller, location, names.of(&scope.declaration));
            node_of.push(*known.entry((call.clone(), copy)).or_insert_with(|| {
                nodes.push(Node { call: Some(call), ..Node::default() });
                depths.push(depths[caller] + 1);
                nodes.len() - 1
            }));
        }
        Self { function, dialect, nodes, node_of }
    }

    fn site(&mut self, row: &Row) -> (&mut Node, Site) {
        let site = self.dialect.site(&self.function.scopes[row.scope as usize].declaration, row.position);
        (&mut self.nodes[self.node_of[row.scope as usize]], site)
    }

    fn count_rows(&mut self, sampled: &Sampled) {
        let keeps_line_zero = matches!(self.dialect, Dialect::Llvm { .. });
        for row in &self.function.rows {
            let Some(heat) = sampled.coverage.heat(row.start..row.end) else { continue };
            let (node, site) = self.site(row);
            node.total = node.total.saturating_add(heat.weight);
            if row.position.line != 0 || keeps_line_zero {
                let count = node.counts.entry((site.location, site.copy)).or_default();
                *count = heat.count.saturating_mul(site.factor.into()).max(*count);
            }
        }
    }

    fn add_calls(&mut self, sampled: &Sampled, calls: Vec<(&Transfer, Name)>) {
        for (transfer, callee) in calls {
            let Some((from, row)) = transfer.from.and_then(|from| Some((from, self.function.row_at(from)?)))
            else {
                continue;
            };
            let kind = sampled.code.instruction(from).map(|instruction| instruction.kind);
            let indirect = matches!(kind, Some(Kind::IndirectCall | Kind::IndirectJump));
            let (node, site) = self.site(row);
            node.targets.entry(site.location).or_default().push((indirect, callee, transfer.count));
        }
    }

    fn finish(self) -> Body {
        let mut bodies = vec![Body::default(); self.nodes.len()];
        for (index, node) in self.nodes.into_iter().enumerate().rev() {
            let mut body = std::mem::take(&mut bodies[index]);
            body.total = body.total.saturating_add(node.total);
            for ((location, _), count) in node.counts {
                let line = body.lines.entry(location).or_default();
                line.count = line.count.saturating_add(count);
            }
            for (location, targets) in node.targets {
                set_targets(body.lines.entry(location).or_default(), targets, self.dialect, index == 0);
            }
            let Some((caller, location, name)) = node.call else { return body };
            if body.lines.is_empty() && body.inlined.is_empty() {
                continue;
            }
            bodies[caller].total = bodies[caller].total.saturating_add(body.total);
            match bodies[caller].inlined.get_mut(&(location, name.clone())) {
                Some(other_copy) => other_copy.add(&body),
                None => _ = bodies[caller].inlined.insert((location, name), body),
            }
        }
        Body::default()
    }
}

/// GCC splits a function in two and often inlines the second part back. DWARF shows that as the function
/// calling itself from its first line, but the next build reads the profile before it splits anything.
fn is_rejoined_part(function: &Function, outer: &Scope, inner: &Scope) -> bool {
    matches!(function.producer, Producer::Gcc(_))
        && inner.call.line == outer.declaration.line
        && inner.declaration == outer.declaration
}

fn set_targets(line: &mut Line, mut targets: Targets, dialect: Dialect, top_level: bool) {
    let calls = targets.iter().fold(0u64, |sum, (.., count)| sum.saturating_add(*count));
    match dialect {
        // As llvm-profgen does.
        Dialect::Llvm { .. } if top_level => line.count = line.count.max(calls),
        // GCC weighs an indirect target against all that are listed. With more calls than executions, the
        // direct ones are other calls on the line, rather than targets that an earlier build promoted.
        Dialect::Gcc(_) if calls / 5 * 4 > line.count && targets.iter().any(|(indirect, ..)| *indirect) => {
            targets.retain(|(indirect, ..)| *indirect);
        }
        _ => {}
    }
    for (_, callee, count) in targets {
        let sum = line.targets.entry(callee).or_default();
        *sum = sum.saturating_add(count);
    }
}
