//! Software traces enter the pipeline as ordinary samples with branch stacks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_channel::{Receiver, bounded};
use perf_event_open_sys::bindings as sys;

use super::feed::Feed;
use super::plan::{Plan, Sampling};
use crate::address::{Pid, Tid};
use crate::perf::encode::{Encoder, SAMPLE_TYPE, Task};
use crate::perf::event::{Event, Events, Stamp};
use crate::perf::names::suitability;
use crate::trace::{self, Trace, Tracer};

/// Traces between two sweeps. Each is under 64 KiB.
const QUEUE: usize = 256;

/// The share of the target's time that the samples beside the traces take when attached, with a margin.
const SAMPLES_COST: f64 = 0.0028;

/// The frame pointer, the stack pointer and the instruction pointer, in perf's numbering for x86.
const REGISTERS: u64 = 0b111 << 6;

pub struct Traces {
    tracer: Tracer,
    records: Receiver<(u64, Vec<u8>)>,
    shed: Arc<AtomicU64>,
    event: Event,
    index: Option<u16>,
}

impl Traces {
    /// Starts tracing, if the user has asked for it, or by default for a launched command without branch records.
    pub fn start(plan: &Plan, sampling: &Sampling, launched: bool, feed: &mut Feed) -> Option<Self> {
        // Traces stand in for the event that follows executions best, and share its files.
        let names = plan.counters.iter().map(|counter| counter.name.as_str());
        let name = names.filter(|name| suitability(name) > 0).max_by_key(|name| suitability(name));
        if !sampling.trace.unwrap_or(launched && !plan.has_branches() && name.is_some()) {
            return None;
        }
        let whole = sampling.trace_budget.unwrap_or(if launched {
            trace::LAUNCHED_BUDGET
        } else {
            trace::ATTACHED_BUDGET
        });
        let settings = trace::Settings {
            budget: (whole - SAMPLES_COST).max(whole / 2.0),
            call_stacks: sampling.contexts,
        };
        let ((sender, records), shed) = (bounded(QUEUE), Arc::new(AtomicU64::new(0)));
        let count_shed = shed.clone();
        let sink = move |trace: &Trace| {
            if sender.try_send((trace.time, encode(trace))).is_err() {
                count_shed.fetch_add(1, Ordering::Relaxed);
            }
        };
        let tracer = Tracer::start(settings, sink)
            .map_err(|error| feed.warn(format!("tracing is not available, so samples are used: {error:#}")))
            .ok()?;
        let fields = sys::PERF_SAMPLE_BRANCH_STACK | sys::PERF_SAMPLE_REGS_USER | sys::PERF_SAMPLE_STACK_USER;
        let event = Event {
            name: name.unwrap_or("cpu-clock:u").into(),
            sample_type: (SAMPLE_TYPE | sys::PERF_SAMPLE_READ | fields).into(),
            branch_type: sys::PERF_SAMPLE_BRANCH_ANY.into(),
            register_mask: REGISTERS,
            traces: true,
            ..Event::default()
        };
        Some(Self { tracer, records, shed, event, index: None })
    }

    /// Adds the event that traces are samples of.
    pub fn declare(&mut self, events: &mut Events) {
        self.index = events.add(self.event.clone());
    }

    /// Says that a thread is busy, which makes it worth tracing.
    pub fn notice(&mut self, pid: Pid, tid: Tid) {
        self.tracer.notice(pid, tid);
    }

    /// Feeds in the traces so far.
    pub fn sweep(&self, feed: &mut Feed) {
        for (time, record) in self.records.try_iter().take(QUEUE) {
            feed.offer_sample(Stamp { event: self.index, time: Some(time) }, &record);
        }
        feed.add_shed(self.shed.swap(0, Ordering::Relaxed));
    }

    /// Brings the feed's report up to date.
    pub fn report(&self, feed: &mut Feed) {
        let statistics = self.tracer.statistics();
        for refusal in statistics.left_to_samples.keys() {
            feed.warn(format!("a process was left to samples, without traces: {refusal}"));
        }
        feed.report.traces = Some(statistics);
    }
}

/// A sample at the trace's start, which is where time was spent, with the branches and the stack of its end.
fn encode(trace: &Trace) -> Vec<u8> {
    let mut record = Encoder::default();
    let task =
        Task { id: 0, pid: trace.pid, tid: trace.tid, time: trace.time & !1 | u64::from(trace.second_half) };
    record.sample(task, trace.start, trace.weight, |out| {
        match (out.words([trace.cpu_time]).branches(trace.branches), trace.stack) {
            (out, Some(stack)) if !stack.bytes.is_empty() => {
                let (abi, size) = (sys::PERF_SAMPLE_REGS_ABI_64.into(), stack.bytes.len() as u64);
                out.words([abi, stack.bp, stack.sp, stack.ip, size.next_multiple_of(8)])
                    .padded(stack.bytes, 0)
                    .words([size])
            }
            (out, _) => out.words([sys::PERF_SAMPLE_REGS_ABI_NONE.into(), 0]),
        }
    });
    record.0
}
