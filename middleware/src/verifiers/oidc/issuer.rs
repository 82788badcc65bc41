//! Holds an issuer's discovery document and keys, and keeps them up to date. A failed fetch leaves
//! the old ones in place.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep};
use tracing::Instrument;
use tracing::instrument::WithSubscriber;
use url::Url;

use super::discovery::Locator;
use super::keys::KeySet;
use super::well_known::{IssuerUrl, shows_sign_up};
use crate::identity::principal::Principal;
use crate::mcp::refusal::Refusal;
use crate::outbound::cache::ValueCache;
use crate::outbound::client::{Client, Outage};
use crate::outbound::discovery::ServerMetadata;
use crate::outbound::queue::{TokenBucket, left};

/// The longest that a signature check is trusted without another.
pub const SIGNATURE_TTL: Duration = Duration::from_secs(60 * 60);
/// Room for 10,000 callers with a dozen groups each.
const CACHED_BYTES: u64 = 12 << 20;
const REFETCH_BURST: u32 = 3;
const REFETCH_INTERVAL: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(10);

pub struct Issuer {
    pub address: IssuerUrl,
    pub locator: Locator,
    pub client: Arc<Client>,
    pub key_source: KeySource,
    pub discovers: bool,
    pub document: ArcSwapOption<ServerMetadata>,
    pub keys: ArcSwap<KeySet>,
    /// The holders of tokens whose signatures have been checked against the current keys.
    pub cache: ValueCache<Principal>,
    pub key_withdrawn: Notify,
    /// Whether a discovery document has shown that anyone can sign up.
    has_sign_up: AtomicBool,
    refetches: TokenBucket,
    /// The result of the latest fetch. The lock is held while a fetch runs.
    last: Arc<Mutex<Option<FetchRecord>>>,
}

/// Where an issuer's signing keys come from.
pub enum KeySource {
    /// The keys were given, or none are needed.
    Fixed,
    Url(Url),
    Discovered,
}

struct FetchRecord {
    began: Instant,
    ended: Instant,
    outcome: Result<(), Outage>,
}

impl Issuer {
    pub fn new(
        locator: Locator,
        client: Arc<Client>,
        key_source: KeySource,
        keys: KeySet,
        discovers: bool,
    ) -> Self {
        Self {
            address: IssuerUrl::of(&locator.issuer),
            locator,
            client,
            key_source,
            discovers,
            document: ArcSwapOption::empty(),
            keys: ArcSwap::from_pointee(keys),
            cache: ValueCache::new(CACHED_BYTES, SIGNATURE_TTL),
            key_withdrawn: Notify::new(),
            has_sign_up: AtomicBool::new(false),
            refetches: TokenBucket::new(REFETCH_BURST, REFETCH_INTERVAL),
            last: Arc::default(),
        }
    }

    /// Returns whether a discovery document has shown that anyone can sign up.
    pub fn has_sign_up(&self) -> bool {
        self.has_sign_up.load(Ordering::SeqCst)
    }

    /// Checks that `document` is this issuer's, and notes whether it shows that anyone can sign up.
    pub fn accept_document(&self, document: ServerMetadata) -> Result<ServerMetadata, Outage> {
        let document = self.locator.check(document)?;
        self.has_sign_up
            .fetch_or(shows_sign_up(&document), Ordering::SeqCst);
        Ok(document)
    }

    /// Returns the issuer as its tokens spell it in `iss`.
    pub fn name(&self) -> String {
        self.document
            .load()
            .as_ref()
            .map_or(&*self.locator.issuer, |it| self.locator.name_in(it))
            .to_owned()
    }

    /// Returns whether `name` is this issuer's `iss`. Until discovery has settled the spelling, any
    /// that could be adopted matches.
    pub fn is_called(&self, name: &str) -> bool {
        match self.document.load().as_ref() {
            Some(document) => self.locator.name_in(document) == name,
            None => self.locator.may_be(name),
        }
    }

