//! The decoded blocks of one address space.
//!
//! A pause trusts the cache and reads no code that it has seen before. [`Code::confirm`] compares the
//! pages that a trace ran with the process afterwards, which catches JIT compilers, `dlclose` and `exec`.

use std::hint::black_box;
use std::mem::MaybeUninit;

use foldhash::HashMap;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory};

use super::decode::{Detail, Op, decode};
use super::memory::{Memory, PAGE, page_of, read_target};
use crate::trace::End;

const MAX_INSTRUCTION: usize = 15;
const MAX_BLOCK: usize = 64;
/// More pages of new code than most traces reach.
const SPARE_PAGES: usize = 16;
/// What a second-level cache holds. The first instructions to be decoded are mostly the hottest.
const WARMED_OPS: usize = 12_000;

/// The start of a block that has been dropped. No code lies there.
const DROPPED: u64 = u64::MAX;

/// Instructions that run one after another. Only the last can be a branch, and all start in one page.
#[derive(Clone, Copy)]
pub(super) struct Block {
    start: u64,
    /// The address of the last instruction, and the one after it.
    pub last: u64,
    pub end: u64,
    first_op: u32,
    length: u16,

    /// The blocks that followed last time, when the branch was not taken and when it was.
    successors: [u32; 2],
    /// The last trace that ran this block.
    trace: u64,
}

impl Block {
    pub fn ops(&self) -> std::ops::Range<usize> {
        self.first_op as usize..self.first_op as usize + usize::from(self.length)
    }
}

struct Page {
    bytes: Box<[u8; PAGE]>,
    blocks: Vec<u32>,
}

pub(super) struct Code {
    pub ops: Vec<Op>,
    pub details: Vec<Detail>,
    pub blocks: Vec<Block>,
    by_start: HashMap<u64, u32>,
    pages: HashMap<u64, Page>,
    spare_pages: Vec<Box<[u8; PAGE]>>,
    factory: InstructionInfoFactory,
    trace: u64,
    /// The pages that the current trace ran, with repeats.
    pages_run: Vec<u64>,
}

/// Reserves room for `more` items, and writes to each page of it.
fn reserve_mapped<T>(table: &mut Vec<T>, more: usize) {
    table.reserve(more);
    let pages = table.spare_capacity_mut()[..more].iter_mut().step_by(PAGE / size_of::<T>());
    pages.for_each(|slot| *slot = MaybeUninit::zeroed());
}

impl Code {
    pub fn new() -> Self {
        Self {
            ops: Vec::new(),
            details: Vec::new(),
            blocks: Vec::new(),
            by_start: HashMap::default(),
            pages: HashMap::default(),
            spare_pages: Vec::new(),
            factory: InstructionInfoFactory::new(),
            trace: 0,
            pages_run: Vec::new(),
        }
    }

    /// Does beforehand what would hold up a pause: growing tables, page faults, and cache misses.
    pub fn make_room(&mut self, ops: usize) {
        reserve_mapped(&mut self.ops, ops);
        reserve_mapped(&mut self.details, ops);
        reserve_mapped(&mut self.blocks, ops / 2);
        self.by_start.reserve(ops / 2);
        self.spare_pages.resize_with(SPARE_PAGES, || Box::new([1; PAGE]));
        self.ops.iter().take(WARMED_OPS).for_each(|op| _ = black_box(op.reads));
        self.blocks.iter().take(WARMED_OPS / 4).for_each(|block| _ = black_box(block.start));
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.ops.len() * (size_of::<Op>() + size_of::<Detail>())
            + self.blocks.len() * size_of::<Block>() * 2
            + (self.pages.len() + self.spare_pages.len()) * PAGE
    }

    pub fn begin_trace(&mut self) {
        self.trace += 1;
        self.pages_run.clear();
    }

    /// The block at `address`. `after` is the block before it, and whether that one took its branch.
    #[inline(always)]
    pub fn block_at(
        &mut self,
        memory: &Memory,
        address: u64,
        after: Option<(u32, bool)>,
    ) -> Result<u32, End> {
        let guess = after.map(|(before, taken)| self.blocks[before as usize].successors[usize::from(taken)]);
        let id = match guess {
            Some(id) if self.blocks[id as usize].start == address && address != DROPPED => id,
            _ => {
                let id = self.find_or_decode(memory, address)?;
                if let Some((before, taken)) = after {
                    self.blocks[before as usize].successors[usize::from(taken)] = id;
                }
                id
            }
        };
        let block = &mut self.blocks[id as usize];
        if block.trace != self.trace {
            block.trace = self.trace;
            self.pages_run.extend([page_of(block.start), page_of(block.end - 1)]);
        }
        Ok(id)
    }

