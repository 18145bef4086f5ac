//! The recorded processes and what is mapped in them.
