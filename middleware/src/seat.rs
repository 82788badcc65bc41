//! Seats: one token for each agent on a shared server.
//!
//! A [`Registry`] mints, rotates and revokes tokens, and stores only their digests. A [`SeatVerifier`]
//! follows it, and judges tokens from memory.
//!
//! ```
//! use seatgate::seat::{Registry, SeatTokenLayer, SeatVerifier};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("registry.json");
//! let registry = Registry::file(path, "local")?;
//! let seats = registry.mint(["planner", "coder"]).await?;
//! assert!(seats[0].expose_token().starts_with("sgs_local_1_"));
//!
//! let layer = SeatTokenLayer::new(SeatVerifier::new(&registry)?)?;
//! # Ok(())
//! # }
//! ```

pub use crate::verifiers::seat::{
    History, Minted, Registry, Restored, Roster, Seat, SeatBackup, SeatChange, SeatError,
    SeatOutcome, SeatTerms, SeatVerifier,
};

/// The credential layer for seat tokens: `SeatTokenLayer::new(verifier)`.
pub type SeatTokenLayer = crate::layers::authenticate::AuthenticateLayer;
