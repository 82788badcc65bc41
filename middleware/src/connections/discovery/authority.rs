//! The authorization server and client that a connection's tokens come from.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::outbound::client::{Client, Outage};
use crate::outbound::credentials::{ClientAuth, ClientCredentials};
use crate::outbound::oauth::OAuthClient;

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// An authorization server, and the gateway's client there. It is stored with every connection.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::connections) struct Authority {
    /// `None` if the operator gave only endpoints.
    pub issuer: Option<String>,
    /// Whether the server promises `iss` in every authorization response.
    pub sends_iss: bool,
    pub authorization_endpoint: Url,
    pub token_endpoint: Url,
    pub revocation_endpoint: Option<Url>,
    pub resource: Option<String>,
    pub scopes: Vec<String>,
    pub client_id: String,
    /// The secret of a registration. That of the operator's application is never stored.
    pub client_secret: Option<String>,
    /// Whether the client comes from dynamic registration.
    pub is_registered: bool,
    pub uses_basic: bool,
}

/// What it takes to call one endpoint of an [`Authority`].
pub(in crate::connections) struct Application<'a> {
    pub(super) http: Arc<Client>,
    pub(super) credentials: ClientCredentials,
    pub(super) authority: &'a Authority,
}

impl Authority {
    /// Whether an authorization response with this `iss`, or without one, can be from this server
    /// (RFC 9207).
    pub fn could_have_sent(&self, iss: Option<&str>) -> bool {
        match (iss, &self.issuer) {
            (Some(iss), Some(issuer)) => iss == issuer,
            _ => !self.sends_iss,
        }
    }
}

impl Application<'_> {
    /// Checks that `endpoint` answers at all, with a request that holds no credential.
    pub async fn probe(&self, endpoint: &Url) -> Result<(), Outage> {
        let get = self.http.call(Method::GET, endpoint, |request| {
            request.timeout(PROBE_TIMEOUT)
        });
        let outage = get.await?.outage();
        if outage.may_have_acted() {
            return Err(outage);
        }
        Ok(())
    }

    pub fn client(&self) -> OAuthClient<'_> {
        let auth = if self.authority.uses_basic {
            ClientAuth::Basic
        } else {
            ClientAuth::Form
        };
        OAuthClient::over(&self.http, &self.credentials, auth)
            .resource(self.authority.resource.as_deref())
    }
}
