//! Format-neutral profiles, built from counts and debug information.

pub mod advice;
pub mod branches;
pub mod code;
pub mod context;
pub mod coverage;
pub mod dialect;
mod fallback;
pub mod flow;
mod heads;
pub mod hottest;
pub mod infer;
pub mod lines;
pub mod model;
pub mod names;
pub mod probes;
pub mod sampled;
mod spread;
mod statements;
pub mod summary;
