//! The binaries that the user has named with `--binary`, and which recorded build each stands for.

use std::path::Path;
use std::sync::Arc;

use super::Binary;
use super::identity::BinaryId;

/// The only binaries to profile; if none, all are.
#[derive(Clone, Debug, Default)]
pub struct Chosen(pub Vec<Arc<Binary>>);

impl Chosen {
    /// The one that is build `id`.
    pub fn with_id(&self, id: &BinaryId) -> Option<&Arc<Binary>> {
        self.0.iter().find(|binary| binary.id.matches(id))
    }

    /// The one that stands for build `id`, which ran from `path`. One that only has its file name does so
    /// unless `id` is `proven`, and is then an error.
    pub fn file_of(&self, id: &BinaryId, path: &Path, proven: bool) -> Option<Result<Arc<Binary>, String>> {
        let binary = self.with_id(id).or_else(|| self.namesake(path))?;
        Some(match binary.id.matches(id) || !proven {
            true => Ok(binary.clone()),
            false => Err(format!(
                "{} is another build: its id is {}, and the recorded one is {id}. Give --binary the build that ran",
                binary.path.display(),
                binary.id
            )),
        })
    }

    /// Whether build `id`, which ran from `path`, is of interest. A namesake of a chosen binary is, since it
    /// is why that binary has no samples.
    pub fn includes(&self, id: &BinaryId, path: &Path) -> bool {
        self.0.is_empty() || self.with_id(id).or_else(|| self.namesake(path)).is_some()
    }

    /// The one that a process called `name` may be running. The kernel cuts names to 15 bytes.
    pub fn by_process_name(&self, name: &[u8]) -> Option<&Arc<Binary>> {
        self.0.iter().find(|binary| {
            binary.path.file_name().is_some_and(|file| file.as_encoded_bytes().iter().take(15).eq(name))
        })
    }

    fn namesake(&self, path: &Path) -> Option<&Arc<Binary>> {
        self.0.iter().find(|binary| binary.path.file_name() == path.file_name())
    }
}
