//! One CPU's ring buffer, which all our events on that CPU write to.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use perf_event_open_sys::bindings::{self as sys, perf_event_attr, perf_event_mmap_page};

use super::plan::blank_attr;
use crate::open_event::open_event;
use crate::perf::record::Header;

/// An event that counts nothing.
pub fn dummy_attr() -> perf_event_attr {
    blank_attr(sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_DUMMY.into())
}

pub struct Ring {
    /// A dummy event on ourselves, so that the ring outlives every target thread.
    owner: OwnedFd,
    page: NonNull<perf_event_mmap_page>,
    page_size: usize,
    pub size: usize,
    /// For a record that wraps around the end.
    unwrapped: Vec<u8>,
}

impl Ring {
    /// A ring of `size` bytes, which is a power of two. It wakes its reader when a quarter full.
    pub fn new(cpu: u32, size: usize) -> io::Result<Self> {
        let page_size = procfs::page_size() as usize;
        let size = size.max(page_size);
        let mut attr = dummy_attr();
        attr.set_watermark(1);
        attr.wakeup_watermark = (size / 4) as u32;
        let owner = open_event(&attr, 0, cpu as i32, 0)?;
        let length = NonZeroUsize::MIN.saturating_add(page_size + size - 1);
        // SAFETY: a new shared mapping at an address of the kernel's choice overlaps nothing of ours.
        let page = unsafe {
            mmap(None, length, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED, &owner, 0)
        }?;
        Ok(Self { owner, page: page.cast(), page_size, size, unwrapped: Vec::new() })
    }

    /// Visits the records that the ring holds, and frees the room of each at once.
    pub fn drain(&mut self, mut visit: impl FnMut(Header, &[u8])) {
        let page = self.page.as_ptr();
        // SAFETY: both are aligned words of the mapping, which the kernel also accesses atomically.
        let (head, tail) = unsafe {
            (AtomicU64::from_ptr(&raw mut (*page).data_head), AtomicU64::from_ptr(&raw mut (*page).data_tail))
        };
        let (end, mut position) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
        // SAFETY: callers keep within the data pages, and between tail and head, where the kernel does not write.
        let bytes = |start: usize, length: usize| unsafe {
            std::slice::from_raw_parts(page.cast::<u8>().add(self.page_size + start), length)
        };
        while position < end {
            // Records are whole words, so a header never wraps.
            let start = position as usize % self.size;
            let fits =
                |header: &Header| (Header::SIZE as u64..=end - position).contains(&(header.size as u64));
            let Some(header) = Header::parse(bytes(start, Header::SIZE)).filter(fits) else { break };
            let before_end = header.size.min(self.size - start);
            if before_end == header.size {
                visit(header, bytes(start, header.size));
            } else {
                self.unwrapped.clear();
                self.unwrapped.extend_from_slice(bytes(start, before_end));
                self.unwrapped.extend_from_slice(bytes(0, header.size - before_end));
                visit(header, &self.unwrapped);
            }
            position += header.size as u64;
            tail.store(position, Ordering::Release);
        }
        tail.store(end, Ordering::Release);
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no slice of it outlives `drain`.
        let _ = unsafe { munmap(self.page.cast(), self.page_size + self.size) };
    }
}
