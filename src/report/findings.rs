//! The answers that a report gives, in words that the terminal and the page share.

use std::borrow::Cow;

use indicatif::HumanCount;

use super::{percent, ratio, size};
use crate::binary::demangle;
use crate::counts::Method;
use crate::detail::BinaryDetail;
use crate::detail::text::{HOT, PageDetail, Region, Text};
use crate::output::summary::{BinarySummary, Summary};
use crate::process::hugepage::HUGE_PAGE;
use crate::verdict::Verdict;

/// The pages that the smallest first-level instruction TLB of recent servers holds.
const TLB_PAGES: u64 = 64;

/// A roll that moves more than this percentage of a profile has changed it.
const STEADY: f64 = 5.0;

/// A question and its answer.
pub type Finding = (&'static str, String);

/// What became of the recording's samples.
pub fn on_recording(summary: &Summary) -> Vec<String> {
    let events: Vec<_> =
        summary.events.iter().filter(|event| event.samples > 0).map(|event| &*event.name).collect();
    let of_events = if events.is_empty() { String::new() } else { format!(" of {}", events.join(", ")) };
    let mut facts = vec![
        format!("{} samples{of_events}", HumanCount(summary.samples)),
        format!("{:.1}% mapped", summary.mapped_percent),
        format!("{} lost", HumanCount(summary.missed())),
    ];
    for (samples, place) in [(summary.dropped.kernel, "the kernel"), (summary.dropped.jit, "JIT code")] {
        facts.extend(
            (samples > 0).then(|| format!("{} in {place}", percent(ratio(samples, summary.samples)))),
        );
    }
    if summary.stacks.total > 0 {
        let share = |stacks| percent(ratio(stacks, summary.stacks.total));
        facts.push(format!(
            "{} of stacks complete, {} lengthened by joining",
            share(summary.stacks.complete),
            share(summary.stacks.joined.saturating_add(summary.stacks.partly_joined))
        ));
    }
    facts.extend((!summary.finished).then(|| "still recording at this roll".into()));
    facts
}

/// All that there is to say about one binary, beyond its advice.
pub fn on_binary(binary: &BinarySummary, detail: Option<&BinaryDetail>) -> Vec<Finding> {
    let mut findings = Vec::new();
    if binary.verdict == Verdict::Good && binary.method == Method::Samples {
        findings.push((
            "Method",
            "Samples measure time, so executions are estimated. --trace counts them.".into(),
        ));
    }
    let Some(BinaryDetail { rolls, text, .. }) = detail else { return findings };
    if let Some(moved) = rolls.last().and_then(|roll| roll.moved_percent) {
        let state = if moved > STEADY { "Still changing" } else { "Steady" };
        findings.push(("Rolls", format!("{state}: the last roll moved {moved:.1}% of the counts.")));
    }
    findings.push(("Text", sizes(text)));
    findings.extend(remap(binary, text).map(|answer| ("Remap", answer)));
    findings.push(("Huge pages", huge_pages(binary, text)));
    findings.extend(reordering(text).map(|answer| ("Reordering", answer)));
    findings
}

fn sizes(text: &Text) -> String {
    let all = text.sizes;
    let [mapped, resident, huge, sampled, idle] =
        [all.text_bytes, all.resident_bytes, all.huge_bytes, all.sampled_bytes, all.idle_bytes].map(size);
    match text.pid {
        Some(pid) => format!(
            "{mapped} mapped, {resident} resident, {huge} on huge pages, {sampled} sampled; {idle} resident but not seen to run (process {pid})."
        ),
        None => {
            format!("{mapped}, of which {sampled} sampled. Residency is read only from a running process.")
        }
    }
}

fn sum<'a>(regions: impl IntoIterator<Item = &'a Region>, field: impl Fn(&Region) -> u64) -> u64 {
    regions.into_iter().map(field).fold(0, u64::saturating_add)
}

fn share_on_huge_pages(binary: &BinarySummary, text: &Text) -> f64 {
    match text.pid {
        Some(_) => ratio(sum(&text.regions, |one| one.huge_samples), sum(&text.regions, |one| one.samples)),
        None => ratio(binary.hugepage_samples, binary.samples),
    }
}

