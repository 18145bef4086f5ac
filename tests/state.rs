//! The output folder over time: resuming, history, deploys, bounds, full disks and metrics.

mod support;

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use afdo_live::address::RuntimeAddress;
use afdo_live::perf::encode::Encoder;
use afdo_live::state;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use support::deploys::{
    Builds, Fed, GOOD, SECOND, THIN, build_in, files_below, life, recording, rolls, stored_percent,
};
use support::recorder::{Scratch, ends_with, is_root};
use support::run;
use support::stream::{Loaded, add_samples, task, timer_stream};

const TEXT: &str = "--format llvm-text --input";

/// A scratch folder with build 1 as `app`, and a recording of each of its hot functions as `a` and `b`.
fn with_app() -> (Scratch, Loaded) {
    let scratch = Scratch::new();
    let app = Builds::new().install(&scratch.path("app"), 1);
    recording(&scratch, "a", &[life(&app, 1, "hot_a", 500)]);
    recording(&scratch, "b", &[life(&app, 2, "hot_b", 300)]);
    (scratch, app)
}

fn stored(folder: &std::path::Path) -> u64 {
    state::load(folder).unwrap().tally.samples
}

fn history(scratch: &Scratch) -> Vec<u64> {
    rolls(scratch).iter().map(|roll| stored(roll)).collect()
}

/// All files but those that every roll writes.
fn lasting_files(scratch: &Scratch) -> impl PartialEq + std::fmt::Debug + use<> {
    let mut files = files_below(&scratch.out("history"));
    for name in ["app.prof.txt", state::FILE] {
        let file = scratch.out(name).metadata().unwrap();
        files.insert(name.into(), (file.ino(), file.len()));
    }
    files
}

#[test]
fn a_resume_gives_what_one_run_would() {
    let (scratch, _) = with_app();
    scratch.expect(0, &format!("{TEXT} a b"), &[]);
    let whole = fs::read(scratch.out("app.prof.txt")).unwrap();
    fs::remove_dir_all(scratch.path("out")).unwrap();
    for part in ["a", "b"] {
        scratch.expect(0, &format!("--resume {TEXT} {part}"), &[]);
    }
    assert_eq!(fs::read(scratch.out("app.prof.txt")).unwrap(), whole);
    assert_eq!((scratch.binary("app")["samples"].clone(), history(&scratch)), (json!(800), vec![500, 800]));
}

#[test]
fn a_resume_finds_binaries_again_and_keeps_their_names() {
    let (scratch, builds) = (Scratch::new(), Builds::new());
    let [first, second] =
        [1, 2].map(|number| builds.install(&scratch.path(&format!("{number}/app")), number));
    recording(&scratch, "early", &[life(&first, 1, "hot_a", 300), life(&second, 2, "hot_b", 200)]);
    recording(&scratch, "late", &[life(&second, 3, "hot_b", 900)]);
    scratch.expect(0, &format!("{TEXT} early"), &[]);
    let name = build_in(&scratch.summary(), 2)["name"].as_str().unwrap().to_owned();
    fs::rename(scratch.path("1"), scratch.path("kept")).unwrap();
    scratch.expect(0, "--resume --debug-dir kept --format llvm-text,order --input late", &[]);
    assert_eq!(build_in(&scratch.summary(), 1)["files"], json!(["app.prof.txt", "app.order"]));
    assert_eq!(scratch.hot("app.prof.txt"), ["hot_a"]);
    assert_eq!(scratch.hot(&format!("{name}.prof.txt")), ["hot_b"]);
}

#[test]
fn a_run_that_starts_from_zero_leaves_the_earlier_counts_in_history() {
    let (scratch, app) = with_app();
    scratch.expect(0, &format!("--keep 0 {TEXT} a"), &[]);
    assert_eq!(history(&scratch), [0; 0]);
    recording(&scratch, "empty", &[]);
    scratch.expect(1, &format!("{TEXT} empty"), &[]);
    assert_eq!((history(&scratch), scratch.hot("app.prof.txt")), (vec![500], vec!["hot_a".into()]));

    let mut fed = Fed::start(&scratch, "--keep 2");
    for roll in 1..=4 {
        fed.feed(&life(&app, roll, "hot_b", 200));
        fed.roll_at(200 * roll);
    }
    assert_eq!(fed.finish(), Some(0));
    assert_eq!(history(&scratch), [500, 800]);
}

