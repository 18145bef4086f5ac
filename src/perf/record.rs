//! The kernel's records other than samples.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use perf_event_open_sys::bindings as sys;

use super::fields::Fields;
use crate::address::{Pid, Tid};
use crate::binary::identity::BuildId;

/// The eight bytes that start every record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The `PERF_RECORD_*` type.
    pub kind: u32,
    /// The `PERF_RECORD_MISC_*` flags.
    pub misc: u32,
    /// The size of the whole record.
    pub size: usize,
}

impl Header {
    /// The size of a header, and so of the smallest record.
    pub const SIZE: usize = 8;

    /// Reads the header at the start of `bytes`.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let word = Fields(bytes).u64()?;
        Some(Self { kind: word as u32, misc: u32::from((word >> 32) as u16), size: (word >> 48) as usize })
    }
}

/// What a recording says about a mapped file. Numbers that it does not give are zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileDescription {
    /// The path as the kernel prints it, or a name such as `//anon`.
    pub path: PathBuf,
    /// The major and minor device numbers.
    pub device: (u32, u32),
    /// The inode number.
    pub inode: u64,
    /// What tells apart the files that have had that inode number.
    pub generation: u64,
    /// The build id, cut or padded as [`BuildId::matches`] expects.
    pub build_id: Option<BuildId>,
}

impl FileDescription {
    /// The path without the mark that the kernel gives to that of a deleted file.
    pub fn former_path(&self) -> &Path {
        let name = self.path.as_os_str().as_bytes();
        Path::new(OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)))
    }
}

/// A new mapping, which replaces whatever lay in its range.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mmap {
    /// Its first address.
    pub start: u64,
    /// Its size in bytes.
    pub length: u64,
    /// The file offset of `start`. It means nothing for anonymous memory.
    pub offset: u64,
    /// Whether code can run in it.
    pub executable: bool,
    /// What is mapped.
    pub file: FileDescription,
}

/// A record that says something about the recorded processes or the recording.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants are the kernel's record types")]
pub enum Record {
    Mmap {
        pid: Pid,
        tid: Tid,
        mmap: Mmap,
    },
    Comm {
        pid: Pid,
        tid: Tid,
        name: Vec<u8>,
        exec: bool,
    },
    /// `made_up` marks those that perf writes for tasks that ran before it started.
    Fork {
        pid: Pid,
        tid: Tid,
        parent: Pid,
        made_up: bool,
    },
    Exit {
        pid: Pid,
        tid: Tid,
    },
    Lost {
        records: u64,
    },
    LostSamples {
        samples: u64,
    },
    Throttle,
    Switch,
    Namespaces,
    /// A known record that has no bearing on a profile.
    Irrelevant,
    Unknown,
}

impl Record {
    /// Reads a whole record. Gives `None` if it is too short for its type.
    pub fn parse(header: Header, record: &[u8]) -> Option<Self> {
        let mut fields = Fields::at(record, Header::SIZE);
        let flag = |bit| header.misc & bit != 0;
        Some(match header.kind {
            sys::PERF_RECORD_MMAP | sys::PERF_RECORD_MMAP2 => {
                let mode = header.misc & sys::PERF_RECORD_MISC_CPUMODE_MASK;
                if !matches!(mode, sys::PERF_RECORD_MISC_USER | sys::PERF_RECORD_MISC_CPUMODE_UNKNOWN) {
                    return Some(Self::Irrelevant);
                }
                Self::Mmap {
                    pid: Pid(fields.u32()?),
                    tid: Tid(fields.u32()?),
                    mmap: parse_mmap(header, fields)?,
                }
            }
            sys::PERF_RECORD_COMM => Self::Comm {
                pid: Pid(fields.u32()?),
                tid: Tid(fields.u32()?),
                name: fields.text().into(),
                exec: flag(sys::PERF_RECORD_MISC_COMM_EXEC),
            },
            sys::PERF_RECORD_FORK | sys::PERF_RECORD_EXIT => {
                let (pid, parent, tid) = (Pid(fields.u32()?), Pid(fields.u32()?), Tid(fields.u32()?));
                match header.kind {
                    sys::PERF_RECORD_EXIT => Self::Exit { pid, tid },
                    _ => Self::Fork { pid, tid, parent, made_up: flag(sys::PERF_RECORD_MISC_FORK_EXEC) },
                }
            }
            sys::PERF_RECORD_LOST => Self::Lost { records: fields.u64().and(fields.u64())? },
            sys::PERF_RECORD_LOST_SAMPLES => Self::LostSamples { samples: fields.u64()? },
            sys::PERF_RECORD_THROTTLE => Self::Throttle,
            sys::PERF_RECORD_SWITCH | sys::PERF_RECORD_SWITCH_CPU_WIDE => Self::Switch,
            sys::PERF_RECORD_NAMESPACES => Self::Namespaces,
            1..sys::PERF_RECORD_MAX => Self::Irrelevant,
            _ => Self::Unknown,
        })
    }
}

fn parse_mmap(header: Header, mut fields: Fields) -> Option<Mmap> {
    let (start, length, offset) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let mut executable = header.misc & sys::PERF_RECORD_MISC_MMAP_DATA == 0;
    let mut file = FileDescription::default();
    if header.kind == sys::PERF_RECORD_MMAP2 {
        if header.misc & sys::PERF_RECORD_MISC_MMAP_BUILD_ID != 0 {
            let size = fields.u32()? as u8;
            file.build_id = build_id(fields.take(20)?, size);
        } else {
            (file.device, file.inode, file.generation) =
                ((fields.u32()?, fields.u32()?), fields.u64()?, fields.u64()?);
        }
        // Before Linux 3.16 the protection was left zero.
        let protection = fields.u64()? as i32;
        executable &= protection == 0 || protection & libc::PROT_EXEC != 0;
    }
    file.path = OsStr::from_bytes(fields.text()).into();
    Some(Mmap { start, length, offset, executable, file })
}

/// The first `size` bytes of a build id field, unless the field was left blank.
pub(super) fn build_id(field: &[u8], size: u8) -> Option<BuildId> {
    let id = &field[..field.len().min(size.into())];
    id.iter().any(|&byte| byte != 0).then(|| BuildId(id.into()))
}
