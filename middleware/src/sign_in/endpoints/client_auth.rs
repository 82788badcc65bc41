//! Authenticates the client of a request to the token or revocation endpoint: by its id alone, by
//! its secret, or by an assertion that it has signed (RFC 7523, section 2.2).

use http::header::AUTHORIZATION;

use super::request::Incoming;
use super::{Endpoints, OAuthError};
use crate::mcp::refusal::Refusal;
use crate::sign_in::Server;
use crate::sign_in::assertion::Assertion;
use crate::sign_in::clients::{Assurance, Authenticated, KeysOfClient};
use crate::sign_in::replay::Spending;
use crate::verifiers::oidc::Jwt;

const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
/// The explicit `typ` that a client's assertion may have.
const JWT_TYPE: &str = "client-authentication+jwt";

impl Endpoints {
    /// Authenticates the client that sent `request`.
    pub(super) async fn client(&self, request: &Incoming) -> Result<Authenticated, OAuthError> {
        if has_assertion(request) {
            return Box::pin(self.client_by_assertion(request)).await;
        }
        let Server { clients, keys, .. } = &*self.server;
        if let Some((id, secret)) = request.client()
            && let Some(client) = clients.authenticate(keys, &id, secret.as_deref())
        {
            return Ok(client);
        }
        Err(OAuthError(
            "invalid_client",
            "The client is unknown, or its secret or assertion is missing or wrong.".into(),
        ))
    }

    /// Uses `assertion` up. `refused` makes the error for one that has been used before.
    pub(super) async fn spend(
        &self,
        assertion: &Assertion<'_>,
        refused: fn(&str) -> OAuthError,
    ) -> Result<(), OAuthError> {
        match self.server.grants.spend(assertion).await? {
            Spending::First => Ok(()),
            Spending::Repeated => Err(refused("its jti has been used before")),
            Spending::TooMany => Err(OAuthError(
                "temporarily_unavailable",
                "Too many of this subject's assertions have been used and not yet expired. Wait, and give them a shorter lifetime.".into(),
            )),
        }
    }

    async fn client_by_assertion(&self, request: &Incoming) -> Result<Authenticated, OAuthError> {
        let jwt = Jwt::parse_as(assertion_in(request)?, JWT_TYPE)
            .map_err(|_| refused("it must be a JWT that is signed with an accepted algorithm"))?;
        let unverified = jwt.unverified().unwrap_or_default();
        let id = unverified["sub"].as_str().unwrap_or_default();
        if request.all("client_id").iter().any(|named| named != id) {
            return Err(refused("its sub is not the client_id"));
        }
        let clients = &self.server.clients;
        let unchecked = |is_outage| Authenticated {
            id: id.to_owned(),
            assurance: Assurance::Public,
            has_unchecked_assertion: is_outage,
        };
        let keys = match clients.keys_of(id, request.address).await {
            KeysOfClient::Known(keys) => keys,
            KeysOfClient::NotFetched => return Ok(unchecked(false)),
            KeysOfClient::Unavailable => return Ok(unchecked(true)),
            KeysOfClient::None => return Err(refused("its client is unknown, or has no keys")),
        };
        let verified = clients.fetcher.verify(&keys, &jwt, request.address).await;
        let claims = verified.map_err(|refusal: Refusal| {
            if refusal.status().is_server_error() {
                return keys_unavailable();
            }
            refused("none of the client's keys signed it")
        })?;

        let issuer = self.server.url.url();
        // Clients that follow OpenID Connect name the token endpoint.
        let endpoint = format!("{issuer}/oauth/token");
        let assertion = Assertion::read(&claims, &[issuer, &endpoint]).map_err(refused)?;
        if assertion.issuer != id {
            return Err(refused("its iss is not its sub"));
        }
        self.spend(&assertion, refused).await?;
        Ok(Authenticated {
            id: id.to_owned(),
            assurance: Assurance::Key,
            has_unchecked_assertion: false,
        })
    }
}

/// Returns whether `request` tries to authenticate its client by an assertion.
pub(super) fn has_assertion(request: &Incoming) -> bool {
    !request.all("client_assertion").is_empty() || !request.all("client_assertion_type").is_empty()
}

/// Returns the error for an assertion that cannot be checked now. It must not end a sign-in.
pub(super) fn keys_unavailable() -> OAuthError {
    OAuthError(
        "temporarily_unavailable",
        "The client's document or keys cannot be fetched. Try again.".into(),
    )
}

/// Returns the client's assertion, which must be its only credential.
fn assertion_in(request: &Incoming) -> Result<&str, OAuthError> {
    if request.headers.contains_key(AUTHORIZATION) || !request.all("client_secret").is_empty() {
        return Err(OAuthError(
            "invalid_request",
            "Authenticate the client in one way: by a secret, or by an assertion.".into(),
        ));
    }
    let kind = super::token::required(request, "client_assertion_type")?;
    if kind != ASSERTION_TYPE {
        return Err(refused(&format!("its type must be {ASSERTION_TYPE}")));
    }
    super::token::required(request, "client_assertion")
}

fn refused(why: &str) -> OAuthError {
    OAuthError(
        "invalid_client",
        format!("The client's assertion is refused: {why}."),
    )
}
