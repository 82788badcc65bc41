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

use super::client_keys::{ClientKeys, KeyFetcher};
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
use crate::pages::text::readable;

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
/// The name of a client that gave none, or none that is visible.
pub(super) const UNNAMED: &str = "An unnamed application";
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
    pub keys: Option<ClientKeys>,
}

pub(super) struct Clients {
    listed: Vec<ListedClient>,
    redirects: Redirects,
    document_hosts: Vec<String>,
    documents: Arc<CachedLookup<Metadata>>,
    pub fetcher: KeyFetcher,
}

/// What is known of the keys of a client that has sent an assertion.
pub(super) enum KeysOfClient {
    Known(ClientKeys),
    /// The client's document or keys are at a host that is not listed, so it counts as public.
    NotFetched,
    /// The client's document cannot be had now.
    Unavailable,
    /// The client is unknown, or has no keys.
    None,
}

/// A client as a grant stores it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Client {
    /// The client's id, shortened if the client registered itself.
    pub id: String,
    pub name: String,
    /// Whether the id is the URL of a document that was not fetched, so that anyone could claim it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unverified: bool,
    /// How the client has authenticated at the token endpoint. It may never do so with less.
    #[serde(default, skip_serializing_if = "Assurance::is_public")]
    pub assurance: Assurance,
}

/// What the token endpoint knows of a client's identity, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Assurance {
    /// It has only named its id.
    #[default]
    Public,
    /// The operator lists it, without a secret.
    Listed,
    /// It has presented its secret.
    Secret,
    /// It has signed an assertion with its key.
    Key,
}

/// A client that has authenticated at the token endpoint.
pub(super) struct Authenticated {
    /// The id as in [`Client`].
    pub id: String,
    pub assurance: Assurance,
    /// Whether it sent an assertion that an outage kept from being checked.
    pub has_unchecked_assertion: bool,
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
    /// The keys that the client's document names.
    #[serde(skip)]
    keys: Option<ClientKeys>,
    /// Whether the document allows no other authentication than `private_key_jwt`.
    #[serde(skip)]
    needs_assertion: bool,
    #[serde(skip)]
    fresh_until: Option<Instant>,
}

impl Client {
    /// Returns the id that rules, allowlists and backends may rely on.
    pub fn known_id(&self) -> Option<&str> {
        if self.is_unverified {
            return None;
        }
        Some(&self.id)
    }

    /// Returns the host that vouches for the client, if its id is a URL that was not merely
    /// claimed.
    pub fn document_host(&self) -> Option<&str> {
        self.known_id()?.strip_prefix("https://")?.split('/').next()
    }
}

