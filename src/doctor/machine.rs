//! Tries what a recording would do, on ourselves and on a child of our own.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::resource::{Resource, getrlimit};

use super::Finding;
use super::Grade::{Fatal, Fine, Lacking};
use crate::source::capabilities::{Capabilities, DAC_READ_SEARCH, PERFMON, SYS_ADMIN, SYS_PTRACE};
use crate::source::cgroup;
use crate::source::machine::{Machine, sysctl};
use crate::source::plan::{self, Density, Plan, Sampling};
use crate::source::sampler::{self, Sampler};
use crate::trace::{self, Tracer};

/// With descriptors for fewer threads than this, attaching to a large service fails.
const MANY_THREADS: u64 = 1000;

pub fn examine() -> Vec<Finding> {
    let (machine, sampling) = (Machine::read(), Sampling::default());
    let plan = plan::plans(&machine, &sampling).and_then(|plans| sampler::choose(plans, &sampling, &machine));
    let mut findings = vec![kernel(), paranoid_level(plan.is_ok())];
    match plan {
        Ok(plan) => {
            findings.extend(events(&plan));
            findings.extend(limits(&plan, &machine));
            let cgroups =
                cgroup::probe().map(|top| format!("--unit and --cgroup sample below {}", top.display()));
            findings.push(Finding::of("cgroups", Lacking, cgroups.map_err(|error| format!("{error:#}"))));
        }
        Err(error) => findings.push(Finding::new(Fatal, "events", format!("{error:#}"))),
    }
    findings.extend([Finding::of("ptrace", Lacking, ptrace()), other_users()]);
    findings
}

fn kernel() -> Finding {
    match procfs::KernelVersion::current().map(|version| (version.major, version.minor)) {
        Ok(version @ (major, minor)) if version >= (5, 6) => {
            Finding::new(Fine, "kernel", format!("Linux {major}.{minor}"))
        }
        Ok(_) => Finding::new(
            Fatal,
            "kernel",
            "recording needs Linux 5.6. Record with perf, and convert with --input",
        ),
        Err(_) => Finding::new(Fatal, "kernel", "/proc cannot be read. Run `mount -t proc proc /proc`"),
    }
}

fn paranoid_level(can_sample: bool) -> Finding {
    let (grade, text) = match sysctl("perf_event_paranoid") {
        None => (Lacking, "there is none: this kernel needs CONFIG_PERF_EVENTS".into()),
        Some(level @ ..=2) => (Fine, format!("{level}: users may sample their own processes")),
        Some(level) if can_sample => (Fine, format!("{level}, which does not hold this user back")),
        Some(level) => (
            Lacking,
            format!(
                "{level}: only CAP_SYS_ADMIN may sample. Run `sudo sysctl kernel.perf_event_paranoid=2`, or use sudo"
            ),
        ),
    };
    Finding::new(grade, "paranoid level", text)
}

fn events(plan: &Plan) -> [Finding; 2] {
    let name = plan.counters.first().map_or("", |counter| &counter.name);
    let events = match plan.counters.iter().any(|counter| counter.is_timer()) {
        true => Err(format!(
            "{name}, a timer, as there are no hardware counters. In a VM, expose the PMU (QEMU: -cpu host,pmu=on)"
        )),
        false => Ok(name.into()),
    };
    let branches = match plan.has_branches() {
        true => Ok(plan.meaning.into()),
        false => {
            Err("none, so execution counts are estimated. Add --trace, which makes them in software".into())
        }
    };
    [Finding::of("events", Lacking, events), Finding::of("branch records", Lacking, branches)]
}

fn limits(plan: &Plan, machine: &Machine) -> Vec<Finding> {
    let sampler = match Sampler::new(plan, &Sampling::default(), Density::default(), machine) {
        Ok(sampler) => sampler,
        Err(error) => return vec![Finding::new(Fatal, "locked memory", format!("{error:#}"))],
    };
    let (got, wanted) = (sampler.ring_bytes() >> 10, sampler::wanted_ring_bytes(machine) >> 10);
    let memory = match got < wanted {
        true => Err(format!(
            "buffers of {got} KiB for each CPU, not {wanted}, so high rates may lose samples. Run `ulimit -l {}` first",
            (2 * wanted * machine.cpus.len()).next_power_of_two()
        )),
        false => Ok(format!("buffers of {got} KiB for each CPU")),
    };
    let each = sampler.descriptors_per_scope().max(1) as u64;
    let threads = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(_, most)| most) / each;
    let descriptors = match threads < MANY_THREADS {
        true => Err(format!(
            "--pid can attach to only {threads} threads. As root, run `ulimit -n {}` first, or use --unit",
            (2 * each * MANY_THREADS).next_power_of_two()
        )),
        false => Ok(format!("--pid can attach to {threads} threads")),
    };
    vec![Finding::of("locked memory", Lacking, memory), Finding::of("descriptors", Lacking, descriptors)]
}

fn ptrace() -> Result<String, String> {
    let settings = trace::Settings { budget: trace::ATTACHED_BUDGET, call_stacks: false };
    Tracer::start(settings, |_| {}).map_err(|error| format!("{error:#}. Samples are used instead"))?;
    let is_privileged = Capabilities::own().is_ok_and(|own| own.has(SYS_PTRACE));
    match (sysctl("yama/ptrace_scope").unwrap_or(0), can_trace_a_child()) {
        (3.., _) => Err(
            "Yama forbids it, and so --trace. Set kernel.yama.ptrace_scope=1 in /etc/sysctl.d, and reboot"
                .into(),
        ),
        (2, _) if !is_privileged => {
            Err("Yama keeps --trace to root. Use sudo, or run `sudo sysctl kernel.yama.ptrace_scope=1`"
                .into())
        }
        (_, false) => {
            Err("a seccomp filter or another tracer forbids it, and so --trace. In a container add \
                           `--cap-add SYS_PTRACE`; in a systemd unit add `SystemCallFilter=ptrace`"
                .into())
        }
        (1, true) if !is_privileged => {
            Err("--trace works only for a launched command. To attach with it, use sudo, \
                                            or run `sudo sysctl kernel.yama.ptrace_scope=0`"
                .into())
        }
        (_, true) => Ok("--trace works".into()),
    }
}

/// The child is another copy of us, which stops at its exec and is killed there.
fn can_trace_a_child() -> bool {
    let mut command = Command::new("/proc/self/exe");
    // SAFETY: the closure makes one system call.
    unsafe { command.arg("--version").stdout(Stdio::null()).pre_exec(|| Ok(nix::sys::ptrace::traceme()?)) };
    command.spawn().is_ok_and(|mut child| {
        let _ = child.kill();
        child.wait().is_ok()
    })
}

fn other_users() -> Finding {
    let own = Capabilities::own().unwrap_or_default();
    let found =
        match (own.has(PERFMON) || own.has(SYS_ADMIN)) && own.has(SYS_PTRACE) && own.has(DAC_READ_SEARCH) {
            true => Ok("their processes can be recorded".into()),
            false => Err("their processes need CAP_PERFMON, CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH. \
                      Use sudo, or `systemctl enable --now afdo-live@UNIT`"
                .into()),
        };
    Finding::of("other users", Lacking, found)
}
