//! Finds a gateway's authorization server from its URL, in the steps that the MCP specification
//! lays out.

use anyhow::{Context, anyhow, bail, ensure};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, Request, StatusCode};
use seatgate::oauth::{ProviderClient, ServerMetadata};
use serde::Deserialize;

use crate::client::endpoint::Endpoint;
use crate::client::provider::{TIMEOUT, challenge_parameter, http_client, printable};
use crate::error::UsageError;

const MOST_SERVERS: usize = 16;

/// What a gateway says about signing in to it.
pub struct Discovered {
    /// The resource indicator, as the gateway spells it.
    pub resource: String,
    pub server: Server,
    /// The scopes that the gateway asks for.
    scopes: Vec<String>,
}

/// An authorization server that the gateway names.
pub struct Server {
    pub metadata: ServerMetadata,
}

/// The gateway's protected resource metadata (RFC 9728).
#[derive(Deserialize)]
struct ResourceMetadata {
    resource: String,
    authorization_servers: Vec<String>,
    #[serde(default)]
    scopes_supported: Vec<String>,
}

/// Finds where to sign in for `gateway`. `issuer` is the user's choice, and `has_client` says if
/// they gave a client id.
///
/// # Errors
///
/// Fails if the gateway or its provider cannot be reached, their metadata names another resource or
/// issuer, or the user has to choose among several providers.
pub async fn discover(
    gateway: &Endpoint,
    issuer: Option<&str>,
    has_client: bool,
) -> anyhow::Result<Discovered> {
    let http = http_client(TIMEOUT)?;
    let challenge = challenge(&http, gateway).await?;
    let metadata = resource_metadata(&http, gateway, &challenge).await?;
    // Without this check, one server could make us fetch a token that is meant for another, and
    // hand it over.
    ensure!(
        Endpoint::parse(&metadata.resource)
            .is_ok_and(|named| named.resource() == gateway.resource()),
        "{gateway} calls itself {}: sign in with that URL if you trust it, or correct the gateway's public_url",
        printable(&metadata.resource),
    );
    let scopes = match challenge_parameter(&challenge, "scope") {
        Some(scopes) => scopes.split_whitespace().map(str::to_owned).collect(),
        None => metadata.scopes_supported,
    };
    let mut issuers = metadata.authorization_servers;
    if issuer.is_none() {
        // The gateway's own sign-in takes any client, whereas a given client id is most likely the
        // provider's.
        let is_preferred = |issuer: &String| is_own_sign_in(gateway, issuer) != has_client;
        if issuers.iter().any(is_preferred) {
            issuers.retain(is_preferred);
        }
    }
    Ok(Discovered {
        resource: metadata.resource,
        server: choose(&http, &issuers, issuer).await?,
        scopes,
    })
}

impl Discovered {
    /// Returns the gateway's scopes, after those that the provider wants before it gives a refresh
    /// token.
    pub fn usual_scopes(&self) -> Vec<String> {
        let mut scopes = Vec::new();
        for scope in ["openid", "offline_access"] {
            let is_offered = self.server.metadata.lists("scopes_supported", scope) == Some(true);
            if is_offered && !self.scopes.iter().any(|own| own == scope) {
                scopes.push(scope.to_owned());
            }
        }
        scopes.extend_from_slice(&self.scopes);
        scopes
    }
}

impl Server {
    /// Returns the endpoint that issues tokens.
    ///
    /// # Errors
    ///
    /// Fails if the server names none, or one that a credential must not be sent to.
    pub fn token_endpoint(&self) -> anyhow::Result<Endpoint> {
        self.endpoint(
            "token_endpoint",
            "signs no person in: choose another with --issuer",
        )
    }

    /// Returns the endpoint that starts a device flow.
    ///
    /// # Errors
    ///
    /// Fails if the server names none, or one that a credential must not be sent to.
    pub fn device_endpoint(&self) -> anyhow::Result<Endpoint> {
        self.endpoint(
            "device_authorization_endpoint",
            "has no device flow: leave out --device",
        )
    }

    /// Returns the endpoint that the browser opens.
    ///
    /// # Errors
    ///
    /// Fails if the server names no usable one, or lists its PKCE methods without S256.
    pub fn authorization_endpoint(&self) -> anyhow::Result<Endpoint> {
        const IF_MISSING: &str = "has no browser sign-in with PKCE (S256): try --device";
        // Some providers that support PKCE publish no list of methods.
        if self
            .metadata
            .lists("code_challenge_methods_supported", "S256")
            == Some(false)
        {
            bail!("{} {IF_MISSING}", printable(self.metadata.issuer()));
        }
        self.endpoint("authorization_endpoint", IF_MISSING)
    }

