//! Makes the profiles that a roll needs, and remembers how each went.
//!
//! Only a build with new counts is symbolised. One binary's trouble never stops another's files.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use super::builds::{Builds, Exports};
use super::choice::{Candidate, Choice, choose, order_by_right};
use super::details::Details;
use super::folder::Draft;
use super::names::{event_suffix, name_of};
use super::summary::BinarySummary;
use crate::binary::Module;
use crate::binary::chosen::Chosen;
use crate::binary::identity::BinaryId;
use crate::binary::search::Search;
use crate::export::{Export, Options};
use crate::format::Format;
use crate::format::folded::Folded;
use crate::perf::names::{is_listed, suitability};
use crate::state::{Claim, Claims};
use crate::tally::Tally;
use crate::verdict::Verdict;

/// The most sampled builds keep their debug information from one roll to the next; this many of them.
const KEPT_READ: usize = 4;

/// The builds that are symbolised at once, each with its debug information in memory.
const SIDE_BY_SIDE: usize = 4;

/// Which profiles to make.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The binaries that the user named.
    pub chosen: Chosen,
    /// Where debug information may be.
    pub search: Search,
    /// The files to write for each.
    pub export: Options,
    /// The only events to profile, as `-e` lists them; if none, all.
    pub events: Vec<String>,
    /// The least percentage of samples that must lie in a known mapping.
    pub min_mapped: f64,
    /// Whether to store counts and make no profiles.
    pub counts_only: bool,
    /// The age at which counts weigh half.
    pub half_life: Option<std::time::Duration>,
}

/// How a build's last export went.
struct Made {
    /// Of the counts that it was made from.
    digest: u64,
    /// The best event's export, without the bytes of its files.
    outcome: Result<Export, String>,
}

/// See the module's description. Its collections hold no more builds than the totals do.
pub struct Profiles {
    pub settings: Settings,
    /// How many times a build has been symbolised.
    pub exports: u64,
    /// What the report says beyond the summary.
    pub details: Details,
    /// The names that an earlier run in this folder gave.
    earlier: Claims,
    builds: Builds,
    made: BTreeMap<BinaryId, Made>,
    /// The builds whose counts may have changed since the last roll that was published.
    touched: BTreeSet<BinaryId>,
    /// The builds that this run has counted anything of, and whether it has made files of each.
    sampled: BTreeMap<BinaryId, bool>,
    /// The events that have counts, which decide the suffixes of file names.
    events: Vec<String>,
}

/// What one roll's profiles are made with.
struct Roll<'a, 'b> {
    tally: &'a Tally,
    claims: &'b mut Claims,
    draft: &'b mut Draft,
    /// The named stacks of each event, which all binaries share.
    folded: BTreeMap<&'a String, Folded<'a>>,
    kept_read: usize,
}

impl Roll<'_, '_> {
    fn has_names(&self, build: &Candidate) -> bool {
        self.claims.get(&build.binary.path).is_some_and(|claim| claim.build == *build.id)
    }
}

impl Profiles {
    pub fn new(settings: Settings, earlier: Claims) -> Self {
        let builds = Builds::new(settings.chosen.clone(), settings.search.clone());
        let (details, made, touched, sampled, events) = Default::default();
        Self { settings, exports: 0, details, earlier, builds, made, touched, sampled, events }
    }

    /// Notes that there are new counts of `modules`.
    pub fn note(&mut self, modules: Vec<Arc<Module>>) {
        for module in modules {
            self.touched.insert(module.id.clone());
            self.sampled.entry(module.id.clone()).or_default();
            self.builds.adopt(module);
        }
    }

    /// Forgets the builds that are not `known`.
    pub fn retain(&mut self, known: impl Fn(&BinaryId) -> bool) {
        self.builds.retain(&known);
        self.details.retain(&known);
        self.made.retain(|id, _| known(id));
        self.touched.retain(&known);
        self.sampled.retain(|id, _| known(id));
    }

