//! Works out which branches a stopped x86-64 thread will take next, without running or changing it.
//!
//! The interpreter runs on a private copy of the thread's registers and memory. Every branch that it
//! gives is one that the thread takes, unless another thread or a signal steps in first.

mod arithmetic;
mod code;
mod decode;
mod float;
mod integer;
mod lanes;
mod memory;
mod registers;
mod timing;
mod unknown;
mod vector;

use std::num::NonZeroUsize;

use iced_x86::{InstructionInfoFactory, Register};
use lru::LruCache;

use self::code::Code;
use self::memory::Memory;
pub use self::registers::Registers;
use super::{End, MAX_BRANCHES, Stack};
use crate::address::{Branch, RuntimeAddress, Tid};

/// The work of copying a page and of decoding an instruction, where running one is 1.
const PAGE_WORK: usize = 100;
const DECODE_WORK: usize = 10;
/// The work by which a trace may run over its length in search of a taken branch.
const MAX_STRAIGHT_WORK: usize = 2000;
/// More instructions than one trace decodes.
const DECODE_ROOM: usize = 2000;
const STRING_BYTES_PER_CYCLE: u64 = 16;
/// The model of time errs most at its extremes, so its result is drawn towards the usual speed.
const TRUST_IN_MODEL: f64 = 0.9;
const USUAL_CYCLES_PER_INSTRUCTION: f64 = 0.6;
/// The address spaces whose decoded code is kept, and the memory for them all.
const MAX_SPACES: NonZeroUsize = NonZeroUsize::new(32).unwrap();
const MAX_CODE_BYTES: usize = 32 << 20;

/// A mask of `size` bytes, from one to eight.
#[inline(always)]
fn ones(size: u8) -> u64 {
    u64::MAX.wrapping_shr(64u32.wrapping_sub(u32::from(size) * 8))
}

/// The low `size` bytes of `value`, sign-extended.
#[inline(always)]
fn signed(value: u64, size: u8) -> i64 {
    let unused = 64u32.wrapping_sub(u32::from(size) * 8);
    (value as i64).wrapping_shl(unused).wrapping_shr(unused)
}

/// The state that instructions act on.
struct Machine {
    /// While a block runs, `ip` is the address after it.
    registers: Registers,
    memory: Memory,
    /// Where the block's last instruction goes, if it takes a branch.
    jump: Option<u64>,
    string_bytes: u64,
    factory: InstructionInfoFactory,
}

/// How far a trace got.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The instructions that it ran.
    pub instructions: u32,

    /// Why it ended short of the length asked for, if it did.
    pub early_end: Option<End>,
}

/// The way that a trace went.
#[derive(Default)]
struct Path {
    branches: Vec<Branch>,
    /// Each block that ran to its end, and whether it took its branch.
    blocks: Vec<(u32, bool)>,
    /// For each instruction, the latest address accessed.
    addresses: Vec<u64>,
}

/// Traces one thread at a time, and keeps decoded code between traces.
pub struct Interpreter {
    machine: Machine,
    /// The most recently used is that of the last trace.
    spaces: LruCache<u64, Code>,
    path: Path,
    core: timing::Core,
}

impl Default for Interpreter {
    fn default() -> Self {
        let machine = Machine {
            registers: Registers::blank(),
            memory: Memory::new(),
            jump: None,

            string_bytes: 0,
            factory: InstructionInfoFactory::new(),
        };
        Self { machine, spaces: LruCache::new(MAX_SPACES), path: Path::default(), core: timing::Core::new() }
    }
}

impl Interpreter {
    /// Does the allocation that the next trace in `space` could need, so that its pause is shorter.
    pub fn prepare(&mut self, space: u64) {
        while self.spaces.iter().map(|(_, code)| code.bytes()).sum::<usize>() > MAX_CODE_BYTES {
            self.spaces.pop_lru();
        }
        self.spaces.get_or_insert_mut(space, Code::new).make_room(DECODE_ROOM);
    }

    /// Follows the stopped thread `tid` from `registers`, up to the first taken branch at which the
    /// work of tracing has reached `length`, counted in instructions.
    ///
    /// Threads that give the same `space` share decoded code. The result counts only once
    /// [`Self::confirm`] has agreed.
    pub fn trace(&mut self, tid: Tid, space: u64, registers: &Registers, length: u32) -> Outcome {
        self.trace_up_to(tid, space, registers, length, MAX_BRANCHES)
    }

    /// The same, for at most so many `branches`.
    pub fn trace_up_to(
        &mut self,
        tid: Tid,
        space: u64,
        registers: &Registers,
        length: u32,
        branches: usize,
    ) -> Outcome {
        let (machine, code) = (&mut self.machine, self.spaces.get_or_insert_mut(space, Code::new));
        machine.registers.clone_from(registers);
        machine.memory.reset(tid);
        machine.string_bytes = 0;
        code.begin_trace();
        let path = &mut self.path;
        path.branches.clear();
        path.blocks.clear();
        path.addresses.clear();
        let early_end = machine.run(code, length, branches, path).err();
        Outcome { instructions: path.addresses.len() as u32, early_end }
    }

