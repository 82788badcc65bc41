//! Makes the HTTP calls to one provider, within limits on time and size, and tracks whether the
//! provider is healthy.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::Method;
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use reqwest::RequestBuilder;
use tokio::time::Instant;
use url::Url;

use super::ProviderSettings;
use super::http::{PublicResolver, http_client_builder, tls_from_pem};
pub use super::outage::{BackoffScope, Outage};
#[cfg(feature = "oidc")]
pub use super::reply::LEEWAY;
pub use super::reply::Reply;
use crate::base::error::ConfigError;
use crate::base::resource::is_loopback;
use crate::base::status::Status;
use crate::mcp::refusal::Refusal;

const LARGEST_REPLY: usize = 1 << 20;
/// For this long after a failure, the provider counts as failing and the same failure is not warned
/// about again.
const RECENT: Duration = Duration::from_secs(10);

/// The connections to one provider, and the counters that `/ready` and the metrics report for it.
pub struct Client {
    /// The provider's URL, for logs.
    name: String,
    pub settings: ProviderSettings,
    /// Each kind of URL has its own proxy and TLS settings, and so its own client, which is made on
    /// first use.
    remote_https: OnceLock<reqwest::Client>,
    loopback_https: OnceLock<reqwest::Client>,
    plain_http: OnceLock<reqwest::Client>,
    /// A host that is called only at its public addresses.
    public_only: Option<String>,
    connect_timeout: Option<Duration>,
    calls: AtomicU64,
    failures: AtomicU64,
    has_answered: AtomicBool,
    /// Whether the latest failure points at a wrong URL or secret.
    is_misconfigured: AtomicBool,
    /// The time and cause of the latest warning, until the provider answers again.
    last_warning: Mutex<Option<(Instant, String)>>,
}

impl Client {
    /// Checks `settings`, without using the network.
    pub fn new(name: &str, settings: ProviderSettings) -> Result<Self, ConfigError> {
        settings.check()?;
        if let Some(pem) = &settings.ca_pem {
            tls_from_pem(pem)?;
        }
        Ok(Self {
            name: name.to_owned(),
            settings,
            remote_https: OnceLock::new(),
            loopback_https: OnceLock::new(),
            plain_http: OnceLock::new(),
            public_only: None,
            connect_timeout: None,
            calls: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            has_answered: AtomicBool::new(false),
            is_misconfigured: AtomicBool::new(false),
            last_warning: Mutex::new(None),
        })
    }

    /// Has the client connect only to the public addresses of `host`, whose name a third party chose.
    #[cfg(feature = "sign-in")]
    pub fn only_if_public(self, host: &str) -> Self {
        Self {
            public_only: Some(host.to_owned()),
            ..self
        }
    }

    /// Gives connecting a timeout of its own, so that a request with a longer one that never left
    /// can be told from one that got no answer.
    #[cfg(feature = "sign-in")]
    pub fn timing_connects(self) -> Self {
        Self {
            connect_timeout: Some(self.settings.timeout),
            ..self
        }
    }

    /// Sends a request, to which `complete` adds the headers and body. A reply with any status is
    /// `Ok`.
    pub async fn call(
        &self,
        method: Method,
        url: &Url,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Reply, Outage> {
        let request = self
            .http_client(url)?
            .request(method, url.clone())
            .timeout(self.settings.timeout);
        self.calls.fetch_add(1, Relaxed);
        let response = complete(request)
            .send()
            .await
            .map_err(|error| Outage::of_transport(url, error))?;
        let (head, body) = http::Response::from(response).into_parts();
        let body = Limited::new(body, LARGEST_REPLY)
            .collect()
            .await
            .map_err(|error| Outage::of_transport(url, error))?;
        Ok(Reply {
            url: url.clone(),
            status: head.status,
            headers: head.headers,
            body: body.to_bytes(),
        })
    }

    /// Parses `text`, and checks that the settings allow a credential to be sent there.
    pub(super) fn allowed_url(&self, text: &str) -> Result<Url, Outage> {
        self.settings
            .url("the URL", text)
            .map_err(|error| Outage::not_sent(error, "correct the URL"))
    }

    /// Notes that the provider gave a usable answer.
    pub fn succeeded(&self) {
        self.has_answered.store(true, Relaxed);
        if self.last_warning.lock().take().is_some() {
            tracing::info!(provider = self.name, "a provider answers again");
        }
    }

    /// Counts and logs a failure. A repeated failure is logged at debug level, so an outage cannot
    /// flood the log.
    pub fn failed(&self, outage: &Outage) {
        self.failures.fetch_add(1, Relaxed);
        self.is_misconfigured.store(outage.is_lasting, Relaxed);
        let provider = &self.name;
        let received = &outage.cause;
        let fix = &outage.fix;
        let mut last_warning = self.last_warning.lock();
        if let Some((at, cause)) = &*last_warning
            && at.elapsed() < RECENT
            && cause == received
        {
            tracing::debug!(provider, received, fix, "a provider gave no usable answer");
        } else {
            *last_warning = Some((Instant::now(), received.clone()));
            tracing::warn!(provider, received, fix, "a provider gave no usable answer");
        }
    }

    /// Returns the 503 for a caller whose token the provider could not judge. It says if the
    /// settings are at fault.
    pub fn refusal(&self, wait: Duration) -> Refusal {
        if self.is_misconfigured.load(Relaxed) && self.is_failing() {
            return Refusal::ProviderMisconfigured(wait);
        }
        Refusal::ProviderUnavailable(wait)
    }

    /// Returns whether the provider failed recently and has not answered since.
    pub fn is_failing(&self) -> bool {
        self.last_warning
            .lock()
            .as_ref()
            .is_some_and(|(at, _)| at.elapsed() < RECENT)
    }

    /// Returns the counters. A provider that has answered once stays ready, because cached callers
    /// can still be served.
    pub fn status(&self) -> Status {
        Status {
            ready: self.has_answered.load(Relaxed) || !self.is_failing(),
            provider_calls: self.calls.load(Relaxed),
            provider_failures: self.failures.load(Relaxed),
            ..Status::default()
        }
    }

    fn http_client(&self, url: &Url) -> Result<&reqwest::Client, Outage> {
        let cell = match url.scheme() {
            "https" if is_loopback(url) => &self.loopback_https,
            "https" => &self.remote_https,
            _ => &self.plain_http,
        };
        if let Some(client) = cell.get() {
            return Ok(client);
        }
        let mut builder = http_client_builder(url, self.settings.ca_pem.as_deref())
            .map_err(|error| Outage::not_sent(error, "correct ca_file"))?;
        if let Some(host) = &self.public_only {
            builder = builder.dns_resolver(PublicResolver(host.clone()));
        }
        if let Some(timeout) = self.connect_timeout {
            builder = builder.connect_timeout(timeout);
        }
        let client = builder
            .build()
            .map_err(|error| Outage::of_transport(url, error))?;
        Ok(cell.get_or_init(|| client))
    }
}
