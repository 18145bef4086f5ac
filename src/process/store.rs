//! Finds the file behind each mapping, and proves that it is the build that ran.
//!
//! Files stay open while a process maps them: by the time of a roll, the process, its container or the
//! path may be gone.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{anyhow, bail, ensure};
use foldhash::{HashMap, HashSet};
use nix::sys::stat::{major, minor};

use super::host;
use super::space::{MappedFile, ModuleKey};
use crate::address::Tid;
use crate::binary::elf::Elf;
use crate::binary::identity::{BinaryId, BuildId};
use crate::binary::root::Root;
use crate::binary::search::Search;
use crate::binary::{Binary, Module};
use crate::perf::record::{FileDescription, Mmap};

/// Where a recording comes from, and what it says about its files.
#[derive(Clone, Debug, Default)]
pub struct Provenance {
    /// Whether we record it ourselves, so that its process ids are this machine's, now.
    pub live: bool,
    /// When it was last written to, if it is a file.
    pub modified: Option<SystemTime>,
    /// When we began to read it, if it is a pipe.
    pub started: Option<SystemTime>,
    /// The build ids in its header, by path.
    pub build_ids: HashMap<PathBuf, BuildId>,
}

/// The process through which a file is looked for.
pub struct Owner<'a> {
    /// One of its threads.
    pub tid: Tid,
    /// Its root as last seen, which still serves after it has gone.
    pub root: &'a mut Root,
}

/// The mapped files and their modules. [`Store::sweep`] bounds it by what processes still map.
pub struct Store {
    /// The recording that is being read.
    pub provenance: Provenance,
    search: Search,
    chosen: Vec<Arc<Binary>>,
    files: HashMap<FileDescription, Rc<MappedFile>>,
    files_after_sweep: usize,
    modules: HashMap<ModuleKey, Arc<Module>>,
    keys: HashMap<BinaryId, ModuleKey>,
    keys_given: u64,
}

impl Store {
    /// A store that prefers the user's `chosen` binaries to any file at a recorded path.
    pub fn new(chosen: Vec<Arc<Binary>>, search: Search) -> Self {
        let (provenance, files, modules, keys) = Default::default();
        Self { provenance, search, chosen, files, files_after_sweep: 0, modules, keys, keys_given: 0 }
    }

    /// The shared file of a description.
    pub fn file(&mut self, description: FileDescription) -> Rc<MappedFile> {
        if self.files.len() > 2 * self.files_after_sweep + 1024 {
            self.sweep_files();
        }
        self.files.entry(description).or_insert_with_key(|key| Rc::new(MappedFile::new(key.clone()))).clone()
    }

    /// The user's binary that a process called `name` may be running. The kernel cuts names to 15 bytes.
    pub fn chosen_by_process_name(&mut self, name: &[u8]) -> Option<Rc<MappedFile>> {
        let is_called = |path: &Path| {
            path.file_name().is_some_and(|file| file.as_encoded_bytes().iter().take(15).eq(name))
        };
        let path = self.chosen.iter().find(|binary| is_called(&binary.path))?.path.clone();
        Some(self.file(FileDescription { path, ..FileDescription::default() }))
    }

    /// The module of `file`, which is looked for on the first call.
    #[inline]
    pub fn key(&mut self, file: &MappedFile, owner: Owner) -> ModuleKey {
        file.module.get().unwrap_or_else(|| self.open(file, owner))
    }

    /// The module of a key that [`Self::key`] has given since the last sweep, or for a file still mapped.
    pub fn module(&self, key: ModuleKey) -> &Arc<Module> {
        &self.modules[&key]
    }

    /// How many modules are held. Each may hold a descriptor.
    pub fn module_count(&self) -> usize {
        self.modules.len()
    }

    /// Closes the files that no process maps any more.
    pub fn sweep(&mut self) {
        self.sweep_files();
        let mapped: HashSet<_> = self.files.values().filter_map(|file| file.module.get()).collect();
        self.modules.retain(|key, _| mapped.contains(key));
        self.keys.retain(|_, key| mapped.contains(key));
    }

    fn sweep_files(&mut self) {
        self.files.retain(|_, file| Rc::strong_count(file) > 1);
        self.files_after_sweep = self.files.len();
    }

