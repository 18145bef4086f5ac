//! A private copy of the pages that one trace touches. Writes go to the copy alone.
//!
//! `process_vm_readv` refuses device mappings and pages that the thread itself could not read. No page is
//! copied ahead of need: the thread may have evicted it, and be the one that must supply it again.

use std::io::IoSliceMut;

use foldhash::HashMap;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};

use crate::address::Tid;
use crate::trace::End;

pub(super) const PAGE: usize = 4096;
/// The pages that one trace may copy, at 1 to 4 µs each.
const MAX_PAGES: usize = 128;
const RECENT_SLOTS: usize = 256;
const NO_PAGE: u64 = u64::MAX;

pub(super) fn page_of(address: u64) -> u64 {
    address / PAGE as u64
}

/// Fills `into` from consecutive addresses of the thread's memory.
pub(super) fn read_target(tid: Tid, address: u64, into: &mut [u8]) -> Result<(), End> {
    let remote = RemoteIoVec { base: address as usize, len: into.len() };
    match process_vm_readv(tid.into(), &mut [IoSliceMut::new(into)], &[remote]) {
        Ok(length) if length == remote.len => Ok(()),
        _ => Err(End::UnreadableMemory),
    }
}

pub(super) struct Memory {
    /// Where the latest access was, for the estimate of time.
    pub last_address: u64,
    tid: Tid,
    is_sealed: bool,
    /// Room for [`MAX_PAGES`] copies.
    bytes: Box<[u8]>,
    /// Where each copied page starts in `bytes`.
    copies: HashMap<u64, usize>,
    /// A direct-mapped cache of `copies`. A page with unknown bytes is never in it.
    recent: [(u64, usize); RECENT_SLOTS],
    /// For a copied page that has unknown bytes, a bit for each byte.
    unknown: HashMap<u64, [u64; PAGE / 64]>,
}

impl Memory {
    pub fn new() -> Self {
        Self {
            last_address: 0,
            tid: Tid::default(),
            is_sealed: false,
            // Not zero, so that the pages are faulted in now and not during a pause.
            bytes: vec![1; MAX_PAGES * PAGE].into(),
            copies: HashMap::default(),
            recent: [(NO_PAGE, 0); RECENT_SLOTS],
            unknown: HashMap::default(),
        }
    }

    /// Forgets every copy, and reads from `tid` from now on.
    pub fn reset(&mut self, tid: Tid) {
        (self.tid, self.is_sealed) = (tid, false);
        self.copies.clear();
        self.unknown.clear();
        self.recent.fill((NO_PAGE, 0));
    }

    /// Reads nothing more, since the thread runs again and its memory moves on.
    pub fn seal(&mut self) {
        self.is_sealed = true;
    }

    /// The thread to read from, unless the copy is sealed.
    pub fn source(&self) -> Result<Tid, End> {
        if self.is_sealed { Err(End::WorkLimit) } else { Ok(self.tid) }
    }

    pub fn tid(&self) -> Tid {
        self.tid
    }

    pub fn pages_copied(&self) -> usize {
        self.copies.len()
    }

    /// Whether the trace has left `page` with other contents than `original`.
    pub fn has_changed(&self, page: u64, original: &[u8]) -> bool {
        self.unknown.contains_key(&page)
            || self.copies.get(&page).is_some_and(|&start| self.bytes[start..start + PAGE] != *original)
    }

    /// The eight bytes at `address`, if they are known, copied and within one page.
    #[inline(always)]
    fn recent_word(&mut self, address: u64) -> Option<&mut [u8; 8]> {
        let (page, start) = self.recent[page_of(address) as usize % RECENT_SLOTS];
        let offset = address as usize % PAGE;
        if page != page_of(address) || offset > PAGE - 8 {
            return None;
        }
        self.bytes.get_mut(start + offset..)?.first_chunk_mut()
    }

    /// An integer of `size` bytes, at most eight.
    #[inline(always)]
    pub fn load(&mut self, address: u64, size: u8) -> Result<u64, End> {
        self.last_address = address;
        if let Some(word) = self.recent_word(address) {
            return Ok(u64::from_le_bytes(*word) & super::ones(size));
        }
        let mut word = [0; 8];
        self.read(address, &mut word[..usize::from(size)])?;
        Ok(u64::from_le_bytes(word))
    }

