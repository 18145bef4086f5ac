//! Finds the file and offset of text that a program has moved onto huge pages.
//!
//! The move leaves nameless memory where the file was, which looks just like JIT code. So a neighbour,
//! or the mapping that was replaced, only suggests an answer. It is accepted on the best evidence at hand:
//!
//! 1. With the file's program headers, the memory must lie in an executable segment. Then the process's
//!    bytes decide if they can be read; otherwise the memory must have the size and alignment of huge pages.
//! 2. Without them it must have that shape, and the mappings alone must fix both of its ends.

#[cfg(test)]
mod tests;

use std::ops::Range;
use std::rc::Rc;

use super::space::{AddressSpace, MappedFile, Mapping, Origin};
use crate::binary::elf::Segment;

/// The size of a huge page.
pub const HUGE_PAGE: u64 = 2 << 20;

/// The sizes to which a segment may have been rounded out.
const PAGE_SIZES: [u64; 4] = [4 << 10, 16 << 10, 64 << 10, HUGE_PAGE];

/// How far a run is followed each way. A JIT's thousands of adjacent mappings must not cost a walk each.
const MAX_PIECES: usize = 256;

/// How many mappings on each side may suggest a file. A binary has up to five.
const NEIGHBOURS: usize = 4;

/// What can be learnt beyond the mappings.
pub trait Evidence {
    /// The file's loadable segments, if it can be read.
    fn segments(&mut self, file: &Rc<MappedFile>) -> Option<Vec<Segment>>;
    /// Whether the process holds the file's bytes at `address`, if both can be read.
    fn same_bytes(&mut self, origin: &Origin, address: u64) -> Option<bool>;
    /// The process's executable, if that is known without a mapping of it.
    fn executable(&mut self) -> Option<Rc<MappedFile>>;
}

/// Whether `mapping` may hold something other than it says.
pub fn is_doubtful(space: &AddressSpace, mapping: &Mapping) -> bool {
    // Some versions of perf name moved text after its file, but give it offset 0.
    let contradicts = |other: &Mapping| other.executable && other.origin.same_file(&mapping.origin);
    let misnamed = || touching(space, &(mapping.start..mapping.end)).into_iter().flatten().any(contradicts);
    !mapping.is_file() || !mapping.deduced && mapping.offset() == 0 && misnamed()
}

/// The mappings that should replace the doubtful one at `address` and the rest of its run, if any.
pub fn deduce(space: &AddressSpace, address: u64, evidence: &mut impl Evidence) -> Vec<Mapping> {
    let Some(piece) = space.find(address) else { return Vec::new() };
    // JIT code may touch moved text, and then only the piece alone fits.
    let settled = [run_around(space, piece), vec![piece]].into_iter().find_map(|pieces| {
        let run = Run { range: pieces[0].start..pieces[pieces.len() - 1].end, first: pieces[0], address };
        Some((run.origin(space, evidence)?, pieces))
    });
    let Some((origin, pieces)) = settled else { return Vec::new() };
    let wrong = pieces.into_iter().filter(|piece| piece.origin != origin);
    wrong
        .map(|piece| Mapping { origin: origin.clone(), deduced: true, covers: None, ..piece.clone() })
        .collect()
}

/// The mappings that end where `range` starts, and start where it ends.
fn touching<'a>(space: &'a AddressSpace, range: &Range<u64>) -> [Option<&'a Mapping>; 2] {
    [space.below(range.start).next().filter(|below| below.end == range.start), space.find(range.end)]
}

/// The touching pieces that one move may have left, in order.
fn run_around<'a>(space: &'a AddressSpace, piece: &'a Mapping) -> Vec<&'a Mapping> {
    let belongs = |other: &Mapping| {
        let same_name = other.origin.file.description.path == piece.origin.file.description.path;
        other.executable
            && match (piece.is_file(), other.is_file()) {
                (true, true) => same_name && other.offset() == 0,
                (false, false) => same_name || other.origin.zero == piece.origin.zero,
                _ => false,
            }
    };
    let side = |side: usize| {
        let next = move |from: &&Mapping| {
            touching(space, &(from.start..from.end))[side].filter(|&other| belongs(other))
        };
        std::iter::successors(Some(piece), next).take(MAX_PIECES)
    };
    let mut pieces: Vec<_> = side(0).collect();
    pieces.reverse();
    pieces.extend(side(1).skip(1));
    pieces
}

struct Run<'a> {
    range: Range<u64>,
    first: &'a Mapping,
    /// An address in it at which code has run.
    address: u64,
}

