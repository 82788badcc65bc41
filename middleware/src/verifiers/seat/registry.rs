//! The operator's handle on a plane's seats.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::document::Document;
use super::plane::Plane;
use super::token_files::{TokenFiles, token_path};
use super::{Minted, Roster, SeatChange, SeatError, SeatOutcome};
use crate::base::error::ConfigError;
use crate::identity::admission::bare_name;
use crate::store::follower::{DEFAULT_STALE_GRACE, check_stale_grace};
use crate::store::retry::{COMMAND_PATIENCE, Retry};
use crate::store::table::Table;
use crate::store::{StoreError, Written};

/// The seats of one plane, in a file or in Redis. Making a `Registry` touches neither.
///
/// Each operation is atomic, also against other processes, and runs to its end even if its future is dropped. If a
/// Redis replica does not confirm a change, [`apply`](Self::apply) returns a warning, and the other methods log it.
#[derive(Clone, Debug)]
pub struct Registry {
    pub(super) table: Table,
    /// The registry's file, unless it is in Redis.
    pub(super) path: Option<Arc<Path>>,
    pub(super) plane: Plane,
    pub(super) tokens_dir: Option<Arc<Path>>,
    pub(super) stale_grace: Duration,
}

impl Registry {
    /// Uses the registry in the JSON file at `path`, which may be one that Memory Core wrote.
    ///
    /// # Errors
    ///
    /// Fails if `plane` cannot be a plane's name.
    pub fn file(path: impl AsRef<Path>, plane: &str) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let mut registry = Self::new(Table::document_in_file(path), plane)?;
        registry.path = Some(path.into());
        Ok(registry)
    }

    /// Uses the registry in Redis, where replicas share it.
    ///
    /// # Errors
    ///
    /// Fails if `plane` cannot be a plane's name.
    #[cfg(feature = "redis")]
    pub fn redis(redis: &crate::store::redis::Redis, plane: &str) -> Result<Self, ConfigError> {
        let table = redis.table(&["seats", plane], crate::store::document::STAMP_KEY);
        Self::new(table, plane)
    }

    /// Has new tokens written to `NAME.token` in `folder`, with mode 0600. Killing the process then loses none.
    #[must_use]
    pub fn tokens_dir(mut self, folder: impl AsRef<Path>) -> Self {
        self.tokens_dir = Some(folder.as_ref().into());
        self
    }

    /// Sets how long a verifier trusts its copy while the store does not answer. The default is 5 s.
    ///
    /// # Errors
    ///
    /// Fails unless `grace` is between one second and one hour.
    pub fn stale_grace(mut self, grace: Duration) -> Result<Self, ConfigError> {
        self.stale_grace = check_stale_grace(grace)?;
        Ok(self)
    }

    /// Returns where a seat's token is written, if there is a [`tokens_dir`](Self::tokens_dir).
    pub fn token_path(&self, name: &str) -> Option<PathBuf> {
        let folder = self.tokens_dir.as_deref()?;
        Some(token_path(folder, bare_name(name)))
    }

    /// Gives each seat its token of the current generation. The first mint creates the registry. A leading `@` is
    /// dropped from each name.
    ///
    /// # Errors
    ///
    /// Mints none if a name is not valid or has had a token in this generation. Also fails if the registry or the token
    /// files cannot be used.
    pub async fn mint(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<Minted>, SeatError> {
        let names = names.into_iter().map(|name| name.as_ref().to_owned());
        let change = SeatChange::Mint(names.collect());
        Ok(self.apply(change).await?.log_warning().minted)
    }

    /// Opens the next generation, with a new token for every seat that is not revoked.
    ///
    /// # Errors
    ///
    /// Fails if there is no registry, or if it or the token files cannot be used.
    pub async fn rotate(&self) -> Result<Vec<Minted>, SeatError> {
        let written = self.apply(SeatChange::RotateAll).await?;
        Ok(written.log_warning().minted)
    }

    /// Gives one seat a new token, and leaves the others theirs. Its old token works for `overlap` more.
    ///
    /// # Errors
    ///
    /// Fails if the seat is unknown or revoked, if `overlap` is over 30 days, or if the registry or the token files
    /// cannot be used.
    pub async fn rotate_seat(&self, name: &str, overlap: Duration) -> Result<Minted, SeatError> {
        let change = SeatChange::Rotate {
            name: name.to_owned(),
            overlap,
        };
        let minted = self.apply(change).await?.log_warning().minted.pop();
        minted.ok_or_else(|| SeatError::UnknownSeat(name.to_owned()))
    }

    /// Gives one seat a new token even if it is revoked, which it then no longer is.
    ///
    /// # Errors
    ///
    /// Fails if the seat is unknown, or if the registry or the token files cannot be used.
    pub async fn reinstate(&self, name: &str) -> Result<Minted, SeatError> {
        let change = SeatChange::Reinstate(name.to_owned());
        let minted = self.apply(change).await?.log_warning().minted.pop();
        minted.ok_or_else(|| SeatError::UnknownSeat(name.to_owned()))
    }

    /// Withdraws a seat's token, and leaves the seat out of later rotations.
    ///
    /// # Errors
    ///
    /// Fails if the seat is unknown, or if the registry cannot be used.
    pub async fn revoke(&self, name: &str) -> Result<(), SeatError> {
        let change = SeatChange::Revoke(vec![name.to_owned()]);
        match self.apply(change).await?.log_warning().unknown.pop() {
            Some(name) => Err(SeatError::UnknownSeat(name)),
            None => Ok(()),
        }
    }

    /// Makes one change in one write, however many seats it names.
    ///
    /// # Errors
    ///
    /// Fails if the change is not possible, as [`SeatError`] describes, or if the registry or the token files cannot be
    /// used.
    pub async fn apply(&self, change: SeatChange) -> Result<Written<SeatOutcome>, SeatError> {
        let change = change.normalize()?;
        let mut registry = self.clone();
        if matches!(change, SeatChange::Revoke(_)) {
            // Trouble with the token files must never stand in the way of a revocation.
            registry.tokens_dir = None;
        }
        // The change runs in a task of its own, because dropping it halfway would release the token files' lock during a write.
        let task = tokio::spawn(async move { registry.transact(&change).await });
        task.await.map_err(StoreError::from)?
    }

    /// Lists the seats, revoked ones included.
    ///
    /// # Errors
    ///
    /// Fails with [`SeatError::NoRegistry`] before the first mint, and if the registry cannot be used.
    pub async fn list(&self) -> Result<Roster, SeatError> {
        Ok(Roster::of(&self.load().await?, self.plane.issuer()))
    }

    pub(super) async fn load(&self) -> Result<Document, SeatError> {
        match self.table.document().await? {
            Some(bytes) => self.parse(&bytes),
            None => Err(SeatError::NoRegistry(self.table.to_string())),
        }
    }

    /// Parses a registry, and checks that it is this plane's.
    pub(super) fn parse(&self, bytes: &[u8]) -> Result<Document, SeatError> {
        let document = Document::parse(bytes, &self.table.to_string())?;
        if document.plane_id != self.plane.name {
            return Err(SeatError::WrongPlane(
                document.plane_id,
                self.plane.name.clone(),
            ));
        }
        Ok(document)
    }

    pub(super) fn new(table: Table, plane: &str) -> Result<Self, ConfigError> {
        Ok(Self {
            table,
            path: None,
            plane: Plane::new(plane)?,
            tokens_dir: None,
            stale_grace: DEFAULT_STALE_GRACE,
        })
    }

    /// Locks the token files, and attempts the change until no other writer comes first.
    async fn transact(&self, change: &SeatChange) -> Result<Written<SeatOutcome>, SeatError> {
        let mut files = None;
        if let Some(folder) = &self.tokens_dir {
            if !change.is_mint() {
                // Fails before the folder and its lock file are made for a registry that is not there.
                self.load().await?;
            }
            files = Some(TokenFiles::lock(Arc::clone(folder)).await?);
        }
        let retry = Retry::within(COMMAND_PATIENCE);
        loop {
            if let Some(written) = self.attempt(change, files.as_ref()).await? {
                return Ok(written);
            }
            retry.pause().await?;
        }
    }

    /// Reads the registry, changes it, writes it and delivers the tokens. Returns `None` if another writer came first.
    async fn attempt(
        &self,
        change: &SeatChange,
        files: Option<&TokenFiles>,
    ) -> Result<Option<Written<SeatOutcome>>, SeatError> {
        let old = self.table.document().await?;
        let mut document = match (&old, change) {
            (Some(bytes), _) => self.parse(bytes)?,
            (None, change) if change.is_mint() => Document::begin(&self.plane),
            (None, _) => return Err(SeatError::NoRegistry(self.table.to_string())),
        };
        let mut tokens = match files {
            Some(files) => files.pending(&document).await?,
            None => Vec::new(),
        };
        let old_revision = document.revision;
        let mut outcome = change.apply_to(&mut document, &self.plane, &tokens)?;
        tokens.append(&mut outcome.minted);

        let mut new: Option<Bytes> = None;
        if document.revision != old_revision {
            new = Some(document.to_bytes()?.into());
            if let Some(files) = files {
                // The old journal's tokens stay in the new one, in case this command is interrupted too.
                files.write_journal(&tokens).await?;
            }
        } else if !outcome.revoked.is_empty() {
            // An operator repeats a revocation to learn whether the replicas have it now.
            new.clone_from(&old);
        }
        let mut receipt = None;
        if let Some(new) = new {
            receipt = self.table.replace_document(old, new).await?;
            if receipt.is_none() {
                return Ok(None);
            }
        }

        let valid: HashSet<_> = document.rows.iter().map(|row| row.token_hash).collect();
        tokens.retain(|seat| valid.contains(&seat.digest()));
        if let Some(files) = files {
            tokens = files.deliver(tokens).await?;
        }
        outcome.minted = change.requested(tokens);
        Ok(Some(self.table.confirm(receipt, outcome).await?))
    }
}
