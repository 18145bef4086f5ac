//! Turns registers and a copy of the stack's top into a chain of callers.
//!
//! Where call frame information is missing, a step is a guess. It stands only if the address that it
//! finds follows a call that could have led here: a chain ends early rather than go wrong.

use framehop::FrameAddress;
use framehop::aarch64::{CacheAarch64, PtrAuthMask, UnwindRegsAarch64, UnwinderAarch64};
use framehop::x86_64::{CacheX86_64, Reg, UnwindRegsX86_64, UnwinderX86_64};

use super::binaries::{Binaries, PlaceId};
use super::tables::Rules;
use crate::address::{FileOffset, RuntimeAddress};
use crate::binary::Place;
use crate::binary::elf::Machine;

/// The most frames that are unwound from one sample, and the most that are joined to it.
pub const MAX_DEPTH: usize = 8192;

/// What a read past the end of the copy gives. The step then still finds where its frame ends.
const NOT_COPIED: u64 = 0xffff_ffff_fff0;

/// A frame larger than this was computed from [`NOT_COPIED`] or from rubbish.
const MAX_FRAME_BYTES: u64 = 64 << 20;

/// A thread's user registers and the top of its stack, as perf gives them.
#[derive(Clone, Copy, Debug)]
pub struct StackCopy<'a> {
    /// Which registers were sampled, in perf's numbering for x86-64 or AArch64.
    pub mask: u64,
    /// Their values, lowest bit of the mask first.
    pub registers: &'a [u64],
    /// The valid bytes, from the stack pointer up.
    pub bytes: &'a [u8],
}

impl StackCopy<'_> {
    fn register(&self, number: u32) -> Option<u64> {
        let index = (self.mask & ((1 << number) - 1)).count_ones();
        self.registers.get(index as usize).copied().filter(|_| self.mask >> number & 1 == 1)
    }
}

/// A function in progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activation {
    /// Its start, as [`PlaceId::to_bits`]. Where that is not known, some number that stands for its site.
    pub function: u64,
    /// The stack pointer before it was called, or one of the two constants.
    pub sp: u64,
    /// The sampled address, or the last byte of its call.
    pub site: PlaceId,
}

impl Activation {
    /// The `sp` of a thread's entry, which has no caller.
    pub const ENTRY: u64 = u64::MAX;
    /// The `sp` of a frame that could not be unwound, to which nothing can be joined.
    pub const LOST: u64 = u64::MAX - 1;
}

#[derive(Clone, Copy)]
enum Registers {
    X86_64(UnwindRegsX86_64),
    Aarch64(UnwindRegsAarch64),
}

impl Registers {
    /// The instruction pointer and the rest. Numbers are those of the kernel's `asm/perf_regs.h`.
    fn of(copy: &StackCopy) -> Option<(u64, Self)> {
        if let (Some(sp), Some(pc)) = (copy.register(31), copy.register(32)) {
            let user_addresses = PtrAuthMask(u64::MAX >> 16);
            let registers = UnwindRegsAarch64::new_with_ptr_auth_mask(
                user_addresses,
                copy.register(30)?,
                sp,
                copy.register(29)?,
            );
            return Some((pc, Self::Aarch64(registers)));
        }
        let ip = copy.register(8)?;
        let mut registers = UnwindRegsX86_64::new(ip, copy.register(7)?, copy.register(6)?);
        // Code that realigns or probes its stack keeps the frame's address in one of these for a while.
        for (number, name) in [(0, Reg::RAX), (1, Reg::RBX), (18, Reg::R10), (19, Reg::R11), (21, Reg::R13)] {
            if let Some(value) = copy.register(number) {
                registers.set(name, value);
            }
        }
        Some((ip, Self::X86_64(registers)))
    }

    /// Returns from a function that has not yet set its frame pointer, or has already restored its
    /// caller's, if the top of the stack looks like that. The frame pointer would skip a caller there.
    fn leave_frameless(
        &mut self,
        read: &mut impl FnMut(u64) -> Result<u64, ()>,
        is_caller: &mut impl FnMut(u64) -> bool,
    ) -> Option<FrameAddress> {
        let Self::X86_64(registers) = self else { return None };
        let pushed = read(registers.sp()) == Ok(registers.bp());
        let slot = registers.sp().checked_add(if pushed { 8 } else { 0 })?;
        let caller = read(slot).ok().filter(|&address| is_caller(address))?;
        *registers = UnwindRegsX86_64::new(caller, slot.checked_add(8)?, registers.bp());
        FrameAddress::from_return_address(caller)
    }

    fn sp(&self) -> u64 {
        match self {
            Self::X86_64(registers) => registers.sp(),
            Self::Aarch64(registers) => registers.sp(),
        }
    }

    fn machine(&self) -> Machine {
        match self {
            Self::X86_64(_) => Machine::X86_64,
            Self::Aarch64(_) => Machine::Aarch64,
        }
    }
}

