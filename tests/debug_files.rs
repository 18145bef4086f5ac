//! One recording gives one profile, wherever and however the debug information is stored. Names that a
//! binary supplies lead nowhere but to its own files.

mod support;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use afdo_live::binary::Binary;
use afdo_live::binary::dwarf::DebugInfo;
use afdo_live::binary::root::Root;
use afdo_live::binary::search::Search;
use afdo_live::binary::symbols::Symbols;
use support::recorded::{Build, Recorded};
use support::recorder::{Scratch, is_root};
use support::{CLANGXX, Running, output, run, shapes, wait_for};

/// A fixed build id, so that builds which differ only in their debug information are the same binary.
const ID: &str = "ab0102030405060708090a0b0c0d0e0f10111213";
const TREE_PATH: &str = ".build-id/ab/0102030405060708090a0b0c0d0e0f10111213";

/// A directory with a home of its own, and the program in `bin`.
struct Site(Scratch);

impl std::ops::Deref for Site {
    type Target = Scratch;

    fn deref(&self) -> &Scratch {
        &self.0
    }
}

const CONVERT: &str = "--input perf.data --format llvm-text";

impl Site {
    fn with_id(id: &str, compiler: &str, flags: &[&str]) -> Self {
        let site = Self(Scratch::new());
        site.shell("mkdir home debug");
        site.build(id, compiler, flags);
        site
    }

    fn new(compiler: &str, flags: &[&str]) -> Self {
        Self::with_id(&format!("0x{ID}"), compiler, flags)
    }

    fn build(&self, id: &str, compiler: &str, flags: &[&str]) {
        shapes(&self.path("bin"), compiler, &[flags, &[&format!("-Wl,--build-id={id}")]].concat());
    }

    /// Moves the debug information into `file`.
    fn split_off(&self, file: &str) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        self.shell(&format!("objcopy --only-keep-debug bin/shapes {file}; strip bin/shapes"));
    }

    /// Records the program, keeps a copy of it, and returns its profile.
    fn record(&self) -> String {
        run(&mut self.perf("-F 5000 -o perf.data bin/shapes"));
        self.shell("cp bin/shapes original");
        let profile = self.profile("");
        assert!(
            profile.contains("_ZN6shapes4Grid4nextEv:") && profile.contains("\nplain_step:"),
            "{profile}"
        );
        profile
    }

    /// Undoes whatever was done to the program's files since it was recorded.
    fn restore(&self) {
        self.shell("rm -rf bin home debug; mkdir bin home debug; cp original bin/shapes");
    }

    fn converter(&self, options: &str) -> Command {
        self.command(&format!("{CONVERT} {options}"))
    }

    /// The program's profile, or else what the user is told. Other binaries may well get one.
    fn convert(&self, converter: &mut Command) -> Result<String, String> {
        let _ = fs::remove_dir_all(self.path("out"));
        let said = String::from_utf8_lossy(&output(converter).stderr).into_owned();
        fs::read_to_string(self.out("shapes.prof.txt")).map_err(|_| said)
    }

    #[track_caller]
    fn profile(&self, options: &str) -> String {
        self.convert(&mut self.converter(options)).unwrap()
    }

    #[track_caller]
    fn refusal(&self, options: &str) -> String {
        self.convert(&mut self.converter(options)).unwrap_err()
    }
}

#[test]
fn a_debug_file_is_found_in_each_usual_place() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    for (place, options) in [
        ("bin/linked".to_owned(), ""),
        ("bin/.debug/linked".to_owned(), ""),
        (format!("home/.cache/debuginfod_client/{ID}/debuginfo"), ""),
        (format!("debug/{TREE_PATH}.debug"), "--debug-dir debug"),
        (format!("debug{}", site.path("bin/linked").display()), "--debug-dir debug"),
        ("debug/any-name".to_owned(), "--debug-dir debug"),
    ] {
        site.restore();
        site.split_off("linked");
        site.shell("objcopy --add-gnu-debuglink=linked bin/shapes");
        site.shell(&format!("install -D linked {place}; rm linked"));
        assert_eq!(site.profile(options), expected, "{place}");
    }
    let refusal = site.refusal("");
    assert!(refusal.contains("no debug information") && refusal.contains("--debug-dir"), "{refusal}");
}

