//! Finds the scope of each statement that GCC marked in the line table.
//!
//! Marks take no room, so several scopes can have theirs at one address. Each is then known by its source.

use super::declarations::Declarations;
use super::function::Statement;
use super::lines::Lines;
use super::scopes::Outline;
use crate::address::LinkAddress;

/// Where more scopes than this meet, marks are left out, so that a damaged file cannot keep us busy.
const MOST_SCOPES: usize = 256;

/// The statements of a function whose inlined ranges are sorted by their start.
pub fn place(
    outline: &Outline,
    lines: &Lines,
    declarations: &mut Declarations,
) -> anyhow::Result<Vec<Statement>> {
    let mut inlined = outline.inlined.iter().peekable();
    // The scopes that reach the address, if only with their end, and how far they go.
    let mut near = vec![(0, u64::MAX)];
    let mut statements = Vec::new();
    let marks = outline
        .ranges
        .iter()
        .flat_map(|range| lines.marks(range.end).chunk_by(|a, b| a.address == b.address));
    for marks in marks {
        let address = marks[0].address;
        while let Some((code, scope)) = inlined.next_if(|(code, _)| code.start <= address) {
            near.push((*scope, code.end));
        }
        near.retain(|&(_, end)| end >= address);
        if near.len() > MOST_SCOPES {
            break;
        }
        for mark in marks {
            let file = declarations.path(mark.position.file)?;
            let distance = |scope: u32| {
                let declaration = &outline.scopes[scope as usize].declaration;
                let distance = mark.position.line.checked_sub(declaration.first_line())?;
                (base_name(declaration.file.as_deref()) == base_name(file.as_deref())).then_some(distance)
            };
            // Of two calls of one function, the one that goes on is the likelier.
            let scopes =
                near.iter().filter_map(|&(scope, end)| Some((distance(scope)?, end == address, scope)));
            statements.extend(scopes.min().map(|(.., scope)| Statement {
                address: LinkAddress(address),
                scope,
                position: mark.position,
            }));
        }
    }
    statements.shrink_to_fit();
    Ok(statements)
}

/// Under LTO, declarations and lines come from different units, which can spell a path differently.
fn base_name(path: Option<&str>) -> Option<&str> {
    path?.rsplit('/').next()
}
