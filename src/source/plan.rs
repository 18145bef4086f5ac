//! Chooses the events to sample, from a description of the machine, and turns them into attrs.

use std::str::FromStr;

use anyhow::ensure;
use perf_event_open_sys::bindings::{self as sys, perf_event_attr};

use super::machine::{Machine, Pmu, Vendor};
use super::spelling;
pub use super::spelling::{Counter, Rate};
use crate::perf::encode::SAMPLE_TYPE;

/// With joining, this much of the stack completes nearly every chain.
const DEFAULT_STACK_COPY: u32 = 4096;

/// The most that fits a record, as perf reckons it.
const MAX_STACK_COPY: u32 = 65528;

/// All general registers and the instruction pointer, in the numbering of the kernel's `asm/perf_regs.h`.
pub(super) const REGISTERS: u64 = if cfg!(target_arch = "x86_64") { 0xff_03ff } else { (1 << 33) - 1 };

/// How stacks are recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallGraph {
    /// Not at all.
    None,
    /// The kernel follows frame pointers.
    FramePointers,
    /// So many bytes of the stack are copied, for us to unwind.
    Copy(u32),
    /// Intel's branch records keep the calls.
    Lbr,
}

impl FromStr for CallGraph {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text
            .split_once(',')
            .map_or((text, None), |(mode, size)| (mode, Some(size.trim().parse::<u32>())))
        {
            ("none" | "no", None) => Ok(Self::None),
            ("fp", None | Some(Ok(_))) => Ok(Self::FramePointers),
            ("lbr", None) => Ok(Self::Lbr),
            ("dwarf", None) => Ok(Self::Copy(8192)),
            ("dwarf", Some(Ok(size @ 1..=MAX_STACK_COPY))) => Ok(Self::Copy(size.next_multiple_of(8))),
            _ => Err(format!("use none, fp, lbr, dwarf, or dwarf,BYTES with at most {MAX_STACK_COPY} bytes")),
        }
    }
}

/// What the user has asked of a live recording. What is left out is chosen for the machine.
#[derive(Clone, Debug, Default)]
pub struct Sampling {
    /// The `-e` options.
    pub events: Vec<String>,
    /// `-F` or `-c`.
    pub rate: Option<Rate>,
    /// How stacks are recorded.
    pub call_graph: Option<CallGraph>,
    /// Whether the named events record branch stacks.
    pub branches: bool,
    /// Whether to make software traces.
    pub trace: Option<bool>,
    /// The share of the target's time that traces may take.
    pub trace_budget: Option<f64>,
    /// Whether branches need their call stacks.
    pub contexts: bool,
}

/// Events that can be sampled together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The events.
    pub counters: Vec<Counter>,
    /// What they mean for the profile, unless software traces make up for it.
    pub meaning: &'static str,
}

impl Plan {
    /// Whether it records branch stacks.
    pub fn has_branches(&self) -> bool {
        self.counters.iter().any(|counter| counter.branches)
    }
}

/// The plans worth trying, best first. A VM may describe hardware that it then refuses to open.
pub fn plans(machine: &Machine, sampling: &Sampling) -> anyhow::Result<Vec<Plan>> {
    const EXACT: &str = "the CPU's branch records give exact execution counts";
    const ESTIMATED: &str = "without branch records, execution counts are estimated from where time is spent; --trace does better";
    let plan = |events: &[String], branches: bool| {
        let lists: anyhow::Result<Vec<_>> =
            events.iter().map(|list| spelling::parse(list, machine)).collect();
        let mut counters: Vec<_> =
            lists?.concat().into_iter().map(|counter| Counter { branches, ..counter }).collect();
        let mut seen = Vec::new();
        counters.retain(|counter| {
            !seen.contains(counter) && {
                seen.push(counter.clone());
                true
            }
        });
        ensure!(counters.len() <= 64, "at most 64 events can be sampled at once");
        Ok(Plan { counters, meaning: if branches { EXACT } else { ESTIMATED } })
    };
    if !sampling.events.is_empty() {
        return Ok(vec![plan(&sampling.events, sampling.branches)?]);
    }
    let mut plans = Vec::new();
    let cores: Vec<_> = machine.core_pmus().collect();
    // One set of records cannot hold both all branches and a call stack.
    if !cores.is_empty()
        && cores.iter().all(|pmu| pmu.branch_depth > 0)
        && sampling.call_graph != Some(CallGraph::Lbr)
    {
        let taken: Option<Vec<_>> = cores.iter().map(|pmu| taken_branches(machine.vendor, pmu)).collect();
        plans.extend(taken.map(|counters| Plan { counters, meaning: EXACT }));
        plans.push(plan(&["branches:u".into()], true)?);
    }
    if !cores.is_empty() || sampling.branches {
        plans.push(plan(&["cycles:u".into()], sampling.branches)?);
    }
    if !sampling.branches {
        plans.push(plan(&["cpu-clock:u".into()], false)?);
    }
    Ok(plans)
}