#[test]
fn a_failed_conversion_leaves_the_counts_as_they_were() {
    let (scratch, mut app) = with_app();
    scratch.expect(0, &format!("{TEXT} a"), &[]);
    app.mmap.length = 16;
    recording(&scratch, "unmapped", &[life(&app, 2, "hot_b", 300)]);
    assert!(scratch.expect(1, &format!("--resume {TEXT} unmapped"), &[]).contains("--min-mapped"));
    assert_eq!(stored(&scratch.path("out")), 500);
}

#[test]
fn an_addition_that_gives_no_profile_is_not_stored_so_that_it_can_be_repeated() {
    for addition in ["-o out --resume --input b", "merge out more -o out"] {
        let (scratch, _) = with_app();
        scratch.expect(0, "--input a", &[]);
        run(&mut scratch.call("-o more --counts-only --input b"));
        scratch.shell("objcopy --only-keep-debug app kept; strip app; rm out/app.afdo");
        assert!(ends_with(1, &mut scratch.call(addition)).contains("debug information"));
        assert_eq!(stored(&scratch.path("out")), 500, "{addition}");
        run(scratch.call(addition).args(["--debug-dir", "."]));
        assert_eq!(stored(&scratch.path("out")), 800, "{addition}");
    }
}

#[test]
fn damaged_counts_are_set_aside_and_the_last_whole_ones_are_used() {
    let (scratch, _) = with_app();
    for part in ["a", "b"] {
        scratch.expect(0, &format!("--resume {TEXT} {part}"), &[]);
    }
    let mut damaged = fs::read(scratch.out(state::FILE)).unwrap();
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(scratch.out(state::FILE), &damaged).unwrap();
    let said = scratch.expect(0, &format!("--resume {TEXT} a"), &[]);
    assert!(
        said.contains("damaged") && scratch.summary()["warnings"][0].as_str().unwrap().contains("set aside")
    );
    assert_eq!(stored(&scratch.path("out")), 1000);
    let aside =
        files_below(&scratch.path("out")).into_keys().find(|path| path.to_string_lossy().contains("damaged"));
    assert_eq!(fs::read(aside.unwrap()).unwrap(), damaged);
}

#[test]
fn two_recorders_cannot_share_a_folder_and_a_killed_one_frees_it() {
    let (scratch, app) = with_app();
    let mut fed = Fed::start(&scratch, "");
    fed.feed(&life(&app, 1, "hot_a", 200));
    fed.roll_at(200);
    assert!(scratch.expect(1, &format!("--resume {TEXT} a"), &[]).contains("another afdo-live"));
    for leftover in [".partial-x", "history/.partial-y"] {
        fs::create_dir(scratch.out(leftover)).unwrap();
        fs::write(scratch.out(leftover).join("app.prof.txt"), "torn").unwrap();
    }
    drop(fed);
    scratch.expect(0, &format!("--resume {TEXT} a"), &[]);
    assert_eq!(history(&scratch), [200, 700]);
    assert!(
        !files_below(&scratch.path("out")).keys().any(|path| path.to_string_lossy().contains(".partial"))
    );
}

#[test]
fn a_roll_with_nothing_new_symbolises_and_rewrites_nothing() {
    for options in ["", "--half-life 1s"] {
        let (scratch, app) = with_app();
        let mut fed = Fed::start(&scratch, options);
        for roll in 1..=2 {
            fed.feed(&life(&app, roll, "hot_a", 2000));
            fed.roll_at(2000 * roll);
        }
        let before = (lasting_files(&scratch), fed.metric("symbolised_total"));
        fed.roll_again();
        assert!(before.1 >= 2.0);
        assert_eq!((lasting_files(&scratch), fed.metric("symbolised_total")), before);
        assert_eq!(fed.finish(), Some(0));
        assert_eq!(Fed::start(&scratch, &format!("--resume {options}")).finish(), Some(0));
        assert_eq!(lasting_files(&scratch), before.0);
        assert_eq!(scratch.binary("app")["files"], json!(["app.prof.txt"]));
    }
}

