//! Keeps the totals, and at each roll publishes the profiles that have changed, then the summary.
//!
//! A roll that fails keeps the totals and the earlier files. One binary's trouble never stops another's files.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::anyhow;

use super::build::{Build, Choice, choose};
use super::folder::Folder;
use super::names::{Names, event_suffix};
use super::summary::{self, BinarySummary, Summary};
use crate::binary::identity::BinaryId;
use crate::binary::search::Search;
use crate::binary::{Binary, Module};
use crate::export::Options;
use crate::format::Format;
use crate::format::folded::Folded;
use crate::ingest::Snapshot;
use crate::perf::names::is_listed;
use crate::source::feed::Report;
use crate::tally::{BinaryTally, Tally};
use crate::verdict::Verdict;

/// A build gives way to an older one that has gone on running for this long after it, in nanoseconds.
const ROLLBACK: u64 = 60_000_000_000;

/// What to publish.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The only binaries to profile; if none, all.
    pub binaries: Vec<Arc<Binary>>,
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

/// See the module's description.
pub struct Publisher {
    settings: Settings,
    folder: Folder,
    totals: Tally,
    builds: BTreeMap<BinaryId, Build>,
    names: Names,
}

impl Publisher {
    /// A publisher with no counts yet.
    pub fn new(settings: Settings, folder: Folder) -> Self {
        Self { settings, folder, totals: Tally::default(), builds: BTreeMap::new(), names: Names::default() }
    }

    /// Adds a snapshot's final counts to the totals, and gives back its preview.
    pub fn absorb(&mut self, snapshot: Snapshot) -> Tally {
        self.totals.add(&snapshot.news, 1.0);
        snapshot.modules.into_iter().for_each(|module| self.adopt(module));
        snapshot.preview
    }

    fn adopt(&mut self, module: Arc<Module>) {
        if self.builds.get(&module.id).is_none_or(|known| known.module.file.is_err() && module.file.is_ok()) {
            self.builds.insert(module.id.clone(), Build::new(module));
        }
    }

    /// Publishes the totals together with `preview`. The summary's `error` says why a roll gave no usable
    /// profile. If `is_conversion`, so that no later roll can do better, too many unmapped samples are an error.
    pub fn roll(&mut self, preview: &Tally, report: Report, is_conversion: bool) -> Summary {
        let mut tally = self.totals.clone();
        tally.add(preview, 1.0);
        let mut summary = Summary {
            finished: report.is_last,
            traces: report.traces,
            warnings: report.warnings,
            error: report.error,
            ..Summary::of(&tally)
        };
        if summary.mapped_percent < self.settings.min_mapped {
            let cause = why_unmapped(&tally, self.settings.min_mapped);
            if is_conversion {
                summary.error.get_or_insert(cause);
            } else {
                summary.warnings.push(cause)
            }
        }
        let mut files = Vec::new();
        summary.binaries = self.profile_all(&tally, summary.error.is_none().then_some(&mut files));
        if let Some(Err(error)) = (!files.is_empty()).then(|| self.folder.publish_roll(&files)) {
            self.builds.values_mut().for_each(Build::forget_exports);
            summary
                .binaries
                .iter_mut()
                .for_each(|binary| (binary.files, binary.formats) = Default::default());
            summary.error = Some(format!("{error:#}"));
        }
        if summary.error.is_none() && summary.published().next().is_none() {
            summary.error = Some(self.why_nothing(&summary));
        }
        let json = serde_json::to_string_pretty(&summary).map_err(|error| anyhow!(error));
        if let Err(error) = json.and_then(|json| self.folder.publish(summary::FILE, (json + "\n").into())) {
            summary.error = Some(format!("{error:#}"));
        }
        summary
    }

