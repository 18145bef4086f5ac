//! Stacks added up by their common callers. Its size follows distinct stacks, never samples.

use foldhash::HashMap;

use crate::address::FileOffset;
use crate::binary::identity::BinaryId;
use crate::counts::{Call, Weight};

/// How a frame came to be in its stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mark {
    /// The sample itself holds it.
    #[default]
    Seen,
    /// Other samples of the thread supplied it.
    Joined,
    /// They supplied the function but disagree on its call site, so the offset is the function's start.
    JoinedFunction,
    /// Not a call: the root of stacks kept as they were before joining, beside their joined form.
    Unjoined,
}

impl Mark {
    /// Every mark, at the index that `mark as usize` gives.
    pub const ALL: [Self; 4] = [Self::Seen, Self::Joined, Self::JoinedFunction, Self::Unjoined];
}

/// One function in progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frame<'a> {
    /// The sampled address, or in a caller the last byte of its call. `None` for code in no known binary.
    pub place: Option<(&'a BinaryId, FileOffset)>,
    /// Where the frame came from.
    pub mark: Mark,
}

/// A frame with its binary as an index into [`CallTree::binaries`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Edge {
    parent: u32,
    binary: u32,
    offset: FileOffset,
    mark: Mark,
}

/// No parent, or no binary.
const NONE: u32 = u32::MAX;

/// A frame of one tree, which holds until that is pruned.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position(u32);

impl Position {
    /// Above all frames.
    pub const ROOT: Self = Self(NONE);
}

/// Weights by stack.
#[derive(Clone, Debug, Default)]
pub struct CallTree {
    binaries: Vec<BinaryId>,
    binary_numbers: HashMap<BinaryId, u32>,
    /// Each frame, after its parent, with the weight of the stacks that end in it.
    nodes: Vec<(Edge, Weight)>,
    node_numbers: HashMap<Edge, u32>,
}

