//! Each way in gives a profile that the real compiler applies.

mod support;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, killpg};
use support::compilers::rebuild;
use support::recorder::{Recorder, Scratch, busy};
use support::{CLANG, CLANG_FLAGS, Running, program, project, run};

/// Has `record` profile a build of each compiler, and rebuilds with the file of that compiler's format.
fn both_compilers_apply(record: impl Fn(&Scratch, &Path)) {
    let builds: [(_, PathBuf, _); 2] =
        [("gcc", busy(&[]), "busy.afdo"), (CLANG, program("busy", CLANG, CLANG_FLAGS), "busy.prof")];
    for (compiler, binary, file) in builds {
        let scratch = Scratch::new();
        record(&scratch, &binary);
        assert_eq!(scratch.binary("busy")["files"], serde_json::json!([file]));
        let applied = rebuild(
            compiler,
            &scratch.out(file),
            &[project("tests/programs/busy.c").as_os_str(), "-g".as_ref()],
        );
        applied.assert_at_least(95.0);
        assert!(applied.names.contains(&"hot_a".into()), "{:?}", applied.names);
    }
}

fn has_files(summary: &serde_json::Value) -> bool {
    summary["binaries"][0]["files"][0].is_string()
}

#[test]
fn an_attached_process_rolls_on_sigusr1_and_runs_on() {
    both_compilers_apply(|scratch, binary| {
        let mut target = Running::start(Command::new(binary).arg("forever"));
        let recorder = scratch.attach(&target, "");
        let summary = scratch.roll_until(&recorder.0, Signal::SIGUSR1, has_files);
        assert_eq!((&summary["lost"], &summary["finished"]), (&0.into(), &false.into()));
        drop(recorder);
        assert!(target.0.try_wait().unwrap().is_none());
    });
}

#[test]
fn a_launched_command_ends_with_the_flag_to_use() {
    for trace in ["--no-trace", "--trace"] {
        both_compilers_apply(|scratch, binary| {
            let said = scratch.expect(0, &format!("{trace} --"), &[&binary, &"a", &"b"]);
            let file = scratch.out(scratch.binary("busy")["files"][0].as_str().unwrap());
            assert!(
                said.contains("recording ") && said.contains(&format!("={}\n", file.display())),
                "{said}"
            );
        });
    }
}

#[test]
fn a_file_of_perfs_converts_compressed_or_not() {
    for options in ["-o perf.data", "-z -o perf.data", "--buildid-mmap --call-graph dwarf -o perf.data"] {
        both_compilers_apply(|scratch, binary| {
            run(scratch
                .perf(&format!("-F 2000 {options}"))
                .arg("--user-callchains")
                .arg(binary)
                .args(["a", "b"]));
            scratch.expect(0, "--input perf.data", &[]);
        });
    }
}

#[test]
fn perfs_stream_rolls_while_perf_runs_and_survives_ctrl_c() {
    both_compilers_apply(|scratch, binary| {
        // A small buffer makes perf pass its samples on soon.
        let mut perf = scratch.perf("-F 2000 -m 2 -o -");
        let mut perf =
            Running::start(perf.arg(binary).arg("forever").stdout(Stdio::piped()).process_group(0));
        let group = perf.0.id() as i32;
        let mut command = scratch.command("--stdin --interval 100ms");
        let mut reader = Running::start(command.stdin(perf.0.stdout.take().unwrap()).process_group(group));
        drop(command);
        let early = support::wait_for("a roll", || scratch.try_summary().filter(has_files));
        killpg(nix::unistd::Pid::from_raw(group), Signal::SIGINT).unwrap();
        assert_eq!(reader.exit_code(), Some(0));
        let last = scratch.summary();
        assert!(last["finished"] == true && last["samples"].as_u64() >= early["samples"].as_u64());
        assert_eq!(last["warnings"], serde_json::json!([]));
    });
}

#[test]
fn every_sample_field_leaves_the_count_as_perf_has_it() {
    let scratch = Scratch::new();
    let fields = "-F 2000 -d -W -T -P -R --sample-cpu --sample-identifier --code-page-size --data-page-size --transaction \
                  --switch-events --user-callchains --call-graph dwarf,512 --intr-regs=ax,ip -e {task-clock,page-faults}:uS -o perf.data";
    run(scratch.perf(fields).arg(busy(&[])).args(["a", "b"]));
    scratch.expect(0, "--format llvm-text --input perf.data", &[]);
    let statistics =
        run(Command::new("perf").args(["report", "--stats", "-i"]).arg(scratch.path("perf.data")));
    let perfs: u64 = statistics
        .split("SAMPLE events:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let summary = scratch.summary();
    assert_eq!((&summary["samples"], &summary["dropped"]["malformed"]), (&perfs.into(), &0.into()));
    assert_eq!(scratch.hot("busy.prof.txt"), ["hot_a", "hot_b"]);
}

#[test]
fn a_file_arrives_whole_through_a_pipe() {
    let scratch = Scratch::new();
    run(scratch.perf("-F 2000 -o perf.data").arg(busy(&[])).arg("a"));
    scratch.expect(0, "--input perf.data", &[]);
    let (from_file, samples) =
        (std::fs::read(scratch.out("busy.afdo")).unwrap(), scratch.summary()["samples"].clone());
    std::fs::remove_dir_all(scratch.path("out")).unwrap();
    let mut cat = Running::start(Command::new("cat").arg(scratch.path("perf.data")).stdout(Stdio::piped()));
    run(scratch.command("--stdin").stdin(cat.0.stdout.take().unwrap()));
    assert_eq!(
        (std::fs::read(scratch.out("busy.afdo")).unwrap(), &scratch.summary()["samples"]),
        (from_file, &samples)
    );
}

#[test]
fn a_commands_failure_is_passed_on_after_its_profile_is_written() {
    let scratch = Scratch::new();
    scratch.expect(7, "--", &[&busy(&[]), &"a", &"exit", &"7"]);
    assert!(scratch.out("busy.afdo").exists());
    scratch.expect(128 + 9, "-- sh -c", &[&"kill -9 $$"]);
}

#[test]
fn a_command_keeps_its_limits_and_ignored_signals() {
    let probe = "ulimit -Sn; trap -p; grep SigBlk /proc/self/status; ls /proc/self/fd";
    let scratch = Scratch::new();
    let under = |prefix: &str| {
        scratch.shell(&format!(
            "trap '' HUP PIPE; ulimit -Sn 300; {prefix} bash -c \"{probe}\" 2>/dev/null || true"
        ))
    };
    assert_eq!(under("\"$0\" --"), under(""));
}

#[test]
fn a_commands_status_is_seen_even_if_sigchld_was_ignored() {
    let mut env = Command::new("env");
    env.args(["--ignore-signal=CHLD", support::AFDO_LIVE, "-q", "--", "sh", "-c", "exit 7"]);
    let scratch = Scratch::new();
    assert_eq!(Running::start(env.current_dir(&scratch.0)).exit_code(), Some(7));
}

#[test]
fn the_duration_and_sigterm_end_a_command_and_succeed() {
    let scratch = Scratch::new();
    let recorder = Recorder::start(scratch.command("--no-trace --").arg(busy(&[])).arg("forever"));
    scratch.roll_until(&recorder.0, Signal::SIGHUP, has_files);
    recorder.0.signal(Signal::SIGTERM);
    // The command holds the pipe of messages open too, so this also shows that it has ended.
    recorder.expect(0);
    let said = scratch.expect(1, "--duration 200ms -- sleep 1000", &[]);
    assert!(said.contains("no profile was written"), "{said}");
}
