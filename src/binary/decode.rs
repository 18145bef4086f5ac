//! The instructions of a range of code: where each lies, and where control goes after it.

use std::io;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};

use super::elf::{Elf, Machine};
use crate::address::LinkAddress;

/// Larger functions stay undecoded, so that a size made up by a damaged table cannot fill our memory.
const LARGEST_DECODED: u64 = 8 << 20;

/// What an instruction does to the flow of control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Goes on to the next instruction.
    Plain,
    /// A no-op, which goes on to the next instruction if it ever runs.
    Padding,
    /// Goes to its target or on to the next instruction.
    ConditionalJump,
    /// Goes to its target.
    Jump,
    /// Goes to a computed address.
    IndirectJump,
    /// Calls its target.
    Call,
    /// Calls a computed address.
    IndirectCall,
    /// Returns to the caller.
    Return,
    /// Raises a signal. Linkers also fill gaps with these.
    Trap,
}

impl Kind {
    /// Whether it is a direct or an indirect call.
    pub fn is_call(self) -> bool {
        matches!(self, Self::Call | Self::IndirectCall)
    }

    /// Whether the next instruction can run straight after it, with no taken branch between them.
    pub fn falls_through(self) -> bool {
        matches!(self, Self::Plain | Self::Padding | Self::ConditionalJump)
    }
}

/// The sort of work that an instruction does, which hints at how long it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Arithmetic or a move, on registers alone.
    Register,
    /// A comparison of registers, which CPUs fuse with the jump after it.
    Compare,
    /// A read or write of the stack, which is nearly always in the cache.
    Stack,
    /// A write to other memory.
    Store,
    /// A read of other memory.
    Load,
    /// A division, an atomic or repeated operation, a barrier or a system call.
    Slow,
}

/// One machine instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// Its first byte.
    pub address: LinkAddress,
    /// Its size in bytes.
    pub length: u8,
    /// What it does to the flow of control.
    pub kind: Kind,
    /// The sort of work that it does.
    pub work: Work,
    /// Where a direct jump or call goes.
    pub target: Option<LinkAddress>,
}

impl Instruction {
    /// The address just after it.
    pub fn end(&self) -> LinkAddress {
        LinkAddress(self.address.0.wrapping_add(self.length.into()))
    }
}

/// Why a range has no list of instructions.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// The binary is not for x86 or AArch64.
    #[error("its instruction set is not one that can be decoded")]
    Machine,
    /// The range does not lie within one executable segment, or is too long for a function.
    #[error("the file holds no code for {0:?}")]
    NotCode(Range<LinkAddress>),
    /// Data among the code, an extension newer than the decoder, or a range that ends in mid-instruction.
    #[error("the bytes at {0:?} are not a known instruction")]
    Unknown(LinkAddress),
    /// The file could not be read.
    #[error(transparent)]
    Read(#[from] io::Error),
}

/// The instructions that fill `range`, in order. It must start at an instruction, as a function does.
pub fn decode(elf: &Elf, range: Range<LinkAddress>) -> Result<Vec<Instruction>, DecodeError> {
    let length = range.end.0.saturating_sub(range.start.0);
    let offset = elf.text().find_map(|segment| {
        let within = range.start.0.checked_sub(segment.address.0)?;
        (within.checked_add(length)? <= segment.size).then_some(segment.offset.checked_add(within)?)
    });
    let offset =
        offset.filter(|_| length <= LARGEST_DECODED).ok_or_else(|| DecodeError::NotCode(range.clone()))?;
    decode_bytes(elf.machine, &elf.bytes(offset, length)?, range.start)
}

/// The instructions that fill `code`, whose first byte is at `start`.
pub fn decode_bytes(
    machine: Machine,
    code: &[u8],
    start: LinkAddress,
) -> Result<Vec<Instruction>, DecodeError> {
    match machine {
        Machine::X86_64 => x86(64, code, start),
        Machine::X86 => x86(32, code, start),
        Machine::Aarch64 => aarch64(code, start),
        Machine::Other => Err(DecodeError::Machine),
    }
}

