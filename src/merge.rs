//! Adds up the stored counts of several runs or hosts, and publishes the sum.
//!
//! Inputs are read one at a time, so memory follows the distinct addresses and never the hosts.

use std::path::PathBuf;

use rayon::prelude::*;

use crate::aging::Bounds;
use crate::ingest::Snapshot;
use crate::output::folder::{self, Folder};
use crate::output::publish::{self, Publisher};
use crate::output::summary::Summary;
use crate::source::feed::Report;
use crate::state;
use crate::tally::Tally;

/// The sums that are made side by side. It does not follow the CPUs, so that neither does any rounding.
const LANES: usize = 4;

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

/// Merges as `settings` say. An input that cannot be used is named in a warning, and left out.
pub fn run(settings: Settings) -> anyhow::Result<Summary> {
    let Settings { mut inputs, publish, folder } = settings;
    let mut publisher = Publisher::new(publish, Folder::open(folder)?, Bounds::BATCH, false)?;
    publisher.adds_to_own = inputs.iter().any(|(_, path)| publisher.owns(path));
    inputs.sort_by(|a, b| a.1.cmp(&b.1).then(a.0.total_cmp(&b.0)));
    let lanes: Vec<_> = inputs.par_chunks(inputs.len().div_ceil(LANES).max(1)).map(add_up).collect();
    let (mut sum, mut warnings) = (Tally::default(), Vec::new());
    for (lane, failures) in lanes {
        sum.add(&lane, 1.0);
        warnings.extend(failures);
    }
    sum.events.sort_by(|a, b| a.name.cmp(&b.name));
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
    let error = (warnings.len() == inputs.len()).then(|| {
        format!(
            "no input has counts to merge. Give output folders of afdo-live, each with its {}",
            state::FILE
        )
    });
    let preview = publisher.absorb(Snapshot { news: sum, ..Snapshot::default() });
    Ok(publisher.roll(&preview, Report { warnings, error, is_last: true, ..Report::default() }, false))
}

/// The sum of `inputs`, and why any were left out.
fn add_up(inputs: &[(f64, PathBuf)]) -> (Tally, Vec<String>) {
    let (mut sum, mut buffer) = (Tally::default(), Vec::new());
    let failures = inputs.iter().filter_map(|(weight, path)| {
        let added = state::read(path, &mut buffer, |stored| stored.add_to(&mut sum, *weight));
        Bounds::BATCH.enforce(&mut sum, |_| false);
        added.err().map(|error| format!("left out {}: {error:#}", path.display()))
    });
    let failures = failures.collect();
    (sum, failures)
}
