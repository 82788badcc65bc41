//! The authorization code flow, always with PKCE (RFC 7636).

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use url::Url;

use super::{OAuthClient, OAuthError};
use crate::base::digest::sha256;
use crate::outbound::tokens::ProviderTokens;

/// The parameters of one sign-in through a browser.
#[derive(Clone, Copy)]
pub struct AuthorizationRequest<'a> {
    /// Where the provider sends the browser afterwards.
    pub redirect_uri: &'a str,
    /// The scopes to ask for.
    pub scopes: &'a [String],
    /// An unguessable value that the provider sends back. Check it when the browser returns.
    pub state: &'a str,
    /// The PKCE verifier, such as a [`random_secret`]. Only its hash goes into the URL.
    pub verifier: &'a str,
    /// Further parameters, such as `nonce` and `prompt`.
    pub extra: &'a [(&'a str, &'a str)],
}

impl OAuthClient<'_> {
    /// Returns the URL that the browser has to open. Any query of `authorization_endpoint` is kept.
    pub fn authorization_url(
        &self,
        authorization_endpoint: &Url,
        request: AuthorizationRequest<'_>,
    ) -> Url {
        let mut url = authorization_endpoint.clone();
        let mut query = url.query_pairs_mut();
        query.append_pair("response_type", "code");
        query.append_pair("client_id", &self.credentials.id);
        query.append_pair("redirect_uri", request.redirect_uri);
        let scope = request.scopes.join(" ");
        if !scope.is_empty() {
            query.append_pair("scope", &scope);
        }
        query.append_pair("state", request.state);
        query.append_pair("code_challenge", &challenge(request.verifier));
        query.append_pair("code_challenge_method", "S256");
        if let Some(resource) = self.resource {
            query.append_pair("resource", resource);
        }
        query.extend_pairs(request.extra);
        drop(query);
        url
    }

    /// Exchanges the `code` that the browser brought back for tokens. `verifier` and `redirect_uri`
    /// are those of the [`AuthorizationRequest`].
    ///
    /// # Errors
    ///
    /// Fails if the provider refuses the code or the client, or gives no usable answer.
    pub async fn redeem_code(
        &self,
        token_endpoint: &Url,
        code: &str,
        verifier: &str,
        redirect_uri: &str,
    ) -> Result<ProviderTokens, OAuthError> {
        let form = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", verifier),
            ("redirect_uri", redirect_uri),
        ];
        self.request(token_endpoint, &form).await?.tokens()
    }
}

/// Returns 256 random bits as 43 URL-safe characters, for a PKCE verifier, a `state` or a `nonce`.
pub fn random_secret() -> String {
    let mut bytes = [0; 32];
    // aws-lc ends the process if the system has no randomness, so this never returns an error.
    let _ = aws_lc_rs::rand::fill(&mut bytes);
    URL_SAFE_NO_PAD.encode(bytes)
}

/// Returns the S256 challenge for a PKCE verifier.
pub(super) fn challenge(verifier: &str) -> String {
    URL_SAFE_NO_PAD.encode(sha256(verifier))
}
