//! Symbol names as people write them.

use std::borrow::Cow;
use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

/// A short symbol can expand exponentially. One that passes this length stays mangled.
pub(super) const MAX_BYTES: usize = 16 << 10;

/// The function's qualified name, without parameters, return type, hash or a compiler's suffix such as
/// `.cold`, `.llvm.1` or `.__uniq.1`. Overloads therefore share a name.
pub fn plain(symbol: &str) -> Cow<'_, str> {
    let symbol = without_suffix(symbol);
    let mut name = Limited(String::new());
    // Rust goes first, since its legacy names are also valid C++ names.
    if let Ok(rust) = rustc_demangle::try_demangle(symbol)
        && write!(name, "{rust:#}").is_ok()
    {
        return name.0.into();
    }
    cpp(symbol, DemangleOptions::new().no_params()).map_or(symbol.into(), Cow::Owned)
}

/// The qualified name of a C++ function, and its parameters.
pub fn with_parameters(symbol: &str) -> Option<String> {
    cpp(symbol, DemangleOptions::new())
}

fn cpp(symbol: &str, options: DemangleOptions) -> Option<String> {
    let mut name = Limited(String::new());
    let parsed = symbol.starts_with("_Z").then(|| cpp_demangle::Symbol::new(symbol).ok())??;
    parsed.structured_demangle(&mut name, &options.no_return_type()).ok().map(|()| name.0)
}

fn without_suffix(symbol: &str) -> &str {
    const SUFFIXES: [&str; 9] =
        ["cold", "part", "isra", "constprop", "lto_priv", "llvm", "__uniq", "localalias", "specialized"];
    let starts_suffix = |&(dot, _): &(usize, &str)| {
        let word = symbol[dot + 1..].split('.').next();
        dot > 0 && !symbol[..dot].ends_with('.') && word.is_some_and(|word| SUFFIXES.contains(&word))
    };
    symbol.match_indices('.').find(starts_suffix).map_or(symbol, |(dot, _)| &symbol[..dot])
}

struct Limited(String);

impl Write for Limited {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_BYTES { Err(fmt::Error) } else { self.0.write_str(text) }
    }
}

#[cfg(test)]
mod tests {
    use super::plain;

    #[test]
    fn names_lose_their_mangling_and_suffixes() {
        for (symbol, name) in [
            ("main", "main"),
            ("i", "i"),
            ("step.isra.0.cold", "step"),
            ("runtime.mallocgc", "runtime.mallocgc"),
            ("_ZL4stepPv.__uniq.1234.llvm.5", "step"),
            ("_ZN3geo5Shape4areaEi", "geo::Shape::area"),
            ("_Z3maxIiET_S0_S0_", "max<int>"),
            ("_ZN4core3fmt5write17h0123456789abcdefE.llvm.77", "core::fmt::write"),
            ("_RNvCs1234_7mycrate3run", "mycrate::run"),
            ("_Z", "_Z"),
        ] {
            assert_eq!(plain(symbol), name);
        }
    }
}
