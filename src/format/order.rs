//! A symbol order for lld's `--symbol-ordering-file`, which puts the code that ran on few pages.

use std::collections::BTreeSet;

use crate::profile::sampled::Sampled;

/// The file's bytes: every function that ran, those with the most executions per byte first.
///
/// Sorting by density puts any given share of the executions on the fewest pages.
pub fn write(sampled: &Sampled) -> Vec<u8> {
    let mut functions: Vec<_> = (sampled.code.extents().iter())
        .filter_map(|extent| {
            let symbol = sampled.symbols.containing(extent.range.start)?;
            let weight = sampled.coverage.weight(std::slice::from_ref(&extent.range));
            (weight > 0).then_some((weight as f64 / symbol.size as f64, &*symbol.name))
        })
        .collect();
    functions.sort_by(|a, b| b.0.total_cmp(&a.0));
    // lld warns of a repeated name, and the file has no escapes.
    let mut seen = BTreeSet::new();
    let names = functions.into_iter().map(|(_, name)| name);
    let names = names.filter(|name| !name.contains(char::is_control) && seen.insert(*name));
    names.flat_map(|name| [name, "\n"]).collect::<String>().into_bytes()
}
