//! Counts a function's locations as GCC looks them up: by source statement, before it has optimised much.
//!
//! The largest count among a line's instructions is often far from that. A cheap instruction is hoisted out of a
//! rare branch or shared between two, a test is copied onto several paths, and a `goto` leaves no instruction.
//! But GCC's marks of statements stay where the statements were, and calls and conditional jumps are not hoisted.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::dialect::Site;
use super::model::Location;
use super::sampled::Sampled;
use crate::address::LinkAddress;
use crate::binary::decode::{Instruction, Kind};
use crate::binary::dwarf::{Function, Position, Producer, Statement};

/// A location in one of the bodies that a function holds.
pub type Place = (usize, Location);

/// What one function shows.
pub struct Counts {
    /// The count of each place that has a sound one.
    pub places: HashMap<Place, u64>,
    /// How often each inlined body was entered, if its entries are marked.
    pub entries: HashMap<usize, u64>,
}

/// The counts of `function`, unless its code could not be decoded or the counts are not of executions.
/// `site` gives the body and the site of a position in a scope.
pub fn counts(
    sampled: &Sampled,
    function: &Function,
    site: impl Fn(u32, Position) -> (usize, Site),
) -> Option<Counts> {
    let blocks = blocks(sampled, function).filter(|_| !sampled.flow.is_of_events)?;
    // Even where samples may only have missed the code, a zero is nearer the truth than GCC's guess.
    let count_at = |address| sampled.coverage.count(address);
    // Before release 13 the calls of a line share a discriminator, and would be taken for copies of one call.
    let numbers_calls = matches!(function.producer, Producer::Gcc(13..));
    let mut found = HashMap::<Place, Evidence>::default();
    let (mut own, mut entries) = (Vec::new(), HashMap::<usize, Option<Sum>>::default());
    for (index, block) in blocks.iter().enumerate() {
        own.clear();
        for one in block.code.iter().filter(|one| one.kind != Kind::Padding) {
            let Some(row) = function.row_at(one.address).filter(|row| row.position.line != 0) else {
                continue;
            };
            let (body, Site { location, factor, copy }) = site(row.scope, row.position);
            own.push((body, location));
            let count = count_at(one.address).saturating_mul(factor.into());
            let evidence = found.entry((body, location)).or_default();
            evidence.largest = evidence.largest.max(Some(count));
            if one.kind == Kind::ConditionalJump || one.kind.is_call() {
                Sum::add(&mut evidence.branches, if numbers_calls { block.stretch } else { 0 }, count);
            } else if location.discriminator != 0 || block.marks.is_empty() {
                // Later parts of a line have no mark to lose, and a block without marks has no better witness.
                let largest = evidence.instructions.entry(copy).or_default();
                *largest = count.max(*largest);
            }
            evidence.ran |= count > 0;
            if one.kind == Kind::ConditionalJump {
                evidence.arms.push(bare_arm(&blocks, index, count_at));
            }
        }
        // Where paths join, the first marks can be those of a path that has no instructions.
        let mut doubtful = block.is_fallen_into && block.jumps_in > 0;
        for mark in block.marks {
            let (body, Site { location, factor, .. }) = site(mark.scope, mark.position);
            doubtful = doubtful && mark.address == block.start() && !own.contains(&(body, location));
            let count = count_at(mark.address);
            let evidence = found.entry((body, location)).or_default();
            Sum::add(&mut evidence.marks, block.stretch, count.saturating_mul(factor.into()));
            evidence.doubtful |= doubtful;
            evidence.ran |= count > 0;
            // A part that was split off and inlined back has a mark of its own.
            let is_part = |parent| site(parent, mark.position).0 == body;
            if location.offset == 0 && !function.scopes[mark.scope as usize].parent.is_some_and(is_part) {
                let precedes_loop =
                    mark.address == block.start() && starts_own_loop(function, mark.scope, &blocks[index..]);
                let before = index.checked_sub(1).filter(|_| precedes_loop);
                let fallen = before.and_then(|before| blocks[before].code.last());
                let count = fallen.map_or(count, |last| count_at(last.address).min(count));
                Sum::add(
                    entries.entry(body).or_default(),
                    block.stretch,
                    count.saturating_mul(factor.into()),
                );
            }
        }
    }
    let mut counts: HashMap<_, _> =
        found.iter().filter_map(|(place, evidence)| Some((*place, evidence.count()?))).collect();
    add_arms(&found, &mut counts);
    let entries = entries.into_iter().filter_map(|(body, sum)| Some((body, sum?.total()))).collect();
    add_unmarked(&found, &entries, &mut counts);
    omit_bare_openings(function, &found, site, &mut counts);
    Some(Counts { places: counts, entries })
}

