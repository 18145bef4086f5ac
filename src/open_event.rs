//! The system call behind every perf event, for sampling and for tracing alike.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use perf_event_open_sys::bindings::{self as sys, perf_event_attr};

/// Opens an event on a thread (0 for our own) or, with `PERF_FLAG_PID_CGROUP`, on a cgroup's descriptor.
pub fn open_event(attr: &perf_event_attr, target: i32, cpu: i32, flags: u32) -> io::Result<OwnedFd> {
    open_in_group(attr, target, cpu, None, flags)
}

/// The same, for an event that runs only while its `leader` does.
pub fn open_in_group(
    attr: &perf_event_attr,
    target: i32,
    cpu: i32,
    leader: Option<BorrowedFd>,
    flags: u32,
) -> io::Result<OwnedFd> {
    let leader = leader.map_or(-1, |fd| fd.as_raw_fd());
    let (mut attr, flags) = (*attr, flags | sys::PERF_FLAG_FD_CLOEXEC);
    // SAFETY: `attr` is whole and states its own size.
    match unsafe { perf_event_open_sys::perf_event_open(&mut attr, target, cpu, leader, flags.into()) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the call has just made this descriptor, and nothing else has it.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
    }
}
