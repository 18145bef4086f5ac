//! Made-up recordings of a real binary, whose right result is known exactly.

use std::path::Path;

use afdo_live::address::{Pid, RuntimeAddress, Tid};
use afdo_live::binary::Binary;
use afdo_live::binary::search::Search;
use afdo_live::binary::symbols::Symbols;
use afdo_live::ingest::chunk::{Chunk, Description, Input};
use afdo_live::perf::decoder::{Decoder, Item};
use afdo_live::perf::encode::{Encoder, Task};
use afdo_live::perf::record::{FileDescription, Mmap};

pub const CPU_CLOCK: (u32, u64) = (1, 0);
pub const PERIOD: u64 = 250_000;

/// The main thread of `pid` at `time`, under the event with id 1.
pub fn task(pid: u32, time: u64) -> Task {
    Task { id: 1, pid: Pid(pid), tid: Tid(pid), time }
}

/// A pipe with one timer event.
pub fn timer_stream() -> Encoder {
    let mut stream = Encoder::pipe();
    stream.event(1, CPU_CLOCK, PERIOD, false);
    stream
}

/// Adds `count` samples at `ip`, a nanosecond apart.
pub fn add_samples(stream: &mut Encoder, first: Task, ip: RuntimeAddress, count: u64) {
    for n in 0..count {
        stream.sample(Task { time: first.time + n, ..first }, ip, PERIOD, |out| out);
    }
}

/// A binary whose file is mapped whole at `base`.
pub struct Loaded {
    binary: Binary,
    symbols: Symbols,
    pub mmap: Mmap,
}

impl Loaded {
    pub fn new(path: &Path, base: u64) -> Self {
        let binary = Binary::open(path).unwrap();
        let file = FileDescription {
            path: path.into(),
            build_id: binary.elf.build_id.clone(),
            ..Default::default()
        };
        let length = path.metadata().unwrap().len().next_multiple_of(4096);
        let mmap = Mmap { start: base, length, offset: 0, executable: true, file };
        Self { symbols: Symbols::read(&binary, &Search::default()), binary, mmap }
    }

    /// The address of a function's first instruction.
    pub fn at(&self, function: &str) -> RuntimeAddress {
        let symbol = self.symbols.iter().find(|symbol| &*symbol.name == function).unwrap();
        RuntimeAddress(self.mmap.start + u64::from(self.binary.elf.file_offset(symbol.start).unwrap().0))
    }
}

/// What a source would make of the records of a pipe, up to any damage.
pub fn inputs(records: &[u8]) -> Vec<Input> {
    let (mut inputs, mut chunk) = (Vec::new(), Chunk::default());
    let _ = Decoder::new(Default::default(), 0).feed(records, &mut |item| match item {
        Item::Record(stamp, record) => chunk.push(stamp.time.unwrap_or(0), stamp.event, record),
        Item::Round => {
            chunk.settled = chunk.entries().last().map_or(0, |entry| entry.time);
            inputs.push(Input::Chunk(std::mem::take(&mut chunk)));
        }
        Item::Description(description) => {
            inputs.push(Input::Description(Description {
                events: description.events.list().into(),
                ..Default::default()
            }));
        }
    });
    inputs.push(Input::Chunk(chunk));
    inputs
}
