//! `afdo-live report`: explains an output folder, from its two JSON files alone.
//!
//! The folder may come from anywhere, so its names stay text and its numbers size nothing.

mod findings;
mod html;
mod terminal;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;

use crate::detail::{self, BinaryDetail, Detail};
use crate::output::summary::{self, BinarySummary, Summary};

/// Several times the detail of the most binaries, each with its most pages.
const MAX_FILE_BYTES: u64 = 512 << 20;

/// What a folder says.
pub struct Report {
    folder: PathBuf,
    summary: Summary,
    detail: Detail,
}

impl Report {
    /// Reads the last roll in `folder`.
    pub fn read(folder: &Path) -> anyhow::Result<Self> {
        let summary = read_json(&folder.join(summary::FILE))?.with_context(|| {
            format!(
                "{} has no {}. Give the folder that afdo-live wrote to (-o), once it has rolled",
                folder.display(),
                summary::FILE
            )
        })?;
        let detail = read_json(&folder.join(detail::FILE))?.unwrap_or_default();
        Ok(Self { folder: std::path::absolute(folder)?, summary, detail })
    }

    /// A summary for a terminal. With `in_full` it has every binary and every page.
    pub fn text(&self, in_full: bool) -> String {
        terminal::render(self, in_full)
    }

    /// One page that loads nothing else.
    pub fn html(&self) -> String {
        html::render(self)
    }

    fn detail_of(&self, binary: &BinarySummary) -> Option<&BinaryDetail> {
        let is_it = |detail: &&BinaryDetail| detail.path == binary.path && detail.build_id == binary.build_id;
        self.detail.binaries.iter().map(AsRef::as_ref).find(is_it)
    }

    /// The binary's share of all samples.
    fn share(&self, binary: &BinarySummary) -> f64 {
        ratio(binary.samples, self.summary.samples)
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> anyhow::Result<Option<T>> {
    let bytes = match std::fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Ok(file) if !file.is_file() => Err(anyhow!("it is not a file")),
        Ok(file) if file.len() > MAX_FILE_BYTES => {
            Err(anyhow!("it is larger than any that afdo-live writes"))
        }
        _ => std::fs::read(path).map_err(Into::into),
    };
    let parse = |bytes: Vec<u8>| {
        serde_json::from_slice(&bytes).map_err(|error| {
            anyhow!("{error}. It is damaged or from another version: copy it again, or record again")
        })
    };
    bytes.and_then(parse).map(Some).with_context(|| format!("cannot read {}", path.display()))
}

fn ratio(part: u64, whole: u64) -> f64 {
    part as f64 / whole.max(1) as f64
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
