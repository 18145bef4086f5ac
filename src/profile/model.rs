//! A profile as compilers think of one: counts by function, inline stack and source location.
//!
//! Names and discriminators are already in the form that one compiler expects. Every map is ordered, so
//! writers are deterministic.

use std::collections::BTreeMap;
use std::sync::Arc;

/// A function's name.
pub type Name = Arc<str>;

/// A place in a function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    /// Lines since the function's declaration, modulo 2^16, or the index of a pseudo probe.
    pub offset: u32,
    /// Tells apart the blocks of one line.
    pub discriminator: u32,
}

/// What ran at one location.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line {
    /// How often it ran.
    pub count: u64,
    /// The functions that it called, and how often.
    pub targets: BTreeMap<Name, u64>,
}

impl Line {
    /// Counts `count` more calls of `target`.
    pub fn add_target(&mut self, target: Name, count: u64) {
        let calls = self.targets.entry(target).or_default();
        *calls = calls.saturating_add(count);
    }
}

/// The counts of a function, or of one inlined copy of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Body {
    /// The weight of everything in it, inlined callees included. LLVM inlines by this.
    pub total: u64,
    /// Its own locations.
    pub lines: BTreeMap<Location, Line>,
    /// Its inlined callees, by the call's location and the callee's name. Most maps hold one callee, and have room for
    /// eleven, hence the box.
    pub inlined: BTreeMap<(Location, Name), Box<Body>>,
    /// The checksum of its control flow, in a probe-based profile.
    pub checksum: u64,
    /// LLVM's context attributes: [`Self::WAS_INLINED`] and its like, or-ed.
    pub attributes: u32,
}

impl Body {
    /// This context was inlined in the profiled binary.
    pub const WAS_INLINED: u32 = 1;
    /// The compiler is to inline this context.
    pub const SHOULD_INLINE: u32 = 2;
    /// These counts are also in the callee's own record, so a summary skips them.
    pub const COPIED_TO_BASE: u32 = 4;

    /// The callee `name` inlined at `location`, which is made if it is new.
    pub fn callee(&mut self, location: Location, name: &Name) -> &mut Self {
        self.inlined.entry((location, name.clone())).or_default()
    }

    /// Adds `count` to that of `location`, and to the total.
    pub fn count(&mut self, location: Location, count: u64) {
        let line = self.lines.entry(location).or_default();
        line.count = line.count.saturating_add(count);
        self.total = self.total.saturating_add(count);
    }

    /// Adds `count` calls of `target` at `location`.
    pub fn call(&mut self, location: Location, target: &Name, count: u64) {
        self.lines.entry(location).or_default().add_target(target.clone(), count);
    }

    /// Makes sure that no location of its own ran less often than it called.
    pub fn raise_lines_to_their_calls(&mut self) {
        for line in self.lines.values_mut() {
            line.count =
                line.count.max(line.targets.values().fold(0, |sum, calls| calls.saturating_add(sum)));
        }
    }

    /// Adds the counts of another copy of the same function.
    pub fn add(&mut self, other: &Self) {
        self.total = self.total.saturating_add(other.total);
        self.checksum = self.checksum.max(other.checksum);
        for (location, line) in &other.lines {
            let sum = self.lines.entry(*location).or_default();
            sum.count = sum.count.saturating_add(line.count);
            for (target, count) in &line.targets {
                sum.add_target(target.clone(), *count);
            }
        }
        for ((location, name), callee) in &other.inlined {
            let sum = self.callee(*location, name);
            sum.attributes |= callee.attributes;
            sum.add(callee);
        }
    }

    /// Calls `visit` on this body and on every body inlined into it.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        visit(self);
        self.inlined.values().for_each(|callee| callee.walk(visit));
    }

    /// Replaces the count of each line and each call target, here and in every body inlined into it.
    pub fn map_counts(&mut self, map: &impl Fn(u64) -> u64) {
        for line in self.lines.values_mut() {
            line.targets.values_mut().chain([&mut line.count]).for_each(|count| *count = map(*count));
        }
        self.inlined.values_mut().for_each(|callee| callee.map_counts(map));
    }
}

/// A function that exists out of line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Function {
    /// How often it was entered.
    pub head: u64,
    /// Its counts.
    pub body: Body,
}

/// Whose counts a top-level record holds: callers with the location of their call, outermost first,
/// and last the function itself, at the default location.
///
/// Contexts sort as a walk of the call tree, which LLVM's reader relies on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Context(Vec<(Name, Location)>);

impl Context {
    /// The function `name`, called by way of `callers`. Only a context-sensitive profile has callers.
    pub fn new(callers: impl IntoIterator<Item = (Name, Location)>, name: Name) -> Self {
        Self(callers.into_iter().chain([(name, Location::default())]).collect())
    }

    /// The callers, and then the function.
    pub fn frames(&self) -> &[(Name, Location)] {
        &self.0
    }

    /// The function.
    pub fn name(&self) -> &Name {
        &self.0[self.0.len() - 1].0
    }
}

/// The profile of one binary, for one compiler.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    /// The top-level records.
    pub functions: BTreeMap<Context, Function>,
    /// The source file behind a name, where only the file tells two functions apart. For GCC 16.
    pub files: BTreeMap<Name, Name>,
    /// Locations are pseudo probes, and bodies have checksums.
    pub probe_based: bool,
    /// Records are keyed by their callers too.
    pub context_sensitive: bool,
    /// Discriminators are LLVM's flow-sensitive ones, kept whole.
    pub flow_sensitive: bool,
    /// [`Body::SHOULD_INLINE`] holds the inlining decisions.
    pub preinlined: bool,
}

impl Profile {
    /// The record of `name` without callers, which is made if it is new.
    pub fn function(&mut self, name: &Name) -> &mut Function {
        self.functions.entry(Context::new([], name.clone())).or_default()
    }

    /// Whether no compiler could learn anything from it.
    pub fn is_empty(&self) -> bool {
        self.functions.values().all(|function| function.body.total == 0)
    }

    /// Every name that it mentions, sorted, each once.
    pub fn names(&self) -> Vec<&str> {
        let mut names = foldhash::HashSet::<&str>::default();
        for (context, function) in &self.functions {
            names.extend(context.frames().iter().map(|(name, _)| &**name));
            function.body.walk(&mut |body| {
                names.extend(body.inlined.keys().map(|(_, name)| &**name));
                names.extend(body.lines.values().flat_map(|line| line.targets.keys()).map(|name| &**name));
            });
        }
        let mut names: Vec<_> = names.into_iter().collect();
        names.sort_unstable();
        names
    }
}
