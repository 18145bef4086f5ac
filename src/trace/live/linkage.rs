//! What the symbols of a process's files say about its use of signals and of ptrace.

use std::fs::File;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use lru::LruCache;

use super::task::{Status, Task};
use crate::address::{FileOffset, RuntimeAddress};
use crate::binary::Binary;
use crate::binary::elf::Elf;
use crate::binary::root::Root;
use crate::binary::search::Search;
use crate::binary::sections::Sections;
use crate::binary::symbols::Symbols;
use crate::perf::record::Mmap;
use crate::process::host;

const MAX_FILES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Several times what the largest C++ libraries export.
const MAX_NAME_BYTES: u64 = 32 << 20;
/// The ways to see a signal while it is blocked.
const WAITS: [&str; 5] = ["sigwait", "sigwaitinfo", "sigtimedwait", "signalfd", "sigpending"];
/// `sigprocmask` calls it too, in musl and from glibc 2.32. An older glibc has it in another library.
const SET_MASK: &str = "pthread_sigmask";
/// These set the mask without it.
const SWITCHES: [&str; 2] = ["setcontext", "swapcontext"];
const SANITIZER_ENTRIES: [&str; 4] = ["__asan_init", "__lsan_init", "__tsan_init", "__msan_init"];
const GLIBC: [&str; 2] = ["libc.so.6", "libc-2."];
const C_LIBRARIES: [&str; 6] = ["libc.so", "libc-2.", "libpthread", "ld-linux", "ld-2.", "ld-musl"];

/// Whether a thread could come upon the timer's signal by blocking it while the timer runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exposure {
    /// The process has no code that looks at blocked signals.
    None,
    /// It has, and a thread passes this address before it blocks one.
    After(RuntimeAddress),
    Anywhere,
}

#[derive(Clone, Copy)]
pub(super) struct Linkage {
    pub has_sanitizer: bool,
    pub uses_glibc: bool,
    may_wait: bool,
    set_mask: Option<RuntimeAddress>,
    library_code: u64,
}

