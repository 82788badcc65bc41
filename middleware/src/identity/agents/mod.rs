//! Delegated tokens: narrower, short-lived tokens that a caller makes for a sub-agent.
//!
//! A delegated token is stored nowhere. It holds its root credential and its limits, encrypted, and
//! every request verifies that root again. So it can never do more than its root can now, it ends
//! when its root does, and making tokens fills no store.
#![cfg_attr(
    not(feature = "sign-in"),
    allow(dead_code, reason = "some parts serve only the token endpoint")
)]

mod envelope;
mod mint;
mod revocations;
#[cfg(test)]
mod tests;
mod verify;

use std::fmt;
use std::sync::Arc;

use foldhash::fast::RandomState;
use quick_cache::Weighter;
use quick_cache::sync::{Cache, DefaultLifecycle};

use self::envelope::EnvelopeKeys;
pub(crate) use self::envelope::PREFIX;
#[cfg(feature = "sign-in")]
pub(crate) use self::envelope::Root;
pub use self::mint::{DelegatedToken, Delegation, DelegationError};
use self::revocations::Revocations;
pub(crate) use self::verify::Derived;
use self::verify::Opened;
use crate::base::error::ConfigError;
use crate::store::{RecordStore, StoreError, Written};

const CACHED_BYTES: u64 = 14 << 20;
const ESTIMATED_ENTRIES: usize = 2048;

/// Lets the callers of a gate make delegated tokens, and verifies those. Give it to
/// [`Sources::agents`](crate::Sources::agents). Clones share a cache.
///
/// ```
/// # #[cfg(feature = "sqlite")]
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use seatgate::seat::{Registry, SeatVerifier};
/// use seatgate::store::RecordStore;
/// use seatgate::{Agents, Delegation, Gate, Source, Sources};
///
/// # async fn example(registry: Registry, secret: &[u8], seat_token: &str) -> Result<(), Box<dyn std::error::Error>> {
/// let agents = Agents::new(secret, &RecordStore::open("records.sqlite")?)?;
/// let seats = Source::new("seats", SeatVerifier::new(&registry)?);
/// let sources = Sources::from(seats).agents(agents);
/// let gate = Gate::builder("https://mcp.example.com/mcp", sources).build()?;
///
/// let terms = Delegation::new("reviewer").tools(["get_*"]);
/// let token = gate.delegate(seat_token, &terms).await?;
/// let caller = gate.authenticate(token.expose()).await?;
/// assert!(caller.actor().is_some_and(|actor| actor.name() == "reviewer"));
/// # Ok(())
/// # }
/// # Ok(())
/// # }
/// # #[cfg(not(feature = "sqlite"))]
/// # fn main() {}
/// ```
#[derive(Clone)]
pub struct Agents {
    keys: Arc<EnvelopeKeys>,
    /// `None` where callers cannot delegate.
    revocations: Option<Revocations>,
    /// Decrypted tokens by their digest. An entry holds no verdict.
    opened: Arc<OpenedCache>,
}

type OpenedCache = Cache<[u8; 32], Arc<Opened>, BySize, RandomState>;

impl Agents {
    /// Encrypts tokens under `secret`, and keeps in `store` which of them were revoked. Replicas
    /// share both.
    ///
    /// # Errors
    ///
    /// Fails if `secret` is shorter than 32 bytes.
    pub fn new(secret: &[u8], store: &RecordStore) -> Result<Self, ConfigError> {
        Ok(Self {
            revocations: Some(Revocations::new(store)),
            ..Self::without_delegation(secret)?
        })
    }

    /// Serves only the short-lived tokens that the token endpoint issues for an identity assertion
    /// or for a client's key. Callers cannot delegate, and no store is needed.
    ///
    /// # Errors
    ///
    /// Fails if `secret` is shorter than 32 bytes.
    pub fn without_delegation(secret: &[u8]) -> Result<Self, ConfigError> {
        Ok(Self {
            keys: Arc::new(EnvelopeKeys::new(secret)?),
            revocations: None,
            opened: cache(),
        })
    }

    /// Also accepts the tokens that were made under `secret`, which is being rotated out.
    ///
    /// # Errors
    ///
    /// Fails if `secret` is shorter than 32 bytes.
    pub fn previous_secret(mut self, secret: &[u8]) -> Result<Self, ConfigError> {
        self.keys = Arc::new(self.keys.with_previous(secret)?);
        self.opened = cache();
        Ok(self)
    }

    /// Ends every delegated token that has been made so far, on every replica that uses `store`.
    /// Call it after restoring the store, which may have lost revocations.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written.
    pub async fn revoke_all(store: &RecordStore) -> Result<Written, StoreError> {
        Revocations::new(store).add_all().await
    }

    pub(crate) fn allows_delegation(&self) -> bool {
        self.revocations.is_some()
    }

    /// Resolves when a token may have been revoked.
    pub(super) async fn changed(&self) {
        match &self.revocations {
            Some(revocations) => revocations.changed().await,
            None => std::future::pending().await,
        }
    }
}

impl fmt::Debug for Agents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Agents").finish_non_exhaustive()
    }
}

fn cache() -> Arc<OpenedCache> {
    Arc::new(Cache::with(
        ESTIMATED_ENTRIES,
        CACHED_BYTES,
        BySize,
        RandomState::default(),
        DefaultLifecycle::default(),
    ))
}

#[derive(Clone)]
struct BySize;

impl Weighter<[u8; 32], Arc<Opened>> for BySize {
    fn weight(&self, _: &[u8; 32], opened: &Arc<Opened>) -> u64 {
        opened.size as u64
    }
}
