//! Builds a context-sensitive profile: a function's counts are kept apart by caller wherever the compiler
//! is to inline it, even if the profiled build did not.

mod by_line;
mod order;
mod preinline;
mod tail_calls;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::HashMap;

use self::preinline::Sizes;
use self::tail_calls::TailCalls;
use self::tree::{FunctionId, ROOT, Step, Tree};
use super::branches;
use super::dialect::Dialect;
use super::flow::Flow;
use super::model::{Body, Function, Location, Name, Profile};
use super::names::{Names, for_llvm};
use super::probes::{self, ENTRY};
use super::sampled::Sampled;
use crate::address::{FileOffset, LinkAddress};
use crate::binary::dwarf::{self, Declaration, Position};
use crate::binary::elf::Elf;
use crate::binary::probes::{MERGED_CALL, Probes};
use crate::counts::{Counts, DOUBTFUL_CONTEXT, Run, Weight, fold_recursion};

/// Leaves discriminators as DWARF has them.
const PACKED: Dialect = Dialect::Llvm { flow_sensitive: true };

/// The profile of `counts.contexts`, by probe if there are `probes` and else by line.
/// `sampled` must include the functions that the contexts pass through. `untraced` has no contexts.
pub fn build(
    sampled: &Sampled,
    counts: &Counts,
    untraced: &Flow,
    elf: &Elf,
    probes: Option<&Probes>,
    flow_sensitive: bool,
) -> Profile {
    let dialect = Dialect::Llvm { flow_sensitive };
    let mut builder = Builder {
        sampled,
        probes,
        dialect,
        naming: Names::new(sampled, dialect, false),
        // By line, llvm-profgen takes a function that a tail call entered for the callee of the last true call.
        tail_calls: if probes.is_some() { TailCalls::new(sampled) } else { TailCalls::default() },
        contexts: Tree::default(),
        ids: HashMap::default(),
        names: Vec::new(),
        top_level_names: Vec::new(),
        steps: HashMap::default(),
        executions: BTreeMap::new(),
        ran: BTreeSet::new(),
    };
    let mut contexts: Vec<_> = counts.contexts.iter().map(|(context, runs)| (&**context, runs)).collect();
    contexts.sort_unstable_by_key(|&(context, _)| context);
    let rest = without_context(counts, &contexts);
    contexts.retain(|&(context, _)| context != DOUBTFUL_CONTEXT);
    for (context, runs) in contexts.into_iter().chain([(&[][..], &rest)]) {
        let call = |&site| Some(sampled.code.instruction_holding(elf.link_address(site)?)?.address);
        let mut calls: Vec<_> = context.iter().rev().map_while(call).collect();
        calls.reverse();
        let (flow, _) = branches::flow(runs, counts.unit(), |offset| elf.link_address(offset), sampled.code);
        builder.count(&calls, &flow);
    }
    builder.count(&[], untraced);
    if probes.is_none() {
        builder.finish_lines();
    }
    let sizes = builder.sizes();
    preinline::decide(&mut builder.contexts, &builder.names, &sizes);
    Profile { probe_based: probes.is_some(), flow_sensitive, preinlined: true, ..builder.into_profile() }
}

/// The runs that `contexts` do not account for: those of samples without a stack, or of pruned contexts.
fn without_context(
    counts: &Counts,
    contexts: &[(&[FileOffset], &HashMap<Run, Weight>)],
) -> HashMap<Run, Weight> {
    let mut rest = counts.runs.clone();
    for (run, weight) in contexts.iter().flat_map(|(_, runs)| *runs) {
        rest.entry(*run).and_modify(|left| *left += weight.scaled(-1.0));
    }
    rest.retain(|_, left| left.total() >= counts.unit() / 2.0);
    rest
}

struct Builder<'a> {
    sampled: &'a Sampled<'a>,
    probes: Option<&'a Probes>,
    dialect: Dialect,
    naming: Names,
    tail_calls: TailCalls,
    contexts: Tree<Function>,
    ids: HashMap<Name, FunctionId>,
    /// By [`FunctionId`]: its name where it is called, and that of its own record.
    names: Vec<Name>,
    top_level_names: Vec<Name>,
    /// What [`Self::steps_to`] has answered.
    steps: HashMap<LinkAddress, Option<Rc<[Step]>>>,
    /// By context and instruction, until the count of each line is known.
    executions: BTreeMap<(usize, LinkAddress), u64>,
    /// By line: the indices of the functions that any branch left or entered.
    ran: BTreeSet<usize>,
}

