//! What tracing did, what it cost, and why it did no more.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Why a trace ended before its full length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    /// The thread was about to enter the kernel.
    SystemCall,
    /// A branch depended on a value that the interpreter does not work out, such as the time.
    UnknownValue,
    /// An address did.
    UnknownAddress,
    /// An instruction has effects that the interpreter cannot follow.
    UnsupportedInstruction,
    /// The memory is a device's or the kernel's, or the thread was about to fault on it.
    UnreadableMemory,
    /// The thread was about to trap.
    Fault,
    /// The thread was waiting for another.
    SpinLoop,
    /// The pause had reached its limit of pages, instructions or new code.
    WorkLimit,
    /// The code had changed since it was decoded, so the whole trace was dropped.
    CodeChanged,
}

/// Why a thread was left to samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "each message says it")]
pub enum Refusal {
    #[error(
        "ptrace is not permitted on it; run as root or with CAP_SYS_PTRACE, or launch it with `-- COMMAND`"
    )]
    PtraceRefused,
    #[error(
        "it belongs to another user, whom only root can send the timer's signal; run as that user or as root"
    )]
    OtherUser,
    #[error("the kernel gave no timer for it; check perf_event_paranoid and `ulimit -n`")]
    NoTimer,
    #[error("a debugger or another tracer is attached to it")]
    Debugger,
    #[error("its executable is setuid, setgid or has capabilities")]
    Privileged,
    #[error("it is a sanitizer build, whose leak check needs ptrace for itself")]
    Sanitizer,
    #[error("it runs 32-bit code")]
    #[serde(rename = "not_64_bit")]
    Not64Bit,
    #[error("it handles or blocks both SIGURG and SIGWINCH, so it would see the signal that pauses it")]
    NoQuietSignal,
    #[error(
        "it may wait for any signal, and sets its signal mask too often or where that cannot be watched; \
         use musl or glibc 2.32 or later, keep a static build's symbols, and restart it after glibc is upgraded"
    )]
    WaitsForSignals,
    #[error("it is sent signals that it ignores, which ptrace would let interrupt its system calls")]
    IgnoredSignals,
    #[error(
        "it serves page faults, through userfaultfd or FUSE, so a trace could wait for a thread that is paused"
    )]
    ServesFaults,
}

/// Totals since tracing began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Statistics {
    /// The times that a thread was stopped.
    pub pauses: u64,
    /// The pauses that gave a trace.
    pub traces: u64,
    /// The taken branches in those traces.
    pub branches: u64,
    /// How long a thread stood still, in microseconds.
    pub median_pause_us: u64,
    /// The same, at the 99th percentile.
    pub p99_pause_us: u64,
    /// The time that traced threads lost, as a percentage of their CPU time.
    pub cost_percent: f64,
    /// The traces that ended early.
    pub early_ends: BTreeMap<End, u64>,
    /// The threads, or whole processes, that were not traced for some or all of the time.
    pub left_to_samples: BTreeMap<Refusal, u64>,
}
