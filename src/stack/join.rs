//! Remembers who called whom in each thread, and completes truncated chains from that.
//!
//! A function in progress is known by its thread and by the ip and sp at its entry, so a sample anywhere
//! in it shows its caller. Two callers with frames of one size give it the same key. Each key therefore
//! has a history, and a caller is supplied only for a time at which that history leaves little doubt.

use std::hash::{BuildHasher, Hash, Hasher};
use std::num::NonZeroUsize;

use foldhash::fast::{FixedState, RandomState};
use lru::LruCache;

use super::binaries::Code;
use super::tree::Mark;
use super::unwind::{Activation, MAX_DEPTH};

/// The highest estimated chance of a wrong caller that one chain may run, over all its joined frames.
const MAX_RISK: f32 = 0.01;

/// Threads whose last sample is remembered.
const THREADS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// When a chain was sampled, counted in chains.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    time: u64,
    /// The time since which each of the thread's copies has overlapped the one before.
    steady_since: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    thread: u64,
    function: u64,
    sp: u64,
    /// A hash of the callees that must match too.
    callees: u64,
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let (place, owner) = (self.sp ^ self.function.rotate_left(24), self.thread ^ self.callees);
        state.write_u128(u128::from(place) << 64 | u128::from(owner));
    }
}

/// Consecutive sightings of one key under one caller.
#[derive(Clone, Copy)]
struct Spell {
    caller: Activation,
    /// The earliest time that it vouches for.
    from: u64,
    /// Its last sighting.
    last: u64,
    /// Whether it also vouches for the samples that follow on steadily from that sighting.
    open: bool,
}

impl Spell {
    fn covers(&self, moment: Moment) -> bool {
        self.from <= moment.time
            && (moment.time <= self.last || self.open && moment.steady_since <= self.last)
    }
}

#[derive(Clone, Copy)]
struct History {
    latest: Spell,
    sightings: f32,
    /// Spells of a single sighting. As many again will have come and gone between two sightings.
    blips: f32,
    latest_is_single: bool,
    site_changed: bool,
    function_changed: bool,
}

impl History {
    /// The chance that a spell hides another caller. Half a blip is assumed, so a short history is weak.
    fn risk(&self) -> f32 {
        (self.blips + 0.5) / self.sightings
    }
}

/// The cache of callers.
pub struct Joiner {
    matching_frames: usize,
    histories: LruCache<Key, History, RandomState>,
    /// Ended spells that waiting chains may need, up to as many as there can be histories.
    ended: Vec<(Key, Spell)>,
    /// By thread: the stack range of its last copy, and since when it has been steady.
    threads: LruCache<u64, (u64, u64, u64), RandomState>,
    time: u64,
    new_keys: usize,
}

impl Joiner {
    /// A history with its key, list links and hash slot, and one ended spell.
    pub const BYTES_PER_KEY: usize = size_of::<(Key, History)>() + 56 + size_of::<(Key, Spell)>();

    /// Holds `keys` functions in progress. A key is made of `matching_frames` frames.
    pub fn new(keys: usize, matching_frames: usize) -> Self {
        let keys = NonZeroUsize::new(keys).unwrap_or(NonZeroUsize::MIN);
        // Made unbounded first so that the table grows with use.
        let mut histories = LruCache::unbounded_with_hasher(RandomState::default());
        histories.resize(keys);
        let threads = LruCache::with_hasher(THREADS, RandomState::default());
        Self {
            matching_frames: matching_frames.max(1),
            histories,
            ended: Vec::new(),
            threads,
            time: 0,
            new_keys: 0,
        }
    }

    /// Learns the calls in `chain`, innermost first, which was unwound from the stack bytes `low..high`.
    pub fn learn(&mut self, thread: u64, chain: &[Activation], (low, high): (u64, u64)) -> Moment {
        self.time += 1;
        let last = self.threads.get_or_insert_mut(thread, || (0, 0, 0));
        let steady_since = if low < last.1 && last.0 < high { last.2 } else { self.time };
        *last = (low, high, steady_since);
        let moment = Moment { time: self.time, steady_since };
        // Outermost last, so that a callee is evicted before its caller.
        for (index, &caller) in chain.iter().enumerate() {
            // Links that only lead up the stack cannot form a loop.
            if let Some(key) = self.key(thread, &chain[..index]).filter(|key| key.sp < caller.sp) {
                self.sight(key, caller, moment);
            }
        }
        moment
    }

