//! Tokens with which the service behind a gate acts as the caller. The caller's own token never
//! reaches it.
//!
//! ```
//! use seatgate::upstream_token::{Exchange, TokenSource};
//! use seatgate::{Gate, OidcVerifier, Source};
//!
//! let url = "https://mcp.example.com/mcp";
//! let oidc = OidcVerifier::builder("https://auth.example.com", [url]).build()?;
//! let exchange = Exchange::rfc8693().audience("billing").issuer("oidc", &oidc, "seatgate", Some("secret"));
//! let gate = Gate::builder(url, Source::new("oidc", oidc)).step(TokenSource::exchange(exchange, None)?).build()?;
//! # Ok::<(), seatgate::ConfigError>(())
//! ```

mod connection;
mod exchange;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::HeaderName;
use quick_cache::sync::{Cache, EntryAction, EntryResult};
use secrecy::{ExposeSecret, SecretString};
use tokio::time::Instant;

pub use self::exchange::Exchange;
use crate::base::clock;
use crate::base::error::ConfigError;
use crate::connections::Lent;
use crate::identity::Identity;
use crate::identity::principal::Credential;
use crate::layers::step::{Step, StepRequest};
use crate::mcp::refusal::Refusal;
use crate::outbound::ProviderSettings;
use crate::outbound::cache::{Cacheable, Digest, of_recent_entries};
use crate::outbound::client::Client;
use crate::outbound::lookup::{CachedLookup, Failure};
use crate::outbound::tokens::ProviderTokens;
use crate::sign_in::SignIn;

/// The lifetime in seconds that is assumed for a token whose provider names no expiry.
const USUAL_LIFETIME: u64 = 60 * 60;
/// How many seconds before its expiry a token is replaced.
const MARGIN: u64 = 30;
/// A caller's token is replaced at most once in this time, so that a backend which refuses every
/// token cannot flood the provider.
const PACE: Duration = Duration::from_secs(5);

/// A [`Step`] that puts an [`UpstreamToken`] into each request's extensions, and refuses a caller
/// for whom it can get none.
///
/// It caches one upstream token for each caller's token, so give every route its own source.
#[derive(Clone)]
pub struct TokenSource(Arc<Inner>);

struct Inner {
    exchange: Option<Exchange>,
    sign_in: Option<SignIn>,
    lookup: Arc<CachedLookup<Issued>>,
    /// When the token for each caller's token was last replaced because the backend refused it.
    replaced_at: Cache<Digest, Instant>,
}

/// The token with which the backend acts as the caller of one request.
#[derive(Clone)]
pub struct UpstreamToken(Origin);

#[derive(Clone)]
enum Origin {
    Provider(FromProvider),
    /// The caller's own account at a third party.
    Connection(Lent),
}

/// A token from the caller's identity provider.
#[derive(Clone)]
struct FromProvider {
    issued: Issued,
    source: TokenSource,
    subject: Subject,
}

/// A caller, and the token with which they authenticated.
#[derive(Clone)]
struct Subject {
    caller: Identity,
    token: Arc<SecretString>,
    digest: Digest,
}

/// An upstream token as it is cached.
#[derive(Clone)]
struct Issued {
    token: Arc<SecretString>,
    good_until: SystemTime,
    fresh_until: Option<Instant>,
}

impl TokenSource {
    /// Creates a source of the access tokens that the provider issued when each caller signed in.
    ///
    /// # Errors
    ///
    /// Fails if the client for calls to the provider cannot be set up.
    pub fn provider(sign_in: &SignIn) -> Result<Self, ConfigError> {
        sign_in.lend_tokens();
        Self::new(None, Some(sign_in))
    }

    /// Creates a source that exchanges each caller's token at its issuer. For a caller who used
    /// `sign_in`, it exchanges the provider's token from that sign-in.
    ///
    /// # Errors
    ///
    /// Fails if `exchange` has no issuer or has an invalid scope, or if an on-behalf-of exchange
    /// has an audience or no scopes.
    pub fn exchange(exchange: Exchange, sign_in: Option<&SignIn>) -> Result<Self, ConfigError> {
        exchange.check()?;
        Self::new(Some(exchange), sign_in)
    }

    /// Copies the cached tokens of `earlier`, which must have the same settings. Call it when a
    /// reload replaces a source.
    pub fn take_over(&self, earlier: &Self) {
        self.0.lookup.take_over(&earlier.0.lookup);
    }

