//! One process's mappings, as an interval map.
//!
//! The kernel reports no unmapping, so a mapping stays until another is laid over it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::time::SystemTime;

use crate::perf::record::{FileDescription, Mmap};

/// The most mappings kept for one process; further ones only erase. Linux allows 65,530 by default,
/// and a few programs raise that to a million.
const MAX_MAPPINGS: usize = 1 << 20;

/// Stands for a module while the store holds it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ModuleKey(pub u64);

/// What kind of thing a mapping's name denotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// A file, or code of the kernel's such as `[vdso]`.
    File,
    /// A file in memory. It may be a binary, a copy of part of one, or JIT code.
    Memory,
    /// Anonymous memory: a copy of part of a binary, or JIT code.
    Anonymous,
}

/// Something that processes map. All mappings of one description share it.
#[derive(Debug)]
pub struct MappedFile {
    /// What the recording says about it.
    pub description: FileDescription,
    /// Its kind.
    pub backing: Backing,
    /// Its module, once the store has looked for the file.
    pub module: Cell<Option<ModuleKey>>,
    /// When that file had last been written to, as the store saw it then.
    pub written: Cell<Option<SystemTime>>,
}

impl MappedFile {
    /// Classifies a description by its name.
    pub fn new(description: FileDescription) -> Self {
        let name = description.path.to_string_lossy();
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let anonymous = ["//anon", "/anon_hugepage", "/dev/zero", "/SYSV", "[anon", "[heap", "[stack"];
        let is_copy = name.rsplit('/').next().is_some_and(|last| last.contains(".buildid_"));
        // Loaders unlink the files that they make on tmpfs or hugetlbfs, whose mount points vary.
        let is_scratch = name.ends_with(" (deleted)")
            && (starts(&["/dev/shm/"])
                || name.rsplit_once('/').is_some_and(|(folder, _)| folder.contains("huge")));
        let backing = if name.is_empty() || starts(&anonymous) {
            Backing::Anonymous
        } else if is_copy
            || is_scratch
            || starts(&["/memfd:", "/dev/hugepages/"])
            || name.contains("/libhugetlbfs.tmp.")
        {
            Backing::Memory
        } else {
            Backing::File
        };
        Self { description, backing, module: Cell::new(None), written: Cell::new(None) }
    }

    /// The path, without the kernel's remark that it has been deleted.
    pub fn path(&self) -> &Path {
        self.description.former_path()
    }

    /// Whether the path led elsewhere, or nowhere, when it was recorded.
    pub fn is_deleted(&self) -> bool {
        self.path() != self.description.path
    }
}

/// A file, and where it lies in the address space.
#[derive(Clone, Debug)]
pub struct Origin {
    /// The file.
    pub file: Rc<MappedFile>,
    /// The address that file offset 0 would have, modulo 2^64. Cutting a mapping leaves it unchanged.
    pub zero: u64,
}

impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        self.zero == other.zero && self.same_file(other)
    }
}

impl Origin {
    /// Whether both are the same file, wherever they put it.
    pub fn same_file(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.file, &other.file)
    }
}

/// A range of addresses and what lies there.
#[derive(Clone, Debug)]
pub struct Mapping {
    /// Its first address.
    pub start: u64,
    /// The address after its last.
    pub end: u64,
    /// What it holds.
    pub origin: Origin,
    /// Whether code can run in it.
    pub executable: bool,
    /// Whether `origin` is our deduction, for text that was moved onto huge pages.
    pub deduced: bool,
    /// When it was mapped.
    pub since: u64,
    /// The file text that it was laid over, if it is not a file itself.
    pub covers: Option<Origin>,
}

impl Mapping {
    /// The mapping that `mmap` reports at `time`, of `file`.
    pub fn new(mmap: &Mmap, file: Rc<MappedFile>, time: u64) -> Self {
        let zero = match file.backing {
            // The kernel gives an address as the offset of anonymous memory.
            Backing::Anonymous => tagged_zero(&file.description.path.to_string_lossy()).unwrap_or(mmap.start),
            Backing::File | Backing::Memory => mmap.start.wrapping_sub(mmap.offset),
        };
        let (start, end) = (mmap.start, mmap.start.saturating_add(mmap.length));
        let origin = Origin { file, zero };
        Self { start, end, origin, executable: mmap.executable, deduced: false, since: time, covers: None }
    }

    /// The file offset of its first address.
    pub fn offset(&self) -> u64 {
        self.start.wrapping_sub(self.origin.zero)
    }

