//! Finding the files that belong to a binary: its code, its debug file, and their companions.
//!
//! A name only suggests a file; a build id or a checksum decides. Names that come from a binary are
//! opened within that binary's root, or below a debug directory, which `..` cannot leave.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, bail, ensure};

use super::Binary;
use super::identity::{BinaryId, BuildId};
use super::root::Root;
use super::sections::{self, Sections, little_endian, until_nul};

/// Where distributions install debug files.
const SYSTEM: &str = "/usr/lib/debug";

/// The largest file that is read whole for its checksum. A sparse one could otherwise hold us for hours.
const MAX_CHECKSUM_BYTES: u64 = 16 << 30;

/// Where to look. The system's places and the caches of perf and debuginfod are always included.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// The user's directories, which are tried first.
    pub debug_dirs: Vec<PathBuf>,
    /// Whether to ask the servers in `DEBUGINFOD_URLS` for what is not on this machine.
    pub debuginfod: bool,
}

impl Search {
    /// A file with the code of build `id`, which is no longer at `recorded_path`.
    pub fn find_binary(&self, id: &BinaryId, recorded_path: &Path) -> Option<Binary> {
        let wanted = |found: &Binary| found.id.matches(id) && !found.is_debug_file();
        let by_id = id.build_id().into_iter().flat_map(|id| self.by_build_id(id));
        let paths = by_id.chain(self.by_name(recorded_path)).chain(self.by_listing());
        let local = paths.filter_map(open_own).find(wanted);
        let found = local.or_else(|| self.download("executable", id.build_id()?).ok().filter(wanted))?;
        Some(Binary { former_path: Some(recorded_path.into()), ..found })
    }

    /// Another file of the same build that holds `section`. The error tells how to get one.
    pub fn debug_file(&self, binary: &Binary, section: &str) -> anyhow::Result<Binary> {
        let link = DebugLink::of(binary);
        let wanted = |found: &Binary| {
            let linked = |link: &DebugLink| binary.id.build_id().is_none() && link.matches(found);
            holds(found, section) && (found.id.matches(&binary.id) || link.as_ref().is_some_and(linked))
        };
        let id = binary.id.build_id();
        let names = binary.paths().flat_map(|path| {
            link.iter().map(|link| path.with_file_name(&link.name)).chain([with_suffix(path, ".debug")])
        });
        let names: Vec<_> = names.collect();
        let beside = names.iter().flat_map(|path| {
            let hidden = path.with_file_name(".debug").join(path.file_name().unwrap_or_default());
            [path.clone(), hidden, below(Path::new(SYSTEM), path)]
        });
        let installed = id.map(|id| with_suffix(&id_path(Path::new(SYSTEM), id), ".debug"));
        let in_root = installed.into_iter().chain(beside).filter_map(|path| open(&binary.root, path));
        let by_name = names.iter().chain(binary.paths()).flat_map(|path| self.by_name(path));
        let by_id = id.into_iter().flat_map(|id| self.by_build_id(id));
        let ours = by_id.chain(by_name).filter_map(open_own);
        if let Some(found) = ours.chain(in_root).chain(self.by_listing().filter_map(open_own)).find(wanted) {
            return Ok(found);
        }
        let Some(id) = id else { bail!("no debug file matches it") };
        let found =
            self.download("debuginfo", id).with_context(|| format!("no debug file has build id {id}"))?;
        ensure!(
            wanted(&found),
            "the debuginfod server's file for build id {id} is another build, or stripped"
        );
        Ok(found)
    }

    /// The file of debug information that `holder` shares with others, as `dwz -m` makes it.
    pub(super) fn supplement(
        &self,
        holder: &Binary,
        name: &Path,
        id: &BuildId,
        wanted: impl Fn(&Binary) -> bool,
    ) -> Option<Binary> {
        // A relative name starts from the file itself, which a build-id tree only links to.
        let real = matches!(holder.root, Root::Own).then(|| holder.path.canonicalize().ok()).flatten();
        let path = real.as_ref().unwrap_or(&holder.path).with_file_name("").join(name);
        let elsewhere = self.by_build_id(id).chain(self.by_name(name.strip_prefix(SYSTEM).unwrap_or(name)));
        let elsewhere = elsewhere.chain(self.by_listing()).filter_map(open_own);
        let mut found = open(&holder.root, path).into_iter().chain(elsewhere);
        found.find(&wanted).or_else(|| self.download("debuginfo", id).ok().filter(&wanted))
    }

