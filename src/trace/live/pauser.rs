//! Chooses which thread to pause and when, and keeps the pauses within the budget.
//!
//! A trace stands for its thread's CPU time since the pause before, so the counts stay in proportion
//! whatever the rate of pauses, and however the threads share it.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, TryRecvError};
use lru::LruCache;
use nix::errno::Errno;

use super::alarm::{Alarm, Suspension};
use super::budget::{Budget, FAIR_YIELD, RESUME_COST};
use super::ledger::Ledger;
use super::linkage::Exposure;
use super::scribe::{Draft, Scribe};
use super::task::{Clock, Task, signals};
use super::thread::{Next, PERIOD, Thread};
use super::timer::{GLIBC_SIGNAL, Timer};
use super::undo;
use super::vet::Process;
use super::window::{self, Report, Stop, Window};
use crate::address::Tid;
use crate::trace::Refusal;

pub(super) const MAX_THREADS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Windows overlap only while their threads sleep or wait for a CPU. Each holds up to three descriptors.
const MAX_WINDOWS: usize = 16;
/// The tracer serves at most this many threads at the full rate, which bounds its own CPU time.
const FULL_RATE_THREADS: u32 = 8;
/// The period of a first window that listens for ignored signals before a pause could divert one.
const LISTENING_PERIOD: Duration = Duration::from_millis(15);
/// The period of a timer with a breakpoint, which leaves time to check the thread's mask. It also serves a
/// thread with a lower yield than this: on a slow host, a stop can come so late that it looks like a second firing.
const LONG_PERIOD: Duration = Duration::from_micros(400);
const GOOD_YIELD: f64 = 0.8;
/// After this many breakpoint hits in a row, a thread is taken to set its mask all the time.
const MAX_CUT_OFFS: u32 = 16;
/// A window outlasts a short sleep, or the start of each burst of work would never be traced.
const WINDOW_LIFE: Duration = Duration::from_millis(50);

/// Why a shift ended.
pub(super) enum Shift {
    /// Threads must be released that are not stopped, which only the exit of the tracing thread can do.
    Release,
    Finished,
}

/// One stop of a thread.
struct Pause {
    stop: Stop,
    /// How long the thread stood still, and all that it lost.
    length: Duration,
    cost: Duration,
    /// Its CPU time then.
    at: Duration,
}

pub(super) struct Pauser {
    budget: Budget,
    admitted: Receiver<(Task, Arc<Process>)>,
    scribe: Scribe,
    ledger: Ledger,
    threads: LruCache<Tid, Thread>,
    /// One entry for each thread that has a `due` time.
    queue: BTreeSet<(Instant, Tid)>,
    /// Each with the time at which it expires.
    windows: Vec<(Window, Instant)>,
    /// No thread is looked at before this.
    next_look: Instant,
    random: u64,
}

impl Pauser {
    pub fn new(
        budget: f64,
        admitted: Receiver<(Task, Arc<Process>)>,
        scribe: Scribe,
        ledger: Ledger,
    ) -> Self {
        Self {
            budget: Budget::new(budget),
            admitted,
            scribe,
            ledger,
            threads: LruCache::new(MAX_THREADS),
            queue: BTreeSet::new(),
            windows: Vec::new(),
            next_look: Instant::now(),
            random: 0,
        }
    }

    /// Traces until the calling thread has to exit.
    pub fn shift(&mut self) -> nix::Result<Shift> {
        self.budget.begin_shift();
        let end = self.work(Alarm::for_this_thread()?);
        // A thread that has stopped by now may need more than the kernel's detaching.
        while let Report::Stopped(tid, code) = window::peek(false) {
            if self.serve(tid, code).is_err() {
                break;
            }
        }
        for (window, _) in std::mem::take(&mut self.windows) {
            self.try_again(window.task.tid, &window.timer);
        }
        end
    }