fn x86(bits: u32, code: &[u8], start: LinkAddress) -> Result<Vec<Instruction>, DecodeError> {
    let mut instructions = Vec::with_capacity(code.len() / 4);
    for decoded in Decoder::with_ip(bits, code, start.0, DecoderOptions::NONE) {
        let address = LinkAddress(decoded.ip());
        let kind = match (decoded.mnemonic(), decoded.flow_control()) {
            (Mnemonic::INVALID, _) => return Err(DecodeError::Unknown(address)),
            (Mnemonic::Nop, _) => Kind::Padding,
            (Mnemonic::Int3 | Mnemonic::Hlt, _) | (_, FlowControl::Exception) => Kind::Trap,
            (Mnemonic::Xbegin, _) | (_, FlowControl::ConditionalBranch) => Kind::ConditionalJump,
            (Mnemonic::Call, FlowControl::Call) => Kind::Call,
            (_, FlowControl::UnconditionalBranch) => Kind::Jump,
            (_, FlowControl::IndirectBranch) => Kind::IndirectJump,
            (_, FlowControl::IndirectCall) => Kind::IndirectCall,
            (_, FlowControl::Return) => Kind::Return,
            // System calls are among these: they come back to the next instruction.
            _ => Kind::Plain,
        };
        let direct = matches!(kind, Kind::ConditionalJump | Kind::Jump | Kind::Call);
        let target = direct.then(|| LinkAddress(decoded.near_branch_target()));
        instructions.push(Instruction {
            address,
            length: decoded.len() as u8,
            kind,
            work: x86_work(&decoded),
            target,
        });
    }
    Ok(instructions)
}

fn x86_work(instruction: &iced_x86::Instruction) -> Work {
    use Mnemonic::*;
    let memory = instruction.op_kinds().position(|kind| kind == OpKind::Memory);
    match (instruction.mnemonic(), memory) {
        _ if instruction.has_lock_prefix() || instruction.is_string_instruction() => Work::Slow,
        (
            Div | Idiv | Divsd | Divss | Divpd | Divps | Vdivsd | Vdivss | Vdivpd | Vdivps | Fdiv | Fdivp,
            _,
        )
        | (Sqrtsd | Sqrtss | Sqrtpd | Sqrtps | Vsqrtsd | Vsqrtss | Vsqrtpd | Vsqrtps | Fsqrt, _)
        | (Syscall | Pause | Mfence | Lfence | Cpuid | Rdtsc | Rdtscp | Rdrand, _)
        | (Xchg, Some(_)) => Work::Slow,
        (Push | Pop, _) => Work::Stack,
        (Cmp | Test, None) => Work::Compare,
        (Lea | Nop, _) | (_, None) => Work::Register,
        _ if matches!(instruction.memory_base(), Register::RSP | Register::ESP) => Work::Stack,
        (Cmp | Test | Call | Jmp, _) | (_, Some(1..)) => Work::Load,
        (_, Some(0)) => Work::Store,
    }
}

fn aarch64(code: &[u8], start: LinkAddress) -> Result<Vec<Instruction>, DecodeError> {
    let (words, rest) = code.as_chunks();
    let at = |index: usize| LinkAddress(start.0.wrapping_add(4 * index as u64));
    if !rest.is_empty() {
        return Err(DecodeError::Unknown(at(words.len())));
    }
    Ok(words.iter().enumerate().map(|(i, &word)| aarch64_word(u32::from_le_bytes(word), at(i))).collect())
}

