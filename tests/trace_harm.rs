//! A traced program notices nothing, and one that could is left to samples. Each target checks itself.
#![cfg(target_arch = "x86_64")]

mod support;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use afdo_live::trace::{Refusal, Statistics};
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use support::recorder::{Recorder, Scratch, Stepped, is_root};
use support::{CLANG, Running, program, project, wait_for};

const ALL_WAS_WELL: Option<i32> = Some(42);
/// As many pauses as can be had, and a summary that keeps up with them.
const OPTIONS: &str = "--trace --trace-budget 50 --interval 100ms --counts-only -F 997";
const TAKES_ANY_SIGNAL: &str = "blocks_briefly_and_takes_any_signal";

fn watchful() -> PathBuf {
    program("watchful", "gcc", &["-g", "-pthread"])
}

fn start_until_ready(command: &mut Command) -> Running {
    Stepped::start(command).0
}

fn target(mode: &str) -> Running {
    start_until_ready(Command::new(watchful()).arg(mode))
}

/// A build that has calls such as `sigtimedwait`.
fn target_that_sees_blocked_signals(mode: &str, compiler: &str, flags: &[&str]) -> Running {
    let build = program("watchful", compiler, &[&["-g", "-pthread", "-DSEES_BLOCKED"], flags].concat());
    start_until_ready(Command::new(build).arg(mode))
}

fn id(running: &Running) -> Pid {
    Pid::from_raw(running.0.id() as i32)
}

fn status(running: &Running) -> procfs::process::Status {
    procfs::process::Process::new(id(running).as_raw()).unwrap().status().unwrap()
}

fn finish(mut target: Running) {
    target.signal(Signal::SIGTERM);
    assert_eq!(target.exit_code(), ALL_WAS_WELL);
}

struct Tracing {
    running: Running,
    scratch: Scratch,
}

impl Tracing {
    fn attach(target: &Running) -> Self {
        let scratch = Scratch::new();
        // The kernel discards SIGTSTP unless the group has a parent outside it, as under a shell.
        let running =
            Recorder::start(scratch.command(OPTIONS).args(["--pid", &target.pid()]).process_group(0)).0;
        Self { running, scratch }
    }

    fn statistics(&self) -> Statistics {
        statistics_in(&self.scratch)
    }

    /// Waits until the statistics are `wanted`. The target must last that long.
    fn until(&self, target: &mut Running, wanted: impl Fn(&Statistics) -> bool) -> Statistics {
        wait_for("the tracer's statistics", || {
            assert_eq!(target.0.try_wait().unwrap(), None, "the target has ended");
            Some(self.statistics()).filter(&wanted)
        })
    }
}

fn statistics_in(scratch: &Scratch) -> Statistics {
    serde_json::from_value(scratch.try_summary().unwrap_or_default()["traces"].take()).unwrap_or_default()
}

fn survives_traces(mut target: Running, traces: u64) {
    let recorder = Tracing::attach(&target);
    recorder.until(&mut target, |statistics| statistics.traces >= traces);
    finish(target);
}

fn is_left_to_samples(mut target: Running, reason: Refusal) -> Statistics {
    let recorder = Tracing::attach(&target);
    recorder.until(&mut target, |statistics| statistics.left_to_samples.contains_key(&reason));
    // A refusal is looked at again after a quarter of a second.
    std::thread::sleep(Duration::from_secs(1));
    let statistics = recorder.statistics();
    finish(target);
    statistics
}

#[test]
fn no_system_call_is_interrupted() {
    survives_traces(target("waits"), 1000);
}

#[test]
fn no_signal_is_lost_added_or_reordered() {
    survives_traces(target("counts_signals"), 500);
}

#[test]
fn a_worker_that_blocks_all_signals_is_traced_and_finds_none_pending() {
    survives_traces(target_that_sees_blocked_signals("worker_blocks_all", "gcc", &[]), 300);
}

#[test]
fn threads_and_children_exit_and_exec_with_their_own_status() {
    survives_traces(target("churns"), 1000);
}

#[test]
fn a_process_that_serves_page_faults_is_left_to_samples_and_not_held_if_that_goes_unseen() {
    let build = program("watchful", "gcc", &["-g", "-pthread", "-DPAGES_ITSELF"]);
    let pager = |descriptor| start_until_ready(Command::new(&build).args(["pages_itself", descriptor]));
    assert_eq!(is_left_to_samples(pager("20"), Refusal::ServesFaults).pauses, 0);
    survives_traces(pager("500"), 300);
}

#[test]
fn a_jvm_runs_on() {
    let mut java = Command::new("java");
    let mut target = start_until_ready(java.arg(project("tests/programs/Busy.java")));
    let recorder = Tracing::attach(&target);
    recorder.until(&mut target, |statistics| statistics.traces >= 500);
    drop(target.0.stdin.take());
    assert_eq!(target.exit_code(), ALL_WAS_WELL);
}

