//! Finds the file behind a mapping, and proves that it is the build that ran.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{anyhow, bail, ensure};
use nix::sys::stat::{major, minor};

use super::host;
use super::provenance::Provenance;
use super::space::MappedFile;
use crate::address::Tid;
use crate::binary::chosen::Chosen;
use crate::binary::elf::Elf;
use crate::binary::identity::{BinaryId, BuildId};
use crate::binary::root::Root;
use crate::binary::search::Search;
use crate::binary::{Binary, Module};
use crate::perf::record::{FileDescription, Mmap};

/// The process through which a file is looked for.
pub struct Owner<'a> {
    /// One of its threads.
    pub tid: Tid,
    /// Its root as last seen, which still serves after it has gone.
    pub root: &'a mut Root,
}

/// Looks among the user's `chosen` binaries, then at the recorded path, then where `search` does.
pub struct Finder<'a> {
    pub provenance: &'a Provenance,
    pub chosen: &'a Chosen,
    pub search: &'a Search,
}

impl Finder<'_> {
    /// The module of a mapped file. If it cannot be found, the module says why.
    pub fn find(&self, description: &FileDescription, owner: Owner) -> Module {
        // A stream may give the build id after the mapping, so it is looked up only now.
        let build_id = description.build_id.clone().or_else(|| self.listed_build_id(description));
        let recorded = build_id.clone().map(BinaryId::Build);
        let file = &MappedFile::new(FileDescription { build_id, ..description.clone() });
        let as_module = |binary: Arc<Binary>| Module {
            id: binary.id.clone(),
            path: binary.path.clone(),
            file: Ok(binary),
        };
        if let Some(binary) = recorded.as_ref().and_then(|id| self.chosen.with_id(id)) {
            return as_module(binary.clone());
        }
        let found = self.find_on_machine(file, owner).or_else(|error| {
            recorded.as_ref().and_then(|id| self.search.find_binary(id, file.path())).ok_or(error)
        });
        let is_proven =
            recorded.is_some() || found.as_ref().is_ok_and(|binary| has_inode(binary, description));
        let id = found.as_ref().ok().map(|binary| binary.id.clone()).or(recorded);
        let id = id
            .unwrap_or_else(|| BinaryId::of_description(&format!("{:?}", (file.path(), description.inode))));
        let found = match self.chosen.file_of(&id, file.path(), is_proven) {
            Some(Ok(binary)) => {
                if binary.id != id
                    && binary.path == file.path()
                    && self.is_another_file(&binary.elf.file, description)
                {
                    let path = binary.path.display();
                    log::warn!(
                        "{path} has been replaced since it ran. The profile is right only if it is the same build"
                    );
                }
                return as_module(binary);
            }
            Some(refused) => refused,
            None => found.map(Arc::new).map_err(|error| format!("{error:#}")),
        };
        Module { id, path: file.path().into(), file: found }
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
        let Provenance { started, modified, .. } = *self.provenance;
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
