//! LLVM's text format for sample profiles, in the order that LLVM itself writes it.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};

use crate::profile::model::{Body, Context, Location, Profile};

/// The file's bytes.
pub fn write(profile: &Profile) -> Vec<u8> {
    Text(profile).to_string().into_bytes()
}

struct Text<'a>(&'a Profile);

impl Display for Text<'_> {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let mut functions: Vec<_> = self.0.functions.iter().collect();
        functions.sort_by_key(|(_, function)| Reverse(function.body.total));
        for (context, function) in functions {
            self.context(out, context)?;
            writeln!(out, ":{}:{}", function.body.total, function.head)?;
            self.body(out, &function.body, 1)?;
        }
        Ok(())
    }
}

impl Text<'_> {
    fn context(&self, out: &mut Formatter, context: &Context) -> fmt::Result {
        if !self.0.context_sensitive {
            return out.write_str(context.name());
        }
        out.write_str("[")?;
        for (name, location) in context.frames().split_last().map_or(&[][..], |(_, callers)| callers) {
            write!(out, "{name}:{} @ ", At(*location))?;
        }
        write!(out, "{}]", context.name())
    }

    fn body(&self, out: &mut Formatter, body: &Body, depth: usize) -> fmt::Result {
        for (location, line) in &body.lines {
            write!(out, "{:depth$}{}: {}", "", At(*location), line.count)?;
            let mut targets: Vec<_> = line.targets.iter().collect();
            targets.sort_by_key(|(_, count)| Reverse(**count));
            for (name, count) in targets {
                write!(out, " {name}:{count}")?;
            }
            writeln!(out)?;
        }
        for ((location, name), callee) in &body.inlined {
            writeln!(out, "{:depth$}{}: {name}:{}", "", At(*location), callee.total)?;
            self.body(out, callee, depth + 1)?;
        }
        if self.0.probe_based {
            writeln!(out, "{:depth$}!CFGChecksum: {}", "", body.checksum)?;
        }
        if body.attributes != 0 {
            writeln!(out, "{:depth$}!Attributes: {}", "", body.attributes)?;
        }
        Ok(())
    }
}

struct At(Location);

impl Display for At {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self.0 {
            Location { offset, discriminator: 0 } => write!(out, "{offset}"),
            Location { offset, discriminator } => write!(out, "{offset}.{discriminator}"),
        }
    }
}
