//! The name under which a compiler will look each function up.
//!
//! A compiler shortens its own name for a function and never the profile's, so clones and split parts must
//! be written under the name of their origin. A name that does not match draws no warning.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use foldhash::{HashMap, HashSet};

use super::dialect::Dialect;
use super::model::Name;
use super::sampled::Sampled;
use crate::binary::demangle;
use crate::binary::dwarf::{Declaration, Function, Language};
use crate::binary::symbols::Symbol;

/// Follows a name that `-funique-internal-linkage-names` made unique, before a number.
const UNIQUE: &str = ".__uniq.";
/// Suffixes of the clones that GCC makes after it has read the profile, each before a number.
const LATE_CLONES: [&str; 5] = ["isra", "constprop", "part", "lto_priv", "localalias"];

/// The names of one binary's functions for one compiler.
#[derive(Debug)]
pub struct Names {
    dialect: Dialect,
    qualified: bool,
    /// Mangled names of the sampled functions that DWARF gives none, by the address of their declaration.
    from_symbols: HashMap<usize, Name>,
    /// The same for inlined copies, by plain name, file and line; none where those are ambiguous.
    by_source: HashMap<(Option<Name>, Option<Name>, u32), Option<Name>>,
    /// For GCC, the symbol behind each name that DWARF gives an inlined constructor or destructor.
    structors: HashMap<Name, Name>,
    /// For GCC, plain names that stand for more than one inlined function.
    ambiguous: HashSet<Name>,
    /// For each name that several functions bear, the files of the sampled ones.
    shared: BTreeMap<Name, BTreeSet<PathBuf>>,
    /// How many distinct functions of the binary are found under each name that LLVM cuts at a dot.
    cut: HashMap<Name, BTreeSet<Name>>,
}

impl Names {
    /// `qualified` writes functions that share a name as `#file#name`, which openEuler's GCC reads.
    pub fn new(sampled: &Sampled, dialect: Dialect, qualified: bool) -> Self {
        let qualified = qualified && matches!(dialect, Dialect::Gcc(_));
        let mut names = Self {
            dialect,
            qualified,
            from_symbols: HashMap::default(),
            by_source: HashMap::default(),
            structors: HashMap::default(),
            ambiguous: HashSet::default(),
            shared: BTreeMap::new(),
            cut: HashMap::default(),
        };
        for function in sampled.functions {
            names.note_mangled(function, sampled.symbols.starting_at(function.entry));
        }
        if matches!(dialect, Dialect::Gcc(_)) {
            names.note_inlined(sampled);
        }
        names.find_shared(sampled);
        if matches!(dialect, Dialect::Llvm { .. }) {
            for symbol in sampled.symbols.iter().filter(|symbol| is_legacy_rust(&symbol.name)) {
                let whole = symbol.name.split(".llvm.").next().unwrap_or_default();
                names.cut.entry(before_dot(whole).into()).or_default().insert(whole.into());
            }
        }
        names
    }

    /// The name of a function where it is inlined or called.
    pub fn of(&self, declaration: &Declaration) -> Name {
        let name = self.stock(declaration);
        let Some(files) = self.shared.get(&name) else { return name };
        let file = file_of(declaration);
        match files.iter().position(|known| *known == file) {
            Some(_) if self.qualified => {
                let unit = file.file_name().unwrap_or_default().to_string_lossy();
                format!("#{}#{name}", before_dot(&unit)).into()
            }
            Some(index) if self.has_file_table() => numbered(&name, index),
            _ => name,
        }
    }

    /// The name of a function's top-level record.
    pub fn top_level(&self, declaration: &Declaration) -> Name {
        let name = self.of(declaration);
        if matches!(self.dialect, Dialect::Gcc(_)) || name.contains(UNIQUE) {
            // DWARF gives the clone of a constructor the name of an inlined one.
            return self.structors.get(&name).cloned().unwrap_or(name);
        }
        // LLVM looks up only what precedes the first dot. Rust's legacy names have dots of their own, and
        // one record for several such functions would give them each other's counts.
        let cut = before_dot(&name);
        if cut.is_empty() || self.cut.get(cut).is_some_and(|functions| functions.len() > 1) {
            name
        } else {
            cut.into()
        }
    }