#[test]
fn a_thousand_threads_are_traced_with_few_descriptors_and_threads_of_ours() {
    let mut target = target("crowd");
    let recorder = Tracing::attach(&target);
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", recorder.running.pid())).unwrap().count();
    recorder.until(&mut target, |statistics| statistics.traces >= 1);
    let at_first = descriptors();
    recorder.until(&mut target, |statistics| statistics.traces >= 30);
    assert!(descriptors() < at_first + 64);
    assert!(status(&recorder.running).threads < 32);
    finish(target);
}

#[test]
fn the_target_outlives_a_recorder_killed_at_any_moment() {
    let target = target("counts_signals");
    for round in 0..30 {
        let mut recorder = Tracing::attach(&target);
        // Half are killed while they hold the thread stopped, and half as soon as they have seized it.
        let holds = |now: procfs::process::Status| {
            now.tracerpid != 0 && (round % 2 == 0 || now.state.starts_with('t'))
        };
        wait_for("a pause", || (0..200).any(|_| holds(status(&target))).then_some(()));
        recorder.running.0.kill().unwrap();
        recorder.running.0.wait().unwrap();
        assert_eq!(status(&target).tracerpid, 0);
    }
    finish(target);
}

#[test]
fn job_control_stops_and_continues_the_target_as_its_parent_expects() {
    let mut target = target("spins");
    let recorder = Tracing::attach(&target);
    recorder.until(&mut target, |statistics| statistics.traces > 0);
    for _ in 0..100 {
        wait_for("a window", || (0..200).any(|_| status(&target).tracerpid != 0).then_some(()));
        target.signal(Signal::SIGSTOP);
        let stopped = waitpid(id(&target), Some(WaitPidFlag::WUNTRACED));
        assert_eq!(stopped, Ok(WaitStatus::Stopped(id(&target), Signal::SIGSTOP)));
        wait_for("an ordinary stop", || status(&target).state.starts_with('T').then_some(()));
        target.signal(Signal::SIGCONT);
        let continued = waitpid(id(&target), Some(WaitPidFlag::WCONTINUED));
        assert_eq!(continued, Ok(WaitStatus::Continued(id(&target))));
    }
    finish(target);
}

#[test]
fn a_suspended_recorder_holds_no_thread() {
    let mut target = target("spins");
    let recorder = Tracing::attach(&target);
    for _ in 0..10 {
        let before = recorder.statistics().traces;
        recorder.until(&mut target, |statistics| statistics.traces > before);
        wait_for("a window", || (0..200).any(|_| status(&target).tracerpid != 0).then_some(()));
        recorder.running.signal(Signal::SIGTSTP);
        waitpid(id(&recorder.running), Some(WaitPidFlag::WUNTRACED)).unwrap();
        assert_eq!(status(&target).tracerpid, 0);
        recorder.running.signal(Signal::SIGCONT);
    }
    finish(target);
}

#[test]
fn a_recorder_that_no_shell_could_continue_is_not_suspended() {
    let mut target = target("spins");
    let scratch = Scratch::new();
    let mut command = scratch.command(OPTIONS);
    // SAFETY: `setsid` is safe to call between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let recorder = Tracing { running: Recorder::start(command.args(["--pid", &target.pid()])).0, scratch };
    let before = recorder.until(&mut target, |statistics| statistics.traces > 0).traces;
    recorder.running.signal(Signal::SIGTSTP);
    recorder.until(&mut target, |statistics| statistics.traces > before + 500);
    finish(target);
}

#[test]
fn a_launched_command_keeps_its_exit_status() {
    let scratch = Scratch::new();
    let mut traces = 0;
    for (end, code) in [("exit 7", 7), ("kill -KILL $$", 137), ("exec sh -c 'exit 9'", 9)].repeat(3) {
        let script = format!("i=0; while [ $i -lt 100000 ]; do i=$((i+1)); done; {end}");
        scratch.expect(code, OPTIONS, &[&"--", &"sh", &"-c", &script]);
        traces += statistics_in(&scratch).traces;
    }
    assert!(traces > 0);
}

#[test]
fn ignored_signals_interrupt_nothing() {
    is_left_to_samples(target("ignores_a_flood"), Refusal::IgnoredSignals);
    is_left_to_samples(target("ignores_a_flood_beside_a_sleeper"), Refusal::IgnoredSignals);
    is_left_to_samples(target("has_children_beside_a_socket_with_a_timeout"), Refusal::IgnoredSignals);
}

