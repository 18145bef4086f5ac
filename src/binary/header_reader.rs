//! Lets the `object` crate read an ELF file's headers and notes, within a budget of memory.
//!
//! `object` believes any size that lies within the file, and a sparse file is as large as its maker likes.

use std::cell::Cell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::{ReadCache, ReadCacheOps, ReadRef};

/// Room for half a million section headers.
const MAX_BYTES: u64 = 32 << 20;

/// Keeps all that it has read. A read that would take it over its budget fails.
pub struct HeaderReader<'a> {
    cache: ReadCache<Cursor<'a>>,
    left: Cell<u64>,
}

impl<'a> HeaderReader<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { cache: ReadCache::new(Cursor { file, position: 0 }), left: Cell::new(MAX_BYTES) }
    }
}

impl<'a> ReadRef<'a> for &'a HeaderReader<'_> {
    fn len(self) -> Result<u64, ()> {
        self.cache.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        self.left.set(self.left.get().checked_sub(size).ok_or(())?);
        self.cache.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.cache.read_bytes_at_until(range, delimiter)
    }
}

/// A cursor of our own, since other threads share the file's.
struct Cursor<'a> {
    file: &'a File,
    position: u64,
}

impl ReadCacheOps for Cursor<'_> {
    fn len(&mut self) -> Result<u64, ()> {
        self.file.metadata().map(|meta| meta.len()).map_err(drop)
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        self.read_exact(buffer).map(|()| buffer.len())
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        self.file.read_exact_at(buffer, self.position).map_err(drop)?;
        self.position += buffer.len() as u64;
        Ok(())
    }
}
