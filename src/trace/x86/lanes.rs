//! What the vector instructions without floating-point arithmetic compute: moves, integer lanes, shuffles
//! and masks. These are the instructions of glibc's string functions, of hash tables and of vectorised loops.

use iced_x86::{Instruction, OpKind};

use super::arithmetic::rotate_right;
use super::registers::Flags;
use super::vector::Shape::{self, Lanes, Move, Scalar, Value};
use super::vector::{Inputs, LaneFn, lane};
use super::{ones, signed};

/// The shape and lane size of the instruction called `name`, without its leading V.
pub(super) fn operation(name: &str, instruction: &Instruction) -> Option<(Shape, usize)> {
    let by_suffix = || {
        let (stem, suffix) = name.split_at_checked(name.len().checked_sub(1)?)?;
        let size = 1 << ["b", "w", "d", "q"].iter().position(|known| *known == suffix)?;
        let float_stem = || stem.strip_suffix('p').filter(|_| suffix == "d").and_then(float_bits);
        match integer(stem).map(Lanes).or_else(|| mask(stem)) {
            Some(shape) => Some((shape, size)),
            None => float_stem().map(|shape| (shape, 8)),
        }
    };
    irregular(name, instruction)
        .or_else(|| name.strip_suffix("ps").and_then(float_bits).map(|shape| (shape, 4)))
        .or_else(by_suffix)
}

fn all_if(condition: bool) -> u64 {
    if condition { u64::MAX } else { 0 }
}

/// The first lane of the 16 bytes that hold lane `i`, and the lanes in 16 bytes. Most shuffles stay within them.
fn block(v: &Inputs, i: usize) -> (usize, usize) {
    let count = 16 / v.lane;
    (i & !(count - 1), count)
}

fn interleave(v: &Inputs, i: usize, high: bool) -> u64 {
    let (first, count) = block(v, i);
    let from = first + (i - first) / 2 + if high { count / 2 } else { 0 };
    if i.is_multiple_of(2) { v.a(from) } else { v.b(from) }
}

/// The lane, among four from `first`, that two bits of the immediate choose for lane `i`.
fn chosen(v: &Inputs, i: usize) -> usize {
    (i & !3) + (v.control() >> (i % 4 * 2) & 3)
}

/// The value and the count of a shift by an immediate or by a whole register.
fn shift(v: &Inputs, i: usize) -> (u64, u32) {
    match v.immediate {
        Some(count) => (v.b(i), count.into()),
        None => (v.a(i), lane(&v.b, 0, 8).min(64) as u32),
    }
}

fn saturate(v: &Inputs, value: i64, with_sign: bool) -> u64 {
    let top = ones(v.lane as u8) as i64;
    (if with_sign { value.clamp(-(top >> 1) - 1, top >> 1) } else { value.clamp(0, top) }) as u64
}

fn pack(v: &Inputs, i: usize, with_sign: bool) -> u64 {
    let (first, count) = block(v, i);
    let source = if i - first < count / 2 { &v.a } else { &v.b };
    let wide = lane(source, first / 2 + i % (count / 2), v.lane * 2);
    saturate(v, signed(wide, v.lane as u8 * 2), with_sign)
}

fn compare(v: &Inputs, order: std::cmp::Ordering) -> u64 {
    all_if([order.is_eq(), order.is_lt(), order.is_le(), false][v.control() & 3] != (v.control() & 4 != 0))
}

fn blend(v: &Inputs, i: usize) -> u64 {
    if v.control() >> (i % 8) & 1 == 1 { v.b(i) } else { v.a(i) }
}

fn blend_by_sign(v: &Inputs, i: usize) -> u64 {
    if v.signed(v.c(i)) < 0 { v.b(i) } else { v.a(i) }
}

