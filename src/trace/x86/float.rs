//! What the floating-point instructions of SSE and AVX compute.
//!
//! They run only under the default control word, where IEEE 754 fixes every result but the payload of a
//! NaN, so Rust's arithmetic gives the same bits. The x87 stack is not followed.

use iced_x86::Instruction;

use super::registers::Flags;
use super::signed;
use super::vector::Shape::{self, Accumulate, Lanes, Scalar, Value};
use super::vector::{Inputs, LaneFn, lane};

/// The shape and lane size of the instruction called `name`, without its leading V.
pub(super) fn operation(name: &str, instruction: &Instruction) -> Option<(Shape, usize)> {
    if name.starts_with("cvt") {
        return conversion(name, instruction);
    }
    let (stem, suffix) = name.split_at_checked(name.len().checked_sub(2)?)?;
    let (scalar, size) = match suffix {
        "ss" => (true, 4),
        "sd" => (true, 8),
        "ps" => (false, 4),
        "pd" => (false, 8),
        _ => return None,
    };
    // A double holds more than twice a single's digits, so rounding through one changes no result here.
    let compute: LaneFn = match stem {
        "add" => |v, i| encode(v, pair(v, i).0 + pair(v, i).1, true),
        "sub" => |v, i| encode(v, pair(v, i).0 - pair(v, i).1, true),
        "mul" => |v, i| arithmetic(v, i, |a, b| a * b),
        "div" => |v, i| arithmetic(v, i, |a, b| a / b),
        "sqrt" => |v, i| encode(v, number(v, v.b(i), v.lane).sqrt(), true),
        "min" => |v, i| if pair(v, i).0 < pair(v, i).1 { v.a(i) } else { v.b(i) },
        "max" => |v, i| if pair(v, i).0 > pair(v, i).1 { v.a(i) } else { v.b(i) },
        "round" => round,
        "rndscale" if instruction.immediate8() < 16 => round,
        // SSE ignores the upper bits of the predicate, and a scalar comparison into a mask has its own shape.
        "cmp" if instruction.op_count() == 3 && instruction.immediate8() > 7 => return None,
        "cmp" if scalar && instruction.op0_register().is_k() => {
            return Some((Value(|v, i| compare(v, i) & 1), size));
        }
        "cmp" => compare,
        "comi" | "ucomi" => return Some((Shape::Flags(order), size)),
        _ => {
            return fused(stem)
                .map(|compute| (if scalar { Accumulate(compute) } else { Lanes(compute) }, size));
        }
    };
    Some((if scalar { Scalar(compute) } else { Lanes(compute) }, size))
}

/// The float of `size` bytes in `bits`.
fn number(v: &Inputs, bits: u64, size: usize) -> f64 {
    let (value, subnormal) = match size {
        4 => (f32::from_bits(bits as u32).into(), f32::from_bits(bits as u32).is_subnormal()),
        _ => (f64::from_bits(bits), f64::from_bits(bits).is_subnormal()),
    };
    v.exceptional.update(|before| before || subnormal || value.is_nan());
    value
}

fn pair(v: &Inputs, i: usize) -> (f64, f64) {
    (number(v, v.a(i), v.lane), number(v, v.b(i), v.lane))
}

/// The bits of a result lane. `may_be_zero` says that a zero is exact, and so no underflow.
fn encode(v: &Inputs, value: f64, may_be_zero: bool) -> u64 {
    let (bits, ordinary) = match v.lane {
        4 => ((value as f32).to_bits().into(), (value as f32 / 2.0).is_normal()),
        _ => (value.to_bits(), (value / 2.0).is_normal()),
    };
    v.exceptional.update(|before| before || !(ordinary || value == 0.0 && may_be_zero));
    v.uncertain.update(|before| before || value.is_nan());
    bits
}

fn arithmetic(v: &Inputs, i: usize, compute: impl Fn(f64, f64) -> f64) -> u64 {
    let (a, b) = pair(v, i);
    encode(v, compute(a, b), a == 0.0 || b == 0.0)
}

fn round(v: &Inputs, i: usize) -> u64 {
    let value = number(v, v.b(i), v.lane);
    let rounded = match v.control() & 7 {
        1 => value.floor(),
        2 => value.ceil(),
        3 => value.trunc(),
        _ => value.round_ties_even(),
    };
    encode(v, rounded, true)
}

fn compare(v: &Inputs, i: usize) -> u64 {
    let (a, b) = pair(v, i);
    let holds = match a.partial_cmp(&b) {
        Some(order) => [order.is_eq(), order.is_lt(), order.is_le(), false][v.control() & 3],
        None => (v.control() & 3 == 3) != (v.control() & 8 != 0),
    };
    if holds != (v.control() & 4 != 0) { u64::MAX } else { 0 }
}