#[test]
fn old_behaviour_fades_by_its_half_life_but_a_trickle_cannot_replace_it() {
    let (scratch, app) = with_app();
    let share_of_old = |options: &str, second, samples| {
        let mut fed = Fed::start(&scratch, options);
        fed.feed(&life(&app, 1, "hot_a", 8000));
        fed.roll_at(8000);
        fed.feed(&life(&app, second, "hot_b", samples));
        assert_eq!(fed.finish(), Some(0));
        assert_eq!(scratch.binary("app")["samples"], 8000 + samples);
        stored_percent(&scratch, &app, "hot_a")
    };
    assert_eq!(share_of_old("", 31, 8000), 50.0);
    assert_eq!(share_of_old("--half-life 10s", 21, 8000), 20.0);
    assert_eq!(share_of_old("--half-life 10s", 100_000, 20), 98.0);
}

#[test]
fn a_new_build_takes_the_names_once_it_is_good_even_across_a_restart() {
    let (scratch, old) = with_app();
    let mut fed = Fed::start(&scratch, "--format order");
    fed.feed(&life(&old, 1, "hot_a", GOOD));
    fed.roll_at(GOOD);
    assert_eq!(fed.finish(), Some(0));

    let new = Builds::new().install(&scratch.path("app"), 2);
    let mut fed = Fed::start(&scratch, "--resume");
    fed.feed(&life(&new, 1, "hot_b", THIN));
    let summary = fed.roll_at(GOOD + THIN);
    assert_eq!(build_in(&summary, 1)["files"], json!(["app.prof.txt", "app.order"]));
    assert_eq!(
        (&build_in(&summary, 2)["verdict"], &build_in(&summary, 2)["files"]),
        (&json!("thin"), &json!([]))
    );
    assert_eq!((scratch.hot("app.prof.txt"), &summary["error"]), (vec!["hot_a".into()], &Value::Null));

    fed.feed(&life(&new, 2, "hot_b", GOOD));
    let summary = fed.roll_at(2 * GOOD + THIN);
    assert_eq!(
        (&build_in(&summary, 1)["files"], &build_in(&summary, 2)["samples"]),
        (&json!([]), &json!(GOOD + THIN))
    );
    assert_eq!(Vec::from_iter(scratch.shares("app.prof.txt").into_keys()), ["hot_b"]);
    assert!(!scratch.out("app.order").exists());
}

#[test]
fn a_build_that_moves_is_known_by_its_busiest_path_and_found_at_any() {
    let (scratch, builds) = (Scratch::new(), Builds::new());
    let mut fed = Fed::start(&scratch, "");
    for (step, (release, samples)) in (1..).zip([("1", 200), ("2", 500)]) {
        let path = scratch.path(release).join("app");
        fed.feed(&life(&builds.install(&path, 1), step, "hot_a", samples));
    }
    assert_eq!(fed.finish(), Some(0));
    assert_eq!(scratch.binary("app")["path"], json!(scratch.path("2/app")));

    fs::remove_file(scratch.path("2/app")).unwrap();
    assert_eq!(Fed::start(&scratch, "--resume --format order").finish(), Some(0));
    assert_eq!(scratch.binary("app")["files"], json!(["app.prof.txt", "app.order"]));
}

#[test]
fn a_long_recording_does_not_pass_for_newer_than_one_made_after_it() {
    let (scratch, builds) = (Scratch::new(), Builds::new());
    let old = builds.install(&scratch.path("app"), 1);
    let long = recording(&scratch, "long", &[life(&old, 1, "hot_a", GOOD), life(&old, 3600, "hot_a", 1)]);
    let ended = std::time::SystemTime::now() - std::time::Duration::from_secs(600);
    fs::File::open(long).unwrap().set_modified(ended).unwrap();
    scratch.expect(0, &format!("{TEXT} long"), &[]);

    fs::create_dir(scratch.path("kept")).unwrap();
    fs::rename(scratch.path("app"), scratch.path("kept/app")).unwrap();
    recording(&scratch, "short", &[life(&builds.install(&scratch.path("app"), 2), 1, "hot_b", GOOD)]);
    let kept = scratch.path("kept");
    scratch.expect(0, &format!("--resume --debug-dir {} {TEXT} short", kept.display()), &[]);
    assert_eq!(scratch.hot("app.prof.txt"), ["hot_b"]);
}

