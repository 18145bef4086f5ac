//! A function's basic blocks, and the ways that control can pass between them.

use std::ops::Range;

use foldhash::HashSet;

use super::network::OUTSIDE;
use crate::binary::decode::{Instruction, Kind};

/// A function as a network in which every node lies on a path from outside to outside.
pub struct Graph {
    /// The instructions of each block, as indices. Padding that cannot run is in none.
    pub blocks: Vec<Range<usize>>,
    /// First one arc for each block, then the function's entry, then the other edges.
    pub arcs: Vec<(u32, u32)>,
    /// The arcs from here on repeat a loop.
    pub first_latch: usize,
    /// The arcs from here on are there only for ways in and out that the code does not show.
    pub first_unseen: usize,
    /// The number of nodes.
    pub nodes: usize,
}

/// The node that all indirect jumps lead to, and that leads to all their targets.
const DISPATCH: u32 = 1;

fn start(block: usize) -> u32 {
    2 + 2 * block as u32
}

fn end(block: usize) -> u32 {
    start(block) + 1
}

impl Graph {
    /// `code` is a whole function, and not empty.
    pub fn new(code: &[Instruction]) -> Self {
        let index_of = |address| code.binary_search_by_key(&address, |one| one.address).ok();
        let jump_target = |one: &Instruction| index_of(one.target.filter(|_| one.kind != Kind::Call)?);
        let mut is_target = vec![false; code.len()];
        code.iter().filter_map(jump_target).for_each(|index| is_target[index] = true);
        let blocks = blocks(code, &is_target);
        let block_at = |index| blocks.binary_search_by_key(&index, |block| block.start).ok();

        let mut arcs: Vec<_> = (0..blocks.len()).map(|block| (start(block), end(block))).collect();
        arcs.push((OUTSIDE, start(0)));
        for (block, range) in blocks.iter().enumerate() {
            let last = &code[range.end - 1];
            let mut leads_to = |index: Option<usize>| {
                arcs.push((end(block), index.and_then(block_at).map_or(OUTSIDE, start)));
            };
            if last.kind.falls_through() || last.kind.is_call() {
                leads_to(Some(range.end));
            }
            match last.kind {
                Kind::Jump | Kind::ConditionalJump | Kind::Return => leads_to(jump_target(last)),
                Kind::IndirectJump => arcs.push((end(block), DISPATCH)),
                _ => {}
            }
        }
        let nodes = start(blocks.len()) as usize;
        let dispatches = code.iter().any(|one| one.kind == Kind::IndirectJump);
        if dispatches {
            // A block that nothing else leads to is a case. Reading the jump tables gives no better counts.
            let mut is_case = vec![true; nodes];
            arcs.iter().for_each(|&(_, to)| is_case[to as usize] = false);
            let before = arcs.len();
            arcs.extend(
                (0..blocks.len()).map(start).filter(|&to| is_case[to as usize]).map(|to| (DISPATCH, to)),
            );
            if arcs.len() == before {
                arcs.push((DISPATCH, OUTSIDE));
            }
        }
        let mut graph = Self { first_latch: 0, first_unseen: arcs.len(), blocks, arcs, nodes };
        let used = if dispatches { DISPATCH } else { start(0) }..nodes as u32;
        // Landing pads and split-off cold parts are entered unseen. Traps and endless loops are left so.
        let entries = unreached(nodes, graph.arcs.iter().copied(), used.clone());
        let exits = unreached(nodes, graph.arcs.iter().map(|&(from, to)| (to, from)), used.rev());
        graph.arcs.extend(entries.into_iter().map(|node| (OUTSIDE, node)));
        graph.arcs.extend(exits.into_iter().map(|node| (node, OUTSIDE)));
        graph.contract();
        graph
    }

