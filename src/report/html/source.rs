//! The text of hot lines, where the machine that makes the page has their files.

use std::num::NonZeroUsize;
use std::path::Path;

use lru::LruCache;

/// Debug information can name any file, and a page gets passed on, so only source code is quoted.
const EXTENSIONS: [&str; 16] =
    ["c", "h", "cc", "cpp", "cxx", "c++", "hh", "hpp", "hxx", "tcc", "inc", "ipp", "rs", "s", "f", "f90"];

const MAX_FILE_BYTES: u64 = 32 << 20;
const MAX_COLUMNS: usize = 160;
const FILES: NonZeroUsize = NonZeroUsize::new(8).unwrap();

/// The lines of the files that were last asked for.
pub struct Sources(LruCache<String, Vec<String>>);

impl Default for Sources {
    fn default() -> Self {
        Self(LruCache::new(FILES))
    }
}

impl Sources {
    pub fn line(&mut self, path: &str, number: u32) -> Option<String> {
        let lines = self.0.get_or_insert_ref(path, || read(Path::new(path)).unwrap_or_default());
        Some(lines.get(number.checked_sub(1)? as usize)?.replace('\t', " "))
    }
}

fn read(path: &Path) -> Option<Vec<String>> {
    let path = path.canonicalize().ok()?;
    let is_source = EXTENSIONS.contains(&&*path.extension()?.to_str()?.to_lowercase());
    path.metadata().ok().filter(|file| is_source && file.is_file() && file.len() <= MAX_FILE_BYTES)?;
    let bytes = std::fs::read(path).ok()?;
    let shortened = |line: &str| line.trim()[..line.trim().floor_char_boundary(MAX_COLUMNS)].into();
    Some(String::from_utf8_lossy(&bytes).lines().map(shortened).collect())
}
