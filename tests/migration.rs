//! Runs both sides of every row of `docs/migrating.md`, and compares the profiles.

mod support;

use std::path::{Path, PathBuf};
use std::process::Command;

use support::compilers::{gcc_records, llvm_text};
use support::recorder::Scratch;
use support::{CLANG, CLANG_FLAGS, project, record_branches, run, similarity};

/// The old and the new flags of each row under `heading`.
fn rows(heading: &str) -> Vec<[String; 2]> {
    let page = std::fs::read_to_string(project("docs/migrating.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let cells = |line: &str| [1, 2].map(|n| line.split('|').nth(n).unwrap().trim_matches([' ', '`']).into());
    let rows: Vec<_> = section.lines().filter(|line| line.starts_with("| `")).map(cells).collect();
    assert!(!rows.is_empty());
    rows
}

/// A folder with `app` and its `perf.data` with branches.
struct Folder(Scratch);

impl std::ops::Deref for Folder {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.0
    }
}

impl Folder {
    fn new(compiler: &str, flags: &[&str], recording: &[&str]) -> Self {
        let folder = Self(Scratch::new());
        let mut build = Command::new(compiler);
        run(build
            .current_dir(folder.path(""))
            .args(["-O2", "-no-pie", "-o", "app"])
            .args(flags)
            .arg(source()));
        record_branches(
            &folder.path("perf.data"),
            recording,
            &[folder.path("app"), "tree".into(), "600".into()],
        );
        folder
    }

    /// The recording for the row with the flag `old`.
    fn input(&self, old: &str) -> &'static str {
        if old != "--use_lbr=false" {
            return "perf.data";
        }
        run(&mut self.perf("-F 5000 -o plain.data ./app tree 200"));
        "plain.data"
    }

    /// Runs `tool` with a row's flag, and with those of `usual` that it does not replace.
    fn old(&self, tool: &str, usual: &str, flag: &str) -> String {
        let name = |flag: &str| flag.split('=').next().unwrap().to_owned();
        let kept: Vec<_> = usual.split(' ').filter(|usual| name(usual) != name(flag)).collect();
        self.shell(&format!("{tool} {} {flag}", kept.join(" ")))
    }

    /// Runs afdo-live with a row's flags, and gives the one profile that it writes.
    fn now(&self, flags: &str, input: &str) -> PathBuf {
        let _ = std::fs::remove_dir_all(self.path("out"));
        let input = if flags.contains("--input") || input.is_empty() {
            String::new()
        } else {
            format!("--input {input}")
        };
        let out = if flags.contains("-o out") { "" } else { "-o out" };
        run(&mut self.call(&format!("{flags} {input} {out}")));
        self.out(self.binary("app")["files"][0].as_str().unwrap_or("none"))
    }

    #[track_caller]
    fn assert_alike(&self, ours: &Path, least: f64, row: &str) {
        let score = similarity(&self.path("app.prof"), ours);
        assert!(
            score >= least,
            "{row}: {score}%\n{}\n{}",
            llvm_text(&self.path("app.prof")),
            llvm_text(ours)
        );
        assert_eq!(std::fs::read_to_string(ours).is_ok(), row == "--format=text", "{row}");
    }
}

fn has_contexts(profile: &Path) -> bool {
    let sections =
        run(Command::new("llvm-profdata-22").args(["show", "--sample", "--show-sec-info-only"]).arg(profile));
    sections.contains("preInlined") || sections.contains("context")
}

fn source() -> PathBuf {
    project("tests/programs/stacks.c")
}

#[test]
fn create_gcov() {
    let folder = Folder::new("gcc", &["-g", "-gdwarf-4"], &[]);
    let hottest = |profile: &Path| {
        let functions = gcc_records(profile).into_iter().filter(|record| !record.inlined);
        functions.max_by_key(|record| record.counts.iter().copied().max()).unwrap().name
    };
    for [old, new] in rows("create_gcov") {
        let input = folder.input(&old);
        let usual = format!("--binary=app --profile={input} --gcov=app.afdo --gcov_version=2");
        folder.old("create_gcov", &usual, &old);
        let ours = folder.now(&new, input);
        let [theirs, bytes] = [&folder.path("app.afdo"), &ours].map(|file| std::fs::read(file).unwrap());
        assert_eq!(theirs[..4], bytes[..4], "{old}");
        if old.starts_with("--gcov_version") {
            assert_eq!(theirs[4..8], bytes[4..8], "{old}");
            // Its version 2 has the strings of version 1, so nothing can read it.
            assert!(old.ends_with('2') || hottest(&folder.path("app.afdo")) == hottest(&ours));
        } else {
            assert!(theirs.windows(5).any(|name| name == b"work\0") && hottest(&ours) == "work", "{old}");
        }
    }
}

