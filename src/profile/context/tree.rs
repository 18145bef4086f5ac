//! Functions by the calls that lead to them, inlined or not.

use std::collections::BTreeMap;

use crate::profile::model::Location;

/// A function, as an index into a list of names.
pub type FunctionId = usize;

/// A function and a place in it.
pub type Step = (FunctionId, Location);

/// The node above all functions. Its children have no caller.
pub const ROOT: usize = 0;

/// A function in one context.
#[derive(Debug, Default)]
pub struct Node<T> {
    /// The function.
    pub function: FunctionId,
    /// The node of its caller.
    pub parent: usize,
    /// Where its caller calls it.
    pub site: Location,
    /// Its callees, by site and function.
    pub children: BTreeMap<(Location, FunctionId), usize>,
    /// What is known of it. A function that is only on the way to another has nothing.
    pub value: Option<T>,
}

/// Nodes, which keep their index for good. A new one comes after its parent.
#[derive(Debug)]
pub struct Tree<T>(pub Vec<Node<T>>);

impl<T: Default> Default for Tree<T> {
    fn default() -> Self {
        Self(vec![Node::default()])
    }
}

impl<T: Default> Tree<T> {
    /// The node of `function` as `parent` calls it at `site`, which is made if it is new.
    pub fn child(&mut self, parent: usize, site: Location, function: FunctionId) -> usize {
        let site = if parent == ROOT { Location::default() } else { site };
        let new = self.0.len();
        let child = *self.0[parent].children.entry((site, function)).or_insert(new);
        if child == new {
            self.0.push(Node { function, parent, site, ..Node::default() });
        }
        child
    }

    /// The node of `function` under `callers`, outermost first, which is made if it is new.
    pub fn node(&mut self, callers: &[Step], function: FunctionId) -> usize {
        let (parent, site) =
            callers.iter().fold((ROOT, Location::default()), |(parent, site), &(caller, next)| {
                (self.child(parent, site, caller), next)
            });
        self.child(parent, site, function)
    }

    /// The value of `node`, which is made if it has none.
    pub fn value(&mut self, node: usize) -> &mut T {
        self.0[node].value.get_or_insert_default()
    }
}
