//! Decides which of a third party's URLs may be called.
//!
//! Discovered URLs are the third party's choice. They must be https and lead to a public address,
//! unless the operator's own settings name their host.

use std::sync::Arc;

use quick_cache::sync::Cache;
use url::{Host, Url};

use crate::base::address::is_public;
use crate::base::error::ConfigError;
use crate::outbound::ProviderSettings;
use crate::outbound::client::{Client, Outage};

/// The most discovered hosts whose clients are kept.
const MOST_HOSTS: usize = 16;

/// The HTTP clients for one third party.
pub(super) struct Reach {
    /// The operator's own URLs, each with the client for its host.
    trusted: Vec<(Url, Arc<Client>)>,
    discovered: Cache<String, Arc<Client>>,
}

impl Reach {
    pub fn new() -> Self {
        Self {
            trusted: Vec::new(),
            discovered: Cache::new(MOST_HOSTS),
        }
    }

    /// Allows the host of `url`, by plain http too if `url` is that.
    pub fn trust(&mut self, url: &Url, ca_pem: Option<String>) -> Result<(), ConfigError> {
        let settings = ProviderSettings {
            allow_http: true,
            ca_pem,
            ..ProviderSettings::default()
        };
        let client = Client::new("a third party", settings)?.timing_connects();
        self.trusted.push((url.clone(), Arc::new(client)));
        Ok(())
    }

    /// Parses a discovered URL, and checks what can be told without resolving its host.
    pub fn parse(&self, text: &str) -> Result<Url, Outage> {
        let Ok(url) = Url::parse(text) else {
            let cause = "the third party's metadata has a URL that cannot be read";
            return Err(Outage::new(cause, "set `issuer`, or both endpoints"));
        };
        self.client(&url)?;
        Ok(url)
    }

    /// Returns the client that may call `url`.
    pub fn client(&self, url: &Url) -> Result<Arc<Client>, Outage> {
        let is_https = url.scheme() == "https";
        for (own, client) in &self.trusted {
            if own.host() == url.host() && (is_https || own.scheme() == url.scheme()) {
                return Ok(Arc::clone(client));
            }
        }
        let may_be_public = match url.host() {
            Some(Host::Domain(_)) => true,
            Some(Host::Ipv4(address)) => is_public(address.into()),
            Some(Host::Ipv6(address)) => is_public(address.into()),
            None => false,
        };
        let host = url.host_str().unwrap_or_default();
        if !is_https || !may_be_public {
            return Err(Outage::new(
                format!("the third party names a URL at {host:?} that is not https or not public"),
                "if you trust that server, name it in `issuer`",
            ));
        }
        self.discovered.get_or_insert_with(host, || {
            match Client::new(host, ProviderSettings::default()) {
                Ok(client) => Ok(Arc::new(client.only_if_public(host).timing_connects())),
                Err(error) => Err(Outage::new(error.to_string(), "check the settings")),
            }
        })
    }
}
