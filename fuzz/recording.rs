//! Takes any bytes as a recording, from its header to its counts. Nothing may panic, hang or grow.
#![no_main]

use afdo_live::ingest::Ingest;
use afdo_live::ingest::chunk::{Chunk, Description, Input};
use afdo_live::perf::decoder::{Decoder, Item};
use afdo_live::perf::header::{FileHeader, Layout, PIPE_HEADER_SIZE};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let part = |range: std::ops::Range<u64>| &data[range.start as usize..data.len().min(range.end as usize)];
    let (description, records) = match Layout::of(data) {
        Ok(Layout::Pipe) => (Default::default(), &data[PIPE_HEADER_SIZE..]),
        Ok(Layout::File) => match FileHeader::parse(data.len() as u64, |range| Ok(part(range).into())) {
            Ok(header) => (header.description, part(header.data)),
            Err(_) => return,
        },
        Err(_) => return,
    };
    let (mut ingest, mut chunk) = (Ingest::new(Default::default()), Chunk::default());
    let _ = Decoder::new(description, 0).feed(records, &mut |item| match item {
        Item::Record(stamp, record) if chunk.size() < 1 << 20 => chunk.push(stamp.time.unwrap_or(0), stamp.event, record),
        Item::Description(description) => {
            let events = description.events.list().into();
            ingest.push(Input::Description(Description { events, ..Default::default() }), drop);
        }
        Item::Record(..) | Item::Round => {
            chunk.settled = chunk.entries().first().map_or(0, |entry| entry.time);
            ingest.push(Input::Chunk(std::mem::take(&mut chunk)), drop);
        }
    });
    ingest.push(Input::Chunk(chunk), drop);
    ingest.roll();
    ingest.push(Input::End, drop);
});
