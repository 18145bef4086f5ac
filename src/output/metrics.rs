//! `metrics.prom`: the summary and our own costs, in Prometheus's text format.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;
use std::time::SystemTime;

use serde::Serialize;

use super::summary::{BinarySummary, Summary};
use crate::message::printable;
use crate::verdict::Verdict;

/// The file's name.
pub const FILE: &str = "metrics.prom";

/// Each build is a set of time series, so only those with files and this many of the most sampled are given.
const MOST_SAMPLED: usize = 32;

/// What the summary does not say.
pub struct Activity {
    pub rolls: u64,
    pub failed_rolls: u64,
    pub exports: u64,
}

/// The file for the output `folder`. `written` tells when a published file was.
pub fn render(
    folder: &Path,
    summary: &Summary,
    activity: &Activity,
    written: impl Fn(&str) -> Option<SystemTime>,
) -> String {
    let folder = std::path::absolute(folder).unwrap_or(folder.into());
    // One collector reads the files of several recorders, and refuses series that they share.
    let mut page = Page { text: String::new(), folder: label("folder", &folder.to_string_lossy()) };
    let now = seconds(SystemTime::now());
    page.one("samples_total", "Samples read.", summary.samples as f64);
    page.one("lost_records_total", "Records that the kernel had no room for.", summary.lost as f64);
    page.many("dropped_samples_total", "Samples counted in no binary.", fields("reason", &summary.dropped));
    page.many("shed_total", "What the totals have let go to stay bounded.", fields("what", &summary.shed));
    page.one("mapped_ratio", "Share of samples in a known mapping.", summary.mapped_percent / 100.0);
    page.one("rolls_total", "Rolls since the recorder started.", activity.rolls as f64);
    page.one("failed_rolls_total", "Rolls that could not be written.", activity.failed_rolls as f64);
    page.one("symbolised_total", "Times that a build was symbolised.", activity.exports as f64);
    page.one(
        "counts_stored",
        "Whether the counts on disk are up to date.",
        u8::from(summary.counts_stored).into(),
    );
    page.one(
        "last_roll_success",
        "Whether the last roll ended without an error.",
        u8::from(summary.error.is_none()).into(),
    );
    page.one("last_roll_timestamp_seconds", "When the last roll was made.", now);

    let mut seen = BTreeSet::new();
    let notable = summary
        .binaries
        .iter()
        .enumerate()
        .filter(|(rank, one)| *rank < MOST_SAMPLED || !one.files.is_empty());
    let builds: Vec<_> = notable
        .map(|(_, one)| (labels(one), one))
        .filter(|(labels, _)| seen.insert(labels.clone()))
        .collect();
    let samples = builds.iter().map(|(labels, one)| (labels.clone(), one.samples as f64));
    page.many("binary_samples_total", "Samples in a build.", samples);
    let verdicts = builds.iter().flat_map(|(labels, one)| {
        [Verdict::Good, Verdict::Thin, Verdict::Unusable].map(|verdict| {
            (
                labels.clone() + &label("verdict", &verdict.to_string()),
                u8::from(one.verdict == verdict).into(),
            )
        })
    });
    page.many("profile_verdict", "1 for the verdict on a build's profile.", verdicts);
    let times: Vec<_> = builds
        .iter()
        .filter_map(|(labels, one)| Some((labels.clone(), seconds(written(one.files.first()?)?))))
        .collect();
    let ages = times.iter().map(|(labels, time)| (labels.clone(), (now - time).max(0.0)));
    page.many("profile_age_seconds", "The age of a build's profile at the last roll.", ages);
    page.many("profile_timestamp_seconds", "When a build's profile was written.", times);

    if let Ok(own) = procfs::process::Process::myself().and_then(|process| process.stat()) {
        let cpu = (own.utime + own.stime) as f64 / procfs::ticks_per_second() as f64;
        page.one("cpu_seconds_total", "CPU time that the recorder has used.", cpu);
        page.one(
            "resident_memory_bytes",
            "The recorder's resident memory.",
            (own.rss * procfs::page_size()) as f64,
        );
    }
    page.text
}

struct Page {
    text: String,
    folder: String,
}

impl Page {
    fn one(&mut self, name: &str, help: &str, value: f64) {
        self.many(name, help, [(String::new(), value)]);
    }

    fn many(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (String, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.text, "# HELP afdo_live_{name} {help}\n# TYPE afdo_live_{name} {kind}");
        for (labels, value) in values {
            let _ = writeln!(self.text, "afdo_live_{name}{{{}{labels}}} {value}", &self.folder[1..]);
        }
    }
}

/// A label, after the comma that parts it from the one before.
fn label(name: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!(",{name}=\"{}\"", printable(&value))
}

fn labels(binary: &BinarySummary) -> String {
    let build_id = binary.build_id.as_deref().unwrap_or_default();
    label("binary", &binary.name) + &label("path", &binary.path) + &label("build_id", build_id)
}

/// Each field of a set of counters, under a label called `name`.
fn fields(name: &str, counters: &impl Serialize) -> Vec<(String, f64)> {
    let value = serde_json::to_value(counters).unwrap_or_default();
    let fields = value.as_object().into_iter().flatten();
    fields.filter_map(|(field, count)| Some((label(name, field), count.as_f64()?))).collect()
}

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1000.0
}
