//! Says why the kernel refused to sample, and gives the command that helps.

use std::io;

use anyhow::anyhow;
use nix::sys::resource::{Resource, getrlimit};

use super::machine::{Machine, sysctl};
use super::plan::Counter;

/// Explains the failure to open `counter` on ourselves.
pub fn of_event(error: &io::Error, counter: &Counter, machine: &Machine) -> anyhow::Error {
    let cause = match error.raw_os_error().unwrap_or(0) {
        libc::EACCES | libc::EPERM => denial(sysctl("perf_event_paranoid"), counter.modifiers.contains('k')),
        libc::ENOSYS => "this kernel or sandbox has no perf events. Record on another machine".into(),
        libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP | libc::EINVAL if counter.branches => {
            "this machine has no branch records for it. Leave out -b and -e, and use --trace".into()
        }
        libc::ENOENT | libc::ENODEV if machine.core_pmus().next().is_none() => {
            "this machine has no hardware counters (no PMU), as is usual in a VM. Use -e cpu-clock, or leave out -e".into()
        }
        libc::ENOENT | libc::ENODEV => "this CPU does not have it. `perf list` shows those that it has".into(),
        libc::EOPNOTSUPP | libc::EINVAL => {
            "it cannot be sampled in this way here. Try it without modifiers and --call-graph, and with -c".into()
        }
        _ => "the kernel gave no more detail".into(),
    };
    anyhow!("cannot sample {}: {cause} ({error})", counter.name)
}

/// Why a user may not sample even their own process.
fn denial(paranoid: Option<i64>, in_kernel: bool) -> String {
    let allowed = if in_kernel { 1 } else { 2 };
    match paranoid {
        // Debian's kernels add level 3 and Ubuntu's level 4, and each ships with its own. The patch that
        // does so asks for CAP_SYS_ADMIN.
        Some(level @ 3..) => format!(
            "kernel.perf_event_paranoid is {level}, which on Debian and Ubuntu forbids it without CAP_SYS_ADMIN, \
             even with CAP_PERFMON. Run `sudo sysctl kernel.perf_event_paranoid={allowed}`, or run afdo-live as root"
        ),
        Some(level) if level > allowed => format!(
            "kernel.perf_event_paranoid is {level}, which forbids it to plain users. \
             Run `sudo sysctl kernel.perf_event_paranoid={allowed}`, or run afdo-live as root"
        ),
        _ => "a seccomp filter or security module forbids perf_event_open. In a container add `--cap-add PERFMON`; \
              in a systemd unit add `SystemCallFilter=perf_event_open`"
            .into(),
    }
}

/// Explains the failure to open on `target` an event that we can open on ourselves.
pub fn of_target(error: &io::Error, target: &str, descriptors: usize) -> anyhow::Error {
    let cause = match error.raw_os_error().unwrap_or(0) {
        libc::EACCES | libc::EPERM => {
            "it is another user's, or has changed its user or made itself undumpable. \
            Run afdo-live with sudo, or with CAP_PERFMON and CAP_SYS_PTRACE"
                .into()
        }
        libc::EMFILE | libc::ENFILE => {
            let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
            let wanted = (descriptors + 1024).next_power_of_two();
            format!(
                "its threads need {descriptors} file descriptors, and the limit is {limit}. Run `ulimit -n {wanted}` first"
            )
        }
        _ => "the kernel gave no more detail".into(),
    };
    anyhow!("cannot sample {target}: {cause} ({error})")
}

/// Explains the failure to open on a cgroup an event that we can open on ourselves.
pub fn of_cgroup(error: &io::Error, target: &str) -> anyhow::Error {
    let cause = match error.raw_os_error().unwrap_or(0) {
        libc::EACCES | libc::EPERM => {
            "that takes CAP_PERFMON. Run afdo-live with sudo or from its systemd unit, or use --pid for a process of your own"
        }
        libc::EINVAL | libc::ENOENT | libc::EBADF => {
            "this kernel cannot sample it (CONFIG_CGROUP_PERF, with the perf_event controller on its hierarchy). Use --pid"
        }
        _ => "the kernel gave no more detail",
    };
    anyhow!("cannot sample {target}: {cause} ({error})")
}

/// Explains the failure to map even the smallest rings.
pub fn of_rings(error: &io::Error) -> anyhow::Error {
    anyhow!(
        "cannot make buffers for samples ({error}). Other recorders may have used up this user's locked memory: \
         stop them, or run `ulimit -l 8192` first"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debians_and_ubuntus_levels_get_the_sysctl_command() {
        for level in [3, 4] {
            let text = denial(Some(level), false);
            assert!(
                text.contains(&format!("is {level}"))
                    && text.contains("CAP_SYS_ADMIN")
                    && text.contains("sudo sysctl kernel.perf_event_paranoid=2")
            );
        }
        assert!(denial(Some(2), true).contains("perf_event_paranoid=1"));
        assert!(denial(Some(2), false).contains("seccomp"));
    }
}
