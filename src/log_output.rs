//! Messages on standard error, which may be a terminal or systemd's journal.

use std::cell::OnceCell;
use std::io::Write;
use std::sync::LazyLock;

use indicatif::MultiProgress;
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::message::printable;

/// The progress displays, which make way for each message.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Children inherit the variable, so it names the stream that it is about.
static IS_JOURNAL: LazyLock<bool> = LazyLock::new(|| {
    let ours =
        nix::sys::stat::fstat(std::io::stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    ours.is_ok_and(|ours| std::env::var("JOURNAL_STREAM") == Ok(ours))
});

thread_local! {
    static LABEL: OnceCell<String> = const { OnceCell::new() };
}

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (priority, kind) = match record.level() {
            Level::Error => (3, "error: "),
            Level::Warn => (4, "warning: "),
            Level::Info | Level::Debug | Level::Trace => (6, ""),
        };
        let message =
            LABEL.with(|label| format!("{}{}", label.get().map_or("", |label| label), record.args()));
        let lines = message.split('\n').map(printable);
        let text: String = match *IS_JOURNAL {
            true => lines.map(|line| format!("<{priority}>{line}\n")).collect(),
            false => format!("afdo-live: {kind}{}\n", lines.collect::<Vec<_>>().join("\n")),
        };
        // A closed terminal is no reason to stop recording.
        let _ = BARS.suspend(|| std::io::stderr().write_all(text.as_bytes()));
    }

    fn flush(&self) {}
}

/// Starts showing messages: all of them, or if `quiet` only warnings and errors.
pub fn start(quiet: bool) {
    log::set_max_level(if quiet { LevelFilter::Warn } else { LevelFilter::Info });
    let _ = log::set_logger(&Logger);
    if quiet {
        BARS.set_draw_target(indicatif::ProgressDrawTarget::hidden());
    }
}

/// Has the calling thread's messages start with `label`, which tells one target from another.
pub fn label_thread(label: String) {
    LABEL.with(|own| _ = own.set(label));
}
