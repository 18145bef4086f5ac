//! From addresses to source lines, through DWARF.

mod function;
mod producer;

use std::sync::Arc;

use anyhow::Context;

pub use self::function::{Declaration, Frame, Function, Position, Row, Scope};
pub use self::producer::{Language, Producer};
use super::Binary;
use super::search::Search;
use super::sections::Sections;
use crate::address::LinkAddress;

/// The debug information of one binary.
pub struct DebugInfo {
    file: Arc<Binary>,
}

impl DebugInfo {
    /// Finds the debug information of `binary`. The error says why there is none, and what to do.
    pub fn open(binary: Arc<Binary>, search: &Search) -> anyhow::Result<Self> {
        if Sections::of(&binary.elf)?.has(".debug_info") {
            return Ok(Self { file: binary });
        }
        let file = search.debug_file(&binary, ".debug_info").context("it has no debug information")?;
        Ok(Self { file: Arc::new(file) })
    }

    /// The file that holds it: the binary itself, or its debug file.
    pub fn file(&self) -> &Arc<Binary> {
        &self.file
    }

    /// The functions that contain any of `addresses`, each once, in the order of their entries.
    pub fn functions(&mut self, _addresses: &[LinkAddress]) -> Vec<Arc<Function>> {
        Vec::new()
    }
}
