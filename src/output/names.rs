//! File names. Binaries and events are named by others, so their names are made safe first.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The most bytes taken from a name, so that a binary's, an extension and an event's fit 255.
const MAX_BINARY: usize = 150;
const MAX_EVENT: usize = 70;

/// The name under which each path's files are published. A path keeps its name for as long as it is known.
#[derive(Debug, Default)]
pub struct Names(BTreeMap<PathBuf, String>);

impl Names {
    /// The name of `path`: its file name, with a digest of the path if another has that already.
    pub fn of(&mut self, path: &Path) -> String {
        if let Some(name) = self.0.get(path) {
            return name.clone();
        }
        let unsafe_to_show = |c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER;
        let name = path.file_name().unwrap_or_default().to_string_lossy().replace(unsafe_to_show, "_");
        let name = match &name[..name.floor_char_boundary(MAX_BINARY)] {
            // A leading dot would hide the files, and mark them as unfinished.
            hidden if hidden.starts_with('.') => format!("_{hidden}"),
            plain => plain.into(),
        };
        let is_taken = self.0.values().any(|taken| *taken == name);
        let name = if is_taken { with_digest(&name, path.as_os_str().as_encoded_bytes()) } else { name };
        self.0.insert(path.into(), name.clone());
        name
    }

    /// Frees the names of the paths that are no longer known.
    pub fn retain(&mut self, is_known: impl Fn(&Path) -> bool) {
        self.0.retain(|path, _| is_known(path));
    }
}

/// The suffix of `event`'s files, which differs from those of the other `events`.
pub fn event_suffix(event: &str, events: &[&str]) -> String {
    let safe = |event: &str| {
        let words = event.split(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c));
        let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
        name[..name.len().min(MAX_EVENT)].to_owned()
    };
    let suffix = safe(event);
    // NAME.prof.txt is a format's.
    let clashes = suffix.is_empty()
        || suffix.starts_with("txt")
        || events.iter().any(|&other| other != event && safe(other) == suffix);
    if clashes { with_digest(&format!("event-{suffix}"), event.as_bytes()) } else { suffix }
}

fn with_digest(name: &str, of: &[u8]) -> String {
    format!("{name}-{:08x}", crc32fast::hash(of))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_with_one_file_name_get_different_names_and_keep_them() {
        let mut names = Names::default();
        let given = ["/a/app", "/b/app", "/a/app", "/b/app"].map(|path| names.of(Path::new(path)));
        assert_eq!(given[0], "app");
        assert!(given[1].starts_with("app-"));
        assert_eq!(given[..2], given[2..]);
        assert_eq!(names.of(Path::new("/x/.a\nb")), "_.a_b");
    }

    #[test]
    fn an_events_suffix_is_one_safe_word_of_its_own() {
        assert_eq!(event_suffix("cpu-clock:u", &[]), "cpu-clock_u");
        assert_eq!(event_suffix("cpu/event=0xc4,umask=0x20/pp", &[]), "cpu_event_0xc4_umask_0x20_pp");
        assert_eq!(event_suffix("../../x", &[]), ".._.._x");
        assert_ne!(event_suffix("a:b", &["a:b", "a/b"]), event_suffix("a/b", &["a:b", "a/b"]));
        assert_ne!(event_suffix("txt", &[]), "txt");
    }
}