    fn new(exchange: Option<Exchange>, sign_in: Option<&SignIn>) -> Result<Self, ConfigError> {
        if let Some(sign_in) = sign_in {
            sign_in.pass_tokens_on();
        }
        // This timeout covers a refresh followed by an exchange. Each also has its own timeout.
        let settings = ProviderSettings {
            timeout: Duration::from_secs(20),
            ..ProviderSettings::default()
        };
        let client = Arc::new(Client::new("upstream tokens", settings)?);
        Ok(Self(Arc::new(Inner {
            exchange,
            sign_in: sign_in.cloned(),
            lookup: CachedLookup::new(client, Duration::from_secs(24 * USUAL_LIFETIME)),
            replaced_at: of_recent_entries(16_384),
        })))
    }

    /// Returns the cached token for `subject`, or fetches one. `refused` is a token that the
    /// backend has just refused.
    async fn get(&self, subject: &Subject, refused: Option<&Issued>) -> Result<Issued, Refusal> {
        let fetch = || Arc::clone(&self.0).fetch(subject.clone(), refused.cloned());
        self.0
            .lookup
            .get_or_fetch(&subject.digest, || subject.caller.holder(), fetch)
            .await
    }
}

impl Step for TokenSource {
    async fn run(&self, request: StepRequest<'_>) -> Result<(), Refusal> {
        // The provider knows only the token at the root of a delegated one.
        let original = match request.caller.principal().derived() {
            Some(derived) => derived.root.as_deref().ok_or_else(|| {
                Refusal::NoUpstreamToken("sign in through this server's own pages".into())
            })?,
            None => request.token,
        };
        let token = Arc::new(original.expose().into());
        let mut digest = *original.digest();
        if let (None, Some(sign_in)) = (&self.0.exchange, &self.0.sign_in) {
            // The cache key changes when a new login may have ended a cached token.
            for (byte, change) in digest
                .iter_mut()
                .zip(sign_in.token_generation().to_le_bytes())
            {
                *byte ^= change;
            }
        }
        let subject = Subject {
            caller: request.caller.clone(),
            token,
            digest,
        };
        let issued = self.get(&subject, None).await?;
        let token = UpstreamToken(Origin::Provider(FromProvider {
            issued,
            source: self.clone(),
            subject,
        }));
        request.head.extensions.insert(token);
        Ok(())
    }
}

impl Inner {
    /// Returns whether the token for `digest` may be replaced now. That is true at most once in
    /// each [`PACE`].
    fn may_replace(&self, digest: &Digest) -> bool {
        let now = Instant::now();
        let entry = self.replaced_at.entry(digest, None, |_, last| {
            let is_due = now >= *last + PACE;
            if is_due {
                *last = now;
            }
            EntryAction::Retain(is_due)
        });
        match entry {
            EntryResult::Retained(is_due) => is_due,
            EntryResult::Vacant(slot) => slot.insert(now).is_ok(),
            _ => false,
        }
    }

    /// Gets a new upstream token, and checks that it can be sent and is not the caller's own.
    async fn fetch(
        self: Arc<Self>,
        subject: Subject,
        refused: Option<Issued>,
    ) -> Result<Issued, Failure> {
        let caller = &subject.caller;
        let token = subject.token.expose_secret();
        let sign_in = match caller.principal().credential() {
            Credential::Granted(_) => self.sign_in.as_ref(),
            _ => None,
        };
        let tokens = match (&self.exchange, sign_in) {
            (None, None) => {
                let fix = "sign in through this server's own pages";
                return Err(Refusal::NoUpstreamToken(fix.into()).into());
            }
            (None, Some(sign_in)) => {
                let refused = refused.as_ref().map(|issued| issued.token.expose_secret());
                sign_in.provider_tokens(token, refused).await?
            }
            (Some(exchange), None) => exchange.run(caller, token, None).await?,
            (Some(exchange), Some(sign_in)) => {
                exchange_signed_in(exchange, sign_in, caller, token).await?
            }
        };
        if tokens.access == token || !tokens.access.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Refusal::NoUpstreamToken(
                "the provider's answer cannot be used, so tell the operator".into(),
            )
            .into());
        }
        Ok(Issued::of(tokens))
    }
}

