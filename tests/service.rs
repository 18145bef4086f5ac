//! Following cgroups, and running under systemd.

mod support;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::Signal::{SIGHUP, SIGTERM, SIGUSR1};
use serde_json::Value;
use support::cgroup::{Cgroup, daemon};
use support::recorder::{Recorder, Scratch, is_root};
use support::{Running, output, project, run, wait_for};

const UNITS: [&str; 2] = ["afdo-live@.service", "afdo-live.service"];

fn follow(scratch: &Scratch, cgroup: &Cgroup) -> Recorder {
    Recorder::start(scratch.command("-F 2000 --format llvm-text --cgroup").arg(&cgroup.0))
}

fn samples_of(summary: &Value, name: &str) -> u64 {
    let binaries = summary["binaries"].as_array().unwrap().iter().filter(|binary| binary["name"] == name);
    binaries.map(|binary| binary["samples"].as_u64().unwrap()).sum()
}

#[test]
fn a_cgroup_is_waited_for_and_followed_each_time_that_it_is_made_again() {
    if !is_root() {
        return;
    }
    let (scratch, cgroup) = (Scratch::new(), Cgroup::name());
    let recorder = follow(&scratch, &cgroup);
    let _outsider = Running::start(&mut Command::new(scratch.copy(&daemon(1), "outsider")));
    let descriptors = || {
        let links = std::fs::read_dir(format!("/proc/{}/fd", recorder.0.pid())).unwrap().flatten();
        let targets = links.filter_map(|link| link.path().read_link().ok());
        targets.filter(|target| target.to_string_lossy().contains("perf_event")).count()
    };
    let while_waiting = descriptors();
    for (release, below) in [(1, ""), (2, "deep/down"), (1, "")] {
        let service = Running::start(&mut cgroup.command(below, scratch.copy(&daemon(release), "app")));
        let before = scratch.try_summary().map_or(0, |summary| samples_of(&summary, "app"));
        scratch.roll_until(&recorder.0, SIGUSR1, |summary| samples_of(summary, "app") > before + 300);
        drop(service);
        cgroup.remove();
        wait_for("its events to close", || (descriptors() == while_waiting).then_some(()));
    }
    recorder.0.signal(SIGTERM);
    let said = recorder.expect(0);
    assert_eq!(said.matches("has started").count(), 3, "{said}");
    let summary = scratch.summary();
    assert_eq!(samples_of(&summary, "outsider"), 0);
    assert_eq!(summary["binaries"].as_array().unwrap().iter().filter(|one| one["name"] == "app").count(), 2);
    assert!(summary["mapped_percent"].as_f64().unwrap() > 99.0, "{summary:#}");
}

#[test]
fn processes_that_were_there_first_or_are_moved_in_are_mapped() {
    if !is_root() {
        return;
    }
    let (scratch, cgroup) = (Scratch::new(), Cgroup::name());
    let _forker = Running::start(
        cgroup.command("", scratch.copy(&daemon(1), "forker")).args(["churn", "100", "99999"]),
    );
    let moved = Running::start(&mut Command::new(scratch.copy(&daemon(2), "moved")));
    let recorder = follow(&scratch, &cgroup);
    std::fs::write(cgroup.0.join("cgroup.procs"), moved.pid()).unwrap();
    let has_both = |summary: &Value| samples_of(summary, "forker").min(samples_of(summary, "moved")) > 200;
    let summary = scratch.roll_until(&recorder.0, SIGUSR1, has_both);
    assert!(summary["mapped_percent"].as_f64().unwrap() > 98.0, "{summary:#}");
    assert_eq!(scratch.hot("moved.prof.txt"), ["serve_release_2"]);
}

#[test]
fn a_unit_name_that_cannot_have_processes_is_a_wrong_call() {
    let scratch = Scratch::new();
    assert!(scratch.expect(2, "--unit backup.timer", &[]).contains("name its service"));
    assert!(scratch.expect(2, "--unit ../x", &[]).contains("--cgroup"));
    assert!(scratch.expect(2, "--unit a --pid 1", &[]).contains("cannot be used with"));
}

/// Stands in for systemd's end of the protocol.
struct Listener(UnixDatagram);