    /// Drops each edge that is a block's only way in or out, as it must run as often as the block.
    fn contract(&mut self) {
        let (mut ways_in, mut ways_out) = (vec![0; self.nodes], vec![0; self.nodes]);
        for &(from, to) in &self.arcs {
            ways_out[from as usize] += 1;
            ways_in[to as usize] += 1;
        }
        let mut merged_into: Vec<_> = (0..self.nodes as u32).collect();
        let (closing, mut latches) = (closing_a_cycle(self.nodes, &self.arcs), Vec::new());
        let unseen = self.arcs.split_off(self.first_unseen);
        for (from, to) in self.arcs.split_off(self.blocks.len() + 1) {
            if to > DISPATCH && ways_in[to as usize] == 1 {
                merged_into[to as usize] = from;
            } else if from > DISPATCH && ways_out[from as usize] == 1 {
                merged_into[from as usize] = to;
            } else if to > DISPATCH && closing.contains(&(from, to)) {
                latches.push((from, to));
            } else {
                self.arcs.push((from, to));
            }
        }
        self.first_latch = self.arcs.len();
        self.arcs.extend(latches);
        self.first_unseen = self.arcs.len();
        self.arcs.extend(unseen);
        let mut numbers = vec![None; self.nodes];
        (numbers[OUTSIDE as usize], self.nodes) = (Some(OUTSIDE), 1);
        for node in self.arcs.iter_mut().flat_map(|(from, to)| [from, to]) {
            *node = *numbers[merged_into[*node as usize] as usize].get_or_insert_with(|| {
                self.nodes += 1;
                self.nodes as u32 - 1
            });
        }
    }
}

/// The arcs that lead back onto the path of a depth-first walk. Cold code that rejoins its function takes none.
fn closing_a_cycle(nodes: usize, arcs: &[(u32, u32)]) -> HashSet<(u32, u32)> {
    let mut ahead = vec![Vec::new(); nodes];
    arcs.iter().rev().for_each(|&(from, to)| ahead[from as usize].push(to));
    let (mut is_seen, mut is_left) = (vec![false; nodes], vec![false; nodes]);
    let (mut path, mut closing) = (vec![OUTSIDE], HashSet::default());
    while let Some(&node) = path.last() {
        is_seen[node as usize] = true;
        match ahead[node as usize].pop() {
            Some(to) if !is_seen[to as usize] => path.push(to),
            Some(to) => closing.extend((!is_left[to as usize]).then_some((node, to))),
            None => {
                is_left[node as usize] = true;
                path.pop();
            }
        }
    }
    closing
}

fn blocks(code: &[Instruction], is_target: &[bool]) -> Vec<Range<usize>> {
    let mut blocks: Vec<Range<usize>> = Vec::new();
    let (mut reached, mut open) = (true, false);
    for (index, instruction) in code.iter().enumerate() {
        let filler = matches!(instruction.kind, Kind::Padding | Kind::Trap);
        if filler && !reached && !is_target[index] {
            continue;
        }
        match blocks.last_mut() {
            Some(block) if open && !is_target[index] => block.end += 1,
            _ => blocks.push(index..index + 1),
        }
        reached = instruction.kind.falls_through() || instruction.kind.is_call();
        open = reached && instruction.kind != Kind::ConditionalJump;
    }
    blocks
}

/// The first of `candidates` that `arcs` do not lead to from outside, then the first that they do not lead to
/// from there either, and so on.
fn unreached(
    nodes: usize,
    arcs: impl Iterator<Item = (u32, u32)>,
    candidates: impl Iterator<Item = u32>,
) -> Vec<u32> {
    let mut arcs: Vec<_> = arcs.collect();
    arcs.sort_unstable();
    let (mut reached, mut roots, mut pending) = (vec![false; nodes], Vec::new(), Vec::new());
    for root in [OUTSIDE].into_iter().chain(candidates) {
        if root != OUTSIDE && !reached[root as usize] {
            roots.push(root);
        }
        pending.push(root);
        while let Some(node) = pending.pop() {
            if !std::mem::replace(&mut reached[node as usize], true) {
                let onward = &arcs[arcs.partition_point(|&(from, _)| from < node)..];
                pending.extend(onward.iter().take_while(|&&(from, _)| from == node).map(|&(_, to)| to));
            }
        }
    }
    roots
}
