//! Profiles from plain timer samples, judged by exact counts and by the compilers.

mod support;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::compilers::{llvm_records, rebuild};
use support::recorder::Scratch;
use support::{CLANG, CLANG_FLAGS, program, project, run, similarity};

/// Runs `binary` with timer samples and stacks.
fn sample(binary: &Path, arguments: &[&dyn AsRef<OsStr>]) -> Scratch {
    let scratch = Scratch::new();
    let options = "-e cpu-clock:u -F 5000 --no-trace --format llvm-text,gcc --binary";
    scratch.expect(0, options, &[&[&binary as &dyn AsRef<OsStr>, &"--", &binary], arguments].concat());
    scratch
}

fn exact_profile(binary: &Path, argument: impl AsRef<OsStr>) -> PathBuf {
    run(Command::new(project("scripts/exact-profile")).arg(binary).arg(argument)).trim().into()
}

/// The count of a function's hottest line, as a share of all functions' hottest.
fn heat(profile: &Path, function: &str) -> f64 {
    let records = llvm_records(profile);
    let hottest =
        records.iter().map(|record| (&record.name, *record.counts.iter().max().unwrap_or(&0) as f64));
    let own: f64 = hottest.clone().filter(|(name, _)| *name == function).map(|(_, count)| count).sum();
    own / hottest.map(|(_, count)| count).sum::<f64>()
}

/// The number at the end of the first word of `text` that starts with `prefix`.
fn last_number(text: &str, prefix: &str) -> f64 {
    let word = text.split_whitespace().find(|word| word.starts_with(prefix)).expect(text);
    word.rsplit(':').next().unwrap().parse().unwrap()
}

#[test]
fn samples_of_lua_are_three_quarters_similar_to_exact_counts() {
    let (lua, script) = (program("lua", CLANG, CLANG_FLAGS), project("tests/programs/lua/train.lua"));
    let scratch = sample(&lua, &[&script, &"4"]);
    let percent = similarity(&exact_profile(&lua, &script), &scratch.out("lua.prof.txt"));
    assert!(percent >= 75.0, "{percent}%");
}

#[test]
fn a_stalled_loop_does_not_take_over_and_no_tight_loop_vanishes() {
    let loops = program("loops", CLANG, CLANG_FLAGS);
    let (scratch, exact) = (sample(&loops, &[&"10"]), exact_profile(&loops, "1"));
    let sampled = scratch.out("loops.prof.txt");
    for function in ["mix", "chase", "divide", "hash", "multiply", "collatz", "sieve", "sort", "seldom"] {
        let error = heat(&sampled, function) / heat(&exact, function);
        // By time alone, `chase` would have 20 times its count. `sort` is fast, yet all its samples fall
        // in one place as if it stalled, so it can get a fiftieth of its count.
        assert!((0.003..8.0).contains(&error), "{function} has {error} times its true count");
    }
}

#[test]
fn stacks_rank_the_targets_of_an_indirect_call_by_calls_rather_than_time() {
    let scratch = sample(&program("loops", CLANG, CLANG_FLAGS), &[&"10"]);
    let text = std::fs::read_to_string(scratch.out("loops.prof.txt")).unwrap();
    let call = text.lines().find(|line| line.contains(" often:")).expect(&text);
    // It is called a tenth as often and takes five times as long. Too small a count is left out.
    let seldom = if call.contains(" seldom:") { last_number(call, "seldom:") } else { 0.0 };
    assert!(last_number(call, "often:") > seldom, "{call}");
}

#[test]
fn gcc_keeps_the_counts_of_a_loop_whose_function_is_seldom_entered() {
    let scratch = sample(&program("loops", "gcc", &["-g"]), &[&"10"]);
    let source = project("tests/programs/loops.c");
    let arguments = [source.as_os_str(), "-fdump-tree-optimized=optimized".as_ref()];
    let applied = rebuild("gcc", &scratch.out("loops.afdo"), &arguments);
    applied.assert_at_least(80.0);
    // GCC 12 scales a function to its head count, and a head of zero would leave nothing.
    let dump = std::fs::read_to_string(applied.folder.path().join("optimized")).unwrap();
    for function in ["mix", "hash", "sort", "often", "seldom"] {
        let body = dump.split(";; Function ").find(|body| body.starts_with(&format!("{function} "))).unwrap();
        let counts =
            body.split("[count: ").skip(1).map(|rest| rest.split(']').next().unwrap().parse().unwrap());
        assert!(counts.max().unwrap_or(0u64) > 10_000, "{body}");
    }
}

#[test]
fn a_function_that_cannot_be_decoded_still_gets_lines_and_a_head() {
    let scratch = sample(&program("undecodable", CLANG, CLANG_FLAGS), &[]);
    let profile = scratch.out("undecodable.prof.txt");
    assert!(last_number(&std::fs::read_to_string(&profile).unwrap(), "spin:") > 0.0);
    let source = project("tests/programs/undecodable.c");
    rebuild(CLANG, &profile, &[source.as_os_str(), "-g".as_ref()]).assert_at_least(90.0);
}
