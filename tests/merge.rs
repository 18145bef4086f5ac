//! Stored counts and their sums: the format, the laws of merging, and a fleet of stripped hosts.

mod support;

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::sync::Arc;

use afdo_live::address::{Branch, FileOffset};
use afdo_live::binary::identity::{BinaryId, BuildId};
use afdo_live::counts::{Call, Counts, Method, Run, Weight};
use afdo_live::perf::encode::Encoder;
use afdo_live::stack::tree::{CallTree, Frame, Mark};
use afdo_live::state::{self, Claim, State, Stored};
use afdo_live::tally::{BinaryTally, Series, Tally};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use support::deploys::{Builds, Fed, build_in, life, recording, stored_percent};
use support::recorder::{Scratch, ends_with};
use support::stream::{CPU_CLOCK, Loaded, PERIOD, task};
use support::{output, project, run};

/// Runs afdo-live with exactly these words, and gives what it said.
#[track_caller]
fn call(scratch: &Scratch, status: i32, words: &str) -> String {
    ends_with(status, &mut scratch.call(words))
}

/// A recording with a sample every `period` in each of `functions`, which with `branches` is a tight loop.
fn sampled(app: &Loaded, period: u64, branches: bool, functions: &[(&str, u64)]) -> Vec<u8> {
    let mut stream = Encoder::pipe();
    stream.event(1, CPU_CLOCK, period, branches).mmap(task(5_000_000, 1), &app.mmap);
    let places =
        functions.iter().flat_map(|&(name, count)| std::iter::repeat_n(app.at(name), count as usize));
    for (time, ip) in (2..).zip(places) {
        let back = Branch { from: ip, to: ip };
        stream.sample(task(5_000_000, time), ip, period, |out| {
            if branches { out.branches(&[back; 3]) } else { out }
        });
    }
    stream.0
}

/// Stores the counts of `recording` as those of `host`.
fn store(scratch: &Scratch, host: &str, recording: &[u8]) {
    scratch.write(&format!("{host}.data"), recording);
    call(scratch, 0, &format!("--counts-only --input {host}.data -o {host}"));
}

fn with_app() -> (Scratch, Loaded) {
    let scratch = Scratch::new();
    let app = Builds::new().install(&scratch.path("app"), 1);
    (scratch, app)
}

#[test]
fn hosts_count_by_their_time_and_weight_and_not_by_their_rate() {
    let (scratch, app) = with_app();
    store(&scratch, "fast", &sampled(&app, 1000, false, &[("hot_a", 4000)]));
    store(&scratch, "slow", &sampled(&app, 10_000, false, &[("hot_b", 400)]));
    let percent_in_a = |inputs: &str| {
        call(&scratch, 0, &format!("merge {inputs} --format llvm-text -o out"));
        stored_percent(&scratch, &app, "hot_a")
    };
    assert_eq!(percent_in_a("fast slow"), 50.0);
    assert!((0.45..0.55).contains(&scratch.shares("app.prof.txt")["hot_a"]));
    assert_eq!(percent_in_a("fast --weighted 3,slow"), 25.0);
    assert_eq!(percent_in_a("-w 2,fast -w 0.5,slow/counts.bin"), 80.0);
    assert_eq!(
        (&scratch.summary()["samples"], &scratch.binary("app")["samples"]),
        (&json!(4400), &json!(4400))
    );
    call(&scratch, 2, "merge -w nan,fast -o out");
}

