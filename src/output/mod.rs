//! From totals to the output folder: which build gets which name, its files, and the summary.

mod build;
pub mod folder;
mod names;
pub mod publish;
pub mod summary;
