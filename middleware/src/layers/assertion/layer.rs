//! Signs a caller's identity, and caches the result for their next requests.
use std::borrow::Cow;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault};
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use foldhash::quality::RandomState;
use http::{HeaderName, HeaderValue};
use quick_cache::Weighter;
use quick_cache::sync::{Cache, DefaultLifecycle};
use serde::Serialize;

use super::AssertionKeys;
use crate::base::clock;
use crate::base::digest::DigestHasher;
use crate::base::error::ConfigError;
use crate::identity::Identity;
use crate::identity::actor::Actor;
use crate::identity::groups::ForwardGroups;
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, Check, CheckResult, stage_layer};

const HEADER: HeaderName = HeaderName::from_static("x-auth-assertion");
const DEFAULT_LIFETIME: u64 = 60;
const LIFETIMES: RangeInclusive<u64> = 10..=3600;
const CACHED_BYTES: u64 = 16 << 20;

/// Writes the caller's whole identity into `X-Auth-Assertion`, as a short-lived JWT for one
/// service. A service that checks it need not trust the network between itself and this layer.
///
/// It needs a credential layer outside it. Mount it inside [`StampLayer`](crate::StampLayer), which
/// would take the header for a client's.
///
/// ```
/// use seatgate::{AssertionKeys, AssertionLayer};
///
/// # let secret = [7; 32];
/// let keys = AssertionKeys::new(&secret)?;
/// let layer = AssertionLayer::new(keys, "https://mcp.example.com", "http://127.0.0.1:3001/mcp")?;
/// # Ok::<(), seatgate::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct AssertionLayer {
    keys: AssertionKeys,
    issuer: String,
    audience: String,
    /// How many seconds an assertion is valid.
    lifetime: u64,
    groups: ForwardGroups,
    hasher: RandomState,
    /// Recent assertions, by the hash of their claims.
    signed: Arc<SignedCache>,
}

type SignedCache = Cache<u64, Arc<Signed>, BySize, BuildHasherDefault<DigestHasher>>;

struct Signed {
    identity: Identity,
    header: HeaderValue,
    /// The Unix times during which the assertion is reused.
    fresh: Range<u64>,
}

impl AssertionLayer {
    /// Creates a layer that signs with `keys`. The service must check for this `issuer` and
    /// `audience`.
    ///
    /// # Errors
    ///
    /// Fails if `issuer` or `audience` is empty.
    pub fn new(keys: AssertionKeys, issuer: &str, audience: &str) -> Result<Self, ConfigError> {
        if issuer.trim().is_empty() || audience.trim().is_empty() {
            let message = "an assertion needs an issuer and an audience, or any service's would pass: name them";
            return Err(ConfigError::new("assertion_audience", message));
        }
        Ok(Self {
            keys,
            issuer: issuer.to_owned(),
            audience: audience.to_owned(),
            lifetime: DEFAULT_LIFETIME,
            groups: ForwardGroups::default(),
            hasher: RandomState::default(),
            signed: cache(),
        })
    }

    /// Sets how long an assertion is valid. The default is a minute. An assertion is reused for the
    /// first half of that time.
    ///
    /// # Errors
    ///
    /// Fails unless `lifetime` is between 10 seconds and an hour.
    pub fn lifetime(self, lifetime: Duration) -> Result<Self, ConfigError> {
        if !LIFETIMES.contains(&lifetime.as_secs()) {
            return Err(ConfigError::new(
                "lifetime",
                "an assertion's lifetime must be between 10s and 1h",
            ));
        }
        Ok(Self {
            lifetime: lifetime.as_secs(),
            signed: cache(),
            ..self
        })
    }

    /// Signs only the groups that match `globs`, however many those are. By default the layer signs
    /// as many groups as fit in 4 KiB. A gate uses its own
    /// [`forward_groups`](crate::GateBuilder::forward_groups).
    #[must_use]
    pub fn forward_groups(self, globs: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.of_gate(ForwardGroups::matching(globs))
    }

    /// Returns the layer with `groups` and an empty cache. Layers with different globs must not
    /// share a cache, since each compares a cached identity by its own globs.
    pub(crate) fn of_gate(self, groups: ForwardGroups) -> Self {
        Self {
            groups,
            signed: cache(),
            ..self
        }
    }

