//! The ways in which an OAuth request fails, and what each means for the person who is signing in.

use std::fmt;

use http::StatusCode;

use crate::mcp::refusal::Refusal;
use crate::outbound::lookup::Failure;
use crate::outbound::outage::Outage;

/// The error codes that are about the person or their grant. Any other is about our client, or is
/// temporary.
const GRANT_ERRORS: [&str; 8] = [
    "access_denied",
    "bad_refresh_token",
    "bad_verification_code",
    "consent_required",
    "interaction_required",
    "invalid_grant",
    "login_required",
    "unverified_user_email",
];

/// The error codes that are about the client's own registration, or about the provider's health.
const CLIENT_ERRORS: [&str; 8] = [
    "incorrect_client_credentials",
    "invalid_client",
    "redirect_uri_mismatch",
    "server_error",
    "slow_down",
    "temporarily_unavailable",
    "unauthorized_client",
    "unsupported_grant_type",
];

/// The descriptions with which Gitea sends `unauthorized_client` for a bad code or refresh token.
/// It uses the same error code for a wrong secret.
const GITEA_GRANT_ERRORS: [&str; 3] = [
    "client is not authorized",
    "token was already used",
    "unable to parse refresh token",
];

/// The reason why an OAuth request failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OAuthError {
    /// The provider answered with an OAuth error, which repeating the request will not change.
    #[error("the provider refused: {0}")]
    Refused(#[source] ErrorResponse),
    /// The provider could not be reached, is overloaded, or sent something other than an OAuth
    /// response.
    #[error(transparent)]
    Unavailable(#[from] Outage),
    /// The provider issued something other than a bearer access token.
    #[error("the provider sent no bearer token")]
    NotBearer,
    /// Nobody entered the user code of a device flow before it expired.
    #[error("the code expired before anyone entered it")]
    DeviceCodeExpired,
}

/// An error response by RFC 6749, section 5.2.
///
/// The fields are the provider's own text. They may quote a token or hold control characters, so
/// keep them out of logs.
#[derive(thiserror::Error)]
#[error("{}", self.safe_code())]
#[non_exhaustive]
pub struct ErrorResponse {
    /// The HTTP status. GitHub sends its errors with 200.
    pub status: StatusCode,
    /// The `error` member, such as `invalid_grant`.
    pub code: String,
    /// The `error_description` member.
    pub description: Option<String>,
    /// The `claims` member, with which Entra ID asks for a new sign-in that meets more conditions.
    pub claims: Option<String>,
}

impl ErrorResponse {
    /// Returns whether the error is about the person or their grant, so that they have to sign in
    /// again.
    pub fn is_about_the_grant(&self) -> bool {
        let description = self.description.as_deref().unwrap_or_default();
        GRANT_ERRORS.contains(&self.code.as_str())
            || (self.code == "unauthorized_client" && GITEA_GRANT_ERRORS.contains(&description))
    }

    /// Returns whether the error, as the answer to a refresh, means that the refresh token will
    /// never work again.
    ///
    /// Providers have many codes for that, such as Auth0's `mfa_required` and Dex's
    /// `invalid_request`. So every error counts that is not about the client's own registration, and
    /// that has a status with which providers refuse. A 404 comes from a wrong path, a realm that is
    /// being restored, or an application that GitHub does not know.
    pub fn ends_refresh_token(&self) -> bool {
        let description = self.description.as_deref().unwrap_or_default();
        let is_about_the_client =
            CLIENT_ERRORS.contains(&self.code.as_str()) || description.contains("client_secret");
        let is_refusal = matches!(self.status.as_u16(), 200 | 400 | 403);
        self.is_about_the_grant() || (is_refusal && !is_about_the_client)
    }

    /// Returns up to 40 letters and underscores of the code, which is safe to log or to show to a
    /// caller.
    pub fn safe_code(&self) -> String {
        self.code
            .chars()
            .filter(|char| char.is_ascii_alphabetic() || *char == '_')
            .take(40)
            .collect()
    }

    /// Returns whether the provider is only overloaded or broken for now, so that the request may
    /// be repeated.
    pub(super) fn is_temporary(&self) -> bool {
        let is_busy = self.status.is_server_error() || self.status == StatusCode::TOO_MANY_REQUESTS;
        // Auth0 sends the device flow's `slow_down` with 429.
        is_busy && !self.is_about_the_grant() && self.code != "slow_down"
    }
}

impl fmt::Debug for ErrorResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorResponse")
            .field("status", &self.status)
            .field("code", &self.safe_code())
            .finish_non_exhaustive()
    }
}

/// Decides whether a failed token request ends the caller's sign-in (401), or is the operator's
/// problem (503).
impl From<OAuthError> for Failure {
    fn from(error: OAuthError) -> Self {
        let response = match error {
            OAuthError::Refused(response) => response,
            OAuthError::Unavailable(outage) => return outage.into(),
            other => return Outage::new(other.to_string(), "check the provider").into(),
        };
        if response.is_about_the_grant() {
            return Refusal::InvalidToken("the provider does not accept this sign-in".into())
                .into();
        }
        let code = response.safe_code();
        let fix = match code.as_str() {
            // Keycloak sends this code when a person may not have an offline token.
            "not_allowed" => "give people the role offline_access, or leave that out of `scopes`",
            _ => "check client_id, client_secret_file, scopes and the application's redirect URI",
        };
        let cause = format!("the provider refused the gateway's application: {code}");
        let mut outage = Outage::new(cause, fix);
        outage.is_lasting = true;
        outage.into()
    }
}
