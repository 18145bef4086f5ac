//! Restores the functions that a tail call took off the stack, where the branches leave one possibility.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use crate::address::LinkAddress;
use crate::binary::decode::Kind;
use crate::profile::sampled::Sampled;

/// Functions visited in one search, which could otherwise take exponential time.
const EFFORT: usize = 1000;

/// Functions are indices into [`Sampled::functions`].
#[derive(Default)]
pub struct TailCalls {
    /// The functions that each call instruction was seen to enter.
    targets: HashMap<LinkAddress, BTreeSet<usize>>,
    /// Each function's jumps into other functions.
    jumps: BTreeMap<usize, BTreeSet<(LinkAddress, usize)>>,
    known: HashMap<(LinkAddress, usize), Vec<LinkAddress>>,
}

impl TailCalls {
    /// Collects the calls and tail calls that ran.
    pub fn new(sampled: &Sampled) -> Self {
        let mut this = Self::default();
        for transfer in &sampled.flow.transfers {
            let Some(branch) = transfer.from.and_then(|from| sampled.code.instruction(from)) else {
                continue;
            };
            let (Some(caller), Some(callee)) =
                (sampled.function_at(branch.address), sampled.function_at(transfer.to))
            else {
                continue;
            };
            if branch.kind.is_call() {
                this.targets.entry(branch.address).or_default().insert(callee);
            } else if caller != callee && matches!(branch.kind, Kind::Jump | Kind::IndirectJump) {
                this.jumps.entry(caller).or_default().insert((branch.address, callee));
            }
        }
        this
    }

    /// The jumps that lead from the target of `call` to `callee`, if there is just one such way.
    pub fn between(&mut self, call: LinkAddress, callee: usize) -> &[LinkAddress] {
        let Some(targets) = self.targets.get(&call).filter(|targets| !targets.contains(&callee)) else {
            return &[];
        };
        self.known.entry((call, callee)).or_insert_with(|| {
            // Each way that is still open, as its jumps and the functions that it has been through.
            let mut open: Vec<_> = targets.iter().map(|&target| (Vec::new(), vec![target])).collect();
            let mut ways = Vec::new();
            for _ in 0..EFFORT {
                let Some((jumps, functions)) = open.pop() else {
                    return <[_; 1]>::try_from(ways).map(|[way]| way).unwrap_or_default();
                };
                let last = functions[functions.len() - 1];
                if last == callee {
                    ways.push(jumps);
                    continue;
                }
                let onward =
                    self.jumps.get(&last).into_iter().flatten().filter(|(_, next)| !functions.contains(next));
                open.extend(onward.map(|&(jump, next)| {
                    ([&jumps[..], &[jump]].concat(), [&functions[..], &[next]].concat())
                }));
            }
            Vec::new()
        })
    }
}
