//! One recording gives one profile, wherever and however the debug information is stored. Names that a
//! binary supplies lead nowhere but to its own files.

mod support;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use afdo_live::binary::Binary;
use afdo_live::binary::dwarf::DebugInfo;
use afdo_live::binary::root::Root;
use afdo_live::binary::search::Search;
use afdo_live::binary::symbols::Symbols;
use support::{run, shapes};
use tempfile::{TempDir, tempdir};

const CLANGXX: &str = "clang++-22";

/// A fixed build id, so that builds which differ only in their debug information are the same binary.
const ID: &str = "ab0102030405060708090a0b0c0d0e0f10111213";
const TREE_PATH: &str = ".build-id/ab/0102030405060708090a0b0c0d0e0f10111213";

/// A directory with a home of its own, and the program in `bin`.
struct Site(TempDir);

impl Site {
    fn with_id(id: &str, compiler: &str, flags: &[&str]) -> Self {
        let site = Self(tempdir().unwrap());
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

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A command that sees none of the user's caches or servers.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.path("home"));
        command.current_dir(&self.0);
        command
    }

    fn shell(&self, script: &str) {
        run(self.command("sh").args(["-ec", script]));
    }

    /// Moves the debug information into `file`.
    fn split_off(&self, file: &str) {
        fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        self.shell(&format!("objcopy --only-keep-debug bin/shapes {file}; strip bin/shapes"));
    }

    /// Records the program, keeps a copy of it, and returns its profile.
    fn record(&self) -> String {
        self.shell(
            "perf record -q -N -e cpu-clock:u -F 5000 -o perf.data bin/shapes; cp bin/shapes original",
        );
        let profile = self.profile(&[]);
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

    fn converter(&self, options: &[&str]) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_afdo-live"));
        command.args(["--input", "perf.data", "--format", "llvm-text"]).args(options);
        command
    }

    fn profile_from(&self, converter: &mut Command) -> String {
        let out = tempdir().unwrap();
        run(converter.arg("--out").arg(out.path()));
        fs::read_to_string(out.path().join("shapes.prof.txt")).unwrap()
    }

    fn profile(&self, options: &[&str]) -> String {
        self.profile_from(&mut self.converter(options))
    }

    /// What the user is told when there can be no profile.
    fn refusal_from(&self, converter: &mut Command) -> String {
        let out = tempdir().unwrap();
        let done = support::output(converter.arg("--out").arg(out.path()));
        let text = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned();
        assert!(!out.path().join("shapes.prof.txt").exists(), "{text}");
        text
    }

    fn refusal(&self, options: &[&str]) -> String {
        self.refusal_from(&mut self.converter(options))
    }
}

#[test]
fn a_debug_file_is_found_in_each_usual_place() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    for (place, options) in [
        ("bin/linked".to_owned(), &[][..]),
        ("bin/.debug/linked".to_owned(), &[]),
        (format!("home/.cache/debuginfod_client/{ID}/debuginfo"), &[]),
        (format!("debug/{TREE_PATH}.debug"), &["--debug-dir", "debug"]),
        (format!("debug{}", site.path("bin/linked").display()), &["--debug-dir", "debug"]),
        ("debug/any-name".to_owned(), &["--debug-dir", "debug"]),
    ] {
        site.restore();
        site.split_off("linked");
        site.shell("objcopy --add-gnu-debuglink=linked bin/shapes");
        site.shell(&format!("install -D linked {place}; rm linked"));
        assert_eq!(site.profile(options), expected, "{place}");
    }
    let refusal = site.refusal(&[]);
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
        assert_eq!(site.profile(&[]), expected, "{tool}");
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
        assert_eq!(site.profile(&[]), expected, "{method}");
    }
    assert!(site.refusal_from(site.converter(&[]).env("TMPDIR", site.path("missing"))).contains("TMPDIR"));
}

#[test]
fn a_supplement_made_by_dwz_gives_the_same_profile() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    for options in ["-M ../debug/common", "--dwarf-5 -M ../debug/common"] {
        site.restore();
        site.shell(&format!("cp original twin; dwz -m debug/common {options} bin/shapes twin"));
        assert_eq!(site.profile(&[]), expected, "{options}");
        site.shell("mv debug/common home");
        assert!(site.refusal(&[]).contains("supplementary file"));
        assert_eq!(site.profile(&["--debug-dir", "home"]), expected, "{options}");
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
    assert_eq!(site.profile(&["--debug-dir", "debug"]), expected);
    assert_eq!(site.profile(&["--debug-dir", "debug/usr/lib/debug"]), expected);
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

fn split_units_give_the_same_profile(compiler: &str, flags: &[&str], packager: Option<&str>) {
    let site = Site::new(compiler, flags);
    let expected = site.record();
    site.build(&format!("0x{ID}"), compiler, &[flags, &["-gsplit-dwarf"]].concat());
    assert_eq!(site.profile(&[]), expected);
    site.shell("mv bin/*.dwo debug");
    assert!(site.refusal(&[]).contains(".dwo"));
    assert_eq!(site.profile(&["--debug-dir", "debug"]), expected);
    let Some(packager) = packager else { return };
    site.shell(&format!("{packager} -o bin/shapes.dwp debug/*.dwo"));
    assert_eq!(site.profile(&[]), expected);
    site.shell("rm debug/*; mv bin/shapes.dwp debug");
    site.split_off("debug/shapes.debug");
    assert_eq!(site.profile(&["--debug-dir", "debug"]), expected);
}

#[test]
fn gccs_split_units_and_their_package_give_the_same_profile() {
    split_units_give_the_same_profile("g++", &["-g", "-gdwarf-4"], Some("dwp"));
    // GNU dwp knows no DWARF 5, and llvm-dwp 22 never ends on GCC's.
    split_units_give_the_same_profile("g++", &["-g", "-gdwarf-5"], None);
}

#[test]
fn clangs_split_units_and_their_package_give_the_same_profile() {
    split_units_give_the_same_profile(CLANGXX, support::CLANG_FLAGS, Some("llvm-dwp-22"));
    split_units_give_the_same_profile(CLANGXX, &["-gdwarf-5", "-fdebug-types-section"], Some("llvm-dwp-22"));
}

#[test]
fn type_units_do_not_hide_a_split_unit() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    site.build(&format!("0x{ID}"), "g++", &["-g", "-gsplit-dwarf", "-fdebug-types-section"]);
    assert_eq!(site.profile(&[]), expected);
}

