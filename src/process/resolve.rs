//! Turns a process's addresses into modules and file offsets, and keeps its mappings true.

use std::rc::Rc;

use super::find::Owner;
use super::host;
use super::hugepage::{self, Evidence, HUGE_PAGE};
use super::space::{AddressSpace, Backing, MappedFile, Mapping, ModuleKey, Origin};
use super::store::Store;
use super::table::Process;
use crate::address::{FileOffset, RuntimeAddress, Tid};
use crate::binary::elf::Segment;
use crate::binary::root::Root;
use crate::binary::{Binary, Place};
use crate::perf::record::Mmap;

/// The least time between two reads of a process's mappings for the sake of unknown addresses, in nanoseconds.
const REREAD_INTERVAL: u64 = 1_000_000_000;

/// A range of addresses that hold one module's code.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    start: u64,
    length: u32,
    first_offset: u32,
    /// The module.
    pub module: ModuleKey,
    /// Whether it is text that was moved onto huge pages.
    pub deduced: bool,
    /// When it was mapped.
    pub since: u64,
}

impl Span {
    /// The part of `mapping` whose offsets fit a [`FileOffset`].
    fn of(mapping: &Mapping, module: ModuleKey) -> Option<Self> {
        // Text that is rounded out to a huge page may start before its file does.
        let before_file = (mapping.offset() as i64).min(0).unsigned_abs();
        let start = mapping.start.checked_add(before_file)?;
        let first_offset = u32::try_from(mapping.offset().wrapping_add(before_file)).ok()?;
        let length = mapping.end.checked_sub(start)?.min((u32::MAX - first_offset).into()) as u32;
        Some(Self { start, length, first_offset, module, deduced: mapping.deduced, since: mapping.since })
    }

    /// The file offset of `address`, if that lies in the span.
    #[inline]
    pub fn offset(&self, address: RuntimeAddress) -> Option<FileOffset> {
        let within = address.0.wrapping_sub(self.start);
        (within < self.length.into()).then(|| FileOffset(self.first_offset + within as u32))
    }
}

/// Why an address is not a module's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// It lies in executable memory that is no file's.
    Jit,
    /// Nothing executable is known to be there.
    Unmapped,
}

/// One process, as seen from one of its threads.
pub struct Resolver<'a> {
    /// The process.
    pub process: &'a mut Process,
    /// The thread, through which `/proc` is read.
    pub tid: Tid,
    /// The files.
    pub store: &'a mut Store,
}

