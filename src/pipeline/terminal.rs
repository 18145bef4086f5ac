//! What the user sees. All of it goes to standard error, as standard output is a launched command's.

use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, never, tick};
use indicatif::{HumanCount, ProgressBar, ProgressStyle};

use crate::counts::Method;
use crate::log_output::BARS;
use crate::message::wording;
use crate::output::summary::{BinarySummary, Summary};
use crate::source::feed::Progress;
use crate::verdict::Verdict;

/// An unusable binary is mentioned at the end only if it has this share of the samples.
const NOTABLE_SHARE: f64 = 0.1;

/// Keeps a status line within what systemd accepts. The journal has the whole message.
const STATUS_WORDS: usize = 16;

/// A progress bar for files, or a status line when live. Nothing is drawn unless on a terminal.
pub struct Display {
    bar: ProgressBar,
    progress: Arc<Progress>,
    /// What the last roll gave, as the end of a status line.
    pub last_roll: Arc<Mutex<String>>,
}

impl Display {
    pub fn new(progress: Arc<Progress>) -> Self {
        Self { bar: BARS.add(ProgressBar::no_length()), progress, last_roll: Arc::default() }
    }

    /// When to call [`Self::redraw`].
    pub fn ticks(&self) -> Receiver<Instant> {
        if self.bar.is_hidden() { never() } else { tick(Duration::from_millis(125)) }
    }

    pub fn redraw(&self, last: Option<&Summary>) {
        let total = self.progress.total_bytes.load(Ordering::Relaxed);
        let template = if total > 0 {
            "{wide_bar} {bytes}/{total_bytes}  {msg}"
        } else {
            "{spinner} {elapsed}  {wide_msg}"
        };
        if let Ok(style) = ProgressStyle::with_template(template) {
            self.bar.set_style(style);
        }
        let mut status = format!("{} samples", HumanCount(self.progress.samples.load(Ordering::Relaxed)));
        if total == 0 {
            let profiles = last.map_or(0, |summary| summary.published().count());
            status +=
                &format!(", {profiles} profiled; `kill -USR1 {}` rolls, Ctrl-C ends", std::process::id());
        }
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(self.progress.bytes.load(Ordering::Relaxed));
        });
        self.bar.set_message(status);
    }

    /// Reports a roll that is not the last, if it has changed what there is to say.
    pub fn rolled(&self, summary: &Summary, before: Option<&Summary>) {
        let news = gist(summary);
        if let Ok(mut last_roll) = self.last_roll.lock() {
            *last_roll =
                format!(", {}", Vec::from_iter(news.split_whitespace().take(STATUS_WORDS)).join(" "));
        }
        if !summary.finished && before.is_none_or(|before| wording(&gist(before)) != wording(&news)) {
            log::log!(if summary.error.is_some() { log::Level::Warn } else { log::Level::Info }, "{news}");
        }
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// What a roll gave, in one message.
fn gist(summary: &Summary) -> String {
    let one = |binary: &BinarySummary| format!("{} ({})", binary.files.join(", "), binary.verdict);
    match &summary.error {
        Some(error) => error.clone(),
        None if summary.published().next().is_none() => "stored the counts".into(),
        None => format!("rolled {}", summary.published().map(one).collect::<Vec<_>>().join(", ")),
    }
}

/// Reports the last roll, with the flags that use its files. Says whether it succeeded.
pub fn conclude(summary: &Summary, folder: &Path) -> bool {
    if let lost @ 1.. = summary.missed() {
        log::warn!(
            "{lost} records were lost, as they came faster than they could be taken. Lower the rate with -F or -c"
        );
    }
    if let Some(error) = &summary.error {
        log::error!("{error}");
        return false;
    }
    let folder = std::path::absolute(folder).unwrap_or(folder.into());
    if summary.published().next().is_none() {
        log::info!(
            "stored the counts of {} samples in {}, for merge",
            HumanCount(summary.samples),
            folder.display()
        );
    }
    for binary in &summary.binaries {
        let (name, samples) = (&binary.name, HumanCount(binary.samples));
        if !binary.files.is_empty() {
            log::info!(
                "{name}: {} profile from {samples} samples{}, in {}",
                binary.verdict,
                if binary.method == Method::Traces { " and traces" } else { "" },
                binary.files.join(", ")
            );
        } else if binary.verdict > Verdict::Unusable
            || (binary.samples as f64) < NOTABLE_SHARE * summary.samples as f64
        {
            continue;
        }
        binary.advice.iter().for_each(|advice| log::warn!("{name}: {advice}"));
        binary.flags(&folder).iter().for_each(|flags| log::info!("  use it with: {flags}"));
    }
    true
}
