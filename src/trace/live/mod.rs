//! Traces the threads of running processes.
//!
//! `vet` admits the process of each thread that a sample finds busy, on a thread of its own since that
//! reads large files. `pauser` then opens a `window` on the thread whenever the `budget` allows, and
//! `scribe` makes the trace.

mod alarm;
mod budget;
mod ledger;
mod linkage;
mod pauser;
mod scribe;
mod task;
mod thread;
mod timer;
mod undo;
mod vet;
mod window;

use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use crossbeam_channel::{Sender, bounded};
use lru::LruCache;

use self::alarm::Suspension;
use self::ledger::Ledger;
use self::pauser::{MAX_THREADS, Pauser, Shift};
use self::scribe::Scribe;
use self::task::Task;
use self::vet::Vetter;
use super::{Settings, Statistics, Trace};
use crate::address::{Pid, Tid};

/// The notices that may wait at each stage. A busy thread whose notice is dropped soon gives another.
const BACKLOG: usize = 256;
/// Less than a thread must be idle for the pauser to set it aside, so that its waking is never passed over.
const LONGEST_REMINDER: Duration = thread::IDLE.saturating_sub(Duration::from_millis(50));

/// Traces the threads that it is told of. Dropping it lets go of them all.
pub struct Tracer {
    notices: Option<Sender<Task>>,
    /// When each thread was first noticed, and when it is worth waking the vetter for it again.
    reminders: LruCache<Tid, (Instant, Instant)>,
    workers: Vec<JoinHandle<()>>,
    ledger: Ledger,
}

impl Tracer {
    /// Starts the tracer's threads. `sink` must not block, as a paused thread may be waiting its turn.
    ///
    /// A wait by this process for a child that is still running can be given that child's ptrace stop.
    /// So wait for its pidfd first.
    pub fn start(settings: Settings, sink: impl FnMut(&Trace) + Send + 'static) -> anyhow::Result<Self> {
        let own = Task { pid: Pid(std::process::id()), tid: Tid(std::process::id()) };
        ensure!(own.clock().is_some(), "this kernel has no /proc/PID/schedstat (CONFIG_SCHED_INFO)");
        alarm::install().context("cannot handle the tracer's signals")?;

        let ledger = Ledger::default();
        let ((notices, noticed), (admit, admitted)) = (bounded::<Task>(BACKLOG), bounded(BACKLOG));
        let mut vetter = Vetter::new(ledger.clone());
        let vet = move || {
            // A tracer that paused a thread of its own process could wait for itself.
            for task in noticed.iter().filter(|task| task.pid != own.pid) {
                if let Some(process) = vetter.admit(task) {
                    let _ = admit.try_send((task, process));
                }
            }
        };
        let scribe = Scribe::new(settings.call_stacks, Box::new(sink), ledger.clone());
        let mut pauser = Pauser::new(settings.budget, admitted, scribe, ledger.clone());
        let pause = move || {
            if let Err(error) = run_shifts(&mut pauser) {
                log::warn!("software traces have ended, and timer samples go on: {error}");
            }
        };
        let workers = vec![
            Builder::new().name("trace-vet".into()).spawn(vet)?,
            Builder::new().name("trace-shifts".into()).spawn(pause)?,
        ];
        Ok(Self { notices: Some(notices), reminders: LruCache::new(MAX_THREADS), workers, ledger })
    }

    /// Says that a thread was found running. This never blocks.
    pub fn notice(&mut self, pid: Pid, tid: Tid) {
        let now = Instant::now();
        let (first, next) = self.reminders.get_or_insert_mut(tid, || (now, now));
        if *next <= now && self.notices.iter().any(|notices| notices.try_send(Task { pid, tid }).is_ok()) {
            // A young thread may be about to exec, and then has to be vetted anew.
            *next = now + ((now - *first) / 8).min(LONGEST_REMINDER);
        }
    }

    /// The totals so far.
    pub fn statistics(&self) -> Statistics {
        self.ledger.statistics()
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.notices = None;
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

/// Runs the pauser on one thread after another. Detaching from a thread needs it stopped, and stopping
/// one that sleeps would cut its system call short. The exit of its tracer detaches it where it is.
fn run_shifts(pauser: &mut Pauser) -> anyhow::Result<()> {
    loop {
        let _suspension = Suspension::hold_off();
        let (shift, tid) = std::thread::scope(|scope| {
            let work = || {
                ask_for_prompt_wakeups();
                (pauser.shift(), nix::unistd::gettid())
            };
            let worker = Builder::new().name("trace-pause".into()).spawn_scoped(scope, work)?;
            worker.join().map_err(|_| anyhow::anyhow!("the tracing thread panicked"))
        })?;
        // A join returns before the kernel has detached.
        while std::fs::exists(format!("/proc/self/task/{tid}"))? {
            std::thread::sleep(Duration::from_micros(50));
        }
        if let Shift::Finished = shift? {
            return Ok(());
        }
    }
}

/// A paused thread waits for as long as we wait for a CPU. So take the lowest real-time priority where
/// that is allowed, and else a short time slice, which from Linux 6.12 preempts others on waking.
fn ask_for_prompt_wakeups() {
    const SLICE_NS: u64 = 500_000;
    // SAFETY: all zeroes is a valid `sched_attr`, and the kernel keeps to the size that it is given.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0);
        let real_time = libc::sched_attr { sched_policy: libc::SCHED_FIFO as u32, sched_priority: 1, ..attr };
        for wish in [real_time, libc::sched_attr { sched_runtime: SLICE_NS, ..attr }] {
            if libc::syscall(libc::SYS_sched_setattr, 0, &raw const wish, 0) == 0 {
                return;
            }
        }
    }
}
