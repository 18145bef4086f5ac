//! Stops one thread once, without its noticing.
//!
//! A window opens by seizing the thread, which does not stop it, and starting a timer that counts its
//! CPU time. The timer signals the thread only while it runs user code, so no system call is ever cut
//! short. The thread's first stop, for whatever reason, ends the window.
//!
//! If the tracer dies, the kernel detaches and closes the timer. The timer's signal is one that the
//! thread ignores, and any other signal stays with the thread until it is handed back.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use perf_event_open_sys::bindings as perf;

use super::task::{Clock, Task, Times};
use crate::address::Tid;
use crate::open_event::open_event;
use crate::trace::Refusal;

/// glibc's SIGSETXID. Programs cannot block it, and its handler does nothing unless glibc sent it.
pub(super) const GLIBC_SIGNAL: libc::c_int = 33;

pub(super) struct Window {
    pub task: Task,
    pub opened: Instant,
    /// The CPU time after which the timer fires, and fires again if the thread was in the kernel.
    pub period: Duration,
    pub clock: Clock,
    pub times_before: Times,
    signal: libc::c_int,
    timer: File,
}

/// Why a thread with an open window has come to a stop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    Timer,
    /// A signal of its own is about to be delivered.
    Signal(libc::c_int),
    /// It was sent SIGCONT, which every traced thread is woken for.
    Continued,
    /// Its process is being stopped.
    JobControl,
    Exec,
}

/// What the kernel has to report about the threads that this thread has seized.
pub(super) enum Report {
    /// The thread, and the code that `waitid` gives for its stop.
    Stopped(Tid, libc::c_int),
    /// One has exited. Its status belongs to its parent, who gets it once we let go.
    Gone,
    Nothing,
}

/// Waits for a report, or for a signal to this thread, and leaves the report in place.
pub(super) fn peek(block: bool) -> Report {
    match wait(libc::P_ALL, 0, libc::WEXITED | libc::WNOWAIT | if block { 0 } else { libc::WNOHANG }) {
        Ok((_, 0, _)) | Err(Errno::EINTR) => Report::Nothing,
        Ok((libc::CLD_TRAPPED, tid, code)) => Report::Stopped(Tid(tid as u32), code),
        _ => Report::Gone,
    }
}

/// `waitid`, for the kind of change, the thread and its status. nix cannot name real-time signals.
fn wait(kind: libc::idtype_t, id: u32, flags: libc::c_int) -> nix::Result<(i32, i32, i32)> {
    // SAFETY: all zeroes is a valid `siginfo_t`, and `waitid` fills in the fields that are read.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        Errno::result(libc::waitid(kind, id, &raw mut info, flags | libc::__WALL | libc::__WNOTHREAD))?;
        Ok((info.si_code, info.si_pid(), info.si_status()))
    }
}

impl Window {
    /// Fails without a refusal if the thread has gone.
    pub fn open(
        task: Task,
        clock: Clock,
        signal: libc::c_int,
        period: Duration,
    ) -> Result<Self, Option<Refusal>> {
        let timer = timer(task, signal, period)
            .map_err(|error| (error.raw_os_error() != Some(libc::ESRCH)).then_some(Refusal::NoTimer))?;
        let times_before = clock.read().ok_or(None)?;
        ptrace::seize(task.raw(), Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD).map_err(
            |error| {
                // A thread that is exiting refuses too, and has no executable.
                (error != Errno::ESRCH && task.executable().is_ok()).then_some(Refusal::PtraceRefused)
            },
        )?;
        let opened = Instant::now();
        // SAFETY: the descriptor is an open perf event. If it fails to start, the window expires.
        unsafe { perf_event_open_sys::ioctls::ENABLE(timer.as_raw_fd(), 0) };
        Ok(Self { task, opened, period, clock, times_before, signal, timer })
    }

    /// The CPU time that the thread has used since the window opened.
    pub fn used(&self) -> Duration {
        let mut count = [0; 8];
        (&self.timer)
            .read_exact(&mut count)
            .map_or(Duration::ZERO, |()| Duration::from_nanos(u64::from_ne_bytes(count)))
    }

    /// Tells our signal from the thread's own, and takes ours away.
    pub fn classify(&self, code: libc::c_int) -> Stop {
        const POLL_IN: libc::c_int = 1;
        let signal = code & 0xff;
        let from_timer = |info: libc::siginfo_t| {
            // SAFETY: the descriptor of an I/O signal lies where the status of a child's signal does.
            info.si_code == POLL_IN && unsafe { info.si_status() } == self.timer.as_raw_fd()
        };
        match code >> 8 {
            libc::PTRACE_EVENT_EXEC => Stop::Exec,
            0 if signal == self.signal && ptrace::getsiginfo(self.task.raw()).is_ok_and(from_timer) => {
                // Collecting a stop clears its signal, so it is not delivered even if we are killed now.
                let _ = wait(libc::P_PID, self.task.tid.0, libc::WSTOPPED | libc::WNOHANG);
                Stop::Timer
            }
            0 => Stop::Signal(signal),
            _ if signal == libc::SIGTRAP => Stop::Continued,
            _ => Stop::JobControl,
        }
    }

    /// Lets the stopped thread go on as if it had never stopped. Fails if it has been killed meanwhile.
    /// Freeing the timer is slow, so that is left until the window is dropped.
    pub fn close(&self, stop: Stop) -> nix::Result<()> {
        // SAFETY: the descriptor is an open perf event.
        unsafe { perf_event_open_sys::ioctls::DISABLE(self.timer.as_raw_fd(), 0) };
        detach(self.task.tid, if let Stop::Signal(signal) = stop { signal } else { 0 })
    }
}

fn detach(tid: Tid, signal: libc::c_int) -> nix::Result<()> {
    // SAFETY: this request reads and writes none of our memory.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_DETACH, tid.0, 0usize, signal as usize) }).map(drop)
}

/// A timer, not yet started, that sends `signal` to the thread.
fn timer(task: Task, signal: libc::c_int, period: Duration) -> std::io::Result<File> {
    const F_SETSIG: libc::c_int = 10;
    const F_SETOWN_EX: libc::c_int = 15;
    const F_OWNER_TID: libc::c_int = 0;
    let mut attr = perf::perf_event_attr {
        type_: perf::PERF_TYPE_SOFTWARE,
        size: size_of::<perf::perf_event_attr>() as u32,
        config: perf::PERF_COUNT_SW_TASK_CLOCK.into(),
        ..Default::default()
    };
    attr.__bindgen_anon_1.sample_period = period.as_nanos() as u64;
    attr.set_disabled(1);
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    // A new program starts without glibc's handler.
    attr.set_remove_on_exec((signal == GLIBC_SIGNAL).into());
    let timer = open_event(&attr, task.raw().as_raw(), -1, 0)?;
    let (raw, owner) = (timer.as_raw_fd(), [F_OWNER_TID, task.raw().as_raw()]);
    // SAFETY: `owner` outlives the call that reads it.
    unsafe {
        Errno::result(libc::fcntl(raw, F_SETSIG, signal))?;
        Errno::result(libc::fcntl(raw, F_SETOWN_EX, owner.as_ptr()))?;
        Errno::result(libc::fcntl(raw, libc::F_SETFL, libc::O_ASYNC))?;
    }
    Ok(timer.into())
}
