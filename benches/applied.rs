//! Prints how much of the larger test programs' profiles the compilers apply. `scripts/bench-applied` runs it.

#[path = "../tests/support/mod.rs"]
mod support;

use std::collections::HashSet;
use std::process::Command;

use afdo_live::binary::demangle;
use support::applied::{Applied, weight};
use support::recorded::Build;
use support::run;
use support::sightings::stem;

fn main() {
    let gcc_16 = std::env::var("GCC_16").expect("run scripts/bench-applied, which sets GCC_16");
    let thin = ["-flto=thin", "-fuse-ld=lld", "-Wl,--icf=all"];
    let builds = [
        ("Clang", Build::clang("logs", &[])),
        ("Clang, ThinLTO, folded code", Build::clang("logs", &thin)),
        ("GCC", Build::gcc("logs", &[])),
        ("GCC, LTO", Build::gcc("logs", &["-flto"])),
        ("GCC 16", Build::new("logs", &gcc_16, &["-g"])),
        ("GCC 16, LTO", Build::new("logs", &gcc_16, &["-g", "-flto"])),
        ("rustc", Build::rustc("search", &[])),
        ("rustc, one codegen unit", Build::rustc("search", &["-Ccodegen-units=1"])),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    println!(
        "| Build | Applied | Read at its own line | Wrong counts | Wrong names |\n|---|---|---|---|---|"
    );
    for (title, build) in
        builds.iter().filter(|(title, _)| wanted.is_empty() || wanted.iter().any(|one| one == title))
    {
        let recorded = build.record();
        let applied = build.apply(&recorded);
        if *title == "GCC" {
            print_row("GCC, itself built with a profile", build.apply(&build.record_again(&applied)));
        }
        let mut within_reach = applied.records.clone();
        let limit = if build.compiler == "rustc" {
            let prebuilt = prebuilt_functions();
            within_reach.retain(|record| !prebuilt.contains(record.outermost()));
            Some("the prebuilt library")
        } else if build.compiler == gcc_16 {
            let refused = refused_structors(&applied.output);
            within_reach.retain(|record| {
                let path = record.callers.iter().map(|(name, _)| name).chain([&record.name]);
                !path.skip(1).any(|name| refused.contains(name.as_str()))
            });
            Some("inlined constructors and destructors")
        } else {
            None
        };
        let applied = print_row(title, applied);
        if let Some(limit) = limit {
            print_row(&format!("{title}, without {limit}"), applied.of(within_reach));
        }
    }
}

/// Also names, on standard error, the functions with the most counts that were not applied.
fn print_row(title: &str, applied: Applied) -> Applied {
    let total = weight(&applied.records);
    for (name, sum) in applied.missed.iter().take(5) {
        eprintln!(
            "{title}: missed {:.1}% in {:.120}",
            100.0 * *sum as f64 / total as f64,
            demangle::plain(name)
        );
    }
    let (percent, read) = (applied.percent, applied.percent_read);
    let [miscounted, misnamed] = applied.controls();
    println!("| {title} | {percent:.1}% | {read:.1}% | {miscounted:.1}% | {misnamed:.1}% |");
    applied
}

/// The functions that rustc links as machine code from its own folder, and so never compiles.
fn prebuilt_functions() -> HashSet<String> {
    let folder = run(Command::new("rustc").args(["--print", "target-libdir"]));
    let files = std::fs::read_dir(folder.trim()).unwrap().map(|entry| entry.unwrap().path());
    let libraries = files.filter(|file| file.extension().is_some_and(|extension| extension == "rlib"));
    let names =
        run(Command::new("llvm-nm-22").args(["--defined-only", "--just-symbol-name"]).args(libraries));
    names.lines().map(|name| name.split('.').next().unwrap().into()).collect()
}

/// The names that GCC 16 demands in one pass, and refuses in the next, where it wants the C4 or D4 that it refused.
fn refused_structors(dump: &str) -> HashSet<&str> {
    let notes = dump.split("has mismatched function name ").skip(1);
    let pairs = notes.filter_map(|note| note.split_once(" at loc ")?.0.split_once(" instead of "));
    pairs.filter(|(written, wanted)| stem(written) == stem(wanted)).map(|(written, _)| written).collect()
}
