//! Asks the issuer about a token by RFC 7662 introspection.

use std::sync::Arc;

use http::StatusCode;
use serde_json::{Map, Value};
use url::Url;

use super::ClientAuth;
use super::claims::ClaimRules;
use super::issuer::Issuer;
use crate::identity::principal::Principal;
use crate::mcp::refusal::Refusal;
use crate::outbound::client::{Outage, Reply};
use crate::outbound::credentials::ClientCredentials;
use crate::outbound::discovery::ServerMetadata;
use crate::outbound::lookup::{CachedLookup, Failure};
use crate::outbound::oauth::OAuthClient;
use crate::verifiers::remote::invalid;

pub struct Introspection {
    pub lookup: Arc<CachedLookup<Principal>>,
    pub client: ClientCredentials,
    pub auth: Option<ClientAuth>,
    pub url: Option<Url>,
}

impl Introspection {
    /// Asks the issuer about `token`, and returns its holder.
    pub async fn ask(
        &self,
        issuer: &Issuer,
        rules: &ClaimRules,
        token: &str,
    ) -> Result<Principal, Failure> {
        let claims = self.active_claims(issuer, token).await?;
        Ok(rules.principal(&issuer.name(), &claims, issuer.sends_usernames())?)
    }

    /// Returns the issuer's answer about `token`, or a refusal if the token is not active there.
    pub async fn active_claims(&self, issuer: &Issuer, token: &str) -> Result<Value, Failure> {
        let reply = self
            .send(issuer, issuer.document.load_full().as_deref(), token)
            .await?;
        if is_about_the_token(&reply) {
            let fix = r#"if it is a JWT, set validate = "auto": some providers introspect only opaque tokens"#;
            return Err(invalid("the provider does not introspect it", fix).into());
        }
        let claims = Value::Object(reply.json::<Map<String, Value>>()?);
        if claims["active"] != true {
            let fix = "get a new token; Keycloak also says this unless client_id is among the token's audiences";
            return Err(invalid("the provider says that it is not active", fix).into());
        }
        let received = &claims["iss"];
        let is_ours = received
            .as_str()
            .is_some_and(|name| issuer.locator.may_be(name));
        if !received.is_null() && !is_ours {
            let expected = issuer.name();
            let fix = "set `issuer` to the token's `iss` exactly, a final slash included";
            tracing::warn!(expected, %received, fix, "an introspected token names another issuer");
            return Err(
                Refusal::InvalidToken("this route does not trust its issuer".into()).into(),
            );
        }
        Ok(claims)
    }

    /// Sends the introspection request. A refusal of the gateway's own credentials is an outage,
    /// because no caller can fix it.
    pub async fn send(
        &self,
        issuer: &Issuer,
        document: Option<&ServerMetadata>,
        token: &str,
    ) -> Result<Reply, Outage> {
        let url = match (
            &self.url,
            document.and_then(|document| document.text("introspection_endpoint")),
        ) {
            (Some(url), _) => url.clone(),
            (None, Some(text)) => {
                issuer
                    .locator
                    .endpoint(&issuer.client, "introspection_endpoint", text)?
            }
            (None, None) => {
                let fix = "set introspection_url, or remove client_id if the provider has no introspection";
                return Err(Outage::new(
                    "the discovery document has no introspection_endpoint",
                    fix,
                ));
            }
        };
        let auth = self
            .auth
            .or(document.map(ServerMetadata::introspection_endpoint_auth))
            .unwrap_or(ClientAuth::Basic);
        let reply = OAuthClient::over(&issuer.client, &self.client, auth)
            .introspect(&url, token)
            .await?;
        if matches!(
            reply.status,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN
        ) || (reply.status == StatusCode::BAD_REQUEST
            && reply.member("error").ends_with("_client"))
        {
            let cause = format!(
                "the provider refused the client {:?} or its client secret: {}",
                self.client.id,
                reply.outage().cause
            );
            let fix = "check client_id, client_secret_file and client_auth, and that the client may introspect";
            return Err(Outage {
                is_lasting: true,
                ..Outage::new(cause, fix)
            });
        }
        Ok(reply)
    }
}

/// Returns whether an error reply refuses the token, and not the gateway's request.
pub fn is_about_the_token(reply: &Reply) -> bool {
    reply.status == StatusCode::BAD_REQUEST
        && matches!(
            reply.member("error").as_str(),
            "unsupported_token_type" | "invalid_token"
        )
}
