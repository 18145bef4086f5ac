//! The ways in. Each source turns its input into the same [`Input`](crate::ingest::chunk::Input)s.

mod attach;
pub(crate) mod capabilities;
pub(crate) mod cgroup;
pub mod feed;
mod launch;
mod live;
pub mod machine;
pub mod plan;
mod refusal;
mod ring;
pub(crate) mod sampler;
mod spelling;
mod stream;
mod traces;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

pub use self::cgroup::Group;
use self::feed::Feed;
pub use self::launch::Inheritance;
use self::plan::Sampling;
use crate::address::Pid;

/// Where samples come from.
#[derive(Clone, Debug)]
pub enum Source {
    /// Recordings that perf has made.
    Files(Vec<PathBuf>),
    /// A recording on standard input, which perf may still be making.
    Stdin,
    /// Perf events that we open ourselves.
    Live(Target, Sampling),
}

/// What a live recording watches.
#[derive(Clone, Debug)]
pub enum Target {
    /// Running processes, with their threads and descendants.
    Processes(Vec<Pid>),
    /// All processes of a cgroup, whenever it exists.
    Group(Group),
    /// A command to launch, with its arguments.
    Command(Vec<OsString>, Inheritance),
}

impl Source {
    /// Feeds everything in, until the input ends or a stop is asked for. Gives the exit status of a
    /// launched command that failed.
    pub fn run(&self, feed: &mut Feed) -> anyhow::Result<Option<u8>> {
        // A live source is ready once it has attached.
        feed.progress.is_ready.store(!matches!(self, Self::Live(..)), Ordering::Release);
        match self {
            Self::Files(paths) => stream::read_files(paths, feed).map(|()| None),
            Self::Stdin => stream::read_stdin(feed).map(|()| None),
            Self::Live(target, sampling) => live::record(target, sampling, feed),
        }
    }
}
