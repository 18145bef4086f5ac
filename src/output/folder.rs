//! The output folder. A file in it is always whole: a roll's files are written aside and synced, and only
//! when all of them are there are they renamed into place.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use tempfile::TempDir;

use super::{history, metrics};
use crate::state::{self, State};

/// Starts the name of whatever is still being written.
const PARTIAL: &str = ".partial-";

/// How long a recorder that has just been killed may take to let go of the folder.
const LOCK_WAIT: Duration = Duration::from_secs(1);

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
    settings: Settings,
    /// The folder itself, locked. The kernel frees the lock however we end.
    lock: File,
    /// The roll with an earlier run's last counts, which outlasts this run's own older rolls.
    earlier: Option<PathBuf>,
}

impl Folder {
    /// Makes the folder if need be, closed to other users, takes it for this process, and clears away what
    /// a killed one left half written.
    pub fn open(settings: Settings) -> anyhow::Result<Self> {
        let lock = lock(&settings.path).map_err(|error| explain(&settings.path, error))?;
        let folder = Self { settings, lock, earlier: None };
        for directory in [folder.path().into(), folder.history()] {
            for entry in directory.read_dir().into_iter().flatten().flatten() {
                if entry.file_name().as_encoded_bytes().starts_with(PARTIAL.as_bytes()) {
                    let _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
                }
            }
        }
        // A full disk may have room again by the first roll.
        match aside(folder.path()) {
            Err(error) if !is_full(&error) => Err(folder.explain(error)),
            _ => Ok(folder),
        }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.settings.path
    }

    /// The bytes that it may hold.
    pub fn quota(&self) -> u64 {
        self.settings.quota
    }

    /// The stored counts, and a warning if they were damaged. Those are set aside, and the newest whole
    /// ones in `history/` take their place.
    pub fn resume(&self) -> anyhow::Result<(Option<State>, Option<String>)> {
        let path = self.path().join(state::FILE);
        if path.symlink_metadata().is_err() {
            return Ok((None, None));
        }
        let damage = match state::load(&path) {
            Ok(state) => return Ok((Some(state), None)),
            Err(damage) => damage,
        };
        let aside = path.with_added_extension(format!("damaged-{}", history::time_name(SystemTime::now())));
        fs::rename(&path, &aside).with_context(|| format!("{damage:#}, and it cannot be set aside"))?;
        let mut rolls = history::rolls(&self.history()).into_iter().rev();
        let whole = rolls.find_map(|roll| Some((state::load(&roll).ok()?, roll)));
        let from = whole.as_ref().map_or("zero".into(), |(_, roll)| {
            let _ = fs::hard_link(roll.join(state::FILE), &path);
            roll.display().to_string()
        });
        let warning =
            format!("{damage:#}. It is set aside as {}, and counting goes on from {from}", aside.display());
        Ok((whole.map(|(state, _)| state), Some(warning)))
    }

    /// Sees to it that the counts which this run will replace are in `history/`.
    pub fn keep_earlier_counts(&mut self) -> anyhow::Result<()> {
        let inode = |folder: &Path| folder.join(state::FILE).metadata().ok().map(|file| file.ino());
        let Some(published) = inode(self.path()).filter(|_| self.settings.keep > 0) else { return Ok(()) };
        self.earlier = history::rolls(&self.history()).pop().filter(|roll| inode(roll) == Some(published));
        if self.earlier.is_none() {
            let roll = self.gather([(state::FILE, self.path())]).and_then(|roll| self.enter(roll));
            self.earlier = Some(roll.map_err(|error| self.explain(error))?);
        }
        Ok(())
    }

    /// Starts a roll. A folder that has been removed is made again.
    pub(super) fn draft(&mut self) -> io::Result<Draft> {
        let place = |folder: io::Result<fs::Metadata>| folder.ok().map(|folder| (folder.dev(), folder.ino()));
        if place(self.path().metadata()) != place(self.lock.metadata()) {
            self.lock = lock(self.path())?;
        }
        Ok(Draft {
            folder: self.path().into(),
            aside: aside(self.path())?,
            added: Vec::new(),
            removed: Vec::new(),
        })
    }

