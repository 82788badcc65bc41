//! The grants in their store, and a copy of those in use that follows every ending.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use moka::sync::Cache;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::events::Event;
use super::grant::Grant;
use super::keys::{GrantId, decode};
use super::store::{GrantError, Row, Store};
use crate::base::clock;
use crate::identity::principal::Principal;
use crate::layers::audit::AuditLog;

const POLL: Duration = Duration::from_millis(200);
const POLLS_PER_PRUNE: u32 = 3000;
/// How long the copy holds while the store does not answer.
const STALE_GRACE: Duration = Duration::from_secs(5);
const CACHED_BYTES: u64 = 12 << 20;

/// Who has signed in, with which client. Clones share the store and their copy of it.
#[derive(Clone)]
pub struct Grants(pub(super) Arc<Shared>);

/// One sign-in.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GrantSummary {
    /// What [`Grants::revoke`] takes.
    pub id: String,
    /// The person's user id.
    pub user: String,
    /// Who vouches for the subject.
    pub issuer: String,
    /// Their lasting id at the provider.
    pub subject: String,
    /// The client's id, as in `X-Auth-Client`.
    pub client: String,
    /// Its name, which it may have chosen.
    pub client_name: String,
    /// The route's URL.
    pub resource: String,
    /// What the person granted.
    pub scopes: Vec<String>,
    /// When they signed in.
    pub created_at: SystemTime,
    /// When they have to again.
    pub expires_at: SystemTime,
}

pub(super) struct Shared {
    pub store: Box<dyn Store>,
    /// `None` for a grant that has ended.
    pub in_use: Cache<GrantId, Option<Arc<InUse>>>,
    /// How many endings the copy has followed.
    pub seen: AtomicU64,
    pub changed: Notify,
    pub counts: [AtomicU64; Event::ALL.len() * 2],
    confirmed_at: Mutex<Option<Instant>>,
    following: tokio::sync::Mutex<()>,
    poller: Once,
}

/// The holder of each of a grant's access tokens, by its digest.
pub(super) struct InUse {
    pub provider: String,
    /// Of the keys under which one of its tokens was checked. The copy outlasts a change of the secret.
    pub keys: u128,
    pub tokens: Vec<(Vec<u8>, Principal)>,
}

/// A grant, and the text that it was read from.
pub(super) struct Loaded {
    pub grant: Grant,
    text: String,
}

impl Grants {
    /// All that are in force, oldest first.
    pub async fn list(&self) -> Result<Vec<GrantSummary>, GrantError> {
        let time = |seconds| UNIX_EPOCH + Duration::from_secs(seconds);
        let summary = |grant: Grant| GrantSummary {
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
        };
        Ok(self.of(None).await?.into_iter().map(summary).collect())
    }

    /// Ends a grant on every replica within a second, and records that in `audit`. False if there is none.
    pub async fn revoke(&self, id: &str, audit: Option<&AuditLog>) -> Result<bool, GrantError> {
        let Some(Loaded { grant, .. }) = self.load(id).await? else {
            return Ok(false);
        };
        self.end(&grant, "by-operator", audit).await.map(|()| true)
    }

    pub(super) fn new(store: impl Store) -> Self {
        let weight = |_: &GrantId, grant: &Option<Arc<InUse>>| {
            let tokens = grant
                .iter()
                .flat_map(|grant| &grant.tokens)
                .map(|(_, principal)| 500 + principal.size());
            u32::try_from(300 + tokens.sum::<usize>()).unwrap_or(u32::MAX)
        };
        Self(Arc::new(Shared {
            store: Box::new(store),
            in_use: Cache::builder()
                .max_capacity(CACHED_BYTES)
                .weigher(weight)
                .eviction_policy(moka::policy::EvictionPolicy::lru())
                .build(),
            seen: AtomicU64::new(0),
            changed: Notify::new(),
            counts: Default::default(),
            confirmed_at: Mutex::default(),
            following: tokio::sync::Mutex::default(),
            poller: Once::new(),
        }))
    }

    /// Those of `owner`, or of all, that have not expired. Oldest first.
    pub(super) async fn of(&self, owner: Option<String>) -> Result<Vec<Grant>, GrantError> {
        let texts = self.0.store.list(owner).await?;
        let parse = |text: &String| {
            Grant::parse(text)
                .inspect_err(|error| tracing::warn!(%error, "a grant is left out"))
                .ok()
        };
        let mut grants: Vec<Grant> = texts.iter().filter_map(parse).collect();
        grants.retain(|grant| grant.expires_at > clock::unix());
        grants.sort_by_key(|grant| grant.created_at);
        Ok(grants)
    }

