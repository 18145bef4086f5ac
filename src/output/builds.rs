//! The files of the builds that are profiled, and their debug information.
//!
//! A build that no longer runs is closed once its counts are published, and looked for again if needed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use rayon::prelude::*;

use super::choice::{Candidate, Choice};
use crate::address::FileOffset;
use crate::binary::chosen::Chosen;
use crate::binary::identity::BinaryId;
use crate::binary::search::Search;
use crate::binary::symbols::Symbols;
use crate::binary::{Binary, Module};
use crate::export::{Export, Exporter, Options};
use crate::format::folded;
use crate::perf::names::suitability;
use crate::tally::BinaryTally;
use crate::verdict::Verdict;

/// The export of each usable event of one build, the best first. Only the best one's failure is an error.
pub type Exports<'a> = anyhow::Result<Vec<(&'a Choice<'a>, Export)>>;

struct Open {
    module: Arc<Module>,
    exporter: Option<Exporter>,
}

/// See the module's description. It holds no more builds than the totals do.
pub struct Builds {
    chosen: Chosen,
    search: Search,
    open: BTreeMap<BinaryId, Open>,
}

impl Builds {
    pub fn new(chosen: Chosen, search: Search) -> Self {
        Self { chosen, search, open: BTreeMap::new() }
    }

    /// Takes a module that the recording has sampled.
    pub fn adopt(&mut self, module: Arc<Module>) {
        match self.open.get_mut(&module.id) {
            Some(open) if module.file.is_ok() || open.module.file.is_err() => open.module = module,
            Some(_) => {}
            None => drop(self.open.insert(module.id.clone(), Open::new(module))),
        }
    }

    /// Why the file of `id` cannot be read, if it has been looked for.
    pub fn fault(&self, id: &BinaryId) -> Option<&String> {
        self.open.get(id)?.module.file.as_ref().err()
    }

    /// Exports `builds` side by side.
    pub fn export<'a>(&mut self, builds: &[&'a Candidate], options: &Options) -> Vec<Exports<'a>> {
        let mut taken: Vec<_> = builds.iter().map(|&build| (build, self.open.remove(build.id))).collect();
        let exports =
            taken.par_iter_mut().map(|(build, open)| self.export_one(build, open, options)).collect();
        self.open.extend(taken.into_iter().filter_map(|(build, open)| Some((build.id.clone(), open?))));
        exports
    }

    /// A file that turns out to hold another build by now is closed, and the build is looked for once more.
    fn export_one<'a>(
        &self,
        build: &'a Candidate,
        slot: &mut Option<Open>,
        options: &Options,
    ) -> Exports<'a> {
        for _ in 0..2 {
            let open = slot.get_or_insert_with(|| Open::new(self.find(build.id, build.binary)));
            let file = open.module.file.clone().map_err(|cause| anyhow!(cause))?;
            let read = open.exporter.as_ref().map_or(file, |exporter| exporter.binary().clone());
            let exports = open.export_all(build, options, &self.search);
            if !is_overwritten(&read) {
                // The next try looks for debug information again, which may have been installed by then.
                open.exporter.take_if(|_| exports.is_err());
                return exports;
            }
            *slot = None;
        }
        Err(anyhow!("its file changes while it is read"))
    }

    /// The names of the frames at `offsets` in build `id`, for folded stacks. It may have no counts of its own.
    pub fn name_frames(
        &mut self,
        id: &BinaryId,
        binary: Option<&BinaryTally>,
        offsets: &[FileOffset],
    ) -> Vec<Vec<String>> {
        if let Some(binary) = binary {
            self.adopt(self.module(id, binary));
        }
        let Some(open) = self.open.get_mut(id) else { return Vec::new() };
        let (module, was_read) = (open.module.clone(), open.exporter.is_some());
        let debug = open.exporter(&self.search).ok().and_then(|exporter| exporter.tables().1);
        let names = folded::name_frames(&module, debug, &self.search, offsets);
        open.exporter.take_if(|_| !was_read);
        names
    }

    /// The module of build `id`. One that has to be looked for is not kept.
    pub fn module(&self, id: &BinaryId, binary: &BinaryTally) -> Arc<Module> {
        self.open.get(id).map_or_else(|| self.find(id, binary), |open| open.module.clone())
    }

    /// The symbols of `module`: those that its last export left, or else read for the occasion.
    pub fn symbols(&self, module: &Module) -> Option<Cow<'_, Symbols>> {
        Some(match self.open.get(&module.id).and_then(|open| open.exporter.as_ref()) {
            Some(exporter) => Cow::Borrowed(exporter.symbols()),
            None => Cow::Owned(Symbols::read(module.file.as_ref().ok()?, &self.search)),
        })
    }

    /// Frees the debug information of `id`. Unless it is `busy`, it is closed if no process maps it.
    pub fn rest(&mut self, id: &BinaryId, busy: bool) {
        if self.open.get_mut(id).is_some_and(|open| !open.rest() && !busy) {
            self.open.remove(id);
        }
    }

    /// Rests the builds that are not `busy`.
    pub fn rest_all_but(&mut self, busy: impl Fn(&BinaryId) -> bool) {
        self.open.retain(|id, open| busy(id) || open.rest());
    }

    /// Closes the builds that are not `known`, unless a process maps them.
    pub fn retain(&mut self, known: impl Fn(&BinaryId) -> bool) {
        self.open.retain(|id, open| known(id) || open.still_runs());
    }

    /// Finds build `id` from its counts alone: among the chosen binaries, where it ran from, or by searching.
    fn find(&self, id: &BinaryId, binary: &BinaryTally) -> Arc<Module> {
        let path = &binary.path;
        let file = self.chosen.file_of(id, path, !matches!(id, BinaryId::Unread(_))).unwrap_or_else(|| {
            let in_place =
                binary.places().flat_map(|place| Binary::open(place)).find(|found| found.id.matches(id));
            in_place.or_else(|| self.search.find_binary(id, path)).map(Arc::new).ok_or_else(|| {
                format!(
                    "build {id} is not at {}. Name it with --binary, or its folder with --debug-dir; \
                     a debug file alone has no code",
                    path.display()
                )
            })
        });
        Arc::new(Module { id: id.clone(), path: path.clone(), file })
    }
}

