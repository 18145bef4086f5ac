//! What is known about one busy thread: the CPU time that no trace stands for yet, and whether it is
//! safe to pause now, and with which signal.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::budget::FAIR_YIELD;
use super::linkage::Exposure;
use super::task::{Clock, Signals, Status, Task, signals};
use super::timer::{GLIBC_SIGNAL, Timer};
use super::vet::Process;
use crate::trace::Refusal;

/// The CPU time from opening a window to the pause.
pub(super) const PERIOD: Duration = Duration::from_micros(100);
/// The looks that must agree on a signal before it is sent, as some threads block signals now and then.
const PROBATION_LOOKS: u32 = 6;
const PROBATION_GAP: Duration = Duration::from_micros(300);
/// How far the scheduler's account of a running thread can lag: one tick at 250 Hz.
const CLOCK_LAG: Duration = Duration::from_millis(4);
/// A thread that has not run for this long is left alone until a sample finds it running.
pub(super) const IDLE: Duration = Duration::from_millis(250);

/// Pauses that are further apart than this find the caches cold, and get half as far in the same time.
/// So they come in bursts, once a thread has lived so long that the time after its last burst matters little.
const COOLING: Duration = Duration::from_millis(4);
const BURST: u32 = 4;
const PAUSES_BEFORE_BURSTS: u64 = 32;

/// What to do after a look at a thread.
pub(super) enum Next {
    Pause { signal: libc::c_int, clock: Clock },
    LookIn(Duration),
    Refuse(Refusal),
    Rest,
    Forget,
}

pub(super) struct Thread {
    pub task: Task,
    pub process: Arc<Process>,
    /// Its place in the queue, if it has one.
    pub due: Option<Instant>,
    pub refusal: Option<Refusal>,
    /// It has been sent a signal that it ignores.
    pub hears_ignored_signals: bool,
    /// It blocks signals for moments too short for a look to see.
    pub blocks_briefly: bool,
    /// The timers in a row that its breakpoint has stopped.
    pub cut_offs: u32,
    /// The pauses that it has had.
    pub pauses: u64,
    /// The share of the last dozen or so that gave a trace.
    pub recent_yield: f64,
    /// The pauses of its current burst that are still to come.
    pub owed: u32,
    pub status: Status,
    /// Its CPU time when that was read.
    status_at: Duration,
    /// Its CPU time at the last look, and when that last rose.
    run: Option<(Duration, Instant)>,
    /// The CPU time up to which traces stand for it, and that at which it has earned its next pause.
    accounted: Duration,
    earned_at: Duration,
    /// Every signal that a look has found blocked.
    blocked: Signals,
    looks: u32,
    /// Whether a look has seen the mask that it runs with, and not one that a system call lent it.
    mask_seen: bool,
}

impl Thread {
    pub fn new(task: Task, process: Arc<Process>) -> Self {
        Self {
            task,
            process,
            due: None,
            refusal: None,
            hears_ignored_signals: false,
            blocks_briefly: false,
            cut_offs: 0,
            pauses: 0,
            recent_yield: FAIR_YIELD,
            owed: 0,
            status: Status::default(),
            status_at: Duration::ZERO,
            run: None,
            accounted: Duration::ZERO,
            earned_at: Duration::ZERO,
            blocked: 0,
            looks: 0,
            mask_seen: false,
        }
    }

