//! The signals that the recorder itself gets because it traces: an alarm that ends a wait for a stop,
//! and the terminal's stop signals, which must not freeze it while it holds a thread.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

/// Ignored by default, so handling it changes nothing else.
const ALARM: Signal = Signal::SIGURG;
const TERMINAL_STOPS: [Signal; 3] = [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU];
const POLL: Duration = Duration::from_millis(1);

/// The threads that may hold a target, and the handlers that wait for them to let go.
static HOLDERS: AtomicUsize = AtomicUsize::new(0);
static WAITERS: AtomicUsize = AtomicUsize::new(0);

/// Installs the handlers, once for the process.
pub(super) fn install() -> nix::Result<()> {
    static DONE: OnceLock<nix::Result<()>> = OnceLock::new();
    extern "C" fn wake(_: libc::c_int) {}
    extern "C" fn suspend(number: libc::c_int) {
        let errno = nix::errno::Errno::last_raw();
        WAITERS.fetch_add(1, SeqCst);
        // The wait has a limit, since a holder may need a lock that the interrupted thread has.
        for _ in (0..1000).take_while(|_| HOLDERS.load(SeqCst) > 0) {
            std::thread::sleep(POLL);
        }
        // The signal itself stops us, since the kernel discards it where no shell could continue us.
        let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
        // SAFETY: the default action runs no code of ours, and the handler is put back as it was.
        let set = |signal, action: &SigAction| unsafe { sigaction(signal, action) };
        if let Ok(signal) = Signal::try_from(number)
            && let Ok(ours) = set(signal, &default)
        {
            let _ = SigSet::from(signal).thread_unblock().and_then(|()| nix::sys::signal::raise(signal));
            let _ = set(signal, &ours);
        }
        WAITERS.fetch_sub(1, SeqCst);
        nix::errno::Errno::set_raw(errno);
    }
    let handle = |signal, handler, flags| {
        // SAFETY: the handlers use only atomics, `nanosleep` and the system calls for signals.
        unsafe { sigaction(signal, &SigAction::new(handler, flags, SigSet::empty())) }
    };
    *DONE.get_or_init(|| {
        handle(ALARM, SigHandler::Handler(wake), SaFlags::empty())?;
        for signal in TERMINAL_STOPS {
            let before = handle(signal, SigHandler::Handler(suspend), SaFlags::SA_RESTART)?;
            if matches!(before.handler(), SigHandler::SigIgn) {
                handle(signal, SigHandler::SigIgn, SaFlags::empty())?;
            }
        }
        Ok(())
    })
}

/// Keeps Ctrl-Z from stopping the recorder while it exists.
pub(super) struct Suspension(());

impl Suspension {
    /// Waits out any suspension that has begun. The calling thread, and those that it starts, never run its handler.
    pub fn hold_off() -> Self {
        let _ = SigSet::from_iter(TERMINAL_STOPS).thread_block();
        while Self::is_wanted() {
            std::thread::sleep(POLL);
        }
        HOLDERS.fetch_add(1, SeqCst);
        Self(())
    }

    pub fn is_wanted() -> bool {
        WAITERS.load(SeqCst) > 0
    }
}

impl Drop for Suspension {
    fn drop(&mut self) {
        HOLDERS.fetch_sub(1, SeqCst);
    }
}

/// Interrupts the thread that made it. `waitid` has no timeout, and no descriptor reports a ptrace stop.
pub(super) struct Alarm {
    timer: Timer,
    running: bool,
}

impl Alarm {
    pub fn for_this_thread() -> nix::Result<Self> {
        SigSet::from(ALARM).thread_unblock()?;
        let thread_id = nix::unistd::gettid().as_raw();
        let event = SigEvent::new(SigevNotify::SigevThreadId { signal: ALARM, thread_id, si_value: 0 });
        Ok(Self { timer: Timer::new(ClockId::CLOCK_MONOTONIC, event)?, running: false })
    }

    /// It rings again every millisecond, in case it first rang before the wait began.
    pub fn set(&mut self, delay: Option<Duration>) -> nix::Result<()> {
        if !std::mem::replace(&mut self.running, delay.is_some()) && delay.is_none() {
            return Ok(());
        }
        let expiration = Expiration::IntervalDelayed(delay.unwrap_or_default().into(), POLL.into());
        self.timer.set(expiration, TimerSetTimeFlags::empty())
    }
}
