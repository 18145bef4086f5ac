//! The files of the builds that are profiled, and their debug information.
//!
//! A build that no longer runs is closed once its counts are published, and looked for again if needed.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use rayon::prelude::*;

use super::choice::{Candidate, Choice};
use crate::address::FileOffset;
use crate::binary::identity::BinaryId;
use crate::binary::search::Search;
use crate::binary::symbols::Symbols;
use crate::binary::{Binary, Module};
use crate::export::{Export, Exporter, Options};
use crate::format::folded;
use crate::perf::names::suitability;

/// Finds build `id` from stored counts alone: among the user's `chosen` binaries, at the `path` that it
/// ran from, or where `search` looks.
pub fn find_module(id: &BinaryId, path: &Path, chosen: &[Arc<Binary>], search: &Search) -> Module {
    let is_it = |binary: &Binary| match (id, &binary.elf.build_id) {
        (BinaryId::Build(recorded), Some(own)) if recorded.0.len() == 20 => own.matches(recorded),
        _ => binary.id == *id,
    };
    let namesake = chosen.iter().find(|binary| binary.path.file_name() == path.file_name());
    let file = match (chosen.iter().find(|binary| is_it(binary)), namesake, id) {
        (Some(binary), ..) | (_, Some(binary), BinaryId::Unread(_)) => Ok(binary.clone()),
        (_, Some(binary), _) => Err(format!(
            "{} is another build: its id is {}, and the recorded one is {id}. Give --binary the build that ran",
            binary.path.display(),
            binary.id
        )),
        _ => (Binary::open(path).ok().filter(is_it).or_else(|| search.find_identical(id, path)))
            .map(Arc::new)
            .ok_or_else(|| {
                format!(
                    "build {id} is not at {}. Name it with --binary, or its folder with --debug-dir; \
                     a debug file alone has no code",
                    path.display()
                )
            }),
    };
    Module { id: id.clone(), path: path.into(), file }
}

struct Open {
    module: Arc<Module>,
    exporter: Option<Exporter>,
}

/// See the module's description. It holds no more builds than the totals do.
pub struct Builds {
    chosen: Vec<Arc<Binary>>,
    search: Search,
    open: BTreeMap<BinaryId, Open>,
    /// What the next call of [`Self::export`] for a build gives, within one roll.
    ahead: BTreeMap<BinaryId, anyhow::Result<Export>>,
}

impl Builds {
    pub fn new(chosen: Vec<Arc<Binary>>, search: Search) -> Self {
        Self { chosen, search, open: BTreeMap::new(), ahead: BTreeMap::new() }
    }

    /// Takes a module that the recording has sampled.
    pub fn adopt(&mut self, module: Arc<Module>) {
        match self.open.get_mut(&module.id) {
            Some(open) if module.file.is_ok() || open.module.file.is_err() => open.module = module,
            Some(_) => {}
            None => drop(self.open.insert(module.id.clone(), Open { module, exporter: None })),
        }
    }

    /// Why the file of `id` cannot be read, if it has been looked for.
    pub fn fault(&self, id: &BinaryId) -> Option<&String> {
        self.open.get(id)?.module.file.as_ref().err()
    }

    /// Exports the best series of each of `builds` that is open, side by side, for [`Self::export`] to hand out.
    pub(super) fn export_ahead(&mut self, builds: &[&Candidate], options: &Options) {
        let export = |(id, open): (&BinaryId, &mut Open)| {
            let best = &builds.iter().find(|build| build.id == id)?.choices[0];
            Some((id.clone(), open.export(best, options, &self.search)))
        };
        self.ahead = self.open.par_iter_mut().filter_map(export).collect();
    }

    /// Makes the files of one series of build `id`, which ran from `path`.
    pub fn export(
        &mut self,
        (id, path): (&BinaryId, &Path),
        choice: &Choice,
        options: &Options,
    ) -> anyhow::Result<Export> {
        let mut ahead = self.ahead.remove(id);
        for _ in 0..2 {
            let (open, search) = self.get(id, path);
            let Ok(binary) = open.module.file.clone() else { break };
            let read = open.exporter.as_ref().map_or(binary, |exporter| exporter.binary().clone());
            let export = ahead.take().unwrap_or_else(|| open.export(choice, options, search));
            if !is_overwritten(&read) {
                // The next try looks for debug information again, which may have been installed by then.
                open.exporter.take_if(|_| export.is_err());
                return export;
            }
            self.open.remove(id);
        }
        Err(anyhow!(self.fault(id).cloned().unwrap_or("its file changes while it is read".into())))
    }

    /// The names of the frames at `offsets`, for folded stacks.
    pub fn name_frames(
        &mut self,
        id: &BinaryId,
        path: Option<&Path>,
        offsets: &[FileOffset],
    ) -> Vec<Vec<String>> {
        let Some(path) = path.or(self.open.contains_key(id).then_some(Path::new(""))) else {
            return Vec::new();
        };
        let (open, search) = self.get(id, path);
        let (module, was_read) = (open.module.clone(), open.exporter.is_some());
        let debug = open.exporter(search).ok().and_then(|exporter| exporter.tables().1);
        let names = folded::name_frames(&module, debug, search, offsets);
        open.exporter.take_if(|_| !was_read);
        names
    }

    /// The module of build `id`, which ran from `path`. One that has to be looked for is not kept.
    pub fn module(&self, id: &BinaryId, path: &Path) -> Arc<Module> {
        let find = || Arc::new(find_module(id, path, &self.chosen, &self.search));
        self.open.get(id).map_or_else(find, |open| open.module.clone())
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

    fn get(&mut self, id: &BinaryId, path: &Path) -> (&mut Open, &Search) {
        let find =
            || Open { module: Arc::new(find_module(id, path, &self.chosen, &self.search)), exporter: None };
        (self.open.entry(id.clone()).or_insert_with(find), &self.search)
    }
}

impl Open {
    /// Ingestion holds a module for as long as a process maps it.
    fn still_runs(&self) -> bool {
        Arc::strong_count(&self.module) > 1
    }

    /// Frees the debug information, and says whether the rest is worth keeping.
    fn rest(&mut self) -> bool {
        self.exporter = None;
        self.still_runs() || self.module.file.is_err()
    }

    fn export(
        &mut self,
        Choice { series, counts, .. }: &Choice,
        options: &Options,
        search: &Search,
    ) -> anyhow::Result<Export> {
        // Counts are added up in 64 bits. No recording comes near, but a file of counts may claim anything.
        let largest = counts.weights().map(|weight| weight.total()).sum::<f64>() / counts.unit();
        ensure!(largest < 2f64.powi(56), "its stored counts are out of all proportion; record it again");
        let options = Options { occurrences: suitability(&series.event) == 0, ..options.clone() };
        self.exporter(search)?.export(counts, series.method, &options)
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
