//! A stream gives the same profile however it is cut, interleaved and rolled.

mod support;

use std::io::Write;
use std::process::Stdio;

use afdo_live::address::{Pid, RuntimeAddress};
use afdo_live::ingest::chunk::Input;
use afdo_live::perf::decoder::{Decoder, Item};
use afdo_live::perf::encode::Encoder;
use afdo_live::perf::record::{FileDescription, Mmap};
use nix::sys::signal::Signal;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use support::recorder::{Scratch, busy};
use support::stream::{Loaded, add_samples, task, timer_stream};
use support::{Running, record_branches};

/// Feeds `data` to `--stdin` in `pieces`, with a roll after each.
fn pipe_in_pieces(scratch: &Scratch, data: &[u8], pieces: usize) {
    let mut reader = Running::start(
        scratch.command("--stdin --format llvm-text,gcc --interval 10ms -q").stdin(Stdio::piped()),
    );
    let mut pipe = reader.0.stdin.take().unwrap();
    support::wait_for("a first roll", || scratch.try_summary());
    for piece in data.chunks(data.len() / pieces + 1) {
        pipe.write_all(piece).unwrap();
        std::fs::remove_file(scratch.out("summary.json")).unwrap();
        scratch.roll_until(&reader, Signal::SIGUSR1, |_| true);
    }
    drop(pipe);
    assert_eq!(reader.exit_code(), Some(0));
}

fn assert_same_as_one_run(data: &[u8], pieces: usize, files: &[&str]) -> Scratch {
    let (whole, split) = (Scratch::new(), Scratch::new());
    whole.write("data", data);
    whole.expect(0, "--input data --format llvm-text,gcc", &[]);
    pipe_in_pieces(&split, data, pieces);
    for file in files {
        assert_eq!(
            std::fs::read(whole.out(file)).unwrap(),
            std::fs::read(split.out(file)).unwrap(),
            "{file}"
        );
    }
    for field in ["samples", "dropped", "events", "binaries"] {
        assert_eq!(whole.summary()[field], split.summary()[field]);
    }
    whole
}

#[test]
fn real_branch_stacks_give_the_same_bytes_in_pieces() {
    let scratch = Scratch::new();
    record_branches(&scratch.path("data"), &["-p"], &[busy(&[]).as_os_str(), "a".as_ref(), "b".as_ref()]);
    assert_same_as_one_run(
        &std::fs::read(scratch.path("data")).unwrap(),
        13,
        &["busy.prof.txt", "busy.afdo"],
    );
}

#[test]
fn a_roll_between_a_sample_and_its_mapping_from_another_cpu_changes_nothing() {
    let scratch = Scratch::new();
    let old = Loaded::new(&scratch.copy(&busy(&[]), "old.so"), 0x10_0000);
    let new = Loaded::new(&scratch.copy(&busy(&["-O1"]), "new.so"), 0x10_0000);
    let mut stream = timer_stream();
    stream.mmap(task(7, 1), &old.mmap);
    add_samples(&mut stream, task(7, 1000), old.at("hot_a"), 200);
    // perf reads the ring with the new library's samples a round before the ring with its mapping.
    add_samples(stream.round(), task(7, 3000), new.at("hot_b"), 300);
    stream.round().mmap(task(7, 2000), &new.mmap).round();
    let whole = assert_same_as_one_run(&stream.0, 9, &["old.so.prof.txt", "new.so.prof.txt"]);
    assert_eq!([&whole.binary("old.so")["samples"], &whole.binary("new.so")["samples"]], [200, 300]);
}

#[test]
fn a_roll_holds_every_sample_that_was_sent_before_it() {
    let scratch = Scratch::new();
    let (app, mut stream) = (Loaded::new(&busy(&[]), 0x10_0000), timer_stream());
    add_samples(stream.mmap(task(7, 1), &app.mmap), task(7, 10), app.at("hot_a"), 150);
    let mut reader = Running::start(scratch.command("--stdin --interval 50ms").stdin(Stdio::piped()));
    reader.0.stdin.as_mut().unwrap().write_all(&stream.0).unwrap();
    support::wait_for("a roll", || {
        scratch.try_summary().filter(|summary| summary["binaries"][0]["samples"] == 150)
    });
    // The writer never closes the pipe.
    reader.signal(Signal::SIGTERM);
    assert_eq!(reader.exit_code(), Some(0));
    assert_eq!(scratch.binary("busy")["samples"], 150);
}