    /// Looks for `file`, unless it has been found already. An earlier failure may have been for want of a process.
    pub fn open(&mut self, file: &MappedFile, owner: Owner) -> ModuleKey {
        let written = |module: &Module| module.file.as_ref().ok()?.elf.file.metadata().ok()?.modified().ok();
        // Without a build id, only its time shows that a file has been overwritten in place.
        let is_current = |key: &ModuleKey| {
            let module = &self.modules[key];
            module.file.is_ok()
                && (file.description.build_id.is_some() || written(module) == file.written.get())
        };
        if let Some(key) = file.module.get().filter(is_current) {
            return key;
        }
        let mut description = file.description.clone();
        // A stream may give the build id after the mapping, so it is looked up only now.
        description.build_id = description.build_id.clone().or_else(|| self.listed_build_id(&description));
        let module = self.find(&MappedFile::new(description), owner);
        self.keys_given += 1;
        let key = *self.keys.entry(module.id.clone()).or_insert(ModuleKey(self.keys_given));
        if self.modules.get(&key).is_none_or(|known| known.file.is_err()) {
            self.modules.insert(key, Arc::new(module));
        }
        file.module.set(Some(key));
        file.written.set(written(&self.modules[&key]));
        key
    }

    /// The build id that the recording's header lists for a file. perf reads those from the paths when it
    /// ends, so a file that was replaced while it recorded is listed with the id of its successor.
    fn listed_build_id(&self, description: &FileDescription) -> Option<BuildId> {
        let id = self.provenance.build_ids.get(&description.path)?;
        let is_successor = || {
            let file = Root::Own.open(&description.path).ok()?;
            let meta = file.metadata().ok()?;
            let came = SystemTime::UNIX_EPOCH
                + Duration::new(meta.ctime().try_into().ok()?, meta.ctime_nsec() as u32);
            let is_it = || Elf::read(file.try_clone().ok()?).ok()?.build_id.map(|own| own.matches(id));
            Some(came <= self.provenance.modified? && self.is_another_file(&file, description) && is_it()?)
        };
        (is_successor() != Some(true)).then(|| id.clone())
    }

    /// Whether `file` lies on the recorded device and is not the recorded inode. On another device it is a
    /// copy, as when a recording is taken to another machine.
    fn is_another_file(&self, file: &File, description: &FileDescription) -> bool {
        file.metadata().is_ok_and(|meta| {
            self.is_same_device(&meta, description)
                && (meta.ino() != description.inode || is_reused(file, description))
        })
    }

    fn is_same_device(&self, meta: &Metadata, description: &FileDescription) -> bool {
        let device = (major(meta.dev()) as u32, minor(meta.dev()) as u32);
        // Overlays and btrfs show one made-up device in mappings and another to stat. When live, a file on
        // another device is no copy, but the host's namesake of a file in a container.
        let both_made_up = (device.0, description.device.0) == (0, 0);
        description.inode != 0 && (device == description.device || both_made_up || self.provenance.live)
    }

    fn find(&self, file: &MappedFile, owner: Owner) -> Module {
        let recorded = file.description.build_id.as_ref();
        let with_id = |id: &BuildId| self.chosen.iter().find(|binary| has_build_id(binary, id));
        let as_module = |binary: &Arc<Binary>| Module {
            id: binary.id.clone(),
            path: binary.path.clone(),
            file: Ok(binary.clone()),
        };
        if let Some(binary) = recorded.and_then(with_id) {
            return as_module(binary);
        }
        let found = self
            .find_on_machine(file, owner)
            .or_else(|error| recorded.and_then(|id| self.search.find_binary(id, file.path())).ok_or(error));
        let id = match (&found, recorded) {
            (Ok(binary), _) => binary.id.clone(),
            (Err(_), Some(id)) => BinaryId::Build(id.clone()),
            (Err(_), None) => {
                BinaryId::of_description(&format!("{:?}", (file.path(), file.description.inode)))
            }
        };
        if let Some(binary) = self.chosen.iter().find(|binary| binary.id == id) {
            return as_module(binary);
        }
        let is_proven =
            recorded.is_some() || found.as_ref().is_ok_and(|binary| has_inode(binary, &file.description));
        let namesake = self.chosen.iter().find(|binary| binary.path.file_name() == file.path().file_name());
        let found = match namesake {
            Some(binary) if !is_proven => {
                if self.is_another_file(&binary.elf.file, &file.description) && binary.path == file.path() {
                    let path = binary.path.display();
                    log::warn!(
                        "{path} has been replaced since it ran. The profile is right only if it is the same build"
                    );
                }
                return as_module(binary);
            }
            Some(binary) => Err(anyhow!(
                "{} is another build: its id is {}, and the recorded one is {id}. Give --binary the build that ran",
                binary.path.display(),
                binary.id
            )),
            None => found,
        };
        Module {
            id,
            path: file.path().into(),
            file: found.map(Arc::new).map_err(|error| format!("{error:#}")),
        }
    }