#[test]
fn samples_are_dated_from_the_last_one_that_a_files_header_names() {
    const FEATURE_SAMPLE_TIME: u64 = 21;
    let (scratch, app) = with_app();
    let (pipe, records) = (timer_stream().0, life(&app, 1, "hot_a", GOOD));
    let attr = &pipe[24..pipe.len() - 8];
    // The header, the event's id, its attr, the records, the table of features, and the first and last time.
    let (entry, size) = (attr.len() as u64 + 16, records.len() as u64);
    let mut file = Encoder(b"PERFILE2".to_vec());
    file.words([104, entry, 112, entry, 112 + entry, size, 0, 0, 1 << FEATURE_SAMPLE_TIME, 0, 0, 0, 1]);
    file.padded(attr, 0).words([104, 8]).padded(&records, 0);
    file.words([112 + entry + size + 16, 16, SECOND, 3601 * SECOND]);
    let ended = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_000_000);
    fs::File::open(scratch.write("long", &file.0)).unwrap().set_modified(ended).unwrap();
    scratch.expect(0, &format!("{TEXT} long"), &[]);

    let tally = state::load(&scratch.out("")).unwrap().tally;
    assert_eq!(Vec::from_iter(tally.binaries.values().map(|binary| binary.last_seen / SECOND)), [996_400]);
}

#[test]
fn a_rollback_gets_its_names_back() {
    let (scratch, builds) = (Scratch::new(), Builds::new());
    let mut fed = Fed::start(&scratch, "");
    for (step, (number, function)) in (1..).zip([(1, "hot_a"), (2, "hot_b"), (1, "hot_a")]) {
        fed.feed(&life(&builds.install(&scratch.path("app"), number), 100 * step, function, GOOD));
        fed.roll_at(GOOD * step);
        assert_eq!(scratch.hot("app.prof.txt"), [function]);
    }
}

#[test]
fn a_binary_that_is_overwritten_in_place_is_not_read_as_the_build_that_ran() {
    let (scratch, app) = with_app();
    let mut fed = Fed::start(&scratch, "");
    fed.feed(&life(&app, 1, "hot_a", 50));
    fed.roll_at(50);
    fs::write(scratch.path("app"), Builds::new().bytes(2)).unwrap();
    fed.feed(&life(&app, 2, "hot_a", 500));
    assert_eq!(fed.finish(), Some(1));
    assert!(!scratch.out("app.prof.txt").exists());
    assert_eq!(build_in(&scratch.summary(), 1)["samples"], 550);
}

#[test]
fn millions_of_addresses_shed_their_coldest_and_stay_in_bounded_memory() {
    let (scratch, mut app) = with_app();
    let mut fed = Fed::start(&scratch, "--counts-only --keep 1");
    app.mmap.length = 1 << 30;
    fed.feed(&life(&app, 1, "hot_a", GOOD));
    fed.feed(&Encoder::default().mmap(task(6_000_000, 2 * SECOND), &app.mmap).0);
    for round in 1..=120 {
        let mut records = Encoder::default();
        for at in round * 10_000..(round + 1) * 10_000 {
            let ip = RuntimeAddress(app.mmap.start + (1 << 20) + at);
            add_samples(&mut records, task(6_000_000, 2 * SECOND + at), ip, 1);
        }
        fed.feed(&records.round().0);
        if round % 40 == 0 {
            fed.roll_at(GOOD + round * 10_000);
        }
    }
    let peak = own(&fed).status().unwrap().vmhwm.unwrap() >> 10;
    println!("{peak} MiB at the peak");
    assert_eq!(fed.finish(), Some(0));
    let tally = state::load(&scratch.path("out")).unwrap().tally;
    let kept = tally.binaries.values().map(|binary| binary.entries() as u64).sum::<u64>();
    assert!(kept <= 450_000 && peak < 100);
    assert_eq!((kept + tally.shed.entries, tally.shed.counts), (1_200_001, tally.shed.entries));
    assert_eq!(stored_percent(&scratch, &app, "hot_a"), 1.0);
}

fn own(fed: &Fed) -> procfs::process::Process {
    procfs::process::Process::new(fed.process.0.id() as i32).unwrap()
}

