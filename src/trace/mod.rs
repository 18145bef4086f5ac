//! Branch traces made in software, for machines without branch hardware.
//!
//! A busy thread is stopped for a moment, its next few thousand instructions are interpreted on a private
//! copy of its state, and it goes on as it was. `live` stops threads, and `x86` interprets them.

mod statistics;
cfg_select! {
    target_arch = "x86_64" => {
        mod live;
        pub mod x86;
        pub use self::live::Tracer;
    }
    _ => {
        mod unavailable;
        pub use self::unavailable::Tracer;
    }
}

pub use self::statistics::{End, Refusal, Statistics};
use crate::address::{Branch, Pid, RuntimeAddress, Tid};

/// The share of an attached target's time that tracing takes by default.
pub const ATTACHED_BUDGET: f64 = 0.01;
/// The same for a launched command, whose run is short. It buys about a thousand traces a second.
pub const LAUNCHED_BUDGET: f64 = 0.25;
/// The most branches in a trace.
pub const MAX_BRANCHES: usize = 2000;
/// The most bytes in a trace's copy of the stack.
pub const MAX_STACK_BYTES: usize = 16 * 1024;

/// How to trace.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The time that a thread may lose to pauses, as a share of its CPU time. Above zero.
    pub budget: f64,
    /// Whether each trace has a [`Stack`].
    pub call_stacks: bool,
}

/// The branches that a thread was about to take.
#[derive(Clone, Copy, Debug)]
pub struct Trace<'a> {
    /// The thread's process.
    pub pid: Pid,
    /// The thread.
    pub tid: Tid,
    /// When it was paused, in nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    /// The nanoseconds of CPU time that the trace stands for.
    pub cpu_time: u64,
    /// That time, corrected for the trace's length.
    pub weight: u64,
    /// Its half of the counts. The traces of a burst share one, since they see the same phase of the program.
    pub second_half: bool,
    /// Where the thread was paused.
    pub start: RuntimeAddress,
    /// Oldest first, and at least one.
    pub branches: &'a [Branch],
    /// The stack at its end, if asked for.
    pub stack: Option<Stack<'a>>,
}

/// What unwinding needs.
#[derive(Clone, Copy, Debug)]
pub struct Stack<'a> {
    /// The next instruction.
    pub ip: u64,
    /// The stack pointer.
    pub sp: u64,
    /// The frame pointer.
    pub bp: u64,
    /// The memory from `sp` upwards.
    pub bytes: &'a [u8],
}
