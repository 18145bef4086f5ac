//! Decides which contexts the compiler is to inline, and adds the others to their function's own record.
//!
//! The compiler sees one unit at a time, so it could not move the counts of a call that it does not inline
//! to a callee in another unit. The rules and their constants are those of llvm-profgen.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use super::order::callers_first;
use super::tree::{FunctionId, Node, ROOT, Step, Tree};
use crate::binary::probes::guid;
use crate::profile::model::{Body, Function, Location, Name, Profile};
use crate::profile::summary::Summary;

/// The size in bytes below which a callee is inlined at the hottest calls. Colder calls get a share of it.
const HOT_BYTES: f64 = 150_000.0;
/// How much larger a callee may be if the profiled build inlined it too.
const PRECEDENT: u64 = 100;
/// How many times its own size a function may grow to, within the two limits in bytes.
const GROWTH: u64 = 12;
const LEAST_LIMIT: u64 = 100;
const GREATEST_LIMIT: u64 = 50_000;
/// Deeper contexts are not inlined, since profiles are walked recursively.
const DEEPEST: usize = 256;

/// The bytes of each compiled copy of a function, without what is inlined into it.
/// Its paths run outwards: the function, then those that it is inlined into.
#[derive(Default)]
pub struct Sizes(Tree<u64>);

impl Sizes {
    /// Adds `bytes` to the copy of `function` that is inlined into `callers`, outermost first.
    pub fn add(&mut self, callers: &[Step], function: FunctionId, bytes: u64) {
        let own = self.0.child(ROOT, Location::default(), function);
        let copy =
            callers.iter().rev().fold(own, |callee, &(caller, site)| self.0.child(callee, site, caller));
        *self.0.value(copy) += bytes;
    }

    /// The size of the copy whose callers are most like those of `context`, or else of the first there is.
    fn of(&self, contexts: &Tree<Function>, mut context: usize, guids: &[u64]) -> u64 {
        let (mut copy, mut site, mut size) = (&self.0.0[ROOT], Location::default(), None);
        while context != ROOT
            && let Some(&outer) = copy.children.get(&(site, contexts.0[context].function))
        {
            copy = &self.0.0[outer];
            size = copy.value.or(size);
            (site, context) = (contexts.0[context].site, contexts.0[context].parent);
        }
        while size.is_none()
            && let Some(outer) = ranked_callees(copy, guids).next()
        {
            copy = &self.0.0[outer];
            size = copy.value;
        }
        size.unwrap_or(0)
    }
}

/// The children of `node` in LLVM's order, which is by a hash. It settles ties between calls, and which of
/// the contexts that are merged keeps its attributes.
fn ranked_callees<T>(node: &Node<T>, guids: &[u64]) -> impl Iterator<Item = usize> + use<T> {
    let rank = |(&(site, callee), &child): (&(Location, FunctionId), &usize)| {
        let site = u64::from(site.discriminator) << 32 | u64::from(site.offset);
        (guids[callee].wrapping_add(site.wrapping_mul(33)), child)
    };
    let mut ranked = Vec::from_iter(node.children.iter().map(rank));
    ranked.sort_unstable();
    ranked.into_iter().map(|(_, child)| child)
}

/// Marks the contexts to inline with [`Body::SHOULD_INLINE`], and merges all others into the root's children.
pub fn decide(contexts: &mut Tree<Function>, names: &[Name], sizes: &Sizes) {
    let mut flat = Profile::default();
    let mut by_function = vec![VecDeque::new(); names.len()];
    let guids: Vec<_> = names.iter().map(|name| guid(name)).collect();
    let mut by_depth = VecDeque::from([ROOT]);
    while let Some(index) = by_depth.pop_front() {
        let node = &contexts.0[index];
        by_depth.extend(ranked_callees(node, &guids));
        if let Some(counts) = &node.value {
            flat.function(&names[node.function]).body.add(&counts.body);
            by_function[node.function].push_back(index);
        }
    }
    let cutoffs = Summary::of(&flat).cutoffs;
    let least = |share| cutoffs.iter().find(|cutoff| cutoff.share == share).map_or(0, |cutoff| cutoff.least);
    let mut inliner =
        Inliner { contexts, names, guids, sizes, by_function, cold: least(999_999), hot: least(100_000) };

    let mut calls = BTreeMap::<_, u64>::new();
    for (index, node) in inliner.contexts.0.iter().enumerate().filter(|(_, node)| node.parent != ROOT) {
        let weight = calls.entry((inliner.contexts.0[node.parent].function, node.function)).or_default();
        *weight = weight.saturating_add(inliner.calls(index).unwrap_or(0));
    }
    calls.retain(|_, weight| inliner.cold == 0 || *weight > inliner.cold);
    for function in callers_first(names, &calls) {
        let own = inliner.gather(function);
        inliner.inline_into(own);
    }
}

/// A context that could be inlined. The greatest is taken first: the free, then the hot, then the small.
struct Candidate {
    context: usize,
    depth: usize,
    calls: u64,
    bytes: u64,
    guid: u64,
}

