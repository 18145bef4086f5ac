//! Context-sensitive profiles, against llvm-profgen and Clang. `--nocapture` shows the figures.

mod support;

use std::ffi::OsStr;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::compilers::{llvm_text, rebuild};
use support::{CLANG, CLANG_FLAGS, CLANGXX, PROBE_FLAGS, program, project, record_branches, run, similarity};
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

/// Compares our profile with llvm-profgen's, from the same branches and frame-pointer chains.
fn assert_like_profgen(name: &str, compiler: &str, flags: &[&str], input: &str) {
    let (work, input) = (TempDir::new().unwrap(), project("tests/programs").join(name).join(input));
    let binary = program(name, compiler, &[flags, FRAME_POINTERS].concat());
    let data = work.path().join("perf.data");
    record_branches(&data, &["-g"], &[&binary, &input]);
    let percent = similarity(&profgen(&data, &binary), &profile(work.path(), name, &[&"--input", &data]));
    println!("{name}, by {}: {percent}% similar", if flags == PROBE_FLAGS { "probe" } else { "line" });
    assert!(percent >= 99.0, "{name}: {percent}% similar");
}

#[test]
fn probe_based_contexts_are_those_of_llvm_profgen() {
    assert_like_profgen("lua", CLANG, PROBE_FLAGS, "train.lua");
    assert_like_profgen("sqlite", CLANG, PROBE_FLAGS, "train.sql");
}

#[test]
fn line_based_contexts_are_those_of_llvm_profgen() {
    assert_like_profgen("lua", CLANG, CLANG_FLAGS, "train.lua");
    assert_like_profgen("logs", CLANGXX, CLANG_FLAGS, "train.txt");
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
    // Clang names the pre-inliner where it follows the profile's mark, and not its own estimate of the cost.
    for callers in
        ["operate' inlined into 'main'", "preinliner at callsite add:", "preinliner at callsite divide:"]
    {
        assert!(applied.output.contains(callers), "no remark has {callers}:\n{}", applied.output);
    }
}

#[test]
fn clang_inlines_by_contexts_from_stack_copies() {
    // Only with probes is `forward` put back, which leaves by a tail call.
    for flags in [PROBE_FLAGS, &[CLANG_FLAGS, &["-fno-optimize-sibling-calls"]].concat()] {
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
