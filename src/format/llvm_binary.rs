//! LLVM's extensible binary format for sample profiles: a table of sections, then their data.

use foldhash::HashMap;

use crate::profile::model::{Body, Context, Location, Profile};
use crate::profile::summary::Summary;

const MAGIC: u64 = 0x5350_524f_4634_3204;
const VERSION: u64 = 103;

// Section types, each followed by its own flags.
const SUMMARY: u64 = 1;
const CONTEXT_SENSITIVE: u64 = 1 << 33;
const FLOW_SENSITIVE: u64 = 1 << 34;
const PREINLINED: u64 = 1 << 36;
const NAMES: u64 = 2;
const UNIQUE_SUFFIXES: u64 = 1 << 34;
const OFFSETS: u64 = 4;
const ORDERED: u64 = 1 << 32;
const METADATA: u64 = 5;
const CHECKSUMS: u64 = 1 << 32;
const ATTRIBUTES: u64 = 1 << 33;
const CONTEXTS: u64 = 6;
const RECORDS: u64 = 32;

/// The file's bytes.
pub fn write(profile: &Profile) -> Vec<u8> {
    let names = profile.names();
    let writer = Writer { profile, names: names.iter().copied().zip(0..).collect() };
    let flag = |set: bool, bit: u64| if set { bit } else { 0 };
    let kind = flag(profile.context_sensitive, CONTEXT_SENSITIVE)
        | flag(profile.flow_sensitive, FLOW_SENSITIVE)
        | flag(profile.preinlined, PREINLINED);
    let unique = names.iter().any(|name| name.contains(".__uniq."));
    let described = flag(profile.probe_based, CHECKSUMS) | flag(writer.has_attributes(), ATTRIBUTES);
    let (offsets, records) = writer.records();
    // Clang reads them in this order, and silently loads nothing unless offsets precede records.
    let sections = [
        (SUMMARY, kind, summary(profile)),
        (NAMES, flag(unique, UNIQUE_SUFFIXES), name_table(&names)),
        (CONTEXTS, 0, writer.contexts()),
        (OFFSETS, flag(profile.context_sensitive, ORDERED), offsets),
        (RECORDS, 0, records),
        (METADATA, described, if described == 0 { Bytes::default() } else { writer.metadata() }),
    ];

    let mut file = Bytes::default();
    file.numbers([MAGIC, VERSION]);
    file.0.extend((sections.len() as u64).to_le_bytes());
    let mut offset = (file.0.len() + sections.len() * 32) as u64;
    for (kind, flags, data) in &sections {
        let size = data.0.len() as u64;
        file.0.extend([*kind, *flags, offset, size].map(u64::to_le_bytes).as_flattened());
        offset += size;
    }
    sections.iter().for_each(|(_, _, data)| file.0.extend(&data.0));
    file.0
}

fn summary(profile: &Profile) -> Bytes {
    let summary = Summary::of(profile);
    let mut out = Bytes::default();
    out.numbers(summary.figures);
    out.length(summary.cutoffs.len());
    for cutoff in summary.cutoffs {
        out.numbers([cutoff.share.into(), cutoff.least, cutoff.counts]);
    }
    out
}

fn name_table(names: &[&str]) -> Bytes {
    let mut out = Bytes::default();
    out.length(names.len());
    for name in names {
        out.0.extend(name.as_bytes());
        out.0.push(0);
    }
    out
}

struct Writer<'a> {
    profile: &'a Profile,
    names: HashMap<&'a str, u64>,
}

impl Writer<'_> {
    fn has_attributes(&self) -> bool {
        self.profile.context_sensitive || self.profile.preinlined
    }

    /// What stands for the top-level record at `position`: an index of a context, or of a name.
    fn key(&self, position: u64, context: &Context) -> u64 {
        if self.profile.context_sensitive { position } else { self.names[&**context.name()] }
    }

    fn contexts(&self) -> Bytes {
        let mut out = Bytes::default();
        if self.profile.context_sensitive {
            out.length(self.profile.functions.len());
            for context in self.profile.functions.keys() {
                out.length(context.frames().len());
                for (name, location) in context.frames() {
                    out.number(self.names[&**name]);
                    out.location(*location);
                }
            }
        }
        out
    }

    /// The table of offsets, and the records that it points into.
    fn records(&self) -> (Bytes, Bytes) {
        let (mut offsets, mut records) = (Bytes::default(), Bytes::default());
        offsets.length(self.profile.functions.len());
        for (position, (context, function)) in (0..).zip(&self.profile.functions) {
            let key = self.key(position, context);
            offsets.numbers([key, records.0.len() as u64]);
            records.number(function.head);
            self.body(&mut records, key, &function.body);
        }
        (offsets, records)
    }

    fn body(&self, out: &mut Bytes, key: u64, body: &Body) {
        out.numbers([key, body.total]);
        out.length(body.lines.len());
        for (location, line) in &body.lines {
            out.location(*location);
            out.number(line.count);
            out.length(line.targets.len());
            for (name, count) in &line.targets {
                out.numbers([self.names[&**name], *count]);
            }
        }
        self.callees(out, body, Self::body);
    }

    fn metadata(&self) -> Bytes {
        let mut out = Bytes::default();
        for (position, (context, function)) in (0..).zip(&self.profile.functions) {
            self.describe(&mut out, self.key(position, context), &function.body);
        }
        out
    }

    fn describe(&self, out: &mut Bytes, key: u64, body: &Body) {
        out.number(key);
        if self.profile.probe_based {
            out.number(body.checksum);
        }
        if self.has_attributes() {
            out.number(body.attributes.into());
        }
        if !self.profile.context_sensitive {
            self.callees(out, body, Self::describe);
        }
    }

    fn callees(&self, out: &mut Bytes, body: &Body, write: fn(&Self, &mut Bytes, u64, &Body)) {
        out.length(body.inlined.len());
        for ((location, name), callee) in &body.inlined {
            out.location(*location);
            write(self, out, self.names[&**name], callee);
        }
    }
}

/// A section's data. Its numbers are ULEB128.
#[derive(Default)]
struct Bytes(Vec<u8>);

impl Bytes {
    fn number(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    fn numbers(&mut self, values: impl IntoIterator<Item = u64>) {
        values.into_iter().for_each(|value| self.number(value));
    }

    fn length(&mut self, length: usize) {
        self.number(length as u64);
    }

    fn location(&mut self, location: Location) {
        self.numbers([location.offset.into(), location.discriminator.into()]);
    }
}
