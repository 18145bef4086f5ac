//! Reads a file of counts, which may come from another machine and is not trusted.
//!
//! All of a file is checked before any of it is added to a tally. Memory follows the bytes that are
//! there, never a length that the file claims.

use std::fs::File;
use std::hash::Hash;
use std::io::{Read, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use foldhash::HashMap;

use super::manifest::{Manifest, SeriesEntry, TreeEntry};
use super::{CHECKED_FROM, Claim, Claims, FILE, HEADER, MAGIC, MAX_BYTES, MAX_MANIFEST, VERSION};
use crate::address::FileOffset;
use crate::binary::root::Root;
use crate::counts::{Call, Counts, Run, Weight};
use crate::stack::tree::{Frame, Mark};
use crate::tally::{BinaryTally, Series, Tally};

/// A larger file has its checksum tested before memory is found for it.
const SMALL_FILE: u64 = 16 << 20;
/// Events are looked up one by one, and stacks walked from their root.
const MAX_EVENTS: usize = 4096;
const MAX_DEPTH: u32 = 1 << 14;
/// Far above any real sum of periods, and far enough below infinity for any number of merges.
const MAX_WEIGHT: f64 = 1e100;

/// Checks the counts at `path`, a folder or a file, and hands them to `visit`. `buffer` is for reuse.
pub fn read<T>(path: &Path, buffer: &mut Vec<u8>, visit: impl FnOnce(&Stored) -> T) -> anyhow::Result<T> {
    let path = if path.is_dir() { &path.join(FILE) } else { path };
    let file = Root::Own.open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let stored = fill(buffer, file).and_then(|()| Stored::parse(buffer));
    Ok(visit(&stored.with_context(|| format!("cannot use {}", path.display()))?))
}

fn fill(buffer: &mut Vec<u8>, mut file: File) -> anyhow::Result<()> {
    let length = file.metadata()?.len();
    ensure!(length <= MAX_BYTES, "it is damaged: no file of counts is so large");
    if length > SMALL_FILE {
        buffer.resize(1 << 20, 0);
        file.read_exact(&mut buffer[..CHECKED_FROM])?;
        let (expected, mut hasher) = (checksum_in(buffer)?, crc32fast::Hasher::new());
        while let length @ 1.. = file.read(buffer)? {
            hasher.update(&buffer[..length]);
        }
        ensure!(hasher.finalize() == expected, WRONG_CHECKSUM);
        file.rewind()?;
    }
    buffer.resize(length as usize, 0);
    Ok(file.read_exact(buffer)?)
}

const WRONG_CHECKSUM: &str = "it is damaged: its checksum is wrong";

/// The checksum that a file claims, if it is one that we can read.
fn checksum_in(bytes: &[u8]) -> anyhow::Result<u32> {
    ensure!(bytes.len() >= HEADER && bytes.starts_with(MAGIC), "it is damaged, or not a file of counts");
    let [version, checksum] = words(&bytes[MAGIC.len()..]);
    ensure!(version == VERSION, "it is damaged, or its version {version} needs a newer afdo-live");
    Ok(checksum)
}

/// A file of counts that has been checked.
pub struct Stored<'a> {
    manifest: Manifest,
    /// One for each series of each binary of the manifest, in its order.
    series: Vec<SeriesTables<'a>>,
    trees: Vec<Table<'a, 4>>,
}

struct SeriesTables<'a> {
    weight: Table<'a, 0>,
    hits: Table<'a, 1>,
    runs: Table<'a, 3>,
    calls: Table<'a, 2>,
    contexts: Vec<(&'a [u8], Table<'a, 3>)>,
}

impl<'a> Stored<'a> {
    /// Checks the bytes of a file.
    pub fn parse(bytes: &'a [u8]) -> anyhow::Result<Self> {
        ensure!(checksum_in(bytes)? == crc32fast::hash(&bytes[CHECKED_FROM..]), WRONG_CHECKSUM);
        Self::parse_content(Rest(&bytes[CHECKED_FROM..])).context("it is damaged")
    }

