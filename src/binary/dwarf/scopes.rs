//! Finds the functions of a unit that hold wanted addresses, with their trees of inlined calls.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::ensure;
use gimli::Attribute;

use super::declarations::Declarations;
use super::file::Slice;
use super::function::{Position, Scope};
use super::index::{CodeSpan, take_within};
use super::unit::{Unit, find, number};

/// Deeper nesting is damage, and would overflow the stack of whoever walks the tree by recursion.
const MAX_DEPTH: usize = 512;

/// Entries can share one long list of ranges, so a small unit could otherwise fill our memory.
const MAX_INLINED_RANGES: usize = 1 << 20;

/// A function before its lines are known. Files still have the unit's numbers.
pub struct Outline {
    /// In the order of addresses, and without overlap.
    pub ranges: Vec<Range<u64>>,
    pub entry: u64,
    pub scopes: Vec<Scope>,
    /// The code of each inlined call, with the index of its scope.
    pub inlined: Vec<(Range<u64>, u32)>,
}

/// An entry whose children are being read.
struct Open {
    depth: isize,
    /// The indices of its function and its scope, if the function is wanted.
    scope: Option<(usize, u32)>,
}

/// Outlines the functions that hold any of `wanted`, and takes their addresses out of it. Where the
/// linker has folded identical functions, the first stands for all.
pub fn outline<'a>(
    unit: &'a Unit<'a>,
    declarations: &mut Declarations<'a>,
    code: &CodeSpan,
    wanted: &mut BTreeSet<u64>,
) -> anyhow::Result<Vec<Outline>> {
    let mut outlines: Vec<Outline> = Vec::new();
    let mut open: Vec<Open> = Vec::new();
    let (mut attributes, mut ranges) = (Vec::new(), Vec::new());
    let mut entries = unit.entries(unit.root.offset());
    while !entries.is_empty() {
        let (offset, depth) = (entries.next_offset(), entries.next_depth());
        let Some(abbreviation) = entries.read_abbreviation()? else {
            open.pop_if(|innermost| innermost.depth + 1 == depth);
            continue;
        };
        let specifications = abbreviation.attributes();
        let has_code =
            || specifications.iter().any(|it| matches!(it.name(), gimli::DW_AT_low_pc | gimli::DW_AT_ranges));
        let scope = match (abbreviation.tag(), open.last().and_then(|innermost| innermost.scope)) {
            (gimli::DW_TAG_subprogram, _) if wanted.is_empty() && open.is_empty() => break,
            (gimli::DW_TAG_subprogram, _) if has_code() => {
                entries.read_attributes(specifications, &mut attributes)?;
                unit.ranges(&attributes, &mut ranges)?;
                ranges.retain(|range| code.holds(range));
                if ranges.iter().map(|range| take_within(wanted, range).count()).sum::<usize>() > 0 {
                    let declaration = declarations.at((unit.file, unit.extent.start + offset.0 as u64))?;
                    outlines.push(Outline::new(
                        &ranges,
                        Scope { declaration, parent: None, call: Position::default() },
                    ));
                    Some((outlines.len() - 1, 0))
                } else {
                    None
                }
            }
            (gimli::DW_TAG_inlined_subroutine, Some((function, parent))) => {
                entries.read_attributes(specifications, &mut attributes)?;
                unit.ranges(&attributes, &mut ranges)?;
                let declaration = declarations.at(match find(&attributes, gimli::DW_AT_abstract_origin) {
                    Some(origin) => unit.target(origin)?,
                    None => (unit.file, unit.extent.start + offset.0 as u64),
                })?;
                let Outline { scopes, inlined, .. } = &mut outlines[function];
                let index = scopes.len() as u32;
                ensure!(inlined.len() < MAX_INLINED_RANGES, "a function has implausibly many inlined parts");
                scopes.push(Scope { declaration, parent: Some(parent), call: call_site(&attributes) });
                inlined.extend(ranges.iter().map(|range| (range.clone(), index)));
                Some((function, index))
            }
            // Nothing is skipped with its children: GCC puts a lambda's code inside its type.
            _ => {
                entries.skip_attributes(specifications)?;
                continue;
            }
        };
        if abbreviation.has_children() {
            ensure!(open.len() < MAX_DEPTH, "calls are inlined over {MAX_DEPTH} deep");
            open.push(Open { depth, scope });
        }
    }
    Ok(outlines)
}

fn call_site(attributes: &[Attribute<Slice>]) -> Position {
    Position {
        line: number(attributes, gimli::DW_AT_call_line).unwrap_or(0),
        discriminator: number(attributes, gimli::DW_AT_GNU_discriminator).unwrap_or(0),
        file: number(attributes, gimli::DW_AT_call_file).unwrap_or(u32::MAX),
    }
}

impl Outline {
    /// Both compilers list first the range that the function is entered by.
    fn new(listed: &[Range<u64>], body: Scope) -> Self {
        let mut ranges = listed.to_vec();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, previous| next.start < previous.end);
        Self { ranges, entry: listed[0].start, scopes: vec![body], inlined: Vec::new() }
    }
}