    /// The files that may be the `.dwp` package of `binary`.
    pub(super) fn packages<'a>(
        &'a self,
        binary: &'a Binary,
        debug_file: &'a Binary,
    ) -> impl Iterator<Item = Binary> {
        let files = [binary, debug_file].into_iter();
        files.flat_map(|file| file.paths().map(move |path| (file, path))).flat_map(|(file, path)| {
            let path = with_suffix(path, ".dwp");
            let elsewhere = self.by_name(&path).filter_map(open_own);
            open(&file.root, path).into_iter().chain(elsewhere)
        })
    }

    /// The files that may be the `.dwo` file `name`, which the compiler wrote from `directory`.
    pub(super) fn split_units(
        &self,
        binary: &Binary,
        directory: &Path,
        name: &Path,
    ) -> impl Iterator<Item = Binary> {
        let built = directory.join(name);
        let elsewhere = self.by_name(name).chain(self.by_name(&built)).filter_map(open_own);
        let moved = binary.paths().map(|path| path.with_file_name("")).flat_map(move |home| {
            [home.join(&built), below(&home, name), home.join(name.file_name().unwrap_or_default())]
        });
        moved.filter_map(|path| open(&binary.root, path)).chain(elsewhere)
    }

    /// The user's directories, each also taken as an unpacked package, and the system's.
    fn directories(&self) -> impl Iterator<Item = PathBuf> {
        let users = self.debug_dirs.iter().flat_map(|dir| [dir.clone(), below(dir, Path::new(SYSTEM))]);
        users.chain([SYSTEM.into()])
    }

    /// The places of `id` in the layouts of GDB, perf and debuginfod.
    fn by_build_id(&self, id: &BuildId) -> impl Iterator<Item = PathBuf> {
        self.directories().chain(caches()).flat_map(move |dir| {
            let (gdb, debuginfod) = (id_path(&dir, id), dir.join(id.to_string()));
            let perf = id_path(&dir, &BuildId(id.0[..id.0.len().min(20)].into()));
            let in_debuginfod = [debuginfod.join("debuginfo"), debuginfod.join("executable")];
            [with_suffix(&gdb, ".debug"), gdb, perf.join("debug"), perf.join("elf")]
                .into_iter()
                .chain(in_debuginfod)
        })
    }

    /// The places of `path` in each directory: its last part alone, and the whole of it.
    fn by_name<'a>(&'a self, path: &Path) -> impl Iterator<Item = PathBuf> + use<'a> {
        let path = path.to_owned();
        self.directories()
            .flat_map(move |dir| [dir.join(path.file_name().unwrap_or_default()), below(&dir, &path)])
    }

    /// The files that lie directly in the user's directories, whatever they are called.
    fn by_listing(&self) -> impl Iterator<Item = PathBuf> {
        self.debug_dirs.iter().filter_map(|dir| dir.read_dir().ok()).flat_map(|entries| {
            let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
            paths.sort();
            paths
        })
    }

    /// Has elfutils' client fetch a file. It brings TLS, timeouts and the cache that debuggers share.
    fn download(&self, kind: &str, id: &BuildId) -> anyhow::Result<Binary> {
        ensure!(self.debuginfod, "debuginfod servers are asked only with --debuginfod");
        let has_servers = std::env::var_os("DEBUGINFOD_URLS").is_some_and(|urls| !urls.is_empty());
        ensure!(has_servers, "--debuginfod needs the servers' addresses in DEBUGINFOD_URLS");
        let done =
            (Command::new("debuginfod-find").args([kind, &id.to_string()]).stdin(Stdio::null()).output())
                .context("cannot run debuginfod-find, which the package debuginfod installs")?;
        let complaint = String::from_utf8_lossy(&done.stderr);
        ensure!(
            done.status.success(),
            "debuginfod-find: {}",
            complaint.trim().lines().last().unwrap_or("failed")
        );
        Binary::open(Path::new(OsStr::from_bytes(done.stdout.trim_ascii_end())))
    }
}

/// What `.gnu_debuglink` says about the debug file.
struct DebugLink {
    name: PathBuf,
    checksum: u32,
}

impl DebugLink {
    fn of(binary: &Binary) -> Option<Self> {
        let section = sections::read(&binary.elf, ".gnu_debuglink").ok()??;
        let (name, checksum) = section.bytes.split_last_chunk::<4>()?;
        let name = Path::new(OsStr::from_bytes(until_nul(name))).file_name()?.into();
        Some(Self { name, checksum: little_endian(checksum) as u32 })
    }

    /// Reads `found` to its end, so nothing else may be using its cursor.
    fn matches(&self, found: &Binary) -> bool {
        let mut file = &found.elf.file;
        if found.id.build_id().is_some() || std::io::Seek::rewind(&mut file).is_err() {
            return false;
        }
        let (mut file, mut hasher) = (file.take(MAX_CHECKSUM_BYTES), crc32fast::Hasher::new());
        let mut buffer = vec![0; 256 << 10];
        while let Ok(length @ 1..) = file.read(&mut buffer) {
            hasher.update(&buffer[..length]);
        }
        hasher.finalize() == self.checksum
    }
}

/// The directories in which perf and debuginfod's clients keep files by build id.
fn caches() -> impl Iterator<Item = PathBuf> {
    let named = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let at_home = |name| Some(named("HOME")?.join(name));
    let cache_home = named("XDG_CACHE_HOME").or_else(|| at_home(".cache"));
    let debuginfod = named("DEBUGINFOD_CACHE_PATH").or_else(|| Some(cache_home?.join("debuginfod_client")));
    let perf = named("PERF_BUILDID_DIR").or_else(|| at_home(".debug"));
    [perf, debuginfod, at_home(".debuginfod_client_cache")].into_iter().flatten()
}

fn open(root: &Root, path: PathBuf) -> Option<Binary> {
    Binary::from_file(root.open(&path).ok()?, path, root.clone()).ok()
}

fn open_own(path: PathBuf) -> Option<Binary> {
    open(&Root::Own, path)
}

fn holds(file: &Binary, section: &str) -> bool {
    Sections::of(&file.elf).is_ok_and(|sections| sections.has(section))
}

fn id_path(directory: &Path, id: &BuildId) -> PathBuf {
    let hex = id.to_string();
    let (first, rest) = hex.split_at(hex.len().min(2));
    directory.join(".build-id").join(first).join(rest)
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// `path` as if `directory` were the root.
fn below(directory: &Path, path: &Path) -> PathBuf {
    let mut inside = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => inside.push(name),
            Component::ParentDir => _ = inside.pop(),
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
    }
    directory.join(inside)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_leads_out_of_a_directory() {
        for name in ["../../etc/x", "/etc/x", "a/../../etc/./x", "/../etc/x"] {
            assert_eq!(below(Path::new("/debug"), Path::new(name)), Path::new("/debug/etc/x"));
        }
    }
}
