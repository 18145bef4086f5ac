//! One build of a binary across rolls: its open file, its debug information, and its last export.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::anyhow;

use crate::address::FileOffset;
use crate::binary::Module;
use crate::binary::search::Search;
use crate::counts::{Counts, Method};
use crate::export::{Export, Exporter, Options};
use crate::format::folded;
use crate::perf::names::{is_listed, suitability};
use crate::tally::{BinaryTally, Series};
use crate::verdict::{self, Assessment, Verdict};

/// The counts from which one event's profile is made.
pub struct Choice<'a> {
    pub series: &'a Series,
    pub counts: &'a Counts,
    pub assessment: Assessment,
}

/// For each event of `binary` that `lists` name, the best method that has enough samples. The first is the event that
/// is best suited to execution counts.
pub fn choose<'a>(binary: &'a BinaryTally, lists: &[String]) -> Vec<Choice<'a>> {
    let rank = |choice: &Choice| {
        let usable = choice.assessment.verdict > Verdict::Unusable;
        let merit = usable.then(|| {
            (suitability(&choice.series.event) > 0, choice.series.method, suitability(&choice.series.event))
        });
        (merit, choice.counts.samples)
    };

    let mut choices: Vec<_> = binary
        .series
        .iter()
        .filter(|(series, _)| is_listed(&series.event, lists))
        .map(|(series, counts)| Choice { series, counts, assessment: verdict::assess(counts, series.method) })
        .collect();
    choices.sort_by_key(|choice| std::cmp::Reverse(rank(choice)));
    let mut events = Vec::new();
    choices.retain(|choice| {
        !events.contains(&&choice.series.event) && {
            events.push(&choice.series.event);
            true
        }
    });
    choices
}

/// What tells counts that have changed from those last exported. Counts only grow, or fade.
type Fingerprint = (Method, u64, usize, u64);

pub struct Build {
    pub module: Arc<Module>,
    exporter: Option<Exporter>,
    /// By event. The files' bytes are dropped once they are published.
    exports: BTreeMap<String, (Fingerprint, Result<Export, String>)>,
}

impl Build {
    pub fn new(module: Arc<Module>) -> Self {
        Self { module, exporter: None, exports: BTreeMap::new() }
    }

    /// Exports `choice`, unless it is as it was at the last call. Says whether it did.
    pub fn refresh(&mut self, choice: &Choice, options: &Options, search: &Search) -> bool {
        let Choice { series, counts, .. } = choice;
        let fingerprint = (series.method, counts.samples, counts.entries(), counts.weight.total().to_bits());
        let is_new = self.exports.get(&series.event).is_none_or(|(last, _)| *last != fingerprint);
        if is_new {
            let export =
                self.exporter(search).and_then(|exporter| exporter.export(counts, series.method, options));
            self.exports
                .insert(series.event.clone(), (fingerprint, export.map_err(|error| format!("{error:#}"))));
        }
        is_new
    }

    /// The last export of `event`.
    pub fn export(&mut self, event: &str) -> Option<&mut Result<Export, String>> {
        self.exports.get_mut(event).map(|(_, export)| export)
    }

    /// Has the next call of [`Self::refresh`] export again, as its files are not the published ones.
    pub fn forget_exports(&mut self) {
        self.exports.clear();
    }

    /// Frees the debug information, which the next export reads again.
    pub fn rest(&mut self) {
        self.exporter = None;
    }

    /// The names of the frames at `offsets`, for folded stacks.
    pub fn name_frames(&mut self, offsets: &[FileOffset], search: &Search) -> Vec<Vec<String>> {
        let module = self.module.clone();
        let debug = self.exporter(search).ok().and_then(|exporter| exporter.tables().1);
        folded::name_frames(&module, debug, search, offsets)
    }

    fn exporter(&mut self, search: &Search) -> anyhow::Result<&mut Exporter> {
        let binary = self.module.file.clone().map_err(|cause| anyhow!(cause))?;
        let exporter = self.exporter.take().map_or_else(|| Exporter::open(binary, search), Ok)?;
        Ok(self.exporter.insert(exporter))
    }
}