    /// Adds to `draft` the files that `tally` changes, and to `claims` their names.
    pub fn make(&mut self, tally: &Tally, claims: &mut Claims, draft: &mut Draft) -> io::Result<()> {
        let series = tally.binaries.values().flat_map(|binary| binary.series.keys());
        let events = Vec::from_iter(BTreeSet::from_iter(series.map(|series| &series.event)));
        if !self.events.iter().eq(events.iter().copied()) {
            self.events = events.into_iter().cloned().collect();
            self.made.clear();
        }
        let candidates = self.candidates(tally);
        let mut roll = Roll { tally, claims, draft, folded: BTreeMap::new(), kept_read: 0 };
        let mut paths = self.by_path(&candidates, roll.claims);
        paths.iter_mut().for_each(|builds| self.keep_contenders(builds, &roll));
        paths.retain(|builds| !builds.is_empty());
        for batch in paths.chunks(SIDE_BY_SIDE) {
            let firsts = Vec::from_iter(batch.iter().map(|builds| builds[0]));
            for (builds, exports) in batch.iter().zip(self.builds.export(&firsts, &self.settings.export)) {
                let mut is_served = self.offer(builds[0], exports, &mut roll)?;
                let mut others = builds[1..].iter();
                while !is_served && let Some(build) = others.next() {
                    let exports = self.builds.export(&[build], &self.settings.export).remove(0);
                    is_served = self.offer(build, exports, &mut roll)?;
                }
            }
        }
        Ok(())
    }

    /// Notes that the files of the last [`Self::make`] were published.
    pub fn published(&mut self) {
        self.rest();
        self.touched.clear();
    }

    /// Notes that they were not.
    pub fn failed(&mut self) {
        self.made.retain(|_, made| made.outcome.is_err());
    }

    /// Frees what is held for builds with no new counts.
    pub fn rest(&mut self) {
        self.builds.rest_all_but(|id| self.touched.contains(id));
    }

    /// Describes each wanted build, the most sampled first, and brings the details up to date.
    pub fn describe(&mut self, tally: &Tally, claims: &Claims) -> Vec<BinarySummary> {
        let in_detail = !self.settings.counts_only;
        if in_detail {
            self.details.name_stacks(tally, &self.builds);
        }
        self.details.detail.binaries.clear();
        let candidates = self.candidates(tally);
        let describe = |build: &Candidate| {
            let mut summary = self.describe_one(build, claims);
            let export = self.made.get(build.id).and_then(|made| made.outcome.as_ref().ok());
            let hottest = export.map_or(&[][..], |export| &export.hottest);
            self.details.describe(build, in_detail.then_some(hottest), &self.builds, &mut summary);
            summary
        };
        candidates.iter().map(describe).collect()
    }