fn remap(binary: &BinarySummary, text: &Text) -> Option<String> {
    let share = percent(share_on_huge_pages(binary, text));
    let moved = || text.regions.iter().filter(|region| region.moved);
    let (bytes, huge) = (sum(moved(), |one| one.sizes.text_bytes), sum(moved(), |one| one.sizes.huge_bytes));
    // The ends of a copy that fill no aligned huge page cannot be on one.
    let possible = sum(moved(), |one| {
        let end = one.address.saturating_add(one.sizes.text_bytes);
        (end / HUGE_PAGE).saturating_sub(one.address.div_ceil(HUGE_PAGE)) * HUGE_PAGE
    });
    let outcome = format!(
        "{} of the {} that was moved is on huge pages, with {share} of the samples",
        size(huge),
        size(bytes)
    );
    let remedy = "Call madvise(MADV_HUGEPAGE) before filling the copy, and check enabled (for a memfd, shmem_enabled) in /sys/kernel/mm/transparent_hugepage";
    Some(match (bytes, huge) {
        (0, _) if text.pid.is_none() && binary.hugepage_samples > 0 => {
            format!(
                "{share} of the samples lie in moved text. Attach with --pid to see whether its pages are huge."
            )
        }
        (0, _) => return None,
        (_, 0) if possible == 0 => {
            format!("Failed: the {} that was moved holds no aligned 2 MiB.", size(bytes))
        }
        (_, 0) => format!("Failed: {} was moved, but onto small pages. {remedy}.", size(bytes)),
        _ if huge < possible => {
            format!("Partly worked: {outcome}. Memory may have been too fragmented for the rest.")
        }
        _ => format!("Worked: {outcome}."),
    })
}

fn hot_code(text: &Text) -> String {
    format!(
        "{:.0}% of the samples lie on {} page{}",
        100.0 * HOT,
        text.hot_pages,
        if text.hot_pages == 1 { "" } else { "s" }
    )
}

fn huge_pages(binary: &BinarySummary, text: &Text) -> String {
    let (share, hot) = (share_on_huge_pages(binary, text), hot_code(text));
    if text.pid.is_some() && share >= 0.9 {
        format!("In use, for {} of the samples.", percent(share))
    } else if text.hot_pages <= TLB_PAGES {
        format!("Unlikely to help: {hot}, which an instruction TLB holds.")
    } else {
        let remedy = match (share > 0.0, text.sizes.text_bytes < HUGE_PAGE) {
            (true, _) => "Move the rest of the hot text too",
            (false, true) => "The text would have to be padded to 2 MiB",
            (false, false) => "Link with -z max-page-size=0x200000, and remap the text or use MADV_COLLAPSE",
        };
        format!("May help: {hot}, and an instruction TLB holds {TLB_PAGES} to 256. {remedy}.")
    }
}

fn reordering(text: &Text) -> Option<String> {
    let (hot, packed) = (text.hot_pages, text.packed_pages?);
    Some(if hot <= TLB_PAGES / 4 {
        format!("Unlikely to help: {}.", hot_code(text))
    } else if ratio(packed, hot) > 0.75 {
        format!("Unlikely to help: the hot functions would still fill {packed} of their {hot} pages.")
    } else {
        format!(
            "Would shrink the hot code from {hot} pages to {packed}. Use --format order, or --format bolt."
        )
    })
}

/// A page's letter in words.
pub fn page_state(letter: char) -> &'static str {
    match letter {
        'H' => "huge, sampled",
        'R' => "resident, sampled",
        'S' => "swapped, sampled",
        'A' => "sampled",
        'h' => "huge, not seen to run",
        'r' => "resident, not seen to run",
        's' => "swapped",
        _ => "not seen to run",
    }
}

/// The few functions that have most of a page's samples.
pub fn hottest_on(page: &PageDetail) -> Vec<Cow<'_, str>> {
    let all = page.contents.iter().flat_map(|contents| &contents.functions);
    let mut pieces: Vec<_> = all.filter(|piece| piece.samples > 0).collect();
    pieces.sort_by_key(|piece| std::cmp::Reverse(piece.samples));
    pieces.into_iter().take(3).map(|piece| demangle::plain(&piece.name)).collect()
}
