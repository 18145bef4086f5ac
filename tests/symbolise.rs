//! Addresses become the inline stacks that llvm-symbolizer gives, whatever built the binary.

mod support;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use afdo_live::address::LinkAddress;
use afdo_live::binary::Binary;
use afdo_live::binary::dwarf::{DebugInfo, Function, Language, Producer};
use afdo_live::binary::search::Search;
use afdo_live::binary::symbols::Symbols;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use support::{CLANG, CLANG_FLAGS, CLANGXX, program, run, shapes, shapes_by_unit};
use tempfile::tempdir;

const PROFILING: &str = "-fdebug-info-for-profiling";
const LLD: &str = "-fuse-ld=lld-22";

#[derive(Debug, Default, PartialEq)]
struct Frame {
    name: String,
    declaration: (PathBuf, u32),
    position: (PathBuf, u32),
    discriminator: u32,
}

fn instructions(binary: &Path) -> Vec<LinkAddress> {
    let listing = run(Command::new("llvm-objdump-22").args(["-d", "--no-show-raw-insn"]).arg(binary));
    let addresses =
        listing.lines().filter_map(|line| u64::from_str_radix(line.split_once(':')?.0.trim(), 16).ok());
    addresses.map(LinkAddress).collect()
}

/// The stack that llvm-symbolizer gives each address, innermost first.
fn reference(binary: &Path, addresses: &[LinkAddress], names: &str) -> Vec<Vec<Frame>> {
    let input = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&input, addresses.iter().map(|address| format!("{address:?}\n")).collect::<String>())
        .unwrap();
    let mut command = Command::new("llvm-symbolizer-22");
    command.args(["--verbose", "--inlines", "--no-demangle", "--no-debuginfod", names, "--obj"]).arg(binary);
    let text = String::from_utf8(support::output(command.stdin(input.reopen().unwrap())).stdout).unwrap();
    let stack = |text: &str| {
        let mut frames: Vec<Frame> = Vec::new();
        for line in text.lines() {
            let Some((key, value)) = line.strip_prefix("  ").and_then(|line| line.split_once(": ")) else {
                frames.push(Frame { name: line.replace("??", ""), ..Frame::default() });
                continue;
            };
            let frame = frames.last_mut().unwrap();
            match key {
                "Filename" => frame.position.0 = value.replace("??", "").into(),
                "Line" => frame.position.1 = value.parse().unwrap(),
                "Function start filename" => frame.declaration.0 = value.into(),
                "Function start line" => frame.declaration.1 = value.parse().unwrap(),
                "Discriminator" => frame.discriminator = value.parse().unwrap(),
                _ => {}
            }
        }
        frames
    };
    text.split_terminator("\n\n").map(stack).collect()
}

fn open(binary: &Path) -> DebugInfo {
    DebugInfo::open(Arc::new(Binary::open(binary).unwrap()), &Search::default()).unwrap()
}

fn symbols(binary: &Path) -> Symbols {
    Symbols::read(&Binary::open(binary).unwrap(), &Search::default())
}

fn our_stack(function: &Function, address: LinkAddress, linkage: bool) -> Vec<Frame> {
    let frames = function.frames(function.row_at(address).unwrap()).map(|frame| {
        let declaration = frame.declaration;
        let name = if linkage { declaration.best_name() } else { declaration.name.as_ref() };
        let file = declaration.file.as_deref().filter(|_| declaration.line > 0);
        Frame {
            name: name.map_or("", |name| name).into(),
            declaration: (file.unwrap_or_default().into(), declaration.line),
            position: (function.file(frame.position).as_ref().into(), frame.position.line),
            discriminator: frame.position.discriminator,
        }
    });
    frames.collect()
}