#[test]
fn forks_share_mappings_and_exec_clears_them() {
    let scratch = Scratch::new();
    let (app, mut stream) = (Loaded::new(&busy(&[]), 0x10_0000), timer_stream());
    stream.mmap(task(7, 1), &app.mmap).fork(task(8, 2), Pid(7)).exit(task(7, 3));
    add_samples(&mut stream, task(8, 10), app.at("hot_a"), 500);
    add_samples(stream.exec(task(8, 1000), "other"), task(8, 2000), app.at("hot_a"), 7);
    const NEWER_TYPE: u32 = 60;
    stream.record(NEWER_TYPE, 0, |out| out.words([1, 2, 3])).record(200, 0, |out| out.words([0]));
    scratch.write("data", &stream.0);
    scratch.expect(0, "--input data", &[]);
    let summary = scratch.summary();
    assert_eq!(
        [&scratch.binary("busy")["samples"], &summary["dropped"]["unmapped"], &summary["records"]["unknown"]],
        [500, 7, 2]
    );
}

#[test]
fn jit_samples_are_not_credited_to_a_library_that_later_takes_their_address() {
    let scratch = Scratch::new();
    let (library, mut stream) = (Loaded::new(&busy(&[]), 0x10_0000), timer_stream());
    let anonymous = FileDescription { path: "//anon".into(), ..Default::default() };
    stream.mmap(task(7, 1), &Mmap { file: anonymous, ..library.mmap.clone() });
    add_samples(&mut stream, task(7, 10), library.at("hot_a"), 400);
    add_samples(stream.mmap(task(7, 1000), &library.mmap), task(7, 2000), library.at("hot_b"), 150);
    scratch.write("data", &stream.0);
    scratch.expect(0, "--input data", &[]);
    assert_eq!([&scratch.binary("busy")["samples"], &scratch.summary()["dropped"]["jit"]], [150, 400]);
}

#[test]
fn odd_entries_of_branch_stacks_are_dropped_and_counted() {
    const WRONG_PATH: u64 = 1 << 24;
    let scratch = Scratch::new();
    let (app, mut stream) = (Loaded::new(&busy(&[]), 0x10_0000), Encoder::pipe());
    let (a, b) = (app.at("hot_a").0, app.at("hot_b").0);
    stream.event(1, (0, 4), 1000, true).mmap(task(7, 1), &app.mmap);
    let entries = [[a, b, 0], [a, b, 0], [b, a, WRONG_PATH], [0xffff_ffff_8100_0000, a, 0]];
    for time in 10..130 {
        stream.sample(task(7, time), RuntimeAddress(b), 1000, |out| out.words([4]).words(entries.concat()));
    }
    scratch.write("data", &stream.0);
    let said = String::from_utf8(support::output(&mut scratch.command("--input data")).stderr).unwrap();
    assert_eq!(
        scratch.summary()["dropped_branches"],
        serde_json::json!({"kernel": 120, "repeated": 120, "wrong_path": 120})
    );
    assert!(said.lines().count() < 10, "{said}");
}

#[test]
fn a_later_perfs_larger_attrs_and_unknown_features_change_nothing() {
    const HEADER_ATTR: u32 = 64;
    const HEADER_FEATURE: u32 = 80;
    const ATTR: usize = 256;
    let (app, mut records) = (Loaded::new(&busy(&[]), 0x10_0000), Encoder::default());
    add_samples(records.mmap(task(7, 1), &app.mmap), task(7, 10), app.at("hot_a"), 300);
    let usual = timer_stream().0;
    let mut attr = usual[24..usual.len() - 8].to_vec();
    attr.resize(ATTR, 0xa5);
    attr[4..8].copy_from_slice(&(ATTR as u32).to_le_bytes());

    let mut pipe = Encoder::pipe();
    pipe.record(HEADER_ATTR, 0, |out| out.padded(&attr, 0).words([1]));
    pipe.record(HEADER_FEATURE, 0, |out| out.words([200, u64::MAX])).padded(&records.0, 0);

    // The header, the event's id, its attr, the records, and the table of features 63 and 200.
    let (entry, size) = (ATTR as u64 + 16, records.0.len() as u64);
    let mut file = Encoder(b"PERFILE2".to_vec());
    file.words([104, entry, 112, entry, 112 + entry, size, 0, 0, 1 << 63, 0, 0, 1 << 8, 1]);
    file.padded(&attr, 0).words([104, 8]).padded(&records.0, 0).words([0, 64, 8, 64]);

    let [expected, from_pipe, from_file] = [[usual, records.0].concat(), pipe.0, file.0].map(|data| {
        let scratch = Scratch::new();
        scratch.expect(0, "--input", &[&scratch.write("data", &data)]);
        (std::fs::read(scratch.out("busy.afdo")).unwrap(), scratch.summary()["warnings"].clone())
    });
    assert!(from_pipe == expected && from_file == expected);
}