#[test]
fn a_binary_that_has_gone_is_found_by_its_build_id() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    site.shell("perf buildid-cache --add bin/shapes; rm bin/shapes");
    assert_eq!(site.profile(&[]), expected);

    // A build farm may keep the whole binary, or the stripped one and its debug file.
    site.shell("rm -r home/.debug; cp original debug/shapes");
    site.refusal(&[]);
    assert_eq!(site.profile(&["--debug-dir", "debug"]), expected);
    site.shell("mv debug/shapes bin");
    site.split_off(&format!("debug/{TREE_PATH}.debug"));
    site.shell("mv bin/shapes stripped");
    site.refusal(&["--debug-dir", "debug"]);
    site.shell("mv stripped debug/shapes-1.0");
    assert_eq!(site.profile(&["--debug-dir", "debug"]), expected);
}

#[test]
fn a_debuginfod_server_is_asked_only_on_request() {
    let site = Site::new("g++", &["-g"]);
    let expected = site.record();
    site.shell("cp original twin; dwz -m debug/common -M /nowhere/common bin/shapes twin");
    site.split_off("debug/shapes.debug");
    site.shell("mv bin/shapes debug");
    let files = site.path("debug");
    let server = Server::start(move |path| {
        let (_, kind) = path.strip_prefix("/buildid/")?.split_once('/')?;
        let name = if !path.contains(ID) {
            "common"
        } else if kind == "debuginfo" {
            "shapes.debug"
        } else {
            "shapes"
        };
        fs::read(files.join(name)).ok()
    });
    site.refusal_from(site.converter(&[]).env("DEBUGINFOD_URLS", &server.url));
    assert_eq!(server.requests.try_iter().count(), 0);
    assert_eq!(
        site.profile_from(site.converter(&["--debuginfod"]).env("DEBUGINFOD_URLS", &server.url)),
        expected
    );
    assert!(server.requests.try_iter().count() >= 3);
    // What was fetched is in the cache, which needs no server.
    assert_eq!(site.profile(&[]), expected);
}

/// A debuginfod server on loopback. elfutils' own cannot be kept from listening on every address.
struct Server {
    url: String,
    requests: std::sync::mpsc::Receiver<String>,
}

impl Server {
    fn start(file: impl Fn(&str) -> Option<Vec<u8>> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (log, requests) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let path = head[0].split(' ').nth(1).unwrap();
                let (status, body) =
                    file(path).map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
                log.send(path.to_owned()).unwrap();
                let head = format!(
                    "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                    body.len()
                );
                client.write_all(&[head.as_bytes(), &body].concat()).unwrap();
            }
        });
        Self { url, requests }
    }
}

#[test]
fn build_ids_of_every_length_match_and_tell_builds_apart() {
    for bytes in [8, 16, 20, 32] {
        let site = Site::with_id(&format!("0x{}", "5c".repeat(bytes)), "g++", &["-g"]);
        let expected = site.record();
        site.split_off("debug/ours");
        site.shell("mv bin/shapes debug/stripped");
        assert_eq!(site.profile(&["--debug-dir", "debug"]), expected, "{bytes} bytes");

        site.build(&format!("0x{}00", "5c".repeat(bytes - 1)), "g++", &["-g"]);
        site.split_off("debug/ours");
        site.shell("mv debug/stripped bin/shapes");
        assert!(site.refusal(&["--debug-dir", "debug"]).contains("no debug information"), "{bytes} bytes");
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
    assert!(site.refusal(&[]).contains("no debug information"));
    // The same code with its debug information will do as well.
    site.shell("cp whole debug");
    assert_eq!(site.profile(&["--debug-dir", "debug"]), expected);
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
    let listing = run(site.command("readelf").args(["-SW", "bin/shapes"]));
    let offset = listing.split_once(".debug_info").unwrap().1.split_whitespace().nth(2).unwrap();
    let size_field = usize::from_str_radix(offset, 16).unwrap() + 8;
    bytes[size_field..][..8].copy_from_slice(&(1u64 << 40).to_le_bytes());
    fs::write(site.path("bin/shapes"), bytes).unwrap();
    let opened =
        DebugInfo::open(Arc::new(Binary::open(&site.path("bin/shapes")).unwrap()), &Search::default());
    assert!(format!("{:#}", opened.err().unwrap()).contains("implausible"));
}