fn order(v: &Inputs) -> Flags {
    let (a, b) = pair(v, 0);
    match a.partial_cmp(&b) {
        Some(order) => Flags::of_test(order.is_lt(), order.is_eq()),
        None => Flags { parity_of: 0, ..Flags::of_test(true, true) },
    }
}

/// The fused multiply-adds, whose digits say which operands are multiplied and which is added.
fn fused(stem: &str) -> Option<LaneFn> {
    fn compute<const ORDER: u32, const PRODUCT: i8, const ADDEND: i8>(v: &Inputs, i: usize) -> u64 {
        let operands = [v.c(i), v.a(i), v.b(i)];
        let [x, y, z] =
            [100, 10, 1].map(|digit| number(v, operands[(ORDER / digit % 10 - 1) as usize], v.lane));
        let (x, z) = (x * f64::from(PRODUCT), z * f64::from(ADDEND));
        let value = if v.lane == 4 { (x as f32).mul_add(y as f32, z as f32).into() } else { x.mul_add(y, z) };
        // An addend of this size cancels the product exactly, or leaves too much to underflow.
        encode(v, value, x == 0.0 || y == 0.0 || z.abs() > 1e-20)
    }
    fn ordered<const ORDER: u32>(kind: &str) -> Option<LaneFn> {
        Some(match kind {
            "fmadd" => compute::<ORDER, 1, 1>,
            "fmsub" => compute::<ORDER, 1, -1>,
            "fnmadd" => compute::<ORDER, -1, 1>,
            "fnmsub" => compute::<ORDER, -1, -1>,
            _ => return None,
        })
    }
    match stem.split_at_checked(stem.len().checked_sub(3)?)? {
        (kind, "132") => ordered::<132>(kind),
        (kind, "213") => ordered::<213>(kind),
        (kind, "231") => ordered::<231>(kind),
        _ => None,
    }
}

/// Lane `i` of `b`, a float of `FROM` bytes, as an integer. One that does not fit gives the least integer.
fn to_integer<const FROM: usize, const TRUNCATE: bool>(v: &Inputs, i: usize) -> u64 {
    let value = number(v, lane(&v.b, i, FROM), FROM);
    let whole = if TRUNCATE { value.trunc() } else { value.round_ties_even() };
    let limit = 1u64 << (v.lane * 8 - 1);
    let fits = (-(limit as f64)..limit as f64).contains(&whole);
    v.exceptional.update(|before| before || !fits);
    if fits { whole as i64 as u64 } else { limit }
}

fn from_integer(v: &Inputs, value: i64) -> u64 {
    if v.lane == 4 { (value as f32).to_bits().into() } else { (value as f64).to_bits() }
}

fn resize<const FROM: usize>(v: &Inputs, i: usize) -> u64 {
    encode(v, number(v, lane(&v.b, i, FROM), FROM), true)
}

fn conversion(name: &str, instruction: &Instruction) -> Option<(Shape, usize)> {
    let integer_size = instruction.op0_register().size();
    let from_scalar: LaneFn = |v, _| from_integer(v, signed(lane(&v.b, 0, 8), v.b_width as u8));
    let from_lanes: LaneFn = |v, i| from_integer(v, signed(lane(&v.b, i, 4), 4));
    // Narrowing fills only half of the destination, which a mask or a broadcast would have to know.
    let plain = !instruction.has_op_mask() && !instruction.is_broadcast();
    Some(match name {
        "cvtsi2ss" => (Scalar(from_scalar), 4),
        "cvtsi2sd" => (Scalar(from_scalar), 8),
        "cvtss2sd" => (Scalar(resize::<4>), 8),
        "cvtsd2ss" => (Scalar(resize::<8>), 4),
        "cvtss2si" => (Value(to_integer::<4, false>), integer_size),
        "cvtsd2si" => (Value(to_integer::<8, false>), integer_size),
        "cvttss2si" => (Value(to_integer::<4, true>), integer_size),
        "cvttsd2si" => (Value(to_integer::<8, true>), integer_size),
        "cvtdq2ps" => (Lanes(from_lanes), 4),
        "cvtdq2pd" => (Lanes(from_lanes), 8),
        "cvtps2pd" => (Lanes(resize::<4>), 8),
        "cvtps2dq" => (Lanes(to_integer::<4, false>), 4),
        "cvttps2dq" => (Lanes(to_integer::<4, true>), 4),
        "cvtpd2ps" if plain => (Lanes(|v, i| if i * 8 < v.b_width { resize::<8>(v, i) } else { 0 }), 4),
        "cvttpd2dq" if plain => {
            (Lanes(|v, i| if i * 8 < v.b_width { to_integer::<8, true>(v, i) } else { 0 }), 4)
        }
        _ => return None,
    })
}