    /// `interval` is the CPU time between two pauses of a thread.
    pub fn look(&mut self, interval: Duration) -> Next {
        let Some((clock, times)) =
            self.task.clock().and_then(|clock| clock.read().map(|times| (clock, times)))
        else {
            return Next::Forget;
        };
        let (run_before, last_ran) = *self.run.get_or_insert_with(|| {
            // A first pause for free would take short-lived threads over the budget.
            (self.accounted, self.earned_at) = (times.run, times.run + interval / 2);
            (times.run, Instant::now())
        });
        let progress = times.run.saturating_sub(run_before);
        let idle_for = if progress.is_zero() { last_ran.elapsed() } else { Duration::ZERO };
        if !progress.is_zero() {
            self.run = Some((times.run, Instant::now()));
        }
        let wait =
            |time: Duration| if idle_for > IDLE { Next::Rest } else { Next::LookIn(time.max(idle_for / 4)) };
        let earned_at = self.earned_at + interval * (self.burst(interval) - 1);
        if self.owed == 0 && earned_at > times.run + CLOCK_LAG {
            return wait(interval.min(earned_at - times.run - CLOCK_LAG).max(interval / 4));
        }

        let Some(status) = self.task.status() else { return Next::Forget };
        if self.process.withdrawn.load(Relaxed)
            || self.task.executable().ok() != Some(self.process.executable)
        {
            return Next::Forget;
        }
        // A thread that has run without sleeping since the last look is not on its way out of a wait.
        let ran_on = self.looks > 0 && status.sleeps == self.status.sleeps && progress > CLOCK_LAG / 100;
        self.mask_seen =
            self.mask_seen || if status.runnable { ran_on } else { self.sleeps_with_its_own_mask(&status) };
        // A window that opens in a sleep favours the start of the next stretch of work, unless those are brief.
        let naps = status.sleeps.saturating_sub(self.status.sleeps);
        let works_briefly =
            self.looks > 0 && times.run.saturating_sub(self.status_at).div_duration_f64(PERIOD) < naps as f64;
        (self.status, self.status_at) = (status, times.run);
        self.blocked |= status.blocked;
        self.looks = self.looks.saturating_add(1);
        match self.choose_signal() {
            Err(refusal) => Next::Refuse(refusal),
            Ok(_) if self.looks < PROBATION_LOOKS => Next::LookIn(PROBATION_GAP),
            Ok(_) if !self.mask_seen => {
                wait(interval.min(PROBATION_GAP * self.looks.min(1000) / PROBATION_LOOKS))
            }
            Ok(signal) if status.runnable || works_briefly && !progress.is_zero() => {
                if self.owed == 0 {
                    self.owed = self.burst(interval);
                }
                Next::Pause { signal, clock }
            }
            Ok(_) => wait(interval / 2),
        }
    }

    /// How many pauses it has in a row, when it has earned them all.
    pub fn burst(&self, interval: Duration) -> u32 {
        if interval > COOLING && self.pauses >= PAUSES_BEFORE_BURSTS { BURST } else { 1 }
    }

    /// Whether its own mask has let in the signal of `timer` since that started. On its way into a wait or
    /// out of one it shows a lent mask, so a thread that is awake must agree with itself after some work.
    pub fn surely_admits(&self, timer: &Timer) -> bool {
        let mut earlier = None;
        for _ in 0..3 {
            let used = earlier.map(|_| {
                std::thread::sleep(PERIOD + PERIOD / 4);
                timer.used()
            });
            let admitting =
                self.task.status().filter(|status| status.blocked & signals(&[timer.signal]) == 0);
            let Some(status) = admitting else { return false };
            if !status.runnable {
                return self.sleeps_with_its_own_mask(&status);
            }
            match earlier {
                Some((sleeps, then)) if sleeps == status.sleeps && used >= Some(then + PERIOD) => {
                    return true;
                }
                Some((sleeps, _)) if sleeps == status.sleeps => {}
                _ => earlier = Some((status.sleeps, timer.used())),
            }
        }
        false
    }

    fn sleeps_with_its_own_mask(&self, status: &Status) -> bool {
        let Some((number, arguments)) = self.task.system_call() else { return false };
        let lends_mask = match number {
            libc::SYS_rt_sigtimedwait | libc::SYS_rt_sigsuspend => true,
            libc::SYS_ppoll => arguments.get(3) != Some(&0),
            libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2 | libc::SYS_io_uring_enter => {
                arguments.get(4) != Some(&0)
            }
            libc::SYS_pselect6 => arguments.get(5) != Some(&0),
            _ => false,
        };
        !lends_mask && self.task.status().is_some_and(|after| after.sleeps == status.sleeps)
    }

