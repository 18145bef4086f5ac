//! `summary.json`: what was seen, what was dropped, and what was written.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::flags::flags_to_use;
use crate::counts::Method;
use crate::detail::text::Sizes;
use crate::export::Compiler;
use crate::format::Format;
use crate::profile::branches::Dropped;
use crate::stack;
use crate::tally::{DroppedBranches, DroppedSamples, EventTotal, Records, Shed, Tally};
use crate::trace;
use crate::verdict::Verdict;

/// The file's name.
pub const FILE: &str = "summary.json";

/// Starts the error of a roll at which nothing went wrong, but no binary had a usable profile.
pub const NO_PROFILE: &str = "no profile was written:";

/// The whole file. `docs/usage.md` describes each field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "described for users in docs/usage.md")]
pub struct Summary {
    pub version: u32,
    pub finished: bool,
    pub samples: u64,
    pub lost: u64,
    pub mapped_percent: f64,
    pub dropped: DroppedSamples,
    pub dropped_branches: DroppedBranches,
    pub records: Records,
    pub events: Vec<EventTotal>,
    pub stacks: stack::Statistics,
    pub traces: Option<trace::Statistics>,
    pub shed: Shed,
    pub counts_stored: bool,
    pub warnings: Vec<String>,
    pub error: Option<String>,
    pub binaries: Vec<BinarySummary>,
}

/// One build of one binary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "described for users in docs/usage.md")]
pub struct BinarySummary {
    pub name: String,
    pub path: String,
    pub build_id: Option<String>,
    pub samples: u64,
    pub hugepage_samples: u64,
    pub event: String,
    pub method: Method,
    pub verdict: Verdict,
    pub settled_percent: f64,
    pub advice: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub residency: Option<Sizes>,
    pub compiler: Option<Compiler>,
    pub branch_records: Dropped,
    pub files: Vec<String>,
    /// The formats of the first of `files`, which are those without an event's suffix.
    pub formats: Vec<Format>,
}

impl BinarySummary {
    /// The flags that use each of its files, which lie in `folder`.
    pub fn flags(&self, folder: &Path) -> Vec<String> {
        let files = self.formats.iter().zip(&self.files);
        files.filter_map(|(&format, file)| flags_to_use(format, self.compiler, &folder.join(file))).collect()
    }
}

impl Summary {
    /// The summary of `totals`, as yet without binaries or messages.
    pub fn of(totals: &Tally) -> Self {
        Self {
            version: 1,
            finished: false,
            samples: totals.samples,
            lost: totals.lost,
            mapped_percent: totals.mapped_percent(),
            dropped: totals.dropped.clone(),
            dropped_branches: totals.dropped_branches.clone(),
            records: totals.records.clone(),
            events: totals.events.clone(),
            stacks: totals.stacks.clone(),
            traces: None,
            shed: totals.shed.clone(),
            counts_stored: false,
            warnings: Vec::new(),
            error: None,
            binaries: Vec::new(),
        }
    }

    /// The records that came faster than they could be taken, by the kernel or by us.
    pub fn missed(&self) -> u64 {
        self.lost.saturating_add(self.dropped.overload)
    }

    /// Whether its error is only that there is no profile.
    pub fn lacks_only_a_profile(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.starts_with(NO_PROFILE))
    }

    /// The binaries that have files, the most sampled first.
    pub fn published(&self) -> impl Iterator<Item = &BinarySummary> {
        self.binaries.iter().filter(|binary| !binary.files.is_empty())
    }
}
