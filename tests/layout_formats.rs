//! BOLT and lld lay code out by our files.

mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use support::recorded::{Build, Recorded};
use support::{CLANG, CLANG_FLAGS, program, project, run};

/// Optimises the recorded program into `bolted`, and returns the percentage by which taken branches fall.
fn optimise(recorded: &Recorded, profile: &Path) -> f64 {
    let mut command = Command::new("llvm-bolt-22");
    command.arg(recorded.binary()).arg("-data").arg(profile).arg("-o").arg(recorded.path("bolted"));
    let report = run(command.args(["-reorder-blocks=ext-tsp", "-dyno-stats"]));
    assert!(!report.contains("stale"), "{report}");
    let (_, change) = report.split_once(": taken branches (-").expect(&report);
    change.split('%').next().unwrap().parse().unwrap()
}

/// The count of each edge, but for those of the PLT, which BOLT does not reorder.
fn edges(profile: &Path) -> BTreeMap<String, f64> {
    // A constructor has two names, and BOLT takes either.
    let text = std::fs::read_to_string(profile).unwrap().replace("C1E", "C2E");
    let records =
        text.lines().filter(|line| !line.contains("@PLT")).map(|line| line.split(' ').collect::<Vec<_>>());
    records
        .filter(|fields| fields[3] != "0")
        .map(|fields| (fields[..6].join(" "), fields[7].parse().unwrap()))
        .collect()
}

fn assert_agrees_with_perf2bolt(recorded: &Recorded) {
    let (ours, theirs) = (recorded.convert(&["--format", "bolt"], "bolt"), recorded.path("reference.fdata"));
    run(Command::new("perf2bolt-22")
        .arg(recorded.binary())
        .arg("-p")
        .arg(recorded.data())
        .arg("-o")
        .arg(&theirs));
    let (our_edges, their_edges) = (edges(&ours), edges(&theirs));
    let common: f64 =
        our_edges.iter().filter_map(|(edge, count)| Some(count.min(*their_edges.get(edge)?))).sum();
    let [of_ours, of_theirs] =
        [our_edges, their_edges].map(|edges| 100.0 * common / edges.values().sum::<f64>());
    let (their_fall, our_fall) = (optimise(recorded, &theirs), optimise(recorded, &ours));
    println!(
        "{of_theirs:.2}% of theirs, {of_ours:.2}% of ours; taken branches fall by {their_fall}%, {our_fall}%"
    );
    // perf2bolt gives no fall-throughs to a function that BOLT cannot rewrite, so we list a few more edges.
    assert!(of_theirs >= 99.0 && of_ours >= 97.0 && our_fall >= their_fall - 2.0);
}

#[test]
fn bolt_optimises_sqlite_as_it_does_with_perf2bolt() {
    let recorded = Recorded::training(&program("sqlite", CLANG, CLANG_FLAGS));
    assert_agrees_with_perf2bolt(&recorded);
    let [before, after] = ["app", "bolted"]
        .map(|name| run(Command::new(recorded.path(name)).arg(project("tests/programs/sqlite/train.sql"))));
    assert_eq!(before, after);
}

#[test]
fn bolt_needs_only_symbols_and_finds_gccs_split_and_static_functions() {
    assert_agrees_with_perf2bolt(&Recorded::training(&program("lua", "gcc", &["-g"])));
    assert_agrees_with_perf2bolt(&Build::new("twins", "gcc", &[]).record());
    assert_agrees_with_perf2bolt(
        &Build::new("areas", "g++", &["-fno-reorder-blocks-and-partition"]).record(),
    );
}

#[test]
fn bolt_accepts_a_profile_of_plain_samples() {
    let recorded = Recorded::empty(&program("lua", CLANG, CLANG_FLAGS));
    run(recorded.perf("-F 5000 -o perf.data ./app").arg(project("tests/programs/lua/train.lua")));
    assert!(optimise(&recorded, &recorded.convert(&["--format", "bolt"], "bolt")) > 10.0);
}

#[test]
fn bolt_optimises_with_software_traces() {
    let recorded = Recorded::empty(&program("lua", CLANG, CLANG_FLAGS));
    recorded.expect(0, "--trace --format bolt -- ./app", &[&project("tests/programs/lua/train.lua")]);
    assert_ne!(recorded.summary()["binaries"][0]["method"], "samples");
    assert!(optimise(&recorded, &recorded.out("app.bolt")) > 30.0);
}

/// The 4 KiB pages that hold any of the functions `names`.
fn pages(binary: &Path, names: &BTreeSet<&str>) -> usize {
    let symbols = run(Command::new("llvm-nm-22").args(["--defined-only", "--format=posix"]).arg(binary));
    let pages = symbols
        .lines()
        .map(|line| line.split(' ').collect::<Vec<_>>())
        .filter(|fields| names.contains(fields[0]));
    let pages = pages.flat_map(|fields| {
        let [start, size] = [2, 3].map(|field| u64::from_str_radix(fields[field], 16).unwrap());
        start / 4096..(start + size).div_ceil(4096)
    });
    pages.collect::<BTreeSet<_>>().len()
}

#[test]
fn lld_puts_the_code_that_ran_on_far_fewer_pages() {
    let object = program("lua", CLANG, &["-ffunction-sections", "-r"]);
    let work = tempfile::tempdir().unwrap();
    let link = |flags: &[String]| {
        let mut command = Command::new(CLANG);
        command
            .arg(&object)
            .args(["-static", "-fuse-ld=lld", "-Wl,--fatal-warnings", "-o"])
            .arg(work.path().join("lua"));
        run(command.args(flags));
        work.path().join("lua")
    };
    let recorded = Recorded::training(&link(&[]));
    let order = recorded.convert(&["--format", "order"], "order");
    let ordered = link(&[format!("-Wl,--symbol-ordering-file={}", order.display())]);

    // Which functions run is taken from another tool and another recording.
    let again = Recorded::training(&ordered);
    run(Command::new("perf2bolt-22").current_dir(again.path("")).args([
        "app",
        "-p",
        "perf.data",
        "-o",
        "ran",
    ]));
    let ran = std::fs::read_to_string(again.path("ran")).unwrap();
    let ran = ran.lines().map(|line| line.split([' ', '/']).nth(1).unwrap()).collect();
    let (before, after) = (pages(&recorded.binary(), &ran), pages(&ordered, &ran));
    println!("{before} pages before, {after} after");
    assert!(4 * after <= 3 * before);
}
