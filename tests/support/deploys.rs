//! Made-up recordings of many builds, and a recorder that is fed them and rolled step by step.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use afdo_live::address::FileOffset;
use afdo_live::binary::Binary;
use afdo_live::perf::encode::Encoder;
use nix::sys::signal::Signal;
use serde_json::Value;

use super::recorder::{Scratch, busy};
use super::stream::{Loaded, add_samples, task, timer_stream};
use super::{Running, wait_for};

pub const SECOND: u64 = 1_000_000_000;
/// Samples that make a good profile, and a thin one.
pub const GOOD: u64 = 12_000;
pub const THIN: u64 = 150;

/// Installs builds of `busy.c` that differ only in their build id.
pub struct Builds {
    bytes: Vec<u8>,
    id_at: usize,
}

impl Builds {
    pub fn new() -> Self {
        let path = busy(&[]);
        let (bytes, id) = (std::fs::read(&path).unwrap(), Binary::open(&path).unwrap().elf.build_id.unwrap());
        Self { id_at: bytes.windows(id.0.len()).position(|window| window == &*id.0).unwrap(), bytes }
    }

    pub fn bytes(&self, number: u32) -> Vec<u8> {
        [&self.bytes[..self.id_at], &number.to_be_bytes(), &self.bytes[self.id_at + 4..]].concat()
    }

    /// Puts build `number` at `path`, as a new file. Its build id starts with that number.
    pub fn install(&self, path: &Path, number: u32) -> Loaded {
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = std::fs::remove_file(path);
        std::fs::write(path, self.bytes(number)).unwrap();
        Loaded::new(path, 0x40_0000)
    }
}

/// The records of a process that runs `function` of `build` from `second` on, and ends. None is held back.
pub fn life(build: &Loaded, second: u64, function: &str, samples: u64) -> Vec<u8> {
    let (mut records, at) = (Encoder::default(), |time| task(5_000_000, second * SECOND + time));
    records.mmap(at(1), &build.mmap);
    add_samples(&mut records, at(2), build.at(function), samples);
    records.exit(at(2 + samples)).round().exit(at(3 + samples)).round().round();
    records.0
}

/// Writes a recording of `lives` as `name`.
pub fn recording(scratch: &Scratch, name: &str, lives: &[Vec<u8>]) -> PathBuf {
    scratch.write(name, &[timer_stream().0, lives.concat()].concat())
}

/// The entry of build `number` in a summary.
#[track_caller]
pub fn build_in(summary: &Value, number: u32) -> &Value {
    let is_it = |binary: &&Value| binary["build_id"].as_str().unwrap().starts_with(&format!("{number:08x}"));
    summary["binaries"]
        .as_array()
        .unwrap()
        .iter()
        .find(is_it)
        .unwrap_or_else(|| panic!("no build {number}: {summary:#}"))
}

/// The rolls in `out/history`, oldest first.
pub fn rolls(scratch: &Scratch) -> Vec<PathBuf> {
    let entries = scratch.out("history").read_dir().into_iter().flatten();
    let mut rolls: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    rolls.sort();
    rolls
}

/// The inode and the size of every file below `folder`.
pub fn files_below(folder: &Path) -> BTreeMap<PathBuf, (u64, u64)> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = entries.flat_map(|path| match path.metadata().unwrap() {
        folder if folder.is_dir() => files_below(&path),
        file => [(path, (file.ino(), file.len()))].into(),
    });
    files.collect()
}

/// afdo-live reading a stream that the test writes.
pub struct Fed<'a> {
    scratch: &'a Scratch,
    pub process: Running,
}

impl<'a> Fed<'a> {
    pub fn start(scratch: &'a Scratch, options: &str) -> Self {
        Self::of(scratch, &mut scratch.command(&format!("--stdin --format llvm-text {options}")))
    }

    pub fn of(scratch: &'a Scratch, command: &mut Command) -> Self {
        let process = Running::start(command.stdin(Stdio::piped()).stderr(Stdio::null()));
        let mut fed = Self { scratch, process };
        // More than a pipe holds, so it has started reading, and catches signals, when this returns.
        let mut start = timer_stream();
        (0..10_000).for_each(|_| _ = start.round());
        fed.feed(&start.0);
        fed
    }

    pub fn feed(&mut self, records: &[u8]) {
        self.process.0.stdin.as_mut().unwrap().write_all(records).unwrap();
    }

    /// Rolls until the summary has `samples`.
    pub fn roll_at(&self, samples: u64) -> Value {
        self.scratch.roll_until(&self.process, Signal::SIGUSR1, |summary| summary["samples"] == samples)
    }

    /// Makes a roll that starts after this call, and waits for its end.
    pub fn roll_again(&self) {
        let before = self.metric("rolls_total");
        wait_for("two more rolls", || {
            self.process.signal(Signal::SIGUSR1);
            (self.metric("rolls_total") > before + 2.0).then_some(())
        });
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = std::fs::read_to_string(self.scratch.out("metrics.prom")).unwrap();
        let line = text.lines().find(|line| line.starts_with(&format!("afdo_live_{name}{{"))).unwrap();
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// Ends the stream, and gives the exit status.
    pub fn finish(mut self) -> Option<i32> {
        self.process.0.stdin.take();
        self.process.exit_code()
    }
}

/// The percentage of the stored weight of `out` that lies at the start of `function`.
pub fn stored_percent(scratch: &Scratch, build: &Loaded, function: &str) -> f64 {
    let tally = afdo_live::state::load(&scratch.path("out")).unwrap().tally;
    let counts = tally.binaries.values().flat_map(|binary| binary.series.values()).next().unwrap();
    let offset = FileOffset((build.at(function).0 - build.mmap.start) as u32);
    (100.0 * counts.hits[&offset].total() / counts.weight.total()).round()
}
