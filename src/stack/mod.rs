//! Call stacks: unwinding copied stacks, completing truncated chains, and adding them up.
//!
//! A truncated chain waits until a roll or until room runs out, so that later samples count as much as
//! earlier ones, both to supply its callers and to cast doubt on them.

mod binaries;
mod join;
mod tables;
pub mod tree;
mod unwind;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use self::binaries::{Binaries, Code};
use self::join::{Joiner, Moment};
use self::tree::{CallTree, Mark};
pub use self::unwind::StackCopy;
use self::unwind::{Activation, MAX_DEPTH, Unwinder};
use crate::address::RuntimeAddress;
use crate::binary::Place;
use crate::counts::Weight;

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

/// What became of the stacks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Statistics {
    /// Samples that had a stack.
    pub total: u64,
    /// Stacks that reach their thread's entry or `main`, joined ones included. Ready chains count as such.
    pub complete: u64,
    /// Stacks that joining made complete.
    pub joined: u64,
    /// Stacks that joining made longer, but not complete.
    pub partly_joined: u64,
    /// The frames that joining added.
    pub joined_frames: u64,
}

impl Statistics {
    /// Adds `other`.
    pub fn add(&mut self, other: &Self) {
        self.total += other.total;
        self.complete += other.complete;
        self.joined += other.joined;
        self.partly_joined += other.partly_joined;
        self.joined_frames += other.joined_frames;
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

/// A truncated chain. Its frames are next in line in [`Stacks::waiting_sites`] and `waiting_ends`.
struct Waiting {
    event: usize,
    thread: u64,
    weight: Weight,
    moment: Moment,
    depth: usize,
}

/// The stage that turns samples into call trees.
pub struct Stacks {
    settings: Settings,
    binaries: Binaries,
    unwinder: Unwinder,
    joiner: Joiner,
    /// With the two queues below, bounded by half of the cache size.
    waiting: VecDeque<Waiting>,
    waiting_sites: VecDeque<Code>,
    /// The outermost frames of each waiting chain, which must match.
    waiting_ends: VecDeque<Activation>,
    /// By event. The caller bounds these, by taking them when [`Self::entries`] is too high.
    trees: Vec<CallTree>,
    statistics: Statistics,
    /// The sample in hand, innermost first, as unwound and as it will be counted.
    chain: Vec<Activation>,
    frames: Vec<(Code, Mark)>,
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
            trees: Vec::new(),
            statistics: Statistics::default(),
            chain: Vec::new(),
            frames: Vec::new(),
        }
    }

    /// Takes in one sample, in time order. `locate` resolves addresses as its process had them then.
    pub fn add(&mut self, sample: Sample, locate: &mut impl FnMut(RuntimeAddress) -> Option<Place>) {
        self.statistics.total += 1;
        self.chain.clear();
        self.frames.clear();
        let addresses = match sample.stack {
            Stack::Copy(copy) => {
                match self.unwinder.unwind(&copy, &mut self.binaries, locate, &mut self.chain) {
                    Some(top) => {
                        return self.add_unwound(&sample, (top, top.saturating_add(copy.bytes.len() as u64)));
                    }
                    None => &[sample.ip],
                }
            }
            Stack::Chain([]) => &[sample.ip],
            Stack::Chain(addresses) => {
                self.statistics.complete += 1;
                addresses
            }
        };
        for (depth, address) in addresses.iter().take(MAX_DEPTH).enumerate() {
            let place = locate(RuntimeAddress(address.0.wrapping_sub((depth > 0).into())));
            self.frames.push((place.map_or(Code::UNKNOWN, |place| self.binaries.code(&place)), Mark::Seen));
        }
        self.count(sample.event, sample.weight);
    }

    /// The frames in the trees that [`Self::take`] would hand over.
    pub fn entries(&self) -> usize {
        self.trees.iter().map(CallTree::entries).sum()
    }

