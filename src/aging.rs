//! What keeps totals fresh and bounded over months: fading, retiring builds, and shedding cold entries.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::binary::identity::BinaryId;
use crate::counts::{Counts, Weight};
use crate::stack::tree::CallTree;
use crate::tally::{BinaryTally, Shed, Tally};
use crate::verdict::LEAST_SAMPLES;

/// Fading leaves the weight of this many new samples, so a trickle after a quiet night cannot replace a profile.
const LEAST_AFTER_FADING: f64 = 1000.0;
/// A build is past if it was last sampled this long before the newest sample, in nanoseconds.
const PAST: u64 = 600_000_000_000;

/// Fades what `news` are about to be added to, by the time that has passed between the two.
pub fn fade(totals: &mut Tally, news: &Tally, half_life: Duration) {
    // An event's stacks span binaries, and follow the one that has most of its samples.
    let mut for_stacks = BTreeMap::new();
    for (id, fresh) in &news.binaries {
        let Some(binary) = totals.binaries.get_mut(id).map(Arc::make_mut) else { continue };
        let by_time =
            (-(fresh.last_seen.saturating_sub(binary.last_seen) as f64) / half_life.as_nanos() as f64).exp2();
        for (series, new) in fresh.series.iter().filter(|(_, new)| new.samples > 0) {
            let Some(old) = binary.series.get_mut(series).filter(|old| old.samples > 0) else { continue };
            let factor = fade_series(old, new, by_time);
            // Counts of a better method that is recorded no more would otherwise be published for good.
            let outweighed = (old.weight.total() + new.weight.total()) / 16.0;
            let retired = binary.series.extract_if(.., |other, counts| {
                let is_better = other.event == series.event && other.method > series.method;
                is_better && !fresh.series.contains_key(other) && {
                    counts.scale(factor);
                    counts.weight.total() <= outweighed
                }
            });
            totals.dropped.retired =
                retired.fold(totals.dropped.retired, |sum, (_, counts)| sum.saturating_add(counts.samples));
            let leader = for_stacks.entry(&series.event).or_insert((0, factor));
            if new.samples > leader.0 && news.trees.contains_key(&series.event) {
                *leader = (new.samples, factor);
            }
        }
    }
    for_stacks.into_iter().for_each(|(event, (_, factor))| totals.scale_tree(event, factor));
}

/// Fades `old` by the factor `by_time`, or less if that would leave too little beside `new`. Gives the factor.
fn fade_series(old: &mut Counts, new: &Counts, by_time: f64) -> f64 {
    let floor = (LEAST_AFTER_FADING * new.unit() - new.weight.total()) / old.weight.total();
    let factor = by_time.max(floor).min(1.0);
    old.scale(factor);
    // What would not show in a profile goes, or behaviour of long ago would keep its room for good.
    let faint = 0.001 * (old.weight.total() + new.weight.total()) / (old.samples as f64 + new.samples as f64);
    keep_above(old, faint);
    factor
}

/// The most that totals may hold.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// Builds with enough samples for a profile. Twice as many more may have fewer samples.
    pub builds: usize,
    /// A build goes when this many have followed it at its path.
    pub successors: usize,
    /// Entries in the tables of all builds, at 40 to 70 bytes each.
    pub entries: usize,
    /// Frames in the call stacks of one event, at about 70 bytes each.
    pub frames: usize,
}

impl Bounds {
    /// For a recording, which may go on for months beside the program that it watches.
    pub const RECORDING: Self = Self { builds: 256, successors: 3, entries: 450_000, frames: 100_000 };
    /// For files and merges, which end, and whose result must not depend on their order.
    pub const BATCH: Self =
        Self { builds: 4096, successors: usize::MAX, entries: 8_000_000, frames: 2_000_000 };

    /// Lets go of the oldest builds and the coldest entries beyond these bounds, and counts what went.
    /// Builds that are `spared` stay, unless there are too many builds in all.
    pub fn enforce(&self, totals: &mut Tally, spared: impl Fn(&BinaryId) -> bool) {
        retire(totals, &self.surplus(totals, spared));
        self.shed_entries(totals);
        for tree in totals.trees.values_mut().filter(|tree| tree.entries() > self.frames) {
            let before = tree.entries();
            Arc::make_mut(tree).prune(with_room(self.frames));
            totals.shed.add(&Shed { frames: (before - tree.entries()) as u64, ..Shed::default() });
        }
    }