    /// Returns the endpoint `member`. `if_missing` follows the issuer in the error for a server
    /// that lacks it.
    fn endpoint(&self, member: &str, if_missing: &str) -> anyhow::Result<Endpoint> {
        let issuer = printable(self.metadata.issuer());
        let url = self
            .metadata
            .text(member)
            .with_context(|| format!("{issuer} {if_missing}"))?;
        Endpoint::parse(url)
            .with_context(|| format!("{issuer} names an endpoint that cannot be used"))
    }
}

/// Returns whether `issuer` is the gateway itself, in which case the route's URL lies below it.
fn is_own_sign_in(gateway: &Endpoint, issuer: &str) -> bool {
    format!("{}/", gateway.resource()).starts_with(&format!("{issuer}/"))
}

/// Sends a request without a token, and returns the headers of the response.
async fn challenge(http: &ProviderClient, gateway: &Endpoint) -> anyhow::Result<HeaderMap> {
    let request = Request::post(gateway.url().as_str())
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json, text/event-stream")
        .body(br#"{"jsonrpc":"2.0","id":0,"method":"ping"}"#.to_vec())?;
    let response = http
        .send(request)
        .await
        .with_context(|| format!("cannot reach {gateway}"))?;
    ensure!(
        !response.status().is_redirection(),
        "{gateway} redirects: give the URL that it leads to"
    );
    Ok(response.into_parts().0.headers)
}

/// Fetches the gateway's metadata from the URL in its `challenge`, or else from the well-known
/// URLs.
async fn resource_metadata(
    http: &ProviderClient,
    gateway: &Endpoint,
    challenge: &HeaderMap,
) -> anyhow::Result<ResourceMetadata> {
    let origin = gateway.origin();
    let path = gateway.url().path().trim_end_matches('/');
    let well_known = format!("{origin}/.well-known/oauth-protected-resource");
    let places = match challenge_parameter(challenge, "resource_metadata") {
        Some(url) => vec![url],
        None => vec![format!("{well_known}{path}"), well_known],
    };
    for url in places {
        let request = Request::get(&url)
            .header(ACCEPT, "application/json")
            .body(Vec::new())?;
        let response = http
            .send(request)
            .await
            .with_context(|| format!("cannot read {}", printable(&url)))?;
        if response.status() == StatusCode::OK
            && let Ok(document) = serde_json::from_slice(response.body())
        {
            return Ok(document);
        }
    }
    bail!(
        "{gateway} names no provider to sign in at: check the URL, or use `connect --token-file` with a token"
    )
}

/// Returns the one server among `issuers` that signs people in, or the one that is `wanted`.
///
/// If there are several, the user has to choose, because a client id belongs to one provider.
async fn choose(
    http: &ProviderClient,
    issuers: &[String],
    wanted: Option<&str>,
) -> anyhow::Result<Server> {
    let is_wanted = |issuer: &&String| {
        wanted.is_none_or(|url| url.trim_end_matches('/') == issuer.trim_end_matches('/'))
    };
    let mut servers = Vec::new();
    let mut failure = None;
    for issuer in issuers.iter().filter(is_wanted).take(MOST_SERVERS) {
        match fetch_server(http, issuer).await {
            Ok(server) if server.metadata.text("token_endpoint").is_some() => servers.push(server),
            Ok(_) => {
                failure.get_or_insert_with(|| anyhow!("{} signs no person in", printable(issuer)));
            }
            Err(error) => failure = Some(error),
        }
    }
    if servers.len() == 1 {
        return Ok(servers.remove(0));
    }
    if servers.is_empty()
        && let Some(failure) = failure
    {
        return Err(failure);
    }
    let issuers = printable(&issuers.join(", "));
    bail!(UsageError::new(format!(
        "pass --issuer with one of: {issuers}"
    )))
}

/// Fetches the metadata of `issuer`, and checks that it names that same issuer.
async fn fetch_server(http: &ProviderClient, issuer: &str) -> anyhow::Result<Server> {
    let named = printable(issuer);
    Endpoint::parse(issuer).context("the gateway's provider cannot be used")?;
    let metadata = http.discover(issuer).await.with_context(|| {
        format!("{named} serves no discovery document: check that the provider is up")
    })?;
    ensure!(
        metadata.issuer() == issuer,
        "{named} calls itself {}: correct the gateway's `issuer`",
        printable(metadata.issuer())
    );
    Ok(Server { metadata })
}