    /// Joins the waiting chains, and hands over all that was added since the last call. Trees are by
    /// event, up to the last event that had a stack. What is known of callers lives on.
    pub fn take(&mut self) -> (Vec<CallTree>, Statistics) {
        self.join_oldest(self.waiting.len());
        self.binaries.drop_dead();
        (std::mem::take(&mut self.trees), std::mem::take(&mut self.statistics))
    }

    fn add_unwound(&mut self, sample: &Sample, copied: (u64, u64)) {
        let &Sample { event, thread, weight, .. } = sample;
        let moment = self.joiner.learn(thread, &self.chain, copied);
        let truncated = self.chain.last().is_some_and(|last| last.sp < Activation::LOST);
        let depth = self.chain.len();
        if truncated && self.settings.cache_bytes > 0 && depth >= self.settings.matching_frames {
            self.waiting.push_back(Waiting { event, thread, weight, moment, depth });
            self.waiting_sites.extend(self.chain.iter().map(|activation| activation.site));
            self.waiting_ends.extend(&self.chain[depth - self.settings.matching_frames..]);
        } else {
            self.frames.extend(self.chain.iter().map(|activation| (activation.site, Mark::Seen)));
            self.statistics.complete += u64::from(self.is_complete());
            self.count(event, weight);
        }
        let waiting_bytes = self.waiting.len() * size_of::<Waiting>()
            + self.waiting_sites.len() * size_of::<Code>()
            + self.waiting_ends.len() * size_of::<Activation>();
        if waiting_bytes > self.settings.cache_bytes / 2 || self.joiner.is_crowded() {
            self.join_oldest(self.waiting.len().div_ceil(2));
        }
    }

    fn join_oldest(&mut self, count: usize) {
        self.joiner.prepare();
        for _ in 0..count {
            let Some(Waiting { event, thread, weight, moment, depth }) = self.waiting.pop_front() else {
                break;
            };
            self.frames.clear();
            self.frames.extend(self.waiting_sites.drain(..depth).map(|site| (site, Mark::Seen)));
            self.chain.clear();
            self.chain.extend(self.waiting_ends.drain(..self.settings.matching_frames));
            let was_complete = self.is_complete();
            self.joiner.extend(thread, moment, &mut self.chain, |site, mark| self.frames.push((site, mark)));
            let (added, complete) = (self.frames.len() - depth, was_complete || self.is_complete());
            self.statistics.complete += u64::from(complete);
            self.statistics.joined += u64::from(complete && !was_complete);
            self.statistics.partly_joined += u64::from(added > 0 && !complete);
            self.statistics.joined_frames += added as u64;
            self.count(event, weight);
            if added > 0 && self.settings.keep_originals {
                self.frames.truncate(depth);
                self.frames.push((Code::UNKNOWN, Mark::Unjoined));
                self.count(event, weight);
            }
        }
        self.joiner.forget_before(self.waiting.front().map(|waiting| waiting.moment));
    }

    /// Whether the sample in hand reaches its thread's entry. `main` will do: its frame is often larger
    /// than any copy, so that no sample sees the few frames of the C library above it.
    fn is_complete(&mut self) -> bool {
        let in_main = |&(site, _): &(Code, Mark)| {
            self.binaries.tables(site).is_some_and(|tables| tables.is_main(site.offset))
        };
        self.chain.last().is_some_and(|last| last.sp == Activation::ENTRY)
            || self.frames.iter().rev().take(3).any(in_main)
    }

    /// Adds the sample in hand to its tree.
    fn count(&mut self, event: usize, weight: Weight) {
        if self.trees.len() <= event {
            self.trees.resize_with(event + 1, CallTree::default);
        }
        // Frames in no module say nothing but that there is a gap.
        let gap = |frame: &(Code, Mark)| *frame == (Code::UNKNOWN, Mark::Seen);
        let distinct = self.frames.chunk_by(|a, b| gap(a) && gap(b)).rev().map(|run| run[0]);
        self.trees[event].insert(distinct.map(|(site, mark)| self.binaries.frame(site, mark)), weight);
    }
}