    fn find_on_machine(&self, file: &MappedFile, owner: Owner) -> anyhow::Result<Binary> {
        let (description, path) = (&file.description, file.path());
        ensure!(path.is_absolute(), "it is not a file");
        let read = |root: &Root, from: &Path, home: &Root| {
            Binary::from_file(root.open(from)?, path.into(), home.clone())
        };
        // The process that has this id here may be unrelated to a recording, so its files need proof.
        let is_proven = |binary: &Binary| match &description.build_id {
            Some(id) => has_build_id(binary, id),
            None => has_inode(binary, description),
        };
        let seen_root = Root::of_process(owner.tid.0).ok();
        if self.provenance.live {
            *owner.root = seen_root.clone().unwrap_or(owner.root.clone());
        }
        let at_path = read(owner.root, path, owner.root).and_then(|binary| self.check(file, binary));
        let Some(root) = seen_root.filter(|_| !at_path.as_ref().is_ok_and(is_proven)) else {
            return at_path.map_err(|error| with_remedy(file, error));
        };
        let is_it = |mmap: &Mmap| {
            mmap.file.path.as_os_str().as_encoded_bytes().starts_with(path.as_os_str().as_encoded_bytes())
                && (description.inode == 0 || description.inode == mmap.file.inode)
        };
        let linked = host::links_to(owner.tid, is_it).map(|link| read(&Root::Own, &link, &root));
        let in_its_root = read(&root, path, &root).and_then(|binary| self.check(file, binary));
        let pinned = linked.flatten().filter(|binary| !is_reused(&binary.elf.file, description));
        let mut through_process = in_its_root.into_iter().chain(pinned);
        through_process.find(is_proven).map_or(at_path.map_err(|error| with_remedy(file, error)), Ok)
    }

    /// Refuses a file at the recorded path that cannot be the one that ran.
    fn check(&self, file: &MappedFile, binary: Binary) -> anyhow::Result<Binary> {
        let description = &file.description;
        if let Some(id) = &description.build_id {
            ensure!(
                has_build_id(&binary, id),
                "it is another build: its id is {}, and the recorded one is {id}",
                binary.id
            );
            return Ok(binary);
        }
        let meta = binary.elf.file.metadata()?;
        let is_after = |time: io::Result<SystemTime>, then: Option<SystemTime>| Some(time.ok()? > then?);
        let Provenance { started, modified, .. } = self.provenance;
        let overwritten = is_after(meta.modified(), modified) == Some(true)
            || (is_after(meta.created(), started), is_after(meta.modified(), started))
                == (Some(false), Some(true));
        if file.is_deleted()
            || self.is_another_file(&binary.elf.file, description)
            || overwritten && self.is_same_device(&meta, description)
        {
            bail!("it has been replaced since it ran, and the recording has no build id to check it by");
        }
        Ok(binary)
    }
}

fn with_remedy(file: &MappedFile, error: anyhow::Error) -> anyhow::Error {
    let more = match file.description.build_id {
        Some(_) => "its folder with --debug-dir",
        None => "record with `perf record --buildid-mmap`",
    };
    anyhow!(
        "cannot use {}: {error:#}. Name the build that ran with --binary, or {more}",
        file.path().display()
    )
}

fn has_build_id(binary: &Binary, recorded: &BuildId) -> bool {
    binary.elf.build_id.as_ref().is_some_and(|id| id.matches(recorded))
}

// Overlay and btrfs file systems show one device in maps and another to stat, so only the inode is compared.
fn has_inode(binary: &Binary, description: &FileDescription) -> bool {
    binary.elf.file.metadata().is_ok_and(|meta| meta.ino() == description.inode)
}

/// ext4 gives a rebuilt file the inode number of the one that the linker has just removed.
fn is_reused(file: &File, description: &FileDescription) -> bool {
    nix::ioctl_read!(get_version, b'v', 1, libc::c_long);
    let mut generation = 0;
    // SAFETY: FS_IOC_GETVERSION writes at most one long, and the descriptor is open.
    let known = unsafe { get_version(file.as_raw_fd(), &mut generation) }.is_ok();
    known && description.generation != 0 && generation as u32 != description.generation as u32
}