/// Compares each of `addresses` by plain and by linkage names, and returns the functions.
fn compare(binary: &Path, addresses: &[LinkAddress]) -> Vec<Arc<Function>> {
    let (mut debug, symbols) = (open(binary), symbols(binary));
    let functions = debug.functions(addresses);
    assert_eq!(debug.fault(), None);
    for (names, linkage) in [("--functions=linkage", true), ("--functions=short", false)] {
        let stacks = reference(binary, addresses, names);
        assert_eq!(stacks.len(), addresses.len());
        for (&address, mut theirs) in addresses.iter().zip(stacks) {
            let Some(function) = debug.functions(&[address]).pop() else {
                assert!(
                    theirs.len() == 1 && theirs[0].declaration.1 == 0,
                    "{binary:?} {address:?}: {theirs:#?}"
                );
                continue;
            };
            let mut ours = our_stack(&function, address, linkage);
            if linkage {
                // It names the outermost frame from the symbol table.
                let aliases = symbols.starting_at(symbols.containing(address).unwrap().start);
                let symbol = aliases.iter().find(|alias| *alias.name == theirs.last().unwrap().name).unwrap();
                ours.last_mut().unwrap().name = symbol.name.to_string();
            }
            // It misses a declaration's file in a split unit, and one that is an implicit constant.
            for (ours, theirs) in
                ours.iter().zip(&mut theirs).filter(|(_, it)| it.declaration.0 == Path::new(""))
            {
                theirs.declaration.0.clone_from(&ours.declaration.0);
            }
            assert_eq!(ours, theirs, "{binary:?} {address:?}");
        }
    }
    functions
}

fn agrees(binary: &Path) -> Vec<Arc<Function>> {
    let functions = compare(binary, &instructions(binary));
    assert!(functions.iter().any(|function| function.scopes.len() > 1), "nothing is inlined in {binary:?}");
    functions
}

fn shapes_agree(compiler: &str, flags: &[&str]) -> Vec<Arc<Function>> {
    agrees(&shapes(tempdir().unwrap().path(), compiler, flags))
}

fn named<'a>(functions: &'a [Arc<Function>], name: &str) -> Option<&'a Function> {
    functions.iter().map(Arc::as_ref).find(|function| function.declaration().name.as_deref() == Some(name))
}

/// The line of a file of the program that holds `text`.
fn line_of(file: &str, text: &str) -> u32 {
    let source = std::fs::read_to_string(support::project("tests/programs/shapes").join(file)).unwrap();
    source.lines().position(|line| line.contains(text)).unwrap() as u32 + 1
}

#[test]
fn every_instruction_of_sqlite_built_by_gcc_agrees() {
    let functions = agrees(&program("sqlite", "gcc", &["-g"]));
    assert!(functions.len() > 1000);
    assert!(
        functions.iter().all(|it| matches!(it.producer, Producer::Gcc(11..)) && it.language == Language::C)
    );
}

#[test]
fn every_instruction_of_sqlite_built_by_clang_agrees() {
    let functions = agrees(&program("sqlite", CLANG, CLANG_FLAGS));
    assert!(functions.len() > 1000);
    assert!(functions.iter().all(|function| function.producer == Producer::Clang));
    assert!(functions.iter().flat_map(|function| &function.rows).any(|row| row.position.line == 0));
}

#[test]
fn versions_2_to_5_and_both_offset_sizes_share_a_binary() {
    let builds: [[(&str, &[&str]); 3]; 4] = [
        [("g++", &["-gdwarf-2"]), ("g++", &["-gdwarf-5"]), ("g++", &["-gdwarf-3"])],
        [("g++", &["-gdwarf-4"]), (CLANGXX, &["-gdwarf-5", PROFILING]), (CLANGXX, &["-gdwarf-2"])],
        [(CLANGXX, &["-gdwarf-3", PROFILING]), (CLANGXX, &["-gdwarf-4", PROFILING]), ("g++", &["-gdwarf-5"])],
        [(CLANGXX, &["-g", "-gdwarf64", PROFILING]), ("g++", &["-g", "-gdwarf64"]), ("g++", &["-g"])],
    ];
    for units in builds {
        let functions = agrees(&shapes_by_unit(tempdir().unwrap().path(), units, &[]));
        let languages =
            ["main", "first_twin", "plain_step"].map(|name| named(&functions, name).unwrap().language);
        assert_eq!(languages, [Language::Cpp, Language::Cpp, Language::C]);
    }
}

