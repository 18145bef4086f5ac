//! A sample record, as a view into its bytes.

use perf_event_open_sys::bindings as sys;

use super::event::Event;
use super::fields::Fields;
use crate::address::{Branch, Pid, RuntimeAddress, Tid};

/// The fields of a sample that we use. Those that its event lacks are zero or empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample<'a> {
    /// Whether it was taken in the kernel, a hypervisor or a guest.
    pub in_kernel: bool,
    /// The id of the event that was opened, where samples start with it.
    pub id: u64,
    /// The sampled address.
    pub ip: RuntimeAddress,
    /// Its process.
    pub pid: Pid,
    /// Its thread.
    pub tid: Tid,
    /// When it was taken.
    pub time: u64,
    /// How many occurrences of the event it stands for.
    pub period: u64,
    /// The nanoseconds of CPU time that a software trace stands for. It has them as its counter's value.
    pub cpu_time: u64,
    /// Taken branches, newest first.
    pub branches: &'a [BranchEntry],
    /// The user registers of the event's mask, as little-endian words. Empty for a 32-bit process.
    pub registers: &'a [[u8; 8]],
    /// The bytes above the user stack pointer that the kernel could copy.
    pub stack: &'a [u8],
    callchain: &'a [u8],
}

/// A `perf_branch_entry`: source, target and flags.
pub type BranchEntry = [[u8; 8]; 3];

/// The branch of an entry.
#[inline]
pub fn branch(entry: &BranchEntry) -> Branch {
    Branch {
        from: RuntimeAddress(u64::from_le_bytes(entry[0])),
        to: RuntimeAddress(u64::from_le_bytes(entry[1])),
    }
}

/// Whether the CPU only speculated on an entry's branch, wrongly. AMD's LbrExtV2 records those too.
#[inline]
pub fn is_wrong_path(entry: &BranchEntry) -> bool {
    u32::from(entry[2][3] & 3) == sys::PERF_BR_SPEC_WRONG_PATH
}

impl<'a> Sample<'a> {
    /// Reads a whole sample record of `event`. Fields after the stack copy are of no use to us, and
    /// new ones are added there, so they are not read.
    #[inline(always)]
    pub fn parse(record: &'a [u8], event: &Event) -> Option<Self> {
        let mut fields = Fields::at(record, 4);
        let mode = u32::from(fields.u16()?) & sys::PERF_RECORD_MISC_CPUMODE_MASK;
        fields.take(2)?;
        let word = |fields: &mut Fields, field| if event.has(field) { fields.u64() } else { Some(0) };
        let id = word(&mut fields, sys::PERF_SAMPLE_IDENTIFIER)?;
        let ip = word(&mut fields, sys::PERF_SAMPLE_IP)?;
        let ids = word(&mut fields, sys::PERF_SAMPLE_TID)?;
        let time = word(&mut fields, sys::PERF_SAMPLE_TIME)?;
        let unused =
            sys::PERF_SAMPLE_ADDR | sys::PERF_SAMPLE_ID | sys::PERF_SAMPLE_STREAM_ID | sys::PERF_SAMPLE_CPU;
        if event.has(unused) {
            fields.take(event.width(unused) as u64)?;
        }
        let mut sample = Self {
            // A sample can slip into the kernel while its header still says user.
            in_kernel: !matches!(mode, sys::PERF_RECORD_MISC_USER | sys::PERF_RECORD_MISC_CPUMODE_UNKNOWN)
                || ip >> 63 == 1 && ip >> 24 != 0xff_ffff_ffff,
            id,
            ip: RuntimeAddress(ip),
            pid: Pid(ids as u32),
            tid: Tid((ids >> 32) as u32),
            time,
            period: word(&mut fields, sys::PERF_SAMPLE_PERIOD)?,
            ..Self::default()
        };
        // Most recordings have none of the fields of varying size.
        let varying = sys::PERF_SAMPLE_READ
            | sys::PERF_SAMPLE_CALLCHAIN
            | sys::PERF_SAMPLE_RAW
            | sys::PERF_SAMPLE_BRANCH_STACK;
        if !event.has(varying | sys::PERF_SAMPLE_REGS_USER | sys::PERF_SAMPLE_STACK_USER) {
            return Some(sample);
        }
        if event.traces {
            sample.cpu_time = word(&mut fields, sys::PERF_SAMPLE_READ)?;
        } else if event.has(sys::PERF_SAMPLE_READ) {
            skip_counter_values(&mut fields, event.read_format)?;
        }
        let depth = word(&mut fields, sys::PERF_SAMPLE_CALLCHAIN)?;
        sample.callchain = fields.words(depth)?;
        if event.has(sys::PERF_SAMPLE_RAW) {
            let size = fields.u32()?;
            fields.take(size.into())?;
        }
        if event.has(sys::PERF_SAMPLE_BRANCH_STACK) {
            let has = |extra| u64::from(event.branch_type & u64::from(extra) != 0);
            let count = fields.u64()?;
            fields.words(has(sys::PERF_SAMPLE_BRANCH_HW_INDEX))?;
            sample.branches = fields.words(count.checked_mul(3)?)?.as_chunks().0.as_chunks().0;
            fields.words(count * has(sys::PERF_SAMPLE_BRANCH_COUNTERS))?;
        }
        let abi = word(&mut fields, sys::PERF_SAMPLE_REGS_USER)?;
        if abi != u64::from(sys::PERF_SAMPLE_REGS_ABI_NONE) {
            let registers = fields.words(event.register_mask.count_ones().into())?;
            if abi == u64::from(sys::PERF_SAMPLE_REGS_ABI_64) {
                sample.registers = registers.as_chunks().0;
            }
        }
        let size = word(&mut fields, sys::PERF_SAMPLE_STACK_USER)?;
        if size != 0 {
            let mut copy = Fields(fields.take(size)?);
            sample.stack = copy.take(fields.u64()?.min(size))?;
        }
        Some(sample)
    }

    /// The user-mode part of the kernel's frame-pointer chain, innermost first.
    pub fn user_chain(&self) -> impl Iterator<Item = RuntimeAddress> + 'a {
        let mut in_user = !self.in_kernel;
        Fields(self.callchain).into_words().filter_map(move |entry| {
            let is_marker = entry >= sys::PERF_CONTEXT_MAX;
            if is_marker {
                in_user = entry == sys::PERF_CONTEXT_USER;
            }
            (in_user && !is_marker).then_some(RuntimeAddress(entry))
        })
    }
}

fn skip_counter_values(fields: &mut Fields, format: u64) -> Option<()> {
    let words = |bits: u32| u64::from((format & u64::from(bits)).count_ones());
    let counters = if words(sys::PERF_FORMAT_GROUP) == 1 { fields.u64()? } else { 1 };
    fields.words(words(sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING))?;
    fields.words(counters.checked_mul(1 + words(sys::PERF_FORMAT_ID | sys::PERF_FORMAT_LOST))?).map(drop)
}
