//! afdo-live turns samples of a running program into the profiles that compilers optimise with.
//!
//! The library exists for the `afdo-live` program and its tests. `docs/architecture.md` is its map.

pub mod address;
pub mod aging;
pub mod binary;
pub mod cli;
pub mod config;
mod counters;
pub mod counts;
pub mod detail;
pub mod doctor;
pub mod export;
pub mod format;
pub mod ingest;
pub mod log_output;
pub mod manual;
pub mod merge;
mod message;
mod open_event;
pub mod output;
pub mod perf;
pub mod pipeline;
pub mod process;
pub mod profile;
pub mod pulse;
pub mod report;
pub mod service;
pub mod settings;
pub mod source;
pub mod stack;
pub mod state;
pub mod tally;
pub mod trace;
pub mod unit;
pub mod verdict;