    /// Whether waiting chains should be extended now, before what they need is forgotten.
    pub fn is_crowded(&self) -> bool {
        let keys = self.histories.cap().get();
        self.ended.len() >= keys || self.new_keys > keys / 2
    }

    /// Readies the history for [`Self::extend`], after any [`Self::learn`].
    pub fn prepare(&mut self) {
        self.ended.sort_unstable_by_key(|(key, spell)| (*key, spell.from));
    }

    /// Drops what only chains before `oldest` could need. `None` means that no chain is waiting.
    pub fn forget_before(&mut self, oldest: Option<Moment>) {
        self.ended.retain(|(_, spell)| oldest.is_some_and(|moment| spell.last >= moment.steady_since));
        if self.ended.len() > self.histories.cap().get() / 2 {
            let recent = oldest.map_or(0, |moment| moment.time);
            self.ended.retain(|(_, spell)| spell.last >= recent);
        }
        self.new_keys = 0;
    }

    /// Appends to `chain` the callers that it had at `moment`, as far as they are known, and reports each.
    /// Only the last `matching_frames` frames of the chain need be present.
    pub fn extend(
        &mut self,
        thread: u64,
        moment: Moment,
        chain: &mut Vec<Activation>,
        mut found: impl FnMut(Code, Mark),
    ) {
        let mut risk = 0.0;
        while chain.len() < MAX_DEPTH
            && let Some(key) = self.key(thread, chain)
            && let Some(&history) = self.histories.get(&key)
        {
            let mut caller = history.latest.caller;
            if !history.site_changed {
                found(caller.site, Mark::Joined);
            } else if risk + history.risk() <= MAX_RISK
                && let Some(spell) = self.spell_at(key, &history, moment)
            {
                risk += history.risk();
                caller = spell.caller;
                found(caller.site, Mark::Joined);
            } else if !history.function_changed {
                found(Code::from_bits(caller.function), Mark::JoinedFunction);
            } else {
                break;
            }
            chain.push(caller);
        }
    }

    /// The key of the outermost frame of `chain`.
    fn key(&self, thread: u64, chain: &[Activation]) -> Option<Key> {
        let (outermost, callees) = chain[chain.len().checked_sub(self.matching_frames)?..].split_last()?;
        let callees = callees
            .iter()
            .fold(0, |hash, callee| FixedState::default().hash_one((hash, callee.function, callee.sp)));
        Some(Key { thread, function: outermost.function, sp: outermost.sp, callees })
    }

    fn sight(&mut self, key: Key, caller: Activation, moment: Moment) {
        let mut spell = Spell { caller, from: moment.steady_since, last: moment.time, open: true };
        let Some(history) = self.histories.get_mut(&key) else {
            let (site_changed, function_changed) = (false, false);
            let history = History {
                latest: spell,
                sightings: 1.0,
                blips: 0.0,
                latest_is_single: true,
                site_changed,
                function_changed,
            };
            self.histories.push(key, history);
            self.new_keys += 1;
            return;
        };
        // Old evidence fades, so that a change in the program's behaviour shows.
        if history.sightings >= 4096.0 {
            history.sightings /= 2.0;
            history.blips /= 2.0;
        }
        history.sightings += 1.0;
        let before = &mut history.latest;
        if before.caller == caller {
            before.last = moment.time;
            history.latest_is_single = false;
            return;
        }
        // With no jump of the stack between the two sightings, the change could lie anywhere between them.
        if moment.steady_since <= before.last {
            before.open = false;
            spell.from = moment.time;
        }
        history.site_changed = true;
        history.function_changed |=
            (before.caller.function, before.caller.sp) != (caller.function, caller.sp);
        if history.latest_is_single {
            history.blips += 1.0;
        } else {
            self.ended.push((key, *before));
        }
        history.latest = spell;
        history.latest_is_single = true;
    }

    fn spell_at(&self, key: Key, history: &History, moment: Moment) -> Option<Spell> {
        let started = self.ended.partition_point(|(other, spell)| (*other, spell.from) <= (key, moment.time));
        let ended = self.ended[..started].last().filter(|(other, _)| *other == key).map(|&(_, spell)| spell);
        [history.latest].into_iter().chain(ended).find(|spell| spell.covers(moment))
    }
}