#[test]
fn a_split_function_is_one_function_entered_by_its_hot_part() {
    for (compiler, flags) in [
        ("g++", ["-gdwarf-4", "-g"]),
        ("g++", ["-gdwarf-5", "-g"]),
        (CLANGXX, ["-g", "-fbasic-block-sections=all"]),
    ] {
        let directory = tempdir().unwrap();
        let binary = shapes(directory.path(), compiler, &flags);
        let functions = agrees(&binary);
        let function = named(&functions, "with_cold_part").unwrap();
        assert!(function.ranges.len() > 1);
        let name = function.declaration().linkage_name.as_ref().unwrap();
        assert_eq!(function.entry, symbols(&binary).named(name).unwrap().start);
    }
}

#[test]
fn a_method_counts_from_its_definition_and_a_lambda_is_found() {
    for compiler in ["g++", CLANGXX] {
        let functions = shapes_agree(compiler, &["-g"]);
        let method = named(&functions, "far_from_its_class").unwrap().declaration();
        assert_eq!(method.line, line_of("other.cc", "Grid::far_from_its_class"));
        assert!(method.file.as_ref().unwrap().ends_with("shapes/other.cc"));
        assert_eq!(method.linkage_name.as_deref(), Some("_ZN6shapes4Grid18far_from_its_classEj"));
        assert!(named(&functions, "operator()").is_some());
    }
}

#[test]
fn discarded_code_does_not_shadow_real_code() {
    for linker in ["-fuse-ld=bfd", "-fuse-ld=gold", LLD] {
        for version in ["-gdwarf-4", "-gdwarf-5"] {
            let flags: &[&str] = &[version, "-ffunction-sections", PROFILING];
            let (kept, collected) = (tempdir().unwrap(), tempdir().unwrap());
            let units = [(CLANGXX, flags); 3];
            let kept = agrees(&shapes_by_unit(kept.path(), units, &["-no-pie", linker]));
            // Dead lines overlap live ones here, so the build that keeps everything is the reference.
            let binary = shapes_by_unit(collected.path(), units, &["-pie", linker, "-Wl,--gc-sections"]);
            let collected = open(&binary).functions(&instructions(&binary));
            assert_eq!(collected.len(), kept.len() - 1);
            let source = |function: &Function| {
                let rows =
                    function.rows.iter().map(|row| (row.start.0 - function.entry.0, row.scope, row.position));
                (function.scopes.clone(), rows.collect::<Vec<_>>())
            };
            for function in collected {
                assert_ne!(function.declaration().name.as_deref(), Some("discarded"));
                assert!(kept.iter().any(|twin| source(twin) == source(&function)), "{linker}: {function:#?}");
            }
        }
    }
}

#[test]
fn folded_functions_keep_the_lines_of_the_one_that_names_them() {
    for linker in ["-fuse-ld=gold", LLD] {
        let directory = tempdir().unwrap();
        let units: [(&str, &[&str]); 3] = [(CLANGXX, &["-g", "-ffunction-sections", PROFILING]); 3];
        let binary = shapes_by_unit(directory.path(), units, &[linker, "-Wl,--icf=all"]);
        let symbols = symbols(&binary);
        let twin = symbols.named("_ZN6shapes10first_twinEj").unwrap();
        assert_eq!(symbols.starting_at(twin.start).len(), 2, "{linker} did not fold them");
        let folded = open(&binary).functions(&[twin.start]).pop().unwrap();
        let first =
            line_of("other.cc", &format!("unsigned {}(", folded.declaration().name.as_ref().unwrap()));
        assert_eq!(folded.declaration().line, first);
        assert!(
            folded
                .rows
                .iter()
                .all(|row| row.position.line == 0 || (first..first + 4).contains(&row.position.line))
        );
        let mut others = instructions(&binary);
        others.retain(|address| !(twin.start..twin.end()).contains(address));
        compare(&binary, &others);
    }
}

#[test]
fn link_time_optimisation_agrees() {
    shapes_agree("g++", &["-g", "-flto", "-flto-partition=max"]);
    shapes_agree(CLANGXX, &["-g", PROFILING, "-flto", LLD]);
    shapes_agree(CLANGXX, &["-g", PROFILING, "-flto=thin", LLD]);
}

#[test]
fn reduced_and_split_debug_information_agree() {
    shapes_agree("g++", &["-g1"]);
    shapes_agree("g++", &["-g", "-gsplit-dwarf"]);
    shapes_agree(CLANGXX, &["-gline-tables-only", PROFILING]);
    shapes_agree(CLANGXX, &["-g", "-gsplit-dwarf", "-fsplit-dwarf-inlining", PROFILING]);
}