    /// Whether it is known to hold part of a file.
    pub fn is_file(&self) -> bool {
        self.origin.file.backing == Backing::File
    }

    fn continues(&self, earlier: &Self) -> bool {
        earlier.end == self.start
            && self.is_file()
            && self.origin == earlier.origin
            && (self.executable, self.deduced) == (earlier.executable, earlier.deduced)
    }
}

/// Google's loader names its copies `[anon:.buildid_ID.address_HEX.offset_HEX]`.
fn tagged_zero(name: &str) -> Option<u64> {
    let tag = |key| {
        let digits = name.split_once(key)?.1.split(['.', ']']).next()?;
        u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok()
    };
    Some(tag(".address_")?.wrapping_sub(tag(".offset_")?))
}

/// Mappings that do not overlap, by start.
#[derive(Clone, Debug, Default)]
pub struct AddressSpace(BTreeMap<u64, Mapping>);

impl AddressSpace {
    /// The mapping that holds `address`.
    pub fn find(&self, address: u64) -> Option<&Mapping> {
        self.0
            .range(..=address)
            .next_back()
            .map(|(_, mapping)| mapping)
            .filter(|mapping| address < mapping.end)
    }

    /// The mappings that start below `address`, nearest first.
    pub fn below(&self, address: u64) -> impl Iterator<Item = &Mapping> {
        self.0.range(..address).rev().map(|(_, mapping)| mapping)
    }

    /// The mappings that start at or above `address`, nearest first.
    pub fn from(&self, address: u64) -> impl Iterator<Item = &Mapping> {
        self.0.range(address..).map(|(_, mapping)| mapping)
    }

    /// Lays `new` over whatever is there, and combines it with pieces of its file that it continues.
    pub fn insert(&mut self, mut new: Mapping) {
        if new.start >= new.end {
            return;
        }
        if !new.is_file() {
            new.covers = self.find(new.start).and_then(|under| match under.is_file() {
                true => under.executable.then(|| under.origin.clone()),
                false => under.covers.clone(),
            });
        }
        self.erase(new.start, new.end);
        let is_evidence = new.executable || new.is_file() || new.covers.is_some();
        if !is_evidence || self.0.len() >= MAX_MAPPINGS {
            return;
        }
        let earlier = self.below(new.start).next().filter(|earlier| new.continues(earlier));
        let later = self.0.get(&new.end).filter(|later| later.continues(&new));
        let neighbours = [earlier, later].map(|piece| piece.map(|piece| piece.start));
        for piece in neighbours.into_iter().flatten().filter_map(|start| self.0.remove(&start)) {
            (new.start, new.end) = (new.start.min(piece.start), new.end.max(piece.end));
            new.since = new.since.min(piece.since);
        }
        self.0.insert(new.start, new);
    }

    fn erase(&mut self, start: u64, end: u64) {
        let last_overlap =
            |space: &Self| space.below(end).next().filter(|old| old.end > start).map(|old| old.start);
        while let Some(old) = last_overlap(self).and_then(|key| self.0.remove(&key)) {
            if old.end > end {
                self.0.insert(end, Mapping { start: end, ..old.clone() });
            }
            if old.start < start {
                self.0.insert(old.start, Mapping { end: start, ..old });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_address_has_the_file_and_offset_of_the_last_mapping_over_it(
            maps in prop::collection::vec((0..40u64, 0..12u64, 0..3usize, 0..3u64), 1..30),
        ) {
            let file = |path: &str| Rc::new(MappedFile::new(FileDescription { path: path.into(), ..Default::default() }));
            let files = ["/a", "/b", "/c"].map(file);
            let (mut space, mut expected) = (AddressSpace::default(), [None; 52]);
            for (start, length, file, shift) in maps {
                let mmap = Mmap { start, length, offset: start + shift, executable: true, ..Mmap::default() };
                space.insert(Mapping::new(&mmap, files[file].clone(), 0));
                (start..start + length).for_each(|at| expected[at as usize] = Some((files[file].path(), at + shift)));
            }
            for (at, expected) in (0..).zip(expected) {
                let found = space.find(at).map(|m| (m.origin.file.path(), at.wrapping_sub(m.origin.zero)));
                prop_assert_eq!(found, expected);
            }
            let all: Vec<_> = space.from(0).collect();
            prop_assert!(all.windows(2).all(|pair| pair[0].end <= pair[1].start && !pair[1].continues(pair[0])));
        }
    }
}
