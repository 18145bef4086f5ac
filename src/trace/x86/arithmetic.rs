//! Runs the rarer instructions on general registers: wide arithmetic, bit manipulation, atomics and
//! string moves. An atomic acts on the private copy as if no other thread competed for it.

use iced_x86::{Code, Instruction, Mnemonic};

use super::decode::{Location, Op, Operand};
use super::integer::shift_count;
use super::memory::PAGE;
use super::registers::{FLOAT_STATUS, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP};
use super::{Machine, ones, signed};
use crate::trace::End;

impl Machine {
    #[inline(never)]
    pub(super) fn arithmetic(&mut self, op: &Op, instruction: &Instruction) -> Result<(), End> {
        use Mnemonic::*;
        let [first, second, third] = op.operands;
        let (size, flags) = (first.size, self.registers.flags);
        let bits = u32::from(size) * 8;
        match instruction.mnemonic() {
            Adc => self.update(op, |machine, a, b| machine.add(a, b, flags.carry, size)),
            Sbb => self.update(op, |machine, a, b| machine.subtract(a, b, flags.carry, size)),
            name @ (Adcx | Adox) => self.update(op, |machine, a, b| {
                let sum = machine.add(a, b, if name == Adcx { flags.carry } else { flags.overflow }, size);
                let carry = std::mem::replace(&mut machine.registers.flags, flags).carry;
                let flags = &mut machine.registers.flags;
                *(if name == Adcx { &mut flags.carry } else { &mut flags.overflow }) = carry;
                sum
            }),
            Neg => self.update(op, |machine, a, _| machine.subtract(0, a, false, size)),
            Not => self.update(op, |_, a, _| !a),
            Mul | Imul => self.multiply_wide(op, instruction.mnemonic() == Imul),
            Div | Idiv => self.divide(op, instruction.mnemonic() == Idiv),
            Mulx => {
                let product =
                    u128::from(self.registers.slot(RDX) & ones(size)) * u128::from(self.get(op, third)?);
                self.put(op, second, product as u64)?;
                self.put(op, first, (product >> bits) as u64)
            }
            Cbw => self.spread_sign(op, RAX, 1),
            Cwde => self.spread_sign(op, RAX, 2),
            Cdqe => self.spread_sign(op, RAX, 4),
            Cwd => self.spread_sign(op, RDX, 2),
            Cdq => self.spread_sign(op, RDX, 4),
            Cqo => self.spread_sign(op, RDX, 8),

            name @ (Rol | Ror) => self.update(op, |machine, value, count| {
                let count = shift_count(count, size);
                let result = rotate_right(value, if name == Ror { count } else { 64 - count }, size);
                if count != 0 {
                    let carry = if name == Ror { signed(result, size) < 0 } else { result & 1 == 1 };
                    machine.finish_rotation(value, result, carry, count, size);
                }
                result
            }),
            name @ (Shld | Shrd) if size >= 4 => {
                let count = shift_count(self.get(op, third)?, size);
                self.update(op, |machine, value, fill| {
                    let (result, carry) = match (count, name) {
                        (0, _) => return value,
                        (_, Shld) => (value << count | fill >> (bits - count), value >> (bits - count)),
                        _ => (value >> count | fill << (bits - count), value >> (count - 1)),
                    };
                    machine.finish_shift(value, result, carry & 1 == 1, count, size)
                })
            }
            Shlx | Shrx | Sarx | Rorx | Andn | Bextr | Bzhi | Pdep | Pext => {
                let (a, b) = (self.get(op, second)?, self.get(op, third)?);
                let result = self.combine_bits(instruction.mnemonic(), a, b, size);
                self.put(op, first, result)
            }
            name @ (Blsi | Blsr | Blsmsk | Tzcnt | Lzcnt | Popcnt) => self.update(op, |machine, _, value| {
                let (result, carry) = match name {
                    Blsi => (value.isolate_lowest_one(), value != 0),
                    Blsr => (value & value.wrapping_sub(1), value == 0),
                    Blsmsk => (value ^ value.wrapping_sub(1), value == 0),
                    Tzcnt => (value.trailing_zeros().min(bits).into(), value == 0),
                    Lzcnt => ((value.leading_zeros() - (64 - bits)).into(), value == 0),
                    _ => (value.count_ones().into(), false),
                };
                machine.logical(result, size);
                (machine.registers.flags.carry, machine.registers.flags.parity_of) = (carry, 1);
                result
            }),
            name @ (Bsf | Bsr) => {
                let value = self.get(op, second)?;
                self.registers.flags.zero = value == 0;
                match value.checked_ilog2() {
                    Some(top) => {
                        self.put(op, first, if name == Bsr { top } else { value.trailing_zeros() }.into())
                    }
                    // CPUs differ on whether the upper half is then cleared.
                    None if size == 4 && self.registers.slot(first.slot) >> 32 != 0 => Err(End::UnknownValue),
                    None => Ok(()),
                }
            }
            Bt | Bts | Btr | Btc => self.test_bit(op, instruction.mnemonic()),
            Bswap if size >= 4 => self.update(op, |_, value, _| value.swap_bytes() >> (64 - bits)),
            Movbe => {
                let value = self.get(op, second)?;
                self.put(op, first, value.swap_bytes() >> (64 - bits))
            }
            Crc32 => self.update(op, |_, crc, data| {
                const CASTAGNOLI: u64 = 0x82f6_3b78;
                (0..second.size * 8).fold(crc & ones(4) ^ data, |crc, _| crc >> 1 ^ ((crc & 1) * CASTAGNOLI))
            }),

            name @ (Xchg | Xadd) => {
                let (a, b) = (self.get(op, first)?, self.get(op, second)?);
                let result = if name == Xadd { self.add(a, b, false, size) } else { b };
                // The register may be part of the address.
                if first.location == Location::Memory {
                    self.put(op, first, result)?;
                    return self.put(op, second, a);
                }
                self.put(op, second, a)?;
                self.put(op, first, result)
            }
            Cmpxchg if first.location == Location::Memory => {
                let (found, new) = (self.get(op, first)?, self.get(op, second)?);
                self.subtract(self.registers.slot(RAX), found, false, size);
                if self.registers.flags.zero {
                    self.put(op, first, new)
                } else {
                    self.put(op, Operand::register(RAX, size), found)
                }
            }
            Cmpxchg16b => {
                let halves = [self.address(op), self.address(op).wrapping_add(8)];
                let found = [self.memory.load(halves[0], 8)?, self.memory.load(halves[1], 8)?];
                self.registers.flags.zero = found == [RAX, RDX].map(|slot| self.registers.slot(slot));
                [*self.registers.slot_mut(RAX), *self.registers.slot_mut(RDX)] = found;
                if self.registers.flags.zero {
                    self.memory.store(halves[0], 8, self.registers.slot(RBX))?;
                    self.memory.store(halves[1], 8, self.registers.slot(RCX))?;
                }
                Ok(())
            }

            Leave if instruction.code() == Code::Leaveq => {
                let frame = self.registers.slot(RBP);
                *self.registers.slot_mut(RBP) = self.memory.load(frame, 8)?;
                *self.registers.slot_mut(RSP) = frame.wrapping_add(8);
                Ok(())
            }
            Jrcxz => {
                self.jump = (self.registers.slot(RCX) == 0).then_some(op.immediate);
                Ok(())
            }
            name @ (Clc | Stc | Cmc) => {
                self.registers.flags.carry = name == Stc || name == Cmc && !flags.carry;
                Ok(())
            }
            Movsb | Movsw | Movsd | Movsq | Stosb | Stosw | Stosd | Stosq => self.string(op, instruction),
            Vzeroupper => {
                self.registers.vectors[..16].iter_mut().for_each(|vector| vector[16..].fill(0));
                self.registers.unknown_upper &= !(0xffff << 16);
                Ok(())
            }
            Stmxcsr | Vstmxcsr if self.registers.unknown & FLOAT_STATUS == 0 => {
                self.put(op, first, self.registers.mxcsr.into())
            }
            Fnstcw => self.put(op, first, self.registers.x87_control.ok_or(End::UnknownValue)?.into()),
            Ldmxcsr | Vldmxcsr => self.get(op, first).map(|value| self.registers.set_mxcsr(value as u32)),
            _ => Err(End::UnknownValue),
        }
    }

