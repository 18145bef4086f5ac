//! Context-sensitive profiles, against llvm-profgen and Clang. `--nocapture` shows the figures.

mod support;

use std::ffi::OsStr;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::compilers::{llvm_text, rebuild};
use support::{CLANG, CLANG_FLAGS, PROBE_FLAGS, program, project, record_branches, run, similarity};
use tempfile::TempDir;

const FRAME_POINTERS: &[&str] = &["-fno-omit-frame-pointer", "-mno-omit-leaf-frame-pointer"];

/// Runs the program with `arguments`, and returns the profile of the binary called `name`.
fn profile(out: &Path, name: &str, arguments: &[&dyn AsRef<OsStr>]) -> PathBuf {
    run(Command::new(env!("CARGO_BIN_EXE_afdo-live"))
        .arg("--context-sensitive")
        .arg("-o")
        .arg(out)
        .args(arguments));
    out.join(name).with_extension("prof")
}

/// llvm-profgen's profile. It wants whole addresses in call chains, where perf prints file offsets.
fn profgen(data: &Path, binary: &Path) -> PathBuf {
    let script = |options: &[&str]| run(Command::new("perf").arg("script").args(options).arg("-i").arg(data));
    let branches = script(&["-G", "--show-mmap-events", "-F", "brstack"]);
    let (maps, branches): (Vec<_>, Vec<_>) =
        branches.lines().partition(|line| line.contains("PERF_RECORD_MMAP"));
    let path = binary.to_str().unwrap();
    let map = maps.iter().find(|map| map.ends_with(path)).unwrap();
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap();
    let after = |marker| hex(map.split_once(marker).unwrap().1.split(['(', ' ']).next().unwrap());
    let (mut text, bias) = (format!("{map}\n"), after("[") - after("@ "));
    for (chain, branches) in script(&["-F", "ip,dso", "--no-inline"]).trim().split("\n\n").zip(branches) {
        for frame in chain.trim().lines() {
            let offset = hex(frame.split_whitespace().next().unwrap());
            writeln!(text, "\t{:x}", if frame.contains(path) { offset + bias } else { 1 }).unwrap();
        }
        writeln!(text, " {}\n", branches.trim()).unwrap();
    }
    let (input, profile) = (data.with_extension("script"), data.with_extension("prof"));
    std::fs::write(&input, text).unwrap();
    run(Command::new("llvm-profgen-22")
        .arg("--perfscript")
        .arg(input)
        .args(["--binary", path, "-o"])
        .arg(&profile));
    profile
}

/// llvm-profgen's profile and ours, from the same branches and frame-pointer chains.
fn both_profiles(work: &Path, name: &str, flags: &[&str], argument: PathBuf) -> [PathBuf; 2] {
    let (binary, data) = (program(name, CLANG, &[flags, FRAME_POINTERS].concat()), work.join("perf.data"));
    record_branches(&data, &["-g"], &[&binary, &argument]);
    [profgen(&data, &binary), profile(work, name, &[&"--input", &data])]
}

#[test]
fn probe_based_contexts_are_those_of_llvm_profgen() {
    for (name, argument) in [("callers", "30".into()), ("sqlite", project("tests/programs/sqlite/train.sql"))]
    {
        let work = TempDir::new().unwrap();
        let [theirs, ours] = both_profiles(work.path(), name, PROBE_FLAGS, argument);
        let percent = similarity(&theirs, &ours);
        println!("{name}, by probe: {percent}% similar");
        assert!(percent >= 99.0, "{name}: {percent}% similar");
    }
}

#[test]
fn line_based_contexts_are_those_of_llvm_profgen_without_tail_calls_and_discriminators() {
    let flags = ["-g", "-fno-optimize-sibling-calls", "-mllvm", "-no-discriminators"];
    let work = TempDir::new().unwrap();
    let [theirs, ours] = both_profiles(work.path(), "callers", &flags, "30".into());
    let percent = similarity(&theirs, &ours);
    println!("callers, by line: {percent}% similar");
    assert!(percent >= 99.0, "{percent}% similar");
}

