//! The instructions of the functions that ran, each decoded once.

use std::ops::Range;

use crate::address::LinkAddress;
use crate::binary::decode::{Instruction, decode};
use crate::binary::elf::Elf;

/// A function, or one part of a split function.
#[derive(Debug)]
pub struct Extent {
    /// Its addresses.
    pub range: Range<LinkAddress>,
    /// In order. Empty if they could not be decoded, in which case nothing about them is checked.
    pub instructions: Vec<Instruction>,
}

impl Extent {
    /// The index of the instruction that starts at `address`.
    pub fn index(&self, address: LinkAddress) -> Option<usize> {
        self.instructions.binary_search_by_key(&address, |instruction| instruction.address).ok()
    }
}

/// Some functions of one binary. It lives for one export.
#[derive(Debug, Default)]
pub struct Code {
    /// Sorted and disjoint.
    extents: Vec<Extent>,
}

impl Code {
    /// Decodes `ranges`, which may repeat. Where two overlap, the earlier one is cut short.
    pub fn read(elf: &Elf, mut ranges: Vec<Range<LinkAddress>>) -> Self {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| (range.start, range.end));
        ranges.dedup_by_key(|range| range.start);
        for next in 1..ranges.len() {
            ranges[next - 1].end = ranges[next - 1].end.min(ranges[next].start);
        }
        let extent = |range: Range<LinkAddress>| Extent {
            instructions: decode(elf, range.clone()).unwrap_or_default(),
            range,
        };
        Self { extents: ranges.into_iter().map(extent).collect() }
    }

    /// Every extent, in the order of addresses.
    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// The extent that holds `address`.
    pub fn extent(&self, address: LinkAddress) -> Option<&Extent> {
        let index = self.extents.partition_point(|extent| extent.range.end <= address);
        self.extents.get(index).filter(|extent| extent.range.start <= address)
    }

    /// The instruction that has a byte at `address`.
    pub fn instruction_holding(&self, address: LinkAddress) -> Option<&Instruction> {
        let instructions = &self.extent(address)?.instructions;
        instructions.get(instructions.partition_point(|instruction| instruction.end() <= address))
    }

    /// The instruction that starts at `address`.
    pub fn instruction(&self, address: LinkAddress) -> Option<&Instruction> {
        let extent = self.extent(address)?;
        Some(&extent.instructions[extent.index(address)?])
    }
}

#[cfg(test)]
impl Code {
    /// One function of x86-64 code.
    pub(crate) fn of_bytes(start: LinkAddress, bytes: &[u8]) -> Self {
        use crate::binary::{decode::decode_bytes, elf::Machine};
        let instructions = decode_bytes(Machine::X86_64, bytes, start).unwrap();
        Self {
            extents: vec![Extent { range: start..LinkAddress(start.0 + bytes.len() as u64), instructions }],
        }
    }
}