/// Operations whose name ends in B, W, D or Q for the lane size.
fn integer(stem: &str) -> Option<LaneFn> {
    Some(match stem {
        "padd" => |v, i| v.a(i).wrapping_add(v.b(i)),
        "psub" => |v, i| v.a(i).wrapping_sub(v.b(i)),
        "padds" => |v, i| saturate(v, v.signed(v.a(i)) + v.signed(v.b(i)), true),
        "psubs" => |v, i| saturate(v, v.signed(v.a(i)) - v.signed(v.b(i)), true),
        "paddus" => |v, i| saturate(v, (v.a(i) + v.b(i)) as i64, false),
        "psubus" => |v, i| v.a(i).saturating_sub(v.b(i)),
        "pmull" => |v, i| v.a(i).wrapping_mul(v.b(i)),
        "pmulh" => |v, i| ((v.signed(v.a(i)) * v.signed(v.b(i))) >> 16) as u64,
        "pmulhu" => |v, i| (v.a(i) * v.b(i)) >> 16,
        "pavg" => |v, i| (v.a(i) + v.b(i)).div_ceil(2),
        "pabs" => |v, i| v.signed(v.b(i)).unsigned_abs(),
        "pminu" => |v, i| v.a(i).min(v.b(i)),
        "pmaxu" => |v, i| v.a(i).max(v.b(i)),
        "pmins" => |v, i| v.signed(v.a(i)).min(v.signed(v.b(i))) as u64,
        "pmaxs" => |v, i| v.signed(v.a(i)).max(v.signed(v.b(i))) as u64,
        "pand" => |v, i| v.a(i) & v.b(i),
        "pandn" => |v, i| !v.a(i) & v.b(i),
        "por" => |v, i| v.a(i) | v.b(i),
        "pxor" => |v, i| v.a(i) ^ v.b(i),
        "pternlog" => |v, i| {
            let term = |value: u64, wanted: usize| if wanted != 0 { value } else { !value };
            let rows = (0..8).filter(|row| v.control() >> row & 1 == 1);
            rows.fold(0, |sum, row| {
                sum | term(v.c(i), row & 4) & term(v.a(i), row & 2) & term(v.b(i), row & 1)
            })
        },
        "popcnt" => |v, i| v.b(i).count_ones().into(),
        "pcmpeq" => |v, i| all_if(v.a(i) == v.b(i)),
        "pcmpgt" => |v, i| all_if(v.signed(v.a(i)) > v.signed(v.b(i))),
        "pcmp" => |v, i| compare(v, v.signed(v.a(i)).cmp(&v.signed(v.b(i)))),
        "pcmpu" => |v, i| compare(v, v.a(i).cmp(&v.b(i))),
        "ptestm" => |v, i| all_if(v.a(i) & v.b(i) != 0),
        "ptestnm" => |v, i| all_if(v.a(i) & v.b(i) == 0),
        "pmovmsk" => |v, i| all_if(v.signed(v.b(i)) < 0),
        "pmovm2" => |v, i| all_if(lane(&v.b, 0, 8) >> i & 1 == 1),
        "psll" => |v, i| shift(v, i).0.unbounded_shl(shift(v, i).1),
        "psrl" => |v, i| shift(v, i).0.unbounded_shr(shift(v, i).1),
        "psra" => |v, i| v.signed(shift(v, i).0).unbounded_shr(shift(v, i).1) as u64,
        "psllv" => |v, i| v.a(i).unbounded_shl(v.b(i).min(64) as u32),
        "psrlv" => |v, i| v.a(i).unbounded_shr(v.b(i).min(64) as u32),
        "psrav" => |v, i| v.signed(v.a(i)).unbounded_shr(v.b(i).min(64) as u32) as u64,
        "pror" => |v, i| rotate_right(v.b(i), v.control() as u32, v.lane as u8),
        "prol" => |v, i| rotate_right(v.b(i), 256 - v.control() as u32, v.lane as u8),
        "pbroadcast" => |v, _| v.b(0),
        "pblend" => blend,
        "pblendv" => blend_by_sign,
        "pinsr" => |v, i| if i == v.control() % block(v, i).1 { v.b(0) } else { v.a(i) },
        "perm" => permute,
        "permt2" => permute_two::<true>,
        "permi2" => permute_two::<false>,
        "align" => |v, i| {
            let (count, from) = (v.width / v.lane, i + v.control() % (v.width / v.lane));
            if from < count { v.b(from) } else { v.a(from - count) }
        },
        _ => return None,
    })
}

/// Shuffles across the whole register, by an immediate or by the indices in `a`.
fn permute(v: &Inputs, i: usize) -> u64 {
    v.b(if v.immediate.is_some() { chosen(v, i) } else { v.a(i) as usize % (v.width / v.lane) })
}

