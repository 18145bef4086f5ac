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

/// The instructions that one trace may decode, at about 0.2 µs each.
const MAX_DECODED: usize = 1500;
/// The address spaces whose decoded code is kept.
const MAX_SPACES: NonZeroUsize = NonZeroUsize::new(8).unwrap();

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
    cost: u32,
    string_bytes: u64,
    factory: InstructionInfoFactory,
}

/// How far a trace got.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The instructions that it ran.
    pub instructions: u32,
    /// The time that the CPU is estimated to take over them, in units of one simple instruction.
    pub cost: u32,
    /// Why it ended short of the length asked for, if it did.
    pub early_end: Option<End>,
}

/// Traces one thread at a time, and keeps decoded code between traces.
pub struct Interpreter {
    machine: Machine,
    /// The most recently used is that of the last trace.
    spaces: LruCache<u64, Code>,
    branches: Vec<Branch>,
}

impl Default for Interpreter {
    fn default() -> Self {
        let machine = Machine {
            registers: Registers::blank(),
            memory: Memory::new(),
            jump: None,
            cost: 0,
            string_bytes: 0,
            factory: InstructionInfoFactory::new(),
        };
        Self { machine, spaces: LruCache::new(MAX_SPACES), branches: Vec::with_capacity(MAX_BRANCHES) }
    }
}

impl Interpreter {
    /// Does the allocation that the next trace in `space` could need, so that its pause is shorter.
    pub fn prepare(&mut self, space: u64) {
        self.spaces.get_or_insert_mut(space, Code::new).make_room(MAX_DECODED * 2);
    }

    /// Follows the stopped thread `tid` from `registers`, up to the first taken branch at which the
    /// cost has reached `length`.
    ///
    /// Threads that give the same `space` share decoded code. The result counts only once
    /// [`Self::confirm`] has agreed.
    pub fn trace(&mut self, tid: Tid, space: u64, registers: &Registers, length: u32) -> Outcome {
        let (machine, code) = (&mut self.machine, self.spaces.get_or_insert_mut(space, Code::new));
        machine.registers.clone_from(registers);
        machine.memory.reset(tid);
        (machine.cost, machine.string_bytes) = (0, 0);
        code.begin_trace();
        self.branches.clear();
        let mut instructions = 0;
        let early_end = machine.run(code, length, &mut self.branches, &mut instructions).err();
        Outcome { instructions, cost: machine.total_cost(), early_end }
    }

    /// Whether the last trace ran the code that the process really holds. The thread may be running again.
    pub fn confirm(&mut self) -> bool {
        self.spaces.iter_mut().next().is_some_and(|(_, code)| code.confirm(&self.machine.memory))
    }

    /// The taken branches of the last trace, oldest first.
    pub fn branches(&self) -> &[Branch] {
        &self.branches
    }

    /// The registers at the end of the last trace.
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
        Some(Stack { sp, bp: registers.get(Register::RBP).unwrap_or(0), bytes: &room[..length] })
    }
}

impl Machine {
    fn total_cost(&self) -> u32 {
        self.cost + self.memory.pages_copied() as u32 * timing::PAGE_TOUCHED
    }

    fn run(
        &mut self,
        code: &mut Code,
        length: u32,
        branches: &mut Vec<Branch>,
        done: &mut u32,
    ) -> Result<(), End> {
        let decode_limit = code.ops.len() + MAX_DECODED;
        let mut after = None;
        loop {
            let id = code.block_at(self.memory.tid(), self.registers.ip, after)?;
            let block = code.blocks[id as usize];
            let range = block.first_op as usize..block.first_op as usize + usize::from(block.length);
            (self.registers.ip, self.jump) = (block.end, None);
            for (index, (op, detail)) in code.ops[range.clone()].iter().zip(&code.details[range]).enumerate()
            {
                let known = op.reads & self.registers.unknown == 0;
                let result = match if known { self.execute(op, detail) } else { Err(End::UnknownValue) } {
                    Ok(()) => {
                        self.registers.unknown = self.registers.unknown & !op.defines | op.undefines;
                        continue;
                    }
                    Err(End::UnknownValue) => self.step_over(op, &detail.instruction),
                    Err(end) => Err(end),
                };
                if result.is_err() {
                    self.registers.ip = detail.instruction.ip();
                    *done += index as u32;
                    return result;
                }
            }
            *done += u32::from(block.length);
            self.cost += u32::from(block.cost);
            after = Some((id, self.jump.is_some()));
            if let Some(target) = self.jump {
                self.registers.ip = target;
                self.cost += timing::TAKEN_BRANCH;
                branches.push(Branch { from: RuntimeAddress(block.last), to: RuntimeAddress(target) });
                if self.total_cost() >= length || branches.len() == MAX_BRANCHES {
                    return Ok(());
                }
            }
            if code.ops.len() > decode_limit || *done / 2 > length {
                return Err(End::WorkLimit);
            }
        }
    }
}
