//! Serves `/oauth/token` and `/oauth/revoke`.

use http::Response;

use super::client_auth::{has_assertion, keys_unavailable};
use super::client_credentials::CLIENT_CREDENTIALS;
use super::identity_assertion::JWT_BEARER;
use super::request::Incoming;
use super::route::Route;
use super::{Endpoints, OAuthError, json};
use crate::base::body::Body;
use crate::base::clock;
use crate::identity::agents;
use crate::mcp::refusal::Refusal;
use crate::sign_in::clients::{Assurance, Authenticated};
use crate::sign_in::grant::Grant;
use crate::sign_in::grants::Loaded;
use crate::sign_in::keys::{ACCESS, CODE, GrantId, REFRESH, digest, encode, is_same};
use crate::sign_in::redirects::Redirect;
use crate::store::StoreError;

const PARAMETERS: [&str; 6] = [
    "grant_type",
    "code",
    "code_verifier",
    "redirect_uri",
    "refresh_token",
    "scope",
];

impl Endpoints {
    pub(super) async fn token(&self, request: &Incoming) -> Result<Response<Body>, OAuthError> {
        if PARAMETERS.iter().any(|name| request.is_repeated(name)) {
            return Err(OAuthError(
                "invalid_request",
                "Send each parameter once.".into(),
            ));
        }
        self.server.start_reviews();
        match required(request, "grant_type")? {
            "authorization_code" => self.redeem(request, &self.client(request).await?).await,
            "refresh_token" => self.refresh(request, &self.client(request).await?).await,
            CLIENT_CREDENTIALS if self.exchange.has_seats() => {
                Box::pin(self.client_credentials(request)).await
            }
            JWT_BEARER if self.takes_identity_assertions() => {
                Box::pin(self.redeem_assertion(request)).await
            }
            _ => self.exchange.token(request).await,
        }
    }

    /// Ends the whole grant of an access or refresh token. As RFC 7009 requires, an unknown token
    /// succeeds too.
    pub(super) async fn revoke(&self, request: &Incoming) -> Result<Response<Body>, OAuthError> {
        if request
            .get("token")
            .is_some_and(|token| token.starts_with(agents::PREFIX))
        {
            return self.exchange.revoke(request).await;
        }
        let client = self.client(request).await?;
        let token = required(request, "token")?;
        let server = &self.server;
        if let Some(parts) = server
            .keys
            .minted(REFRESH, token)
            .or_else(|| server.keys.minted(ACCESS, token))
            && let Some(Loaded { grant, .. }) = server.grants.load(&encode(parts.grant)).await?
        {
            if grant.client.id != client.id {
                return Err(invalid_grant("The token was issued to another client."));
            }
            server.end(&grant, "by-client").await?;
        }
        Ok(json(&serde_json::json!({})))
    }

    /// Returns the route of `grant`, which must belong to `client` and to the resource that the
    /// request names.
    pub(super) fn route_of_grant(
        &self,
        grant: &Grant,
        client: &Authenticated,
        request: &Incoming,
    ) -> Result<&Route, OAuthError> {
        if grant.client.id == client.id && grant.client.assurance == Assurance::Key {
            if client.has_unchecked_assertion {
                return Err(keys_unavailable());
            }
            if client.assurance == Assurance::Public && !has_assertion(request) {
                let why = "This sign-in needs the client's assertion: use private_key_jwt.";
                return Err(OAuthError("invalid_client", why.into()));
            }
        }
        // A client that is no longer listed must not get by without the secret that it needed.
        if grant.client.id != client.id || client.assurance < grant.client.assurance {
            return Err(ended());
        }
        let mut routes = self.routes.iter();
        let route = routes.find(|route| route.resource == grant.resource);
        let route = route.ok_or_else(ended)?;
        for url in request.all("resource") {
            if !route.is_at(url) && url.trim_end_matches('/') != self.server.url.url() {
                return Err(OAuthError(
                    "invalid_target",
                    "The grant is for another resource. Sign in for this one.".into(),
                ));
            }
        }
        Ok(route)
    }

