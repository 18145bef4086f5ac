//! The likeliest flow through a network, given rough evidence about each arc.
//!
//! It maximises the sum of `events * ln(flow) - exposure * flow`, the Poisson likelihood, among the flows
//! that leave each node as fast as they enter it. The method is Newton's, on flows and node prices together.
//! Each step is the problem of an electrical network, solved by removing one node at a time. Control flow
//! is nearly series-parallel, so that takes time in proportion to its size.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Add;

use foldhash::{HashMap, HashMapExt};

/// The node that stands for everything outside the function.
pub const OUTSIDE: u32 = 0;
/// A network so tangled that removing its nodes takes more updates than this for each arc is refused.
const UPDATES_PER_ARC: usize = 40;
/// The most by which one step may multiply or divide a flow. It keeps flows and their costs positive.
const LONGEST_STEP: f64 = 8.0;
/// The search ends when a step changes no flow by this share, tiny ones aside, or after this many.
const SETTLED: f64 = 0.05;
const MOST_STEPS: usize = 40;

/// What is known of a rate: it gave `events` in the time `exposure`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Evidence {
    pub events: f64,
    pub exposure: f64,
}

impl Evidence {
    /// The rate that explains this evidence best.
    pub fn rate(self) -> f64 {
        self.events / self.exposure
    }
}

impl Add for Evidence {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { events: self.events + other.events, exposure: self.exposure + other.exposure }
    }
}

/// A directed graph, with a plan for removing its nodes. A link joins two nodes, whatever arcs it stands for.
pub struct Network {
    /// Each arc's start, end and link.
    arcs: Vec<[u32; 3]>,
    links: usize,
    /// Each node but [`OUTSIDE`] in the order of removal, with the number of neighbours that it then has.
    removals: Vec<(u32, u32)>,
    /// Those neighbours, and the link to each.
    neighbours: Vec<(u32, u32)>,
    /// For each pair of those neighbours, the link between them.
    bridges: Vec<u32>,
}

impl Network {
    /// Every node must lie on a path from [`OUTSIDE`] to [`OUTSIDE`].
    pub fn new(nodes: usize, arcs: &[(u32, u32)]) -> Option<Self> {
        let mut links = Links {
            known: HashMap::with_capacity(2 * arcs.len()),
            adjacent: vec![Vec::new(); nodes],
            degree: vec![0; nodes],
        };
        let arcs: Vec<_> = arcs.iter().map(|&(from, to)| [from, to, links.between(from, to)]).collect();
        let (mut removals, mut neighbours, mut bridges) = (Vec::new(), Vec::new(), Vec::new());
        let mut removed = vec![false; nodes];
        let mut queue: BinaryHeap<_> =
            (1..nodes).map(|node| Reverse((links.degree[node], node as u32))).collect();
        while let Some(Reverse((degree, node))) = queue.pop() {
            let node = node as usize;
            if removed[node] || degree != links.degree[node] {
                continue;
            }
            if bridges.len() + (degree as usize).pow(2) / 2 > UPDATES_PER_ARC * arcs.len() {
                return None;
            }
            removed[node] = true;
            let mut left = std::mem::take(&mut links.adjacent[node]);
            left.retain(|&(other, _)| !removed[other as usize]);
            for (index, &(a, _)) in left.iter().enumerate() {
                bridges.extend(left[..index].iter().map(|&(b, _)| links.between(a, b)));
            }
            for &(other, _) in left.iter().filter(|&&(other, _)| other != OUTSIDE) {
                links.degree[other as usize] -= 1;
                queue.push(Reverse((links.degree[other as usize], other)));
            }
            removals.push((node as u32, left.len() as u32));
            neighbours.extend(left);
        }
        Some(Self { arcs, links: links.known.len(), removals, neighbours, bridges })
    }

