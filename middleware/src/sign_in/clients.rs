//! Looks up and authenticates OAuth clients. A client is listed by the operator, registers itself,
//! or is described by a client ID metadata document.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::Method;
use http::header::ACCEPT;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;
use url::Url;

use super::keys::{Keys, decode, digest, encode, is_same, random};
use super::redirects::{self, Redirect, Redirects};
use crate::base::digest::sha256;
use crate::base::error::ConfigError;
use crate::base::share::Holder;
use crate::mcp::refusal::Refusal;
use crate::outbound::ProviderSettings;
use crate::outbound::cache::Cacheable;
use crate::outbound::client::Client as HttpClient;
use crate::outbound::lookup::{CachedLookup, Failure};

const REGISTERED: &str = "sgd_";
const DOCUMENT_HOSTS: [&str; 6] = [
    "chatgpt.com",
    "claude.ai",
    "claude.com",
    "insiders.vscode.dev",
    "opencode.ai",
    "vscode.dev",
];
const LARGEST_DOCUMENT: usize = 16 << 10;
const LONGEST_NAME: usize = 80;
const LONGEST_URL: usize = 512;
/// The most bytes of redirect URIs that a client may register. Its id contains them, and has to fit
/// into a URL.
const LONGEST_REDIRECTS: usize = 1536;

/// A client from `[[sign_in.client]]`.
pub(super) struct ListedClient {
    pub id: String,
    pub name: String,
    pub redirects: Vec<String>,
    pub secret: Option<SecretString>,
}

pub(super) struct Clients {
    listed: Vec<ListedClient>,
    redirects: Redirects,
    document_hosts: Vec<String>,
    documents: Arc<CachedLookup<Metadata>>,
}

/// A client as a grant stores it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Client {
    /// The client's id, shortened if the client registered itself.
    pub id: String,
    pub name: String,
}

/// A client's own name and redirect URIs. The id of a registered client is this data with a MAC, so
/// registering stores nothing.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Metadata {
    #[serde(rename = "n")]
    pub name: String,
    #[serde(rename = "r")]
    pub redirects: Vec<String>,
    /// Random text that makes a confidential client's id, and so its secret, unique. It is empty
    /// for a public client.
    #[serde(rename = "s", default, skip_serializing_if = "String::is_empty")]
    salt: String,
    #[serde(skip)]
    fresh_until: Option<Instant>,
}

impl Clients {
    pub fn new(
        listed: Vec<ListedClient>,
        redirects: Redirects,
        hosts: Vec<String>,
    ) -> Result<Self, ConfigError> {
        for (at, client) in listed.iter().enumerate() {
            let is_plain =
                !client.id.is_empty() && client.id.bytes().all(|byte| byte.is_ascii_graphic());
            let is_taken = client.id.starts_with(REGISTERED)
                || listed[..at].iter().any(|other| other.id == client.id);
            if !is_plain || is_taken || client.redirects.is_empty() {
                let fix = "give each client an id of its own, without spaces, and at least one redirect URI";
                return Err(ConfigError::new(
                    "client",
                    format!("{:?} cannot be a client: {fix}", client.id),
                ));
            }
            redirects::check("client", &client.redirects)?;
        }
        let is_host = |host: &&String| {
            document_url(&format!("https://{host}/x")).is_some_and(|url| url.authority() == *host)
        };
        if let Some(host) = hosts
            .iter()
            .find(|host| !is_host(host) || host.contains('*'))
        {
            let fix =
                "write a name such as app.example.com, in lower case, with no scheme or wildcard";
            return Err(ConfigError::new(
                "client_document_hosts",
                format!("{host:?} is not a host: {fix}"),
            ));
        }
        let settings = ProviderSettings {
            stale_grace: Duration::from_secs(24 * 60 * 60),
            ..ProviderSettings::default()
        };
        let documents = CachedLookup::new(
            Arc::new(HttpClient::new("client documents", settings)?),
            Duration::from_secs(300),
        );
        let document_hosts = DOCUMENT_HOSTS
            .map(str::to_owned)
            .into_iter()
            .chain(hosts)
            .collect();
        Ok(Self {
            listed,
            redirects,
            document_hosts,
            documents,
        })
    }

