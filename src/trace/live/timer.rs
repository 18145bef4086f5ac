//! A timer that counts one thread's CPU time, and signals the thread while it runs user code.
//!
//! A signal that came while it was blocked would stay pending, for `sigwait` and the like to find. So in
//! a process that has such code, the timer runs only as long as a hardware breakpoint does, which the
//! kernel disables when the thread is about to change its mask.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use perf_event_open_sys::{bindings as perf, ioctls};

use super::task::Task;
use crate::address::RuntimeAddress;
use crate::open_event::open_in_group;
use crate::trace::Refusal;

/// glibc's SIGSETXID. Programs cannot block it, and its handler does nothing unless glibc sent it.
pub(super) const GLIBC_SIGNAL: libc::c_int = 33;

pub(super) struct Timer {
    pub started: Instant,
    /// The CPU time after which it fires, and fires again if the thread was in the kernel.
    pub period: Duration,
    pub signal: libc::c_int,
    clock: File,
    breakpoint: Option<File>,
}

impl Timer {
    /// It is mute at first. If it is to run `until` the thread gets somewhere it starts now, and else when it is
    /// unmuted. Fails without a refusal if the thread has gone.
    pub fn start(
        task: Task,
        signal: libc::c_int,
        period: Duration,
        until: Option<RuntimeAddress>,
    ) -> Result<Self, Option<Refusal>> {
        let or_gone = |refusal| {
            move |error: std::io::Error| (error.raw_os_error() != Some(libc::ESRCH)).then_some(refusal)
        };
        let breakpoint = until
            .map(|address| breakpoint(task, address).map_err(or_gone(Refusal::WaitsForSignals)))
            .transpose()?;
        let clock = clock(task, signal, period, breakpoint.as_ref()).map_err(or_gone(Refusal::NoTimer))?;
        let started = Instant::now();
        if let Some(breakpoint) = &breakpoint {
            // SAFETY: the descriptor is an open perf event. If it fails to start, the window expires.
            unsafe { ioctls::REFRESH(breakpoint.as_raw_fd(), 1) };
        }
        Ok(Self { started, period, signal, clock, breakpoint })
    }

    /// Lets it send its signal.
    pub fn unmute(&mut self) {
        // SAFETY: this request reads and writes none of our memory.
        unsafe { libc::fcntl(self.clock.as_raw_fd(), libc::F_SETFL, libc::O_ASYNC) };
        if self.breakpoint.is_none() {
            self.started = Instant::now();
            // SAFETY: the descriptor is an open perf event. If it fails to start, the window expires.
            unsafe { ioctls::ENABLE(self.clock.as_raw_fd(), 0) };
        }
    }

    pub fn stop(&self) {
        // SAFETY: the descriptor is an open perf event.
        unsafe { ioctls::DISABLE(self.clock.as_raw_fd(), 0) };
    }

    /// Whether the breakpoint has stopped it.
    pub fn has_been_cut_off(&self) -> bool {
        self.breakpoint.as_ref().is_some_and(|event| count(event) > 0)
    }

    /// The CPU time that the thread has used since it started.
    pub fn used(&self) -> Duration {
        Duration::from_nanos(count(&self.clock))
    }

    /// How often it has interrupted a thread that `used` so much time: to start, each period, and for
    /// the two readings with which the mask is checked.
    pub fn interrupts(&self, used: Duration) -> u32 {
        1 + used.div_duration_f64(self.period) as u32 + 2 * u32::from(self.breakpoint.is_some())
    }

    pub fn sent(&self, info: &libc::siginfo_t) -> bool {
        const POLL_IN: libc::c_int = 1;
        // SAFETY: the descriptor of an I/O signal lies where the status of a child's signal does.
        let descriptor = unsafe { info.si_status() };
        (info.si_signo, info.si_code, descriptor) == (self.signal, POLL_IN, self.clock.as_raw_fd())
    }
}

fn count(mut event: &File) -> u64 {
    let mut count = [0; 8];
    event.read_exact(&mut count).map_or(0, |()| u64::from_ne_bytes(count))
}

fn user_event(kind: u32, period: u64) -> perf::perf_event_attr {
    let size = size_of::<perf::perf_event_attr>() as u32;
    let mut attr = perf::perf_event_attr { type_: kind, size, ..Default::default() };
    attr.__bindgen_anon_1.sample_period = period;
    attr.set_disabled(1);
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr
}

fn breakpoint(task: Task, address: RuntimeAddress) -> std::io::Result<File> {
    let mut attr = user_event(perf::PERF_TYPE_BREAKPOINT, 1);
    attr.bp_type = perf::HW_BREAKPOINT_X;
    attr.__bindgen_anon_3.bp_addr = address.0;
    attr.__bindgen_anon_4.bp_len = size_of::<usize>() as u64;
    Ok(open_in_group(&attr, task.raw().as_raw(), -1, None, 0)?.into())
}

fn clock(task: Task, signal: libc::c_int, period: Duration, leader: Option<&File>) -> std::io::Result<File> {
    const F_SETSIG: libc::c_int = 10;
    const F_SETOWN_EX: libc::c_int = 15;
    const F_OWNER_TID: libc::c_int = 0;
    let mut attr = user_event(perf::PERF_TYPE_SOFTWARE, period.as_nanos() as u64);
    attr.config = perf::PERF_COUNT_SW_TASK_CLOCK.into();
    attr.set_disabled(leader.is_none().into());
    // A new program starts without glibc's handler.
    attr.set_remove_on_exec((signal == GLIBC_SIGNAL).into());
    let clock = open_in_group(&attr, task.raw().as_raw(), -1, leader.map(File::as_fd), 0)?;
    let (raw, owner) = (clock.as_raw_fd(), [F_OWNER_TID, task.raw().as_raw()]);
    // SAFETY: `owner` outlives the call that reads it.
    unsafe {
        Errno::result(libc::fcntl(raw, F_SETSIG, signal))?;
        Errno::result(libc::fcntl(raw, F_SETOWN_EX, owner.as_ptr()))?;
    }
    Ok(clock.into())
}
