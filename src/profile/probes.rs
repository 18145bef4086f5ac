//! Builds the kind of profile whose locations are pseudo probes.
//!
//! The copies of a probe ran instead of one another, so their counts add up where a line's take a maximum.

use super::model::{Body, Location, Name, Profile};
use super::names::for_llvm;
use super::sampled::Sampled;
use crate::address::LinkAddress;
use crate::binary::probes::{MERGED_CALL, Probe, Probes};

/// The index of the probe in a function's entry block.
pub const ENTRY: u32 = 1;

/// Whether most of the executed code has probes. A profile is of one kind, and a library that was linked
/// in with probes must not cost the rest of the program its counts.
pub fn cover_most(sampled: &Sampled, probes: &Probes) -> bool {
    let votes = sampled.functions.iter().map(|function| {
        let weight = sampled.coverage.weight(&function.ranges) as f64;
        if probes.entries.contains_key(&function.entry) { weight } else { -weight }
    });
    votes.sum::<f64>() > 0.0
}

/// The probe-based profile of `sampled`.
pub fn build(sampled: &Sampled, probes: &Probes) -> Profile {
    let mut bodies = vec![Body::default(); probes.scopes.len()];
    for probe in &probes.probes {
        let instruction = probe.address..LinkAddress(probe.address.0.saturating_add(1));
        if let Some(heat) = sampled.coverage.heat(instruction) {
            bodies[probe.scope as usize].count(location(probe), heat.count);
        }
    }
    for transfer in &sampled.flow.transfers {
        if let Some(probe) = transfer.from.and_then(|from| probes.call_at(from))
            && let Some(callee) = callee(sampled, probes, transfer.to)
        {
            bodies[probe.scope as usize].call(location(probe), &callee, transfer.count);
        }
    }
    let mut profile = Profile { probe_based: true, ..Profile::default() };
    for scope in probes.scopes.iter().rev() {
        let mut body = bodies.pop().unwrap_or_default();
        if body.lines.is_empty() && body.inlined.is_empty() {
            continue;
        }
        body.checksum = scope.checksum;
        let name = for_llvm(&scope.name);
        let home = match scope.caller.filter(|&(_, index)| index != MERGED_CALL) {
            Some((caller, offset)) => {
                let caller = &mut bodies[caller as usize];
                caller.total = caller.total.saturating_add(body.total);
                caller.callee(Location { offset, discriminator: 0 }, &name)
            }
            None => &mut profile.function(&name).body,
        };
        if home.lines.is_empty() && home.inlined.is_empty() {
            *home = body;
        } else {
            home.add(&body);
        }
    }
    profile.functions.retain(|_, function| function.body.total > 0);
    for function in profile.functions.values_mut() {
        let entries = function.body.lines.iter().filter(|(location, _)| location.offset == ENTRY);
        function.head = entries.fold(0, |sum, (_, line)| line.count.saturating_add(sum));
        function.body.raise_lines_to_their_calls();
    }
    profile
}

/// Where a profile keeps the count of `probe`.
pub fn location(probe: &Probe) -> Location {
    Location { offset: probe.index, discriminator: probe.discriminator }
}

/// The function that a branch to `address` enters, whether or not it has probes.
pub fn callee(sampled: &Sampled, probes: &Probes, address: LinkAddress) -> Option<Name> {
    let probed = probes.entries.get(&address).map(|&scope| &probes.scopes[scope as usize].name);
    probed.or_else(|| sampled.functions[sampled.entered_at(address)?].declaration().best_name()).map(for_llvm)
}
