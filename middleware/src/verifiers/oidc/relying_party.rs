//! An issuer as the place where people sign in: its endpoints, its ID tokens and its userinfo.

use std::sync::Arc;

use http::{Method, StatusCode};
use serde_json::Value;
use url::Url;

use super::claims::check_times;
use super::jwt::Jwt;
use super::values::each;
use super::{ClientAuth, OidcVerifier};

use crate::mcp::refusal::Refusal;
use crate::outbound::client::{Client, Outage};
use crate::outbound::discovery::ServerMetadata;
use crate::outbound::lookup::Failure;

use crate::verifiers::remote::invalid;

/// The path of userinfo at Gitea and Forgejo.
const GITEA_USERINFO: &str = "/login/oauth/userinfo";

impl OidcVerifier {
    pub(crate) fn client(&self) -> &Client {
        &self.0.issuer.client
    }

    /// Returns the issuer as it is configured.
    pub(crate) fn name(&self) -> &str {
        &self.0.issuer.locator.issuer
    }

    /// Returns whether `scope_claim` includes a claim such as `roles`, whose values an
    /// administrator assigns and no client can request.
    pub(crate) fn assigns_scopes(&self) -> bool {
        self.0
            .rules
            .scopes
            .claims
            .iter()
            .any(|claim| !matches!(claim.as_str(), "scope" | "scp"))
    }

    /// Returns whether the discovery document lists `scope`. It is false until the document has
    /// been read.
    pub(crate) fn offers(&self, scope: &str) -> bool {
        self.0
            .issuer
            .document
            .load()
            .as_ref()
            .is_some_and(|it| it.lists("scopes_supported", scope) == Some(true))
    }

    /// Returns the discovery document, and fetches it if it is not known yet.
    pub(crate) async fn metadata(&self) -> Result<Arc<ServerMetadata>, Outage> {
        self.0.keep_current();
        let issuer = &self.0.issuer;
        if let Some(document) = issuer.document.load_full() {
            return Ok(document);
        }
        let (document, _) = issuer.locator.find(&issuer.client).await?;
        let document = Arc::new(issuer.accept_document(document)?);
        issuer.document.store(Some(Arc::clone(&document)));
        Ok(document)
    }

    /// Returns the URL of the document's `member` as the gateway reaches it, and how a client sends
    /// its secret there.
    pub(crate) async fn endpoint(
        &self,
        member: &'static str,
    ) -> Result<Option<(Url, ClientAuth)>, Outage> {
        let document = self.metadata().await?;
        let url = document
            .text(member)
            .map(|text| self.0.issuer.locator.endpoint(self.client(), member, text));
        let auth = self.0.client_auth;
        let auth = auth.unwrap_or_else(|| document.token_endpoint_auth());
        Ok(url.transpose()?.map(|url| (url, auth)))
    }

    /// Fails if userinfo says that `token` is no longer valid. It passes at an issuer without
    /// userinfo.
    pub(crate) async fn check_access(&self, token: &str) -> Result<(), Failure> {
        let Some((url, _)) = self.endpoint("userinfo_endpoint").await? else {
            return Ok(());
        };
        let reply = self
            .client()
            .call(Method::GET, &url, |request| request.bearer_auth(token))
            .await?;
        match reply.status {
            StatusCode::UNAUTHORIZED => {
                Err(Refusal::InvalidToken("the provider has ended the sign-in".into()).into())
            }
            StatusCode::OK | StatusCode::FORBIDDEN => Ok(()),
            _ => Err(reply.outage().into()),
        }
    }

    /// Returns the claims of an ID token, after checking its issuer, audience, times and `nonce`.
    pub(super) async fn id_token(
        &self,
        token: &str,
        client_id: &str,
        nonce: Option<&str>,
    ) -> Result<Value, Failure> {
        let claims = self.claims(token).await.map_err(|refusal| match refusal {
            Refusal::ProviderUnavailable(_) => {
                Outage::new("the provider's keys cannot be read", "wait").into()
            }
            refusal => Failure::Rejected(refusal),
        })?;
        let is_for_us = claims["iss"] == self.metadata().await?.issuer()
            && each(&claims["aud"])
                .iter()
                .any(|audience| audience == client_id)
            && (claims["azp"].is_null() || claims["azp"] == client_id)
            && nonce.is_none_or(|nonce| claims["nonce"] == nonce);
        if !is_for_us || check_times(&claims)?.is_none() {
            return Err(invalid(
                "the provider's ID token is not for this sign-in",
                "check `issuer` and client_id",
            )
            .into());
        }
        Ok(claims)
    }

    /// Returns the claims of a JWT from the token endpoint, after checking its signature. A source
    /// that only introspects has no keys, and OpenID Connect lets the endpoint's TLS replace that
    /// check.
    pub(super) async fn claims(&self, token: &str) -> Result<Value, Refusal> {
        let issuer = &self.0.issuer;
        let jwt = Jwt::parse(token)?;
        if !self.0.checks_signatures {
            return jwt.unverified();
        }
        issuer
            .refetch(|| issuer.keys.load().has(jwt.kid.as_deref()))
            .await?;
        jwt.verified(&issuer.keys.load())
    }

    /// Returns the answer of userinfo. It is `None` if there is no such endpoint, or if it refuses
    /// `token`.
    pub(super) async fn user_info(&self, token: &str) -> Result<Option<Value>, Failure> {
        let Some((url, _)) = self.endpoint("userinfo_endpoint").await? else {
            return Ok(None);
        };
        let reply = self
            .client()
            .call(Method::GET, &url, |request| request.bearer_auth(token))
            .await?;
        if reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS {
            return Err(reply.outage().into());
        }
        let profile = reply.json().ok();
        // Gitea renews the tokens of a disabled account, and answers only here with a page that
        // says so.
        if profile.is_none()
            && reply.status == StatusCode::OK
            && url.path().ends_with(GITEA_USERINFO)
        {
            return Err(
                Refusal::InvalidToken("the provider has disabled the account".into()).into(),
            );
        }
        Ok(profile)
    }
}
