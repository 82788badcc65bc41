//! The seat registry, and the verifier that follows it.

mod cache;
mod diagnose;
mod digest;
mod disk;
mod document;
mod error;
mod history;
mod index;
mod lifecycle;
mod plane;
mod registry;
mod roster;
mod store;
#[cfg(test)]
mod tests;
mod token;
mod token_files;
mod verifier;

pub use error::SeatError;
pub use history::History;
pub use registry::Registry;
pub use roster::{Roster, Seat};
pub use token::Minted;
pub use verifier::SeatVerifier;
