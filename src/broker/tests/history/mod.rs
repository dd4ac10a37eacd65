//! `history/*`, and how reads share the disk.
