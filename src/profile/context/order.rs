//! An order of functions in which callers come first, as far as recursion allows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::unionfind::UnionFind;

use super::tree::FunctionId;

/// Orders the functions `0..count`, given the weight of each pair of caller and callee.
pub fn callers_first(count: usize, calls: &BTreeMap<(FunctionId, FunctionId), u64>) -> Vec<FunctionId> {
    let mut graph = DiGraph::<(), (), usize>::with_capacity(count, calls.len());
    (0..count).for_each(|_| _ = graph.add_node(()));
    graph.extend_with_edges(
        calls.keys().map(|&(caller, callee)| (NodeIndex::new(caller), NodeIndex::new(callee))),
    );
    let cycles = kosaraju_scc(&graph);
    let cycle_of: HashMap<_, _> = cycles
        .iter()
        .enumerate()
        .flat_map(|(index, cycle)| cycle.iter().map(move |node| (node.index(), index)))
        .collect();

    // Within a cycle, only the calls of its heaviest spanning tree are respected.
    let mut recursive: Vec<_> =
        calls.iter().filter(|((caller, callee), _)| cycle_of[caller] == cycle_of[callee]).collect();
    recursive.sort_by_key(|&(_, weight)| Reverse(weight));
    let mut trees = UnionFind::new(count);
    let (mut callees, mut callers_left) = (vec![Vec::new(); count], vec![0; count]);
    let mut heaviest_call = vec![usize::MAX; count];
    for (rank, (&(caller, callee), _)) in recursive.into_iter().enumerate() {
        heaviest_call[caller] = heaviest_call[caller].min(rank);
        if trees.union(caller, callee) {
            callees[caller].push(callee);
            callers_left[callee] += 1;
        }
    }
    let mut order = Vec::with_capacity(count);
    for cycle in cycles.iter().rev() {
        let mut ready: Vec<_> =
            cycle.iter().map(|node| node.index()).filter(|&node| callers_left[node] == 0).collect();
        ready.sort_by_key(|&node| heaviest_call[node]);
        let mut ready = VecDeque::from(ready);
        while let Some(function) = ready.pop_front() {
            order.push(function);
            callees[function].sort_unstable();
            for &callee in &callees[function] {
                callers_left[callee] -= 1;
                ready.extend((callers_left[callee] == 0).then_some(callee));
            }
        }
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cycle_is_broken_at_its_lightest_call() {
        let calls = [((4, 1), 1), ((1, 2), 3), ((2, 3), 9), ((3, 1), 8), ((3, 0), 1), ((2, 2), 50)];
        assert_eq!(callers_first(5, &calls.into()), [4, 2, 3, 1, 0]);
    }
}
