//! The distribution of a profile's counts, from which LLVM and GCC 16 decide what is hot.

use std::collections::BTreeMap;

use super::model::{Body, Function, Profile};

/// Shares of the total count, in millionths. GCC needs exactly these sixteen.
const SHARES: [u32; 16] = [
    10_000, 100_000, 200_000, 300_000, 400_000, 500_000, 600_000, 700_000, 800_000, 900_000, 950_000,
    990_000, 999_000, 999_900, 999_990, 999_999,
];

/// The largest counts that together make up a share of the total.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cutoff {
    /// The share, in millionths.
    pub share: u32,
    /// The smallest of those counts.
    pub least: u64,
    /// How many they are.
    pub counts: u64,
}

/// Figures over the counts of all locations, inlined ones included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// In the order that both formats store them: the sum of the counts, the largest count, the largest
    /// head count, the number of counts, and the number of functions.
    pub figures: [u64; 5],
    /// By rising share.
    pub cutoffs: [Cutoff; 16],
}

impl Summary {
    /// Summarises `profile`. Contexts of one function are added up first, as LLVM does, since
    /// splitting a function by caller must not lower the threshold of heat.
    pub fn of(profile: &Profile) -> Self {
        if !profile.context_sensitive {
            return Self::of_functions(profile.functions.values());
        }
        let mut merged = BTreeMap::<&str, Function>::new();
        for (context, function) in &profile.functions {
            let sum = merged.entry(context.name()).or_default();
            sum.head = sum.head.saturating_add(function.head);
            sum.body.add(&function.body);
        }
        Self::of_functions(merged.values())
    }

    fn of_functions<'a>(functions: impl ExactSizeIterator<Item = &'a Function>) -> Self {
        let number = functions.len() as u64;
        let (mut counts, mut largest_head) = (Vec::new(), 0);
        for function in functions {
            largest_head = function.head.max(largest_head);
            collect(&function.body, &mut counts);
        }
        counts.sort_unstable_by(|a, b| b.cmp(a));
        let total = counts.iter().fold(0u64, |sum, &count| sum.saturating_add(count));
        let mut equal_counts = counts.chunk_by(|a, b| a == b);
        let (mut sum, mut least, mut taken) = (0u128, 0, 0);
        let cutoffs = SHARES.map(|share| {
            while sum < u128::from(total) * u128::from(share) / 1_000_000
                && let Some(equal) = equal_counts.next()
            {
                least = equal[0];
                taken += equal.len() as u64;
                sum += u128::from(least) * equal.len() as u128;
            }
            Cutoff { share, least, counts: taken }
        });
        let largest = counts.first().copied().unwrap_or(0);
        Self { figures: [total, largest, largest_head, counts.len() as u64, number], cutoffs }
    }
}

fn collect(body: &Body, counts: &mut Vec<u64>) {
    counts.extend(body.lines.values().map(|line| line.count));
    for callee in body.inlined.values().filter(|callee| callee.attributes & Body::COPIED_TO_BASE == 0) {
        collect(callee, counts);
    }
}
