//! Which compiler built a unit, and from which language.

/// A compiler.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Producer {
    /// GCC, with its major release.
    Gcc(u32),
    /// Clang, or a compiler derived from it.
    Clang,
    /// The Rust compiler.
    Rustc,
    /// An assembler, another compiler, or one that did not say.
    Other,
}

impl Producer {
    /// Reads a unit's `DW_AT_producer`.
    pub fn parse(text: &str) -> Self {
        // The flags that may follow can hold any word.
        let name = text.split(" -").next().unwrap_or_default();
        if name.contains("rustc version") {
            Self::Rustc
        } else if name.contains("clang") {
            Self::Clang
        } else if name.starts_with("GNU ") && !name.starts_with("GNU AS") {
            let major = name.split(' ').find_map(|word| word.split_once('.')?.0.parse().ok());
            major.map_or(Self::Other, Self::Gcc)
        } else {
            Self::Other
        }
    }
}

/// A source language.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Language {
    /// C.
    C,
    /// C++.
    Cpp,
    /// Rust.
    Rust,
    /// Another, or an unknown one.
    Other,
}

impl From<gimli::DwLang> for Language {
    fn from(code: gimli::DwLang) -> Self {
        match code.static_string().unwrap_or_default().trim_start_matches("DW_LANG_") {
            "Rust" => Self::Rust,
            name if name.starts_with("C_plus_plus") => Self::Cpp,
            name if name.trim_end_matches(|c: char| c.is_ascii_digit()) == "C" => Self::C,
            _ => Self::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compilers_are_told_apart_whatever_their_flags() {
        for (text, producer) in [
            ("GNU C17 12.2.0 -mtune=generic -g -fplugin=clang.so", Producer::Gcc(12)),
            ("GNU C++17 16.1.1 20260501 (Red Hat 16.1.1-1) -O2", Producer::Gcc(16)),
            ("GNU GIMPLE 13.4.0 -flto", Producer::Gcc(13)),
            ("GNU AS 2.40", Producer::Other),
            ("Debian clang version 22.1.8 (1)", Producer::Clang),
            ("clang LLVM (rustc version 1.95.0 (59807616e 2026-04-14))", Producer::Rustc),
            ("Go cmd/compile go1.22.0; regabi", Producer::Other),
        ] {
            assert_eq!(Producer::parse(text), producer, "{text}");
        }
    }
}
