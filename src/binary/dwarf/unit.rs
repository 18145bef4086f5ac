//! One unit's header, and the meaning of its attributes: strings, addresses, ranges and references.
//!
//! gimli's own `Unit` wants every section in memory. This one reads a few bytes when it is opened.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use gimli::{
    Abbreviations, Attribute, AttributeValue, Encoding, EntriesRaw, LittleEndian, Reader, SectionId,
    UnitOffset,
};

use super::file::{DwarfFile, Shared, Slice};
use super::producer::Language;
use crate::binary::sections::little_endian;

/// One entry, with its attributes.
pub type Entry = gimli::DebuggingInformationEntry<Shared>;

/// The parents of some of a unit's entries, and of all their ancestors.
pub type Landmarks = BTreeMap<UnitOffset, UnitOffset>;

/// How many entries a walk passes before it leaves a landmark.
const LANDMARK_SPACING: usize = 64;

/// Without links to siblings every entry with children is a landmark. This many take about 130 MiB.
const MAX_LANDMARKS: usize = 1 << 22;

/// A unit of `.debug_info`.
pub struct Unit<'a> {
    pub file: &'a DwarfFile,
    /// Where it lies in the section.
    pub extent: Range<u64>,
    pub encoding: Encoding,
    pub root: Entry,
    /// What ties a skeleton to its split unit.
    pub split_id: Option<u64>,
    /// For a split unit, the stub in the binary. Addresses and lines are its.
    skeleton: Option<&'a Unit<'a>>,
    abbreviations: Arc<Abbreviations>,
    /// All its bytes, if it is to be walked.
    loaded: Option<Shared>,
}

impl<'a> Unit<'a> {
    /// Reads the header and the root of the unit at `start`.
    pub fn open(file: &'a DwarfFile, start: u64, skeleton: Option<&'a Unit<'a>>) -> anyhow::Result<Self> {
        let info = file.section(SectionId::DebugInfo);
        let prefix = info.read(start, 40)?;
        let mut input = Slice::new(&prefix, LittleEndian);
        let (length, format) = input.read_initial_length()?;
        let end = (start + u64::from(format.initial_length_size())).saturating_add(length as u64);
        let version = input.read_u16()?;
        ensure!((2..=5).contains(&version), "DWARF version {version} is not supported");
        let (kind, address_size, abbreviations) = if version == 5 {
            (gimli::DwUt(input.read_u8()?), input.read_address_size()?, input.read_offset(format)?)
        } else {
            let abbreviations = input.read_offset(format)?;
            (gimli::DW_UT_compile, input.read_address_size()?, abbreviations)
        };
        let mut split_id = None;
        match kind {
            gimli::DW_UT_skeleton | gimli::DW_UT_split_compile => split_id = Some(input.read_u64()?),
            gimli::DW_UT_type | gimli::DW_UT_split_type => input.skip(8 + usize::from(format.word_size()))?,
            _ => {}
        }
        ensure!(end <= info.size(), "the unit is longer than its section");
        let mut unit = Self {
            file,
            extent: start..end,
            encoding: Encoding { address_size, format, version },
            root: Entry::null(),
            split_id,
            skeleton,
            abbreviations: file.abbreviations(abbreviations as u64)?,
            loaded: None,
        };
        unit.root = unit.entry(UnitOffset(prefix.len() - input.len()))?;
        if let Some(AttributeValue::DwoId(id)) = unit.root.attr_value(gimli::DW_AT_GNU_dwo_id) {
            unit.split_id = Some(id.0);
        }
        Ok(unit)
    }

    /// Reads the whole unit, for [`Self::entries`].
    pub fn load(mut self) -> anyhow::Result<Self> {
        self.loaded = Some(self.read(0, u64::MAX)?);
        Ok(self)
    }

    /// The entries of a loaded unit, from `offset` on.
    pub fn entries(&self, offset: UnitOffset) -> EntriesRaw<'_, Slice<'_>> {
        let bytes = self.loaded.as_ref().and_then(|bytes| bytes.bytes().get(offset.0..)).unwrap_or_default();
        EntriesRaw::new(Slice::new(bytes, LittleEndian), self.encoding, &self.abbreviations, offset)
    }

