//! Takes back the two things that ptrace itself can do to a thread while a window is open.
//!
//! These are the only writes to a target. Each sets registers to repeat a system call, and neither
//! touches memory.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr};
use std::io::IoSliceMut;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use nix::sys::ptrace;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};

use super::task::Task;

/// Whether this call fails with `EINTR` when woken by a signal, even if no handler runs.
pub(super) fn never_restarts(number: libc::c_long) -> bool {
    use libc::*;
    [SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop]
        .contains(&number)
        || [SYS_io_getevents, SYS_io_uring_enter].contains(&number)
}

/// Repeats a call that failed with `EINTR` only because an ignored signal reaches a traced thread.
/// Returns whether there was one.
pub(super) fn interruption(task: Task) -> bool {
    // The kernel turns this into a restart, or back into `EINTR` if a handler runs after all.
    const ERESTARTNOHAND: i64 = 514;
    let Ok(mut registers) = ptrace::getregs(task.raw()) else { return false };
    let number = registers.orig_rax as i64;
    // Socket calls with a timeout fail the same way. `close` alone has acted when it gives `EINTR`.
    if number < 0 || number == libc::SYS_close || registers.rax as i64 != -i64::from(libc::EINTR) {
        return false;
    }
    registers.rax = -ERESTARTNOHAND as u64;
    ptrace::setregs(task.raw(), registers).is_ok()
}

pub(super) fn auxiliary_vector(task: Task) -> Option<HashMap<u64, u64>> {
    procfs::process::Process::new(task.tid.0 as i32).and_then(|process| process.auxv()).ok()
}

/// Whether the executable asked for other ids or for capabilities.
pub(super) fn is_privileged(auxiliary_vector: &HashMap<u64, u64>) -> bool {
    auxiliary_vector.get(&libc::AT_SECURE) == Some(&1)
}

/// Repeats an `execve` that ptrace robbed of its privileges, as it does unless the tracer is root.
///
/// The thread is in its exec stop and has run nothing of the new program, so starting that again once
/// we have detached is the same as starting it once.
pub(super) fn lost_privileges(task: Task) -> Option<()> {
    let auxiliary = auxiliary_vector(task).filter(is_privileged)?;
    if nix::unistd::geteuid().is_root() {
        return None;
    }
    let read = |address: u64, length: usize| {
        let mut bytes = vec![0; length];
        let remote = RemoteIoVec { base: address as usize, len: length };
        let length = process_vm_readv(task.raw(), &mut [IoSliceMut::new(&mut bytes)], &[remote]).ok()?;
        bytes.truncate(length);
        Some(bytes)
    };
    let word = |address| Some(u64::from_le_bytes(read(address, 8)?.try_into().ok()?));
    let names_the_executable = |address: &u64| {
        let found = read(*address, libc::PATH_MAX as usize).and_then(|bytes| {
            let name = CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes();
            let mut path = task.path(if name.starts_with(b"/") { "root" } else { "cwd/" }).into_os_string();
            path.push(OsStr::from_bytes(name));
            std::fs::metadata(path).ok()
        });
        found.map(|meta| (meta.dev(), meta.ino())) == task.executable().ok()
    };
    let mut registers = ptrace::getregs(task.raw()).ok()?;
    let arguments = registers.rsp + 8;
    let environment = arguments + 8 * (word(registers.rsp)? + 1);
    // For a script, the first argument names its interpreter.
    let path =
        [*auxiliary.get(&libc::AT_EXECFN)?, word(arguments)?].into_iter().find(names_the_executable)?;
    let vdso = *auxiliary.get(&libc::AT_SYSINFO_EHDR)?;
    const SYSCALL: [u8; 2] = [0x0f, 0x05];
    registers.rip = vdso + read(vdso, 8192)?.windows(2).position(|bytes| bytes == SYSCALL)? as u64;
    (registers.rax, registers.rdi) = (libc::SYS_execve as u64, path);
    (registers.rsi, registers.rdx) = (arguments, environment);

    // The first call's result would overwrite RAX, so let that call return.
    ptrace::syscall(task.raw(), None).ok()?;
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL;
    loop {
        match waitid(Id::Pid(task.raw()), flags) {
            Err(nix::Error::EINTR) => {}
            Ok(WaitStatus::PtraceSyscall(_)) => return ptrace::setregs(task.raw(), registers).ok(),
            _ => return None,
        }
    }
}