#[test]
fn an_object_without_debug_information_has_no_functions() {
    let units: [(&str, &[&str]); 3] = [("g++", &["-g"]), ("g++", &[]), (CLANGXX, &["-g"])];
    let functions = agrees(&shapes_by_unit(tempdir().unwrap().path(), units, &[]));
    let found = ["main", "first_twin", "plain_step"].map(|name| named(&functions, name).is_some());
    assert_eq!(found, [true, false, true]);
}

#[test]
fn other_machines_agree() {
    for target in ["--target=aarch64-linux-gnu", "--target=i686-linux-gnu"] {
        let flags: &[&str] = &[target, "-g", "-gz", "-fPIC", PROFILING];
        let link = [target, LLD, "-shared", "-nostdlib", "-gz"];
        agrees(&shapes_by_unit(tempdir().unwrap().path(), [(CLANGXX, flags); 3], &link));
    }
}

#[test]
fn rust_and_its_standard_library_agree() {
    let directory = tempdir().unwrap();
    let source =
        "fn main() { let mut all: Vec<_> = std::env::args().collect(); all.sort(); println!(\"{all:?}\") }";
    std::fs::write(directory.path().join("sort.rs"), source).unwrap();
    run(Command::new("rustc")
        .args(["-O", "-g", "--out-dir"])
        .args([directory.path(), &directory.path().join("sort.rs")]));
    let functions = agrees(&directory.path().join("sort"));
    assert!(functions.iter().all(|it| (it.producer, it.language) == (Producer::Rustc, Language::Rust)));
}

/// Builds the C unit through assembly that `edit` may change, with its entries spelt out.
fn with_edited_entries(directory: &Path, edit: impl Fn(String) -> String) -> PathBuf {
    let binary = shapes(directory, "g++", &[]);
    let source = support::project("tests/programs/shapes/plain.c");
    let assembly = run(Command::new("gcc").args(["-O2", "-gdwarf-5", "-dA", "-S", "-o-"]).arg(source));
    let edited = edit(assembly.clone());
    assert_ne!(edited, assembly);
    std::fs::write(directory.join("plain.s"), edited).unwrap();
    run(Command::new("g++").args(["main.o", "other.o", "plain.s", "-o"]).arg(&binary).current_dir(directory));
    binary
}

#[test]
fn a_discriminator_may_be_an_implicit_constant() {
    let directory = tempdir().unwrap();
    // Before the attribute that only inlined calls have goes one that takes no bytes in the entry.
    let call_line = "\t.uleb128 0x59\t# (DW_AT_call_line)\n";
    let constant = format!("\t.uleb128 0x2136\n\t.uleb128 0x21\n\t.sleb128 6\n{call_line}");
    let functions = agrees(&with_edited_entries(directory.path(), |text| text.replace(call_line, &constant)));
    assert_eq!(functions[0].scopes[1].call.discriminator, 6);
}

#[test]
fn an_inlined_call_may_have_no_name() {
    let directory = tempdir().unwrap();
    let functions =
        agrees(&with_edited_entries(directory.path(), |text| text.replace("\"halve_or_triple\"", "\"\"")));
    assert_eq!(functions[0].scopes[1].declaration.best_name(), None);
}

#[test]
fn only_units_with_new_addresses_are_read() {
    let directory = tempdir().unwrap();
    let binary = shapes(directory.path(), "g++", &["-g"]);
    let (mut debug, symbols) = (open(&binary), symbols(&binary));
    let [main, plain, start] =
        ["main", "plain_step", "_start"].map(|name| symbols.named(name).unwrap().start);
    let first = debug.functions(&[main, start]);
    assert_eq!((first.len(), debug.units_read()), (1, 1));
    assert!(Arc::ptr_eq(&debug.functions(&[LinkAddress(main.0 + 9), start])[0], &first[0]));
    assert_eq!((debug.functions(&[plain, main]).len(), debug.units_read()), (2, 2));
    // The tables do not depend on the order in which they were asked for.
    assert_eq!(debug.functions(&instructions(&binary)), open(&binary).functions(&instructions(&binary)));
}