    /// Whether GCC up to release 15 can repeat the inlining of `inlined` into `function`. It does so only within
    /// a unit, and by the callee's symbol.
    pub fn is_repeatable(&self, function: &Function, inlined: &Declaration) -> bool {
        let is_unit = |file: &str| [".c", ".cc", ".cpp", ".cxx"].iter().any(|end| file.ends_with(end));
        let elsewhere =
            inlined.file != function.declaration().file && inlined.file.as_deref().is_some_and(is_unit);
        let has_symbol = match &inlined.linkage_name {
            Some(name) => !self.structors.contains_key(name),
            None => function.language != Language::Cpp,
        };
        has_symbol && !elsewhere
    }

    /// The name under which GCC up to release 15 looks for the out-of-line copy of `inlined`, if it is unique.
    pub fn out_of_line(&self, inlined: &Declaration) -> Option<Name> {
        match inlined.linkage_name.as_ref().and_then(|name| self.structors.get(name)) {
            Some(symbol) => Some(before_dot(symbol).into()),
            None => Some(self.of(inlined)).filter(|name| !self.ambiguous.contains(name)),
        }
    }

    /// The source file behind each name that needs one.
    pub fn files(&self) -> BTreeMap<Name, Name> {
        let shared = self.shared.iter().filter(|_| self.has_file_table());
        let files = shared.flat_map(|(name, files)| {
            files
                .iter()
                .enumerate()
                .map(|(index, file)| (numbered(name, index), file.to_string_lossy().into()))
        });
        files.collect()
    }

    /// Names that several functions bear, if the compiler will take those for one function.
    pub fn confused(&self) -> Vec<&Name> {
        let told_apart = |files: &BTreeSet<PathBuf>| {
            let base_names: BTreeSet<_> = files.iter().map(|file| file.file_name()).collect();
            (self.qualified || self.has_file_table()) && base_names.len() == files.len()
        };
        self.shared.iter().filter(|(_, files)| !told_apart(files)).map(|(name, _)| name).collect()
    }

    fn has_file_table(&self) -> bool {
        matches!(self.dialect, Dialect::Gcc(16..)) && !self.qualified
    }

    /// The name that a compiler knows the function by, whether or not others share it.
    fn stock(&self, declaration: &Declaration) -> Name {
        let is_new = matches!(self.dialect, Dialect::Gcc(16..));
        let linkage = declaration.linkage_name.as_ref();
        let linkage = linkage.map(|name| self.structors.get(name).filter(|_| is_new).unwrap_or(name));
        let name = (linkage.or_else(|| self.from_symbols.get(&std::ptr::from_ref(declaration).addr())))
            .or_else(|| self.by_source.get(&identity(declaration))?.as_ref())
            // With LTO, these releases have dropped their plain names, and look for the demangled symbol.
            .or(declaration.qualified_name.as_ref().filter(|_| matches!(self.dialect, Dialect::Gcc(..=15))))
            .or(declaration.name.as_ref());
        let Some(name) = name else { return Name::from("_") };
        let short = match self.dialect {
            Dialect::Gcc(..=15) => before_dot(name),
            Dialect::Gcc(_) | Dialect::Llvm { .. } => origin(name),
        };
        writable(name, short)
    }

    /// GCC's C++ functions of internal linkage, and Clang's under `-gline-tables-only`, have their
    /// mangled name in the symbol table alone.
    fn note_mangled(&mut self, function: &Function, symbols: &[Symbol]) {
        let declaration = function.declaration();
        if declaration.linkage_name.is_some()
            || (function.language == Language::C && declaration.name.is_some())
        {
            return;
        }
        // A constructor has two names at one address, and GCC looks up the later one, with C2.
        let Some(symbol) = symbols.last() else { return };
        let name = Name::from(origin(&symbol.name));
        self.from_symbols.insert(std::ptr::from_ref(declaration).addr(), name.clone());
        // The instances of a template have one source, and so have the lambdas in them.
        let single = !demangle::plain(&name).contains('<');
        let known = self.by_source.entry(identity(declaration)).or_insert_with(|| Some(name.clone()));
        if !single || *known != Some(name) {
            *known = None;
        }
    }

