//! Writes records as the kernel and perf do: for software traces, which enter as samples, and for tests.

use std::os::unix::ffi::OsStrExt;

use perf_event_open_sys::bindings as sys;

use super::decoder::{FINISHED_ROUND, HEADER_ATTR};
use super::header::{MAGIC, PIPE_HEADER_SIZE};
use super::record::Mmap;
use crate::address::{Branch, Pid, RuntimeAddress, Tid};

/// The fields that every sample written here has, and that end the other records where they apply.
pub const SAMPLE_TYPE: u32 = sys::PERF_SAMPLE_IDENTIFIER
    | sys::PERF_SAMPLE_IP
    | sys::PERF_SAMPLE_TID
    | sys::PERF_SAMPLE_TIME
    | sys::PERF_SAMPLE_PERIOD;

/// Whose record it is, and when it was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Task {
    /// The event's id.
    pub id: u64,
    /// The process.
    pub pid: Pid,
    /// The thread.
    pub tid: Tid,
    /// The time.
    pub time: u64,
}

impl Task {
    fn ids(&self) -> u64 {
        u64::from(self.pid.0) | u64::from(self.tid.0) << 32
    }
}

/// Records, back to back.
#[derive(Clone, Debug, Default)]
pub struct Encoder(pub Vec<u8>);

impl Encoder {
    /// The header of a pipe.
    pub fn pipe() -> Self {
        Self([*MAGIC, (PIPE_HEADER_SIZE as u64).to_le_bytes()].concat())
    }

    /// Adds a record of any type, whose fields `fill` writes.
    pub fn record(&mut self, kind: u32, misc: u32, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let start = self.0.len();
        fill(self.words([0]));
        let header = u64::from(kind) | u64::from(misc) << 32 | ((self.0.len() - start) as u64) << 48;
        self.0[start..start + 8].copy_from_slice(&header.to_le_bytes());
        self
    }

    /// Adds 64-bit fields.
    pub fn words(&mut self, words: impl IntoIterator<Item = u64>) -> &mut Self {
        self.0.extend(words.into_iter().flat_map(u64::to_le_bytes));
        self
    }

    /// Adds bytes, padded with at least `nuls` NULs to a whole number of words.
    pub fn padded(&mut self, bytes: &[u8], nuls: usize) -> &mut Self {
        let end = self.0.len() + (bytes.len() + nuls).next_multiple_of(8);
        self.0.extend_from_slice(bytes);
        self.0.resize(end, 0);
        self
    }

    /// Adds a user-mode sample. `more` writes the fields that follow those of [`SAMPLE_TYPE`].
    pub fn sample(
        &mut self,
        task: Task,
        ip: RuntimeAddress,
        period: u64,
        more: impl FnOnce(&mut Self) -> &mut Self,
    ) -> &mut Self {
        self.record(sys::PERF_RECORD_SAMPLE, sys::PERF_RECORD_MISC_USER, |out| {
            more(out.words([task.id, ip.0, task.ids(), task.time, period]))
        })
    }

    /// Adds a sample's branch stack, from branches in the order in which they were taken.
    pub fn branches(&mut self, oldest_first: &[Branch]) -> &mut Self {
        let entries = oldest_first.iter().rev().flat_map(|branch| [branch.from.0, branch.to.0, 0]);
        self.words([oldest_first.len() as u64]).words(entries)
    }

    /// Declares a generic event with [`SAMPLE_TYPE`], and with branch stacks if `branches`.
    pub fn event(&mut self, id: u64, (kind, config): (u32, u64), period: u64, branches: bool) -> &mut Self {
        const USER_ONLY_WITH_IDS: u64 = 1 << 5 | 1 << 18;
        let sample_type = SAMPLE_TYPE | if branches { sys::PERF_SAMPLE_BRANCH_STACK } else { 0 };
        let filter = if branches { sys::PERF_SAMPLE_BRANCH_ANY | sys::PERF_SAMPLE_BRANCH_USER } else { 0 };
        let head = u64::from(kind) | u64::from(sys::PERF_ATTR_SIZE_VER2) << 32;
        let attr = [head, config, period, sample_type.into(), 0, USER_ONLY_WITH_IDS, 0, 0, 0, filter.into()];
        self.record(HEADER_ATTR, 0, |out| out.words(attr).words([id]))
    }

    /// Ends a round.
    pub fn round(&mut self) -> &mut Self {
        self.record(FINISHED_ROUND, 0, |out| out)
    }

    /// Adds an MMAP2 record.
    pub fn mmap(&mut self, task: Task, mmap: &Mmap) -> &mut Self {
        let file = &mmap.file;
        let flag = if file.build_id.is_some() { sys::PERF_RECORD_MISC_MMAP_BUILD_ID } else { 0 };
        let protection = libc::PROT_READ | if mmap.executable { libc::PROT_EXEC } else { 0 };
        self.sideband(sys::PERF_RECORD_MMAP2, flag, task, |out| {
            out.words([task.ids(), mmap.start, mmap.length, mmap.offset]);
            match &file.build_id {
                Some(id) => {
                    let id = &id.0[..id.0.len().min(20)];
                    out.padded(&[&[id.len() as u8, 0, 0, 0], id].concat(), 20 - id.len())
                }
                None => out.words([
                    u64::from(file.device.0) | u64::from(file.device.1) << 32,
                    file.inode,
                    file.generation,
                ]),
            };
            out.words([protection as u64]).padded(file.path.as_os_str().as_bytes(), 1)
        })
    }

    /// Adds the COMM record of an exec.
    pub fn exec(&mut self, task: Task, name: &str) -> &mut Self {
        let misc = sys::PERF_RECORD_MISC_COMM_EXEC;
        self.sideband(sys::PERF_RECORD_COMM, misc, task, |out| {
            out.words([task.ids()]).padded(name.as_bytes(), 1)
        })
    }

    /// Adds a FORK record for the new `task`.
    pub fn fork(&mut self, task: Task, parent: Pid) -> &mut Self {
        self.lifecycle(sys::PERF_RECORD_FORK, task, parent)
    }

    /// Adds an EXIT record.
    pub fn exit(&mut self, task: Task) -> &mut Self {
        self.lifecycle(sys::PERF_RECORD_EXIT, task, Pid(1))
    }

    fn lifecycle(&mut self, kind: u32, task: Task, parent: Pid) -> &mut Self {
        let with_parent = |id: u32| u64::from(id) | u64::from(parent.0) << 32;
        self.sideband(kind, 0, task, |out| {
            out.words([with_parent(task.pid.0), with_parent(task.tid.0), task.time])
        })
    }

    /// Adds a kernel record other than a sample, ending in the ids of [`SAMPLE_TYPE`].
    pub fn sideband(
        &mut self,
        kind: u32,
        misc: u32,
        task: Task,
        fill: impl FnOnce(&mut Self) -> &mut Self,
    ) -> &mut Self {
        self.record(kind, misc | sys::PERF_RECORD_MISC_USER, |out| {
            fill(out).words([task.ids(), task.time, task.id])
        })
    }
}
