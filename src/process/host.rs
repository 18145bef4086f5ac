//! What `/proc` says about a process that runs on this machine.
//!
//! A process is reached through one of its threads: the leader's entries are empty once it has exited.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use foldhash::HashMap;

use crate::address::{Pid, Tid};
use crate::perf::record::{FileDescription, Mmap};

/// The threads of a process; none if it is gone.
pub fn threads(pid: Pid) -> Vec<Tid> {
    let entries = std::fs::read_dir(format!("/proc/{}/task", pid.0)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Tid)).collect()
}

/// Whether a process or thread exists.
pub fn exists(id: u32) -> bool {
    Path::new(&format!("/proc/{id}")).exists()
}

/// `roots` and all their descendants, apart from ourselves.
pub fn family(roots: &[Pid]) -> Vec<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::default();
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    for stat in all.filter_map(|process| process.stat().ok()) {
        children.entry(Pid(stat.ppid as u32)).or_default().push(Pid(stat.pid as u32));
    }
    let (mut family, mut unvisited) = (Vec::new(), roots.to_vec());
    while let Some(pid) = unvisited.pop() {
        if pid.0 != std::process::id() {
            unvisited.extend(children.remove(&pid).unwrap_or_default());
            family.push(pid);
        }
    }
    family.sort();
    family.dedup();
    family
}

/// The mappings of a thread's process, as mmap records would give them; none if they cannot be read.
pub fn maps(tid: Tid) -> Vec<Mmap> {
    let text = std::fs::read(format!("/proc/{}/maps", tid.0)).unwrap_or_default();
    // Under chroot this file has paths from our root, while records have them from the process's.
    let root = std::fs::read_link(format!("/proc/{}/root", tid.0)).unwrap_or_default();
    let from_its_root = |mut mmap: Mmap| {
        if let Ok(inside) = mmap.file.path.strip_prefix(&root)
            && root.parent().is_some()
        {
            mmap.file.path = Path::new("/").join(inside);
        }
        mmap
    };
    text.split(|&byte| byte == b'\n').filter_map(parse_map).map(from_its_root).collect()
}

// Paths are any bytes, and procfs gives up on the whole file when one is not UTF-8.
fn parse_map(line: &[u8]) -> Option<Mmap> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let ((start, end), access, offset) = (field()?.split_once('-')?, field()?, field()?);
    let ((major, minor), inode) = (field()?.split_once(':')?, field()?.parse().ok()?);
    let path = match fields.next().unwrap_or_default().trim_ascii_start() {
        [] => "//anon".into(),
        name => OsStr::from_bytes(name).into(),
    };
    Some(Mmap {
        start: hex(start)?,
        length: hex(end)?.checked_sub(hex(start)?)?,
        offset: hex(offset)?,
        executable: access.contains('x'),
        file: FileDescription {
            path,
            device: (hex(major)? as u32, hex(minor)? as u32),
            inode,
            ..Default::default()
        },
    })
}

/// The links in `/proc` that may lead to a mapped file, even one that has been deleted or replaced.
pub fn links_to(tid: Tid, is_wanted: impl Fn(&Mmap) -> bool) -> impl Iterator<Item = PathBuf> {
    let mapped =
        std::iter::once_with(move || Some(link_to_mapped(tid, &maps(tid).into_iter().find(is_wanted)?)));
    [format!("/proc/{}/exe", tid.0).into()].into_iter().chain(mapped.flatten())
}

/// The link to the file behind one mapping. Following it needs CAP_CHECKPOINT_RESTORE.
pub fn link_to_mapped(tid: Tid, mmap: &Mmap) -> PathBuf {
    format!("/proc/{}/map_files/{:x}-{:x}", tid.0, mmap.start, mmap.start + mmap.length).into()
}

/// The bytes at `address` in a thread's process. Reading faults the page in, so ask only where code has run.
pub fn memory<const N: usize>(tid: Tid, address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    File::open(format!("/proc/{}/mem", tid.0)).ok()?.read_exact_at(&mut bytes, address).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_spaces_and_odd_bytes() {
        let mmap = parse_map(b"00401000-00b02000 r-xp 00001000 fe:01 77     /my app/\xff (deleted)").unwrap();
        assert_eq!(
            (mmap.start, mmap.length, mmap.offset, mmap.executable),
            (0x40_1000, 0x70_1000, 0x1000, true)
        );
        assert_eq!((mmap.file.device, mmap.file.inode), ((0xfe, 1), 77));
        assert_eq!(mmap.file.path.as_os_str().as_bytes(), b"/my app/\xff (deleted)");
        assert_eq!(parse_map(b"1000-2000 rwxp 00000000 00:00 0 ").unwrap().file.path, Path::new("//anon"));
    }
}
