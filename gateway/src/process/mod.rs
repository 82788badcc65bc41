//! This process's own input and signals.

pub mod lines;
pub mod signals;