impl Listener {
    fn start(scratch: &Scratch, command: &mut Command) -> (Self, Running) {
        let socket = UnixDatagram::bind(scratch.path("notify")).unwrap();
        command.env("NOTIFY_SOCKET", scratch.path("notify")).env("WATCHDOG_USEC", "200000");
        // WATCHDOG_PID must be the recorder's own id, which only a shell that becomes it can know.
        let mut shell = Command::new("sh");
        shell
            .args(["-c", r#"WATCHDOG_PID=$$ exec "$0" "$@""#])
            .arg(command.get_program())
            .args(command.get_args());
        shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        (Self(socket), Running::start(shell.current_dir(&scratch.0).stderr(Stdio::null())))
    }

    /// The next message, unless there is none for `patience`.
    fn next(&self, patience: Duration) -> Option<String> {
        let mut bytes = [0; 4096];
        self.0.set_read_timeout(Some(patience)).unwrap();
        match self.0.recv(&mut bytes) {
            Ok(length) => Some(String::from_utf8_lossy(&bytes[..length]).into()),
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => None,
            // With a timeout, even the ignored SIGCHLD of another test ends the wait.
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => self.next(patience),
            Err(error) => panic!("{error}"),
        }
    }

    fn until(&self, start: &str) {
        wait_for(start, || self.next(Duration::from_secs(1)).filter(|message| message.starts_with(start)));
    }
}

#[test]
fn a_reload_ends_with_its_roll_and_a_stop_without_a_profile_is_no_failure() {
    let scratch = Scratch::new();
    let idle = Running::start(Command::new("sleep").arg("600"));
    let (systemd, mut recorder) = Listener::start(&scratch, scratch.command("--pid").arg(idle.pid()));
    systemd.until("READY=1");
    assert!(scratch.try_summary().is_none());
    recorder.signal(SIGHUP);
    systemd.until("RELOADING=1\nMONOTONIC_USEC=");
    systemd.until("READY=1");
    assert_eq!(scratch.summary()["finished"], false);
    // An idle target is no reason to starve the watchdog.
    (0..5).for_each(|_| systemd.until("WATCHDOG=1"));
    recorder.signal(SIGTERM);
    systemd.until("STOPPING=1");
    assert_eq!(recorder.exit_code(), Some(0));
}

#[test]
fn a_recorder_that_cannot_attach_is_never_ready() {
    let scratch = Scratch::new();
    let (systemd, mut recorder) = Listener::start(&scratch, &mut scratch.command("--pid 2147483647"));
    let mut messages = std::iter::from_fn(|| systemd.next(Duration::from_millis(500)));
    assert!(!messages.any(|message| message.contains("READY")));
    assert_eq!(recorder.exit_code(), Some(1));
}

#[test]
fn the_watchdog_starves_while_a_roll_is_stuck_and_is_fed_again_after_it() {
    let scratch = Scratch::new();
    run(Command::new("strip").arg(scratch.copy(&daemon(1), "stripped")));
    let target = Running::start(&mut Command::new(scratch.path("stripped")));
    // The roll asks this client for a debug file, and it answers only once the file `stuck` is gone.
    let script = "#!/bin/sh\n[ -e asked ] && exit 1\n: >asked; : >stuck\nwhile [ -e stuck ]; do sleep 0.1; done\nexit 1\n";
    let client = scratch.copy(&scratch.write("client", script.as_bytes()), "bin/debuginfod-find");
    std::fs::set_permissions(client, PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = scratch.command("-F 4000 --debuginfod --interval 200ms --pid");
    command.arg(target.pid()).env("DEBUGINFOD_URLS", "file:///nonexistent");
    command.env("PATH", format!("{}:/usr/bin:/bin", scratch.path("bin").display()));
    let (systemd, _recorder) = Listener::start(&scratch, &mut command);
    wait_for("the roll to stick", || {
        while systemd.next(Duration::from_millis(1)).is_some() {}
        scratch.path("stuck").exists().then_some(())
    });
    // The status line goes on changing, which shows that all but the roller still run.
    let messages: Vec<_> = (0..12).map(|_| systemd.next(Duration::from_secs(60)).unwrap()).collect();
    assert!(messages[4..].iter().all(|message| message.starts_with("STATUS=recording")), "{messages:?}");
    std::fs::remove_file(scratch.path("stuck")).unwrap();
    systemd.until("WATCHDOG=1");
}

#[test]
fn the_units_are_valid_alike_and_exposed_by_at_most_3() {
    let scratch = Scratch::new();
    let texts = UNITS.map(|unit| std::fs::read_to_string(project("systemd").join(unit)).unwrap());
    let [template, configured] = texts.each_ref().map(|text| text.split_once("ExecReload=").unwrap().1);
    assert_eq!(template, configured);
    for (name, text) in ["afdo-live@web.service", UNITS[1]].into_iter().zip(&texts) {
        let unit = scratch.write(name, text.replace("/usr/bin/afdo-live", "/bin/true").as_bytes());
        run(Command::new("systemd-analyze").args(["verify", "--recursive-errors=no", "--man=no"]).arg(&unit));
        run(Command::new("systemd-analyze")
            .args(["security", "--offline=true", "--threshold=30"])
            .arg(&unit));
    }
}

/// Runs a script of `tests/systemd` on a machine that has the units, the program and some services.
fn under_systemd(script: &str) {
    if !is_root() {
        return;
    }
    let scratch = Scratch::new();
    scratch.copy(support::AFDO_LIVE.as_ref(), "root/usr/bin/afdo-live");
    for unit in UNITS {
        scratch.copy(&project("systemd").join(unit), &format!("root/usr/lib/systemd/system/{unit}"));
    }
    scratch.copy(&daemon(1), "root/opt/release-1");
    scratch.copy(&daemon(2), "root/opt/release-2");
    run(Command::new("strip").arg(scratch.copy(&daemon(2), "root/opt/stripped")));
    run(Command::new("cp").arg("-r").arg(project("systemd")).arg(scratch.path("root/opt")));
    scratch.copy(&project("tests/systemd/common.sh"), "common.sh");
    scratch.copy(&project("tests/systemd").join(script), "test.sh");
    let done = output(Command::new(project("scripts/systemd-sandbox")).arg(scratch.0.path()));
    let log = std::fs::read_to_string(scratch.path("log")).unwrap_or_default();
    assert!(done.status.success() && !log.is_empty(), "{}\n{log}", String::from_utf8_lossy(&done.stderr));
}

#[test]
fn under_systemd_the_unit_outlasts_a_restart_an_upgrade_and_its_own_crash() {
    under_systemd("life.sh");
}

#[test]
fn under_systemd_several_targets_are_recorded_and_a_build_user_reads_their_profiles() {
    under_systemd("targets.sh");
}
