//! Turns one unit into tables of functions, by laying its lines over its inlined calls.

use std::collections::{BTreeSet, BinaryHeap};
use std::sync::Arc;

use foldhash::HashMap;

use super::declarations::Declarations;
use super::function::{Function, Position, Row};
use super::index::CodeSpan;
use super::lines::{Lines, NOWHERE};
use super::producer::Producer;
use super::scopes::{self, Outline};
use super::statements;
use super::unit::Unit;
use crate::address::LinkAddress;

/// The functions of a loaded unit that hold any of `wanted`. Their addresses are taken out of it.
pub fn functions(unit: &Unit, code: &CodeSpan, wanted: &mut BTreeSet<u64>) -> anyhow::Result<Vec<Function>> {
    let producer = unit.root_string(gimli::DW_AT_producer)?.unwrap_or_default();
    let mut declarations = Declarations::new(unit, producer.starts_with(b"GNU GIMPLE"));
    let outlines = scopes::outline(unit, &mut declarations, code, wanted)?;
    if outlines.is_empty() {
        return Ok(Vec::new());
    }
    let producer = Producer::parse(&String::from_utf8_lossy(&producer));
    let lines = Lines::read(unit.home(), &outlines, code, matches!(producer, Producer::Gcc(_)))?;
    let language = unit.language();
    let finish = |mut outline: Outline| {
        let mut rows = rows(&mut outline, &lines);
        let mut statements = statements::place(&outline, &lines, &mut declarations)?;
        let calls = outline.scopes.iter_mut().skip(1).map(|scope| &mut scope.call);
        let positions = calls.chain(rows.iter_mut().map(|row| &mut row.position));
        let positions = positions.chain(statements.iter_mut().map(|statement| &mut statement.position));
        let files = number_files(positions, &mut declarations)?;
        let ranges =
            outline.ranges.iter().map(|range| LinkAddress(range.start)..LinkAddress(range.end)).collect();
        outline.scopes.shrink_to_fit();
        let (entry, scopes) = (LinkAddress(outline.entry), outline.scopes);
        Ok(Function { ranges, entry, producer, language, scopes, rows, statements, files })
    };
    outlines.into_iter().map(finish).collect()
}

/// Cuts the function wherever its line or its innermost scope changes.
fn rows(outline: &mut Outline, lines: &Lines) -> Vec<Row> {
    outline.inlined.sort_unstable_by_key(|(range, _)| range.start);
    let mut inlined = outline.inlined.iter().filter(|(code, _)| !code.is_empty()).peekable();
    // Scopes that have begun, with their ends. In preorder the innermost has the greatest index.
    let mut begun = BinaryHeap::new();
    let mut rows: Vec<Row> = Vec::new();
    for range in &outline.ranges {
        let mut lines = lines.of(range.end).iter().peekable();
        let (mut start, mut position) = (range.start, NOWHERE);
        while start < range.end {
            while let Some(line) = lines.next_if(|line| line.address <= start) {
                position = line.position;
            }
            while let Some((code, scope)) = inlined.next_if(|(code, _)| code.start <= start) {
                begun.push((*scope, code.end));
            }
            while begun.peek().is_some_and(|&(_, end)| end <= start) {
                begun.pop();
            }
            let (scope, scope_end) = begun.peek().copied().unwrap_or((0, u64::MAX));
            let next_line = lines.peek().map_or(u64::MAX, |line| line.address);
            let next_scope = inlined.peek().map_or(u64::MAX, |(code, _)| code.start);
            let end = range.end.min(scope_end).min(next_line).min(next_scope);
            match rows.last_mut() {
                Some(last) if start > range.start && (last.scope, last.position) == (scope, position) => {
                    last.end = LinkAddress(end);
                }
                _ => rows.push(Row { start: LinkAddress(start), end: LinkAddress(end), scope, position }),
            }
            start = end;
        }
    }
    rows.shrink_to_fit();
    rows
}

/// Replaces the unit's numbers of files by indices into a list of the function's own, which it returns.
fn number_files<'a>(
    positions: impl Iterator<Item = &'a mut Position>,
    declarations: &mut Declarations,
) -> anyhow::Result<Vec<Arc<str>>> {
    let mut files = vec![Arc::default()];
    let mut indices: HashMap<u32, u32> = HashMap::default();
    for position in positions {
        position.file = match indices.get(&position.file) {
            Some(&index) => index,
            None => {
                let index = declarations.path(position.file)?.map_or(0, |path| {
                    files.push(path);
                    files.len() as u32 - 1
                });
                indices.insert(position.file, index);
                index
            }
        };
    }
    Ok(files)
}
