//! What a gateway remembers of recent callers, so that their requests need no store.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use quick_cache::Equivalent;
use quick_cache::sync::Cache;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, timeout};

use super::claim::PinRequest;
use super::record::{Record, account_key, parse_account_key};
use crate::mcp::refusal::Refusal;
use crate::store::cache::{CacheKey, Cached, RecordCache, Ticket};
use crate::store::follower::{FollowPolicy, Follower};
use crate::store::retry::REQUEST_PATIENCE;
use crate::store::table::Table;

const CACHED_BYTES: u64 = 32 << 20;
const MOST_REFUSALS: usize = 1024;
const MOST_LOCKS: usize = 1024;
const REFUSAL_LIFETIME: Duration = Duration::from_secs(1);

/// The records of recent callers. They are used whatever state the store is in, so known callers outlast an outage.
pub(super) struct PinCache {
    pub follower: Follower<RecordCache<Account, Arc<Record>>>,
    /// Recent refusals by issuer, subject and name. They keep a refused caller who retries from
    /// slowing the store down for new callers.
    refusals: Cache<[String; 3], (Instant, Refusal)>,
    /// A lock for each account that recently needed the store. An evicted lock costs only a
    /// conflict between two writes, which is retried.
    locks: Cache<Account, Arc<Mutex<()>>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Account {
    issuer: String,
    subject: String,
}

/// An [`Account`] for look-ups. It has the same fields in the same order, so it hashes the same.
#[derive(Hash)]
struct AccountRef<'a> {
    issuer: &'a str,
    subject: &'a str,
}

impl PinCache {
    pub fn new(table: Table) -> Self {
        let policy = FollowPolicy {
            subject: "the user pins",
            consequence: "only known callers are served",
            outlasts_outage: false,
            refuses_rollback: false,
        };
        let follower = Follower::new(table, RecordCache::new(CACHED_BYTES), policy);
        // New callers are refused from the first failure on, so that is when the log should say so.
        follower.set_stale_grace(Duration::ZERO);
        Self {
            follower,
            refusals: Cache::new(MOST_REFUSALS),
            locks: Cache::new(MOST_LOCKS),
        }
    }

    /// Returns the cached record of the account that makes `claim`.
    pub fn get(&self, claim: PinRequest<'_>) -> Option<Arc<Record>> {
        self.follower.view().get(&AccountRef {
            issuer: claim.issuer,
            subject: claim.subject,
        })
    }

    /// Waits until no other request of the same account is at the store. Returns `None` if that
    /// takes too long.
    pub async fn lock_account(&self, claim: PinRequest<'_>) -> Option<OwnedMutexGuard<()>> {
        let new_lock = || Ok::<_, Infallible>(Arc::default());
        let Ok(lock) = self.locks.get_or_insert_with(&Account::of(claim), new_lock);
        timeout(REQUEST_PATIENCE, lock.lock_owned()).await.ok()
    }

    /// Call this before reading a record that will be passed to [`insert`](Self::insert).
    pub fn ticket(&self) -> Ticket {
        self.follower.view().ticket()
    }

    /// Caches the record of the account that makes `claim`, which `table` holds as `text`.
    pub async fn insert(
        &self,
        table: &Table,
        claim: PinRequest<'_>,
        record: &Arc<Record>,
        text: Option<&[u8]>,
        ticket: Ticket,
    ) {
        let mut size = claim.issuer.len() + claim.subject.len();
        for name in record.name.iter().chain(&record.aliases) {
            size += size_of::<String>() + name.len();
        }
        let cached = Cached::new(Arc::clone(record), size, text);
        self.follower
            .view()
            .insert(table, Account::of(claim), cached, ticket)
            .await;
    }

    /// Returns the refusal that the same claim got within the last second, if it got one.
    pub fn recent_refusal(&self, claim: PinRequest<'_>) -> Option<Refusal> {
        let (time, refusal) = self.refusals.get(&refusal_key(claim))?;
        (time.elapsed() < REFUSAL_LIFETIME).then_some(refusal)
    }

    pub fn note_refusal(&self, claim: PinRequest<'_>, refusal: Refusal) {
        self.refusals
            .insert(refusal_key(claim), (Instant::now(), refusal));
    }
}

impl Account {
    fn of(claim: PinRequest<'_>) -> Self {
        Self {
            issuer: claim.issuer.to_owned(),
            subject: claim.subject.to_owned(),
        }
    }
}

impl CacheKey for Account {
    fn from_table_key(key: &str) -> Option<Self> {
        let (issuer, subject) = parse_account_key(key)?;
        Some(Self { issuer, subject })
    }

    fn to_table_key(&self) -> String {
        account_key(&self.issuer, &self.subject)
    }
}

impl Equivalent<Account> for AccountRef<'_> {
    fn equivalent(&self, account: &Account) -> bool {
        self.issuer == account.issuer && self.subject == account.subject
    }
}

fn refusal_key(claim: PinRequest<'_>) -> [String; 3] {
    [claim.issuer, claim.subject, claim.name].map(str::to_owned)
}
