//! One binary's call frame information, and what the unwinder asks about its code.

use std::ops::Range;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use framehop::ExplicitModuleSectionInfo;
use gimli::{BaseAddresses, CieOrFde, EndianSlice, LittleEndian, UnwindSection};

use crate::address::{FileOffset, LinkAddress};
use crate::binary::Binary;
use crate::binary::decode::{Kind, decode, decode_bytes};
use crate::binary::elf::{Machine, Segment};
use crate::binary::search::Search;
use crate::binary::sections::{Section, Sections};
use crate::binary::symbols::Symbols;

/// Answers about instructions that are remembered, of each kind, per binary.
const REMEMBERED: usize = 100_000;

/// The length of the longest x86 instruction.
const LONGEST: u64 = 15;

/// How to unwind from one address.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    /// The table to use, laid out at link addresses.
    pub module: &'a framehop::Module<Vec<u8>>,
    /// The address.
    pub address: LinkAddress,
    /// The start of its function, if the table describes it.
    pub function: Option<FileOffset>,
}

/// One of `.eh_frame` and `.debug_frame`.
struct Table {
    module: framehop::Module<Vec<u8>>,
    /// What each entry describes, in order. framehop does not tell whether it found one.
    functions: Vec<Range<u64>>,
    bytes: usize,
}

/// All that is kept of a binary for unwinding. It does not keep the file open.
pub struct Tables {
    binary: Weak<Binary>,
    machine: Machine,
    text: Vec<Segment>,
    /// A program built without `.eh_frame` still gets one from its start-up files, so it takes both.
    tables: [Table; 2],
    checked_sites: HashMap<FileOffset, bool>,
    instructions: HashMap<FileOffset, Option<(Kind, u8)>>,
    /// Looked up when first needed.
    main: Option<Range<FileOffset>>,
}

impl Tables {
    /// Reads the tables. One that is missing or damaged describes nothing.
    pub fn read(binary: &Arc<Binary>) -> Self {
        let elf = &binary.elf;
        let sections = Sections::of(elf).ok();
        let base = elf.segments.first().map_or(0, |segment| segment.address.0);
        let table =
            |name| Table::new(name, sections.as_ref().and_then(|all| all.read(elf, name).ok()?), base);
        Self {
            binary: Arc::downgrade(binary),
            machine: elf.machine,
            text: elf.text().copied().collect(),
            tables: [".eh_frame", ".debug_frame"].map(table),
            checked_sites: HashMap::default(),
            instructions: HashMap::default(),
            main: None,
        }
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        self.tables.iter().map(|table| table.bytes).sum()
    }

