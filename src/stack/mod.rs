//! Call stacks: unwinding copied stacks, completing truncated chains, and adding them up.
//!
//! A truncated chain waits until a roll or until room runs out, so that later samples count as much as
//! earlier ones, both to supply its callers and to cast doubt on them.

mod binaries;
mod context;
mod join;
mod tables;
pub mod tree;
mod unwind;

use std::collections::VecDeque;

use foldhash::HashMap;

use self::binaries::{Binaries, PlaceId};
pub use self::context::ContextRuns;
use self::context::{Contexts, Doubt, Step};
use self::join::{Joiner, Key, Moment};
use self::tree::{CallTree, Mark, Position};
pub use self::unwind::StackCopy;
use self::unwind::{Activation, MAX_DEPTH, Unwinder};
use crate::address::{Branch, RuntimeAddress};
use crate::binary::Place;
use crate::counters::counters;
use crate::counts::Weight;

/// The outermost frames among which `main` is looked for.
const NEAR_ENTRY: usize = 3;

/// How chains are joined.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Memory for known callers and waiting chains, half each. Zero turns joining off.
    pub cache_bytes: usize,
    /// How many of a chain's outermost frames another sample must share to supply their caller.
    pub matching_frames: usize,
    /// Whether a joined stack is also kept as it was, under a [`Mark::Unjoined`] root.
    pub keep_originals: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { cache_bytes: 8 << 20, matching_frames: 1, keep_originals: false }
    }
}

counters! {
    /// What became of the stacks.
    Statistics {
        /// Samples that had a stack.
        total,
        /// Stacks that reach their thread's entry or `main`, joined ones included. Ready chains count as such.
        complete,
        /// Complete stacks that have joined frames.
        joined,
        /// Stacks that joining made longer, but not complete.
        partly_joined,
        /// The frames that joining added.
        joined_frames,
    }
}

/// What a sample holds about its callers.
#[derive(Clone, Copy, Debug)]
pub enum Stack<'a> {
    /// Registers and stack bytes, to unwind.
    Copy(StackCopy<'a>),
    /// User-mode addresses, innermost first: where the thread was, then return addresses. For a stack of
    /// call instructions, as branch hardware keeps, give each address plus one.
    Chain(&'a [RuntimeAddress]),
}

/// A sample with a stack.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    /// The index of its event.
    pub event: usize,
    /// Its thread, by a number that changes at exec and when a thread id is reused.
    pub thread: u64,
    /// Its weight.
    pub weight: Weight,
    /// The sampled address, which is the whole stack when `stack` yields nothing.
    pub ip: RuntimeAddress,
    /// Its callers.
    pub stack: Stack<'a>,
}

/// Where a sample's counts go.
#[derive(Clone, Copy)]
struct Credit {
    event: usize,
    weight: Weight,
    /// Whether it counts in the tree and the statistics, besides any contexts.
    in_tree: bool,
}

/// The joined part of a stack.
#[derive(Clone, Copy)]
struct Callers {
    /// Where it ends in the event's tree.
    end: Position,
    frames: usize,
    complete: bool,
}

/// A truncated chain. Its frames and branches are next in line in the other queues of [`Stacks`].
struct Waiting {
    credit: Credit,
    thread: u64,
    moment: Moment,
    depth: usize,
    steps: usize,
}

/// The stage that turns samples into call trees.
pub struct Stacks {
    settings: Settings,
    binaries: Binaries,
    unwinder: Unwinder,
    joiner: Joiner,
    /// With the three queues below, bounded by half of the cache size.
    waiting: VecDeque<Waiting>,
    waiting_sites: VecDeque<PlaceId>,
    /// The outermost frames of each waiting chain, which must match.
    waiting_ends: VecDeque<Activation>,
    waiting_steps: VecDeque<Step>,
    /// While waiting chains are joined: what was joined to each outermost frame, by event.
    shared: HashMap<Option<(usize, Key)>, Callers>,
    /// By event. The caller bounds these, by taking them when [`Self::entries`] is too high.
    trees: Vec<CallTree>,
    contexts: Contexts,
    statistics: Statistics,
    /// The sample in hand: its stack as unwound and as it will be counted, innermost first, and its branches.
    chain: Vec<Activation>,
    frames: Vec<(PlaceId, Mark)>,
    steps: Vec<Step>,
}

