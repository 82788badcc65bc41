//! How grants, logins and browser sessions are stored, and the copy in memory of the grants in use.
//!
//! The key `g:<id>` holds a grant as JSON, `l:<owner>` a login, `s:<id>` a session, and `j:<subject>` the
//! ids of used assertions. In Redis
//! the grants are where the first release kept them. That release's SQLite tables are migrated.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

use super::grant::Grant;
use super::keys::{GrantId, decode, encode};
use super::login::{Login, StoredSession};
use super::replay::SpentIds;
use crate::identity::principal::Principal;
use crate::store::StoreError;
use crate::store::cache::{CacheKey, RecordCache};
use crate::store::follower::View;
use crate::store::log::Change;
use crate::store::records::{Metadata, RecordFormat};
use crate::store::sqlite::{FileFormat, Migration};
use crate::store::table::Table;

pub(super) const KEY_PREFIX: &str = "g:";
pub(super) const LOGIN_PREFIX: &str = "l:";
pub(super) const SESSION_PREFIX: &str = "s:";
pub(super) const SPENT_PREFIX: &str = "j:";
/// The first release counts revoked grants here, and its gateways watch the count.
pub(super) const STAMP_KEY: &str = "ended";
const CACHED_BYTES: u64 = 12 << 20;
const REMEMBERED_REVOCATIONS: usize = 50_000;

pub(super) const FILE_FORMAT: FileFormat = FileFormat {
    content: "grants",
    setting: "store",
    application_id: i32::from_be_bytes(*b"SGGR"),
    table: "records",
    has_write_ahead_log: true,
    migration: Some(Migration {
        tables: &["grants", "endings"],
        // The stamp tells a restore that grants were revoked which the log does not name.
        select: "SELECT 'g:' || id AS key, text AS value FROM grants
                 UNION ALL SELECT 'ended', max(number) FROM endings HAVING count(*) > 0",
    }),
};

pub(super) struct GrantFormat;

/// The member that tells the kinds of record apart. A grant has none.
#[derive(Deserialize)]
struct Kind {
    kind: Option<String>,
}

impl RecordFormat for GrantFormat {
    fn key_prefix(&self) -> &'static str {
        ""
    }

    fn metadata(&self, text: &[u8]) -> Option<Metadata> {
        let Kind { kind } = serde_json::from_slice(text).ok()?;
        let (expires_at, owner) = match kind.as_deref() {
            Some("login") => (None, Login::parse(text).ok()?.owner),
            Some("assertions") => {
                return Some(Metadata {
                    expires_at: Some(SpentIds::parse(text).ok()?.expires_at()),
                    owner: None,
                });
            }
            Some("session") => {
                let session = StoredSession::parse(text).ok()?;
                (Some(session.expires_at), session.owner)
            }
            _ => {
                let grant = Grant::parse(text).ok()?;
                (Some(grant.expires_at), grant.owner())
            }
        };
        Some(Metadata {
            expires_at,
            owner: Some(owner),
        })
    }
}

/// What a gateway remembers of the grants.
pub(super) struct GrantCache {
    /// The value is `None` for a grant that the store does not have.
    pub in_use: RecordCache<GrantId, Option<Arc<InUse>>>,
    /// The keys of grants and sessions that this process saw ended. They stay revoked even if a
    /// restore brings them back.
    pub revoked: Cache<String, ()>,
    /// How often a login has been announced as replaced.
    pub replaced_logins: AtomicU64,
}

/// All that is needed to judge a grant's access tokens without the store.
pub(super) struct InUse {
    pub provider: String,
    /// The fingerprint of the secrets and settings that this was made under. The cache outlasts a
    /// change of either.
    pub fingerprint: u128,
    /// From when the provider must be asked again before a token is accepted, in Unix seconds.
    pub vouched_until: u64,
    /// The digest of each access token, and its holder.
    pub tokens: Vec<(Vec<u8>, Principal)>,
    /// The latest use that has been written to the store, in Unix seconds.
    pub used_at: AtomicU64,
}

impl InUse {
    /// Estimates the memory that this takes, in bytes.
    pub fn size(&self) -> usize {
        let tokens = self.tokens.iter();
        tokens.map(|(_, holder)| 500 + holder.size()).sum()
    }
}

impl GrantCache {
    pub fn new() -> Self {
        Self {
            in_use: RecordCache::new(CACHED_BYTES),
            revoked: Cache::new(REMEMBERED_REVOCATIONS),
            replaced_logins: AtomicU64::new(0),
        }
    }
}

impl View for GrantCache {
    async fn update(&self, table: &Table, change: Change) -> Result<bool, StoreError> {
        // The only announced change to a grant or a session is its end.
        if let Change::Keys(keys) = &change {
            for key in keys {
                if key.starts_with(LOGIN_PREFIX) {
                    self.replaced_logins.fetch_add(1, Relaxed);
                } else {
                    self.revoked.insert(key.clone(), ());
                }
            }
        }
        self.in_use.update(table, change).await
    }
}

impl CacheKey for GrantId {
    fn from_table_key(key: &str) -> Option<Self> {
        decode(key.strip_prefix(KEY_PREFIX)?)?.try_into().ok()
    }

    fn to_table_key(&self) -> String {
        table_key(&encode(self))
    }
}

/// Returns the key under which the grant `id` is stored.
pub(super) fn table_key(id: &str) -> String {
    format!("{KEY_PREFIX}{id}")
}

pub(super) fn login_key(owner: &str) -> String {
    format!("{LOGIN_PREFIX}{owner}")
}

pub(super) fn session_key(id: &str) -> String {
    format!("{SESSION_PREFIX}{id}")
}

/// Returns the stored form of a record. Records have only strings, numbers and lists, which always
/// serialize.
pub(super) fn to_text(record: &impl Serialize) -> Bytes {
    serde_json::to_vec(record).unwrap_or_default().into()
}
