//! A private copy of a thread's registers, and which of them the interpreter still knows.

use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use iced_x86::{ConditionCode, Register, RflagsBits};
use nix::errno::Errno;
use nix::sys::ptrace;

use crate::address::Tid;

/// The bytes of the widest vector register.
pub type Vector = [u8; 64];

pub(super) const RAX: u8 = 0;
pub(super) const RCX: u8 = 1;
pub(super) const RDX: u8 = 2;
pub(super) const RBX: u8 = 3;
pub(super) const RSP: u8 = 4;
pub(super) const RBP: u8 = 5;
pub(super) const RSI: u8 = 6;
pub(super) const RDI: u8 = 7;
// Three more slots let every address be the same sum of a segment, a base and an index.
pub(super) const ZERO: u8 = 16;
pub(super) const FS: u8 = 17;
pub(super) const GS: u8 = 18;

/// A set of registers and flags, one bit each.
pub(super) type Places = u64;

/// Whether floating point rounds to nearest, keeps subnormals and never traps, as ours does.
pub(super) const FLOAT_CONTROL: Places = 1 << 62;
/// The exception flags of MXCSR.
pub(super) const FLOAT_STATUS: Places = 1 << 63;

/// The place of `register`, or the empty set for one that is not followed, such as the x87 stack.
pub(super) fn place(register: Register) -> Places {
    match register {
        _ if register.is_gpr() => 1 << register.full_register().number(),
        _ if register.is_vector_register() => 1 << (16 + register.number()),
        _ if register.is_k() => 1 << (48 + register.number()),
        _ => 0,
    }
}

/// The places of the arithmetic flags among iced's `bits`.
pub(super) const fn flag_places(bits: u32) -> Places {
    (bits as u64 & 0x3f) << 56
}

/// The arithmetic flags. Only `lahf` and `pushf` read the auxiliary carry, so it is left out.
#[derive(Clone, Copy, Default)]
pub(super) struct Flags {
    pub carry: bool,
    pub zero: bool,
    pub sign: bool,
    pub overflow: bool,
    /// The flag is set when this byte has an even number of ones.
    pub parity_of: u8,
}

impl Flags {
    fn parity(self) -> bool {
        self.parity_of.count_ones().is_multiple_of(2)
    }

    /// Carry and zero as given, and the others clear, as tests of vectors and masks leave them.
    pub fn of_test(carry: bool, zero: bool) -> Self {
        Self { carry, zero, sign: false, overflow: false, parity_of: 1 }
    }

    #[inline(always)]
    pub fn satisfy(self, condition: ConditionCode) -> bool {
        match condition {
            ConditionCode::None => true,
            ConditionCode::o => self.overflow,
            ConditionCode::no => !self.overflow,
            ConditionCode::b => self.carry,
            ConditionCode::ae => !self.carry,
            ConditionCode::e => self.zero,
            ConditionCode::ne => !self.zero,
            ConditionCode::be => self.carry | self.zero,
            ConditionCode::a => !(self.carry | self.zero),
            ConditionCode::s => self.sign,
            ConditionCode::ns => !self.sign,
            ConditionCode::p => self.parity(),
            ConditionCode::np => !self.parity(),
            ConditionCode::l => self.sign != self.overflow,
            ConditionCode::ge => self.sign == self.overflow,
            ConditionCode::le => self.zero | (self.sign != self.overflow),
            ConditionCode::g => !self.zero & (self.sign == self.overflow),
        }
    }
}

/// The registers of a 64-bit thread.
#[derive(Clone)]
pub struct Registers {
    pub(super) general: [u64; 32],
    pub(super) ip: u64,
    pub(super) flags: Flags,
    /// Whether the direction flag is set, under which string instructions are not interpreted.
    pub(super) backwards: bool,
    pub(super) vectors: [Vector; 32],
    pub(super) masks: [u64; 8],
    pub(super) mxcsr: u32,
    /// `printf` and `strtod` read the rounding mode from here.
    pub(super) x87_control: Option<u16>,
    pub(super) unknown: Places,
    /// Vector registers that are unknown beyond 16 bytes. An SSE write leaves that part as it is.
    pub(super) unknown_upper: Places,
}

/// Where the kernel's XSAVE image keeps each part that this CPU has. AMD and Intel differ.
struct XsaveLayout {
    ymm_upper: Option<usize>,
    masks: Option<usize>,
    zmm_upper: Option<usize>,
    zmm_high: Option<usize>,
}

static XSAVE: LazyLock<XsaveLayout> = LazyLock::new(|| {
    let offset = |present: bool, part| present.then(|| __cpuid_count(0xd, part).ebx as usize);
    let avx512 = is_x86_feature_detected!("avx512f");
    XsaveLayout {
        ymm_upper: offset(is_x86_feature_detected!("avx"), 2),
        masks: offset(avx512, 5),
        zmm_upper: offset(avx512, 6),
        zmm_high: offset(avx512, 7),
    }
});

impl Registers {
    pub(super) fn blank() -> Self {
        Self {
            general: [0; 32],
            ip: 0,
            flags: Flags::default(),
            backwards: false,
            vectors: [[0; 64]; 32],
            masks: [0; 8],
            mxcsr: 0,
            x87_control: None,
            unknown: 0,
            unknown_upper: 0,
        }
    }