#[test]
fn hosts_that_sample_cycles_by_frequency_and_by_period_count_by_their_cycles() {
    const CYCLES: (u32, u64) = (0, 0);
    const FREQUENCY_FLAG: usize = 16 + 8 + 41;
    let (scratch, app) = with_app();
    let cycles = |rate, by_frequency: bool, function, period, samples| {
        let mut stream = Encoder::pipe();
        stream.event(1, CYCLES, rate, false).mmap(task(5_000_000, 1), &app.mmap);
        stream.0[FREQUENCY_FLAG] |= u8::from(by_frequency) << 2;
        (0..samples)
            .for_each(|n| _ = stream.sample(task(5_000_000, 2 + n), app.at(function), period, |out| out));
        stream.0
    };
    store(&scratch, "frequency", &cycles(4000, true, "hot_a", 750_000, 400));
    store(&scratch, "period", &cycles(100_000, false, "hot_b", 100_000, 3000));
    // The first of each lane of a merge is read in another way than the rest.
    let many = "frequency period ".repeat(5);
    for words in [
        "merge frequency period",
        "merge ./period frequency",
        &format!("merge {many}"),
        &format!("merge {}", many.replace("period", "./period")),
        "--input frequency.data period.data",
        "--input period.data frequency.data",
    ] {
        call(&scratch, 0, &format!("{words} --counts-only -o out"));
        assert_eq!(stored_percent(&scratch, &app, "hot_a"), 50.0, "{words}");
    }
    call(&scratch, 0, "merge out frequency --counts-only -o out");
    assert_eq!(stored_percent(&scratch, &app, "hot_a"), 67.0);
}

#[test]
fn the_best_method_with_enough_samples_is_published() {
    let (scratch, app) = with_app();
    store(&scratch, "timer", &sampled(&app, 1000, false, &[("hot_a", 200)]));
    store(&scratch, "few", &sampled(&app, 1000, true, &[("hot_a", 60)]));
    store(&scratch, "more", &sampled(&app, 1000, true, &[("hot_a", 400)]));
    for (inputs, method) in [("timer few", "samples"), ("timer few more", "branches")] {
        call(&scratch, 0, &format!("merge {inputs} --counts-only -o out"));
        assert_eq!(scratch.binary("app")["method"], method);
    }
    let tally = state::load(&scratch.path("out")).unwrap().tally;
    let series = tally.binaries.values().flat_map(|binary| binary.series.values());
    assert_eq!(Vec::from_iter(series.map(|counts| counts.samples)), [200, 460]);
}

#[test]
fn a_damaged_folder_is_named_and_the_rest_is_merged() {
    let (scratch, app) = with_app();
    for host in ["whole", "cut", "huge"] {
        store(&scratch, host, &sampled(&app, 1000, false, &[("hot_a", 200)]));
    }
    for (host, length) in [("cut", 300), ("huge", 200 << 20)] {
        fs::File::options()
            .write(true)
            .open(scratch.path(host).join(state::FILE))
            .unwrap()
            .set_len(length)
            .unwrap();
    }
    run(Command::new("mkfifo").arg(scratch.path("fifo")));
    let said = call(&scratch, 0, "merge cut whole huge absent fifo -o out");
    assert!(
        ["cut", "huge", "absent", "fifo"].iter().all(|host| said.contains(&format!("left out {host}"))),
        "{said}"
    );
    assert_eq!(
        (&scratch.summary()["samples"], scratch.summary()["warnings"].as_array().unwrap().len()),
        (&json!(200), 4)
    );
    assert!(call(&scratch, 1, "merge cut absent -o out").contains("no input has counts"));
    assert_eq!(state::load(&scratch.path("out")).unwrap().tally.samples, 200);
}

#[test]
fn stripped_hosts_store_counts_and_the_farm_symbolises_them() {
    let (scratch, app) = with_app();
    recording(&scratch, "data", &[life(&app, 1, "hot_a", 300)]);
    call(&scratch, 0, "--input data data -o unstripped");
    scratch.copy(&scratch.path("app"), "farm/renamed");
    run(Command::new("strip").arg(scratch.path("app")));
    assert!(call(&scratch, 1, "--input data -o one").contains("debug information"));
    call(&scratch, 0, "--input data --counts-only -o two");
    assert!(!scratch.path("two/app.afdo").exists());

    fs::remove_file(scratch.path("app")).unwrap();
    assert!(call(&scratch, 1, "merge one two -o out").contains("--debug-dir"));
    for way in ["--debug-dir farm", "--binary farm/renamed"] {
        call(&scratch, 0, &format!("merge one two {way} -o out"));
        assert_eq!(
            fs::read(scratch.out("app.afdo")).unwrap(),
            fs::read(scratch.path("unstripped/app.afdo")).unwrap()
        );
        fs::remove_file(scratch.out("app.afdo")).unwrap();
    }
}

