//! perf's formats: bytes to borrowed records. Nothing here does I/O, and no input makes it panic.

pub mod decoder;
pub mod encode;
pub mod event;
mod fields;
pub mod header;
pub mod names;
pub mod record;
pub mod sample;
