//! The store of grants: listing, loading, saving and revoking them.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;

use super::events::Event;
use super::grant::Grant;
use super::storage::{
    FILE_FORMAT, GrantCache, GrantFormat, KEY_PREFIX, STAMP_KEY, table_key, to_text,
};
use crate::base::clock;
use crate::base::error::ConfigError;
use crate::layers::audit::AuditLog;
use crate::store::backend::Swap;
use crate::store::follower::{Follower, check_stale_grace};
use crate::store::records::{FollowedRecords, Records};
use crate::store::sqlite::{Access, SqliteFile};
use crate::store::table::Table;
use crate::store::{StoreError, Written};

/// The record of who has signed in, with which client. Clones share the store and their copy of it.
///
/// If the store loses a revocation that this process saw, or is emptied, tokens get 503 until it is
/// [restored](Self::restore).
#[derive(Clone)]
pub struct Grants(pub(super) Arc<Shared>);

/// One sign-in: a person's consent for one client on one route.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GrantSummary {
    /// The grant's id, which [`Grants::revoke`] takes.
    pub id: String,
    /// The person's user id.
    pub user: String,
    /// The provider that vouches for the person.
    pub issuer: String,
    /// The person's lasting id at the provider.
    pub subject: String,
    /// The client's id, as in `X-Auth-Client`.
    pub client: String,
    /// The client's name, which the client may have chosen itself.
    pub client_name: String,
    /// The route's URL.
    pub resource: String,
    /// The scopes that the person granted.
    pub scopes: Vec<String>,
    /// When the person signed in.
    pub created_at: SystemTime,
    /// When the person has to sign in again.
    pub expires_at: SystemTime,
    /// When the client first used a token of the grant, if it has.
    pub first_used_at: Option<SystemTime>,
    /// When the client last used a token of the grant. It may be up to five minutes behind.
    pub last_used_at: Option<SystemTime>,
    /// The agent's name, if the person made the grant for an agent.
    pub agent: Option<String>,
    /// The globs of the tools that such an agent may use.
    pub tools: Option<Vec<String>>,
}

pub(super) struct Shared {
    pub store: Arc<FollowedRecords<GrantCache>>,
    /// For each event, how often it was refused and how often it succeeded.
    pub counts: [AtomicU64; Event::ALL.len() * 2],
}

/// A grant, and the stored text that it was read from.
pub(super) struct Loaded {
    pub grant: Grant,
    pub text: Bytes,
}

impl Loaded {
    /// Returns the write that stores the changed grant, unless someone else has changed it.
    pub fn swap(&self) -> Swap {
        Swap {
            key: table_key(&self.grant.id),
            old: Some(self.text.clone()),
            new: Some(to_text(&self.grant)),
        }
    }
}

