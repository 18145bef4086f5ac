//! `afdo-live doctor`: what this machine and a binary allow, and how to get more. It changes nothing.

mod binary;
mod machine;

use std::io::Write;
use std::path::Path;

use crate::binary::search::Search;
use crate::log_output::printable;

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

/// Prints the findings, and gives the exit status: 1 if no profile could be made as things stand.
pub fn run(binary: Option<&Path>, search: &Search) -> u8 {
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
    // The status says the same to a reader that has gone.
    let _ = std::io::stdout().write_all(text.as_bytes());
    sections.iter().flat_map(|(_, findings)| findings).any(|finding| finding.grade == Grade::Fatal).into()
}
