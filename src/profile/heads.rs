//! Fits head counts to what GCC 12 does with them.
//!
//! It multiplies every count of a function by the head, and divides it by the largest count in the first block.
//! A head above that count does more harm, since the excess flows into the first branch.

use super::model::{Body, Function, Location};

/// Raises the head to the count that the first block is likely to get.
///
/// `loops_by_recursion` says that the function calls itself from a callee that it inlined. Such calls in tail position
/// became jumps, which the head lacks, but they are still calls when GCC reads the profile.
pub fn fit(function: &mut Function, loops_by_recursion: bool) {
    let first = function.body.lines.iter().find(|(location, _)| location.offset > 0);
    if let Some((_, line)) = first.filter(|_| loops_by_recursion) {
        function.head = function.head.max(line.count);
    }
    function.head = opening(&function.body, function.head).max(function.head);
    omit_first_loop(&mut function.body, function.head);
}

/// The line of a loop that opens the function may have its set-up in the first block. The loop's other lines can
/// speak for it.
fn omit_first_loop(body: &mut Body, head: u64) {
    let Some((location, count)) = end_of_opening(body, head).filter(|(_, count)| *count / 2 > head) else {
        return;
    };
    if body.lines[&location].targets.is_empty()
        && body.lines.iter().any(|(other, line)| *other != location && line.count > count / 4 * 3)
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
