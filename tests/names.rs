//! Each function's counts are written under the name that its compiler looks up.

mod support;

use std::process::Command;
use std::sync::Arc;

use afdo_live::binary::Binary;
use afdo_live::binary::dwarf::DebugInfo;
use afdo_live::binary::search::Search;
use afdo_live::binary::symbols::Symbols;
use support::compilers::{RUSTC_REMARKS, Record, applied_by_llvm, gcc_records, llvm_records};
use support::recorded::{Build, Recorded};
use support::{CLANG, CLANG_FLAGS, run};

fn symbols(recorded: &Recorded) -> String {
    run(Command::new("llvm-nm-22").arg(recorded.binary()))
}

/// The sorted names of the top-level records that start with `prefix`.
fn top_level(records: Vec<Record>, prefix: &str) -> Vec<String> {
    let names = records.into_iter().filter(|record| !record.inlined).map(|record| record.name);
    let mut names: Vec<_> = names.filter(|name| name.starts_with(prefix)).collect();
    names.sort();
    names
}

#[test]
fn gcc_finds_clones_and_split_parts_under_their_origin() {
    let build = Build::new("clones", "gcc", &["-g"]);
    let recorded = build.record();
    for suffix in [".constprop.", ".isra.", "settle.part."] {
        assert!(symbols(&recorded).contains(suffix), "the compiler made no {suffix}");
    }
    let profile = recorded.convert(&[], "afdo");
    assert_eq!(top_level(gcc_records(&profile), "s"), ["scramble", "settle", "spend"]);
    assert!(!recorded.advice().contains("several functions"), "{}", recorded.advice());
    let applied = build.rebuild(&profile);
    for name in ["scramble", "settle", "spend"] {
        assert!(applied.names.iter().any(|applied| applied == name), "{:?}", applied.missed);
    }
}

#[test]
fn gcc_applies_the_counts_of_a_cold_part_that_ran() {
    let build = Build::new("mistaken", "gcc", &["-g"]);
    let recorded = build.record();
    assert!(symbols(&recorded).contains("check.cold"));
    let profile = recorded.convert(&[], "afdo");
    assert_eq!(top_level(gcc_records(&profile), "ch"), ["check"]);
    // The loop of the cold part makes about twenty rounds.
    let counts =
        |name: &str| gcc_records(&profile).into_iter().find(|record| record.name == name).unwrap().counts;
    assert!(counts("check").into_iter().max() > counts("main").into_iter().max().map(|turns| 5 * turns));
    build.rebuild(&profile).assert_at_least(95.0);
}

#[test]
fn gcc_finds_constructors_lambdas_and_functions_of_internal_linkage() {
    let build = Build::new("areas", "g++", &["-g"]);
    let recorded = build.record();
    let applied = build.rebuild(&recorded.convert(&[], "afdo"));
    for name in ["_ZN5ShapeC2El", "_ZN5ShapeD", "operator()", "checked"] {
        assert!(applied.names.iter().any(|applied| applied.contains(name)), "{name}: {:?}", applied.missed);
    }
}

#[test]
fn gcc_16_tells_static_functions_apart_and_older_ones_get_advice() {
    let build = Build::new("twins", "gcc", &["-g"]);
    let recorded = build.record();
    let profile = recorded.convert(&[], "afdo");
    let has_files = build.release() >= 16;
    assert_eq!(top_level(gcc_records(&profile), "step").len(), if has_files { 2 } else { 1 });
    assert_eq!(recorded.advice().contains("several functions are called step"), !has_files);
    assert_eq!(build.rebuild(&profile).missed, []);
}

#[test]
fn qualified_names_carry_the_unit() {
    let recorded = Build::new("twins", "gcc", &["-g"]).record();
    let profile = recorded.convert(&["--qualified-names", "--gcc-version", "12"], "afdo");
    assert_eq!(top_level(gcc_records(&profile), ""), ["#main#step", "#other#step", "main", "other"]);
    assert!(!recorded.advice().contains("several functions"));
}

#[test]
fn clang_tells_static_functions_apart_with_the_flag_that_the_advice_names() {
    const FLAG: &str = "-funique-internal-linkage-names";
    let recorded = Build::new("twins", CLANG, CLANG_FLAGS).record();
    assert_eq!(top_level(llvm_records(&recorded.convert(&[], "prof")), "step"), ["step"]);
    assert!(recorded.advice().contains(FLAG), "{}", recorded.advice());

    let build = Build::new("twins", CLANG, &[CLANG_FLAGS, &[FLAG]].concat());
    let recorded = build.record();
    let applied = build.rebuild(&recorded.convert(&[], "prof"));
    assert_eq!(
        applied.names.iter().filter(|name| name.contains("step") && name.contains(".__uniq.")).count(),
        2
    );
    assert!(!recorded.advice().contains(FLAG), "{}", recorded.advice());
}

#[test]
fn names_that_the_linker_renamed_lose_their_suffix() {
    let thin = Build::new("twins", CLANG, &[CLANG_FLAGS, &["-flto=thin", "-fuse-ld=lld"]].concat()).record();
    assert!(symbols(&thin).contains("step.llvm."));
    assert_eq!(top_level(llvm_records(&thin.convert(&[], "prof")), "step"), ["step"]);

    let whole = Build::new("twins", "gcc", &["-g", "-flto"]).record();
    assert!(symbols(&whole).contains("step.lto_priv."));
    assert_eq!(top_level(gcc_records(&whole.convert(&["--gcc-version", "12"], "afdo")), "step"), ["step"]);
}