/// The event that counts a core's taken branches, which makes each branch equally likely to be recorded.
fn taken_branches(vendor: Vendor, pmu: &Pmu) -> Option<Counter> {
    const BIG_CORES: [&str; 10] = [
        "sandy",
        "ivy",
        "haswell",
        "broadwell",
        "skylake",
        "icelake",
        "sapphire",
        "granite",
        "alderlake",
        "meteorlake",
    ];
    let is = |models: &[&str]| models.iter().any(|model| pmu.model.starts_with(model));
    let config = match vendor {
        // BR_INST_RETIRED.NEAR_TAKEN, whose umask differs on the small cores. Newer models are not assumed.
        Vendor::Intel if is(&["gracemont", "crestmont"]) || pmu.name == "cpu_atom" && is(&BIG_CORES) => {
            0xc0c4
        }
        Vendor::Intel if is(&BIG_CORES) => 0x20c4,
        // RETIRED_TAKEN_BRANCH_INSTRUCTIONS. BRS accepts no other, and LbrExtV2 accepts any.
        Vendor::Amd => 0xc4,
        // PC_WRITE_RETIRED counts branches that pass their condition, but a core need not have it.
        Vendor::Arm if pmu.events.contains_key("pc_write_retired") => 0x0c,
        _ => return None,
    };
    let (name, modifiers, cpus) = ("taken-branches:u".into(), "u".into(), pmu.cpus.clone());
    Some(Counter {
        name,
        kind: pmu.kind,
        config: [config, 0, 0, 0],
        cpus,
        modifiers,
        rate: None,
        branches: true,
    })
}

/// How densely to sample where the user does not say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Density {
    /// Whether the target is a launched command, whose run is short and may be slowed.
    pub launched: bool,
    /// Whether software traces make the profile, and take most of the budget.
    pub tracing: bool,
}

/// The rate of `counter`. Primes keep samples out of step with the program's loops and timers.
pub fn rate(counter: &Counter, sampling: &Sampling, density: Density, machine: &Machine) -> Rate {
    // A timer interrupt costs a VM up to 27 µs, so 349 a second stay under 1%.
    let default = match (counter.branches, density.launched, density.tracing) {
        // BRS refuses a frequency. A busy core takes 300 to 1,000 million branches a second.
        (true, false, _) => Rate::Period(2_000_003),
        (true, true, _) => Rate::Period(200_003),
        (false, false, true) => Rate::Frequency(97),
        (false, false, false) => Rate::Frequency(349),
        (false, true, true) => Rate::Frequency(997),
        (false, true, false) => Rate::Frequency(3989),
    };
    match counter.rate.or(sampling.rate).unwrap_or(default) {
        Rate::Frequency(hertz) if counter.is_timer() => {
            Rate::Period(1_000_000_000 / hertz.clamp(1, machine.max_rate))
        }
        Rate::Frequency(hertz) => Rate::Frequency(hertz.clamp(1, machine.max_rate)),
        // The kernel's timer never fires more often than every 10 µs.
        Rate::Period(nanoseconds) if counter.is_timer() => {
            Rate::Period(nanoseconds.max(1_000_000_000 / machine.max_rate).max(10_000))
        }
        period => period,
    }
}