    /// Adds a new pair of tokens to the grant, saves it, and returns the token reply. Returns
    /// `None` if someone else has changed the grant since it was loaded. The access token lasts at
    /// most `lifetime` seconds.
    pub(super) async fn issue(
        &self,
        id: &GrantId,
        loaded: &mut Loaded,
        scopes: Vec<String>,
        mut lifetime: u64,
        presented: Option<&str>,
    ) -> Result<Option<Response<Body>>, StoreError> {
        let server = &self.server;
        let now = clock::unix();
        let scope = scopes.join(" ");
        if let Some(time) = loaded.grant.renew_by {
            // A busy client then refreshes before the provider's refresh token lapses.
            lifetime = lifetime.min(time.saturating_sub(now) / 2);
        }
        let lifetime = lifetime
            .max(1)
            .min(loaded.grant.expires_at.saturating_sub(now));
        // `now` is rounded down, and a client counts the whole lifetime from here.
        let expires_at = (now + lifetime + 1).min(loaded.grant.expires_at);
        let [access, refresh] = loaded.grant.issue(
            &server.keys,
            id,
            (expires_at, scopes),
            presented,
            server.refresh_grace,
        );
        let mut reply = serde_json::json!({"access_token": access, "token_type": "Bearer", "expires_in": lifetime, "refresh_token": refresh});
        if !scope.is_empty() {
            reply["scope"] = scope.into();
        }
        if !server.grants.save(loaded).await? {
            return Ok(None);
        }
        Ok(Some(json(&reply)))
    }

    /// Ends `grant`, and returns the error that tells its client to sign in again.
    pub(super) async fn end(&self, grant: &Grant, reason: &'static str) -> OAuthError {
        match self.server.end(grant, reason).await {
            Ok(()) => ended(),
            Err(error) => error.into(),
        }
    }

    /// Serves the `authorization_code` grant. Redeeming a code twice ends its grant.
    async fn redeem(
        &self,
        request: &Incoming,
        client: &Authenticated,
    ) -> Result<Response<Body>, OAuthError> {
        let code = required(request, "code")?;
        let verifier = required(request, "code_verifier")?;
        let parts = self
            .server
            .keys
            .minted(CODE, code)
            .ok_or_else(|| invalid_grant("The code is unknown."))?;
        let id = encode(parts.grant);
        let (mut loaded, link) = self.server.linked(&id).await?.ok_or_else(ended)?;
        let grant = &mut loaded.grant;
        let route = self.route_of_grant(grant, client, request)?;
        let is_same_redirect =
            |uri| Redirect::parse(uri).is_some_and(|uri| uri.0.as_str() == grant.redirect);
        // PKCE is checked before reuse. Otherwise a code from a browser's history could end the
        // grant.
        if !(43..=128).contains(&verifier.len())
            || !is_same(&grant.code.challenge, digest(verifier))
        {
            return Err(invalid_grant(
                "The code_verifier does not match the code_challenge.",
            ));
        }
        if std::mem::replace(&mut grant.code.is_spent, true) {
            return Err(self.end(grant, "code-reused").await);
        }
        if !is_same(&grant.code.digest, digest(code)) || parts.expires_at <= clock::unix() {
            return Err(invalid_grant("The code has expired. Sign in again."));
        }
        if !request.get("redirect_uri").is_none_or(is_same_redirect) {
            return Err(invalid_grant(
                "The redirect_uri is not that of the authorization request.",
            ));
        }
        if self.lifetime(grant) <= self.server.token_ttl / 2 {
            self.judge_again(grant, &link, route).await?;
        }
        grant.expires_at = clock::unix() + self.server.grant_ttl;
        grant.client.assurance = client.assurance;
        let principal = self.server.principal(grant, &grant.scopes);
        grant.keep_scopes(principal.scopes());
        let scopes = grant.scopes.clone();
        let lifetime = self.lifetime(grant);
        match self
            .issue(&parts.grant, &mut loaded, scopes, lifetime, None)
            .await?
        {
            Some(response) => Ok(response),
            None => Err(self.end(&loaded.grant, "code-reused").await),
        }
    }
}

impl From<StoreError> for OAuthError {
    fn from(error: StoreError) -> Self {
        Refusal::from(error).into()
    }
}

pub(super) fn required<'a>(request: &'a Incoming, name: &str) -> Result<&'a str, OAuthError> {
    request
        .get(name)
        .ok_or_else(|| OAuthError("invalid_request", format!("Send {name} once, in a form.")))
}

pub(super) fn invalid_grant(why: &str) -> OAuthError {
    OAuthError("invalid_grant", why.to_owned())
}

pub(super) fn ended() -> OAuthError {
    invalid_grant("This sign-in has ended, or is another client's. Sign in again.")
}