    /// Copies the registers of a thread that this thread holds in a ptrace stop.
    ///
    /// A thread that runs 32-bit code gives `ENOEXEC`.
    pub fn of(tid: Tid) -> nix::Result<Self> {
        const CODE_SEGMENT_64: u64 = 0x33;
        const NT_X86_XSTATE: libc::c_int = 0x202;
        let r = ptrace::getregs(tid.into())?;
        if r.cs != CODE_SEGMENT_64 {
            return Err(Errno::ENOEXEC);
        }
        let mut general = [0; 32];
        general[..8].copy_from_slice(&[r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi]);
        general[8..16].copy_from_slice(&[r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15]);
        general[usize::from(FS)] = r.fs_base;
        general[usize::from(GS)] = r.gs_base;
        let flag = |bit: u32| r.eflags >> bit & 1 == 1;

        // The parts that we read end at byte 2,688. Without AVX, the old image has them all.
        let mut image = [0u8; 2688];
        let set = if XSAVE.ymm_upper.is_some() { NT_X86_XSTATE } else { libc::NT_PRFPREG };
        let mut buffer = libc::iovec { iov_base: image.as_mut_ptr().cast(), iov_len: image.len() };
        // SAFETY: the kernel writes at most `iov_len` bytes, and `image` has that many.
        Errno::result(unsafe { libc::ptrace(libc::PTRACE_GETREGSET, tid.0, set as usize, &raw mut buffer) })?;

        let mut vectors = [[0; 64]; 32];
        let mut fill = |offset: Option<usize>, first: usize, part: std::ops::Range<usize>| {
            let saved = offset.and_then(|offset| image.get(offset..)).unwrap_or_default();
            for (vector, bytes) in vectors[first..first + 16].iter_mut().zip(saved.chunks_exact(part.len())) {
                vector[part.clone()].copy_from_slice(bytes);
            }
        };
        fill(Some(160), 0, 0..16);
        fill(XSAVE.ymm_upper, 0, 16..32);
        fill(XSAVE.zmm_upper, 0, 32..64);
        fill(XSAVE.zmm_high, 16, 0..64);
        let word = |at: usize| u64::from_le_bytes(std::array::from_fn(|byte| image[at + byte]));
        let mut registers = Self {
            general,
            ip: r.rip,
            flags: Flags {
                carry: flag(0),
                zero: flag(6),
                sign: flag(7),
                overflow: flag(11),
                parity_of: u8::from(!flag(2)),
            },
            backwards: flag(10),
            vectors,
            masks: std::array::from_fn(|number| XSAVE.masks.map_or(0, |at| word(at + 8 * number))),
            x87_control: Some(word(0) as u16),
            ..Self::blank()
        };
        registers.set_mxcsr(word(24) as u32);
        Ok(registers)
    }

    pub(super) fn set_mxcsr(&mut self, value: u32) {
        const DEFAULT_CONTROL: u32 = 0x1f80;
        self.mxcsr = value;
        self.unknown &= !(FLOAT_CONTROL | FLOAT_STATUS);
        if value & !0x3f != DEFAULT_CONTROL {
            self.unknown |= FLOAT_CONTROL;
        }
    }

    /// The address of the next instruction.
    pub fn ip(&self) -> u64 {
        self.ip
    }

    /// A general register by its 64-bit name, or a segment's base, if it is known.
    pub fn get(&self, register: Register) -> Option<u64> {
        match register {
            Register::FS => Some(self.slot(FS)),
            Register::GS => Some(self.slot(GS)),
            _ if register.is_segment_register() => Some(0),
            _ if register.is_gpr64() && self.unknown & place(register) == 0 => {
                Some(self.general[register.number()])
            }
            _ => None,
        }
    }

    /// Describes each register and flag that is known here and has another value in `real`.
    pub fn differences(&self, real: &Self) -> Vec<String> {
        let mut found = Vec::new();
        let mut compare = |name: &dyn std::fmt::Debug, places: Places, ours: &[u8], theirs: &[u8]| {
            if self.unknown & places == 0 && ours != theirs {
                found.push(format!("{name:?} is {ours:02x?} and should be {theirs:02x?}"));
            }
        };
        compare(&Register::RIP, 0, &self.ip.to_le_bytes(), &real.ip.to_le_bytes());
        compare(&"MXCSR", FLOAT_STATUS, &self.mxcsr.to_le_bytes(), &real.mxcsr.to_le_bytes());
        for register in Register::values() {
            let (number, place) = (register.number(), place(register));
            let word = |of: &Self| if register.is_k() { of.masks[number] } else { of.general[number] };
            if register.is_gpr64() || register.is_k() {
                compare(&register, place, &word(self).to_le_bytes(), &word(real).to_le_bytes());
            } else if register.is_zmm() {
                let known = if self.unknown_upper & place == 0 { 64 } else { 16 };
                compare(&register, place, &self.vectors[number][..known], &real.vectors[number][..known]);
            }
        }
        for (bit, condition) in [
            (RflagsBits::CF, ConditionCode::b),
            (RflagsBits::ZF, ConditionCode::e),
            (RflagsBits::SF, ConditionCode::s),
            (RflagsBits::OF, ConditionCode::o),
            (RflagsBits::PF, ConditionCode::p),
        ] {
            let holds = |of: &Self| [u8::from(of.flags.satisfy(condition))];
            compare(&condition, flag_places(bit), &holds(self), &holds(real));
        }
        found
    }

    #[inline(always)]
    pub(super) fn slot(&self, slot: u8) -> u64 {
        self.general[usize::from(slot & 31)]
    }

    #[inline(always)]
    pub(super) fn slot_mut(&mut self, slot: u8) -> &mut u64 {
        &mut self.general[usize::from(slot & 31)]
    }
}