impl CallTree {
    /// Adds one stack, outermost frame first.
    pub fn insert<'a>(&mut self, stack: impl IntoIterator<Item = Frame<'a>>, weight: Weight) {
        let end = self.descend(Position::ROOT, stack);
        self.weigh(end, weight);
    }

    /// The end of `frames`, outermost first, when they are called from `start`.
    pub(super) fn descend<'a>(
        &mut self,
        start: Position,
        frames: impl IntoIterator<Item = Frame<'a>>,
    ) -> Position {
        let mut recent = NONE;
        Position(frames.into_iter().fold(start.0, |parent, frame| self.child(parent, frame, &mut recent)))
    }

    /// Adds `weight` to the stack that ends at `end`.
    pub(super) fn weigh(&mut self, end: Position, weight: Weight) {
        if let Some((_, sum)) = self.nodes.get_mut(end.0 as usize) {
            *sum += weight;
        }
    }

    /// Adds `other`, with its weights multiplied by `factor`.
    pub fn add(&mut self, other: &Self, factor: f64) {
        self.graft(other, factor, |_| true);
    }

    /// Multiplies its weights by `factor`.
    pub fn scale(&mut self, factor: f64) {
        self.nodes.iter_mut().for_each(|(_, weight)| *weight = weight.scaled(factor));
    }

    /// Each frame with its depth and the weight of the stacks that end in it, in sorted order, callers first.
    pub fn frames(&self) -> impl Iterator<Item = (usize, Frame<'_>, Weight)> {
        self.walk().into_iter().map(|(node, depth)| (depth, self.frame(node), self.nodes[node].1))
    }

    /// Adds frames as [`Self::frames`] gives them.
    pub fn add_frames<'a>(&mut self, frames: impl IntoIterator<Item = (usize, Frame<'a>, Weight)>) {
        let (mut callers, mut recent) = (Vec::new(), NONE);
        for (depth, frame, weight) in frames {
            callers.truncate(depth);
            let node = self.child(callers.last().copied().unwrap_or(NONE), frame, &mut recent);
            self.nodes[node as usize].1 += weight;
            callers.push(node);
        }
    }

    /// The number of frames held, which is what memory follows: about 70 bytes each.
    pub fn entries(&self) -> usize {
        self.nodes.len()
    }

    /// The binaries that its frames lie in, in no particular order.
    pub fn binaries(&self) -> &[BinaryId] {
        &self.binaries
    }

    /// The places of its frames, with repeats and in no particular order.
    pub fn places(&self) -> impl Iterator<Item = (&BinaryId, FileOffset)> {
        (0..self.nodes.len()).filter_map(|node| self.frame(node).place)
    }

    /// Drops the coldest frames until at most `cap` are left. Their weight moves to their nearest
    /// remaining caller, or is lost where there is none.
    pub fn prune(&mut self, cap: usize) {
        if self.nodes.len() <= cap {
            return;
        }
        // A caller is at least as heavy as its callee, and on a tie comes first in the walk.
        let below = self.weights_below();
        let mut ranked: Vec<usize> = self.walk().into_iter().map(|(node, _)| node).collect();
        ranked.sort_by(|&a, &b| below[b].total().total_cmp(&below[a].total()));
        let mut kept = vec![true; ranked.len()];
        ranked[cap..].iter().for_each(|&node| kept[node] = false);
        let whole = std::mem::take(self);
        self.graft(&whole, 1.0, |node| kept[node]);
    }

    /// Visits each stack that has weight, outermost frame first, in sorted order.
    pub fn for_each_stack<'a>(&'a self, mut visit: impl FnMut(&[Frame<'a>], Weight)) {
        let mut stack = Vec::new();
        for (node, depth) in self.walk() {
            stack.truncate(depth);
            stack.push(self.frame(node));
            if self.nodes[node].1.total() > 0.0 {
                visit(&stack, self.nodes[node].1);
            }
        }
    }

    /// The calls in progress, under the callee's binary. Repeats add up. A recursive call counts once
    /// per stack. After a tail call the site is that of the call before it, whose target differs.
    pub fn calls(&self) -> impl Iterator<Item = (BinaryId, Call, Weight)> {
        let below = self.weights_below();
        let mut calls = Vec::new();
        let mut path: Vec<(Edge, Option<(u32, Call)>)> = Vec::new();
        let mut on_path: foldhash::HashSet<(u32, Call)> = Default::default();
        for (node, depth) in self.walk() {
            for call in path.drain(depth..).filter_map(|(_, call)| call) {
                on_path.remove(&call);
            }
            let callee = self.nodes[node].0;
            let original = path.first().is_some_and(|(root, _)| root.mark == Mark::Unjoined);
            let call = path.last().and_then(|(caller, _)| {
                let known = !original && callee.binary != NONE && caller.mark != Mark::JoinedFunction;
                let site = if caller.binary == callee.binary { caller.offset } else { FileOffset::OUTSIDE };
                let call = (callee.binary, Call { site, callee: callee.offset });
                (known && on_path.insert(call)).then_some(call)
            });
            calls.extend(
                call.map(|(binary, call)| (self.binaries[binary as usize].clone(), call, below[node])),
            );
            path.push((callee, call));
        }
        calls.into_iter()
    }

    /// Finds or makes a node. `recent` is the last binary used, as neighbours mostly share theirs.
    fn child(&mut self, parent: u32, frame: Frame, recent: &mut u32) -> u32 {
        let (binary, offset) = frame.place.map_or((NONE, FileOffset::OUTSIDE), |(id, offset)| {
            if self.binaries.get(*recent as usize) != Some(id) {
                *recent = *self.binary_numbers.entry(id.clone()).or_insert_with(|| {
                    self.binaries.push(id.clone());
                    self.binaries.len() as u32 - 1
                });
            }
            (*recent, offset)
        });
        let edge = Edge { parent, binary, offset, mark: frame.mark };
        // A stack's new frames are made in a row, so a first callee follows its caller.
        let next = parent.wrapping_add(1);
        if self.nodes.get(next as usize).is_some_and(|(first, _)| *first == edge) {
            return next;
        }
        *self.node_numbers.entry(edge).or_insert_with(|| {
            self.nodes.push((edge, Weight::default()));
            self.nodes.len() as u32 - 1
        })
    }

    /// Adds the nodes of `other` that `keep` accepts, and the weight of the rest to their callers.
    fn graft(&mut self, other: &Self, factor: f64, keep: impl Fn(usize) -> bool) {
        let mut ours: Vec<u32> = Vec::with_capacity(other.nodes.len());
        let mut recent = NONE;
        for (node, (edge, weight)) in other.nodes.iter().enumerate() {
            let parent = ours.get(edge.parent as usize).copied().unwrap_or(NONE);
            let target = if keep(node) { self.child(parent, other.frame(node), &mut recent) } else { parent };
            if let Some((_, sum)) = self.nodes.get_mut(target as usize) {
                *sum += weight.scaled(factor);
            }
            ours.push(target);
        }
    }

    fn frame(&self, node: usize) -> Frame<'_> {
        let edge = self.nodes[node].0;
        Frame { place: self.binaries.get(edge.binary as usize).map(|id| (id, edge.offset)), mark: edge.mark }
    }

    /// For each node, the weight of all stacks through it.
    fn weights_below(&self) -> Vec<Weight> {
        let mut below: Vec<Weight> = self.nodes.iter().map(|&(_, weight)| weight).collect();
        for (node, (edge, _)) in self.nodes.iter().enumerate().rev() {
            let weight = below[node];
            if let Some(sum) = below.get_mut(edge.parent as usize) {
                *sum += weight;
            }
        }
        below
    }

    /// Each node and its depth: callers first, and siblings sorted, so insertion order leaves no trace.
    fn walk(&self) -> Vec<(usize, usize)> {
        let parent = |node: usize| self.nodes[node].0.parent;
        let mut sorted: Vec<usize> = (0..self.nodes.len()).collect();
        sorted.sort_unstable_by(|&a, &b| {
            parent(a).cmp(&parent(b)).then_with(|| self.frame(a).cmp(&self.frame(b)))
        });
        let children = |of: u32, depth: usize| {
            let start = sorted.partition_point(|&node| parent(node) < of);
            let count = sorted[start..].iter().take_while(|&&node| parent(node) == of).count();
            sorted[start..start + count].iter().rev().map(move |&node| (node, depth))
        };
        let mut pending: Vec<_> = children(NONE, 0).collect();
        let mut order = Vec::with_capacity(sorted.len());
        while let Some((node, depth)) = pending.pop() {
            order.push((node, depth));
            pending.extend(children(node as u32, depth + 1));
        }
        order
    }
}

