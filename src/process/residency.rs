//! Which pages of a binary's text a running process has in memory, and which of those are huge.
//!
//! Only page tables are consulted, never the pages themselves, so looking brings nothing in.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use procfs::process::Process;

use super::host;
use super::space::{Backing, MappedFile};
use crate::address::{Pid, Tid};
use crate::binary::elf::Elf;
use crate::perf::record::Mmap;

/// The entries of pagemap that one read takes. The target cannot change its mappings during a read.
const BLOCK: usize = 4096;

/// The most regions in a reading. Text has a handful, unless it was protected page by page.
const MAX_REGIONS: usize = 256;

/// Where a page of text is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Page {
    /// Not in the process's page tables, though perhaps in the page cache.
    Absent,
    /// A private copy that has gone to swap.
    Swapped,
    /// In memory, as a page of its own.
    Resident,
    /// In memory, as part of a huge page.
    Huge,
}

/// The part of one mapping that holds text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    /// Its first address in the process.
    pub address: u64,
    /// The file offset of that address.
    pub offset: u64,
    /// Whether it is a copy that has taken the file's place.
    pub moved: bool,
    /// Its pages, in order.
    pub pages: Vec<Page>,
}

/// One binary's text in one process, at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reading {
    /// The process.
    pub pid: Pid,
    /// The size of a page.
    pub page_bytes: u64,
    /// In the order of their addresses.
    pub regions: Vec<Region>,
}

/// The page tables and mappings of one process.
pub struct PageTables {
    pid: Pid,
    tid: Tid,
    pagemap: File,
    executable: Vec<Mmap>,
}

impl PageTables {
    /// Opens those of `pid` through one of its threads, if that still runs and we may look.
    pub fn open(pid: Pid, tid: Tid) -> Option<Self> {
        // Opened first: should the process then exec or exit, reads of it fail, and so do not mislead.
        let pagemap = File::open(format!("/proc/{}/task/{}/pagemap", pid.0, tid.0)).ok()?;
        let executable: Vec<_> = host::maps(tid).into_iter().filter(|mmap| mmap.executable).collect();
        (!executable.is_empty()).then_some(Self { pid, tid, pagemap, executable })
    }

    /// Reads the text of `elf`, which was mapped from `file` with `bias` added to its link addresses.
    pub fn read(&self, elf: &Elf, file: &MappedFile, bias: u64) -> Option<Reading> {
        let page_bytes = procfs::page_size();
        let mut regions = Vec::new();
        for segment in elf.text() {
            let first = bias.wrapping_add(segment.address.0);
            let zero = first.wrapping_sub(segment.offset);
            let low = first - (first % page_bytes).min(segment.offset);
            let high = first.checked_add(segment.size.min(u32::MAX.into()))?;
            let high = high.checked_next_multiple_of(page_bytes)?;
            // No record tells of mremap or munmap, so the mappings of this moment decide what lies there.
            for mmap in &self.executable {
                let range = mmap.start.max(low)..(mmap.start + mmap.length).min(high);
                if range.is_empty() || regions.len() == MAX_REGIONS {
                    continue;
                }
                let now = MappedFile::new(mmap.file.clone());
                let has_inode = mmap.file.inode != 0 && mmap.file.inode == file.description.inode;
                let is_it = now.backing != Backing::Anonymous && (has_inode || now.path() == file.path());
                if is_it || now.backing != Backing::File {
                    let (address, offset) = (range.start, range.start.wrapping_sub(zero));
                    let pages = self.pages(mmap, range, page_bytes).ok()?;
                    regions.push(Region { address, offset, moved: !is_it, pages });
                }
            }
        }
        (!regions.is_empty()).then_some(Reading { pid: self.pid, page_bytes, regions })
    }

