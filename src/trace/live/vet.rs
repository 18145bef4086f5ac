//! Decides whether ptrace would change what a process does, before any of its threads is touched.

use std::hash::BuildHasher;
use std::io::ErrorKind;
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use lru::LruCache;

use super::ledger::Ledger;
use super::linkage::{Linkage, Reader, is_named};
use super::task::Task;
use super::undo;
use crate::address::Pid;
use crate::perf::record::Mmap;
use crate::process::host;
use crate::trace::Refusal;

const MAX_PROCESSES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// A young process is still loading libraries and starting threads, so it is vetted again soon.
const FIRST_REVIEW: Duration = Duration::from_millis(20);
const LAST_REVIEW: Duration = Duration::from_secs(5);
const MAX_THREADS_LOOKED_AT: usize = 128;
/// The lowest are listed first, and a program opens what it serves before it takes connections.
const MAX_DESCRIPTORS_LOOKED_AT: usize = 256;

/// A process that may be traced, for as long as it runs this executable.
pub(super) struct Process {
    pub executable: (u64, u64),
    /// Equal for processes that have the same executable at the same address, as forked workers do.
    pub space: u64,
    linkage: Mutex<Linkage>,
    /// Whether a thread has been seen in a system call that a stray signal would end with `EINTR`.
    pub has_sleepers: AtomicBool,
    /// Set when a later review says no.
    pub withdrawn: AtomicBool,
}

impl Process {
    /// As of the last review.
    pub fn linkage(&self) -> Linkage {
        *self.linkage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Ruling {
    executable: Option<(u64, u64)>,
    result: Result<Arc<Process>, Refusal>,
    given: Instant,
    lasts: Duration,
}

pub(super) struct Vetter {
    rulings: LruCache<Pid, Ruling>,
    reader: Reader,
    ledger: Ledger,
}

impl Vetter {
    pub fn new(ledger: Ledger) -> Self {
        Self { rulings: LruCache::new(MAX_PROCESSES), reader: Reader::new(), ledger }
    }

    /// The process of `task`, if it is there and may be traced.
    pub fn admit(&mut self, task: Task) -> Option<Arc<Process>> {
        let executable = match task.executable() {
            Err(error) if error.kind() != ErrorKind::PermissionDenied => return None,
            found => found.ok(),
        };
        let before = self.rulings.pop(&task.pid).filter(|ruling| ruling.executable == executable);
        let ruling = match before {
            Some(ruling) if ruling.given.elapsed() < ruling.lasts => ruling,
            _ => {
                let known = before.as_ref().and_then(|ruling| ruling.result.clone().ok());
                let result = match executable {
                    Some(executable) => self.review(task, executable, known.as_ref())?,
                    None => Err(Refusal::PtraceRefused),
                };
                if let Err(refusal) = result
                    && (before.is_none() || known.is_some())
                {
                    known.inspect(|process| process.withdrawn.store(true, Relaxed));
                    self.ledger.refuse(refusal);
                }
                let lasts = before.map_or(FIRST_REVIEW, |ruling| LAST_REVIEW.min(ruling.lasts * 2));
                Ruling { executable, result, given: Instant::now(), lasts }
            }
        };
        let process = ruling.result.clone().ok();
        self.rulings.put(task.pid, ruling);
        process
    }

    /// Gives nothing for a process that has gone.
    fn review(
        &mut self,
        task: Task,
        executable: (u64, u64),
        known: Option<&Arc<Process>>,
    ) -> Option<Result<Arc<Process>, Refusal>> {
        if known.is_none()
            && (task.path("exe").metadata().ok()?.mode() & (libc::S_ISUID | libc::S_ISGID) != 0
                || undo::auxiliary_vector(task).is_some_and(|vector| undo::is_privileged(&vector)))
        {
            return Some(Err(Refusal::Privileged));
        }
        let (status, maps) = (task.status()?, host::maps(task.tid));
        let linkage = self.reader.linkage(task, &status, &maps)?;
        if linkage.has_sanitizer || maps.iter().any(belongs_to_a_sanitizer) {
            return Some(Err(Refusal::Sanitizer));
        }
        if serves_faults(task) {
            return Some(Err(Refusal::ServesFaults));
        }
        let space = foldhash::quality::FixedState::default().hash_one((executable, maps.first()?.start));
        let process = known.filter(|process| process.space == space).cloned().unwrap_or_else(|| {
            let [has_sleepers, withdrawn] = Default::default();
            Arc::new(Process { executable, space, linkage: Mutex::new(linkage), has_sleepers, withdrawn })
        });
        *process.linkage.lock().unwrap_or_else(PoisonError::into_inner) = linkage;
        if !process.has_sleepers.load(Relaxed) {
            process.has_sleepers.store(has_sleepers(task), Relaxed);
        }
        Some(Ok(process))
    }
}

/// A runtime that is linked in and stripped still puts its shadow or its heap at known addresses.
fn belongs_to_a_sanitizer(mmap: &Mmap) -> bool {
    [0x7fff_7000, 0x5000_0000_0000, 0x6000_0000_0000].contains(&mmap.start)
        || is_named(&mmap.file.path, &["libasan.", "liblsan.", "libtsan.", "libclang_rt."])
}

/// Reading a page can wait for whoever fills it, and only SIGKILL ends that wait.
fn serves_faults(task: Task) -> bool {
    let descriptors =
        task.path("fd").read_dir().into_iter().flatten().flatten().take(MAX_DESCRIPTORS_LOOKED_AT);
    let mut files = descriptors.filter_map(|descriptor| descriptor.path().read_link().ok());
    files.any(|file| {
        ["anon_inode:[userfaultfd]", "/dev/fuse"].iter().any(|server| file.as_os_str() == *server)
    })
}

fn has_sleepers(task: Task) -> bool {
    let others = host::threads(task.pid).into_iter().filter(|&tid| tid != task.tid);
    others
        .enumerate()
        .any(|(index, tid)| index == MAX_THREADS_LOOKED_AT || may_be_interrupted(Task { tid, ..task }))
}

/// Whether a thread waits in a call that a stray wake-up ends with `EINTR`, as on a socket with a timeout.
fn may_be_interrupted(task: Task) -> bool {
    use libc::*;
    const READS: [c_long; 7] =
        [SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_accept, SYS_accept4];
    const WRITES: [c_long; 6] = [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_connect];
    let is_socket = |fd: &u64| {
        let file = std::fs::metadata(format!("/proc/{}/fd/{fd}", task.tid.0));
        file.is_ok_and(|file| file.mode() & S_IFMT == S_IFSOCK)
    };
    task.system_call().is_some_and(|(number, arguments)| {
        undo::never_restarts(number)
            || (READS.contains(&number) || WRITES.contains(&number))
                && arguments.first().is_some_and(is_socket)
    })
}