    fn surplus(&self, totals: &Tally, spared: impl Fn(&BinaryId) -> bool) -> BTreeSet<BinaryId> {
        let mut starts = BTreeMap::<&Path, Vec<u64>>::new();
        for binary in totals.binaries.values().filter(|binary| binary.samples() > 0) {
            starts.entry(&binary.path).or_default().push(binary.first_seen);
        }
        starts.values_mut().for_each(|starts| starts.sort_unstable());
        let is_superseded = |binary: &BinaryTally| {
            let starts = starts.get(binary.path.as_path()).map_or(&[][..], Vec::as_slice);
            starts.len() - starts.partition_point(|&start| start <= binary.last_seen) >= self.successors
        };
        let mut newest_first = Vec::from_iter(&totals.binaries);
        newest_first.sort_by_key(|(_, binary)| Reverse(binary.last_seen));
        // Each kind has room of its own: a crowd of small builds cannot push out a profile, nor can old
        // profiles keep a new build from gathering samples.
        let (mut usable, mut small) = (self.builds, 2 * self.builds);
        newest_first.retain(|(id, binary)| {
            let room = if binary.samples() >= LEAST_SAMPLES { &mut usable } else { &mut small };
            let goes = *room == 0 || is_superseded(binary) && !spared(id);
            *room -= usize::from(!goes);
            goes
        });
        newest_first.into_iter().map(|(id, _)| id.clone()).collect()
    }

    /// Series share the room equally, so that one with months of counts cannot starve a new one.
    fn shed_entries(&self, totals: &mut Tally) {
        if totals.binaries.values().map(|binary| binary.entries()).sum::<usize>() <= self.entries {
            return;
        }
        let newest = totals.binaries.values().map(|binary| binary.last_seen).max().unwrap_or(0);
        let (past, current): (Vec<_>, Vec<_>) =
            totals.binaries.values_mut().partition(|binary| newest - binary.last_seen > PAST);
        let room = with_room(self.entries);
        let needed: usize = current.iter().map(|binary| binary.entries()).sum();
        let used = share_out(past, room.saturating_sub(needed).max(room / 4), &mut totals.shed);
        share_out(current, room - used, &mut totals.shed);
    }
}

/// What to shed down to, so that the next roll need not shed again.
fn with_room(bound: usize) -> usize {
    bound - bound / 8
}

fn retire(totals: &mut Tally, builds: &BTreeSet<BinaryId>) {
    for binary in builds.iter().filter_map(|id| totals.binaries.remove(id)) {
        totals.dropped.retired = totals.dropped.retired.saturating_add(binary.samples());
        totals.shed.add(&Shed { builds: 1, ..Shed::default() });
    }
    for tree in totals.trees.values_mut().filter(|tree| tree.binaries().iter().any(|id| builds.contains(id)))
    {
        let mut rest = CallTree::default();
        tree.for_each_stack(|stack, weight| {
            if !stack.iter().any(|frame| frame.place.is_some_and(|(id, _)| builds.contains(id))) {
                rest.insert(stack.iter().copied(), weight);
            }
        });
        *tree = Arc::new(rest);
    }
}

/// Fits `binaries` into `room` entries, and gives the number used. What a small series leaves goes to the rest.
fn share_out(binaries: Vec<&mut Arc<BinaryTally>>, room: usize, shed: &mut Shed) -> usize {
    let mut all: Vec<_> =
        binaries.into_iter().flat_map(|binary| Arc::make_mut(binary).series.values_mut()).collect();
    all.sort_by_key(|counts| Reverse(counts.entries()));
    let mut left = room;
    while let Some(counts) = all.pop() {
        shed.add(&keep_hottest(counts, left / (all.len() + 1)));
        left -= counts.entries();
    }
    room - left
}

fn keep_hottest(counts: &mut Counts, room: usize) -> Shed {
    let before = counts.entries();
    if before <= room {
        return Shed::default();
    }
    let mut weights: Vec<_> = counts.weights().map(Weight::total).collect();
    // Entries as heavy as the first that does not fit go too, or the order of a hash table would choose.
    let (_, &mut limit, _) = weights.select_nth_unstable_by(room, |a, b| b.total_cmp(a));
    let lost: f64 = weights.iter().filter(|&&weight| weight <= limit).sum();
    keep_above(counts, limit);
    let entries = (before - counts.entries()) as u64;
    Shed { entries, counts: (lost / counts.unit()).round() as u64, ..Shed::default() }
}

