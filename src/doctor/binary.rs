//! Reads a binary as a roll would, at addresses spread over its code.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::Finding;
use super::Grade::{Fatal, Fine, Lacking};
use crate::address::LinkAddress;
use crate::binary::Binary;
use crate::binary::dwarf::{DebugInfo, Function, Producer};
use crate::binary::probes::Probes;
use crate::binary::search::Search;
use crate::binary::symbols::Symbols;
use crate::profile::names::is_legacy_rust;

/// The addresses that are looked up in each segment. Each may cost the reading of a unit.
const ADDRESSES: u64 = 400;

/// With less of its functions' code described than this, a part was built without `-g`.
const MOST: f64 = 0.8;

pub fn examine(path: &Path, search: &Search) -> Vec<Finding> {
    let binary = match Binary::open(path) {
        Ok(binary) => Arc::new(binary),
        Err(error) => {
            let text = format!("{error:#}. Give the path of a compiled program or library");
            return vec![Finding::new(Fatal, "file", text)];
        }
    };
    let id = binary.id.build_id().map(ToString::to_string);
    let no_id = "none, so perf's recordings and debug files are harder to match. Link with -Wl,--build-id";
    let mut findings = vec![Finding::of("build id", Lacking, id.ok_or(no_id.into()))];

    let symbols = Symbols::read(&binary, search);
    let spread = binary.elf.text().flat_map(|text| {
        let step = text.size.div_ceil(ADDRESSES).max(1);
        (0..text.size).step_by(step as usize).map(|offset| LinkAddress(text.address.0.wrapping_add(offset)))
    });
    let addresses: Vec<_> = spread.take(4 * ADDRESSES as usize).collect();
    let read = DebugInfo::open(binary.clone(), search).map(|mut info| (info.functions(&addresses), info));
    let (functions, info) = match read {
        Ok((functions, info)) if !functions.is_empty() => (functions, info),
        other => {
            let fault = other.map_or_else(
                |error| Some(format!("{error:#}")),
                |(_, info)| Some(info.fault()?.message.clone()),
            );
            let text =
                fault.unwrap_or("its debug information describes no function; build it with -g".into());
            findings.push(Finding::new(Fatal, "line tables", text));
            return findings;
        }
    };
    findings.push(line_tables(&info, &functions, &symbols, &addresses));

    let mut by_compiler = BTreeMap::<_, Vec<&Function>>::new();
    functions.iter().for_each(|function| by_compiler.entry(function.producer).or_default().push(function));
    let (producer, functions) = by_compiler
        .into_iter()
        .max_by_key(|(producer, functions)| (*producer != Producer::Other, functions.len()))
        .unwrap_or((Producer::Other, Vec::new()));
    findings.push(compiler(producer, &functions));
    findings.push(discriminators(producer, &functions));
    let has_probes = Probes::are_in(&binary.elf) || Probes::are_in(&info.file().elf);
    findings.push(match (has_probes, producer) {
        (true, _) => Finding::new(Fine, "pseudo probes", "present; rebuild with -fpseudo-probe-for-profiling too"),
        (false, Producer::Clang) => Finding::new(
            Lacking,
            "pseudo probes",
            "none. They are optional, and keep counts true through optimisation: add -fpseudo-probe-for-profiling to both builds",
        ),
        (false, _) => Finding::new(Fine, "pseudo probes", "none, as only Clang has them"),
    });
    findings
}

fn line_tables(
    info: &DebugInfo,
    functions: &[Arc<Function>],
    symbols: &Symbols,
    addresses: &[LinkAddress],
) -> Finding {
    // The C library's start-up code has no debug information, and is most of a tiny program.
    let is_own =
        |&&address: &&LinkAddress| symbols.containing(address).is_some_and(|symbol| symbol.size > 64);
    let own: Vec<_> = addresses.iter().filter(is_own).collect();
    let described = own.iter().filter(|&&&address| functions.iter().any(|one| one.row_at(address).is_some()));
    let share = if own.is_empty() { 1.0 } else { described.count() as f64 / own.len() as f64 };
    let found = match info.fault() {
        Some(fault) => Err(fault.message.clone()),
        None if share < MOST => {
            Err(format!("for about {:.0}% of the code; build all of it with -g", 100.0 * share))
        }
        None => Ok(format!("in {}", info.file().path.display())),
    };
    Finding::of("line tables", Lacking, found)
}

fn compiler(producer: Producer, functions: &[&Function]) -> Finding {
    let most =
        |test: fn(&Function) -> bool| 2 * functions.iter().filter(|one| test(one)).count() > functions.len();
    let is_legacy =
        |function: &&Function| function.declaration().best_name().is_some_and(|name| is_legacy_rust(name));
    let found = match producer {
        Producer::Gcc(release) => Ok(format!("GCC {release}")),
        Producer::Clang if most(|function| function.declaration().line == 0) => {
            Err("Clang, without the declaration lines that place counts. Add -fdebug-info-for-profiling"
                .into())
        }
        Producer::Clang => Ok("Clang".into()),
        // The standard library comes built, and may have either kind of name.
        Producer::Rustc if functions.iter().any(is_legacy) => {
            Err("rustc, with legacy names that the rebuild will not match. Add -Csymbol-mangling-version=v0"
                .into())
        }
        Producer::Rustc => Ok("rustc".into()),
        Producer::Other => {
            Err("not GCC, Clang or rustc, which alone read these profiles. Try --format bolt".into())
        }
    };
    Finding::of("compiler", Lacking, found)
}

fn discriminators(producer: Producer, functions: &[&Function]) -> Finding {
    let remedy = match producer {
        Producer::Clang => "Add -fdebug-info-for-profiling",
        Producer::Rustc => "Add -Zdebuginfo-for-profiling, with RUSTC_BOOTSTRAP=1",
        Producer::Gcc(_) | Producer::Other => "Build with -O2 -g, without -gstrict-dwarf below DWARF 4",
    };
    let found = match functions.iter().any(|one| one.has_discriminators()) {
        true => Ok("present".into()),
        false => Err(format!("none, so the blocks of one line share a count. {remedy}")),
    };
    Finding::of("discriminators", Lacking, found)
}