#[test]
fn a_long_recording_takes_no_more_memory_than_a_short_one() {
    let (scratch, app) = (Scratch::new(), Loaded::new(&busy(&[]), 0x10_0000));
    let peak_mib = |rounds: u64| {
        let mut file = std::fs::File::create(scratch.path("data")).unwrap();
        file.write_all(&timer_stream().mmap(task(7, 1), &app.mmap).0).unwrap();
        for round in 1..=rounds {
            let mut records = Encoder::default();
            for n in 0..256 {
                // As wide as a sample with a copy of the stack.
                records.sample(task(7, round * 1000 + n), app.at("hot_a"), 1000, |out| out.padded(&[], 4096));
            }
            file.write_all(&records.round().0).unwrap();
        }
        let kib = scratch.shell(r#"command time -f %M -o peak "$0" -o out --input data 2>log; cat peak"#);
        assert_eq!(scratch.binary("busy")["samples"], 256 * rounds);
        kib.trim().parse::<u64>().unwrap() >> 10
    };
    let (short, long) = (peak_mib(30), peak_mib(300));
    assert!(long < short + 32, "{short} MiB for 30 MiB of samples, and {long} MiB for 300");
}

/// What the decoder makes of `data` when it comes in pieces of `size` bytes.
fn decode(data: &[u8], size: usize) -> (Vec<Vec<u8>>, bool) {
    let (mut decoder, mut pending, mut items) = (Decoder::new(Default::default(), 0), Vec::new(), Vec::new());
    for piece in data.chunks(size) {
        pending.extend_from_slice(piece);
        let fed = decoder.feed(&pending, &mut |item| match item {
            Item::Record(stamp, record) => items.push([format!("{stamp:?}").as_bytes(), record].concat()),
            Item::Round | Item::Description(_) => items.push(Vec::new()),
        });
        let Ok(used) = fed else { return (items, false) };
        pending.drain(..used);
    }
    (items, true)
}

fn small_stream() -> Vec<u8> {
    let file = |path: &str| FileDescription { path: path.into(), ..Default::default() };
    let mmap =
        |start, path| Mmap { start, length: 0x20_0000, offset: start, executable: true, file: file(path) };
    let mut stream = Encoder::default();
    stream.event(1, (1, 0), 1000, false).event(2, (0, 4), 1000, true).exec(task(7, 1), "app");
    stream
        .mmap(task(7, 2), &mmap(0, "/absent/app"))
        .mmap(task(7, 3), &mmap(0x20_0000, "//anon"))
        .fork(task(8, 4), Pid(7));
    add_samples(stream.round(), task(8, 5), RuntimeAddress(0x1000), 3);
    let with_branches = afdo_live::perf::encode::Task { id: 2, ..task(7, 9) };
    stream.sample(with_branches, RuntimeAddress(0x20_0010), 1, |out| {
        out.words([2, 0x10, 0x20, 0, 0x30, 0x8, 0])
    });
    stream.exit(task(8, 10)).round().0.clone()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn damaged_streams_decode_alike_in_any_pieces_and_every_sample_is_accounted_for(
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0u8), Just(255), any::<u8>()]), 0..6),
        size in 1..100usize,
    ) {
        let mut data = small_stream();
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut data) = byte);
        prop_assert_eq!(decode(&data, size), decode(&data, data.len()));

        let mut ingest = afdo_live::ingest::Ingest::new(Default::default());
        support::stream::inputs(&data).into_iter().chain([Input::End]).for_each(|input| ingest.push(input, drop));
        let tally = ingest.take().news;
        let dropped: u64 = serde_json::to_value(&tally.dropped).unwrap().as_object().unwrap().values().filter_map(|n| n.as_u64()).sum();
        prop_assert_eq!(tally.samples, dropped + tally.binaries.values().map(|binary| binary.samples()).sum::<u64>());
    }
}
