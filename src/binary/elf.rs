//! An ELF file's headers, and reads of its bytes.
//!
//! The file is read, never mapped: a library that is truncated in place would kill us with SIGBUS.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Context, bail, ensure};
use md5::{Digest, Md5};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{Endianness, FileKind, elf};

use super::header_reader::HeaderReader;
use super::identity::BuildId;
use crate::address::{FileOffset, LinkAddress};

/// The instruction set of a binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    /// 64-bit x86.
    X86_64,
    /// 32-bit x86.
    X86,
    /// 64-bit Arm.
    Aarch64,
    /// One whose instructions we cannot decode.
    Other,
}

/// A loadable segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where it starts in the file.
    pub offset: u64,
    /// Where it starts in the link-time layout.
    pub address: LinkAddress,
    /// Its size in the file.
    pub size: u64,
    /// Whether it holds code.
    pub executable: bool,
}

impl Segment {
    /// The link-time address of `offset`, if it lies in this segment.
    pub fn link_address(&self, offset: FileOffset) -> Option<LinkAddress> {
        let within = u64::from(offset.inside()?.0).checked_sub(self.offset)?;
        (within < self.size).then(|| LinkAddress(self.address.0.wrapping_add(within)))
    }
}

/// An open ELF file.
#[derive(Debug)]
pub struct Elf {
    /// The file. Read it by position only, since threads share it.
    pub file: File,
    /// Its instruction set.
    pub machine: Machine,
    /// Its build id, if the linker wrote one.
    pub build_id: Option<BuildId>,
    /// Its loadable segments, in the order of their addresses.
    pub segments: Vec<Segment>,
}

impl Elf {
    /// Reads the headers of `file`.
    pub fn read(file: File) -> anyhow::Result<Self> {
        let data = HeaderReader::new(&file);
        let (machine, build_id, segments) = match FileKind::parse(&data) {
            Ok(FileKind::Elf64) => headers::<elf::FileHeader64<Endianness>>(&data),
            Ok(FileKind::Elf32) => headers::<elf::FileHeader32<Endianness>>(&data),
            _ => bail!("it is not an ELF file"),
        }
        .context("its ELF headers are damaged")?;
        Ok(Self { file, machine, build_id, segments })
    }

    /// The segments that hold code.
    pub fn text(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.executable)
    }

    /// The link-time address of the code at `offset`, if code lies there.
    pub fn link_address(&self, offset: FileOffset) -> Option<LinkAddress> {
        self.text().find_map(|segment| segment.link_address(offset))
    }

    /// The file offset of whatever the file holds for `address`.
    pub fn file_offset(&self, address: LinkAddress) -> Option<FileOffset> {
        self.segments.iter().find_map(|segment| {
            let within = address.0.checked_sub(segment.address.0).filter(|&within| within < segment.size)?;
            segment.offset.checked_add(within)?.try_into().ok().map(FileOffset)
        })
    }

    /// Reads `length` bytes at `offset`. A length that damaged headers made up allocates nothing.
    pub fn bytes(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        if offset.saturating_add(length) > self.file.metadata()?.len() {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the file is shorter than its headers say",
            ));
        }
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    /// The MD5 of all executable segments.
    pub fn code_digest(&self) -> anyhow::Result<[u8; 16]> {
        const STEP: u64 = 256 << 10;
        let size = self.text().map(|text| text.size).fold(0, u64::saturating_add);
        let room = self.file.metadata()?.len().min(u32::MAX.into());
        ensure!(size <= room, "its headers claim more code than the file holds, or over 4 GiB");
        let mut digest = Md5::new();
        for text in self.text() {
            for done in (0..text.size).step_by(STEP as usize) {
                digest.update(self.bytes(text.offset.saturating_add(done), STEP.min(text.size - done))?);
            }
        }
        Ok(digest.finalize().into())
    }
}