    pub(crate) fn keys(&self) -> &AssertionKeys {
        &self.keys
    }

    /// Returns the assertion for `identity`, from the cache if it has a fresh one.
    pub(super) fn header(&self, identity: &Identity) -> Option<HeaderValue> {
        let now = clock::now().duration_since(UNIX_EPOCH).ok()?.as_secs();
        let caller = Caller::of(identity, &self.groups);
        let key = self.hasher.hash_one(&caller);
        // The hash only finds a candidate. Nobody gets an assertion whose claims are not exactly
        // theirs.
        if let Some(signed) = self.signed.get(&key)
            && signed.fresh.contains(&now)
            && Caller::of(&signed.identity, &self.groups) == caller
        {
            return Some(signed.header.clone());
        }
        let claims = Claims {
            iss: &self.issuer,
            aud: &self.audience,
            iat: now,
            exp: now + self.lifetime,
            caller,
        };
        let mut header = HeaderValue::try_from(self.keys.sign(&claims)?).ok()?;
        header.set_sensitive(true);
        let fresh = now..now + self.lifetime / 2;
        self.signed.insert(
            key,
            Arc::new(Signed {
                identity: identity.clone(),
                header: header.clone(),
                fresh,
            }),
        );
        Some(header)
    }
}

impl fmt::Debug for AssertionLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AssertionLayer")
            .field("issuer", &self.issuer)
            .field("audience", &self.audience)
            .finish_non_exhaustive()
    }
}

stage_layer!(AssertionLayer, Assertion);

impl Check for AssertionLayer {
    const NAME: &'static str = "assertion";

    fn check(&self, call: &mut Call) -> CheckResult {
        let identity = call.verified_identity()?;
        if identity.is_anonymous() {
            call.request.headers_mut().remove(HEADER);
        } else {
            let header = self.header(identity).ok_or_else(|| {
                tracing::error!("an assertion could not be signed: check the system's clock");
                Refusal::Misconfigured
            })?;
            call.request.headers_mut().insert(HEADER, header);
        }
        Ok(None)
    }
}

fn cache() -> Arc<SignedCache> {
    const USUAL_ENTRY_BYTES: usize = 1024;
    Arc::new(Cache::with(
        CACHED_BYTES as usize / USUAL_ENTRY_BYTES,
        CACHED_BYTES,
        BySize,
        BuildHasherDefault::default(),
        DefaultLifecycle::default(),
    ))
}

/// Weighs a cached assertion by the memory that it keeps alive.
#[derive(Clone)]
struct BySize;

impl Weighter<u64, Arc<Signed>> for BySize {
    fn weight(&self, _: &u64, signed: &Arc<Signed>) -> u64 {
        // The identity is about as large as the header, plus any groups that the header left out.
        let groups: usize = signed.identity.groups().iter().map(String::len).sum();
        let actor = signed.identity.actor().map_or(0, Actor::size);
        (signed.header.len() * 2 + groups + actor) as u64
    }
}

#[derive(Serialize)]
struct Claims<'a> {
    iss: &'a str,
    aud: &'a str,
    iat: u64,
    exp: u64,
    #[serde(flatten)]
    caller: Caller<'a>,
}

/// The claims about the caller. They match the `X-Auth-*` headers by name, except that `sub` is the
/// user id and `act` the actor.
#[derive(Hash, PartialEq, Serialize)]
struct Caller<'a> {
    sub: &'a str,
    name: &'a str,
    subject: &'a str,
    issuer: &'a str,
    source: &'a str,
    scopes: &'a [String],
    groups: Cow<'a, [String]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    groups_partial: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    client: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    act: Option<&'a Actor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    plane: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    generation: Option<u64>,
}

impl<'a> Caller<'a> {
    fn of(identity: &'a Identity, forwarded: &ForwardGroups) -> Self {
        let (groups, groups_partial) = forwarded.of(identity);
        Self {
            sub: identity.user_id(),
            name: identity.display_name(),
            subject: identity.subject(),
            issuer: identity.issuer(),
            source: identity.source(),
            scopes: identity.scopes(),
            groups,
            groups_partial,
            client: identity.client(),
            act: identity.actor(),
            agent: identity.node_id(),
            plane: identity.plane(),
            generation: identity.generation(),
        }
    }
}
