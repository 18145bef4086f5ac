//! GCC derives the true odds of a branch from the profile, where the optimised code hides them.
//!
//! `scripts/test-gcc-versions` runs these tests against GCC 11 to 16.

mod support;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use support::recorded::{Build, Recorded};

/// By function, how often GCC thinks that the first test holds, in percent.
fn odds(program: &str, build: &Build, profile: &Path) -> BTreeMap<String, f64> {
    let mut command = Command::new(&build.compiler);
    command.args(["-O2", "-S", "-o/dev/null", "-fdump-ipa-afdo=stdout"]);
    command.arg(format!("-fauto-profile={}", profile.display()));
    let dump = support::run(command.arg(support::project(&format!("tests/programs/{program}.c"))));
    let functions = dump.split("\n}\n").filter_map(|text| {
        let (head, body) = text.split_once("\n{\n")?;
        let name = head.lines().last()?.split(" (").next()?.rsplit(' ').next()?;
        let percent = body.split_once("  if (")?.1.split_once("; [")?.1.split_once('%')?.0;
        Some((name.to_owned(), percent.parse().ok()?))
    });
    functions.collect()
}

#[test]
fn gcc_gets_the_odds_of_branches_that_optimisation_blurred() {
    let build = Build::gcc("odds", &[]);
    let odds = odds("odds", &build, &build.record().convert(&[], "afdo"));
    let mut expected = vec![("unused_arm", 0.0), ("shared_return", 6.25), ("hoisted", 25.0)];
    // Earlier releases cannot tell a `goto` from the test on its line.
    expected.extend((build.release() >= 13).then_some(("bare_goto", 25.0)));
    for (function, percent) in expected {
        assert!((odds[function] - percent).abs() < 5.0, "{function} should have {percent}%: {odds:?}");
    }
}

#[test]
fn gcc_keeps_the_turns_of_a_loop_that_opens_a_function() {
    let build = Build::gcc("opening", &[]);
    let odds = odds("opening", &build, &build.record().convert(&[], "afdo"));
    for function in ["recursive", "two_loops"] {
        assert!((odds[function] - 100.0 * 20.0 / 21.0).abs() < 3.0, "{function}: {odds:?}");
    }
}

#[test]
fn gcc_does_not_guess_where_plain_samples_saw_nothing() {
    let build = Build::gcc("odds", &[]);
    let scratch = Recorded::empty(&build.binary());
    support::run(&mut (*scratch).command("--no-trace -F 5000 --binary app -- ./app 1000"));
    let odds = odds("odds", &build, &scratch.out("app.afdo"));
    assert!(odds["unused_arm"] < 10.0, "{odds:?}");
}
