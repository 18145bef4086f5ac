//! What the symbols of a process's files say about its use of signals and of ptrace.

use std::fs::File;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use lru::LruCache;

use super::task::Task;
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
/// The ways to see a signal while it is blocked.
const WAITS: [&str; 5] = ["sigwait", "sigwaitinfo", "sigtimedwait", "signalfd", "sigpending"];
/// `sigprocmask` calls it too, in musl and from glibc 2.32. An older glibc has it in another library.
const SET_MASK: &str = "pthread_sigmask";
const SANITIZER_ENTRIES: [&str; 4] = ["__asan_init", "__lsan_init", "__tsan_init", "__msan_init"];
const GLIBC: [&str; 2] = ["libc.so.6", "libc-2."];
const C_LIBRARIES: [&str; 4] = ["libc.so", "libc-2.", "ld-musl", "libpthread"];

/// Whether a thread could come upon the timer's signal by blocking it while the timer runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exposure {
    /// The process has no code that looks at blocked signals.
    None,
    /// It has, and a thread passes this address before it blocks one.
    After(RuntimeAddress),
    Anywhere,
}

pub(super) struct Linkage {
    pub has_sanitizer: bool,
    pub uses_glibc: bool,
    pub exposure: Exposure,
}

#[derive(Clone, Copy)]
struct Facts {
    has_sanitizer: bool,
    may_wait: bool,
    set_mask: Option<FileOffset>,
}

impl Facts {
    const UNREADABLE: Self = Self { has_sanitizer: false, may_wait: true, set_mask: None };

    fn of(file: File, path: &Path, root: &Root) -> Option<Self> {
        let elf = Elf::read(file).ok()?;
        let sections = Sections::of(&elf).ok()?;
        let names = sections.read(&elf, ".dynstr").ok()?.map(|section| section.bytes).unwrap_or_default();
        // A linker may store one name as the end of another.
        let names_any = |wanted: &[&str]| {
            names.split(|&byte| byte == 0).any(|name| wanted.iter().any(|one| name.ends_with(one.as_bytes())))
        };
        let has_sanitizer = names_any(&SANITIZER_ENTRIES);
        let set_mask = |elf: &Elf, symbols: &Symbols| elf.file_offset(symbols.named(SET_MASK)?.start);
        Some(if is_named(path, &C_LIBRARIES) {
            let symbols = Symbols::exported(&elf);
            let set_mask = set_mask(&elf, &symbols).filter(|_| symbols.named("sigprocmask").is_some());
            Self { has_sanitizer, may_wait: false, set_mask }
        } else if names.iter().any(|&byte| byte != 0) {
            Self { has_sanitizer, may_wait: names_any(&WAITS), set_mask: None }
        } else {
            // It is static, and holds only the functions that it calls.
            let binary = Binary::from_file(elf.file, path.into(), root.clone()).ok()?;
            let symbols = Symbols::read(&binary, &Search::default());
            let waits = symbols.iter().any(|symbol| WAITS.contains(&&*symbol.name));
            let may_wait = waits || symbols.iter().len() == 0;
            Self { has_sanitizer, may_wait, set_mask: set_mask(&binary.elf, &symbols) }
        })
    }
}

/// Reads each file once.
pub(super) struct Reader(LruCache<(u64, u64, i64, i64), Facts>);

impl Reader {
    pub fn new() -> Self {
        Self(LruCache::new(MAX_FILES))
    }

    /// `maps` are the mappings of the process of `task`.
    pub fn linkage(&mut self, task: Task, maps: &[Mmap]) -> Option<Linkage> {
        let (root, executable) = (Root::of_process(task.tid.0).ok()?, task.path("exe"));
        let executable_path = executable.read_link().ok()?;
        // Its code may have been moved to huge pages, where no mapping names it.
        let own = self.facts(Root::Own.open(&executable).ok(), &executable_path, &root);
        let (mut may_wait, mut uses_glibc, mut set_mask) = (own.may_wait, false, None);
        for mmap in maps.iter().filter(|mmap| mmap.executable && mmap.file.inode != 0) {
            let path = &mmap.file.path;
            let facts = if *path == executable_path {
                own
            } else {
                let file = root.open(path).or_else(|_| Root::Own.open(&host::link_to_mapped(task.tid, mmap)));
                self.facts(file.ok(), path, &root)
            };
            may_wait |= facts.may_wait;
            uses_glibc |= is_named(path, &GLIBC);
            set_mask = set_mask.or_else(|| {
                let within = u64::from(facts.set_mask?.0).checked_sub(mmap.offset)?;
                (within < mmap.length).then(|| RuntimeAddress(mmap.start + within))
            });
        }
        let exposure =
            if may_wait { set_mask.map_or(Exposure::Anywhere, Exposure::After) } else { Exposure::None };
        Some(Linkage { has_sanitizer: own.has_sanitizer, uses_glibc, exposure })
    }

    fn facts(&mut self, file: Option<File>, path: &Path, root: &Root) -> Facts {
        let Some((meta, file)) = file.and_then(|file| Some((file.metadata().ok()?, file))) else {
            return Facts::UNREADABLE;
        };
        let key = (meta.dev(), meta.ino(), meta.mtime(), meta.mtime_nsec());
        *self.0.get_or_insert(key, || Facts::of(file, path, root).unwrap_or(Facts::UNREADABLE))
    }
}

/// Whether the last part of `path` starts with one of `prefixes`.
pub(super) fn is_named(path: &Path, prefixes: &[&str]) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}
