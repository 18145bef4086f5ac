//! Attaching to programs that fork, exec, load libraries, live in containers and lose their files.

mod support;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use support::recorder::{Recorder, Scratch, Stepped, busy, ends_with, is_root};
use support::{output, program, wait_for};

const OPTIONS: &str = "-F 2000 --format llvm-text";

/// The samples of one step of work, at that rate.
const STEP: f64 = 400.0;

fn start(scratch: &Scratch, binary: &Path, steps: &str) -> Stepped {
    Stepped::start(Command::new(binary).current_dir(&scratch.0).args(steps.split(' ')))
}

/// Attaches to `target`, which waits, and records it to its end.
fn record(scratch: &Scratch, mut target: Stepped) {
    let recorder = scratch.attach(&target.0, OPTIONS);
    target.resume();
    assert_eq!(target.0.exit_code(), Some(0));
    recorder.expect(0);
    let summary = scratch.summary();
    assert!(summary["lost"] == 0 && summary["mapped_percent"].as_f64() > Some(99.0), "{summary:#}");
}

#[track_caller]
fn assert_steps(scratch: &Scratch, name: &str, steps: f64) {
    let samples = scratch.binary(name)["samples"].as_f64().unwrap();
    assert!(
        (0.7..1.3).contains(&(samples / (steps * STEP))),
        "{name} has {samples} samples for {steps} steps"
    );
}

#[test]
fn later_threads_and_children_add_up_under_one_build() {
    let scratch = Scratch::new();
    record(&scratch, start(&scratch, &busy(&[]), "wait thread a thread b fork a fork b join"));
    assert_steps(&scratch, "busy", 4.0);
    assert_eq!(scratch.hot("busy.prof.txt"), ["hot_a", "hot_b"]);
}

#[test]
fn threads_and_children_that_already_run_are_followed() {
    for steps in ["thread forever wait", "fork forever wait"] {
        let scratch = Scratch::new();
        let target = start(&scratch, &busy(&[]), steps);
        let recorder = scratch.attach(&target.0, OPTIONS);
        scratch.roll_until(&recorder.0, Signal::SIGUSR1, |summary| {
            summary["binaries"][0]["files"][0].is_string()
        });
        assert_eq!(scratch.hot("busy.prof.txt"), ["hot_a"]);
    }
}

#[test]
fn eight_copies_of_one_pie_add_up() {
    let scratch = Scratch::new();
    let mut targets: Vec<_> = (0..8).map(|_| start(&scratch, &busy(&[]), "wait a")).collect();
    let pids: Vec<_> = targets.iter().map(|target| format!("--pid={}", target.0.pid())).collect();
    let recorder = Recorder::start(scratch.command(OPTIONS).args(pids));
    targets.iter_mut().for_each(Stepped::resume);
    recorder.expect(0);
    assert_steps(&scratch, "busy", 8.0);
}

#[test]
fn exec_gives_each_program_its_own_profile() {
    let scratch = Scratch::new();
    // Neither is a PIE, so both lie at one address.
    let first = scratch.copy(&busy(&["-no-pie"]), "first");
    scratch.copy(&busy(&["-no-pie", "-O1"]), "second");
    record(&scratch, start(&scratch, &first, "wait a exec ./second b"));
    assert_eq!([scratch.hot("first.prof.txt"), scratch.hot("second.prof.txt")], [["hot_a"], ["hot_b"]]);
}

#[test]
fn a_child_that_execs_and_its_parent_each_keep_their_program() {
    let scratch = Scratch::new();
    scratch.copy(&busy(&["-no-pie"]), "first");
    scratch.copy(&busy(&["-no-pie", "-O1"]), "second");
    let script = "echo ready; read; ./second b & ./second b & exec ./first a join";
    record(&scratch, Stepped::start(&mut scratch.script(script)));
    assert_steps(&scratch, "second", 2.0);
    assert_eq!([scratch.hot("first.prof.txt"), scratch.hot("second.prof.txt")], [["hot_a"], ["hot_b"]]);
}

