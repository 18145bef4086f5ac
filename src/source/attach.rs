//! Attaching to running processes: to every thread and descendant that they have, without stopping them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use anyhow::{bail, ensure};
use foldhash::HashSet;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::feed::Feed;
use super::refusal;
use super::sampler::{Sampler, Scope};
use crate::address::Pid;
use crate::ingest::chunk::Input;
use crate::process::host;

/// A thread that starts while we attach inherits the events if its creator has them already, and is
/// found by the next scan if not. A program that never stops starting threads gets this many scans.
const MAX_SCANS: usize = 4;

/// A handle on a process that becomes readable when it has ended, whatever becomes of its id.
pub struct ProcessHandle(OwnedFd);

impl ProcessHandle {
    pub fn open(pid: Pid) -> io::Result<Self> {
        // SAFETY: the call takes two numbers.
        match unsafe { libc::syscall(libc::SYS_pidfd_open, pid.0, 0) } {
            ..0 => Err(io::Error::last_os_error()),
            // SAFETY: the call has just made this descriptor, and nothing else has it.
            fd => Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) })),
        }
    }

    fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }
}

impl AsFd for ProcessHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The processes that the user named and that are still running.
pub struct Attached(Vec<(Pid, ProcessHandle)>);

impl Attached {
    pub fn start(pids: &[Pid], sampler: &mut Sampler, feed: &mut Feed) -> anyhow::Result<Self> {
        let mut handles = Vec::new();
        for &pid in pids {
            let id = pid.0;
            match ProcessHandle::open(pid) {
                Ok(handle) if !handle.has_ended() => handles.push((pid, handle)),
                Ok(_) => bail!("process {id} has ended. Find the running one with pgrep"),
                Err(_) if !host::exists(id) => bail!(
                    "there is no process {id}. Find its id with pgrep; from outside a container, use the host's id"
                ),
                Err(error) => match procfs::process::Process::new(id as i32).and_then(|task| task.status()) {
                    Ok(status) if status.tgid != id as i32 => {
                        bail!("{id} is a thread. Give its process: --pid {}", status.tgid)
                    }
                    _ => bail!("cannot watch process {id}: {error}. afdo-live needs Linux 5.6 or later"),
                },
            }
            ensure!(id != std::process::id(), "afdo-live cannot record itself");
        }
        attach(pids, sampler, feed)?;
        Ok(Self(handles))
    }

    pub fn handles(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(|(_, handle)| handle.as_fd())
    }

    /// Whether nothing is left to sample. A daemon's children go on after the named process has ended.
    pub fn is_over(&mut self, sampler: &mut Sampler, feed: &mut Feed, is_time_to_look: bool) -> bool {
        self.0.retain(|(_, handle)| !handle.has_ended());
        if is_time_to_look || self.0.is_empty() {
            sampler.close_finished(feed);
            // The exec of a setuid program takes the events off a process, and a privileged recorder may put them back.
            let bare: Vec<_> =
                self.0.iter().map(|&(pid, _)| pid).filter(|&pid| !sampler.is_watching(Some(pid))).collect();
            if let Some(Err(error)) = (!bare.is_empty()).then(|| {
                // Its children may still have theirs.
                sampler.expect_duplicates();
                attach(&bare, sampler, feed)
            }) {
                feed.warn(format!("{error:#}"));
            }
        }
        self.0.is_empty() && !sampler.is_watching(None)
    }
}

fn attach(roots: &[Pid], sampler: &mut Sampler, feed: &mut Feed) -> anyhow::Result<()> {
    let (mut seen, mut attached) = (HashSet::default(), HashSet::default());
    for scan in 0..MAX_SCANS {
        let threads = host::family(roots)
            .into_iter()
            .flat_map(|pid| host::threads(pid).into_iter().map(move |tid| (pid, tid)));
        let new: Vec<_> = threads.filter(|&(_, tid)| seen.insert(tid)).collect();
        if new.is_empty() {
            break;
        }
        if scan > 0 {
            sampler.expect_duplicates();
        }
        for (pid, tid) in new {
            match sampler.watch(Scope::Thread(pid, tid)) {
                // The events come first, so that no mapping falls between the two.
                Ok(()) if attached.insert(pid) => feed.send(Input::Attached(pid, tid)),
                Ok(()) => {}
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !roots.contains(&pid) => {
                    feed.warn(format!("{:#}", refusal::of_target(&error, "a child process", 0)));
                }
                Err(error) => {
                    let needed = seen.len() * sampler.descriptors_per_scope();
                    return Err(refusal::of_target(&error, &format!("process {}", pid.0), needed));
                }
            }
        }
    }
    Ok(())
}
