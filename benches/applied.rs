//! Prints how much of the larger test programs' profiles the compilers apply. `scripts/bench-applied` runs it.

#[path = "../tests/support/mod.rs"]
mod support;

use std::collections::HashSet;
use std::process::Command;

use afdo_live::binary::demangle;
use support::applied::Applied;
use support::recorded::Build;
use support::run;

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
        let mut applied = build.apply(&recorded);
        if *title == "GCC" {
            print_row("GCC, itself built with a profile", build.apply(&build.record_again(&applied)));
        }
        if build.compiler == "rustc" {
            println!("| {title} | {:.1}% | {:.1}% | | |", applied.percent, applied.percent_read);
            let prebuilt = prebuilt_functions();
            let mut records = applied.records.clone();
            records.retain(|record| !prebuilt.contains(record.outermost()));
            applied = applied.of(records);
            print_row(&format!("{title}, without the prebuilt library"), applied);
        } else {
            print_row(title, applied);
        }
    }
}

/// Also names, on standard error, the functions with the most counts that were not applied.
fn print_row(title: &str, applied: Applied) {
    let total: u64 = applied.records.iter().flat_map(|record| &record.counts).sum();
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
