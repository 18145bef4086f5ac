//! A binary's symbols: where each function starts and ends, and what the linker calls it.

use std::sync::Arc;

use anyhow::{Context, ensure};
use object::read::elf::Sym;
use object::{LittleEndian, elf};

use super::Binary;
use super::elf::Elf;
use super::search::Search;
use super::sections::{Header, Sections, until_nul};
use crate::address::LinkAddress;

/// A function or a variable that the binary defines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// Its mangled name, with any suffix such as `.cold`.
    pub name: Arc<str>,
    /// Its first address.
    pub start: LinkAddress,
    /// Its size in bytes. Assembly code may leave it zero.
    pub size: u64,
    /// Whether other binaries cannot see it.
    pub local: bool,
    /// For a local symbol, the source file that the table lists it under.
    pub file: Option<Arc<str>>,
}

impl Symbol {
    /// The address after its last.
    pub fn end(&self) -> LinkAddress {
        LinkAddress(self.start.0.saturating_add(self.size))
    }
}

/// The fullest symbol table that can be found for a binary.
#[derive(Clone, Debug, Default)]
pub struct Symbols {
    /// By address; among aliases, the preferred name first.
    functions: Vec<Symbol>,
    variables: Vec<Symbol>,
}

impl Symbols {
    /// Reads the binary's `.symtab`, else its debug file's, else its `.dynsym`. A table that is damaged
    /// counts as missing, so the result may be empty.
    pub fn read(binary: &Binary, search: &Search) -> Self {
        let table = |from: &Binary, kind| Self::table(&from.elf, kind).ok();
        table(binary, elf::SHT_SYMTAB)
            .or_else(|| table(&search.debug_file(binary, ".symtab").ok()?, elf::SHT_SYMTAB))
            .or_else(|| table(binary, elf::SHT_DYNSYM))
            .unwrap_or_default()
    }

    /// What a shared library offers to others, under the names that they use.
    pub fn exported(elf: &Elf) -> Self {
        Self::table(elf, elf::SHT_DYNSYM).unwrap_or_default()
    }

    /// The function that `address` lies in. Of several names for it, a global one is preferred.
    pub fn containing(&self, address: LinkAddress) -> Option<&Symbol> {
        let before = &self.functions[..self.functions.partition_point(|symbol| symbol.start <= address)];
        self.starting_at(before.last()?.start).iter().find(|symbol| address < symbol.end())
    }

    /// Every name of the function that starts at `address`, the preferred one first.
    pub fn starting_at(&self, address: LinkAddress) -> &[Symbol] {
        let rest = &self.functions[self.functions.partition_point(|symbol| symbol.start < address)..];
        &rest[..rest.partition_point(|symbol| symbol.start == address)]
    }

    /// A function or a variable called `name`. This goes through the whole table.
    pub fn named(&self, name: &str) -> Option<&Symbol> {
        self.functions.iter().chain(&self.variables).find(|symbol| *symbol.name == *name)
    }

    /// The functions in the order of their addresses, aliases included.
    pub fn iter(&self) -> std::slice::Iter<'_, Symbol> {
        self.functions.iter()
    }

    fn table(elf: &Elf, kind: elf::SectionType) -> anyhow::Result<Self> {
        let sections = Sections::of(elf)?;
        let header = sections.headers.iter().find(|header| header.kind == kind).context("no such table")?;
        let names = sections.headers.get(header.link as usize).context("the table has no names")?;
        let parse = if sections.wide { Self::parse::<elf::Sym64<_>> } else { Self::parse::<elf::Sym32<_>> };
        parse(&sections.contents(elf, header)?, &sections.contents(elf, names)?, &sections)
    }

    fn parse<S: Sym<Endian = LittleEndian>>(
        table: &[u8],
        names: &[u8],
        sections: &Sections,
    ) -> anyhow::Result<Self> {
        let entries: &[S] =
            object::pod::slice_from_all_bytes(table).ok().context("the table is cut short")?;
        let is_code = |entry: &S| {
            sections.headers.get(usize::from(entry.st_shndx(LittleEndian).0)).is_some_and(Header::is_code)
        };
        let mut symbols = Self::default();
        let mut file = None;
        let mut name_bytes = 0;
        for entry in entries.iter().filter(|entry| !entry.is_undefined(LittleEndian)) {
            let name = until_nul(names.get(entry.st_name(LittleEndian) as usize..).unwrap_or_default());
            // Names may share their bytes, so a small table could otherwise fill our memory.
            name_bytes += name.len();
            ensure!(name_bytes <= 8 * (names.len() + table.len()), "the names overlap implausibly");
            let name = (!name.is_empty()).then(|| Arc::from(String::from_utf8_lossy(name)));
            let start = LinkAddress(entry.st_value(LittleEndian).into());
            let size = entry.st_size(LittleEndian).into();
            let list = match entry.st_type() {
                elf::STT_FUNC | elf::STT_GNU_IFUNC => &mut symbols.functions,
                // Clang gives the parts of a split function a size but no type.
                elf::STT_NOTYPE if size > 0 && is_code(entry) => &mut symbols.functions,
                elf::STT_OBJECT => &mut symbols.variables,
                elf::STT_FILE => {
                    file = name;
                    continue;
                }
                _ => continue,
            };
            list.extend(name.map(|name| Symbol {
                name,
                start,
                size,
                local: entry.is_local(),
                file: file.clone().filter(|_| entry.is_local()),
            }));
        }
        symbols.functions.sort_by(|a, b| (a.start, a.local, &a.name).cmp(&(b.start, b.local, &b.name)));
        Ok(symbols)
    }
}
