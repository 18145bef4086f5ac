//! The recorded processes and what is mapped in them.

pub mod host;
pub mod hugepage;
pub mod residency;
pub mod resolve;
pub mod space;
pub mod store;
pub mod table;
