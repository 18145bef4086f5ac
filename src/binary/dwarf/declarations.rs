//! Names, lines and files of functions, gathered along the references between their entries.

use std::path::Path;
use std::sync::Arc;

use anyhow::{bail, ensure};
use foldhash::HashMap;
use gimli::{AttributeValue, LittleEndian, Reader, SectionId, UnitOffset};

use super::file::{DwarfFile, FileTable, Shared, Slice};
use super::function::Declaration;
use super::producer::Language;
use super::spelling::{self, Spellings};
use super::unit::{Landmarks, Unit, find, number};

/// A concrete entry leads to an abstract one, that to a declaration, and LTO adds a step.
const MAX_REFERENCES: usize = 16;

/// What one unit's functions refer to, each read once. It lives while that unit is read.
pub struct Declarations<'a> {
    unit: &'a Unit<'a>,
    /// Whether GCC made the unit while linking.
    is_of_lto: bool,
    by_entry: HashMap<(*const DwarfFile, u64), Arc<Declaration>>,
    /// By file, line program and number.
    paths: HashMap<(*const DwarfFile, u64, u32), Option<Arc<str>>>,
    /// By file and unit.
    landmarks: HashMap<(*const DwarfFile, u64), Landmarks>,
    spellings: Spellings,
}

impl<'a> Declarations<'a> {
    pub fn new(unit: &'a Unit<'a>, is_of_lto: bool) -> Self {
        Self {
            unit,
            is_of_lto,
            by_entry: HashMap::default(),
            paths: HashMap::default(),
            landmarks: HashMap::default(),
            spellings: Spellings::default(),
        }
    }

    /// The declaration of the entry at `offset` in the `.debug_info` of `file`.
    pub fn at(&mut self, (file, offset): (&'a DwarfFile, u64)) -> anyhow::Result<Arc<Declaration>> {
        if let Some(known) = self.by_entry.get(&(std::ptr::from_ref(file), offset)) {
            return Ok(known.clone());
        }
        let declaration = Arc::new(self.gather(file, offset)?);
        self.by_entry.insert((file, offset), declaration.clone());
        Ok(declaration)
    }

    /// The first value met wins: a method's definition gives another line than its class does.
    fn gather(&mut self, mut file: &'a DwarfFile, mut offset: u64) -> anyhow::Result<Declaration> {
        let mut found = Declaration::default();
        for _ in 0..MAX_REFERENCES {
            let other;
            let unit = if std::ptr::eq(file, self.unit.file) && self.unit.extent.contains(&offset) {
                self.unit
            } else {
                other = Unit::open(file, file.unit_containing(offset)?, None)?;
                &other
            };
            let entry = unit.entry(UnitOffset((offset - unit.extent.start) as usize))?;
            let attributes = entry.attrs();
            for attribute in attributes {
                let name = match attribute.name() {
                    gimli::DW_AT_name => &mut found.name,
                    gimli::DW_AT_linkage_name | gimli::DW_AT_MIPS_linkage_name => &mut found.linkage_name,
                    _ => continue,
                };
                if name.is_none() {
                    let text = unit.string(attribute.value())?;
                    *name = (!text.is_empty()).then(|| String::from_utf8_lossy(&text).into());
                }
            }
            if found.line == 0 {
                found.line = number(attributes, gimli::DW_AT_decl_line).unwrap_or(0);
            }
            if let (None, Some(index)) = (&found.file, number(attributes, gimli::DW_AT_decl_file)) {
                found.file = self.path_in(unit, index)?;
            }
            let origin = find(attributes, gimli::DW_AT_abstract_origin);
            let Some(next) = origin.or_else(|| find(attributes, gimli::DW_AT_specification)) else {
                if found.line == 0 && found.name.as_ref().is_some_and(|name| name.starts_with("operator()")) {
                    let landmarks = self.landmarks.entry((file, unit.extent.start)).or_default();
                    let closure = unit.entry(unit.parent(entry.offset(), landmarks)?)?;
                    found.closure_line = number(closure.attrs(), gimli::DW_AT_decl_line).unwrap_or(0);
                    if let Some(index) = number(closure.attrs(), gimli::DW_AT_decl_file) {
                        found.file = self.path_in(unit, index)?;
                    }
                }
                if self.is_of_lto && found.linkage_name.is_none() && unit.language() == Language::Cpp {
                    let landmarks = self.landmarks.entry((file, unit.extent.start)).or_default();
                    found.qualified_name = spelling::function(unit, &entry, landmarks, &mut self.spellings)?;
                }
                return Ok(found);
            };
            (file, offset) = unit.target(next)?;
        }
        bail!("the origins of a function form a loop")
    }

    /// The path of the source file that this unit numbers `index`.
    pub fn path(&mut self, index: u32) -> anyhow::Result<Option<Arc<str>>> {
        self.path_in(self.unit, index)
    }

    fn path_in(&mut self, unit: &Unit, index: u32) -> anyhow::Result<Option<Arc<str>>> {
        let unit = unit.home();
        let Some(program) = unit.root_offset(gimli::DW_AT_stmt_list) else { return Ok(None) };
        let key = (std::ptr::from_ref(unit.file), program, index);
        if let Some(known) = self.paths.get(&key) {
            return Ok(known.clone());
        }
        let table = unit.file.file_tables.get_or_read(program, || file_table(unit, program))?;
        let path = table.file(index.into()).map(|file| {
            // An absolute part replaces those before it.
            let parts =
                [unit.root.attr_value(gimli::DW_AT_comp_dir), file.directory(&table), Some(file.path_name())];
            join(unit, parts.into_iter().flatten(), table.version() == 5 && file.directory_index() == 0)
        });
        let path = path.transpose()?;
        self.paths.insert(key, path.clone());
        Ok(path)
    }
}

/// Joins the unit's directory, a file's directory and its name. In DWARF 5 the first two can be the same.
fn join(
    unit: &Unit,
    parts: impl DoubleEndedIterator<Item = AttributeValue<Shared>>,
    in_own_directory: bool,
) -> anyhow::Result<Arc<str>> {
    let mut path = String::new();
    for part in parts.rev().take(if in_own_directory { 2 } else { 3 }) {
        let part = String::from_utf8_lossy(&unit.string(part)?).into_owned();
        path = if path.is_empty() { part } else { Path::new(&part).join(path).to_string_lossy().into() };
    }
    Ok(path.into())
}

/// Reads a line program's header without the program, which is many times larger.
fn file_table(unit: &Unit, offset: u64) -> anyhow::Result<FileTable> {
    let section = unit.file.section(SectionId::DebugLine);
    let prefix = section.read(offset, 24)?;
    let mut input = Slice::new(&prefix, LittleEndian);
    let (_, format) = input.read_initial_length()?;
    if input.read_u16()? >= 5 {
        input.skip(2)?;
    }
    let size = input.read_length(format)?.saturating_add(prefix.len() - input.len());
    ensure!(size <= 16 << 20, "a table of source files is implausibly long");
    let mut bytes = section.read(offset, size as u64)?.into_owned();
    // Shorten the length, so that the program seems to end with its header.
    let (end, word) = (usize::from(format.initial_length_size()), usize::from(format.word_size()));
    let length = (bytes.len() - end) as u64;
    bytes[end - word..end].copy_from_slice(&length.to_le_bytes()[..word]);
    let lines = gimli::DebugLine::from(Shared::new(bytes.into(), LittleEndian));
    Ok(lines.program(gimli::DebugLineOffset(0), unit.encoding.address_size, None, None)?.header().clone())
}
