//! Open perf events, and the rings that they write to.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use perf_event_open_sys::ioctls;

use super::feed::Feed;
use super::machine::Machine;
use super::plan::{self, Counter, Density, Plan, Sampling};
use super::refusal;
use super::ring::{Ring, dummy_attr};
use crate::address::{Pid, Tid};
use crate::open_event::open_event;
use crate::perf::event::{Event, Events};
use crate::perf::record::Record;
use crate::perf::sample::Sample;

/// Ring memory for all CPUs together, and the bounds for one. The least must hold the largest record.
const ALL_RINGS: usize = 16 << 20;
const LARGEST_RING: usize = 2 << 20;
const USUAL_RING: usize = 512 << 10;
const SMALLEST_RING: usize = 64 << 10;

/// How long the kernel is given to stop throttling before the rate is halved again.
const BACK_OFF_INTERVAL: Duration = Duration::from_secs(1);

/// A new rate does not reach the threads that have inherited an event already, so throttling may go on.
const MAX_BACK_OFFS: u32 = 4;

/// What a set of events is opened on.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// A thread of a process, and all that it starts from now on.
    Thread(Pid, Tid),
    /// The programs that the calling thread launches from now on, from their exec.
    Launched,
    /// Whatever runs in the cgroup whose folder is open as this descriptor, or below it.
    Cgroup(RawFd),
}

/// Tests whether we may sample cgroups, which takes the same right as sampling a whole CPU. The event stays off.
pub fn probe_cgroups() -> io::Result<()> {
    open_event(&dummy_attr(), -1, nix::sched::sched_getcpu()? as i32, 0).map(drop)
}

/// The first of `plans` that the kernel accepts.
pub fn choose(plans: Vec<Plan>, sampling: &Sampling, machine: &Machine) -> anyhow::Result<Plan> {
    let mut refused = anyhow::anyhow!("there is no event to sample");
    for mut plan in plans {
        match plan.counters.iter_mut().try_for_each(|counter| probe(counter, sampling, machine)) {
            Ok(()) => return Ok(plan),
            Err(error) => refused = error,
        }
    }
    Err(refused)
}

/// Opens `counter` on ourselves. The modifier `P` becomes the highest precision that works.
fn probe(counter: &mut Counter, sampling: &Sampling, machine: &Machine) -> anyhow::Result<()> {
    let cpu = counter.cpus.as_ref().unwrap_or(&machine.cpus).first().map_or(-1, |&cpu| cpu as i32);
    let rate = plan::rate(counter, sampling, Density::default(), machine);
    let (asked, mut opened) = (counter.modifiers.clone(), Ok(()));
    for precision in if asked.contains('P') { &["ppp", "pp", "p", ""][..] } else { &[""] } {
        counter.modifiers = asked.replace('P', precision);
        opened = open_event(&plan::attr(counter, rate, sampling), 0, cpu, 0).map(drop);
        if opened.is_ok() {
            break;
        }
    }
    opened.map_err(|error| refusal::of_event(&error, counter, machine))
}

/// The size of each ring, if the limit on locked memory allows it.
pub fn wanted_ring_bytes(machine: &Machine) -> usize {
    (ALL_RINGS / machine.cpus.len().next_power_of_two()).clamp(USUAL_RING, LARGEST_RING)
}

/// An event to open on one CPU.
struct Slot {
    ring: usize,
    cpu: u32,
    event: u16,
    attr: perf_event_attr,
}

struct Descriptor {
    fd: OwnedFd,
    id: u64,
    slot: usize,
    process: Option<Pid>,
}

impl Descriptor {
    /// The records that the kernel had no room for, if it keeps count.
    fn lost(&self) -> u64 {
        let mut values = [[0; 8]; 2];
        let _ = nix::unistd::read(&self.fd, values.as_flattened_mut());
        u64::from_ne_bytes(values[1])
    }
}

type IdsByEventAndRing = HashMap<(u16, usize), u64>;