#[test]
fn compressed_sections_give_the_same_profile() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    for tool in [
        "objcopy --compress-debug-sections=zlib",
        "objcopy --compress-debug-sections=zlib-gnu",
        "llvm-objcopy-22 --compress-debug-sections=zstd",
    ] {
        site.shell(&format!("{tool} original bin/shapes; ! cmp -s original bin/shapes"));
        assert_eq!(site.profile(""), expected, "{tool}");
    }
}

#[test]
fn a_large_compressed_section_goes_through_a_temporary_file() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    // The linker puts these strings first, so that the real ones lie far into the section.
    site.shell(
        r#"printf '.section .debug_str\n.fill 9000000,1,65\n.byte 0\n' | as --noexecstack -o bin/pad.o"#,
    );
    site.shell(&format!("cd bin; g++ pad.o main.o other.o plain.o -Wl,--build-id=0x{ID} -o ../original"));
    for method in ["zlib", "zstd"] {
        site.shell(&format!("llvm-objcopy-22 --compress-debug-sections={method} original bin/shapes"));
        assert_eq!(site.profile(""), expected, "{method}");
    }
    assert!(
        site.convert(site.converter("").env("TMPDIR", site.path("missing"))).unwrap_err().contains("TMPDIR")
    );
}

#[test]
fn a_supplement_made_by_dwz_gives_the_same_profile() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    for options in ["-M ../debug/common", "--dwarf-5 -M ../debug/common"] {
        site.restore();
        site.shell(&format!("cp original twin; dwz -m debug/common {options} bin/shapes twin"));
        assert_eq!(site.profile(""), expected, "{options}");
        site.shell("mv debug/common home/any-name");
        assert!(site.refusal("").contains("supplementary file"));
        assert_eq!(site.profile("--debug-dir home"), expected, "{options}");
    }
}

#[test]
fn an_unpacked_debian_package_gives_the_same_profile() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    // The steps of dh_dwz and dh_strip.
    let (common, file) =
        ("usr/lib/debug/.dwz/x86_64-linux-gnu/shapes.debug", format!("usr/lib/debug/{TREE_PATH}.debug"));
    site.shell(&format!("mkdir -p $(dirname debug/{common}); cp original twin; dwz -m debug/{common} -M /{common} bin/shapes twin"));
    site.split_off(&format!("debug/{file}"));
    site.shell(&format!("for f in {common} {file}; do objcopy --compress-debug-sections debug/$f; done"));
    assert_eq!(site.profile("--debug-dir debug"), expected);
    assert_eq!(site.profile("--debug-dir debug/usr/lib/debug"), expected);
}

#[test]
fn the_installed_debug_package_of_the_c_library_is_found() {
    let library = run(Command::new("gcc").arg("-print-file-name=libc.so.6"));
    let library = Arc::new(Binary::open(Path::new(library.trim())).unwrap());
    let malloc =
        Symbols::read(&library, &Search::default()).named("_int_malloc").expect("libc6-dbg is missing").start;
    let functions = DebugInfo::open(library, &Search::default()).unwrap().functions(&[malloc]);
    assert!(functions[0].declaration().file.as_ref().unwrap().ends_with("malloc.c"));
}

fn split_units_give_the_same_profile(compiler: &str, flags: &[&str], packager: &str) {
    let site = Site::new(compiler, flags);
    let expected = site.record();
    site.build(&format!("0x{ID}"), compiler, &[flags, &["-gsplit-dwarf"]].concat());
    assert_eq!(site.profile(""), expected);
    site.shell("mv bin/*.dwo debug");
    assert!(site.refusal("").contains(".dwo"));
    assert_eq!(site.profile("--debug-dir debug"), expected);
    site.shell(&format!("{packager} -o bin/shapes.dwp debug/*.dwo"));
    assert_eq!(site.profile(""), expected);
    site.shell("rm debug/*; mv bin/shapes.dwp debug");
    site.split_off("debug/shapes.debug");
    assert_eq!(site.profile("--debug-dir debug"), expected);
}

