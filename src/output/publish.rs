//! Keeps the totals, and at each roll publishes them with the profiles that have changed.
//!
//! A roll that fails changes nothing but the summary: the totals and the earlier files stay, and the next
//! roll tries again.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use bytesize::ByteSize;

use super::explain::{why_nothing, why_unmapped};
use super::folder::{Draft, Folder};
use super::metrics::{self, Activity};
use super::names;
use super::profiles::Profiles;
pub use super::profiles::Settings;
use super::summary::{self, Summary};
use crate::aging::{self, Bounds};
use crate::detail;
use crate::ingest::Snapshot;
use crate::message::wording;
use crate::source::feed::Report;
use crate::state::{self, Claims};
use crate::tally::Tally;
use crate::verdict::{LEAST_SAMPLES, Verdict};

/// See the module's description.
pub struct Publisher {
    /// Whether files are being added to the folder's own counts. If that gives no profile it will be done
    /// again, so nothing is stored.
    pub adds_to_own: bool,
    folder: Folder,
    profiles: Profiles,
    bounds: Bounds,
    totals: Tally,
    /// The files that are in place.
    claims: Claims,
    /// The samples in the stored counts, if those are this run's.
    stored: Option<u64>,
    /// Whether anything has been counted since they were stored.
    has_news: bool,
    /// The samples that the profiles are up to date with.
    profiled: Option<u64>,
    /// What a resume had to say.
    warning: Option<String>,
    /// The few kinds of warning that have been said.
    warned: BTreeSet<String>,
    rolls: u64,
    failed_rolls: u64,
}

impl Publisher {
    /// A publisher that starts from zero, or if it is to `resume`, from the counts in `folder`.
    pub fn new(settings: Settings, mut folder: Folder, bounds: Bounds, resume: bool) -> anyhow::Result<Self> {
        let (state, warning) =
            if resume { folder.resume()? } else { folder.keep_earlier_counts().map(|()| (None, None))? };
        warning.iter().for_each(|warning| log::warn!("{warning}"));
        let stored = state.as_ref().map(|state| state.tally.samples);
        let state::State { tally: totals, mut claims } = state.unwrap_or_default();
        let earlier = match stored {
            Some(_) => claims.clone(),
            None => state::read(folder.path(), &mut Vec::new(), |stored| stored.claims()).unwrap_or_default(),
        };
        let mut taken = BTreeSet::new();
        claims.retain(|_, claim| names::is_ours(claim) && taken.insert(claim.name.clone()));
        let profiles = Profiles::new(settings, earlier);
        let (has_news, profiled, rolls, failed_rolls) = Default::default();
        Ok(Self {
            adds_to_own: false,
            folder,
            profiles,
            bounds,
            totals,
            claims,
            stored,
            has_news,
            profiled,
            warning,
            warned: BTreeSet::new(),
            rolls,
            failed_rolls,
        })
    }

    /// Whether `path` is the output folder, or its file of counts.
    pub fn owns(&self, path: &Path) -> bool {
        let (Ok(path), Ok(own)) = (path.canonicalize(), self.folder.path().canonicalize()) else {
            return false;
        };
        path == own || path == own.join(state::FILE)
    }

    /// Adds a snapshot's final counts to the totals, and gives back its preview.
    pub fn absorb(&mut self, snapshot: Snapshot) -> Tally {
        let Snapshot { mut news, preview, modules, residency } = snapshot;
        if let Some(half_life) = self.profiles.settings.half_life {
            // Fading compares the two.
            self.totals.convert_to(&news.units);
            news.convert_to(&self.totals.units);
            aging::fade(&mut self.totals, &news, half_life);
        }
        self.has_news |= news.samples > 0 || news.lost > 0 || !news.binaries.is_empty();
        self.totals.add(&news, 1.0);
        drop(news);
        self.profiles.note(modules);
        self.profiles.details.absorb(residency);
        let with_files: BTreeSet<_> = self.claims.values().map(|claim| &claim.build).collect();
        self.bounds.enforce(&mut self.totals, |id| with_files.contains(id));
        let in_stacks: BTreeSet<_> = self.totals.trees.values().flat_map(|tree| tree.binaries()).collect();
        self.profiles.retain(|id| {
            self.totals.binaries.contains_key(id)
                || preview.binaries.contains_key(id)
                || in_stacks.contains(id)
        });
        preview
    }

    /// Publishes the totals together with `preview`. The summary's `error` says why a roll gave no usable
    /// profile. If `is_conversion`, so that no later roll can do better, too many unmapped samples are an error.
    pub fn roll(&mut self, preview: &Tally, report: Report, is_conversion: bool) -> Summary {
        let mut tally = self.totals.clone();
        tally.add(preview, 1.0);
        let mut summary = Summary {
            finished: report.is_last,
            traces: report.traces,
            warnings: self.warning.iter().cloned().chain(report.warnings).collect(),
            error: report.error,
            ..Summary::of(&tally)
        };
        let least_mapped = self.profiles.settings.min_mapped;
        if summary.mapped_percent < least_mapped {
            let cause = why_unmapped(&tally, least_mapped);
            if is_conversion {
                summary.error.get_or_insert(cause);
            } else {
                self.warn(&mut summary, cause);
            }
        }
        self.rolls += 1;
        // A conversion that has failed will be made again, and must not then count twice.
        let may_store = tally.samples > 0 && !(is_conversion && summary.error.is_some());
        self.publish(&tally, summary.clone(), may_store).unwrap_or_else(|error| {
            self.failed_rolls += 1;
            self.profiles.failed();
            self.profiled = None;
            summary.error = Some(format!("{:#}", self.folder.explain(error)));
            summary.binaries = self.profiles.describe(&tally, &self.claims);
            // If this fails too, the summary that stays in place lists the same files.
            let _ = self.folder.draft().and_then(|mut draft| {
                self.add_reports(&summary, &mut draft)?;
                self.folder.commit(draft, None)
            });
            summary
        })
    }

