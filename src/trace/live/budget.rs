//! Reckons what pauses cost their threads, and from that how far apart they must be.

use std::time::Duration;

use nix::time::ClockId;
use nix::unistd::{SysconfVar, sysconf};
use procfs::{Current, LoadAverage};

use crate::trace::ATTACHED_BUDGET;

/// What a thread loses, beyond the pause, to one timer interrupt and to being set going again.
/// Measured in a virtual machine, where both are dearest.
const INTERRUPT_COST: Duration = Duration::from_micros(15);
pub(super) const RESUME_COST: Duration = Duration::from_micros(30);
/// What else it loses to each trace, as to cold caches: the gap between the reckoned and the felt cost.
const AFTERMATH: Duration = Duration::from_micros(130);
/// More than our own work for one pause. The rest was done while no thread was busy.
const GREATEST_WORK: Duration = Duration::from_millis(1);
/// The share of a CPU that the recorder's other threads take, which is the target's loss when none is free.
const RECORDER_COST: f64 = 0.003;

/// The means follow this many pauses. Their first values count as a few, so that the truth soon prevails.
const REMEMBERED_PAUSES: u32 = 32;
const ASSUMED_PAUSES: u32 = 3;
const ASSUMED_COST: Duration = Duration::from_micros(400);
/// A pause this dear says nothing of the next ones, however early it comes.
const STALL: Duration = Duration::from_millis(5);

/// Where fewer pauses than this give a trace, as in a thread that lives in the kernel, up to
/// [`ATTACHED_BUDGET`] of the budget shrinks in proportion. Finding such a thread awake costs it too.
pub(super) const FAIR_YIELD: f64 = 0.5;
const LEAST_SHARE_OF_BUDGET: f64 = 0.25;

pub(super) struct Budget {
    /// The time that a thread may lose, as a share of its CPU time.
    share: f64,
    /// What a thread loses to one pause.
    pub mean_cost: Duration,
    /// The share of pauses at which no CPU was free.
    crowding: f64,
    pauses: u32,
    /// The tracing thread's CPU time at the last pause.
    worked: Duration,
    cpus: i64,
}

impl Budget {
    pub fn new(share: f64) -> Self {
        let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1);
        Self {
            share,
            mean_cost: ASSUMED_COST,
            crowding: 0.0,
            pauses: ASSUMED_PAUSES,
            worked: Duration::ZERO,
            cpus,
        }
    }

    /// Each shift has a new thread, whose clock starts at zero.
    pub fn begin_shift(&mut self) {
        self.worked = Duration::ZERO;
    }

    /// The CPU time between two pauses of a thread, of whose last pauses the share `recent_yield` gave a trace.
    pub fn interval(&self, recent_yield: f64) -> Duration {
        let share = (self.share - RECORDER_COST * self.crowding).max(self.share / 2.0);
        let deserved = (recent_yield / FAIR_YIELD).clamp(LEAST_SHARE_OF_BUDGET, 1.0);
        self.mean_cost.div_f64(share - share.min(ATTACHED_BUDGET) * (1.0 - deserved))
    }

    /// Gives all that a thread lost to a pause of `length`, of which we worked for `served`.
    pub fn charge_pause(&mut self, length: Duration, served: Duration, interrupts: u32) -> Duration {
        let now = ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from);
        let work = now.saturating_sub(std::mem::replace(&mut self.worked, now) + served);
        let is_crowded = LoadAverage::current().is_ok_and(|load| i64::from(load.cur) > self.cpus);
        let displaced = if is_crowded { work.min(GREATEST_WORK) } else { Duration::ZERO };
        let cost = length + INTERRUPT_COST * interrupts + RESUME_COST + AFTERMATH + displaced;
        self.remember(cost, is_crowded);
        cost
    }

    /// Charges for a timer that led to no pause.
    pub fn charge_interrupts(&mut self, interrupts: u32) {
        self.mean_cost += INTERRUPT_COST * interrupts / REMEMBERED_PAUSES;
    }

    fn remember(&mut self, cost: Duration, is_crowded: bool) {
        self.pauses = if cost > STALL { REMEMBERED_PAUSES } else { (self.pauses + 1).min(REMEMBERED_PAUSES) };
        self.mean_cost = (self.mean_cost * (self.pauses - 1) + cost) / self.pauses;
        self.crowding += (f64::from(is_crowded) - self.crowding) / f64::from(self.pauses);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a thread's time that the next pause takes, after `pauses` that each cost a millisecond.
    fn spending(pauses: u32, is_crowded: bool, recent_yield: f64) -> f64 {
        let (mut budget, cost) = (Budget::new(0.01), Duration::from_millis(1));
        (0..pauses).for_each(|_| budget.remember(cost, is_crowded));
        (cost.div_duration_f64(budget.interval(recent_yield)) * 1e4).round() / 1e4
    }

    #[test]
    fn dear_pauses_are_within_a_fifth_of_the_budget_after_eight() {
        assert!(spending(8, false, 1.0) <= 0.012);
    }

    #[test]
    fn a_stall_in_the_first_pause_is_paid_for_once() {
        let (mut budget, stall) = (Budget::new(0.01), Duration::from_millis(100));
        let costs = std::iter::once(stall).chain([ASSUMED_COST; 300]);
        let paid = costs.map(|cost| {
            budget.remember(cost, false);
            budget.mean_cost.saturating_sub(ASSUMED_COST)
        });
        let paid = paid.sum::<Duration>();
        assert!(paid.abs_diff(stall) < stall / 10, "{paid:?}");
    }

    #[test]
    fn a_full_machine_and_a_thread_that_gives_few_traces_get_fewer_pauses() {
        let settled = [spending(500, false, 0.9), spending(500, true, 0.9), spending(500, false, 0.1)];
        assert_eq!(settled, [0.01, 0.007, 0.0025]);
    }
}
