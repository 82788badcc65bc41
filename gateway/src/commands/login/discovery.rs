//! From the gateway's URL to its authorization server, as the MCP specification lays out.

use anyhow::{Context, anyhow, bail, ensure};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, Request, StatusCode};
use seatgate::oauth::ServerMetadata;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::client::endpoint::Endpoint;
use crate::client::provider::{TIMEOUT, challenge_parameter, http_client, printable, send};
use crate::error::UsageError;

const MOST_SERVERS: usize = 16;

pub struct Discovered {
    pub resource: String,
    pub server: Server,
    scopes: Vec<String>,
}

/// A provider that the gateway names.
pub struct Server(pub ServerMetadata);

/// RFC 9728 metadata.
#[derive(Deserialize)]
struct Resource {
    resource: String,
    authorization_servers: Vec<String>,
    #[serde(default)]
    scopes_supported: Vec<String>,
}

pub async fn discover(
    gateway: &Endpoint,
    issuer: Option<&str>,
    has_client: bool,
) -> anyhow::Result<Discovered> {
    let challenge = challenge(gateway).await?;
    let (origin, path) = split(gateway);
    let bare = format!("{origin}/.well-known/oauth-protected-resource");
    let places = challenge_parameter(&challenge, "resource_metadata")
        .map_or_else(|| vec![format!("{bare}{path}"), bare], |url| vec![url]);
    let metadata: Resource = first_document(&places).await?.with_context(|| {
        format!("{gateway} names no provider to sign in at: check the URL, or use `connect --token-file` with a token")
    })?;
    // Otherwise one server could have us fetch, and hand to it, a token that is meant for another.
    ensure!(
        Endpoint::parse(&metadata.resource)
            .is_ok_and(|named| named.resource() == gateway.resource()),
        "{gateway} calls itself {}: sign in with that URL if you trust it, or correct the gateway's public_url",
        printable(&metadata.resource),
    );
    let scopes = challenge_parameter(&challenge, "scope")
        .map_or(metadata.scopes_supported, |scopes| {
            scopes.split_whitespace().map(str::to_owned).collect()
        });
    // A gateway's own sign-in takes any client, whereas a client id is most likely the provider's.
    let is_own =
        |issuer: &String| format!("{}/", gateway.resource()).starts_with(&format!("{issuer}/"));
    let mut issuers = metadata.authorization_servers;
    if issuer.is_none() && issuers.iter().any(|issuer| is_own(issuer) != has_client) {
        issuers.retain(|issuer| is_own(issuer) != has_client);
    }
    let server = choose(&issuers, issuer).await?;
    Ok(Discovered {
        resource: metadata.resource,
        server,
        scopes,
    })
}

impl Discovered {
    /// The gateway's, and those for which providers give a refresh token.
    pub fn usual_scopes(&self) -> Vec<String> {
        let is_offered =
            |scope: &&str| self.server.0.lists("scopes_supported", scope) == Some(true);
        let extra = ["openid", "offline_access"]
            .into_iter()
            .filter(is_offered)
            .map(str::to_owned);
        extra
            .filter(|scope| !self.scopes.contains(scope))
            .chain(self.scopes.iter().cloned())
            .collect()
    }
}

impl Server {
    pub fn token_endpoint(&self) -> anyhow::Result<Endpoint> {
        self.endpoint(
            self.0.text("token_endpoint"),
            "signs no person in: choose another with --issuer",
        )
    }

    pub fn device_endpoint(&self) -> anyhow::Result<Endpoint> {
        self.endpoint(
            self.0.text("device_authorization_endpoint"),
            "has no device flow: leave out --device",
        )
    }

    pub fn authorization_endpoint(&self) -> anyhow::Result<Endpoint> {
        // Some providers that do PKCE publish no list.
        let pkce = self.0.lists("code_challenge_methods_supported", "S256") != Some(false);
        let url = self.0.text("authorization_endpoint").filter(|_| pkce);
        self.endpoint(url, "has no browser sign-in with PKCE (S256): try --device")
    }

    fn endpoint(&self, url: Option<&str>, lack: &str) -> anyhow::Result<Endpoint> {
        let issuer = printable(self.0.issuer());
        let url = url.with_context(|| format!("{issuer} {lack}"))?;
        Endpoint::parse(url)
            .map_err(|cause| anyhow!("{issuer} names an endpoint that cannot be used: {cause}"))
    }
}

/// The headers that a request without a token is answered with.
async fn challenge(gateway: &Endpoint) -> anyhow::Result<HeaderMap> {
    let request = Request::post(gateway.url().as_str())
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json, text/event-stream")
        .body(br#"{"jsonrpc":"2.0","id":0,"method":"ping"}"#.to_vec())?;
    let response = send(request)
        .await
        .with_context(|| format!("cannot reach {gateway}"))?;
    ensure!(
        !response.status().is_redirection(),
        "{gateway} redirects: give the URL that it leads to"
    );
    Ok(response.into_parts().0.headers)
}

/// A client id belongs to one provider, so there is no guessing among several that sign people in.
async fn choose(issuers: &[String], wanted: Option<&str>) -> anyhow::Result<Server> {
    let is_wanted = |issuer: &&String| {
        wanted.is_none_or(|url| url.trim_end_matches('/') == issuer.trim_end_matches('/'))
    };
    let mut servers = Vec::new();
    let mut failure = None;
    for issuer in issuers.iter().filter(is_wanted).take(MOST_SERVERS) {
        match describe(issuer).await {
            Ok(server) if server.0.text("token_endpoint").is_some() => servers.push(server),
            Ok(_) => {
                failure = failure.or(Some(anyhow!("{} signs no person in", printable(issuer))))
            }
            Err(error) => failure = Some(error),
        }
    }
    match (servers.pop(), failure) {
        (Some(server), _) if servers.is_empty() => Ok(server),
        (None, Some(failure)) => Err(failure),
        _ => bail!(UsageError::new(format!(
            "pass --issuer with one of: {}",
            printable(&issuers.join(", "))
        ))),
    }
}

async fn describe(issuer: &str) -> anyhow::Result<Server> {
    let named = printable(issuer);
    Endpoint::parse(issuer)
        .map_err(|cause| anyhow!("the gateway's provider cannot be used: {cause}"))?;
    let found = http_client(TIMEOUT)?.discover(issuer).await;
    let found = found.with_context(|| {
        format!("{named} serves no discovery document: check that the provider is up")
    })?;
    ensure!(
        found.issuer() == issuer,
        "{named} calls itself {}: correct the gateway's `issuer`",
        printable(found.issuer())
    );
    Ok(Server(found))
}

async fn first_document<T: DeserializeOwned>(places: &[String]) -> anyhow::Result<Option<T>> {
    for url in places {
        let request = Request::get(url)
            .header(ACCEPT, "application/json")
            .body(Vec::new())?;
        let response = send(request)
            .await
            .with_context(|| format!("cannot read {}", printable(url)))?;
        if response.status() == StatusCode::OK
            && let Ok(document) = serde_json::from_slice(response.body())
        {
            return Ok(Some(document));
        }
    }
    Ok(None)
}

fn split(endpoint: &Endpoint) -> (String, &str) {
    (
        endpoint.url().origin().ascii_serialization(),
        endpoint.url().path().trim_end_matches('/'),
    )
}
