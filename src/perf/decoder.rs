//! Cuts the data of a recording into records, however it arrives in pieces.
//!
//! perf's own records are dealt with here. The kernel's are passed on whole, with their event and time.

use anyhow::{Context, anyhow, ensure};
use zstd_safe::{DCtx, InBuffer, OutBuffer};

use super::event::Stamp;
use super::fields::Fields;
use super::header::Description;
use super::record::Header;

pub(super) const HEADER_ATTR: u32 = 64;
const HEADER_EVENT_TYPE: u32 = 65;
const HEADER_TRACING_DATA: u32 = 66;
const HEADER_BUILD_ID: u32 = 67;
pub(super) const FINISHED_ROUND: u32 = 68;
const AUXTRACE: u32 = 71;
const EVENT_UPDATE: u32 = 78;
const HEADER_FEATURE: u32 = 80;
const COMPRESSED: u32 = 81;
const COMPRESSED2: u32 = 83;
/// Types from here on are not known, and are passed on to be counted as such.
const FIRST_UNKNOWN: u32 = 85;

/// Room for the largest record, and for decompressing in large steps.
const INFLATED_SIZE: usize = 256 << 10;

/// What a recording consists of.
#[derive(Debug)]
pub enum Item<'a> {
    /// The description as it now stands. It comes before any record that depends on it.
    Description(&'a Description),
    /// A whole record.
    Record(Stamp, &'a [u8]),
    /// perf has read each ring once more. No record to come is older than the end of the round before.
    Round,
}

/// The state between two pieces of a recording.
pub struct Decoder {
    description: Description,
    described: bool,
    /// Bytes that follow the last record without being part of it, and have not yet come.
    payload: u64,
    /// All of a recording's compressed records are one zstd stream, and a record may straddle two.
    inflater: Option<(DCtx<'static>, Vec<u8>)>,
    consumed: u64,
    hardware_trace: bool,
}

impl Decoder {
    /// A decoder for the records that follow a header of `offset` bytes, which said `description`.
    pub fn new(description: Description, offset: u64) -> Self {
        Self {
            description,
            described: false,
            payload: 0,
            inflater: None,
            consumed: offset,
            hardware_trace: false,
        }
    }

    /// How far into the recording the last whole record ended.
    pub fn position(&self) -> u64 {
        self.consumed
    }

    /// Whether the recording holds a hardware trace that perf has not turned into samples.
    pub fn saw_hardware_trace(&self) -> bool {
        self.hardware_trace
    }

    /// Whether a payload or a compressed record is still incomplete.
    pub fn is_mid_record(&self) -> bool {
        self.payload > 0 || self.inflater.as_ref().is_some_and(|(_, inflated)| !inflated.is_empty())
    }

    /// Passes on the whole records at the start of `bytes`, and says how many bytes they took.
    /// After an error, nothing more can be read: there is no way to find the next record.
    pub fn feed(&mut self, bytes: &[u8], sink: &mut impl FnMut(Item)) -> anyhow::Result<usize> {
        let mut used = 0;
        loop {
            let skipped = self.payload.min((bytes.len() - used) as u64);
            self.payload -= skipped;
            self.consumed += skipped;
            used += skipped as usize;
            let Some((header, record)) = first_record(&bytes[used..])? else {
                return Ok(used);
            };
            match header.kind {
                COMPRESSED => self.inflate(&record[Header::SIZE..], sink)?,
                COMPRESSED2 => {
                    let mut fields = Fields::at(record, Header::SIZE);
                    let data = fields.u64().and_then(|size| fields.take(size));
                    self.inflate(data.context("a compressed record is damaged")?, sink)?;
                }
                _ => self.record(header, record, sink)?,
            }
            used += header.size;
            self.consumed += header.size as u64;
        }
    }

    #[inline]
    fn record(&mut self, header: Header, record: &[u8], sink: &mut impl FnMut(Item)) -> anyhow::Result<()> {
        match header.kind {
            FINISHED_ROUND => sink(Item::Round),
            HEADER_ATTR..FIRST_UNKNOWN => self.perf_record(header, record)?,
            kind => {
                if !std::mem::replace(&mut self.described, true) {
                    sink(Item::Description(&self.description));
                }
                let unstamped = Stamp { event: None, time: None };
                let stamp = if kind < HEADER_ATTR {
                    self.description.events.stamp(header, record)
                } else {
                    unstamped
                };
                sink(Item::Record(stamp, record));
            }
        }
        Ok(())
    }

    fn perf_record(&mut self, header: Header, record: &[u8]) -> anyhow::Result<()> {
        const UPDATE_NAME: u64 = 2;
        let mut fields = Fields::at(record, Header::SIZE);
        let text = |fields: &Fields| String::from_utf8_lossy(fields.text()).into_owned();
        let changed = match header.kind {
            HEADER_ATTR => {
                let size = Fields::at(fields.0, 4).u32().unwrap_or(0).max(64);
                let attr = fields.take(size.into()).unwrap_or_default();
                Some(self.description.add_event(attr, fields.0)?)
            }
            HEADER_EVENT_TYPE => fields.u64().and_then(|config| {
                let events = self.description.events.list_mut();
                events.iter_mut().find(|event| event.config == config).map(|event| event.name = text(&fields))
            }),
            EVENT_UPDATE => (fields.u64().filter(|&kind| kind == UPDATE_NAME).and(fields.u64()))
                .and_then(|id| self.description.events.with_id(id))
                .map(|event| event.name = text(&fields)),
            HEADER_FEATURE => fields.u64().map(|feature| _ = self.description.add_feature(feature, fields.0)),
            HEADER_BUILD_ID => self.description.add_build_id(record),
            HEADER_TRACING_DATA => {
                self.payload = fields.u32().unwrap_or(0).into();
                None
            }
            AUXTRACE => {
                self.payload = fields.u64().unwrap_or(0);
                self.hardware_trace = true;
                None
            }
            _ => None,
        };
        self.described &= changed.is_none();
        Ok(())
    }

    fn inflate(&mut self, compressed: &[u8], sink: &mut impl FnMut(Item)) -> anyhow::Result<()> {
        let fresh = || (DCtx::create(), Vec::with_capacity(INFLATED_SIZE));
        let (mut context, mut inflated) = self.inflater.take().unwrap_or_else(fresh);
        let mut input = InBuffer::around(compressed);
        loop {
            let kept = inflated.len();
            context.decompress_stream(&mut OutBuffer::around_pos(&mut inflated, kept), &mut input).map_err(
                |code| anyhow!("compressed data is damaged ({})", zstd_safe::get_error_name(code)),
            )?;
            let drained = input.pos == compressed.len() && inflated.len() < inflated.capacity();
            let mut used = 0;
            while let Some((header, record)) = first_record(&inflated[used..])? {
                self.record(header, record, sink)?;
                used += header.size;
            }
            inflated.drain(..used);
            if drained {
                self.inflater = Some((context, inflated));
                return Ok(());
            }
        }
    }
}

/// The record at the start of `bytes`, once all of it has come.
#[inline]
fn first_record(bytes: &[u8]) -> anyhow::Result<Option<(Header, &[u8])>> {
    let Some(header) = Header::parse(bytes) else {
        return Ok(None);
    };
    ensure!(header.size >= Header::SIZE && header.kind <= u16::MAX.into(), "what follows is not a record");
    Ok(bytes.get(..header.size).map(|record| (header, record)))
}
