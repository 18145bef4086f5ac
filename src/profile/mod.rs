//! Format-neutral profiles, built from counts and debug information.

pub mod flow;
pub mod infer;
pub mod model;
pub mod summary;
