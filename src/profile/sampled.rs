//! The functions that ran, with their counts and their debug information: what builders start from.

use std::sync::Arc;

use super::code::Code;
use super::coverage::Coverage;
use super::flow::Flow;
use crate::address::LinkAddress;
use crate::binary::dwarf::Function;
use crate::binary::symbols::Symbols;

/// One binary's executions, joined to its functions.
#[derive(Debug)]
pub struct Sampled<'a> {
    /// The executions.
    pub flow: &'a Flow,
    /// The same by address.
    pub coverage: Coverage,
    /// The instructions of every function that `flow` touches.
    pub code: &'a Code,
    /// The binary's symbols.
    pub symbols: &'a Symbols,
    /// The touched functions that have debug information, in the order of their entries.
    pub functions: &'a [Arc<Function>],
    /// The start of each range of those, sorted, and the index of its function.
    starts: Vec<(LinkAddress, usize)>,
}

impl<'a> Sampled<'a> {
    /// Joins its arguments, which the fields describe.
    pub fn new(flow: &'a Flow, code: &'a Code, symbols: &'a Symbols, functions: &'a [Arc<Function>]) -> Self {
        let mut starts: Vec<_> = (functions.iter().enumerate())
            .flat_map(|(index, function)| function.ranges.iter().map(move |range| (range.start, index)))
            .collect();
        starts.sort_unstable();
        Self { flow, coverage: Coverage::new(flow, code), code, symbols, functions, starts }
    }

    /// The index of the function that holds `address`.
    pub fn function_at(&self, address: LinkAddress) -> Option<usize> {
        let (_, index) =
            *self.starts[..self.starts.partition_point(|(start, _)| *start <= address)].last()?;
        self.functions[index].ranges.iter().any(|range| range.contains(&address)).then_some(index)
    }

    /// The index of the function that is entered at `address`.
    pub fn entered_at(&self, address: LinkAddress) -> Option<usize> {
        self.functions.binary_search_by_key(&address, |function| function.entry).ok()
    }

    /// The functions that have a count, each with its weight.
    pub fn weighed(&self) -> impl Iterator<Item = (&'a Function, u64)> {
        let weighed =
            self.functions.iter().map(|function| (&**function, self.coverage.weight(&function.ranges)));
        weighed.filter(|(_, weight)| *weight > 0)
    }
}