#[test]
fn mappings_are_read_again_after_their_records_were_lost() {
    let scratch = Scratch::new();
    let first = scratch.copy(&busy(&["-no-pie"]), "first");
    scratch.copy(&busy(&["-no-pie", "-O1"]), "second");
    // Its own CPU's ring is the one to overflow, and samples without stacks leave no room for a mapping.
    // Without randomisation, no sample at an unknown address gives the change away.
    let cpu = nix::sched::sched_getcpu().unwrap().to_string();
    let steps = "wait a a a a a a a a exec ./second wait b wait".split(' ');
    let mut target =
        Stepped::start(scratch.tool("taskset").args(["-c", &cpu, "setarch", "-R"]).arg(first).args(steps));
    let recorder = scratch.attach(&target.0, "-F 40000 --call-graph none --format llvm-text");
    // After a roll, the first program's mappings have been read.
    scratch.roll_until(&recorder.0, Signal::SIGUSR1, |_| true);
    recorder.0.signal(Signal::SIGSTOP);
    target.resume();
    target.line();
    recorder.0.signal(Signal::SIGCONT);
    scratch.roll_until(&recorder.0, Signal::SIGUSR1, |summary| summary["samples"].as_u64() > Some(1000));
    target.resume();
    target.line();
    recorder.0.signal(Signal::SIGINT);
    assert!(recorder.expect(0).contains("records were lost"));
    assert_eq!([scratch.hot("first.prof.txt"), scratch.hot("second.prof.txt")], [["hot_a"], ["hot_b"]]);
}

#[test]
fn a_library_under_a_thin_program_gets_the_profile() {
    let scratch = Scratch::new();
    scratch.copy(&busy(&["-shared", "-fPIC"]), "libbusy.so");
    scratch.shell("gcc -o thin ./libbusy.so");
    record(&scratch, start(&scratch, &scratch.path("thin"), "wait b"));
    assert_eq!(scratch.hot("libbusy.so.prof.txt"), ["hot_b"]);
}

#[test]
fn a_process_whose_leader_has_exited_is_recorded() {
    let scratch = Scratch::new();
    let target = start(&scratch, &busy(&[]), "leave wait a");
    let stat = format!("/proc/{}/stat", target.0.pid());
    wait_for("the leader to exit", || std::fs::read_to_string(&stat).unwrap().contains(") Z ").then_some(()));
    record(&scratch, target);
    assert_steps(&scratch, "busy", 1.0);
}

#[test]
fn libraries_that_take_turns_at_one_address_each_get_a_profile() {
    let scratch = Scratch::new();
    scratch.copy(&busy(&["-shared", "-fPIC"]), "one.so");
    scratch.copy(&busy(&["-shared", "-fPIC", "-Wl,--build-id=md5"]), "two.so");
    record(&scratch, start(&scratch, &busy(&[]), "wait dlopen ./one.so dlopen ./two.so dlopen ./two.so"));
    assert_steps(&scratch, "one.so", 1.0);
    assert_steps(&scratch, "two.so", 2.0);
    assert_eq!([scratch.hot("one.so.prof.txt"), scratch.hot("two.so.prof.txt")], [["hot_a"], ["hot_a"]]);
}

#[test]
fn a_binary_that_is_deleted_or_replaced_is_read_from_the_process() {
    let old = busy(&[]);
    let old_id = afdo_live::binary::Binary::open(&old).unwrap().id.to_string();
    for replacement in [None, Some(busy(&["-O1"]))] {
        let scratch = Scratch::new();
        let target = start(&scratch, &scratch.copy(&old, "app"), "wait b");
        match replacement {
            Some(other) => drop(scratch.copy(&other, "app")),
            None => std::fs::remove_file(scratch.path("app")).unwrap(),
        }
        record(&scratch, target);
        assert_eq!(
            (&scratch.binary("app")["build_id"], scratch.hot("app.prof.txt")),
            (&old_id.as_str().into(), vec!["hot_b".into()])
        );
    }
}