    /// The pages of `range`, which lies in `mmap`.
    fn pages(&self, mmap: &Mmap, range: Range<u64>, page_bytes: u64) -> io::Result<Vec<Page>> {
        let index =
            |address: u64| ((address.clamp(range.start, range.end) - range.start) / page_bytes) as usize;
        let mut pages = vec![Page::Absent; index(range.end)];
        let mut entries = vec![[0; 8]; BLOCK.min(pages.len())];
        for (block, first) in pages.chunks_mut(BLOCK).zip((range.start / page_bytes..).step_by(BLOCK)) {
            self.pagemap.read_exact_at(entries[..block.len()].as_flattened_mut(), first * 8)?;
            for (page, &entry) in block.iter_mut().zip(&entries) {
                *page = match u64::from_ne_bytes(entry) >> 62 {
                    0 => Page::Absent,
                    1 => Page::Swapped,
                    _ => Page::Resident,
                };
            }
        }
        // A huge page takes the place of one page of 8-byte table entries, and is present as a whole.
        let huge_bytes = page_bytes * page_bytes / 8;
        let starts = (range.start - range.start % huge_bytes..range.end).step_by(huge_bytes as usize);
        let candidates: Vec<_> = starts
            .map(|start| start..start + huge_bytes)
            .filter(|extent| mmap.start <= extent.start && extent.end <= mmap.start + mmap.length)
            .filter(|extent| {
                pages[index(extent.start)..index(extent.end)].iter().all(|&page| page == Page::Resident)
            })
            .collect();
        if !candidates.is_empty() {
            let huge = match self.scan_for_huge(&candidates) {
                Err(nix::Error::ENOTTY) => self.huge_by_smaps(mmap, candidates)?,
                scanned => scanned?,
            };
            huge.into_iter()
                .for_each(|extent| pages[index(extent.start)..index(extent.end)].fill(Page::Huge));
        }
        Ok(pages)
    }

    /// The huge pages from the first of `candidates` to the last. This needs Linux 6.7.
    fn scan_for_huge(&self, candidates: &[Range<u64>]) -> nix::Result<Vec<Range<u64>>> {
        nix::ioctl_readwrite!(scan, b'f', 16, libc::pm_scan_arg);
        // Reserved pages are huge even before they are present.
        let wanted = u64::from(libc::PAGE_IS_PRESENT | libc::PAGE_IS_HUGE);
        // SAFETY: both structures hold only integers, and the kernel writes at most `vec_len` regions to `vec`.
        unsafe {
            let mut found: Vec<libc::page_region> = vec![std::mem::zeroed(); candidates.len()];
            let mut request: libc::pm_scan_arg = std::mem::zeroed();
            request.size = size_of_val(&request) as u64;
            (request.start, request.end) = (candidates[0].start, candidates[candidates.len() - 1].end);
            (request.vec, request.vec_len) = (found.as_mut_ptr() as u64, found.len() as u64);
            (request.category_mask, request.return_mask) = (wanted, wanted);
            let count = scan(self.pagemap.as_raw_fd(), &mut request)?;
            Ok(found.iter().take(count as usize).map(|region| region.start..region.end).collect())
        }
    }

    /// smaps says how much of a mapping is huge, but not where, and walks all of the process's memory to say so.
    fn huge_by_smaps(&self, mmap: &Mmap, mut candidates: Vec<Range<u64>>) -> io::Result<Vec<Range<u64>>> {
        const FIELDS: [&str; 5] =
            ["AnonHugePages", "FilePmdMapped", "ShmemPmdMapped", "Private_Hugetlb", "Shared_Hugetlb"];
        let all =
            Process::new(self.tid.0 as i32).and_then(|process| process.smaps()).map_err(io::Error::other)?;
        let sizes =
            &all.iter().find(|map| map.address.0 == mmap.start).ok_or(io::ErrorKind::NotFound)?.extension.map;
        let bytes: u64 = FIELDS.iter().filter_map(|&field| sizes.get(field)).sum();
        candidates.truncate((bytes / (candidates[0].end - candidates[0].start)) as usize);
        Ok(candidates)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::hugepage::HUGE_PAGE;

    #[test]
    fn older_kernels_smaps_finds_the_huge_pages_that_a_scan_does() {
        let mut memory = memmap2::MmapMut::map_anon(4 * HUGE_PAGE as usize).unwrap();
        memory.advise(memmap2::Advice::HugePage).unwrap();
        let start = (memory.as_ptr() as u64).next_multiple_of(HUGE_PAGE);
        let skipped = (start - memory.as_ptr() as u64) as usize;
        memory[skipped..][..2 * HUGE_PAGE as usize].fill(1);
        let memory = memory.make_exec().unwrap();

        let tables = PageTables::open(Pid(std::process::id()), Tid(std::process::id())).unwrap();
        let mmap = tables.executable.iter().find(|mmap| mmap.start == memory.as_ptr() as u64).unwrap();
        let pages = tables.pages(mmap, start..start + 3 * HUGE_PAGE, procfs::page_size()).unwrap();
        let (filled, untouched) = pages.split_at(pages.len() / 3 * 2);
        assert!(filled.iter().all(|&page| page == Page::Huge), "this needs transparent huge pages");
        assert!(untouched.iter().all(|&page| page == Page::Absent));
        let extents: Vec<_> = (0..3).map(|n| start + n * HUGE_PAGE..start + (n + 1) * HUGE_PAGE).collect();
        assert_eq!(tables.huge_by_smaps(mmap, extents.clone()).unwrap(), extents[..2]);
    }
}