    /// Returns the issuer's URL as clients use it for discovery.
    pub fn authorization_server(&self) -> String {
        self.document
            .load()
            .as_ref()
            .map_or(&*self.locator.issuer, |document| document.issuer())
            .to_owned()
    }

    /// Returns whether the issuer has an interactive login. Before discovery it guesses yes, except
    /// for a Kubernetes cluster or an issuer whose documents need a token.
    pub fn signs_people_in(&self) -> bool {
        match self.document.load().as_ref() {
            Some(document) => document
                .text("authorization_endpoint")
                .and(document.text("token_endpoint"))
                .is_some(),
            None => self.locator.bearer.is_none() && !self.address.is_cluster(),
        }
    }

    /// Returns whether the issuer's access tokens can have a `preferred_username`, if that is
    /// known.
    pub fn sends_usernames(&self) -> Option<bool> {
        let announced = || {
            self.document
                .load()
                .as_ref()?
                .lists("claims_supported", "preferred_username")
        };
        self.address.sends_usernames().or_else(announced)
    }

    /// Copies the document and keys that `earlier` has fetched, where this issuer has none yet.
    /// Cached signature checks are not copied.
    pub fn take_over(&self, earlier: &Self) {
        self.has_sign_up
            .fetch_or(earlier.has_sign_up(), Ordering::SeqCst);
        self.document
            .rcu(|ours| ours.clone().or_else(|| earlier.document.load_full()));
        if !matches!(self.key_source, KeySource::Fixed) {
            self.keys.rcu(|ours| {
                if ours.is_empty() {
                    earlier.keys.load_full()
                } else {
                    Arc::clone(ours)
                }
            });
        }
    }

    /// Returns whether anything is fetched from the issuer, either its document or its keys.
    pub fn fetches(&self) -> bool {
        self.discovers || !matches!(self.key_source, KeySource::Fixed)
    }

    /// Fetches now and every `period`, sooner after a failure, until the issuer is dropped.
    pub async fn keep_current(this: Weak<Self>, period: Duration) {
        let mut retry = FIRST_RETRY;
        while let Some(issuer) = this.upgrade() {
            let mut last = issuer.last.lock().await;
            // A request may have got here first, or been told to wait.
            let recent =
                |fetch: &FetchRecord| fetch.outcome.is_ok() && fetch.ended.elapsed() < period;
            if !last
                .as_ref()
                .is_some_and(|fetch| recent(fetch) || fetch.pause().is_some())
            {
                *last = Some(issuer.fetch(true).await);
            }
            let wait = match last.as_ref() {
                Some(fetch) if fetch.outcome.is_err() => {
                    retry = (retry * 2).min(LAST_RETRY);
                    fetch.pause().unwrap_or(retry.min(period))
                }
                fetch => {
                    retry = FIRST_RETRY;
                    period
                        .saturating_sub(fetch.map_or(Duration::ZERO, |fetch| fetch.ended.elapsed()))
                }
            };
            drop(last);
            drop(issuer);
            sleep(wait).await;
        }
    }