#[test]
fn gccs_split_units_and_their_package_give_the_same_profile() {
    split_units_give_the_same_profile("g++", &["-g", "-gdwarf-4"], "dwp");
    // GNU dwp knows no DWARF 5, and llvm-dwp 22 never ends on the third unit as GCC 11 to 13 write it.
    split_units_give_the_same_profile("g++", &["-g", "-gdwarf-5"], "mv debug/main.dwo bin; llvm-dwp-22");
}

#[test]
fn clangs_split_units_and_their_package_give_the_same_profile() {
    split_units_give_the_same_profile(CLANGXX, support::CLANG_FLAGS, "llvm-dwp-22");
    split_units_give_the_same_profile(CLANGXX, &["-gdwarf-5", "-fdebug-types-section"], "llvm-dwp-22");
}

#[test]
fn rustcs_split_units_and_their_package_give_the_same_profile() {
    let source = support::project("tests/programs/traits.rs");
    let recorded = Recorded::new(
        &Build::new("traits", "rustc", &["-g", &format!("-Clink-arg=-Wl,--build-id=0x{ID}")]).binary(),
        &["1000"],
    );
    let profile = || fs::read_to_string(recorded.convert(&["--format", "llvm-text"], "prof.txt")).unwrap();
    let expected = profile();
    for (kind, file) in [("packed", "app.dwp"), ("unpacked", ".dwo")] {
        let mut rustc = Command::new("rustc");
        rustc.current_dir(recorded.path("")).args(["-O", "-g", "--edition=2024", "-o", "app"]);
        run(rustc
            .args([format!("-Csplit-debuginfo={kind}"), format!("-Clink-arg=-Wl,--build-id=0x{ID}")])
            .arg(&source));
        assert!(recorded.shell("ls").contains(file));
        assert_eq!(profile(), expected, "{kind}");
        recorded.shell("rm -r out *.dw[op]");
    }
}

#[test]
fn gccs_broken_split_units_of_a_link_time_build_are_named_with_their_remedy() {
    let site = Site::new("g++", &["-g", "-flto", "-gsplit-dwarf"]);
    run(&mut site.perf("-F 5000 -o perf.data bin/shapes"));
    // Later releases split nothing here.
    let is_split = site.shell("ls bin").contains("ltrans.dwo");
    match site.convert(&mut site.converter("")) {
        Ok(_) => assert!(!is_split),
        Err(said) => assert!(is_split && said.contains("build without -gsplit-dwarf"), "{said}"),
    }
}

#[test]
fn type_units_do_not_hide_a_split_unit() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    site.build(&format!("0x{ID}"), "g++", &["-g", "-gsplit-dwarf", "-fdebug-types-section"]);
    assert_eq!(site.profile(""), expected);
}

#[test]
fn a_binary_that_has_gone_is_found_by_its_build_id() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    site.shell("perf buildid-cache --add bin/shapes; rm bin/shapes");
    assert_eq!(site.profile(""), expected);

    // A build farm may keep the whole binary, or the stripped one and its debug file.
    site.shell("rm -r home/.debug; cp original debug/shapes");
    site.refusal("");
    assert_eq!(site.profile("--debug-dir debug"), expected);
    site.shell("mv debug/shapes bin");
    site.split_off(&format!("debug/{TREE_PATH}.debug"));
    site.shell("mv bin/shapes stripped");
    site.refusal("--debug-dir debug");
    site.shell("mv stripped debug/shapes-1.0");
    assert_eq!(site.profile("--debug-dir debug"), expected);
}

#[test]
fn the_files_of_a_binary_that_is_read_from_a_cache_are_found_where_it_ran() {
    let site = Site::new("g++", &["-gdwarf-4"]);
    let expected = site.record();
    site.build(&format!("0x{ID}"), "g++", &["-gdwarf-4", "-gsplit-dwarf"]);
    site.shell(
        "dwp -o bin/shapes.dwp bin/*.dwo; rm bin/*.dwo; perf buildid-cache --add bin/shapes; rm bin/shapes",
    );
    assert_eq!(site.profile(""), expected);
    site.shell("mv bin/shapes.dwp debug");
    assert_eq!(site.profile("--debug-dir debug"), expected);

    site.restore();
    site.split_off("bin/shapes.debug");
    site.shell("perf buildid-cache --add bin/shapes; rm bin/shapes");
    assert_eq!(site.profile(""), expected);
}

