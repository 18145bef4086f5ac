//! Bad input gets its cause, its remedy and status 1, and leaves the last good profile in place.

mod support;

use std::process::Command;

use afdo_live::address::RuntimeAddress;
use afdo_live::perf::encode::Encoder;
use support::recorder::{Scratch, busy, ends_with};
use support::stream::{Loaded, add_samples, task, timer_stream};
use support::{program, run};

fn stream_of(loaded: &Loaded, samples: u64) -> Encoder {
    let mut stream = timer_stream();
    stream.mmap(task(7, 1), &loaded.mmap);
    add_samples(&mut stream, task(7, 10), loaded.at("hot_a"), samples);
    stream
}

/// A folder that holds a good profile of `app`.
struct Used {
    scratch: Scratch,
    app: Loaded,
    good: Vec<u8>,
}

impl Used {
    fn new() -> Self {
        let scratch = Scratch::new();
        let app = Loaded::new(&scratch.copy(&busy(&[]), "app"), 0x10_0000);
        scratch.write("good", &stream_of(&app, 500).0);
        scratch.expect(0, "--input good", &[]);
        Self { good: std::fs::read(scratch.out("app.afdo")).unwrap(), scratch, app }
    }

    #[track_caller]
    fn refuses(&self, data: &[u8], options: &str, words: &[&str]) {
        self.scratch.write("data", data);
        let said = self.scratch.expect(1, &format!("--input data {options}"), &[]);
        assert!(words.iter().all(|word| said.contains(word)), "{said}");
        assert_eq!(std::fs::read(self.scratch.out("app.afdo")).unwrap(), self.good);
        assert!(self.scratch.summary()["error"].is_string());
    }
}

#[test]
fn files_that_are_no_recording_are_named_as_such() {
    let used = Used::new();
    used.refuses(b"", "", &["data", "empty", "record again"]);
    used.refuses(b"app 1234 cycles: 55d0 main\n", "", &["not perf data", "perf script"]);
    used.refuses(b"2ELIFREP\0\0\0\0\0\0\0\x68", "", &["big-endian"]);
    used.refuses(b"PERFILE2\x68\0\0\0\0\0\0\0cut", "", &["header is damaged", "Record again"]);
    used.refuses(&timer_stream().0, "", &["no samples", "for longer"]);
    used.refuses(&stream_of(&used.app, 900).0, "--input absent", &["cannot read absent", "No such file"]);
    used.refuses(b"", "--input .", &["empty"]);
}

#[test]
fn too_few_samples_ask_for_a_longer_recording() {
    let used = Used::new();
    used.refuses(&stream_of(&used.app, 99).0, "", &["99 samples", "longer"]);
}

#[test]
fn a_run_of_a_few_milliseconds_asks_for_a_longer_one() {
    let used = Used::new();
    used.scratch.copy(&program("clones", "gcc", &["-g"]), "app");
    for trace in ["--trace", "--no-trace"] {
        let said = used.scratch.expect(1, &format!("{trace} -- ./app 20"), &[]);
        assert!(said.contains("no profile was written") && said.contains("for longer"), "{said}");
        assert_eq!(std::fs::read(used.scratch.out("app.afdo")).unwrap(), used.good);
    }
}

#[test]
fn another_build_is_refused_at_the_recorded_path_and_as_an_option() {
    let used = Used::new();
    let data = stream_of(&used.app, 900).0;
    let other = used.scratch.copy(&busy(&["-O1"]), "other/app");
    used.refuses(&data, "--binary other/app", &["another build", "--binary"]);
    used.scratch.copy(&other, "app");
    used.refuses(&data, "", &["another build", "--binary"]);
    std::fs::remove_file(used.scratch.path("app")).unwrap();
    used.refuses(&data, "", &["No such file", "--debug-dir"]);

    used.scratch.copy(&busy(&[]), "moved/renamed");
    used.scratch.expect(0, "--input data --binary moved/renamed", &[]);
    assert!(used.scratch.out("renamed.afdo").exists());
}

#[test]
fn a_rebuilt_file_is_refused_even_where_the_recording_has_no_build_ids() {
    let scratch = Scratch::new();
    scratch.copy(&busy(&[]), "app");
    scratch.shell("perf record -q -e cpu-clock:u -o - ./app a >data");
    scratch.expect(0, "--input data", &[]);
    scratch.copy(&busy(&["-O1"]), "app");
    assert!(scratch.expect(1, "--input data", &[]).contains("replaced since it ran"));
    scratch.copy(&busy(&[]), "kept/app");
    scratch.expect(0, "--input data --binary kept/app", &[]);
}

