//! Gives up CAP_SYS_ADMIN, which the units grant only because Debian's and Ubuntu's kernels demand it.

use crate::source::capabilities::{CHECKPOINT_RESTORE, Capabilities, PERFMON, SYS_ADMIN};
use crate::source::sampler::probe_cgroups;

/// Under systemd, drops CAP_SYS_ADMIN for good if the kernel lets us sample without it. Capabilities
/// belong to a thread, so call this before starting any.
pub fn shed_privileges() -> std::io::Result<()> {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return Ok(());
    }
    let held = Capabilities::own()?;
    if held.has(SYS_ADMIN) && held.has(PERFMON) && held.has(CHECKPOINT_RESTORE) {
        held.suspending(SYS_ADMIN).apply()?;
        if probe_cgroups().is_ok() { held.without(SYS_ADMIN) } else { held }.apply()?;
    }
    Ok(())
}