    /// Publishes `draft`, in the order of its files. With the names of all that a `roll` consists of, those
    /// are kept in `history/` too. Whatever needs room on the disk is done before anything is replaced.
    pub(super) fn commit(&self, draft: Draft, roll: Option<&[&str]>) -> io::Result<()> {
        // Metrics are written again at each roll, and need not outlive a power cut.
        for name in draft.added.iter().filter(|name| *name != metrics::FILE) {
            File::open(draft.aside.path().join(name))?.sync_data()?;
        }
        if let Some(names) = roll.filter(|_| self.settings.keep > 0) {
            self.enter(self.gather(names.iter().map(|&name| (name, draft.home_of(name))))?)?;
        }
        let Settings { keep, quota, .. } = self.settings;
        let surplus = roll.map(|_| history::surplus(&self.history(), keep, quota, self.earlier.as_deref()));
        for old in surplus.into_iter().flatten() {
            // Under another name first, so that no roll is ever seen with part of its files.
            let leaving =
                self.history().join(PARTIAL).with_added_extension(old.file_name().unwrap_or_default());
            let _ = fs::rename(&old, &leaving).and_then(|()| fs::remove_dir_all(&leaving));
        }
        for name in draft.removed.iter().filter(|name| !draft.added.contains(name)) {
            let _ = fs::remove_file(self.path().join(name));
        }
        for name in &draft.added {
            fs::rename(draft.aside.path().join(name), self.path().join(name))?;
        }
        if roll.is_some() { self.lock.sync_all() } else { Ok(()) }
    }

    /// Adds the cause and the remedy to a failure to write.
    pub(super) fn explain(&self, error: io::Error) -> anyhow::Error {
        explain(self.path(), error)
    }

    fn history(&self) -> PathBuf {
        self.path().join(history::FOLDER)
    }

    /// Links files, each given by its name and folder, into a roll that is not yet in `history/`.
    fn gather<'a>(&self, files: impl IntoIterator<Item = (&'a str, &'a Path)>) -> io::Result<TempDir> {
        fs::create_dir_all(self.history())?;
        let roll = aside(&self.history())?;
        files
            .into_iter()
            .try_for_each(|(name, home)| history::link(&home.join(name), &roll.path().join(name)))?;
        Ok(roll)
    }

    fn enter(&self, mut roll: TempDir) -> io::Result<PathBuf> {
        let path = history::next_roll(&self.history());
        fs::rename(roll.path(), &path)?;
        roll.disable_cleanup(true);
        Ok(path)
    }
}

/// The files of a roll that is not yet published. Dropping it leaves the folder as it was.
pub(super) struct Draft {
    folder: PathBuf,
    aside: TempDir,
    added: Vec<String>,
    removed: Vec<String>,
}

impl Draft {
    pub fn add(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        if self.folder.join(name).symlink_metadata().is_ok_and(|there| there.is_dir()) {
            return Err(io::Error::other(format!("{name} is a folder")));
        }
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o644)
            .open(self.aside.path().join(name))?;
        file.write_all(bytes)?;
        // This starts the write to disk, so that the syncs at the end share one commit of the journal.
        let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        self.added.retain(|added| added != name);
        self.added.push(name.into());
        Ok(())
    }

    /// Has a published file removed, unless the draft replaces it.
    pub fn remove(&mut self, name: &str) {
        self.removed.push(name.into());
    }

    /// Whether it would leave the folder as it is.
    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }

    /// Whether the published file called `name` holds `bytes`.
    pub fn is_published(&self, name: &str, bytes: &[u8]) -> bool {
        let path = self.folder.join(name);
        path.metadata().is_ok_and(|file| file.is_file() && file.len() == bytes.len() as u64)
            && fs::read(path).is_ok_and(|published| published == bytes)
    }

    /// The file that will be called `name`.
    pub fn metadata(&self, name: &str) -> Option<fs::Metadata> {
        self.home_of(name).join(name).metadata().ok()
    }

    fn home_of(&self, name: &str) -> &Path {
        if self.added.iter().any(|added| added == name) { self.aside.path() } else { &self.folder }
    }
}

fn lock(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o750).create(path)?;
    let (folder, deadline) = (File::open(path)?, Instant::now() + LOCK_WAIT);
    loop {
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => std::thread::sleep(LOCK_WAIT / 50),
            locked => return locked.map(|()| folder).map_err(io::Error::from),
        }
    }
}

/// A folder inside `parent` for what is still being written.
fn aside(parent: &Path) -> io::Result<TempDir> {
    tempfile::Builder::new().prefix(PARTIAL).permissions(fs::Permissions::from_mode(0o755)).tempdir_in(parent)
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

fn explain(path: &Path, error: io::Error) -> anyhow::Error {
    let path = path.display();
    // The name of a temporary folder would make each failure look like a new one.
    let cause = error.to_string();
    let cause = cause.split(" at path ").next().unwrap_or_default();
    match error.kind() {
        io::ErrorKind::WouldBlock => {
            anyhow!(
                "{path} is in use: another afdo-live holds its lock. Stop that one, or choose another folder with -o"
            )
        }
        _ if is_full(&error) => {
            anyhow!(
                "cannot write to {path}: {cause}. The disk is full: free some space, or lower --keep or --quota"
            )
        }
        _ => anyhow!("cannot write to {path}: {cause}. Choose another folder with -o"),
    }
}