    /// The entry at `offset`.
    pub fn entry(&self, offset: UnitOffset) -> anyhow::Result<Entry> {
        ensure!((offset.0 as u64) < self.extent.end - self.extent.start, "a reference leads out of its unit");
        let parse = |bytes| {
            let mut entry = Entry::null();
            EntriesRaw::new(bytes, self.encoding, &self.abbreviations, offset).read_entry(&mut entry)?;
            anyhow::Ok(entry)
        };
        match &self.loaded {
            Some(bytes) => parse(bytes.range_from(offset.0..)),
            // Only a name that is stored in place makes an entry long.
            None => parse(self.read(offset.0 as u64, 256)?)
                .or_else(|_| parse(self.read(offset.0 as u64, 64 << 10)?)),
        }
    }

    /// The entries that `parent` holds directly, and how many bytes were read to find them.
    pub fn children(&self, parent: &Entry) -> anyhow::Result<(Vec<Entry>, usize)> {
        const MAX_CHILDREN: usize = 4096;
        let parse = |length| {
            let bytes = self.read(parent.offset().0 as u64, length)?;
            let (size, mut children) = (bytes.len(), Vec::new());
            let mut entries = EntriesRaw::new(bytes, self.encoding, &self.abbreviations, parent.offset());
            loop {
                let (depth, mut entry) = (entries.next_depth(), Entry::null());
                if entries.read_entry(&mut entry)? && depth == 1 {
                    ensure!(children.len() < MAX_CHILDREN, "an entry has implausibly many children");
                    children.push(entry);
                }
                if entries.next_depth() <= 0 {
                    return anyhow::Ok((children, size));
                }
            }
        };
        (12..=20).step_by(2).fold(parse(1 << 10), |found, bits| found.or_else(|_| parse(1 << bits)))
    }

    /// The entry that holds the one at `child`. This walks from the nearest of `landmarks`, over siblings
    /// where it can, and leaves more of them. So all the walks in a unit together pass over it about once.
    pub fn parent(&self, child: UnitOffset, landmarks: &mut Landmarks) -> anyhow::Result<UnitOffset> {
        let root = self.root.offset();
        let nearest = landmarks.range(..=child).next_back();
        let (start, mut parent) = nearest.map_or((root, root), |(&at, &parent)| (at, parent));
        if child <= start {
            return Ok(parent);
        }
        let bytes = match &self.loaded {
            Some(bytes) => bytes.range(start.0..child.0),
            None => self.read(start.0 as u64, (child.0 - start.0) as u64)?,
        };
        let (mut at, mut unmarked, mut attributes) = (start, 0, Vec::new());
        while at < child {
            let rest = Slice::new(bytes.bytes().get(at.0 - start.0..).unwrap_or_default(), LittleEndian);
            let mut entries = EntriesRaw::new(rest, self.encoding, &self.abbreviations, at);
            let Some(abbreviation) = entries.read_abbreviation()? else {
                (at, parent) = (entries.next_offset(), landmarks.get(&parent).copied().unwrap_or(root));
                continue;
            };
            entries.read_attributes(abbreviation.attributes(), &mut attributes)?;
            let sibling = match find(&attributes, gimli::DW_AT_sibling) {
                Some(AttributeValue::UnitRef(next)) if at < next && next <= child => Some(next),
                _ => None,
            };
            let enters = sibling.is_none() && abbreviation.has_children();
            unmarked += 1;
            if enters || unmarked == LANDMARK_SPACING {
                ensure!(landmarks.len() < MAX_LANDMARKS, "a unit has implausibly many entries");
                landmarks.insert(at, parent);
                unmarked = 0;
            }
            if enters {
                parent = at;
            }
            at = sibling.unwrap_or(entries.next_offset());
        }
        Ok(parent)
    }

    fn read(&self, offset: u64, length: u64) -> anyhow::Result<Shared> {
        let start = self.extent.start + offset;
        let bytes =
            self.file.section(SectionId::DebugInfo).read(start, length.min(self.extent.end - start))?;
        Ok(Shared::new(bytes.into(), LittleEndian))
    }

