//! LLVM's pseudo probes: marks on the blocks and calls of the unoptimised code, with the addresses at which
//! they ended up. `-fpseudo-probe-for-profiling` writes them.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, ensure};
use foldhash::{HashMap, HashSet};
use gimli::{EndianSlice, LittleEndian, Reader};
use md5::{Digest, Md5};

use super::elf::Elf;
use super::sections::Sections;
use super::symbols::{Symbol, Symbols};
use crate::address::LinkAddress;

const PROBES: &str = ".pseudo_probe";
const DESCRIPTIONS: &str = ".pseudo_probe_desc";

// The byte that follows a probe's index.
const KIND: u8 = 0x0f;
const SENTINEL: u8 = 0x20;
const HAS_DISCRIMINATOR: u8 = 0x40;
const RELATIVE: u8 = 0x80;

/// The index of a call that lost its probe when it was merged with another. No compiler would look for a
/// callee there.
pub const MERGED_CALL: u32 = 0;

/// Deeper inlining is taken for damage, since profiles are walked recursively.
const DEEPEST: usize = 1024;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// One copy of a mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The instruction that it stands before.
    pub address: LinkAddress,
    /// The index of its [`Scope`].
    pub scope: u32,
    /// Its number within its function. The entry block has 1.
    pub index: u32,
    /// Its flow-sensitive discriminator, if the build has those.
    pub discriminator: u32,
    /// Whether it marks a call rather than a block.
    pub call: bool,
}

/// A compiled function, or a call that was inlined into one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    /// The function's name in the compiler.
    pub name: Arc<str>,
    /// The checksum of its control flow.
    pub checksum: u64,
    /// The scope that it is inlined into, which comes earlier, and the index of the call's probe there.
    pub caller: Option<(u32, u32)>,
    /// Its own probes, each as an index and a discriminator.
    pub marks: Vec<(u32, u32)>,
}

/// The probes of some of a binary's functions.
#[derive(Debug, Default)]
pub struct Probes {
    /// The functions, and all that is inlined into them.
    pub scopes: Vec<Scope>,
    /// In the order of addresses.
    pub probes: Vec<Probe>,
    /// The scope of each function, by the address at which calls enter it.
    pub entries: HashMap<LinkAddress, u32>,
}

impl Probes {
    /// Whether the file holds probes.
    pub fn are_in(elf: &Elf) -> bool {
        Sections::of(elf).is_ok_and(|sections| sections.has(PROBES) && sections.has(DESCRIPTIONS))
    }

    /// Reads the probes of the functions that hold any of `addresses`, split-off parts included.
    pub fn read(
        elf: &Elf,
        symbols: &Symbols,
        addresses: impl Iterator<Item = LinkAddress>,
    ) -> anyhow::Result<Self> {
        let sections = Sections::of(elf)?;
        let section = |name| anyhow::Ok(sections.read(elf, name)?.context("a section is missing")?.bytes);
        let wanted = addresses.filter_map(|address| Some(symbols.containing(address)?.start)).collect();
        Self::parse(&section(PROBES)?, &section(DESCRIPTIONS)?, symbols.iter(), &wanted)
            .context("its pseudo probes are damaged; link it again")
    }

    /// The probes within `range`.
    pub fn within(&self, range: Range<LinkAddress>) -> &[Probe] {
        let rest = &self.probes[self.probes.partition_point(|probe| probe.address < range.start)..];
        &rest[..rest.partition_point(|probe| probe.address < range.end)]
    }

    /// The probe of the call that starts at `address`.
    pub fn call_at(&self, address: LinkAddress) -> Option<&Probe> {
        self.within(address..LinkAddress(address.0.saturating_add(1))).iter().find(|probe| probe.call)
    }

