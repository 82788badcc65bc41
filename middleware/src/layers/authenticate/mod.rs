//! The credential layer, which verifies a request's token and admits its holder.

pub(crate) mod token_headers;
pub(crate) mod watch;

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::{pending, poll};

use self::watch::RouteAuth;
use crate::base::error::ConfigError;
use crate::identity::authenticator::Authenticator;
use crate::identity::names::Profile;
use crate::identity::presence::Presence;
use crate::identity::source::{Source, Sources};
use crate::identity::token::Token;
use crate::identity::verifier::Verifier;
use crate::layers::stamp::TrustedProxies;
use crate::mcp::limits::Limits;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

/// Verifies the bearer token, admits its holder, and puts the [`Identity`](crate::Identity) in the
/// request's extensions. It also ends a call or a response whose caller loses access meanwhile.
///
/// `BearerLayer`, `GitLabPatLayer`, `GitHubPatLayer` and
/// [`SeatTokenLayer`](crate::seat::SeatTokenLayer) are other names for this layer.
#[derive(Clone, Debug)]
pub struct AuthenticateLayer(Arc<RouteAuth>);

impl AuthenticateLayer {
    /// Creates a layer that admits everyone whose token `verifier` accepts.
    ///
    /// # Errors
    ///
    /// Fails for a provider where anyone can sign up. Give such a verifier an admission, and use
    /// [`from_sources`](Self::from_sources).
    pub fn new(verifier: impl Verifier) -> Result<Self, ConfigError> {
        Self::from_sources(Source::new(verifier.kind(), verifier))
    }

    /// Creates a layer that asks each of `sources` in turn, until one recognizes the token.
    ///
    /// # Errors
    ///
    /// Fails if the sources conflict, for example by having one name, or if a source where anyone
    /// can sign up has no admission.
    pub fn from_sources(sources: impl Into<Sources>) -> Result<Self, ConfigError> {
        let authenticator = Authenticator::new(&sources.into())?;
        Ok(Self::at(RouteAuth::new(authenticator)))
    }

    /// Applies a backend's rules for user ids. Give [`StampLayer`](crate::StampLayer) and
    /// [`TenancyLayer`](crate::TenancyLayer) the same profile.
    pub fn profile(self, profile: Profile) -> Self {
        let mut auth = self.0.copy();
        auth.authenticator.set_profile(Some(profile));
        Self::at(auth)
    }

    /// Sets how many requests may be open, in all and for each caller, and the scheduler for
    /// checking signatures.
    #[must_use]
    pub fn limits(self, limits: Limits) -> Self {
        let mut auth = self.0.copy();
        auth.limits = limits;
        Self::at(auth)
    }

    /// Sets how long a running call outlives its token's expiry or its source's outage. The default
    /// is 5 minutes.
    ///
    /// # Errors
    ///
    /// Fails if `grace` is longer than a day.
    pub fn expiry_grace(self, grace: Duration) -> Result<Self, ConfigError> {
        let mut auth = self.0.copy();
        auth.set_grace(grace)?;
        Ok(Self::at(auth))
    }

    /// Sets how long an event stream may be silent before it gets a comment, so that no proxy
    /// closes it. The default is 15 seconds, and zero sends no comments.
    #[must_use]
    pub fn keep_alive(self, interval: Duration) -> Self {
        let mut auth = self.0.copy();
        auth.keep_alive = interval;
        Self::at(auth)
    }

    /// Takes the client's address from the headers of these proxies. Until its token is verified, a
    /// request counts against that address. Requests need a [`PeerAddress`](crate::PeerAddress).
    #[must_use]
    pub fn trusted_proxies(self, proxies: TrustedProxies) -> Self {
        let mut auth = self.0.copy();
        auth.proxies = proxies;
        Self::at(auth)
    }

    /// Adds headers that may carry the token in place of `Authorization`. The service never gets
    /// them.
    ///
    /// # Errors
    ///
    /// Fails if a name is not a header's, or is that of a header with another use, such as
    /// `Cookie`.
    pub fn token_headers(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let mut auth = self.0.copy();
        let names = token_headers::parse(names)?;
        auth.authenticator.token_headers.extend(names);
        Ok(Self::at(auth))
    }

    /// Counts a token with `scope` as also holding `implied`, and whatever those scopes imply.
    ///
    /// # Errors
    ///
    /// Fails if a scope is empty, or has a space, a quote or a backslash.
    pub fn scope_implies(
        self,
        scope: &str,
        implied: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, ConfigError> {
        let mut auth = self.0.copy();
        let implied: Vec<String> = implied.into_iter().map(Into::into).collect();
        let scopes = auth.authenticator.route_scopes.get_or_insert_default();
        Arc::make_mut(scopes).add_checked(scope, &implied)?;
        Ok(Self::at(auth))
    }

    /// Records in `presence` who is calling the endpoint at `url`.
    #[must_use]
    pub fn presence(self, presence: Presence, url: &str) -> Self {
        let mut auth = self.0.copy();
        auth.presence = Some(presence.at(url));
        Self::at(auth)
    }

    pub(crate) fn at(auth: RouteAuth) -> Self {
        Self(Arc::new(auth))
    }

    pub(crate) fn auth(&self) -> &Arc<RouteAuth> {
        &self.0
    }
}

stage_layer!(AuthenticateLayer, Authenticate);

impl Stage for AuthenticateLayer {
    const NAME: &'static str = "authenticate";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        let auth = &self.0;
        let other_headers = &auth.authenticator.token_headers;
        call.address = auth.proxies.client_of(call);
        let text = Token::text_in(call.request.headers(), other_headers)?;
        let remembered = call
            .connection
            .as_ref()
            .and_then(|connection| connection.recall_token(text, call.address));
        let is_new = remembered.is_none();
        let token = match remembered {
            Some(token) => token,
            None => {
                let scheduler = auth.limits.shared_scheduler();
                Arc::new(Token::parse(text)?.sent_from(call.address, scheduler))
            }
        };
        token_headers::remove(call.request.headers_mut(), other_headers);

        // Only a request that has to wait for its verdict counts against its address.
        let verdict = {
            let mut verdict = pin!(auth.authenticator.authenticate(&token, &mut call.identity));
            match poll!(&mut verdict) {
                Poll::Ready(verdict) => verdict,
                Poll::Pending => {
                    let _waiting = auth.limits.wait_for_verdict(token.sender())?;
                    // The check may have yielded to let other callers run. Polling it again at once
                    // would undo that.
                    pending!();
                    verdict.await
                }
            }
        };
        if let Err(refusal) = &verdict
            && call.request_id.is_some()
        {
            call.former_holder = auth.authenticator.former_holder(&token, refusal);
        }
        let identity = verdict?;
        tracing::trace!(
            user = identity.user_id(),
            source = identity.source_name(),
            issuer = identity.issuer(),
            "admitted"
        );
        if is_new && let Some(connection) = &call.connection {
            connection.remember_token(&token);
        }
        call.token = Some(Arc::clone(&token));
        watch::serve(auth, token, identity, call, next).await
    }
}
