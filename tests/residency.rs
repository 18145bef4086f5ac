//! What a live recording says of a program's text is what the kernel says of it.

mod support;

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use procfs::process::{MMPermissions, Process};
use serde_json::Value;
use support::recorder::{Recorder, Scratch, Stepped};
use support::{CLANG, program, wait_for};

fn hugetext(linker: &str) -> PathBuf {
    program("hugetext", CLANG, &["-g", &format!("-fuse-ld={linker}"), "-pie"])
}

/// The mapped, resident and huge bytes of the program's own code, by smaps.
fn smaps(target: &Stepped) -> [u64; 3] {
    let maps = Process::new(target.0.0.id() as i32).unwrap().smaps().unwrap();
    let code: Vec<_> = maps.iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE)).collect();
    // Libraries lie far above it.
    let own = || code.iter().filter(|map| map.address.0 - code[0].address.0 < 64 << 20);
    let sum =
        |fields: &[&str]| own().flat_map(|map| fields.iter().map(|&field| map.extension.map[field])).sum();
    [sum(&["Size"]), sum(&["Rss"]), sum(&["AnonHugePages", "FilePmdMapped", "ShmemPmdMapped"])]
}

fn residency(binary: &Value) -> Option<[u64; 3]> {
    let field = |name| binary["residency"][name].as_u64();
    Some([field("text_bytes")?, field("resident_bytes")?, field("huge_bytes")?])
}

/// A program that is attached to before it moves its text, is sampled, and is then stopped.
struct Watched {
    scratch: Scratch,
    target: Stepped,
    recorder: Recorder,
}

impl Watched {
    fn new(command: &mut Command) -> Self {
        let scratch = Scratch::new();
        let mut target = Stepped::start(command.args(["600", "wait"]));
        let recorder = scratch.attach(&target.0, "-F 4000");
        target.resume();
        target.line();
        target.resume();
        let is_enough = |summary: &Value| summary["binaries"][0]["samples"].as_u64() > Some(400);
        scratch.roll_until(&recorder.0, Signal::SIGUSR1, is_enough);
        target.0.signal(Signal::SIGSTOP);
        let process = Process::new(target.0.0.id() as i32).unwrap();
        wait_for("the program to stop", || (process.stat().unwrap().state == 'T').then_some(()));
        Self { scratch, target, recorder }
    }

    /// Ends the recording, checks its last roll against smaps, and gives the report.
    fn finish(self) -> (Scratch, String) {
        self.recorder.0.signal(Signal::SIGINT);
        self.recorder.expect(0);
        assert_eq!(residency(&self.scratch.binary("hugetext")), Some(smaps(&self.target)));
        let words = self.scratch.report("").split_whitespace().collect::<Vec<_>>().join(" ");
        (self.scratch, words)
    }

    fn roll(&self) {
        let written =
            || self.scratch.out("summary.json").metadata().and_then(|file| file.modified()).unwrap();
        let before = written();
        self.recorder.0.signal(Signal::SIGUSR1);
        wait_for("a roll", || (written() != before).then_some(()));
    }
}

#[test]
fn moved_text_agrees_with_smaps_and_the_remap_is_seen_to_work() {
    for (linker, words) in [
        ("bfd", ["mremap", "partial"]),
        ("lld-22", ["mremap", "whole"]),
        ("lld-22", ["fixed", "partial"]),
        ("bfd", ["fixed-rwx", "whole"]),
    ] {
        let (scratch, report) = Watched::new(Command::new(hugetext(linker)).args(words)).finish();
        let huge = scratch.binary("hugetext")["residency"]["huge_bytes"].as_u64().unwrap();
        assert!(huge >= 2 << 20, "{words:?}: this needs transparent huge pages");
        assert!(
            report.contains("Remap Worked") || report.contains("Remap Partly worked"),
            "{words:?}: {report}"
        );
    }
}

#[test]
fn text_in_a_memfd_or_collapsed_in_place_agrees_with_smaps() {
    for (method, is_moved) in [("memfd", true), ("collapse", false)] {
        let (_, report) = Watched::new(Command::new(hugetext("bfd")).args([method, "partial"])).finish();
        assert_eq!(report.contains("Remap"), is_moved, "{report}");
    }
}