    /// Describes each wanted build, the most sampled first, and adds the files that have changed to `files`.
    fn profile_all(
        &mut self,
        tally: &Tally,
        mut files: Option<&mut Vec<(String, Vec<u8>)>>,
    ) -> Vec<BinarySummary> {
        let wanted = tally
            .binaries
            .iter()
            .filter(|(id, binary)| binary.samples() > 0 && self.is_wanted(id, &binary.path));
        let mut wanted: Vec<_> =
            wanted.map(|(id, binary)| (id, binary.as_ref(), choose(binary, &self.settings.events))).collect();
        wanted.retain(|(.., choices)| !choices.is_empty());
        wanted.sort_by_key(|(_, binary, _)| Reverse(binary.samples()));
        let events: BTreeSet<_> = tally
            .binaries
            .values()
            .flat_map(|binary| binary.series.keys())
            .map(|series| series.event.as_str())
            .collect();
        let events = Vec::from_iter(events);
        let paths: BTreeSet<_> = wanted.iter().map(|(_, binary, _)| binary.path.as_path()).collect();
        self.names.retain(|path| paths.contains(path));
        let readable = |id| self.builds.get(id).is_some_and(|build| build.module.file.is_ok());
        let owners = owners(
            wanted
                .iter()
                .filter(|(id, ..)| readable(*id))
                .map(|(id, binary, choices)| (*id, *binary, choices[0].assessment.verdict)),
        );

        let mut folded = BTreeMap::new();
        let describe = |(id, binary, choices): (&BinaryId, &BinaryTally, Vec<Choice>)| {
            let mut summary = describe(id, binary, &choices[0]);
            let Some(build) = self.builds.get_mut(id) else { return summary };
            if let Err(cause) = &build.module.file {
                (summary.verdict, summary.advice) = (Verdict::Unusable, vec![cause.clone()]);
            } else if let Some(files) =
                files.as_mut().filter(|_| owners.get(binary.path.as_path()) == Some(&id))
            {
                let mut writing =
                    Writing { tally, events: &events, folded: &mut folded, files, summary: &mut summary };
                let usable = choices.iter().filter(|choice| choice.assessment.verdict > Verdict::Unusable);
                usable
                    .enumerate()
                    .for_each(|(rank, choice)| self.profile(id, choice, rank == 0, &mut writing));
            } else {
                build.forget_exports();
                build.rest();
                if files.is_some() && summary.verdict > Verdict::Unusable {
                    summary.advice.push("its files are those of another build at this path, which is newer or has a better profile".into());
                }
            }
            summary
        };
        wanted.into_iter().map(describe).collect()
    }

    /// Makes the files of one event of one build. The best event's also go under the plain names.
    fn profile<'a>(&mut self, id: &BinaryId, choice: &Choice, is_best: bool, writing: &mut Writing<'a, '_>) {
        let Settings { export: options, search, .. } = &self.settings;
        let event = &choice.series.event;
        let Some(build) = self.builds.get_mut(id) else { return };
        let changed = build.refresh(choice, options, search);
        let tree =
            writing.tally.trees.get_key_value(event).filter(|_| options.formats.contains(&Format::Folded));
        let stacks = tree.filter(|_| changed).map(|(event, tree)| {
            let name = |id: &BinaryId, offsets: &[_]| {
                self.builds.get_mut(id).map(|build| build.name_frames(offsets, search)).unwrap_or_default()
            };
            let timed = writing.tally.binaries[id].series.iter().filter(|(series, _)| series.event == *event);
            let unit = timed.map(|(_, counts)| counts.unit()).next().unwrap_or(1.0);
            writing.folded.entry(event).or_insert_with(|| Folded::new(tree, name)).text(id, unit, false)
        });
        let summary = &mut *writing.summary;
        let export = match self.builds.get_mut(id).and_then(|build| build.export(event)) {
            Some(Ok(export)) => export,
            Some(Err(cause)) if is_best => {
                return (summary.verdict, summary.advice) = (Verdict::Unusable, vec![cause.clone()]);
            }
            _ => return,
        };
        export.files.extend(stacks.filter(|text| !text.is_empty()).map(|text| (Format::Folded, text.into())));
        if is_best {
            summary.advice.extend(export.advice.iter().cloned());
            (summary.compiler, summary.branch_records) = (export.compiler, export.dropped);
            summary.formats = export.files.iter().map(|&(format, _)| format).collect();
            if options.formats.contains(&Format::Folded) && !summary.formats.contains(&Format::Folded) {
                summary
                    .advice
                    .push("there are no call stacks to fold; record with --call-graph dwarf or fp".into());
            }
        }
        if export.files.is_empty() {
            return;
        }
        summary.name = self.names.of(&writing.tally.binaries[id].path);
        let suffixed =
            (writing.events.len() > 1).then(|| format!(".{}", event_suffix(event, writing.events)));
        for suffix in is_best.then(String::new).into_iter().chain(suffixed) {
            for (format, bytes) in &export.files {
                let name = format!("{}.{}{suffix}", summary.name, format.extension());
                writing.files.extend(changed.then(|| (name.clone(), bytes.clone())));
                summary.files.push(name);
            }
        }
        export.files.iter_mut().for_each(|(_, bytes)| *bytes = Vec::new());
    }

    /// A namesake of a chosen binary is listed too, since it is why that binary has no samples.
    fn is_wanted(&self, id: &BinaryId, path: &Path) -> bool {
        let chosen = &self.settings.binaries;
        chosen.is_empty()
            || chosen.iter().any(|binary| binary.id == *id || binary.path.file_name() == path.file_name())
    }

    fn why_nothing(&self, summary: &Summary) -> String {
        let causes = summary.binaries.iter().take(3).map(|binary| {
            format!("\n  {} ({} samples): {}", binary.path, binary.samples, binary.advice.join("; "))
        });
        let cause = if !summary.binaries.is_empty() {
            causes.collect()
        } else if summary.samples == 0 {
            " there are no samples. The program must be busy in user mode while it is recorded; record for longer, under load".into()
        } else if !summary.events.iter().any(|event| is_listed(&event.name, &self.settings.events)) {
            let names: Vec<_> = summary.events.iter().map(|event| event.name.as_str()).collect();
            format!(" the recording has none of the events of -e. It has {}", names.join(", "))
        } else if !self.settings.binaries.is_empty() {
            " no sample lies in a --binary. Give the build that ran, under its recorded name if the recording has no build ids".into()
        } else {
            " all samples lie in the kernel, in JIT code or in no known mapping. Record a compiled program while it is busy".into()
        };
        format!("{}{cause}", summary::NO_PROFILE)
    }
}

