//! Running afdo-live as a user would, and reading its output folder.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{AFDO_LIVE, Running, output, program, run, wait_for};

/// `tests/programs/busy.c`, built by GCC with `flags` added.
pub fn busy(flags: &[&str]) -> PathBuf {
    program("busy", "gcc", &[&["-g", "-pthread"], flags].concat())
}

/// Says, past the test harness's capture, that a test could not run.
pub fn say_not_run(why: &str) {
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("NOT RUN: {name} {why}\n").as_bytes()).unwrap();
}

/// Whether we are root. If not, says that the calling test needs it.
pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root() || {
        say_not_run("needs root");
        false
    }
}

/// Runs a command that must end with `status`, and gives its standard error.
#[track_caller]
pub fn ends_with(status: i32, command: &mut Command) -> String {
    let done = output(command);
    let said = String::from_utf8_lossy(&done.stderr).into_owned();
    assert_eq!(done.status.code(), Some(status), "{command:?}:\n{said}");
    said
}

/// A program that prints a line whenever it waits for a byte.
pub struct Stepped(pub Running);

impl Stepped {
    /// Starts it, and returns once it waits.
    pub fn start(command: &mut Command) -> Self {
        let mut stepped = Self(Running::start(command.stdin(Stdio::piped()).stdout(Stdio::piped())));
        stepped.line();
        stepped
    }

    pub fn line(&mut self) -> String {
        let bytes = BufReader::with_capacity(1, self.0.0.stdout.as_mut().unwrap()).lines().next();
        bytes.expect("the program ended early").unwrap()
    }

    pub fn resume(&mut self) {
        self.0.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }
}

/// A scratch folder, with the output folder `out` in it.
pub struct Scratch(pub TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn out(&self, name: &str) -> PathBuf {
        self.path("out").join(name)
    }

    /// Copies `from` in as `name`, in place of any earlier file. `cp` does it, since a file that this
    /// process has open for writing while another test forks cannot be run.
    pub fn copy(&self, from: &Path, name: &str) -> PathBuf {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        run(Command::new("cp").arg("--remove-destination").arg(from).arg(self.path(name)));
        self.path(name)
    }

    pub fn write(&self, name: &str, bytes: &[u8]) -> PathBuf {
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    /// A command that runs in the scratch folder, and sees none of the user's caches or debuginfod servers.
    pub fn tool(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for variable in ["XDG_CACHE_HOME", "PERF_BUILDID_DIR", "DEBUGINFOD_CACHE_PATH", "DEBUGINFOD_URLS"] {
            command.env_remove(variable);
        }
        command.env("HOME", self.path("home")).current_dir(&self.0);
        command
    }

    /// Bash with `script`, in which `$0` is afdo-live.
    pub fn script(&self, script: &str) -> Command {
        let mut command = self.tool("bash");
        command.args(["-ec", script, AFDO_LIVE]);
        command
    }

    /// Runs such a script, which must succeed.
    pub fn shell(&self, script: &str) -> String {
        run(&mut self.script(script))
    }

    /// `perf record` on the timer, with the words of `options`.
    pub fn perf(&self, options: &str) -> Command {
        let mut perf = self.tool("perf");
        perf.args(["record", "-q", "-N", "-e", "cpu-clock:u"]).args(options.split_whitespace());
        perf
    }

    /// afdo-live with exactly the words of `options`.
    pub fn call(&self, options: &str) -> Command {
        let mut command = self.tool(AFDO_LIVE);
        command.args(options.split_whitespace());
        command
    }

    /// afdo-live with the words of `options`, writing to `out`.
    pub fn command(&self, options: &str) -> Command {
        self.call(&format!("-o out {options}"))
    }

    /// Runs afdo-live, which must end with `status`, and gives what it said.
    #[track_caller]
    pub fn expect(&self, status: i32, options: &str, more: &[&dyn AsRef<OsStr>]) -> String {
        ends_with(status, self.command(options).args(more))
    }

    /// Attaches to `target`, and returns once it is being recorded.
    pub fn attach(&self, target: &Running, options: &str) -> Recorder {
        Recorder::start(self.command(options).args(["--pid", &target.pid()]))
    }

    pub fn try_summary(&self) -> Option<Value> {
        Some(serde_json::from_slice(&std::fs::read(self.out("summary.json")).ok()?).unwrap())
    }

    pub fn summary(&self) -> Value {
        self.try_summary().expect("there is no summary.json")
    }

    pub fn detail(&self) -> Value {
        serde_json::from_slice(&std::fs::read(self.out("report.json")).unwrap()).unwrap()
    }

    /// What `afdo-live report` prints of the output folder.
    pub fn report(&self, options: &str) -> String {
        run(&mut self.call(&format!("report out {options}")))
    }

    /// The summary's most sampled entry for the binaries called `name`.
    #[track_caller]
    pub fn binary(&self, name: &str) -> Value {
        let summary = self.summary();
        let found = summary["binaries"].as_array().unwrap().iter().find(|binary| binary["name"] == name);
        found.unwrap_or_else(|| panic!("no binary is called {name}: {summary:#}")).clone()
    }

    /// Rolls by `signal` until the summary satisfies `is_enough`.
    pub fn roll_until(
        &self,
        recorder: &Running,
        signal: Signal,
        is_enough: impl Fn(&Value) -> bool,
    ) -> Value {
        wait_for("a roll", || {
            recorder.signal(signal);
            std::thread::sleep(std::time::Duration::from_millis(50));
            self.try_summary().filter(&is_enough)
        })
    }

    /// Each function's share of the totals in an LLVM text profile of the output folder.
    pub fn shares(&self, file: &str) -> BTreeMap<String, f64> {
        let text = std::fs::read_to_string(self.out(file))
            .unwrap_or_else(|error| panic!("{file}: {error}: {:#}", self.summary()));
        let heads = text
            .lines()
            .filter(|line| !line.starts_with(' '))
            .map(|line| line.rsplitn(3, ':').collect::<Vec<_>>());
        let totals: Vec<(String, f64)> =
            heads.map(|fields| (fields[2].into(), fields[1].parse().unwrap())).collect();
        let sum: f64 = totals.iter().map(|(_, total)| total).sum();
        totals.into_iter().map(|(name, total)| (name, total / sum)).collect()
    }

    /// The functions that have over a tenth of such a profile.
    pub fn hot(&self, file: &str) -> Vec<String> {
        self.shares(file).into_iter().filter(|(_, share)| *share > 0.1).map(|(name, _)| name).collect()
    }
}

/// A live afdo-live.
pub struct Recorder(pub Running);

impl Recorder {
    pub fn start(command: &mut Command) -> Self {
        let mut running = Running::start(command.stderr(Stdio::piped()));
        let mut said = String::new();
        for line in BufReader::with_capacity(1, running.0.stderr.as_mut().unwrap()).lines() {
            said += &line.unwrap();
            if said.contains("afdo-live: recording ") {
                return Self(running);
            }
        }
        panic!("afdo-live did not start recording: {said}");
    }

    /// Waits for it to end, which must be with `status`, and gives the rest of what it said.
    #[track_caller]
    pub fn expect(mut self, status: i32) -> String {
        let (code, mut said) = (self.0.exit_code(), String::new());
        self.0.0.stderr.take().unwrap().read_to_string(&mut said).unwrap();
        assert_eq!(code, Some(status), "{said}");
        said
    }
}
