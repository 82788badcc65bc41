//! The one store behind all of Seatgate's state, on SQLite and on Redis.
//!
//! Seats, user blocks, user pins and grants are all kept here, so they share one error type, [`StoreError`], and one
//! result of a write, [`Written`]. A new kind of state is a type that implements [`Record`]. A [`RecordStore`] backs
//! it up, restores it, checks it and moves it to a new secret with no further code.
//!
//! ```
//! use seatgate::store::{Record, RecordStore};
//!
//! #[derive(serde::Deserialize, serde::Serialize)]
//! struct Invitation {
//!     guest: String,
//! }
//!
//! impl Record for Invitation {
//!     const KIND: &'static str = "invitation";
//! }
//!
//! # #[cfg(feature = "sqlite")]
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("records.sqlite");
//! let invitations = RecordStore::open(path)?.collection::<Invitation>();
//! invitations.insert("42", &Invitation { guest: "ada".into() }).await?;
//! assert!(invitations.cached("42").await?.is_some());
//!
//! let written = invitations.revoke(["42"]).await?;
//! if let Some(warning) = written.unconfirmed {
//!     eprintln!("{warning}");
//! }
//! assert!(invitations.cached("42").await?.is_none());
//! # Ok(())
//! # }
//! # #[cfg(not(feature = "sqlite"))]
//! # fn main() {}
//! ```
#![cfg_attr(
    not(all(feature = "sign-in", feature = "redis")),
    allow(dead_code, reason = "some parts serve only optional features")
)]

// From the bottom up: a `backend` maps keys to values (`file`, `sqlite`, `redis`). A `table` adds a change `log`, which
// a `follower` polls to keep a copy in memory. A follower that finds a loss leaves a `mark`. A table holds one
// `document` or many `records`, and `typed` is the public API for records.
pub(crate) mod backend;
pub(crate) mod cache;
pub(crate) mod disk;
pub(crate) mod document;
mod error;
mod file;
pub(crate) mod follower;
pub(crate) mod log;
pub(crate) mod mark;
pub(crate) mod records;
#[cfg(feature = "redis")]
pub(crate) mod redis;
pub(crate) mod retry;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
pub(crate) mod table;
#[cfg(test)]
pub(crate) mod tests;
mod typed;
mod written;

pub use self::error::{ErrorKind, StoreError};
pub use self::records::RestoreReport;
pub use self::typed::{Collection, Record, RecordStore, RevokedRecord, StoreBackup, Versioned};
pub use self::written::{Unconfirmed, Written};
