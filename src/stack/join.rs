//! Remembers who called whom in each thread, and completes truncated chains from that.
//!
//! A function in progress is known by its thread and by the ip and sp at its entry, so a sample anywhere
//! in it shows its caller. Two callers with frames of one size give it the same key. Each key therefore
//! has a history, and a caller is supplied only for a time at which that history leaves little doubt.

use std::hash::{BuildHasher, Hash, Hasher};
use std::num::NonZeroUsize;

use foldhash::HashMap;
use foldhash::fast::{FixedState, RandomState};
use lru::LruCache;

use super::binaries::PlaceId;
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

/// A function in progress in one thread.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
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

/// How often something went wrong. Old trials fade, so that a change in the program's behaviour shows.
#[derive(Clone, Copy, Default)]
struct Rate {
    trials: f32,
    failures: f32,
}

impl Rate {
    fn note(&mut self, failed: bool) {
        let kept = if self.trials < 4096.0 { 1.0 } else { 0.5 };
        *self = Self { trials: self.trials * kept + 1.0, failures: self.failures * kept + f32::from(failed) };
    }

    /// A quarter of a failure is assumed, so that a few trials prove nothing.
    fn risk(self) -> f32 {
        (self.failures + 0.25) / self.trials
    }
}

#[derive(Clone, Copy)]
struct History {
    latest: Spell,
    /// Of sightings, the spells of only one. As many again will have come and gone unseen.
    blips: Rate,
    /// Of consecutive sightings with no jump of the stack between them, those that differ.
    steady_changes: Rate,
    latest_is_single: bool,
    site_changed: bool,
    function_changed: bool,
}

impl History {
    /// The chance that the caller at `moment` was not that of `spell`, which covers it.
    fn risk(&self, spell: Spell, moment: Moment) -> f32 {
        let steady = moment.steady_since <= spell.from || moment.time > spell.last;
        self.blips.risk().min(if steady { self.steady_changes.risk() } else { 1.0 })
    }
}

/// The cache of callers.
pub struct Joiner {
    matching_frames: usize,
    histories: LruCache<Key, History, RandomState>,
    /// Ended spells that waiting chains may need, up to as many as there can be histories.
    ended: Vec<(Key, Spell)>,
    /// How many of the waiting chains end in each key.
    crowds: HashMap<Key, u32>,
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
            crowds: HashMap::default(),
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

