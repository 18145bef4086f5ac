//! `afdo-live doctor`: what this machine and a binary allow, and how to get more. It changes nothing.

mod binary;
mod machine;

use std::path::Path;

use crate::binary::search::Search;
use crate::message::printable;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Grade {
    Fine,
    /// A profile can be made, but a better one could be, or of more targets.
    Lacking,
    /// No profile can be made.
    Fatal,
}

/// One line of the result.
struct Finding {
    grade: Grade,
    subject: &'static str,
    /// What was found, and for a lack, what mends it.
    text: String,
}

impl Finding {
    fn new(grade: Grade, subject: &'static str, text: impl Into<String>) -> Self {
        Self { grade, subject, text: text.into() }
    }

    /// What was found, or else a lack of this `grade`.
    fn of(subject: &'static str, grade: Grade, found: Result<String, String>) -> Self {
        found
            .map_or_else(|lack| Self::new(grade, subject, lack), |text| Self::new(Grade::Fine, subject, text))
    }
}

/// The findings as text, and whether a profile could be made as things stand.
pub fn examine(binary: Option<&Path>, search: &Search) -> (String, bool) {
    let mut sections = vec![("This machine".to_owned(), machine::examine())];
    sections.extend(binary.map(|path| (path.display().to_string(), binary::examine(path, search))));
    let mut text = String::new();
    for (title, findings) in &sections {
        text += &format!("{}\n", printable(title));
        for Finding { grade, subject, text: found } in findings {
            let mark = match grade {
                Grade::Fine => "ok",
                Grade::Lacking => "lack",
                Grade::Fatal => "FAIL",
            };
            text += &format!("  {mark:4}  {subject:17}  {}\n", printable(found));
        }
    }
    (text, sections.iter().flat_map(|(_, findings)| findings).all(|finding| finding.grade != Grade::Fatal))
}
