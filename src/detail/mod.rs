//! `report.json`: what a roll found beyond the summary, with names, so that a report needs no binary.

pub mod flame;
pub mod text;
pub mod trend;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::profile::hottest::HotFunction;

/// The file's name.
pub const FILE: &str = "report.json";

/// The whole file. `docs/report.md` describes each field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Detail {
    /// The most sampled binaries, in the summary's order.
    pub binaries: Vec<Arc<BinaryDetail>>,
    /// The call stacks of all binaries, if any were recorded.
    pub flame: Option<flame::Flame>,
}

/// One build of one binary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BinaryDetail {
    /// As in the summary.
    pub path: String,
    /// As in the summary.
    pub build_id: Option<String>,
    /// Its hottest functions, the hottest first.
    pub hottest: Vec<HotFunction>,
    /// How its profile has developed, the oldest roll first.
    pub rolls: Vec<trend::Roll>,
    /// Its text, page by page.
    pub text: text::Text,
}
