//! What the user can change in a build so that a compiler gets more out of its profile.

use super::branches::Dropped;
use super::dialect::Dialect;
use super::names::{Names, is_legacy_rust};
use super::sampled::Sampled;
use crate::binary::dwarf::{Function, Producer};

/// A fault that touches less of the executed code than this is not worth a rebuild.
const NOTABLE: f64 = 0.1;

/// Advice on branch records that had to be left out.
pub fn on_recording(dropped: &Dropped) -> Option<String> {
    let percent = 100.0 * dropped.share();
    (dropped.share() > NOTABLE).then(|| format!("{percent:.0}% of the branch records do not fit the code and are left out; record all taken branches (-b or -j any), and check that this is the build that ran"))
}

/// Advice on the flags of the profiled build. A profile that is `by_probe` needs no discriminators.
pub fn on_build(sampled: &Sampled, by_probe: bool) -> Vec<String> {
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

    let lacks_discriminators = |producer| {
        notable(&|function| function.producer == producer)
            && !functions
                .iter()
                .any(|(function, _)| function.producer == producer && function.has_discriminators())
    };

    let mut advice = Vec::new();
    if described < (1.0 - NOTABLE) * all {
        let percent = 100.0 * (1.0 - described / all);
        advice.push(format!("{percent:.0}% of the executed code has no debug information and is left out; build all of it with -g"));
    }
    if notable(&|function| function.producer == Producer::Clang && function.declaration().line == 0) {
        advice.push("functions have no declaration line, as with -gline-tables-only alone, so the compiler cannot place their counts; add -fdebug-info-for-profiling".into());
    } else if !by_probe && lacks_discriminators(Producer::Clang) {
        advice.push("it has no discriminators, so the blocks of one line share a count; add -fdebug-info-for-profiling".into());
    }
    if lacks_discriminators(Producer::Rustc) {
        advice.push("it has no discriminators, so the rebuild misses most inlined calls; build it with RUSTC_BOOTSTRAP=1 and -Cdebuginfo=1 -Zdebuginfo-for-profiling".into());
    }
    if notable(&|function| {
        function.producer == Producer::Rustc
            && function.declaration().best_name().is_some_and(|name| is_legacy_rust(name))
    }) {
        advice.push("it has Rust's legacy names, which the rebuild will not match; build it with -Csymbol-mangling-version=v0 and record again".into());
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
        Dialect::Gcc(16..) => "rename them, or give their files different base names",
        Dialect::Gcc(_) => "rename them, or use GCC 16, or --qualified-names with openEuler's GCC",
    };
    Some(format!(
        "several functions are called {first}{others}, and the compiler gives them the same counts; {remedy}"
    ))
}