    fn parse_content(mut rest: Rest<'a>) -> anyhow::Result<Self> {
        let [length] = words(rest.take(1, 4)?);
        ensure!(length as usize <= MAX_MANIFEST, "its manifest is too long");
        let manifest: Manifest = serde_json::from_slice(rest.take(length as usize, 1)?)?;
        let all_series = || manifest.binaries.iter().flat_map(|binary| &binary.series);
        let events: foldhash::HashSet<_> = all_series().map(|series| &series.event).collect();
        let most = manifest.events.len().max(manifest.units.0.len()).max(events.len());
        ensure!(most <= MAX_EVENTS, "it has too many events");
        let series = all_series().map(|entry| rest.series(entry)).collect::<anyhow::Result<_>>()?;
        let trees = manifest.trees.iter().map(|entry| rest.tree(entry)).collect::<anyhow::Result<_>>()?;
        ensure!(rest.0.is_empty(), "it goes on after its last table");
        Ok(Self { manifest, series, trees })
    }

    /// The counts.
    pub fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        self.add_to(&mut tally, 1.0);
        tally
    }

    /// Adds the counts to `sum`, with their weights multiplied by `factor`.
    pub fn add_to(&self, sum: &mut Tally, factor: f64) {
        let manifest = &self.manifest;
        if !manifest.units.factors_to(&sum.units).is_empty() {
            return sum.add(&self.tally(), factor);
        }
        let counters = Tally {
            samples: manifest.samples,
            lost: manifest.lost,
            dropped: manifest.dropped.clone(),
            dropped_branches: manifest.dropped_branches.clone(),
            records: manifest.records.clone(),
            stacks: manifest.stacks.clone(),
            shed: manifest.shed.clone(),
            events: manifest.events.clone(),
            units: manifest.units.clone(),
            ..Tally::default()
        };
        sum.add(&counters, 1.0);
        let mut tables = self.series.iter();
        for entry in &manifest.binaries {
            let heading = BinaryTally {
                paths: entry.paths.iter().map(|(path, samples)| (path.0.clone(), *samples)).collect(),
                hugepage_samples: entry.hugepage_samples,
                first_seen: entry.first_seen,
                last_seen: entry.last_seen,
                ..BinaryTally::new(&entry.path.0)
            };
            let binary = sum.binaries.entry(entry.id.0.clone());
            let binary = Arc::make_mut(binary.or_insert_with(|| Arc::new(BinaryTally::new(&heading.path))));
            binary.add_paths(
                &heading,
                entry.series.iter().map(|series| series.samples).fold(0, u64::saturating_add),
            );
            binary.add_counts(&heading, 1.0);
            for (series, tables) in entry.series.iter().zip(&mut tables) {
                let key = Series { event: series.event.clone(), method: series.method };
                let counts = binary.series.entry(key).or_default();
                counts.add(
                    &Counts { samples: series.samples, traced_time: series.traced_time, ..Counts::default() },
                    factor,
                );
                tables.add_to(counts, factor);
            }
        }
        for (entry, table) in manifest.trees.iter().zip(&self.trees) {
            let frames = table.rows().map(|([depth, binary, offset, mark], weight)| {
                let place = entry.binaries.get(binary as usize).map(|id| (&id.0, FileOffset(offset)));
                (depth as usize, Frame { place, mark: Mark::ALL[mark as usize] }, weight.scaled(factor))
            });
            Arc::make_mut(sum.trees.entry(entry.event.clone()).or_default()).add_frames(frames);
        }
    }

    /// The files that were published with these counts.
    pub fn claims(&self) -> Claims {
        let claims = self.manifest.published.iter().map(|entry| {
            let claim =
                Claim { name: entry.name.clone(), build: entry.id.0.clone(), files: entry.files.clone() };
            (entry.path.0.clone(), claim)
        });
        claims.collect()
    }
}