impl PartialEq for CallTree {
    fn eq(&self, other: &Self) -> bool {
        self.frames().eq(other.frames())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Offsets from 100 up lie in a second binary.
    static IDS: [BinaryId; 2] = [BinaryId::Code([0; 16]), BinaryId::Code([1; 16])];

    fn frame(offset: u32) -> Frame<'static> {
        Frame { place: Some((&IDS[offset as usize / 100], FileOffset(offset))), mark: Mark::Seen }
    }

    fn tree<S: AsRef<[u32]>>(stacks: &[(S, u32)]) -> CallTree {
        let mut tree = CallTree::default();
        for (stack, weight) in stacks {
            tree.insert(
                stack.as_ref().iter().copied().map(frame),
                Weight::of_sample((*weight).into(), false),
            );
        }
        tree
    }

    fn calls(tree: &CallTree) -> Vec<(u32, u32, f64)> {
        tree.calls().map(|(_, call, weight)| (call.site.0, call.callee.0, weight.total())).collect()
    }

    #[test]
    fn a_call_weighs_the_time_below_it_once_however_deep_it_recurs() {
        let tree = tree(&[(&[1, 2, 2, 2, 3][..], 5), (&[1, 2, 100], 2)]);
        assert_eq!(calls(&tree), [(1, 2, 7.0), (2, 2, 5.0), (2, 3, 5.0), (u32::MAX, 100, 2.0)]);
    }

    #[test]
    fn originals_and_doubtful_sites_give_no_calls() {
        let mut tree = CallTree::default();
        let weight = Weight::of_sample(1.0, false);
        tree.insert([Frame { place: None, mark: Mark::Unjoined }, frame(2), frame(3)], weight);
        tree.insert([Frame { mark: Mark::JoinedFunction, ..frame(1) }, frame(2), frame(3)], weight);
        assert_eq!(calls(&tree), [(2, 3, 1.0)]);
    }

    #[test]
    fn pruning_moves_the_coldest_weight_to_its_caller() {
        let mut pruned = tree(&[(&[1, 2][..], 9), (&[1, 100, 4], 2), (&[1, 5], 3)]);
        pruned.prune(3);
        assert_eq!(pruned, tree(&[(&[1, 2][..], 9), (&[1], 2), (&[1, 5], 3)]));
        assert_eq!(pruned.binaries(), &IDS[..1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn order_and_splitting_leave_no_trace(
            stacks in prop::collection::vec((prop::collection::vec(98..102u32, 1..6), 1..4u32), 0..30),
            cap in 0..40usize,
        ) {
            let mut whole = tree(&stacks);
            let (early, late) = stacks.split_at(stacks.len() / 2);
            let mut sum = tree(late);
            sum.add(&tree(early), 1.0);
            prop_assert_eq!(&sum, &whole);
            let mut copy = CallTree::default();
            whole.for_each_stack(|stack, weight| copy.insert(stack.iter().copied(), weight));
            prop_assert_eq!(&copy, &whole);
            sum.prune(cap);
            whole.prune(cap);
            prop_assert_eq!(&sum, &whole);
            prop_assert!(whole.entries() <= cap);
        }
    }
}
