//! GCC's AutoFDO file, in its three versions. No release of GCC reads more than one of them.

use foldhash::HashMap;

use crate::profile::model::{Body, Location, Profile};
use crate::profile::summary::Summary;

const MAGIC: u32 = 0x6763_6461;
const SUMMARY: u32 = 0xa800_0000;
const NAMES: u32 = 0xaa00_0000;
const FUNCTIONS: u32 = 0xac00_0000;
const MODULES: u32 = 0xae00_0000;
const WORKING_SET: u32 = 0xaf00_0000;
/// The kind of histogram that holds call targets.
const INDIRECT_CALLS: u32 = 7;
const NO_FILE: u32 = u32::MAX;

/// The file's bytes, for the major `release` of GCC.
pub fn write(profile: &Profile, release: u32) -> Vec<u8> {
    let version = match release {
        ..=11 => 1,
        12..=15 => 2,
        16.. => 3,
    };
    // GCC takes index 0 for "no name", so it must stay unused.
    let names: Vec<_> = std::iter::once("").chain(profile.names()).collect();
    let mut out = Writer { bytes: Vec::new(), version, names: names.iter().copied().zip(0..).collect() };
    out.words([MAGIC, version, 0]);
    if version >= 3 {
        out.summary(&Summary::of(profile));
    }
    out.section(NAMES, |out| out.name_table(profile, &names));
    out.section(FUNCTIONS, |out| out.functions(profile));
    out.section(MODULES, |out| out.words([0]));
    // 128 buckets of three words, which no release reads, but `dump_gcov` expects.
    out.section(WORKING_SET, |out| out.words([0; 128 * 3]));
    out.bytes
}

struct Writer<'a> {
    bytes: Vec<u8>,
    version: u32,
    names: HashMap<&'a str, u32>,
}

impl Writer<'_> {
    fn summary(&mut self, summary: &Summary) {
        self.words([SUMMARY]);
        summary.figures.into_iter().for_each(|figure| self.count(figure));
        self.count(summary.cutoffs.len() as u64);
        for cutoff in summary.cutoffs {
            self.words([cutoff.share]);
            self.count(cutoff.least);
            self.count(cutoff.counts);
        }
    }

    fn name_table(&mut self, profile: &Profile, names: &[&str]) {
        let mut files: Vec<_> = profile.files.values().collect();
        files.sort_unstable();
        files.dedup();
        if self.version >= 3 {
            self.words([files.len() as u32]);
            files.iter().for_each(|file| self.string(file));
        }
        self.words([names.len() as u32]);
        for name in names {
            self.string(name);
            if self.version >= 3 {
                let file = profile.files.get(*name).and_then(|file| files.binary_search(&file).ok());
                self.words([file.map_or(NO_FILE, |index| index as u32)]);
            }
        }
    }

    fn functions(&mut self, profile: &Profile) {
        // `-fprofile-reorder-functions` lays functions out by rising timestamp. Rank them by heat.
        let mut by_heat: Vec<_> = profile.functions.iter().collect();
        by_heat.sort_by_key(|(_, function)| std::cmp::Reverse(function.body.total));
        self.words([by_heat.len() as u32]);
        for (rank, (context, function)) in (1..).zip(by_heat) {
            self.count(function.head);
            if self.version >= 3 {
                self.count(rank);
            }
            self.body(context.name(), &function.body);
        }
    }

    fn body(&mut self, name: &str, body: &Body) {
        let packed = |location: &Location| location.offset << 16 | location.discriminator & 0xffff;
        self.words([self.names[name], body.lines.len() as u32, body.inlined.len() as u32]);
        for (location, line) in &body.lines {
            self.words([packed(location), line.targets.len() as u32]);
            self.count(line.count);
            for (target, count) in &line.targets {
                self.words([INDIRECT_CALLS]);
                self.count(self.names[&**target].into());
                self.count(*count);
            }
        }
        for ((location, name), callee) in &body.inlined {
            self.words([packed(location)]);
            self.body(name, callee);
        }
    }

    /// A tag, the length in words of what `content` writes, and that content.
    fn section(&mut self, tag: u32, content: impl FnOnce(&mut Self)) {
        self.words([tag, 0]);
        let start = self.bytes.len();
        content(self);
        let words = (self.bytes.len() - start).div_ceil(4) as u32;
        self.bytes[start - 4..start].copy_from_slice(&words.to_le_bytes());
    }

    fn string(&mut self, text: &str) {
        let size = if self.version == 1 { (text.len() + 1).next_multiple_of(4) } else { text.len() + 1 };
        self.words([if self.version == 1 { size / 4 } else { size } as u32]);
        self.bytes.extend(text.bytes().chain(std::iter::repeat(0)).take(size));
    }

    fn words<const N: usize>(&mut self, words: [u32; N]) {
        self.bytes.extend(words.map(u32::to_le_bytes).as_flattened());
    }

    fn count(&mut self, count: u64) {
        self.bytes.extend(count.to_le_bytes());
    }
}
