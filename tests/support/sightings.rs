//! Reads in a compiler's remarks or dumps which count it gave to which line of which function.
//!
//! A profile places a count by a name and an offset, and a compiler by a source line. The profiled binary's
//! debug information ties the two together.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use afdo_live::binary::Binary;
use afdo_live::binary::dwarf::DebugInfo;
use afdo_live::binary::search::Search;
use afdo_live::binary::symbols::Symbols;

use super::compilers::text_records;

/// The base name of a file and a line in it, or no name and a pseudo probe.
type Place = (Arc<str>, u16);

/// The counts that a compiler was seen to use.
#[derive(Debug, Default)]
pub struct Sightings {
    /// By the compiled function, which LLVM's remarks leave unnamed, and by place.
    counts: HashMap<Option<String>, HashMap<Place, BTreeSet<u64>>>,
    /// The first line of each function of a name.
    declared: HashMap<String, BTreeSet<Place>>,
    by_probe: bool,
    /// Whether the counts are those of whole blocks, which take the largest of the lines that run together.
    pub of_blocks: bool,
}

impl Sightings {
    /// From remarks such as `main.c:12:3: Applied 500 samples from profile (offset: 2)`.
    pub fn in_llvm_remarks(remarks: &str, profile: &Path) -> Self {
        let mut sightings = Self { by_probe: remarks.contains("ProbeId="), ..Self::of(profile) };
        for (before, after) in remarks.lines().filter_map(|line| line.split_once(" Applied ")) {
            let at = match after.split_once("ProbeId=") {
                Some((_, probe)) => place("", leading_number(probe).unwrap()),
                None => first_place(before),
            };
            sightings.add(None, at, leading_number(after).unwrap());
        }
        sightings
    }

    /// From GCC 16, which prints the records that it holds for a function, and then each statement's count.
    pub fn in_gcc_lookups(dump: &str, earlier: &str, profile: &Path) -> Self {
        let mut sightings = Self::of(profile);
        let bare_names: HashMap<_, _> =
            gcc_functions(earlier).map(|(_, [symbol, bare])| (symbol, bare)).collect();
        let spellings =
            |symbol: &str| [stem(symbol), bare_names.get(&stem(symbol)).cloned().unwrap_or_default()];
        for function in dump.split("\nAnnotating BB profile of ").skip(1) {
            let looked_up: BTreeSet<_> = function.split("\n  count ").filter_map(leading_number).collect();
            let held = function.split("\n\n").nth(1).unwrap();
            let records =
                text_records(&held.replace("  ", " ").replace(" total:", ":").replace(" head:", ":"));
            let compiled = spellings(&records[0].name);
            for record in &records {
                let [symbol, bare] = spellings(&record.name);
                let name = if sightings.declared.contains_key(&symbol) { symbol } else { bare };
                for (location, count) in record.lines().filter(|(_, count)| looked_up.contains(count)) {
                    for line in sightings.places(&name, location.0) {
                        compiled.iter().for_each(|one| sightings.add(Some(one.clone()), line.clone(), count));
                    }
                }
            }
        }
        sightings
    }

    /// From GCC 11 to 15, which print blocks with a count, and statements with a line. That dump gives
    /// a function's signature alone, so its symbol comes from the `earlier` dump.
    pub fn in_gcc_blocks(dump: &str, earlier: &str, profile: &Path) -> Self {
        let mut sightings = Self { of_blocks: true, ..Self::of(profile) };
        let mut symbols = HashMap::<_, Vec<_>>::new();
        for (signature, names) in gcc_functions(earlier) {
            symbols.entry(signature).or_default().extend(names);
        }
        let (mut compiled, mut count) = (None, None);
        for (previous, line) in dump.lines().zip(dump.lines().skip(1)) {
            if line == "{" {
                (compiled, count) = (symbols.get(previous), None);
            } else if line.starts_with("  <bb ") {
                count = line.split_once("[count: ").and_then(|(_, rest)| leading_number(rest));
            } else if let (Some(statement), Some(count)) = (line.strip_prefix("  ["), count) {
                // Notes of a variable's value wander far from their line.
                for symbol in compiled.into_iter().flatten().filter(|_| !statement.contains(" => ")) {
                    sightings.add(Some(symbol.clone()), first_place(statement), count);
                }
            }
        }
        sightings
    }