    /// Improves `flows`, which must be positive. `evidence` is asked afresh in each step, given an arc and
    /// its flow so far, and must have some events.
    pub fn balance(&self, flows: &mut [f64], evidence: impl Fn(usize, f64) -> Evidence) {
        let mut costs: Vec<_> =
            (flows.iter().enumerate()).map(|(arc, &flow)| evidence(arc, flow).events / flow).collect();
        let (mut conductances, mut prices) = (vec![0.0; self.links], vec![0.0; self.removals.len() + 1]);
        let mut current = vec![Evidence::default(); flows.len()];
        for _ in 0..MOST_STEPS {
            conductances.fill(0.0);
            prices.fill(0.0);
            for (arc, &[from, to, link]) in self.arcs.iter().enumerate() {
                let (flow, cost) = (flows[arc], costs[arc]);
                current[arc] = evidence(arc, flow);
                let unbalanced = flow + (current[arc].events - flow * current[arc].exposure) / cost;
                conductances[link as usize] += flow / cost;
                prices[to as usize] += unbalanced;
                prices[from as usize] -= unbalanced;
            }
            self.solve(&mut conductances, &mut prices);
            let mut settled = true;
            for (arc, &[from, to, _]) in self.arcs.iter().enumerate() {
                let (flow, cost) = (flows[arc], costs[arc]);
                let next_cost = current[arc].exposure + prices[to as usize] - prices[from as usize];
                let next_flow = flow + (current[arc].events - flow * next_cost) / cost;
                flows[arc] = next_flow.max(flow / LONGEST_STEP).min(flow * LONGEST_STEP);
                costs[arc] = next_cost.max(cost / LONGEST_STEP);
                settled &= (next_flow - flow).abs() < SETTLED * (flow + 0.1);
            }
            if settled {
                break;
            }
        }
    }

    /// Turns each node's surplus into the price that drives it away through `conductances`.
    fn solve(&self, conductances: &mut [f64], surpluses: &mut [f64]) {
        let (mut rest, mut bridges) = (&self.neighbours[..], self.bridges.iter());
        let total = |around: &[(u32, u32)], conductances: &[f64]| -> f64 {
            around.iter().map(|&(_, link)| conductances[link as usize]).sum()
        };
        for &(node, degree) in &self.removals {
            let around;
            (around, rest) = rest.split_at(degree as usize);
            let total = total(around, conductances);
            for (index, &(other, link)) in around.iter().enumerate() {
                let share = conductances[link as usize] / total;
                surpluses[other as usize] += share * surpluses[node as usize];
                for (&(_, second), &bridge) in around[..index].iter().zip(&mut bridges) {
                    conductances[bridge as usize] += share * conductances[second as usize];
                }
            }
        }
        let prices = surpluses;
        prices[OUTSIDE as usize] = 0.0;
        rest = &self.neighbours;
        for &(node, degree) in self.removals.iter().rev() {
            let around;
            (rest, around) = rest.split_at(rest.len() - degree as usize);
            let pull: f64 = around
                .iter()
                .map(|&(other, link)| conductances[link as usize] * prices[other as usize])
                .sum();
            prices[node as usize] = (prices[node as usize] + pull) / total(around, conductances);
        }
    }
}

/// The links of a network while its plan is made.
struct Links {
    known: HashMap<(u32, u32), u32>,
    /// Each node's neighbours, removed ones included, and the link to each.
    adjacent: Vec<Vec<(u32, u32)>>,
    /// The number of each node's neighbours that are not yet removed.
    degree: Vec<u32>,
}

impl Links {
    fn between(&mut self, a: u32, b: u32) -> u32 {
        let next = self.known.len() as u32;
        *self.known.entry((a.min(b), a.max(b))).or_insert_with(|| {
            for (node, other) in [(a, b), (b, a)].into_iter().filter(|_| a != b) {
                self.adjacent[node as usize].push((other, next));
                self.degree[node as usize] += 1;
            }
            next
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn balanced(nodes: usize, arcs: &[(u32, u32)], events: &[f64]) -> Vec<f64> {
        let mut flows = vec![1.0; arcs.len()];
        let network = Network::new(nodes, arcs).unwrap();
        network.balance(&mut flows, |arc, _| Evidence { events: events[arc], exposure: 1.0 });
        flows
    }

    #[test]
    fn arcs_in_a_row_take_the_mean_of_their_evidence() {
        let flows = balanced(3, &[(0, 1), (1, 2), (2, 0)], &[10.0, 20.0, 90.0]);
        assert!(flows.iter().all(|flow| (flow - 40.0).abs() < 0.1), "{flows:?}");
    }

    #[test]
    fn the_arms_of_a_branch_keep_their_ratio_and_add_up_to_their_trunk() {
        let flows = balanced(3, &[(0, 1), (1, 2), (1, 2), (2, 0)], &[130.0, 30.0, 10.0, 130.0]);
        let right = [100.0, 75.0, 25.0, 100.0];
        assert!(flows.iter().zip(right).all(|(flow, right)| (flow - right).abs() < 0.5), "{flows:?}");
    }

    #[test]
    fn a_network_that_joins_everything_to_everything_is_refused() {
        let arcs: Vec<_> = (0..300).flat_map(|from| (0..from).map(move |to| (from, to))).collect();
        assert!(Network::new(300, &arcs).is_none());
    }
}
