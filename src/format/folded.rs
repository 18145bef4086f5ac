//! Folded stacks, as flame graph tools read them: `outer;inner COUNT` on each line.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use foldhash::HashMap;

use crate::address::FileOffset;
use crate::binary::Module;
use crate::binary::demangle;
use crate::binary::dwarf::DebugInfo;
use crate::binary::identity::BinaryId;
use crate::binary::search::Search;
use crate::binary::symbols::Symbols;
use crate::stack::tree::{CallTree, Frame, Mark};

/// A call tree with a name for each of its frames.
pub struct Folded<'a> {
    tree: &'a CallTree,
    /// The function and what is inlined at that place, outermost first.
    names: HashMap<(&'a BinaryId, FileOffset), Vec<String>>,
}

impl<'a> Folded<'a> {
    /// Calls `name` once for each binary in `tree`, with its sorted offsets. It answers as [`name_frames`]
    /// does; frames that it leaves out are `[unknown]`.
    pub fn new(
        tree: &'a CallTree,
        mut name: impl FnMut(&BinaryId, &[FileOffset]) -> Vec<Vec<String>>,
    ) -> Self {
        let mut places: BTreeMap<&BinaryId, BTreeSet<FileOffset>> = BTreeMap::new();
        for (binary, offset) in tree.places() {
            places.entry(binary).or_default().insert(offset);
        }
        let mut names = HashMap::default();
        for (binary, offsets) in places {
            let offsets = Vec::from_iter(offsets);
            for (&offset, frames) in offsets.iter().zip(name(binary, &offsets)) {
                let separator = |c: char| c == ';' || c.is_control();
                names.insert(
                    (binary, offset),
                    frames.iter().map(|name| name.replace(separator, ":")).collect(),
                );
            }
        }
        Self { tree, names }
    }

    /// The stacks that pass through `binary`, sorted. A count is a weight divided by `unit`.
    pub fn text(&self, binary: &BinaryId, unit: f64) -> String {
        let mut weights: BTreeMap<String, f64> = BTreeMap::new();
        self.tree.for_each_stack(|stack, weight| {
            if stack.iter().any(|frame| frame.place.is_some_and(|(id, _)| id == binary)) {
                *weights.entry(self.line(stack)).or_default() += weight.total();
            }
        });
        let counts = weights.into_iter().map(|(line, weight)| (line, (weight / unit).round() as u64));
        counts.filter(|&(_, count)| count > 0).map(|(line, count)| format!("{line} {count}\n")).collect()
    }

    fn line(&self, stack: &[Frame]) -> String {
        let mut line = String::new();
        for frame in stack {
            let mut push = |name: &str| line.extend([name, ";"]);
            match (frame.mark, frame.place.and_then(|place| self.names.get(&place)).map(Vec::as_slice)) {
                (Mark::Unjoined, _) => push("[unjoined]"),
                (_, None | Some([])) => push("[unknown]"),
                (Mark::JoinedFunction, Some([function, ..])) => push(function),
                (_, Some(names)) => names.iter().for_each(|name| push(name)),
            }
        }
        line.pop();
        line
    }
}

/// What a frame without a symbol is called: the name of its file at `path`, in brackets.
pub fn nameless_frame(path: &Path) -> String {
    format!("[{}]", path.file_name().unwrap_or_default().to_string_lossy().trim_matches(['[', ']']))
}

/// For each of `offsets`, which are sorted, its function and those inlined there, outermost first.
/// Names come from `debug`, or else from symbols, or else are the file's name in brackets.
pub fn name_frames(
    module: &Module,
    debug: Option<&mut DebugInfo>,
    search: &Search,
    offsets: &[FileOffset],
) -> Vec<Vec<String>> {
    let nameless = nameless_frame(&module.path);
    let Ok(binary) = &module.file else { return vec![vec![nameless]; offsets.len()] };
    let addresses: Vec<_> = offsets.iter().map(|&offset| binary.elf.link_address(offset)).collect();
    let known: Vec<_> = addresses.iter().flatten().copied().collect();
    let functions = debug.map(|debug| debug.functions(&known)).unwrap_or_default();
    let by_start: BTreeMap<_, _> = functions
        .iter()
        .flat_map(|function| function.ranges.iter().map(move |range| (range.start, function)))
        .collect();
    let symbols = LazyCell::new(|| Symbols::read(binary, search));
    let name = |address| {
        let symbol = || symbols.containing(address).map(|symbol| &symbol.name);
        let inline_stack = by_start.range(..=address).next_back().and_then(|(_, function)| {
            Some(function.frames(function.row_at(address)?).map(|frame| match frame.declaration {
                // GCC gives no linkage name to a C++ function of internal linkage, but its symbol has one.
                own if frame.scope == 0 && own.linkage_name.is_none() => {
                    symbol().filter(|name| name.starts_with("_Z")).or(own.name.as_ref())
                }
                other => other.best_name(),
            }))
        });
        let names: Vec<_> =
            inline_stack.map_or_else(|| Vec::from_iter(symbol()), |stack| stack.flatten().collect());
        let names: Vec<_> = names.into_iter().rev().map(|name| demangle::plain(name).into_owned()).collect();
        (!names.is_empty()).then_some(names)
    };
    addresses
        .into_iter()
        .map(|address| address.and_then(name).unwrap_or_else(|| vec![nameless.clone()]))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::counts::Weight;

    #[test]
    fn a_binary_gets_the_stacks_through_it_with_names_kept_as_text() {
        let [app, library, other] = [1, 2, 3].map(|byte| BinaryId::Code([byte; 16]));
        let frame = |id, offset, mark| Frame { place: Some((id, FileOffset(offset))), mark };
        let mut tree = CallTree::default();
        let mut add =
            |stack: &[_], weight| tree.insert(stack.iter().copied(), Weight::of_sample(weight, true));
        add(&[frame(&app, 1, Mark::Joined), frame(&library, 2, Mark::Seen)], 20.0);
        add(&[frame(&app, 1, Mark::Seen), frame(&library, 3, Mark::Seen)], 10.0);
        add(&[frame(&app, 1, Mark::JoinedFunction), frame(&other, 4, Mark::Seen)], 10.0);
        add(&[frame(&other, 4, Mark::Seen)], 10.0);
        let folded = Folded::new(&tree, |id, offsets| match id {
            id if *id == app => vec![vec!["main".into(), "inlined".into()]],
            id if *id == library => vec![vec!["<[u8; 4]>::f\n".into()]; offsets.len()],
            _ => Vec::new(),
        });
        assert_eq!(folded.text(&app, 10.0), "main;[unknown] 1\nmain;inlined;<[u8: 4]>::f: 3\n");
        assert_eq!(folded.text(&library, 10.0), "main;inlined;<[u8: 4]>::f: 3\n");
    }
}