    /// Whether `count`, give or take `slack`, was seen `offset` lines into `function`, within `compiled`.
    pub fn has(&self, compiled: &str, function: &str, offset: u16, count: u64, slack: u64) -> bool {
        let compiled = if compiled.starts_with("_Z") { compiled.into() } else { bare(compiled) };
        let lines = self.counts.get(&None).or_else(|| self.counts.get(&Some(compiled)));
        let mut seen = self.places(function, offset).into_iter().filter_map(|place| lines?.get(&place));
        seen.any(|counts| counts.range(count - slack..=count + slack).next().is_some())
    }

    fn places(&self, function: &str, offset: u16) -> Vec<Place> {
        let firsts = self.declared.get(function).into_iter().flatten();
        firsts
            .map(|(file, first)| {
                if self.by_probe {
                    place("", offset.into())
                } else {
                    (file.clone(), first.wrapping_add(offset))
                }
            })
            .collect()
    }

    fn add(&mut self, compiled: Option<String>, place: Place, count: u64) {
        self.counts.entry(compiled).or_default().entry(place).or_default().insert(count);
    }

    /// None yet, for the binary that the summary beside `profile` names.
    fn of(profile: &Path) -> Self {
        let summary = std::fs::read(profile.with_file_name("summary.json")).unwrap();
        let summary: serde_json::Value = serde_json::from_slice(&summary).unwrap();
        let file = profile.file_name().unwrap().to_str().into();
        let mut binaries = summary["binaries"].as_array().unwrap().iter();
        let entry = binaries.find(|binary| binary["files"].as_array().unwrap().contains(&file)).unwrap();
        let binary = Arc::new(Binary::open(entry["path"].as_str().unwrap().as_ref()).unwrap());
        let symbols = Symbols::read(&binary, &Search::default());
        let starts: Vec<_> = symbols.iter().map(|symbol| symbol.start).collect();
        let mut declared = HashMap::<_, BTreeSet<_>>::new();
        for function in DebugInfo::open(binary, &Search::default()).unwrap().functions(&starts) {
            let own =
                symbols.starting_at(function.entry).iter().map(|one| (&one.name, function.declaration()));
            let inlined = function.scopes.iter().map(|scope| &*scope.declaration);
            for (name, declaration) in own.chain(inlined.filter_map(|one| Some((one.best_name()?, one)))) {
                let plain = declaration.linkage_name.is_none().then(|| bare(&stem(name)));
                let qualified = declaration.qualified_name.as_deref().map(stem);
                let first = place(declaration.file.as_deref().unwrap_or(""), declaration.first_line().into());
                for name in plain.into_iter().chain(qualified).chain([stem(name)]) {
                    declared.entry(name).or_default().insert(first.clone());
                }
            }
        }
        Self { declared, ..Self::default() }
    }
}

/// What the spellings of a function's name have in common: no suffix, and no kind of constructor or destructor.
pub fn stem(name: &str) -> String {
    let name = name.split('.').next().unwrap();
    let is_kind = |at: usize| ["C", "CI", "D"].iter().any(|letters| name[..at].ends_with(letters));
    name.char_indices()
        .filter(|&(at, c)| !(('0'..='5').contains(&c) && is_kind(at)))
        .map(|(_, c)| c)
        .collect()
}

/// Each function of one of GCC's tree dumps: its signature, its symbol, and its bare name. A profile has the
/// last for inlined code of internal linkage.
fn gcc_functions(dump: &str) -> impl Iterator<Item = (&str, [String; 2])> {
    dump.split("\n;; Function ").skip(1).map(|function| {
        let (name, symbol) = function.split_once(", funcdef_no").unwrap().0.rsplit_once(" (").unwrap();
        let signature = function.split_once("\n{\n").unwrap().0.lines().last().unwrap();
        (signature, [stem(symbol), bare(&stem(name))])
    })
}

/// A name without its scope and its arguments, which GCC spells in several ways.
fn bare(name: &str) -> String {
    let mut depth = 0;
    let outside = name.chars().filter(|c| {
        let was_outside = depth == 0;
        depth += i32::from("<({".contains(*c)) - i32::from(">)}".contains(*c));
        was_outside && depth == 0
    });
    String::from_iter(outside).rsplit("::").next().unwrap().trim().into()
}

fn place(path: &str, line: u64) -> Place {
    (path.rsplit(['/', ' ']).next().unwrap().into(), line as u16)
}

/// The first `file:line:` in `text`.
fn first_place(text: &str) -> Place {
    let mut fields = text.split(':').zip(text.split(':').skip(1));
    fields.find_map(|(file, line)| Some(place(file, line.parse().ok()?))).unwrap_or_default()
}

fn leading_number(text: &str) -> Option<u64> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
