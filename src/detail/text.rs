//! A binary's text by region and by page: where it is in memory, what ran, and which functions lie there.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::address::{FileOffset, LinkAddress};
use crate::binary::elf::Elf;
use crate::binary::symbols::Symbols;
use crate::counts::Method;
use crate::process::residency::{Page, Reading};
use crate::tally::BinaryTally;

/// The page size that a recording is described with, since it does not give its own.
const USUAL_PAGE: u64 = 4096;

/// The most pages that are listed, and the most functions on them in all. The hottest pages go first.
const MAX_PAGES: usize = 4096;
const MAX_FUNCTIONS: usize = 8192;

/// The share of the samples that hot code takes.
pub const HOT: f64 = 0.99;

/// How much text is in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sizes {
    /// Mapped.
    pub text_bytes: u64,
    /// In memory.
    pub resident_bytes: u64,
    /// In memory, on huge pages.
    pub huge_bytes: u64,
    /// On pages where code was seen to run.
    pub sampled_bytes: u64,
    /// In memory, though nothing was seen to run there.
    pub idle_bytes: u64,
    /// In swap.
    pub swapped_bytes: u64,
}

/// One binary's text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Text {
    /// The process whose pages were read. Without one, no page is known to be in memory.
    pub pid: Option<u32>,
    /// The size of a page.
    pub page_bytes: u64,
    /// All regions together.
    #[serde(flatten)]
    pub sizes: Sizes,
    /// The fewest pages that hold the hot code.
    pub hot_pages: u64,
    /// The pages that it would take if the functions on those were moved together. This needs symbols.
    pub packed_pages: Option<u64>,
    /// The process's mappings of it, or else the file's executable segments.
    pub regions: Vec<Region>,
    /// The pages that ran or are in memory, by offset.
    pub pages: Vec<PageDetail>,
}

/// A run of pages with one backing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Region {
    /// Its first address: in the process, or else as linked.
    pub address: u64,
    /// The file offset of that address.
    pub offset: u64,
    /// Whether it is a copy that has taken the file's place.
    pub moved: bool,
    /// How much of it is in each state.
    #[serde(flatten)]
    pub sizes: Sizes,
    /// The samples in it.
    pub samples: u64,
    /// Those on huge pages.
    pub huge_samples: u64,
    /// A letter for each page, as [`letter`] gives it.
    pub map: String,
}

/// One page.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageDetail {
    /// Its file offset.
    pub offset: u64,
    /// As [`letter`] gives it.
    pub state: char,
    /// The samples on it.
    pub samples: u64,
    /// What lies on it, in order. Absent without symbols, and for colder pages once too many are listed.
    #[serde(flatten)]
    pub contents: Option<Contents>,
}

/// What lies on a page.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    /// The parts of functions.
    pub functions: Vec<Piece>,
    /// The stretches between them, as offsets within the page.
    pub gaps: Vec<Range<u64>>,
}

/// The part of a function that lies on one page.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    /// The function's symbol.
    pub name: Arc<str>,
    /// Where it starts within the page.
    pub start: u64,
    /// Where it ends.
    pub end: u64,
    /// The samples in it.
    pub samples: u64,
}

/// A page's state: absent, swapped, resident or huge by its initial, which is a capital if code ran there.
pub fn letter(page: Page, ran: bool) -> char {
    char::from(if ran { b"ASRH" } else { b"asrh" }[page as usize])
}

impl Sizes {
    fn of(map: impl Iterator<Item = char>, page_bytes: u64) -> Self {
        let mut sizes = Self::default();
        for state in map {
            let among = |states: &str| if states.contains(state) { page_bytes } else { 0 };
            sizes.text_bytes += page_bytes;
            sizes.resident_bytes += among("rhRH");
            sizes.huge_bytes += among("hH");
            sizes.sampled_bytes += among("ASRH");
            sizes.idle_bytes += among("rh");
            sizes.swapped_bytes += among("sS");
        }
        sizes
    }
}

impl Text {
    /// Lays the counts of `binary` over `reading`, or without one over the segments of `elf`.
    pub fn new(
        binary: &BinaryTally,
        elf: &Elf,
        reading: Option<&Reading>,
        symbols: Option<&Symbols>,
    ) -> Self {
        let page_bytes = reading.map_or(USUAL_PAGE, |reading| reading.page_bytes);
        let heat = Heat::new(binary, page_bytes);
        let mut text = Self { pid: reading.map(|reading| reading.pid.0), page_bytes, ..Self::default() };
        for region in reading.into_iter().flat_map(|reading| &reading.regions) {
            text.add_region(
                (region.address, region.offset),
                region.moved,
                region.pages.iter().copied(),
                &heat,
            );
        }
        // Headers may claim any size, but code lies in the file, and in its first 4 GiB.
        let mut room = elf.file.metadata().map_or(0, |file| file.len()).min(u32::MAX.into());
        for segment in elf.text().filter(|segment| reading.is_none() && segment.offset < u32::MAX.into()) {
            let (before, size) = (segment.offset % page_bytes, segment.size.min(room));
            room -= size;
            let pages = std::iter::repeat_n(Page::Absent, (before + size).div_ceil(page_bytes) as usize);
            text.add_region(
                (segment.address.0.wrapping_sub(before), segment.offset - before),
                false,
                pages,
                &heat,
            );
        }
        text.sizes = Sizes::of(text.regions.iter().flat_map(|region| region.map.chars()), page_bytes);

        text.pages.sort_by_key(|page| (Reverse(page.samples), page.state.is_lowercase()));
        text.hot_pages =
            hot_prefix(&text.pages.iter().map(|page| page.samples as f64).collect::<Vec<_>>()) as u64;
        text.pages.truncate(MAX_PAGES);
        if let Some(symbols) = symbols {
            text.packed_pages =
                Some(heat.packed_bytes(elf, symbols).div_ceil(page_bytes).min(text.hot_pages));
            let mut listed = 0;
            for page in &mut text.pages {
                page.contents =
                    (listed < MAX_FUNCTIONS).then(|| heat.contents(page.offset, elf, symbols)).flatten();
                listed += page.contents.as_ref().map_or(0, |contents| contents.functions.len());
            }
        }
        text.pages.sort_by_key(|page| page.offset);
        text
    }

