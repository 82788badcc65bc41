//! The operating system's processes: this one's input, signals and descriptors, and its children and their memory.

pub mod descriptors;
pub mod group;
pub mod lines;
pub mod memory;
pub mod orphans;
mod procfs;
pub mod signals;
