//! The estimated counts of one function's blocks.

use std::ops::Range;

use super::clues::{BlockSamples, Clue};
use super::graph::Graph;
use super::network::{Evidence, Network};
use crate::address::LinkAddress;
use crate::binary::decode::{Instruction, Kind};

/// Every arc is charged as an instruction without samples would be, so that flow takes no needless detour.
const EDGE_COST: f64 = 0.8;
/// A loop's turns are no detour. At the full charge, the loop around it would be given them.
const LATCH_COST: f64 = 0.1;
const UNSEEN_EDGE_COST: f64 = 3.0;
/// The part of a sample that every arc is granted. Flow then divides between paths that have none.
const BENEFIT_OF_DOUBT: f64 = 0.008;
/// Code with a smaller count is left out of the profile, for the compiler to judge.
pub const LEAST_ESTIMATE: f64 = 0.01;

/// A basic block.
pub struct Block {
    /// Its first instruction.
    pub first: LinkAddress,
    /// Its last instruction.
    pub last: LinkAddress,
    samples: BlockSamples,
    /// Its count as its callees tell it.
    pub by_callees: Clue,
}

/// A call, or a jump to another function.
pub struct Site {
    /// The call or jump.
    pub instruction: Instruction,
    /// The index of its block.
    pub block: usize,
}

/// A function that has samples, or was on the stack of one.
pub struct Function {
    /// Its code.
    pub range: Range<LinkAddress>,
    /// Its blocks, in order.
    pub blocks: Vec<Block>,
    /// Its calls, in order.
    pub sites: Vec<Site>,
    /// Its own samples.
    pub samples: f64,
    /// Its head count as its callers tell it.
    pub by_callers: Clue,
    /// Missing if its control flow is too tangled to balance quickly.
    network: Option<Network>,
    latches: Range<usize>,
    /// By arc of its [`Graph`].
    flows: Vec<f64>,
}

impl Function {
    /// `code` fills `range`, and `hits` are the samples in it, in order.
    pub fn new(range: Range<LinkAddress>, code: &[Instruction], mut hits: &[(LinkAddress, f64)]) -> Self {
        let graph = Graph::new(code);
        let mut samples_at = |instruction: &Instruction| {
            let here;
            (here, hits) = hits.split_at(hits.iter().take_while(|hit| hit.0 < instruction.end()).count());
            here.iter().map(|(_, samples)| samples).sum()
        };
        let is_site = |one: &&Instruction| {
            one.kind.is_call() || one.kind == Kind::Jump && one.target.is_some_and(|to| !range.contains(&to))
        };
        let (mut blocks, mut sites) = (Vec::with_capacity(graph.blocks.len()), Vec::new());
        for (block, code) in graph.blocks.iter().map(|range| &code[range.clone()]).enumerate() {
            let samples = BlockSamples::new(code, block == 0, &mut samples_at);
            let (first, last) = (code[0].address, code[code.len() - 1].address);
            blocks.push(Block { first, last, samples, by_callees: Clue::default() });
            sites.extend(code.iter().filter(is_site).map(|&instruction| Site { instruction, block }));
        }
        let samples: f64 = blocks.iter().map(|block| block.samples.total()).sum();
        Self {
            range,
            blocks,
            sites,
            samples,
            by_callers: Clue::default(),
            network: Network::new(graph.nodes, &graph.arcs),
            latches: graph.first_latch..graph.first_unseen,
            flows: vec![(samples / code.len() as f64).max(0.01); graph.arcs.len()],
        }
    }

    /// Finds the counts that fit the clues best, among those where control leaves each block as often as it
    /// enters.
    pub fn estimate(&mut self) {
        let mut flows = std::mem::take(&mut self.flows);
        match &self.network {
            Some(network) => network.balance(&mut flows, |arc, flow| self.evidence(arc, flow)),
            None => {
                for (block, flow) in flows[..self.blocks.len()].iter_mut().enumerate() {
                    *flow = (0..10).fold(*flow, |flow, _| self.evidence(block, flow).rate());
                }
                flows[self.blocks.len()] = flows[0];
            }
        }
        // However seldom, it was called. GCC 12 takes a head of zero to mean that none of it ran.
        for arc in [0, self.blocks.len()] {
            flows[arc] = flows[arc].max(LEAST_ESTIMATE);
        }
        self.flows = flows;
    }

    /// How often a block ran.
    pub fn count(&self, block: usize) -> f64 {
        self.flows[block]
    }

    /// How often the function was called.
    pub fn head(&self) -> f64 {
        self.flows[self.blocks.len()]
    }

    /// The call that covers `address`.
    pub fn site_at(&self, address: LinkAddress) -> Option<&Site> {
        let site = self.sites.get(self.sites.partition_point(|site| site.instruction.end() <= address))?;
        (site.instruction.address <= address).then_some(site)
    }

