//! Call stacks: unwinding copied stacks, completing truncated chains, and adding them up.
