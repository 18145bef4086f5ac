//! A recording's events, and which of them each record belongs to.

use foldhash::HashMap;
use perf_event_open_sys::bindings as sys;

use super::fields::Fields;
use super::names;
use super::record::Header;

/// The most events in one recording. `perf record -e 'syscalls:*'` has about 700.
pub const MAX_EVENTS: usize = 4096;

/// What a `perf_event_attr` says about an event's samples.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    /// As perf prints it.
    pub name: String,
    /// The attr's `config`.
    pub config: u64,
    /// The `PERF_SAMPLE_*` fields of its samples.
    pub sample_type: u64,
    /// The `PERF_FORMAT_*` fields of a counter value.
    pub read_format: u64,
    /// The `PERF_SAMPLE_BRANCH_*` filter and extras.
    pub branch_type: u64,
    /// Which registers a sample has.
    pub register_mask: u64,
    /// Whether other records end in a time and ids too.
    pub sample_id_all: bool,
    /// The weight of each sample, or `None` where we vary the rate and each weighs its own period.
    pub weight: Option<u64>,
    /// Whether it counts nanoseconds.
    pub is_timer: bool,
    /// Whether [`Self::weight`] is the nanoseconds between samples, as under `perf record -F`.
    pub weighs_time: bool,
    /// Whether its samples are software traces.
    pub traces: bool,
}

impl Event {
    /// Reads an attr of any size: fields that an old one lacks are zero, and new ones are ignored.
    pub fn parse(attr: &[u8]) -> Option<Self> {
        if attr.len() < sys::PERF_ATTR_SIZE_VER0 as usize {
            return None;
        }
        let word = |offset| Fields::at(attr, offset).u64().unwrap_or(0);
        let (rate, flag) = (word(16).max(1), |bit: u32| word(40) >> bit & 1 == 1);
        let (user, kernel, is_frequency) = (!flag(4), !flag(5), flag(10));
        let modifier = if user == kernel { "" } else { [":k", ":u"][usize::from(user)] };
        Some(Self {
            name: names::describe(word(0) as u32, word(8)) + modifier,
            config: word(8),
            sample_type: word(24),
            read_format: word(32),
            branch_type: word(72),
            register_mask: word(80),
            sample_id_all: flag(18),
            // A recording's samples weigh the same, as in the other converters. The rate only scales
            // one recording against another.
            weight: Some(if is_frequency { (1_000_000_000 / rate).max(1) } else { rate }),
            is_timer: names::is_timer(word(0) as u32, word(8)),
            weighs_time: is_frequency,
            traces: false,
        })
    }

    /// Whether its samples have any of `fields`.
    #[inline]
    pub fn has(&self, fields: u32) -> bool {
        self.sample_type & u64::from(fields) != 0
    }

    /// Whether its branch stacks list every taken branch, so that the code between two ran straight.
    #[inline]
    pub fn has_all_branches(&self) -> bool {
        let kinds = sys::PERF_SAMPLE_BRANCH_ANY | sys::PERF_SAMPLE_BRANCH_CALL_STACK;
        // Branch stacks that `perf inject` makes from a hardware trace may leave the filter unset.
        self.has(sys::PERF_SAMPLE_BRANCH_STACK)
            && (self.branch_type == 0
                || self.branch_type & u64::from(kinds) == u64::from(sys::PERF_SAMPLE_BRANCH_ANY))
    }

    /// Whether its samples can tell of their callers.
    #[inline]
    pub fn has_stacks(&self) -> bool {
        self.has(sys::PERF_SAMPLE_CALLCHAIN | sys::PERF_SAMPLE_STACK_USER) || self.has_branch_call_stacks()
    }

    /// Whether its branch stacks are LBR call stacks.
    #[inline]
    pub fn has_branch_call_stacks(&self) -> bool {
        self.branch_type & u64::from(sys::PERF_SAMPLE_BRANCH_CALL_STACK) != 0
    }

    /// Roughly the nanoseconds of CPU time that `weight` stands for. There are a few cycles or instructions in each.
    pub fn time_of(&self, weight: f64) -> u64 {
        (if self.is_timer { weight } else { weight / 3.0 }) as u64
    }