#[test]
fn a_binary_without_debug_information_asks_for_it() {
    let used = Used::new();
    let stripped = Loaded::new(&used.scratch.copy(&busy(&["-g0"]), "app"), 0x10_0000);
    used.refuses(&stream_of(&stripped, 900).0, "", &["debug information", "-g"]);
}

#[test]
fn unmapped_samples_fail_a_conversion_but_kernel_samples_do_not() {
    let used = Used::new();
    let with = |ip| {
        let mut stream = stream_of(&used.app, 900);
        add_samples(&mut stream, task(7, 5000), RuntimeAddress(ip), 100);
        stream.0
    };
    used.refuses(&with(0x7000_0000), "", &["90.0%", "--min-mapped is 95", "not recorded"]);
    used.scratch.expect(0, "--input data --min-mapped 90", &[]);
    used.scratch.write("data", &with(0xffff_ffff_8100_0000));
    used.scratch.expect(0, "--input data", &[]);
    let summary = used.scratch.summary();
    assert_eq!((&summary["mapped_percent"], &summary["dropped"]["kernel"]), (&100.0.into(), &100.into()));
}

#[test]
fn an_undecoded_hardware_trace_is_named_with_the_command_that_decodes_it() {
    const AUXTRACE: u32 = 71;
    let mut stream = timer_stream();
    stream.record(AUXTRACE, 0, |out| out.words([64, 0, 0, 0, 0])).padded(&[0xff; 64], 0).round();
    Used::new().refuses(&stream.0, "", &["hardware trace", "perf inject --itrace"]);
}

#[test]
fn a_cut_or_damaged_stream_keeps_everything_before() {
    let used = Used::new();
    let whole = stream_of(&used.app, 301).0;
    let scribbled = [&whole[..whole.len() - 48], &[0; 100]].concat();
    for data in [&whole[..whole.len() - 1], &whole[..whole.len() - 45], &scribbled] {
        used.scratch.write("data", data);
        let said = used.scratch.expect(0, "--input data", &[]);
        assert!(said.contains(&format!("damaged at byte {}", whole.len() - 48)), "{said}");
        assert_eq!(used.scratch.summary()["samples"], 300);
    }
}

#[test]
fn a_disk_with_no_room_leaves_the_earlier_files_whole() {
    let used = Used::new();
    used.scratch.write("data", &stream_of(&used.app, 900).0);
    let said = ends_with(1, &mut used.scratch.script(r#"ulimit -f 0; exec "$0" -o out --input data"#));
    assert!(said.contains("cannot write to out"), "{said}");
    assert_eq!(std::fs::read(used.scratch.out("app.afdo")).unwrap(), used.good);
}

#[test]
fn a_wrong_call_has_status_2() {
    let scratch = Scratch::new();
    for call in [
        "",
        "--stdin --pid 1",
        "--input x --format gcov",
        "--input x -F 99",
        "--pid 1 --interval 0",
        "--input x --gcc-version 2",
    ] {
        scratch.expect(2, call, &[]);
    }
}

#[test]
fn a_binary_replaced_while_perf_records_does_not_get_the_old_builds_samples() {
    let afdo = r#""$0""#;
    let record = "perf record -q -N -e cpu-clock:u";
    let renamed = format!("{record} -o data -- sh -c './app a; mv new app' && {afdo} -o out --input data");
    let overwritten = format!(
        "{record} -o - -- sh -c './app a; until [ -e out/summary.json ]; do sleep 0.1; done; cp new app' \
         | {afdo} -o out --stdin --interval 50ms"
    );
    for script in [renamed, overwritten] {
        let scratch = Scratch::new();
        scratch.copy(&busy(&[]), "app");
        scratch.copy(&busy(&["-O1"]), "new");
        let said = ends_with(1, &mut scratch.script(&script));
        assert!(
            said.contains("replaced since it ran") && !scratch.out("app.afdo").exists(),
            "{script}: {said}"
        );
    }
}

#[test]
fn a_fifo_that_nobody_writes_to_does_not_outlast_the_duration() {
    let scratch = Scratch::new();
    run(Command::new("mkfifo").arg(scratch.path("fifo")));
    scratch.expect(1, "--input fifo --duration 100ms", &[]);
}
