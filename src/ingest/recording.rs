//! The recording in hand: its events, files and stacks. It credits one sample to them, and gives
//! counts the names under which they outlive it.

use std::sync::Arc;

use foldhash::HashMap;

use super::chunk::{Chunk, Description, Entry};
use super::clock::Clock;
use super::count::{Counter, Tables, method_of, sound_branches, weight_of};
use crate::address::RuntimeAddress;
use crate::binary::Module;
use crate::binary::identity::BinaryId;
use crate::counts::Method;
use crate::perf::event::Event;
use crate::perf::names::series_name;
use crate::perf::sample::{self, Sample};
use crate::process::resolve::{Miss, Resolver};
use crate::process::store::Store;
use crate::process::table::Process;
use crate::stack::tree::CallTree;
use crate::stack::{self, ContextRuns, Stack, StackCopy, Stacks};
use crate::tally::{BinaryTally, Series, Tally};

pub struct Recording {
    pub store: Store,
    /// Absent during a preview.
    pub stacks: Option<Stacks>,
    /// Whether branches are also counted by calling context.
    contexts: bool,
    events: Vec<Event>,
    /// The modules of stack frames since the last tally, which may have no sample of their own.
    in_stacks: HashMap<BinaryId, Arc<Module>>,
    clock: Clock,
    room: StackRoom,
}

/// Reused for the sample in hand.
#[derive(Default)]
struct StackRoom {
    registers: Vec<u64>,
    chain: Vec<RuntimeAddress>,
}

impl Recording {
    pub fn new(store: Store, stacks: Stacks, contexts: bool) -> Self {
        let (events, in_stacks, clock, room) = Default::default();
        Self { store, stacks: Some(stacks), contexts, events, in_stacks, clock, room }
    }

    pub fn describe(&mut self, description: Description) {
        (self.events, self.store.provenance) = (description.events, description.provenance);
    }

    /// Forgets the recording, for the start of another.
    pub fn end(&mut self) {
        self.describe(Description::default());
        self.clock = Clock::default();
    }

    /// Notes that `chunk` has just been read.
    pub fn note_arrival(&mut self, chunk: &Chunk) {
        let time = chunk.entries().last().map_or(0, |entry| entry.time);
        // A large file is tallied before its end has been read.
        self.clock.note(time.max(self.store.provenance.last_sample), self.store.provenance.modified);
    }

