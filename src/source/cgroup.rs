//! Following a cgroup or a systemd unit. A restart removes the cgroup and makes another of that name, and
//! the kernel tells the events on the old one nothing, so the folders above it are watched.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use anyhow::{Context, bail};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

use super::feed::Feed;
use super::refusal;
use super::sampler::{self, Sampler, Scope};
use crate::address::{Pid, Tid};
use crate::ingest::chunk::Input;

/// Where systemd keeps the links that give a unit another name.
const UNIT_FOLDERS: [&str; 4] =
    ["/etc/systemd/system", "/run/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];

/// A cgroup, which need not exist yet.
#[derive(Clone, Debug)]
pub enum Group {
    /// That of a unit of the system's systemd, by its full name.
    Unit(String),
    /// The one at a path: in the file system, or as `/proc/PID/cgroup` gives it.
    Path(PathBuf),
}

/// A cgroup that is sampled whenever it exists.
pub struct Followed {
    /// With a path in the file system.
    group: Group,
    top: PathBuf,
    changes: Changes,
    /// The inode of the cgroup that the events are on. The kernel never gives one out twice.
    sampled: Option<u64>,
}

impl Followed {
    pub fn start(group: &Group, sampler: &mut Sampler, feed: &mut Feed) -> anyhow::Result<Self> {
        let (top, group) = prepare(group)?;
        let changes =
            Changes::new().context("cannot watch for cgroups; raise fs.inotify.max_user_instances")?;
        let mut followed = Self { group, top, changes, sampled: None };
        followed.look(sampler, feed)?;
        if followed.sampled.is_none() {
            feed.progress.is_waiting.store(true, Ordering::Relaxed);
            log::info!("waiting for {}, which is not running", followed.name());
        }
        Ok(followed)
    }

    pub fn handle(&self) -> BorrowedFd<'_> {
        self.changes.queue.as_fd()
    }

    /// Moves the events to the cgroup that now has the name.
    pub fn follow(&mut self, sampler: &mut Sampler, feed: &mut Feed, is_time_to_look: bool) {
        let before = self.sampled;
        if (self.changes.take() || is_time_to_look)
            && let Err(error) = self.look(sampler, feed)
        {
            feed.warn(format!("{error:#}"));
        }
        feed.progress.is_waiting.store(self.sampled.is_none(), Ordering::Relaxed);
        if self.sampled != before {
            log::info!("{} has {}", self.name(), if self.sampled.is_some() { "started" } else { "stopped" });
        }
    }

    fn look(&mut self, sampler: &mut Sampler, feed: &mut Feed) -> anyhow::Result<()> {
        let open = |path: PathBuf| {
            let folder = File::open(&path).ok()?;
            Some((folder.metadata().ok().filter(|meta| meta.is_dir())?.ino(), folder, path))
        };
        let found = self.find().and_then(open);
        if found.as_ref().map(|&(inode, ..)| inode) != self.sampled {
            sampler.close_all(feed);
            self.sampled = None;
            if let Some((inode, folder, path)) = found {
                match sampler.watch(Scope::Cgroup(folder.as_raw_fd())) {
                    Ok(()) => self.sampled = Some(inode),
                    Err(_) if !path.metadata().is_ok_and(|meta| meta.ino() == inode) => {
                        sampler.close_all(feed)
                    }
                    Err(error) => {
                        sampler.close_all(feed);
                        return Err(refusal::of_cgroup(&error, &self.name()));
                    }
                }
                // A parent that only forks is never sampled, and its children may be gone before we read their maps.
                members(path).into_iter().for_each(|id| feed.send(Input::Attached(Pid(id), Tid(id))));
            }
        }
        Ok(())
    }

    /// The cgroup's folder. Each folder that could gain or lose it is watched before it is read.
    fn find(&mut self) -> Option<PathBuf> {
        let before = std::mem::take(&mut self.changes.watches);
        let found = match &self.group {
            Group::Unit(name) => find_unit(&self.top, &true_name(name), &mut self.changes),
            Group::Path(path) => {
                let above: Vec<_> = path.ancestors().skip(1).filter(|up| up.starts_with(&self.top)).collect();
                above.iter().rev().for_each(|folder| self.changes.watch(folder));
                Some(path.clone())
            }
        };
        self.changes.drop_unused(before);
        found
    }

    fn name(&self) -> String {
        match &self.group {
            Group::Unit(name) => name.clone(),
            Group::Path(path) => format!("cgroup {}", path.display()),
        }
    }
}