#[test]
fn create_llvm_prof() {
    // It garbles the names of inlined functions, and then cannot write its binary format.
    let folder = Folder::new(CLANG, &[CLANG_FLAGS, &["-fno-inline"]].concat(), &[]);
    for [old, new] in rows("create_llvm_prof") {
        let input = folder.input(&old);
        folder.old("create_llvm_prof", &format!("--binary=app --profile={input} --out=app.prof"), &old);
        let ours = folder.now(&new, input);
        if input == "perf.data" {
            folder.assert_alike(&ours, 80.0, &old);
        } else {
            // It gives time by line, where ours estimates executions, so only the functions compare.
            let theirs = llvm_text(&folder.path("app.prof"));
            assert!(
                [theirs, llvm_text(&ours)]
                    .iter()
                    .all(|text| text.contains("below:") && text.contains("work:"))
            );
        }
    }
}

#[test]
fn llvm_profgen() {
    const USUAL: &str = "--binary=app --perfdata=perf.data --output=app.prof";
    let old_tool = |folder: &Folder, usual: &str, flag: &str| folder.old("llvm-profgen-22", usual, flag);
    let plain = Folder::new(CLANG, CLANG_FLAGS, &[]);
    let with_stacks = Folder::new(CLANG, &[CLANG_FLAGS, &["-fno-omit-frame-pointer"]].concat(), &["-g"]);
    for [old, new] in rows("llvm-profgen") {
        let (mut folder, mut usual, mut input) = (&plain, USUAL, "perf.data");
        let own;
        match old.split('=').next().unwrap() {
            "--perfscript" => {
                plain.shell("perf script -F ip,brstack --show-mmap-events >perf.txt");
                usual = "--binary=app --output=app.prof";
            }
            "--debug-binary" => {
                own = Folder::new(CLANG, CLANG_FLAGS, &[]);
                own.shell("mkdir debug; objcopy --only-keep-debug app debug/app.debug; objcopy -g app copy; cat copy >app; touch -c *.data");
                folder = &own;
            }
            "--dwp" => {
                own = Folder::new(CLANG, &[CLANG_FLAGS, &["-gsplit-dwarf"]].concat(), &[]);
                own.shell("mkdir debug; llvm-dwp-22 *.dwo -o debug/app.dwp; rm *.dwo");
                folder = &own;
            }
            "--ignore-stack-samples" => folder = &with_stacks,
            "--csprof-merge-cold-context" => {
                old_tool(&with_stacks, USUAL, &old);
                // The two keep different contexts inline, so they are compared without them.
                for profile in [with_stacks.path("app.prof"), with_stacks.now(&new, input)] {
                    assert!(has_contexts(&profile), "{profile:?}");
                    let flatten = "llvm-profdata-22 merge --sample --convert-sample-profile-layout=flat";
                    with_stacks.shell(&format!("{flatten} -o {0} {0}", profile.display()));
                }
                with_stacks.assert_alike(&with_stacks.out("app.prof"), 90.0, &old);
                continue;
            }
            "--skip-symbolization" => {
                old_tool(&plain, "--binary=app --perfdata=perf.data --output=app.counts", &old);
                assert!(!plain.now(&new, input).exists());
                plain.shell("mv out counts");
                continue;
            }
            "--unsymbolized-profile" => (usual, input) = ("--binary=app --output=app.prof", ""),
            "--show-density" => {
                assert!(old_tool(&plain, USUAL, &old).contains("density"));
                plain.now("", input);
                assert!(run(&mut plain.call(&new)).contains("Settled"));
                continue;
            }
            _ => {}
        }
        old_tool(folder, usual, &old);
        let ours = folder.now(&new, input);
        folder.assert_alike(&ours, 95.0, &old);
        assert!(old == "--format=text" || !has_contexts(&ours), "{old}");
    }
}