#[test]
fn symbols_come_from_the_fullest_table() {
    let directory = tempdir().unwrap();
    let binary = shapes(directory.path(), "g++", &["-g", "-rdynamic"]);
    let full = symbols(&binary);
    let cold = full.iter().find(|symbol| symbol.name.ends_with(".cold")).unwrap();
    assert_eq!((cold.local, cold.file.as_deref()), (true, Some("main.cc")));
    assert_eq!(full.containing(LinkAddress(cold.end().0 - 1)), Some(cold));
    assert_ne!(full.containing(cold.end()), Some(cold));
    assert!(full.named("sink").is_some() && full.named("abort").is_none());

    let debug_file = binary.with_extension("debug");
    run(Command::new("objcopy").arg("--only-keep-debug").args([&binary, &debug_file]));
    run(Command::new("strip").arg(&binary));
    assert!(symbols(&binary).iter().eq(full.iter()));
    std::fs::remove_file(debug_file).unwrap();
    assert_eq!(symbols(&binary).named("main"), full.named("main"));
    assert_eq!(symbols(&binary).named(&cold.name), None);
}

/// What every user of a table relies on, however damaged its source was.
fn assert_well_formed(function: &Function) {
    let mut rows = function.rows.iter();
    for range in &function.ranges {
        let mut next = range.start;
        while next < range.end {
            let row = rows.next().unwrap();
            assert!(row.start == next && row.start < row.end && row.end <= range.end);
            function.frames(row).for_each(|frame| _ = function.file(frame.position));
            next = row.end;
        }
    }
    assert!(rows.next().is_none() && function.ranges.is_sorted_by(|a, b| a.end <= b.start));
}

#[test]
fn damaged_debug_information_never_panics() {
    let builds: [(&str, &[&str]); 5] = [
        ("g++", &["-g", "-flto"]),
        ("g++", &["-gdwarf-4", "-gsplit-dwarf"]),
        (CLANGXX, &["-g", PROFILING]),
        (CLANGXX, &["-g", "-gdwarf64"]),
        ("g++", &["-g", "-gz"]),
    ];
    for (compiler, flags) in builds {
        let directory = tempdir().unwrap();
        let binary = shapes(directory.path(), compiler, flags);
        let addresses: Vec<_> = symbols(&binary).iter().map(|symbol| symbol.start).collect();
        let segments = Binary::open(&binary).unwrap().elf.segments;
        let loaded = segments.iter().map(|segment| segment.offset + segment.size).max().unwrap() as usize;
        let bytes = std::fs::read(&binary).unwrap();
        // Runs of one byte make the largest and the smallest numbers of every width.
        let byte = prop_oneof![Just(0), Just(0x7f), Just(0x80), Just(0xff), any::<u8>()];
        let edits =
            prop::collection::vec((loaded..bytes.len() - 10, byte, prop_oneof![Just(1), 1..10usize]), 1..6);
        let config = Config {
            cases: 400,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let faults = std::cell::Cell::new(0);
        let outcome = TestRunner::new(config).run(&edits, |edits| {
            let mut damaged = bytes.clone();
            edits.into_iter().for_each(|(at, byte, count)| damaged[at..at + count].fill(byte));
            std::fs::write(&binary, damaged).unwrap();
            let Ok(binary) = Binary::open(&binary).map(Arc::new) else { return Ok(()) };
            Symbols::read(&binary, &Search::default());
            let Ok(mut debug) = DebugInfo::open(binary, &Search::default()) else { return Ok(()) };
            debug.functions(&addresses).iter().for_each(|function| assert_well_formed(function));
            faults.set(faults.get() + usize::from(debug.fault().is_some()));
            Ok(())
        });
        outcome.unwrap();
        assert!(faults.get() > 0, "no damage was noticed with {flags:?}");
    }
}

#[test]
fn a_file_that_is_cut_short_while_open_is_a_fault() {
    let directory = tempdir().unwrap();
    let binary = shapes(directory.path(), "g++", &["-g"]);
    let (addresses, mut debug) = (instructions(&binary), open(&binary));
    std::fs::write(&binary, "").unwrap();
    assert_eq!(debug.functions(&addresses), []);
    assert!(debug.fault().is_some_and(|fault| fault.interrupted && fault.message.contains("cut short")));
}