/// Shuffles two registers. The destination holds the first of them, or else the indices.
fn permute_two<const OVER_TABLE: bool>(v: &Inputs, i: usize) -> u64 {
    let (indices, first) = if OVER_TABLE { (&v.a, &v.c) } else { (&v.c, &v.a) };
    let (index, count) = (lane(indices, i, v.lane) as usize, v.width / v.lane);
    lane(if index & count == 0 { first } else { &v.b }, index % count, v.lane)
}

/// Operations that give one value, and whose name ends in B, W, D or Q for its size.
fn mask(stem: &str) -> Option<Shape> {
    Some(match stem {
        "kmov" => Value(|v, _| v.b(0)),
        "knot" => Value(|v, _| !v.b(0)),
        "kand" => Value(|v, _| v.a(0) & v.b(0)),
        "kandn" => Value(|v, _| !v.a(0) & v.b(0)),
        "kor" => Value(|v, _| v.a(0) | v.b(0)),
        "kxor" => Value(|v, _| v.a(0) ^ v.b(0)),
        "kxnor" => Value(|v, _| !(v.a(0) ^ v.b(0))),
        "kadd" => Value(|v, _| v.a(0).wrapping_add(v.b(0))),
        "kshiftl" => Value(|v, _| v.b(0).unbounded_shl(v.control() as u32)),
        "kshiftr" => Value(|v, _| v.b(0).unbounded_shr(v.control() as u32)),
        "kunpckb" | "kunpckw" | "kunpckd" => Value(|v, _| v.a(0) << (v.lane * 4) | lane(&v.b, 0, v.lane / 2)),
        "kortest" => {
            Shape::Flags(|v| Flags::of_test(v.a(0) | v.b(0) == ones(v.lane as u8), v.a(0) | v.b(0) == 0))
        }
        "ktest" => Shape::Flags(|v| Flags::of_test(!v.a(0) & v.b(0) == 0, v.a(0) & v.b(0) == 0)),
        "pextr" => Value(|v, _| v.b(v.control() % block(v, 0).1)),
        _ => return None,
    })
}

/// Operations that only move the bits of floats, and whose name ends in PS or PD.
fn float_bits(stem: &str) -> Option<Shape> {
    Some(match stem {
        "mova" | "movu" | "movnt" => Move(64),
        "perm" | "permt2" | "permi2" => Lanes(integer(stem)?),
        "and" | "andn" | "or" | "xor" | "blend" | "blendv" | "movmsk" => Lanes(integer(&format!("p{stem}"))?),

        "unpckl" => Lanes(|v, i| interleave(v, i, false)),
        "unpckh" => Lanes(|v, i| interleave(v, i, true)),
        "shuf" => Lanes(|v, i| {
            let (first, count) = block(v, i);
            lane(if i - first < count / 2 { &v.a } else { &v.b }, chosen_float(v, i), v.lane)
        }),
        "permil" => Lanes(|v, i| match (v.immediate, block(v, i)) {
            (Some(_), _) => v.b(chosen_float(v, i)),
            (None, (first, count)) => v.a(first + (v.b(i) as usize >> (v.lane / 8)) % count),
        }),
        _ => return None,
    })
}

fn chosen_float(v: &Inputs, i: usize) -> usize {
    if v.lane == 4 { chosen(v, i) } else { (i & !1) + (v.control() >> i & 1) }
}

