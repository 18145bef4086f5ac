//! From totals to the output folder: which build gets which name, its files, the counts and the summary.

mod builds;
mod choice;
mod details;
mod explain;
mod flags;
pub mod folder;
mod history;
mod metrics;
mod names;
mod profiles;
pub mod publish;
pub mod summary;
