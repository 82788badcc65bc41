//! `WWW-Authenticate` challenges.

use http::HeaderValue;

use crate::base::scopes;

/// What a route tells clients about getting a token.
#[derive(Debug, Default)]
pub(crate) struct Challenge {
    pub metadata_url: Option<String>,
    pub scopes: Vec<String>,
}

impl Challenge {
    /// Returns the value of `WWW-Authenticate`. It asks for `scopes` if they are given, and
    /// otherwise for the route's own.
    pub fn header(&self, error: Option<&str>, scopes: Option<&[String]>) -> Option<HeaderValue> {
        let scopes = scopes.unwrap_or(&self.scopes).iter().map(String::as_str);
        let scope = scopes
            .filter(|scope| is_advertisable(scope))
            .collect::<Vec<_>>()
            .join(" ");
        let mut parameters = Vec::new();
        if let Some(error) = error {
            parameters.push(format!("error=\"{error}\""));
        }
        if let Some(url) = &self.metadata_url {
            parameters.push(format!("resource_metadata=\"{url}\""));
        }
        if !scope.is_empty() {
            parameters.push(format!("scope=\"{scope}\""));
        }
        // RFC 6750 requires at least one parameter.
        if parameters.is_empty() {
            parameters.push("realm=\"mcp\"".to_owned());
        }
        HeaderValue::try_from(format!("Bearer {}", parameters.join(", "))).ok()
    }
}

/// Returns whether a route may ask clients for `scope`. It never asks for `offline_access`, because
/// only the client knows whether it needs a refresh token.
pub(crate) fn is_advertisable(scope: &str) -> bool {
    scopes::is_scope(scope) && scope != "offline_access"
}
