//! What the debug information says about one function, as a table that needs no file.

use std::ops::Range;
use std::sync::Arc;

use super::producer::{Language, Producer};
use crate::address::LinkAddress;

/// A function as the source declares it, whether its code stands alone or was inlined.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declaration {
    /// The mangled name. C functions have none, nor do GCC's C++ functions of internal linkage.
    pub linkage_name: Option<Arc<str>>,
    /// The name in the source, without its namespace.
    pub name: Option<Arc<str>>,
    /// Under GCC's LTO, a C++ function without a mangled name, as a demangler would spell it.
    pub qualified_name: Option<Arc<str>>,
    /// The line of its definition; zero if unknown.
    pub line: u32,
    /// For a lambda, to which GCC gives no line: that of its closure type. Otherwise zero.
    pub closure_line: u32,
    /// The file of its definition.
    pub file: Option<Arc<str>>,
}

impl Declaration {
    /// The line from which its compiler counts offsets; zero if unknown.
    pub fn first_line(&self) -> u32 {
        self.line.max(self.closure_line)
    }

    /// The linkage name, or else the plain one.
    pub fn best_name(&self) -> Option<&Arc<str>> {
        self.linkage_name.as_ref().or(self.name.as_ref())
    }
}

/// A place in the source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    /// The line; zero for code that the compiler gave no line.
    pub line: u32,
    /// The discriminator, as DWARF holds it. Each compiler packs it in its own way.
    pub discriminator: u32,
    /// The file, as an index into [`Function::files`].
    pub file: u32,
}

/// The function's own body, or one inlined call within it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    /// Whose code it is.
    pub declaration: Arc<Declaration>,
    /// The index of the scope that made the call, which is less than this one's. The body has none.
    pub parent: Option<u32>,
    /// Where in the parent the call stands.
    pub call: Position,
}

/// A run of addresses with one inline stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// The first address.
    pub start: LinkAddress,
    /// The address after the last.
    pub end: LinkAddress,
    /// The index of the innermost scope.
    pub scope: u32,
    /// The place within that scope's source.
    pub position: Position,
}

/// Where GCC marked the start of a source statement. The mark stays put when the statement's instructions are
/// moved, shared or removed, and each copy of the statement has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Statement {
    /// The address of the next instruction.
    pub address: LinkAddress,
    /// The index of its scope.
    pub scope: u32,
    /// The place within that scope's source.
    pub position: Position,
}

/// One level of an inline stack.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// The index of its scope.
    pub scope: u32,
    /// The function.
    pub declaration: &'a Declaration,
    /// The place in it: the instruction's for the innermost frame, the call's for the others.
    pub position: Position,
}

/// One compiled function, with everything that was inlined into it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// Its code, in the order of addresses. A function with a cold part has several ranges.
    pub ranges: Vec<Range<LinkAddress>>,
    /// Where calls enter it.
    pub entry: LinkAddress,
    /// The compiler of its unit.
    pub producer: Producer,
    /// The language of its unit.
    pub language: Language,
    /// The tree of inlined calls in preorder. Index 0 is the function itself.
    pub scopes: Vec<Scope>,
    /// In the order of addresses. Together they cover `ranges` exactly.
    pub rows: Vec<Row>,
    /// In the order of addresses. Only GCC marks statements, and only with full debug information.
    pub statements: Vec<Statement>,
    /// The paths that positions refer to. Index 0 is empty, and stands for an unknown file.
    pub files: Vec<Arc<str>>,
}

impl Function {
    /// The function's own declaration.
    pub fn declaration(&self) -> &Declaration {
        &self.scopes[0].declaration
    }

    /// Whether any of its code has a discriminator.
    pub fn has_discriminators(&self) -> bool {
        self.rows.iter().any(|row| row.position.discriminator != 0)
    }

    /// The row that holds `address`, if the function does.
    pub fn row_at(&self, address: LinkAddress) -> Option<&Row> {
        self.rows.get(self.rows.partition_point(|row| row.end <= address)).filter(|row| row.start <= address)
    }

    /// The inline stack of one of its rows, innermost first.
    pub fn frames(&self, row: &Row) -> impl Iterator<Item = Frame<'_>> {
        let frame = |scope: u32, position| Frame {
            scope,
            declaration: &self.scopes[scope as usize].declaration,
            position,
        };
        std::iter::successors(Some(frame(row.scope, row.position)), move |inner| {
            let scope = &self.scopes[inner.scope as usize];
            Some(frame(scope.parent?, scope.call))
        })
    }

    /// The path of the file that `position` lies in; empty if it is unknown.
    pub fn file(&self, position: Position) -> &Arc<str> {
        &self.files[position.file as usize]
    }
}
