//! What is known of a recording that bears on which files it means.

use std::path::PathBuf;
use std::time::SystemTime;

use foldhash::HashMap;

use crate::binary::identity::BuildId;

/// Where a recording comes from, and what it says about its files.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    /// Whether we record it ourselves, so that its process ids are this machine's, now.
    pub live: bool,
    /// When it was last written to, if it is a file.
    pub modified: Option<SystemTime>,
    /// The time of its last sample by its own clock, or zero if it does not say.
    pub last_sample: u64,
    /// When we began to read it, if it is a pipe.
    pub started: Option<SystemTime>,
    /// The build ids in its header, by path.
    pub build_ids: HashMap<PathBuf, BuildId>,
}