impl Ord for Candidate {
    fn cmp(&self, other: &Self) -> Ordering {
        let merit = |one: &Self| (one.bytes == 0, one.calls, Reverse(one.bytes), one.guid);
        merit(self).cmp(&merit(other))
    }
}

impl PartialOrd for Candidate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Candidate {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Candidate {}

struct Inliner<'a> {
    contexts: &'a mut Tree<Function>,
    names: &'a [Name],
    guids: Vec<u64>,
    sizes: &'a Sizes,
    /// The nodes that have, or once had, counts. Those with the fewest callers come first.
    by_function: Vec<VecDeque<usize>>,
    /// Calls made no more often than this are cold, and those made as often as `hot` are the hottest.
    cold: u64,
    hot: u64,
}

impl Inliner<'_> {
    /// How often `context` is called, if it and its caller have counts.
    fn calls(&self, context: usize) -> Option<u64> {
        let node = &self.contexts.0[context];
        let line = self.contexts.0[node.parent].value.as_ref()?.body.lines.get(&node.site);
        let at_site = line.and_then(|line| line.targets.get(&self.names[node.function])).copied();
        Some(entries(node.value.as_ref()?).max(at_site.unwrap_or(0)))
    }

    /// Moves the contexts of `function` that were not inlined, with their callees, into its own record.
    fn gather(&mut self, function: FunctionId) -> usize {
        let own = self.contexts.child(ROOT, Location::default(), function);
        // Moving a recursive context can give counts to further nodes of the function.
        while let Some(context) = self.by_function[function].pop_front() {
            let node = &self.contexts.0[context];
            if context != own
                && node.value.as_ref().is_some_and(|counts| counts.body.attributes & Body::SHOULD_INLINE == 0)
            {
                let (parent, site) = (node.parent, node.site);
                self.contexts.0[parent].children.remove(&(site, function));
                self.merge(context, own);
            }
        }
        own
    }

    fn merge(&mut self, from: usize, into: usize) {
        let mut pairs = vec![(from, into)];
        while let Some((from, into)) = pairs.pop() {
            match (self.contexts.0[from].value.take(), &mut self.contexts.0[into]) {
                (None, _) => {}
                (Some(counts), node) => match &mut node.value {
                    Some(sum) => {
                        sum.head = sum.head.saturating_add(counts.head);
                        sum.body.add(&counts.body);
                    }
                    None => {
                        node.value = Some(counts);
                        self.by_function[node.function].push_back(into);
                    }
                },
            }
            for (call, child) in std::mem::take(&mut self.contexts.0[from].children) {
                let twin = *self.contexts.0[into].children.entry(call).or_insert(child);
                if twin == child {
                    self.contexts.0[child].parent = into;
                } else {
                    pairs.push((child, twin));
                }
            }
        }
    }

    /// Takes the hottest calls first, until the function has grown to its limit.
    fn inline_into(&mut self, own: usize) {
        let mut size = self.sizes.of(self.contexts, own, &self.guids);
        let limit = size.saturating_mul(GROWTH).clamp(LEAST_LIMIT, GREATEST_LIMIT);
        let mut candidates = BinaryHeap::new();
        self.offer_callees(own, 0, &mut candidates);
        while size < limit
            && let Some(Candidate { context, depth, calls, bytes, .. }) = candidates.pop()
        {
            let allowance = self.allowance(calls);
            let attributes = &mut self.contexts.value(context).body.attributes;
            let precedent = if *attributes & Body::WAS_INLINED == 0 { 1 } else { PRECEDENT };
            if bytes < allowance * precedent && depth < DEEPEST {
                *attributes |= Body::SHOULD_INLINE;
                size = size.saturating_add(bytes);
                self.offer_callees(context, depth + 1, &mut candidates);
            }
        }
    }

    /// Adds the callees of `caller` one by one, so that equal ones leave the heap as they leave LLVM's.
    fn offer_callees(&self, caller: usize, depth: usize, candidates: &mut BinaryHeap<Candidate>) {
        for context in ranked_callees(&self.contexts.0[caller], &self.guids) {
            let Some(calls) = self.calls(context) else { continue };
            let bytes = self.sizes.of(self.contexts, context, &self.guids);
            let guid = self.guids[self.contexts.0[context].function];
            candidates.push(Candidate { context, depth, calls, bytes, guid });
        }
    }

    /// The size below which a callee is worth inlining at a call that is made so often.
    fn allowance(&self, calls: u64) -> u64 {
        if calls <= self.cold {
            return 0;
        }
        let heat = (calls - self.cold) as f64 / self.hot.saturating_sub(self.cold) as f64;
        (HOT_BYTES * heat.min(1.0)) as u64 + 1
    }
}

/// How often a context was entered: as counted, or else as often as its first location ran.
pub fn entries(counts: &Function) -> u64 {
    let first = counts.body.lines.values().next().map_or(0, |line| line.count);
    [counts.head, first].into_iter().find(|&count| count > 0).unwrap_or((counts.body.total > 0).into())
}
