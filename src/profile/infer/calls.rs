//! Calls between functions: what stacks say about them, and how often each was made.
//!
//! Stacks give the time below a call. Calls of one function are taken to last equally long, wherever they
//! come from, so its head count divides among its callers as its time does.

use std::collections::BTreeMap;

use super::clues::Clue;
use super::function::{Function, LEAST_ESTIMATE, Site};
use crate::address::LinkAddress;
use crate::binary::decode::Kind;

/// A call instruction, and the index of its function.
type Caller<'a> = (usize, &'a Site);

/// The samples taken below each call, by the callee's index and the call instruction, if that is known.
pub struct Stacks(BTreeMap<(usize, Option<LinkAddress>), f64>);

/// A number of calls to a function.
pub struct Calls {
    /// The call instruction, if it is known.
    pub from: Option<LinkAddress>,
    /// The callee's index.
    pub to: usize,
    /// How many.
    pub count: f64,
}

impl Stacks {
    /// `seen` lists the samples below an address in a call instruction and one in its callee.
    pub fn new(functions: &[Function], seen: &[(Option<LinkAddress>, LinkAddress, f64)]) -> Self {
        let mut below = BTreeMap::<_, f64>::new();
        for &(site, callee, samples) in seen {
            let Some(callee) = containing(functions, callee) else { continue };
            let call = site.and_then(|site| caller(functions, site)).map(|(_, site)| site.instruction);
            *below.entry((callee, call.map(|call| call.address))).or_default() += samples;
        }
        // After a tail call, a stack shows the last callee under the call of the first.
        let mut first_callees = BTreeMap::new();
        for &(callee, site) in below.keys() {
            let direct = site.and_then(|site| caller(functions, site)?.1.instruction.target);
            let jumps = functions[callee].sites.iter().filter(|jump| jump.instruction.kind == Kind::Jump);
            if let Some(target) = direct.and_then(|target| starting_at(functions, target)) {
                first_callees.insert((callee, site), target);
            } else if site.is_some() {
                let next = jumps.filter_map(|jump| starting_at(functions, jump.instruction.target?));
                first_callees.extend(next.map(|next| ((next, site), callee)));
            }
        }
        let mut stacks = BTreeMap::new();
        for ((callee, site), samples) in below {
            let first = first_callees.get(&(callee, site)).copied().unwrap_or(callee);
            *stacks.entry((first, site)).or_default() += samples;
            if first != callee {
                *stacks.entry((callee, None)).or_default() += samples;
            }
        }
        Self(stacks)
    }

    /// Each call instruction that was seen, with its callee, its samples, and their share of the callee's.
    fn shares<'a>(&self, functions: &'a [Function]) -> Vec<(Caller<'a>, usize, f64, f64)> {
        let mut totals = vec![0.0; functions.len()];
        self.0.iter().for_each(|(&(callee, _), samples)| totals[callee] += samples);
        (self.0.iter())
            .filter_map(|(&(callee, site), &samples)| {
                Some((caller(functions, site?)?, callee, samples, samples / totals[callee]))
            })
            .collect()
    }

    /// Tells each calling block what its callees' counts imply, and each callee what its callers' do.
    pub fn share_clues(&self, functions: &mut [Function]) {
        // Calls and callee's samples by call instruction; calls, share and samples by callee.
        let mut sites = BTreeMap::<_, (f64, f64)>::new();
        let mut callees = BTreeMap::<_, (f64, f64, f64)>::new();
        for ((caller, site), callee, samples, share) in self.shares(functions) {
            let sums = sites.entry((caller, site.block, site.instruction.address)).or_default();
            *sums = (sums.0 + share * functions[callee].head(), sums.1 + share * functions[callee].samples);
            if site.instruction.kind == Kind::Call {
                let sums = callees.entry(callee).or_default();
                *sums = (sums.0 + functions[caller].count(site.block), sums.1 + share, sums.2 + samples);
            }
        }
        for ((caller, block, _), (calls, samples)) in sites {
            functions[caller].blocks[block].by_callees += Clue::of_estimate(calls, samples, 1.0);
        }
        for (callee, (calls, share, samples)) in callees {
            functions[callee].by_callers = Clue::of_estimate(calls / share, samples, share);
        }
    }

    /// The calls of every function, which add up to its head count. GCC 12 scales a function's lines by its
    /// head, so the head must agree with them rather than with the callers.
    pub fn calls(&self, functions: &[Function]) -> Vec<Calls> {
        let mut calls = Vec::new();
        for function in functions {
            calls.extend(function.sites.iter().filter_map(|site| {
                let to = starting_at(functions, site.instruction.target?)?;
                Some(Calls { from: Some(site.instruction.address), to, count: function.count(site.block) })
            }));
        }
        let mut indirect = self.shares(functions);
        indirect.retain(|((_, site), ..)| site.instruction.kind == Kind::IndirectCall);
        indirect.sort_by_key(|((_, site), ..)| site.instruction.address);
        for targets in indirect.chunk_by(|a, b| a.0.1.instruction.address == b.0.1.instruction.address) {
            let (caller, site) = targets[0].0;
            let (from, first) = (Some(site.instruction.address), calls.len());
            calls.extend(targets.iter().map(|&(_, to, _, share)| Calls {
                from,
                to,
                count: share * functions[to].head(),
            }));
            limit(&mut calls[first..], functions[caller].count(site.block));
        }
        calls.retain(|calls| calls.count >= LEAST_ESTIMATE);
        calls.sort_by_key(|calls| calls.to);
        let mut unexplained: Vec<_> = functions.iter().map(Function::head).collect();
        for group in calls.chunk_by_mut(|a, b| a.to == b.to) {
            let head = &mut unexplained[group[0].to];
            *head -= limit(group, *head);
        }
        calls.extend(unexplained.into_iter().enumerate().map(|(to, count)| Calls { from: None, to, count }));
        calls
    }
}

/// Scales `calls` down to a total of at most `most`, and returns their total.
fn limit(calls: &mut [Calls], most: f64) -> f64 {
    let total: f64 = calls.iter().map(|calls| calls.count).sum();
    calls.iter_mut().for_each(|calls| calls.count *= (most / total).min(1.0));
    total.min(most)
}

/// The index of the function that holds `address`.
pub fn containing(functions: &[Function], address: LinkAddress) -> Option<usize> {
    let index = functions.partition_point(|function| function.range.end <= address);
    functions.get(index)?.range.contains(&address).then_some(index)
}

fn starting_at(functions: &[Function], address: LinkAddress) -> Option<usize> {
    functions.binary_search_by_key(&address, |function| function.range.start).ok()
}

fn caller(functions: &[Function], site: LinkAddress) -> Option<Caller<'_>> {
    let index = containing(functions, site)?;
    Some((index, functions[index].site_at(site).filter(|site| site.instruction.kind.is_call())?))
}
