//! Chooses the inlined calls whose counts must also be in a top-level record.
//!
//! Up to release 15, GCC loses the counts of an inlined call unless it inlines that call again before it reads
//! them. It does so by itself for a tiny callee, and otherwise only where the profile's names and depth allow.

use std::collections::BTreeMap;

use foldhash::HashSet;

use super::dialect::Dialect;
use super::model::{Body, Name};
use super::names::Names;
use super::sampled::Sampled;
use crate::binary::dwarf::Function;

/// GCC inlines early twice before it reads the counts, each time one call deep.
const REPEATED_DEPTH: usize = 2;

/// The code of a function that GCC inlines early without being asked, as it does most of C++'s wrappers.
const TINY_BYTES: u64 = 8;

/// The code that stays in a caller for a callee that is not tiny.
const CALL_BYTES: u64 = 5;

/// What the calls that ran tell of how GCC will inline.
pub struct Fallbacks<'a> {
    names: &'a Names,
    is_needed: bool,
    /// Each caller and callee of a call that was not inlined.
    called: HashSet<(Name, Name)>,
    /// The records of the functions that are called by a callee that they inlined.
    recursive: HashSet<Name>,
}

impl<'a> Fallbacks<'a> {
    pub fn new(sampled: &Sampled, dialect: Dialect, names: &'a Names) -> Self {
        let is_needed = matches!(dialect, Dialect::Gcc(..=15));
        let (mut called, mut recursive) = (HashSet::default(), HashSet::default());
        let calls = sampled
            .flow
            .transfers
            .iter()
            .filter(|transfer| is_needed && transfer.count > 0)
            .filter_map(|transfer| {
                let (callee, from) = (&sampled.functions[sampled.entered_at(transfer.to)?], transfer.from?);
                let function = &sampled.functions[sampled.function_at(from)?];
                Some((function, &*function.scopes[function.row_at(from)?.scope as usize].declaration, callee))
            });
        for (function, caller, callee) in calls.filter(|(_, caller, callee)| *caller != callee.declaration())
        {
            called.insert((names.of(caller), names.of(callee.declaration())));
            if function.entry == callee.entry {
                recursive.insert(names.top_level(function.declaration()));
            }
        }
        Self { names, is_needed, called, recursive }
    }

    /// Whether the function of this `record` calls itself by way of a callee that it inlined.
    pub fn is_recursive(&self, record: &Name) -> bool {
        self.recursive.contains(record)
    }

    /// The name of the top-level record for each scope of `function` that needs one, by the scope's index.
    pub fn records(&self, function: &Function) -> BTreeMap<usize, Name> {
        let (names, mut records) = (self.names, BTreeMap::new());
        if !self.is_needed {
            return records;
        }
        let sizes = early_sizes(function);
        // In a cycle of calls, the first round finds the callees not yet compiled.
        let rounds =
            REPEATED_DEPTH - usize::from(self.is_recursive(&names.top_level(function.declaration())));
        // How many more calls GCC will follow from each scope, and whether it is part of a record here.
        let mut reach = vec![(rounds, false)];
        for (index, scope) in function.scopes.iter().enumerate().skip(1) {
            let parent = scope.parent.unwrap_or(0) as usize;
            let (left, is_copied) = reach[parent];
            let left = left.checked_sub(1).filter(|_| names.is_repeatable(function, &scope.declaration));
            let call = || (names.of(&function.scopes[parent].declaration), names.of(&scope.declaration));
            let is_lost =
                left.is_none() && sizes[index] > TINY_BYTES || is_copied && self.called.contains(&call());
            let record = is_lost.then(|| names.out_of_line(&scope.declaration)).flatten();
            reach.push(if record.is_some() {
                (REPEATED_DEPTH, true)
            } else {
                (left.unwrap_or(0), is_copied)
            });
            records.extend(record.map(|name| (index, name)));
        }
        records
    }

    /// What a top-level record gets of the inlined `body` of `name`. A call that is made out of line elsewhere is
    /// left out: GCC would inline it for every caller, and those others would lose their counts.
    pub fn copy(&self, name: &Name, body: &Body) -> Body {
        let kept = body
            .inlined
            .iter()
            .filter(|((_, callee), _)| !self.called.contains(&(name.clone(), callee.clone())));
        let inlined = kept.map(|(call, callee)| (call.clone(), self.copy(&call.1, callee).into())).collect();
        Body { lines: body.lines.clone(), inlined, ..*body }
    }
}

/// The size of each scope's code when only tiny callees have been inlined into it.
fn early_sizes(function: &Function) -> Vec<u64> {
    let mut sizes = vec![0u64; function.scopes.len()];
    for row in &function.rows {
        sizes[row.scope as usize] += row.end.0 - row.start.0;
    }
    for (index, scope) in function.scopes.iter().enumerate().skip(1).rev() {
        sizes[scope.parent.unwrap_or(0) as usize] +=
            if sizes[index] > TINY_BYTES { CALL_BYTES } else { sizes[index] };
    }
    sizes
}