    /// The wanted builds, the most sampled first.
    fn candidates<'a>(&self, tally: &'a Tally) -> Vec<Candidate<'a>> {
        let mut builds: Vec<_> = (tally.binaries.iter())
            .filter(|(id, binary)| binary.samples() > 0 && self.settings.chosen.includes(id, &binary.path))
            .map(|(id, binary)| Candidate { id, binary, choices: choose(binary, &self.settings.events) })
            .filter(|build| !build.choices.is_empty())
            .collect();
        builds.sort_by_key(|build| Reverse(build.binary.samples()));
        builds
    }

    /// The usable builds of each path, in the order of their right to its names. Of two paths with one file
    /// name, the one that had it comes first and so gets it, or else the more sampled.
    fn by_path<'a, 'b>(
        &self,
        candidates: &'a [Candidate<'b>],
        claims: &Claims,
    ) -> Vec<Vec<&'a Candidate<'b>>> {
        let usable = || candidates.iter().filter(|build| build.verdict() > Verdict::Unusable);
        let mut by_path = BTreeMap::<_, Vec<_>>::new();
        usable().for_each(|build| by_path.entry(&build.binary.path).or_default().push(build));
        let mut paths: Vec<_> = usable().filter_map(|build| by_path.remove(&build.binary.path)).collect();
        let had_plain_name =
            |path| self.earlier.get(path).is_some_and(|old| old.name == name_of(path, &Claims::new()));
        paths.sort_by_key(|builds| !had_plain_name(&builds[0].binary.path));
        for builds in &mut paths {
            let holder = claims.get(&builds[0].binary.path).map(|claim| &claim.build);
            order_by_right(builds, holder);
        }
        paths
    }

    /// Keeps those builds of one path whose export could change its files.
    fn keep_contenders(&self, builds: &mut Vec<&Candidate>, roll: &Roll) {
        if let Some(holder) = builds.iter().position(|build| roll.has_names(build)) {
            builds.truncate(holder + 1);
        }
        builds.retain(|build| !self.is_current(build, roll));
    }

    /// Whether exporting `build` again would change nothing.
    fn is_current(&self, build: &Candidate, roll: &Roll) -> bool {
        self.made.get(build.id).is_some_and(|made| {
            (roll.has_names(build) || made.outcome.is_err())
                && (!self.touched.contains(build.id) || made.digest == self.digest(build, roll.tally))
        })
    }

    /// Gives a build its path's file names if `exports` have files, and says whether it did.
    fn offer(&mut self, build: &Candidate, exports: Exports, roll: &mut Roll) -> io::Result<bool> {
        self.exports += 1;
        let (path, is_touched) = (&build.binary.path, self.touched.contains(build.id));
        let mut claim =
            Claim { name: name_of(path, roll.claims), build: build.id.clone(), files: Vec::new() };
        let outcome = match exports.and_then(|exports| self.with_stacks(build, exports, roll)) {
            Ok(exports) => {
                self.write(exports, &mut claim, roll.draft)?.ok_or("it has too few samples".into())
            }
            Err(error) => Err(format!("{error:#}")),
        };
        if is_touched && outcome.is_ok() && roll.kept_read < KEPT_READ {
            roll.kept_read += 1;
        } else {
            self.builds.rest(build.id, is_touched);
        }
        self.made.insert(build.id.clone(), Made { digest: self.digest(build, roll.tally), outcome });
        if claim.files.is_empty() {
            return Ok(false);
        }
        // An older file must not stay beside these, in a format or for an event that this one lacks.
        let earlier = roll.claims.get(path).into_iter().flat_map(|old| &old.files);
        earlier.filter(|file| !claim.files.contains(file)).for_each(|file| roll.draft.remove(file));
        roll.claims.insert(path.clone(), claim);
        self.sampled.entry(build.id.clone()).and_modify(|has_files| *has_files = true);
        Ok(true)
    }

    /// Writes the files of each event, the best one's also under the plain names. Gives back that one's export.
    fn write(
        &self,
        exports: Vec<(&Choice, Export)>,
        claim: &mut Claim,
        draft: &mut Draft,
    ) -> io::Result<Option<Export>> {
        let mut best = None;
        for (choice, mut export) in exports {
            let events = Vec::from_iter(self.events.iter().map(String::as_str));
            let suffixed =
                (events.len() > 1).then(|| format!(".{}", event_suffix(&choice.series.event, &events)));
            // A profile of misses or faults must not pass for one of executions, where those were recorded too.
            let is_suited = |choice: &Choice| suitability(&choice.series.event) > 0;
            let is_wanted = |event: &&str| suitability(event) > 0 && is_listed(event, &self.settings.events);
            let is_plain = best.is_none() && (is_suited(choice) || !events.iter().any(is_wanted));
            for suffix in is_plain.then(String::new).into_iter().chain(suffixed) {
                for (format, bytes) in &export.files {
                    let name = format!("{}.{}{suffix}", claim.name, format.extension());
                    // After a resume the same counts mostly give the same file.
                    if self.sampled.contains_key(&claim.build) || !draft.is_published(&name, bytes) {
                        draft.add(&name, bytes)?;
                    }
                    claim.files.push(name);
                }
            }
            export.files.iter_mut().for_each(|(_, bytes)| *bytes = Vec::new());
            best.get_or_insert(export);
        }
        Ok(best)
    }

    /// Adds folded stacks to `exports` if those are wanted. They span binaries, so no export can make them alone.
    fn with_stacks<'a>(
        &mut self,
        build: &Candidate,
        mut exports: Vec<(&'a Choice<'a>, Export)>,
        roll: &mut Roll,
    ) -> Exports<'a> {
        if !self.settings.export.formats.contains(&Format::Folded) {
            return Ok(exports);
        }
        for (rank, (choice, export)) in exports.iter_mut().enumerate() {
            match self.fold(build, &choice.series.event, roll).filter(|text| !text.is_empty()) {
                Some(text) => export.files.push((Format::Folded, text.into())),
                None => export
                    .advice
                    .push("there are no call stacks to fold; record with --call-graph dwarf or fp".into()),
            }
            anyhow::ensure!(rank > 0 || !export.files.is_empty(), export.advice.join("; "));
        }
        Ok(exports)
    }

    fn fold(&mut self, build: &Candidate, event: &str, roll: &mut Roll) -> Option<String> {
        let tally = roll.tally;
        let (event, tree) = tally.trees.get_key_value(event)?;
        let name = |id: &BinaryId, offsets: &[_]| {
            self.builds.name_frames(id, tally.binaries.get(id).map(Arc::as_ref), offsets)
        };
        let timed = build.binary.series.iter().find(|(series, _)| series.event == *event);
        let unit = timed.map_or(1.0, |(_, counts)| counts.unit());
        Some(roll.folded.entry(event).or_insert_with(|| Folded::new(tree, name)).text(build.id, unit))
    }

    /// Tells counts that have changed from those last exported, whatever the order of their tables.
    fn digest(&self, build: &Candidate, tally: &Tally) -> u64 {
        let stacks =
            if self.settings.export.formats.contains(&Format::Folded) { tally.stacks.total } else { 0 };
        let weights = build.binary.series.values().flat_map(|counts| counts.weights());
        let mixed = weights.map(|weight| weight.total().to_bits()).map(|bits| bits ^ bits >> 29);
        mixed.fold(stacks ^ build.binary.samples().rotate_left(32), u64::wrapping_add)
    }

    fn describe_one(&self, build: &Candidate, claims: &Claims) -> BinarySummary {
        let mut summary = describe(build);
        let claim = claims.get(&build.binary.path);
        let own = claim.filter(|claim| claim.build == *build.id);
        if let Some(claim) = own {
            (summary.name, summary.files) = (claim.name.clone(), claim.files.clone());
        }
        let outcome = self.made.get(build.id).map(|made| &made.outcome);
        let fault = outcome.and_then(|outcome| outcome.as_ref().err()).or(self.builds.fault(build.id));
        let has_new_files = self.sampled.get(build.id).copied();
        match (fault, outcome) {
            // Its counts are all that is wanted, or its files have all of them.
            (Some(_), _) if self.settings.counts_only || own.is_some() && has_new_files.is_none() => {}
            (Some(cause), _) if own.is_some() && has_new_files == Some(true) => {
                summary.advice.push(format!("its files lack the newest samples: {cause}"));
            }
            (Some(cause), _) => (summary.verdict, summary.advice) = (Verdict::Unusable, vec![cause.clone()]),
            (_, Some(Ok(export))) if own.is_some() => {
                summary.advice.extend(export.advice.iter().cloned());
                (summary.compiler, summary.branch_records) = (export.compiler, export.dropped);
                summary.formats = export.files.iter().map(|&(format, _)| format).collect();
            }
            _ if own.is_none() && claim.is_some() && summary.verdict > Verdict::Unusable => summary
                .advice
                .push(
                "its files are those of another build at this path, which is newer or has a better profile"
                    .into(),
            ),
            _ => {}
        }
        summary
    }
}

fn describe(Candidate { id, binary, choices }: &Candidate) -> BinarySummary {
    let best = &choices[0];
    BinarySummary {
        name: binary.path.file_name().unwrap_or_default().to_string_lossy().into(),
        path: binary.path.to_string_lossy().into(),
        build_id: id.build_id().map(ToString::to_string),
        samples: binary.samples(),
        hugepage_samples: binary.hugepage_samples,
        event: best.series.event.clone(),
        method: best.series.method,
        verdict: best.assessment.verdict,
        settled_percent: best.assessment.settled_percent,
        advice: best.assessment.advice.clone(),
        residency: None,
        compiler: None,
        branch_records: Default::default(),
        files: Vec::new(),
        formats: Vec::new(),
    }
}
