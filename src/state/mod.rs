//! The file of raw counts: a whole [`Tally`], and the file names that each path holds.
//!
//! `docs/state.md` describes the format. Every later release must read every earlier version. Tables are
//! sorted and of fixed width, so equal counts give equal bytes and a merge adds them without decoding.

mod manifest;
mod read;
mod write;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use self::read::{Stored, read};
pub use self::write::encode;
use crate::binary::identity::BinaryId;
use crate::tally::Tally;

/// The file's name, in an output folder and in each roll of its history.
pub const FILE: &str = "counts.bin";

const MAGIC: &[u8; 8] = b"AFDOLIVE";
const VERSION: u32 = 1;
/// The magic, the version, the checksum and the manifest's length.
const HEADER: usize = 20;
/// The checksum covers all that follows it.
const CHECKED_FROM: usize = 16;
/// Over twice what the largest totals take.
const MAX_BYTES: u64 = 1 << 30;
/// Parsed JSON takes several times its size.
const MAX_MANIFEST: usize = 32 << 20;

/// The files that one path has in the output folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// What their names start with.
    pub name: String,
    /// The build that they were made from.
    pub build: BinaryId,
    /// Their names.
    pub files: Vec<String>,
}

/// The claim of each path.
pub type Claims = BTreeMap<PathBuf, Claim>;

/// All that a file of counts holds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// The counts.
    pub tally: Tally,
    /// The published files. Their names are as stored, and so not to be trusted.
    pub claims: Claims,
}

/// Loads the counts of an output folder or of a roll in its history, or the file of counts at `path`.
pub fn load(path: &Path) -> anyhow::Result<State> {
    read(path, &mut Vec::new(), |stored| State { tally: stored.tally(), claims: stored.claims() })
}