pub struct Sampler {
    pub events: Events,
    rings: Vec<Ring>,
    slots: Vec<Slot>,
    /// Closed once all the threads that it covers have ended.
    descriptors: Vec<Descriptor>,
    /// Where a thread may have both inherited an event and had it opened, the one id that counts for each
    /// thread, event and ring. Entries go at the thread's exit.
    accepted: Option<HashMap<Tid, IdsByEventAndRing>>,
    lost_in_records: u64,
    lost_in_closed: u64,
    /// How often the rate has been halved, and when last.
    backed_off: Option<(u32, Instant)>,
}

impl Sampler {
    pub fn new(
        plan: &Plan,
        sampling: &Sampling,
        density: Density,
        machine: &Machine,
    ) -> anyhow::Result<Self> {
        let rings = rings(machine)?;
        let (mut events, mut attrs) = (Events::default(), Vec::new());
        for counter in &plan.counters {
            let attr = plan::attr(counter, plan::rate(counter, sampling, density, machine), sampling);
            attrs.extend(events.add(event_of(counter, &attr)).map(|index| (index, attr, counter)));
        }
        Ok(Self {
            events,
            rings,
            slots: slots(&attrs, machine),
            descriptors: Vec::new(),
            accepted: None,
            lost_in_records: 0,
            lost_in_closed: 0,
            backed_off: None,
        })
    }

    /// The size of each ring.
    pub fn ring_bytes(&self) -> usize {
        self.rings.first().map_or(0, |ring| ring.size)
    }

    /// The descriptors that one scope takes.
    pub fn descriptors_per_scope(&self) -> usize {
        self.slots.len()
    }

    /// Opens every event on `scope`.
    pub fn watch(&mut self, scope: Scope) -> io::Result<()> {
        for (index, slot) in self.slots.iter().enumerate() {
            let (mut attr, mut id) = (slot.attr, 0);
            let (target, process, flags) = match scope {
                Scope::Thread(pid, tid) => (tid.0 as i32, Some(pid), 0),
                Scope::Launched => (0, None, 0),
                Scope::Cgroup(folder) => (folder, None, sys::PERF_FLAG_PID_CGROUP),
            };
            attr.set_inherit((flags == 0).into());
            attr.set_enable_on_exec(matches!(scope, Scope::Launched).into());
            let fd = open_event(&attr, target, slot.cpu as i32, flags)?;
            let (event, ring) = (fd.as_raw_fd(), self.rings[slot.ring].as_fd().as_raw_fd());
            // SAFETY: both descriptors are open events, and `id` has room for the one word that is written.
            let failed = unsafe {
                ioctls::SET_OUTPUT(event, ring) < 0
                    || ioctls::ID(event, &mut id) < 0
                    || attr.enable_on_exec() == 0 && ioctls::ENABLE(event, 0) < 0
            };
            if failed {
                return Err(io::Error::last_os_error());
            }
            self.events.assign(id, slot.event);
            self.descriptors.push(Descriptor { fd, id, slot: index, process });
        }
        Ok(())
    }

    /// From now on, guards against threads that have an event twice.
    pub fn expect_duplicates(&mut self) {
        self.accepted.get_or_insert_default();
    }

    /// Whether any event that was opened on `process`, or on anything if that is `None`, can still sample.
    pub fn is_watching(&self, process: Option<Pid>) -> bool {
        self.descriptors.iter().any(|descriptor| process.is_none() || descriptor.process == process)
    }

    pub fn rings(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(AsFd::as_fd)
    }

