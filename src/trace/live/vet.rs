//! Decides whether ptrace would change what a process does, before any of its threads is touched.

use std::fs::File;
use std::hash::BuildHasher;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lru::LruCache;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSymbol, ReadCache};

use super::ledger::Ledger;
use super::task::Task;
use super::undo;
use crate::address::{Pid, Tid};
use crate::trace::Refusal;

const MAX_PROCESSES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// A young process is still loading libraries and starting threads, so it is vetted again soon.
const FIRST_REVIEW: Duration = Duration::from_millis(20);
const LAST_REVIEW: Duration = Duration::from_secs(5);
const MAX_MAPS_BYTES: u64 = 4 << 20;
const MAX_THREADS_LOOKED_AT: usize = 128;

/// A process that may be traced, for as long as it runs this executable.
pub(super) struct Process {
    pub executable: (u64, u64),
    /// Equal for processes that have the same executable at the same address, as forked workers do.
    pub space: u64,
    pub uses_glibc: AtomicBool,
    /// Whether a thread has been seen in a system call that a stray signal would end with `EINTR`.
    pub has_sleepers: AtomicBool,
    /// Set when a later review says no.
    pub withdrawn: AtomicBool,
}

struct Ruling {
    executable: Option<(u64, u64)>,
    result: Result<Arc<Process>, Refusal>,
    given: Instant,
    lasts: Duration,
}

pub(super) struct Vetter {
    rulings: LruCache<Pid, Ruling>,
    ledger: Ledger,
}

impl Vetter {
    pub fn new(ledger: Ledger) -> Self {
        Self { rulings: LruCache::new(MAX_PROCESSES), ledger }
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
                    Some(executable) => review(task, executable, known.clone())?,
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
}

/// Gives nothing for a process that has gone.
fn review(
    task: Task,
    executable: (u64, u64),
    known: Option<Arc<Process>>,
) -> Option<Result<Arc<Process>, Refusal>> {
    if known.is_none() {
        if task.path("exe").metadata().ok()?.mode() & (libc::S_ISUID | libc::S_ISGID) != 0
            || undo::auxiliary_vector(task).is_some_and(|vector| undo::is_privileged(&vector))
        {
            return Some(Err(Refusal::Privileged));
        }
        if names_a_sanitizer(task) == Some(true) {
            return Some(Err(Refusal::Sanitizer));
        }
    }
    let (mut first_mapping, mut uses_glibc) = (None, false);
    for line in BufReader::new(File::open(task.path("maps")).ok()?.take(MAX_MAPS_BYTES)).split(b'\n') {
        let line = String::from_utf8_lossy(&line.ok()?).into_owned();
        let name = line.rsplit_once('/').map_or("", |(_, name)| name);
        // A runtime that is linked in and stripped still puts its shadow or its heap at these addresses.
        if ["7fff7000-", "500000000000-", "600000000000-"].iter().any(|start| line.starts_with(start))
            || ["libasan.", "liblsan.", "libtsan.", "libclang_rt."]
                .iter()
                .any(|prefix| name.starts_with(prefix))
        {
            return Some(Err(Refusal::Sanitizer));
        }
        uses_glibc |= name.starts_with("libc.so.6") || name.starts_with("libc-2.");
        first_mapping.get_or_insert(line);
    }
    let space = foldhash::quality::FixedState::default().hash_one((executable, first_mapping?));
    let process = known.filter(|process| process.space == space).unwrap_or_else(|| {
        let [uses_glibc, has_sleepers, withdrawn] = Default::default();
        Arc::new(Process { executable, space, uses_glibc, has_sleepers, withdrawn })
    });
    process.uses_glibc.store(uses_glibc, Relaxed);
    if !process.has_sleepers.load(Relaxed) {
        process.has_sleepers.store(has_sleepers(task)?, Relaxed);
    }
    Some(Ok(process))
}

/// Whether the executable imports or exports a sanitizer's entry point.
fn names_a_sanitizer(task: Task) -> Option<bool> {
    // Parsing reads whole tables, so a file that claims huge ones must not be believed.
    const MAX_FILE_BYTES: u64 = 256 << 20;
    let file = File::open(task.path("exe")).ok()?;
    if file.metadata().ok()?.len() > MAX_FILE_BYTES {
        return None;
    }
    let cache = ReadCache::new(file);
    let elf = ElfFile64::<Endianness, _>::parse(&cache).ok()?;
    let is_entry = |name| matches!(name, "__asan_init" | "__lsan_init" | "__tsan_init" | "__msan_init");
    Some(elf.dynamic_symbols().any(|symbol| symbol.name().is_ok_and(is_entry)))
}

fn has_sleepers(task: Task) -> Option<bool> {
    let entries = std::fs::read_dir(format!("/proc/{}/task", task.pid.0)).ok()?;
    let tids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok().map(Tid));
    Some(
        tids.filter(|&tid| tid != task.tid)
            .enumerate()
            .any(|(index, tid)| index == MAX_THREADS_LOOKED_AT || may_be_interrupted(Task { tid, ..task })),
    )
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
