//! The running totals behind [`Statistics`], shared by the tracer's threads.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::trace::{End, Refusal, Statistics};

#[derive(Default)]
struct Totals {
    statistics: Statistics,
    /// Pauses by their microseconds, cut to six significant bits, which leaves under 2,000 keys.
    pauses: BTreeMap<u64, u64>,
    lost: Duration,
    run: Duration,
}

#[derive(Clone, Default)]
pub(super) struct Ledger(Arc<Mutex<Totals>>);

impl Ledger {
    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a pause, and the time that its thread has `lost` and `run` since the one before.
    pub fn pause(&self, length: Duration, lost: Duration, run: Duration) {
        let micros = length.as_micros() as u64;
        let coarse_bits = micros.max(32).ilog2() - 5;
        let mut totals = self.totals();
        *totals.pauses.entry(micros >> coarse_bits << coarse_bits).or_default() += 1;
        totals.statistics.pauses += 1;
        totals.lost += lost;
        totals.run += run;
    }

    /// Counts a trace, unless it has no branches, and how it ended.
    pub fn trace(&self, branches: usize, early_end: Option<End>) {
        let statistics = &mut self.totals().statistics;
        statistics.traces += u64::from(branches > 0);
        statistics.branches += branches as u64;
        early_end.into_iter().for_each(|end| *statistics.early_ends.entry(end).or_default() += 1);
    }

    pub fn refuse(&self, refusal: Refusal) {
        *self.totals().statistics.left_to_samples.entry(refusal).or_default() += 1;
    }

    pub fn statistics(&self) -> Statistics {
        let totals = self.totals();
        let percentile = |percent: u64| {
            let mut seen = 0;
            let reached = totals.pauses.iter().find(|(_, count)| {
                seen += **count;
                seen * 100 >= totals.statistics.pauses * percent
            });
            reached.map_or(0, |(micros, _)| *micros)
        };
        let share = totals.lost.div_duration_f64(totals.run.max(Duration::from_nanos(1)));
        Statistics {
            median_pause_us: percentile(50),
            p99_pause_us: percentile(99),
            cost_percent: (share * 10_000.0).round() / 100.0,
            ..totals.statistics.clone()
        }
    }
}
