//! Clang, GCC and rustc apply the counts, however the program was built and linked.
//!
//! `scripts/test-gcc-versions` runs the tests whose names start with `gcc` against GCC 11 to 16.

mod support;

use std::process::Command;

use support::applied::Applied;
use support::recorded::{Build, Recorded};
use support::{CLANG, run};

const MUSL: &[&str] = &["-static", "-B/usr/lib/x86_64-linux-musl", "-L/usr/lib/x86_64-linux-musl"];

fn apply(build: &Build, recorded: &Recorded) -> Applied {
    let applied = build.apply(recorded);
    println!("{:.1}% applied; missed: {:?}", applied.percent, applied.missed);
    applied.assert_at_least(95.0);
    applied
}

fn round_trip(build: &Build) -> Applied {
    apply(build, &build.record())
}

/// Profiles the program that was built with a profile.
fn second_round_trip(build: &Build) {
    apply(build, &build.record_again(&round_trip(build)));
}

macro_rules! round_trips {
    ($($test:ident: $build:expr;)*) => {
        $(#[test]
        fn $test() {
            round_trip(&$build);
        })*
    };
}

round_trips! {
    clang_applies_counts_to_cpp: Build::clang("areas", &[]);
    clang_applies_counts_after_lto: Build::clang("twins", &["-flto", "-fuse-ld=lld"]);
    clang_applies_counts_after_thin_lto: Build::clang("twins", &["-flto=thin", "-fuse-ld=lld"]);
    clang_applies_counts_after_code_folding: Build::clang("clones", &["-ffunction-sections", "-fuse-ld=lld", "-Wl,--icf=all"]);
    clang_applies_counts_to_a_static_program: Build::clang("clones", &["-static"]);
    clang_applies_counts_with_line_tables_only: Build::clang("areas", &["-gline-tables-only"]);
    clang_applies_counts_to_cpp_after_lto_and_code_folding: Build::clang("words", &["-flto", "-fuse-ld=lld", "-Wl,--icf=all"]);
    clang_applies_counts_to_cpp_after_thin_lto: Build::clang("areas", &["-flto=thin", "-fuse-ld=lld"]);
    clang_applies_counts_to_a_musl_program: Build::clang("clones", MUSL);
    clang_applies_counts_to_outlined_code: Build::clang("mistaken", &["-mllvm", "-hot-cold-split"]);
    gcc_applies_counts_to_the_standard_library: Build::gcc("words", &[]);
    gcc_applies_counts_to_inlined_cpp_of_internal_linkage_after_lto: Build::gcc("hidden", &["-flto"]);
    gcc_applies_counts_to_cpp: Build::gcc("areas", &[]);
    gcc_applies_counts_to_cpp_at_o3: Build::gcc("areas", &["-O3"]);
    gcc_applies_counts_to_cpp_after_lto: Build::gcc("areas", &["-flto"]);
    gcc_applies_counts_after_tail_recursion_and_to_a_cloned_constructor: Build::gcc("tree", &["-fipa-cp-clone", "--param=ipa-cp-eval-threshold=1"]);
    gcc_applies_counts_after_lto: Build::gcc("twins", &["-flto"]);
    gcc_applies_counts_to_a_static_program: Build::gcc("clones", &["-static"]);
    gold_folds_code_and_the_counts_are_applied: Build::gcc("clones", &["-ffunction-sections", "-fuse-ld=gold", "-Wl,--icf=all"]);
    musl_programs_get_their_counts: Build::new("clones", "musl-gcc", &["-g", "-static"]);
    rustc_applies_counts_in_one_unit: Build::rustc("traits", &["-Ccodegen-units=1"]);
    rustc_applies_counts_after_lto: Build::rustc("traits", &["-Clto=fat"]);
}

#[test]
fn clang_applies_counts_from_a_build_that_used_a_profile() {
    second_round_trip(&Build::clang("clones", &[]));
    second_round_trip(&Build::clang("areas", &["-fsplit-machine-functions"]));
}

