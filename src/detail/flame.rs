//! A call tree by function, cut down to what a flame graph can show.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::address::FileOffset;
use crate::binary::identity::BinaryId;
use crate::stack::tree::{CallTree, Frame, Mark};

/// Only the widest frames are kept, and none that is too narrow to see.
const MAX_FRAMES: usize = 4000;
const LEAST_SHARE: f64 = 2e-4;

/// The stacks of one event.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flame {
    /// The event.
    pub event: String,
    /// Each frame, followed by its callees in the order of their names.
    pub frames: Vec<FlameFrame>,
}

/// One function, as reached through one chain of callers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlameFrame {
    /// Its symbol, or its binary's name in brackets.
    pub name: Arc<str>,
    /// The number of its callers.
    pub depth: u32,
    /// The share of all stacks that pass through it, from 0 to 1.
    pub share: f32,
    /// The part of those in which joining supplied this frame, from 0 to 1.
    pub joined: f32,
}

#[derive(Default)]
struct Node {
    callees: BTreeMap<Arc<str>, usize>,
    weight: f64,
    joined: f64,
}

impl Flame {
    /// Merges the frames of `tree` to which `name` gives one name. It is asked once for each place.
    pub fn new(
        event: &str,
        tree: &CallTree,
        mut name: impl FnMut(&BinaryId, FileOffset) -> Option<Arc<str>>,
    ) -> Self {
        let (mut nodes, mut names) = (vec![Node::default()], HashMap::default());
        // The last stack, which shares most of its frames with the next.
        let mut path: Vec<(Frame, usize)> = Vec::new();
        tree.for_each_stack(|stack, weight| {
            if stack[0].mark == Mark::Unjoined {
                return;
            }
            path.truncate(path.iter().zip(stack).take_while(|((last, _), frame)| last == *frame).count());
            for &frame in &stack[path.len()..] {
                let named =
                    || frame.place.and_then(|(id, offset)| name(id, offset)).unwrap_or("[unknown]".into());
                let name = names.entry(frame.place).or_insert_with(named).clone();
                let (caller, next) = (path.last().map_or(0, |&(_, node)| node), nodes.len());
                let node = *nodes[caller].callees.entry(name).or_insert(next);
                nodes.extend((node == next).then(Node::default));
                path.push((frame, node));
            }
            nodes[0].weight += weight.total();
            for &(frame, node) in &path {
                nodes[node].weight += weight.total();
                nodes[node].joined += if frame.mark == Mark::Seen { 0.0 } else { weight.total() };
            }
        });
        Self { event: event.into(), frames: widest(&nodes) }
    }
}

fn widest(nodes: &[Node]) -> Vec<FlameFrame> {
    // A caller is at least as wide as its callee and has a lower number, so it is never dropped first.
    let rank = |node: usize| (Reverse(nodes[node].weight.to_bits()), node);
    let mut ranks: Vec<_> = (0..nodes.len()).map(rank).collect();
    let last = *ranks.select_nth_unstable(MAX_FRAMES.min(nodes.len() - 1)).1;
    let kept = |caller: usize, depth: u32| {
        let is_wide = move |node| rank(node) <= last && nodes[node].weight >= LEAST_SHARE * nodes[0].weight;
        let callees = nodes[caller].callees.iter().rev();
        callees.filter(move |&(_, &node)| is_wide(node)).map(move |(name, &node)| (name.clone(), node, depth))
    };
    let (mut frames, mut unvisited) = (Vec::new(), Vec::from_iter(kept(0, 0)));
    while let Some((name, node, depth)) = unvisited.pop() {
        let Node { weight, joined, .. } = nodes[node];
        frames.push(FlameFrame {
            name,
            depth,
            share: (weight / nodes[0].weight) as f32,
            joined: (joined / weight) as f32,
        });
        unvisited.extend(kept(node, depth + 1));
    }
    frames
}