impl Open {
    fn new(module: Arc<Module>) -> Self {
        Self { module, exporter: None }
    }

    /// Ingestion holds a module for as long as a process maps it.
    fn still_runs(&self) -> bool {
        Arc::strong_count(&self.module) > 1
    }

    /// Frees the debug information, and says whether the rest is worth keeping.
    fn rest(&mut self) -> bool {
        self.exporter = None;
        self.still_runs() || self.module.file.is_err()
    }

    fn export_all<'a>(&mut self, build: &'a Candidate, options: &Options, search: &Search) -> Exports<'a> {
        let mut exports = Vec::new();
        for choice in build.choices.iter().filter(|choice| choice.assessment.verdict > Verdict::Unusable) {
            match self.export(choice, options, search) {
                Ok(export) => exports.push((choice, export)),
                Err(error) if exports.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(exports)
    }

    fn export(
        &mut self,
        Choice { series, counts, beside, .. }: &Choice,
        options: &Options,
        search: &Search,
    ) -> anyhow::Result<Export> {
        // Counts are added up in 64 bits. No recording comes near, but a file of counts may claim anything.
        let largest = counts.weights().map(|weight| weight.total()).sum::<f64>() / counts.unit();
        ensure!(largest < 2f64.powi(56), "its stored counts are out of all proportion; record it again");
        let options = Options { occurrences: suitability(&series.event) == 0, ..options.clone() };
        self.exporter(search)?.export(counts, series.method, *beside, &options)
    }

    fn exporter(&mut self, search: &Search) -> anyhow::Result<&mut Exporter> {
        let binary = self.module.file.clone().map_err(|cause| anyhow!(cause))?;
        let exporter = self.exporter.take().map_or_else(|| Exporter::open(binary, search), Ok)?;
        Ok(self.exporter.insert(exporter))
    }
}

/// Whether the open file now holds another build, as it does after a deploy with `cp`.
fn is_overwritten(binary: &Binary) -> bool {
    let read = |file| Binary::from_file(file, binary.path.clone(), binary.root.clone());
    binary.elf.file.try_clone().is_ok_and(|file| !read(file).is_ok_and(|now| now.id == binary.id))
}
