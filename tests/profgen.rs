//! On the same branch records, the LLVM profile is the one that llvm-profgen makes.

mod support;

use std::path::{Path, PathBuf};
use std::process::Command;

use afdo_live::address::{Branch, RuntimeAddress};
use afdo_live::perf::encode::Encoder;
use support::recorded::{Build, Recorded};
use support::stream::{CPU_CLOCK, Loaded, PERIOD, task};
use support::{CLANG, CLANG_FLAGS, program, run, similarity};

const FLOW_SENSITIVE: [&str; 2] = ["-mllvm", "-enable-fs-discriminator"];

fn reference(recorded: &Recorded, input: &str, path: &Path) -> PathBuf {
    let mut command = Command::new("llvm-profgen-22");
    command.current_dir(recorded.path("")).args(["--binary=app", "--output=reference.prof", input]);
    run(command.arg(path));
    recorded.path("reference.prof")
}

fn assert_similar(reference: &Path, profile: &Path) {
    let percent = similarity(reference, profile);
    println!("{percent}% similar");
    assert!(percent >= 99.0, "only {percent}% similar");
}

/// Returns our profile.
fn assert_agrees(recorded: &Recorded) -> PathBuf {
    let profile = recorded.convert(&[], "prof");
    assert_similar(&reference(recorded, "--perfdata", &recorded.data()), &profile);
    profile
}

#[test]
fn sqlite_agrees() {
    assert_agrees(&Recorded::training(&program("sqlite", CLANG, CLANG_FLAGS)));
}

#[test]
fn lua_agrees_and_llvm_reads_both_formats_alike() {
    let recorded = Recorded::training(&program("lua", CLANG, CLANG_FLAGS));
    let text_by_llvm = support::compilers::llvm_text(&assert_agrees(&recorded));
    let text = std::fs::read_to_string(recorded.convert(&["--format", "llvm-text"], "prof.txt")).unwrap();
    assert!(text == text_by_llvm, "the two formats differ");
}

#[test]
fn the_stored_summary_is_the_one_that_llvm_computes() {
    let recorded = Build::new("areas", "clang++-22", CLANG_FLAGS).record();
    let ours = assert_agrees(&recorded);
    let summary = |profile: &Path| {
        let shown = run(Command::new("llvm-profdata-22")
            .args(["show", "--sample", "--detailed-summary"])
            .arg(profile));
        shown[shown.find("Total functions").expect(&shown)..].to_owned()
    };
    assert_eq!(summary(&ours), summary(&recorded.convert(&["--format", "llvm-text"], "prof.txt")));
}

#[test]
fn flow_sensitive_discriminators_agree_and_reach_the_late_passes() {
    let flags = [CLANG_FLAGS, &FLOW_SENSITIVE].concat();
    let recorded = Build::new("clones", CLANG, &flags).record();
    let profile = assert_agrees(&recorded);
    let sections = run(Command::new("llvm-profdata-22")
        .args(["show", "--sample", "--show-sec-info-only"])
        .arg(&profile));
    assert!(sections.contains("fs-discriminator"), "{sections}");

    let mut command = Command::new(CLANG);
    command.args(["-O2", "-c", "-o/dev/null", "-Rpass-analysis=sample-profile"]).args(flags);
    command.arg(format!("-fprofile-sample-use={}", profile.display()));
    let remarks = run(command.arg(support::project("tests/programs/clones.c")));
    let discriminator = |rest: &str| rest.split_once(')')?.0.split_once('.')?.1.parse::<u32>().ok();
    let largest = remarks.split("(offset: ").skip(1).filter_map(discriminator).max();
    assert!(largest > Some(0xff), "only base discriminators were applied:\n{remarks}");
}

/// Makes `stacks`, each with its oldest branch first, the recording of a static AArch64 program.
fn write_recording(recorded: &Recorded, stacks: &[Vec<Branch>]) {
    const LLD_BASE: u64 = 0x20_0000;
    let mut stream = Encoder::pipe();
    stream
        .event(1, CPU_CLOCK, PERIOD, true)
        .mmap(task(1, 1), &Loaded::new(&recorded.binary(), LLD_BASE).mmap);
    for (time, stack) in (2..).zip(stacks) {
        stream.sample(task(1, time), stack[stack.len() - 1].to, PERIOD, |out| out.branches(stack));
    }
    std::fs::write(recorded.data(), stream.0).unwrap();
}

/// A cross-compiled program, and its emulated run as stacks of 32 branches.
fn aarch64() -> (Recorded, Vec<Vec<Branch>>) {
    let cross =
        ["--target=aarch64-linux-gnu", "-nostdlib", "-static", "-fuse-ld=lld", "-Wl,-e,main,--no-rosegment"];
    let recorded = Recorded::empty(&program("clones", CLANG, &[CLANG_FLAGS, &cross].concat()));
    let trace = run(Command::new(program("aarch64-branches", "gcc", &["-lunicorn"])).arg(recorded.binary()));
    let address = |hex| RuntimeAddress(u64::from_str_radix(hex, 16).unwrap());
    let pairs = trace.lines().map(|line| line.split_once(' ').unwrap());
    let branches: Vec<_> = pairs.map(|(from, to)| Branch { from: address(from), to: address(to) }).collect();
    (recorded, branches.chunks(32).map(<[_]>::to_vec).collect())
}

#[test]
fn aarch64_agrees() {
    let (recorded, stacks) = aarch64();
    write_recording(&recorded, &stacks);
    // What `perf script -F ip,brstack` would print. llvm-profgen ignores the sampled address.
    let line = |stack: &Vec<Branch>| {
        let entries = stack.iter().rev().map(|Branch { from, to }| format!(" {from:?}/{to:?}/P/-/-/0"));
        format!(" {:x}{}\n", stack[0].to.0, entries.collect::<String>())
    };
    std::fs::write(recorded.path("script"), stacks.iter().map(line).collect::<String>()).unwrap();
    let reference = reference(&recorded, "--perfscript", &recorded.path("script"));
    assert_similar(&reference, &recorded.convert(&[], "prof"));
}

#[test]
fn bogus_branch_records_change_no_count_and_draw_one_piece_of_advice() {
    let (recorded, mut stacks) = aarch64();
    let convert = |stacks: &[Vec<Branch>]| {
        write_recording(&recorded, stacks);
        let messages = run(&mut recorded.command(&["--format", "llvm-text"]));
        assert!(messages.lines().count() < 20, "{messages}");
        std::fs::read_to_string(recorded.path("out/app.prof.txt")).unwrap()
    };
    let clean = convert(&stacks);
    assert!(!recorded.advice().contains("branch records"));

    // Branches from plain instructions, with ranges between them that run backward or across functions.
    let sources = || stacks.iter().flatten().map(|branch| RuntimeAddress(branch.from.0 - 4));
    let ends = [sources().min().unwrap(), sources().max().unwrap()];
    let bogus: Vec<_> = ends.into_iter().cycle().take(32).map(|at| Branch { from: at, to: at }).collect();
    stacks.extend(vec![bogus; stacks.len() / 4]);
    assert!(convert(&stacks) == clean, "bogus records were counted");
    assert_eq!(recorded.advice().matches("branch records do not fit").count(), 1);
}
