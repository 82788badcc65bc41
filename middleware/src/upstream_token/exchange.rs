//! Exchanges a caller's token, at its issuer, for a token that is meant for the backend.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::base::error::ConfigError;
use crate::base::scopes;
use crate::identity::Identity;
use crate::mcp::refusal::Refusal;
use crate::outbound::client::Outage;
use crate::outbound::credentials::ClientCredentials;
use crate::outbound::lookup::Failure;
use crate::outbound::oauth::{OAuthClient, OAuthError};
use crate::outbound::tokens::ProviderTokens;
use crate::verifiers::oidc::OidcVerifier;

/// The longest claims challenge that is passed on to a client, in bytes.
const LONGEST_CHALLENGE: usize = 2048;

/// The settings of a token exchange: which token to ask for, and at which issuers.
#[must_use]
#[derive(Default)]
pub struct Exchange {
    is_on_behalf_of: bool,
    audience: Option<String>,
    scopes: Vec<String>,
    issuers: Vec<SourceIssuer>,
}

/// Where the tokens of one source are exchanged, and as which client.
struct SourceIssuer {
    source: String,
    verifier: OidcVerifier,
    credentials: ClientCredentials,
}

impl Exchange {
    /// Starts an exchange by OAuth 2.0 Token Exchange (RFC 8693).
    pub fn rfc8693() -> Self {
        Self::default()
    }

    /// Starts an exchange by Entra ID's on-behalf-of flow, which takes scopes and no audience.
    pub fn on_behalf_of() -> Self {
        Self {
            is_on_behalf_of: true,
            ..Self::default()
        }
    }

    /// Sets the new token's audience, by the name that the issuer has for the backend.
    pub fn audience(self, audience: impl Into<String>) -> Self {
        Self {
            audience: Some(audience.into()),
            ..self
        }
    }

    /// Sets the new token's scopes.
    pub fn scopes(self, scopes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            scopes: scopes.into_iter().map(Into::into).collect(),
            ..self
        }
    }

    /// Exchanges the tokens of the source named `source` at its `issuer`, as the client
    /// `client_id`. For a caller who used the gateway's sign-in, the sign-in's client is used
    /// instead.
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
        self.issuers.push(SourceIssuer {
            source: source.to_owned(),
            verifier: issuer.clone(),
            credentials,
        });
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

    /// Exchanges `caller`'s `token`. `client` replaces the client that is configured for the
    /// caller's source.
    pub(super) async fn run(
        &self,
        caller: &Identity,
        token: &str,
        client: Option<&ClientCredentials>,
    ) -> Result<ProviderTokens, Failure> {
        let source = caller.source_name();
        let Some(issuer) = self.issuers.iter().find(|issuer| issuer.source == source) else {
            return Err(
                Refusal::NoUpstreamToken("use a token of its identity provider".into()).into(),
            );
        };
        let Some((url, auth)) = issuer.verifier.endpoint("token_endpoint").await? else {
            let outage = Outage::new(
                "the issuer names no token endpoint",
                "check its discovery document",
            );
            return Err(outage.into());
        };
        let credentials = client.unwrap_or(&issuer.credentials);
        let oauth = OAuthClient::over(issuer.verifier.client(), credentials, auth);
        let outcome = if self.is_on_behalf_of {
            oauth.exchange_on_behalf_of(&url, token, &self.scopes).await
        } else {
            oauth
                .exchange(&url, token, self.audience.as_deref(), &self.scopes)
                .await
        };
        outcome.map_err(|error| match refusal_for_caller(&error) {
            Some(refusal) => refusal.into(),
            None => error.into(),
        })
    }
}

/// Returns what to tell the caller, if the issuer refused this caller's exchange and not the
/// gateway's client.
///
/// Only a claims challenge becomes a 401, because signing in again fixes no other refusal.
fn refusal_for_caller(error: &OAuthError) -> Option<Refusal> {
    let response = match error {
        OAuthError::Refused(response) => response,
        OAuthError::NotBearer => {
            let cause = "your identity provider sent no bearer token, so tell the operator";
            return Some(Refusal::NoUpstreamToken(cause.into()));
        }
        _ => return None,
    };
    let code = response.safe_code();
    if !matches!(response.status.as_u16(), 400 | 401 | 403)
        || matches!(code.as_str(), "" | "invalid_client")
    {
        return None;
    }
    if let Some(claims) = &response.claims
        && claims.len() <= LONGEST_CHALLENGE
    {
        return Some(Refusal::InsufficientClaims(STANDARD.encode(claims)));
    }
    let fix = "let the gateway's client exchange tokens, put it in their `aud`, and check `audience` and `scopes`";
    tracing::warn!(
        received = code,
        fix,
        "an issuer refused to exchange a token"
    );
    let cause = format!("your identity provider answered {code}, so tell the operator");
    Some(Refusal::NoUpstreamToken(cause.into()))
}