    /// Fetches the document and keys for a request, unless `satisfied` already holds or a fetch was
    /// just tried. It fails if `satisfied` still does not hold and the provider is unavailable.
    pub async fn refetch(self: &Arc<Self>, satisfied: impl Fn() -> bool) -> Result<(), Refusal> {
        if satisfied() || !self.fetches() {
            return Ok(());
        }
        let asked = Instant::now();
        let mut last = Arc::clone(&self.last).lock_owned().await;
        if satisfied() {
            return Ok(());
        }
        // The last fetch is enough if it is newer than this request, or if fetching again is throttled.
        let is_enough = |fetch: &FetchRecord| {
            let since = if fetch.outcome.is_ok() {
                fetch.began
            } else {
                fetch.ended
            };
            since > asked || fetch.pause().is_some() || self.refetches.wait().is_some()
        };
        if !last.as_ref().is_some_and(is_enough) {
            self.refetches.spend();
            // It runs as a task, so that a caller cannot use up the rate limit and then cancel the fetch.
            let issuer = Arc::clone(self);
            let task = async move {
                *last = Some(issuer.fetch(false).await);
                last
            };
            let task = tokio::spawn(task.in_current_span().with_current_subscriber());
            last = task
                .await
                .map_err(|_| Refusal::ProviderUnavailable(REFETCH_INTERVAL))?;
        }
        if let Some(fetch) = last.as_ref()
            && let Err(outage) = &fetch.outcome
            && !satisfied()
        {
            tracing::debug!(
                received = outage.cause,
                fix = outage.fix,
                "a token cannot be checked now"
            );
            return Err(match fetch.pause() {
                Some(pause) => Refusal::ProviderUnavailable(pause),
                None => outage.refusal(),
            });
        }
        Ok(())
    }

    /// Returns where to fetch the keys. It is `None` if they are fixed, or if there is no discovery
    /// document yet.
    pub fn keys_url(&self, document: Option<&ServerMetadata>) -> Result<Option<Url>, Outage> {
        match (
            &self.key_source,
            document.map(|document| document.text("jwks_uri")),
        ) {
            (KeySource::Url(url), _) => Ok(Some(url.clone())),
            (KeySource::Discovered, Some(Some(uri))) => self
                .locator
                .endpoint(&self.client, "jwks_uri", uri)
                .map(Some),
            (KeySource::Discovered, Some(None)) => {
                let fix = r#"set jwks_url or jwks_file, or validate = "introspect""#;
                Err(Outage::new("the discovery document has no jwks_uri", fix))
            }
            (KeySource::Fixed | KeySource::Discovered, _) => Ok(None),
        }
    }

    /// Fetches the keys, and first the discovery document if that is missing or `rediscover` is
    /// set.
    async fn fetch(&self, rediscover: bool) -> FetchRecord {
        let began = Instant::now();
        let discover = self.discovers && (rediscover || self.document.load().is_none());
        let discovered = if discover {
            self.discover().await
        } else {
            Ok(())
        };
        // Keys are fetched from where they were last, even if discovery fails.
        let outcome = self.fetch_keys().await.and(discovered);
        match &outcome {
            Ok(()) => self.client.succeeded(),
            Err(outage) => self.client.failed(outage),
        }
        FetchRecord {
            began,
            ended: Instant::now(),
            outcome,
        }
    }

    async fn discover(&self) -> Result<(), Outage> {
        let (document, _) = self.locator.find(&self.client).await?;
        self.document
            .store(Some(Arc::new(self.accept_document(document)?)));
        Ok(())
    }

    /// Replaces the keys. If one was withdrawn, it clears the cache and wakes open streams to be
    /// judged again.
    async fn fetch_keys(&self) -> Result<(), Outage> {
        let Some(url) = self.keys_url(self.document.load_full().as_deref())? else {
            return Ok(());
        };
        let keys = Arc::new(self.locator.keys(&self.client, &url).await?);
        if !keys.includes(&self.keys.swap(Arc::clone(&keys))) {
            tracing::info!(provider = self.locator.issuer, keys = ?keys.ids(), "a signing key was withdrawn");
            self.cache.void_all();
            self.key_withdrawn.notify_waiters();
        }
        if keys.is_empty() {
            Err(no_usable_key())
        } else {
            Ok(())
        }
    }
}

impl FetchRecord {
    /// Returns how much of the provider's `Retry-After` is left.
    fn pause(&self) -> Option<Duration> {
        left(self.ended + self.outcome.as_ref().err()?.retry_after?)
    }
}

pub fn no_usable_key() -> Outage {
    let fix = "publish a signing key: RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519";
    Outage::new("the key set holds no usable key", fix)
}
