//! Steps over an instruction whose result cannot be worked out, by marking all that it writes as unknown.
//!
//! The trace goes on until a branch or an address needs such a value. Nothing is ever guessed.

use iced_x86::{
    CpuidFeature, EncodingKind, FlowControl, Instruction, Mnemonic, OpAccess, OpKind, Register, RflagsBits,
};

use super::Machine;
use super::decode::{Kind, Op, is_write};
use super::registers::{FLOAT_CONTROL, FLOAT_STATUS, RSP, flag_places, place};
use crate::trace::End;

impl Machine {
    #[inline(never)]
    pub(super) fn step_over(&mut self, op: &Op, instruction: &Instruction) -> Result<(), End> {
        if let Some(end) = barrier(op, instruction) {
            return Err(end);
        }

        let info = self.factory.info(instruction);
        let (mut lost, mut lost_upper) = (flag_places(instruction.rflags_modified()), 0);
        for used in info.used_registers().iter().filter(|used| is_write(used.access())) {
            let register = used.register();
            if register.is_segment_register() {
                return Err(End::UnsupportedInstruction);
            }
            lost |= place(register);
            if register.is_vector_register() && instruction.encoding() != EncodingKind::Legacy {
                lost_upper |= place(register);
            }
        }
        for used in info.used_memory().iter().filter(|used| used.access() != OpAccess::NoMemAccess) {
            let address = used.virtual_address(0, |register, _, _| self.registers.get(register));
            let address = address.ok_or(End::UnknownAddress)?;
            match used.memory_size().size() {
                0 => return Err(End::UnsupportedInstruction),
                size if is_write(used.access()) => self.memory.forget(address, size)?,
                // A load that faults sends the thread elsewhere.
                _ => match self.memory.load(address, 1) {
                    Ok(_) | Err(End::UnknownValue) => {}
                    Err(end) => return Err(end),
                },
            }
        }
        if op.kind == Kind::Push || op.kind == Kind::Pop && instruction.op0_register() != Register::RSP {
            let top = self.registers.slot_mut(RSP);
            *top = top.wrapping_add_signed(instruction.stack_pointer_increment().into());
            lost &= !place(Register::RSP);
        }
        use Mnemonic::*;
        match instruction.mnemonic() {
            Ldmxcsr | Vldmxcsr => lost |= FLOAT_CONTROL,
            Fldcw | Fldenv | Fninit | Fnstenv | Fnsave | Frstor => self.registers.x87_control = None,
            // iced takes a whole turn to leave the flags alone, which AMD's CPUs do not.
            Rcl | Rcr => lost |= flag_places(RflagsBits::CF | RflagsBits::OF),
            _ => {}
        }
        // Any of these may be floating point, and so raise an exception flag.
        if matches!(op.kind, Kind::Vector | Kind::Arithmetic | Kind::Unmodelled) {
            lost |= FLOAT_STATUS;
        }
        self.registers.unknown |= lost;
        self.registers.unknown_upper |= lost_upper;
        Ok(())
    }
}

/// Why the trace cannot go on past `instruction` without its result.
fn barrier(op: &Op, instruction: &Instruction) -> Option<End> {
    use Mnemonic::*;
    let hidden_effects = match instruction.mnemonic() {
        Syscall | Sysenter | Int => return Some(End::SystemCall),
        // The thread waits for another, which stands still in our copy.
        Pause => return Some(End::SpinLoop),
        Bts | Btr | Btc => {
            instruction.op0_kind() == OpKind::Memory && instruction.op1_kind() == OpKind::Register
        }
        Wrfsbase | Wrgsbase | Wrpkru | Clzero | Enter | Xabort | Xend => true,
        // These trap, and the kernel makes up their results.
        Sgdt | Sidt | Sldt | Smsw | Str => true,
        _ => {
            instruction.is_privileged()
                || instruction.is_save_restore_instruction()
                || instruction.is_string_instruction()
                || instruction.is_vsib()
                || instruction.rflags_modified() & RflagsBits::DF != 0
                || instruction.cpuid_features().contains(&CpuidFeature::AMX_TILE)
        }
    };
    match instruction.flow_control() {
        FlowControl::Next => hidden_effects.then_some(End::UnsupportedInstruction),
        FlowControl::Exception | FlowControl::Interrupt => Some(End::Fault),
        _ if matches!(op.kind, Kind::Arithmetic | Kind::Unmodelled) => Some(End::UnsupportedInstruction),
        _ => Some(End::UnknownValue),
    }
}