impl Resolver<'_> {
    /// The code at `address`.
    #[inline(always)]
    pub fn find(&mut self, address: RuntimeAddress) -> Result<(Span, FileOffset), Miss> {
        let recent = self.process.recent.iter().find_map(|span| Some((*span, span.offset(address)?)));
        recent.map_or_else(|| self.look_up(address), Ok)
    }

    /// The code at `address`, with its module.
    pub fn place(&mut self, address: RuntimeAddress) -> Option<Place> {
        let (span, offset) = self.find(address).ok()?;
        Some(Place { module: self.store.module(span.module).clone(), offset })
    }

    /// When live, reads the mappings again if records were missed or `ip` lies in none. `mremap` makes no record.
    #[inline(always)]
    pub fn refresh(&mut self, ip: RuntimeAddress, time: u64) {
        if self.store.provenance.live
            && self.process.read_at.is_none_or(|then| time > then.saturating_add(REREAD_INTERVAL))
            && (self.process.stale || self.find(ip).err() == Some(Miss::Unmapped))
        {
            self.read_maps(time);
        }
    }

    /// Replaces the mappings with those that `/proc` shows, if it shows any.
    pub fn read_maps(&mut self, time: u64) {
        self.process.read_at = Some(time);
        let maps = host::maps(self.tid);
        if !maps.is_empty() {
            (self.process.space, self.process.stale) = (Rc::default(), false);
            // Its children inherit this, and may be gone before their own can be seen.
            if let Ok(root) = Root::of_process(self.tid.0) {
                self.process.root = root;
            }
            maps.into_iter().for_each(|mmap| self.map(mmap, 0));
        }
    }

    /// Applies an mmap record.
    pub fn map(&mut self, mut mmap: Mmap, time: u64) {
        let file = self.store.file(std::mem::take(&mut mmap.file));
        let mapping = Mapping::new(&mmap, file.clone(), time);
        let live = self.store.provenance.live;
        if mapping.executable && mapping.is_file() && (live || file.is_deleted()) {
            // Later the path may lead to another build, and the process that pins this one may be gone.
            self.store.open(&file, Owner { tid: self.tid, root: &mut self.process.root });
        }
        let may_be_moved_text = mapping.executable && !mapping.is_file() && mmap.length >= HUGE_PAGE;
        self.process.insert(mapping);
        if may_be_moved_text && !live && !self.process.on_host {
            self.look_on_host(&mmap);
        }
    }

    /// perf leaves out the data mappings that tell whose text was moved. If the process still runs here,
    /// which its having this very mapping shows, take them from `/proc`.
    fn look_on_host(&mut self, moved: &Mmap) {
        let maps = host::maps(self.tid);
        let is_it = |mmap: &Mmap| mmap.executable && (mmap.start, mmap.length) == (moved.start, moved.length);
        self.process.on_host = maps.iter().any(is_it);
        for mmap in maps.into_iter().filter(|mmap| !mmap.executable) {
            if self.process.on_host && self.process.space.find(mmap.start).is_none() {
                self.map(mmap, 0);
            }
        }
    }

    fn look_up(&mut self, address: RuntimeAddress) -> Result<(Span, FileOffset), Miss> {
        let executable =
            |space: &AddressSpace| space.find(address.0).filter(|mapping| mapping.executable).cloned();
        let mut mapping = executable(&self.process.space).ok_or(Miss::Unmapped)?;
        if !self.process.undeduced.contains(&mapping.start)
            && hugepage::is_doubtful(&self.process.space, &mapping)
        {
            let space = self.process.space.clone();
            let deduced = hugepage::deduce(&space, address.0, self);
            drop(space);
            if deduced.is_empty() {
                self.process.undeduced.insert(mapping.start);
            }
            deduced.into_iter().for_each(|piece| self.process.insert(piece));
            mapping = executable(&self.process.space).ok_or(Miss::Unmapped)?;
        }
        let file = &mapping.origin.file;
        if file.backing == Backing::Anonymous
            || file.backing == Backing::Memory && self.binary(file).is_none()
        {
            return Err(Miss::Jit);
        }
        let span = Span::of(&mapping, self.key(file)).ok_or(Miss::Unmapped)?;
        self.process.recent = [span, self.process.recent[0]];
        Ok((span, span.offset(address).ok_or(Miss::Unmapped)?))
    }

    fn key(&mut self, file: &MappedFile) -> ModuleKey {
        self.store.key(file, Owner { tid: self.tid, root: &mut self.process.root })
    }

    fn binary(&mut self, file: &MappedFile) -> Option<&Binary> {
        let key = self.key(file);
        self.store.module(key).file.as_deref().ok()
    }
}

impl Evidence for Resolver<'_> {
    fn segments(&mut self, file: &Rc<MappedFile>) -> Option<Vec<Segment>> {
        Some(self.binary(file)?.elf.segments.clone())
    }

    fn same_bytes(&mut self, origin: &Origin, address: u64) -> Option<bool> {
        const WINDOW: usize = 64;
        let start = address - address % WINDOW as u64;
        let readable = self.store.provenance.live || self.process.on_host;
        let held = readable.then(|| host::memory::<WINDOW>(self.tid, start))??;
        let stored =
            self.binary(&origin.file)?.elf.bytes(start.wrapping_sub(origin.zero), WINDOW as u64).ok()?;
        // A breakpoint or a uprobe changes a few bytes of true text.
        Some(held.iter().zip(&stored).filter(|(held, stored)| held != stored).count() <= 5)
    }

    fn executable(&mut self) -> Option<Rc<MappedFile>> {
        let file = self.store.chosen_by_process_name(&self.process.name)?;
        let is_it = |mapping: &Mapping| {
            mapping.executable && mapping.origin.file.path().file_name() == file.path().file_name()
        };
        (!self.process.space.from(0).any(is_it)).then_some(file)
    }
}
