//! How each compiler wants a source position written.
//!
//! DWARF holds a packed discriminator. What a profile must hold depends on the compiler that reads it.

use super::model::Location;
use crate::binary::dwarf::{Declaration, Position};

/// The compiler that will read a profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Clang or rustc.
    Llvm {
        /// Whether the binary was built with `-mllvm -enable-fs-discriminator`.
        flow_sensitive: bool,
    },
    /// A major release of GCC.
    Gcc(u32),
}

/// A position, unpacked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// Where its count goes.
    pub location: Location,
    /// How many rounds of a loop one run of the code stands for, after unrolling or vectorising.
    pub factor: u32,
    /// Which copy of duplicated code it is. The counts of different copies add up.
    pub copy: u32,
}

impl Dialect {
    /// Unpacks `position`, which lies in the function that `declaration` describes.
    pub fn site(self, declaration: &Declaration, position: Position) -> Site {
        let raw = position.discriminator;
        let (discriminator, factor, copy) = match self {
            Self::Llvm { flow_sensitive: true } => (raw, 1, 0),
            Self::Llvm { flow_sensitive: false } => {
                let (base, rest) = llvm_part(raw);
                (base, llvm_part(rest).0, 0)
            }
            // These ignore discriminators, and keep only the last record of a line.
            Self::Gcc(..=12) => (0, 1, 0),
            Self::Gcc(13..=15) => (raw & 0xffff, 1, 0),
            Self::Gcc(16..) => (raw & 0xff, raw >> 8 & 0x7f, raw >> 15 & 0x7ff),
        };
        let offset = position.line.wrapping_sub(declaration.first_line()) & 0xffff;
        Site { location: Location { offset, discriminator }, factor: factor.max(1), copy }
    }
}

/// The lowest part of an LLVM discriminator, which takes 1, 7 or 14 bits, and the parts above it.
fn llvm_part(packed: u32) -> (u32, u32) {
    let low = packed >> 1 & 0x1f;
    match (packed & 1, packed & 0x40) {
        (1, _) => (0, packed >> 1),
        (_, 0) => (low, packed >> 7),
        _ => (low | (packed >> 7 & 0x7f) << 5, packed >> 14),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_compiler_gets_its_own_reading_of_a_discriminator() {
        let llvm = Dialect::Llvm { flow_sensitive: false };
        for (dialect, raw, expected) in [
            (llvm, 4, (2, 1, 0)),
            (llvm, 33, (0, 8, 0)),
            (llvm, 2050, (1, 8, 0)),
            (llvm, 0xc2, (33, 1, 0)),
            (Dialect::Llvm { flow_sensitive: true }, 0x2c02, (0x2c02, 1, 0)),
            (Dialect::Gcc(12), 3, (0, 1, 0)),
            (Dialect::Gcc(13), 3, (3, 1, 0)),
            (Dialect::Gcc(16), 0x8402, (2, 4, 1)),
        ] {
            let site =
                dialect.site(&Declaration::default(), Position { line: 1, discriminator: raw, file: 0 });
            assert_eq!((site.location.discriminator, site.factor, site.copy), expected, "{dialect:?} {raw}");
        }
    }

    #[test]
    fn a_line_above_the_declaration_wraps() {
        let declaration = Declaration { line: 7, ..Declaration::default() };
        assert_eq!(Dialect::Gcc(13).site(&declaration, Position::default()).location.offset, 65529);
    }
}