    #[inline(never)]
    fn find_or_decode(&mut self, memory: &Memory, start: u64) -> Result<u32, End> {
        if let Some(&id) = self.by_start.get(&start) {
            return Ok(id);
        }
        let first_op = self.ops.len();
        let (mut last, mut end) = (start, start);
        while self.ops.len() - first_op < MAX_BLOCK && page_of(end) == page_of(start) {
            let instruction = match self.instruction_at(memory, end) {
                Ok(instruction) => instruction,
                Err(end) if self.ops.len() == first_op => return Err(end),
                Err(_) => break,
            };
            let (op, detail) = decode(instruction, &mut self.factory);
            self.ops.push(op);
            self.details.push(detail);

            (last, end) = (end, instruction.next_ip());
            if instruction.flow_control() != FlowControl::Next {
                break;
            }
        }
        let id = self.blocks.len() as u32;
        let (first_op, length) = (first_op as u32, (self.ops.len() - first_op) as u16);
        self.blocks.push(Block { start, last, end, first_op, length, successors: [id; 2], trace: 0 });
        self.by_start.insert(start, id);
        for page in page_of(start)..=page_of(end - 1) {
            self.page(memory, page)?.blocks.push(id);
        }
        Ok(id)
    }

    fn instruction_at(&mut self, memory: &Memory, address: u64) -> Result<Instruction, End> {
        // Before BMI1 and LZCNT, the CPU runs `tzcnt` as `bsf` and `lzcnt` as `bsr`.
        let options = if is_x86_feature_detected!("bmi1") { 0 } else { DecoderOptions::NO_MPFX_0FBC }
            | if is_x86_feature_detected!("lzcnt") { 0 } else { DecoderOptions::NO_MPFX_0FBD };
        let mut bytes = [0; MAX_INSTRUCTION];
        let offset = address as usize % PAGE;
        let mut length = MAX_INSTRUCTION.min(PAGE - offset);
        bytes[..length].copy_from_slice(&self.page(memory, page_of(address))?.bytes[offset..offset + length]);
        if length < MAX_INSTRUCTION
            && let Ok(next) = self.page(memory, page_of(address) + 1)
        {
            bytes[length..].copy_from_slice(&next.bytes[..MAX_INSTRUCTION - length]);
            length = MAX_INSTRUCTION;
        }
        let decode = |options| Decoder::with_ip(64, &bytes[..length], address, options).decode();
        let instruction = decode(options);
        // Intel and AMD disagree about a branch with an operand-size prefix.
        let disputed = instruction.flow_control() != FlowControl::Next
            && bytes[..instruction.len()].contains(&0x66)
            && decode(options | DecoderOptions::AMD).code() != instruction.code();
        if instruction.is_invalid() || disputed { Err(End::UnsupportedInstruction) } else { Ok(instruction) }
    }

    fn page(&mut self, memory: &Memory, page: u64) -> Result<&mut Page, End> {
        use std::collections::hash_map::Entry;
        Ok(match self.pages.entry(page) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let tid = memory.source()?;
                let mut bytes = self.spare_pages.pop().unwrap_or_else(|| Box::new([0; PAGE]));
                read_target(tid, page * PAGE as u64, &mut *bytes)?;
                entry.insert(Page { bytes, blocks: Vec::new() })
            }
        })
    }

    /// Whether the code that the last trace ran is what the process holds. Drops the pages that are not.
    pub fn confirm(&mut self, memory: &Memory) -> bool {
        self.pages_run.sort_unstable();
        self.pages_run.dedup();
        let mut current = [0; PAGE];
        let mut confirmed = true;
        for number in &self.pages_run {
            let Some(page) = self.pages.get(number) else { continue };
            confirmed &= !memory.has_changed(*number, &*page.bytes);
            if read_target(memory.tid(), number * PAGE as u64, &mut current).is_ok() && current == *page.bytes
            {
                continue;
            }
            confirmed = false;
            for &id in &page.blocks {
                self.by_start.remove(&std::mem::replace(&mut self.blocks[id as usize].start, DROPPED));
            }
            self.pages.remove(number);
        }
        confirmed
    }
}
