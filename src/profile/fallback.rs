//! Chooses the inlined calls whose counts must also be in a top-level record.
//!
//! Up to release 15, GCC loses the counts of an inlined call unless it inlines that call again before it reads
//! them. It does so by itself for a tiny callee, and otherwise only where the profile's names and depth allow.

use std::collections::BTreeMap;

use super::dialect::Dialect;
use super::model::Name;
use super::names::Names;
use crate::binary::dwarf::Function;

/// GCC inlines early twice before it reads the counts, each time one call deep.
const REPEATED_DEPTH: usize = 2;

/// The code of a function that GCC inlines early without being asked, as it does most of C++'s wrappers.
const TINY_BYTES: u64 = 8;

/// The code that stays in a caller for a callee that is not tiny.
const CALL_BYTES: u64 = 5;

/// The name of the top-level record for each scope of `function` that needs one, by the scope's index.
pub fn records(function: &Function, dialect: Dialect, names: &Names, is_recursive: bool) -> BTreeMap<usize, Name> {
    let mut records = BTreeMap::new();
    if !matches!(dialect, Dialect::Gcc(..=15)) {
        return records;
    }
    let sizes = early_sizes(function);
    // How many more calls GCC will follow from each scope.
    // In a cycle of calls the first round finds the callees not yet ready.
    let mut reach = vec![REPEATED_DEPTH - usize::from(is_recursive)];
    for (index, scope) in function.scopes.iter().enumerate().skip(1) {
        let left = reach[scope.parent.unwrap_or(0) as usize].checked_sub(1);
        let left = left.filter(|_| names.is_repeatable(function, &scope.declaration));
        let is_lost = left.is_none() && sizes[index] > TINY_BYTES;
        let record = is_lost.then(|| names.out_of_line(&scope.declaration)).flatten();
        reach.push(if record.is_some() { REPEATED_DEPTH } else { left.unwrap_or(0) });
        records.extend(record.map(|name| (index, name)));
    }
    records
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