    /// Registers the client that `request` describes. Returns its id, its secret if it asked for
    /// one, and its metadata. The error is an RFC 7591 code with a description.
    pub fn register(
        &self,
        keys: &Keys,
        request: &Value,
    ) -> Result<(String, Option<String>, Metadata), (&'static str, String)> {
        let mut metadata = Metadata::of(request);
        if !request.is_object()
            || metadata
                .redirects
                .iter()
                .map(|uri| uri.len() + 3)
                .sum::<usize>()
                > LONGEST_REDIRECTS
        {
            return Err((
                "invalid_client_metadata",
                "Send one JSON object, with few and short redirect_uris.".into(),
            ));
        }
        let is_allowed =
            |uri: &String| Redirect::parse(uri).is_some_and(|uri| self.redirects.allow(&uri));
        if metadata.redirects.is_empty() {
            return Err((
                "invalid_redirect_uri",
                "Send redirect_uris: only the authorization code flow is offered.".into(),
            ));
        }
        if let Some(uri) = metadata.redirects.iter().find(|uri| !is_allowed(uri)) {
            let uri = uri.replace(
                |char: char| !char.is_ascii_graphic() || matches!(char, '"' | '\\'),
                "?",
            );
            let fix = "Use a loopback address, or ask the operator to list it in allow_redirects.";
            return Err((
                "invalid_redirect_uri",
                format!("{uri} is not allowed. {fix}"),
            ));
        }
        if matches!(
            request["token_endpoint_auth_method"].as_str(),
            Some("client_secret_basic" | "client_secret_post")
        ) {
            metadata.salt = encode(random::<12>());
        }
        let text = encode(serde_json::to_vec(&metadata).unwrap_or_default());
        let id = format!("{REGISTERED}{text}.{}", keys.sign("client id", &text));
        let secret = if metadata.salt.is_empty() {
            None
        } else {
            Some(keys.sign("client secret", &id))
        };
        Ok((id, secret, metadata))
    }

    /// Looks up the client `id` for an authorization request. Returns the client, whether it chose
    /// its own name, and the checked redirect URI. `wanted` may be `None` if the client has only
    /// one. The error is shown to the person in the browser.
    pub async fn find(
        &self,
        keys: &Keys,
        id: &str,
        wanted: Option<&str>,
        address: Holder,
    ) -> Result<(Client, bool, Redirect), Refusal> {
        let listed = self.listed.iter().find(|client| client.id == id);
        let metadata = match listed {
            Some(client) => Metadata {
                name: client.name.clone(),
                redirects: client.redirects.clone(),
                ..Metadata::default()
            },
            None if id.starts_with("https://") => self.document(id, address).await?,
            None => registered(keys, id)
                .ok_or_else(|| refuse("this server does not know the application's client id"))?,
        };
        let wanted = match (wanted, metadata.redirects.as_slice()) {
            (None, [only]) => Some(only.as_str()),
            (wanted, _) => wanted,
        };
        let client = Client {
            id: short_id(id),
            name: metadata.name,
        };
        if let Some(redirect) = wanted.and_then(Redirect::parse)
            && metadata.redirects.iter().any(|own| redirect.is(own))
            && self.allow(&client.id, &redirect)
        {
            return Ok((client, listed.is_none(), redirect));
        }
        Err(refuse(
            "the application asks to return to an address that is not allowed",
        ))
    }

    /// Returns whether the current settings let the client with the short `id` use `redirect`.
    /// Every step of a sign-in checks this, because a reload can change it.
    pub fn allow(&self, id: &str, redirect: &Redirect) -> bool {
        match self.listed.iter().find(|client| client.id == id) {
            Some(client) => client.redirects.iter().any(|own| redirect.is(own)),
            None => self.redirects.allow(redirect),
        }
    }

    /// Authenticates a client at the token endpoint, and returns its short id. A client that has a
    /// secret must present it.
    pub fn authenticate(&self, keys: &Keys, id: &str, secret: Option<&str>) -> Option<String> {
        let is_right = match self.listed.iter().find(|client| client.id == id) {
            Some(client) => client.secret.as_ref().is_none_or(|expected| {
                secret
                    .is_some_and(|secret| is_same(sha256(secret), sha256(expected.expose_secret())))
            }),
            None if self.listed_url(id).is_some() || registered(keys, id)?.salt.is_empty() => true,
            None => secret.is_some_and(|secret| keys.has_signed("client secret", id, secret)),
        };
        if is_right { Some(short_id(id)) } else { None }
    }

