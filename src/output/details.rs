//! Keeps what `report.json` is made from, and works out again only the parts that a roll has changed.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::builds::Builds;
use super::choice::Candidate;
use super::summary::BinarySummary;
use crate::binary::identity::BinaryId;
use crate::detail::flame::Flame;
use crate::detail::text::{Sizes, Text};
use crate::detail::trend::Trend;
use crate::detail::{BinaryDetail, Detail};
use crate::format::folded::nameless_frame;
use crate::perf::names::suitability;
use crate::process::residency::Reading;
use crate::profile::hottest::HotFunction;
use crate::tally::Tally;
use crate::verdict::Verdict;

/// The most binaries that have detail, and the most whose functions are named in stacks.
const MAX_BINARIES: usize = 32;

/// See the module's description. It holds no more builds than the totals do.
#[derive(Default)]
pub struct Details {
    /// That of the roll in hand.
    pub detail: Detail,
    builds: BTreeMap<BinaryId, Known>,
    /// The number of stacks that the flame graph shows.
    stacks: u64,
}

#[derive(Default)]
struct Known {
    /// The newest, which outlives its process.
    reading: Option<Reading>,
    trend: Trend,
    /// The samples that the rest shows, and whether in detail. Cleared by another reading.
    shown: Option<(u64, bool)>,
    residency: Option<Sizes>,
    detail: Option<Arc<BinaryDetail>>,
}

impl Details {
    /// Takes in new readings of residency.
    pub fn absorb(&mut self, readings: BTreeMap<BinaryId, Reading>) {
        for (id, reading) in readings {
            let known = self.builds.entry(id).or_default();
            if known.reading.as_ref() != Some(&reading) {
                (known.reading, known.shown) = (Some(reading), None);
            }
        }
    }

    /// Forgets the builds that are not `known`.
    pub fn retain(&mut self, known: impl Fn(&BinaryId) -> bool) {
        self.builds.retain(|id, _| known(id));
    }

    /// Gives `summary` its residency. Unless `hottest` is absent, as when only counts are stored, it also adds
    /// the build to [`Self::detail`]. Call it for the most sampled first.
    pub fn describe(
        &mut self,
        build: &Candidate,
        hottest: Option<&[HotFunction]>,
        builds: &Builds,
        summary: &mut BinarySummary,
    ) {
        let hottest = hottest
            .filter(|_| build.verdict() > Verdict::Unusable && self.detail.binaries.len() < MAX_BINARIES);
        let known = self.builds.entry(build.id.clone()).or_default();
        let wanted = Some((summary.samples, hottest.is_some()));
        if known.shown != wanted
            || known.detail.as_ref().is_some_and(|detail| Some(&*detail.hottest) != hottest)
        {
            let module =
                (hottest.is_some() || known.reading.is_some()).then(|| builds.module(build.id, build.binary));
            let text = module.and_then(|module| {
                let symbols = hottest.and_then(|_| builds.symbols(&module));
                let elf = &module.file.as_ref().ok()?.elf;
                Some(Text::new(build.binary, elf, known.reading.as_ref(), symbols.as_deref()))
            });
            known.shown = wanted;
            known.residency = text.as_ref().and_then(|text| text.pid.map(|_| text.sizes)).or(known.residency);
            known.detail = text.zip(hottest).map(|(text, hottest)| {
                let best = &build.choices[0];
                known.trend.note(best.counts, best.series.method, best.assessment.settled_percent);
                let (path, build_id) = (summary.path.clone(), summary.build_id.clone());
                let (hottest, rolls) = (hottest.to_vec(), known.trend.rolls.clone());
                Arc::new(BinaryDetail { path, build_id, hottest, rolls, text })
            });
        }
        summary.residency = known.residency;
        self.detail.binaries.extend(known.detail.clone());
    }

    /// Brings the flame graph up to date. Symbols name its frames, which costs far less than debug information.
    pub fn name_stacks(&mut self, tally: &Tally, builds: &Builds) {
        let best = tally.trees.iter().max_by_key(|(event, tree)| (suitability(event), tree.entries()));
        let Some((event, tree)) = best.filter(|_| self.stacks != tally.stacks.total) else { return };
        let mut binaries: Vec<_> =
            tree.binaries().iter().filter_map(|id| tally.binaries.get_key_value(id)).collect();
        binaries.sort_by_key(|&(id, binary)| (Reverse(binary.samples()), id));
        let tables = binaries.into_iter().take(MAX_BINARIES).filter_map(|(id, binary)| {
            let module = builds.module(id, binary);
            Some((id, (builds.symbols(&module)?, module.file.clone().ok()?)))
        });
        let tables: BTreeMap<_, _> = tables.collect();
        let flame = Flame::new(event, tree, |id, offset| {
            let symbol =
                tables.get(id).and_then(|(symbols, file)| symbols.containing(file.elf.link_address(offset)?));
            symbol
                .map(|symbol| symbol.name.clone())
                .or_else(|| Some(nameless_frame(&tally.binaries.get(id)?.path).into()))
        });
        (self.stacks, self.detail.flame) = (tally.stacks.total, Some(flame));
    }
}
