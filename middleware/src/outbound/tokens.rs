//! The tokens that a provider's token endpoint issues.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The tokens from one successful token request. The type has no `Debug`, so that they cannot reach
/// a log.
///
/// Grants store this type in its serialized form, so the names of its serialized fields must not
/// change.
#[derive(Clone, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct ProviderTokens {
    /// The access token.
    pub access: String,
    /// The refresh token, if the provider sent one.
    pub refresh: Option<String>,
    /// When the access token expires, in Unix time.
    pub expires_at: Option<u64>,
    /// The scopes that the provider says it granted. `None` means that it did not say.
    pub scopes: Option<Vec<String>>,
    /// The OpenID Connect ID token, which has not been verified. It is not serialized.
    #[serde(skip)]
    pub id_token: Option<String>,
    /// The access token's lifetime at the moment when it was issued. It is not serialized.
    #[serde(skip)]
    pub lifetime: Option<Duration>,
    /// The refresh token's lifetime at the moment when it was issued, if the provider named one. It
    /// is not serialized.
    #[serde(skip)]
    pub refresh_lifetime: Option<Duration>,
}

#[cfg(feature = "sign-in")]
impl ProviderTokens {
    /// Returns whether the access token is valid for more than `seconds` from now.
    pub(crate) fn lasts(&self, seconds: u64) -> bool {
        let then = crate::base::clock::unix() + seconds;
        self.expires_at.is_none_or(|time| time > then)
    }
}
