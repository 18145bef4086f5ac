//! The part of a file of counts that is JSON: its counters and names, and the length of each table.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::binary::identity::{BinaryId, BuildId};
use crate::counts::Method;
use crate::stack;
use crate::tally::{DroppedBranches, DroppedSamples, EventTotal, Records, Shed};
use crate::unit::Units;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub samples: u64,
    pub lost: u64,
    pub dropped: DroppedSamples,
    pub dropped_branches: DroppedBranches,
    pub records: Records,
    pub stacks: stack::Statistics,
    pub shed: Shed,
    pub events: Vec<EventTotal>,
    #[serde(default, skip_serializing_if = "Units::is_empty")]
    pub units: Units,
    pub binaries: Vec<BinaryEntry>,
    pub trees: Vec<TreeEntry>,
    pub published: Vec<ClaimEntry>,
}

#[derive(Serialize, Deserialize)]
pub struct BinaryEntry {
    pub id: Id,
    pub path: AnyPath,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<(AnyPath, u64)>,
    pub hugepage_samples: u64,
    pub first_seen: u64,
    pub last_seen: u64,
    pub series: Vec<SeriesEntry>,
}

#[derive(Serialize, Deserialize)]
pub struct SeriesEntry {
    pub event: String,
    pub method: Method,
    #[serde(default)]
    pub traced_time: u64,
    pub samples: u64,
    pub hits: usize,
    pub runs: usize,
    pub calls: usize,
    pub contexts: usize,
}

#[derive(Serialize, Deserialize)]
pub struct TreeEntry {
    pub event: String,
    pub binaries: Vec<Id>,
    pub frames: usize,
}

#[derive(Serialize, Deserialize)]
pub struct ClaimEntry {
    pub path: AnyPath,
    pub name: String,
    pub id: Id,
    pub files: Vec<String>,
}

/// A binary's identity, as `KIND:HEX`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id(pub BinaryId);

impl From<Id> for String {
    fn from(Id(id): Id) -> Self {
        match id {
            BinaryId::Build(_) => format!("build:{id}"),
            BinaryId::Code(_) => format!("code:{id}"),
            BinaryId::Unread(_) => format!("unread:{id}"),
        }
    }
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = || {
            let (kind, hex) = text.split_once(':')?;
            let bytes = from_hex(hex)?;
            match kind {
                "build" if bytes.len() <= BuildId::MAX_BYTES => Some(BinaryId::Build(BuildId(bytes.into()))),
                "code" => bytes.try_into().ok().map(BinaryId::Code),
                "unread" => bytes.try_into().ok().map(BinaryId::Unread),
                _ => None,
            }
        };
        parse().map(Self).ok_or("a binary's id is malformed")
    }
}

/// A path: its text, or for one that is not UTF-8, `hex:` and its bytes.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct AnyPath(pub PathBuf);

impl From<AnyPath> for String {
    fn from(AnyPath(path): AnyPath) -> Self {
        match path.to_str().filter(|text| !text.starts_with("hex:")) {
            Some(text) => text.into(),
            None => format!("hex:{}", BuildId(path.as_os_str().as_bytes().into())),
        }
    }
}

impl TryFrom<String> for AnyPath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let Some(hex) = text.strip_prefix("hex:") else { return Ok(Self(text.into())) };
        from_hex(hex).map(|bytes| Self(OsString::from_vec(bytes).into())).ok_or("a path is malformed")
    }
}

fn from_hex(hex: &str) -> Option<Vec<u8>> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok()).collect()
}