impl Builder<'_> {
    fn count(&mut self, calls: &[LinkAddress], flow: &Flow) {
        match self.probes {
            Some(probes) => self.count_probes(probes, calls, flow),
            None => self.count_lines(calls, flow),
        }
    }

    fn count_probes(&mut self, probes: &Probes, calls: &[LinkAddress], flow: &Flow) {
        let mut blocks = BTreeMap::<_, (LinkAddress, BTreeMap<_, u64>)>::new();
        for range in &flow.ranges {
            let within = probes.within(range.first..LinkAddress(range.last.0.saturating_add(1)));
            for probe in within.iter().filter(|probe| !probe.call) {
                let (_, counts) = blocks.entry(probe.scope).or_insert((probe.address, BTreeMap::new()));
                let count = counts.entry(probes::location(probe)).or_default();
                *count = count.saturating_add(range.count);
            }
        }
        for (scope, (address, counts)) in blocks {
            let context = self.probe_context(probes, calls, address, scope);
            let scope = &probes.scopes[scope as usize];
            let own = self.contexts.value(context);
            // A probe that is missing altogether was optimised away, and the compiler infers its count.
            scope
                .marks
                .iter()
                .for_each(|&(offset, discriminator)| own.body.count(Location { offset, discriminator }, 0));
            counts.iter().for_each(|(&location, &count)| own.body.count(location, count));
            let entries = counts.iter().filter(|(location, _)| location.offset == ENTRY);
            let entries = entries.fold(0, |sum, (_, count)| count.saturating_add(sum));
            own.head = own.head.saturating_add(entries);
            if let Some((caller, _)) = scope.caller.filter(|&(_, index)| entries > 0 && index != MERGED_CALL)
            {
                self.note_inlined_call(context, entries).checksum = probes.scopes[caller as usize].checksum;
            }
        }
        for transfer in &flow.transfers {
            let Some(probe) = transfer.from.and_then(|from| probes.call_at(from)) else { continue };
            let context =
                self.probe_context(probes, before(calls, probe.address), probe.address, probe.scope);
            let body = &mut self.contexts.value(context).body;
            body.count(probes::location(probe), transfer.count);
            if let Some(callee) = probes::callee(self.sampled, probes, transfer.to) {
                body.call(probes::location(probe), &callee, transfer.count);
            }
        }
    }

    /// Counts the entries of `context` as calls in its caller's body, and returns that.
    fn note_inlined_call(&mut self, context: usize, entries: u64) -> &mut Body {
        let node = &self.contexts.0[context];
        let (callee, site) = (&self.names[node.function], node.site);
        let body = &mut self.contexts.value(node.parent).body;
        body.count(site, entries);
        body.call(site, callee, entries);
        body
    }

    fn probe_context(
        &mut self,
        probes: &Probes,
        calls: &[LinkAddress],
        address: LinkAddress,
        scope: u32,
    ) -> usize {
        let steps = self.probe_steps(probes, scope, 0);
        let context = self.context(calls, address, &steps);
        self.contexts.value(context).body.checksum = probes.scopes[scope as usize].checksum;
        context
    }

    /// The context of the code at `address`, whose inline stack is `steps`, when `calls` lead to it.
    fn context(&mut self, calls: &[LinkAddress], address: LinkAddress, steps: &[Step]) -> usize {
        let mut callers = Vec::new();
        let callees = calls.iter().skip(1).chain([&address]);
        for (&call, &callee) in calls.iter().zip(callees) {
            let jumps =
                self.sampled.function_at(callee).map(|callee| self.tail_calls.between(call, callee).to_vec());
            for branch in [call].into_iter().chain(jumps.unwrap_or_default()) {
                match self.steps_to(branch) {
                    Some(steps) => callers.extend(&*steps),
                    // The compiler could not follow a context through a call that it cannot identify.
                    None => callers.clear(),
                }
            }
        }
        let Some((&(function, _), inliners)) = steps.split_last() else { return ROOT };
        callers.extend(inliners);
        if self.probes.is_some()
            && let Some(merged) = callers.iter().rposition(|(_, site)| site.offset == MERGED_CALL)
        {
            callers.drain(..=merged);
        }
        fold_recursion(&mut callers);
        let context = self.contexts.node(&callers, function);
        self.contexts.value(context).body.attributes |=
            if inliners.is_empty() { 0 } else { Body::WAS_INLINED };
        context
    }

    /// The inline stack of the instruction at `address`, outermost first. With probes, only a call has one.
    fn steps_to(&mut self, address: LinkAddress) -> Option<Rc<[Step]>> {
        if let Some(known) = self.steps.get(&address) {
            return known.clone();
        }
        let sampled = self.sampled;
        let steps = match self.probes {
            Some(probes) => {
                probes.call_at(address).map(|probe| self.probe_steps(probes, probe.scope, probe.index))
            }
            None => sampled.function_at(address).and_then(|index| {
                let function = &sampled.functions[index];
                Some(self.row_steps(function, function.row_at(address)?, self.dialect))
            }),
        };
        self.steps.entry(address).or_insert(steps.map(Rc::from)).clone()
    }

    fn probe_steps(&mut self, probes: &Probes, scope: u32, index: u32) -> Vec<Step> {
        let outwards =
            std::iter::successors(Some((scope, index)), |&(scope, _)| probes.scopes[scope as usize].caller);
        let step = |(scope, offset): (u32, u32)| {
            let name = for_llvm(&probes.scopes[scope as usize].name);
            (self.id(name.clone(), |_| name), Location { offset, discriminator: 0 })
        };
        outwards.map(step).collect::<Vec<_>>().into_iter().rev().collect()
    }

    fn row_steps(&mut self, function: &dwarf::Function, row: &dwarf::Row, dialect: Dialect) -> Vec<Step> {
        let step = |frame: dwarf::Frame| {
            let location = match self.probes {
                Some(_) => probe_of_call(frame.position),
                None => dialect.site(frame.declaration, frame.position).location,
            };
            (self.id_of(frame.declaration), location)
        };
        function.frames(row).map(step).collect::<Vec<_>>().into_iter().rev().collect()
    }

    fn id_of(&mut self, declaration: &Declaration) -> FunctionId {
        self.id(self.naming.of(declaration), |naming| naming.top_level(declaration))
    }

    fn id(&mut self, name: Name, top_level: impl FnOnce(&Names) -> Name) -> FunctionId {
        *self.ids.entry(name).or_insert_with_key(|name| {
            self.names.push(name.clone());
            self.top_level_names.push(top_level(&self.naming));
            self.names.len() - 1
        })
    }

    /// By line, llvm-profgen measures only the functions that ran, and files their inlined copies under packed
    /// discriminators. Other sizes would use up the callers' budgets elsewhere than it does.
    fn sizes(&mut self) -> Sizes {
        let mut sizes = Sizes::default();
        let mut add = |mut steps: Vec<Step>, bytes| {
            if let Some((function, _)) = steps.pop() {
                sizes.add(&steps, function, bytes);
            }
        };
        for (index, function) in self.sampled.functions.iter().enumerate() {
            if self.probes.is_none() && !self.ran.contains(&index) {
                continue;
            }
            let mut by_scope = BTreeMap::new();
            for row in &function.rows {
                by_scope.entry(row.scope).or_insert((row, 0)).1 += row.end.0 - row.start.0;
            }
            by_scope.into_values().for_each(|(row, bytes)| add(self.row_steps(function, row, PACKED), bytes));
        }
        // An inlined call that left probes but no code costs nothing.
        if let Some(probes) = self.probes {
            let marked = (0..).zip(&probes.scopes).filter(|(_, scope)| !scope.marks.is_empty());
            marked.for_each(|(scope, _)| add(self.probe_steps(probes, scope, 0), 0));
        }
        sizes
    }

    /// The contexts that are to be inlined, nested in their callers as inlined calls are in any profile.
    fn into_profile(mut self) -> Profile {
        let mut profile = Profile::default();
        for context in std::mem::take(&mut self.contexts.0[ROOT].children).into_values() {
            if let Some(function) = self.nest(context).filter(|function| function.body.total > 0) {
                let record = profile.function(&self.top_level_names[self.contexts.0[context].function]);
                record.head = record.head.saturating_add(function.head);
                record.body.add(&function.body);
            }
        }
        profile
    }

    fn nest(&mut self, context: usize) -> Option<Function> {
        let mut function = self.contexts.0[context].value.take()?;
        let body = &mut function.body;
        for ((site, callee), child) in std::mem::take(&mut self.contexts.0[context].children) {
            let Some(inlined) = self.nest(child) else { continue };
            let name = &self.names[callee];
            // The call is now the inlined body, and must not count twice.
            if let Some(line) = body.lines.get_mut(&site) {
                let calls = line.targets.remove(name).unwrap_or(0).min(line.count);
                line.count -= calls;
                body.total = body.total.saturating_sub(calls);
                if line.count == 0 {
                    body.lines.remove(&site);
                }
            }
            body.total = body.total.saturating_add(inlined.body.total);
            *body.callee(site, name) = inlined.body;
        }
        Some(function)
    }
}

/// The calls that were in progress before the branch at `from`, given those after it.
fn before(calls: &[LinkAddress], from: LinkAddress) -> &[LinkAddress] {
    calls.strip_suffix(&[from]).unwrap_or(calls)
}

/// In a build with probes, a call's discriminator holds the index of its probe.
fn probe_of_call(position: Position) -> Location {
    let also_holds_base = position.discriminator & 1 << 28 != 0;
    Location {
        offset: position.discriminator >> 3 & if also_holds_base { 0x1fff } else { 0xffff },
        discriminator: 0,
    }
}
