//! Runs the blocks of `docs/recipes.md` as they stand.

mod support;

use std::path::Path;
use std::process::Command;

use support::recorder::Scratch;
use support::{CLANG, project, run};

/// Has Clang name each count that it applies. That it does so also shows that the user's flags are kept.
const REMARKS: &str = "-Rpass-analysis=sample-profile";

fn block(heading: &str) -> String {
    let page = std::fs::read_to_string(project("docs/recipes.md")).unwrap();
    let section = page.split_once(&format!("\n## {heading}\n")).unwrap().1;
    section.split("```").nth(1).unwrap().split_once('\n').unwrap().1.into()
}

/// A project with the recipe under `heading` saved as `file`.
struct Project(Scratch);

impl Project {
    fn new(heading: &str, file: &str) -> Self {
        let project = Self(Scratch::new());
        project.0.write(file, block(heading).as_bytes());
        // A file that this process has written cannot be run while another test forks.
        project.0.write("script", block("pin-profile").as_bytes());
        project.shell("install script pin-profile");
        project.0.copy(&support::project("tests/programs/stacks.c"), "main.c");
        project
    }

    fn shell(&self, line: &str) -> String {
        let tools = Path::new(support::AFDO_LIVE).parent().unwrap().display();
        let mut shell = Command::new("sh");
        shell.env("PATH", format!("{tools}:{}", std::env::var("PATH").unwrap()));
        shell.env_remove("RUSTFLAGS").env_remove("CARGO_TARGET_DIR");
        run(shell.current_dir(self.0.path("")).args(["-ec", line]))
    }

    /// `compiled` is in the output of `build` when it compiles, and `applied` when it uses the profile's counts.
    fn assert_follows_the_profile(&self, build: &str, compiled: &str, applied: &str, app: &str) {
        let counts =
            |said: &str| Vec::from_iter(said.lines().filter(|line| line.contains(applied)).map(String::from));
        let said = self.shell(build);
        assert!(said.contains(compiled) && counts(&said).is_empty(), "{said}");
        let record = format!("afdo-live -F 10000 --no-trace -- {app}");
        self.shell(&format!("{record}; mkdir first; cp afdo-profiles/app.* first"));
        let (first, back) = (counts(&self.shell(build)), format!("cp first/* afdo-profiles; {build}"));
        assert!(!first.is_empty(), "the profile was not applied");
        assert!(!self.shell(&back).contains(compiled), "the same content was built again");
        self.shell(&record);
        let second = counts(&self.shell(build));
        assert!(!second.is_empty() && second != first, "a new profile was not applied");
        assert_eq!(counts(&self.shell(&back)), first);
    }
}

/// Each compiler, the flags with which it tells of applied counts, and how it does so.
const COMPILERS: [(&str, &str, &str); 2] =
    [(CLANG, REMARKS, "Applied "), ("gcc", "-fdump-ipa-afdo-details=stderr", "[count: ")];

#[test]
fn make_follows_the_profile() {
    for (compiler, flags, applied) in COMPILERS {
        let build = format!("make CC={compiler} CFLAGS={flags}");
        Project::new("Make", "Makefile").assert_follows_the_profile(
            &build,
            "-c main.c",
            applied,
            "./app tree 200",
        );
    }
}

#[test]
fn cmake_follows_the_profile() {
    for (compiler, flags, applied) in COMPILERS {
        let project = Project::new("CMake", "CMakeLists.txt");
        project.shell(&format!("CC={compiler} CFLAGS={flags} cmake -B build"));
        project.assert_follows_the_profile(
            "cmake --build build",
            "Building C",
            applied,
            "build/app tree 200",
        );
    }
}

#[test]
fn cargo_follows_the_profile_and_keeps_the_users_flags_wherever_they_are() {
    let project = Project::new("Cargo", "build");
    project.0.copy(&support::project("tests/programs/traits.rs"), "src/main.rs");
    project.0.write("Cargo.toml", b"[package]\nname = 'app'\nedition = '2024'\n[workspace]\n");
    let configure = |table: &str| {
        project.shell("mkdir -p .cargo");
        project.0.write(
            ".cargo/config.toml",
            format!("[{table}]\nrustflags = ['-Cremark=sample-profile-impl']").as_bytes(),
        );
    };
    configure("build");
    project.assert_follows_the_profile("sh build", "Compiling app", "Applied ", "target/release/app 3000");
    configure("target.'cfg(unix)'");
    assert!(project.shell("rm -r target; sh build").contains("Applied "));
    assert!(
        project
            .shell("rm -r target .cargo; RUSTFLAGS=-Cremark=sample-profile-impl sh build")
            .contains("Applied ")
    );
}

#[test]
fn the_ci_job_ends_with_an_optimised_program_and_its_artifacts() {
    let (project, job) = (Project::new("Make", "Makefile"), block("CI"));
    let settings = format!("export CC={CLANG} CFLAGS={REMARKS} TRAINING_ARGUMENTS='tree 300'");
    let steps = job.lines().filter_map(|line| line.trim().strip_prefix("- run: "));
    let said: Vec<_> = steps.map(|step| project.shell(&format!("{settings}; {step}"))).collect();
    assert!(said.last().unwrap().contains("Applied "), "{said:?}");
    for artifact in job.split_once("path: |").unwrap().1.split_whitespace() {
        assert!(project.0.path(artifact).exists(), "{artifact}");
    }
}
