//! A program, a recording of its branches, and the files that afdo-live makes of that.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{project, record_branches, run};

/// Everything lies in one temporary folder, where the program is called `app`.
pub struct Recorded(TempDir);

impl Recorded {
    /// Holds a copy of `binary`, and no recording yet.
    pub fn empty(binary: &Path) -> Self {
        let recorded = Self(tempfile::tempdir().unwrap());
        std::fs::copy(binary, recorded.binary()).unwrap();
        recorded
    }

    /// Records a copy of `binary`.
    pub fn new(binary: &Path, arguments: &[impl AsRef<OsStr>]) -> Self {
        let recorded = Self::empty(binary);
        let binary = recorded.binary();
        let command: Vec<_> =
            [binary.as_os_str()].into_iter().chain(arguments.iter().map(AsRef::as_ref)).collect();
        record_branches(&recorded.data(), &["-n", "1000"], &command);
        recorded
    }

    /// Records `sqlite` or `lua` on its training input.
    pub fn training(binary: &Path) -> Self {
        let input = if binary.ends_with("lua") { "lua/train.lua" } else { "sqlite/train.sql" };
        Self::new(binary, &[project("tests/programs").join(input)])
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn binary(&self) -> PathBuf {
        self.path("app")
    }

    pub fn data(&self) -> PathBuf {
        self.path("perf.data")
    }

    /// The command that converts the recording.
    pub fn command(&self, options: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_afdo-live"));
        command.arg("--input").arg(self.data()).arg("--binary").arg(self.binary());
        command.arg("--out").arg(self.path("out")).args(options);
        command
    }

    /// Converts the recording, and returns the path of the file with `extension`.
    pub fn convert(&self, options: &[&str], extension: &str) -> PathBuf {
        run(&mut self.command(options));
        self.path(&format!("out/app.{extension}")).canonicalize().expect(extension)
    }

    /// The advice of the last conversion, one piece a line.
    pub fn advice(&self) -> String {
        let summary: serde_json::Value =
            serde_json::from_slice(&std::fs::read(self.path("out/summary.json")).unwrap()).unwrap();
        let pieces = summary["binaries"][0]["advice"].as_array().unwrap();
        pieces.iter().map(|piece| format!("{}\n", piece.as_str().unwrap())).collect()
    }
}

/// A program of `tests/programs` and the way to build it, so that it can be built again with a profile.
pub struct Build {
    pub compiler: String,
    name: &'static str,
    /// The file that `scripts/build-program` finds by the name.
    main: PathBuf,
    flags: Vec<String>,
}

impl Build {
    /// `gcc` and `g++` are taken from the folder `$GCC_UNDER_TEST`, if that is set.
    pub fn new(name: &'static str, compiler: &str, flags: &[&str]) -> Self {
        let programs = project("tests/programs");
        let files = [".c", ".cpp", ".rs", "/main.c", "/main.cpp", "/main.rs"];
        let main = files.iter().map(|end| programs.join(format!("{name}{end}"))).find(|file| file.exists());
        let mut flags: Vec<_> = flags.iter().map(|&flag| flag.to_owned()).collect();
        if name == "twins" {
            flags.push(programs.join("twins/other.c").display().to_string());
        }
        let compiler = match std::env::var("GCC_UNDER_TEST") {
            Ok(folder) if matches!(compiler, "gcc" | "g++") => format!("{folder}/{compiler}"),
            _ => compiler.into(),
        };
        Self { compiler, name, main: main.expect(name), flags }
    }

    /// The major release of a GCC.
    pub fn release(&self) -> u32 {
        run(Command::new(&self.compiler).arg("-dumpversion"))
            .trim()
            .split('.')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    pub fn binary(&self) -> PathBuf {
        super::program(self.name, &self.compiler, &self.flags)
    }

    /// Builds the program, and records it for a fraction of a second.
    pub fn record(&self) -> Recorded {
        Recorded::new(&self.binary(), &[self.argument()])
    }

    pub fn argument(&self) -> &'static str {
        if self.name == "twins" { "100" } else { "1000" }
    }

    /// Builds it again with `profile`.
    pub fn rebuild(&self, profile: &Path) -> super::compilers::Applied {
        let mut arguments = vec![self.main.display().to_string()];
        if self.compiler == "rustc" {
            arguments.extend(["--edition=2024".into(), format!("--crate-name={}", self.name)]);
        }
        arguments.extend(self.flags.iter().cloned());
        super::compilers::rebuild(&self.compiler, profile, &arguments)
    }
}