    /// Takes a trace that ran its whole length further, by up to `length`, until it needs a page that it
    /// has not copied. The thread may be running again.
    pub fn extend(&mut self, length: u32) {
        let (machine, path) = (&mut self.machine, &mut self.path);
        let Some((_, code)) = self.spaces.iter_mut().next().filter(|_| path.branches.len() < MAX_BRANCHES)
        else {
            return;
        };
        let before = (path.branches.len(), path.blocks.len(), path.addresses.len(), machine.string_bytes);
        machine.memory.seal();
        // The code before a system call would get more than its share, if traces were drawn out to reach it.
        if machine.run(code, length, MAX_BRANCHES, path).is_err_and(|end| end != End::WorkLimit) {
            path.branches.truncate(before.0);
            path.blocks.truncate(before.1);
            path.addresses.truncate(before.2);
            machine.string_bytes = before.3;
        }
    }

    /// The cycles that the CPU is estimated to take over the last trace. Ask once for each trace.
    pub fn estimate_cycles(&mut self) -> f64 {
        let Some((_, code)) = self.spaces.iter().next() else { return 0.0 };
        let (mut pipeline, mut addresses) = (self.core.begin(), self.path.addresses.iter());
        let mut targets = self.path.branches.iter().map(|branch| branch.to.0);
        for &(id, taken) in &self.path.blocks {
            let block = &code.blocks[id as usize];
            let details = &code.details[block.ops()];
            details
                .iter()
                .zip(&mut addresses)
                .for_each(|(detail, &address)| pipeline.issue(&detail.timing, address));
            let next = if taken { targets.next() } else { None };
            pipeline.go_on(&details[details.len() - 1].timing, block.last, next.unwrap_or(block.end), taken);
        }
        let modelled =
            f64::from(pipeline.cycles()) + (self.machine.string_bytes / STRING_BYTES_PER_CYCLE) as f64;
        let usual = self.path.addresses.len() as f64 * USUAL_CYCLES_PER_INSTRUCTION;
        modelled.powf(TRUST_IN_MODEL) * usual.powf(1.0 - TRUST_IN_MODEL)
    }

    /// Whether the last trace ran the code that the process really holds. The thread may be running again.
    pub fn confirm(&mut self) -> bool {
        self.spaces.iter_mut().next().is_some_and(|(_, code)| code.confirm(&self.machine.memory))
    }

    /// The taken branches of the last trace, oldest first.
    pub fn branches(&self) -> &[Branch] {
        &self.path.branches
    }

    /// The registers at the end of the last trace, if it has not been extended.
    pub fn registers(&self) -> &Registers {
        &self.machine.registers
    }

    /// The memory at the end of the last trace, if those bytes are known. The thread must still be stopped.
    pub fn read(&mut self, address: u64, into: &mut [u8]) -> Option<()> {
        self.machine.memory.read(address, into).ok()
    }

    /// The stack at the end of the last trace, copied into `room`. The thread must still be stopped.
    pub fn stack<'a>(&self, room: &'a mut [u8]) -> Option<Stack<'a>> {
        let registers = self.registers();
        let sp = registers.get(Register::RSP)?;
        let length = self.machine.memory.read_loosely(sp, room);
        Some(Stack {
            ip: registers.ip,
            sp,
            bp: registers.get(Register::RBP).unwrap_or(0),
            bytes: &room[..length],
        })
    }
}

impl Machine {
    fn run(&mut self, code: &mut Code, length: u32, branches: usize, path: &mut Path) -> Result<(), End> {
        let all_work = |path: &Path, memory: &Memory, code: &Code| {
            path.addresses.len() + memory.pages_copied() * PAGE_WORK + code.ops.len() * DECODE_WORK
        };
        let earlier_work = all_work(path, &self.memory, code);
        let mut after = None;
        loop {
            let id = code.block_at(&self.memory, self.registers.ip, after)?;
            let block = code.blocks[id as usize];
            (self.registers.ip, self.jump) = (block.end, None);
            for (op, detail) in code.ops[block.ops()].iter().zip(&code.details[block.ops()]) {
                let known = op.reads & self.registers.unknown == 0;
                match if known { self.execute(op, detail) } else { Err(End::UnknownValue) } {
                    Ok(()) => self.registers.unknown = self.registers.unknown & !op.defines | op.undefines,
                    Err(end) => {
                        let stepped = match end {
                            End::UnknownValue => self.step_over(op, &detail.instruction),
                            end => Err(end),
                        };
                        stepped.inspect_err(|_| self.registers.ip = detail.instruction.ip())?;
                    }
                }
                path.addresses.push(self.memory.last_address);
            }
            after = Some((id, self.jump.is_some()));
            path.blocks.extend(after);
            let work = all_work(path, &self.memory, code) - earlier_work;
            if let Some(target) = self.jump {
                self.registers.ip = target;
                path.branches.push(Branch { from: RuntimeAddress(block.last), to: RuntimeAddress(target) });
                if work >= length as usize || path.branches.len() >= branches {
                    return Ok(());
                }
            } else if work > length as usize + MAX_STRAIGHT_WORK {
                return Err(End::WorkLimit);
            }
        }
    }
}
