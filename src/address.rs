//! The three kinds of code address, and process ids. Each is its own type, since taking one for
//! another gives a profile that parses and misleads.

use std::fmt;

macro_rules! address {
    ($(#[$doc:meta])* $name:ident($integer:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $integer);

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }
    };
}

address! {
    /// Where code lies in a running process.
    RuntimeAddress(u64)
}

address! {
    /// Where the linker put code. Symbols and debug information speak of these.
    LinkAddress(u64)
}

address! {
    /// Where code lies in its file. Counts use these, as they need no access to the file and are the
    /// same in every process. Code must lie in the first 4 GiB; debug sections come after it.
    FileOffset(u32)
}

impl FileOffset {
    /// Stands for any place outside the binary, and for one that is not known.
    pub const OUTSIDE: Self = Self(u32::MAX);

    /// The offset, unless it is [`Self::OUTSIDE`].
    pub fn inside(self) -> Option<Self> {
        (self != Self::OUTSIDE).then_some(self)
    }
}

/// A process, as numbered in the recorder's namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pid(pub u32);

/// A thread, as numbered in the recorder's namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tid(pub u32);

impl From<Tid> for nix::unistd::Pid {
    fn from(tid: Tid) -> Self {
        Self::from_raw(tid.0 as i32)
    }
}

/// One taken branch of a running thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    /// The branch instruction.
    pub from: RuntimeAddress,
    /// The instruction that ran next.
    pub to: RuntimeAddress,
}