/// Caches of unwind rules, of a fixed size, each made when its instruction set is first met.
#[derive(Default)]
pub struct Unwinder {
    x86_64: Option<CacheX86_64>,
    aarch64: Option<CacheAarch64>,
}

impl Unwinder {
    /// Fills `chain`, innermost first. Returns the stack pointer, unless the registers are of no use.
    pub fn unwind(
        &mut self,
        copy: &StackCopy,
        binaries: &mut Binaries,
        locate: &mut impl FnMut(RuntimeAddress) -> Option<Place>,
        chain: &mut Vec<Activation>,
    ) -> Option<u64> {
        let (ip, mut registers) = Registers::of(copy)?;
        let top = registers.sp();
        let mut read = |address: u64| {
            let start = usize::try_from(address.checked_sub(top).ok_or(())?).map_err(drop)?;
            let word = copy.bytes.get(start..).and_then(<[u8]>::first_chunk);
            Ok(word.map_or(NOT_COPIED, |word| u64::from_le_bytes(*word)))
        };
        let mut address = FrameAddress::from_instruction_pointer(ip);
        let mut guessed = false;
        while chain.len() < MAX_DEPTH {
            let runtime = address.address_for_lookup();
            let site = binaries.code(locate(RuntimeAddress(runtime)));
            let mut tables = binaries.tables(site);
            if guessed && tables.as_mut().is_some_and(|tables| !tables.may_call_undescribed_code(site.offset))
            {
                if let Some(callee) = chain.last_mut() {
                    callee.sp = Activation::LOST;
                }
                break;
            }
            let stand_in = if site == PlaceId::UNKNOWN { runtime | 1 << 63 } else { site.to_bits() };
            let mut activation = Activation { function: stand_in, sp: Activation::LOST, site };
            let before = registers.sp();
            let caller = match tables.map(|tables| tables.rules(site.offset, registers.machine())) {
                // The vDSO and JIT code keep frame pointers.
                None => {
                    guessed = true;
                    let mut is_caller = |address: u64| {
                        let site = binaries.code(locate(RuntimeAddress(address.wrapping_sub(1))));
                        binaries
                            .tables(site)
                            .is_some_and(|tables| tables.may_call_undescribed_code(site.offset))
                    };
                    let frameless = !address.is_return_address();
                    match frameless.then(|| registers.leave_frameless(&mut read, &mut is_caller)).flatten() {
                        Some(caller) => Ok(Some(caller)),
                        None => self.step(None, address, &mut registers, &mut read),
                    }
                }
                Some(Some(rules)) if rules.function.is_some() || !address.is_return_address() => {
                    guessed = rules.function.is_none();
                    let start = |offset: FileOffset| PlaceId { offset, ..site }.to_bits();
                    activation.function = rules.function.map_or(stand_in, start);
                    self.step(Some(rules), address, &mut registers, &mut read)
                }
                Some(_) => Err(framehop::Error::DidNotAdvance),
            };
            let next = match caller {
                Ok(None) if !guessed => {
                    activation.sp = Activation::ENTRY;
                    None
                }
                Ok(Some(caller)) if registers.sp().wrapping_sub(before) <= MAX_FRAME_BYTES => {
                    // Only an interrupted function can be without a frame; otherwise this would be a loop.
                    let advanced = registers.sp() > before || !address.is_return_address();
                    let copied = caller.address() != NOT_COPIED;
                    if advanced && (copied || !guessed) {
                        activation.sp = registers.sp();
                    }
                    (advanced && copied).then_some(caller)
                }
                _ => None,
            };
            chain.push(activation);
            let Some(next) = next else { break };
            address = next;
        }
        Some(top)
    }

    /// Finds the caller of the frame at `address`: by `rules`, or without them by the frame pointer.
    fn step(
        &mut self,
        rules: Option<Rules>,
        address: FrameAddress,
        registers: &mut Registers,
        read: &mut impl FnMut(u64) -> Result<u64, ()>,
    ) -> Result<Option<FrameAddress>, framehop::Error> {
        // Tables are laid out at their link addresses, so that all processes share them.
        let address = match (&rules, address.is_return_address()) {
            (None, _) => address,
            (Some(rules), false) => FrameAddress::from_instruction_pointer(rules.address.0),
            (Some(rules), true) => {
                FrameAddress::from_return_address(rules.address.0.wrapping_add(1)).unwrap_or(address)
            }
        };
        let module = rules.map(|rules| rules.module);
        match registers {
            Registers::X86_64(registers) => {
                let cache = self.x86_64.get_or_insert_default();
                UnwinderX86_64::unwind_frame_with_module(module, address, registers, cache, read)
            }
            Registers::Aarch64(registers) => {
                let cache = self.aarch64.get_or_insert_default();
                UnwinderAarch64::unwind_frame_with_module(module, address, registers, cache, read)
            }
        }
    }
}
