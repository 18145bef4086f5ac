//! File names. Binaries and events are named by others, so their names are made safe first.

use std::path::Path;

use clap::ValueEnum;

use crate::format::Format;
use crate::state::{Claim, Claims};

/// The most bytes taken from a name, so that a binary's, an extension and an event's fit 255.
const MAX_BINARY: usize = 150;
const MAX_EVENT: usize = 70;

/// The name under which `path`'s files are published: the one that it holds, or else its file name, with
/// a digest of the path if another holds that.
pub fn name_of(path: &Path, claims: &Claims) -> String {
    if let Some(claim) = claims.get(path) {
        return claim.name.clone();
    }
    let unsafe_to_show = |c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER;
    let name = path.file_name().unwrap_or_default().to_string_lossy().replace(unsafe_to_show, "_");
    let name = match &name[..name.floor_char_boundary(MAX_BINARY)] {
        // A leading dot would hide the files, and mark them as unfinished.
        hidden if hidden.is_empty() || hidden.starts_with('.') => format!("_{hidden}"),
        plain => plain.into(),
    };
    let is_taken = claims.values().any(|claim| claim.name == name);
    if is_taken { with_digest(&name, path.as_os_str().as_encoded_bytes()) } else { name }
}

/// Whether a stored claim names only what we could have published. Its files get replaced and removed.
pub fn is_ours(claim: &Claim) -> bool {
    let is_plain = |name: &str| name.len() < 256 && !name.contains(['/', '\0']);
    let is_profile = |file: &String| {
        let rest = file.strip_prefix(&claim.name).and_then(|rest| rest.strip_prefix('.'));
        let extension = rest.and_then(|rest| rest.split('.').next());
        is_plain(file) && Format::value_variants().iter().any(|format| Some(format.extension()) == extension)
    };
    !claim.files.is_empty()
        && claim.files.iter().all(|file| is_profile(file) && !file.starts_with('.'))
        && claim.name.len() <= with_digest("", &[]).len() + MAX_BINARY + 1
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
    use crate::binary::identity::BinaryId;

    #[test]
    fn paths_with_one_file_name_get_different_names_and_keep_them() {
        let mut claims = Claims::new();
        let given = ["/a/app", "/b/app", "/a/app", "/b/app"].map(|path| {
            let name = name_of(Path::new(path), &claims);
            claims.insert(path.into(), claim(&name, ""));
            name
        });
        assert_eq!(given[0], "app");
        assert!(given[1].starts_with("app-"));
        assert_eq!(given[..2], given[2..]);
        assert_eq!(name_of(Path::new("/x/.a\nb"), &claims), "_.a_b");
    }

    fn claim(name: &str, file: &str) -> Claim {
        Claim { name: name.into(), build: BinaryId::Code([0; 16]), files: vec![file.into()] }
    }

    #[test]
    fn a_stored_claim_reaches_only_profiles_in_the_folder() {
        assert!(is_ours(&claim("libc.so.6", "libc.so.6.prof.txt.cycles")));
        let foreign = [
            ("../a", "../a.prof"),
            ("a", "a.prof./../../b"),
            ("main", "main.c"),
            ("", ".prof"),
            ("a", "b.prof"),
        ];
        assert!(!foreign.iter().any(|(name, file)| is_ours(&claim(name, file))));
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
