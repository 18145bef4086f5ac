//! Probe-based profiles, against llvm-profgen and Clang. `--nocapture` shows the figures.

mod support;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use support::compilers::{llvm_text, rebuild};
use support::{CLANG, PROBE_FLAGS, output, program, project, record_branches, run, similarity};
use tempfile::TempDir;

fn afdo_live(out: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_afdo-live"));
    command.arg("-o").arg(out);
    command
}

fn profile_of(binary: &Path, out: &Path) -> PathBuf {
    out.join(binary.file_name().unwrap()).with_extension("prof")
}

/// Our profile of `command` from branch records, after checking it against llvm-profgen's.
fn like_profgen(work: &Path, command: &[impl AsRef<OsStr>]) -> PathBuf {
    let (binary, data, theirs) = (Path::new(&command[0]), work.join("perf.data"), work.join("theirs.prof"));
    record_branches(&data, &[], command);
    run(Command::new("llvm-profgen-22")
        .arg("--perfdata")
        .arg(&data)
        .arg("--binary")
        .arg(binary)
        .arg("-o")
        .arg(&theirs));
    run(afdo_live(work).arg("--input").arg(&data));
    let ours = profile_of(binary, work);
    let percent = similarity(&theirs, &ours);
    println!("{}: {percent}% similar", binary.display());
    assert!(percent >= 99.0, "{percent}% similar");
    ours
}

fn assert_clang_applies(profile: &Path) {
    let source = project("tests/programs/callers.c");
    let applied = rebuild(CLANG, profile, &[PROBE_FLAGS, &[source.to_str().unwrap()]].concat());
    applied.assert_at_least(95.0);
    assert!(applied.output.contains("ProbeId=") && !applied.output.contains("warning"), "{}", applied.output);
}

#[test]
fn real_programs_get_the_profile_that_llvm_profgen_gives() {
    for (name, input) in [("sqlite", "train.sql"), ("lua", "train.lua")] {
        let input = project(&format!("tests/programs/{name}/{input}"));
        like_profgen(TempDir::new().unwrap().path(), &[program(name, CLANG, PROBE_FLAGS), input]);
    }
}

#[test]
fn renamed_functions_and_flow_sensitive_probes_agree_too() {
    for flags in [
        &["-fuse-ld=lld", "-flto=thin", "-ffunction-sections", "-Wl,--gc-sections"][..],
        &["-mllvm", "-enable-fs-discriminator", "-mllvm", "-improved-fs-discriminator", "-no-pie"],
    ] {
        let binary = program("callers", CLANG, &[PROBE_FLAGS, flags].concat());
        like_profgen(TempDir::new().unwrap().path(), &[binary, "30".into()]);
    }
}

#[test]
fn clang_applies_a_profile_from_branches() {
    let work = TempDir::new().unwrap();
    assert_clang_applies(&like_profgen(work.path(), &[program("callers", CLANG, PROBE_FLAGS), "30".into()]));
}

#[test]
fn clang_applies_profiles_from_traces_and_from_samples() {
    let binary = program("callers", CLANG, PROBE_FLAGS);
    for method in ["--trace", "--no-trace"] {
        let work = TempDir::new().unwrap();
        let said = run(afdo_live(work.path()).args([method, "--"]).arg(&binary).arg("100"));
        assert_clang_applies(&profile_of(&binary, work.path()));
        assert!(said.contains("-fpseudo-probe-for-profiling"), "the rebuild needs probes too:\n{said}");
    }
}

#[test]
fn a_little_code_with_probes_leaves_the_profile_by_line() {
    let work = TempDir::new().unwrap();
    std::fs::write(work.path().join("extra.c"), "int extra(int x) { return x + 1; }").unwrap();
    run(Command::new(CLANG).args(PROBE_FLAGS).args(["-O2", "-c", "extra.c"]).current_dir(&work));
    let binary = work.path().join("mixed");
    run(Command::new(CLANG)
        .args(["-O2", "-g", "extra.o", "-o", "mixed"])
        .arg(project("tests/programs/callers.c"))
        .current_dir(&work));
    run(afdo_live(work.path()).args(["--no-trace", "--"]).arg(&binary).arg("50"));
    let text = llvm_text(&profile_of(&binary, work.path()));
    assert!(text.contains("operate:") && !text.contains("!CFGChecksum"), "{text}");
}

#[test]
fn damaged_probes_are_named_as_the_cause() {
    let work = TempDir::new().unwrap();
    let binary = work.path().join("damaged");
    std::fs::write(work.path().join("rubbish"), [0xff; 100]).unwrap();
    let update = ["--update-section", ".pseudo_probe=rubbish"];
    run(Command::new("objcopy")
        .args(update)
        .arg(program("callers", CLANG, PROBE_FLAGS))
        .arg(&binary)
        .current_dir(&work));
    let done = output(
        afdo_live(work.path()).arg("--binary").arg(&binary).args(["--no-trace", "--"]).arg(&binary).arg("50"),
    );
    let said = String::from_utf8_lossy(&done.stderr);
    assert!(done.status.code() == Some(1) && said.contains("pseudo probes are damaged"), "{said}");
}
