//! Executables and shared libraries: who they are, and what their files say about their code.

pub mod chosen;
pub mod decode;
pub mod demangle;
pub mod dwarf;
pub mod elf;
mod header_reader;
pub mod identity;
mod inflate;
pub mod probes;
pub mod root;
pub mod search;
pub mod sections;
pub mod symbols;

use std::path::PathBuf;
use std::sync::Arc;

use self::elf::Elf;
use self::identity::BinaryId;
use self::root::Root;
use self::sections::Sections;
use crate::address::FileOffset;

/// A binary whose file has been found and matched to the recording.
#[derive(Debug)]
pub struct Binary {
    /// Which build it is.
    pub id: BinaryId,
    /// Where the file was found, within `root`. Debug links are relative to it.
    pub path: PathBuf,
    /// Where it ran from, if that place has lost it. The files that belong to it may still be there.
    pub former_path: Option<PathBuf>,
    /// The file system in which it was found: ours, or a container's.
    pub root: Root,
    /// The open file, which outlives a rename, a deletion and its process.
    pub elf: Elf,
}

impl Binary {
    /// Opens a file that the user named.
    pub fn open(path: &std::path::Path) -> anyhow::Result<Self> {
        let path = std::fs::canonicalize(path)?;
        Self::from_file(Root::Own.open(&path)?, path, Root::Own)
    }

    /// Reads the headers of `file`, which was found at `path` in `root`.
    pub fn from_file(file: std::fs::File, path: PathBuf, root: Root) -> anyhow::Result<Self> {
        let elf = Elf::read(file)?;
        let id = match &elf.build_id {
            Some(build_id) => BinaryId::Build(build_id.clone()),
            None => BinaryId::Code(elf.code_digest()?),
        };
        Ok(Self { id, path, former_path: None, root, elf })
    }

    /// Whether it only describes code, as what `objcopy --only-keep-debug` writes does.
    pub fn is_debug_file(&self) -> bool {
        Sections::of(&self.elf)
            .is_ok_and(|all| !all.has(".text") && (all.has(".debug_info") || all.has(".symtab")))
    }

    /// The paths after which its other files are named.
    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        std::iter::once(&self.path).chain(&self.former_path)
    }
}

/// A binary that a recorded process has run, whether or not we could read it.
#[derive(Debug)]
pub struct Module {
    /// Which build it is.
    pub id: BinaryId,
    /// Its path, as the process knew it.
    pub path: PathBuf,
    /// Its file, or why there is none and what to do about that.
    pub file: Result<Arc<Binary>, String>,
}

/// A place in a module's code.
#[derive(Clone, Debug)]
pub struct Place {
    /// The module.
    pub module: Arc<Module>,
    /// Where in its file.
    pub offset: FileOffset,
}
