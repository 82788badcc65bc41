//! The seat registry, and the verifier that follows it.

mod cache;
mod change;
mod diagnose;
mod digest;
mod document;
mod error;
mod history;
mod index;
mod lifecycle;
mod mark;
mod plane;
mod registry;
mod restore;
mod roster;
mod terms;
#[cfg(test)]
mod tests;
mod token;
mod token_files;
mod verifier;

pub use change::{SeatChange, SeatOutcome};
pub use error::SeatError;
pub use history::History;
pub use registry::Registry;
pub use restore::{Restored, SeatBackup};
pub use roster::{Roster, Seat};
pub use terms::SeatTerms;
pub use token::Minted;
pub use verifier::SeatVerifier;