impl SeriesTables<'_> {
    fn add_to(&self, counts: &mut Counts, factor: f64) {
        let run = |[from, to, end]: [_; 3]| Run { from, to, end };
        self.weight.rows().for_each(|([], weight)| counts.weight += weight.scaled(factor));
        self.hits.add_to(&mut counts.hits, factor, |[offset]| offset);
        self.runs.add_to(&mut counts.runs, factor, run);
        self.calls.add_to(&mut counts.calls, factor, |[site, callee]| Call { site, callee });
        for (calls, runs) in &self.contexts {
            let context =
                calls.as_chunks().0.iter().map(|&call| FileOffset(u32::from_le_bytes(call))).collect();
            runs.add_to(counts.contexts.entry(context).or_default(), factor, run);
        }
    }
}

/// What is still to be read.
struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    fn take(&mut self, count: usize, width: usize) -> anyhow::Result<&'a [u8]> {
        count.checked_mul(width).and_then(|length| self.0.split_off(..length)).context("it ends early")
    }

    fn table<const N: usize>(&mut self, rows: usize) -> anyhow::Result<Table<'a, N>> {
        let table = Table(self.take(rows, Table::<N>::WIDTH)?);
        let is_sound =
            |(_, weight): (_, Weight)| weight.0.iter().all(|half| (0.0..=MAX_WEIGHT).contains(half));
        ensure!(table.rows().all(is_sound), "a weight is out of range");
        Ok(table)
    }

    fn series(&mut self, entry: &SeriesEntry) -> anyhow::Result<SeriesTables<'a>> {
        let (weight, hits) = (self.table(1)?, self.table(entry.hits)?);
        let (runs, calls) = (self.table(entry.runs)?, self.table(entry.calls)?);
        let context = |_| {
            let [depth, runs] = words(self.take(2, 4)?);
            ensure!(depth <= MAX_DEPTH && runs > 0, "a context is malformed");
            Ok((self.take(depth as usize, 4)?, self.table(runs as usize)?))
        };
        let contexts = (0..entry.contexts).map(context).collect::<anyhow::Result<_>>()?;
        Ok(SeriesTables { weight, hits, runs, calls, contexts })
    }

    fn tree(&mut self, entry: &TreeEntry) -> anyhow::Result<Table<'a, 4>> {
        let table = self.table(entry.frames)?;
        let mut deepest = 0;
        for ([depth, _, _, mark], _) in table.rows() {
            ensure!(
                depth <= deepest.min(MAX_DEPTH) && (mark as usize) < Mark::ALL.len(),
                "a stack is malformed"
            );
            deepest = depth + 1;
        }
        Ok(table)
    }
}

/// Rows of `N` words and a weight.
struct Table<'a, const N: usize>(&'a [u8]);

impl<const N: usize> Table<'_, N> {
    const WIDTH: usize = 4 * N + size_of::<Weight>();

    #[expect(clippy::chunks_exact_to_as_chunks, reason = "an array's length cannot be computed from N")]
    fn rows(&self) -> impl Iterator<Item = ([u32; N], Weight)> {
        self.0.chunks_exact(Self::WIDTH).map(|row| {
            let halves = row[4 * N..].as_chunks().0;
            (words(row), Weight([halves[0], halves[1]].map(f64::from_le_bytes)))
        })
    }

    fn add_to<K: Eq + Hash>(
        &self,
        sum: &mut HashMap<K, Weight>,
        factor: f64,
        key: impl Fn([FileOffset; N]) -> K,
    ) {
        for (words, weight) in self.rows() {
            *sum.entry(key(words.map(FileOffset))).or_default() += weight.scaled(factor);
        }
    }
}

/// The first `N` words of `bytes`, which must hold that many.
#[inline]
fn words<const N: usize>(bytes: &[u8]) -> [u32; N] {
    let words = bytes.as_chunks().0;
    std::array::from_fn(|index| u32::from_le_bytes(words[index]))
}
