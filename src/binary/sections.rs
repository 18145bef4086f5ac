//! The named sections of an ELF file. No size that the file claims is believed without a limit.

use std::ops::Range;

use anyhow::{Context, bail, ensure};
use object::read::elf::{FileHeader, SectionHeader};
use object::{Endianness, FileKind, elf};

use super::elf::Elf;
use super::header_reader::HeaderReader;
use super::inflate::{Codec, Inflater};
use crate::address::LinkAddress;

/// The most that is read into memory in one piece.
pub(super) const MAX_READ_BYTES: u64 = 1 << 30;

/// A section's contents.
#[derive(Debug)]
pub struct Section {
    /// Where it is loaded; zero if it is not.
    pub address: LinkAddress,
    /// Its bytes, decompressed.
    pub bytes: Vec<u8>,
}

/// Reads the section called `name`, if the file holds its bytes.
pub fn read(elf: &Elf, name: &str) -> anyhow::Result<Option<Section>> {
    Sections::of(elf)?.read(elf, name)
}

/// Where a section lies.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    name: u32,
    pub kind: elf::SectionType,
    flags: elf::SectionFlags,
    address: u64,
    pub offset: u64,
    pub size: u64,
    pub link: u32,
}

impl Header {
    pub fn is_code(&self) -> bool {
        self.flags.contains(elf::SHF_EXECINSTR)
    }
}

/// A file's table of sections, for callers that want more than one.
#[derive(Debug)]
pub struct Sections {
    pub(super) headers: Vec<Header>,
    names: Vec<u8>,
    /// Whether the file is of the 64-bit class.
    pub(super) wide: bool,
}

impl Sections {
    /// Reads the table. A file that has lost it has no sections.
    pub fn of(elf: &Elf) -> anyhow::Result<Self> {
        let data = HeaderReader::new(&elf.file);
        let wide = matches!(FileKind::parse(&data), Ok(FileKind::Elf64));
        let parse = if wide { table::<elf::FileHeader64<_>> } else { table::<elf::FileHeader32<_>> };
        let (headers, names) = parse(&data).context("its table of sections cannot be read")?;
        let mut sections = Self { headers, names: Vec::new(), wide };
        if let Some(names) = sections.headers.get(names) {
            sections.names = sections.contents(elf, names)?;
        }
        Ok(sections)
    }

    /// Whether the file holds bytes for `name`. A debug file lists sections that it does not hold.
    pub fn has(&self, name: &str) -> bool {
        self.named(name).next().is_some()
    }

    /// Reads the section called `name`, if the file holds its bytes.
    pub fn read(&self, elf: &Elf, name: &str) -> anyhow::Result<Option<Section>> {
        let Some(header) = self.named(name).next() else { return Ok(None) };
        let bytes = self.contents(elf, header).with_context(|| format!("cannot read its section {name}"))?;
        Ok(Some(Section { address: LinkAddress(header.address), bytes }))
    }

    /// The bytes of a section that the loader reads as they are, unless there are more than `limit`.
    pub fn read_plain(&self, elf: &Elf, name: &str, limit: u64) -> Option<Vec<u8>> {
        let header = self.named(name).next().filter(|header| header.size <= limit)?;
        elf.bytes(header.offset, header.size).ok()
    }

    /// The name and the addresses of each section of code.
    pub fn code(&self) -> impl Iterator<Item = (&[u8], Range<LinkAddress>)> {
        self.headers.iter().filter(|header| header.is_code()).map(|header| {
            let end = header.address.saturating_add(header.size);
            (self.name(header), LinkAddress(header.address)..LinkAddress(end))
        })
    }

    /// The sections called `name` that have bytes. `.zdebug_x` is the old name of a compressed `.debug_x`.
    pub(super) fn named(&self, name: &str) -> impl Iterator<Item = &Header> {
        let debug_suffix = name.strip_prefix(".debug").map(str::as_bytes);
        self.headers.iter().filter(move |header| {
            let found = self.name(header);
            (header.kind != elf::SHT_NOBITS && header.size > 0)
                && (found == name.as_bytes()
                    || debug_suffix.is_some() && found.strip_prefix(b".zdebug") == debug_suffix)
        })
    }

    fn name(&self, header: &Header) -> &[u8] {
        // The names that we look for are short, and a table with no terminator must not be slow.
        let rest = self.names.get(header.name as usize..).unwrap_or_default();
        until_nul(&rest[..rest.len().min(64)])
    }

    /// All of a section's bytes.
    pub(super) fn contents(&self, elf: &Elf, header: &Header) -> anyhow::Result<Vec<u8>> {
        let inflater = self.inflater(elf, header)?;
        let size = inflater.as_ref().map_or(header.size, |inflater| inflater.size);
        ensure!(size <= MAX_READ_BYTES, "it claims {size} bytes, over the limit of {MAX_READ_BYTES}");
        let Some(mut inflater) = inflater else { return Ok(elf.bytes(header.offset, size)?) };
        let mut bytes = vec![0; size as usize];
        inflater.fill(elf, &mut bytes)?;
        Ok(bytes)
    }

    /// A decompressor for the section, if it is compressed.
    pub(super) fn inflater(&self, elf: &Elf, header: &Header) -> anyhow::Result<Option<Inflater>> {
        let (codec, skip, size) = if header.flags.contains(elf::SHF_COMPRESSED) {
            // Type, size and alignment, each in a word of the file's class.
            let word = if self.wide { 8 } else { 4 };
            let prefix = elf.bytes(header.offset, 3 * word as u64)?;
            let codec = match elf::CompressionType(little_endian(&prefix[..4]) as u32) {
                elf::ELFCOMPRESS_ZLIB => Codec::zlib(),
                elf::ELFCOMPRESS_ZSTD => Codec::zstd(),
                _ => bail!("it is compressed with neither zlib nor zstd"),
            };
            (codec, prefix.len() as u64, little_endian(&prefix[word..2 * word]))
        } else if self.name(header).starts_with(b".zdebug") {
            // "ZLIB", then the size in big-endian order.
            (Codec::zlib(), 12, little_endian(&elf.bytes(header.offset, 12)?[4..]).swap_bytes())
        } else {
            return Ok(None);
        };
        Inflater::new(codec, header.offset + skip..header.offset.saturating_add(header.size), size).map(Some)
    }
}

/// The bytes before the first zero, or all of them.
pub(super) fn until_nul(bytes: &[u8]) -> &[u8] {
    std::ffi::CStr::from_bytes_until_nul(bytes).map_or(bytes, std::ffi::CStr::to_bytes)
}

/// The number that up to eight bytes spell.
pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// The section headers, and the index of the one that holds their names.
fn table<H: FileHeader<Endian = Endianness>>(data: &HeaderReader) -> anyhow::Result<(Vec<Header>, usize)> {
    let file = H::parse(data)?;
    let endian = file.endian()?;
    ensure!(endian == Endianness::Little, "it is big-endian, which is not supported");
    let headers = file.section_headers(endian, data)?.iter().map(|section| Header {
        name: section.sh_name(endian),
        kind: section.sh_type(endian),
        flags: section.sh_flags(endian),
        address: section.sh_addr(endian).into(),
        offset: section.sh_offset(endian).into(),
        size: section.sh_size(endian).into(),
        link: section.sh_link(endian),
    });
    Ok((headers.collect(), file.shstrndx(endian, data).map_or(usize::MAX, |index| index as usize)))
}