#[test]
fn a_wait_that_lets_the_blocked_signal_in_is_not_cut_short() {
    is_left_to_samples(target("blocks_briefly_and_waits_unblocked"), Refusal::NoQuietSignal);
}

#[test]
fn a_thread_that_would_see_the_signal_is_never_paused() {
    let waiter = target_that_sees_blocked_signals("waits_for_any_signal", "gcc", &[]);
    for target in [target("handles_the_quiet_signals"), waiter] {
        assert_eq!(is_left_to_samples(target, Refusal::NoQuietSignal).pauses, 0);
    }
}

#[test]
fn a_thread_that_blocks_signals_for_moments_is_traced_and_receives_none() {
    let exporting = ["-static-pie", "-Wl,--export-dynamic-symbol=main"];
    for (compiler, flags) in [("gcc", &[][..]), ("gcc", &exporting), ("musl-gcc", &[])] {
        survives_traces(target_that_sees_blocked_signals(TAKES_ANY_SIGNAL, compiler, flags), 150);
    }
}

#[test]
fn a_library_that_is_loaded_late_receives_no_signal() {
    let library = program("watchful", "gcc", &["-g", "-DSEES_BLOCKED", "-shared", "-fPIC"]);
    let mut target =
        start_until_ready(Command::new(watchful()).arg("loads_a_mode").arg(library).arg(TAKES_ANY_SIGNAL));
    let recorder = Tracing::attach(&target);
    let before = recorder.until(&mut target, |statistics| statistics.traces >= 1000).traces;
    target.signal(Signal::SIGUSR1);
    recorder.until(&mut target, |statistics| statistics.traces >= before + 300);
    finish(target);
}

#[test]
fn a_thread_whose_mask_cannot_be_followed_is_never_paused() {
    for (mode, flags) in [(TAKES_ANY_SIGNAL, &["-static", "-s"][..]), ("sets_its_mask_all_the_time", &[])] {
        let target = target_that_sees_blocked_signals(mode, "gcc", flags);
        assert_eq!(is_left_to_samples(target, Refusal::WaitsForSignals).pauses, 0);
    }
}

#[test]
fn a_sanitizer_build_is_never_paused() {
    for (compiler, flags) in [("gcc", ["-fsanitize=address", "-g"]), (CLANG, ["-fsanitize=leak", "-s"])] {
        let target = start_until_ready(Command::new(program("watchful", compiler, &flags)).arg("spins"));
        assert_eq!(is_left_to_samples(target, Refusal::Sanitizer).pauses, 0);
    }
}

#[test]
fn a_thread_under_a_debugger_is_left_until_the_debugger_goes() {
    let mut target = target("spins");
    ptrace::seize(id(&target), ptrace::Options::empty()).unwrap();
    let recorder = Tracing::attach(&target);
    let refused =
        recorder.until(&mut target, |statistics| statistics.left_to_samples.contains_key(&Refusal::Debugger));
    assert_eq!(refused.pauses, 0);
    ptrace::interrupt(id(&target)).unwrap();
    waitpid(id(&target), None).unwrap();
    ptrace::detach(id(&target), None).unwrap();
    recorder.until(&mut target, |statistics| statistics.traces > 0);
    finish(target);
}

#[test]
fn as_root_a_plain_users_recorder_costs_a_setuid_program_no_privilege() {
    const USER: u32 = 65534;
    if !is_root() {
        return;
    }
    let scratch = Scratch::new();
    std::fs::set_permissions(&scratch.0, Permissions::from_mode(0o777)).unwrap();
    let (plain, setuid) = (scratch.copy(&watchful(), "plain"), scratch.copy(&watchful(), "setuid"));
    std::os::unix::fs::chown(&setuid, Some(USER - 1), None).unwrap();
    std::fs::set_permissions(&setuid, Permissions::from_mode(0o4755)).unwrap();
    let spins = start_until_ready(Command::new(&setuid).arg("spins"));
    assert_eq!(is_left_to_samples(spins, Refusal::Privileged).pauses, 0);

    let mut execs =
        start_until_ready(Command::new(plain).arg("execs_setuid").arg(setuid).uid(USER).gid(USER));
    let mut as_user = Command::new(scratch.copy(Path::new(env!("CARGO_BIN_EXE_afdo-live")), "afdo-live"));
    as_user.current_dir(&scratch.0).args(scratch.command(OPTIONS).get_args()).args(["--pid", &execs.pid()]);
    let recorder = Tracing { running: Recorder::start(as_user.uid(USER).gid(USER)).0, scratch };
    recorder.until(&mut execs, |statistics| statistics.pauses > 0);
    // Dozens of execs on an idle machine. On a loaded one, a plain user's tracer meets fewer.
    std::thread::sleep(Duration::from_secs(3));
    finish(execs);
}
