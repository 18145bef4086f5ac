//! Runs a unit's line program, and keeps the rows of wanted functions.

use std::collections::BTreeMap;

use gimli::{LittleEndian, SectionId};

use super::file::table_size;
use super::function::Position;
use super::index::CodeSpan;
use super::scopes::Outline;
use super::unit::Unit;

/// The position of the code from `address` up to the next line's. Files have the unit's numbers.
#[derive(Clone, Copy)]
pub struct Line {
    pub address: u64,
    pub position: Position,
}

/// The position of code that the line program does not cover.
pub const NOWHERE: Position = Position { line: 0, discriminator: 0, file: u32::MAX };

/// The lines of one range of a function.
struct Claim {
    start: u64,
    declaration_line: u32,
    /// How far after the declaration the nearest of the lines is.
    distance: u64,
    lines: Vec<Line>,
    marks: Vec<Line>,
}

/// The rows of one sequence that start a statement.
#[derive(Default)]
struct Marks {
    rows: Vec<Line>,
    /// The addresses of those that an ordinary row follows at once.
    overlaid: Vec<u64>,
}

impl Marks {
    /// Those of one function. Where GCC does not mark statements, it takes any line for one, and overlays none.
    fn within(&self, start: u64, end: u64) -> &[Line] {
        let overlaid = self.overlaid.get(self.overlaid.partition_point(|address| *address < start));
        if overlaid.is_none_or(|address| *address >= end) {
            return &[];
        }
        let rest = &self.rows[self.rows.partition_point(|mark| mark.address < start)..];
        &rest[..rest.partition_point(|mark| mark.address < end)]
    }
}

/// The lines of the ranges of some functions, by the end of the range.
pub struct Lines(BTreeMap<u64, Claim>);

impl Lines {
    /// `marked` says whether the unit's compiler marks statements.
    pub fn read(unit: &Unit, outlines: &[Outline], code: &CodeSpan, marked: bool) -> anyhow::Result<Self> {
        let claims = outlines.iter().flat_map(|outline| {
            let declaration_line = outline.scopes[0].declaration.line;
            outline.ranges.iter().map(move |range| {
                (
                    range.end,
                    Claim {
                        start: range.start,
                        declaration_line,
                        distance: u64::MAX,
                        lines: Vec::new(),
                        marks: Vec::new(),
                    },
                )
            })
        });
        let mut lines = Self(claims.collect());
        let Some(offset) = unit.root_offset(gimli::DW_AT_stmt_list) else { return Ok(lines) };
        let section = unit.file.section(SectionId::DebugLine);
        let bytes = section.read(offset, table_size(section, offset)?)?;
        let program = gimli::DebugLine::new(&bytes, LittleEndian);
        let mut rows =
            program.program(gimli::DebugLineOffset(0), unit.encoding.address_size, None, None)?.rows();
        let mut sequence: Vec<Line> = Vec::new();
        let mut marks = Marks::default();
        while let Some((_, row)) = rows.next_row()? {
            let address = row.address();
            if row.end_sequence() {
                if sequence.first().is_some_and(|first| code.holds(&(first.address..address))) {
                    sequence.push(Line { address, position: NOWHERE });
                    section.spend(64 * lines.offer(&sequence, &marks))?;
                }
                sequence.clear();
                marks.rows.clear();
                marks.overlaid.clear();
                continue;
            }
            // Of several rows at one address, the last describes the instruction.
            sequence.pop_if(|last| last.address == address);
            let line = row.line().map_or(0, |line| line.get() as u32);
            let position =
                Position { line, discriminator: row.discriminator() as u32, file: row.file_index() as u32 };
            sequence.push(Line { address, position });
            if marked && row.is_stmt() {
                marks.rows.push(Line { address, position });
            } else if marks.rows.last().is_some_and(|mark| mark.address == address) {
                marks.overlaid.push(address);
            }
        }
        Ok(lines)
    }

    /// The lines of the range that ends at `end`. The first may start before the range does.
    pub fn of(&self, end: u64) -> &[Line] {
        self.0.get(&end).map_or(&[], |claim| &claim.lines)
    }

    /// The marks of statements in the range that ends at `end`.
    pub fn marks(&self, end: u64) -> &[Line] {
        self.0.get(&end).map_or(&[], |claim| &claim.marks)
    }

    /// Gives each range its part of `sequence`, and returns how many ranges that were. A linker that
    /// folds functions keeps the lines of them all; those nearest to our function's declaration are its own.
    fn offer(&mut self, sequence: &[Line], marks: &Marks) -> u64 {
        let (start, end) = (sequence[0].address, sequence[sequence.len() - 1].address);
        let mut offered = 0;
        for (&claim_end, claim) in self.0.range_mut(start + 1..).take_while(|(_, claim)| claim.start < end) {
            let rest =
                &sequence[sequence.partition_point(|line| line.address <= claim.start).saturating_sub(1)..];
            let lines = &rest[..rest.partition_point(|line| line.address < claim_end)];
            let distances = lines.iter().map(|line| line.position.line.wrapping_sub(claim.declaration_line));
            let distance = distances.min().map_or(u64::MAX, u64::from);
            if distance < claim.distance {
                (claim.distance, claim.lines) = (distance, lines.to_vec());
                claim.marks = marks.within(claim.start, claim_end).to_vec();
            }
            offered += 1;
        }
        offered
    }
}