/// The encodings are those of "Branches, Exception Generating and System instructions" in Arm's manual.
fn aarch64_word(word: u32, address: LinkAddress) -> Instruction {
    let is = |mask: u32, value: u32| word & mask == value;
    // The signed field of `bits` bits at bit `low`, which counts instructions from this one.
    let relative = |low: u32, bits: u32| {
        let words = (word << (32 - low - bits)) as i32 >> (32 - bits);
        Some(LinkAddress(address.0.wrapping_add_signed(i64::from(words) * 4)))
    };
    let (kind, target) = if is(0xfc00_0000, 0x1400_0000) {
        (Kind::Jump, relative(0, 26)) // B
    } else if is(0xfc00_0000, 0x9400_0000) {
        (Kind::Call, relative(0, 26)) // BL
    } else if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) {
        (Kind::ConditionalJump, relative(5, 19)) // B.cond, BC.cond; CBZ, CBNZ
    } else if is(0x7e00_0000, 0x3600_0000) {
        (Kind::ConditionalJump, relative(5, 14)) // TBZ, TBNZ
    } else if is(0x7e00_0000, 0x7400_0000) {
        (Kind::ConditionalJump, relative(5, 9)) // CB<cc>, CBB<cc>, CBH<cc>
    } else if is(0xfeff_0000, 0xd61f_0000) {
        (Kind::IndirectJump, None) // BR, BRAA and kin
    } else if is(0xfeff_0000, 0xd63f_0000) {
        (Kind::IndirectCall, None) // BLR, BLRAA and kin
    } else if is(0xffff_0000, 0xd65f_0000) || is(0xffc0_001f, 0x5500_001f) {
        (Kind::Return, None) // RET, RETAA, RETAB; RETAASPPC, RETABSPPC
    } else if is(0xffff_0000, 0) || is(0xffe0_001f, 0xd420_0000) || is(0xffe0_001f, 0xd440_0000) {
        (Kind::Trap, None) // UDF; BRK; HLT
    } else if word == 0xd503_201f {
        (Kind::Padding, None) // NOP
    } else {
        (Kind::Plain, None)
    };
    Instruction { address, length: 4, kind, work: aarch64_work(word), target }
}

