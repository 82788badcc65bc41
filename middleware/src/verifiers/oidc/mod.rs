//! Verifies the access tokens of an OAuth or OpenID Connect issuer.

mod act;
mod builder;
mod claims;
mod diagnose;
mod discovery;
#[cfg(feature = "sign-in")]
mod identity_assertion;
mod introspect;
mod issuer;
mod jwt;
mod keys;
mod names;
#[cfg(feature = "sign-in")]
mod person;
#[cfg(feature = "sign-in")]
mod relying_party;
#[cfg(test)]
mod tests;
mod values;
mod well_known;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

pub use self::builder::{OidcBuilder, Validation};
use self::claims::ClaimRules;
#[cfg(feature = "sign-in")]
pub(crate) use self::identity_assertion::ID_JAG;
use self::introspect::Introspection;
use self::issuer::{Issuer, SIGNATURE_TTL};
pub(crate) use self::jwt::Jwt;
#[cfg(feature = "sign-in")]
pub(crate) use self::keys::{ALGORITHMS, Jwks, KeySet};
#[cfg(feature = "sign-in")]
pub(crate) use self::person::PersonQuery;
use super::remote::{invalid, verdict};
use crate::base::status::{Finding, Status};
use crate::identity::principal::Principal;
use crate::identity::token::{Shape, Token};
use crate::identity::verifier::{Verdict, Verifier};
use crate::mcp::refusal::Refusal;
pub use crate::outbound::credentials::ClientAuth;

/// Verifies one issuer's tokens: JWTs by signature, and others by RFC 7662 introspection. Clones
/// share their keys and cache.
///
/// ```
/// use seatgate::{BearerLayer, OidcVerifier};
///
/// let verifier = OidcVerifier::builder("https://auth.example.com", ["https://mcp.example.com/mcp"]).build()?;
/// let layer = BearerLayer::new(verifier)?;
/// # Ok::<(), seatgate::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct OidcVerifier(Arc<Inner>);

struct Inner {
    issuer: Arc<Issuer>,
    rules: ClaimRules,
    introspection: Option<Introspection>,
    /// How the operator has said that secrets are sent to the issuer.
    #[cfg(feature = "sign-in")]
    client_auth: Option<ClientAuth>,
    checks_signatures: bool,
    refresh: Duration,
    refresher: OnceLock<AbortOnDropHandle<()>>,
}

impl OidcVerifier {
    /// Starts building a verifier. A token's `iss` must equal `issuer` exactly, and its `aud` must
    /// name one of `audiences`.
    pub fn builder(
        issuer: impl Into<String>,
        audiences: impl IntoIterator<Item = impl Into<String>>,
    ) -> OidcBuilder {
        OidcBuilder::new(issuer.into(), builder::strings(audiences))
    }

    /// Copies the keys and cached verdicts of `earlier`, whose settings may differ only in
    /// audiences, times and limits. Call it when a reload replaces a verifier.
    ///
    /// A verdict is cached with its token's audiences, which a [`Gate`](crate::Gate) checks on
    /// every request.
    pub fn take_over(&self, earlier: &Self) {
        self.0.issuer.take_over(&earlier.0.issuer);
        if let Some(ours) = &self.0.introspection
            && let Some(theirs) = &earlier.0.introspection
        {
            ours.lookup.take_over(&theirs.lookup);
        }
    }

    fn start(inner: Inner) -> Self {
        inner.keep_current();
        Self(Arc::new(inner))
    }

    /// Verifies a JWT with the issuer's keys, and caches the result. An unknown key id causes the
    /// keys to be fetched again.
    async fn check_signature(&self, token: &Token) -> Result<Principal, Refusal> {
        self.0.keep_current();
        let issuer = &self.0.issuer;
        let jwt = Jwt::parse(token.expose())?;
        let kid = jwt.kid.as_deref();
        issuer.refetch(|| issuer.keys.load().has(kid)).await?;
        token.wait_for_turn().await;
        // Without a key id, a failed signature is the only sign of a new key.
        if kid.is_none() {
            issuer
                .refetch(|| jwt.verified(&issuer.keys.load()).is_ok())
                .await?;
        }
        // Another request with this token may have verified it while this one waited.
        if let Some(principal) = issuer.cache.fresh(token.digest()) {
            return Ok(principal);
        }
        let epoch = issuer.cache.miss();
        let keys = issuer.keys.load();
        if !keys.has(kid) {
            let received: String = kid.unwrap_or_default().chars().take(100).collect();
            let fix = "get a new token, or check that the keys are this issuer's";
            tracing::debug!(expected = ?keys.ids(), ?received, fix, "a token names an unknown key");
            return Err(Refusal::InvalidToken(
                "its signing key is not one of the issuer's".into(),
            ));
        }
        let claims = jwt.verified(&keys)?;
        let name = claims["iss"]
            .as_str()
            .filter(|name| issuer.is_called(name))
            .ok_or_else(|| {
                invalid(
                    "this route does not trust its issuer",
                    "have `iss` agree with the discovery document",
                )
            })?;
        if claims["exp"].is_null() {
            let fix = "use a token with a lifetime, such as one from `kubectl create token`";
            return Err(invalid("it has no expiry", fix));
        }
        let principal = self
            .0
            .rules
            .principal(name, &claims, issuer.sends_usernames())?;
        Ok(issuer
            .cache
            .keep(*token.digest(), principal, SIGNATURE_TTL, epoch))
    }