/// What the making of one build's files works with.
struct Writing<'a, 'b> {
    tally: &'a Tally,
    /// All events that have counts.
    events: &'a [&'a str],
    /// The named stacks of each event, which all binaries share.
    folded: &'b mut BTreeMap<&'a String, Folded<'a>>,
    files: &'b mut Vec<(String, Vec<u8>)>,
    summary: &'b mut BinarySummary,
}

fn describe(id: &BinaryId, binary: &BinaryTally, best: &Choice) -> BinarySummary {
    BinarySummary {
        name: binary.path.file_name().unwrap_or_default().to_string_lossy().into(),
        path: binary.path.to_string_lossy().into(),
        build_id: id.build_id().map(ToString::to_string),
        samples: binary.samples(),
        hugepage_samples: binary.hugepage_samples,
        event: best.series.event.clone(),
        method: best.series.method,
        verdict: best.assessment.verdict,
        advice: best.assessment.advice.clone(),
        compiler: None,
        branch_records: Default::default(),
        files: Vec::new(),
        formats: Vec::new(),
    }
}

/// For each path, the build whose files are published: the newest of those with the best verdict.
fn owners<'a>(
    builds: impl Iterator<Item = (&'a BinaryId, &'a BinaryTally, Verdict)>,
) -> BTreeMap<&'a Path, &'a BinaryId> {
    let mut by_path = BTreeMap::<_, Vec<_>>::new();
    for build in builds.filter(|&(.., verdict)| verdict > Verdict::Unusable) {
        by_path.entry(build.1.path.as_path()).or_default().push(build);
    }
    let owner = |(path, builds): (_, Vec<(&'a BinaryId, &BinaryTally, Verdict)>)| {
        let latest = builds.iter().map(|(_, binary, _)| binary.last_seen).max()?;
        let rank = |&(_, binary, verdict): &(_, &BinaryTally, _)| {
            (verdict, latest - binary.last_seen < ROLLBACK, binary.first_seen)
        };
        Some((path, builds.into_iter().max_by_key(rank)?.0))
    };
    by_path.into_iter().filter_map(owner).collect()
}

fn why_unmapped(tally: &Tally, least: f64) -> String {
    let cause = if tally.lost > 0 {
        "Records were lost, mappings among them: record at a lower rate, or give perf larger buffers with -m"
    } else if tally.records.mmap == 0 {
        "The recording has no mmap records: do not give perf --no-mmap or --synth=no"
    } else {
        "Some mappings were not recorded: perf may have timed out reading them (raise --proc-map-timeout), or the program moved its code with mremap"
    };
    format!(
        "only {:.1}% of samples lie in a known mapping, and --min-mapped is {least}. {cause}",
        tally.mapped_percent()
    )
}
