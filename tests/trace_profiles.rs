//! Profiles from software traces, against exact counts and against the budget.
#![cfg(target_arch = "x86_64")]

mod support;

use std::process::Command;
use std::sync::mpsc;

use afdo_live::address::{Pid, Tid};
use afdo_live::trace::{Settings, Tracer};
use support::recorder::{Scratch, Stepped, busy};
use support::{CLANG, CLANG_FLAGS, program, project, run, similarity, wait_for};

#[test]
fn a_launched_command_is_traced_by_default_and_close_to_exact_counts() {
    let (lua, input) = (program("lua", CLANG, CLANG_FLAGS), project("tests/programs/lua/train.lua"));
    let exact = run(Command::new(project("scripts/exact-profile")).args([&lua, &input]));
    let scratch = Scratch::new();
    scratch.expect(0, "-e cpu-clock:u --format llvm-text --", &[&lua, &input, &"5"]);
    assert_eq!(scratch.binary("lua")["method"], "traces");
    let score = similarity(exact.lines().next().unwrap().as_ref(), &scratch.out("lua.prof.txt"));
    assert!(score >= 85.0, "the similarity is {score}%");
}

#[test]
fn work_in_children_that_are_too_brief_to_trace_stays_in_the_profile() {
    // `hot_a` runs for two seconds, and `hot_b` for 3 ms in each child.
    for (children, method, share) in [("100", "traces", 0.05..0.3), ("700", "samples", 0.35..0.7)] {
        let scratch = Scratch::new();
        let mut command = scratch.command("-e cpu-clock:u --format llvm-text --");
        run(command.arg(busy(&[])).args(["a"; 10]).args(["brief", children]));
        assert_eq!(scratch.binary("busy")["method"], method);
        let shares = scratch.shares("busy.prof.txt");
        assert!(share.contains(&shares["hot_b"]), "{shares:?}");
    }
}

#[test]
fn bolt_gets_no_function_without_its_edges() {
    let scratch = Scratch::new();
    let mut command = scratch.command("-e cpu-clock:u --format bolt --");
    run(command.arg(busy(&[])).args(["a"; 10]).args(["brief", "100"]));
    let text = std::fs::read_to_string(scratch.out("busy.bolt")).unwrap();
    let has_edge = |from: Option<&str>, to| {
        let mut edges = text.lines().map(|line| Vec::from_iter(line.split(' ')));
        edges.any(|edge| from.is_none_or(|from| edge[1] == from) && edge[4] == to)
    };
    assert!(has_edge(Some("hot_a"), "hot_a"), "{text}");
    assert_eq!(has_edge(None, "hot_b"), has_edge(Some("hot_b"), "hot_b"), "{text}");
}

#[test]
fn code_between_frequent_readings_of_the_clock_is_traced_evenly() {
    let scratch = Scratch::new();
    scratch.expect(
        0,
        "-e cpu-clock:u --format llvm-text --",
        &[&busy(&[]), &"clocks", &"clocks", &"clocks", &"clocks", &"clocks"],
    );
    assert_eq!(scratch.binary("busy")["method"], "traces");
    let shares = scratch.shares("busy.prof.txt");
    assert!((0.35..0.7).contains(&shares["after_clock"]), "{shares:?}");
}

#[test]
fn weights_follow_cpu_time_whatever_the_budget_and_the_cost_stays_within_it() {
    let weight_per_second = |budget: f64| {
        let Stepped(target) =
            Stepped::start(Command::new(program("watchful", "gcc", &["-g", "-pthread"])).arg("spins"));
        let id = target.0.id();
        let (sender, traces) = mpsc::channel();
        let sink = move |trace: &afdo_live::trace::Trace| {
            let schedstat = procfs::process::Process::new(id as i32).unwrap().schedstat().unwrap();
            let _ = sender.send((trace.weight, schedstat.sum_exec_runtime));
        };
        let mut tracer = Tracer::start(Settings { budget, call_stacks: false }, sink).unwrap();
        wait_for("traces", || {
            tracer.notice(Pid(id), Tid(id));
            (tracer.statistics().traces >= 150).then_some(())
        });
        let cost = tracer.statistics().cost_percent / 100.0;
        assert!(cost < budget * 1.5, "a budget of {budget} cost {cost}");
        drop(tracer);
        let traces: Vec<_> = traces.iter().collect();
        let weight: u64 = traces[1..].iter().map(|trace| trace.0).sum();
        weight as f64 / (traces[traces.len() - 1].1 - traces[0].1) as f64
    };
    let ratio = weight_per_second(0.03) / weight_per_second(0.3);
    assert!((0.7..1.4).contains(&ratio), "the weights differ by a factor of {ratio}");
}
