//! How grants are stored, and the copy in memory of those that are in use.
//!
//! The key `g:<id>` holds a grant as JSON. In Redis that is the first release's layout, so replicas of both releases
//! can share the hash. That release's SQLite tables are migrated.

use std::sync::Arc;

use quick_cache::sync::Cache;

use super::grant::Grant;
use super::keys::{GrantId, decode, encode};
use crate::identity::principal::Principal;
use crate::store::StoreError;
use crate::store::cache::{CacheKey, RecordCache};
use crate::store::follower::View;
use crate::store::log::Change;
use crate::store::records::{Metadata, RecordFormat};
use crate::store::sqlite::{FileFormat, Migration};
use crate::store::table::Table;

pub(super) const KEY_PREFIX: &str = "g:";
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

impl RecordFormat for GrantFormat {
    fn key_prefix(&self) -> &'static str {
        KEY_PREFIX
    }

    fn metadata(&self, text: &[u8]) -> Option<Metadata> {
        let grant = Grant::parse(text).ok()?;
        Some(Metadata {
            expires_at: Some(grant.expires_at),
            owner: Some(Grant::owner(&grant.person)),
        })
    }
}

/// What a gateway remembers of the grants.
pub(super) struct GrantCache {
    /// The value is `None` for a grant that the store does not have.
    pub in_use: RecordCache<GrantId, Option<Arc<InUse>>>,
    /// The keys of grants that this process saw revoked. They stay revoked even if a restore brings them back.
    pub revoked: Cache<String, ()>,
}

/// All that is needed to judge a grant's access tokens without the store.
pub(super) struct InUse {
    pub provider: String,
    /// The fingerprint of the secrets and settings that this was made under. The cache outlasts a change of either.
    pub fingerprint: u128,
    /// The digest of each access token, and its holder.
    pub tokens: Vec<(Vec<u8>, Principal)>,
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
        }
    }
}

impl View for GrantCache {
    async fn update(&self, table: &Table, change: Change) -> Result<bool, StoreError> {
        // The only announced change to a grant is its revocation.
        if let Change::Keys(keys) = &change {
            for key in keys {
                self.revoked.insert(key.clone(), ());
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
