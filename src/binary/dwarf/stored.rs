//! Reads at any offset of a debug section, which may be compressed and far larger than our memory.
//!
//! A large compressed section is expanded into an unnamed temporary file, and only as far as it is
//! read. That keeps it out of our memory, and lets a later roll reach any unit without expanding again.

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use anyhow::{Context, ensure};

use crate::binary::Binary;
use crate::binary::inflate::Inflater;
use crate::binary::sections::{Header, MAX_READ_BYTES, Sections, until_nul};

/// A compressed section up to this size is expanded into memory.
const IN_MEMORY_BYTES: u64 = 8 << 20;

/// How much is expanded at a time: little enough to stay in the CPU's cache until it is written.
const CHUNK_BYTES: u64 = 512 << 10;

/// The longest string. Mangled names of templates reach tens of kilobytes.
const MAX_STRING_BYTES: u64 = 1 << 20;

/// A view of a section, or of a part of one. A missing section is empty.
#[derive(Default)]
pub struct Stored {
    data: Option<Arc<Data>>,
    start: u64,
    size: u64,
    whole: OnceLock<Vec<u8>>,
    /// How much work has been done on it through this view.
    spent: AtomicU64,
}

enum Data {
    Plain(Arc<Binary>),
    Expanded(Vec<u8>),
    Spilled(Spill),
}

impl Stored {
    /// The section of `file` that `header` describes.
    pub fn open(file: &Arc<Binary>, sections: &Sections, header: &Header) -> anyhow::Result<Self> {
        let (start, size, data) = match sections.inflater(&file.elf, header)? {
            None => (header.offset, header.size, Data::Plain(file.clone())),
            Some(inflater) if inflater.size <= IN_MEMORY_BYTES => {
                (0, inflater.size, Data::Expanded(sections.contents(&file.elf, header)?))
            }
            Some(inflater) => (0, inflater.size, Data::Spilled(Spill::new(file.clone(), inflater)?)),
        };
        let stored_end = header.offset.saturating_add(header.size);
        ensure!(stored_end <= file.elf.file.metadata()?.len(), "the file is shorter than its headers say");
        Ok(Self { data: Some(Arc::new(data)), start, size, ..Self::default() })
    }

    /// A new view of up to `size` bytes at `offset`. It shares nothing that this one has loaded or spent.
    pub fn part(&self, offset: u64, size: u64) -> Self {
        let offset = offset.min(self.size);
        let (start, size) = (self.start + offset, size.min(self.size - offset));
        Self { data: self.data.clone(), start, size, ..Self::default() }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Accounts for work on `bytes` of the section. Entries can all refer to one long list or string,
    /// so without a limit a small file could keep us busy for days.
    pub fn spend(&self, bytes: u64) -> anyhow::Result<()> {
        let spent = self.spent.fetch_add(bytes, Ordering::Relaxed) + bytes;
        ensure!(spent <= (1 << 30) + 32 * self.size, "its entries overlap implausibly");
        Ok(())
    }

    /// Up to `length` bytes at `offset`; fewer where the section ends.
    pub fn read(&self, offset: u64, length: u64) -> anyhow::Result<Cow<'_, [u8]>> {
        let data = self.data.as_deref().filter(|_| offset < self.size);
        let data = data.with_context(|| format!("the offset {offset:#x} lies outside its section"))?;
        let (start, length) = (self.start + offset, length.min(self.size - offset));
        ensure!(
            length <= MAX_READ_BYTES,
            "one table claims {length} bytes, over the limit of {MAX_READ_BYTES}"
        );
        self.spend(length)?;
        let file = match data {
            Data::Expanded(bytes) => return Ok(bytes[start as usize..][..length as usize].into()),
            Data::Plain(binary) => &binary.elf.file,
            Data::Spilled(spill) => spill.reach(start + length)?,
        };
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, start).context("the file cannot be read, or has been cut short")?;
        Ok(bytes.into())
    }

    /// All of it, kept until this view is dropped. For the small tables that are read at every turn.
    pub fn whole(&self) -> anyhow::Result<&[u8]> {
        match self.whole.get() {
            Some(bytes) => Ok(bytes),
            None if self.size == 0 => Ok(&[]),
            None => {
                let bytes = self.read(0, self.size)?.into_owned();
                Ok(self.whole.get_or_init(|| bytes))
            }
        }
    }

    /// The string that starts at `offset`.
    pub fn string(&self, offset: u64) -> anyhow::Result<Vec<u8>> {
        for length in [256, 8 << 10, MAX_STRING_BYTES] {
            let bytes = self.read(offset, length)?;
            let text = until_nul(&bytes);
            if text.len() < bytes.len() {
                // Strings are kept, so they cost more than bytes that are only passed over.
                self.spend(4 * text.len() as u64)?;
                return Ok(text.to_vec());
            }
        }
        anyhow::bail!("the string at {offset:#x} has no end")
    }

    /// Expands the section as far as `offset`, if it needs that. A failure shows when it is read.
    pub fn prepare(&self, offset: u64) {
        if let Some(Data::Spilled(spill)) = self.data.as_deref() {
            _ = spill.reach(self.start + offset.min(self.size));
        }
    }
}

/// A compressed section on its way into a temporary file.
struct Spill {
    source: Arc<Binary>,
    file: File,
    progress: Mutex<Progress>,
    advanced: Condvar,
}

struct Progress {
    written: u64,
    /// The stream and what it gave that is not yet written. The thread that is expanding takes them,
    /// so that others can go on reading what is written.
    stream: Option<(Inflater, Vec<u8>)>,
}

impl Spill {
    fn new(source: Arc<Binary>, inflater: Inflater) -> anyhow::Result<Self> {
        let file = tempfile::tempfile().with_context(no_room)?;
        let progress = Mutex::new(Progress { written: 0, stream: Some((inflater, Vec::new())) });
        Ok(Self { source, file, progress, advanced: Condvar::new() })
    }

    /// The file, once it holds the first `end` bytes.
    fn reach(&self, end: u64) -> anyhow::Result<&File> {
        let mut progress = self.progress.lock().unwrap();
        while progress.written < end {
            let Some((mut inflater, mut chunk)) = progress.stream.take() else {
                progress = self.advanced.wait(progress).unwrap();
                continue;
            };
            let offset = progress.written;
            drop(progress);
            let added = self.advance(&mut inflater, &mut chunk, offset);
            progress = self.progress.lock().unwrap();
            progress.stream = Some((inflater, chunk));
            self.advanced.notify_all();
            progress.written += added?;
        }
        Ok(&self.file)
    }

    /// Writes the next chunk. One that a full disk refused is kept for the next try.
    fn advance(&self, inflater: &mut Inflater, chunk: &mut Vec<u8>, offset: u64) -> anyhow::Result<u64> {
        if chunk.is_empty() {
            chunk.resize(CHUNK_BYTES.min(inflater.size - offset) as usize, 0);
            inflater.fill(&self.source.elf, chunk).inspect_err(|_| chunk.clear())?;
        }
        self.file.write_all_at(chunk, offset).with_context(no_room)?;
        Ok(chunk.drain(..).len() as u64)
    }
}

fn no_room() -> String {
    let directory = std::env::temp_dir();
    format!(
        "cannot expand a compressed section into {}; set TMPDIR to a directory with room",
        directory.display()
    )
}
