//! Rebuilds a program with a profile, and reads in the compiler's own output which counts it applied.
//!
//! A compiler accepts a profile that matches nothing without a word, so nothing less proves a profile right.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::run;

const GCC_BLOCK: &str = "[count: ";

/// The counts of a function's own lines, or of those of one inlined copy.
#[derive(Debug, Default)]
pub struct Record {
    pub name: String,
    pub inlined: bool,
    pub counts: Vec<u64>,
}

/// What a compiler made of a profile.
#[derive(Debug)]
pub struct Applied {
    /// The percentage of all counts that lie in records which it applied.
    pub percent: f64,
    /// The names of those records.
    pub names: Vec<String>,
    /// The others, each with the sum of its counts.
    pub missed: Vec<(String, u64)>,
    /// Its remarks or its dumps.
    pub output: String,
    /// The folder that holds the new program, which is called `rebuilt`.
    pub folder: TempDir,
    marker: &'static str,
}

impl Applied {
    /// A record is applied if one of its larger counts is among the numbers that follow `marker`.
    pub fn new(records: Vec<Record>, output: String, marker: &'static str, folder: TempDir) -> Self {
        let number = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
        let seen: BTreeSet<u64> = output.split(marker).skip(1).filter_map(number).collect();
        let is_near = |count: u64, parts: u64| {
            seen.range(count - count / parts..=count + count / parts).next().is_some()
        };
        // GCC's blocks take the largest count of their kind, and release 12 scales them to the head count.
        let is_seen =
            |count: u64| if marker == GCC_BLOCK { is_near(count, 50) } else { seen.contains(&count) };
        // Inlined copies that are not inlined again are added up, and applied to the function itself.
        let mut merged = BTreeMap::<String, u64>::new();
        for record in &records {
            *merged.entry(record.name.clone()).or_default() += record.counts.iter().max().unwrap_or(&0);
        }
        let (mut names, mut missed, mut weight) = (Vec::new(), Vec::new(), 0);
        for Record { name, counts, .. } in records {
            let (sum, largest) = (counts.iter().sum::<u64>(), counts.iter().copied().max().unwrap_or(0));
            if counts.iter().any(|count| *count > largest / 2 && is_seen(*count))
                || sum > 0 && merged[&name] > largest && is_near(merged[&name], 100)
            {
                weight += sum;
                names.push(name);
            } else if sum > 0 {
                missed.push((name, sum));
            }
        }
        missed.sort_by_key(|(_, sum)| std::cmp::Reverse(*sum));
        let total = weight + missed.iter().map(|(_, sum)| sum).sum::<u64>();
        Self { percent: 100.0 * weight as f64 / total as f64, names, missed, output, folder, marker }
    }

    /// What the same output shows of other `records`.
    pub fn of(self, records: Vec<Record>) -> Self {
        Self::new(records, self.output, self.marker, self.folder)
    }

    /// Fails unless at least `percent` of the weight was applied.
    #[track_caller]
    pub fn assert_at_least(&self, percent: f64) {
        assert!(self.percent >= percent, "only {:.1}% was applied; missed: {:?}", self.percent, self.missed);
    }
}

