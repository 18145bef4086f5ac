//! `afdo-live doctor`.

mod support;

use std::path::Path;
use std::process::Command;

use support::cgroup::daemon;
use support::recorder::{Scratch, busy, is_root};
use support::{CLANG, CLANG_FLAGS, output, program, run};

struct Findings(String);

impl Findings {
    #[track_caller]
    fn of(command: &mut Command, status: i32) -> Self {
        let done = output(command);
        let text = String::from_utf8_lossy(&done.stdout).into_owned();
        assert_eq!(done.status.code(), Some(status), "{text}{}", String::from_utf8_lossy(&done.stderr));
        Self(text)
    }

    #[track_caller]
    fn on(binary: &Path, status: i32) -> Self {
        Self::of(Command::new(support::AFDO_LIVE).arg("doctor").arg(binary), status)
    }

    #[track_caller]
    fn has(&self, mark: &str, subject: &str, words: &str) -> &Self {
        let start = format!("  {mark:4}  {subject} ");
        let found = self.0.lines().any(|line| line.starts_with(&start) && line.contains(words));
        assert!(found, "no line has {start}... {words}:\n{}", self.0);
        self
    }
}

#[test]
fn it_tests_the_machine_and_leaves_nothing_behind() {
    let scratch = Scratch::new();
    let findings = Findings::of(Command::new(support::AFDO_LIVE).arg("doctor").current_dir(&scratch.0), 0);
    for subject in ["paranoid level", "events", "branch records", "locked memory", "cgroups", "ptrace"] {
        assert!(findings.0.contains(&format!("  {subject}  ")), "{}", findings.0);
    }
    if !Path::new("/sys/bus/event_source/devices/cpu").exists() && cfg!(target_arch = "x86_64") {
        findings.has("lack", "branch records", "--trace");
    }
    assert_eq!(std::fs::read_dir(&scratch.0).unwrap().count(), 0);
}

#[test]
fn a_seccomp_filter_is_named_as_the_cause() {
    let findings =
        Findings::of(Command::new(busy(&[])).args(["seccomp", "exec", support::AFDO_LIVE, "doctor"]), 1);
    findings.has("FAIL", "events", "--cap-add PERFMON");
}

#[test]
fn a_plain_user_with_low_limits_is_told_how_to_lift_each() {
    if !is_root() {
        return;
    }
    let scratch = Scratch::new();
    scratch.copy(support::AFDO_LIVE.as_ref(), "afdo-live");
    let script = "chmod 755 . && ulimit -l 0 && ulimit -n 256 && setpriv --reuid 64123 --regid 64123 --clear-groups ./afdo-live doctor";
    Findings::of(Command::new("sh").args(["-c", script]).current_dir(&scratch.0), 0)
        .has("lack", "descriptors", "ulimit -n")
        .has("lack", "locked memory", "ulimit -l")
        .has("lack", "cgroups", "CAP_PERFMON")
        .has("lack", "other users", "sudo");
}

#[test]
fn each_lack_of_a_clang_build_gets_the_flag_that_mends_it() {
    let build = |flags: &[&str]| Findings::on(&program("daemon", CLANG, flags), 0);
    build(&["-gline-tables-only", "-Wl,--build-id=none"])
        .has("lack", "build id", "-Wl,--build-id")
        .has("lack", "discriminators", "-fdebug-info-for-profiling")
        .has("lack", "compiler", "-fdebug-info-for-profiling")
        .has("lack", "pseudo probes", "-fpseudo-probe-for-profiling");
    build(CLANG_FLAGS).has("ok", "discriminators", "").has("ok", "compiler", "Clang").has(
        "ok",
        "line tables",
        "",
    );
    build(&["-g", "-fpseudo-probe-for-profiling"]).has("ok", "pseudo probes", "present");
}

#[test]
fn a_stripped_binary_fails_until_its_debug_file_is_found() {
    let scratch = Scratch::new();
    run(Command::new("strip").arg(scratch.copy(&daemon(1), "app")));
    Findings::on(&scratch.path("app"), 1).has("ok", "build id", "").has("FAIL", "line tables", "--debug-dir");
    scratch.copy(&daemon(1), "debug/app.debug");
    let mut command = Command::new(support::AFDO_LIVE);
    Findings::of(command.args(["doctor", "app", "--debug-dir", "debug"]).current_dir(&scratch.0), 0)
        .has("ok", "line tables", "app.debug")
        .has("ok", "compiler", "GCC");
}

#[test]
fn what_is_no_program_is_said_to_be_none() {
    let scratch = Scratch::new();
    run(Command::new("mkfifo").arg(scratch.path("fifo")));
    for path in
        [scratch.write("script", b"#!/bin/sh\n"), scratch.path("missing"), scratch.path("fifo"), "/".into()]
    {
        Findings::on(&path, 1).has("FAIL", "file", "compiled program");
    }
}
