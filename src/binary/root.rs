//! Opening files whose names and contents are not ours to trust.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::Mode;

/// The directory that `/` means for a path.
#[derive(Clone, Debug)]
pub enum Root {
    /// Our own.
    Own,
    /// Another process's. No path or symlink leads out of it.
    Foreign(Arc<OwnedFd>),
}

/// Finds a file without opening it, since opening a FIFO blocks and opening a device can act on it.
const FIND: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

impl Root {
    /// The root of the process or thread that `/proc` lists under `id`.
    pub fn of_process(id: u32) -> io::Result<Self> {
        let link = format!("/proc/{id}/root");
        let directory = File::from(open(link.as_str(), FIND | OFlag::O_DIRECTORY, Mode::empty())?);
        let place = |meta: std::fs::Metadata| (meta.dev(), meta.ino());
        let same = |theirs: &str, ours: &str| {
            io::Result::Ok(place(Path::new(theirs).metadata()?) == place(Path::new(ours).metadata()?))
        };
        let ours = same(&link, "/")? && same(&format!("/proc/{id}/ns/mnt"), "/proc/self/ns/mnt")?;
        Ok(if ours { Self::Own } else { Self::Foreign(Arc::new(directory.into())) })
    }

    /// Opens `path` for reading if it is a regular file.
    pub fn open(&self, path: &Path) -> io::Result<File> {
        let found = File::from(match self {
            Self::Own => open(path, FIND, Mode::empty())?,
            Self::Foreign(root) => {
                let inside = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
                openat2(root, path, OpenHow::new().flags(FIND).resolve(inside))?
            }
        });
        // Files under /proc claim to be regular and empty, and some block when read.
        let meta = found.metadata()?;
        if !meta.is_file() || meta.len() == 0 {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is empty, or not a regular file"));
        }
        // Its owner may hold a lease on it, for which a plain open would wait 45 s.
        File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(format!("/proc/self/fd/{}", found.as_raw_fd()))
    }
}