    fn parse<'a>(
        section: &[u8],
        descriptions: &[u8],
        symbols: impl Iterator<Item = &'a Symbol>,
        wanted: &HashSet<LinkAddress>,
    ) -> anyhow::Result<Self> {
        // Addresses count from a symbol that is known by its name alone. Namesakes would get each other's.
        let mut by_guid = HashMap::<u64, Option<&Symbol>>::default();
        for symbol in symbols {
            let same = |known: &&Symbol| known.start == symbol.start;
            by_guid
                .entry(guid(&symbol.name))
                .and_modify(|known| *known = known.filter(same))
                .or_insert(Some(symbol));
        }
        let mut record = Record::default();
        let mut input = Bytes::new(section, LittleEndian);
        let (mut records, mut functions) = (Vec::new(), HashSet::default());
        let mut placed = HashSet::default();
        while !input.is_empty() {
            let start = input;
            record.read(&mut input)?;
            let function = record.nodes[0].guid;
            if let Some(&Some(symbol)) = by_guid.get(&record.symbol)
                && placed.insert((symbol.start, function))
            {
                records.push((start, function, symbol));
                functions.extend(wanted.contains(&symbol.start).then_some(function));
            }
        }
        let descriptions = read_descriptions(Bytes::new(descriptions, LittleEndian))?;
        // Merged code can leave an inlined function's probes without their callers, as a record of their own.
        records.retain(|(_, function, symbol)| {
            guid(&symbol.name) == *function
                || descriptions.get(function).is_none_or(|(name, _)| symbol.name.starts_with(&**name))
        });
        let mut probes = Self::default();
        for (mut input, _, symbol) in
            records.into_iter().filter(|(_, function, _)| functions.contains(function))
        {
            record.read(&mut input)?;
            probes.add(&record, symbol, &descriptions)?;
        }
        probes.probes.sort_by_key(|probe| probe.address);
        Ok(probes)
    }

    fn add(
        &mut self,
        record: &Record,
        symbol: &Symbol,
        descriptions: &HashMap<u64, (Arc<str>, u64)>,
    ) -> anyhow::Result<()> {
        let first = u32::try_from(self.scopes.len())?;
        for node in &record.nodes {
            let (name, checksum) =
                descriptions.get(&node.guid).context("a function has no description")?.clone();
            let caller = node.caller.map(|(parent, index)| (first + parent, index));
            self.scopes.push(Scope { name, checksum, caller, marks: Vec::new() });
        }
        let base = if record.absolute { 0 } else { symbol.start.0 };
        for probe in &record.probes {
            let address = LinkAddress(base.wrapping_add(probe.address.0));
            self.scopes[(first + probe.scope) as usize].marks.push((probe.index, probe.discriminator));
            // The probe of an unreachable block can lie just past the end, where the next function starts.
            if (symbol.start..symbol.end()).contains(&address) {
                self.probes.push(Probe { address, scope: first + probe.scope, ..*probe });
            }
        }
        if !(symbol.name.ends_with(".cold")
            || symbol.name.ends_with(".eh")
            || symbol.name.contains(".__part."))
        {
            self.entries.entry(symbol.start).or_insert(first);
        }
        Ok(())
    }
}

struct Node {
    guid: u64,
    caller: Option<(u32, u32)>,
}

/// The probes under one symbol, as the section has them.
#[derive(Default)]
struct Record {
    nodes: Vec<Node>,
    probes: Vec<Probe>,
    /// The symbol from which addresses count: the function's own, unless a sentinel names another.
    symbol: u64,
    /// Before LLVM 16, the section gave whole addresses.
    absolute: bool,
    last_address: u64,
}

impl Record {
    fn read(&mut self, input: &mut Bytes) -> anyhow::Result<()> {
        self.nodes.clear();
        self.probes.clear();
        if !self.absolute {
            self.last_address = 0;
        }
        self.symbol = input.clone().read_u64()?;
        // Each open node, with the number of its inlined calls that are still to come.
        let mut open = vec![self.read_node(input, None)?];
        while let Some((parent, left)) = open.last_mut() {
            if *left == 0 {
                open.pop();
                continue;
            }
            *left -= 1;
            let caller = (*parent, input.read_uleb128_u32()?);
            open.push(self.read_node(input, Some(caller))?);
            ensure!(open.len() <= DEEPEST, "calls are inlined {DEEPEST} deep");
        }
        Ok(())
    }

    fn read_node(&mut self, input: &mut Bytes, caller: Option<(u32, u32)>) -> anyhow::Result<(u32, u64)> {
        let scope = u32::try_from(self.nodes.len())?;
        self.nodes.push(Node { guid: input.read_u64()?, caller });
        let (probes, inlined) = (input.read_uleb128()?, input.read_uleb128()?);
        for _ in 0..probes {
            let (index, flags) = (input.read_uleb128_u32()?, input.read_u8()?);
            if flags & RELATIVE != 0 {
                self.last_address = self.last_address.wrapping_add_signed(input.read_sleb128()?);
            } else if flags & SENTINEL != 0 {
                (self.symbol, self.last_address) = (input.read_u64()?, 0);
            } else {
                (self.absolute, self.last_address) = (true, input.read_u64()?);
            }
            let discriminator = if flags & HAS_DISCRIMINATOR != 0 { input.read_uleb128_u32()? } else { 0 };
            if flags & SENTINEL == 0 {
                let address = LinkAddress(self.last_address);
                self.probes.push(Probe { address, scope, index, discriminator, call: flags & KIND != 0 });
            }
        }
        Ok((scope, inlined))
    }
}

