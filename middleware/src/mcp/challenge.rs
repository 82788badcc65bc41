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
    /// The `WWW-Authenticate` value, asking for `scopes` or else the route's own.
    pub fn header(&self, error: Option<&str>, scopes: Option<&[String]>) -> Option<HeaderValue> {
        let scopes = scopes.unwrap_or(&self.scopes).iter().map(String::as_str);
        let scope = scopes
            .filter(|scope| is_advertisable(scope))
            .collect::<Vec<_>>()
            .join(" ");
        let parameters: Vec<String> = [
            ("error", error),
            ("resource_metadata", self.metadata_url.as_deref()),
            (
                "scope",
                Some(scope.as_str()).filter(|scope| !scope.is_empty()),
            ),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some(format!("{name}=\"{}\"", value?)))
        .collect();
        // RFC 6750 wants at least one parameter.
        let parameters = if parameters.is_empty() {
            "realm=\"mcp\"".to_owned()
        } else {
            parameters.join(", ")
        };
        HeaderValue::try_from(format!("Bearer {parameters}")).ok()
    }
}

/// A refresh token is the client's affair, so a resource does not ask for `offline_access`.
pub(crate) fn is_advertisable(scope: &str) -> bool {
    scopes::is_scope(scope) && scope != "offline_access"
}
