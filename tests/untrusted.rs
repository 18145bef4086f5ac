//! The files and names of a recorded process are not ours to trust.

mod support;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use afdo_live::binary::root::Root;
use nix::sys::signal::Signal::{SIGTERM, SIGUSR1};
use serde_json::Value;
use support::cgroup::{Cgroup, daemon};
use support::recorder::{Recorder, Scratch, Stepped, is_root};
use support::{Running, program, run, wait_for};

/// A container whose whole file system is the folder `jail`, with a stripped `/app` that links to `app.debug`.
/// The debug file lies outside, as `host/app.debug`.
fn jail() -> Scratch {
    let scratch = Scratch::new();
    let built = program("daemon", "gcc", &["-g", "-pthread", "-static"]);
    let link = format!("--add-gnu-debuglink={}", scratch.copy(&built, "host/app.debug").display());
    run(Command::new("objcopy").args(["--strip-all", &link]).arg(scratch.copy(&built, "jail/app")));
    scratch
}

/// Records the container through its cgroup. Gives the summary of `/app` and the exit status.
fn record_jail(scratch: &Scratch) -> (Value, Option<i32>) {
    let cgroup = Cgroup::name();
    let mut recorder = Recorder::start(scratch.command("-F 4000 --format llvm-text --cgroup").arg(&cgroup.0));
    let mut unshare = cgroup.command("", "unshare");
    let _container = Running::start(
        unshare.args(["-mpf", "--kill-child", "--root"]).arg(scratch.path("jail")).arg("/app"),
    );
    scratch
        .roll_until(&recorder.0, SIGUSR1, |summary| summary["binaries"][0]["samples"].as_u64() > Some(300));
    recorder.0.signal(SIGTERM);
    let status = recorder.0.exit_code();
    (scratch.binary("app"), status)
}

#[test]
fn a_containers_debug_link_is_followed_within_its_own_root() {
    if is_root() {
        let scratch = jail();
        scratch.copy(&scratch.path("host/app.debug"), "jail/store/file");
        symlink("/store/file", scratch.path("jail/app.debug")).unwrap();
        assert_eq!(record_jail(&scratch).1, Some(0));
        assert_eq!(scratch.hot("app.prof.txt"), ["serve_release_1"]);
    }
}

#[test]
fn no_symlink_in_a_container_leads_to_a_file_of_the_host() {
    if !is_root() {
        return;
    }
    let scratch = jail();
    let outside = scratch.path("host/app.debug");
    symlink(&outside, scratch.path("jail/app.debug")).unwrap();
    symlink("../host", scratch.path("jail/.debug")).unwrap();
    std::fs::create_dir_all(scratch.path("jail/usr/lib/debug")).unwrap();
    let magic = format!("/proc/self/root{}", outside.display());
    symlink(magic, scratch.path("jail/usr/lib/debug/app.debug")).unwrap();
    let (app, status) = record_jail(&scratch);
    assert!(status == Some(1) && app["advice"].to_string().contains("no debug information"), "{app:#}");
}

#[test]
fn fifos_devices_and_loops_in_place_of_debug_files_cannot_hang_a_roll() {
    if !is_root() {
        return;
    }
    let scratch = jail();
    let script = "mkfifo app.debug app.dwp && mkdir -p .debug usr/lib && mknod .debug/app.debug c 1 5 && ln -s debug usr/lib/debug";
    run(Command::new("sh").args(["-c", script]).current_dir(scratch.path("jail")));
    let (app, status) = record_jail(&scratch);
    assert!(status == Some(1) && app["advice"].to_string().contains("no debug information"), "{app:#}");
}