/// Optimisation gives the loads of an inlined callee's arguments its opening line, where GCC had no statement to
/// look up. That is assumed if the line has no branch, and the body goes on below it.
fn omit_bare_openings(
    function: &Function,
    found: &HashMap<Place, Evidence>,
    site: impl Fn(u32, Position) -> (usize, Site),
    counts: &mut HashMap<Place, u64>,
) {
    let calls = function.scopes.iter().filter_map(|scope| Some(site(scope.parent?, scope.call)));
    let calls: HashSet<_> = calls.map(|(body, call)| (body, call.location)).collect();
    for &(body, _) in calls.iter().chain(found.keys()).filter(|(body, at)| *body != 0 && at.offset > 0) {
        let opening = (body, Location::default());
        if !calls.contains(&opening) && found.get(&opening).is_some_and(|line| line.branches.is_none()) {
            counts.remove(&opening);
        }
    }
}

/// How many blocks may lie between the start of a loop and the jump that repeats it.
const LONGEST_LOOP: usize = 32;

/// Whether the first of `blocks` starts a loop of the inlined `scope`, and not one of its caller. The mark of the
/// entry then lies before the loop, though both have one address.
fn starts_own_loop(function: &Function, scope: u32, blocks: &[Block]) -> bool {
    let is_own = |jump: &Instruction| {
        function
            .row_at(jump.address)
            .is_some_and(|row| function.frames(row).any(|frame| frame.scope == scope))
    };
    let ends = blocks.iter().take(LONGEST_LOOP).filter_map(|block| block.code.last());
    let jumps = ends.filter(|last| last.target.is_some() && !last.kind.is_call());
    blocks[0].is_fallen_into
        && blocks[0].jumps_in > 0
        && jumps.take_while(|jump| is_own(jump)).any(|jump| jump.target == Some(blocks[0].start()))
}

/// Many C++ templates have a mark at their entry alone. A line of one is taken to run at most once for each entry,
/// since GCC corrects a count that is too small by the others in its block.
fn add_unmarked(
    found: &HashMap<Place, Evidence>,
    entries: &HashMap<usize, u64>,
    counts: &mut HashMap<Place, u64>,
) {
    let marks =
        found.iter().filter(|((_, location), evidence)| location.offset != 0 && evidence.marks.is_some());
    let marked: HashSet<_> = marks.map(|((body, _), _)| *body).collect();
    for (&(body, location), evidence) in found.iter().filter(|((body, _), _)| !marked.contains(body)) {
        match entries.get(&body).zip(evidence.largest) {
            Some((entry, largest)) => _ = counts.entry((body, location)).or_insert(largest.min(*entry)),
            // GCC never looks up the mark of an entry.
            None if evidence.largest.is_none() => _ = counts.remove(&(body, location)),
            None => {}
        }
    }
}

/// The arm of `if (failed) goto out;` leaves nothing in the binary, and GCC 16 would give it the count of some
/// variable's last assignment. It has the discriminator after that of the line's last test.
fn add_arms(found: &HashMap<Place, Evidence>, counts: &mut HashMap<Place, u64>) {
    let mut places = Vec::from_iter(found);
    places.sort_unstable_by_key(|(place, _)| **place);
    for line in places.chunk_by(|(a, _), (b, _)| (a.0, a.1.offset) == (b.0, b.1.offset)) {
        let (&(body, last), evidence) = line[line.len() - 1];
        let count = evidence.arms.iter().copied().reduce(|sum, arm| Some(sum?.saturating_add(arm?)));
        let arm = Location { discriminator: last.discriminator + 1, ..last };
        counts.extend(count.flatten().map(|count| ((body, arm), count)));
    }
}

/// How often the jump that ends a block went its rarer way, if no statement starts that way alone. GCC gives a
/// block its largest count, so a small one does little harm if it lands on the other arm.
fn bare_arm(blocks: &[Block], index: usize, count_at: impl Fn(LinkAddress) -> u64) -> Option<u64> {
    let jump = blocks[index].code.last()?;
    let target = blocks.binary_search_by_key(&jump.target?, Block::start).ok()?;
    let ways = [blocks.get(index + 1)?, &blocks[target]];
    let total = count_at(jump.address);
    // A block's count is at least that of a way into it, and exactly that if there is no other.
    let bounds = [ways, [ways[1], ways[0]]].map(|[way, other]| {
        let left = if other.is_shared() { total } else { total.saturating_sub(count_at(other.start())) };
        (way, left.min(count_at(way.start())))
    });
    let (rarer, count) =
        bounds.into_iter().min_by_key(|(_, count)| *count).filter(|(_, count)| *count <= total / 2)?;
    (rarer.is_shared() || rarer.marks.first().is_none_or(|mark| mark.address != rarer.start()))
        .then_some(count)
}