#[test]
fn a_remap_onto_small_pages_is_seen_to_fail() {
    let mut command = Command::new(hugetext("bfd"));
    // SAFETY: prctl is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_thp_disable(true)?)) };
    let (scratch, report) = Watched::new(command.args(["mremap", "partial"])).finish();
    assert_eq!(scratch.binary("hugetext")["residency"]["huge_bytes"], 0);
    assert!(report.contains("Remap Failed") && report.contains("MADV_HUGEPAGE"), "{report}");
}

#[test]
fn pages_name_their_functions_and_reading_brings_none_in() {
    let mut command = Command::new(hugetext("bfd"));
    // SAFETY: prctl is safe between fork and exec. A huge page of the page cache would make most of the text resident.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_thp_disable(true)?)) };
    let watched = Watched::new(command.args(["none", "whole"]));
    let [mapped, resident, _] = smaps(&watched.target);
    assert!(resident < mapped * 9 / 10, "{resident} of {mapped} are resident after many readings");
    let (scratch, report) = watched.finish();
    assert!(report.contains("Huge pages Unlikely to help") && !report.contains("Remap"), "{report}");

    let text = &scratch.detail()["binaries"][0]["text"];
    let pages = text["pages"].as_array().unwrap();
    let list = |page: &Value, field: &str| page[field].as_array().unwrap().clone();
    let number = |value: &Value| value.as_u64().unwrap();
    for page in pages {
        let parts = [list(page, "functions"), list(page, "gaps")].concat();
        let bytes: u64 = parts.iter().map(|part| number(&part["end"]) - number(&part["start"])).sum();
        assert_eq!(bytes, text["page_bytes"], "{page}");
    }
    for name in ["hot_head", "hot_mid", "hot_tail"] {
        let pieces =
            pages.iter().flat_map(|page| list(page, "functions")).filter(|piece| piece["name"] == name);
        let samples: u64 = pieces.map(|piece| number(&piece["samples"])).sum();
        assert!(samples > number(&scratch.binary("hugetext")["samples"]) / 5, "{name} has {samples}");
    }
    let idle: Vec<_> = pages.iter().filter(|page| page["state"] == "r").collect();
    assert!(idle.iter().any(|page| page["functions"][0]["name"] == "pad1"));
    assert_eq!(idle.len() as u64 * number(&text["page_bytes"]), text["idle_bytes"]);
    assert!(scratch.report("--all").contains("resident, not seen to run"));
}

#[test]
fn the_last_reading_outlives_its_process() {
    let mut watched = Watched::new(Command::new(hugetext("bfd")).args(["mremap", "partial"]));
    let expected = Some(smaps(&watched.target));
    let (scratch, recorder) = (&watched.scratch, &watched.recorder.0);
    scratch.roll_until(recorder, Signal::SIGUSR1, |summary| residency(&summary["binaries"][0]) == expected);
    watched.target.0.0.kill().unwrap();
    watched.recorder.expect(0);
    assert_eq!(watched.scratch.summary()["finished"], true);
    assert_eq!(residency(&watched.scratch.binary("hugetext")), expected);
}

#[test]
fn a_roll_with_nothing_new_leaves_the_detail_alone() {
    let watched = Watched::new(Command::new(hugetext("bfd")).args(["none", "whole"]));
    let inode = || watched.scratch.out("report.json").metadata().unwrap().ino();
    // The last samples may still be on their way.
    wait_for("three quiet rolls", || {
        let before = inode();
        (0..3).all(|_| (watched.roll(), inode() == before).1).then_some(())
    });
}

/// On a loaded machine a process can end before the recorder is given a CPU at all, so it has several chances.
fn assert_launch_has_residency(command: &str) {
    let has_it = |_| {
        let scratch = Scratch::new();
        support::output(scratch.command("-F 10000 -- sh -c").arg(command).arg(hugetext("bfd")));
        let summary = scratch.summary();
        let mut binaries = summary["binaries"].as_array().unwrap().iter();
        let read = binaries.find(|binary| binary["name"] == "hugetext").and_then(residency);
        read.is_some_and(|[mapped, resident, _]| mapped > 7 << 20 && resident > 0)
    };
    assert!((0..10).any(has_it));
}

#[test]
fn a_short_command_gets_a_reading() {
    assert_launch_has_residency(r#"exec "$0" none whole 0.09"#);
}

#[test]
fn a_binary_that_runs_in_many_brief_processes_gets_a_reading() {
    assert_launch_has_residency(
        r#"for n in $(seq 15); do "$0" none whole 0.04 & "$0" none whole 0.04; wait; done"#,
    );
}