#[test]
fn gcc_applies_counts_from_a_build_that_used_a_profile() {
    second_round_trip(&Build::gcc("clones", &[]));
    second_round_trip(&Build::gcc("areas", &[]));
}

#[test]
fn rustc_applies_counts_from_a_build_that_used_a_profile() {
    second_round_trip(&Build::rustc("traits", &[]));
}

#[test]
fn clang_reads_the_text_as_it_reads_the_binary_file() {
    let build = Build::clang("clones", &[]);
    let recorded = build.record();
    let text = recorded.convert(&["--format", "llvm-text,llvm"], "prof.txt");
    let [from_text, from_binary] =
        [&text, &recorded.path("out/app.prof")].map(|profile| build.rebuild(profile));
    from_text.assert_at_least(95.0);
    assert_eq!(from_text.output, from_binary.output);
}

#[test]
fn clang_weighs_branches_and_promotes_the_hot_indirect_target() {
    let build = Build::clang("clones", &[]);
    let recorded = build.record();
    let flag = format!("-fprofile-sample-use={}", recorded.convert(&[], "prof").display());
    let source = support::project("tests/programs/clones.c");
    let code = run(Command::new(CLANG).args(["-O2", "-S", "-emit-llvm", "-o-", &flag]).arg(source));
    assert!(code.contains("branch_weights") && code.contains("function_entry_count"));
    assert!(code.lines().any(|line| line.contains("icmp eq ptr") && line.contains("@halve")), "{code}");
}

#[test]
fn gcc_promotes_the_hot_indirect_target_and_finds_the_hot_functions() {
    let build = Build::gcc("clones", &[]);
    let recorded = build.record();
    let flag = format!("-fauto-profile={}", recorded.convert(&[], "afdo").display());
    let mut command = Command::new(&build.compiler);
    command.args(["-O2", "-c", "-o/dev/null", &flag, "-fdump-tree-optimized=stdout"]);
    let dump = run(command.arg(support::project("tests/programs/clones.c")));
    let is_hot = |name: &str| {
        dump.lines().any(|line| line.starts_with(&format!(";; Function {name}")) && line.ends_with("(hot)"))
    };
    assert!(is_hot("scramble") && is_hot("spend") && !is_hot("complain"), "{dump}");
    // GCC 11 gets no targets.
    assert!(build.release() == 11 || dump.contains("== halve"), "{dump}");
}

#[test]
fn a_profile_of_another_program_is_seen_to_have_no_effect() {
    for (profiled, other, extension) in [
        (Build::clang("clones", &[]), Build::clang("twins", &[]), "prof"),
        (Build::gcc("clones", &[]), Build::gcc("twins", &[]), "afdo"),
    ] {
        let recorded = profiled.record();
        assert!(other.rebuild(&recorded.convert(&[], extension)).percent < 5.0);
    }
}

#[test]
fn wrong_counts_and_wrong_names_are_seen_not_to_be_applied() {
    for build in [Build::clang("words", &[]), Build::gcc("words", &[])] {
        let controls = round_trip(&build).controls();
        assert!(controls.iter().all(|percent| *percent < 10.0), "{}: {controls:?}", build.compiler);
    }
}

#[test]
fn flags_that_would_waste_the_profile_are_named() {
    for flags in [["-g"], ["-gline-tables-only"]] {
        let recorded = Build::new("clones", CLANG, &flags).record();
        recorded.convert(&[], "prof");
        assert!(recorded.advice().contains("-fdebug-info-for-profiling"), "{}", recorded.advice());
    }
    let recorded = Build::clang("clones", &[]).record();
    recorded.convert(&[], "prof");
    assert!(!recorded.advice().contains("-f"), "{}", recorded.advice());
}

#[test]
fn a_program_without_debug_information_gives_an_error_and_no_file() {
    let recorded = Build::new("clones", CLANG, &[]).record();
    assert!(support::recorder::ends_with(1, &mut recorded.command(&[])).contains("-g"));
    assert!(!recorded.path("out/app.prof").exists());
}
