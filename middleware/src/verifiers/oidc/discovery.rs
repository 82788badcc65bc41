//! Where an issuer keeps its keys and answers introspection.

use std::path::PathBuf;

use http::header::ACCEPT;
use http::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use url::Url;

use super::ClientAuth;
use super::keys::{Jwks, KeySet};
use crate::outbound::client::{Client, Outage, Reply};

pub const OPENID: &str = "/.well-known/openid-configuration";
const OAUTH: &str = "/.well-known/oauth-authorization-server";
const LONGEST_BEARER: u64 = 64 * 1024;

/// What is configured about where an issuer is.
pub struct Locator {
    pub issuer: String,
    pub adopt_issuer: bool,
    /// Tried in turn. Empty if the issuer is no URL that may be called.
    pub documents: Vec<Url>,
    /// What stands in for the issuer's URL on the gateway's own network.
    pub internal: Option<String>,
    pub bearer: Option<DiscoveryToken>,
}

/// The gateway's credential for discovery and keys.
pub enum DiscoveryToken {
    Text(SecretString),
    File(PathBuf),
}

#[derive(Deserialize)]
pub struct Document {
    pub issuer: String,
    #[serde(default)]
    pub claims_supported: serde_json::Value,
    pub jwks_uri: Option<String>,
    pub introspection_endpoint: Option<String>,
    pub authorization_endpoint: Option<String>,
    pub code_challenge_methods_supported: Option<Vec<String>>,
    introspection_endpoint_auth_methods_supported: Option<Vec<String>>,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

impl Locator {
    /// Whether `name` is the issuer, or could turn out to be.
    pub fn may_be(&self, name: &str) -> bool {
        name == self.issuer || (self.adopt_issuer && self.differs_by_slash(name))
    }

    /// The first reply that is not a 404.
    pub async fn find(&self, client: &Client, places: &[Url]) -> Result<Reply, Outage> {
        let mut missing = None;
        for url in places {
            let reply = self.get(client, url).await?;
            if reply.status != StatusCode::NOT_FOUND {
                return Ok(reply);
            }
            missing.get_or_insert(reply.outage().cause);
        }
        let cause = missing.unwrap_or_else(|| "the issuer is not a URL that may be called".to_owned());
        Err(Outage::new(cause, "check `issuer`, or set discovery_url or jwks_url"))
    }

    pub fn document(&self, reply: &Reply) -> Result<Document, Outage> {
        let document: Document = reply.json()?;
        if self.may_be(&document.issuer) {
            return Ok(document);
        }
        let theirs: String = document.issuer.chars().take(200).collect();
        let cause = format!("the provider calls itself {theirs:?}, not {:?}", self.issuer);
        Err(if self.differs_by_slash(&theirs) {
            Outage::new(format!("{cause}: the final slash differs"), format!("set issuer = {theirs:?}"))
        } else {
            let fix =
                format!("set issuer = {theirs:?}, and discovery_url if the gateway needs another address");
            Outage::new(cause, fix)
        })
    }

    /// The URL that a document gives as `member`, as the gateway reaches it.
    pub fn endpoint(&self, client: &Client, member: &'static str, text: &str) -> Result<Url, Outage> {
        let path = text.strip_prefix(self.issuer.trim_end_matches('/')).filter(|path| path.starts_with('/'));
        let internal = self.internal.as_deref().zip(path).map(|(base, path)| [base, path].concat());
        client.settings.url(member, internal.as_deref().unwrap_or(text)).map_err(|error| {
            Outage::new(format!("the provider's {member} may not be called"), error.to_string())
        })
    }

    pub async fn keys(&self, client: &Client, url: &Url) -> Result<KeySet, Outage> {
        Ok(KeySet::new(&self.get(client, url).await?.json::<Jwks>()?))
    }

    fn differs_by_slash(&self, name: &str) -> bool {
        name.strip_suffix('/') == Some(&self.issuer) || self.issuer.strip_suffix('/') == Some(name)
    }

    async fn get(&self, client: &Client, url: &Url) -> Result<Reply, Outage> {
        let bearer = match &self.bearer {
            Some(bearer) => Some(bearer.read().await?),
            None => None,
        };
        let reply = client.call(Method::GET, url, |request| {
            // Kubernetes answers 406 to a request for plain JSON alone.
            let request = request.header(ACCEPT, "application/json, application/jwk-set+json");
            bearer.iter().fold(request, |request, bearer| request.bearer_auth(bearer.expose_secret()))
        });
        let reply = reply.await?;
        if matches!(reply.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            let fix = "give the gateway a token that may read it in bearer_file, or the keys in jwks_file";
            return Err(Outage { fix: fix.into(), ..reply.outage() });
        }
        Ok(reply)
    }
}

impl Document {
    /// Basic is the default of RFC 8414.
    pub fn client_auth(&self) -> ClientAuth {
        let methods = self.introspection_endpoint_auth_methods_supported.as_ref();
        let methods = methods.or(self.token_endpoint_auth_methods_supported.as_ref());
        let offers = |name: &str| methods.into_iter().flatten().any(|method| method == name);
        if offers("client_secret_post") && !offers("client_secret_basic") {
            ClientAuth::Form
        } else {
            ClientAuth::Basic
        }
    }
}

impl DiscoveryToken {
    /// A file is read each time, because Kubernetes replaces its tokens.
    async fn read(&self) -> Result<SecretString, Outage> {
        let path = match self {
            Self::Text(text) => return Ok(text.clone()),
            Self::File(path) => path,
        };
        let mut text = String::new();
        let read =
            async { tokio::fs::File::open(path).await?.take(LONGEST_BEARER).read_to_string(&mut text).await };
        read.await.map_err(|error| {
            Outage::new(
                format!("cannot read {}: {error}", path.display()),
                "check bearer_file and its permissions",
            )
        })?;
        Ok(text.trim_start_matches('\u{feff}').trim().into())
    }
}

/// Where OpenID Connect and RFC 8414 put the document of `issuer`.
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