    #[inline(always)]
    pub fn parse<'a>(&self, entry: Entry, bytes: &'a [u8]) -> Option<(u16, Sample<'a>)> {
        let index = entry.event?;
        Some((index, Sample::parse(bytes, self.events.get(usize::from(index))?)?))
    }

    /// Counts a sample of the event at `index`, if its address lies in code that was mapped by `mapped_by`.
    #[inline(always)]
    pub fn credit(
        &mut self,
        counter: &mut Counter,
        (process, thread): (&mut Process, u64),
        index: u16,
        sample: &Sample,
        mapped_by: u64,
    ) -> Result<(), Miss> {
        let event = &self.events[usize::from(index)];
        let mut resolver = Resolver { process, tid: sample.tid, store: &mut self.store };
        resolver.refresh(sample.ip, sample.time);
        let (span, offset) = resolver.find(sample.ip)?;
        if span.since > mapped_by {
            return Err(Miss::Unmapped);
        }
        counter.hit(&span, offset, sample, index, event);
        if !sample.branches.is_empty() {
            counter.branches(&mut resolver, sample, index, event);
        }
        if event.has_stacks() {
            self.credit_stack((process, thread), index, sample);
        }
        Ok(())
    }

    fn credit_stack(&mut self, (process, thread): (&mut Process, u64), index: u16, sample: &Sample) {
        let event = &self.events[usize::from(index)];
        let mut resolver = Resolver { process, tid: sample.tid, store: &mut self.store };
        // The timer samples that run beside traces bring the stacks.
        let by_context = self.contexts && method_of(sample, event) != Method::Samples;
        if let Some(stacks) = self.stacks.as_mut().filter(|_| by_context || !event.traces)
            && let Some(stack) = self.room.stack_of(sample, event)
        {
            let mut noted = std::ptr::null();
            let mut locate = |address| {
                let place = resolver.place(address)?;
                // Neighbouring frames mostly share their module, and hashing a build id is slow.
                let module = Arc::as_ptr(&place.module);
                if std::mem::replace(&mut noted, module) != module
                    && !self.in_stacks.contains_key(&place.module.id)
                {
                    self.in_stacks.insert(place.module.id.clone(), place.module.clone());
                }
                Some(place)
            };
            let weight = weight_of(sample, event);
            stacks.add(
                stack::Sample { event: index.into(), thread, weight, ip: sample.ip, stack },
                sound_branches(sample, event).take_while(|_| by_context),
                !event.traces,
                &mut locate,
            );
        }
    }

    /// Counts the branches of a sample whose own address lies in no binary.
    pub fn credit_branches(
        &mut self,
        counter: &mut Counter,
        process: Option<&mut Process>,
        index: u16,
        sample: &Sample,
    ) {
        if let Some(process) = process {
            let mut resolver = Resolver { process, tid: sample.tid, store: &mut self.store };
            counter.branches(&mut resolver, sample, index, &self.events[usize::from(index)]);
        }
    }

    /// The tally of `counter` and of the stacks so far. The modules that it refers to are added to `modules`.
    pub fn tally(&mut self, counter: Counter, modules: &mut Vec<Arc<Module>>) -> Tally {
        let Counter { mut tally, tables, samples_by_event } = counter;
        for (index, event) in self.events.iter().enumerate() {
            tally.add_event(&event.name, samples_by_event.get(index).copied().unwrap_or(0));
        }
        self.add_tables(tables, &mut tally, modules);
        if let Some(stacks) = &mut self.stacks {
            let contexts = stacks.take_contexts();
            let (trees, statistics) = stacks.take();
            tally.stacks = statistics;
            self.add_contexts(contexts, &mut tally);
            for (event, tree) in trees.into_iter().enumerate().filter(|(_, tree)| tree.entries() > 0) {
                self.add_tree(event, tree, &mut tally);
            }
            modules.extend(self.in_stacks.drain().map(|(_, module)| module));
        }
        tally
    }

    fn add_tables(&mut self, tables: Tables, tally: &mut Tally, modules: &mut Vec<Arc<Module>>) {
        let is_tracing = self.events.iter().any(|event| event.traces);
        for ((key, event, method), mut table) in tables.list {
            let event = usize::from(event);
            if is_tracing && method == Method::Samples {
                table.counts.traced_time = self.events[event].time_of(table.counts.weight.total());
            }
            let module = self.store.module(key).clone();
            let mut counted =
                BinaryTally { hugepage_samples: table.hugepage_samples, ..BinaryTally::new(&module.path) };
            if let Some((first, last)) = table.seen {
                [counted.first_seen, counted.last_seen] =
                    [first, last].map(|time| self.clock.since_1970(time, self.store.provenance.modified));
            }
            let series = self.series(event, method);
            if let Some(unit) = table.unit(&self.events[event]) {
                tally.units.add(&series.event, unit);
            }
            counted.series.insert(series, table.counts);
            tally.add_binary(&module.id, &Arc::new(counted), 1.0);
            modules.push(module);
        }
    }

    fn add_contexts(&self, contexts: Vec<ContextRuns>, tally: &mut Tally) {
        for found in contexts {
            let method = if self.events[found.event].traces { Method::Traces } else { Method::Branches };
            if let Some(counts) = tally.counts_mut(&found.binary, &self.series(found.event, method)) {
                let runs = counts.contexts.entry(found.context).or_default();
                found.runs.into_iter().for_each(|(run, weight)| *runs.entry(run).or_default() += weight);
            }
        }
    }

    /// Adds the stacks of one event, and gives each binary the calls in them.
    fn add_tree(&self, event: usize, tree: CallTree, tally: &mut Tally) {
        let series = self.series(event, Method::Samples);
        for (id, call, weight) in tree.calls() {
            if let Some(counts) = tally.counts_mut(&id, &series) {
                *counts.calls.entry(call).or_default() += weight;
            } else if let Some(module) = self.in_stacks.get(&id) {
                let mut caller = BinaryTally::new(&module.path);
                caller.series.entry(series.clone()).or_default().calls.insert(call, weight);
                tally.add_binary(&id, &Arc::new(caller), 1.0);
            }
        }
        tally.add_tree(&series.event, &Arc::new(tree), 1.0);
    }

    fn series(&self, index: usize, method: Method) -> Series {
        Series {
            event: series_name(&self.events[index].name, self.events.iter().map(|event| event.name.as_str())),
            method,
        }
    }
}

impl StackRoom {
    /// What a sample holds about its callers, if anything.
    #[inline]
    fn stack_of<'a>(&'a mut self, sample: &Sample<'a>, event: &Event) -> Option<Stack<'a>> {
        if !sample.registers.is_empty() && !sample.stack.is_empty() {
            self.registers.clear();
            self.registers.extend(sample.registers.iter().map(|&value| u64::from_le_bytes(value)));
            return Some(Stack::Copy(StackCopy {
                mask: event.register_mask,
                registers: &self.registers,
                bytes: sample.stack,
            }));
        }
        self.chain.clear();
        if event.has_branch_call_stacks() {
            let returns = sample
                .branches
                .iter()
                .map(|entry| RuntimeAddress(sample::branch(entry).from.0.wrapping_add(1)));
            self.chain.extend([sample.ip].into_iter().chain(returns));
        } else {
            self.chain.extend(sample.user_chain());
        }
        (!self.chain.is_empty()).then_some(Stack::Chain(&self.chain))
    }
}