/// What a function shows of one place.
#[derive(Default)]
struct Evidence {
    marks: Option<Sum>,
    /// Its calls and conditional jumps.
    branches: Option<Sum>,
    /// By copy, the largest count among those of its other instructions that can be trusted.
    instructions: BTreeMap<u32, u64>,
    /// The [`bare_arm`] of each of its conditional jumps.
    arms: Vec<Option<u64>>,
    /// The largest count among all of its instructions.
    largest: Option<u64>,
    /// Whether any of its marks or instructions ran.
    ran: bool,
    /// Whether one of its marks may belong to only one of the paths that reach it.
    doubtful: bool,
}

impl Evidence {
    /// Without a count, GCC derives one from the blocks around, which is better than a wrong one.
    fn count(&self) -> Option<u64> {
        if !self.ran {
            return Some(0);
        }
        let marks = self.marks.filter(|_| self.largest.is_some() || !self.doubtful);
        let sure = marks.map(Sum::total).max(self.branches.map(Sum::total));
        sure.or_else(|| self.instructions.values().copied().reduce(u64::saturating_add))
    }
}

/// Adds up the largest count of each stretch. What a place has in one stretch is one copy of it.
#[derive(Clone, Copy)]
struct Sum {
    earlier: u64,
    stretch: usize,
    largest: u64,
}

impl Sum {
    /// Stretches must come in order.
    fn add(sum: &mut Option<Self>, stretch: usize, count: u64) {
        *sum = Some(match *sum {
            Some(sum) if sum.stretch == stretch => Self { largest: sum.largest.max(count), ..sum },
            _ => Self { earlier: sum.map_or(0, Self::total), stretch, largest: count },
        });
    }

    fn total(self) -> u64 {
        self.earlier.saturating_add(self.largest)
    }
}

/// Instructions that are entered at the first, and have no jump but the last.
struct Block<'a> {
    code: &'a [Instruction],
    marks: &'a [Statement],
    /// Shared by consecutive blocks that are entered only by way of the first.
    stretch: usize,
    /// How many direct jumps lead to it.
    jumps_in: u32,
    is_fallen_into: bool,
}

impl Block<'_> {
    fn start(&self) -> LinkAddress {
        self.code[0].address
    }

    fn is_shared(&self) -> bool {
        self.jumps_in + u32::from(self.is_fallen_into) > 1
    }
}

/// The blocks of `function` in the order of addresses.
fn blocks<'a>(sampled: &Sampled<'a>, function: &'a Function) -> Option<Vec<Block<'a>>> {
    let parts = function.ranges.iter().map(|range| {
        let extent = sampled.code.extent(range.start)?;
        let rest = &extent.instructions[extent.index(range.start)?..];
        Some(&rest[..rest.partition_point(|one| one.address < range.end)])
    });
    let parts: Vec<_> = parts.collect::<Option<_>>()?;
    let mut jumps_in = HashMap::<LinkAddress, u32>::default();
    for jump in parts.iter().copied().flatten().filter(|one| !one.kind.is_call()) {
        jump.target.into_iter().for_each(|target| *jumps_in.entry(target).or_default() += 1);
    }
    let (mut blocks, mut marks, mut stretch) = (Vec::new(), &function.statements[..], 0);
    for part in parts {
        let mut is_fallen_into = false;
        // Padding is a block of its own, so that what follows it after a jump is not taken to be fallen into.
        let goes_on = |one: &Instruction, next: &Instruction| {
            let is_plain = one.kind == Kind::Plain || one.kind.is_call();
            (is_plain || one.kind == Kind::Padding && next.kind == Kind::Padding)
                && !jumps_in.contains_key(&next.address)
        };
        for code in part.chunk_by(goes_on) {
            let (first, last) = (code[0], code[code.len() - 1]);
            let jumps_in = jumps_in.get(&first.address).copied().unwrap_or(0);
            stretch += usize::from(jumps_in > 0 || !is_fallen_into);
            let own;
            (own, marks) = marks.split_at(marks.partition_point(|mark| mark.address < last.end()));
            blocks.push(Block { code, marks: own, stretch, jumps_in, is_fallen_into });
            let is_filler =
                first.kind == Kind::Padding && last.kind == Kind::Padding && !is_fallen_into && jumps_in == 0;
            is_fallen_into = !is_filler && (last.kind.falls_through() || last.kind.is_call());
        }
    }
    Some(blocks)
}
