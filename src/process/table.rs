//! The life of processes: an address space is copied at fork, cleared at exec, and dropped after the last exit.

use std::collections::VecDeque;
use std::rc::Rc;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use lru::LruCache;

use super::host;
use super::resolve::Span;
use super::space::{AddressSpace, Mapping};
use crate::address::{Pid, Tid};
use crate::binary::root::Root;

/// The most processes, and the most threads of one, for streams that have lost their exit records.
const MAX_TASKS: usize = 1 << 15;

/// How many processes are kept after their exit, since a sample can follow it and a thread can go unseen.
const DEPARTED: usize = 128;

/// One process.
#[derive(Clone, Debug)]
pub struct Process {
    /// Its mappings, shared with its parent until either changes them.
    pub(super) space: Rc<AddressSpace>,
    /// Its root as last seen.
    pub(super) root: Root,
    /// Its name, as `ps` shows it.
    pub(super) name: Vec<u8>,
    /// Whether it is known to be the process that has its id on this machine.
    pub(super) on_host: bool,
    /// The starts of doubtful mappings that could not be deduced as things stand.
    pub(super) undeduced: HashSet<u64>,
    /// The last code found, since addresses cluster.
    pub(super) recent: [Span; 2],
    /// The time of the record at which its mappings were last read from `/proc`, unless records were lost since.
    pub(super) read_at: Option<u64>,
    /// Whether records may have been missed, so that its mappings cannot be trusted.
    pub(super) stale: bool,
    /// A number for each live thread that no other thread, and no later program, has.
    threads: HashMap<Tid, u64>,
    /// The entry of `threads` that was asked for last.
    last_thread: Option<(Tid, u64)>,
}

impl Process {
    fn new(stale: bool) -> Self {
        let (space, name, undeduced, recent, threads) = Default::default();
        Self {
            space,
            root: Root::Own,
            name,
            on_host: false,
            undeduced,
            recent,
            read_at: None,
            stale,
            threads,
            last_thread: None,
        }
    }

    /// Its mappings.
    pub fn space(&self) -> &AddressSpace {
        &self.space
    }

    /// Its live threads, in no order.
    pub fn threads(&self) -> impl Iterator<Item = Tid> {
        self.threads.keys().copied()
    }

    /// The number of a thread, which may have ended.
    pub fn incarnation(&self, tid: Tid) -> u64 {
        self.threads.get(&tid).copied().unwrap_or(u64::MAX - u64::from(tid.0))
    }

    fn forget_thread(&mut self, tid: Tid) {
        self.threads.remove(&tid);
        self.last_thread = None;
    }

    pub(super) fn insert(&mut self, mapping: Mapping) {
        Rc::make_mut(&mut self.space).insert(mapping);
        self.forget_lookups();
    }

    pub(super) fn forget_lookups(&mut self) {
        self.recent = Default::default();
        self.undeduced.clear();
    }
}

/// All processes that may still be sampled.
#[derive(Clone)]
pub struct Processes {
    by_pid: LruCache<Pid, Process, RandomState>,
    departed: VecDeque<Pid>,
    missing: HashSet<u32>,
    incarnations: u64,
}

impl Default for Processes {
    fn default() -> Self {
        Self {
            by_pid: LruCache::unbounded_with_hasher(RandomState::default()),
            departed: VecDeque::new(),
            missing: HashSet::default(),
            incarnations: 0,
        }
    }
}

impl Processes {
    /// The process of a running thread, and the thread's incarnation. Both are made if they are new to us.
    #[inline(always)]
    pub fn running(&mut self, pid: Pid, tid: Tid) -> (&mut Process, u64) {
        // Samples come in bursts of one thread, and this takes no hashing.
        let is_same = |(&last, process): (&Pid, &Process)| {
            process.last_thread.filter(|thread| (last, thread.0) == (pid, tid))
        };
        match self.by_pid.peek_mru().and_then(is_same) {
            Some((_, incarnation)) => {
                (self.by_pid.iter_mut().next().expect("it was just seen").1, incarnation)
            }
            None => self.look_up(pid, tid),
        }
    }

