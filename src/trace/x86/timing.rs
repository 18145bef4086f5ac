//! Estimates how long the CPU takes over a trace.
//!
//! Traces start where time is spent, so slow code starts more of them than its share of executions.
//! A trace that covers a fixed time, and not a fixed number of branches, cancels that. Costs are in
//! units of one simple instruction.

use iced_x86::{Instruction, Mnemonic};

pub(super) const TAKEN_BRANCH: u32 = 2;
pub(super) const PAGE_TOUCHED: u32 = 40;
/// The bytes that a string instruction moves in one unit.
pub(super) const STRING_BYTES: u64 = 8;

pub(super) fn cost_of(instruction: &Instruction) -> u16 {
    use Mnemonic::*;
    match instruction.mnemonic() {
        _ if instruction.has_lock_prefix() => 40,
        _ if instruction.is_string_instruction() => 60,
        Div | Idiv | Divsd | Divss | Vdivsd | Vdivss | Sqrtsd | Sqrtss | Vsqrtsd | Vsqrtss => 20,
        _ => 1,
    }
}