    /// Readies the history for [`Self::extend`], after any [`Self::learn`]. `waiting` gives the thread
    /// and the outermost frames of every chain that is yet to be extended.
    pub fn prepare<'a>(&mut self, waiting: impl Iterator<Item = (u64, &'a [Activation])>) {
        self.crowds.clear();
        for (thread, chain) in waiting {
            if let Some(key) = self.key(thread, chain) {
                *self.crowds.entry(key).or_default() += 1;
            }
        }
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
    /// Only the last `matching_frames` frames of the chain need be present. Returns whether the answer
    /// holds for any moment, until the next [`Self::prepare`].
    pub fn extend(
        &mut self,
        thread: u64,
        moment: Moment,
        chain: &mut Vec<Activation>,
        mut found: impl FnMut(PlaceId, Mark),
    ) -> bool {
        // Each sighting halves the chance that a second caller went unseen. The more chains stand or
        // fall with this one, the smaller that chance must be.
        let crowd = self.key(thread, chain).and_then(|key| self.crowds.get(&key)).copied().unwrap_or(0);
        let needed = (crowd / 4).checked_ilog2().unwrap_or(0) as f32;
        let (mut risk, mut timeless) = (0.0, true);
        while chain.len() < MAX_DEPTH
            && let Some(key) = self.key(thread, chain)
            && let Some(&history) = self.histories.get(&key).filter(|history| history.blips.trials >= needed)
        {
            let mut caller = history.latest.caller;
            let may_trust_spells = risk + history.blips.risk().min(history.steady_changes.risk()) <= MAX_RISK;
            timeless &= !(history.site_changed && may_trust_spells);
            if !history.site_changed {
                found(caller.site, Mark::Joined);
            } else if may_trust_spells
                && let Some(spell) = self.spell_at(key, &history, moment)
                && risk + history.risk(spell, moment) <= MAX_RISK
            {
                risk += history.risk(spell, moment);
                caller = spell.caller;
                found(caller.site, Mark::Joined);
            } else if !history.function_changed {
                found(PlaceId::from_bits(caller.function), Mark::JoinedFunction);
            } else {
                break;
            }
            chain.push(caller);
        }
        timeless
    }

    /// The key of the outermost frame of `chain`.
    pub fn key(&self, thread: u64, chain: &[Activation]) -> Option<Key> {
        let (outermost, callees) = chain[chain.len().checked_sub(self.matching_frames)?..].split_last()?;
        let callees = callees
            .iter()
            .fold(0, |hash, callee| FixedState::default().hash_one((hash, callee.function, callee.sp)));
        Some(Key { thread, function: outermost.function, sp: outermost.sp, callees })
    }

    fn sight(&mut self, key: Key, caller: Activation, moment: Moment) {
        let mut spell = Spell { caller, from: moment.steady_since, last: moment.time, open: true };
        let Some(history) = self.histories.get_mut(&key) else {
            let history = History {
                latest: spell,
                blips: Rate { trials: 1.0, failures: 0.0 },
                steady_changes: Rate::default(),
                latest_is_single: true,
                site_changed: false,
                function_changed: false,
            };
            self.histories.push(key, history);
            self.new_keys += 1;
            return;
        };
        let before = &mut history.latest;
        let (changed, steady) = (before.caller != caller, moment.steady_since <= before.last);
        history.blips.note(changed && history.latest_is_single);
        if steady {
            history.steady_changes.note(changed);
        }
        if !changed {
            before.last = moment.time;
            history.latest_is_single = false;
            return;
        }
        // With no jump of the stack between the two sightings, the change could lie anywhere between them.
        if steady {
            before.open = false;
            spell.from = moment.time;
        }
        history.site_changed = true;
        history.function_changed |=
            (before.caller.function, before.caller.sp) != (caller.function, caller.sp);
        // A key that changes all the time would fill the list with spells that nothing can use.
        if history.blips.risk().min(history.steady_changes.risk()) < 0.1 || history.blips.trials < 64.0 {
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Frames in hex, innermost first: `ip`, whose sp is the same, or `ip/sp`, or `ip/sp/site`.
    fn chain(text: &str) -> Vec<Activation> {
        let frame = |word: &str| {
            let parts: Vec<_> = word.split('/').map(|part| u64::from_str_radix(part, 16).unwrap()).collect();
            let part = |index| *parts.get(index).unwrap_or(&parts[0]);
            Activation { function: parts[0], sp: part(1), site: PlaceId::from_bits(part(2)) }
        };
        text.split_whitespace().map(frame).collect()
    }

    /// A chain's copy starts just below its innermost frame's end.
    fn learn(joiner: &mut Joiner, thread: u64, chain: &[Activation]) -> Moment {
        joiner.learn(thread, chain, (chain[0].sp - 1, chain[chain.len() - 1].sp))
    }

    /// The sites of the extended chain, with `?` after those that are only a function.
    fn extend(joiner: &mut Joiner, thread: u64, moment: Moment, mut chain: Vec<Activation>) -> String {
        let mut sites: Vec<_> = chain.iter().map(|frame| format!("{:x}", frame.site.to_bits())).collect();
        joiner.prepare(std::iter::empty());
        joiner.extend(thread, moment, &mut chain, |site, mark| {
            sites.push(format!("{:x}{}", site.to_bits(), if mark == Mark::Joined { "" } else { "?" }));
        });
        sites.join(" ")
    }

    /// Extends each chain as it comes.
    fn at_once(keys: usize, matching_frames: usize, chains: &[&str]) -> Vec<String> {
        let mut joiner = Joiner::new(keys, matching_frames);
        let one = |text: &&str| {
            let moment = learn(&mut joiner, 0, &chain(text));
            extend(&mut joiner, 0, moment, chain(text))
        };
        chains.iter().map(one).collect()
    }

    /// Extends each chain after all have been seen.
    fn at_the_end<'a>(chains: impl IntoIterator<Item = (u64, &'a str)>) -> Vec<String> {
        let mut joiner = Joiner::new(1024, 1);
        let learnt: Vec<_> = chains
            .into_iter()
            .map(|(thread, text)| (thread, learn(&mut joiner, thread, &chain(text)), text))
            .collect();
        learnt
            .into_iter()
            .map(|(thread, moment, text)| extend(&mut joiner, thread, moment, chain(text)))
            .collect()
    }

    fn in_one_thread(chains: &[&[&str]]) -> Vec<String> {
        at_the_end(chains.concat().into_iter().map(|text| (0, text)))
    }

    #[test]
    fn thread_ip_and_sp_must_all_agree() {
        let joined = at_the_end([(0, "1 9"), (0, "1"), (1, "1"), (0, "2/1"), (0, "1/2")]);
        assert_eq!(joined, ["1 9", "1 9", "1", "2", "1"]);
    }

    #[test]
    fn the_outermost_frames_must_match() {
        assert_eq!(at_once(4, 1, &["b c", "a b"])[1], "a b c");
        assert_eq!(at_once(4, 2, &["b c", "a b"])[1], "a b");
        assert_eq!(at_once(4, 2, &["b c d", "a b c"])[1], "a b c d");
        assert_eq!(at_once(9, 3, &["2 3 4 5", "1 3 4", "1 2 3 4"])[1..], ["1 3 4", "1 2 3 4 5"]);
    }

    #[test]
    fn frames_at_one_sp_do_not_loop() {
        assert_eq!(at_once(2, 1, &["a/1 b/1", "b/1 a/1"]), ["a b", "b a"]);
    }

    #[test]
    fn a_chain_grows_and_is_then_supplied_from_any_point() {
        let joined = at_once(3, 1, &["1", "1 2", "1 2 3", "1 2 3 4", "1 2 3", "1 2", "1"]);
        assert_eq!(joined, ["1", "1 2", "1 2 3", "1 2 3 4", "1 2 3 4", "1 2 3 4", "1 2 3 4"]);
    }

    #[test]
    fn the_oldest_innermost_frame_is_evicted_first() {
        let joined = at_once(9, 1, &["1 2 3 4", "5 6 7 8", "a b c d", "1", "5 6", "a/b e", "a", "b"]);
        assert_eq!(joined[3..], ["1 2 3 4", "5 6 7 8", "a e", "a", "b c d"]);
        assert_eq!(at_once(3, 1, &["1 2 3 4", "5 6 7", "5"])[2], "5 6 7");
    }

    #[test]
    fn later_chains_complete_earlier_ones() {
        let joined =
            at_the_end((0..10).flat_map(|thread| ["1 2 3", "3 4 5", "1 4"].map(|text| (thread, text))));
        assert_eq!(joined, ["1 2 3 4 5", "3 4 5", "1 4 5"].repeat(10));
    }

    #[test]
    fn two_callers_that_take_turns_are_not_guessed_between() {
        let joined = in_one_thread(&[&["2 a/9", "2 a/9", "2 b/9"].repeat(100), &["2 a/9", "1 2", "2 a/9"]]);
        assert_eq!(joined[301], "1 2");
    }

    #[test]
    fn two_sites_in_one_caller_give_the_function_alone() {
        let joined = in_one_thread(&[&["2 9/9/91 f", "2 9/9/92 f", "1 2"]]);
        assert_eq!(joined[2], "1 2 9? f");
    }

    #[test]
    fn a_caller_that_stays_for_long_is_supplied_for_its_own_time() {
        let (early, late) = (["2 a/9"].repeat(50), ["2 b/9"].repeat(50));
        let joined = in_one_thread(&[&early, &["1 2"], &early, &["1 2"], &late, &["1 2"], &late]);
        assert_eq!([&joined[50], &joined[101], &joined[152]], ["1 2 a", "1 2", "1 2 b"]);
    }

    #[test]
    fn a_descent_keeps_its_caller_until_the_stack_jumps() {
        let (early, late) = (["5 6 a/9"].repeat(50), ["5 6 b/9"].repeat(50));
        let joined = in_one_thread(&[&early, &["3 4 5", "1 2 3"], &late]);
        assert_eq!(joined[51], "1 2 3 4 5 6 a");
    }

    #[test]
    fn a_descent_that_is_seen_to_start_only_once_keeps_its_caller() {
        let rounds = [&["5 6 a/9", "5 6 a/9", "1 2"][..], &["5 6 b/9", "1 2"]].concat().repeat(50);
        let joined = in_one_thread(&[&rounds, &["5 6 a/9", "4 5", "1 2", "4 5", "1 2", "5 6 b/9"]]);
        assert_eq!([&joined[251], &joined[253]], ["4 5 6 a", "4 5 6"]);
    }

    #[test]
    fn one_sighting_does_not_supply_a_crowd() {
        let mut joiner = Joiner::new(8, 1);
        let mut supplies_a_hundred = || {
            let (moment, mut truncated) = (learn(&mut joiner, 0, &chain("1 2")), chain("1"));
            joiner.prepare(std::iter::repeat_n((0, &truncated[..]), 100));
            joiner.extend(0, moment, &mut truncated, |_, _| {});
            truncated.len() == 2
        };
        assert_eq!([(); 4].map(|()| supplies_a_hundred()), [false, false, false, true]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_calls_that_were_seen_are_supplied_and_the_cache_keeps_its_size(
            chains in prop::collection::vec(prop::collection::vec((1..4u64, 1..9u64), 1..6), 1..60),
        ) {
            let mut joiner = Joiner::new(8, 1);
            let mut seen = std::collections::BTreeSet::new();
            for frames in chains {
                let mut chain: Vec<_> =
                    frames.iter().map(|&(function, sp)| Activation { function, sp, site: PlaceId::from_bits(function) }).collect();
                seen.extend(frames.windows(2).map(|pair| (pair[0], pair[1])));
                let moment = learn(&mut joiner, 0, &chain);
                joiner.prepare(std::iter::empty());
                joiner.extend(0, moment, &mut chain, |_, _| {});
                prop_assert!(chain.windows(2).all(|pair| seen.contains(&((pair[0].function, pair[0].sp), (pair[1].function, pair[1].sp)))));
                prop_assert!(chain.len() < frames.len() + 9 && joiner.histories.len() <= 8);
            }
        }
    }
}
