//! A person's visit to the third party, from the redirect there to the stored tokens.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use url::Url;

use super::discovery::{Authority, ThirdParty};
use super::record::{Grant, Stored};
use super::renewal::is_sendable;
use super::{Connection, Connector, Owner};
use crate::base::clock;
use crate::base::digest::are_equal;
use crate::outbound::client::Outage;
use crate::outbound::oauth::{AuthorizationRequest, OAuthError, random_secret};
use crate::store::retry::{REQUEST_PATIENCE, Retry};
use crate::store::{Record, StoreError};

/// How long a person has at the third party, in seconds.
const LIFETIME: u64 = 15 * 60;

/// A visit that has begun. It is stored under the key of the connection that it will make, so a
/// person has at most one for each route, and nobody else can finish it.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Attempt {
    state: String,
    verifier: String,
    /// Names the browser session that began the visit.
    session: String,
    binding: String,
    authority: Authority,
    /// What the pages do afterwards. It is opaque here.
    next: Option<String>,
    expires_at: u64,
}

/// The parameters with which the third party sends the browser back.
#[derive(Clone, Copy)]
pub(crate) struct Callback<'a> {
    pub state: &'a str,
    pub code: Option<&'a str>,
    pub iss: Option<&'a str>,
}

/// A visit that is over.
pub(crate) struct Returned {
    pub next: Option<String>,
    pub outcome: Result<Connection, AttemptError>,
}

/// The reason why a visit made no connection.
pub(crate) enum AttemptError {
    /// The third party sent no code.
    Declined,
    /// The third party cannot be used. The cause has been logged.
    ThirdParty,
    Store(StoreError),
}

impl Record for Attempt {
    const KIND: &'static str = "connection-attempt";
    const SEALED: bool = true;

    fn expires_at(&self) -> Option<SystemTime> {
        Some(UNIX_EPOCH + Duration::from_secs(self.expires_at))
    }
}

impl From<StoreError> for AttemptError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl Connector {
    /// Begins the visit of `owner` in the browser session `session`, and returns where it leads.
    pub(crate) async fn begin(
        &self,
        owner: Owner<'_>,
        session: &str,
        next: Option<&str>,
    ) -> Result<Url, AttemptError> {
        let third_party = self.0.oauth.as_ref().ok_or(AttemptError::ThirdParty)?;
        let authority = third_party.authority().await;
        let authority = authority.map_err(|outage| self.failed(outage))?;
        let attempts = self.0.store.collection::<Attempt>();
        let key = owner.record_key(&self.0.route);
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            let mut attempt = Attempt {
                state: random_secret(),
                verifier: random_secret(),
                session: session.to_owned(),
                binding: self.0.binding.clone(),
                authority: authority.clone(),
                next: next.map(str::to_owned),
                expires_at: clock::unix() + LIFETIME,
            };
            let earlier = attempts.get(&key).await?;
            // After a double click or in a second tab, either of the two pages can be finished.
            if let Some(earlier) = &earlier
                && earlier.record.session == session
                && earlier.record.authority == authority
            {
                attempt.state.clone_from(&earlier.record.state);
                attempt.verifier.clone_from(&earlier.record.verifier);
            }
            let url = attempt.url(third_party);
            let url = url.map_err(|outage| self.failed(outage))?;
            let is_stored = match earlier {
                Some(mut read) => {
                    read.record = attempt;
                    attempts.replace_quietly(&read).await?
                }
                None => attempts.insert(&key, &attempt).await?,
            };
            if is_stored {
                return Ok(url);
            }
            retry.pause().await?;
        }
    }

    /// Finishes the visit that `owner` began in `session`. Returns `None`, and leaves the code
    /// unused, if `callback` belongs to no such visit.
    pub(crate) async fn finish(
        &self,
        owner: Owner<'_>,
        session: &str,
        callback: Callback<'_>,
    ) -> Result<Option<Returned>, StoreError> {
        let attempts = self.0.store.collection::<Attempt>();
        let Some(mut read) = attempts.get(&owner.record_key(&self.0.route)).await? else {
            return Ok(None);
        };
        let attempt = &mut read.record;
        if !are_equal(attempt.state.as_bytes(), callback.state.as_bytes())
            || attempt.session != session
            || attempt.binding != self.0.binding
        {
            return Ok(None);
        }
        attempt.expires_at = 0;
        if !attempts.replace_quietly(&read).await? {
            return Ok(None);
        }
        Ok(Some(Returned {
            outcome: self.redeem(owner, &read.record, callback).await,
            next: read.record.next,
        }))
    }

    async fn redeem(
        &self,
        owner: Owner<'_>,
        attempt: &Attempt,
        callback: Callback<'_>,
    ) -> Result<Connection, AttemptError> {
        let third_party = self.0.oauth.as_ref().ok_or(AttemptError::ThirdParty)?;
        let authority = &attempt.authority;
        let code = callback.code.ok_or(AttemptError::Declined)?;
        if !authority.could_have_sent(callback.iss) {
            let cause = "the code came back without the third party's `iss`";
            return Err(self.failed(Outage::new(cause, "check `issuer`")));
        }
        let endpoint = &authority.token_endpoint;
        let application = third_party.application(authority, endpoint);
        let application = application.map_err(|outage| self.failed(outage))?;
        let client = application.client();
        let redirect_uri = &third_party.redirect_uri;
        let tokens = match client
            .redeem_code(endpoint, code, &attempt.verifier, redirect_uri)
            .await
        {
            Ok(tokens) if is_sendable(&tokens.access) => tokens,
            Ok(_) => {
                let cause = "the third party's token cannot stand in a header";
                return Err(self.failed(Outage::new(cause, "check token_endpoint")));
            }
            Err(OAuthError::Unavailable(outage)) => return Err(self.failed(outage)),
            Err(error) => {
                if matches!(&error, OAuthError::Refused(it) if it.status == 401) {
                    third_party.forget().await;
                }
                let fix = "check client_id, client_secret_file and the application's redirect URI";
                return Err(self.failed(Outage::new(error.to_string(), fix)));
            }
        };
        let mut stored = Stored::new(owner, &self.0, tokens.access.clone());
        stored.grant = Some(Grant::new(authority.clone(), &tokens));
        Ok(self.put(stored).await?.log_warning())
    }

    fn failed(&self, outage: Outage) -> AttemptError {
        tracing::warn!(
            route = self.0.route,
            received = outage.cause,
            fix = outage.fix,
            "a person could not connect their account"
        );
        AttemptError::ThirdParty
    }
}

impl Attempt {
    fn url(&self, third_party: &ThirdParty) -> Result<Url, Outage> {
        let endpoint = &self.authority.authorization_endpoint;
        let application = third_party.application(&self.authority, endpoint)?;
        let request = AuthorizationRequest {
            redirect_uri: &third_party.redirect_uri,
            scopes: &self.authority.scopes,
            state: &self.state,
            verifier: &self.verifier,
            extra: &[],
        };
        Ok(application.client().authorization_url(endpoint, request))
    }
}
