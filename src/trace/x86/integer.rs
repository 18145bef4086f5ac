//! Runs the common integer instructions: moves, arithmetic, the stack and branches.
//!
//! A handler runs only when every register and flag that it reads is known. One that meets unknown
//! memory returns [`End::UnknownValue`] before it changes a register.

use iced_x86::RflagsBits;

use super::decode::{Detail, Kind, Location, Op, Operand};
use super::registers::{Flags, RSP, flag_places};
use super::{Machine, ones, signed};
use crate::trace::End;

const RESULT_FLAGS: u32 = RflagsBits::ZF | RflagsBits::SF | RflagsBits::PF;

impl Machine {
    #[inline(always)]
    pub(super) fn execute(&mut self, op: &Op, detail: &Detail) -> Result<(), End> {
        let [first, second, third] = op.operands;
        let size = first.size;
        match op.kind {
            Kind::Nop => Ok(()),
            Kind::Move => {
                let value = self.get(op, second)?;
                self.put(op, first, value)
            }
            Kind::MoveSigned => {
                let value = signed(self.get(op, second)?, second.size);
                self.put(op, first, value as u64)
            }
            Kind::MoveIf => {
                let (old, new) = (self.get(op, first)?, self.get(op, second)?);
                self.put(op, first, if self.registers.flags.satisfy(op.condition) { new } else { old })
            }
            Kind::SetIf => self.put(op, first, u64::from(self.registers.flags.satisfy(op.condition))),
            Kind::LoadAddress => self.put(op, first, self.offset(op)),
            Kind::Add => self.update(op, |machine, a, b| machine.add(a, b, false, size)),
            Kind::Subtract => self.update(op, |machine, a, b| machine.subtract(a, b, false, size)),
            Kind::And => self.update(op, |machine, a, b| machine.logical(a & b, size)),
            Kind::Or => self.update(op, |machine, a, b| machine.logical(a | b, size)),
            Kind::Xor => self.update(op, |machine, a, b| machine.logical(a ^ b, size)),
            Kind::Compare => {
                let (a, b) = (self.get(op, first)?, self.get(op, second)?);
                self.subtract(a, b, false, size);
                Ok(())
            }
            Kind::Test => {
                let (a, b) = (self.get(op, first)?, self.get(op, second)?);
                self.logical(a & b, size);
                Ok(())
            }
            Kind::Increment | Kind::Decrement => self.update(op, |machine, a, _| {
                let carry = machine.registers.flags.carry;
                let result =
                    machine.add(a, if op.kind == Kind::Increment { 1 } else { u64::MAX }, false, size);
                machine.registers.flags.carry = carry;
                result
            }),
            Kind::ShiftLeft | Kind::ShiftRight | Kind::ShiftSigned => {
                self.update(op, |machine, value, count| machine.shift(op.kind, value, count, size))
            }
            Kind::Multiply => {
                let other = if detail.instruction.op_count() == 3 { third } else { first };
                let (a, b) = (signed(self.get(op, second)?, size), signed(self.get(op, other)?, size));
                let (product, wrapped) = a.overflowing_mul(b);
                self.set_carry_and_overflow(wrapped || signed(product as u64, size) != product);
                self.put(op, first, product as u64)
            }
            Kind::Push => {
                let value = self.get(op, first)?;
                self.push(value)
            }
            Kind::Pop => {
                let value = self.pop()?;
                self.put(op, first, value)
            }
            Kind::Call => {
                let target = self.get(op, first)?;
                self.push(self.registers.ip)?;
                self.jump = Some(target);
                Ok(())
            }
            Kind::Return => self.pop().map(|target| self.jump = Some(target)),
            Kind::Jump => self.get(op, first).map(|target| self.jump = Some(target)),
            Kind::JumpIf => {
                self.jump = self.registers.flags.satisfy(op.condition).then_some(op.immediate);
                Ok(())
            }
            Kind::Arithmetic => self.arithmetic(op, &detail.instruction),
            Kind::Vector => self.vector(op, detail),
            Kind::Unmodelled => Err(End::UnknownValue),
        }
    }

    #[inline(always)]
    fn offset(&self, op: &Op) -> u64 {
        let scaled = self.registers.slot(op.index).wrapping_mul(u64::from(op.scale));
        self.registers.slot(op.base).wrapping_add(scaled).wrapping_add(op.displacement)
    }

    #[inline(always)]
    pub(super) fn address(&self, op: &Op) -> u64 {
        self.offset(op).wrapping_add(self.registers.slot(op.segment))
    }

    /// An operand's value, zero-extended unless it is an immediate.
    #[inline(always)]
    pub(super) fn get(&mut self, op: &Op, operand: Operand) -> Result<u64, End> {
        if operand.location == Location::Register {
            Ok(self.registers.slot(operand.slot) & ones(operand.size))
        } else if operand.location == Location::Immediate {
            Ok(op.immediate)
        } else if operand.location == Location::Memory {
            self.memory.load(self.address(op), operand.size)
        } else {
            Ok(self.registers.slot(operand.slot) >> 8 & 0xff)
        }
    }

