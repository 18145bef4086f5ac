//! Trait methods, generics and closures. The legacy names of trait methods have dots in them.

use std::hint::black_box;

trait Step {
    fn step(&self, value: u64) -> u64;
}

struct Collatz;
struct Digits(u64);

impl Step for Collatz {
    fn step(&self, mut value: u64) -> u64 {
        for _ in 0..black_box(12) {
            value = if value % 2 == 0 { black_box(value / 2) } else { value.wrapping_mul(3) + 1 };
        }
        value
    }
}

impl Step for Digits {
    fn step(&self, mut value: u64) -> u64 {
        let mut sum = 0;
        while value > 0 {
            sum += value % self.0;
            value /= self.0;
        }
        sum
    }
}

#[inline(never)]
fn total<T: Copy + Into<u64>>(values: &[T], step: &dyn Step) -> u64 {
    values.iter().map(|&value| value.into()).filter(|value| value % 5 != 0).map(|value| step.step(value)).sum()
}

/// The first argument is the number of turns, in thousands.
fn main() {
    let turns: u32 = std::env::args().nth(1).unwrap().parse().unwrap();
    for turn in 0..turns * 1000 {
        let small = [turn as u16, 7, (turn >> 3) as u16];
        black_box(total(black_box(&small), black_box(&Collatz)));
        black_box(total(black_box(&[turn, turn / 3]), black_box(&Digits(10))));
    }
}