#[test]
fn builds_stay_apart_and_binary_chooses_among_them() {
    let (scratch, builds) = (Scratch::new(), Builds::new());
    for (number, function) in [(1, "hot_a"), (2, "hot_b")] {
        let app = builds.install(&scratch.path("app"), number);
        store(&scratch, &format!("host{number}"), &sampled(&app, 1000, false, &[(function, 200)]));
        builds.install(&scratch.path(&format!("farm{number}/app")), number);
    }
    for (number, function) in [(1, "hot_a"), (2, "hot_b")] {
        call(&scratch, 0, &format!("merge host1 host2 --binary farm{number}/app --format llvm-text -o out"));
        assert_eq!(Vec::from_iter(scratch.shares("app.prof.txt").into_keys()), [function]);
        assert_eq!(build_in(&scratch.summary(), number)["samples"], 200);
    }
}

#[test]
fn two_paths_with_one_file_name_keep_their_names_from_merge_to_merge() {
    let (scratch, builds) = (Scratch::new(), Builds::new());
    let [first, second] =
        [1, 2].map(|number| builds.install(&scratch.path(&format!("{number}/app")), number));
    store(&scratch, "one", &sampled(&first, 1000, false, &[("hot_a", 300)]));
    for samples in [200, 900] {
        store(&scratch, "two", &sampled(&second, 1000, false, &[("hot_b", samples)]));
        call(&scratch, 0, "merge one two --format llvm-text -o out");
        let other = build_in(&scratch.summary(), 2)["files"][0].as_str().unwrap().to_owned();
        assert_eq!([scratch.hot("app.prof.txt"), scratch.hot(&other)], [["hot_a"], ["hot_b"]]);
    }
}

#[test]
fn a_better_method_that_is_no_longer_recorded_fades_and_gives_way() {
    let (scratch, app) = with_app();
    store(&scratch, "out", &sampled(&app, PERIOD, true, &[("hot_a", 2000)]));
    let mut fed = Fed::start(&scratch, "--resume --counts-only --half-life 10s");
    let methods = [1, 11, 60].into_iter().zip(1..).map(|(second, step)| {
        fed.feed(&life(&app, second, "hot_b", 2000));
        fed.roll_at(2000 + 2000 * step)["binaries"][0]["method"].clone()
    });
    assert_eq!(Vec::from_iter(methods), ["branches", "branches", "samples"]);
}

/// Counts with something in every part of the format. `tests/data/counts-v1.bin` holds them.
fn example() -> State {
    let (app, library) = (BinaryId::Build(BuildId([0xab, 0, 1].into())), BinaryId::Code([7; 16]));
    let ([one, two, three], weight) = ([16, 32, 48].map(FileOffset), Weight([1000.0, 2500.5]));
    let runs = [(Run { from: one, to: two, end: FileOffset::OUTSIDE }, weight)];
    let counts = Counts {
        traced_time: 0,
        samples: 7,
        weight,
        hits: [(one, weight), (three, weight.scaled(2.0))].into_iter().collect(),
        runs: runs.into_iter().collect(),
        calls: [(Call { site: two, callee: three }, weight)].into_iter().collect(),
        contexts: [([three, one].into(), runs.into_iter().collect())].into_iter().collect(),
    };
    let mut tally = Tally { samples: 24, lost: 2, ..Tally::default() };
    (tally.dropped.jit, tally.records.mmap, tally.stacks.total, tally.shed.entries) = (3, 4, 5, 6);
    tally.add_event("cycles:u", 24);
    let paths = [&b"/usr/bin/app"[..], b"/lib/\xff.so", b"[vdso]"].map(std::ffi::OsStr::from_bytes);
    for (id, path) in [&app, &library, &BinaryId::Unread([9; 16])].into_iter().zip(paths) {
        let series = [(Series { event: "cycles:u".into(), method: Method::Branches }, counts.clone())].into();
        let binary = BinaryTally {
            hugepage_samples: 1,
            first_seen: 10,
            last_seen: 20,
            series,
            ..BinaryTally::new(path.as_ref())
        };
        tally.add_binary(id, &Arc::new(binary), 1.0);
    }
    let (mut tree, frame) = (CallTree::default(), |place, mark| Frame { place, mark });
    tree.insert([frame(Some((&library, one)), Mark::Joined), frame(Some((&app, two)), Mark::Seen)], weight);
    tree.insert([frame(None, Mark::Unjoined), frame(Some((&app, two)), Mark::JoinedFunction)], weight);
    tally.trees.insert("cycles:u".into(), Arc::new(tree));
    let claim = Claim { name: "app".into(), build: app, files: vec!["app.prof".into()] };
    State { tally, claims: [("/usr/bin/app".into(), claim)].into() }
}

