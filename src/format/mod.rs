//! Writers for the files that compilers, linkers and viewers read.

pub mod bolt;
pub mod folded;
pub mod gcov;
pub mod llvm_binary;
pub mod llvm_text;
pub mod order;

use serde::{Deserialize, Serialize};

/// A kind of output file.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, clap::ValueEnum, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// NAME.prof: LLVM's binary sample profile, for Clang and rustc
    Llvm,
    /// NAME.prof.txt: the same as text
    LlvmText,
    /// NAME.afdo: GCC's profile
    Gcc,
    /// NAME.bolt: a profile for llvm-bolt
    Bolt,
    /// NAME.order: a symbol order for lld
    Order,
    /// NAME.folded: folded stacks, for flame graphs
    Folded,
}

impl Format {
    /// Whether a compiler reads it, which takes debug information to write.
    pub fn is_for_compilers(self) -> bool {
        matches!(self, Self::Llvm | Self::LlvmText | Self::Gcc)
    }

    /// What follows the binary's name, and a dot, in the file's name.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Llvm => "prof",
            Self::LlvmText => "prof.txt",
            Self::Gcc => "afdo",
            Self::Bolt => "bolt",
            Self::Order => "order",
            Self::Folded => "folded",
        }
    }
}
