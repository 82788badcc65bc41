//! Trading one token for another at the issuer of the first.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::base::error::ConfigError;
use crate::base::scopes;
use crate::identity::Identity;
use crate::mcp::refusal::Refusal;
use crate::outbound::client::{Outage, Reply};
use crate::outbound::credentials::ClientCredentials;
use crate::outbound::lookup::Failure;
use crate::outbound::tokens::{ProviderTokens, error_code};
use crate::verifiers::oidc::OidcVerifier;

const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";
const LONGEST_CHALLENGE: usize = 2048;

/// What to ask for, and where.
#[must_use]
#[derive(Default)]
pub struct Exchange {
    is_on_behalf_of: bool,
    audience: Option<String>,
    scopes: Vec<String>,
    issuers: Vec<(String, OidcVerifier, ClientCredentials)>,
}

impl Exchange {
    /// OAuth 2.0 Token Exchange.
    pub fn rfc8693() -> Self {
        Self::default()
    }

    /// Entra ID's variant, which takes scopes and no audience.
    pub fn on_behalf_of() -> Self {
        Self {
            is_on_behalf_of: true,
            ..Self::default()
        }
    }

    /// Whom the new token is for, as the issuer names them.
    pub fn audience(self, audience: impl Into<String>) -> Self {
        Self {
            audience: Some(audience.into()),
            ..self
        }
    }

    /// The new token's scopes.
    pub fn scopes(self, scopes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            scopes: scopes.into_iter().map(Into::into).collect(),
            ..self
        }
    }

    /// Exchanges the tokens of the source named `source` at its `issuer`, as the client `client_id`. For those who
    /// signed in, the client is the one that they signed in through.
    pub fn issuer(
        mut self,
        source: &str,
        issuer: &OidcVerifier,
        client_id: &str,
        secret: Option<&str>,
    ) -> Self {
        let credentials = ClientCredentials {
            id: client_id.to_owned(),
            secret: secret.map(Into::into),
        };
        self.issuers
            .push((source.to_owned(), issuer.clone(), credentials));
        self
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        if self.issuers.is_empty() {
            let fix = "give an [[oidc]] that the route accepts client_id and client_secret_file";
            return Err(ConfigError::new(
                "kind",
                format!("there is no issuer to exchange tokens at: {fix}"),
            ));
        }
        if self.is_on_behalf_of && (self.scopes.is_empty() || self.audience.is_some()) {
            let fix = r#"write scopes = ["api://billing/.default"], and no audience"#;
            return Err(ConfigError::new(
                "scopes",
                format!("Entra ID tells the backend by its scopes: {fix}"),
            ));
        }
        scopes::check("scopes", &self.scopes)
    }

    pub(super) async fn run(
        &self,
        caller: &Identity,
        token: &str,
        client: Option<&ClientCredentials>,
    ) -> Result<ProviderTokens, Failure> {
        let found = self
            .issuers
            .iter()
            .find(|(source, ..)| source == caller.source_name());
        let (_, issuer, usual) = found.ok_or(Refusal::NoUpstreamToken(
            "use a token of its identity provider".into(),
        ))?;
        let mut form = if self.is_on_behalf_of {
            vec![
                ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"),
                ("assertion", token),
                ("requested_token_use", "on_behalf_of"),
            ]
        } else {
            vec![
                (
                    "grant_type",
                    "urn:ietf:params:oauth:grant-type:token-exchange",
                ),
                ("subject_token", token),
                ("subject_token_type", ACCESS_TOKEN),
                ("requested_token_type", ACCESS_TOKEN),
            ]
        };
        let scope = self.scopes.join(" ");
        form.extend(
            self.audience
                .as_deref()
                .map(|audience| ("audience", audience)),
        );
        form.extend((!scope.is_empty()).then_some(("scope", scope.as_str())));
        let nowhere = || {
            Outage::new(
                "the issuer names no token endpoint",
                "check its discovery document",
            )
        };
        let (url, basic) = issuer
            .endpoint("token_endpoint")
            .await?
            .ok_or_else(nowhere)?;
        let reply = client
            .unwrap_or(usual)
            .post(issuer.client(), &url, basic, &form)
            .await?;
        refusal(&reply).map_or_else(|| ProviderTokens::of(&reply), |refusal| Err(refusal.into()))
    }
}

/// A no that is about this caller. Only a challenge makes it a 401, since signing in again mends no other.
fn refusal(reply: &Reply) -> Option<Refusal> {
    let code = error_code(reply);
    let claims = reply.member("claims");
    let is_bearer = ["", "bearer"].contains(&reply.member("token_type").to_lowercase().as_str());
    if reply.status.is_success()
        && (!is_bearer
            || reply
                .member("issued_token_type")
                .ends_with(":refresh_token"))
    {
        return Some(Refusal::NoUpstreamToken(
            "your identity provider sent no bearer token, so tell the operator".into(),
        ));
    }
    if !matches!(reply.status.as_u16(), 400 | 401 | 403)
        || matches!(code.as_str(), "" | "invalid_client")
    {
        return None;
    }
    if (1..=LONGEST_CHALLENGE).contains(&claims.len()) {
        return Some(Refusal::InsufficientClaims(STANDARD.encode(claims)));
    }
    let fix = "let the gateway's client exchange tokens, put it in their `aud`, and check `audience` and `scopes`";
    tracing::warn!(
        received = code,
        fix,
        "an issuer refused to exchange a token"
    );
    Some(Refusal::NoUpstreamToken(
        format!("your identity provider answered {code}, so tell the operator").into(),
    ))
}