/// The attr that samples `counter`, in one thread and all that it starts.
pub fn attr(counter: &Counter, rate: Rate, sampling: &Sampling) -> perf_event_attr {
    let mut attr = blank_attr(counter.kind, counter.config[0]);
    [attr.config1, attr.config2, attr.config3] = [counter.config[1], counter.config[2], counter.config[3]];
    match rate {
        Rate::Frequency(hertz) => {
            attr.set_freq(1);
            attr.sample_freq = hertz;
        }
        Rate::Period(period) => attr.sample_period = period,
    }
    if counter.kind == sys::PERF_TYPE_SOFTWARE && !counter.is_timer() && attr.freq() == 0 {
        // With this field, the kernel samples every occurrence of such an event, whatever its period.
        attr.sample_type &= !u64::from(sys::PERF_SAMPLE_PERIOD);
    }
    let has = |letter| counter.modifiers.contains(letter);
    // Only user code can be profiled, and a plain user may sample nothing else, so that is the default.
    if has('k') || has('h') {
        attr.set_exclude_user((!has('u')).into());
        attr.set_exclude_kernel((!has('k')).into());
        attr.set_exclude_hv((!has('h')).into());
    }
    attr.set_exclude_idle(has('I').into());
    attr.set_exclude_host((has('G') && !has('H')).into());
    attr.set_exclude_guest((has('H') && !has('G')).into());
    attr.set_pinned(has('D').into());
    attr.set_exclusive(has('e').into());
    attr.set_precise_ip(if has('P') { 3 } else { counter.modifiers.matches('p').count().min(3) as u64 });

    let can_unwind = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));
    let wants_stacks = can_unwind && (!counter.branches || sampling.contexts);
    let default = if wants_stacks { CallGraph::Copy(DEFAULT_STACK_COPY) } else { CallGraph::None };
    let mut branch_filter = if counter.branches { sys::PERF_SAMPLE_BRANCH_ANY } else { 0 };
    match sampling.call_graph.unwrap_or(default) {
        CallGraph::None => {}
        CallGraph::FramePointers => attr.sample_type |= u64::from(sys::PERF_SAMPLE_CALLCHAIN),
        CallGraph::Copy(bytes) => {
            attr.sample_type |= u64::from(sys::PERF_SAMPLE_REGS_USER | sys::PERF_SAMPLE_STACK_USER);
            (attr.sample_regs_user, attr.sample_stack_user) = (REGISTERS, bytes);
        }
        CallGraph::Lbr => branch_filter = sys::PERF_SAMPLE_BRANCH_CALL_STACK,
    }
    if branch_filter != 0 {
        attr.sample_type |= u64::from(sys::PERF_SAMPLE_BRANCH_STACK);
        attr.branch_sample_type = (branch_filter | sys::PERF_SAMPLE_BRANCH_USER).into();
    }
    attr
}

