//! The hottest functions and their hottest source lines, for people to read.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::coverage::Heat;
use super::model::Name;
use super::sampled::Sampled;
use crate::binary::dwarf::Function;

const FUNCTIONS: usize = 30;
const LINES: usize = 12;

/// A function among the hottest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HotFunction {
    /// Its mangled name.
    pub name: Name,
    /// Its share of all executed code, from 0 to 1.
    pub share: f64,
    /// Its hottest lines, those of inlined callees included, the hottest first.
    pub lines: Vec<HotLine>,
}

/// A line among a function's hottest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HotLine {
    /// The path of its file, as the compiler saw it.
    pub file: Name,
    /// Its number.
    pub line: u32,
    /// The count that a profile gives it.
    pub count: u64,
    /// Its share of all executed code, from 0 to 1.
    pub share: f64,
}

/// The hottest functions of `sampled`, the hottest first.
pub fn hottest(sampled: &Sampled) -> Vec<HotFunction> {
    let mut functions: Vec<_> = sampled.weighed().collect();
    let total: f64 = functions.iter().map(|(_, weight)| *weight as f64).sum();
    functions.sort_by_key(|(_, weight)| Reverse(*weight));
    let describe = |(function, weight): (&Function, u64)| {
        let symbol = sampled.symbols.containing(function.entry).map(|symbol| &symbol.name);
        HotFunction {
            name: symbol.or(function.declaration().best_name()).cloned().unwrap_or_default(),
            share: weight as f64 / total,
            lines: lines(sampled, function, total),
        }
    };
    functions.into_iter().take(FUNCTIONS).map(describe).collect()
}

fn lines(sampled: &Sampled, function: &Function, total: f64) -> Vec<HotLine> {
    let mut lines = BTreeMap::<_, Heat>::new();
    for row in function.rows.iter().filter(|row| row.position.line != 0) {
        if let Some(heat) = sampled.coverage.heat(row.start..row.end).filter(|heat| heat.count > 0) {
            let sum = lines.entry((row.position.line, function.file(row.position))).or_default();
            *sum = Heat { count: sum.count.max(heat.count), weight: sum.weight.saturating_add(heat.weight) };
        }
    }
    let mut lines: Vec<_> = lines.into_iter().collect();
    lines.sort_by_key(|(_, heat)| Reverse(heat.weight));
    let describe = |((line, file), heat): ((u32, &Name), Heat)| HotLine {
        file: file.clone(),
        line,
        count: heat.count,
        share: heat.weight as f64 / total,
    };
    lines.into_iter().take(LINES).map(describe).collect()
}