    /// Moves all records from the rings into `feed`, and tells `notice` whose each sample is.
    pub fn sweep(&mut self, feed: &mut Feed, mut notice: impl FnMut(Pid, Tid)) {
        let mut throttled = false;
        for (index, ring) in self.rings.iter_mut().enumerate() {
            ring.drain(|header, record| {
                let stamp = self.events.stamp(header, record);
                match header.kind {
                    sys::PERF_RECORD_SAMPLE => {
                        let parse = |event: u16| {
                            Some((event, Sample::parse(record, &self.events.list()[usize::from(event)])?))
                        };
                        if let Some((event, sample)) = stamp.event.and_then(parse) {
                            let accepted = |ids: &mut HashMap<Tid, IdsByEventAndRing>| {
                                *ids.entry(sample.tid).or_default().entry((event, index)).or_insert(sample.id)
                            };
                            if self.accepted.as_mut().is_some_and(|ids| accepted(ids) != sample.id) {
                                return;
                            }
                            notice(sample.pid, sample.tid);
                        }
                        return feed.offer_sample(stamp, record);
                    }
                    sys::PERF_RECORD_MMAP2 | sys::PERF_RECORD_COMM => {}
                    _ => match Record::parse(header, record) {
                        Some(Record::Exit { tid, .. }) => {
                            drop(self.accepted.as_mut().map(|ids| ids.remove(&tid)))
                        }
                        Some(Record::Lost { records }) => {
                            self.lost_in_records += records;
                            self.accepted.iter_mut().for_each(HashMap::clear);
                        }
                        other => throttled |= other == Some(Record::Throttle),
                    },
                }
                feed.push(stamp, record);
            });
        }
        if throttled {
            self.back_off(feed);
        }
    }

    fn back_off(&mut self, feed: &mut Feed) {
        if self
            .backed_off
            .is_none_or(|(times, then)| times < MAX_BACK_OFFS && then.elapsed() > BACK_OFF_INTERVAL)
        {
            self.halve_rate();
            feed.warn("the kernel throttled sampling, so the rate was lowered where it can be, and counts are weighted to match. Ask for less with -F or -c".into());
        }
    }

    fn halve_rate(&mut self) {
        self.backed_off = Some((self.backed_off.map_or(1, |(times, _)| times + 1), Instant::now()));
        for Slot { attr, .. } in self.slots.iter_mut().filter(|slot| tells_period(&slot.attr)) {
            // The two share a field.
            attr.sample_period = if attr.freq() == 1 {
                attr.sample_freq.div_ceil(2)
            } else {
                attr.sample_period.saturating_mul(2)
            };
        }
        for descriptor in &self.descriptors {
            let rate = self.slots[descriptor.slot].attr.sample_period;
            // SAFETY: the descriptor is an open event, and this request reads one word at the address.
            unsafe { ioctls::PERIOD(descriptor.fd.as_raw_fd(), &raw const rate as u64) };
        }
    }

    /// Closes the events whose threads have all ended, after a sweep for their last records.
    pub fn close_finished(&mut self, feed: &mut Feed) {
        let mut polled: Vec<_> =
            self.descriptors.iter().map(|open| PollFd::new(open.fd.as_fd(), PollFlags::empty())).collect();
        let _ = poll(&mut polled, PollTimeout::ZERO);
        let hung_up: Vec<_> = polled.iter().map(|fd| fd.any() == Some(true)).collect();
        self.close(hung_up, feed);
    }

    /// Closes all events, after a sweep for their last records. The rings stay.
    pub fn close_all(&mut self, feed: &mut Feed) {
        self.close(vec![true; self.descriptors.len()], feed);
    }

    fn close(&mut self, which: Vec<bool>, feed: &mut Feed) {
        self.sweep(feed, |_, _| {});
        let mut which = which.into_iter();
        for finished in self.descriptors.extract_if(.., |_| which.next() == Some(true)) {
            self.lost_in_closed += finished.lost();
            self.events.retire(finished.id);
        }
    }

    /// Stops sampling and feeds in the last records. The kernel writes no record for a loss at the very end.
    pub fn finish(mut self, feed: &mut Feed) {
        let lost =
            self.descriptors.drain(..).map(|descriptor| descriptor.lost()).sum::<u64>() + self.lost_in_closed;
        self.sweep(feed, |_, _| {});
        feed.add_lost(lost.saturating_sub(self.lost_in_records));
    }
}