    fn publish(&mut self, tally: &Tally, mut summary: Summary, may_store: bool) -> io::Result<Summary> {
        let mut draft = self.folder.draft()?;
        self.forget_missing_files(&draft);
        let mut claims = self.claims.clone();
        // Stacks and previews settle after their samples are counted. That alone is news only at the end.
        let has_settled = summary.finished && self.has_news;
        let makes_profiles = summary.error.is_none() && (self.profiled != Some(tally.samples) || has_settled);
        if makes_profiles {
            release_names(tally, &mut claims, &mut draft);
            if !self.profiles.settings.counts_only {
                self.profiles.make(tally, &mut claims, &mut draft)?;
            }
        }
        let is_new =
            self.stored != Some(tally.samples) || has_settled || !draft.is_empty() || claims != self.claims;
        summary.binaries = self.profiles.describe(tally, &claims);
        let has_enough = summary.binaries.iter().any(|binary| binary.samples >= LEAST_SAMPLES);
        let will_be_repeated = self.adds_to_own && has_enough && !self.has_result(&summary);
        let stores = may_store && is_new && !will_be_repeated;
        let files = claims.values().flat_map(|claim| claim.files.iter().map(String::as_str));
        let mut roll: Vec<_> = files.chain([state::FILE, detail::FILE]).collect();
        if stores {
            draft.add(state::FILE, &state::encode(tally, &claims).map_err(io::Error::other)?)?;
        }
        summary.counts_stored = stores || self.stored == Some(tally.samples);
        let detail = serde_json::to_vec(&self.profiles.details.detail)?;
        if !draft.is_published(detail::FILE, &detail) {
            draft.add(detail::FILE, &detail)?;
        }
        let size = roll.iter().filter_map(|name| draft.metadata(name)).map(|file| file.len()).sum();
        if size > self.folder.quota() {
            self.warn(
                &mut summary,
                format!("the current files alone take {}, which is over --quota", ByteSize(size)),
            );
        }
        if summary.error.is_none() && !self.has_result(&summary) {
            summary.error = Some(why_nothing(&summary, &self.profiles.settings));
        }
        self.add_reports(&summary, &mut draft)?;
        roll.push(summary::FILE);
        self.folder.commit(draft, stores.then_some(&roll))?;

        if stores {
            (self.stored, self.has_news) = (Some(tally.samples), false);
        }
        if makes_profiles {
            self.profiled = Some(tally.samples);
            self.profiles.published();
        } else {
            self.profiles.rest();
        }
        self.claims = claims;
        Ok(summary)
    }

    /// Adds a warning to the summary, and says it the first time.
    fn warn(&mut self, summary: &mut Summary, warning: String) {
        if self.warned.insert(wording(&warning)) {
            log::warn!("{warning}");
        }
        summary.warnings.push(warning);
    }

    fn has_result(&self, summary: &Summary) -> bool {
        match self.profiles.settings.counts_only {
            true => !summary.binaries.is_empty(),
            false => summary.published().any(|binary| binary.verdict > Verdict::Unusable),
        }
    }

    /// Has what somebody else has removed written again.
    fn forget_missing_files(&mut self, draft: &Draft) {
        let before = self.claims.len();
        self.claims.retain(|_, claim| {
            claim.files.iter().all(|file| draft.metadata(file).is_some_and(|file| file.is_file()))
        });
        self.profiled.take_if(|_| self.claims.len() < before);
        self.stored.take_if(|_| draft.metadata(state::FILE).is_none());
    }

    /// The summary goes last, so that whoever sees it finds all that it lists.
    fn add_reports(&self, summary: &Summary, draft: &mut Draft) -> io::Result<()> {
        let activity =
            Activity { rolls: self.rolls, failed_rolls: self.failed_rolls, exports: self.profiles.exports };
        let written = |name: &str| draft.metadata(name)?.modified().ok();
        let metrics = metrics::render(self.folder.path(), summary, &activity, written);
        draft.add(metrics::FILE, metrics.as_bytes())?;
        draft.add(summary::FILE, (serde_json::to_string_pretty(summary)? + "\n").as_bytes())
    }
}

/// Frees the names of builds that have been retired, and removes their files. A build that is now known
/// by another path gets new names, and its files stay.
fn release_names(tally: &Tally, claims: &mut Claims, draft: &mut Draft) {
    claims.retain(|path, claim| {
        let binary = tally.binaries.get(&claim.build);
        claim.files.iter().filter(|_| binary.is_none()).for_each(|file| draft.remove(file));
        binary.is_some_and(|binary| binary.path == *path)
    });
}