/// Keeps the entries that weigh more than `limit`, and gives back the memory of the others.
fn keep_above(counts: &mut Counts, limit: f64) {
    fn table<K: Eq + std::hash::Hash>(table: &mut HashMap<K, Weight>, limit: f64) -> bool {
        table.retain(|_, weight| weight.total() > limit);
        table.shrink_to_fit();
        !table.is_empty()
    }
    table(&mut counts.hits, limit);
    table(&mut counts.runs, limit);
    table(&mut counts.calls, limit);
    counts.contexts.retain(|_, runs| table(runs, limit));
    counts.contexts.shrink_to_fit();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::FileOffset;
    use crate::counts::Method;
    use crate::stack::tree::{Frame, Mark};
    use crate::tally::Series;

    /// Adds a build with `scale` samples at its first address, twice that at its second, and so on.
    fn add(totals: &mut Tally, number: u8, addresses: u32, scale: u32, seen: u64) {
        let mut counts = Counts::default();
        for at in 1..=addresses {
            let weight = Weight::of_sample((10 * at * scale).into(), false);
            counts.hits.insert(FileOffset(at), weight);
            counts.weight += weight;
            counts.samples += u64::from(at * scale);
        }
        let series = [(Series { event: "e".into(), method: Method::Samples }, counts)].into();
        let binary =
            BinaryTally { first_seen: seen, last_seen: seen, series, ..BinaryTally::new(Path::new("/app")) };
        let id = BinaryId::Code([number; 16]);
        let frame = Frame { place: Some((&id, FileOffset(1))), mark: Mark::Seen };
        Arc::make_mut(totals.trees.entry("e".into()).or_default()).insert([frame], Weight([1.0, 0.0]));
        totals.add_binary(&id, &Arc::new(binary), 1.0);
    }

    fn entries(totals: &Tally) -> Vec<usize> {
        totals.binaries.values().map(|binary| binary.entries()).collect()
    }

    #[test]
    fn the_coldest_entries_go_and_their_weight_is_reported() {
        let mut totals = Tally::default();
        add(&mut totals, 1, 10, 1, 0);
        Bounds { entries: 8, ..Bounds::RECORDING }.enforce(&mut totals, |_| false);
        assert_eq!(
            (entries(&totals), &totals.shed),
            (vec![7], &Shed { entries: 3, counts: 6, ..Shed::default() })
        );
    }

    #[test]
    fn traced_time_fades_with_the_weights() {
        let (mut totals, mut news) = (Tally::default(), Tally::default());
        add(&mut totals, 1, 10, 100, 0);
        add(&mut news, 1, 10, 100, 2_000_000_000);
        fn counts(totals: &mut Tally) -> &mut Counts {
            Arc::make_mut(totals.binaries.values_mut().next().unwrap()).series.values_mut().next().unwrap()
        }
        counts(&mut totals).traced_time = 800;
        fade(&mut totals, &news, Duration::from_secs(1));
        assert_eq!(counts(&mut totals).traced_time, 200);
    }

    #[test]
    fn an_old_build_with_heavy_counts_cannot_starve_a_new_one() {
        let mut totals = Tally::default();
        add(&mut totals, 1, 100, 1000, 0);
        add(&mut totals, 2, 100, 1, 2 * PAST);
        add(&mut totals, 3, 5, 1, 2 * PAST);
        Bounds { entries: 64, ..Bounds::RECORDING }.enforce(&mut totals, |_| false);
        assert_eq!(entries(&totals), [14, 37, 5]);
    }

    #[test]
    fn superseded_builds_go_with_their_stacks_unless_they_hold_the_files() {
        let mut totals = Tally::default();
        (1..=6).for_each(|number| add(&mut totals, number, number.into(), 1, number.into()));
        Bounds::RECORDING.enforce(&mut totals, |id| *id == BinaryId::Code([1; 16]));
        assert_eq!((entries(&totals), totals.trees["e"].entries()), (vec![1, 4, 5, 6], 4));
        assert_eq!((totals.shed.builds, totals.dropped.retired), (2, 3 + 6));
    }
}
