//! An issuer as the place where people sign in: its endpoints, and whom its answer names.

use std::sync::Arc;

use http::{Method, StatusCode};
use serde_json::{Map, Value};
use url::Url;

use super::claims::check_times;
use super::discovery::client_auth;
use super::jwt::Jwt;
use super::values::each;
use super::{ClientAuth, OidcVerifier};
use crate::identity::principal::Principal;
use crate::mcp::refusal::Refusal;
use crate::outbound::client::{Client, Outage};
use crate::outbound::discovery::ServerMetadata;
use crate::outbound::lookup::Failure;
use crate::outbound::tokens::ProviderTokens;
use crate::verifiers::remote::invalid;

impl OidcVerifier {
    pub(crate) fn client(&self) -> &Client {
        &self.0.issuer.client
    }

    /// The issuer as it is configured.
    pub(crate) fn name(&self) -> &str {
        &self.0.issuer.locator.issuer
    }

    /// Whether its tokens' scopes include what an administrator assigns, which no consent can give.
    pub(crate) fn assigns_scopes(&self) -> bool {
        self.0
            .rules
            .scopes
            .claims
            .iter()
            .any(|claim| !matches!(claim.as_str(), "scope" | "scp"))
    }

    /// Whether its discovery document, once that is read, lists `scope`.
    pub(crate) fn offers(&self, scope: &str) -> bool {
        self.0
            .issuer
            .document
            .load()
            .as_ref()
            .is_some_and(|it| it.lists("scopes_supported", scope) == Some(true))
    }

    pub(crate) async fn metadata(&self) -> Result<Arc<ServerMetadata>, Outage> {
        self.0.keep_current();
        let issuer = &self.0.issuer;
        if let Some(document) = issuer.document.load_full() {
            return Ok(document);
        }
        let document = Arc::new(
            issuer
                .locator
                .check(issuer.locator.find(&issuer.client).await?.0)?,
        );
        issuer.document.store(Some(Arc::clone(&document)));
        Ok(document)
    }

    /// The endpoint `member` as the gateway reaches it, and whether it takes Basic authentication.
    pub(crate) async fn endpoint(
        &self,
        member: &'static str,
    ) -> Result<Option<(Url, bool)>, Outage> {
        let document = self.metadata().await?;
        let url = document
            .text(member)
            .map(|text| self.0.issuer.locator.endpoint(self.client(), member, text));
        Ok(url
            .transpose()?
            .map(|url| (url, client_auth(&document) == ClientAuth::Basic)))
    }

    /// Whom `tokens` name, with the scopes in the access token. `None` if they say too little. A `nonce` marks a new
    /// sign-in, which needs an ID token.
    ///
    /// The source's claims are chosen for access tokens, so where that is a JWT its claims count first.
    pub(crate) async fn person(
        &self,
        tokens: &ProviderTokens,
        client_id: &str,
        nonce: Option<&str>,
    ) -> Result<Option<(Principal, Vec<String>)>, Failure> {
        let identity = match (&tokens.id_token, nonce) {
            (Some(token), _) => Some(self.id_token(token, client_id, nonce).await?),
            (None, Some(_)) => {
                return Err(
                    invalid("the provider sent no ID token", "put openid in `scopes`").into(),
                );
            }
            (None, None) => None,
        };
        let issuer = &self.0.issuer;
        let is_ours = |claims: &Value| {
            claims["iss"]
                .as_str()
                .is_some_and(|name| issuer.is_called(name))
        };
        let access = match self.claims(&tokens.access).await {
            Err(outage @ Refusal::ProviderUnavailable(_)) => return Err(outage.into()),
            claims => claims.ok().filter(is_ours),
        };
        let profile = if access.is_none() {
            self.user_info(&tokens.access).await?
        } else {
            None
        };
        let profile = profile.filter(|profile| {
            identity
                .as_ref()
                .is_none_or(|identity| identity["sub"] == profile["sub"])
        });
        let is_partial = identity.is_none() && access.is_none();

        let mut claims = Map::new();
        // Okta's ID tokens have in `sub` what its access tokens have in `uid`.
        if let Some(identity) = identity
            .as_ref()
            .filter(|_| self.0.rules.naming.subject.as_deref() == Some("uid"))
        {
            claims.insert("uid".into(), identity["sub"].clone());
        }
        for part in [profile, identity, access] {
            claims.extend(
                part.and_then(|part| part.as_object().cloned())
                    .unwrap_or_default(),
            );
        }
        let claims = Value::Object(claims);
        match self
            .0
            .rules
            .person(&issuer.name(), &claims, issuer.sends_usernames())
        {
            // Many put groups into ID tokens alone, and send none with a refresh.
            Ok(person) if is_partial && !person.groups_known() => Ok(None),
            Ok(person) => Ok(Some((person, self.0.rules.scopes.read(&claims).0))),
            Err(_) if is_partial => Ok(None),
            Err(refusal) => Err(refusal.into()),
        }
    }

    /// `Err` unless the provider still takes `token`, as far as it can be asked.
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

    async fn id_token(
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

    /// A source that only introspects has no keys. OpenID lets the token endpoint's TLS stand in for them.
    async fn claims(&self, token: &str) -> Result<Value, Refusal> {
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

    async fn user_info(&self, token: &str) -> Result<Option<Value>, Outage> {
        let Some((url, _)) = self.endpoint("userinfo_endpoint").await? else {
            return Ok(None);
        };
        let reply = self
            .client()
            .call(Method::GET, &url, |request| request.bearer_auth(token))
            .await?;
        if reply.status.is_server_error() || reply.status == StatusCode::TOO_MANY_REQUESTS {
            return Err(reply.outage());
        }
        Ok(reply.json().ok())
    }
}
