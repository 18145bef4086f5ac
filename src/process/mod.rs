//! The recorded processes and what is mapped in them.

mod find;
pub mod host;
pub mod hugepage;
pub mod provenance;
pub mod residency;
pub mod resolve;
pub mod space;
pub mod store;
pub mod table;