/// Rebuilds at -O2 with `profile`. `compiler` is Clang, GCC or rustc, and `arguments` are its sources and flags.
pub fn rebuild(compiler: &str, profile: &Path, arguments: &[impl AsRef<OsStr>]) -> Applied {
    let work = tempfile::tempdir().unwrap();
    let mut command = Command::new(compiler);
    command.current_dir(&work).args(arguments).args(["-o", "rebuilt"]);
    let path = profile.display();
    if compiler.contains("clang") {
        command.args(["-O2", &format!("-fprofile-sample-use={path}"), "-Rpass-analysis=sample-profile"]);
        Applied::new(llvm_records(profile), run(&mut command), "Applied ", work)
    } else if compiler.contains("rustc") {
        command.args(["-O", &format!("-Zprofile-sample-use={path}"), "-Cremark=sample-profile-impl"]);
        Applied::new(llvm_records(profile), run(command.env("RUSTC_BOOTSTRAP", "1")), "Applied ", work)
    } else {
        run(command.args(["-O2", &format!("-fauto-profile={path}"), "-fdump-ipa-afdo-details"]));
        let files = std::fs::read_dir(&work).unwrap().map(|entry| entry.unwrap().path());
        let dumps = files.filter(|file| file.extension().is_some_and(|extension| extension == "afdo"));
        let dump: String = dumps.map(|file| std::fs::read_to_string(file).unwrap()).collect();
        // GCC 16 scales the counts of blocks, and shows each statement's count as it was read.
        let marker = if dump.contains("Looking up AFDO count") { "\n  count " } else { GCC_BLOCK };
        Applied::new(gcc_records(profile), dump, marker, work)
    }
}

/// An LLVM profile as text, by LLVM's own reader.
pub fn llvm_text(profile: &Path) -> String {
    run(Command::new("llvm-profdata-22").args(["merge", "--sample", "--text", "-o", "-"]).arg(profile))
}

pub fn llvm_records(profile: &Path) -> Vec<Record> {
    let (mut records, mut open) = (Vec::<Record>::new(), Vec::<usize>::new());
    for line in llvm_text(profile).lines().filter(|line| !line.trim_start().starts_with('!')) {
        let depth = line.len() - line.trim_start().len();
        open.truncate(depth);
        let rest =
            if depth == 0 { line.rsplit_once(':').unwrap().0 } else { line.split_once(": ").unwrap().1 };
        match rest.split(' ').next().unwrap().parse() {
            Ok(count) if depth > 0 => records[open[depth - 1]].counts.push(count),
            _ => {
                open.push(records.len());
                let name = rest.rsplit_once(':').unwrap().0.into();
                records.push(Record { name, inlined: depth > 0, counts: Vec::new() });
            }
        }
    }
    records
}

/// The records of a GCC profile. No packaged tool prints its versions 2 and 3.
pub fn gcc_records(profile: &Path) -> Vec<Record> {
    let bytes = std::fs::read(profile).unwrap();
    let mut input = Gcov { rest: &bytes[4..], version: 0, names: Vec::new(), records: Vec::new() };
    input.version = input.word();
    let newest = usize::from(input.version == 3);
    input.take(4 + newest * (4 + 6 * 8 + 16 * 20) + 8);
    for _ in 0..if newest == 1 { input.word() } else { 0 } {
        input.string();
    }
    for _ in 0..input.word() {
        let name = input.string();
        input.names.push(name);
        input.take(4 * newest);
    }
    input.take(8);
    for _ in 0..input.word() {
        input.take(8 + 8 * newest);
        input.record(false);
    }
    input.records
}

struct Gcov<'a> {
    rest: &'a [u8],
    version: usize,
    names: Vec<String>,
    records: Vec<Record>,
}

impl<'a> Gcov<'a> {
    fn take(&mut self, size: usize) -> &'a [u8] {
        self.rest.split_off(..size).unwrap()
    }

    fn word(&mut self) -> usize {
        u32::from_le_bytes(self.take(4).try_into().unwrap()) as usize
    }

    fn string(&mut self) -> String {
        let size = self.word() * if self.version == 1 { 4 } else { 1 };
        String::from_utf8_lossy(self.take(size)).trim_end_matches('\0').into()
    }

    fn record(&mut self, inlined: bool) {
        let [name, lines, calls] = [(); 3].map(|()| self.word());
        let counts = (0..lines).map(|_| {
            let [_, targets, low, high] = [(); 4].map(|()| self.word());
            self.take(20 * targets);
            (high as u64) << 32 | low as u64
        });
        let counts = counts.collect();
        self.records.push(Record { name: self.names[name].clone(), inlined, counts });
        for _ in 0..calls {
            self.word();
            self.record(true);
        }
    }
}