/// Each function's name and checksum, by its GUID.
fn read_descriptions(mut input: Bytes) -> anyhow::Result<HashMap<u64, (Arc<str>, u64)>> {
    let mut descriptions = HashMap::default();
    while !input.is_empty() {
        let (guid, checksum, length) = (input.read_u64()?, input.read_u64()?, input.read_uleb128_u32()?);
        let name = input.split(length as usize)?;
        descriptions.entry(guid).or_insert_with(|| (name.to_string_lossy().into(), checksum));
    }
    Ok(descriptions)
}

/// The number by which LLVM knows a name.
pub fn guid(name: &str) -> u64 {
    u128::from_le_bytes(Md5::digest(name).into()) as u64
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn symbol(name: &str, start: u64) -> Symbol {
        Symbol { name: name.into(), start: LinkAddress(start), size: 16, local: false, file: None }
    }

    fn descriptions() -> Vec<u8> {
        b"fg"
            .map(|name| [&id(&char::from(name).to_string()), &[7, 0, 0, 0, 0, 0, 0, 0, 1, name][..]].concat())
            .concat()
    }

    fn id(name: &str) -> [u8; 8] {
        guid(name).to_le_bytes()
    }

    /// `f` with `g` inlined at its probe 2, then `f.cold`.
    fn section() -> Vec<u8> {
        let hot = [
            &id("f")[..],
            &[2, 1],
            &[1, 0x80, 0],
            &[3, 0x82, 9],
            &[2],
            &id("g"),
            &[1, 0],
            &[1, 0xc0, 0x7b, 6],
        ];
        let cold = [&id("f")[..], &[3, 0], &[0, SENTINEL], &id("f.cold"), &[4, 0x80, 2], &[5, 0x80, 14]];
        [hot.concat(), cold.concat()].concat()
    }

    fn parse(section: &[u8], symbols: &[Symbol]) -> anyhow::Result<Probes> {
        Probes::parse(section, &descriptions(), symbols.iter(), &[LinkAddress(0x100)].into_iter().collect())
    }

    #[test]
    fn addresses_count_from_the_symbol_of_each_part() {
        let probes = parse(&section(), &[symbol("f", 0x100), symbol("f.cold", 0x900)]).unwrap();
        let found: Vec<_> = probes
            .probes
            .iter()
            .map(|probe| (probe.address.0, probe.scope, probe.index, probe.discriminator))
            .collect();
        assert_eq!(found, [(0x100, 0, 1, 0), (0x104, 1, 1, 6), (0x109, 0, 3, 0), (0x902, 2, 4, 0)]);
        assert_eq!((&*probes.scopes[1].name, probes.scopes[1].caller), ("g", Some((0, 2))));
        assert_eq!(probes.call_at(LinkAddress(0x109)).map(|probe| probe.index), Some(3));
        assert_eq!(Vec::from_iter(probes.entries), [(LinkAddress(0x100), 0)]);
    }

    #[test]
    fn probes_that_lost_their_callers_are_not_taken_for_the_function() {
        let stray = [&id("g")[..], &[2, 0], &[0, SENTINEL], &id("f"), &[1, 0x80, 2]].concat();
        let probes = parse(&[stray, section()].concat(), &[symbol("f", 0x100)]).unwrap();
        assert_eq!(&*probes.scopes[probes.entries[&LinkAddress(0x100)] as usize].name, "f");
        assert!(probes.within(LinkAddress(0x102)..LinkAddress(0x103)).is_empty());
    }

    #[test]
    fn namesakes_get_no_probes_rather_than_each_others() {
        assert!(parse(&section(), &[symbol("f", 0x100), symbol("f", 0x200)]).unwrap().probes.is_empty());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn damage_gives_an_error_or_probes_within_their_functions(changes in prop::collection::vec((0..section().len(), any::<u8>()), 1..4)) {
            let mut section = section();
            changes.into_iter().for_each(|(at, byte)| section[at] = byte);
            for probe in parse(&section, &[symbol("f", 0x100)]).unwrap_or_default().probes {
                prop_assert!((0x100..0x110).contains(&probe.address.0));
            }
        }
    }
}
