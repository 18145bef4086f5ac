//! From addresses to source lines, through DWARF.
//!
//! Only units with samples are read, and only functions with samples become tables. Nothing is mapped,
//! and no large section is ever whole in memory.

mod cache;
mod companions;
mod declarations;
mod file;
mod function;
mod index;
mod lines;
mod producer;
mod scopes;
mod spelling;
mod statements;
mod stored;
mod table;
mod template_text;
mod unit;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, anyhow};
use gimli::SectionId;
use rayon::iter::{ParallelBridge, ParallelIterator};

use self::cache::{Cache, Known};
use self::companions::SplitUnits;
use self::file::DwarfFile;
pub use self::function::{Declaration, Frame, Function, Position, Row, Scope, Statement};
use self::index::{CodeSpan, Index};
pub use self::producer::{Language, Producer};
use self::unit::Unit;
use super::Binary;
use super::search::Search;
use super::sections::Sections;
use crate::address::LinkAddress;

/// The memory that one binary's tables may keep between rolls. All of SQLite takes 5 MiB, and 9,000
/// functions of Ceph take 55.
const CACHE_BYTES: usize = 128 << 20;

/// Debug information that was needed and could not be used.
#[derive(Debug, PartialEq, Eq)]
pub struct Fault {
    /// The first cause, with its remedy.
    pub message: String,
    /// Whether a read or a write failed. A profile would then lack functions for no lasting reason.
    pub interrupted: bool,
}

impl Fault {
    fn of(errors: &[anyhow::Error], file: &Binary) -> Option<Self> {
        let failed = errors.iter().find(|error| error.root_cause().is::<std::io::Error>());
        let first = failed.or(errors.first())?;
        let remedy =
            if first.root_cause().is::<gimli::Error>() { "; get an undamaged copy of the file" } else { "" };
        let (count, path) = (errors.len(), file.path.display());
        let message = format!("{count} of the units in {path} cannot be read: {first:#}{remedy}");
        Some(Self { message, interrupted: failed.is_some() })
    }
}

/// The debug information of one binary.
pub struct DebugInfo {
    binary: Arc<Binary>,
    file: Arc<Binary>,
    search: Search,
    dwarf: DwarfFile,
    /// Looked for when the first skeleton is met.
    packages: OnceLock<Vec<DwarfFile>>,
    code: CodeSpan,
    index: Index,
    cache: Cache,
    units_read: usize,
    fault: Option<Fault>,
}

impl DebugInfo {
    /// Finds the debug information of `binary`. The error says why there is none, and what to do.
    pub fn open(binary: Arc<Binary>, search: &Search) -> anyhow::Result<Self> {
        let file = if Sections::of(&binary.elf)?.has(".debug_info") {
            binary.clone()
        } else {
            Arc::new(search.debug_file(&binary, ".debug_info").map_err(|why| {
                anyhow!(
                    "it has no debug information ({why:#}); build it with -g, install its debug package, \
                     or give the directory of its debug file with --debug-dir"
                )
            })?)
        };
        let unreadable = || format!("cannot use the debug information in {}", file.path.display());
        let mut dwarf = DwarfFile::open(&file).with_context(unreadable)?;
        dwarf.supplement = companions::supplement(&file, search).with_context(unreadable)?.map(Box::new);
        let code = CodeSpan::of(&Sections::of(&file.elf)?);
        Ok(Self {
            index: Index::read(&dwarf.view(), &code),
            binary,
            file,
            search: search.clone(),
            dwarf,
            packages: OnceLock::new(),
            code,
            cache: Cache::new(CACHE_BYTES),
            units_read: 0,
            fault: None,
        })
    }

    /// The file that holds it: the binary itself, or its debug file.
    pub fn file(&self) -> &Arc<Binary> {
        &self.file
    }

    /// The functions that contain any of `addresses`, each once, in the order of their entries.
    /// Those in a unit that cannot be read are left out, and [`Self::fault`] says so.
    pub fn functions(&mut self, addresses: &[LinkAddress]) -> Vec<Arc<Function>> {
        let mut found = BTreeMap::new();
        let mut unknown = Vec::new();
        let mut last_range = LinkAddress(0)..LinkAddress(0);
        for &address in addresses {
            if last_range.contains(&address) || !self.code.is_compiled(address.0) {
                continue;
            }
            match self.cache.look_up(address) {
                Known::In(function) => {
                    let range = function.ranges.iter().find(|range| range.contains(&address));
                    last_range = range.cloned().unwrap_or_default();
                    found.insert(function.entry, function);
                }
                Known::Undescribed => {}
                Known::Nothing => unknown.push(address.0),
            }
        }
        self.fault = None;
        if !unknown.is_empty() {
            for function in self.read(unknown.into_iter().collect()) {
                self.cache.insert(found.entry(function.entry).or_insert(Arc::new(function)).clone());
            }
        }
        found.into_values().collect()
    }

    /// Why the last call of [`Self::functions`] may have left some out.
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    /// How many times a unit has been parsed.
    pub fn units_read(&self) -> usize {
        self.units_read
    }

    fn read(&mut self, mut wanted: BTreeSet<u64>) -> Vec<Function> {
        let dwarf = self.dwarf.view();
        let mut faults = Vec::new();
        let units = self.index.assign(&dwarf, &self.code, &mut wanted, &mut faults);
        if faults.is_empty() {
            self.cache.insert_undescribed(wanted);
        }
        self.units_read += units.len();
        let mut functions = Vec::new();
        for (start, result) in self.read_units(&dwarf, units) {
            match result {
                Ok((found, undescribed)) => {
                    functions.extend(found);
                    self.cache.insert_undescribed(undescribed);
                }
                Err(error) => faults.push(error.context(format!("the unit at {start:#x}"))),
            }
        }
        if !faults.is_empty() {
            // A package may yet be put in its place.
            self.packages.take();
        }
        self.fault = Fault::of(&faults, &self.file);
        functions
    }

    /// Reads units in parallel, and returns each one's functions and the addresses that none of them holds.
    fn read_units(
        &self,
        dwarf: &DwarfFile,
        units: BTreeMap<u64, BTreeSet<u64>>,
    ) -> BTreeMap<u64, UnitResult> {
        let packages =
            || self.packages.get_or_init(|| companions::packages(&self.search, &self.binary, &self.file));
        let split = OnceLock::new();
        let split = || {
            split.get_or_init(|| {
                let packages = packages().iter().map(DwarfFile::view).collect();
                SplitUnits { search: &self.search, binary: &self.binary, packages }
            })
        };
        let read = |start, mut wanted| {
            let unit = Unit::open(dwarf, start, None)?;
            let functions = match unit.split_id {
                Some(id) => {
                    let (file, start) = split().find(&unit, id)?;
                    table::functions(
                        &Unit::open(&file, start, Some(&unit))?.load()?,
                        &self.code,
                        &mut wanted,
                    )?
                }
                None => table::functions(&unit.load()?, &self.code, &mut wanted)?,
            };
            Ok((functions, wanted))
        };
        // A compressed section expands from its start. One thread runs ahead, and the units follow in order.
        let last = units.keys().next_back().copied().unwrap_or(0);
        let expand = || dwarf.section(SectionId::DebugInfo).prepare(last);
        let parse =
            || units.into_iter().par_bridge().map(|(start, wanted)| (start, read(start, wanted))).collect();
        rayon::join(expand, parse).1
    }
}

type UnitResult = anyhow::Result<(Vec<Function>, BTreeSet<u64>)>;