    pub(super) async fn load(&self, id: &str) -> Result<Option<Loaded>, GrantError> {
        let Some(text) = self.0.store.get(id.to_owned()).await? else {
            return Ok(None);
        };
        Ok(Some(Loaded {
            grant: Grant::parse(&text)?,
            text,
        })
        .filter(|loaded| loaded.grant.expires_at > clock::unix()))
    }

    /// False if there is one with its id.
    pub(super) async fn insert(&self, grant: &Grant) -> Result<bool, GrantError> {
        self.0.store.swap(None, row(grant)).await
    }

    /// False if it has changed since it was loaded.
    pub(super) async fn save(&self, loaded: &Loaded) -> Result<bool, GrantError> {
        let row = row(&loaded.grant);
        Ok(row.text == loaded.text || self.0.store.swap(Some(loaded.text.clone()), row).await?)
    }

    pub(super) async fn end(
        &self,
        grant: &Grant,
        reason: &'static str,
        audit: Option<&AuditLog>,
    ) -> Result<(), GrantError> {
        if self.0.store.end(grant.id.clone()).await? {
            self.record(audit, Event::Revocation, true, Some(reason), grant);
        }
        // So that it stops here before the answer goes out.
        self.follow().await
    }

    /// Whether the copy can be relied on.
    pub(super) fn is_current(&self) -> bool {
        self.0
            .confirmed_at
            .lock()
            .is_some_and(|time| time.elapsed() < STALE_GRACE)
    }

    /// Catches up with the store's endings, and keeps doing so from now on.
    pub(super) async fn follow(&self) -> Result<(), GrantError> {
        self.0
            .poller
            .call_once(|| drop(tokio::spawn(Self::poll(Arc::downgrade(&self.0)))));
        self.catch_up().await
    }

    async fn catch_up(&self) -> Result<(), GrantError> {
        let Shared {
            store,
            in_use,
            seen,
            changed,
            confirmed_at,
            following,
            ..
        } = &*self.0;
        let asked_at = Instant::now();
        let turn = tokio::time::timeout(STALE_GRACE, following.lock()).await;
        let _turn = turn.map_err(|_| GrantError("the store does not answer".into()))?;
        if confirmed_at.lock().is_some_and(|time| time > asked_at) {
            return Ok(());
        }
        let began = Instant::now();
        let before = seen.load(SeqCst);
        let (count, ids) = store.endings(before).await?;
        seen.store(count, SeqCst);
        // After a gap, a restore or a store that went backwards, any grant may have ended.
        if count.checked_sub(before) == Some(ids.len() as u64) && !ids.iter().any(String::is_empty)
        {
            ids.iter()
                .filter_map(|id| GrantId::try_from(decode(id)?).ok())
                .for_each(|id| in_use.invalidate(&id));
        } else {
            in_use.invalidate_all();
        }
        *confirmed_at.lock() = Some(began);
        if count != before {
            changed.notify_waiters();
        }
        Ok(())
    }

    async fn poll(shared: Weak<Shared>) {
        let mut was_failing = false;
        for turn in (0..POLLS_PER_PRUNE).cycle() {
            sleep(POLL).await;
            let Some(grants) = shared.upgrade().map(Self) else {
                return;
            };
            let failure = grants.catch_up().await.err();
            if let Some(error) = failure.as_ref().filter(|_| !was_failing) {
                tracing::error!(%error, "tokens from signing in get 503 until the store answers");
            }
            was_failing = failure.is_some();
            if !grants.is_current() {
                grants.0.changed.notify_waiters();
            } else if turn == POLLS_PER_PRUNE - 1 {
                drop(grants.0.store.prune(clock::unix()).await);
            }
        }
    }
}

impl fmt::Debug for Grants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grants").finish_non_exhaustive()
    }
}

fn row(grant: &Grant) -> Row {
    let text = serde_json::to_string(grant).unwrap_or_default();
    Row {
        id: grant.id.clone(),
        owner: Grant::owner(&grant.person),
        expires_at: grant.expires_at,
        text,
    }
}