    /// The bytes that those of the one-word `fields` that are present take up.
    #[inline]
    pub(super) fn width(&self, fields: u32) -> usize {
        8 * (self.sample_type & u64::from(fields)).count_ones() as usize
    }
}

/// Where an event's records keep their id and time: from the start of a sample, and from the end of others.
#[derive(Clone, Copy, Debug)]
struct Positions {
    id: Option<(usize, usize)>,
    time: Option<(usize, usize)>,
    sample_id_all: bool,
}

impl Positions {
    fn of(event: &Event) -> Self {
        use sys::{PERF_SAMPLE_ID as ID, PERF_SAMPLE_IDENTIFIER as IDENTIFIER, PERF_SAMPLE_TIME as TIME};
        let before_time = IDENTIFIER | sys::PERF_SAMPLE_IP | sys::PERF_SAMPLE_TID;
        let after_id = sys::PERF_SAMPLE_STREAM_ID | sys::PERF_SAMPLE_CPU | IDENTIFIER;
        let place = |field, before, after| {
            event.has(field).then(|| (8 + event.width(before), 8 + event.width(after)))
        };
        Self {
            id: place(IDENTIFIER, 0, 0).or(place(ID, before_time | TIME | sys::PERF_SAMPLE_ADDR, after_id)),
            time: place(TIME, before_time, ID | after_id),
            sample_id_all: event.sample_id_all,
        }
    }

    #[inline]
    fn read(&self, position: Option<(usize, usize)>, is_sample: bool, record: &[u8]) -> Option<u64> {
        let (from_start, from_end) = position.filter(|_| is_sample || self.sample_id_all)?;
        Fields::at(record, if is_sample { from_start } else { record.len().checked_sub(from_end)? }).u64()
    }
}

/// The event and time of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// An index into [`Events::list`], or `None` for an id that no event has.
    pub event: Option<u16>,
    /// The time, if the record has one. Records that perf made up from `/proc` have time 0.
    pub time: Option<u64>,
}

/// The events of one recording. Events are only added, so an index stays valid.
#[derive(Debug, Default)]
pub struct Events {
    list: Vec<Event>,
    positions: Vec<Positions>,
    by_id: HashMap<u64, u16>,
}

impl Events {
    /// The events, in the order in which they were declared.
    pub fn list(&self) -> &[Event] {
        &self.list
    }

    /// Adds an event and gives its index, unless there are [`MAX_EVENTS`] already.
    pub fn add(&mut self, event: Event) -> Option<u16> {
        (self.list.len() < MAX_EVENTS).then(|| {
            self.positions.push(Positions::of(&event));
            self.list.push(event);
            (self.list.len() - 1) as u16
        })
    }

    /// Says that records with `id` belong to the event at `index`.
    pub fn assign(&mut self, id: u64, index: u16) {
        self.by_id.insert(id, index);
    }

    /// Forgets an id that no more records will carry.
    pub fn retire(&mut self, id: u64) {
        self.by_id.remove(&id);
    }

    pub(super) fn list_mut(&mut self) -> &mut [Event] {
        &mut self.list
    }

    pub(super) fn with_id(&mut self, id: u64) -> Option<&mut Event> {
        self.list.get_mut(usize::from(*self.by_id.get(&id)?))
    }

    /// Finds the event and time of a whole kernel record.
    #[inline]
    pub fn stamp(&self, header: Header, record: &[u8]) -> Stamp {
        let is_sample = header.kind == sys::PERF_RECORD_SAMPLE;
        let event = match self.positions.as_slice() {
            [] => None,
            [_] => Some(0),
            // perf refuses events that keep their ids in different places.
            [first, ..] => match first.read(first.id, is_sample, record) {
                None | Some(0) => Some(0),
                Some(id) => self.by_id.get(&id).copied().or((!is_sample).then_some(0)),
            },
        };
        let positions = event.map(|index| &self.positions[usize::from(index)]);
        let time = positions.and_then(|positions| positions.read(positions.time, is_sample, record));
        Stamp { event, time: time.filter(|&time| time != u64::MAX) }
    }
}
