//! Several events, each with a profile of its own.

mod support;

use afdo_live::perf::encode::{Encoder, Task};
use afdo_live::source::machine::Machine;
use serde_json::json;
use support::recorder::{Scratch, busy};
use support::stream::{CPU_CLOCK, Loaded, PERIOD, add_samples, task};

/// A recording in which the event with id N + 1 has `samples` in `function`.
fn recording(events: &[((u32, u64), &str, u64)], names: &[&str]) -> Encoder {
    const EVENT_UPDATE: u32 = 78;
    let (loaded, mut stream) = (Loaded::new(&busy(&[]), 0x10_0000), Encoder::pipe());
    for (id, &(event, ..)) in (1..).zip(events) {
        stream.event(id, event, PERIOD, false);
    }
    for (id, name) in (1..).zip(names) {
        stream.record(EVENT_UPDATE, 0, |out| out.words([2, id]).padded(name.as_bytes(), 1));
    }
    stream.mmap(task(7, 1), &loaded.mmap);
    for (id, &(_, function, samples)) in (1..).zip(events) {
        add_samples(&mut stream, Task { id, ..task(7, 10) }, loaded.at(function), samples);
    }
    stream
}

#[test]
fn each_event_has_its_own_counts_and_the_plain_name_follows_executions() {
    let scratch = Scratch::new();
    scratch.write("data", &recording(&[((0, 5), "hot_a", 900), (CPU_CLOCK, "hot_b", 300)], &[]).0);
    scratch.expect(0, "--format llvm-text,gcc --input data", &[]);
    let events =
        json!([{"name": "branch-misses:u", "samples": 900}, {"name": "cpu-clock:u", "samples": 300}]);
    assert_eq!(scratch.summary()["events"], events);
    let hot = ["busy.prof.txt.branch-misses", "busy.prof.txt.cpu-clock", "busy.prof.txt"]
        .map(|file| scratch.hot(file));
    assert_eq!(hot, [["hot_a"], ["hot_b"], ["hot_b"]]);
    assert!(scratch.out("busy.afdo.branch-misses").exists());
    let misses = std::fs::read_to_string(scratch.out("busy.prof.txt.branch-misses")).unwrap();
    assert!(misses.lines().skip(1).all(|line| line.ends_with(": 900")), "{misses}");

    scratch.expect(0, "--format llvm-text -e branch-misses --input data", &[]);
    assert_eq!(scratch.hot("busy.prof.txt"), ["hot_a"]);
    assert!(scratch.expect(1, "-e cycles --input data", &[]).contains("It has branch-misses:u, cpu-clock:u"));
}

#[test]
fn twins_on_hybrid_cores_add_up() {
    let scratch = Scratch::new();
    let twins = [((0, 4 << 32), "hot_a", 70), ((0, 10 << 32), "hot_b", 70)];
    scratch.write("data", &recording(&twins, &["cpu_core/cycles/u", "cpu_atom/cycles/u"]).0);
    scratch.expect(0, "--format llvm-text --input data", &[]);
    assert_eq!(scratch.binary("busy")["files"], json!(["busy.prof.txt"]));
    assert_eq!(scratch.hot("busy.prof.txt"), ["hot_a", "hot_b"]);
}

#[test]
fn a_sparse_first_event_and_a_name_with_slashes_do_no_harm() {
    let scratch = Scratch::new();
    let events = [((4, 1), "hot_a", 3), ((4, 2), "hot_b", 200), ((4, 3), "hot_a", 150)];
    scratch.write("data", &recording(&events, &["sparse", "cpu/event=2/../../../x", "other"]).0);
    scratch.expect(0, "--format llvm-text --input data", &[]);
    let files = json!(["busy.prof.txt", "busy.prof.txt.cpu_event_2_.._.._.._x", "busy.prof.txt.other"]);
    assert_eq!(scratch.binary("busy")["files"], files);
    assert_eq!(scratch.hot("busy.prof.txt"), ["hot_b"]);
}

#[test]
fn several_events_are_recorded_live_each_at_its_own_rate() {
    let scratch = Scratch::new();
    let options = "--no-trace --format llvm-text -F 1000 -e cpu-clock:u -e task-clock/freq=3000/ --";
    scratch.expect(0, options, &[&busy(&[]), &"a"]);
    let samples = |index: usize| scratch.summary()["events"][index]["samples"].as_f64().unwrap();
    assert!((2.4..3.6).contains(&(samples(1) / samples(0))), "{:#}", scratch.summary());
    for file in ["busy.prof.txt", "busy.prof.txt.cpu-clock", "busy.prof.txt.task-clock"] {
        assert_eq!(scratch.hot(file), ["hot_a"]);
    }
}

#[test]
fn the_default_follows_the_machine_and_a_named_hardware_event_fails_with_the_real_cause() {
    let scratch = Scratch::new();
    let said = scratch.expect(0, "--no-trace --", &[&busy(&[]), &"a"]);
    if Machine::read().core_pmus().next().is_none() {
        assert!(said.contains("recording cpu-clock:u") && said.contains("estimated"), "{said}");
        assert!(scratch.expect(1, "-e cycles -- true", &[]).contains("no PMU"));
    }
    assert!(scratch.expect(1, "-e cpu-clock -b -- true", &[]).contains("no branch records"));
    assert!(scratch.expect(2, "-e cycels -- true", &[]).contains("no event or PMU called `cycels`"));
}

#[test]
fn two_spellings_of_an_event_add_up_across_recordings() {
    let scratch = Scratch::new();
    scratch.write("one", &recording(&[(CPU_CLOCK, "hot_a", 60)], &["cpu-clock"]).0);
    scratch.write("two", &recording(&[(CPU_CLOCK, "hot_b", 60)], &["cpu-clock:u"]).0);
    scratch.expect(0, "--format llvm-text --input one --input two", &[]);
    assert_eq!(scratch.hot("busy.prof.txt"), ["hot_a", "hot_b"]);
}

#[test]
fn misses_never_take_the_plain_name_from_a_sparse_timer() {
    let scratch = Scratch::new();
    scratch.write("data", &recording(&[(CPU_CLOCK, "hot_b", 5), ((0, 5), "hot_a", 900)], &[]).0);
    scratch.expect(0, "--input data", &[]);
    assert_eq!(scratch.binary("busy")["files"], json!(["busy.afdo.branch-misses"]));
}

#[test]
fn a_software_events_period_is_kept() {
    let scratch = Scratch::new();
    scratch.expect(1, "-e page-faults -c 40 --", &[&busy(&[]), &"idle", &"200"]);
    assert!((1..30).contains(&scratch.summary()["samples"].as_u64().unwrap()), "{:#}", scratch.summary());
}
