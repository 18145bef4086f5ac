//! Decides which contexts the compiler is to inline, and adds the others to their function's own record.
//!
//! The compiler sees one unit at a time, so it could not move the counts of a call that it does not inline
//! to a callee in another unit. The rules and their constants are those of llvm-profgen.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::order::callers_first;
use super::tree::{FunctionId, ROOT, Step, Tree};
use crate::profile::model::{Body, Function, Location, Name, Profile};
use crate::profile::summary::Summary;

/// The largest callee, in bytes, that is inlined at the hottest calls. Colder calls get a share of it.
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

    /// The size of the copy whose callers are most like those of `context`.
    fn of(&self, contexts: &Tree<Function>, mut context: usize) -> u64 {
        let (mut copy, mut site, mut size) = (&self.0.0[ROOT], Location::default(), None);
        while context != ROOT
            && let Some(&outer) = copy.children.get(&(site, contexts.0[context].function))
        {
            copy = &self.0.0[outer];
            size = copy.value.or(size);
            (site, context) = (contexts.0[context].site, contexts.0[context].parent);
        }
        while size.is_none()
            && let Some(&outer) = copy.children.values().next()
        {
            copy = &self.0.0[outer];
            size = copy.value;
        }
        size.unwrap_or(0)
    }
}

/// Marks the contexts to inline with [`Body::SHOULD_INLINE`], and merges all others into the root's children.
pub fn decide(contexts: &mut Tree<Function>, names: &[Name], sizes: &Sizes) {
    let mut flat = Profile::default();
    let mut by_function = vec![Vec::new(); names.len()];
    for (index, node) in contexts.0.iter().enumerate() {
        if let Some(counts) = &node.value {
            flat.function(&names[node.function]).body.add(&counts.body);
            by_function[node.function].push(index);
        }
    }
    let cutoffs = Summary::of(&flat).cutoffs;
    let least = |share| cutoffs.iter().find(|cutoff| cutoff.share == share).map_or(0, |cutoff| cutoff.least);
    let mut inliner =
        Inliner { contexts, names, sizes, by_function, cold: least(999_999), hot: least(100_000) };

    let mut calls = BTreeMap::<_, u64>::new();
    for (index, node) in inliner.contexts.0.iter().enumerate().filter(|(_, node)| node.parent != ROOT) {
        let weight = calls.entry((inliner.contexts.0[node.parent].function, node.function)).or_default();
        *weight = weight.saturating_add(inliner.calls(index).unwrap_or(0));
    }
    calls.retain(|_, weight| inliner.cold == 0 || *weight > inliner.cold);
    for function in callers_first(names.len(), &calls) {
        let own = inliner.gather(function);
        inliner.inline_into(own);
    }
}

struct Inliner<'a> {
    contexts: &'a mut Tree<Function>,
    names: &'a [Name],
    sizes: &'a Sizes,
    /// The nodes that have, or once had, counts.
    by_function: Vec<Vec<usize>>,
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
        while let Some(context) = self.by_function[function].pop() {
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
                        sum.body.attributes |= counts.body.attributes;
                    }
                    None => {
                        node.value = Some(counts);
                        self.by_function[node.function].push(into);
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
        let mut size = self.sizes.of(self.contexts, own);
        let limit = size.saturating_mul(GROWTH).clamp(LEAST_LIMIT, GREATEST_LIMIT);
        let mut candidates = BinaryHeap::from_iter(self.candidates(own, 0));
        while size < limit
            && let Some((_, calls, Reverse(bytes), context, depth)) = candidates.pop()
        {
            let allowance = self.allowance(calls);
            let attributes = &mut self.contexts.value(context).body.attributes;
            let precedent = if *attributes & Body::WAS_INLINED == 0 { 1 } else { PRECEDENT };
            if bytes <= allowance * precedent && depth < DEEPEST {
                *attributes |= Body::SHOULD_INLINE;
                size = size.saturating_add(bytes);
                candidates.extend(self.candidates(context, depth + 1));
            }
        }
    }

    /// The callees of `context`, in a form that sorts the free ones highest, then the hot, then the small.
    fn candidates(
        &self,
        context: usize,
        depth: usize,
    ) -> impl Iterator<Item = (bool, u64, Reverse<u64>, usize, usize)> {
        self.contexts.0[context].children.values().filter_map(move |&callee| {
            let bytes = self.sizes.of(self.contexts, callee);
            Some((bytes == 0, self.calls(callee)?, Reverse(bytes), callee, depth))
        })
    }

    /// The largest callee worth inlining at a call that is made so often.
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
