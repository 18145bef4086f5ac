//! What the user can change in a build so that a compiler gets more out of its profile.

use super::branches::Dropped;
use super::dialect::Dialect;
use super::names::{Names, is_legacy_rust};
use super::sampled::Sampled;
use crate::binary::dwarf::{Function, Producer};

/// A fault that touches less of the executed code than this is not worth a rebuild.
const NOTABLE: f64 = 0.1;

/// Advice on the recording and on the flags of the profiled build.
pub fn on_build(sampled: &Sampled, dropped: &Dropped) -> Vec<String> {
    let functions: Vec<_> = sampled.weighed().collect();
    let described: f64 = functions.iter().map(|(_, weight)| *weight as f64).sum();
    let all: f64 = sampled
        .code
        .extents()
        .iter()
        .map(|extent| sampled.coverage.weight(std::slice::from_ref(&extent.range)) as f64)
        .sum();
    let notable = |test: &dyn Fn(&Function) -> bool| {
        let weights =
            functions.iter().filter(|(function, _)| test(function)).map(|(_, weight)| *weight as f64);
        weights.sum::<f64>() > NOTABLE * described
    };
    let from_clang = |function: &Function| function.producer == Producer::Clang;
    let discriminates = |function: &Function| function.rows.iter().any(|row| row.position.discriminator != 0);

    let mut advice = Vec::new();
    if described < (1.0 - NOTABLE) * all {
        let percent = 100.0 * (1.0 - described / all);
        advice.push(format!("{percent:.0}% of the executed code has no debug information and is left out; build all of it with -g"));
    }
    if notable(&|function| from_clang(function) && function.declaration().line == 0) {
        advice.push("functions have no declaration line, as with -gline-tables-only alone, so the compiler cannot place their counts; add -fdebug-info-for-profiling".into());
    } else if notable(&from_clang)
        && !functions.iter().any(|(function, _)| from_clang(function) && discriminates(function))
    {
        advice.push("it has no discriminators, so the blocks of one line share a count; add -fdebug-info-for-profiling".into());
    }
    let from_rustc = |function: &Function| function.producer == Producer::Rustc;
    if notable(&|function| from_rustc(function) && function.declaration().linkage_name.is_none()) {
        advice.push(
            "Rust functions have no linkage names, so inlined ones get no counts; build with -Cdebuginfo=1"
                .into(),
        );
    }
    if notable(&|function| {
        from_rustc(function) && function.declaration().best_name().is_some_and(|name| is_legacy_rust(name))
    }) {
        advice.push("it has Rust's legacy names, which the rebuild will not match; build it with -Csymbol-mangling-version=v0 and record again".into());
    }
    if dropped.share() > NOTABLE {
        let percent = 100.0 * dropped.share();
        advice.push(format!("{percent:.0}% of the branch records do not fit the code and are left out; record all taken branches (-b or -j any), and check that this is the build that ran"));
    }
    advice
}

/// Advice on functions that the compiler of `dialect` cannot tell apart.
pub fn on_names(names: &Names, dialect: Dialect) -> Option<String> {
    let confused = names.confused();
    let first = confused.first()?;
    let others = match confused.len() - 1 {
        0 => String::new(),
        more => format!(" (and {more} more such names)"),
    };
    let remedy = match dialect {
        Dialect::Llvm { .. } => "add -funique-internal-linkage-names to both builds",
        Dialect::Gcc(_) => "rename them, or use GCC 16, or --qualified-names with openEuler's GCC",
    };
    Some(format!(
        "several functions are called {first}{others}, and the compiler gives them the same counts; {remedy}"
    ))
}
