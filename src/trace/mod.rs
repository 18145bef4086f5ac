//! Branch traces made in software, for machines without branch hardware.