/// Tests whether units can be sampled, and gives the top of their hierarchy.
pub fn probe() -> anyhow::Result<PathBuf> {
    prepare(&Group::Unit(String::new())).map(|(top, _)| top)
}

fn prepare(group: &Group) -> anyhow::Result<(PathBuf, Group)> {
    sampler::probe_cgroups().map_err(|error| refusal::of_cgroup(&error, "a cgroup"))?;
    locate(group, &String::from_utf8_lossy(&std::fs::read("/proc/self/mounts")?))
}

/// The top of the hierarchy in which `group` can be sampled, and the group with its whole path.
fn locate(group: &Group, mounts: &str) -> anyhow::Result<(PathBuf, Group)> {
    let mut hierarchies = Vec::new();
    for line in mounts.lines() {
        if let [_, top, kind @ ("cgroup" | "cgroup2"), options, ..] = line.split(' ').collect::<Vec<_>>()[..]
        {
            let has_perf = options.split(',').any(|option| option == "perf_event");
            hierarchies.push((Path::new(top), kind == "cgroup2", has_perf));
        }
    }
    let version_1 = hierarchies.iter().find(|&&(.., has_perf)| has_perf);
    let Some(&(top, ..)) = version_1.or(hierarchies.iter().find(|&&(_, is_version_2, _)| is_version_2))
    else {
        bail!(
            "no cgroup file system with perf events is mounted. Mount cgroup2 at /sys/fs/cgroup, or use --pid"
        )
    };
    let group = match group {
        Group::Unit(_) if version_1.is_some() => bail!(
            "this machine samples cgroups of version 1, among which systemd makes none for its units. \
             Boot with systemd.unified_cgroup_hierarchy=1, or use --pid"
        ),
        Group::Unit(_) => group.clone(),
        Group::Path(path) => match hierarchies.iter().find(|(mount, ..)| path.starts_with(mount)) {
            Some(&(mount, is_version_2, has_perf)) if has_perf || is_version_2 && version_1.is_none() => {
                return Ok((mount.into(), group.clone()));
            }
            Some(_) => bail!("{} cannot be sampled. Give a cgroup below {}", path.display(), top.display()),
            None => {
                let below = ["/sys/fs/cgroup", "/"].iter().find_map(|start| path.strip_prefix(start).ok());
                Group::Path(top.join(below.unwrap_or(path)))
            }
        },
    };
    Ok((top.into(), group))
}

/// The name that a unit's cgroup has, if `name` is an alias, as redis.service is of redis-server.service.
fn true_name(name: &str) -> String {
    let file = UNIT_FOLDERS.iter().find_map(|folder| Path::new(folder).join(name).canonicalize().ok());
    let same_kind = |file: &PathBuf| file.extension() == Path::new(name).extension();
    let linked = file.filter(same_kind).and_then(|file| Some(file.file_name()?.to_str()?.to_owned()));
    // An instance may be a link to its template.
    linked.filter(|linked| !linked.contains("@.")).unwrap_or(name.into())
}

