//! What perf writes about a recording, as against what the kernel writes: in a file's header and
//! feature sections, or in records of its own in a pipe.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use foldhash::HashMap;
use perf_event_open_sys::bindings as sys;

use super::event::{Event, Events, MAX_EVENTS};
use super::fields::Fields;
use super::record::{Header, build_id};
use crate::binary::identity::BuildId;

/// The bytes that start both of perf's formats.
pub const MAGIC: &[u8; 8] = b"PERFILE2";

/// The size of a pipe's header, which is also enough to tell it from a file's.
pub const PIPE_HEADER_SIZE: usize = 16;

/// The largest header section. A build id table of 100,000 files has about 15 MiB.
const MAX_SECTION: u64 = 64 << 20;

/// The most build ids, and the most event ids, that a recording may declare.
const MAX_IDS: usize = 1 << 22;

const FEATURE_BUILD_ID: u64 = 2;
const FEATURE_EVENT_DESC: u64 = 12;
const FEATURE_SAMPLE_TIME: u64 = 21;

/// Which of perf's formats starts with `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// A header that points to sections.
    File,
    /// Records alone.
    Pipe,
}

impl Layout {
    /// Tells the formats apart by the first [`PIPE_HEADER_SIZE`] bytes, or all there are.
    pub fn of(start: &[u8]) -> anyhow::Result<Self> {
        ensure!(!start.is_empty(), "it is empty. See whether `perf record` failed, and record again");
        let mut fields = Fields(start);
        match (fields.take(8), fields.u64()) {
            (Some(magic), Some(16)) if magic == MAGIC => Ok(Self::Pipe),
            (Some(magic), Some(_)) if magic == MAGIC => Ok(Self::File),
            (Some(magic), None) if magic == MAGIC => bail!("it is cut short in its header. Record again"),
            (Some(b"2ELIFREP"), _) => {
                bail!("it was recorded on a big-endian machine, which is not supported")
            }
            (Some(b"PERFFILE"), _) => {
                bail!(
                    "it is in the first format of perf, which was replaced in 2012. Rewrite it with `perf inject`"
                )
            }
            _ => bail!(
                "it is not perf data, which starts with PERFILE2. Give what `perf record` wrote, \
                 not text from `perf script`, and unpack it if it is compressed"
            ),
        }
    }
}

/// What is known about a recording apart from its records.
#[derive(Debug, Default)]
pub struct Description {
    /// Its events.
    pub events: Events,
    /// The build ids of its user-mode binaries, by path.
    pub build_ids: HashMap<PathBuf, BuildId>,
    /// The time of its last sample, or zero if it does not say.
    pub last_sample: u64,
    ids: usize,
}

/// A file's header, read.
#[derive(Debug)]
pub struct FileHeader {
    /// What it says.
    pub description: Description,
    /// Where the records are. It may reach past the end of a file that was cut short.
    pub data: Range<u64>,
}

impl FileHeader {
    /// Reads the header of a file of `size` bytes, through `read`, which gives a range that lies in the file.
    pub fn parse(size: u64, read: impl Fn(Range<u64>) -> std::io::Result<Vec<u8>>) -> anyhow::Result<Self> {
        const DAMAGED: &str = "its header is damaged or cut short. Record again, or copy the file again";
        let section = |offset: u64, length: u64| {
            let end = offset.checked_add(length).filter(|&end| end <= size && length <= MAX_SECTION);
            anyhow::Ok(read(offset..end.context(DAMAGED)?)?)
        };
        let pointed_to =
            |mut fields: Fields| section(fields.u64().context(DAMAGED)?, fields.u64().context(DAMAGED)?);
        let head = section(0, 104)?;
        let word = |index: usize| Fields::at(&head, 8 * index).u64().unwrap_or(0);
        let (attr_size, data_offset, data_size, features) = (word(2) as usize, word(5), word(6), word(9));
        ensure!(attr_size >= sys::PERF_ATTR_SIZE_VER0 as usize + 16 && data_offset <= size, DAMAGED);

        let mut description = Description::default();
        for entry in section(word(3), word(4))?.chunks_exact(attr_size) {
            let (attr, ids) = entry.split_at(attr_size - 16);
            description.add_event(attr, &pointed_to(Fields(ids))?)?;
        }
        ensure!(!description.events.list().is_empty(), DAMAGED);

        // A perf that is killed leaves the size zero, and its records run to the end of the file.
        let end = if data_size == 0 { size } else { data_offset.saturating_add(data_size) };
        let present = (0..64).filter(|feature| features >> feature & 1 == 1);
        for (index, feature) in (0..).zip(present) {
            // The features follow the records, so a cut file has lost them. Its records are still good.
            if [FEATURE_BUILD_ID, FEATURE_EVENT_DESC, FEATURE_SAMPLE_TIME].contains(&feature)
                && let Ok(bytes) =
                    section(end.saturating_add(16 * index), 16).and_then(|at| pointed_to(Fields(&at)))
            {
                description.add_feature(feature, &bytes);
            }
        }
        Ok(Self { description, data: data_offset..end })
    }
}

impl Description {
    pub(super) fn add_event(&mut self, attr: &[u8], ids: &[u8]) -> anyhow::Result<()> {
        let event = Event::parse(attr).context("an event's description is damaged. Record again")?;
        self.ids += ids.len() / 8;
        let index = self.events.add(event).filter(|_| self.ids <= MAX_IDS).with_context(|| {
            format!("it has over {MAX_EVENTS} events or {MAX_IDS} event ids. Record fewer events")
        })?;
        Fields(ids).into_words().for_each(|id| self.events.assign(id, index));
        Ok(())
    }

    /// Takes in a feature. One that is damaged gives what can be read of it, as none is essential.
    pub(super) fn add_feature(&mut self, feature: u64, bytes: &[u8]) -> Option<()> {
        let mut fields = Fields(bytes);
        match feature {
            FEATURE_BUILD_ID => loop {
                let size = Header::parse(fields.0)?.size;
                self.add_build_id(fields.take(size as u64)?)?;
            },
            FEATURE_EVENT_DESC => {
                let (count, attr_size) = (fields.u32()?, fields.u32()?);
                for index in 0..count as usize {
                    fields.take(attr_size.into())?;
                    let (ids, name) = (fields.u32()?, fields.sized_text()?);
                    let id = Fields(fields.words(ids.into())?).u64();
                    let event = match id.and_then(|id| self.events.with_id(id)) {
                        Some(event) => event,
                        None => self.events.list_mut().get_mut(index)?,
                    };
                    event.name = name;
                }
            }
            FEATURE_SAMPLE_TIME => self.last_sample = Fields::at(bytes, 8).u64()?,
            _ => {}
        }
        Some(())
    }

    pub(super) fn add_build_id(&mut self, record: &[u8]) -> Option<()> {
        const HAS_SIZE: u32 = 1 << 15;
        let misc = Header::parse(record)?.misc;
        let mut fields = Fields::at(record, Header::SIZE + 4);
        let (field, size) = (fields.take(20)?, fields.u32()? as u8);
        if misc & sys::PERF_RECORD_MISC_CPUMODE_MASK != sys::PERF_RECORD_MISC_KERNEL
            && self.build_ids.len() < MAX_IDS
            && let Some(id) = build_id(field, if misc & HAS_SIZE != 0 { size } else { 20 })
        {
            self.build_ids.insert(OsStr::from_bytes(fields.text()).into(), id);
        }
        Some(())
    }
}