    fn look_up(&mut self, pid: Pid, tid: Tid) -> (&mut Process, u64) {
        if self.by_pid.len() >= MAX_TASKS {
            self.by_pid.pop_lru();
        }
        let process = self.by_pid.get_or_insert_mut(pid, || Process::new(true));
        if process.threads.len() >= MAX_TASKS {
            process.threads.clear();
        }
        let incarnation = *process.threads.entry(tid).or_insert_with(|| {
            self.incarnations += 1;
            self.incarnations
        });
        process.last_thread = Some((tid, incarnation));
        (process, incarnation)
    }

    /// A process that we know of.
    pub fn get(&mut self, pid: Pid) -> Option<&mut Process> {
        self.by_pid.get_mut(&pid)
    }

    /// All of them, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (Pid, &Process)> {
        self.by_pid.iter().map(|(&pid, process)| (pid, process))
    }

    /// A thread has started in `pid`. If `parent` is another process, so has `pid`, as its copy.
    pub fn fork(&mut self, pid: Pid, tid: Tid, parent: Pid) {
        if pid != parent {
            let mut child = Process::new(true);
            if let Some(parent) = self.by_pid.get(&parent) {
                (child.space, child.root, child.name) =
                    (parent.space.clone(), parent.root.clone(), parent.name.clone());
                child.stale = parent.stale;
            }
            self.by_pid.put(pid, child);
        }
        // A reused tid is a new incarnation, even if the old thread's exit was lost.
        self.running(pid, tid).0.forget_thread(tid);
        self.running(pid, tid);
    }

    /// A thread has been named, and with `exec` its process has started another program.
    pub fn rename(&mut self, pid: Pid, tid: Tid, name: Vec<u8>, exec: bool) {
        if exec {
            let root = self.by_pid.peek(&pid).map_or(Root::Own, |old| old.root.clone());
            self.by_pid.put(pid, Process { root, ..Process::new(false) });
        }
        let (process, _) = self.running(pid, tid);
        if process.name.is_empty() {
            process.name = name;
        }
    }

    /// A thread has ended. Says whether it was the last that we knew of.
    pub fn exit(&mut self, pid: Pid, tid: Tid) -> bool {
        let Some(process) = self.by_pid.peek_mut(&pid) else { return false };
        process.forget_thread(tid);
        let was_last = process.threads.is_empty();
        if was_last {
            self.departed.push_back(pid);
        }
        if self.departed.len() > DEPARTED
            && let Some(oldest) = self.departed.pop_front()
            && self.by_pid.peek(&oldest).is_some_and(|process| process.threads.is_empty())
        {
            self.by_pid.pop(&oldest);
        }
        was_last
    }

    /// Forgets the modules that were last found, whose keys the store may be about to retire.
    pub fn forget_modules(&mut self) {
        self.by_pid.iter_mut().for_each(|(_, process)| process.recent = Default::default());
    }

    /// Records were lost, and any of them may have been an mmap or an exec.
    pub fn distrust(&mut self) {
        self.by_pid.iter_mut().for_each(|(_, process)| (process.stale, process.read_at) = (true, None));
    }

    /// Drops the tasks whose exit records were lost: those that this machine lacks now, and lacked at the
    /// last call. Calls must be far enough apart for a task's last records to have come through.
    pub fn drop_dead(&mut self) {
        let tasks = self.iter().flat_map(|(pid, process)| process.threads().map(|tid| tid.0).chain([pid.0]));
        let missing: HashSet<u32> = tasks.filter(|&id| !host::exists(id)).collect();
        let dead = &missing & &self.missing;
        dead.iter().for_each(|&id| drop(self.by_pid.pop(&Pid(id))));
        for (_, process) in self.by_pid.iter_mut() {
            process.threads.retain(|tid, _| !dead.contains(&tid.0));
            process.last_thread = None;
            // Its bytes may have been compared before it had copied its text in.
            process.undeduced.clear();
        }
        self.missing = missing;
    }

    /// Forgets all processes, for the start of another recording.
    pub fn clear(&mut self) {
        *self = Self { incarnations: self.incarnations, ..Self::default() };
    }
}
