//! What `/proc` says about one thread. Reading it never disturbs the thread.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::time::Duration;

use crate::address::{Pid, Tid};

/// A set of signals, with bit 0 for signal 1.
pub(super) type Signals = u64;

pub(super) const fn signals(numbers: &[libc::c_int]) -> Signals {
    match numbers {
        [] => 0,
        [first, rest @ ..] => 1 << (*first - 1) | signals(rest),
    }
}

/// A thread of a process.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub pid: Pid,
    pub tid: Tid,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Status {
    /// On a CPU, or waiting for one.
    pub runnable: bool,
    pub traced: bool,
    /// The real and the saved user id.
    pub users: [u32; 2],
    pub blocked: Signals,
    pub ignored: Signals,
    pub caught: Signals,
    /// How many more real-time signals its user may have queued.
    pub queue_room: u64,
    /// The code that its process has mapped beyond the executable, in KiB.
    pub library_code: u64,
    /// How often it has gone to sleep.
    pub sleeps: u64,
}

impl Status {
    /// The signals that the kernel drops unseen, unless the thread is traced.
    pub fn dropped(&self) -> Signals {
        const BY_DEFAULT: Signals = signals(&[libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH]);
        self.ignored | BY_DEFAULT & !self.caught
    }
}

/// The scheduler's account of a thread. It is exact while the thread is stopped, and else lags by a tick.
#[derive(Clone, Copy, Default)]
pub(super) struct Times {
    pub run: Duration,
    pub waited: Duration,
}

/// An open `schedstat` file.
pub(super) struct Clock(File);

impl Clock {
    pub fn read(&self) -> Option<Times> {
        let mut buffer = [0; 96];
        let length = self.0.read_at(&mut buffer, 0).ok()?;
        let mut fields = str::from_utf8(&buffer[..length]).ok()?.split(' ');
        let mut next = || fields.next()?.parse().ok().map(Duration::from_nanos);
        Some(Times { run: next()?, waited: next()? })
    }
}

impl Task {
    pub fn path(self, name: &str) -> PathBuf {
        format!("/proc/{}/task/{}/{name}", self.pid.0, self.tid.0).into()
    }

    pub fn raw(self) -> nix::unistd::Pid {
        self.tid.into()
    }

    pub fn clock(self) -> Option<Clock> {
        File::open(self.path("schedstat")).ok().map(Clock)
    }

    /// The device and inode of its executable.
    pub fn executable(self) -> std::io::Result<(u64, u64)> {
        self.path("exe").metadata().map(|meta| (meta.dev(), meta.ino()))
    }

    /// This runs before every pause, so it picks out its few lines and not the sixty that `procfs` parses.
    pub fn status(self) -> Option<Status> {
        let text = std::fs::read(self.path("status")).ok()?;
        let mut status = Status::default();
        let lines = text.split(|&byte| byte == b'\n').filter_map(|line| str::from_utf8(line).ok());
        for (key, value) in lines.filter_map(|line| line.split_once(":\t")) {
            let set = || Signals::from_str_radix(value, 16).ok();
            let number = |separator, index| value.split(separator).nth(index)?.parse::<u64>().ok();
            match key {
                "State" => status.runnable = value.starts_with('R'),
                "TracerPid" => status.traced = value != "0",
                "Uid" => status.users = [number('\t', 0)? as u32, number('\t', 2)? as u32],
                "SigQ" => status.queue_room = number('/', 1)?.saturating_sub(number('/', 0)?),
                "VmLib" => status.library_code = value.split_whitespace().next()?.parse().ok()?,
                "SigBlk" => status.blocked = set()?,
                "SigIgn" => status.ignored = set()?,
                "SigCgt" => status.caught = set()?,
                "voluntary_ctxt_switches" => status.sleeps = value.parse().ok()?,
                _ => {}
            }
        }
        Some(status)
    }

    /// The system call in which it sleeps, and that call's arguments.
    pub fn system_call(self) -> Option<(libc::c_long, Vec<u64>)> {
        let text = std::fs::read_to_string(self.path("syscall")).ok()?;
        let mut fields = text.split_whitespace();
        let number = fields.next()?.parse().ok()?;
        let argument = |field: &str| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok();
        Some((number, fields.map_while(argument).collect()))
    }

    pub fn has_children(self) -> bool {
        std::fs::read(self.path("children")).is_ok_and(|list| !list.is_empty())
    }
}