#[test]
fn two_binaries_with_one_file_name_keep_their_own_files() {
    let scratch = Scratch::new();
    scratch.copy(&busy(&["-O1"]), "y/app");
    record(&scratch, start(&scratch, &scratch.copy(&busy(&[]), "x/app"), "wait a a exec y/app b"));
    let summary = scratch.summary();
    let hot = |index: usize| scratch.hot(summary["binaries"][index]["files"][0].as_str().unwrap());
    assert_eq!([hot(0), hot(1)], [["hot_a"], ["hot_b"]]);
}

#[test]
fn binaries_in_a_chroot_and_in_namespaces_are_read_from_their_own_root() {
    if !is_root() {
        return;
    }
    let scratch = Scratch::new();
    scratch.copy(&busy(&["-static", "-w", "-Wl,--build-id=none"]), "jail/inside");
    record(&scratch, start(&scratch, &busy(&[]), "chroot jail exec /inside wait b"));
    assert_eq!(scratch.hot("inside.prof.txt"), ["hot_b"]);

    // The path leads to another build outside the container.
    scratch.copy(&busy(&["-O1"]), "mount/app");
    let script =
        format!("mount -t tmpfs none mount && cp {} mount/app && mount/app wait a wait", busy(&[]).display());
    let mut unshare = Command::new("unshare");
    let mut target =
        Stepped::start(unshare.current_dir(&scratch.0).args(["-mpf", "--kill-child", "sh", "-c", &script]));
    let recorder = scratch.attach(&target.0, OPTIONS);
    target.resume();
    target.line();
    recorder.0.signal(Signal::SIGINT);
    recorder.expect(0);
    assert_eq!(
        scratch.binary("app")["build_id"],
        afdo_live::binary::Binary::open(&busy(&[])).unwrap().id.to_string()
    );
    assert_eq!(scratch.hot("app.prof.txt"), ["hot_a"]);
}

#[test]
fn every_linkers_layout_and_build_id_gives_the_same_hot_function() {
    let layouts = [
        "-fuse-ld=bfd -no-pie -Wl,-z,noseparate-code,--build-id=none",
        "-fuse-ld=bfd -pie -Wl,-z,separate-code,-z,max-page-size=0x200000,--build-id=md5",
        "-fuse-ld=lld-22 -pie -Wl,--build-id=fast",
        "-fuse-ld=lld-22 -no-pie -Wl,--build-id=0x000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f",
        "-fuse-ld=lld-22 -pie -Wl,-z,separate-code,-z,max-page-size=0x200000",
    ];
    for layout in layouts {
        let scratch = Scratch::new();
        let binary =
            program("busy", support::CLANG, &[&["-g"], &layout.split(' ').collect::<Vec<_>>()[..]].concat());
        scratch.expect(0, &format!("{OPTIONS} --no-trace --"), &[&binary, &"b"]);
        assert_eq!(scratch.hot("busy.prof.txt"), ["hot_b"], "{layout}");
    }
}

#[test]
fn jit_code_is_accounted_for_and_never_claimed() {
    let scratch = Scratch::new();
    record(&scratch, start(&scratch, &busy(&[]), "wait a jit"));
    assert_steps(&scratch, "busy", 1.0);
    assert!(scratch.summary()["dropped"]["jit"].as_f64() > Some(0.7 * STEP));
    assert_eq!(scratch.binary("busy")["hugepage_samples"], 0);
}

#[test]
fn an_idle_stretch_leaves_the_good_profile_and_history_keeps_its_bound() {
    let scratch = Scratch::new();
    let mut target = start(&scratch, &busy(&[]), "wait a wait b wait a wait");
    let recorder = scratch.attach(&target.0, &format!("{OPTIONS} --keep 2"));
    for steps in 1..=3 {
        target.resume();
        target.line();
        scratch.roll_until(&recorder.0, Signal::SIGUSR1, |summary| {
            summary["samples"].as_f64() > Some((f64::from(steps) - 0.5) * STEP)
        });
    }
    recorder.0.signal(Signal::SIGTERM);
    recorder.expect(0);
    assert_eq!(scratch.out("history").read_dir().unwrap().count(), 2);
    let good = std::fs::read(scratch.out("busy.prof.txt")).unwrap();
    let said = scratch.expect(1, &format!("{OPTIONS} --duration 200ms --pid {}", target.0.pid()), &[]);
    assert!(said.contains("there are no samples"), "{said}");
    assert_eq!(std::fs::read(scratch.out("busy.prof.txt")).unwrap(), good);
}

