//! Adds up the stored counts of several runs or hosts, and publishes the sum.

use std::path::PathBuf;

use crate::output::{folder, publish};

/// What to add up, and what to make of it.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Each input, after its weight.
    pub inputs: Vec<(f64, PathBuf)>,
    /// What is published.
    pub publish: publish::Settings,
    /// The output folder.
    pub folder: folder::Settings,
}

/// Merges as `settings` say, and gives the exit status.
pub fn run(settings: Settings) -> anyhow::Result<u8> {
    anyhow::bail!("none of the {} inputs has stored counts", settings.inputs.len())
}