    fn note_inlined(&mut self, sampled: &Sampled) {
        let (mut mangled, mut plain) = (HashSet::default(), HashMap::default());
        for function in sampled.functions {
            let ran = function.rows.iter().filter(|row| sampled.coverage.count(row.start) > 0);
            for declaration in ran.map(|row| &function.scopes[row.scope as usize].declaration) {
                let source = (&declaration.file, declaration.first_line());
                let name = declaration.qualified_name.as_ref().or(declaration.name.as_ref());
                if let (None, Some(name)) = (&declaration.linkage_name, name)
                    && *plain.entry(name).or_insert(source) != source
                {
                    self.ambiguous.insert(before_dot(name).into());
                }
            }
            mangled
                .extend(function.scopes.iter().filter_map(|scope| scope.declaration.linkage_name.as_ref()));
        }
        self.structors
            .extend(mangled.into_iter().filter_map(|name| Some((name.clone(), base_structor(name)?))));
    }

    fn find_shared(&mut self, sampled: &Sampled) {
        let mut files = BTreeMap::<Name, BTreeSet<PathBuf>>::new();
        let mut own = HashMap::<Name, &Symbol>::default();
        for (function, _) in sampled.weighed() {
            let (name, file) = (self.stock(function.declaration()), file_of(function.declaration()));
            // Copies of a header's function are one function, so only a unit's own can have an unsampled twin.
            let in_unit = |unit: &str| Path::new(unit).file_name() == file.file_name();
            let symbol = sampled.symbols.containing(function.entry);
            if let Some(symbol) = symbol.filter(|one| !one.local || one.file.as_deref().is_some_and(in_unit))
            {
                own.insert(name.clone(), symbol);
            }
            files.entry(name).or_default().insert(file);
        }
        // A clone of a global function is local, and no twin of it.
        let are_twins = |a: &Symbol, b: &Symbol| match (&a.file, &b.file) {
            (Some(one), Some(other)) if one != other => true,
            _ => a.name == b.name && a.start != b.start && (a.local || b.local),
        };
        let twins: BTreeSet<&str> = (sampled.symbols.iter())
            .map(|symbol| (origin(&symbol.name), symbol))
            .filter(|(name, symbol)| own.get(*name).is_some_and(|own| are_twins(own, symbol)))
            .map(|(name, _)| name)
            .collect();
        files.retain(|name, files| files.len() > 1 || twins.contains(&**name));
        self.shared = files;
    }
}

/// The name under which LLVM knows the function that has the symbol `name`.
pub fn for_llvm(name: &Name) -> Name {
    writable(name, origin(name))
}

/// `short`, which is the start of `name`, in a form that every format can hold.
fn writable(name: &Name, short: &str) -> Name {
    // The name comes from a file that we do not trust, and LLVM's text format has no escapes.
    let misread = short.is_empty() || short.starts_with(|c: char| c.is_ascii_digit() || " #[!".contains(c));
    match short {
        _ if misread || short.contains(char::is_control) => {
            format!("_{}", short.replace(char::is_control, "_")).into()
        }
        _ if short.len() == name.len() => name.clone(),
        _ => short.into(),
    }
}

/// Whether `name` is in Rust's legacy mangling, whose last part is a hash.
pub fn is_legacy_rust(name: &str) -> bool {
    name.starts_with("_ZN")
        && origin(name).strip_suffix('E').is_some_and(|name| {
            name.len()
                .checked_sub(19)
                .and_then(|start| name.get(start..))
                .is_some_and(|hash| hash.starts_with("17h"))
        })
}

/// `name` without the suffixes of cloning, splitting and link-time renaming.
fn origin(mut name: &str) -> &str {
    while let Some((rest, last)) = name.rsplit_once('.') {
        let numbered = rest.rsplit_once('.').filter(|_| last.bytes().all(|byte| byte.is_ascii_digit()));
        name = match numbered {
            Some((rest, kind))
                if LATE_CLONES.contains(&kind) || ["llvm", "cold", "__part"].contains(&kind) =>
            {
                rest
            }
            _ if last == "cold" || last == "localalias" => rest,
            _ => break,
        };
    }
    name
}