    fn work(&mut self, mut alarm: Alarm) -> nix::Result<Shift> {
        const LONGEST_WAIT: Duration = Duration::from_millis(10);
        while !Suspension::is_wanted() {
            let has_room = self.windows.len() < MAX_WINDOWS;
            let due = self.queue.first().filter(|_| has_room).map(|&(due, _)| due.max(self.next_look));
            let wait = due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            if self.windows.is_empty() {
                alarm.set(None)?;
                // Waiting on the channel would yield the CPU first, which costs the next wake-up its promptness.
                let nap = self.budget.interval(FAIR_YIELD).clamp(LONGEST_WAIT / 2, LONGEST_WAIT * 10);
                std::thread::sleep(wait.min(nap));
            } else {
                if !wait.is_zero() {
                    alarm.set(Some(wait.min(LONGEST_WAIT)))?;
                }
                match window::peek(!wait.is_zero()) {
                    Report::Stopped(tid, code) if self.serve(tid, code).is_ok() => continue,
                    Report::Nothing if !self.has_expired_window() => {}
                    _ => break,
                }
            }
            for _ in 0..super::BACKLOG {
                match self.admitted.try_recv() {
                    Ok((task, process)) => self.admit(task, process),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return Ok(Shift::Finished),
                }
            }
            if due.is_some_and(|due| due <= Instant::now())
                && let Some((_, tid)) = self.queue.pop_first()
            {
                self.look_at(tid);
            }
        }
        Ok(Shift::Release)
    }

    /// The CPU time between two pauses of a thread.
    fn interval(&self, tid: Tid) -> Duration {
        self.budget.interval(self.threads.peek(&tid).map_or(FAIR_YIELD, |thread| thread.recent_yield))
    }

    fn admit(&mut self, task: Task, process: Arc<Process>) {
        if self.windows.iter().any(|(window, _)| window.task.tid == task.tid) {
            return;
        }
        let known = self.threads.get(&task.tid).filter(|thread| Arc::ptr_eq(&thread.process, &process));
        match known.map(|thread| thread.due) {
            Some(Some(_)) => return,
            Some(None) => {}
            None => {
                if let Some((tid, Thread { due: Some(due), .. })) =
                    self.threads.push(task.tid, Thread::new(task, process))
                {
                    self.queue.remove(&(due, tid));
                }
            }
        }
        self.schedule(task.tid, Duration::ZERO);
    }

    /// The delay is spread at random, so that the pauses keep step with no rhythm of the program.
    fn schedule(&mut self, tid: Tid, delay: Duration) {
        self.random += 1;
        let random = scramble(self.random);
        self.enqueue(tid, Instant::now() + delay.mul_f64(0.75 + (random % 1024) as f64 / 2048.0));
    }

    fn enqueue(&mut self, tid: Tid, due: Instant) {
        if let Some(thread) = self.threads.peek_mut(&tid) {
            if let Some(earlier) = thread.due.replace(due) {
                self.queue.remove(&(earlier, tid));
            }
            self.queue.insert((due, tid));
        }
    }

    fn look_at(&mut self, tid: Tid) {
        let interval = self.interval(tid);
        let Some(thread) = self.threads.peek_mut(&tid) else { return };
        thread.due = None;
        let next = thread.look(interval);
        let (share, least) =
            (self.budget.interval(FAIR_YIELD) / FULL_RATE_THREADS, self.budget.mean_cost * 2);
        let gap = match next {
            Next::Pause { .. } if thread.owed > 1 => least,
            Next::Pause { .. } => (share * thread.burst(interval)).max(least),
            _ => share / 8,
        };
        self.next_look = Instant::now() + gap.clamp(PERIOD * 2, WINDOW_LIFE);
        match next {
            Next::Pause { signal, clock } => self.open(tid, signal, clock),
            Next::LookIn(delay) => self.schedule(tid, delay),
            Next::Refuse(refusal) => self.refuse(tid, refusal),
            Next::Rest => {}
            Next::Forget => drop(self.threads.pop(&tid)),
        }
    }

