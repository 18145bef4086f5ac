//! What earlier rolls have learnt about addresses, within a budget of memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use lru::LruCache;

use super::function::Function;
use crate::address::LinkAddress;

/// How many addresses are remembered as having no function, before all of them are forgotten.
const MAX_UNDESCRIBED: usize = 1 << 16;

/// The functions that were used last.
pub struct Cache {
    /// By entry, each with its size in memory.
    functions: LruCache<LinkAddress, (Arc<Function>, usize)>,
    /// The end and the entry of each of their ranges, by start.
    ranges: BTreeMap<LinkAddress, (LinkAddress, LinkAddress)>,
    undescribed: HashSet<LinkAddress>,
    bytes: usize,
    budget: usize,
}

/// What is known about an address.
pub enum Known {
    In(Arc<Function>),
    Undescribed,
    Nothing,
}

impl Cache {
    pub fn new(budget: usize) -> Self {
        let functions = LruCache::unbounded();
        Self { functions, ranges: BTreeMap::new(), undescribed: HashSet::default(), bytes: 0, budget }
    }

    pub fn look_up(&mut self, address: LinkAddress) -> Known {
        let range = self.ranges.range(..=address).next_back().filter(|(_, (end, _))| address < *end);
        match range.and_then(|(_, (_, entry))| self.functions.get(entry)) {
            Some((function, _)) => Known::In(function.clone()),
            None if self.undescribed.contains(&address) => Known::Undescribed,
            None => Known::Nothing,
        }
    }

    pub fn insert(&mut self, function: Arc<Function>) {
        if let Some(replaced) = self.functions.pop(&function.entry) {
            self.forget(replaced);
        }
        self.ranges.extend(function.ranges.iter().map(|range| (range.start, (range.end, function.entry))));
        let bytes = size_in_memory(&function);
        self.bytes += bytes;
        self.functions.put(function.entry, (function, bytes));
        while self.bytes > self.budget
            && let Some((_, oldest)) = self.functions.pop_lru()
        {
            self.forget(oldest);
        }
    }

    pub fn insert_undescribed(&mut self, addresses: impl IntoIterator<Item = u64>) {
        for address in addresses {
            if self.undescribed.len() == MAX_UNDESCRIBED {
                self.undescribed.clear();
            }
            self.undescribed.insert(LinkAddress(address));
        }
    }

    fn forget(&mut self, (function, bytes): (Arc<Function>, usize)) {
        self.bytes -= bytes;
        function.ranges.iter().for_each(|range| _ = self.ranges.remove(&range.start));
    }
}

/// Scopes share declarations, so each is charged its part of one.
fn size_in_memory(function: &Function) -> usize {
    let declarations = function.scopes.iter().map(|scope| {
        let declaration = &scope.declaration;
        let names =
            [&declaration.name, &declaration.linkage_name, &declaration.qualified_name].into_iter().flatten();
        (size_of_val(&**declaration) + names.map(|name| name.len()).sum::<usize>())
            / Arc::strong_count(declaration)
    });
    let tables = size_of_val(&*function.rows)
        + size_of_val(&*function.statements)
        + size_of_val(&*function.scopes)
        + size_of_val(&*function.files);
    size_of_val(function) + 4 * size_of_val(&*function.ranges) + tables + declarations.sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::super::{Language, Producer};
    use super::*;

    fn function(start: u64) -> Arc<Function> {
        Arc::new(Function {
            ranges: [start, start + 1000].map(|start| LinkAddress(start)..LinkAddress(start + 10)).into(),
            entry: LinkAddress(start),
            producer: Producer::Other,
            language: Language::Other,
            scopes: Vec::new(),
            rows: Vec::new(),
            statements: Vec::new(),
            files: Vec::new(),
        })
    }

    #[test]
    fn the_function_unused_for_longest_makes_room_with_all_its_ranges() {
        let mut cache = Cache::new(2 * size_in_memory(&function(0)));
        cache.insert(function(10));
        cache.insert(function(20));
        assert!(matches!(cache.look_up(LinkAddress(1019)), Known::In(found) if found.entry.0 == 10));
        cache.insert(function(30));
        let held = [10, 20, 1020, 39, 40].map(|at| matches!(cache.look_up(LinkAddress(at)), Known::In(_)));
        assert_eq!(held, [true, false, false, true, false]);
        assert_eq!(cache.ranges.len(), 4);
    }
}