fn aarch64_work(word: u32) -> Work {
    let is = |mask: u32, value: u32| word & mask == value;
    let division = is(0x7fe0_f800, 0x1ac0_0800) || is(0xff20_fc00, 0x1e20_1800);
    let atomic = is(0x3f00_0000, 0x0800_0000) || is(0x3f20_0c00, 0x3820_0000);
    let barrier_or_system_call = is(0xffff_f09f, 0xd503_309f) || is(0xffe0_001f, 0xd400_0001);
    if division || atomic || barrier_or_system_call {
        Work::Slow
    } else if is(0x0a00_0000, 0x0800_0000) {
        // A load or a store. Bits 5 to 9 name its base: 29 is the frame pointer, and 31 the stack pointer.
        match (word >> 5 & 31, word >> 22 & 1) {
            (29 | 31, _) => Work::Stack,
            (_, 0) => Work::Store,
            _ => Work::Load,
        }
    } else if is(0x3f00_001f, 0x3100_001f) || is(0x3f00_001f, 0x2b00_001f) {
        Work::Compare // CMP and CMN, with an immediate or a register
    } else {
        Work::Register
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: LinkAddress = LinkAddress(0x1000);

    fn kinds(machine: Machine, code: &[u8]) -> Vec<(Kind, Option<u64>)> {
        let instructions = decode_bytes(machine, code, START).unwrap();
        instructions.iter().map(|one| (one.kind, one.target.map(|target| target.0))).collect()
    }

    #[test]
    fn x86_instructions_get_their_kind_and_target() {
        let cases: [(&[u8], _, _); 12] = [
            (&[0x48, 0x89, 0xe5], Kind::Plain, None),       // mov %rsp,%rbp
            (&[0x0f, 0x05], Kind::Plain, None),             // syscall
            (&[0xf3, 0x0f, 0x1e, 0xfa], Kind::Plain, None), // endbr64
            (&[0x66, 0x0f, 0x1f, 0x44, 0, 0], Kind::Padding, None), // nopw 0(%rax,%rax)
            (&[0x74, 0xfe], Kind::ConditionalJump, Some(0x1000)), // je .
            (&[0xe9, 0x10, 0, 0, 0], Kind::Jump, Some(0x1015)), // jmp
            (&[0x3e, 0xff, 0xe0], Kind::IndirectJump, None), // notrack jmp *%rax
            (&[0xe8, 0xfb, 0xfe, 0xff, 0xff], Kind::Call, Some(0xf00)), // call
            (&[0xff, 0x50, 0x08], Kind::IndirectCall, None), // call *8(%rax)
            (&[0xf3, 0xc3], Kind::Return, None),            // repz ret
            (&[0x0f, 0x0b], Kind::Trap, None),              // ud2
            (&[0xcc], Kind::Trap, None),                    // int3
        ];
        for (code, kind, target) in cases {
            assert_eq!(kinds(Machine::X86_64, code), [(kind, target)], "{code:x?}");
        }
    }

    #[test]
    fn a_rex_prefix_is_an_instruction_in_32_bit_code() {
        assert_eq!(kinds(Machine::X86, &[0x48, 0x89, 0xe5]).len(), 2);
    }

    #[test]
    fn aarch64_instructions_get_their_kind_and_target() {
        for (word, kind, target) in [
            (0x9100_03fd_u32, Kind::Plain, None),               // mov x29, sp
            (0xd400_0001, Kind::Plain, None),                   // svc #0
            (0xd503_201f, Kind::Padding, None),                 // nop
            (0x17ff_ffff, Kind::Jump, Some(0xffc)),             // b .-4
            (0x9400_0010, Kind::Call, Some(0x1040)),            // bl .+64
            (0x54ff_ffc1, Kind::ConditionalJump, Some(0xff8)),  // b.ne .-8
            (0xb400_0060, Kind::ConditionalJump, Some(0x100c)), // cbz x0, .+12
            (0x37ff_ffe0, Kind::ConditionalJump, Some(0xffc)),  // tbnz w0, #31, .-4
            (0xd61f_0200, Kind::IndirectJump, None),            // br x16
            (0xd63f_0100, Kind::IndirectCall, None),            // blr x8
            (0xd73f_0909, Kind::IndirectCall, None),            // blraa x8, x9
            (0xd65f_03c0, Kind::Return, None),                  // ret
            (0xd65f_0bff, Kind::Return, None),                  // retaa
            (0xd420_7d00, Kind::Trap, None),                    // brk #1000
        ] {
            assert_eq!(kinds(Machine::Aarch64, &word.to_le_bytes()), [(kind, target)], "{word:x}");
        }
    }

    #[test]
    fn instructions_are_sorted_by_their_work() {
        let work = |machine, code: &[u8]| decode_bytes(machine, code, START).unwrap()[0].work;
        let x86: [(&[u8], _); 8] = [
            (&[0x48, 0x8d, 0x47, 0x01], Work::Register), // lea 1(%rdi),%rax
            (&[0x85, 0xc0], Work::Compare),              // test %eax,%eax
            (&[0x8b, 0x04, 0x24], Work::Stack),          // mov (%rsp),%eax
            (&[0x89, 0x07], Work::Store),                // mov %eax,(%rdi)
            (&[0x8b, 0x07], Work::Load),                 // mov (%rdi),%eax
            (&[0x80, 0x3f, 0x00], Work::Load),           // cmpb $0,(%rdi)
            (&[0xf7, 0xf1], Work::Slow),                 // div %ecx
            (&[0xf0, 0xff, 0x07], Work::Slow),           // lock incl (%rdi)
        ];
        for (code, expected) in x86 {
            assert_eq!(work(Machine::X86_64, code), expected, "{code:x?}");
        }
        for (word, expected) in [
            (0x8b01_0000_u32, Work::Register), // add x0, x0, x1
            (0xf100_041f, Work::Compare),      // cmp x0, #1
            (0xeb01_001f, Work::Compare),      // cmp x0, x1
            (0xa9bf_7bfd, Work::Stack),        // stp x29, x30, [sp, #-16]!
            (0xf900_0001, Work::Store),        // str x1, [x0]
            (0xf940_0001, Work::Load),         // ldr x1, [x0]
            (0x9ac1_0800, Work::Slow),         // udiv x0, x0, x1
            (0xf8e1_0002, Work::Slow),         // ldaddal x1, x2, [x0]
            (0xd503_3bbf, Work::Slow),         // dmb ish
        ] {
            assert_eq!(work(Machine::Aarch64, &word.to_le_bytes()), expected, "{word:x}");
        }
    }

    #[test]
    fn bytes_that_are_no_instruction_are_named() {
        let cut_call = decode_bytes(Machine::X86_64, &[0x90, 0xe8, 0x00], START);
        std::assert_matches!(cut_call, Err(DecodeError::Unknown(LinkAddress(0x1001))));
        let half_word = decode_bytes(Machine::Aarch64, &[0; 6], START);
        std::assert_matches!(half_word, Err(DecodeError::Unknown(LinkAddress(0x1004))));
    }
}
