//! Stops one thread once, without its noticing.
//!
//! A window opens by seizing the thread, which does not stop it, and starting a timer that counts its
//! CPU time. The timer signals the thread only while it runs user code, so no system call is ever cut
//! short. The thread's first stop, for whatever reason, ends the window.
//!
//! If the tracer dies, the kernel detaches and closes the timer. The timer's signal is one that the
//! thread ignores, and any other signal stays with the thread until it is handed back.

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};

use super::task::{Clock, Task, Times};
use super::timer::Timer;
use crate::address::Tid;
use crate::trace::Refusal;

pub(super) struct Window {
    pub task: Task,
    pub clock: Clock,
    pub times_before: Times,
    pub timer: Timer,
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
    pub fn open(task: Task, clock: Clock, mut timer: Timer) -> Result<Self, Option<Refusal>> {
        let times_before = clock.read().ok_or(None)?;
        ptrace::seize(task.raw(), Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD).map_err(
            |error| {
                // A thread that is exiting refuses too, and has no executable.
                (error != Errno::ESRCH && task.executable().is_ok()).then_some(Refusal::PtraceRefused)
            },
        )?;
        timer.unmute();
        Ok(Self { task, clock, times_before, timer })
    }

    /// Tells our signal from the thread's own, and takes ours away.
    pub fn classify(&self, code: libc::c_int) -> Stop {
        let signal = code & 0xff;
        match code >> 8 {
            libc::PTRACE_EVENT_EXEC => Stop::Exec,
            0 if ptrace::getsiginfo(self.task.raw()).is_ok_and(|info| self.timer.sent(&info)) => {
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
        self.timer.stop();
        detach(self.task.tid, if let Stop::Signal(signal) = stop { signal } else { 0 })
    }
}

fn detach(tid: Tid, signal: libc::c_int) -> nix::Result<()> {
    // SAFETY: this request reads and writes none of our memory.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_DETACH, tid.0, 0usize, signal as usize) }).map(drop)
}