    fn open(&mut self, tid: Tid, signal: libc::c_int, clock: Clock) {
        let Some(thread) = self.threads.peek(&tid) else { return };
        let breakpoint = match thread.process.linkage().exposure(&thread.status) {
            Exposure::After(address) if signal != GLIBC_SIGNAL => Some(address),
            _ => None,
        };
        let usual =
            if breakpoint.is_some() || thread.recent_yield < GOOD_YIELD { LONG_PERIOD } else { PERIOD };
        let period = if thread.pauses == 0 && thread.shields_sleepers() { LISTENING_PERIOD } else { usual };
        self.scribe.prepare(thread.process.space);
        let timer = Timer::start(thread.task, signal, period, breakpoint);
        if let Ok(timer) = &timer
            && breakpoint.is_some()
            && !thread.surely_admits(timer)
        {
            return self.try_again(tid, timer);
        }
        match timer.and_then(|timer| Window::open(thread.task, clock, timer)) {
            Ok(window) => self.windows.push((window, Instant::now() + WINDOW_LIFE)),
            Err(Some(refusal)) => self.refuse(tid, refusal),
            Err(None) => drop(self.threads.pop(&tid)),
        }
    }

    /// Follows up a timer that has led to no pause.
    fn try_again(&mut self, tid: Tid, timer: &Timer) {
        let Some(thread) = self.threads.peek_mut(&tid) else { return };
        let was_cut_off = timer.has_been_cut_off();
        thread.cut_offs = thread.cut_offs.saturating_add(was_cut_off.into());
        if was_cut_off && thread.cut_offs >= MAX_CUT_OFFS {
            self.refuse(tid, Refusal::WaitsForSignals);
        } else {
            self.schedule(tid, self.interval(tid));
        }
    }

    /// Leaves a thread to samples for a while, since most reasons can pass.
    fn refuse(&mut self, tid: Tid, refusal: Refusal) {
        let Some(thread) = self.threads.peek_mut(&tid) else { return };
        if thread.refusal.replace(refusal) != Some(refusal) {
            self.ledger.refuse(refusal);
        }
        thread.start_over();
        let seconds =
            if refusal == Refusal::IgnoredSignals && thread.hears_ignored_signals { 10.0 } else { 0.25 };
        self.schedule(tid, Duration::from_secs_f64(seconds));
    }

    /// Gives more time to a window whose thread only lacks a CPU.
    fn has_expired_window(&mut self) -> bool {
        let now = Instant::now();
        if self.windows.iter().any(|(window, _)| window.timer.has_been_cut_off()) {
            return true;
        }
        self.windows.iter_mut().filter(|(_, expiry)| *expiry <= now).any(|(window, expiry)| {
            *expiry = now + WINDOW_LIFE;
            let used = window.timer.used();
            let expired = used > WINDOW_LIFE / 2
                || !window.task.status().is_some_and(|status| status.runnable && status.traced);
            if expired {
                self.budget.charge_interrupts(window.timer.interrupts(used));
            }
            expired
        })
    }

    /// Deals with a stop and lets the thread go. After an error, some thread is still seized.
    fn serve(&mut self, tid: Tid, code: libc::c_int) -> nix::Result<()> {
        let noticed = Instant::now();
        // A thread that execs takes over the id of its process.
        let execs = code >> 8 == libc::PTRACE_EVENT_EXEC;
        let former = if execs { Tid(nix::sys::ptrace::getevent(tid.into())? as u32) } else { tid };
        let index = self.windows.iter().position(|(window, _)| window.task.tid == former);
        let (mut window, _) = self.windows.swap_remove(index.ok_or(Errno::ESRCH)?);
        window.task.tid = tid;

        let stop = window.classify(code);
        let (used, times) = (window.timer.used(), window.clock.read());
        let (draft, refusal) = self.handle(&window, stop, used);
        let closed = window.close(stop);
        let (served, span) = (noticed.elapsed(), window.timer.started.elapsed());
        let Window { task, times_before, .. } = window;
        let interrupts = window.timer.interrupts(used);
        drop(window);

        let Some((times, thread)) = times.zip(self.threads.peek(&former)).filter(|_| !execs) else {
            self.threads.pop(&former);
            return closed;
        };
        // The thread stood still for all of the window in which it neither ran nor waited for a CPU,
        // unless it also slept. This counts the time that we took to wake up.
        let slept = task.status().is_none_or(|status| status.sleeps > thread.status.sleeps + 1);
        let busy = used + times.waited.saturating_sub(times_before.waited);
        let length = if slept { served + RESUME_COST } else { served.max(span.saturating_sub(busy)) };
        let cost = self.budget.charge_pause(length, served, interrupts);
        self.settle(tid, Pause { stop, length, cost, at: times.run }, draft);
        match refusal {
            Some(refusal) => self.refuse(tid, refusal),
            None => self.schedule_next_pause(tid),
        }
        closed
    }

