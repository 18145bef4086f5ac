//! Counts contexts by source line, for a build without probes.
//!
//! A call's entries are counted where its branch is, and a callee's body where the stack shows it. These are
//! different contexts for a tail call, and for a call whose discriminator is packed. The first is then empty,
//! and the second has its entries estimated as if it were inlined. llvm-profgen counts in this way, and since
//! both take part in the choice of what to inline, a profile is only like its own if it does too.

use foldhash::HashMap;

use super::tree::ROOT;
use super::{Builder, PACKED, before, preinline};
use crate::address::LinkAddress;
use crate::profile::dialect::{Dialect, Site};
use crate::profile::flow::Flow;
use crate::profile::sampled::Sampled;

impl Builder<'_> {
    /// Adds `flow`, to which `calls` led.
    pub(super) fn count_lines(&mut self, calls: &[LinkAddress], flow: &Flow) {
        let sampled = self.sampled;
        let mut known = HashMap::default();
        let mut context_at = |this: &mut Self, calls: &[LinkAddress], address| {
            let function = sampled.function_at(address)?;
            let scope = sampled.functions[function].row_at(address)?.scope;
            *known.entry((calls.len(), function, scope)).or_insert_with(|| {
                let steps = this.steps_to(address)?;
                Some(this.context(calls, address, &steps))
            })
        };
        self.ran.extend(flow.addresses().filter_map(|address| sampled.function_at(address)));
        for range in &flow.ranges {
            let all = std::iter::successors(sampled.code.instruction(range.first), |one| {
                sampled.code.instruction(one.end())
            });
            for instruction in all.take_while(|one| one.address <= range.last) {
                if let Some(context) = context_at(self, calls, instruction.address) {
                    let count = self.executions.entry((context, instruction.address)).or_default();
                    *count = count.saturating_add(range.count);
                }
            }
        }
        for transfer in &flow.transfers {
            let Some(callee) = sampled.entered_at(transfer.to) else { continue };
            let callee = self.id_of(sampled.functions[callee].declaration());
            let call = transfer.from.and_then(|from| {
                let caller = context_at(self, before(calls, from), from)?;
                let site = site_at(sampled, self.dialect, from)?.location;
                self.contexts.value(caller).body.call(site, &self.names[callee], transfer.count);
                Some((caller, site_at(sampled, PACKED, from)?.location))
            });
            let (caller, site) = call.unwrap_or_default();
            let context = self.contexts.child(caller, site, callee);
            let head = &mut self.contexts.value(context).head;
            *head = head.saturating_add(transfer.count);
        }
    }

    /// Gives each line the largest count of its instructions, and each call without a branch a count.
    pub(super) fn finish_lines(&mut self) {
        for ((context, address), count) in std::mem::take(&mut self.executions) {
            let Some(site) = site_at(self.sampled, self.dialect, address) else { continue };
            let body = &mut self.contexts.value(context).body;
            body.total = body.total.saturating_add(count);
            let line = body.lines.entry(site.location).or_default();
            line.count = line.count.max(count.saturating_mul(site.factor.into()));
        }
        for context in (0..self.contexts.0.len()).rev() {
            let node = &self.contexts.0[context];
            if let Some(counts) = node.value.as_ref().filter(|counts| counts.head == 0 && node.parent != ROOT)
            {
                self.note_inlined_call(context, preinline::entries(counts));
            }
        }
        for counts in self.contexts.0.iter_mut().filter_map(|node| node.value.as_mut()) {
            counts.body.raise_lines_to_their_calls();
        }
    }
}

/// The place of the instruction at `address` in its innermost function.
fn site_at(sampled: &Sampled, dialect: Dialect, address: LinkAddress) -> Option<Site> {
    let function = &sampled.functions[sampled.function_at(address)?];
    let frame = function.frames(function.row_at(address)?).next()?;
    Some(dialect.site(frame.declaration, frame.position))
}
