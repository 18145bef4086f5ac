//! Writers for the files that compilers, linkers and viewers read.