/// `script` in a shell, where `$0` is afdo-live, as a user without privileges.
fn as_plain_user(scratch: &Scratch, script: &str) -> (Option<i32>, String) {
    std::fs::set_permissions(&scratch.0, PermissionsExt::from_mode(0o777)).unwrap();
    let mut shell = Command::new("bash");
    shell
        .current_dir(&scratch.0)
        .args(["-c", script])
        .arg(scratch.copy(support::AFDO_LIVE.as_ref(), "afdo-live"));
    if nix::unistd::geteuid().is_root() {
        shell.uid(61_000).gid(61_000);
    }
    let done = output(&mut shell);
    (done.status.code(), String::from_utf8_lossy(&done.stderr).into())
}

#[test]
fn a_plain_user_records_their_own_process_without_locked_memory() {
    let scratch = Scratch::new();
    scratch.copy(&busy(&[]), "busy");
    let script = r#"ulimit -l 0; coproc ./busy wait a; read <&"${COPROC[0]}"
        "$0" -o out -F 2000 --call-graph none --pid $COPROC_PID 2>log & until grep -qs . log; do sleep 0.05; done
        echo >&"${COPROC[1]}"; wait $!; status=$?; cat log >&2; exit $status"#;
    // The kernel's allowance is per user, and the recorder of another test may hold it.
    let (status, said) = support::wait_for("this user's allowance of locked memory", || {
        let _ = std::fs::remove_file(scratch.path("log"));
        Some(as_plain_user(&scratch, script)).filter(|(_, said)| !said.contains("used up this user's locked"))
    });
    assert_eq!(status, Some(0), "{said}");
    assert_steps(&scratch, "busy", 1.0);
}

#[test]
fn each_limit_is_named_with_the_command_that_lifts_it() {
    let scratch = Scratch::new();
    let threaded = start(&scratch, &busy(&[]), "idle 500 wait");
    let limited = |limit: &str| {
        let script =
            format!("ulimit {limit} 256; exec \"$0\" -o out --duration 100ms --pid {}", threaded.0.pid());
        ends_with(1, &mut scratch.script(&script))
    };
    assert!(limited("-Sn").contains("afdo-live: recording "));
    assert!(limited("-n").contains("the limit is 256. Run `ulimit -n "));

    let filtered =
        ends_with(1, scratch.tool(busy(&[])).args(["seccomp", "exec", support::AFDO_LIVE, "--", "true"]));
    assert!(filtered.contains("seccomp"), "{filtered}");

    // Debian's and Ubuntu's levels cannot be tried without changing the machine, but level 2 forbids this.
    if std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap().trim() == "2" {
        let (status, said) = as_plain_user(&scratch, "\"$0\" -o kernel -e cpu-clock:uk -- true");
        assert!(status == Some(1) && said.contains("sudo sysctl kernel.perf_event_paranoid=1"), "{said}");
    }

    if is_root() {
        let (status, said) = as_plain_user(&scratch, &format!("\"$0\" -o theirs --pid {}", threaded.0.pid()));
        assert!(status == Some(1) && said.contains("another user's") && said.contains("sudo"), "{said}");
    }
}

#[test]
fn a_missing_process_or_program_is_named() {
    let scratch = Scratch::new();
    assert!(scratch.expect(1, "--pid 4194304", &[]).contains("there is no process 4194304"));
    assert!(scratch.expect(1, "-- ./absent", &[]).contains("cannot run ./absent"));
}
