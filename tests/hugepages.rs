//! Text that is moved onto huge pages keeps its samples. `scripts/bench-hugepages` runs every combination.

mod support;

use std::path::PathBuf;
use std::process::{Command, Stdio};

use afdo_live::perf::record::{FileDescription, Mmap};
use support::recorder::{Scratch, Stepped};
use support::stream::{Loaded, add_samples, task, timer_stream};
use support::{CLANG, Running, program, wait_for};

const LAYOUTS: [&str; 5] = [
    "-fuse-ld=bfd -pie",
    "-fuse-ld=bfd -no-pie",
    "-fuse-ld=lld-22 -pie",
    "-fuse-ld=lld-22 -no-pie",
    "-fuse-ld=bfd -pie -Wl,-z,max-page-size=0x200000,-z,separate-code",
];

fn hugetext(layout: &str) -> PathBuf {
    program("hugetext", CLANG, &[&["-g"], &layout.split(' ').collect::<Vec<_>>()[..]].concat())
}

/// Every method with every range, and the layouts in turn. Two calls with different `shift`s share no case.
fn cases(shift: usize) -> impl Iterator<Item = (PathBuf, [&'static str; 2], bool)> {
    let methods = ["mremap", "mremap-rw", "fixed", "fixed-rwx", "memfd"].into_iter();
    let all = methods.flat_map(|method| ["partial", "whole"].map(|range| [method, range])).enumerate();
    all.map(move |(n, words)| {
        (hugetext(LAYOUTS[(n + 2 * shift) % 5]), words, (n / 2 + shift).is_multiple_of(2))
    })
}

#[track_caller]
fn assert_thirds(scratch: &Scratch, case: impl std::fmt::Debug) {
    let shares = scratch.shares("hugetext.prof.txt");
    let is_third = |name: &str| shares.get(name).is_some_and(|share| (0.24..0.43).contains(share));
    assert!(["hot_head", "hot_mid", "hot_tail"].into_iter().all(is_third), "{case:?}: {shares:?}");
    let summary = scratch.summary();
    assert!(
        scratch.binary("hugetext")["samples"].as_f64() > summary["samples"].as_f64().map(|all| 0.9 * all),
        "{case:?}: {summary:#}"
    );
}

/// Runs a case, with `attach` called before or after the move. It gives what must end with the program.
fn each_case_gets_its_thirds(shift: usize, attach: impl Fn(&Scratch, &Running) -> Vec<Running>) {
    for (binary, words, before) in cases(shift) {
        let scratch = Scratch::new();
        let mut target = Stepped::start(Command::new(&binary).args(words).args(["0.4", "wait"]));
        let early = before.then(|| attach(&scratch, &target.0));
        target.resume();
        assert!(target.line().starts_with("ready 0 "));
        let mut recorders = early.unwrap_or_else(|| attach(&scratch, &target.0));
        target.resume();
        assert_eq!(target.0.exit_code(), Some(0));
        assert_eq!(recorders[0].exit_code(), Some(0), "{words:?}: {:#}", scratch.summary());
        assert_thirds(&scratch, (binary, words, before));
    }
}

#[test]
fn attached_live() {
    for shift in [0, 1] {
        each_case_gets_its_thirds(shift, |scratch, target| {
            vec![scratch.attach(target, "-F 4000 --format llvm-text").0]
        });
    }
}

#[test]
fn through_perfs_stream() {
    for shift in [2, 3] {
        each_case_gets_its_thirds(shift, |scratch, target| {
            let mut perf = Command::new("perf");
            perf.args(["record", "-q", "-e", "cpu-clock:u", "-F", "4000", "-o", "-", "-p", &target.pid()]);
            let mut perf = Running::start(perf.stdout(Stdio::piped()));
            let reader = Running::start(
                scratch
                    .command("-q --stdin --format llvm-text --interval 20ms")
                    .stdin(perf.0.stdout.take().unwrap())
                    .stderr(Stdio::null()),
            );
            wait_for("perf to attach", || {
                scratch.try_summary().filter(|summary| summary["records"]["mmap"] != 0)
            });
            vec![reader, perf]
        });
    }
}

#[test]
fn samples_wait_for_the_mapping_that_settles_them_among_other_processes() {
    let scratch = Scratch::new();
    let app = Loaded::new(&hugetext(LAYOUTS[0]), 0x5555_0000_0000);
    let piece =
        |offset: u64, length| Mmap { start: app.mmap.start + offset, length, offset, ..app.mmap.clone() };
    let moved = Mmap {
        offset: 0,
        file: FileDescription { path: "//anon".into(), ..Default::default() },
        ..piece(0x20_0000, 0x40_0000)
    };
    let mut stream = timer_stream();
    stream.mmap(task(7, 1), &moved).mmap(task(8, 2), &moved).mmap(task(9, 3), &moved);
    for pid in [7, 8, 9] {
        add_samples(&mut stream, task(pid, 100), app.at("hot_mid"), 200);
    }
    // Nothing ever shows that the third process's memory is a file's.
    stream
        .round()
        .round()
        .mmap(task(8, 1000), &piece(0x60_0000, 0x10_0000))
        .mmap(task(7, 1001), &piece(0x1000, 0x1f_f000));
    scratch.write("data", &stream.0);
    scratch.expect(0, "--input data --format llvm-text", &[]);
    assert_eq!(
        [&scratch.binary("hugetext")["hugepage_samples"], &scratch.summary()["dropped"]["jit"]],
        [400, 200]
    );
    assert_eq!(scratch.hot("hugetext.prof.txt"), ["hot_mid"]);
}
