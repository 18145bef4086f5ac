//! Rebuilds a program with a profile, and reads the profile's records to compare them with the compiler's output.
//!
//! A compiler accepts a profile that matches nothing without a word, so nothing less proves a profile right.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use super::applied::Applied;
use super::run;
use super::sightings::Sightings;

/// Makes rustc show the counts that it applies. The first flag covers each codegen unit, and the second the
/// stage that links them, where the remarks of several threads would be mixed up.
pub const RUSTC_REMARKS: [&str; 4] = [
    "-Cremark=sample-profile-impl",
    "-Cllvm-args=-pass-remarks-analysis=sample-profile-impl",
    "-Zunstable-options",
    "--jobs-backend=1",
];

/// The offset of a line from the start of its function, and a discriminator.
pub type Location = (u16, u32);

/// The counts of a function's own lines, or of those of one inlined copy.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub name: String,
    pub inlined: bool,
    /// The functions that lead to it, outermost first, each with the place of its call.
    pub callers: Vec<(String, Location)>,
    pub counts: Vec<u64>,
    /// The place of each count.
    locations: Vec<Location>,
}

impl Record {
    pub fn lines(&self) -> impl Iterator<Item = (Location, u64)> {
        self.locations.iter().copied().zip(self.counts.iter().copied())
    }

    /// Keeps the largest count of each line, as a file for GCC 11 or 12 does.
    pub fn drop_discriminators(&mut self) {
        let mut lines = BTreeMap::<_, u64>::new();
        for ((offset, _), count) in self.lines() {
            lines.entry((offset, 0)).and_modify(|largest| *largest = count.max(*largest)).or_insert(count);
        }
        (self.locations, self.counts) = lines.into_iter().unzip();
    }

    /// The name of the function that held its code.
    pub fn outermost(&self) -> &str {
        self.callers.first().map_or(&self.name, |(name, _)| name)
    }

    /// An empty record of a function that it has inlined.
    fn callee(&self, call: Location, name: &str) -> Self {
        let callers = [&self.callers[..], &[(self.name.clone(), call)]].concat();
        Self { name: name.into(), inlined: true, callers, ..Self::default() }
    }
}

/// Rebuilds at -O2 with `profile`, which must still lie beside its summary. `compiler` is Clang, GCC or rustc,
/// and `arguments` are its sources and flags.
pub fn rebuild(compiler: &str, profile: &Path, arguments: &[impl AsRef<OsStr>]) -> Applied {
    let work = tempfile::tempdir().unwrap();
    let mut command = Command::new(compiler);
    command.current_dir(&work).args(arguments).args(["-o", "rebuilt"]);
    let path = profile.display();
    if compiler.contains("clang") {
        command.args(["-O2", &format!("-fprofile-sample-use={path}"), "-Rpass-analysis=sample-profile"]);
    } else if compiler.contains("rustc") {
        command.args(["-O", &format!("-Cprofile-sample-use={path}")]).args(RUSTC_REMARKS);
        command.env("RUSTC_BOOTSTRAP", "1");
    } else {
        command.args(["-O2", &format!("-fauto-profile={path}")]);
        run(command.args(["-fdump-ipa-afdo-details-lineno", "-fdump-tree-release_ssa"]));
        let [dump, earlier] = [".afdo", ".release_ssa"].map(|pass| {
            let files = std::fs::read_dir(&work).unwrap().map(|entry| entry.unwrap().path());
            let dumps = files.filter(|file| file.to_string_lossy().ends_with(pass));
            dumps.map(|file| std::fs::read_to_string(file).unwrap()).collect::<String>()
        });
        let sightings = if dump.contains("Looking up AFDO count") {
            Sightings::in_gcc_lookups(&dump, &earlier, profile)
        } else {
            Sightings::in_gcc_blocks(&dump, &earlier, profile)
        };
        return Applied::new(gcc_records(profile), sightings, dump, work);
    }
    applied_by_llvm(profile, run(&mut command), work)
}

/// What the `remarks` of a build in `folder` show of `profile`.
pub fn applied_by_llvm(profile: &Path, remarks: String, folder: tempfile::TempDir) -> Applied {
    Applied::new(llvm_records(profile), Sightings::in_llvm_remarks(&remarks, profile), remarks, folder)
}

/// An LLVM profile as text, by LLVM's own reader.
pub fn llvm_text(profile: &Path) -> String {
    run(Command::new("llvm-profdata-22").args(["merge", "--sample", "--text", "-o", "-"]).arg(profile))
}

pub fn llvm_records(profile: &Path) -> Vec<Record> {
    text_records(&llvm_text(profile))
}

/// The records of a profile in LLVM's text format.
pub fn text_records(text: &str) -> Vec<Record> {
    let location = |text: &str| {
        let (offset, discriminator) = text.split_once('.').unwrap_or((text, "0"));
        (offset.parse::<i32>().unwrap() as u16, discriminator.parse().unwrap())
    };
    let (mut records, mut open) = (Vec::<Record>::new(), Vec::<usize>::new());
    for line in text.lines().filter(|line| !line.trim_start().starts_with('!')) {
        open.truncate(line.len() - line.trim_start().len());
        let record = if let Some(&caller) = open.last() {
            let (at, rest) = line.trim_start().split_once(": ").unwrap();
            if let Ok(count) = rest.split(' ').next().unwrap().parse() {
                records[caller].counts.push(count);
                records[caller].locations.push(location(at));
                continue;
            }
            records[caller].callee(location(at), rest.rsplit_once(':').unwrap().0)
        } else {
            let context = line.rsplitn(3, ':').last().unwrap().trim_matches(['[', ']']);
            let mut frames: Vec<_> = context.split(" @ ").collect();
            let name = frames.pop().unwrap().into();
            let calls = frames.iter().map(|frame| frame.rsplit_once(':').unwrap());
            let callers = calls.map(|(name, at)| (name.into(), location(at))).collect();
            Record { name, callers, ..Record::default() }
        };
        open.push(records.len());
        records.push(record);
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
        input.record(Record::default());
    }
    input.records
}

/// Takes out the common factor by which a file for GCC 16 lets a count of one stand for zero.
pub fn unscaled(mut records: Vec<Record>) -> Vec<Record> {
    fn common(a: u64, b: u64) -> u64 {
        if b == 0 { a } else { common(b, a % b) }
    }
    let counts = records.iter().flat_map(|record| &record.counts);
    let factor = counts.copied().filter(|count| *count > 1).reduce(common).unwrap_or(1);
    records.iter_mut().flat_map(|record| &mut record.counts).for_each(|count| *count /= factor);
    records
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

    fn location(&mut self) -> Location {
        let packed = self.word();
        ((packed >> 16) as u16, packed as u32 & 0xffff)
    }

    /// Fills in `record`, which has only its callers.
    fn record(&mut self, mut record: Record) {
        let [name, lines, calls] = [(); 3].map(|()| self.word());
        record.name.clone_from(&self.names[name]);
        for _ in 0..lines {
            record.locations.push(self.location());
            let [targets, low, high] = [(); 3].map(|()| self.word());
            self.take(20 * targets);
            record.counts.push((high as u64) << 32 | low as u64);
        }
        self.records.push(record.clone());
        for _ in 0..calls {
            let call = self.location();
            self.record(record.callee(call, ""));
        }
    }
}
