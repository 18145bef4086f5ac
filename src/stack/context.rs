//! Finds the calling context of each range in a branch record.
//!
//! The stack shows the callers at the newest branch. Going back in time, each return adds a caller and
//! each call takes one away.

use foldhash::HashMap;

use super::binaries::{Binaries, PlaceId};
use super::tree::Mark;
use crate::address::{Branch, FileOffset, RuntimeAddress};
use crate::binary::Place;
use crate::binary::decode::Kind;
use crate::binary::identity::BinaryId;
use crate::counts::{Context, DOUBTFUL_CONTEXT, Run, Weight, fold_recursion};

/// The innermost calls that are looked at, and those kept once recursion is folded. Nothing is inlined deeper.
const CALLS_READ: usize = 256;
const CALLS_KEPT: usize = 32;

/// The context with no callers.
const EMPTY: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
enum Effect {
    None,
    /// A call, with the last byte of its instruction.
    Call(FileOffset),
    Return,
}

/// A taken branch, in terms that outlast its process.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    from: PlaceId,
    to: PlaceId,
    effect: Effect,
}

impl Step {
    /// Resolves `branch`, and reads its instruction.
    pub fn new(
        branch: Branch,
        binaries: &mut Binaries,
        locate: &mut impl FnMut(RuntimeAddress) -> Option<Place>,
    ) -> Self {
        let [from, to] = [branch.from, branch.to].map(|address| binaries.code(locate(address)));
        let effect = match binaries.tables(from).map(|tables| tables.instruction(from.offset)) {
            Some(Some((kind, length))) if kind.is_call() => {
                Effect::Call(FileOffset(from.offset.0.saturating_add(u32::from(length) - 1)))
            }
            Some(Some((Kind::Return, _))) => Effect::Return,
            // The usual way out of the vDSO and of JIT code. An interrupt's return has a kernel address.
            None if from.module != to.module && branch.from.0 >> 63 == 0 && branch.from.0 != 0 => {
                Effect::Return
            }
            _ => Effect::None,
        };
        Self { from, to, effect }
    }
}

/// Whether a stack lacks the caller of its innermost function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Doubt {
    /// It was unwound.
    None,
    /// It is a chain of frame pointers, which a leaf need not keep.
    Possible,
    /// It is such a chain from a prologue or an epilogue. That binary's runs get [`DOUBTFUL_CONTEXT`].
    Likely,
}

/// The runs of one binary under one event and context.
#[derive(Clone, Debug, PartialEq)]
pub struct ContextRuns {
    /// The index of the event.
    pub event: usize,
    /// The binary.
    pub binary: BinaryId,
    /// The calls that lead to the ranges. One context can come several times, and then adds up.
    pub context: Context,
    /// The runs.
    pub runs: Vec<(Run, Weight)>,
}

/// Runs by context since the last [`Self::take`], which the caller's limit on [`Self::entries`] forces.
#[derive(Default)]
pub struct Contexts {
    /// A context is its innermost call and the context of that.
    calls: Vec<(u32, PlaceId)>,
    numbers: HashMap<(u32, u64), u32>,
    /// By event, context and module.
    runs: HashMap<((u32, u32, u32), Run), Weight>,
}

impl Contexts {
    /// Counts one sample, whose `frames` are innermost first and whose `steps` are newest first.
    pub fn add(
        &mut self,
        event: usize,
        weight: Weight,
        frames: &[(PlaceId, Mark)],
        steps: &[Step],
        doubt: Doubt,
    ) {
        let (Some(newest), Some(((leaf, _), callers))) = (steps.first(), frames.split_first()) else {
            return;
        };
        // A stack that was taken elsewhere than where the last branch led belongs to another moment.
        let callers =
            if leaf.module == newest.to.module { &callers[..callers.len().min(CALLS_READ)] } else { &[] };
        let mut context = callers.iter().rev().fold(EMPTY, |outer, &(site, mark)| {
            if mark == Mark::JoinedFunction { EMPTY } else { self.enter(outer, site) }
        });
        let mut end = PlaceId::UNKNOWN;
        for step in steps {
            if step.to != PlaceId::UNKNOWN {
                let inside = |code: PlaceId| {
                    if code.module == step.to.module { code.offset } else { FileOffset::OUTSIDE }
                };
                let run = Run { from: inside(step.from), to: step.to.offset, end: inside(end) };
                let context = if doubt == Doubt::Likely && step.to.module == leaf.module {
                    self.enter(EMPTY, PlaceId { offset: DOUBTFUL_CONTEXT[0], ..step.to })
                } else {
                    context
                };
                *self.runs.entry(((event as u32, context, step.to.module), run)).or_default() += weight;
            }
            end = step.from;
            context = match (step.effect, self.calls.get(context as usize)) {
                (Effect::None, _) => context,
                (Effect::Return, _) => {
                    let call = FileOffset(step.to.offset.0.wrapping_sub(1));
                    self.enter(
                        context,
                        if step.to == PlaceId::UNKNOWN {
                            step.to
                        } else {
                            PlaceId { offset: call, ..step.to }
                        },
                    )
                }
                // A stack of call instructions knows each by its first byte.
                (Effect::Call(last), Some(&(outer, site)))
                    if site.module == step.from.module
                        && (step.from.offset..=last).contains(&site.offset) =>
                {
                    outer
                }
                (Effect::Call(_), _) if doubt != Doubt::None => context,
                // An exception or a longjmp has unwound frames that no branch shows.
                (Effect::Call(_), _) => EMPTY,
            };
        }
    }

    /// The entries held, which is what memory follows.
    pub fn entries(&self) -> usize {
        self.calls.len() + self.runs.len()
    }

    /// Hands over everything, in a fixed order.
    pub fn take(&mut self, binaries: &Binaries) -> Vec<ContextRuns> {
        let Self { calls, runs, .. } = std::mem::take(self);
        let mut runs = Vec::from_iter(runs);
        runs.sort_unstable_by_key(|&(key, _)| key);
        let groups = runs.chunk_by(|a, b| a.0.0 == b.0.0).filter_map(|group| {
            let (event, context, module) = group[0].0.0;
            let outwards =
                std::iter::successors(calls.get(context as usize), |(outer, _)| calls.get(*outer as usize));
            let mut sites: Vec<_> = outwards
                .take_while(|(_, site)| site.module == module)
                .take(CALLS_READ)
                .map(|(_, site)| site.offset)
                .collect();
            sites.reverse();
            // The last call stays, so that the context in which it was made can be told.
            let last = sites.pop();
            fold_recursion(&mut sites);
            sites.extend(last);
            Some(ContextRuns {
                event: event as usize,
                binary: binaries.id(module)?.clone(),
                context: sites[sites.len().saturating_sub(CALLS_KEPT)..].into(),
                runs: group.iter().map(|&((_, run), weight)| (run, weight)).collect(),
            })
        });
        groups.collect()
    }

    fn enter(&mut self, outer: u32, site: PlaceId) -> u32 {
        *self.numbers.entry((outer, site.to_bits())).or_insert_with(|| {
            self.calls.push((outer, site));
            self.calls.len() as u32 - 1
        })
    }
}
