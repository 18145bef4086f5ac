//! The other files that debug information is spread over: dwz's supplement, and split units.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail};
use gimli::{LittleEndian, Reader, SectionId};

use super::file::{DwarfFile, Slice};
use super::unit::Unit;
use crate::binary::Binary;
use crate::binary::identity::BuildId;
use crate::binary::search::Search;
use crate::binary::sections;

/// Opens the supplement that `holder` names, if it names one.
pub fn supplement(holder: &Binary, search: &Search) -> anyhow::Result<Option<DwarfFile>> {
    let Some((name, id)) = supplement_link(holder).context("its link to a supplementary file is damaged")?
    else {
        return Ok(None);
    };
    // DWARF 5 has the supplement repeat the link's checksum. dwz's own scheme uses a build id.
    let repeats = |found: &Binary| matches!(supplement_link(found), Ok(Some((own, same))) if same == id && own == PathBuf::new());
    let found =
        search.supplement(holder, &name, &id, |found| found.id.build_id() == Some(&id) || repeats(found));
    let found = found.with_context(|| {
        format!("its supplementary file {name:?} with build id {id} is missing; put it in a --debug-dir")
    })?;
    DwarfFile::open(&Arc::new(found)).map(Some)
}

fn supplement_link(file: &Binary) -> anyhow::Result<Option<(PathBuf, BuildId)>> {
    let link = |name: Slice, id: Slice| Ok(Some((path(name.to_vec()), BuildId(id.slice().into()))));
    if let Some(section) = sections::read(&file.elf, ".gnu_debugaltlink")? {
        let mut input = Slice::new(&section.bytes, LittleEndian);
        return link(input.read_null_terminated_slice()?, input);
    }
    let Some(section) = sections::read(&file.elf, ".debug_sup")? else { return Ok(None) };
    let mut input = Slice::new(&section.bytes, LittleEndian);
    let (_version, _is_supplement) = (input.read_u16()?, input.read_u8()?);
    let (name, length) = (input.read_null_terminated_slice()?, input.read_uleb128()?);
    link(name, input.split(length as usize)?)
}

/// Finds the split units of one binary, during one batch of work.
pub struct SplitUnits<'a> {
    pub search: &'a Search,
    pub binary: &'a Binary,
    pub packages: Vec<DwarfFile>,
}

/// Opens the `.dwp` package beside the binary or its debug file. Its units are matched one by one.
pub fn packages(search: &Search, binary: &Binary, debug_file: &Binary) -> Vec<DwarfFile> {
    search
        .packages(binary, debug_file)
        .filter_map(|file| DwarfFile::open_split(&Arc::new(file)).ok())
        .collect()
}

impl SplitUnits<'_> {
    /// The file and the offset of the unit `id`, which `skeleton` stands for.
    pub fn find(&self, skeleton: &Unit, id: u64) -> anyhow::Result<(DwarfFile, u64)> {
        let name = match skeleton.root_string(gimli::DW_AT_dwo_name)? {
            Some(name) => path(name),
            None => path(skeleton.root_string(gimli::DW_AT_GNU_dwo_name)?.unwrap_or_default()),
        };
        let directory = path(skeleton.root_string(gimli::DW_AT_comp_dir)?.unwrap_or_default());
        let packaged = self.packages.iter().filter_map(|package| share(package, id).ok()?);
        let loose = self.search.split_units(self.binary, &directory, &name);
        for file in packaged.chain(loose.filter_map(|file| DwarfFile::open_split(&Arc::new(file)).ok())) {
            let is_ours =
                |&start: &u64| Unit::open(&file, start, None).is_ok_and(|unit| unit.split_id == Some(id));
            let found = file.units().map_while(Result::ok).find(is_ours);
            if let Some(start) = found {
                return Ok((file, start));
            }
        }
        bail!(
            "{:?} is missing or of another build; put it, or the binary's .dwp file, in a --debug-dir",
            directory.join(name)
        )
    }
}

/// The parts of `package` that belong to the unit `id`.
fn share(package: &DwarfFile, id: u64) -> anyhow::Result<Option<DwarfFile>> {
    let index =
        gimli::DebugCuIndex::new(package.section(SectionId::DebugCuIndex).whole()?, LittleEndian).index()?;
    let Some(row) = index.find(id) else { return Ok(None) };
    let parts: Vec<_> = index.sections(row)?.collect();
    Ok(Some(package.part(|section| {
        let part = parts.iter().find(|part| part.section.section_id() == section)?;
        Some((part.offset.into(), part.size.into()))
    })))
}

fn path(bytes: Vec<u8>) -> PathBuf {
    OsString::from_vec(bytes).into()
}
