//! Serves the `jwt-bearer` grant for identity assertions (ID-JAG), with which a provider lets a
//! client act for a person. Nobody is asked for consent, and there is no refresh token.

use std::time::Duration;

use http::Response;
use serde_json::Value;

use super::request::Incoming;
use super::route::is_url_of;
use super::token::required;
use super::{Endpoints, OAuthError};
use crate::base::body::Body;
use crate::gate::Gate;
use crate::identity::agents::{Delegation, DelegationError, Root};
use crate::identity::principal::Principal;
use crate::identity::principal::stored::Person;
use crate::identity::verifier::Verifier;
use crate::mcp::refusal::Refusal;
use crate::sign_in::assertion::Assertion;
use crate::sign_in::clients::{Assurance, Authenticated, short_id};
use crate::verifiers::oidc::{ID_JAG, Jwt, OidcVerifier};

pub(super) const JWT_BEARER: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";
pub(super) const ID_JAG_PROFILE: &str = "urn:ietf:params:oauth:grant-profile:id-jag";

impl Endpoints {
    /// Returns whether some issuer's identity assertions are accepted.
    pub(super) fn takes_identity_assertions(&self) -> bool {
        !self.server.asserting_issuers.read().is_empty()
    }

    /// Issues a token for the person whom the request's assertion names.
    pub(super) async fn redeem_assertion(
        &self,
        request: &Incoming,
    ) -> Result<Response<Body>, OAuthError> {
        let client = self.confidential_client(request).await?;
        let jwt = Jwt::parse_as(required(request, "assertion")?, ID_JAG)
            .ok()
            .filter(|jwt| jwt.kind == ID_JAG)
            .ok_or_else(|| refused("it must be a signed JWT whose typ is oauth-id-jag+jwt"))?;
        // These two only choose the keys. They are in the claims that those keys then verify.
        let unverified = jwt.unverified().unwrap_or_default();
        let gate = self.gate_named_in(&unverified["resource"], request)?;
        let (source, issuer) = self.issuer_at(gate, &unverified["iss"])?;

        let verified = issuer.read_identity_assertion(&jwt).await;
        let (claims, person) = verified.map_err(not_granted)?;
        let assertion = Assertion::read(&claims, &[self.server.url.url()]).map_err(refused)?;
        if claims["client_id"].as_str().map(short_id).as_ref() != Some(&client.id) {
            return Err(refused("it was issued to another client"));
        }
        // The token would not carry the actor, and so would pass the rules that deny it.
        if !claims["act"].is_null() {
            return Err(refused("it has an act claim, which is not supported"));
        }

        let root = Root::Person {
            source,
            scopes: granted_scopes(gate, &person, request.get("scope"))?,
            person: Box::new(Person::of(&person)),
            application: client.id.clone(),
            client: Some(client.id),
        };
        let terms = Delegation::unnamed().ttl(Duration::from_secs(self.server.token_ttl));
        let token = gate
            .issue(root, &terms)
            .await
            .map_err(|error| match error {
                DelegationError::Refused(refusal) => not_granted(refusal),
                error => error.into(),
            })?;
        // Last, so that nothing is stored for a person who may not enter.
        self.spend(&assertion, refused).await?;
        Ok(self.exchange.reply(gate, &token))
    }

    /// Authenticates a client that has a secret or keys. Anyone could name a public client, and so
    /// use an assertion that was issued to it.
    async fn confidential_client(&self, request: &Incoming) -> Result<Authenticated, OAuthError> {
        let client = self.client(request).await?;
        if client.has_unchecked_assertion {
            return Err(super::client_auth::keys_unavailable());
        }
        if client.assurance < Assurance::Secret {
            let why = "An identity assertion needs a client with a secret or with private_key_jwt.";
            return Err(OAuthError("invalid_client", why.into()));
        }
        Ok(client)
    }

    /// Returns the one gate that both the assertion's `resource` claim and the request name.
    fn gate_named_in(&self, claim: &Value, request: &Incoming) -> Result<&Gate, OAuthError> {
        let asserted = match claim {
            Value::Null => return Err(refused("it has no resource")),
            Value::Array(all) => all.as_slice(),
            one => std::slice::from_ref(one),
        };
        let mut named = self.exchange.gates.iter().filter(|gate| {
            let is_gates = |url: &str| is_url_of(url, gate.auth.authenticator.resource());
            asserted.iter().filter_map(Value::as_str).any(is_gates)
                && request.all("resource").iter().all(|url| is_gates(url))
        });
        match (named.next(), named.next()) {
            (Some(gate), None) => Ok(gate),
            _ => Err(OAuthError(
                "invalid_target",
                "The assertion and the request must agree on one of this server's MCP endpoints as resource.".into(),
            )),
        }
    }

    /// Returns the name and the verifier of the source at `gate` that takes the assertions of `iss`.
    fn issuer_at(&self, gate: &Gate, iss: &Value) -> Result<(String, OidcVerifier), OAuthError> {
        let issuers = self.server.asserting_issuers.read();
        for source in gate.auth.authenticator.sources() {
            if let Some(verifier) = issuers.get(source.name())
                && verifier.may_trust(iss.as_str().unwrap_or_default())
            {
                return Ok((source.name().to_owned(), verifier.clone()));
            }
        }
        Err(refused("its resource takes no assertions from its issuer"))
    }
}

/// Returns the assertion's scopes, or those of the `asked` and the required ones that they give.
fn granted_scopes(
    gate: &Gate,
    person: &Principal,
    asked: Option<&str>,
) -> Result<Vec<String>, OAuthError> {
    let Some(asked) = asked else {
        return Ok(person.scopes().to_vec());
    };
    let authenticator = &gate.auth.authenticator;
    let implied = authenticator.route_scopes.as_deref();
    let is_given = |scope: &&str| {
        let mut given = person.scopes().iter();
        given.any(|it| it == scope || implied.is_some_and(|table| table.implies(it, scope)))
    };
    let mut scopes: Vec<&str> = asked.split(' ').filter(is_given).collect();
    if scopes.is_empty() {
        return Err(lacks_scope());
    }
    let required = authenticator.audience.iter().flat_map(|it| &it.scopes);
    scopes.extend(required.map(String::as_str).filter(is_given));
    scopes.sort_unstable();
    scopes.dedup();
    Ok(scopes.into_iter().map(str::to_owned).collect())
}

/// Returns the error for an assertion whose issuer or person is refused, or cannot be checked now.
fn not_granted(refusal: Refusal) -> OAuthError {
    match refusal {
        Refusal::InsufficientScope(_) => lacks_scope(),
        Refusal::InvalidToken(cause) => refused(&cause),
        outage if outage.status().is_server_error() => outage.into(),
        other => refused(&format!("its person may not enter ({})", other.reason())),
    }
}

fn lacks_scope() -> OAuthError {
    let why = "The assertion lacks the scopes that were asked for, or that the resource requires.";
    OAuthError("invalid_scope", why.into())
}

fn refused(why: &str) -> OAuthError {
    OAuthError("invalid_grant", format!("The assertion is refused: {why}."))
}
