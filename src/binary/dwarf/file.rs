//! The DWARF sections of one file, and the tables that its units share.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};
use gimli::{Abbreviations, EndianSlice, LittleEndian, Reader, SectionId};
use lru::LruCache;

use super::stored::Stored;
use crate::binary::Binary;
use crate::binary::sections::Sections;

/// Borrowed bytes, for the loops that pass over a whole unit.
pub type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// Owned bytes, for what is kept after it is parsed.
pub type Shared = gimli::EndianArcSlice<LittleEndian>;

/// A line program's header, which lists the source files.
pub type FileTable = gimli::LineProgramHeader<Shared>;

/// The sections that we read. Locations, types and macros play no part in a profile.
const USED: [SectionId; 11] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugCuIndex,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// A view of one file's DWARF. What it loads is freed with it, so each batch of work takes its own.
pub struct DwarfFile {
    sections: [Stored; USED.len()],
    /// The file that `dwz -m` moved shared entries and strings to.
    pub supplement: Option<Box<DwarfFile>>,
    /// The offsets of the first so many units, then the offset after them. Shared between views.
    starts: Arc<Mutex<Vec<u64>>>,
    abbreviations: Recent<Abbreviations>,
    pub file_tables: Recent<FileTable>,
}

impl DwarfFile {
    /// The DWARF of a binary, a debug file or a supplement.
    pub fn open(file: &Arc<Binary>) -> anyhow::Result<Self> {
        Self::load(file, |id| Some(id.name()))
    }

    /// The DWARF of a `.dwo` or `.dwp` file.
    pub fn open_split(file: &Arc<Binary>) -> anyhow::Result<Self> {
        Self::load(file, SectionId::dwo_name)
    }

    fn load(file: &Arc<Binary>, name: impl Fn(SectionId) -> Option<&'static str>) -> anyhow::Result<Self> {
        let table = Sections::of(&file.elf)?;
        let mut sections: [Stored; USED.len()] = Default::default();
        for (section, name) in sections.iter_mut().zip(USED.map(name)) {
            // In a `.dwo` file GCC gives each type unit a section of the same name, before the real one.
            if let Some((name, header)) = name.and_then(|name| Some((name, table.named(name).last()?))) {
                *section = Stored::open(file, &table, header).with_context(|| format!("section {name}"))?;
            }
        }
        Ok(Self::of(sections))
    }

    fn of(sections: [Stored; USED.len()]) -> Self {
        let (abbreviations, file_tables) = (Recent::new(), Recent::new());
        Self { sections, supplement: None, starts: Arc::new(Mutex::new(vec![0])), abbreviations, file_tables }
    }

    /// A new view of the same file.
    pub fn view(&self) -> Self {
        let supplement = self.supplement.as_ref().map(|file| Box::new(file.view()));
        Self { supplement, starts: self.starts.clone(), ..self.part(|_| None) }
    }

    /// A view of one unit's share of a package. `share` gives its offset and size in a section.
    pub fn part(&self, share: impl Fn(SectionId) -> Option<(u64, u64)>) -> Self {
        Self::of(USED.map(|id| {
            let (offset, size) = share(id).unwrap_or((0, u64::MAX));
            self.section(id).part(offset, size)
        }))
    }

    pub fn section(&self, id: SectionId) -> &Stored {
        &self.sections[USED.iter().position(|&used| used == id).expect("the section is listed as used")]
    }

    /// The offset of each unit. A length that cannot be read ends the list with an error.
    pub fn units(&self) -> impl Iterator<Item = anyhow::Result<u64>> {
        let size = self.section(SectionId::DebugInfo).size();
        let next = |start: &anyhow::Result<u64>| Some(self.unit_end(*start.as_ref().ok()?));
        std::iter::successors(Some(Ok(0)), next)
            .take_while(move |start| !matches!(start, Ok(end) if *end == size))
    }

    /// The offset of the unit that the entry at `offset` belongs to.
    pub fn unit_containing(&self, offset: u64) -> anyhow::Result<u64> {
        let mut starts = self.starts.lock().unwrap();
        while let Some(&last) = starts.last().filter(|&&last| last <= offset) {
            starts.push(self.unit_end(last)?);
        }
        Ok(starts[starts.partition_point(|&start| start <= offset) - 1])
    }

    fn unit_end(&self, start: u64) -> anyhow::Result<u64> {
        Ok(start + table_size(self.section(SectionId::DebugInfo), start)?)
    }

    /// The table of abbreviations at `offset`.
    pub fn abbreviations(&self, offset: u64) -> anyhow::Result<Arc<Abbreviations>> {
        self.abbreviations.get_or_read(offset, || {
            let section = self.section(SectionId::DebugAbbrev);
            let bytes = section.whole()?.get(offset as usize..).context("a unit has no abbreviations")?;
            let mut rest = Slice::new(bytes, LittleEndian);
            let checked = check_abbreviations(&mut rest);
            section.spend((bytes.len() - rest.len()) as u64)?;
            checked?;
            Ok(gimli::DebugAbbrev::new(bytes, LittleEndian).abbreviations(gimli::DebugAbbrevOffset(0))?)
        })
    }
}

/// The size of the unit or line program at `offset`, with the field that gives its length.
pub fn table_size(section: &Stored, offset: u64) -> anyhow::Result<u64> {
    let (length, format) = Slice::new(&section.read(offset, 12)?, LittleEndian).read_initial_length()?;
    let size = (length as u64).saturating_add(format.initial_length_size().into());
    ensure!(length > 0 && size <= section.size() - offset, "the length at {offset:#x} is damaged");
    Ok(size)
}

/// Passes over one table. Attributes can take no bytes, so a long list of them would make each byte
/// of a unit arbitrarily slow to pass.
fn check_abbreviations(input: &mut Slice) -> anyhow::Result<()> {
    while !input.is_empty() && input.read_uleb128()? != 0 {
        let (_tag, _has_children) = (input.read_uleb128()?, input.read_u8()?);
        let mut attributes = 0;
        while let (1.., form) | (_, form @ 1..) = (input.read_uleb128()?, input.read_uleb128()?) {
            if form == u64::from(gimli::DW_FORM_implicit_const.0) {
                input.read_sleb128()?;
            }
            attributes += 1;
            ensure!(attributes <= 128, "an abbreviation is damaged");
        }
    }
    Ok(())
}

/// The last 256 tables that were parsed, by offset. With LTO or dwz, each unit refers to many others.
pub struct Recent<T>(Mutex<LruCache<u64, Arc<T>>>);

impl<T> Recent<T> {
    fn new() -> Self {
        Self(Mutex::new(LruCache::new(const { NonZeroUsize::new(256).unwrap() })))
    }

    pub fn get_or_read(
        &self,
        offset: u64,
        read: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<Arc<T>> {
        if let Some(table) = self.0.lock().unwrap().get(&offset) {
            return Ok(table.clone());
        }
        let table = Arc::new(read()?);
        self.0.lock().unwrap().put(offset, table.clone());
        Ok(table)
    }
}