    /// Extends the sign of the low `size` bytes of RAX into the rest of RAX, or into RDX.
    fn spread_sign(&mut self, op: &Op, into: u8, size: u8) -> Result<(), End> {
        let value = signed(self.registers.slot(RAX), size);
        match into {
            RAX => self.put(op, Operand::register(RAX, size * 2), value as u64),
            _ => self.put(op, Operand::register(RDX, size), (value >> 63) as u64),
        }
    }

    fn combine_bits(&mut self, name: Mnemonic, a: u64, b: u64, size: u8) -> u64 {
        let low_bits = |value: u64, count: u64| value & !u64::MAX.unbounded_shl(count as u32 & 0xff);
        let set_bits = || (0..64).filter(|bit| b >> bit & 1 == 1).enumerate();
        match name {
            Mnemonic::Shlx => a << shift_count(b, size),
            Mnemonic::Shrx => a >> shift_count(b, size),
            Mnemonic::Sarx => (signed(a, size) >> shift_count(b, size)) as u64,
            Mnemonic::Rorx => rotate_right(a, shift_count(b, size), size),
            Mnemonic::Andn => self.logical(!a & b, size),
            Mnemonic::Bextr => self.logical(low_bits(a.unbounded_shr(b as u32 & 0xff), b >> 8), size),
            Mnemonic::Bzhi => {
                let result = self.logical(low_bits(a, b), size);
                self.registers.flags.carry = b & 0xff >= u64::from(size) * 8;
                result
            }
            Mnemonic::Pdep => set_bits().map(|(packed, spread)| (a >> packed & 1) << spread).sum(),
            _ => set_bits().map(|(packed, spread)| (a >> spread & 1) << packed).sum(),
        }
    }