#[test]
fn a_debug_file_in_place_of_the_binary_is_named_as_such() {
    let site = Site::new("g++", &["-g"]);
    site.split_off("debug/shapes");
    let said = site.expect(1, "--input perf.data --binary debug/shapes", &[]);
    assert!(said.contains("it is a debug file") && said.contains("--debug-dir"), "{said}");
}

#[test]
fn elfutils_debuginfod_is_asked_only_on_request() {
    if !is_root() {
        return;
    }
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    site.shell("cp original twin; dwz -m debug/common -M /nowhere/common bin/shapes twin");
    site.split_off("debug/shapes.debug");
    site.shell("mv bin/shapes debug");

    // The server listens on every address, so it gets a network that has nothing but loopback.
    const URL: &str = "http://127.0.0.1:8002";
    let serve = "ip link set lo up && exec debuginfod -v -d :memory: -p 8002 -F debug 2>log";
    let server = Running::start(site.tool("unshare").args(["--net", "sh", "-c", serve]));
    let beside_server = |program: &str| {
        let mut command = site.tool("nsenter");
        command
            .args(["--net", "--target", &server.pid(), program])
            .env("DEBUGINFOD_URLS", URL)
            .env("no_proxy", "*");
        command
    };
    wait_for("the server to start", || site.path("log").exists().then_some(()));
    let common = Binary::open(&site.path("debug/common")).unwrap().id;
    for file in [format!("{ID}/executable"), format!("{ID}/debuginfo"), format!("{common}/debuginfo")] {
        let mut curl = beside_server("curl");
        curl.args(["-fs", &format!("{URL}/buildid/{file}")]);
        wait_for("the server to index its files", || output(&mut curl).status.success().then_some(()));
    }
    let convert =
        |option| site.convert(beside_server(support::AFDO_LIVE).args(site.converter(option).get_args()));
    let requests = || fs::read_to_string(site.path("log")).unwrap().matches("UA:elfutils").count();
    assert!(convert("").is_err() && requests() == 0);
    let doctor = |option: &[&str]| {
        let said =
            output(beside_server(support::AFDO_LIVE).args(["doctor", "debug/shapes"]).args(option)).stdout;
        String::from_utf8_lossy(&said)
            .lines()
            .any(|line| line.contains("line tables") && line.contains(" ok "))
    };
    assert_eq!([doctor(&[]), doctor(&["--debuginfod"])], [false, true]);
    assert_eq!(convert("--debuginfod").unwrap(), expected);
    wait_for("the server to log the requests", || (requests() >= 3).then_some(()));
    // What was fetched is in the cache, which needs no server.
    drop(server);
    assert_eq!(site.profile(""), expected);
}

#[test]
fn build_ids_of_every_length_match_and_tell_builds_apart() {
    for bytes in [8, 16, 20, 32] {
        let site = Site::with_id(&format!("0x{}", "5c".repeat(bytes)), "g++", &["-g"]);
        let expected = site.record();
        site.split_off("debug/ours");
        site.shell("mv bin/shapes debug/stripped");
        assert_eq!(site.profile("--debug-dir debug"), expected, "{bytes} bytes");

        site.build(&format!("0x{}00", "5c".repeat(bytes - 1)), "g++", &["-g"]);
        site.split_off("debug/ours");
        site.shell("mv debug/stripped bin/shapes");
        assert!(site.refusal("--debug-dir debug").contains("no debug information"), "{bytes} bytes");
    }
}

#[test]
fn a_build_id_is_found_after_other_notes_in_its_section() {
    let site = Site::with_id("none", "g++", &["-g"]);
    let notes = r#".section .note.all,\"a\",@note\n.balign 4\n.long 4,4,3\n.asciz \"Foo\"\n.long 7\n.long 4,8,3\n.asciz \"GNU\"\n.quad 0xab\n"#;
    site.shell(&format!(
        "printf \"{notes}\" | as --noexecstack -o bin/notes.o; g++ bin/*.o -Wl,--build-id=none -o bin/shapes"
    ));
    // perf finds no id there, so the file must not change after it is recorded.
    site.split_off("home/.debug/.build-id/ab/00000000000000.debug");
    site.record();
}