/// Looks only in slices. Below a service, its user could make a cgroup with any unit's name.
fn find_unit(top: &Path, name: &str, changes: &mut Changes) -> Option<PathBuf> {
    let mut slices = vec![top.to_owned()];
    while let Some(slice) = slices.pop() {
        changes.watch(&slice);
        for child in children(&slice) {
            let Some(own) = child.file_name().and_then(|own| own.to_str()) else { continue };
            // systemd puts an underscore before a name that the kernel might use, such as memory.service.
            if own.strip_prefix('_').unwrap_or(own) == name {
                return Some(child);
            } else if own.ends_with(".slice") {
                slices.push(child);
            }
        }
    }
    None
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

/// The processes in a cgroup and below it. Those outside our pid namespace are listed as 0.
fn members(top: PathBuf) -> Vec<u32> {
    let (mut members, mut folders) = (Vec::new(), vec![top]);
    while let Some(folder) = folders.pop() {
        let listed = std::fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
        members.extend(listed.lines().filter_map(|id| id.parse::<u32>().ok()).filter(|&id| id != 0));
        folders.extend(children(&folder));
    }
    members
}

/// Says when a watched folder gains or loses an entry. A missed change is caught by the next timed look.
struct Changes {
    queue: Inotify,
    /// One for each folder that the last search passed through.
    watches: Vec<WatchDescriptor>,
}

impl Changes {
    fn new() -> nix::Result<Self> {
        Ok(Self {
            queue: Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?,
            watches: Vec::new(),
        })
    }

    fn watch(&mut self, folder: &Path) {
        self.watches
            .extend(self.queue.add_watch(folder, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE));
    }

    fn drop_unused(&self, earlier: Vec<WatchDescriptor>) {
        for watch in earlier.into_iter().filter(|watch| !self.watches.contains(watch)) {
            let _ = self.queue.rm_watch(watch);
        }
    }

    /// Whether anything has changed since the last call.
    fn take(&self) -> bool {
        self.queue.read_events().is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIFIED: &str = "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0";
    const HYBRID: &str =
        "cgroup /sys/fs/cgroup/cpu cgroup rw,cpu 0 0\ncgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0";

    fn place(path: &str, mounts: &str) -> String {
        match locate(&Group::Path(path.into()), mounts) {
            Ok((_, Group::Path(path))) => path.display().to_string(),
            other => other.unwrap_err().to_string(),
        }
    }

    #[test]
    fn a_cgroup_is_named_as_in_proc_or_in_the_file_system() {
        for path in ["/a/b", "a/b", "/sys/fs/cgroup/a/b"] {
            assert_eq!(place(path, UNIFIED), "/sys/fs/cgroup/a/b");
            assert_eq!(place(path, HYBRID), "/sys/fs/cgroup/unified/a/b");
        }
        assert_eq!(place("/sys/fs/cgroup/unified/a", HYBRID), "/sys/fs/cgroup/unified/a");
        assert!(place("/sys/fs/cgroup/cpu/a", HYBRID).ends_with("below /sys/fs/cgroup/unified"));
        assert!(place("/a", "").contains("--pid"));
    }

    #[test]
    fn where_perf_events_are_bound_to_version_1_only_its_cgroups_serve() {
        let mounts = format!("{HYBRID}\ncgroup /sys/fs/cgroup/perf_event cgroup rw,perf_event 0 0");
        assert_eq!(place("/docker/x", &mounts), "/sys/fs/cgroup/perf_event/docker/x");
        assert!(place("/sys/fs/cgroup/unified/a", &mounts).contains("cannot be sampled"));
        let error = locate(&Group::Unit("a.service".into()), &mounts).unwrap_err();
        assert!(error.to_string().contains("unified_cgroup_hierarchy"));
    }

    #[test]
    fn a_unit_is_found_in_any_slice_and_never_below_a_service() {
        let top = tempfile::tempdir().unwrap();
        let paths = [
            "system.slice/system-db.slice/db@1.service",
            "system.slice/_memory.service",
            "user.slice/user@1000.service/app.slice/web.service",
        ];
        paths.iter().for_each(|path| std::fs::create_dir_all(top.path().join(path)).unwrap());
        let mut changes = Changes::new().unwrap();
        let mut find = |name| find_unit(top.path(), name, &mut changes);
        assert_eq!(find("db@1.service"), Some(top.path().join(paths[0])));
        assert_eq!(find("memory.service"), Some(top.path().join(paths[1])));
        assert_eq!(find("web.service"), None);
        assert!(!changes.take());
        std::fs::create_dir(top.path().join("system.slice/web.service")).unwrap();
        assert!(changes.take());
    }
}