    /// Returns `id` as the URL of a metadata document, if its host is one that documents are
    /// fetched from.
    fn listed_url(&self, id: &str) -> Option<Url> {
        document_url(id).filter(|url| {
            self.document_hosts
                .iter()
                .any(|host| host == url.authority())
        })
    }

    /// Fetches the metadata document of the client `id`, or takes it from the cache.
    async fn document(&self, id: &str, address: Holder) -> Result<Metadata, Refusal> {
        let url = self.listed_url(id).ok_or_else(|| {
            let host = document_url(id)
                .map(|url| format!(", {},", url.authority()))
                .unwrap_or_default();
            Refusal::BadRequest(
                format!("the application's host{host} is not in client_document_hosts").into(),
            )
        })?;
        let fetch = || {
            let client = Arc::clone(&self.documents.client);
            async move {
                let reply = client
                    .call(Method::GET, &url, |request| {
                        request.header(ACCEPT, "application/json")
                    })
                    .await?;
                if reply.status.is_server_error() {
                    return Err(Failure::from(reply.outage().asking_for(None)));
                }
                if reply.body.len() <= LARGEST_DOCUMENT
                    && let Ok(document) = reply.json::<Value>()
                    && document["client_id"] == url.as_str()
                    && document["client_name"].is_string()
                {
                    return Ok(Metadata::of(&document));
                }
                Err(refuse("the application's address holds no valid description").into())
            }
        };
        self.documents
            .get_or_fetch(&sha256(id), || address, fetch)
            .await
    }
}

impl Metadata {
    /// Reads a registration request or a metadata document.
    fn of(json: &Value) -> Self {
        // Control, zero-width and direction characters could make a name read as another.
        let is_shown = |char: &char| {
            !char.is_control()
                && !matches!(char, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        };
        let name: String = json["client_name"]
            .as_str()
            .unwrap_or_default()
            .chars()
            .filter(is_shown)
            .take(LONGEST_NAME)
            .collect();
        let redirects = json["redirect_uris"].as_array().into_iter().flatten();
        Self {
            name: Some(name.trim())
                .filter(|name| !name.is_empty())
                .unwrap_or("An unnamed application")
                .to_owned(),
            redirects: redirects
                .map(|uri| uri.as_str().unwrap_or_default().to_owned())
                .collect(),
            ..Self::default()
        }
    }
}

impl Cacheable for Metadata {
    fn size(&self) -> usize {
        self.redirects
            .iter()
            .map(|uri| uri.len() + size_of::<String>())
            .sum()
    }

    fn expires_at(&self) -> Option<SystemTime> {
        None
    }

    fn fresh_until(&self) -> Option<Instant> {
        self.fresh_until
    }

    fn fresh_for(self, lifetime: Duration) -> Self {
        Self {
            fresh_until: Instant::now().checked_add(lifetime),
            ..self
        }
    }
}

/// Decodes the id of a registered client, if its MAC is valid.
fn registered(keys: &Keys, id: &str) -> Option<Metadata> {
    let (text, mac) = id.strip_prefix(REGISTERED)?.split_once('.')?;
    if !keys.has_signed("client id", text, mac) {
        return None;
    }
    serde_json::from_slice(&decode(text)?).ok()
}

/// Returns the id that grants and backends see. A registered client's long id is shortened to a
/// digest.
fn short_id(id: &str) -> String {
    if id.starts_with(REGISTERED) {
        format!("{REGISTERED}{}", &digest(id)[..22])
    } else {
        id.to_owned()
    }
}

/// Parses `id` as a metadata document's URL, which must be https, have a path, and be in normal
/// form.
fn document_url(id: &str) -> Option<Url> {
    let url = Url::parse(id)
        .ok()
        .filter(|url| id.len() <= LONGEST_URL && url.as_str() == id)?;
    let is_plain = url.scheme() == "https"
        && url.path() != "/"
        && url.fragment().is_none()
        && !url.authority().contains('@');
    is_plain.then_some(url)
}

fn refuse(cause: &'static str) -> Refusal {
    Refusal::BadRequest(cause.into())
}