/// What all our events have in common. Those that share a ring must share a clock.
pub(super) fn blank_attr(kind: u32, config: u64) -> perf_event_attr {
    let size = size_of::<perf_event_attr>() as u32;
    let (sample_type, clockid) = (SAMPLE_TYPE.into(), libc::CLOCK_MONOTONIC);
    let mut attr = perf_event_attr { type_: kind, size, config, sample_type, clockid, ..Default::default() };
    attr.set_disabled(1);
    attr.set_use_clockid(1);
    attr.set_sample_id_all(1);
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr.set_exclude_callchain_kernel(1);
    attr
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(vendor: Vendor, cores: &[(&str, u32, &str, u32)]) -> Machine {
        let pmu = |&(name, kind, model, branch_depth): &(&str, u32, &str, u32)| {
            let cpus = (name != "cpu").then(|| vec![kind]);
            Pmu { name: name.into(), kind, cpus, branch_depth, model: model.into(), ..Pmu::default() }
        };
        Machine { vendor, cpus: vec![0], pmus: cores.iter().map(pmu).collect(), max_rate: 100_000 }
    }

    fn best(machine: &Machine) -> Vec<perf_event_attr> {
        let sampling = Sampling::default();
        let counters = plans(machine, &sampling).unwrap().remove(0).counters;
        counters.iter().map(|c| attr(c, rate(c, &sampling, Density::default(), machine), &sampling)).collect()
    }

    fn numbers(machine: &Machine) -> Vec<(u32, u64, u64)> {
        best(machine).iter().map(|attr| (attr.type_, attr.config, attr.branch_sample_type)).collect()
    }

    /// `PERF_SAMPLE_BRANCH_ANY | PERF_SAMPLE_BRANCH_USER`
    const ANY_USER: u64 = 9;

    #[test]
    fn intel_samples_near_taken_branches_with_lbr() {
        assert_eq!(numbers(&machine(Vendor::Intel, &[("cpu", 4, "skylake", 32)])), [(4, 0x20c4, ANY_USER)]);
        let hybrid = machine(
            Vendor::Intel,
            &[("cpu_atom", 10, "alderlake_hybrid", 32), ("cpu_core", 4, "alderlake_hybrid", 32)],
        );
        assert_eq!(numbers(&hybrid), [(10, 0xc0c4, ANY_USER), (4, 0x20c4, ANY_USER)]);
    }

    #[test]
    fn an_unknown_intel_model_gets_the_architectural_branch_event() {
        assert_eq!(numbers(&machine(Vendor::Intel, &[("cpu", 4, "futurelake", 32)])), [(0, 4, ANY_USER)]);
    }

    #[test]
    fn amd_gets_what_brs_demands_and_lbr_ext_v2_accepts() {
        // amd_brs_hw_config: event 0xc4, a period above the depth, no frequency, and no filter but ANY.
        let attr = best(&machine(Vendor::Amd, &[("cpu", 4, "", 16)])).remove(0);
        assert_eq!((attr.type_, attr.config, attr.branch_sample_type), (4, 0xc4, ANY_USER));
        assert_eq!((attr.freq(), attr.precise_ip()), (0, 0));
        assert!(attr.sample_period > 16);
    }

    #[test]
    fn arm_gets_what_brbe_demands() {
        // brbe_branch_attr_valid: the host is not excluded, and the event's privilege overlaps the filter's.
        let mut arm = machine(Vendor::Arm, &[("armv9_neoverse_v3", 8, "", 64)]);
        assert_eq!(numbers(&arm), [(0, 4, ANY_USER)]);
        arm.pmus[0].events.insert("pc_write_retired".into(), "event=0x000c".into());
        assert_eq!(numbers(&arm), [(8, 0x0c, ANY_USER)]);
        assert_eq!((best(&arm)[0].exclude_host(), best(&arm)[0].exclude_user()), (0, 0));
    }

    #[test]
    fn without_branch_records_cycles_come_before_the_timer() {
        let names = |machine: &Machine| -> Vec<_> {
            plans(machine, &Sampling::default())
                .unwrap()
                .into_iter()
                .map(|plan| plan.counters[0].name.clone())
                .collect()
        };
        assert_eq!(names(&machine(Vendor::Intel, &[("cpu", 4, "skylake", 0)])), ["cycles:u", "cpu-clock:u"]);
        assert_eq!(names(&machine(Vendor::Amd, &[])), ["cpu-clock:u"]);
        assert_eq!(
            names(&machine(Vendor::Amd, &[("cpu", 4, "", 16)])),
            ["taken-branches:u", "branches:u", "cycles:u", "cpu-clock:u"]
        );
    }

    #[test]
    fn the_default_needs_no_privilege() {
        let attr = best(&machine(Vendor::Other, &[])).remove(0);
        assert_eq!(
            (attr.exclude_kernel(), attr.exclude_callchain_kernel(), attr.sample_stack_user),
            (1, 1, 4096)
        );
    }

    #[test]
    fn a_rate_above_the_kernels_limit_is_lowered_to_it() {
        let (vm, sampling) = (
            machine(Vendor::Other, &[]),
            Sampling { rate: Some(Rate::Frequency(1 << 30)), ..Sampling::default() },
        );
        let counter = &plans(&vm, &sampling).unwrap()[0].counters[0];
        assert_eq!(rate(counter, &sampling, Density::default(), &vm), Rate::Period(10_000));
    }
}