    /// How to unwind from `offset`, if code for `machine` lies there.
    pub fn rules(&self, offset: FileOffset, machine: Machine) -> Option<Rules<'_>> {
        let address = link_address(&self.text, offset).filter(|_| machine == self.machine)?;
        let described = self.described(address);
        let into_function = described.and_then(|(_, start)| u32::try_from(address.0 - start).ok());
        let function = into_function.and_then(|bytes| offset.0.checked_sub(bytes)).map(FileOffset);
        Some(Rules {
            module: &described.map_or(&self.tables[0], |(table, _)| table).module,
            address,
            function,
        })
    }

    /// Whether a call ends with the byte at `site`, and could lead to code that has no unwind rules.
    pub fn may_call_undescribed_code(&mut self, site: FileOffset) -> bool {
        if let Some(&known) = self.checked_sites.get(&site) {
            return known;
        }
        let answer = self.check_call(site).unwrap_or(false);
        remember(&mut self.checked_sites, site, answer)
    }

    /// The kind and the length of the instruction that starts at `offset`.
    pub fn instruction(&mut self, offset: FileOffset) -> Option<(Kind, u8)> {
        if let Some(&known) = self.instructions.get(&offset) {
            return known;
        }
        let answer = self.read_instruction(offset);
        remember(&mut self.instructions, offset, answer)
    }

    /// Whether `offset` is one of the first two instructions of a function, or of the last two up to a return.
    /// The frame pointer is then the caller's, or may be. The rule is llvm-profgen's.
    pub fn is_prologue_or_epilogue(&mut self, offset: FileOffset) -> bool {
        let start = self.rules(offset, self.machine).and_then(|rules| rules.function);
        let mut after = |offset: FileOffset| {
            self.instruction(offset).map(|(_, length)| FileOffset(offset.0.saturating_add(length.into())))
        };
        let (second, next) = (start.and_then(&mut after), after(offset));
        let returns = |offset| matches!(self.instruction(offset), Some((Kind::Return, _)));
        [start, second].contains(&Some(offset)) || [offset].into_iter().chain(next).any(returns)
    }

    /// Whether `offset` lies in the function `main`.
    pub fn is_main(&mut self, offset: FileOffset) -> bool {
        let find = || {
            let binary = self.binary.upgrade()?;
            let symbols = Symbols::read(&binary, &Search::default());
            let main = symbols.named("main")?;
            let start = binary.elf.file_offset(main.start)?;
            Some(start..FileOffset(start.0.checked_add(main.size.try_into().ok()?)?))
        };
        self.main.get_or_insert_with(|| find().unwrap_or_default()).contains(&offset)
    }

    fn described(&self, address: LinkAddress) -> Option<(&Table, u64)> {
        self.tables.iter().find_map(|table| {
            let started = table.functions.partition_point(|function| function.start <= address.0);
            let function = table.functions[..started].last()?;
            (address.0 < function.end).then_some((table, function.start))
        })
    }

    fn read_instruction(&self, offset: FileOffset) -> Option<(Kind, u8)> {
        let segment = self.text.iter().find(|segment| segment.link_address(offset).is_some())?;
        let start = u64::from(offset.0);
        let code = self
            .binary
            .upgrade()?
            .elf
            .bytes(start, LONGEST.min(segment.size - (start - segment.offset)))
            .ok()?;
        let shortest = (1..=code.len())
            .find_map(|length| decode_bytes(self.machine, &code[..length], LinkAddress(0)).ok());
        shortest?.first().map(|instruction| (instruction.kind, instruction.length))
    }

    fn check_call(&self, site: FileOffset) -> Option<bool> {
        let binary = self.binary.upgrade()?;
        let end = link_address(&self.text, site)?.0.checked_add(1)?;
        // x86 cannot be decoded backwards, so try each length that a call can have.
        let mut candidates = (2..=8).filter_map(|length| {
            let code = decode(&binary.elf, LinkAddress(end.checked_sub(length)?)..LinkAddress(end)).ok()?;
            <[_; 1]>::try_from(code).ok()
        });
        Some(candidates.any(|[call]| match call.kind {
            Kind::IndirectCall => true,
            Kind::Call => call.target.is_some_and(|target| self.described(target).is_none()),
            _ => false,
        }))
    }
}

impl Table {
    fn new(name: &str, section: Option<Section>, base: u64) -> Self {
        let Section { address, bytes } =
            section.unwrap_or(Section { address: LinkAddress(0), bytes: Vec::new() });
        let bases = BaseAddresses::default().set_eh_frame(address.0);
        let size = bytes.len();
        let mut info = ExplicitModuleSectionInfo { base_svma: base, ..Default::default() };
        let functions;
        if name == ".eh_frame" {
            functions = functions_of(&gimli::EhFrame::new(&bytes, LittleEndian), &bases, base);
            info.eh_frame_svma = Some(address.0..address.0.saturating_add(size as u64));
            info.eh_frame = Some(bytes);
        } else {
            functions = functions_of(&gimli::DebugFrame::new(&bytes, LittleEndian), &bases, base);
            info.debug_frame = Some(bytes);
        }
        let functions = functions.unwrap_or_default();
        // framehop keeps an index of its own, of eight bytes a function.
        let bytes = size + functions.len() * (size_of::<Range<u64>>() + 8);
        Self { module: framehop::Module::new(String::new(), base..u64::MAX, base, info), functions, bytes }
    }
}

/// The functions that `section` describes, unless framehop would refuse it as a whole.
fn functions_of<'a, S: UnwindSection<EndianSlice<'a, LittleEndian>>>(
    section: &S,
    bases: &BaseAddresses,
    base: u64,
) -> Option<Vec<Range<u64>>> {
    let mut functions = Vec::new();
    let mut entries = section.entries(bases);
    while let Some(entry) = entries.next().ok()? {
        if let CieOrFde::Fde(partial) = entry {
            let entry = partial.parse(S::cie_from_offset).ok()?;
            u32::try_from(entry.initial_address().checked_sub(base)?).ok()?;
            functions.push(entry.initial_address()..entry.end_address());
        }
    }
    functions.sort_unstable_by_key(|function| (function.start, function.end));
    Some(functions)
}

fn remember<T: Copy>(answers: &mut HashMap<FileOffset, T>, offset: FileOffset, answer: T) -> T {
    if answers.len() >= REMEMBERED {
        answers.clear();
    }
    *answers.entry(offset).or_insert(answer)
}

fn link_address(text: &[Segment], offset: FileOffset) -> Option<LinkAddress> {
    text.iter().find_map(|segment| segment.link_address(offset))
}
