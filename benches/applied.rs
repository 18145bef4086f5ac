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
            print_row("GCC, itself built with a profile", &build.apply(&build.record_again(&applied)));
        }
        print_row(title, &applied);
        if build.compiler == "rustc" {
            let prebuilt = prebuilt_functions();
            let percent = applied.percent_without(|record| prebuilt.contains(record.outermost()));
            println!("| The same without the prebuilt library | {percent:.1}% | | | |");
        } else if build.compiler == gcc_16 {
            let refused = refused_structors(&applied.output);
            let percent = applied.percent_without(|record| {
                let path = record.callers.iter().map(|(name, _)| name).chain([&record.name]);
                path.skip(1).any(|name| refused.contains(name.as_str()))
            });
            println!("| The same without inlined constructors and destructors | {percent:.1}% | | | |");
        }
    }
}

/// Also names, on standard error, the functions with the most counts that were not applied.
fn print_row(title: &str, applied: &Applied) {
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

/// GCC 16 accepts an inlined constructor or destructor only as C2 or D2, and then looks for it as C4 or D4.
fn refused_structors(dump: &str) -> HashSet<&str> {
    let notes = dump.split("has mismatched function name ").skip(1);
    let pairs = notes.filter_map(|note| note.split_once(" at loc ")?.0.split_once(" instead of "));
    pairs.filter(|(written, wanted)| stem(written) == stem(wanted)).map(|(written, _)| written).collect()
}