/// Operations whose name does not simply end in the lane size.
fn irregular(name: &str, instruction: &Instruction) -> Option<(Shape, usize)> {
    let stores = instruction.op0_kind() == OpKind::Memory;
    let in_memory = stores || instruction.op1_kind() == OpKind::Memory;
    let size_of = |letter: u8| b"bwdq".iter().position(|known| *known == letter).map(|power| 1usize << power);
    Some(match name {
        "movdqa" | "movdqu" | "lddqu" | "movntdq" | "movntdqa" | "movdqa64" | "movdqu64" => (Move(64), 8),
        "movdqa32" | "movdqu32" => (Move(64), 4),
        "movdqu16" => (Move(64), 2),
        "movdqu8" => (Move(64), 1),
        "movd" => (Move(4), 4),
        "movq" => (Move(8), 8),
        "movss" => (if in_memory { Move(4) } else { Scalar(|v, _| v.b(0)) }, 4),
        "movsd" => (if in_memory { Move(8) } else { Scalar(|v, _| v.b(0)) }, 8),
        "movlps" | "movlpd" => (if stores { Move(8) } else { Scalar(|v, _| v.b(0)) }, 8),
        "movhps" | "movhpd" if stores => (Value(|v, _| v.b(1)), 8),
        "movhps" | "movhpd" | "movlhps" | "punpcklqdq" => (Lanes(|v, i| interleave(v, i, false)), 8),
        "movhlps" => (Scalar(|v, _| v.b(1)), 8),
        "movddup" => (Lanes(|v, i| v.b(i & !1)), 8),
        "movsldup" => (Lanes(|v, i| v.b(i & !1)), 4),
        "movshdup" => (Lanes(|v, i| v.b(i | 1)), 4),
        "broadcastss" => (Lanes(|v, _| v.b(0)), 4),
        "broadcastsd" => (Lanes(|v, _| v.b(0)), 8),
        "broadcasti128" | "broadcastf128" | "broadcasti32x4" => (Lanes(|v, i| v.b(i % 4)), 4),
        "pand" | "pandn" | "por" | "pxor" => (Lanes(integer(name)?), 8),
        "ptest" => {
            let test = |v: &Inputs| {
                let none = |flip: u64| (0..v.width / 8).all(|i| (v.a(i) ^ flip) & v.b(i) == 0);
                Flags::of_test(none(u64::MAX), none(0))
            };
            (Shape::Flags(test), 8)
        }
        "pcmpistri" => (Shape::StringIndex, 1),
        "pmovb2m" | "pmovw2m" | "pmovd2m" | "pmovq2m" => {
            (Lanes(integer("pmovmsk")?), size_of(name.as_bytes()[4])?)
        }
        "pmovwb" | "pmovdb" | "pmovdw" | "pmovqb" | "pmovqw" | "pmovqd" if !instruction.has_op_mask() => {
            fn narrow<const FROM: usize>(v: &Inputs, i: usize) -> u64 {
                if i * FROM < v.b_width { lane(&v.b, i, FROM) } else { 0 }
            }
            let from = size_of(name.as_bytes()[4])?;
            (Lanes([narrow::<2>, narrow::<4>, narrow::<8>][from / 4]), size_of(name.as_bytes()[5])?)
        }
        "pmaddubsw" => {
            let sum: LaneFn = |v, i| {
                let product = |j: usize| i64::from(v.a[j]) * i64::from(v.b[j] as i8);
                saturate(v, product(2 * i) + product(2 * i + 1), true)
            };
            (Lanes(sum), 2)
        }
        "pmuludq" => (Lanes(|v, i| (v.a(i) & ones(4)) * (v.b(i) & ones(4))), 8),
        "pmuldq" => (Lanes(|v, i| (signed(v.a(i), 4) * signed(v.b(i), 4)) as u64), 8),
        "pmaddwd" => {
            let sum: LaneFn = |v, i| {
                let product = |j| signed(lane(&v.a, j, 2), 2) * signed(lane(&v.b, j, 2), 2);
                (product(2 * i) + product(2 * i + 1)) as u64
            };
            (Lanes(sum), 4)
        }
        "psadbw" => (Lanes(|v, i| (8 * i..8 * i + 8).map(|j| u64::from(v.a[j].abs_diff(v.b[j]))).sum()), 8),
        "packsswb" | "packssdw" => (Lanes(|v, i| pack(v, i, true)), size_of(name.as_bytes()[7])?),
        "packuswb" | "packusdw" => (Lanes(|v, i| pack(v, i, false)), size_of(name.as_bytes()[7])?),
        "punpcklbw" | "punpcklwd" | "punpckldq" => {
            (Lanes(|v, i| interleave(v, i, false)), size_of(name.as_bytes()[7])?)
        }
        "punpckhbw" | "punpckhwd" | "punpckhdq" | "punpckhqdq" => {
            (Lanes(|v, i| interleave(v, i, true)), size_of(name.as_bytes()[7])?)
        }
        "pshufb" => {
            (Lanes(|v, i| if v.b[i] < 0x80 { v.a((i & !15) + usize::from(v.b[i] & 15)) } else { 0 }), 1)
        }
        "pshufd" => (Lanes(|v, i| v.b(chosen(v, i))), 4),
        "pshuflw" => (Lanes(|v, i| v.b(if i & 4 == 0 { chosen(v, i) } else { i })), 2),
        "pshufhw" => (Lanes(|v, i| v.b(if i & 4 != 0 { chosen(v, i) } else { i })), 2),
        "pslldq" => (Lanes(|v, i| if i % 16 >= v.control() { v.b(i - v.control()) } else { 0 }), 1),
        "psrldq" => (Lanes(|v, i| if i % 16 + v.control() < 16 { v.b(i + v.control()) } else { 0 }), 1),
        "palignr" => {
            let align: LaneFn = |v, i| match i % 16 + v.control() {
                0..16 => v.b(i + v.control()),
                16..32 => v.a(i + v.control() - 16),
                _ => 0,
            };
            (Lanes(align), 1)
        }
        "extractps" => (mask("pextr")?, 4),
        "insertps" => {
            let insert: LaneFn = |v, i| match v.control() {
                control if control >> i & 1 == 1 => 0,
                control if control >> 4 & 3 == i => v.b(if v.b_width == 4 { 0 } else { control >> 6 }),
                _ => v.a(i),
            };
            (Lanes(insert), 4)
        }
        "perm2i128" | "perm2f128" => {
            let select: LaneFn = |v, i| match v.control() >> (i / 2 * 4) {
                control if control & 8 != 0 => 0,
                control => lane(if control & 2 == 0 { &v.a } else { &v.b }, control % 2 * 2 + i % 2, 8),
            };
            (Lanes(select), 8)
        }
        _ if name.starts_with("extracti") || name.starts_with("extractf") => {
            let extract: LaneFn = |v, i| v.b((v.control() * v.width % v.b_width) / v.lane + i);
            (Lanes(extract), if name.contains("32x") { 4 } else { 8 })
        }
        _ if name.starts_with("inserti") || name.starts_with("insertf") => {
            let insert: LaneFn = |v, i| match i.checked_sub((v.control() * v.b_width % v.width) / v.lane) {
                Some(from) if from * v.lane < v.b_width => v.b(from),
                _ => v.a(i),
            };
            (Lanes(insert), if name.contains("32x") { 4 } else { 8 })
        }
        _ if name.len() == 8 && (name.starts_with("pmovzx") || name.starts_with("pmovsx")) => {
            let extend: LaneFn = match &name[4..7] {
                "zxb" => |v, i| lane(&v.b, i, 1),
                "zxw" => |v, i| lane(&v.b, i, 2),
                "zxd" => |v, i| lane(&v.b, i, 4),
                "sxb" => |v, i| signed(lane(&v.b, i, 1), 1) as u64,
                "sxw" => |v, i| signed(lane(&v.b, i, 2), 2) as u64,
                _ => |v, i| signed(lane(&v.b, i, 4), 4) as u64,
            };
            (Lanes(extend), size_of(name.as_bytes()[7])?)
        }
        _ => return None,
    })
}