impl Run<'_> {
    fn origin(&self, space: &AddressSpace, evidence: &mut impl Evidence) -> Option<Origin> {
        let covered = self.first.covers.clone().map(|origin| Mapping { origin, ..self.first.clone() });
        let own = Some(self.first).filter(|first| first.is_file() && first.end < self.range.end);
        let near =
            space.below(self.range.start).take(NEIGHBOURS).chain(space.from(self.range.end).take(NEIGHBOURS));
        let mut near: Vec<_> = near.filter(|near| near.is_file()).collect();
        if self.first.is_file() {
            near.retain(|near| near.origin.same_file(&self.first.origin));
        }
        // Text fixes the layout exactly, while one page of data can belong to two segments.
        near.sort_by_key(|near| !near.executable);
        let mut witnesses = covered.iter().chain(near).chain(own);
        let suggested = witnesses.find_map(|witness| match evidence.segments(&witness.origin.file) {
            Some(segments) => load_biases(witness, &segments)
                .find_map(|bias| self.in_text(&witness.origin.file, &segments, bias, evidence)),
            None if witness.executable => self.is_fixed_by(witness, space).then(|| witness.origin.clone()),
            None => self.between_data(witness, space),
        });
        suggested.or_else(|| self.whole_executable(evidence))
    }

    /// The run's origin if `file`, loaded at `bias`, has text there and the evidence bears that out.
    fn in_text(
        &self,
        file: &Rc<MappedFile>,
        segments: &[Segment],
        bias: u64,
        evidence: &mut impl Evidence,
    ) -> Option<Origin> {
        let Range { start, end } = self.range;
        segments.iter().filter(|segment| segment.executable).find_map(|text| {
            let low = bias.wrapping_add(text.address.0);
            let high = low.checked_add(text.size)?;
            let at_low = PAGE_SIZES.iter().any(|page| start == low - low % page);
            let at_high = PAGE_SIZES.iter().any(|&page| Some(end) == high.checked_next_multiple_of(page));
            // A loader may move the read-only data below the text along with it.
            let image = bias.wrapping_add(segments[0].address.0);
            let from_image = start >= (image - image % PAGE_SIZES[0]).min(low) && self.address >= low;
            let fits = (start >= low || at_low || from_image)
                && (end <= high || at_high)
                && start < high
                && end > low;
            let origin = fits.then(|| Origin { file: file.clone(), zero: low.wrapping_sub(text.offset) })?;
            evidence
                .same_bytes(&origin, self.address)
                .unwrap_or(self.is_huge(at_low, at_high))
                .then_some(origin)
        })
    }

    /// Whether the mappings alone show that the run continues `witness`.
    fn is_fixed_by(&self, witness: &Mapping, space: &AddressSpace) -> bool {
        let agrees = |side: Option<&Mapping>| {
            side.is_some_and(|side| side.executable && side.origin == witness.origin)
        };
        let [below, above] = touching(space, &self.range).map(agrees);
        let states_the_offset = self.first.origin.zero == witness.origin.zero;
        let replaced_it = self.first.covers.as_ref() == Some(&witness.origin);
        let fixed = below && above || (below || above) && states_the_offset || replaced_it && above;
        fixed && self.is_huge(self.range.start == witness.origin.zero, false)
    }

    /// The origin of a run that fills the gap between `below` and the next data of its file. GNU ld starts
    /// each segment on a page of its own, while lld's share their first and last pages.
    fn between_data(&self, below: &Mapping, space: &AddressSpace) -> Option<Origin> {
        let above = space
            .find(self.range.end)
            .filter(|above| !above.executable && above.origin.same_file(&below.origin))?;
        let shared = match above.origin.zero.wrapping_sub(below.origin.zero) {
            0 => 0,
            shift if shift == 2 * PAGE_SIZES[0] => PAGE_SIZES[0],
            _ => return None,
        };
        let origin = Origin { zero: below.origin.zero.wrapping_add(shared), ..below.origin.clone() };
        (below.end == self.range.start && self.is_huge(true, true)).then_some(origin)
    }

    /// perf leaves out data mappings, so text that is wholly moved may have no neighbour at all.
    fn whole_executable(&self, evidence: &mut impl Evidence) -> Option<Origin> {
        let file = evidence.executable().filter(|_| !self.first.is_file())?;
        let segments = evidence.segments(&file)?;
        let text = segments.iter().find(|segment| segment.executable)?;
        let slack = text.address.0 % PAGE_SIZES[0];
        let size = text.size.checked_add(slack)?.checked_next_multiple_of(PAGE_SIZES[0])?;
        let bias = self.range.start.wrapping_sub(text.address.0 - slack);
        (self.range.end - self.range.start == size).then(|| self.in_text(&file, &segments, bias, evidence))?
    }

    /// Whether the run is whole huge pages, or each end is on a huge page or at an end of the text.
    fn is_huge(&self, starts_text: bool, ends_text: bool) -> bool {
        let Range { start, end } = self.range;
        let whole = |bytes: u64| bytes.is_multiple_of(HUGE_PAGE);
        end - start >= HUGE_PAGE
            && (whole(end - start) || (starts_text || whole(start)) && (ends_text || whole(end)))
    }
}

/// What may have been added to the file's link addresses, for each segment that `mapping` can be part of.
fn load_biases(mapping: &Mapping, segments: &[Segment]) -> impl Iterator<Item = u64> {
    let (offset, length) = (mapping.offset(), mapping.end - mapping.start);
    let overlaps = move |segment: &&Segment| {
        segment.executable == mapping.executable
            && offset < segment.offset.saturating_add(segment.size)
            && segment.offset < offset.saturating_add(length)
    };
    let bias =
        |segment: &Segment| mapping.origin.zero.wrapping_add(segment.offset).wrapping_sub(segment.address.0);
    segments.iter().filter(overlaps).map(bias)
}