impl Stacks {
    /// A stage that has seen nothing.
    pub fn new(mut settings: Settings) -> Self {
        settings.matching_frames = settings.matching_frames.max(1);
        Self {
            joiner: Joiner::new(settings.cache_bytes / 2 / Joiner::BYTES_PER_KEY, settings.matching_frames),
            settings,
            binaries: Binaries::default(),
            unwinder: Unwinder::default(),
            waiting: VecDeque::new(),
            waiting_sites: VecDeque::new(),
            waiting_ends: VecDeque::new(),
            waiting_steps: VecDeque::new(),
            shared: HashMap::default(),
            trees: Vec::new(),
            contexts: Contexts::default(),
            statistics: Statistics::default(),
            chain: Vec::new(),
            frames: Vec::new(),
            steps: Vec::new(),
        }
    }

    /// Takes in one sample, in time order. `locate` resolves addresses as its process had them then.
    ///
    /// Any `branches`, which led up to the stack and come newest first, are counted by context. Without
    /// `in_tree` that is all: the end of a software trace is no measure of where time goes.
    pub fn add(
        &mut self,
        sample: Sample,
        branches: impl Iterator<Item = Branch>,
        in_tree: bool,
        locate: &mut impl FnMut(RuntimeAddress) -> Option<Place>,
    ) {
        let credit = Credit { event: sample.event, weight: sample.weight, in_tree };
        self.chain.clear();
        self.frames.clear();
        self.steps.clear();
        self.steps.extend(branches.map(|branch| Step::new(branch, &mut self.binaries, locate)));
        let addresses = match sample.stack {
            Stack::Copy(copy) => {
                match self.unwinder.unwind(&copy, &mut self.binaries, locate, &mut self.chain) {
                    Some(top) => {
                        return self.add_unwound(
                            credit,
                            sample.thread,
                            (top, top.saturating_add(copy.bytes.len() as u64)),
                        );
                    }
                    None => &[],
                }
            }
            Stack::Chain(addresses) => addresses,
        };
        let is_ready = !addresses.is_empty();
        for (depth, address) in if is_ready { addresses } else { std::slice::from_ref(&sample.ip) }
            .iter()
            .take(MAX_DEPTH)
            .enumerate()
        {
            let place = locate(RuntimeAddress(address.0.wrapping_sub((depth > 0).into())));
            self.frames.push((self.binaries.code(place), Mark::Seen));
        }
        let (leaf, _) = self.frames[0];
        let doubt = if !is_ready || self.steps.is_empty() {
            Doubt::None
        } else if self.binaries.tables(leaf).is_some_and(|tables| tables.is_prologue_or_epilogue(leaf.offset))
        {
            Doubt::Likely
        } else {
            Doubt::Possible
        };
        self.contexts.add(credit.event, credit.weight, &self.frames, &self.steps, doubt);
        if in_tree {
            self.count(credit, Callers { end: Position::ROOT, frames: 0, complete: is_ready });
        }
    }

    /// The entries of the trees and the contexts that wait to be taken.
    pub fn entries(&self) -> usize {
        self.trees.iter().map(CallTree::entries).sum::<usize>() + self.contexts.entries()
    }

    /// Joins the waiting chains, and hands over the contexts counted since the last call.
    /// Call it before [`Self::take`], which forgets the modules that are gone.
    pub fn take_contexts(&mut self) -> Vec<ContextRuns> {
        self.join_oldest(self.waiting.len());
        self.contexts.take(&self.binaries)
    }

    /// Joins the waiting chains, and hands over all that was added since the last call. Trees are by
    /// event, up to the last event that had a stack. What is known of callers lives on.
    pub fn take(&mut self) -> (Vec<CallTree>, Statistics) {
        self.join_oldest(self.waiting.len());
        self.binaries.drop_dead();
        (std::mem::take(&mut self.trees), std::mem::take(&mut self.statistics))
    }

    fn add_unwound(&mut self, credit: Credit, thread: u64, copied: (u64, u64)) {
        let moment = self.joiner.learn(thread, &self.chain, copied);
        let truncated = self.chain.last().is_some_and(|last| last.sp < Activation::LOST);
        let depth = self.chain.len();
        if truncated && self.settings.cache_bytes > 0 && depth >= self.settings.matching_frames {
            self.waiting.push_back(Waiting { credit, thread, moment, depth, steps: self.steps.len() });
            self.waiting_sites.extend(self.chain.iter().map(|activation| activation.site));
            self.waiting_ends.extend(&self.chain[depth - self.settings.matching_frames..]);
            self.waiting_steps.extend(&self.steps);
        } else {
            self.frames.extend(self.chain.iter().map(|activation| (activation.site, Mark::Seen)));
            self.finish(credit, depth);
        }
        let waiting_bytes = self.waiting.len() * size_of::<Waiting>()
            + self.waiting_sites.len() * size_of::<PlaceId>()
            + self.waiting_ends.len() * size_of::<Activation>()
            + self.waiting_steps.len() * size_of::<Step>();
        if waiting_bytes > self.settings.cache_bytes / 2 || self.joiner.is_crowded() {
            self.join_oldest(self.waiting.len().div_ceil(2));
        }
    }