/// Deploys `count` builds with a roll after each `per_roll`, and checks that no more is held than the bounds allow.
fn deploy_many(
    (count, per_roll): (u32, u32),
    path_of: impl Fn(u32) -> String,
    most_builds: usize,
) -> Scratch {
    let (scratch, builds) = (Scratch::new(), Builds::new());
    let mut fed = Fed::start(&scratch, "--keep 2");
    let mut samples = 0;
    for number in 1..=count {
        let new = if number % 4 == 0 || per_roll == 1 { THIN } else { 5 };
        fed.feed(&life(
            &builds.install(&scratch.path(&path_of(number)), number),
            number.into(),
            "hot_a",
            new,
        ));
        samples += new;
        if number % per_roll == 0 {
            fed.roll_at(samples);
        }
    }
    fed.roll_again();
    let summary = scratch.summary();
    let binaries = summary["binaries"].as_array().unwrap();
    let counted: u64 = binaries.iter().map(|binary| binary["samples"].as_u64().unwrap()).sum();
    assert_eq!(counted + summary["dropped"]["retired"].as_u64().unwrap(), samples);
    assert_eq!(
        (binaries.len(), summary["shed"]["builds"].as_u64()),
        (most_builds, Some(u64::from(count) - most_builds as u64))
    );
    assert_eq!(build_in(&summary, count)["files"].as_array().unwrap().len(), 1);
    let process = own(&fed);
    let (descriptors, peak) = (process.fd_count().unwrap(), process.status().unwrap().vmhwm.unwrap() >> 10);
    println!("{count} builds: {descriptors} descriptors, {peak} MiB at the peak");
    assert!(descriptors < 20 && peak < 100);
    assert_eq!(fed.finish(), Some(0));
    scratch
}

#[test]
fn a_hundred_redeploys_leave_the_last_few_builds() {
    deploy_many((100, 1), |_| "app".into(), 3);
}

#[test]
fn thousands_of_binaries_leave_bounded_totals_descriptors_and_files() {
    let scratch = deploy_many((3000, 300), |number| format!("bin/tool{number}"), 256 + 512);
    let names = scratch.path("out").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().starts_with("tool")).count(), 256);
}

#[test]
fn the_quota_drops_the_oldest_rolls() {
    let (scratch, _) = with_app();
    let used = || {
        BTreeSet::from_iter(files_below(&scratch.out("history")).into_values())
            .iter()
            .map(|file| file.1)
            .sum::<u64>()
    };
    scratch.expect(0, &format!("{TEXT} a"), &[]);
    let quota = used() * 7 / 2;
    for _ in 1..8 {
        scratch.expect(0, &format!("--resume --quota {quota} {TEXT} a"), &[]);
    }
    assert!(used() <= quota);
    assert!((2..8).contains(&rolls(&scratch).len()) && history(&scratch).ends_with(&[3500, 4000]));
    scratch.expect(0, &format!("--resume --quota 10 {TEXT} a"), &[]);
    assert_eq!(history(&scratch), [4500]);
    assert!(scratch.summary()["warnings"][0].as_str().unwrap().contains("--quota"));
}

#[test]
fn a_roll_that_cannot_be_written_fails_whole_and_the_next_recovers() {
    let (scratch, app) = with_app();
    let mut fed = Fed::start(&scratch, "");
    fed.feed(&life(&app, 1, "hot_a", 200));
    fed.roll_at(200);
    let (before, pid) = (lasting_files(&scratch), fed.process.pid());
    let limit = |size: &str| run(Command::new("prlimit").args(["--pid", &pid, &format!("--fsize={size}:")]));
    // The profile, the summary and the metrics fit, and the counts of so many addresses do not.
    limit("20000");
    let mut wide = Encoder(life(&app, 2, "hot_b", 800));
    let task = task(6_000_000, 3 * SECOND);
    wide.mmap(task, &app.mmap);
    (0..2000).for_each(|at| add_samples(&mut wide, task, RuntimeAddress(app.mmap.start + at), 1));
    fed.feed(&wide.0);
    let summary = fed.roll_at(3000);
    assert!(summary["error"].as_str().unwrap().contains("cannot write"));
    assert_eq!(
        (&summary["binaries"][0]["files"], &summary["counts_stored"]),
        (&json!(["app.prof.txt"]), &json!(false))
    );
    assert_eq!(lasting_files(&scratch), before);

    limit("unlimited");
    scratch.roll_until(&fed.process, Signal::SIGUSR1, |summary| summary["error"].is_null());
    assert_eq!(
        (scratch.hot("app.prof.txt"), stored(&scratch.path("out"))),
        (vec!["hot_a".into(), "hot_b".into()], 3000)
    );
}

