//! Launching a command, so that it is sampled from its first instruction and notices nothing.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, kill, signal};

use super::attach::ProcessHandle;
use super::refusal;
use super::sampler::{Sampler, Scope};
use crate::address::Pid;

/// Rust's runtime ignores SIGPIPE before `main`, so whether it was ignored already is noted earlier still.
static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_PIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: ignoring a signal runs no code of ours.
        let before = unsafe { signal(Signal::SIGPIPE, SigHandler::SigIgn) };
        PIPE_WAS_IGNORED.store(matches!(before, Ok(SigHandler::SigIgn)), Ordering::Relaxed);
    }
    note
};

/// What we were started with and then change for ourselves, which a launched command must get back.
#[derive(Clone, Copy, Debug)]
pub struct Inheritance {
    descriptor_limits: (u64, u64),
    core_limits: (u64, u64),
    /// Bit N is signal N + 1. `nohup` and shells have commands ignore some.
    ignored_signals: u64,
}

impl Inheritance {
    /// Notes how things stand, then sets our own limits. Call it before any signal handler is set.
    pub fn take_over() -> anyhow::Result<Self> {
        let status = procfs::process::Process::myself().and_then(|myself| myself.status());
        let ignored_signals = status.context("cannot read /proc, which must be mounted")?.sigign;
        // While SIGCHLD is ignored, the kernel keeps no exit status of a child.
        // SAFETY: the default action runs no code of ours.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let (descriptor_limits, core_limits) =
            (getrlimit(Resource::RLIMIT_NOFILE)?, getrlimit(Resource::RLIMIT_CORE)?);
        // Each thread of a target takes a descriptor for each CPU.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, descriptor_limits.1, descriptor_limits.1);
        // A core file would put copies of the target's stacks on the disk.
        setrlimit(Resource::RLIMIT_CORE, 0, core_limits.1)?;
        Ok(Self { descriptor_limits, core_limits, ignored_signals })
    }

    fn restore(self) -> std::io::Result<()> {
        let ignored = |&one: &Signal| match one {
            Signal::SIGPIPE => PIPE_WAS_IGNORED.load(Ordering::Relaxed),
            _ => self.ignored_signals >> (one as u32 - 1) & 1 == 1,
        };
        for one in Signal::iterator().filter(ignored) {
            // SAFETY: ignoring a signal runs no code of ours.
            unsafe { signal(one, SigHandler::SigIgn) }?;
        }
        setrlimit(Resource::RLIMIT_CORE, self.core_limits.0, self.core_limits.1)?;
        Ok(setrlimit(Resource::RLIMIT_NOFILE, self.descriptor_limits.0, self.descriptor_limits.1)?)
    }
}

pub struct Launched {
    pid: Pid,
    handle: ProcessHandle,
}

impl Launched {
    pub fn start(
        words: &[OsString],
        inheritance: Inheritance,
        sampler: &mut Sampler,
    ) -> anyhow::Result<Self> {
        let (program, arguments) = words.split_first().context("there is no command after --")?;
        let needed = sampler.descriptors_per_scope();
        sampler.watch(Scope::Launched).map_err(|error| refusal::of_target(&error, "the command", needed))?;
        let mut command = Command::new(program);
        // SAFETY: `restore` makes only system calls that are safe between fork and exec.
        unsafe { command.args(arguments).pre_exec(move || inheritance.restore()) };
        let child = command.spawn().map_err(|error| {
            anyhow!(
                "cannot run {}: {error}. Give a program on the PATH, or a path such as ./app",
                program.display()
            )
        })?;
        let pid = Pid(child.id());
        Ok(Self { pid, handle: ProcessHandle::open(pid).context("afdo-live needs Linux 5.6 or later")? })
    }

    pub fn handle(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }

    /// Its exit status as a shell gives it, once it has ended. Only the thread that launched it may ask.
    pub fn status(&self) -> Option<u8> {
        // SAFETY: a siginfo_t of zeros is valid, and the call fills it in. nix would refuse a real-time signal.
        let wait = |flags| unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let always = libc::WEXITED | libc::WNOHANG | libc::__WNOTHREAD;
            libc::waitid(libc::P_PID, self.pid.0, &mut info, always | flags);
            (info.si_code, info.si_status() as u8)
        };
        // A parent is also given the ptrace stops that are meant for its tracing thread, so look before taking.
        let status = match wait(libc::WNOWAIT) {
            (libc::CLD_EXITED, status) => status,
            (libc::CLD_KILLED | libc::CLD_DUMPED, signal) => 128 + signal,
            _ => return None,
        };
        wait(0);
        Some(status)
    }

    pub fn terminate(&self) {
        // Until `status` has reaped it, the id is still its own.
        let _ = kill(nix::unistd::Pid::from_raw(self.pid.0 as i32), Signal::SIGTERM);
    }
}
