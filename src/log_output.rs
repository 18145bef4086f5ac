//! Messages on standard error.

use std::io::Write;
use std::sync::LazyLock;

use indicatif::MultiProgress;
use log::{Level, LevelFilter, Log, Metadata, Record};

/// The progress displays, which make way for each message.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with(env!("CARGO_CRATE_NAME"))
    }

    fn log(&self, record: &Record) {
        let label = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            Level::Info | Level::Debug | Level::Trace => "",
        };
        // Names come from other people's files, and must not be able to steer a terminal.
        let text = record.args().to_string().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}");
        if self.enabled(record.metadata()) {
            // A closed terminal is no reason to stop recording.
            let _ = BARS
                .suspend(|| std::io::stderr().write_all(format!("afdo-live: {label}{text}\n").as_bytes()));
        }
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
