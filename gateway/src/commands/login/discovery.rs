//! From the gateway's URL to its authorization server, as the MCP specification lays out.

use anyhow::{Context, anyhow, bail, ensure};
use http::header::{ACCEPT, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{Request, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::client::endpoint::Endpoint;
use crate::client::provider::{printable, send};
use crate::error::UsageError;

const MOST_SERVERS: usize = 16;

pub struct Discovered {
    pub resource: String,
    pub server: Server,
    scopes: Vec<String>,
}

/// RFC 8414 or OpenID metadata.
#[derive(Deserialize)]
pub struct Server {
    pub issuer: String,
    authorization_endpoint: Option<String>,
    device_authorization_endpoint: Option<String>,
    token_endpoint: Option<String>,
    scopes_supported: Option<Vec<String>>,
    code_challenge_methods_supported: Option<Vec<String>>,
    #[serde(default, rename = "authorization_response_iss_parameter_supported")]
    pub names_itself: bool,
}

/// RFC 9728 metadata.
#[derive(Deserialize)]
struct Resource {
    resource: String,
    authorization_servers: Vec<String>,
    #[serde(default)]
    scopes_supported: Vec<String>,
}

pub async fn discover(gateway: &Endpoint, issuer: Option<&str>) -> anyhow::Result<Discovered> {
    let challenge = challenge(gateway).await?;
    let (origin, path) = split(gateway);
    let bare = format!("{origin}/.well-known/oauth-protected-resource");
    let places = parameter(&challenge, "resource_metadata")
        .map_or_else(|| vec![format!("{bare}{path}"), bare], |url| vec![url]);
    let metadata: Resource = first_document(&places).await?.with_context(|| {
        format!("{gateway} names no provider to sign in at: check the URL, or use `connect --token-file` with a token")
    })?;
    // Otherwise one server could have us fetch, and hand to it, a token that is meant for another.
    ensure!(
        Endpoint::parse(&metadata.resource).is_ok_and(|named| named.resource() == gateway.resource()),
        "{gateway} calls itself {}: sign in with that URL if you trust it, or correct the gateway's public_url",
        printable(&metadata.resource),
    );
    let scopes = parameter(&challenge, "scope")
        .map_or(metadata.scopes_supported, |scopes| scopes.split_whitespace().map(str::to_owned).collect());
    let server = choose(&metadata.authorization_servers, issuer).await?;
    Ok(Discovered { resource: metadata.resource, server, scopes })
}

impl Discovered {
    /// The gateway's, and those for which providers give a refresh token.
    pub fn usual_scopes(&self) -> Vec<String> {
        let offered = self.server.scopes_supported.iter().flatten();
        let extra = offered.filter(|scope| matches!(scope.as_str(), "openid" | "offline_access"));
        extra.filter(|scope| !self.scopes.contains(scope)).chain(&self.scopes).cloned().collect()
    }
}

impl Server {
    pub fn token_endpoint(&self) -> anyhow::Result<Endpoint> {
        self.endpoint(self.token_endpoint.as_deref(), "signs no person in: choose another with --issuer")
    }

    pub fn device_endpoint(&self) -> anyhow::Result<Endpoint> {
        self.endpoint(self.device_authorization_endpoint.as_deref(), "has no device flow: leave out --device")
    }

    pub fn authorization_endpoint(&self) -> anyhow::Result<Endpoint> {
        // Some providers that do PKCE publish no list.
        let pkce = self
            .code_challenge_methods_supported
            .as_ref()
            .is_none_or(|all| all.iter().any(|one| one == "S256"));
        let url = self.authorization_endpoint.as_deref().filter(|_| pkce);
        self.endpoint(url, "has no browser sign-in with PKCE (S256): try --device")
    }

    fn endpoint(&self, url: Option<&str>, lack: &str) -> anyhow::Result<Endpoint> {
        let issuer = printable(&self.issuer);
        let url = url.with_context(|| format!("{issuer} {lack}"))?;
        Endpoint::parse(url)
            .map_err(|cause| anyhow!("{issuer} names an endpoint that cannot be used: {cause}"))
    }
}

/// The `WWW-Authenticate` that a request without a token gets, or nothing.
async fn challenge(gateway: &Endpoint) -> anyhow::Result<String> {
    let request = Request::post(gateway.url().as_str())
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json, text/event-stream")
        .body(br#"{"jsonrpc":"2.0","id":0,"method":"ping"}"#.to_vec())?;
    let response = send(request).await.with_context(|| format!("cannot reach {gateway}"))?;
    ensure!(!response.status().is_redirection(), "{gateway} redirects: give the URL that it leads to");
    let values = response.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
    Ok(values.collect::<Vec<_>>().join(", "))
}

/// A client id belongs to one provider, so there is no guessing among several that sign people in.
async fn choose(issuers: &[String], wanted: Option<&str>) -> anyhow::Result<Server> {
    let is_wanted =
        |issuer: &&String| wanted.is_none_or(|url| url.trim_end_matches('/') == issuer.trim_end_matches('/'));
    let (mut servers, mut failure) = (Vec::new(), None);
    for issuer in issuers.iter().filter(is_wanted).take(MOST_SERVERS) {
        match describe(issuer).await {
            Ok(server) if server.token_endpoint.is_some() => servers.push(server),
            Ok(_) => failure = failure.or(Some(anyhow!("{} signs no person in", printable(issuer)))),
            Err(error) => failure = Some(error),
        }
    }
    match (servers.pop(), failure) {
        (Some(server), _) if servers.is_empty() => Ok(server),
        (None, Some(failure)) => Err(failure),
        _ => bail!(UsageError::new(format!("pass --issuer with one of: {}", printable(&issuers.join(", "))))),
    }
}

async fn describe(issuer: &str) -> anyhow::Result<Server> {
    let named = printable(issuer);
    let endpoint =
        Endpoint::parse(issuer).map_err(|cause| anyhow!("the gateway's provider cannot be used: {cause}"))?;
    let (origin, path) = split(&endpoint);
    let mut places = vec![
        format!("{origin}/.well-known/oauth-authorization-server{path}"),
        format!("{origin}/.well-known/openid-configuration{path}"),
        format!("{origin}{path}/.well-known/openid-configuration"),
    ];
    places.dedup();
    let server: Server = first_document(&places)
        .await?
        .with_context(|| format!("{named} serves no discovery document: check that the provider is up"))?;
    ensure!(
        server.issuer == issuer,
        "{named} calls itself {}: correct the gateway's `issuer`",
        printable(&server.issuer)
    );
    Ok(server)
}

async fn first_document<T: DeserializeOwned>(places: &[String]) -> anyhow::Result<Option<T>> {
    for url in places {
        let request = Request::get(url).header(ACCEPT, "application/json").body(Vec::new())?;
        let response = send(request).await.with_context(|| format!("cannot read {}", printable(url)))?;
        if response.status() == StatusCode::OK
            && let Ok(document) = serde_json::from_slice(response.body())
        {
            return Ok(Some(document));
        }
    }
    Ok(None)
}

fn split(endpoint: &Endpoint) -> (String, &str) {
    (endpoint.url().origin().ascii_serialization(), endpoint.url().path().trim_end_matches('/'))
}

/// The value of a challenge's parameter `name`, quoted or not.
fn parameter(challenge: &str, name: &str) -> Option<String> {
    let mut chars = challenge.chars();
    loop {
        let before: String = chars.by_ref().take_while(|&char| char != '=').collect();
        let value = if let Some(quoted) = chars.as_str().trim_start().strip_prefix('"') {
            chars = quoted.chars();
            let mut value = String::new();
            loop {
                match chars.next()? {
                    '"' => break value,
                    '\\' => value.push(chars.next()?),
                    char => value.push(char),
                }
            }
        } else if chars.as_str().is_empty() {
            return None;
        } else {
            chars.by_ref().take_while(|&char| char != ',').collect::<String>().trim().to_owned()
        };
        if before.trim_end().rsplit([' ', ',']).next().is_some_and(|key| key.eq_ignore_ascii_case(name)) {
            return Some(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::parameter;

    #[test]
    fn parameters_are_found_by_their_whole_name_and_outside_quotes() {
        let challenge = r#"Basic realm="scope=\"no\"", Bearer my_scope=no,Scope = "a b", error=x"#;
        assert_eq!(parameter(challenge, "scope").as_deref(), Some("a b"));
        assert_eq!(parameter(challenge, "error").as_deref(), Some("x"));
        assert_eq!(parameter(challenge, "resource_metadata"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_quoted_value_is_read_back_whatever_follows(value in "[ -~]{0,30}", rest in "[ a=,\"\\\\]{0,20}") {
            let challenge = format!("Bearer scope=\"{}\"{rest}", value.replace('\\', "\\\\").replace('"', "\\\""));
            prop_assert_eq!(parameter(&challenge, "scope"), Some(value));
            prop_assert_eq!(parameter(&challenge, "absent"), None);
        }
    }
}
