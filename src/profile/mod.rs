//! Format-neutral profiles, built from counts and debug information.

pub mod flow;
pub mod model;
pub mod summary;