    fn add_region(
        &mut self,
        (address, offset): (u64, u64),
        moved: bool,
        pages: impl Iterator<Item = Page>,
        heat: &Heat,
    ) {
        let (mut map, mut samples, mut huge_samples) = (String::new(), 0, 0);
        for (page, offset) in pages.zip((offset..).step_by(self.page_bytes as usize)) {
            let found = heat.pages.get(&offset);
            let (state, count) =
                (letter(page, found.is_some()), found.map_or(0, |count| count.round() as u64));
            map.push(state);
            samples += count;
            huge_samples += if page == Page::Huge { count } else { 0 };
            if found.is_some() || page >= Page::Resident {
                self.pages.push(PageDetail { offset, state, samples: count, contents: None });
            }
        }
        let sizes = Sizes::of(map.chars(), self.page_bytes);
        self.regions.push(Region { address, offset, moved, sizes, samples, huge_samples, map });
    }
}

/// How many of `samples`, which are in falling order, make up the hot code.
fn hot_prefix(samples: &[f64]) -> usize {
    let mut missing = HOT * samples.iter().sum::<f64>();
    samples.iter().take_while(|&&count| (missing > 0.0).then(|| missing -= count).is_some()).count()
}

/// Where a binary's samples fell, whatever their event.
struct Heat {
    page_bytes: u64,
    /// Samples by file offset, in order. An offset may repeat.
    hits: Vec<(u64, f64)>,
    /// Samples by the offset of each page that ran. Branches alone may show that one did.
    pages: HashMap<u64, f64>,
}

impl Heat {
    fn new(binary: &BinaryTally, page_bytes: u64) -> Self {
        let (mut hits, mut pages) = (Vec::new(), HashMap::default());
        let page = |offset: u64| offset & !(page_bytes - 1);
        for (series, counts) in &binary.series {
            let by_time = series.method == Method::Traces && counts.traced_time > 0;
            let unit = if by_time {
                counts.traced_time as f64 / counts.samples.max(1) as f64
            } else {
                counts.unit()
            };
            hits.extend(counts.hits.iter().map(|(at, weight)| (u64::from(at.0), weight.total() / unit)));
            for end in counts.runs.keys().flat_map(|run| [run.from, run.to]).filter_map(FileOffset::inside) {
                pages.entry(page(end.0.into())).or_default();
            }
        }
        hits.sort_by_key(|&(offset, _)| offset);
        hits.iter().for_each(|&(offset, samples)| *pages.entry(page(offset)).or_default() += samples);
        Self { page_bytes, hits, pages }
    }

    fn samples_in(&self, range: Range<u64>) -> u64 {
        let [first, last] = [range.start, range.end].map(|end| self.hits.partition_point(|hit| hit.0 < end));
        self.hits[first..last].iter().map(|hit| hit.1).sum::<f64>().round() as u64
    }

    /// The size of the hot code if functions were ordered by samples per byte. Code without a symbol stays by page.
    fn packed_bytes(&self, elf: &Elf, symbols: &Symbols) -> u64 {
        let mut units = BTreeMap::<_, f64>::new();
        for &(offset, samples) in &self.hits {
            let symbol = elf.link_address(FileOffset(offset as u32)).and_then(|at| symbols.containing(at));
            let unit =
                symbol.map_or((offset / self.page_bytes, self.page_bytes), |one| (one.start.0, one.size));
            *units.entry(unit).or_default() += samples;
        }
        let mut units: Vec<_> = units.into_iter().map(|((_, size), samples)| (size, samples)).collect();
        units.sort_by(|a, b| (b.1 / b.0 as f64).total_cmp(&(a.1 / a.0 as f64)));
        let hot = hot_prefix(&units.iter().map(|unit| unit.1).collect::<Vec<_>>());
        units[..hot].iter().fold(0, |sum, unit| unit.0.saturating_add(sum))
    }

    fn contents(&self, offset: u64, elf: &Elf, symbols: &Symbols) -> Option<Contents> {
        let end = offset + self.page_bytes;
        let segment =
            elf.text().find(|text| text.offset < end && offset < text.offset.saturating_add(text.size))?;
        let base = segment.address.0.wrapping_add(offset).wrapping_sub(segment.offset);
        let within = |address: LinkAddress| address.0.saturating_sub(base).min(self.page_bytes);
        let all = symbols.iter().as_slice();
        let starting = all[all.partition_point(|symbol| symbol.start.0 <= base)..].iter();
        let starting = starting.take_while(|symbol| within(symbol.start) < self.page_bytes);
        let (mut contents, mut covered) = (Contents::default(), 0);
        for symbol in symbols.containing(LinkAddress(base)).into_iter().chain(starting) {
            // An alias adds nothing, and a function that another overlaps keeps the rest of itself.
            let (start, end) = (within(symbol.start).max(covered), within(symbol.end()));
            if start < end {
                contents.gaps.extend((covered < start).then_some(covered..start));
                let samples = self.samples_in(offset + start..offset + end);
                contents.functions.push(Piece { name: symbol.name.clone(), start, end, samples });
                covered = end;
            }
        }
        contents.gaps.extend((covered < self.page_bytes).then_some(covered..self.page_bytes));
        Some(contents)
    }
}
