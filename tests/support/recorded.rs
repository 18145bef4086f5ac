//! A program, a recording of its branches, and the files that afdo-live makes of that.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::applied::Applied;
use super::compilers::{Record, gcc_records, unscaled};
use super::recorder::Scratch;
use super::{CLANG, CLANG_FLAGS, CLANGXX, RUSTC_FLAGS, branch_recorder, output, project, run};

const CPP: [&str; 6] = ["areas", "hidden", "words", "logs", "spellings", "tree"];

/// Everything lies in one scratch folder, where the program is called `app`.
pub struct Recorded(Scratch);

impl std::ops::Deref for Recorded {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.0
    }
}

impl Recorded {
    /// Holds a copy of `binary`, and no recording yet.
    pub fn empty(binary: &Path) -> Self {
        let scratch = Scratch::new();
        scratch.copy(binary, "app");
        Self(scratch)
    }

    /// Records a copy of `binary`.
    pub fn new(binary: &Path, arguments: &[impl AsRef<OsStr>]) -> Self {
        const BYTES_OF_1000_SAMPLES: u64 = 816_000;
        let recorded = Self::empty(binary);
        let mut command = branch_recorder(&recorded.data(), &["-n", "1000"]);
        command.arg(recorded.binary()).args(arguments);
        // On a loaded machine a short program can end before the recorder gets its turn.
        let is_enough = |_| {
            output(&mut command).status.success()
                && recorded.data().metadata().unwrap().len() > BYTES_OF_1000_SAMPLES
        };
        assert!((0..10).any(is_enough), "cannot record {binary:?}");
        recorded
    }

    /// Records `sqlite` or `lua` on its training input.
    pub fn training(binary: &Path) -> Self {
        let input = if binary.ends_with("lua") { "lua/train.lua" } else { "sqlite/train.sql" };
        Self::new(binary, &[project("tests/programs").join(input)])
    }

    pub fn binary(&self) -> PathBuf {
        self.path("app")
    }

    pub fn data(&self) -> PathBuf {
        self.path("perf.data")
    }

    /// The command that converts the recording.
    pub fn command(&self, options: &[&str]) -> Command {
        let mut command = self.0.command("--input perf.data --binary app");
        command.args(options);
        command
    }

    /// Converts the recording, and returns the path of the file with `extension`.
    pub fn convert(&self, options: &[&str], extension: &str) -> PathBuf {
        run(&mut self.command(options));
        self.0.out(&format!("app.{extension}")).canonicalize().expect(extension)
    }

    /// The advice of the last conversion, one piece a line.
    pub fn advice(&self) -> String {
        let summary = self.0.summary();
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

    /// With Clang, and the flags that the docs recommend.
    pub fn clang(name: &'static str, flags: &[&str]) -> Self {
        Self::new(name, if CPP.contains(&name) { CLANGXX } else { CLANG }, &[CLANG_FLAGS, flags].concat())
    }

    pub fn gcc(name: &'static str, flags: &[&str]) -> Self {
        Self::new(name, if CPP.contains(&name) { "g++" } else { "gcc" }, &[&["-g"], flags].concat())
    }

    pub fn rustc(name: &'static str, flags: &[&str]) -> Self {
        Self::new(name, "rustc", &[RUSTC_FLAGS, flags].concat())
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

    pub fn argument(&self) -> String {
        match self.name {
            "logs" | "search" => self.main.with_file_name("train.txt").display().to_string(),
            "twins" => "100".into(),
            // GCC 12 scales a whole function by the sampling error of its head count.
            "clones" => "3000".into(),
            _ => "1000".into(),
        }
    }

    /// Converts `recorded` with no option, so the format must follow the compiler, and rebuilds.
    pub fn apply(&self, recorded: &Recorded) -> Applied {
        let is_llvm = self.compiler.contains("clang") || self.compiler == "rustc";
        let applied = self.rebuild(&recorded.convert(&[], if is_llvm { "prof" } else { "afdo" }));
        if is_llvm || self.release() >= 16 {
            return applied;
        }
        // Their file has some counts twice, for GCC to take either. That of release 16 has each once.
        let mut records = unscaled(gcc_records(&recorded.convert(&["--gcc-version", "16"], "afdo")));
        if self.release() <= 12 {
            records.iter_mut().for_each(Record::drop_discriminators);
        }
        applied.of(records)
    }

    /// Records the program that `first` built with a profile.
    pub fn record_again(&self, first: &Applied) -> Recorded {
        Recorded::new(&first.folder.path().join("rebuilt"), &[self.argument()])
    }

    /// Builds it again with `profile`.
    pub fn rebuild(&self, profile: &Path) -> Applied {
        let mut arguments = vec![self.main.display().to_string()];
        if self.compiler == "rustc" {
            arguments.extend(["--edition=2024".into(), format!("--crate-name={}", self.name)]);
        }
        arguments.extend(self.flags.iter().cloned());
        super::compilers::rebuild(&self.compiler, profile, &arguments)
    }
}
