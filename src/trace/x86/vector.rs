//! Runs SSE, AVX and AVX-512 instructions: fetches their operands and writes their results, with masks,
//! broadcasts and the upper bytes of each encoding. `lanes` and `float` say what each one computes.

use std::cell::Cell;

use iced_x86::{EncodingKind, Instruction, OpKind, Register, RoundingControl};

use super::decode::{Detail, Op};
use super::registers::{FLOAT_CONTROL, FLOAT_STATUS, Flags, Places, Vector, place};
use super::{Machine, float, lanes, ones, signed};
use crate::trace::End;

/// What an instruction computes from. Its last two operands, immediates aside, are `a` and `b`.
pub(super) struct Inputs {
    pub a: Vector,
    pub b: Vector,
    /// The destination's old value, or the selector of a variable blend.
    pub c: Vector,
    pub immediate: Option<u8>,
    /// The bytes in a lane of the result.
    pub lane: usize,
    /// The bytes of the whole operation, and of `b` alone.
    pub width: usize,
    pub b_width: usize,
    /// Set by floating point that may have raised an exception flag other than "inexact".
    pub exceptional: Cell<bool>,
    /// Set when the result is not certain, such as the payload of a NaN.
    pub uncertain: Cell<bool>,
}

/// Lane `index` of `vector`, where lanes have `size` bytes. Lanes past the end are zero.
#[inline(always)]
pub(super) fn lane(vector: &Vector, index: usize, size: usize) -> u64 {
    let start = index * size;
    let word = vector.as_chunks::<8>().0.get(start / 8).map_or(0, |word| u64::from_le_bytes(*word));
    word >> (start % 8 * 8) & ones(size as u8)
}

impl Inputs {
    pub fn a(&self, index: usize) -> u64 {
        lane(&self.a, index, self.lane)
    }

    pub fn b(&self, index: usize) -> u64 {
        lane(&self.b, index, self.lane)
    }

    pub fn c(&self, index: usize) -> u64 {
        lane(&self.c, index, self.lane)
    }

    pub fn signed(&self, value: u64) -> i64 {
        signed(value, self.lane as u8)
    }

    pub fn control(&self) -> usize {
        self.immediate.unwrap_or(0).into()
    }
}

/// Gives one lane of a result.
pub(super) type LaneFn = fn(&Inputs, usize) -> u64;

#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// The first bytes of `b`, up to this many, and zeroes after them.
    Move(usize),
    /// Every lane is computed. A mask or a general register gets one bit for each.
    Lanes(LaneFn),
    /// The first lane is computed, and the rest come from `a`.
    Scalar(LaneFn),
    /// The same, but the rest of the destination stays.
    Accumulate(LaneFn),
    /// The result is one integer.
    Value(LaneFn),
    Flags(fn(&Inputs) -> Flags),
    /// `pcmpistri`, which gives an index in ECX and the flags.
    StringIndex,
}

#[derive(Clone, Copy)]
pub(super) struct VectorOp {
    shape: Shape,
    lane: u8,
    floating: bool,
    /// The registers that it reads beyond their first 16 bytes.
    wide_reads: Places,
}

impl VectorOp {
    pub fn of(instruction: &Instruction, wide_reads: Places) -> Option<Self> {
        let encoding = instruction.encoding();
        if !matches!(encoding, EncodingKind::Legacy | EncodingKind::VEX | EncodingKind::EVEX)
            || instruction.rounding_control() != RoundingControl::None
            || instruction.suppress_all_exceptions()
            || instruction.is_string_instruction()
        {
            return None;
        }
        // The forms of one operation differ only in a leading V and in a suffix for the lane size.
        let name = format!("{:?}", instruction.mnemonic()).to_ascii_lowercase();
        let name = name.strip_prefix('v').unwrap_or(&name);
        let moved = lanes::operation(name, instruction);
        let (shape, lane) = moved.or_else(|| float::operation(name, instruction))?;
        let maskable = matches!(shape, Shape::Move(64) | Shape::Lanes(_));
        (maskable || !instruction.has_op_mask()).then_some(Self {
            shape,
            lane: lane as u8,
            floating: moved.is_none(),
            wide_reads,
        })
    }
}

