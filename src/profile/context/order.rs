//! An order of functions in which callers come first, as far as recursion allows.
//!
//! A function that comes before its caller is not inlined into it. So wherever the calls leave a choice,
//! it is made as in llvm-profgen: by a depth-first search that takes functions in the order of their names.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::unionfind::UnionFind;
use petgraph::visit::{Dfs, DfsPostOrder, Walker};

use super::tree::FunctionId;
use crate::profile::model::Name;

/// Orders all functions, given the weight of each pair of caller and callee.
pub fn callers_first(names: &[Name], calls: &BTreeMap<(FunctionId, FunctionId), u64>) -> Vec<FunctionId> {
    let count = names.len();
    // The searches start at one more node, which calls everything.
    let edges = calls.keys().copied().chain((0..count).map(|function| (count, function)));
    let mut edges = Vec::from_iter(edges);
    edges.sort_by_key(|&(_, callee)| &names[callee]);
    let mut graph = DiGraph::<(), (), usize>::with_capacity(count + 1, edges.len());
    (0..=count).for_each(|_| _ = graph.add_node(()));
    graph.extend_with_edges(edges);
    let start = NodeIndex::new(count);
    let reached = positions(Dfs::new(&graph, start).iter(&graph), count);
    let left = positions(DfsPostOrder::new(&graph, start).iter(&graph), count);

    let mut cycles = kosaraju_scc(&graph);
    cycles.retain(|cycle| cycle[0] != start);
    cycles.sort_by_cached_key(|cycle| Reverse(cycle.iter().map(|node| left[node.index()]).max()));
    let mut cycle_of = vec![0; count];
    for (index, cycle) in cycles.iter().enumerate() {
        cycle.iter().for_each(|node| cycle_of[node.index()] = index);
    }

    // Within a cycle, only the calls of its heaviest spanning tree are respected.
    let mut recursive: Vec<_> =
        calls.iter().filter(|&(&(caller, callee), _)| cycle_of[caller] == cycle_of[callee]).collect();
    recursive
        .sort_by_key(|&(&(caller, callee), weight)| (Reverse((weight, reached[caller])), &names[callee]));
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
    for cycle in cycles {
        let mut ready: Vec<_> =
            cycle.iter().map(|node| node.index()).filter(|&node| callers_left[node] == 0).collect();
        ready.sort_by_key(|&node| heaviest_call[node]);
        let mut ready = VecDeque::from(ready);
        while let Some(function) = ready.pop_front() {
            order.push(function);
            callees[function].sort_unstable_by_key(|&callee| &names[callee]);
            for &callee in &callees[function] {
                callers_left[callee] -= 1;
                ready.extend((callers_left[callee] == 0).then_some(callee));
            }
        }
    }
    order
}

/// Where each of the nodes `0..=last` comes in `walk`.
fn positions(walk: impl Iterator<Item = NodeIndex<usize>>, last: usize) -> Vec<usize> {
    let mut positions = vec![0; last + 1];
    walk.enumerate().for_each(|(position, node)| positions[node.index()] = position);
    positions
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Functions are letters, which are numbered in the order of `names`.
    fn order(names: &str, calls: &[(char, char, u64)]) -> String {
        let id = |name| names.find(name).unwrap();
        let calls = calls.iter().map(|&(caller, callee, weight)| ((id(caller), id(callee)), weight));
        let names: Vec<Name> = names.chars().map(|name| name.to_string().into()).collect();
        callers_first(&names, &calls.collect()).into_iter().map(|function| &*names[function]).collect()
    }

    #[test]
    fn a_cycle_is_broken_at_its_lightest_call() {
        let calls =
            [('e', 'b', 1), ('b', 'c', 3), ('c', 'd', 9), ('d', 'b', 8), ('d', 'a', 1), ('c', 'c', 50)];
        assert_eq!(order("abcde", &calls), "ecdba");
    }

    #[test]
    fn names_settle_what_the_calls_leave_open() {
        for names in ["abcd", "dbca"] {
            assert_eq!(order(names, &[]), "dcba");
            assert_eq!(order(names, &[('a', 'b', 5), ('b', 'c', 5), ('c', 'a', 5)]), "dbca");
        }
        assert_eq!(order("", &[]), "");
    }
}
