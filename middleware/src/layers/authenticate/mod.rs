//! The layer that every credential goes through.

pub(crate) mod watch;

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use futures_util::{pending, poll};
use http::{HeaderMap, HeaderName};

use self::watch::RouteAuth;
use crate::base::error::ConfigError;
use crate::base::headers::is_spelling_of;
use crate::identity::authenticator::Authenticator;
use crate::identity::names::Profile;
use crate::identity::source::{Source, Sources};
use crate::identity::token::Token;
use crate::identity::verifier::Verifier;
use crate::policy::policies::Policies;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

/// Verifies the bearer token, admits its holder, and puts the [`Identity`](crate::Identity) on the request.
/// It also ends responses whose credential dies while they are still open.
///
/// `BearerLayer`, `GitLabPatLayer` and [`SeatTokenLayer`](crate::seat::SeatTokenLayer) are this layer, for one verifier.
#[derive(Clone, Debug)]
pub struct AuthenticateLayer(Arc<RouteAuth>);

impl AuthenticateLayer {
    /// Admits everyone whom `verifier` proves. Fails for a provider where anyone can sign up; give that
    /// one an admission, with [`from_sources`](Self::from_sources).
    pub fn new(verifier: impl Verifier) -> Result<Self, ConfigError> {
        Self::from_sources(Source::new(verifier.kind(), verifier))
    }

    /// Asks each of `sources` in turn, until one claims the token.
    pub fn from_sources(sources: impl Into<Sources>) -> Result<Self, ConfigError> {
        Ok(Self::at(RouteAuth::new(
            Authenticator::new(&sources.into())?,
            watch::DEFAULT_GRACE,
            Policies::default(),
        )))
    }

    /// Applies a backend's naming rules. Give [`StampLayer`](crate::StampLayer) the same profile.
    pub fn profile(self, profile: Profile) -> Self {
        let mut authenticator = self.0.authenticator.clone();
        authenticator.set_profile(Some(profile));
        Self::at(RouteAuth::new(
            authenticator,
            self.0.grace,
            self.0.policies.clone(),
        ))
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
        let others = &self.0.authenticator.token_headers;
        call.address = self.0.proxies.client_of(call);
        let text = Token::text_in(call.request.headers(), others)?;
        let repeated = call
            .connection
            .as_ref()
            .and_then(|connection| connection.recall_token(text, call.address));
        let is_new = repeated.is_none();
        let token = repeated.map_or_else(
            || {
                Token::parse(text).map(|it| {
                    Arc::new(it.sent_from(call.address, self.0.limits.shared_scheduler()))
                })
            },
            Ok,
        )?;
        others
            .iter()
            .for_each(|name| remove_in_any_spelling(call.request.headers_mut(), name));
        let verdict = {
            let mut verdict = pin!(
                self.0
                    .authenticator
                    .authenticate(&token, &mut call.identity)
            );
            match poll!(&mut verdict) {
                Poll::Ready(verdict) => verdict,
                Poll::Pending => {
                    let _waiting = self.0.limits.wait_for_verdict(token.sender())?;
                    // Polling it again at once would cut short a turn that it has yielded.
                    pending!();
                    verdict.await
                }
            }
        };
        let identity = verdict.inspect_err(|refusal| {
            if call.request_id.is_some() {
                call.former_holder = self.0.authenticator.former_holder(&token, refusal);
            }
        })?;
        tracing::trace!(
            user = identity.user_id(),
            source = identity.source_name(),
            issuer = identity.issuer(),
            "admitted"
        );
        call.connection
            .iter()
            .filter(|_| is_new)
            .for_each(|connection| connection.remember_token(&token));
        call.token = Some(Arc::clone(&token));
        watch::serve(&self.0, token, identity, call, next).await
    }
}

fn remove_in_any_spelling(headers: &mut HeaderMap, name: &HeaderName) {
    while let Some(spelling) = headers
        .keys()
        .find(|other| is_spelling_of(other, name))
        .cloned()
    {
        headers.remove(spelling);
    }
}
