//! Finds and reads an authorization server's metadata, by OpenID Connect Discovery or RFC 8414.

use http::StatusCode;
use serde_json::{Map, Value};
use url::Url;

use super::client::{Outage, Reply};
use super::credentials::ClientAuth;

pub const OPENID: &str = "/.well-known/openid-configuration";
const OAUTH: &str = "/.well-known/oauth-authorization-server";

/// An authorization server's discovery document.
///
/// A member of an unexpected type counts as absent, so an odd member that nobody uses causes no
/// error.
#[derive(Clone, Debug)]
pub struct ServerMetadata(Map<String, Value>);

impl ServerMetadata {
    /// Returns the issuer that the server names as its own.
    pub fn issuer(&self) -> &str {
        self.text("issuer").unwrap_or_default()
    }

    /// Returns a member that is a string, such as `token_endpoint`.
    pub fn text(&self, member: &str) -> Option<&str> {
        self.0.get(member)?.as_str()
    }

    /// Returns whether the list `member` holds `value`, or `None` if the list is missing or empty.
    pub fn lists(&self, member: &str, value: &str) -> Option<bool> {
        let list = self.0.get(member)?.as_array()?;
        if list.is_empty() {
            return None;
        }
        Some(list.iter().any(|entry| entry == value))
    }

    /// Returns whether `member` is `true`.
    pub fn flag(&self, member: &str) -> bool {
        self.0.get(member).is_some_and(|value| value == true)
    }

    /// Returns whether this is Entra ID's v2.0 endpoint, which tells the resource from the URIs of
    /// the scopes.
    pub fn is_entra(&self) -> bool {
        self.issuer().trim_end_matches('/').ends_with("/v2.0")
            || self.text("cloud_instance_name").is_some()
    }

    /// Returns whether the server may keep only the newest refresh token of a person and client.
    /// Dex does, and so do Gitea and Forgejo with `INVALIDATE_REFRESH_TOKENS`.
    pub fn keeps_one_refresh_token(&self) -> bool {
        let issuer = self.issuer().trim_end_matches('/');
        let url = |member: &str| self.text(member).unwrap_or_default();
        let is_dex = url("authorization_endpoint").strip_prefix(issuer) == Some("/auth")
            && url("jwks_uri").strip_prefix(issuer) == Some("/keys");
        is_dex || url("token_endpoint").ends_with("/login/oauth/access_token")
    }

    /// Returns whether a refresh has to name the scopes again, as it does at Entra ID and AD FS.
    pub fn refreshes_by_scope(&self) -> bool {
        self.is_entra() || self.text("access_token_issuer").is_some()
    }

    /// Returns whether a request for `offline_access` needs `prompt=consent` to get a refresh
    /// token.
    ///
    /// OpenID Connect says that it does. Keycloak, Okta, Auth0 and Entra ID do not need the prompt,
    /// and Entra ID refuses it where users may not give consent.
    pub fn needs_consent_to_refresh(&self) -> bool {
        let marks = ["/realms/", "/oauth2/aus", "/oauth2/default", ".auth0.com/"];
        !self.is_entra() && !marks.iter().any(|mark| self.issuer().contains(mark))
    }

    /// Returns whether an authorization response with the parameter `iss`, or without one, can be
    /// from this server.
    ///
    /// By RFC 9207, a code that another provider issued must not be sent to this one.
    pub fn could_have_sent(&self, iss: Option<&str>) -> bool {
        match iss {
            Some(iss) => iss == self.issuer(),
            None => !self.flag("authorization_response_iss_parameter_supported"),
        }
    }

    /// Returns how a client sends its secret to the token endpoint.
    pub fn token_endpoint_auth(&self) -> ClientAuth {
        self.auth_listed_in("token_endpoint_auth_methods_supported")
            .unwrap_or(ClientAuth::Basic)
    }

    /// Returns how a client sends its secret to the introspection endpoint.
    pub fn introspection_endpoint_auth(&self) -> ClientAuth {
        self.auth_listed_in("introspection_endpoint_auth_methods_supported")
            .unwrap_or_else(|| self.token_endpoint_auth())
    }

    /// Chooses from the list `member`, if there is one. Basic is RFC 8414's default, so it is
    /// preferred.
    fn auth_listed_in(&self, member: &str) -> Option<ClientAuth> {
        if self.lists(member, "client_secret_post")?
            && !self.lists(member, "client_secret_basic")?
        {
            return Some(ClientAuth::Form);
        }
        Some(ClientAuth::Basic)
    }

    /// Tries `places` in order, and returns the first document together with the reply that held
    /// it.
    ///
    /// Servers and their firewalls answer an unknown path with almost any status. So the search
    /// ends early only when the provider is unreachable, overloaded or down.
    pub(crate) async fn find<'a, F>(
        places: &'a [Url],
        get: impl Fn(&'a Url) -> F,
    ) -> Result<(Self, Reply), Outage>
    where
        F: Future<Output = Result<Reply, Outage>>,
    {
        // Any other failure explains more than a 404 does.
        let mut first_failure = None;
        let mut first_not_found = None;
        for url in places {
            let reply = get(url).await?;
            let outage = match reply.json::<Map<String, Value>>().map(Self) {
                Ok(found) if !found.issuer().is_empty() => return Ok((found, reply)),
                Ok(_) => Outage::new(format!("{url} names no issuer"), "check `issuer`"),
                Err(outage) => outage,
            };
            if matches!(reply.status.as_u16(), 429 | 502..=504) {
                return Err(outage);
            }
            if reply.status == StatusCode::NOT_FOUND {
                first_not_found.get_or_insert(outage.cause);
            } else {
                first_failure.get_or_insert(reply.explain_denial(outage));
            }
        }
        if let Some(outage) = first_failure {
            return Err(outage);
        }
        let cause = first_not_found
            .unwrap_or_else(|| "the issuer is not a URL that may be called".to_owned());
        Err(Outage::new(
            cause,
            "check `issuer`, or set discovery_url or jwks_url",
        ))
    }
}

/// Returns the URLs at which the document of `issuer` may be. OpenID's is first, because it always
/// names the keys.
pub fn well_known(issuer: &Url) -> Vec<Url> {
    let path = issuer.path().trim_end_matches('/');
    let at = |path: String| {
        let mut url = issuer.clone();
        url.set_path(&path);
        url
    };
    let mut places = vec![at(format!("{path}{OPENID}")), at(format!("{OAUTH}{path}"))];
    if !path.is_empty() {
        places.extend([at(format!("{OPENID}{path}")), at(format!("{path}{OAUTH}"))]);
    }
    places
}