    fn choose_signal(&self) -> Result<libc::c_int, Refusal> {
        let (status, user) = (&self.status, nix::unistd::geteuid());
        if status.traced {
            return Err(Refusal::Debugger);
        }
        if !user.is_root() && !status.users.contains(&user.as_raw()) {
            return Err(Refusal::OtherUser);
        }
        if self.blocks_briefly {
            return Err(Refusal::NoQuietSignal);
        }
        if self.would_divert_ignored_signals() {
            return Err(Refusal::IgnoredSignals);
        }
        let linkage = self.process.linkage();
        let has = |set: Signals, signal| set & signals(&[signal]) != 0;
        let quiet = [libc::SIGURG, libc::SIGWINCH]
            .into_iter()
            .find(|&one| has(status.dropped() & !self.blocked, one));
        let quiet = match quiet {
            None => Err(Refusal::NoQuietSignal),
            Some(_) if linkage.exposure(status) == Exposure::Anywhere => Err(Refusal::WaitsForSignals),
            Some(signal) => Ok(signal),
        };
        // Worker threads often block all that they can. If the queue were full, the kernel would send SIGIO.
        let glibc_will_do = linkage.uses_glibc
            && has(status.caught & !self.blocked, GLIBC_SIGNAL)
            && has(status.blocked, libc::SIGIO)
            && status.queue_room > 1000;
        quiet.or_else(|refusal| glibc_will_do.then_some(GLIBC_SIGNAL).ok_or(refusal))
    }

    /// Whether signals for its process are first offered to it, while another thread could fail with `EINTR`.
    pub fn shields_sleepers(&self) -> bool {
        self.task.tid.0 == self.task.pid.0 && self.process.has_sleepers.load(Relaxed)
    }

    /// An ignored signal for a paused thread wakes another thread instead, and that cannot be undone.
    fn would_divert_ignored_signals(&self) -> bool {
        use libc::{SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGXFSZ};
        // Shells, `nohup` and runtimes ignore these in nearly every process, with no traffic to follow.
        const ROUTINE: Signals =
            signals(&[SIGHUP, SIGINT, SIGQUIT, SIGPIPE, SIGTSTP, SIGTTIN, SIGTTOU, SIGXFSZ, SIGCHLD, 32, 33]);
        let drops_child_exits = self.status.dropped() & !self.status.ignored & signals(&[SIGCHLD]) != 0;
        self.shields_sleepers() && (self.hears_ignored_signals || self.status.ignored & !ROUTINE != 0)
            || self.process.has_sleepers.load(Relaxed) && drops_child_exits && self.task.has_children()
    }

    /// Starts again as if newly seen. Timer samples stand for the time in between.
    pub fn start_over(&mut self) {
        (self.run, self.blocked, self.looks, self.mask_seen, self.owed) = (None, 0, 0, false, 0);
    }

    /// Charges it for a pause at CPU time `run`.
    pub fn charge(&mut self, run: Duration, interval: Duration, gave_trace: bool) {
        self.pauses += 1;
        self.recent_yield += (f64::from(gave_trace) - self.recent_yield) / 8.0;
        self.cut_offs = 0;
        self.owed = self.owed.saturating_sub(1);
        // Credit is not saved up beyond one burst.
        self.earned_at = (self.earned_at + interval).max(run.saturating_sub(interval * self.owed));
    }

    /// Takes one pause's share of the CPU time up to `run` that no trace stands for yet.
    pub fn account(&mut self, run: Duration) -> Duration {
        let share = run.saturating_sub(self.accounted) / (self.owed + 1);
        self.accounted += share;
        share
    }
}
