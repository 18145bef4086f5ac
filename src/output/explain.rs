//! Why a roll gave no profile, and what to do about it.

use super::profiles::Settings;
use super::summary::{NO_PROFILE, Summary};
use crate::perf::names::is_listed;
use crate::tally::Tally;

pub fn why_nothing(summary: &Summary, settings: &Settings) -> String {
    let causes = summary.binaries.iter().take(3).map(|binary| {
        format!("\n  {} ({} samples): {}", binary.path, binary.samples, binary.advice.join("; "))
    });
    let cause = if !summary.binaries.is_empty() {
        let places = [
            (summary.dropped.jit, "JIT code or other anonymous memory"),
            (summary.dropped.kernel, "the kernel"),
        ];
        let most = places.into_iter().find(|&(samples, _)| samples > summary.samples / 2);
        let most = most.map(|(samples, place)| {
            format!("\n  {samples} of {} samples lie in {place}, which has no profile", summary.samples)
        });
        most.into_iter().chain(causes).collect()
    } else if summary.samples == 0 {
        " there are no samples. The program must be busy in user mode while it is recorded; record for longer, under load".into()
    } else if !summary.events.iter().any(|event| is_listed(&event.name, &settings.events)) {
        let names: Vec<_> = summary.events.iter().map(|event| event.name.as_str()).collect();
        format!(" the recording has none of the events of -e. It has {}", names.join(", "))
    } else if !settings.chosen.0.is_empty() {
        " no sample lies in a --binary. Give the build that ran, under its recorded name if the recording has no build ids".into()
    } else {
        " all samples lie in the kernel, in JIT code or in no known mapping. Record a compiled program while it is busy".into()
    };
    format!("{NO_PROFILE}{cause}")
}

pub fn why_unmapped(tally: &Tally, least: f64) -> String {
    let cause = if tally.lost > 0 {
        "Records were lost, mappings among them: record at a lower rate, or give perf larger buffers with -m"
    } else if tally.records.mmap == 0 {
        "The recording has no mmap records: do not give perf --no-mmap or --synth=no"
    } else {
        "Some mappings were not recorded: perf may have timed out reading them (raise --proc-map-timeout), or the program moved its code with mremap"
    };
    format!(
        "only {:.1}% of samples lie in a known mapping, and --min-mapped is {least}. {cause}",
        tally.mapped_percent()
    )
}