#[test]
fn a_full_disk_keeps_the_last_good_files_and_the_counts() {
    if !is_root() {
        return;
    }
    let (scratch, app) = with_app();
    // The small disk is in a mount namespace that ends with the recorder, and is reached through its root.
    fs::create_dir(scratch.path("disk")).unwrap();
    let script = r#"mount -t tmpfs -o size=256k small disk && exec "$0" --stdin --format llvm-text -o disk"#;
    let mut command = Command::new("unshare");
    command.current_dir(&scratch.0).args(["--mount", "sh", "-c", script, support::AFDO_LIVE]);
    let mut fed = Fed::of(&scratch, &mut command);
    let disk = format!("/proc/{}/root{}", fed.process.pid(), scratch.path("disk").display());
    std::os::unix::fs::symlink(disk, scratch.path("out")).unwrap();
    fed.feed(&life(&app, 1, "hot_a", 200));
    fed.roll_at(200);
    let before = lasting_files(&scratch);

    // A roll that is still in flight frees a little when it ends.
    let mut filler = fs::File::create(scratch.out("filler")).unwrap();
    for _ in 0..2 {
        assert!(filler.write_all(&[1; 1 << 20]).is_err());
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    fed.feed(&life(&app, 2, "hot_b", GOOD));
    for _ in 0..10 {
        fed.process.signal(Signal::SIGUSR1);
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    assert_eq!(lasting_files(&scratch), before);
    assert_eq!(scratch.binary("app")["files"], json!(["app.prof.txt"]));

    filler.set_len(0).unwrap();
    fed.roll_at(200 + GOOD);
    assert_eq!(
        (scratch.hot("app.prof.txt"), stored(&scratch.path("out"))),
        (vec!["hot_b".into()], 200 + GOOD)
    );
    assert!(fed.metric("failed_rolls_total") >= 1.0);
}

#[test]
fn a_folder_that_is_removed_is_written_again() {
    let (scratch, app) = with_app();
    let mut fed = Fed::start(&scratch, "");
    fed.feed(&life(&app, 1, "hot_a", 200));
    fed.roll_at(200);
    fs::rename(scratch.path("out"), scratch.path("gone")).unwrap();
    scratch.roll_until(&fed.process, Signal::SIGUSR1, |summary| summary["error"].is_null());
    assert_eq!((scratch.hot("app.prof.txt"), history(&scratch)), (vec!["hot_a".into()], vec![200]));
}

#[test]
fn prometheus_own_parser_reads_the_metrics_with_any_name() {
    let scratch = Scratch::new();
    let name = "a\"} 1\nup{x=\"\\";
    let app = Builds::new().install(&scratch.path(name), 1);
    recording(&scratch, "data", &[life(&app, 1, "hot_a", GOOD)]);
    scratch.expect(0, "--input data", &[]);
    let script = "import sys, json; from prometheus_client.parser import text_fd_to_metric_families as parse; \
                  print(json.dumps([sample[:3] for family in parse(open(sys.argv[1])) for sample in family.samples]))";
    let parsed = run(Command::new("/usr/bin/python3").args(["-c", script]).arg(scratch.out("metrics.prom")));
    let samples: Vec<(String, Value, f64)> = serde_json::from_str(&parsed).unwrap();
    let find =
        |name: &str| samples.iter().find(|sample| sample.0 == format!("afdo_live_{name}")).expect(name);
    assert!(samples.iter().all(|sample| sample.0.starts_with("afdo_live_")));
    assert_eq!(
        [find("samples_total").2, find("lost_records_total").2, find("mapped_ratio").2],
        [GOOD as f64, 0.0, 1.0]
    );
    let (_, labels, value) = find("profile_verdict");
    assert_eq!(
        (&labels["path"], &labels["verdict"], *value),
        (&json!(scratch.path(name)), &json!("good"), 1.0)
    );
    assert!(
        find("profile_age_seconds").2 < 90.0
            && find("resident_memory_bytes").2 > 1e6
            && find("cpu_seconds_total").2 < 90.0
    );
}
