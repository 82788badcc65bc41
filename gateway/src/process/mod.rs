//! This process's own input and signals.

pub mod descriptors;
pub mod group;
pub mod lines;
pub mod signals;