fn headers<H: FileHeader<Endian = Endianness>>(
    data: &HeaderReader,
) -> object::Result<(Machine, Option<BuildId>, Vec<Segment>)> {
    let header = H::parse(data)?;
    let endian = header.endian()?;
    let machine = match header.e_machine(endian) {
        elf::EM_X86_64 => Machine::X86_64,
        elf::EM_386 => Machine::X86,
        elf::EM_AARCH64 => Machine::Aarch64,
        _ => Machine::Other,
    };
    let programs = header.program_headers(endian, data)?;
    let segments =
        programs.iter().filter(|program| program.p_type(endian) == elf::PT_LOAD).map(|program| Segment {
            offset: program.p_offset(endian).into(),
            address: LinkAddress(program.p_vaddr(endian).into()),
            size: program.p_filesz(endian).into(),
            executable: program.p_flags(endian).contains(elf::PF_X),
        });
    // Debug files keep the note's section but not always its segment; sstrip does the reverse.
    let sections = header.section_headers(endian, data).unwrap_or_default();
    let in_sections = sections.iter().filter_map(|section| section.notes(endian, data).ok()?);
    let in_segments = programs.iter().filter_map(|program| program.notes(endian, data).ok()?);
    let build_id = in_sections
        .chain(in_segments)
        .flat_map(|notes| notes.map_while(Result::ok))
        .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID)
        .filter(|note| (1..=BuildId::MAX_BYTES).contains(&note.desc().len()))
        .map(|note| BuildId(note.desc().into()));
    Ok((machine, build_id, segments.collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOAD: u64 = 1;
    const NOTE: u64 = 4;
    const CONTENT_AT: u64 = 4096;

    /// A sparse file of 128 MiB with `content`. Each of its executable segments starts there, and has a type and a size.
    fn sparse(segments: &[(u64, u64)], content: &[u8]) -> Elf {
        let identity = u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0");
        let header =
            [identity, 0, 3 | 62 << 16 | 1 << 32, 0, 64, 0, 64 << 32 | 56 << 48, segments.len() as u64];
        let programs =
            segments.iter().flat_map(|&(kind, size)| [kind | 5 << 32, CONTENT_AT, 0, 0, size, size, 4]);
        let file = tempfile::tempfile().unwrap();
        file.set_len(128 << 20).unwrap();
        file.write_all_at(&Vec::from_iter(header.into_iter().chain(programs).flat_map(u64::to_le_bytes)), 0)
            .unwrap();
        file.write_all_at(content, CONTENT_AT).unwrap();
        Elf::read(file).unwrap()
    }

    #[test]
    fn notes_that_claim_a_huge_size_are_not_read() {
        let note = b"\x04\0\0\0\x04\0\0\0\x03\0\0\0GNU\0\xde\xad\xbe\xef";
        assert_eq!(sparse(&[(NOTE, 64 << 20)], note).build_id, None);
        assert_eq!(sparse(&[(NOTE, 64 << 20), (NOTE, 20)], note).build_id.unwrap().to_string(), "deadbeef");
    }

    #[test]
    fn the_digest_is_of_all_code_unless_that_is_more_than_the_file() {
        let code = Vec::from_iter((0..300_000u32).map(|at| (at % 251) as u8));
        let digest = sparse(&[(LOAD, 300_000), (LOAD, 7)], &code).code_digest().unwrap();
        assert_eq!(digest[..], Md5::digest([&code[..], &code[..7]].concat())[..]);
        assert!(sparse(&[(LOAD, 100 << 20); 2], &code).code_digest().is_err());
    }

    #[test]
    fn a_function_of_a_made_up_size_is_not_decoded() {
        let elf = sparse(&[(LOAD, 100 << 20)], &[]);
        let decode = |size| crate::binary::decode::decode(&elf, LinkAddress(0)..LinkAddress(size));
        assert!(decode(64).is_ok() && decode(9 << 20).is_err());
    }
}
