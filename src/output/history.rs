//! `history/`: a folder for each roll, under a name that never repeats. Its files are hard links, so one
//! that has not changed takes no more room.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use nix::sys::statvfs::statvfs;

/// The folder's name.
pub const FOLDER: &str = "history";

/// The rolls in `history`, oldest first. Whatever else lies there is not ours.
pub fn rolls(history: &Path) -> Vec<PathBuf> {
    let entries = history.read_dir().into_iter().flatten().flatten();
    let mut rolls: Vec<_> =
        entries.map(|entry| entry.path()).filter(|path| time_of(path).is_some()).collect();
    rolls.sort();
    rolls
}

/// Where the next roll goes.
pub fn next_roll(history: &Path) -> PathBuf {
    // The clock may have been set back.
    let after_last = rolls(history).last().and_then(|last| Some(time_of(last)? + Duration::from_micros(1)));
    history.join(time_name(SystemTime::now().max(after_last.unwrap_or(SystemTime::UNIX_EPOCH))))
}

/// `time` as part of a file name. Such names sort by time.
pub fn time_name(time: SystemTime) -> String {
    const LAST_WRITABLE: Duration = Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_micros(time.min(SystemTime::UNIX_EPOCH + LAST_WRITABLE))
        .to_string()
        .replace(':', "")
}

fn time_of(roll: &Path) -> Option<SystemTime> {
    let name = roll.file_name()?.to_str()?;
    humantime::parse_rfc3339(&format!("{}:{}:{}", name.get(..13)?, name.get(13..15)?, name.get(15..)?)).ok()
}

/// Gives a file a second name, or on a file system without hard links, a copy.
pub fn link(file: &Path, name: &Path) -> io::Result<()> {
    fs::hard_link(file, name).or_else(|_| fs::copy(file, name).map(drop))
}

/// The rolls to drop so that `keep` are left, within `quota` bytes and with room on the disk for more.
/// The newest has the published files, and so costs nothing to keep. `pinned` is the next to be kept.
pub fn surplus(history: &Path, keep: usize, quota: u64, pinned: Option<&Path>) -> Vec<PathBuf> {
    let mut rolls = rolls(history);
    rolls.reverse();
    if let Some(at) = rolls.iter().position(|roll| Some(&**roll) == pinned).filter(|&at| at > 0) {
        rolls[1..=at].rotate_right(1);
    }
    let mut seen = BTreeSet::new();
    let mut size = |roll: &PathBuf| -> u64 {
        let files = roll.read_dir().into_iter().flatten().flatten().flat_map(|entry| entry.metadata());
        files.filter(|file| seen.insert(file.ino())).map(|file| file.len()).sum()
    };
    let sizes: Vec<_> = rolls.iter().map(&mut size).collect();
    // A disk that our own history had filled would never take the roll that makes room on it.
    let free = statvfs(history)
        .map_or(u64::MAX, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()));
    let reserve = 2 * sizes.first().unwrap_or(&0);
    let quota = quota.min(free.saturating_add(sizes.iter().sum()).saturating_sub(reserve));
    let fitting = (1..=sizes.len()).scan(0, |sum, count| {
        *sum += sizes[count - 1];
        (count == 1 || *sum <= quota).then_some(())
    });
    rolls.split_off(fitting.count().min(keep))
}