    #[inline(always)]
    pub fn store(&mut self, address: u64, size: u8, value: u64) -> Result<(), End> {
        self.last_address = address;
        let Some(word) = self.recent_word(address) else {
            return self.write(address, &value.to_le_bytes()[..usize::from(size)]);
        };
        match size {
            8 => *word = value.to_le_bytes(),
            4 => word[..4].copy_from_slice(&value.to_le_bytes()[..4]),
            2 => word[..2].copy_from_slice(&value.to_le_bytes()[..2]),
            _ => word[0] = value as u8,
        }
        Ok(())
    }

    #[inline(never)]
    pub fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), End> {
        self.last_address = address;
        for (page, within, part) in pieces(address, into.len()) {
            let start = self.copy_of(page)?;
            if let Some(bits) = self.unknown.get(&page)
                && within.clone().any(|byte| bits[byte / 64] >> (byte % 64) & 1 == 1)
            {
                return Err(End::UnknownValue);
            }
            into[part].copy_from_slice(&self.bytes[start..][within]);
        }
        Ok(())
    }

    #[inline(never)]
    pub fn write(&mut self, address: u64, from: &[u8]) -> Result<(), End> {
        self.last_address = address;
        for (page, within, part) in pieces(address, from.len()) {
            let start = self.copy_of(page)?;
            if let Some(bits) = self.unknown.get_mut(&page) {
                within.clone().for_each(|byte| bits[byte / 64] &= !(1 << (byte % 64)));
            }
            self.bytes[start..][within].copy_from_slice(&from[part]);
        }
        Ok(())
    }

    /// Notes that `length` bytes were overwritten with a value that is not known.
    pub fn forget(&mut self, address: u64, length: usize) -> Result<(), End> {
        for (page, within, _) in pieces(address, length) {
            self.copy_of(page)?;
            self.recent[page as usize % RECENT_SLOTS].0 = NO_PAGE;
            let bits = self.unknown.entry(page).or_insert([0; PAGE / 64]);
            within.for_each(|byte| bits[byte / 64] |= 1 << (byte % 64));
        }
        Ok(())
    }

    /// Fills as much of `into` as is readable, and returns that length. Unknown bytes are stale.
    pub fn read_loosely(&self, address: u64, into: &mut [u8]) -> usize {
        for (page, within, part) in pieces(address, into.len()) {
            let (done, at) = (part.start, address.wrapping_add(part.start as u64));
            match self.copies.get(&page) {
                Some(&start) => into[part].copy_from_slice(&self.bytes[start..][within]),
                None if read_target(self.tid, at, &mut into[part]).is_ok() => {}
                None => return done,
            }
        }
        into.len()
    }

    fn copy_of(&mut self, page: u64) -> Result<usize, End> {
        let slot = page as usize % RECENT_SLOTS;
        if self.recent[slot].0 == page {
            return Ok(self.recent[slot].1);
        }
        let start = match self.copies.get(&page) {
            Some(&start) => start,
            None => {
                let (tid, start) = (self.source()?, self.copies.len() * PAGE);
                let room = self.bytes.get_mut(start..start + PAGE).ok_or(End::WorkLimit)?;
                read_target(tid, page * PAGE as u64, room)?;
                self.copies.insert(page, start);
                start
            }
        };
        if !self.unknown.contains_key(&page) {
            self.recent[slot] = (page, start);
        }
        Ok(start)
    }
}

type Span = std::ops::Range<usize>;

/// Cuts an access at page boundaries: each page, the bytes within it, and the same bytes within the access.
fn pieces(address: u64, length: usize) -> impl Iterator<Item = (u64, Span, Span)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = address.wrapping_add(done as u64);
        let offset = at as usize % PAGE;
        let size = (length - done).min(PAGE - offset);
        done += size;
        (size > 0).then(|| (page_of(at), offset..offset + size, done - size..done))
    })
}