    fn test_bit(&mut self, op: &Op, name: Mnemonic) -> Result<(), End> {
        let [first, second, _] = op.operands;
        let bits = i64::from(first.size) * 8;
        let number = signed(self.get(op, second)?, second.size);
        let mut op = *op;
        // A bit number in a register reaches beyond the operand in memory.
        if second.location == Location::Register {
            op.displacement = op.displacement.wrapping_add_signed(number.div_euclid(bits) * (bits / 8));
        }
        let (value, bit) = (self.get(&op, first)?, 1 << number.rem_euclid(bits));
        self.registers.flags.carry = value & bit != 0;
        match name {
            Mnemonic::Bts => self.put(&op, first, value | bit),
            Mnemonic::Btr => self.put(&op, first, value & !bit),
            Mnemonic::Btc => self.put(&op, first, value ^ bit),
            _ => Ok(()),
        }
    }

    fn multiply_wide(&mut self, op: &Op, with_sign: bool) -> Result<(), End> {
        let size = op.operands[0].size;
        let widen = |value| widen(value, size, with_sign);
        let product = widen(self.registers.slot(RAX)).wrapping_mul(widen(self.get(op, op.operands[0])?));
        self.set_carry_and_overflow(widen(product as u64) != product);
        self.put_pair(op, size, (product >> (size * 8)) as u64, product as u64)
    }

    fn divide(&mut self, op: &Op, with_sign: bool) -> Result<(), End> {
        let size = op.operands[0].size;
        let divisor = widen(self.get(op, op.operands[0])?, size, with_sign);
        let high = widen(self.get(op, high_half(size))?, size, with_sign);
        let dividend = high << (size * 8) | widen(self.registers.slot(RAX), size, false);
        let quotient = if with_sign {
            dividend.checked_div(divisor)
        } else {
            (dividend as u128).checked_div(divisor as u128).map(|quotient| quotient as i128)
        };
        let quotient =
            quotient.filter(|&value| widen(value as u64, size, with_sign) == value).ok_or(End::Fault)?;
        self.put_pair(op, size, dividend.wrapping_sub(quotient.wrapping_mul(divisor)) as u64, quotient as u64)
    }

    fn put_pair(&mut self, op: &Op, size: u8, high: u64, low: u64) -> Result<(), End> {
        self.put(op, Operand::register(RAX, size), low)?;
        self.put(op, high_half(size), high)
    }

    /// `movs` and `stos`, which glibc uses for long copies and compilers for structures.
    fn string(&mut self, op: &Op, instruction: &Instruction) -> Result<(), End> {
        const MAX_BYTES: u64 = 16 * PAGE as u64;
        let (size, copies) = (op.operands[0].size, op.operands[1].location == Location::Memory);
        let repeats = instruction.has_rep_prefix();
        let length = if repeats { self.registers.slot(RCX) } else { 1 }.saturating_mul(size.into());
        let (from, to) = (self.registers.slot(RSI), self.registers.slot(RDI));
        let overlaps = copies && to.wrapping_sub(from) < length;
        if self.registers.backwards || instruction.has_repne_prefix() || overlaps {
            return Err(End::UnsupportedInstruction);
        }
        if length > MAX_BYTES || self.string_bytes > 2 * MAX_BYTES {
            return Err(End::WorkLimit);
        }
        let pattern = self.registers.slot(RAX).to_le_bytes();
        let mut buffer: [u8; 256] = std::array::from_fn(|byte| pattern[byte & (usize::from(size) - 1)]);
        for done in (0..length).step_by(buffer.len()) {
            let part = &mut buffer[..(length - done).min(256) as usize];
            let source = from.wrapping_add(self.registers.slot(op.segment)).wrapping_add(done);
            match if copies { self.memory.read(source, part) } else { Ok(()) } {
                Ok(()) => self.memory.write(to.wrapping_add(done), part)?,
                Err(End::UnknownValue) => self.memory.forget(to.wrapping_add(done), part.len())?,
                Err(end) => return Err(end),
            }
        }
        *self.registers.slot_mut(RDI) = to.wrapping_add(length);
        if copies {
            *self.registers.slot_mut(RSI) = from.wrapping_add(length);
        }
        if repeats {
            *self.registers.slot_mut(RCX) = 0;
        }
        self.string_bytes += length;

        Ok(())
    }
}

fn widen(value: u64, size: u8, with_sign: bool) -> i128 {
    if with_sign { signed(value, size).into() } else { (value & ones(size)).into() }
}

/// Where a wide product or dividend keeps its upper half.
fn high_half(size: u8) -> Operand {
    match size {
        1 => Operand { location: Location::HighByte, slot: RAX, size },
        _ => Operand::register(RDX, size),
    }
}

/// Rotates a zero-extended value of `size` bytes.
pub(super) fn rotate_right(value: u64, count: u32, size: u8) -> u64 {
    let bits = u32::from(size) * 8;
    (value >> (count % bits) | value.unbounded_shl(bits - count % bits)) & ones(size)
}
