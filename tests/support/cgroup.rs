//! Cgroups of a test's own, and the stand-in service that runs in them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{program, run, wait_for};

/// `tests/programs/daemon.c`, whose hot function is `serve_release_N`.
pub fn daemon(release: u32) -> PathBuf {
    program("daemon", "gcc", &["-g", "-pthread", &format!("-DRELEASE={release}")])
}

/// The name of a cgroup, which is removed when the test ends. Declare it before what runs in it.
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    pub fn name() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let top = run(Command::new("findmnt").args(["-nft", "cgroup2", "-o", "TARGET"]));
        let name = format!("afdo-live-test-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        Self(Path::new(top.trim()).join(name))
    }

    /// A command that runs `program` in the cgroup `below` this one, which is made now.
    pub fn command(&self, below: &str, program: impl AsRef<Path>) -> Command {
        std::fs::create_dir_all(self.0.join(below)).unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#]);
        command.arg(self.0.join(below)).arg(program.as_ref());
        command
    }

    pub fn remove(&self) {
        wait_for("a cgroup to empty", || {
            let _ = Command::new("find").arg(&self.0).args(["-depth", "-type", "d", "-delete"]).output();
            (!self.0.exists()).then_some(())
        });
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.remove();
    }
}
