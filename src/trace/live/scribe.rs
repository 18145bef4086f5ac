//! Makes the trace of a paused thread, and weighs it once the thread runs again.

use std::ops::RangeInclusive;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::ledger::Ledger;
use super::task::Task;
use crate::address::RuntimeAddress;
use crate::trace::x86::{Interpreter, Registers};
use crate::trace::{End, MAX_STACK_BYTES, Stack, Trace};

/// The length of a trace, in the interpreter's units, is what keeps the median pause at this.
const MEDIAN_PAUSE: Duration = Duration::from_micros(185);
/// Shorter traces would be mostly overhead. The upper limit is also the limit on the work of any pause.
const LENGTHS: RangeInclusive<u32> = 2800..=7500;
/// How much further a trace may go once its thread runs again. More gained nothing: it would favour the code
/// that needs few pages.
const EXTENSION: u32 = 3000;
/// What a CPU takes over the longest trace. It keeps weights in the scale of nanoseconds.
const TYPICAL_CYCLES: f64 = 2500.0;
/// The most by which a trace that is quick, or ends early, outweighs a typical one.
const GREATEST_BOOST: f64 = 24.0;
/// Between two system calls, every trace reaches the code before the second and few cover that after the
/// first. Keeping one part in this many of each evens that out, except within that part of the way.
const KEPT_BEFORE_EARLY_END: usize = 4;
/// A range lies between two branches, so a handful must stay.
const LEAST_KEPT_BRANCHES: usize = 4;

/// A trace whose branches are still in the interpreter.
pub(super) struct Draft {
    task: Task,
    time: u64,
    start: RuntimeAddress,
    early_end: Option<End>,
    /// Without its bytes, and their number.
    stack: Option<(Stack<'static>, usize)>,
}

pub(super) struct Scribe {
    sink: Box<dyn FnMut(&Trace) + Send>,
    ledger: Ledger,
    interpreter: Interpreter,
    length: u32,
    /// Room for a copy of the stack, if traces are to have one.
    stack: Option<Box<[u8]>>,
}

impl Scribe {
    pub fn new(call_stacks: bool, sink: Box<dyn FnMut(&Trace) + Send>, ledger: Ledger) -> Self {
        let stack = call_stacks.then(|| vec![0; MAX_STACK_BYTES].into());
        Self { sink, ledger, interpreter: Interpreter::default(), length: *LENGTHS.start(), stack }
    }

    /// Does what can be done before a pause in the address space `space`.
    pub fn prepare(&mut self, space: u64) {
        self.interpreter.prepare(space);
    }

    /// The part that needs the thread stopped.
    pub fn draft(&mut self, task: Task, space: u64) -> nix::Result<Draft> {
        let time = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos() as u64;
        let registers = Registers::of(task.tid)?;
        let outcome = self.interpreter.trace(task.tid, space, &registers, self.length);
        let branches = self.interpreter.branches().len();
        if outcome.early_end.is_some_and(|end| end != End::WorkLimit) && branches > LEAST_KEPT_BRANCHES {
            let kept = (branches / KEPT_BEFORE_EARLY_END).max(LEAST_KEPT_BRANCHES);
            self.interpreter.trace_up_to(task.tid, space, &registers, self.length, kept);
        }
        let stack = self.stack.as_mut().and_then(|room| self.interpreter.stack(room));
        let stack = stack.map(|stack| (Stack { bytes: &[], ..stack }, stack.bytes.len()));
        Ok(Draft { task, time, start: RuntimeAddress(registers.ip()), early_end: outcome.early_end, stack })
    }

    /// Hands on the last draft, which stands for `run` of CPU time.
    pub fn deliver(&mut self, draft: Draft, run: Duration, second_half: bool) {
        // A stack belongs to the trace's end, and can only be copied during the pause.
        if draft.early_end.is_none() && self.stack.is_none() {
            self.interpreter.extend(EXTENSION);
        }
        let (confirmed, cycles) = (self.interpreter.confirm(), self.interpreter.estimate_cycles());
        let branches = if confirmed { self.interpreter.branches() } else { &[] };
        self.ledger.trace(branches.len(), if confirmed { draft.early_end } else { Some(End::CodeChanged) });
        if branches.is_empty() {
            return;
        }
        // In the time that a trace stands for, the thread runs code like it the more often the quicker it is.
        let typical = TYPICAL_CYCLES * f64::from(self.length) / f64::from(*LENGTHS.end());
        let repeats = TYPICAL_CYCLES / cycles.max(typical / GREATEST_BOOST);
        let stack = draft.stack.zip(self.stack.as_deref());
        (self.sink)(&Trace {
            pid: draft.task.pid,
            tid: draft.task.tid,
            time: draft.time,
            cpu_time: run.as_nanos() as u64,
            weight: (run.mul_f64(repeats).as_nanos() as u64).max(1),
            second_half,
            start: draft.start,
            branches,
            stack: stack.map(|((stack, length), room)| Stack { bytes: &room[..length], ..stack }),
        });
    }

    /// Learns from the length of a pause. Equal steps up and down settle where half of them are longer.
    pub fn adapt_to(&mut self, pause: Duration) {
        let step = self.length / 32;
        let length = if pause > MEDIAN_PAUSE { self.length - step } else { self.length + step };
        self.length = length.clamp(*LENGTHS.start(), *LENGTHS.end());
    }
}
