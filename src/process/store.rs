//! Keeps the module of each mapped file, under a small key.
//!
//! Files stay open while a process maps them: by the time of a roll, the process, its container or the
//! path may be gone.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::find::{Finder, Owner};
use super::provenance::Provenance;
use super::space::{Backing, MappedFile, ModuleKey};
use crate::binary::Module;
use crate::binary::chosen::Chosen;
use crate::binary::identity::BinaryId;
use crate::binary::search::Search;
use crate::perf::record::FileDescription;

/// The mapped files and their modules. [`Store::sweep`] bounds it by what processes still map.
pub struct Store {
    /// The recording that is being read.
    pub provenance: Provenance,
    search: Search,
    chosen: Chosen,
    files: HashMap<FileDescription, Rc<MappedFile>>,
    files_after_sweep: usize,
    modules: HashMap<ModuleKey, Arc<Module>>,
    /// A build has a module for each path that it runs from, so that its samples are counted by path.
    keys: HashMap<(BinaryId, PathBuf), ModuleKey>,
    keys_given: u64,
}

impl Store {
    /// A store that prefers the user's `chosen` binaries to any file at a recorded path.
    pub fn new(chosen: Chosen, search: Search) -> Self {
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

    /// The user's binary that a process called `name` may be running.
    pub fn chosen_by_process_name(&mut self, name: &[u8]) -> Option<Rc<MappedFile>> {
        let path = self.chosen.by_process_name(name)?.path.clone();
        Some(self.file(FileDescription { path, ..FileDescription::default() }))
    }

    /// The module of `file`, which is looked for on the first call.
    #[inline]
    pub(super) fn key(&mut self, file: &MappedFile, owner: Owner) -> ModuleKey {
        file.module.get().unwrap_or_else(|| self.open(file, owner))
    }

    /// The module of a key that has been given since the last sweep, or for a file still mapped.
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
    pub(super) fn open(&mut self, file: &MappedFile, owner: Owner) -> ModuleKey {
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
        let finder = Finder { provenance: &self.provenance, chosen: &self.chosen, search: &self.search };
        let mut module = finder.find(&file.description, owner);
        // A copy in memory is no place of its own, and the file at one path serves for another that is gone.
        let is_copy = file.backing == Backing::Memory;
        if (is_copy || module.file.is_err())
            && let Some(twin) = self.first_readable(&module.id)
        {
            module.file = twin.file.clone();
            if is_copy {
                module.path.clone_from(&twin.path);
            }
        }
        self.keys_given += 1;
        let key =
            *self.keys.entry((module.id.clone(), module.path.clone())).or_insert(ModuleKey(self.keys_given));
        if self.modules.get(&key).is_none_or(|known| known.file.is_err()) {
            self.modules.insert(key, Arc::new(module));
        }
        file.module.set(Some(key));
        file.written.set(written(&self.modules[&key]));
        key
    }

    fn first_readable(&self, id: &BinaryId) -> Option<&Arc<Module>> {
        let readable = self.modules.iter().filter(|(_, module)| module.id == *id && module.file.is_ok());
        readable.min_by_key(|(key, _)| key.0).map(|(_, module)| module)
    }
}