impl Linkage {
    /// For a thread that now has `status`. Code that was loaded since the files were read may wait too.
    pub fn exposure(&self, status: &Status) -> Exposure {
        match self.set_mask {
            Some(address) if self.may_wait || status.library_code != self.library_code => {
                Exposure::After(address)
            }
            None if self.may_wait => Exposure::Anywhere,
            _ => Exposure::None,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Facts {
    has_sanitizer: bool,
    may_wait: bool,
    switches_contexts: bool,
    set_mask: Option<FileOffset>,
}

impl Facts {
    /// The worst is assumed of a file that cannot be read. The C library only waits on behalf of others.
    fn unknown(path: &Path) -> Self {
        Self { may_wait: !is_named(path, &C_LIBRARIES), ..Self::default() }
    }

    fn by_names(has: impl Fn(&[&str]) -> bool) -> Self {
        let [has_sanitizer, may_wait, switches_contexts] =
            [&SANITIZER_ENTRIES[..], &WAITS, &SWITCHES].map(has);
        Self { has_sanitizer, may_wait, switches_contexts, set_mask: None }
    }

    /// `home` is given for the executable, whose symbols may lie in another file there.
    fn of(file: File, path: &Path, home: Option<&Root>) -> Option<Self> {
        let elf = Elf::read(file).ok()?;
        let sections = Sections::of(&elf).ok()?;
        let set_mask = |elf: &Elf, symbols: &Symbols| elf.file_offset(symbols.named(SET_MASK)?.start);
        if is_named(path, &C_LIBRARIES) {
            let symbols = Symbols::exported(&elf);
            let set_mask = set_mask(&elf, &symbols).filter(|_| symbols.named("sigprocmask").is_some());
            Some(Self { set_mask, ..Self::default() })
        } else if let Some(home) = home.filter(|_| !sections.has(".interp")) {
            // It is static, and holds the functions that it calls. Only a full table has local ones.
            let binary = Binary::from_file(elf.file, path.into(), home.clone()).ok()?;
            let symbols = Symbols::read(&binary, &Search::default());
            let facts = Self::by_names(|wanted| symbols.iter().any(|symbol| wanted.contains(&&*symbol.name)));
            symbols
                .iter()
                .any(|symbol| symbol.local)
                .then(|| Self { set_mask: set_mask(&binary.elf, &symbols), ..facts })
        } else {
            let table = sections.read_plain(&elf, ".dynstr", MAX_NAME_BYTES)?;
            let names =
                Vec::from_iter(table.split(|&byte| byte == 0).filter(|name| name.len() >= "sigwait".len()));
            // A linker may store one name as the end of another.
            let has = |wanted: &[&str]| {
                wanted.iter().any(|one| names.iter().any(|name| name.ends_with(one.as_bytes())))
            };
            Some(Self::by_names(has))
        }
    }
}

/// Reads each file once.
pub(super) struct Reader(LruCache<(u64, u64, i64, i64), Facts>);

impl Reader {
    pub fn new() -> Self {
        Self(LruCache::new(MAX_FILES))
    }

    /// `maps` are the mappings of the process of `task`, read after its `status`.
    pub fn linkage(&mut self, task: Task, status: &Status, maps: &[Mmap]) -> Option<Linkage> {
        let (root, link) = (Root::of_process(task.tid.0).ok()?, task.path("exe"));
        let executable = link.read_link().ok()?;
        // Its code may have been moved to huge pages, where no mapping names it.
        let own = self.facts(Root::Own.open(&link).ok(), &executable, Some(&root));
        let code = Vec::from_iter(maps.iter().filter(|mmap| mmap.executable && mmap.file.inode != 0));
        let (mut files, mut set_mask) = (vec![own], None);
        for mappings in code.chunk_by(|a, b| a.file.path == b.file.path) {
            let facts = if mappings[0].file.path == executable {
                own
            } else {
                self.library(task, &root, mappings[0])
            };
            files.push(facts);
            set_mask =
                set_mask.or_else(|| mappings.iter().find_map(|mmap| address_in(mmap, facts.set_mask?)));
        }
        // Many libraries switch contexts, but only one that also waits is likely to give them masks of their own.
        let set_mask = set_mask.filter(|_| !files.iter().any(|file| file.may_wait && file.switches_contexts));
        let uses_glibc = code.iter().any(|mmap| is_named(&mmap.file.path, &GLIBC));
        let (may_wait, library_code) = (files.iter().any(|file| file.may_wait), status.library_code);
        Some(Linkage { has_sanitizer: own.has_sanitizer, uses_glibc, may_wait, set_mask, library_code })
    }

    fn library(&mut self, task: Task, root: &Root, mmap: &Mmap) -> Facts {
        let path = mmap.file.former_path();
        let mapped = Root::Own.open(&host::link_to_mapped(task.tid, mmap));
        let is_the_same = mapped.is_ok() || path == mmap.file.path;
        let facts = self.facts(mapped.or_else(|_| root.open(path)).ok(), path, None);
        // The upgrade that has replaced a library imports much the same, at other addresses.
        Facts { set_mask: facts.set_mask.filter(|_| is_the_same), ..facts }
    }

    fn facts(&mut self, file: Option<File>, path: &Path, home: Option<&Root>) -> Facts {
        let Some((meta, file)) = file.and_then(|file| Some((file.metadata().ok()?, file))) else {
            return Facts::unknown(path);
        };
        let key = (meta.dev(), meta.ino(), meta.mtime(), meta.mtime_nsec());
        *self.0.get_or_insert(key, || Facts::of(file, path, home).unwrap_or(Facts::unknown(path)))
    }
}

fn address_in(mmap: &Mmap, offset: FileOffset) -> Option<RuntimeAddress> {
    let within = u64::from(offset.0).checked_sub(mmap.offset)?;
    (within < mmap.length).then(|| RuntimeAddress(mmap.start + within))
}

/// Whether the last part of `path` starts with one of `prefixes`.
pub(super) fn is_named(path: &Path, prefixes: &[&str]) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}
