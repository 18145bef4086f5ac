//! What makes two files the same binary.

use std::fmt;
use std::sync::Arc;

use md5::{Digest, Md5};

/// A GNU build id, of any length.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BuildId(pub Arc<[u8]>);

impl BuildId {
    /// Far above any hash. Ids are compared and stored, so a longer note is not taken for one.
    pub const MAX_BYTES: usize = 1024;

    /// Whether a recording that gives `recorded` means this build. perf has room for 20 bytes: it cuts
    /// longer ids, and before 5.11 it padded shorter ones with zeros.
    pub fn matches(&self, recorded: &Self) -> bool {
        const ROOM: usize = 20;
        let field = std::array::from_fn::<u8, ROOM, _>(|i| self.0.get(i).copied().unwrap_or(0));
        self == recorded || field == *recorded.0
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The key under which counts add up. Counts of different keys are never mixed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BinaryId {
    /// The linker's build id.
    Build(BuildId),
    /// For a file without one, a digest of its code: unlike an inode, it is the same on every host.
    Code([u8; 16]),
    /// For a file that could not be read and has no recorded build id, a digest of its path and inode.
    Unread([u8; 16]),
}

impl BinaryId {
    /// The identity of a file that is known only from what a recording says about it.
    pub fn of_description(description: &str) -> Self {
        Self::Unread(Md5::digest(description).into())
    }

    /// Whether a recording that gives `recorded` means this build.
    pub fn matches(&self, recorded: &Self) -> bool {
        match (self, recorded) {
            (Self::Build(own), Self::Build(recorded)) => own.matches(recorded),
            _ => self == recorded,
        }
    }

    /// The build id, if that is what identifies the binary.
    pub fn build_id(&self) -> Option<&BuildId> {
        match self {
            Self::Build(id) => Some(id),
            Self::Code(_) | Self::Unread(_) => None,
        }
    }
}

impl fmt::Display for BinaryId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Build(id) => id.fmt(f),
            Self::Code(digest) | Self::Unread(digest) => write!(f, "{:032x}", u128::from_be_bytes(*digest)),
        }
    }
}