    /// The unit that holds this one's addresses and lines.
    pub fn home(&self) -> &Unit<'a> {
        self.skeleton.unwrap_or(self)
    }

    pub fn language(&self) -> Language {
        match self.root.attr_value(gimli::DW_AT_language) {
            Some(AttributeValue::Language(code)) => code.into(),
            _ => Language::Other,
        }
    }

    /// The value of a root attribute that is an offset into another section.
    pub fn root_offset(&self, name: gimli::DwAt) -> Option<u64> {
        let attribute = self.root.attr(name)?;
        attribute.offset_value().map(|offset| offset as u64).or_else(|| attribute.udata_value())
    }

    /// The value of a root attribute that is a string.
    pub fn root_string(&self, name: gimli::DwAt) -> anyhow::Result<Option<Vec<u8>>> {
        self.root.attr_value(name).map(|value| self.string(value)).transpose()
    }

    /// Where this unit's part of a table starts. A split unit's follows a header with `fields` bytes
    /// after its length.
    fn base(&self, name: gimli::DwAt, fields: u64) -> u64 {
        let header = u64::from(self.encoding.format.initial_length_size()) + fields;
        self.root_offset(name).unwrap_or(if self.encoding.version == 5 { header } else { 0 })
    }

    pub fn string(&self, value: AttributeValue<Shared>) -> anyhow::Result<Vec<u8>> {
        let (file, section, offset) = match value {
            AttributeValue::String(text) => {
                self.file.section(SectionId::DebugInfo).spend(4 * text.len() as u64)?;
                return Ok(text.bytes().to_vec());
            }
            AttributeValue::DebugStrRef(offset) => (self.file, SectionId::DebugStr, offset.0 as u64),
            AttributeValue::DebugLineStrRef(offset) => (self.file, SectionId::DebugLineStr, offset.0 as u64),
            AttributeValue::DebugStrRefSup(offset) => {
                (self.supplement()?, SectionId::DebugStr, offset.0 as u64)
            }
            AttributeValue::DebugStrOffsetsIndex(index) => {
                let (base, word) =
                    (self.base(gimli::DW_AT_str_offsets_base, 4), self.encoding.format.word_size());
                let slot = (index.0 as u64).saturating_mul(word.into()).saturating_add(base);
                let offset = self.file.section(SectionId::DebugStrOffsets).read(slot, word.into())?;
                (self.file, SectionId::DebugStr, little_endian(&offset))
            }
            _ => bail!("a name is not a string"),
        };
        file.section(section).string(offset)
    }

    fn supplement(&self) -> anyhow::Result<&'a DwarfFile> {
        self.file.supplement.as_deref().context("it refers to a supplementary file that it does not name")
    }

    /// The file and the offset in `.debug_info` that a reference leads to.
    pub fn target(
        &self,
        value: AttributeValue<impl Reader<Offset = usize>>,
    ) -> anyhow::Result<(&'a DwarfFile, u64)> {
        Ok(match value {
            AttributeValue::DebugInfoRef(gimli::DebugInfoOffset(0)) if self.skeleton.is_some() => bail!(
                "its functions have no origin, as when GCC gets both -flto and -gsplit-dwarf; build without -gsplit-dwarf"
            ),
            AttributeValue::UnitRef(offset) => (self.file, self.extent.start.saturating_add(offset.0 as u64)),
            AttributeValue::DebugInfoRef(offset) => (self.file, offset.0 as u64),
            AttributeValue::DebugInfoRefSup(offset) => (self.supplement()?, offset.0 as u64),
            _ => bail!("an origin is not a reference"),
        })
    }

    /// The table of addresses, and where this unit's start.
    fn addresses(&self) -> anyhow::Result<(gimli::DebugAddr<Slice<'a>>, gimli::DebugAddrBase)> {
        let home = self.home();
        let base =
            home.root_offset(gimli::DW_AT_addr_base).or_else(|| home.root_offset(gimli::DW_AT_GNU_addr_base));
        let table = Slice::new(home.file.section(SectionId::DebugAddr).whole()?, LittleEndian);
        Ok((table.into(), gimli::DebugAddrBase(base.unwrap_or(0) as usize)))
    }

    /// The address that `value` stands for, if it is of that class.
    fn address(&self, value: AttributeValue<impl Reader<Offset = usize>>) -> anyhow::Result<Option<u64>> {
        Ok(match value {
            AttributeValue::Addr(address) => Some(address),
            AttributeValue::DebugAddrIndex(index) => {
                let (table, base) = self.addresses()?;
                ensure!(index.0 <= u32::MAX as usize, "an index of an address is damaged");
                Some(table.get_address(self.encoding.address_size, base, index)?)
            }
            _ => None,
        })
    }

    /// Replaces `ranges` with the code of the entry that has `attributes`, in the order listed.
    pub fn ranges<R: Reader<Offset = usize>>(
        &self,
        attributes: &[Attribute<R>],
        ranges: &mut Vec<Range<u64>>,
    ) -> anyhow::Result<()> {
        ranges.clear();
        if let Some(list) = find(attributes, gimli::DW_AT_ranges) {
            return self.range_list(list, ranges);
        }
        if let (Some(low), Some(high)) =
            (find(attributes, gimli::DW_AT_low_pc), find(attributes, gimli::DW_AT_high_pc))
            && let Some(start) = self.address(low)?
        {
            let end = match high.udata_value() {
                Some(size) => start.checked_add(size),
                None => self.address(high)?,
            };
            ranges.extend(end.filter(|&end| end >= start).map(|end| start..end));
        }
        Ok(())
    }

    fn range_list(
        &self,
        value: AttributeValue<impl Reader<Offset = usize>>,
        ranges: &mut Vec<Range<u64>>,
    ) -> anyhow::Result<()> {
        let home = self.home();
        let section = match self.encoding.version {
            5 => self.file.section(SectionId::DebugRngLists),
            _ => home.file.section(SectionId::DebugRanges),
        };
        let bytes = Slice::new(section.whole()?, LittleEndian);
        let lists = gimli::RangeLists::new(bytes.into(), bytes.into());
        let offset = match value {
            AttributeValue::RangeListsRef(offset) => {
                let base =
                    self.skeleton.and_then(|skeleton| skeleton.root_offset(gimli::DW_AT_GNU_ranges_base));
                gimli::RangeListsOffset(offset.0.saturating_add(base.unwrap_or(0) as usize))
            }
            AttributeValue::DebugRngListsIndex(index) if index.0 <= u32::MAX as usize => {
                let base = gimli::DebugRngListsBase(self.base(gimli::DW_AT_rnglists_base, 8) as usize);
                lists.get_offset(self.encoding, base, index)?
            }
            _ => bail!("a list of ranges is damaged"),
        };
        let low = home.root.attr_value(gimli::DW_AT_low_pc).map(|low| home.address(low)).transpose()?;
        let (addresses, base) = self.addresses()?;
        let mut list = lists.ranges(offset, self.encoding, low.flatten().unwrap_or(0), &addresses, base)?;
        // Raw entries, so that those which stand for no code are paid for too.
        while let Some(mut entry) = list.next_raw()? {
            section.spend(64)?;
            let added = u64::from(lengthen_if_empty(&mut entry));
            ranges.extend(list.convert_raw(entry)?.map(|range| range.begin..range.end - added));
        }
        Ok(())
    }
}

/// gimli drops an empty range, but GCC shows by one where an inlined statement has no code of its own.
fn lengthen_if_empty(entry: &mut gimli::RawRngListEntry<usize>) -> bool {
    use gimli::RawRngListEntry::*;
    match entry {
        AddressOrOffsetPair { begin, end } | OffsetPair { begin, end } | StartEnd { begin, end }
            if begin == end =>
        {
            *end = end.wrapping_add(1);
        }
        StartLength { length: length @ 0, .. } | StartxLength { length: length @ 0, .. } => *length = 1,
        _ => return false,
    }
    true
}

/// The value of the attribute called `name`.
pub fn find<R: Reader>(attributes: &[Attribute<R>], name: gimli::DwAt) -> Option<AttributeValue<R>> {
    attributes.iter().find(|attribute| attribute.name() == name).map(Attribute::value)
}

/// The value of an attribute that is a line, a discriminator or the number of a file.
pub fn number<R: Reader>(attributes: &[Attribute<R>], name: gimli::DwAt) -> Option<u32> {
    let attribute = attributes.iter().find(|attribute| attribute.name() == name)?;
    attribute.udata_value().map(|value| value as u32)
}
