//! Finds the lines that mislead GCC 11 and 12, which give one count to everything on a line.
//!
//! The line of a `for` holds code that runs before the loop and code that runs in it. With the larger count,
//! the loop seems never to repeat, and GCC 12 scales the whole function down to make up for it. With no count,
//! GCC derives both from the blocks around them.

use super::code::Code;
use super::model::{Body, Location};
use crate::binary::decode::{Instruction, Kind};
use crate::binary::dwarf::Row;

/// How the rows of one line differ.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    /// The smallest count among them.
    least: u64,
    /// The largest.
    most: u64,
    /// The smallest count among its statements, each with its copies added up.
    least_statement: u64,
    /// Whether one of them ends a loop that ran.
    repeats: bool,
}

impl Spread {
    /// That of one row, which ran `count` times.
    pub fn of(row: &Row, count: u64, code: &Code) -> Self {
        let extent = code.extent(row.start).filter(|_| count > 0);
        let rest = extent.and_then(|extent| extent.instructions.get(extent.index(row.start)?..));
        let goes_back = |one: &Instruction| {
            one.kind == Kind::ConditionalJump && one.target.is_some_and(|to| to <= one.address)
        };
        let repeats = rest.unwrap_or_default().iter().take_while(|one| one.address < row.end).any(goes_back);
        Self { least: count, most: count, least_statement: u64::MAX, repeats }
    }

    /// Takes in another row.
    pub fn widen(&mut self, other: Self) {
        self.least = self.least.min(other.least);
        self.most = self.most.max(other.most);
        self.repeats |= other.repeats;
    }

    /// Takes in the count of one of the line's statements.
    pub fn add_statement(&mut self, count: u64) {
        self.least_statement = self.least_statement.min(count);
    }

    /// How often the line ran, if it ends a loop.
    pub fn turns(&self) -> u64 {
        if self.repeats { self.most } else { 0 }
    }

    /// Removes the line at `location` if it misleads, and another line can speak for its loop. So can an inlined
    /// call, which `entered` gives with its place. Says whether it did.
    pub fn omit_if_blurred(
        &self,
        location: Location,
        body: &mut Body,
        entered: impl Iterator<Item = (Location, u64)>,
    ) -> bool {
        let count = body.lines.get(&location).map_or(0, |line| line.count);
        let lines = body.lines.iter().map(|(at, line)| (*at, line.count));
        let mut others = lines.chain(entered).filter(|(at, _)| *at != location);
        let is_rolled = self.repeats && self.least < count / 2;
        let is_unrolled = count > 0 && self.most.max(self.least_statement) <= count / 2;
        (is_rolled || is_unrolled)
            && others.any(|(_, other)| other > count / 4 * 3)
            && body.lines.remove(&location).is_some()
    }
}
