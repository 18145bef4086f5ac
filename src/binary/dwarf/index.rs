//! Which unit describes an address.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use gimli::{LittleEndian, SectionId};

use super::file::DwarfFile;
use super::unit::Unit;
use crate::binary::sections::Sections;

/// Where a binary's compiled code lies.
pub struct CodeSpan {
    span: Range<u64>,
    /// The linker's own stubs, which no unit describes.
    stubs: Vec<Range<u64>>,
}

impl CodeSpan {
    pub fn of(sections: &Sections) -> Self {
        let ranges = || sections.code().map(|(name, range)| (name, range.start.0..range.end.0));
        let start = ranges().map(|(_, range)| range.start).min().unwrap_or(0);
        let end = ranges().map(|(_, range)| range.end).max().unwrap_or(0);
        let stubs = ranges().filter(|(name, _)| name.starts_with(b".plt")).take(8);
        Self { span: start..end, stubs: stubs.map(|(_, range)| range).collect() }
    }

    /// Whether `range` is real. Linkers leave the entries of code that they discard, and move them to
    /// address 0 or -1, from where a long function can reach into real code.
    pub fn holds(&self, range: &Range<u64>) -> bool {
        self.span.start <= range.start && range.start < range.end && range.end <= self.span.end
    }

    /// Whether a unit may describe `address`.
    pub fn is_compiled(&self, address: u64) -> bool {
        self.span.contains(&address) && !self.stubs.iter().any(|stubs| stubs.contains(&address))
    }
}

/// The code of each unit. It holds one item for each range that the file lists.
pub struct Index {
    /// With the offset of the unit. Of units that claim the same code, such as an inline function's,
    /// the first is the one whose copy the linker kept.
    ranges: Vec<(Range<u64>, u64)>,
    /// Whether units that `.debug_aranges` leaves out have been added.
    complete: bool,
}

impl Index {
    /// Reads `.debug_aranges`, as far as it is there and whole.
    pub fn read(file: &DwarfFile, code: &CodeSpan) -> Self {
        let mut ranges = Vec::new();
        let bytes = file.section(SectionId::DebugAranges).whole().unwrap_or_default();
        let mut headers = gimli::DebugAranges::new(bytes, LittleEndian).headers();
        while let Ok(Some(header)) = headers.next() {
            let entries =
                header.entries().map_while(Result::ok).map(|entry| entry.range().begin..entry.range().end);
            let unit = header.debug_info_offset().0 as u64;
            ranges.extend(entries.filter(|range| code.holds(range)).map(|range| (range, unit)));
        }
        ranges.sort_by_key(|&(_, unit)| unit);
        Self { ranges, complete: false }
    }

    /// Moves the addresses of `wanted` that some unit describes into a set for that unit.
    pub fn assign(
        &mut self,
        file: &DwarfFile,
        code: &CodeSpan,
        wanted: &mut BTreeSet<u64>,
        faults: &mut Vec<anyhow::Error>,
    ) -> BTreeMap<u64, BTreeSet<u64>> {
        let mut units: BTreeMap<u64, BTreeSet<u64>> = BTreeMap::new();
        let mut assign = |ranges: &[(Range<u64>, u64)], wanted: &mut _| {
            for (range, unit) in ranges {
                take_within(wanted, range)
                    .for_each(|address| _ = units.entry(*unit).or_default().insert(address));
            }
        };
        assign(&self.ranges, wanted);
        if !wanted.is_empty() && !self.complete {
            let known = self.ranges.len();
            let fault = self.add_unlisted(file, code);
            self.complete = fault.is_none();
            faults.extend(fault);
            assign(&self.ranges[known..], wanted);
        }
        units
    }

    /// Asks each unit that is not listed yet, since Clang writes no `.debug_aranges`. Returns the first fault.
    fn add_unlisted(&mut self, file: &DwarfFile, code: &CodeSpan) -> Option<anyhow::Error> {
        let listed: BTreeSet<u64> = self.ranges.iter().map(|&(_, unit)| unit).collect();
        let (mut ranges, mut fault) = (Vec::new(), None);
        for start in file.units() {
            let added = start.and_then(|start| {
                if !listed.contains(&start) {
                    let unit = Unit::open(file, start, None)?;
                    unit.ranges(unit.root.attrs(), &mut ranges)?;
                    self.ranges.extend(
                        ranges.drain(..).filter(|range| code.holds(range)).map(|range| (range, start)),
                    );
                }
                Ok(())
            });
            fault = fault.or(added.err());
        }
        fault
    }
}

/// Takes the addresses in `range` out of `addresses`, as the result is iterated.
pub fn take_within(addresses: &mut BTreeSet<u64>, range: &Range<u64>) -> impl Iterator<Item = u64> {
    std::iter::from_fn(|| {
        let first = *addresses.range(range.clone()).next()?;
        addresses.take(&first)
    })
}
