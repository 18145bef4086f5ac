//! From a tally to the bytes of its file.

use anyhow::ensure;
use foldhash::HashMap;

use super::manifest::{AnyPath, BinaryEntry, ClaimEntry, Id, Manifest, SeriesEntry, TreeEntry};
use super::{CHECKED_FROM, Claims, HEADER, MAGIC, MAX_BYTES, MAX_MANIFEST, VERSION};
use crate::address::FileOffset;
use crate::binary::identity::BinaryId;
use crate::counts::{Context, Counts, Run, Weight};
use crate::stack::tree::CallTree;
use crate::tally::{Series, Tally};

/// The file that holds `tally` and `claims`.
pub fn encode(tally: &Tally, claims: &Claims) -> anyhow::Result<Vec<u8>> {
    let manifest = serde_json::to_vec(&manifest(tally, claims))?;
    let length = u32::try_from(manifest.len())?;
    let mut out =
        Tables([&MAGIC[..], &VERSION.to_le_bytes(), &[0; 4], &length.to_le_bytes(), &manifest].concat());
    debug_assert_eq!(out.0.len(), HEADER + manifest.len());
    tally.binaries.values().flat_map(|binary| binary.series.values()).for_each(|counts| out.counts(counts));
    tally.trees.values().for_each(|tree| out.tree(tree));
    let mut bytes = out.0;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES && manifest.len() <= MAX_MANIFEST,
        "the counts are too large to store; profile fewer binaries at once"
    );
    let checksum = crc32fast::hash(&bytes[CHECKED_FROM..]);
    bytes[CHECKED_FROM - 4..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
    Ok(bytes)
}

fn manifest(tally: &Tally, claims: &Claims) -> Manifest {
    let series = |(series, counts): (&Series, &Counts)| SeriesEntry {
        event: series.event.clone(),
        method: series.method,
        samples: counts.samples,
        traced_time: counts.traced_time,
        hits: counts.hits.len(),
        runs: counts.runs.len(),
        calls: counts.calls.len(),
        contexts: contexts(counts).count(),
    };
    let binaries = tally.binaries.iter().map(|(id, binary)| BinaryEntry {
        id: Id(id.clone()),
        path: AnyPath(binary.path.clone()),
        paths: binary.paths.iter().map(|(path, &samples)| (AnyPath(path.clone()), samples)).collect(),
        hugepage_samples: binary.hugepage_samples,
        first_seen: binary.first_seen,
        last_seen: binary.last_seen,
        series: binary.series.iter().map(series).collect(),
    });
    let trees = tally.trees.iter().map(|(event, tree)| TreeEntry {
        event: event.clone(),
        binaries: sorted_binaries(tree).into_iter().cloned().map(Id).collect(),
        frames: tree.entries(),
    });
    let published = claims.iter().map(|(path, claim)| ClaimEntry {
        path: AnyPath(path.clone()),
        name: claim.name.clone(),
        id: Id(claim.build.clone()),
        files: claim.files.clone(),
    });
    Manifest {
        samples: tally.samples,
        lost: tally.lost,
        dropped: tally.dropped.clone(),
        dropped_branches: tally.dropped_branches.clone(),
        records: tally.records.clone(),
        stacks: tally.stacks.clone(),
        shed: tally.shed.clone(),
        events: tally.events.clone(),
        units: tally.units.clone(),
        binaries: binaries.collect(),
        trees: trees.collect(),
        published: published.collect(),
    }
}

fn contexts(counts: &Counts) -> impl Iterator<Item = (&Context, &HashMap<Run, Weight>)> {
    counts.contexts.iter().filter(|(_, runs)| !runs.is_empty())
}

fn sorted_binaries(tree: &CallTree) -> Vec<&BinaryId> {
    let mut binaries = Vec::from_iter(tree.binaries());
    binaries.sort_unstable();
    binaries
}

struct Tables(Vec<u8>);

impl Tables {
    fn counts(&mut self, counts: &Counts) {
        let run = |run: &Run| [run.from.0, run.to.0, run.end.0];
        self.row([], counts.weight);
        self.table(&counts.hits, |offset| [offset.0]);
        self.table(&counts.runs, run);
        self.table(&counts.calls, |call| [call.site.0, call.callee.0]);
        let mut contexts = Vec::from_iter(contexts(counts));
        contexts.sort_unstable_by_key(|&(context, _)| context);
        for (context, runs) in contexts {
            self.words([context.len() as u32, runs.len() as u32]);
            self.words(context.iter().map(|offset| offset.0));
            self.table(runs, run);
        }
    }

    fn tree(&mut self, tree: &CallTree) {
        let binaries = sorted_binaries(tree);
        for (depth, frame, weight) in tree.frames() {
            let index = frame.place.and_then(|(id, _)| binaries.binary_search(&id).ok());
            let offset = frame.place.map_or(FileOffset::OUTSIDE, |(_, offset)| offset);
            self.row(
                [depth as u32, index.map_or(u32::MAX, |at| at as u32), offset.0, frame.mark as u32],
                weight,
            );
        }
    }

    fn table<K, const N: usize>(&mut self, table: &HashMap<K, Weight>, key: impl Fn(&K) -> [u32; N]) {
        let mut rows: Vec<_> = table.iter().map(|(one, weight)| (key(one), weight)).collect();
        rows.sort_unstable_by_key(|&(key, _)| key);
        self.0.reserve(rows.len() * (4 * N + size_of::<Weight>()));
        rows.into_iter().for_each(|(key, &weight)| self.row(key, weight));
    }

    fn row<const N: usize>(&mut self, key: [u32; N], weight: Weight) {
        self.words(key);
        self.0.extend_from_slice(weight.0.map(f64::to_le_bytes).as_flattened());
    }

    fn words(&mut self, words: impl IntoIterator<Item = u32>) {
        words.into_iter().for_each(|word| self.0.extend_from_slice(&word.to_le_bytes()));
    }
}
