//! The public URL of an endpoint. Every URL that the layers publish is derived from it.

use url::{Host, Url};

use super::error::ConfigError;

pub(crate) const METADATA: &str = "/.well-known/oauth-protected-resource";

/// An `http` or `https` URL without credentials, query or fragment.
#[derive(Clone, Debug)]
pub(crate) struct Resource(Url);

impl Resource {
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        let invalid = || {
            let message = "the public URL must begin like https://mcp.example.com, and have no user, \
                           query or fragment";
            ConfigError::new("public_url", message)
        };
        let url = Url::parse(text).map_err(|error| invalid().caused_by(error))?;
        let is_plain = matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none();
        if !is_plain {
            return Err(invalid());
        }
        Ok(Self(url))
    }

    /// Returns the URL in its canonical form, which has no final slash.
    pub fn url(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }

    pub fn path(&self) -> &str {
        self.0.path().trim_end_matches('/')
    }

    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default()
    }

    pub fn origin(&self) -> String {
        self.0.origin().ascii_serialization()
    }

    /// Returns whether the URL uses TLS or loopback, so that the network cannot read its requests.
    #[cfg(feature = "sign-in")]
    pub fn is_confidential(&self) -> bool {
        self.0.scheme() == "https" || is_loopback(&self.0)
    }

    pub fn metadata_path(&self) -> String {
        format!("{METADATA}{}", self.path())
    }
}

/// Returns whether `url` names this machine, by address or as `localhost`.
pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}
