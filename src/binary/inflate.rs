//! Decompresses a section piece by piece, so that a caller pays only for as much as it needs.

use std::ops::Range;

use anyhow::{anyhow, ensure};
use zstd_safe::{DCtx, InBuffer, OutBuffer};

use super::elf::Elf;

/// How much of the file is read at a time.
const INPUT_BYTES: u64 = 256 << 10;

/// A decompressor in the middle of its stream.
pub(super) enum Codec {
    Zlib(Box<zlib_rs::Inflate>),
    Zstd(DCtx<'static>),
}

impl Codec {
    pub fn zlib() -> Self {
        Self::Zlib(Box::new(zlib_rs::Inflate::new(true, 15)))
    }

    pub fn zstd() -> Self {
        Self::Zstd(DCtx::create())
    }

    /// Returns how many bytes it took, and how many it gave.
    fn step(&mut self, input: &[u8], output: &mut [u8]) -> Result<(usize, usize), &'static str> {
        match self {
            Self::Zlib(stream) => {
                let (taken, given) = (stream.total_in(), stream.total_out());
                stream.decompress(input, output, zlib_rs::InflateFlush::NoFlush).map_err(|e| e.as_str())?;
                Ok(((stream.total_in() - taken) as usize, (stream.total_out() - given) as usize))
            }
            Self::Zstd(stream) => {
                let (mut input, mut output) = (InBuffer::around(input), OutBuffer::around(output));
                stream.decompress_stream(&mut output, &mut input).map_err(zstd_safe::get_error_name)?;
                Ok((input.pos(), output.pos()))
            }
        }
    }
}

/// The part of a compressed section that has not been handed out yet.
pub(super) struct Inflater {
    codec: Codec,
    /// The compressed bytes that are still in the file.
    unread: Range<u64>,
    input: Vec<u8>,
    taken: usize,
    /// Whether a call has failed part of the way, which loses our place in the stream.
    failed: bool,
    /// The size of the whole once it is decompressed, as the file claims it.
    pub size: u64,
}

impl Inflater {
    /// Starts on the stream at `stored` in the file.
    pub fn new(codec: Codec, stored: Range<u64>, size: u64) -> anyhow::Result<Self> {
        // Large DWARF sections shrink by 3 to 20 times. Far more is a way to fill our memory or disk.
        let plausible = stored.end.saturating_sub(stored.start).saturating_mul(64).max(64 << 20);
        ensure!(size <= plausible, "it claims to expand to {size} bytes, which is implausible");
        Ok(Self { codec, unread: stored, input: Vec::new(), taken: 0, failed: false, size })
    }

    /// Fills `output` with the next bytes.
    pub fn fill(&mut self, elf: &Elf, mut output: &mut [u8]) -> anyhow::Result<()> {
        ensure!(!std::mem::replace(&mut self.failed, true), "its compressed data is damaged");
        while !output.is_empty() {
            if self.taken == self.input.len() && !self.unread.is_empty() {
                let length = INPUT_BYTES.min(self.unread.end - self.unread.start);
                (self.input, self.taken) = (elf.bytes(self.unread.start, length)?, 0);
                self.unread.start += length;
            }
            let (taken, given) = (self.codec.step(&self.input[self.taken..], output))
                .map_err(|error| anyhow!("its compressed data is damaged ({error})"))?;
            ensure!(taken + given > 0, "its compressed data ends early");
            self.taken += taken;
            output = &mut output[given..];
        }
        self.failed = false;
        Ok(())
    }
}
