//! The public keys of clients that authenticate by `private_key_jwt`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::Method;
use http::header::ACCEPT;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;
use url::Url;

use crate::base::clock;
use crate::base::digest::sha256;
use crate::base::error::ConfigError;
use crate::base::share::Holder;
use crate::mcp::refusal::Refusal;
use crate::outbound::ProviderSettings;
use crate::outbound::cache::{Cacheable, Digest};
use crate::outbound::client::{Client as HttpClient, Outage};
use crate::outbound::lookup::{CachedLookup, Failure};
use crate::verifiers::oidc::{Jwks, Jwt, KeySet};

const TTL: Duration = Duration::from_secs(300);
/// How long fetched keys serve beyond [`TTL`] while their host does not answer.
const STALE_GRACE: Duration = Duration::from_secs(60 * 60);
/// Wrong signatures cause at most one fetch of a client's keys in this many seconds.
const REFETCH_INTERVAL: u64 = 5;
const LARGEST_KEY_SET: usize = 64 << 10;
/// Roughly what one parsed RSA key takes in memory.
const KEY_SIZE: usize = 8 << 10;

/// The public keys with which a client signs its assertions. Give them to
/// [`SignInBuilder::client_with_keys`](super::SignInBuilder::client_with_keys).
#[derive(Clone)]
pub struct ClientKeys(Place);

#[derive(Clone)]
enum Place {
    Given(Arc<KeySet>),
    Url(Url),
}

/// Fetches and caches the keys that clients publish.
pub(super) struct KeyFetcher(Arc<CachedLookup<FetchedKeys>>);

#[derive(Clone)]
struct FetchedKeys {
    keys: Arc<KeySet>,
    fresh_until: Option<Instant>,
}

impl ClientKeys {
    /// Uses the JSON Web Key Set at `url`. It is fetched every five minutes while it is in use, and
    /// sooner if a signature does not fit.
    ///
    /// # Errors
    ///
    /// Fails unless `url` is https, or http on loopback.
    pub fn url(url: &str) -> Result<Self, ConfigError> {
        match ProviderSettings::default().url("jwks_url", url) {
            Ok(url) => Ok(Self(Place::Url(url))),
            Err(_) => Err(ConfigError::new(
                "jwks_url",
                "jwks_url must look like https://app.example.com/jwks.json, with no user or fragment",
            )),
        }
    }

    /// Uses the JSON Web Key Set `json`.
    ///
    /// # Errors
    ///
    /// Fails if `json` holds no key that can check a signature.
    pub fn jwks(json: &str) -> Result<Self, ConfigError> {
        // The parser's own message may quote the text, and a wrong file may hold a secret.
        let set = serde_json::from_str(json.trim_start_matches('\u{feff}')).unwrap_or_default();
        Self::given(&set).ok_or_else(|| {
            let message = r#"there is no usable key: give {"keys": [...]} with a public signing key, which is RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519"#;
            ConfigError::new("jwks_file", message)
        })
    }

    /// Returns the keys that a client ID metadata document has or points to.
    pub(super) fn of_document(document: &Value) -> Option<Self> {
        match document["jwks_uri"].as_str() {
            Some(url) => Self::url(url).ok(),
            None => Self::given(&document["jwks"]),
        }
    }

    /// Returns whether using the keys would call no server but one of `hosts`, by https.
    pub(super) fn is_within(&self, hosts: &[String]) -> bool {
        match &self.0 {
            Place::Given(_) => true,
            Place::Url(url) => {
                url.scheme() == "https" && hosts.iter().any(|host| host == url.authority())
            }
        }
    }

    /// Estimates the memory that this takes, in bytes.
    pub(super) fn size(&self) -> usize {
        match &self.0 {
            Place::Given(keys) => KEY_SIZE * keys.ids().len(),
            Place::Url(url) => url.as_str().len(),
        }
    }

    fn given(set: &Value) -> Option<Self> {
        let keys = KeySet::new(&Jwks::deserialize(set).ok()?);
        if keys.is_empty() {
            return None;
        }
        Some(Self(Place::Given(Arc::new(keys))))
    }
}

impl std::fmt::Debug for ClientKeys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ClientKeys").finish_non_exhaustive()
    }
}

impl KeyFetcher {
    pub fn new() -> Result<Self, ConfigError> {
        let settings = ProviderSettings {
            stale_grace: STALE_GRACE,
            ..ProviderSettings::default()
        };
        let client = HttpClient::new("client keys", settings)?;
        Ok(Self(CachedLookup::new(Arc::new(client), TTL)))
    }

    /// Returns the claims of `jwt`, if one of `keys` signed it. A 5xx refusal means that the keys
    /// cannot be had now.
    pub async fn verify(
        &self,
        keys: &ClientKeys,
        jwt: &Jwt<'_>,
        address: Holder,
    ) -> Result<Value, Refusal> {
        let url = match &keys.0 {
            Place::Given(keys) => return jwt.verified(keys),
            Place::Url(url) => url,
        };
        let digest = sha256(url.as_str());
        let cached = self.fetch(url, &digest, address).await?;
        if let Ok(claims) = jwt.verified(&cached.keys) {
            return Ok(claims);
        }
        // The client may have a new key. The cached ones stay until a fetch succeeds, so that a
        // stranger's wrong signature cannot take them away during an outage.
        let epoch = self.0.cache.miss();
        let period = clock::unix() / REFETCH_INTERVAL;
        let this_period = sha256(format!("{url} {period}"));
        let newer = self.fetch(url, &this_period, address).await?;
        let newer = self.0.cache.keep(digest, newer, TTL, epoch);
        jwt.verified(&newer.keys)
    }

    /// Returns the keys that are cached under `digest`, or else fetches them from `url`.
    async fn fetch(
        &self,
        url: &Url,
        digest: &Digest,
        address: Holder,
    ) -> Result<FetchedKeys, Refusal> {
        let fetch = || {
            let client = Arc::clone(&self.0.client);
            let url = url.clone();
            async move {
                let reply = client
                    .call(Method::GET, &url, |request| {
                        request.header(ACCEPT, "application/json")
                    })
                    .await?;
                if reply.body.len() > LARGEST_KEY_SET {
                    let cause = format!("{url} holds over 64 KiB");
                    return Err(Failure::from(Outage::new(cause, "publish fewer keys")));
                }
                Ok(FetchedKeys {
                    keys: Arc::new(KeySet::new(&reply.json::<Jwks>()?)),
                    fresh_until: None,
                })
            }
        };
        self.0.get_or_fetch(digest, || address, fetch).await
    }
}

impl Cacheable for FetchedKeys {
    fn size(&self) -> usize {
        KEY_SIZE * self.keys.ids().len()
    }

    fn expires_at(&self) -> Option<SystemTime> {
        None
    }

    fn fresh_until(&self) -> Option<Instant> {
        self.fresh_until
    }

    fn fresh_for(self, lifetime: Duration) -> Self {
        Self {
            fresh_until: Instant::now().checked_add(lifetime),
            ..self
        }
    }
}