/// A ring for each CPU, as large as the limit on locked memory allows.
fn rings(machine: &Machine) -> anyhow::Result<Vec<Ring>> {
    let mut size = wanted_ring_bytes(machine);
    loop {
        match machine.cpus.iter().map(|&cpu| Ring::new(cpu, size)).collect() {
            Ok(rings) => return Ok(rings),
            Err(_) if size > SMALLEST_RING => size /= 2,
            Err(error) => return Err(refusal::of_rings(&error)),
        }
    }
}

/// How to read the samples of `counter`, when it is opened with `attr`.
fn event_of(counter: &Counter, attr: &perf_event_attr) -> Event {
    Event {
        name: counter.name.clone(),
        sample_type: attr.sample_type,
        branch_type: attr.branch_sample_type,
        register_mask: attr.sample_regs_user,
        sample_id_all: true,
        weight: (!tells_period(attr)).then_some(attr.sample_period),
        is_timer: counter.is_timer(),
        ..Event::default()
    }
}

fn tells_period(attr: &perf_event_attr) -> bool {
    attr.sample_type & u64::from(sys::PERF_SAMPLE_PERIOD) != 0
}

/// Spreads events, each given with its index, over the CPUs that have them.
fn slots(events: &[(u16, perf_event_attr, &Counter)], machine: &Machine) -> Vec<Slot> {
    let accepts = |change: fn(&mut perf_event_attr)| {
        let mut attr = dummy_attr();
        change(&mut attr);
        open_event(&attr, 0, -1, 0).is_ok()
    };
    // Linux 5.12 and 6.0 brought these.
    let has_build_ids = accepts(|attr| attr.set_build_id(1));
    let counts_losses = accepts(|attr| attr.read_format = sys::PERF_FORMAT_LOST.into());

    let mut slots = Vec::new();
    for (ring, &cpu) in machine.cpus.iter().enumerate() {
        let here = events
            .iter()
            .filter(|(.., counter)| counter.cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu)));
        let mut here: Vec<_> = here.map(|&(event, attr, _)| Slot { ring, cpu, event, attr }).collect();
        if here.is_empty() {
            here.push(Slot { ring, cpu, event: 0, attr: dummy_attr() });
        }
        // One event on each CPU also reports mappings and tasks.
        let tracker = &mut here[0].attr;
        tracker.set_mmap(1);
        tracker.set_mmap2(1);
        tracker.set_comm(1);
        tracker.set_task(1);
        tracker.set_build_id(has_build_ids.into());
        slots.extend(here);
    }
    for slot in &mut slots {
        slot.attr.read_format = if counts_losses { sys::PERF_FORMAT_LOST.into() } else { 0 };
    }
    slots
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::plan::{CallGraph, Rate};

    /// No timer can be made to exceed the kernel's default limit, so this starts from the answer to it.
    #[test]
    fn a_burst_of_throttling_halves_the_rate_once_and_is_reported() {
        let sampling = Sampling {
            events: vec!["cpu-clock:u".into()],
            rate: Some(Rate::Frequency(2000)),
            call_graph: Some(CallGraph::None),
            ..Sampling::default()
        };
        let machine = Machine::read();
        let plan = &plan::plans(&machine, &sampling).unwrap()[0];
        let mut sampler =
            Sampler::new(plan, &sampling, Density { launched: false, tracing: false }, &machine).unwrap();
        let [pid, tid] = [nix::unistd::getpid(), nix::unistd::gettid()].map(|id| id.as_raw() as u32);
        sampler.watch(Scope::Thread(Pid(pid), Tid(tid))).unwrap();
        let (messages, _receiver) = crossbeam_channel::unbounded();
        let (mut feed, _remote) = Feed::new(messages, crossbeam_channel::never()).unwrap();
        (0..3).for_each(|_| sampler.back_off(&mut feed));
        assert!(feed.report.warnings[0].contains("throttled"));

        let used = || Duration::from(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap());
        let end = used() + Duration::from_millis(200);
        while used() < end {
            (0..100_000).for_each(|n| _ = std::hint::black_box(n));
        }
        let mut samples = 0;
        sampler.sweep(&mut feed, |_, _| samples += 1);
        assert!((140..280).contains(&samples), "{samples} samples in 0.2 s");
    }
}