    /// Does what a stop calls for, while the thread is held. It has `used` so much CPU time in the window.
    fn handle(&mut self, window: &Window, stop: Stop, used: Duration) -> (Option<Draft>, Option<Refusal>) {
        let task = window.task;
        match (stop, self.threads.peek_mut(&task.tid)) {
            // The timer fired while the signal was blocked, and a wait with a mask of its own let it in.
            (Stop::Timer, thread) if undo::interruption(task) => {
                thread.into_iter().for_each(|thread| thread.blocks_briefly = true);
                (None, Some(Refusal::NoQuietSignal))
            }
            // A timer that had to fire twice first found the thread in the kernel. A trace from here
            // would credit the code after a system call with the call's time.
            (Stop::Timer, Some(thread)) if used < window.timer.period * 2 => {
                match self.scribe.draft(task, thread.process.space) {
                    Err(Errno::ENOEXEC) => (None, Some(Refusal::Not64Bit)),
                    result => (result.ok(), None),
                }
            }
            (Stop::Signal(signal), _) => (None, self.hear(task, signal)),
            (Stop::Continued, _) => (None, self.hear(task, libc::SIGCONT)),
            (Stop::Exec, _) => {
                undo::lost_privileges(task);
                (None, None)
            }
            (Stop::Timer | Stop::JobControl, _) => (None, None),
        }
    }

    /// Charges a thread for a pause, and hands on the trace that it gave.
    fn settle(&mut self, tid: Tid, pause: Pause, draft: Option<Draft>) {
        let interval = self.interval(tid);
        let Some(thread) = self.threads.peek_mut(&tid) else { return };
        thread.charge(pause.at, interval, draft.is_some());
        // After a stop for any other reason, the next trace stands for this time too.
        let run = if pause.stop == Stop::Timer { thread.account(pause.at) } else { Duration::ZERO };
        let burst_end = thread.pauses + u64::from(thread.owed);
        self.ledger.pause(pause.length, pause.cost, run);
        if let Some(draft) = draft {
            // A thread that has had to wait its turn for very long must not swamp the profile with one trace.
            self.scribe.deliver(draft, run.min(interval * 64), scramble((tid, burst_end)) & 1 == 1);
            self.scribe.adapt_to(pause.length);
        }
    }

    /// A burst goes on before any other thread has its turn.
    fn schedule_next_pause(&mut self, tid: Tid) {
        let Some(thread) = self.threads.peek(&tid) else { return };
        if thread.owed > 0 {
            let now = Instant::now();
            self.enqueue(tid, self.queue.first().map_or(now, |&(due, _)| due.min(now)) - PERIOD);
        } else {
            let interval = self.interval(tid);
            self.schedule(tid, (interval * thread.burst(interval)).saturating_sub(PERIOD));
        }
    }

    /// Deals with a signal of the thread's own, which is passed on as it is.
    fn hear(&mut self, task: Task, signal: libc::c_int) -> Option<Refusal> {
        if task.status()?.dropped() & signals(&[signal]) == 0 && signal != libc::SIGCONT {
            return None;
        }
        let interrupted = undo::interruption(task);
        // A thread raises the first two itself, and a child's exit is foreseen from its list of children.
        if interrupted || ![libc::SIGPIPE, libc::SIGXFSZ, libc::SIGCHLD, libc::SIGCONT].contains(&signal) {
            self.threads.peek_mut(&task.tid)?.hears_ignored_signals = true;
        }
        interrupted.then_some(Refusal::IgnoredSignals)
    }
}

fn scramble(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}