#[test]
fn without_a_build_id_the_links_checksum_decides() {
    let site = Site::with_id("none", "g++", &["-g"]);
    site.shell("cp bin/shapes whole");
    site.split_off("bin/linked");
    site.shell("objcopy --add-gnu-debuglink=bin/linked bin/shapes");
    let expected = site.record();
    site.shell("echo >>bin/linked");
    assert!(site.refusal("").contains("no debug information"));
    // The same code with its debug information will do as well.
    site.shell("cp whole debug");
    assert_eq!(site.profile("--debug-dir debug"), expected);
}

/// How many functions `main` yields when `bin` is the root of the process that runs it.
fn functions_in_container(site: &Site) -> usize {
    let root = Root::Foreign(Arc::new(fs::File::open(site.path("bin")).unwrap().into()));
    let path = PathBuf::from("/shapes");
    let binary = Arc::new(Binary::from_file(root.open(&path).unwrap(), path, root).unwrap());
    let search = Search { debug_dirs: vec![site.path("debug")], debuginfod: false };
    let main = Symbols::read(&binary, &search).named("main").unwrap().start;
    DebugInfo::open(binary, &search).map_or(0, |mut debug| debug.functions(&[main]).len())
}

/// Checks that the file at `outside`, which the binary names, is used only from inside its root.
fn only_the_containers_own_file_is_read(site: &Site, outside: &str) {
    assert_eq!(functions_in_container(site), 0);
    let inside = site.path("bin").join(Path::new(outside).file_name().unwrap());
    for target in [
        site.path(outside),
        Path::new("..").join(outside),
        "/dev/zero".into(),
        inside.file_name().unwrap().into(),
    ] {
        symlink(&target, &inside).unwrap();
        assert_eq!(functions_in_container(site), 0, "{target:?}");
        fs::remove_file(&inside).unwrap();
    }
    run(Command::new("mkfifo").arg(&inside));
    assert_eq!(functions_in_container(site), 0);
    fs::rename(site.path(outside), inside).unwrap();
    assert_eq!(functions_in_container(site), 1);
}

#[test]
fn a_debug_link_cannot_leave_the_container() {
    let site = Site::new("g++", &["-g", "-rdynamic"]);
    site.split_off("secret");
    site.shell(r"printf '../secret\0\0\0crc!' >link; objcopy --add-section .gnu_debuglink=link bin/shapes");
    only_the_containers_own_file_is_read(&site, "secret");
}

#[test]
fn a_link_to_a_supplement_cannot_leave_the_container() {
    let site = Site::new("g++", &["-g"]);
    site.shell("cp bin/shapes twin; dwz -m secret -M ../secret bin/shapes twin");
    only_the_containers_own_file_is_read(&site, "secret");
}

#[test]
fn the_name_of_a_split_unit_cannot_leave_the_container() {
    let site = Site::new("g++", &["-g", "-gsplit-dwarf", "-dumpdir", "../"]);
    only_the_containers_own_file_is_read(&site, "main.dwo");
}

#[test]
fn a_section_that_claims_a_huge_size_is_refused() {
    let site = Site::new("g++", &["-g", "-gz"]);
    let mut bytes = fs::read(site.path("bin/shapes")).unwrap();
    let listing = run(site.tool("readelf").args(["-SW", "bin/shapes"]));
    let offset = listing.split_once(".debug_info").unwrap().1.split_whitespace().nth(2).unwrap();
    let size_field = usize::from_str_radix(offset, 16).unwrap() + 8;
    bytes[size_field..][..8].copy_from_slice(&(1u64 << 40).to_le_bytes());
    fs::write(site.path("bin/shapes"), bytes).unwrap();
    let opened =
        DebugInfo::open(Arc::new(Binary::open(&site.path("bin/shapes")).unwrap()), &Search::default());
    assert!(format!("{:#}", opened.err().unwrap()).contains("implausible"));
}