    fn join_oldest(&mut self, count: usize) {
        let ends = self.waiting_ends.make_contiguous().chunks(self.settings.matching_frames);
        self.joiner.prepare(self.waiting.iter().map(|waiting| waiting.thread).zip(ends));
        for _ in 0..count {
            let Some(Waiting { credit, thread, moment, depth, steps }) = self.waiting.pop_front() else {
                break;
            };
            self.frames.clear();
            self.frames.extend(self.waiting_sites.drain(..depth).map(|site| (site, Mark::Seen)));
            self.chain.clear();
            self.chain.extend(self.waiting_ends.drain(..self.settings.matching_frames));
            self.steps.clear();
            self.steps.extend(self.waiting_steps.drain(..steps));
            // Deep stacks share their long outer part, which is then found and entered into the tree once.
            let key = self.joiner.key(thread, &self.chain).map(|key| (credit.event, key));
            if let Some(&callers) = self.shared.get(&key).filter(|_| steps == 0 && credit.in_tree) {
                self.count(credit, callers);
                continue;
            }
            let timeless = self
                .joiner
                .extend(thread, moment, &mut self.chain, |site, mark| self.frames.push((site, mark)));
            if let Some(callers) =
                self.finish(credit, depth).filter(|callers| timeless && callers.frames >= NEAR_ENTRY)
            {
                self.shared.insert(key, callers);
            }
        }
        self.shared.clear();
        self.joiner.forget_before(self.waiting.front().map(|waiting| waiting.moment));
    }

    /// Counts the sample in hand, of whose frames the first `seen` were unwound and the rest joined.
    fn finish(&mut self, credit: Credit, seen: usize) -> Option<Callers> {
        self.contexts.add(credit.event, credit.weight, &self.frames, &self.steps, Doubt::None);
        if !credit.in_tree {
            return None;
        }
        let complete =
            self.chain.last().is_some_and(|last| last.sp == Activation::ENTRY) || self.ends_in_main();
        let frames = self.frames.len() - seen;
        let callers = Callers { end: self.descend(credit.event, Position::ROOT, seen), frames, complete };
        self.frames.truncate(seen);
        self.count(credit, callers);
        Some(callers)
    }

    /// Whether the sample in hand reaches `main`, which will do as a thread's entry: its frame is
    /// often larger than any copy, so that no sample sees the few frames of the C library above it.
    fn ends_in_main(&mut self) -> bool {
        let mut outermost = self.frames.iter().rev().take(NEAR_ENTRY);
        outermost
            .any(|&(site, _)| self.binaries.tables(site).is_some_and(|tables| tables.is_main(site.offset)))
    }

    /// Adds the sample in hand to its tree, below `callers`.
    fn count(&mut self, Credit { event, weight, .. }: Credit, callers: Callers) {
        let (complete, extended) = (callers.complete, callers.frames > 0);
        self.statistics.add(&Statistics {
            total: 1,
            complete: complete.into(),
            joined: (extended && complete).into(),
            partly_joined: (extended && !complete).into(),
            joined_frames: callers.frames as u64,
        });
        let end = self.descend(event, callers.end, 0);
        self.trees[event].weigh(end, weight);
        if extended && self.settings.keep_originals {
            self.frames.push((PlaceId::UNKNOWN, Mark::Unjoined));
            let end = self.descend(event, Position::ROOT, 0);
            self.trees[event].weigh(end, weight);
        }
    }

    /// Follows the frames in hand from `start` in the tree of `event`, down to the one at index `innermost`.
    fn descend(&mut self, event: usize, start: Position, innermost: usize) -> Position {
        if self.trees.len() <= event {
            self.trees.resize_with(event + 1, CallTree::default);
        }
        // Frames in no module say nothing but that there is a gap.
        let gap = |frame: &(PlaceId, Mark)| *frame == (PlaceId::UNKNOWN, Mark::Seen);
        let distinct = self.frames[innermost..].chunk_by(|a, b| gap(a) && gap(b)).rev().map(|run| run[0]);
        self.trees[event].descend(start, distinct.map(|(site, mark)| self.binaries.frame(site, mark)))
    }
}