impl Grants {
    /// Keeps grants in the SQLite file at `path`, which is created with mode 0600 if there is none.
    /// Processes on one machine may share it. This blocks, so call it at start.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be written, holds something else, or has a later format.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let file = SqliteFile::open(path.as_ref(), &FILE_FORMAT, Access::ReadWrite)?;
        Ok(Self::new(Table::new(file, STAMP_KEY)))
    }

    /// Opens the SQLite file at `path` for reading only. A missing file counts as empty, and is not
    /// created.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, holds something else, or has a later format.
    pub fn open_read_only(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let file = SqliteFile::open(path.as_ref(), &FILE_FORMAT, Access::ReadOnly)?;
        Ok(Self::new(Table::new(file, STAMP_KEY)))
    }

    /// Keeps grants in Redis, which must persist them.
    #[cfg(feature = "redis")]
    pub fn in_redis(redis: &crate::store::redis::Redis) -> Self {
        Self::new(redis.table(&["grants", "texts"], STAMP_KEY))
    }

    /// Sets how long tokens are judged from memory while the store does not answer, for these
    /// grants and their clones. The default is 5 s.
    ///
    /// # Errors
    ///
    /// Fails unless `grace` is between one second and one hour.
    pub fn stale_grace(self, grace: Duration) -> Result<Self, ConfigError> {
        self.follower().set_stale_grace(check_stale_grace(grace)?);
        Ok(self)
    }

    /// Starts following the store now, and not at the first request, so that a rollback before then
    /// is noticed.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    pub fn follow(&self) {
        self.0.store.start();
    }

    /// Lists the grants that are in force, oldest first. A damaged one is left out, with a warning
    /// in the log.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read.
    pub async fn list(&self) -> Result<Vec<GrantSummary>, StoreError> {
        let grants = parse_in_force(self.records().list(KEY_PREFIX).await?);
        Ok(grants.into_iter().map(summary).collect())
    }

    /// Ends a grant on every gateway within a second, and records that in `audit`. Returns false if
    /// there is no such grant. If a Redis replica does not confirm the change, that is logged.
    ///
    /// The person's browser sessions end too, so that connecting a client again takes a new login.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written.
    pub async fn revoke(&self, id: &str, audit: Option<&AuditLog>) -> Result<bool, StoreError> {
        let written = self.revoke_all(&[id.to_owned()], audit).await?;
        Ok(!written.log_warning().is_empty())
    }

    /// Ends all of these grants in one write, as [`revoke`](Self::revoke) ends one. Returns those
    /// that were in force.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written.
    pub async fn revoke_all(
        &self,
        ids: &[String],
        audit: Option<&AuditLog>,
    ) -> Result<Written<Vec<GrantSummary>>, StoreError> {
        // The sessions end first, so that none of them connects a client in place of a revoked one.
        let keys: Vec<String> = ids.iter().map(|id| table_key(id)).collect();
        let mut owners = BTreeSet::new();
        for text in self.records().table.read(keys).await?.into_iter().flatten() {
            owners.extend(Grant::parse(&text).ok().map(|grant| grant.owner()));
        }
        self.delete_sessions_of(&owners).await?;
        let ended = self.end_all(ids, "by-operator", audit).await?;
        // Only a gateway can revoke a login at the provider.
        self.mark_for_review(&owners).await;
        Ok(ended.map(|grants| grants.into_iter().map(summary).collect()))
    }

    pub(super) fn new(table: Table) -> Self {
        let store = FollowedRecords::new(
            Records::new(table, Arc::new(GrantFormat)),
            GrantCache::new(),
            "the grants",
            "tokens from signing in get 503",
        );
        Self(Arc::new(Shared {
            store,
            counts: Default::default(),
        }))
    }

    pub(super) fn records(&self) -> &Records {
        &self.0.store.records
    }

    pub(super) fn follower(&self) -> &Follower<GrantCache> {
        &self.0.store.follower
    }

    /// Reads a grant from the store itself. Returns `None` if it has expired or was revoked.
    pub(super) async fn load(&self, id: &str) -> Result<Option<Loaded>, StoreError> {
        let key = table_key(id);
        let Some(text) = self.0.store.get(&key).await? else {
            return Ok(None);
        };
        let grant = Grant::parse(&text)?;
        if grant.expires_at <= clock::unix() || self.follower().view().revoked.contains_key(&key) {
            return Ok(None);
        }
        Ok(Some(Loaded { grant, text }))
    }

    /// Adds a grant. Returns false if there is one with its id.
    pub(super) async fn insert(&self, grant: &Grant) -> Result<bool, StoreError> {
        let key = table_key(&grant.id);
        self.0.store.insert(key, to_text(grant)).await
    }

    /// Stores a changed grant. Returns false if someone else has changed it since it was loaded.
    pub(super) async fn save(&self, loaded: &Loaded) -> Result<bool, StoreError> {
        let swap = loaded.swap();
        if !swap.is_change() {
            return Ok(true);
        }
        self.records().write_quietly(swap).await
    }

    /// Deletes the grants `ids`, and records and returns those that were in force.
    pub(super) async fn end_all(
        &self,
        ids: &[String],
        reason: &'static str,
        audit: Option<&AuditLog>,
    ) -> Result<Written<Vec<Grant>>, StoreError> {
        let keys = ids.iter().map(|id| table_key(id)).collect();
        let deleted = self.records().delete(keys).await?;
        // Recorded before any wait, because a client that hangs up cancels the rest.
        let grants = parse_in_force(deleted.records);
        for grant in &grants {
            self.record(audit, Event::Revocation, true, Some(reason), grant);
        }
        // Also if nothing was left to delete, since another process may have deleted it just now.
        self.follower().catch_up().await;
        self.records().table.confirm(deleted.receipt, grants).await
    }
}

impl fmt::Debug for Grants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grants").finish_non_exhaustive()
    }
}

/// Parses the grants among `records`, and returns those that are neither damaged nor expired,
/// oldest first.
pub(super) fn parse_in_force(records: impl IntoIterator<Item = (String, Bytes)>) -> Vec<Grant> {
    let now = clock::unix();
    let mut grants = Vec::new();
    for (key, text) in records {
        if !key.starts_with(KEY_PREFIX) {
            continue;
        }
        match Grant::parse(&text) {
            Ok(grant) if grant.expires_at > now => grants.push(grant),
            Ok(_) => {}
            Err(error) => tracing::warn!(%error, key, "a grant is left out"),
        }
    }
    grants.sort_by_key(|grant| grant.created_at);
    grants
}

fn summary(grant: Grant) -> GrantSummary {
    let time = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
    GrantSummary {
        id: grant.id,
        user: grant.user,
        issuer: grant.person.issuer,
        subject: grant.person.subject,
        client: grant.client.id,
        client_name: grant.client.name,
        resource: grant.resource,
        scopes: grant.scopes,
        created_at: time(grant.created_at),
        expires_at: time(grant.expires_at),
        first_used_at: grant.first_used_at.map(time),
        last_used_at: grant.last_used_at.map(time),
        agent: grant.agent.as_ref().map(|terms| terms.name.clone()),
        tools: grant.agent.map(|terms| terms.tools),
    }
}