impl Assurance {
    fn is_public(&self) -> bool {
        *self == Self::Public
    }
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
            let is_of_use =
                !client.redirects.is_empty() || client.secret.is_some() || client.keys.is_some();
            if !is_plain || is_taken || !is_of_use {
                let fix = "give each client an id of its own, without spaces, and at least one redirect URI, a secret or keys";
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
            fetcher: KeyFetcher::new()?,
        })
    }

    /// Registers the client that `request` describes. Returns its id, its secret if it asked for
    /// one, and its metadata, which has only the allowed redirect URIs. The error is an RFC 7591
    /// code with a description.
    pub fn register(
        &self,
        keys: &Keys,
        request: &Value,
    ) -> Result<(String, Option<String>, Metadata), (&'static str, String)> {
        let mut metadata = Metadata::of(request);
        let too_much = || {
            let fix = "Send one JSON object, with few and short redirect_uris.";
            ("invalid_client_metadata", fix.to_owned())
        };
        if !request.is_object() {
            return Err(too_much());
        }
        let Some(first) = metadata.redirects.first().cloned() else {
            return Err((
                "invalid_redirect_uri",
                "Send redirect_uris: only the authorization code flow is offered.".into(),
            ));
        };
        metadata
            .redirects
            .retain(|uri| Redirect::parse(uri).is_some_and(|uri| self.redirects.allow(&uri)));
        if metadata.redirects.is_empty() {
            let uri = first.replace(
                |char: char| !char.is_ascii_graphic() || matches!(char, '"' | '\\'),
                "?",
            );
            let fix = "Use a loopback address, or ask the operator to list it in allow_redirects.";
            return Err((
                "invalid_redirect_uri",
                format!("{uri} is not allowed. {fix}"),
            ));
        }
        let size: usize = metadata.redirects.iter().map(|uri| uri.len() + 3).sum();
        if size > LONGEST_REDIRECTS {
            return Err(too_much());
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
        let mut is_unverified = false;
        let metadata = match listed {
            Some(client) => Metadata {
                name: client.name.clone(),
                redirects: client.redirects.clone(),
                ..Metadata::default()
            },
            None if id.starts_with("https://") => {
                let url = document_url(id)
                    .ok_or_else(|| refuse("the application's client id is not a valid address"))?;
                let mut document = self.document(&url, address).await;
                // The document's word cannot be kept if its keys are not fetched.
                document.take_if(|it| it.needs_assertion && self.keys_within_reach(it).is_none());
                is_unverified = document.is_none();
                // Clients never fall back to registration, so it is done for them.
                document.unwrap_or_else(|| Metadata {
                    name: url.authority().to_owned(),
                    redirects: Vec::from_iter(wanted.map(str::to_owned)),
                    ..Metadata::default()
                })
            }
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
            is_unverified,
            assurance: if metadata.needs_assertion {
                Assurance::Key
            } else {
                Assurance::Public
            },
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

    /// Authenticates a client at the token endpoint. A client that has a secret must present it, and
    /// a listed one that has keys is refused.
    pub fn authenticate(
        &self,
        keys: &Keys,
        id: &str,
        secret: Option<&str>,
    ) -> Option<Authenticated> {
        let assurance = match self.listed.iter().find(|client| client.id == id) {
            Some(ListedClient { keys: Some(_), .. }) => return None,
            Some(ListedClient { secret: None, .. }) => Assurance::Listed,
            Some(ListedClient {
                secret: Some(expected),
                ..
            }) => {
                if !is_same(sha256(secret?), sha256(expected.expose_secret())) {
                    return None;
                }
                Assurance::Secret
            }
            None if document_url(id).is_some() || registered(keys, id)?.salt.is_empty() => {
                Assurance::Public
            }
            None if keys.has_signed("client secret", id, secret?) => Assurance::Secret,
            None => return None,
        };
        Some(Authenticated {
            id: short_id(id),
            assurance,
            has_unchecked_assertion: false,
        })
    }

    /// Returns whether the operator lists a client with this `id`.
    pub fn is_listed(&self, id: &str) -> bool {
        self.listed.iter().any(|client| client.id == id)
    }

    /// Looks up the keys of the client `id`, in its listing or else in its document.
    pub async fn keys_of(&self, id: &str, address: Holder) -> KeysOfClient {
        if let Some(client) = self.listed.iter().find(|client| client.id == id) {
            let keys = client.keys.clone();
            return keys.map_or(KeysOfClient::None, KeysOfClient::Known);
        }
        let Some(url) = document_url(id) else {
            return KeysOfClient::None;
        };
        if self.document_hosts.iter().all(|it| it != url.authority()) {
            return KeysOfClient::NotFetched;
        }
        match self.document(&url, address).await {
            None => KeysOfClient::Unavailable,
            Some(Metadata { keys: None, .. }) => KeysOfClient::None,
            Some(document) => self
                .keys_within_reach(&document)
                .map_or(KeysOfClient::NotFetched, KeysOfClient::Known),
        }
    }

    /// Returns the keys of a client's `document`, unless they are at a host that is not listed.
    fn keys_within_reach(&self, document: &Metadata) -> Option<ClientKeys> {
        let keys = document.keys.clone()?;
        if !keys.is_within(&self.document_hosts) {
            let fix = "add the host of its jwks_uri to client_document_hosts, if you trust it";
            tracing::info!(client = ?document.name, fix, "a client's keys are not fetched");
            return None;
        }
        Some(keys)
    }

    /// Fetches the metadata document at `url`, or takes it from the cache. Returns `None` if its
    /// host is not listed, or does not serve a valid one.
    async fn document(&self, url: &Url, address: Holder) -> Option<Metadata> {
        let hosts = &self.document_hosts;
        if hosts.iter().all(|host| host != url.authority()) {
            let fix = "add its host to client_document_hosts, if you trust it";
            tracing::info!(
                received = url.as_str(),
                fix,
                "a client's document is not fetched, so the client is unverified"
            );
            return None;
        }
        let fetch = || {
            let client = Arc::clone(&self.documents.client);
            let url = url.clone();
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
                    return Ok(Metadata::of_document(&document));
                }
                Err(refuse("the application's address holds no valid description").into())
            }
        };
        let digest = sha256(url.as_str());
        let document = self
            .documents
            .get_or_fetch(&digest, || address, fetch)
            .await;
        if let Err(refusal) = &document {
            let fix = "check that the gateway can reach this URL";
            tracing::info!(received = url.as_str(), %refusal, fix, "a client's document cannot be had, so the client is unverified");
        }
        document.ok()
    }
}

impl Metadata {
    /// Reads a metadata document, with the ways in which its client authenticates.
    fn of_document(document: &Value) -> Self {
        let methods = document["token_endpoint_auth_methods_supported"].as_array();
        let may_be_public = methods.is_some_and(|all| all.iter().any(|method| method == "none"));
        Self {
            keys: ClientKeys::of_document(document),
            needs_assertion: document["token_endpoint_auth_method"] == "private_key_jwt"
                && !may_be_public,
            ..Self::of(document)
        }
    }

    /// Reads a registration request or a metadata document.
    fn of(json: &Value) -> Self {
        let name = json["client_name"].as_str().unwrap_or_default();
        let redirects = json["redirect_uris"].as_array().into_iter().flatten();
        Self {
            name: readable(name, LONGEST_NAME).unwrap_or_else(|| UNNAMED.to_owned()),
            redirects: redirects
                .map(|uri| uri.as_str().unwrap_or_default().to_owned())
                .collect(),
            ..Self::default()
        }
    }
}

impl Cacheable for Metadata {
    fn size(&self) -> usize {
        let redirects = self.redirects.iter();
        let size: usize = redirects.map(|uri| uri.len() + size_of::<String>()).sum();
        size + self.keys.as_ref().map_or(0, ClientKeys::size)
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
pub(super) fn short_id(id: &str) -> String {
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