/// The symbol of the constructor or destructor that DWARF calls `name`: C2 for C4, and D2 for D4.
fn base_structor(name: &str) -> Option<Name> {
    let with = |at: usize, token: &str| format!("{}{token}{}", &name[..at], &name[at + token.len()..]);
    // Those letters can also stand in an identifier, or for the constructor around a lambda. The token is
    // the function's own if swapping constructor and destructor changes the last part of the name.
    let is_own = |at: usize, swapped: &str| {
        let [one, other] = [name, &with(at, swapped)].map(|name| last_part(&demangle::plain(name)));
        one.trim_start_matches('~') == other.trim_start_matches('~') && one != other
    };
    name.match_indices('4').find_map(|(at, _)| {
        let before = &name[..at];
        let own = before.ends_with("CI") && demangle::plain(&with(at, "2")) == demangle::plain(name)
            || before.ends_with('C') && is_own(at - 1, "D4")
            || before.ends_with('D') && is_own(at - 1, "C4");
        own.then(|| with(at, "2").into())
    })
}

/// The last part of a qualified name, without template arguments.
fn last_part(name: &str) -> String {
    let (mut depth, mut outside) = (0u32, String::new());
    for c in name.chars() {
        match c {
            '<' => depth += 1,
            '>' => depth = depth.saturating_sub(1),
            _ if depth == 0 => outside.push(c),
            _ => {}
        }
    }
    outside.rsplit("::").next().unwrap_or_default().into()
}

fn before_dot(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

/// GCC 16 merges equal strings of its name table, but keeps names with this suffix apart by their file.
fn numbered(name: &str, index: usize) -> Name {
    format!("{name}.lto_priv.{index}").into()
}

fn identity(declaration: &Declaration) -> (Option<Name>, Option<Name>, u32) {
    (declaration.name.clone(), declaration.file.clone(), declaration.first_line())
}

/// The file of a declaration without `.` and `..`, since units reach one header by different paths.
fn file_of(declaration: &Declaration) -> PathBuf {
    let mut path = PathBuf::new();
    for part in Path::new(declaration.file.as_deref().unwrap_or_default()).components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if path.file_name().is_some() => _ = path.pop(),
            _ => path.push(part),
        }
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clones_lose_their_suffixes_and_unique_names_keep_theirs() {
        for name in [
            "f.cold",
            "f.part.0.cold",
            "f.constprop.0.isra.12",
            "f.lto_priv.1",
            "f.llvm.8812",
            "f.cold.1",
            "f",
        ] {
            assert_eq!(origin(name), "f");
        }
        assert_eq!(origin("f.__uniq.123.llvm.9"), "f.__uniq.123");
        assert_eq!(origin("f._omp_fn.0.isra.0"), "f._omp_fn.0");
    }

    #[test]
    fn only_a_functions_own_constructor_token_is_rewritten() {
        for (name, symbol) in [
            ("_ZN4KiteC4El", Some("_ZN4KiteC2El")),
            ("_ZN3RC4D4Ev", Some("_ZN3RC4D2Ev")),
            ("_ZN6SquareCI45ShapeEl", Some("_ZN6SquareCI25ShapeEl")),
            ("_ZNSt6vectorIiSaIiEEC4IPivEET_S4_RKS0_", Some("_ZNSt6vectorIiSaIiEEC2IPivEET_S4_RKS0_")),
            ("_ZN3RC44nextEv", None),
            ("_ZZN4KiteC4ElENKUlvE_clEv", None),
        ] {
            assert_eq!(base_structor(name).as_deref(), symbol);
        }
    }

    #[test]
    fn legacy_rust_names_are_known_by_their_hash() {
        assert!(is_legacy_rust("_ZN4core3ptr13drop_in_place17h0123456789abcdefE.llvm.1"));
        assert!(!is_legacy_rust("_ZN3foo3barE") && !is_legacy_rust("_RNvCs1_3app4main"));
    }
}
