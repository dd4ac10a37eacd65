//! The broker module.
