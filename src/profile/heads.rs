//! Fits head counts to what GCC 12 does with them.
//!
//! It multiplies every count of a function by the head, and divides it by the largest count in the first block.
//! A head above that count does more harm, since the excess flows into the first branch.

use super::model::{Body, Function, Location};

/// What the code of a record shows of its loops, and its counts do not.
#[derive(Clone, Copy, Default)]
pub struct Loops {
    /// The first line that was left out as that of a loop.
    pub first_omitted: Option<Location>,
    /// The largest count among its own lines that jump back.
    pub turns: u64,
    /// How often it entered the callees that it inlined.
    pub inlined_entries: u64,
}

impl Loops {
    /// Takes in another copy of the code.
    pub fn add(&mut self, other: Self) {
        self.first_omitted = self.first_omitted.into_iter().chain(other.first_omitted).min();
        self.turns = self.turns.saturating_add(other.turns);
        self.inlined_entries = self.inlined_entries.saturating_add(other.inlined_entries);
    }

    fn begin_before(&self, location: Location) -> bool {
        self.first_omitted.is_some_and(|omitted| omitted < location)
    }
}

/// Raises the head to the count that the first block is likely to get.
///
/// `is_recursive` says that the function calls itself from a callee that it inlined. Such calls in tail position
/// became jumps, which the head lacks, but they are still calls when GCC reads the profile.
pub fn fit(function: &mut Function, loops: Loops, is_recursive: bool) {
    let first = function.body.lines.iter().find(|(location, _)| location.offset > 0);
    if let Some((&location, line)) = first.filter(|_| is_recursive) {
        // Each inlined call ends in one such jump at most, and a loop of its own must not pass for them.
        let most = function.head.saturating_add(loops.inlined_entries);
        if line.count / 8 * 7 <= most && loops.turns < line.count / 2 && !loops.begin_before(location) {
            function.head = function.head.max(line.count);
        }
    }
    function.head = opening(&function.body, function.head).max(function.head);
    omit_first_loop(&mut function.body, function.head, loops);
}

/// The line of a loop that opens the function may have its set-up in the first block. The loop's other lines can
/// speak for it.
fn omit_first_loop(body: &mut Body, head: u64, loops: Loops) {
    let first = end_of_opening(body, head);
    let Some((location, count)) = first.filter(|&(at, count)| count / 2 > head && !loops.begin_before(at))
    else {
        return;
    };
    let is_of_the_loop = |other: u64| other.min(count) > other.max(count) / 4 * 3;
    if body.lines[&location].targets.is_empty()
        && body.lines.iter().any(|(other, line)| *other != location && is_of_the_loop(line.count))
    {
        body.lines.remove(&location);
    }
}

/// Whether `count` may differ from `head` by sampling alone.
fn is_near(count: u64, head: u64) -> bool {
    count.abs_diff(head) <= head / 8
}

/// The first line that did not run about once for each entry.
fn end_of_opening(body: &Body, head: u64) -> Option<(Location, u64)> {
    let mut lines = body.lines.iter().map(|(location, line)| (*location, line.count));
    lines.find(|(location, count)| location.offset > 0 && !is_near(*count, head))
}

/// The largest count of the lines that open `body`.
fn opening(body: &Body, head: u64) -> u64 {
    let end = end_of_opening(body, head).map_or(u32::MAX, |(location, _)| location.offset);
    let lines = body.lines.iter().take_while(|(location, _)| location.offset < end);
    let callees = body.inlined.iter().take_while(|((location, _), _)| location.offset < end);
    let counts = lines.map(|(_, line)| line.count).chain(callees.map(|(_, callee)| opening(callee, head)));
    counts.filter(|count| is_near(*count, head)).max().unwrap_or(0)
}