#[test]
fn the_hosts_namesake_is_never_taken_for_a_containers_binary_that_has_no_build_id() {
    if !is_root() {
        return;
    }
    let (scratch, cgroup) = (Scratch::new(), Cgroup::name());
    for (release, name) in [("-DRELEASE=1", "bin/app"), ("-DRELEASE=2", "inner")] {
        scratch.copy(&program("daemon", "gcc", &["-g", "-pthread", "-Wl,--build-id=none", release]), name);
    }
    std::fs::create_dir(&cgroup.0).unwrap();
    let mut recorder = Recorder::start(
        scratch.command("-F 2000 --call-graph none --format llvm-text --cgroup").arg(&cgroup.0),
    );
    // The container comes and goes while the recorder is stopped, so its root is never seen.
    recorder.0.signal(nix::sys::signal::SIGSTOP);
    let script =
        r#"mount -t tmpfs none bin && cp inner bin && mv bin/inner bin/app && exec "$PWD/bin/app" work 300"#;
    run(cgroup.command("", "unshare").args(["-m", "sh", "-c", script]).current_dir(&scratch.0));
    recorder.0.signal(SIGTERM);
    recorder.0.signal(nix::sys::signal::SIGCONT);
    recorder.0.exit_code();
    assert_eq!(scratch.binary("app")["verdict"], "unusable");
    assert!(!scratch.out("app.prof.txt").exists());
}

#[test]
fn a_lease_on_a_file_does_not_make_us_wait() {
    let scratch = Scratch::new();
    let path = scratch.copy(&daemon(1), "leased");
    let script = "import fcntl, signal, sys; signal.signal(signal.SIGIO, signal.SIG_IGN); file = open(sys.argv[1]); \
                  fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK); print(flush=True); input()";
    let _holder = Stepped::start(Command::new("python3").args(["-c", script]).arg(&path));
    assert_eq!(Root::Own.open(&path).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

fn all_files(folder: &Path) -> Vec<std::path::PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { all_files(&path) } else { vec![path] }).collect()
}

#[test]
fn a_hostile_name_stays_in_the_output_folder_and_cannot_steer_a_terminal() {
    for name in [&b"..\n\x1b[2J\"$(id)\\\xff"[..], b"summary.json", b"history", &[b'x'; 255]] {
        let scratch = Scratch::new();
        let path = scratch.path("bin").join(OsStr::from_bytes(name));
        std::fs::rename(scratch.copy(&daemon(1), "bin/app"), &path).unwrap();
        let said = scratch.expect(0, "--no-trace --format llvm-text --", &[&path, &"work", &"100"]);
        assert!(!said.contains('\x1b'), "{said}");
        let file = scratch.summary()["binaries"][0]["files"][0].as_str().unwrap().to_owned();
        assert!(!file.contains(['/', '\n']) && !file.starts_with('.'), "{file}");
        assert_eq!(scratch.hot(&file), ["serve_release_1"]);
        let strays =
            all_files(scratch.0.path()).into_iter().filter(|file| !file.starts_with(scratch.path("out")));
        assert_eq!(Vec::from_iter(strays), [path]);
    }
}

#[test]
fn the_targets_memory_never_reaches_the_disk_and_the_folder_is_closed_to_others() {
    let scratch = Scratch::new();
    let target = Running::start(&mut Command::new(daemon(1)));
    let options =
        "-F 4000 --call-graph dwarf --context-sensitive --format llvm,llvm-text,gcc,bolt,order,folded --pid";
    let mut command = Command::new("sh");
    command.args([
        "-c",
        r#"umask 0; ulimit -Sc "$(ulimit -Hc)"; TMPDIR=$PWD exec "$0" -o out "$@""#,
        support::AFDO_LIVE,
    ]);
    let recorder =
        Recorder::start(command.args(options.split(' ')).arg(target.pid()).current_dir(&scratch.0));
    wait_for("stacks", || {
        recorder.0.signal(SIGUSR1);
        scratch.out("daemon.folded").exists().then_some(())
    });
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", recorder.0.pid())).unwrap();
    let core = limits.lines().find(|line| line.starts_with("Max core file size")).unwrap();
    assert_eq!(core.split_whitespace().nth(4), Some("0"));
    recorder.0.signal(SIGTERM);
    recorder.expect(0);

    assert_eq!(scratch.path("out").metadata().unwrap().permissions().mode() & 0o027, 0);
    for file in all_files(scratch.0.path()) {
        let bytes = std::fs::read(&file).unwrap();
        assert!(!bytes.windows(7).any(|window| window == b"hunter2"), "{}", file.display());
    }
}