    /// Asks the issuer about `token`, unless the answer is cached.
    async fn introspect(&self, token: &Token) -> Verdict {
        let Some(introspection) = &self.0.introspection else {
            return Verdict::NotMine;
        };
        self.0.keep_current();
        let issuer = &self.0.issuer;
        let located = || introspection.url.is_some() || issuer.document.load().is_some();
        if let Err(refusal) = issuer.refetch(located).await {
            return Verdict::Unavailable(refusal);
        }
        let ask = || {
            let this = Arc::clone(&self.0);
            let token = SecretString::from(token.expose());
            async move {
                let introspection = this.introspection.as_ref().ok_or(Refusal::Misconfigured)?;
                introspection
                    .ask(&this.issuer, &this.rules, token.expose_secret())
                    .await
            }
        };
        verdict(
            introspection
                .lookup
                .get_or_fetch(token.digest(), || token.sender(), ask)
                .await,
        )
    }
}

impl Verifier for OidcVerifier {
    fn kind(&self) -> &'static str {
        "oidc"
    }

    async fn verify(&self, token: &Token) -> Verdict {
        if let Some(principal) = self.recall(token) {
            return Verdict::Valid(principal);
        }
        // The futures below are boxed, so that the future of a cache hit stays small.
        match token.shape() {
            Shape::Jwt { issuer: Some(name) } if self.0.issuer.locator.may_be(name) => {
                if self.0.checks_signatures {
                    verdict(Box::pin(self.check_signature(token)).await)
                } else {
                    Box::pin(self.introspect(token)).await
                }
            }
            _ => Verdict::NotMine,
        }
    }

    fn recall(&self, token: &Token) -> Option<Principal> {
        match &self.0.introspection {
            _ if self.0.checks_signatures => self.0.issuer.cache.fresh(token.digest()),
            // That cache also holds opaque tokens, which are this source's only where a route says
            // so.
            Some(introspection) if token.expose().starts_with("eyJ") => {
                introspection.lookup.cache.fresh(token.digest())
            }
            _ => None,
        }
    }

    fn former_holder(&self, token: &Token) -> Option<Principal> {
        let Inner { issuer, rules, .. } = &*self.0;
        let Shape::Jwt { issuer: Some(name) } = token.shape() else {
            return None;
        };
        let jwt = Jwt::parse(token.expose()).ok()?;
        if !issuer.is_called(name) {
            return None;
        }
        let claims = jwt.verified(&issuer.keys.load()).ok()?;
        rules
            .naming
            .principal(name, &claims, issuer.sends_usernames())
            .ok()
    }

    fn takes_opaque_tokens(&self) -> bool {
        self.0.introspection.is_some()
    }

    async fn verify_opaque(&self, token: &Token) -> Verdict {
        self.introspect(token).await
    }

    fn is_public(&self) -> bool {
        self.0.issuer.address.is_public()
    }

    fn has_proved_public(&self) -> bool {
        self.0.issuer.has_sign_up()
    }

    fn may_trust(&self, issuer: &str) -> bool {
        self.0.issuer.locator.may_be(issuer)
    }

    fn authorization_server(&self) -> Option<String> {
        Some(self.0.issuer.authorization_server())
    }

    fn signs_people_in(&self) -> bool {
        self.0.issuer.signs_people_in()
    }

    async fn changed(&self) {
        self.0.issuer.key_withdrawn.notified().await;
    }

    fn status(&self) -> Status {
        let issuer = &self.0.issuer;
        let introspection = self.0.introspection.as_ref();
        let status = introspection.map_or_else(|| issuer.client.status(), |it| it.lookup.status());
        let discovered = issuer
            .document
            .load()
            .as_ref()
            .is_some_and(|it| it.text("introspection_endpoint").is_some());
        let ready = !issuer.keys.load().is_empty()
            || introspection.is_some_and(|it| discovered || (it.url.is_some() && status.ready));
        issuer.cache.add_counts(Status { ready, ..status })
    }

    async fn diagnose(&self) -> Vec<Finding> {
        diagnose::run(
            &self.0.issuer,
            self.0.introspection.as_ref(),
            self.0.checks_signatures,
        )
        .await
    }
}

impl fmt::Debug for OidcVerifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OidcVerifier")
            .field("issuer", &self.0.issuer.locator.issuer)
            .finish_non_exhaustive()
    }
}

impl Inner {
    /// Starts the background task, at the first call that finds a runtime.
    fn keep_current(&self) {
        if self.refresher.get().is_none()
            && self.issuer.fetches()
            && let Ok(runtime) = Handle::try_current()
        {
            let task = || {
                runtime.spawn(Issuer::keep_current(
                    Arc::downgrade(&self.issuer),
                    self.refresh,
                ))
            };
            self.refresher
                .get_or_init(|| AbortOnDropHandle::new(task()));
        }
    }
}
