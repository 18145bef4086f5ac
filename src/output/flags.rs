//! What to tell a compiler or a linker so that it uses a profile.

use std::path::Path;

use crate::export::Compiler;
use crate::format::Format;

/// The flags that make a tool use the file at `path`, for a binary that `compiler` built, quoted for a shell.
/// [`Format::Folded`] has none.
pub fn flags_to_use(format: Format, compiler: Option<Compiler>, path: &Path) -> Option<String> {
    let path = path.to_string_lossy();
    let plain = path.chars().all(|c| c.is_ascii_alphanumeric() || "/._+-".contains(c));
    let path = if plain { path.into_owned() } else { format!("'{}'", path.replace('\'', r"'\''")) };
    Some(match (format, compiler) {
        (Format::Llvm | Format::LlvmText, Some(Compiler::Rustc)) => {
            format!("rustc -Cdebuginfo=1 -Cprofile-sample-use={path}")
        }
        (Format::Llvm | Format::LlvmText, Some(Compiler::ClangWithProbes)) => {
            format!("clang -fpseudo-probe-for-profiling -fprofile-sample-use={path}")
        }
        (Format::Llvm | Format::LlvmText, _) => format!("clang -fprofile-sample-use={path}"),
        (Format::Gcc, _) => format!("gcc -fauto-profile={path}"),
        (Format::Bolt, _) => format!("llvm-bolt -data={path}"),
        (Format::Order, _) => format!("-ffunction-sections -fuse-ld=lld -Wl,--symbol-ordering-file={path}"),
        (Format::Folded, _) => return None,
    })
}