/// By line, llvm-profgen restores no tail call, and counts a call twice if it has a discriminator.
#[test]
fn line_based_contexts_add_up_to_those_of_llvm_profgen() {
    let work = TempDir::new().unwrap();
    let nested = both_profiles(work.path(), "lua", CLANG_FLAGS, project("tests/programs/lua/train.lua"));
    let flat = nested.each_ref().map(|profile| {
        let flat = profile.with_extension("flat");
        let options = ["merge", "--sample", "--convert-sample-profile-layout=flat", "-o"];
        run(Command::new("llvm-profdata-22").args(options).args([&flat, profile]));
        flat
    });
    let [nested, flat] = [nested, flat].map(|[theirs, ours]| similarity(&theirs, &ours));
    println!("lua, by line: {nested}% similar, and {flat}% once flattened");
    assert!(flat >= 99.0, "{flat}% similar");
}

/// Checks that `operate` has one path under `add` and the other under `divide`, and that Clang follows.
fn assert_callers_are_apart(profile: &Path, flags: &[&str]) {
    let text = llvm_text(profile);
    let mut inline_stack = Vec::new();
    let mut mixes_under = Vec::new();
    for line in text.lines() {
        inline_stack.truncate(line.len() - line.trim_start().len());
        inline_stack.push(line);
        if line.contains("mix") && !line.ends_with(":0") {
            mixes_under.push(inline_stack.join(" "));
        }
    }
    assert!(mixes_under.iter().any(|stack| stack.starts_with("main:") && stack.contains(" add:")), "{text}");
    assert!(mixes_under.iter().all(|stack| !stack.contains("divide:")), "{text}");

    let source = project("tests/programs/callers.c");
    let arguments =
        [flags, &["-DREBUILD", "-Rpass=sample-profile-inline", source.to_str().unwrap()]].concat();
    let applied = rebuild(CLANG, profile, &arguments);
    applied.assert_at_least(90.0);
    for callers in ["operate' inlined into 'main'", "at callsite add:", "at callsite divide:"] {
        assert!(applied.output.contains(callers), "no remark has {callers}:\n{}", applied.output);
    }
}

#[test]
fn clang_inlines_by_contexts_from_stack_copies() {
    for flags in [PROBE_FLAGS, CLANG_FLAGS] {
        let work = TempDir::new().unwrap();
        let data = work.path().join("perf.data");
        record_branches(&data, &["-s", "1024"], &[program("callers", CLANG, flags), "30".into()]);
        assert_callers_are_apart(&profile(work.path(), "callers", &[&"--input", &data]), flags);
    }
}

#[test]
fn clang_inlines_by_contexts_from_software_traces() {
    let (work, binary) = (TempDir::new().unwrap(), program("callers", CLANG, PROBE_FLAGS));
    assert_callers_are_apart(
        &profile(work.path(), "callers", &[&"--trace", &"--", &binary, &"400"]),
        PROBE_FLAGS,
    );
}

#[test]
fn joined_stacks_give_the_contexts_of_whole_ones() {
    let work = TempDir::new().unwrap();
    let data = work.path().join("perf.data");
    record_branches(&data, &["-s", "64"], &[program("callers", CLANG, PROBE_FLAGS), "30".into()]);
    assert_callers_are_apart(&profile(work.path(), "callers", &[&"--input", &data]), PROBE_FLAGS);
}

#[test]
fn without_branches_the_profile_is_an_ordinary_one_and_says_why() {
    let (work, binary) = (TempDir::new().unwrap(), program("callers", CLANG, PROBE_FLAGS));
    let text = llvm_text(&profile(work.path(), "callers", &[&"--no-trace", &"--", &binary, &"50"]));
    let summary = std::fs::read_to_string(work.path().join("summary.json")).unwrap();
    assert!(text.contains("\noperate:") || text.starts_with("operate:"), "{text}");
    assert!(summary.contains("not context-sensitive"), "{summary}");
}
