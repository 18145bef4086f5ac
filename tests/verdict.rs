//! Verdicts against counts whose truth is known. `scripts/calibrate-verdict` does the same with real programs.

mod support;

use std::process::Command;

use afdo_live::address::FileOffset;
use afdo_live::counts::{Counts, Method, Run, Weight};
use afdo_live::verdict::{Verdict, assess};
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};
use support::{CLANG, PROBE_FLAGS, run};

/// The shares of `blocks` blocks, which fall with rank as a program's do.
fn shares(blocks: u32) -> Vec<f64> {
    let total: f64 = (1..=blocks).map(|rank| 1.0 / f64::from(rank)).sum();
    (1..=blocks).map(|rank| 1.0 / f64::from(rank) / total).collect()
}

/// Draws samples from `shares`. Unless they are `timed`, all fall in one half.
fn draw(shares: &[f64], samples: u64, seed: u8, timed: bool) -> Counts {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
    let ends: Vec<_> = shares.iter().scan(0.0, |end, share| Some((*end += share, *end).1)).collect();
    let mut counts = Counts { samples, ..Counts::default() };
    for _ in 0..samples {
        let (at, half): (f64, bool) = (random.random(), random.random());
        let weight = Weight::of_sample(1000.0, timed && half);
        counts.weight += weight;
        *counts.hits.entry(FileOffset(64 * ends.partition_point(|&end| end < at) as u32)).or_default() +=
            weight;
    }
    counts
}

fn true_percent(counts: &Counts, shares: &[f64]) -> f64 {
    let overlap = |(at, weight): (&FileOffset, &Weight)| {
        shares[at.0 as usize / 64].min(weight.total() / counts.weight.total())
    };
    100.0 * counts.hits.iter().map(overlap).sum::<f64>()
}

fn verdict(blocks: u32, samples: u64) -> Verdict {
    assess(&draw(&shares(blocks), samples, 1, true), Method::Samples).verdict
}

#[test]
fn under_a_hundred_samples_is_unusable_however_well_they_agree() {
    assert_eq!(
        [0, 99, 100].map(|samples| verdict(1, samples)),
        [Verdict::Unusable, Verdict::Unusable, Verdict::Thin]
    );
}

#[test]
fn a_small_program_settles_long_before_a_large_one() {
    assert_eq!([verdict(2, 1000), verdict(5000, 5000)], [Verdict::Good, Verdict::Thin]);
    assert_eq!([verdict(100, 2000), verdict(100, 5000)], [Verdict::Thin, Verdict::Good]);
    assert_eq!(verdict(5000, 100_000), Verdict::Good);
}

#[test]
fn samples_that_hardly_repeat_are_not_called_half_settled() {
    let shares = vec![1e-5; 100_000];
    let counts = draw(&shares, 300, 1, true);
    let settled = assess(&counts, Method::Samples).settled_percent;
    assert!((settled - true_percent(&counts, &shares)).abs() < 5.0, "{settled}");
}

#[test]
fn recording_for_as_long_as_advised_is_about_enough() {
    for (blocks, samples) in [(2, 100), (300, 400), (2000, 2000), (5000, 5000)] {
        let advice = assess(&draw(&shares(blocks), samples, 2, true), Method::Samples).advice.concat();
        let times: u64 = advice.split("about ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        let settled = |samples| true_percent(&draw(&shares(blocks), samples, 3, true), &shares(blocks));
        assert!(settled(times * samples) > 88.0, "{advice}");
        assert!(blocks == 2 || settled(times * samples / 4) < 90.0, "{advice}");
        assert!(advice.contains("--trace"));
    }
}

#[test]
fn branches_are_judged_by_their_ranges_not_by_where_samples_fell() {
    let mut counts = draw(&shares(5000), 1000, 1, true);
    let run = Run { from: FileOffset(90), to: FileOffset(10), end: FileOffset(90) };
    assert_eq!(assess(&counts, Method::Branches).verdict, Verdict::Thin);
    counts.runs.insert(run, counts.weight.scaled(32.0));
    assert_eq!(assess(&counts, Method::Branches).verdict, Verdict::Good);
    counts.runs.insert(Run { to: FileOffset(640), end: FileOffset(720), ..run }, Weight([3e7, 0.0]));
    let assessment = assess(&counts, Method::Traces);
    assert!(assessment.verdict == Verdict::Thin && !assessment.advice[0].contains("--trace"));
}

#[test]
fn a_build_with_probes_is_not_advised_to_add_discriminators() {
    let work = tempfile::tempdir().unwrap();
    let source = "int main(void) { for (volatile int i = 0; i < 1000000000; i++) {} }";
    std::fs::write(work.path().join("spin.c"), source).unwrap();
    run(Command::new(CLANG).args(PROBE_FLAGS).args(["-O2", "spin.c", "-o", "spin"]).current_dir(&work));
    let said = run(Command::new(env!("CARGO_BIN_EXE_afdo-live"))
        .args(["--no-trace", "--", "./spin"])
        .current_dir(&work));
    assert!(said.contains("spin.prof") && !said.contains("discriminators"), "{said}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_settled_share_is_near_the_true_one(blocks in 50..2000u32, each in 4..30u64, seed: u8, timed: bool) {
        let counts = draw(&shares(blocks), u64::from(blocks.max(300)) * each, seed, timed);
        let settled = assess(&counts, Method::Samples).settled_percent;
        prop_assert!((settled - true_percent(&counts, &shares(blocks))).abs() < 3.5);
    }

    #[test]
    fn fading_changes_no_verdict(blocks in 1..500u32, samples in 100..3000u64, seed: u8) {
        let (counts, mut faded) = (draw(&shares(blocks), samples, seed, true), Counts::default());
        faded.add(&counts, 0.125);
        prop_assert_eq!(assess(&counts, Method::Samples), assess(&faded, Method::Samples));
    }
}
