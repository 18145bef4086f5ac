//! What the integration tests share: running tools, building programs and reading results.
#![allow(dead_code, reason = "each test file uses its own part")]

pub mod applied;
pub mod cgroup;
pub mod compilers;
pub mod deploys;
pub mod recorded;
pub mod recorder;
pub mod sightings;
pub mod stream;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};
use std::time::{Duration, Instant};

pub const AFDO_LIVE: &str = env!("CARGO_BIN_EXE_afdo-live");
pub const CLANG: &str = "clang-22";
pub const CLANGXX: &str = "clang++-22";

/// The flags that the docs recommend for a build to be profiled with Clang.
pub const CLANG_FLAGS: &[&str] = &["-g", "-gdwarf-4", "-fdebug-info-for-profiling"];

/// The flags for a build with pseudo probes.
pub const PROBE_FLAGS: &[&str] = &["-g", "-gdwarf-4", "-fpseudo-probe-for-profiling"];

/// The flags that the docs recommend for a build to be profiled with rustc.
pub const RUSTC_FLAGS: &[&str] = &["-Cdebuginfo=1", "-Zdebuginfo-for-profiling"];

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Runs a command to its end. A missing tool fails the test by name.
pub fn output(command: &mut Command) -> Output {
    command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}; scripts/setup installs the tools"))
}

/// Runs a command that must succeed, and returns its standard output followed by its standard error.
pub fn run(command: &mut Command) -> String {
    let done = output(command);
    let text = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned();
    assert!(done.status.success(), "{command:?} ended with {}:\n{text}", done.status);
    text
}

/// Builds a program of `tests/programs`, or finds it in the cache. Copy the result before changing it.
pub fn program(name: &str, compiler: &str, flags: &[impl AsRef<OsStr>]) -> PathBuf {
    let text = run(Command::new(project("scripts/build-program")).args([name, compiler]).args(flags));
    text.lines().next().unwrap().into()
}

/// Records `command` with true branch stacks into `data`. `options` are those of `branch-data.c`.
pub fn record_branches(data: &Path, options: &[&str], command: &[impl AsRef<OsStr>]) {
    run(branch_recorder(data, options).args(command));
}

fn branch_recorder(data: &Path, options: &[&str]) -> Command {
    let mut recorder = Command::new(program("branch-data", "gcc", &["-lunicorn"]));
    recorder.args(options).arg(data);
    recorder
}

/// The percentage by which two LLVM profiles are similar, as LLVM measures it.
pub fn similarity(base: &Path, other: &Path) -> f64 {
    let text = run(Command::new("llvm-profdata-22").args(["overlap", "--sample"]).args([base, other]));
    let (_, rest) = text.split_once("Whole program profile similarity: ").expect(&text);
    rest.split('%').next().unwrap().parse().unwrap()
}

/// Polls until `check` gives a value. The deadline is generous, since it only ends a failing test.
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A child that is killed when the test ends, however it ends.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")))
    }

    pub fn pid(&self) -> String {
        self.0.id().to_string()
    }

    pub fn signal(&self, signal: nix::sys::signal::Signal) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        wait_for("a process to end", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Builds `tests/programs/shapes` in `directory` with a C++ compiler. `flags` go to each step.
pub fn shapes(directory: &Path, compiler: &str, flags: &[&str]) -> PathBuf {
    shapes_by_unit(directory, [(compiler, flags); 3], flags)
}

/// Like [`shapes`], with a compiler and flags for each of `main.cc`, `other.cc` and `plain.c`.
pub fn shapes_by_unit(directory: &Path, units: [(&str, &[&str]); 3], link_flags: &[&str]) -> PathBuf {
    std::fs::create_dir_all(directory).unwrap();
    for ((file, language), (compiler, flags)) in
        [("main.cc", "c++"), ("other.cc", "c++"), ("plain.c", "c")].into_iter().zip(units)
    {
        let source = project("tests/programs/shapes").join(file);
        run(Command::new(compiler)
            .args(["-O2", "-c", "-x", language])
            .args(flags)
            .arg(source)
            .current_dir(directory));
    }
    let objects = ["main.o", "other.o", "plain.o"];
    run(Command::new(units[0].0)
        .args(["-O2", "-o", "shapes"])
        .args(objects)
        .args(link_flags)
        .current_dir(directory));
    directory.join("shapes")
}
