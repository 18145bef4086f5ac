//! Fits head counts to what GCC 12 does with them.
//!
//! It multiplies every count of a function by the head, and divides it by the largest count in the first block.
//! A head above that count does more harm, since the excess flows into the first branch.

use super::model::{Body, Function};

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
}

/// The largest count of the lines that open `body`, for as long as they differ from `head` by sampling alone.
fn opening(body: &Body, head: u64) -> u64 {
    let is_near = |count: u64| count.abs_diff(head) <= head / 8;
    let end = body.lines.iter().find(|(location, line)| location.offset > 0 && !is_near(line.count));
    let end = end.map_or(u32::MAX, |(location, _)| location.offset);
    let lines = body.lines.iter().take_while(|(location, _)| location.offset < end);
    let callees = body.inlined.iter().take_while(|((location, _), _)| location.offset < end);
    let counts = lines.map(|(_, line)| line.count).chain(callees.map(|(_, callee)| opening(callee, head)));
    counts.filter(|count| is_near(*count)).max().unwrap_or(0)
}
