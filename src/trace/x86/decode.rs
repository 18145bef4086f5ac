//! Turns an instruction into the form that the interpreter runs: what to do, on which operands, and
//! which registers and flags must be known beforehand and are known afterwards.

use iced_x86::{
    Code, ConditionCode, FlowControl, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic,
    OpAccess, OpKind, Register,
};

use super::registers::{FS, GS, Places, ZERO, flag_places, place};
use super::timing;
use super::vector::VectorOp;

/// The common integer instructions have a kind each, so that running one takes a single jump.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Nop,
    Move,
    MoveSigned,
    MoveIf,
    SetIf,
    LoadAddress,
    Add,
    Subtract,
    Compare,
    And,
    Or,
    Xor,
    Test,
    Increment,
    Decrement,
    ShiftLeft,
    ShiftRight,
    ShiftSigned,
    Multiply,
    Push,
    Pop,
    Call,
    Return,
    Jump,
    JumpIf,
    /// Any other instruction on general registers, known or not.
    Arithmetic,
    Vector,
    /// Its outputs become unknown.
    Unmodelled,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Location {
    Register,
    /// AH, CH, DH or BH.
    HighByte,
    Memory,
    #[default]
    Immediate,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Operand {
    pub location: Location,
    pub slot: u8,
    /// In bytes, and at most eight.
    pub size: u8,
}

impl Operand {
    pub fn register(slot: u8, size: u8) -> Self {
        Self { location: Location::Register, slot, size }
    }
}

/// What every run of an instruction needs, in one cache line.
#[derive(Clone, Copy)]
pub(super) struct Op {
    pub reads: Places,
    /// What is wholly overwritten, and so known afterwards.
    pub defines: Places,
    /// The flags that the architecture leaves undefined.
    pub undefines: Places,
    /// Sign-extended. For a direct branch, its target.
    pub immediate: u64,
    pub displacement: u64,
    pub segment: u8,
    pub base: u8,
    pub index: u8,
    pub scale: u8,
    pub kind: Kind,
    pub condition: ConditionCode,
    pub operands: [Operand; 3],
}

/// What only the rarer instructions need.
pub(super) struct Detail {
    pub instruction: Instruction,
    pub vector: Option<VectorOp>,
    pub timing: timing::Shape,
}

pub(super) fn decode(instruction: Instruction, factory: &mut InstructionInfoFactory) -> (Op, Detail) {
    let slot = |register: Register| if register.is_gpr64() { register.number() as u8 } else { ZERO };
    let mut op = Op {
        reads: flag_places(instruction.rflags_read()),
        defines: flag_places(instruction.rflags_modified()),
        undefines: flag_places(instruction.rflags_undefined()),
        immediate: 0,
        displacement: instruction.memory_displacement64(),
        segment: match instruction.segment_prefix() {
            Register::FS => FS,
            Register::GS => GS,
            _ => ZERO,
        },
        base: slot(instruction.memory_base()),
        index: slot(instruction.memory_index()),
        scale: instruction.memory_index_scale() as u8,
        kind: Kind::Unmodelled,
        condition: instruction.condition_code(),
        operands: Default::default(),
    };

    let (info, mut wide_reads) = (factory.info(&instruction), 0);
    for used in info.used_registers() {
        let register = used.register();
        match used.access() {
            OpAccess::Write if register.is_gpr() && register.size() < 4 => {}
            OpAccess::Write => op.defines |= place(register),
            // A conditional write may keep the old value, so it counts as a read.
            _ => {
                op.reads |= place(register);
                wide_reads |= if register.size() > 16 { place(register) } else { 0 };
            }
        }
    }

    let (mut general_only, mut modelled) = (true, true);
    for number in 0..instruction.op_count() {
        let register = instruction.op_register(number);
        let operand = match instruction.op_kind(number) {
            OpKind::Register if register.is_gpr() => Operand {
                location: match register {
                    Register::AH | Register::CH | Register::DH | Register::BH => Location::HighByte,
                    _ => Location::Register,
                },
                slot: register.full_register().number() as u8,
                size: register.size() as u8,
            },
            OpKind::Register => {
                general_only = false;
                modelled &= place(register) != 0;
                continue;
            }
            kind @ (OpKind::Memory | OpKind::MemorySegRSI | OpKind::MemoryESRDI) => {
                let wide = |register: Register| matches!(register.size(), 0 | 8);
                let absolute_32 = instruction.memory_displ_size() == 4;
                modelled &= kind != OpKind::Memory
                    || wide(instruction.memory_base()) && wide(instruction.memory_index()) && !absolute_32;
                let size = instruction.memory_size().size().clamp(1, 8) as u8;
                Operand { location: Location::Memory, slot: ZERO, size }
            }
            kind => {
                match instruction.try_immediate(number) {
                    Ok(value) => op.immediate = value,
                    Err(_) if kind == OpKind::NearBranch64 => op.immediate = instruction.near_branch64(),
                    Err(_) => modelled = false,
                }
                Operand { location: Location::Immediate, slot: ZERO, size: 8 }
            }
        };
        if let Some(room) = op.operands.get_mut(number as usize) {
            *room = operand;
        }
    }

    let mut vector = None;
    if modelled && general_only {
        op.kind = integer_kind(&instruction);
    }
    // A conversion from memory to an integer names no vector register.
    if modelled
        && (!general_only || op.kind == Kind::Arithmetic && op.operands[1].location == Location::Memory)
    {
        vector = VectorOp::of(&instruction, wide_reads);
        op.kind = if vector.is_some() { Kind::Vector } else { op.kind };
    }
    correct_effects(&mut op, &instruction);
    (op, Detail { instruction, vector, timing: timing_shape(&op, &instruction, info) })
}

pub(super) fn is_write(access: OpAccess) -> bool {
    !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
}

fn timing_shape(op: &Op, instruction: &Instruction, info: &InstructionInfo) -> timing::Shape {
    use Mnemonic::*;
    // The CPU follows the stack pointer ahead of time, and renames the flags together.
    fn numbers<const COUNT: usize>(places: Places) -> [u8; COUNT] {
        let flags = if places & flag_places(u32::MAX) == 0 { 0 } else { flag_places(1) };
        let mut rest = places & !flag_places(u32::MAX) & !place(Register::RSP) | flags;
        std::array::from_fn(|_| {
            let lowest = rest.isolate_lowest_one();
            rest ^= lowest;
            lowest.checked_ilog2().map_or(0, |bit| bit as u8 + 1)
        })
    }
    let written = info.used_registers().iter().filter(|used| is_write(used.access()));
    let outputs =
        written.fold(flag_places(instruction.rflags_modified()), |all, used| all | place(used.register()));
    let accesses = || {
        info.used_memory().iter().map(|used| used.access()).filter(|&access| access != OpAccess::NoMemAccess)
    };
    let (loads, stores) = (accesses().any(|access| access != OpAccess::Write), accesses().any(is_write));
    let address = if loads || stores {
        place(instruction.memory_base()) | place(instruction.memory_index())
    } else {
        0
    };
    let latency = match (op.kind, instruction.mnemonic()) {
        _ if instruction.has_lock_prefix() => 15,
        _ if instruction.is_string_instruction() => 30,
        (_, Div | Idiv | Divsd | Divss | Vdivsd | Vdivss | Sqrtsd | Sqrtss | Vsqrtsd | Vsqrtss) => 14,
        (_, Imul | Mul | Mulx | Crc32) | (Kind::Unmodelled, _) => 3,
        (Kind::Move | Kind::Nop | Kind::Push | Kind::Pop, _) => 0,
        (Kind::Vector, _) => 2,
        _ => 1,
    };
    timing::Shape {
        address_inputs: numbers(address),
        inputs: numbers(op.reads & !address),
        outputs: numbers(outputs),
        latency,
        loads,
        stores,
        predicted: matches!(
            instruction.flow_control(),
            FlowControl::ConditionalBranch | FlowControl::IndirectBranch | FlowControl::IndirectCall
        ),
    }
}

/// Where iced's summary of an instruction's effects does not hold for every input.
fn correct_effects(op: &mut Op, instruction: &Instruction) {
    use Mnemonic::*;
    match instruction.mnemonic() {
        // A count of zero keeps the flags, so the handlers say which ones they define.
        Shl | Sal | Shr | Sar | Rol | Ror | Shld | Shrd => {
            op.defines &= !flag_places(u32::MAX);
            op.undefines = 0;
        }
        // A source of zero keeps the destination, and glibc relies on that.
        Bsf | Bsr => op.reads |= place(instruction.op0_register()),
        Vzeroupper => (op.reads, op.defines) = (0, 0),
        _ if op.kind == Kind::Nop => op.reads = 0,
        _ => {}
    }
}

fn integer_kind(instruction: &Instruction) -> Kind {
    use Mnemonic::*;
    let moves_stack_by = |bytes: i32| instruction.stack_pointer_increment() == bytes;
    match instruction.mnemonic() {
        Nop | Endbr64 | Lfence | Sfence | Mfence | Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2
        | Prefetchw | Prefetch => Kind::Nop,
        Mov | Movzx | Movnti => Kind::Move,
        Movsx | Movsxd => Kind::MoveSigned,
        Lea => Kind::LoadAddress,
        Add => Kind::Add,
        Sub => Kind::Subtract,
        Cmp => Kind::Compare,
        And => Kind::And,
        Or => Kind::Or,
        Xor => Kind::Xor,
        Test => Kind::Test,
        Inc => Kind::Increment,
        Dec => Kind::Decrement,
        Shl | Sal => Kind::ShiftLeft,
        Shr => Kind::ShiftRight,
        Sar => Kind::ShiftSigned,
        Imul if instruction.op_count() > 1 => Kind::Multiply,
        Push if moves_stack_by(-8) => Kind::Push,
        Pop if moves_stack_by(8) && instruction.op0_kind() == OpKind::Register => Kind::Pop,
        _ => match instruction.code() {
            Code::Call_rel32_64 | Code::Call_rm64 => Kind::Call,
            Code::Retnq => Kind::Return,
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 | Code::Jmp_rm64 => Kind::Jump,
            _ if instruction.is_jcc_short_or_near() => Kind::JumpIf,
            _ => match (instruction.condition_code(), instruction.op_count()) {
                (ConditionCode::None, _) => Kind::Arithmetic,
                (_, 1) if instruction.op0_kind() != OpKind::NearBranch64 => Kind::SetIf,
                (_, 2) => Kind::MoveIf,
                _ => Kind::Unmodelled,
            },
        },
    }
}
