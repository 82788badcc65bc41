//! An authorization server's metadata, by OpenID Connect Discovery or RFC 8414.

use http::StatusCode;
use serde_json::{Map, Value};
use url::Url;

use super::client::{Outage, Reply};

pub const OPENID: &str = "/.well-known/openid-configuration";
const OAUTH: &str = "/.well-known/oauth-authorization-server";

/// A discovery document. A member of an unexpected type counts as absent, so only what is used can go wrong.
#[derive(Clone, Debug)]
pub struct ServerMetadata(Map<String, Value>);

impl ServerMetadata {
    /// What the server calls itself.
    pub fn issuer(&self) -> &str {
        self.text("issuer").unwrap_or_default()
    }

    /// A member that is text, such as `token_endpoint`.
    pub fn text(&self, member: &str) -> Option<&str> {
        self.0.get(member)?.as_str()
    }

    /// Whether the list `member` holds `value`, or `None` if there is no such list.
    pub fn lists(&self, member: &str, value: &str) -> Option<bool> {
        let list = self
            .0
            .get(member)?
            .as_array()
            .filter(|list| !list.is_empty())?;
        Some(list.iter().any(|entry| entry == value))
    }

    /// Whether `member` is `true`.
    pub fn flag(&self, member: &str) -> bool {
        self.0.get(member).is_some_and(|value| value == true)
    }

    /// Whether it is Entra ID's second generation of endpoints, which names a resource by the URIs of its scopes.
    pub fn is_entra(&self) -> bool {
        self.issuer().trim_end_matches('/').ends_with("/v2.0")
            || self.text("cloud_instance_name").is_some()
    }

    /// Whether a refresh has to name the scopes again, as at Entra ID and AD FS.
    pub fn refreshes_by_scope(&self) -> bool {
        self.is_entra() || self.text("access_token_issuer").is_some()
    }

    /// OpenID has a provider ignore `offline_access` without `prompt=consent`. Entra ID, Keycloak, Okta and Auth0 do
    /// not, and Entra ID refuses the prompt where users may not consent.
    pub fn needs_consent_to_refresh(&self) -> bool {
        let marks = ["/realms/", "/oauth2/aus", "/oauth2/default", ".auth0.com/"];
        !self.is_entra() && !marks.iter().any(|mark| self.issuer().contains(mark))
    }

    /// The first document at `places`, with the reply that held it. Servers and their firewalls answer a path
    /// that they lack in any way, so only a sign of an outage ends the search.
    pub(crate) async fn find<'a, F>(
        places: &'a [Url],
        get: impl Fn(&'a Url) -> F,
    ) -> Result<(Self, Reply), Outage>
    where
        F: Future<Output = Result<Reply, Outage>>,
    {
        let mut telling = None;
        let mut missing = None;
        for url in places {
            let reply = get(url).await?;
            let outage = match reply.json::<Map<String, Value>>().map(Self) {
                Ok(found) if !found.issuer().is_empty() => return Ok((found, reply)),
                Ok(_) => Outage::new(format!("{url} names no issuer"), "check `issuer`"),
                Err(outage) => outage,
            };
            match reply.status {
                StatusCode::NOT_FOUND => drop(missing.get_or_insert(outage.cause)),
                status if matches!(status.as_u16(), 429 | 502..=504) => return Err(outage),
                _ => drop(telling.get_or_insert(reply.explain_denial(outage))),
            }
        }
        Err(telling.unwrap_or_else(|| {
            let cause =
                missing.unwrap_or_else(|| "the issuer is not a URL that may be called".to_owned());
            Outage::new(cause, "check `issuer`, or set discovery_url or jwks_url")
        }))
    }
}

/// Where the document of `issuer` may be. OpenID's comes first, since it is the one that always names the keys.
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