/// Exchanges the provider's token from the sign-in that issued the caller's `token`.
async fn exchange_signed_in(
    exchange: &Exchange,
    sign_in: &SignIn,
    caller: &Identity,
    token: &str,
) -> Result<ProviderTokens, Failure> {
    let client = Some(sign_in.credentials());
    let current = sign_in.provider_tokens(token, None).await?.access;
    match exchange.run(caller, &current, client).await {
        // The provider may have ended the sign-in. A refresh shows that, and then fails with a 401.
        Err(Failure::Rejected(Refusal::NoUpstreamToken(_))) => {
            let renewed = sign_in.provider_tokens(token, Some(&current)).await?.access;
            exchange.run(caller, &renewed, client).await
        }
        outcome => outcome,
    }
}

impl UpstreamToken {
    /// Returns the token's text. Never log it or show it to a client.
    pub fn expose(&self) -> &str {
        match &self.0 {
            Origin::Provider(token) => token.issued.token.expose_secret(),
            Origin::Connection(lent) => lent.expose(),
        }
    }

    /// Returns the header whose whole value is the token, or `None` if it is a bearer token.
    pub fn header(&self) -> Option<&HeaderName> {
        match &self.0 {
            Origin::Provider(_) => None,
            Origin::Connection(lent) => lent.header(),
        }
    }

    /// Whether the token has expired or is about to, so that whoever keeps a copy needs a new one.
    pub fn is_expiring(&self) -> bool {
        match &self.0 {
            Origin::Provider(token) => clock::now() >= token.issued.good_until,
            Origin::Connection(lent) => lent.is_expiring(),
        }
    }

    /// Whether both are from a caller's connection, and this one has replaced `other` there.
    pub fn supersedes(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Origin::Connection(own), Origin::Connection(other)) => own.supersedes(other),
            _ => false,
        }
    }

    /// Resolves when the caller has removed the connection that the token is from. For any other
    /// token it never does.
    pub async fn removed(&self) {
        match &self.0 {
            Origin::Provider(_) => std::future::pending().await,
            Origin::Connection(lent) => lent.removed().await,
        }
    }

    /// Reports that the backend accepted this token, so that its connection no longer shows as
    /// refused.
    ///
    /// # Panics
    ///
    /// May panic outside a Tokio runtime.
    pub fn accepted(&self) {
        if let Origin::Connection(lent) = &self.0 {
            lent.accepted();
        }
    }

    /// Reports that the backend answered 401 to this token, which is then replaced for the next
    /// call if it can be.
    ///
    /// Returns the refusal for the caller: a 401 if their sign-in has ended,
    /// [`Refusal::NotConnected`] if they have to connect again, and otherwise a 5xx.
    pub async fn refused(&self) -> Refusal {
        match &self.0 {
            Origin::Provider(token) => token.refused().await,
            Origin::Connection(lent) => lent.refused().await,
        }
    }
}

impl FromProvider {
    async fn refused(&self) -> Refusal {
        let inner = &self.source.0;
        let digest = self.subject.digest;
        if !inner.may_replace(&digest) {
            return Refusal::UpstreamRefused;
        }
        inner.lookup.cache.forget(&digest);
        match self.source.get(&self.subject, Some(&self.issued)).await {
            Err(refusal) if refusal.status() == 401 => refusal,
            _ => Refusal::UpstreamRefused,
        }
    }
}

impl Issued {
    fn of(tokens: ProviderTokens) -> Self {
        let now = clock::unix();
        let left = tokens
            .expires_at
            .map_or(USUAL_LIFETIME, |time| time.saturating_sub(now))
            .min(24 * USUAL_LIFETIME);
        let good_until = UNIX_EPOCH + Duration::from_secs(now + left - MARGIN.min(left / 2));
        Self {
            token: Arc::new(tokens.access.into()),
            good_until,
            fresh_until: None,
        }
    }
}

impl Cacheable for Issued {
    fn size(&self) -> usize {
        self.token.expose_secret().len()
    }

    fn expires_at(&self) -> Option<SystemTime> {
        Some(self.good_until)
    }

    fn fresh_until(&self) -> Option<Instant> {
        self.fresh_until
    }

    fn fresh_for(mut self, lifetime: Duration) -> Self {
        self.fresh_until = Some(Instant::now() + lifetime);
        self
    }
}

impl fmt::Debug for TokenSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenSource").finish_non_exhaustive()
    }
}

impl fmt::Debug for UpstreamToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UpstreamToken").finish_non_exhaustive()
    }
}