    fn evidence(&self, arc: usize, flow: f64) -> Evidence {
        let cost = match arc {
            _ if arc < self.latches.start => EDGE_COST,
            _ if arc < self.latches.end => LATCH_COST,
            _ => UNSEEN_EDGE_COST,
        };
        let prior = Evidence { events: BENEFIT_OF_DOUBT, exposure: cost / (1.0 + flow) };
        match self.blocks.get(arc) {
            Some(block) => prior + block.samples.evidence(flow) + block.by_callees.evidence(flow),
            None if arc == self.blocks.len() => prior + self.by_callers.evidence(flow),
            None => prior,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::binary::decode::Work;

    /// Instructions of one byte from address 0, each with its kind, target and samples.
    fn estimated(program: &[(Kind, u64, u32)]) -> (Function, Graph) {
        let mut code = Vec::new();
        let mut hits = Vec::new();
        for (address, &(kind, target, samples)) in (0..).map(LinkAddress).zip(program) {
            let direct = matches!(kind, Kind::Jump | Kind::ConditionalJump | Kind::Call);
            let target = direct.then_some(LinkAddress(target));
            code.push(Instruction { address, length: 1, kind, work: Work::Register, target });
            hits.push((address, samples.into()));
        }
        let mut function = Function::new(LinkAddress(0)..LinkAddress(code.len() as u64), &code, &hits);
        function.estimate();
        (function, Graph::new(&code))
    }

    fn plain(samples: u32) -> Vec<(Kind, u64, u32)> {
        vec![(Kind::Plain, 0, samples); 4]
    }

    #[test]
    fn an_entry_without_samples_runs_as_often_as_the_code_after_it() {
        let start = vec![(Kind::Jump, 1, 0)];
        let (function, _) = estimated(&[start, plain(100), vec![(Kind::Return, 0, 100)]].concat());
        assert!(function.count(1) > 10.0);
        assert!((function.head() / function.count(1) - 1.0).abs() < 0.02);
    }

    #[test]
    fn a_stall_does_not_make_a_branch_hotter_than_the_code_around_it() {
        let branch = vec![(Kind::ConditionalJump, 9, 100)];
        let (function, _) =
            estimated(&[plain(100), branch, plain(5000), plain(100), vec![(Kind::Return, 0, 100)]].concat());
        assert!(function.count(1) <= 1.01 * function.count(0));
        assert!(function.count(1) > 0.5 * function.count(0));
    }

    #[test]
    fn an_inner_loop_keeps_its_turns() {
        use Kind::{ConditionalJump as If, Jump, Plain, Return, Trap};
        for (outer, inner) in
            (5..40).flat_map(|outer| (150..500).step_by(50).map(move |inner| (outer, inner)))
        {
            // An edit distance with checked indices. Each block's length, samples an instruction, end and target.
            let blocks = [
                (24, 3, If, 14),
                (4, 20, If, 10),
                (6, 10, Plain, 0),
                (9, outer, Plain, 0),
                (2, inner / 2, If, 7),
                (2, inner, If, 13),
                (6, inner, Plain, 0),
                (3, inner, If, 12),
                (5, inner / 4, If, 4),
                (3, 2 * outer, If, 3),
                (4, 6, If, 14),
                (25, 10, Return, 0),
                (2, 0, Plain, 0),
                (2, 0, Jump, 15),
                (2, 0, Plain, 0),
                (3, 0, Trap, 0),
            ];
            let program = blocks.iter().flat_map(|&(length, samples, end, to)| {
                let target = blocks[..to].iter().map(|block| block.0).sum();
                (1..=length).map(move |at| (if at == length { end } else { Plain }, target, samples))
            });
            let (function, _) = estimated(&program.collect::<Vec<_>>());
            assert!(function.count(4) > 1.5 * function.count(3), "{outer}, {inner}: {:?}", function.flows);
        }
    }

    #[test]
    fn a_loop_that_is_entered_at_its_end_has_a_latch_and_cold_code_has_none() {
        use Kind::{ConditionalJump as If, Jump, Return};
        let latches = |program: &[_]| estimated(program).0.latches.len();
        assert_eq!(latches(&[(Jump, 2, 1), (If, 3, 9), (If, 1, 9), (Return, 0, 1)]), 1);
        assert_eq!(latches(&[(If, 2, 9), (Return, 0, 9), (If, 1, 1), (Return, 0, 1)]), 0);
    }

    #[test]
    fn an_endless_loop_is_hot_though_its_entry_is_not() {
        let (function, _) = estimated(&[plain(0), plain(1000), vec![(Kind::Jump, 4, 0)]].concat());
        assert!(function.count(1) > 500.0 && function.head() < 1.0);
    }

    #[test]
    fn code_too_tangled_to_balance_is_estimated_block_by_block() {
        let jump = |at: u64| (Kind::ConditionalJump, at.wrapping_mul(0x9e37_79b9_7f4a_7c15) % 19_997, 3);
        let (function, _) = estimated(&(0..20_000).map(jump).collect::<Vec<_>>());
        assert!(function.network.is_none());
        assert!(function.head() > 0.1 && function.count(5000) > 0.1);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn control_leaves_every_block_as_often_as_it_enters(
            program in prop::collection::vec(
                (
                    prop::sample::select(&[
                        Kind::Plain, Kind::Plain, Kind::Padding, Kind::ConditionalJump, Kind::ConditionalJump,
                        Kind::Jump, Kind::IndirectJump, Kind::Call, Kind::IndirectCall, Kind::Return, Kind::Trap,
                    ]),
                    0..70u64,
                    prop_oneof![8 => Just(0), 8 => 0..30u32, 1 => 0..100_000u32],
                ),
                1..60,
            ),
        ) {
            let (function, graph) = estimated(&program);
            let mut surpluses = vec![0.0; graph.nodes];
            for (&(from, to), flow) in graph.arcs.iter().zip(&function.flows) {
                prop_assert!(flow.is_finite() && *flow > 0.0);
                surpluses[from as usize] -= flow;
                surpluses[to as usize] += flow;
            }
            let lost: f64 = surpluses.iter().map(|surplus| surplus.abs()).sum();
            prop_assert!(lost < 0.05 + 0.02 * function.flows.iter().sum::<f64>(), "{surpluses:?} {:?}", function.flows);
        }
    }
}