impl Machine {
    #[inline(never)]
    pub(super) fn vector(&mut self, op: &Op, detail: &Detail) -> Result<(), End> {
        let (instruction, vector) = (&detail.instruction, detail.vector.as_ref().ok_or(End::UnknownValue)?);
        if vector.wide_reads & self.registers.unknown_upper != 0
            || vector.floating && self.registers.unknown & FLOAT_CONTROL != 0
        {
            return Err(End::UnknownValue);
        }
        let size = usize::from(vector.lane);
        let mut result = [0; 64];
        if let Shape::Move(limit) = vector.shape {
            let (source, width) = self.fetch(op, instruction, 1)?;
            result[..width.min(limit)].copy_from_slice(&source[..width.min(limit)]);
            return self.deliver(op, instruction, result, size);
        }

        let inputs = self.inputs(op, instruction, size)?;
        let mut set = |index: usize, value: u64| {
            result[index * size..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
        };
        let destination = instruction.op0_register();
        let mut flags = None;
        match vector.shape {
            Shape::Lanes(compute) if destination.is_k() || destination.is_gpr() => {
                let bits = (0..inputs.width / size).map(|index| (compute(&inputs, index) & 1) << index);
                result[..8].copy_from_slice(&(bits.sum::<u64>() & self.mask(instruction)).to_le_bytes());
            }
            Shape::Lanes(compute) => (0..inputs.width / size).for_each(|i| set(i, compute(&inputs, i))),
            Shape::Scalar(compute) | Shape::Accumulate(compute) => {
                set(0, compute(&inputs, 0));
                let rest = if matches!(vector.shape, Shape::Scalar(_)) { &inputs.a } else { &inputs.c };
                result[size..16].copy_from_slice(&rest[size..16]);
            }
            Shape::Value(compute) => set(0, compute(&inputs, 0)),
            Shape::Flags(compute) => flags = Some(compute(&inputs)),
            Shape::StringIndex => {
                let (index, string_flags) = lanes::string_index(&inputs);
                self.registers.general[Register::RCX.number()] = index;
                flags = Some(string_flags);
            }
            Shape::Move(_) => {}
        }
        if inputs.uncertain.get() {
            return Err(End::UnknownValue);
        }
        // Nearly every program has long since set the sticky "inexact" flag, so the flags stay as they are.
        const INEXACT: u32 = 0x20;
        if vector.floating && (inputs.exceptional.get() || self.registers.mxcsr & INEXACT == 0) {
            self.registers.unknown |= FLOAT_STATUS;
        }
        match flags {
            Some(flags) => self.registers.flags = flags,
            None => self.deliver(op, instruction, result, size)?,
        }
        Ok(())
    }

    fn inputs(&mut self, op: &Op, instruction: &Instruction, lane: usize) -> Result<Inputs, End> {
        let mut count = instruction.op_count();
        let immediate =
            (instruction.op_kind(count - 1) == OpKind::Immediate8).then(|| instruction.immediate8());
        count -= u32::from(immediate.is_some());
        // SSE's variable blends select by XMM0, and AVX's by a fourth operand.
        let third = match (count, instruction.encoding()) {
            (4, _) => instruction.op3_register(),
            (_, EncodingKind::Legacy) => Register::XMM0,
            _ => instruction.op0_register(),
        };
        count = count.min(3);
        let (b, b_width) = self.fetch(op, instruction, count - 1)?;
        let stores = instruction.op0_kind() == OpKind::Memory;
        let (a, a_width) =
            if count < 2 || stores { ([0; 64], 0) } else { self.fetch(op, instruction, count - 2)? };
        let width = match instruction.op0_register() {
            _ if stores => instruction.memory_size().size(),
            destination if destination.is_vector_register() => destination.size(),
            _ if count == 3 => a_width,
            _ => b_width,
        };
        let c = self.registers.vectors[third.number() % 32];
        let (exceptional, uncertain) = Default::default();
        Ok(Inputs { a, b, c, immediate, lane, width, b_width, exceptional, uncertain })
    }

    /// An operand's bytes, and how many it has.
    #[inline(always)]
    fn fetch(&mut self, op: &Op, instruction: &Instruction, number: u32) -> Result<(Vector, usize), End> {
        let mut value = [0; 64];
        if instruction.op_kind(number) == OpKind::Memory {
            let size = instruction.memory_size().size().clamp(1, 64);
            self.memory.read(self.address(op), &mut value[..size])?;
            if instruction.is_broadcast() {
                value = std::array::from_fn(|byte| value[byte % size]);
            }
            return Ok((value, size));
        }
        let register = instruction.op_register(number);
        if register.is_vector_register() {
            return Ok((self.registers.vectors[register.number()], register.size()));
        }
        let word = match register.is_k() {
            true => self.registers.masks[register.number()],
            false => self.get(op, op.operands[number as usize])?,
        };
        value[..8].copy_from_slice(&word.to_le_bytes());
        Ok((value, register.size()))
    }

    /// The lanes that the instruction writes.
    fn mask(&self, instruction: &Instruction) -> u64 {
        if instruction.has_op_mask() {
            self.registers.masks[instruction.op_mask().number()]
        } else {
            u64::MAX
        }
    }

    /// Writes `result`, whose lanes have `size` bytes, to the first operand.
    #[inline(always)]
    fn deliver(
        &mut self,
        op: &Op,
        instruction: &Instruction,
        mut result: Vector,
        size: usize,
    ) -> Result<(), End> {
        let (register, mask) = (instruction.op0_register(), self.mask(instruction));
        if instruction.op0_kind() == OpKind::Memory {
            let (address, width) = (self.address(op), instruction.memory_size().size().min(64));
            if mask == u64::MAX {
                return self.memory.write(address, &result[..width]);
            }
            for index in (0..width / size).filter(|index| mask >> index & 1 == 1) {
                self.memory
                    .write(address.wrapping_add((index * size) as u64), &result[index * size..][..size])?;
            }
        } else if register.is_vector_register() {
            let (old, width) = (&mut self.registers.vectors[register.number()], register.size());
            if instruction.encoding() == EncodingKind::Legacy {
                old[..16].copy_from_slice(&result[..16]);
                return Ok(());
            }
            if mask != u64::MAX {
                for byte in (0..width).filter(|byte| mask >> (byte / size) & 1 == 0) {
                    result[byte] = if instruction.zeroing_masking() { 0 } else { old[byte] };
                }
            }
            result[width..].fill(0);
            *old = result;
            self.registers.unknown_upper &= !place(register);
        } else if register.is_k() {
            self.registers.masks[register.number()] = lane(&result, 0, 8);
        } else {
            self.put(op, op.operands[0], lane(&result, 0, 8))?;
        }
        Ok(())
    }
}
