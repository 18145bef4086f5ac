//! The output folder. A file in it is always whole: it is written under another name, synced, and renamed.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::anyhow;

/// Starts the name of whatever is still being written.
const PARTIAL: &str = ".partial-";

/// Where the folder is, and what bounds it.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where it is.
    pub path: PathBuf,
    /// The rolls kept in `history/`.
    pub keep: usize,
    /// The bytes that it may hold.
    pub quota: u64,
}

/// See the module's description.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    /// The rolls kept in `history/`.
    keep: usize,
}

impl Folder {
    /// Makes the folder if need be, closed to other users, and checks that it can be written to.
    pub fn open(path: &Path, keep: usize) -> anyhow::Result<Self> {
        let folder = Self { path: path.into(), keep };
        let made = DirBuilder::new().recursive(true).mode(0o750).create(path);
        made.and_then(|()| folder.temporary().map(drop)).map_err(|error| folder.explain(error))?;
        Ok(folder)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Publishes one roll's `files`, by name, and keeps them in `history/`. If one cannot be written, none is published.
    pub fn publish_roll(&self, files: &[(String, Vec<u8>)]) -> anyhow::Result<()> {
        self.publish_all(files).and_then(|()| self.remember(files)).map_err(|error| self.explain(error))
    }

    /// Publishes a file that has no history.
    pub fn publish(&self, name: &str, bytes: Vec<u8>) -> anyhow::Result<()> {
        self.publish_all(&[(name.into(), bytes)]).map_err(|error| self.explain(error))
    }

    fn publish_all(&self, files: &[(String, Vec<u8>)]) -> io::Result<()> {
        let write = |(_, bytes): &(String, Vec<u8>)| {
            let mut file = self.temporary()?;
            file.write_all(bytes).and_then(|()| file.as_file().sync_data()).map(|()| file.into_temp_path())
        };
        let written: io::Result<Vec<_>> = files.iter().map(write).collect();
        for (temporary, (name, _)) in written?.into_iter().zip(files) {
            temporary.persist(self.path.join(name))?;
        }
        File::open(&self.path)?.sync_all()
    }

    fn temporary(&self) -> io::Result<tempfile::NamedTempFile> {
        tempfile::Builder::new()
            .prefix(PARTIAL)
            .permissions(Permissions::from_mode(0o644))
            .tempfile_in(&self.path)
    }

    /// Gives the files just published a second name that is never used again, and drops the oldest rolls.
    fn remember(&self, files: &[(String, Vec<u8>)]) -> io::Result<()> {
        let history = self.path.join("history");
        fs::create_dir_all(&history)?;
        let mut rolls = self.rolls()?;
        if self.keep > 0 {
            let roll = tempfile::Builder::new()
                .prefix(PARTIAL)
                .permissions(Permissions::from_mode(0o755))
                .tempdir_in(&history)?;
            for (name, _) in files {
                let (published, kept) = (self.path.join(name), roll.path().join(name));
                fs::hard_link(&published, &kept).or_else(|_| fs::copy(&published, &kept).map(drop))?;
            }
            // The clock may have been set back.
            let after_last = rolls.last().map(|(time, _)| *time + Duration::from_micros(1));
            let time = SystemTime::now().max(after_last.unwrap_or(SystemTime::UNIX_EPOCH));
            let path = history.join(humantime::format_rfc3339_micros(time).to_string().replace(':', ""));
            fs::rename(roll.keep(), &path)?;
            rolls.push((time, path));
        }
        rolls.iter().rev().skip(self.keep).try_for_each(|(_, path)| fs::remove_dir_all(path))
    }

    /// The rolls in `history/`, oldest first. Whatever else lies there is not ours.
    fn rolls(&self) -> io::Result<Vec<(SystemTime, PathBuf)>> {
        let roll = |path: PathBuf| {
            let name = path.file_name()?.to_str()?;
            let time = format!("{}:{}:{}", name.get(..13)?, name.get(13..15)?, name.get(15..)?);
            Some((humantime::parse_rfc3339(&time).ok()?, path))
        };
        let mut rolls: Vec<_> =
            self.path.join("history").read_dir()?.flatten().filter_map(|entry| roll(entry.path())).collect();
        rolls.sort();
        Ok(rolls)
    }

    fn explain(&self, error: io::Error) -> anyhow::Error {
        let remedy = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                "The disk is full: free some space, or lower --keep"
            }
            _ => "Choose another folder with -o",
        };
        anyhow!("cannot write to {}: {error}. {remedy}", self.path.display())
    }
}