/// `pcmpistri`, on which glibc's `strspn`, `strcspn` and `strpbrk` rest: the index and the flags.
pub(super) fn string_index(v: &Inputs) -> (u64, Flags) {
    let control = v.control();
    let size = 1 + (control & 1);
    let count = 16 / size;
    let characters = |vector| -> [i64; 16] {
        let widen = |value| if control & 2 == 0 { value as i64 } else { signed(value, size as u8) };
        std::array::from_fn(|i| widen(lane(vector, i, size)))
    };
    let (a, b) = (characters(&v.a), characters(&v.b));
    let [set, text] = [&a, &b].map(|all| &all[..all[..count].iter().position(|&c| c == 0).unwrap_or(count)]);
    let matches = |i: usize| match control >> 2 & 3 {
        0 => text.get(i).is_some_and(|c| set.contains(c)),
        1 => {
            text.get(i).is_some_and(|c| set.as_chunks().0.iter().any(|&[low, high]| (low..=high).contains(c)))
        }
        2 => set.get(i) == text.get(i),
        _ => set.iter().zip(i..count).all(|(c, at)| text.get(at) == Some(c)),
    };
    let negated = |i: usize| control & 0x10 != 0 && (control & 0x20 == 0 || i < text.len());
    let mut found = (0..count).filter(|&i| matches(i) != negated(i));
    let first = found.next();
    let index = if control & 0x40 == 0 { first } else { found.next_back().or(first) };
    let flags = Flags {
        sign: set.len() < count,
        overflow: first == Some(0),
        ..Flags::of_test(first.is_some(), text.len() < count)
    };
    (index.unwrap_or(count) as u64, flags)
}