    #[inline(always)]
    pub(super) fn put(&mut self, op: &Op, operand: Operand, value: u64) -> Result<(), End> {
        if operand.location == Location::Memory {
            return self.memory.store(self.address(op), operand.size, value);
        }
        let (register, mask) = (self.registers.slot_mut(operand.slot), ones(operand.size));
        *register = match operand.location {
            Location::HighByte => *register & !0xff00 | (value & 0xff) << 8,
            _ => (if operand.size < 4 { *register & !mask } else { 0 }) | value & mask,
        };
        Ok(())
    }

    /// Replaces the first operand with a function of the first two.
    #[inline(always)]
    pub(super) fn update(
        &mut self,
        op: &Op,
        with: impl FnOnce(&mut Self, u64, u64) -> u64,
    ) -> Result<(), End> {
        let (a, b) = (self.get(op, op.operands[0])?, self.get(op, op.operands[1])?);
        let result = with(self, a, b);
        self.put(op, op.operands[0], result)
    }

    #[inline(always)]
    fn push(&mut self, value: u64) -> Result<(), End> {
        let top = self.registers.slot(RSP).wrapping_sub(8);
        self.memory.store(top, 8, value)?;
        *self.registers.slot_mut(RSP) = top;
        Ok(())
    }

    #[inline(always)]
    fn pop(&mut self) -> Result<u64, End> {
        let top = self.registers.slot(RSP);
        let value = self.memory.load(top, 8)?;
        *self.registers.slot_mut(RSP) = top.wrapping_add(8);
        Ok(value)
    }

    /// Sets the flags for `result`, with carry and overflow clear, and returns it.
    #[inline(always)]
    pub(super) fn logical(&mut self, result: u64, size: u8) -> u64 {
        let value = signed(result, size);
        self.registers.flags = Flags {
            carry: false,
            overflow: false,
            zero: value == 0,
            sign: value < 0,
            parity_of: result as u8,
        };
        result
    }

    #[inline(always)]
    pub(super) fn add(&mut self, a: u64, b: u64, carry: bool, size: u8) -> u64 {
        let sum = self.logical(a.wrapping_add(b).wrapping_add(u64::from(carry)), size);
        self.registers.flags.carry = signed(a & b | (a | b) & !sum, size) < 0;
        self.registers.flags.overflow = signed((a ^ sum) & (b ^ sum), size) < 0;
        sum
    }

    #[inline(always)]
    pub(super) fn subtract(&mut self, a: u64, b: u64, borrow: bool, size: u8) -> u64 {
        let difference = self.add(a, !b, !borrow, size);
        self.registers.flags.carry ^= true;
        difference
    }

    pub(super) fn set_carry_and_overflow(&mut self, value: bool) {
        (self.registers.flags.carry, self.registers.flags.overflow) = (value, value);
    }

    #[inline(always)]
    fn shift(&mut self, kind: Kind, value: u64, count: u64, size: u8) -> u64 {
        let count = shift_count(count, size);
        if count == 0 {
            return value;
        }
        let (result, carry) = match kind {
            Kind::ShiftLeft => (value << count, signed(value << (count - 1), size) < 0),
            Kind::ShiftRight => (value >> count, value >> (count - 1) & 1 == 1),
            _ => ((signed(value, size) >> count) as u64, signed(value, size) >> (count - 1) & 1 == 1),
        };
        self.finish_shift(value, result, carry, count, size)
    }

    /// Sets the flags after a shift by a `count` above zero, and says which of them are defined.
    #[inline(always)]
    pub(super) fn finish_shift(&mut self, value: u64, result: u64, carry: bool, count: u32, size: u8) -> u64 {
        self.logical(result, size);
        self.registers.unknown &= !flag_places(RESULT_FLAGS);
        self.finish_rotation(value, result, carry, count, size);
        if count >= u32::from(size) * 8 {
            self.registers.unknown |= flag_places(RflagsBits::CF);
        }
        result
    }

    /// The same for a rotation, which sets carry and overflow alone.
    #[inline(always)]
    pub(super) fn finish_rotation(&mut self, value: u64, result: u64, carry: bool, count: u32, size: u8) {
        self.registers.flags.carry = carry;
        self.registers.flags.overflow = signed(value ^ result, size) < 0;
        self.registers.unknown &= !flag_places(RflagsBits::CF | RflagsBits::OF);
        if count != 1 {
            self.registers.unknown |= flag_places(RflagsBits::OF);
        }
    }
}

#[inline(always)]
pub(super) fn shift_count(count: u64, size: u8) -> u32 {
    count as u32 & if size == 8 { 63 } else { 31 }
}