#[test]
fn a_build_is_known_by_its_most_sampled_path_in_any_grouping_and_after_storing() {
    let at = |path: &str, samples| {
        let (mut binary, mut tally) = (BinaryTally::new(path.as_ref()), Tally::default());
        let series = Series { event: "cycles".into(), method: Method::Samples };
        binary.series.entry(series).or_default().samples = samples;
        tally.add_binary(&BinaryId::Code([1; 16]), &Arc::new(binary), 1.0);
        tally
    };
    let (mut stored, mut sum) = (at("/srv/app", 6), at("/srv/app", 6));
    stored.add(&at("/opt/app", 10), 1.0);
    let path = |tally: &Tally| tally.binaries.values().next().unwrap().path.clone().into_os_string();
    Stored::parse(&state::encode(&stored, &Default::default()).unwrap()).unwrap().add_to(&mut sum, 1.0);
    assert_eq!([path(&stored), path(&sum)], ["/opt/app", "/srv/app"]);
}

#[test]
fn a_file_of_version_1_still_opens() {
    assert_eq!(state::load(&project("tests/data/counts-v1.bin")).unwrap(), example());
}

#[test]
fn counts_come_back_as_they_were_stored_and_any_damage_is_seen() {
    let (scratch, state) = (Scratch::new(), example());
    let bytes = state::encode(&state.tally, &state.claims).unwrap();
    assert_eq!(state::load(&scratch.write("counts", &bytes)).unwrap(), state);
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 0x10;
        assert!(Stored::parse(&flipped).is_err() && Stored::parse(&bytes[..at]).is_err(), "byte {at}");
    }
}

/// A file with a right checksum, whatever else is in it.
fn sealed(manifest: &Value, tables: &[u8]) -> Vec<u8> {
    let manifest = manifest.to_string();
    let body = [&(manifest.len() as u32).to_le_bytes(), manifest.as_bytes(), tables].concat();
    [&b"AFDOLIVE\x01\0\0\0"[..], &crc32fast::hash(&body).to_le_bytes(), &body].concat()
}

fn parts(file: &[u8]) -> (Value, Vec<u8>) {
    let (manifest, tables) =
        file[20..].split_at(u32::from_le_bytes(file[16..20].try_into().unwrap()) as usize);
    (serde_json::from_slice(manifest).unwrap(), tables.into())
}

fn leaves(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().flat_map(leaves).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(leaves).collect(),
        leaf => vec![leaf],
    }
}