#[test]
fn legacy_rust_names_are_applied_where_they_can_be_and_draw_advice() {
    let legacy = [
        "-Cdebuginfo=1",
        "-Zdebuginfo-for-profiling",
        "-Zunstable-options",
        "-Csymbol-mangling-version=legacy",
    ];
    let build = Build::new("traits", "rustc", &legacy);
    let recorded = build.record();
    assert!(symbols(&recorded).contains("traits..Step"));
    let profile = recorded.convert(&[], "prof");
    assert!(recorded.advice().contains("-Csymbol-mangling-version=v0"), "{}", recorded.advice());
    build.rebuild(&profile).assert_at_least(95.0);
}

#[test]
fn a_rust_build_without_discriminators_draws_advice() {
    for (flags, expected) in [(&["-Cdebuginfo=1"][..], true), (support::RUSTC_FLAGS, false)] {
        let recorded = Build::new("traits", "rustc", flags).record();
        recorded.convert(&[], "prof");
        assert_eq!(recorded.advice().contains("-Zdebuginfo-for-profiling"), expected);
    }
}

#[test]
fn stable_rustc_gets_discriminators_from_a_stand_in_and_applies_the_printed_flags() {
    let work = tempfile::tempdir().unwrap();
    let rustc = |command: &str| {
        let options = "-O --edition=2024 -Ccodegen-units=1 -Cremark=sample-profile-impl -o traits";
        let mut shell = Command::new("sh");
        shell.current_dir(&work).env_remove("RUSTC_BOOTSTRAP").arg("-c");
        run(shell
            .arg(format!("{command} {options} \"$0\""))
            .arg(support::project("tests/programs/traits.rs")))
    };
    rustc("echo none:1:1 >none.prof; rustc -Cdebuginfo=1 -Cprofile-sample-use=none.prof");
    let recorded = Recorded::new(&work.path().join("traits"), &["1000"]);
    let said = run(&mut recorded.command(&[]));
    assert!(!recorded.advice().contains("discriminators"), "{}", recorded.advice());
    let printed = said[said.find("rustc -").expect(&said)..].lines().next().unwrap();
    let remarks = rustc(&format!("cd {}; {printed}", recorded.path("").display()));
    applied_by_llvm(&recorded.out("app.prof"), remarks, work).assert_at_least(95.0);
}

#[test]
fn cargo_applies_the_profile_and_keeps_the_users_flags() {
    let package = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(package.path().join(name), text).unwrap();
    std::fs::create_dir(package.path().join(".cargo")).unwrap();
    write(
        "Cargo.toml",
        "package = { name = 'traits', edition = '2024' }\nbin = [{ name = 'traits', path = 'main.rs' }]\n",
    );
    write(".cargo/config.toml", "build.rustflags = ['--cfg=own']\n");
    let source = std::fs::read_to_string(support::project("tests/programs/traits.rs")).unwrap();
    write("main.rs", &format!("{source}#[cfg(not(own))]\ncompile_error!(\"the user's flags are lost\");\n"));
    let cargo = |flags: &[&str]| {
        let mut command = Command::new("cargo");
        command.current_dir(&package).env_remove("RUSTFLAGS").env("RUSTC_BOOTSTRAP", "1");
        command.args([
            "build",
            "--release",
            "--target-dir=target",
            "--config=profile.release.debug=1",
            "--config",
        ]);
        run(command.arg(format!("build.rustflags={:?}", [support::RUSTC_FLAGS, flags].concat())))
    };
    cargo(&[]);
    let recorded = Recorded::new(&package.path().join("target/release/traits"), &["1000"]);
    let profile = recorded.convert(&[], "prof");
    let flag = format!("-Cprofile-sample-use={}", profile.display());
    let remarks = cargo(&[&[&*flag][..], &RUSTC_REMARKS].concat());
    applied_by_llvm(&profile, remarks, package).assert_at_least(95.0);
}

#[test]
fn gcc_lto_names_of_lambdas_and_templates_are_spelled_as_the_demangler_does() {
    // Without inlining each function has a symbol to compare with.
    let path = Build::gcc("spellings", &["-O0", "-flto", "-std=c++17"]).binary();
    let binary = Arc::new(Binary::open(&path).unwrap());
    let symbols = Symbols::read(&binary, &Search::default());
    let starts: Vec<_> = symbols.iter().map(|symbol| symbol.start).collect();
    let mut functions = DebugInfo::open(binary, &Search::default()).unwrap().functions(&starts);
    functions.retain(|function| function.declaration().linkage_name.is_none());
    let mangled = functions.iter().map(|function| &*symbols.starting_at(function.entry)[0].name);
    let demangled = run(Command::new("c++filt").args(["--no-params", "--no-verbose"]).args(mangled));
    let spelled =
        functions.iter().map(|function| function.declaration().qualified_name.as_deref().unwrap_or(""));
    assert_eq!(Vec::from_iter(spelled), Vec::from_iter(demangled.lines()));
    assert!(functions.len() > 10, "{demangled}");
}
