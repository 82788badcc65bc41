//! Finds an issuer's discovery document and endpoints, and fetches its keys.

use std::path::PathBuf;

use http::Method;
use http::header::ACCEPT;
use secrecy::{ExposeSecret, SecretString};
use tokio::io::AsyncReadExt;
use url::Url;

use super::keys::{Jwks, KeySet};
use crate::outbound::client::{Client, Outage, Reply};
use crate::outbound::discovery::ServerMetadata;

const LONGEST_BEARER: u64 = 64 * 1024;

/// The settings that say where an issuer is, and how to reach it.
pub struct Locator {
    pub issuer: String,
    /// Whether the discovery document may correct the issuer's final slash.
    pub adopt_issuer: bool,
    /// The URLs at which the discovery document may be, in the order to try. It is empty if the
    /// issuer is not a URL that may be called.
    pub documents: Vec<Url>,
    /// The URL that replaces the issuer's on the gateway's own network.
    pub internal: Option<String>,
    pub bearer: Option<DiscoveryToken>,
}

/// The gateway's credential for discovery and keys.
pub enum DiscoveryToken {
    Text(SecretString),
    File(PathBuf),
}

impl Locator {
    /// Whether `name` is the issuer, or could turn out to be.
    pub fn may_be(&self, name: &str) -> bool {
        name == self.issuer || (self.adopt_issuer && self.differs_by_slash(name))
    }

    pub async fn find(&self, client: &Client) -> Result<(ServerMetadata, Reply), Outage> {
        ServerMetadata::find(&self.documents, |url| self.get(client, url)).await
    }

    /// Returns the `iss` of access tokens according to `document`. AD FS gives them an issuer that
    /// differs from its own.
    pub fn name_in<'a>(&self, document: &'a ServerMetadata) -> &'a str {
        document
            .text("access_token_issuer")
            .filter(|name| *name == self.issuer)
            .unwrap_or(document.issuer())
    }

    /// Returns `document`, or fails if it names a different issuer.
    pub fn check(&self, document: ServerMetadata) -> Result<ServerMetadata, Outage> {
        if self.may_be(self.name_in(&document)) {
            return Ok(document);
        }
        let theirs: String = document.issuer().chars().take(200).collect();
        let cause = format!(
            "the provider calls itself {theirs:?}, not {:?}",
            self.issuer
        );
        Err(if self.differs_by_slash(&theirs) {
            Outage::new(
                format!("{cause}: the final slash differs"),
                format!("set issuer = {theirs:?}"),
            )
        } else {
            let fix = format!(
                "set issuer = {theirs:?}, and discovery_url if the gateway needs another address"
            );
            Outage::new(cause, fix)
        })
    }

    /// Parses `text`, the value of the document's `member`, and rewrites it to the internal address
    /// if there is one.
    pub fn endpoint(
        &self,
        client: &Client,
        member: &'static str,
        text: &str,
    ) -> Result<Url, Outage> {
        let path = text
            .strip_prefix(self.issuer.trim_end_matches('/'))
            .filter(|path| path.starts_with('/'));
        let internal = self
            .internal
            .as_deref()
            .zip(path)
            .map(|(base, path)| [base, path].concat());
        client
            .settings
            .url(member, internal.as_deref().unwrap_or(text))
            .map_err(|error| {
                Outage::new(
                    format!("the provider's {member} may not be called"),
                    error.to_string(),
                )
            })
    }

    pub async fn keys(&self, client: &Client, url: &Url) -> Result<KeySet, Outage> {
        let reply = self.get(client, url).await?;
        Ok(KeySet::new(
            &reply
                .json::<Jwks>()
                .map_err(|outage| reply.explain_denial(outage))?,
        ))
    }

    fn differs_by_slash(&self, name: &str) -> bool {
        name.strip_suffix('/') == Some(&self.issuer) || self.issuer.strip_suffix('/') == Some(name)
    }

    pub async fn get(&self, client: &Client, url: &Url) -> Result<Reply, Outage> {
        let bearer = match &self.bearer {
            Some(bearer) => Some(bearer.read().await?),
            None => None,
        };
        let reply = client.call(Method::GET, url, |request| {
            // Kubernetes answers 406 to a request for plain JSON alone.
            let request = request.header(ACCEPT, "application/json, application/jwk-set+json");
            match &bearer {
                Some(bearer) => request.bearer_auth(bearer.expose_secret()),
                None => request,
            }
        });
        reply.await
    }
}

impl DiscoveryToken {
    /// Returns the token. A file is read again each time, because Kubernetes replaces its tokens.
    async fn read(&self) -> Result<SecretString, Outage> {
        let path = match self {
            Self::Text(text) => return Ok(text.clone()),
            Self::File(path) => path,
        };
        let mut text = String::new();
        let read = async {
            tokio::fs::File::open(path)
                .await?
                .take(LONGEST_BEARER)
                .read_to_string(&mut text)
                .await
        };
        read.await.map_err(|error| {
            Outage::new(
                format!("cannot read {}: {error}", path.display()),
                "check bearer_file and its permissions",
            )
        })?;
        Ok(text.trim_start_matches('\u{feff}').trim().into())
    }
}