#[test]
fn no_value_in_a_well_sealed_file_crashes_a_merge_or_a_resume() {
    let (scratch, app) = with_app();
    scratch.write("data", &sampled(&app, 1000, false, &[("hot_a", 200), ("hot_b", 200)]));
    call(&scratch, 0, "--input data -o host");
    let (manifest, tables) = parts(&fs::read(scratch.path("host/counts.bin")).unwrap());
    let mut files = Vec::new();
    for index in 0..leaves(&mut manifest.clone()).len() {
        let mut changed = manifest.clone();
        let leaf = leaves(&mut changed).swap_remove(index);
        *leaf = if leaf.is_string() { json!("../app") } else { json!(u64::MAX) };
        files.push(sealed(&changed, &tables));
    }
    for (at, weight) in
        [0, 20].into_iter().flat_map(|at| [0.0, 1e-300, 1e18, 1e99, f64::NAN].map(|weight| (at, weight)))
    {
        let mut changed = tables.clone();
        changed[at..at + 16].copy_from_slice([weight.to_le_bytes(); 2].as_flattened());
        files.push(sealed(&manifest, &changed));
    }
    for file in files {
        fs::write(scratch.path("host/counts.bin"), &file).unwrap();
        for words in ["merge host host -o out", "--resume --half-life 1s --input data -o host"] {
            let mut command = Command::new(support::AFDO_LIVE);
            let done = output(command.current_dir(&scratch.0).args(words.split(' ')).args(["--keep", "0"]));
            let said = String::from_utf8_lossy(&done.stderr);
            assert!(
                matches!(done.status.code(), Some(0 | 1)) && !said.contains("panicked"),
                "{}: {said}",
                parts(&file).0
            );
        }
    }
    assert!(scratch.path("app").exists() && !scratch.path("app.afdo").exists());
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 20,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn well_sealed_tables_of_any_content_are_refused_or_added(edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4)) {
        let state = example();
        let (manifest, mut tables) = parts(&state::encode(&state.tally, &state.claims).unwrap());
        edits.iter().for_each(|(at, byte)| *at.get_mut(&mut tables) = *byte);
        if let Ok(stored) = Stored::parse(&sealed(&manifest, &tables)) {
            let mut sum = Tally::default();
            stored.add_to(&mut sum, 1.0);
            prop_assert!(Stored::parse(&state::encode(&sum, &stored.claims()).unwrap()).is_ok());
        }
    }
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn any_order_and_grouping_equals_one_run_over_all_recordings(
        hosts in prop::collection::vec((0..2usize, 1..5u64, any::<bool>(), 100..300u64, 0..300u64), 2..7),
        picks in prop::collection::vec(any::<prop::sample::Index>(), 20),
    ) {
        const FORMATS: &str = "--format llvm,gcc,bolt";
        let (scratch, builds) = (Scratch::new(), Builds::new());
        let apps = [1, 2].map(|number| builds.install(&scratch.path(&format!("app{number}")), number));
        let mut folders = Vec::new();
        for (index, &(app, rate, branches, a, b)) in hosts.iter().enumerate() {
            folders.push(format!("host{index}"));
            store(&scratch, &folders[index], &sampled(&apps[app], 1009 * rate, branches, &[("hot_a", a), ("hot_b", b)]));
        }
        call(&scratch, 0, &format!("{FORMATS} -o whole --input {}.data", folders.join(".data ")));
        for (step, picks) in picks.chunks(4).enumerate() {
            let size = (2 + picks[0].index(2)).min(folders.len());
            let group: Vec<_> = picks[1..=size].iter().map(|pick| folders.remove(pick.index(folders.len()))).collect();
            folders.push(format!("sum{step}"));
            call(&scratch, 0, &format!("merge {} --counts-only -o sum{step}", group.join(" ")));
        }
        call(&scratch, 0, &format!("merge {} {FORMATS} -o out", folders.join(" ")));
        let whole = state::load(&scratch.path("whole")).unwrap();
        prop_assert!(!whole.claims.is_empty());
        for file in whole.claims.values().flat_map(|claim| &claim.files).map(String::as_str).chain([state::FILE]) {
            prop_assert!(fs::read(scratch.out(file)).unwrap() == fs::read(scratch.path("whole").join(file)).unwrap(), "{}", file);
        }
    }
}
