//! Calls to one provider: bounded in time and size, counted, and never redirected.

use std::error::Error;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use reqwest::{ClientBuilder, RequestBuilder};
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use url::Url;

use super::ProviderSettings;
use super::tls::tls_trusting;
use crate::base::clock;
use crate::base::error::ConfigError;
use crate::base::resource::is_loopback;
use crate::base::status::{Finding, Status};
use crate::mcp::refusal::Refusal;

const LARGEST_REPLY: usize = 1 << 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(60 * 60);
const USUAL_WAIT: Duration = Duration::from_secs(2);
/// How long a failure counts as the provider's present state, and is not warned about again.
const RECENT: Duration = Duration::from_secs(10);
/// How far a provider's clock may be from ours.
pub const LEEWAY: Duration = Duration::from_secs(30);

pub struct Client {
    /// The provider's URL, for logs.
    name: String,
    pub settings: ProviderSettings,
    /// `None` for the system's certificates.
    tls: Option<ClientConfig>,
    /// Made on first use: loading the system's certificates is slow, and fails where there are none.
    secure: OnceLock<reqwest::Client>,
    local: OnceLock<reqwest::Client>,
    plain: OnceLock<reqwest::Client>,
    calls: AtomicU64,
    failures: AtomicU64,
    answered: AtomicBool,
    /// Whether the latest failure was one that waiting does not mend.
    is_set_up_wrongly: AtomicBool,
    warned: Mutex<Option<(Instant, String)>>,
}

/// A whole response.
pub struct Reply {
    pub url: Url,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// Why a provider gave no usable answer. It never holds a token, nor text from the provider's body.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Outage {
    pub(crate) cause: String,
    pub(crate) fix: String,
    /// The provider's own wish.
    pub(crate) retry_after: Option<Duration>,
    pub(crate) backoff: BackoffScope,
    /// It answered, and the answer points at a wrong URL or secret.
    pub(crate) is_lasting: bool,
}

/// Whom a provider's request to wait is meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackoffScope {
    /// The provider is out.
    Everyone,
    /// A quota that junk may have spent.
    UnknownTokens,
    /// The quota of the token's owner, or other trouble that is theirs alone.
    Owner,
}

impl Client {
    pub fn new(name: &str, settings: ProviderSettings) -> Result<Self, ConfigError> {
        settings.check()?;
        let trusting = |pem: &str| {
            let roots = CertificateDer::pem_slice_iter(pem.as_bytes())
                .collect::<Result<_, _>>()
                .ok();
            let mut tls = roots
                .and_then(tls_trusting)
                .map(|builder| builder.with_no_client_auth())
                .ok_or_else(|| {
                    ConfigError::new(
                        "ca_file",
                        "no CA certificate was found: point ca_file at one in PEM form",
                    )
                })?;
            tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            Ok(tls)
        };
        Ok(Self {
            name: name.to_owned(),
            tls: settings.ca_pem.as_deref().map(trusting).transpose()?,
            settings,
            secure: OnceLock::new(),
            local: OnceLock::new(),
            plain: OnceLock::new(),
            calls: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            answered: AtomicBool::new(false),
            is_set_up_wrongly: AtomicBool::new(false),
            warned: Mutex::new(None),
        })
    }

    /// Sends the request that `shape` completes. A reply of any status is `Ok`.
    pub async fn call(
        &self,
        method: Method,
        url: &Url,
        shape: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Reply, Outage> {
        let failed = |error: &(dyn Error + 'static)| Outage::of_transport(url, error);
        let client = self.client(url).map_err(|error| failed(&error))?;
        let request = shape(
            client
                .request(method, url.clone())
                .timeout(self.settings.timeout),
        );
        self.calls.fetch_add(1, Relaxed);
        let response = request.send().await.map_err(|error| failed(&error))?;
        let (head, body) = http::Response::from(response).into_parts();
        let body = Limited::new(body, LARGEST_REPLY)
            .collect()
            .await
            .map_err(|error| failed(&*error))?;
        Ok(Reply {
            url: url.clone(),
            status: head.status,
            headers: head.headers,
            body: body.to_bytes(),
        })
    }

    /// Notes that the provider gave a usable answer.
    pub fn succeeded(&self) {
        self.answered.store(true, Relaxed);
        if self.warned.lock().take().is_some() {
            tracing::info!(provider = self.name, "a provider answers again");
        }
    }

    /// Counts and logs a failure. A repeated one is not a warning, so that an outage cannot flood the log.
    pub fn failed(&self, outage: &Outage) {
        self.failures.fetch_add(1, Relaxed);
        self.is_set_up_wrongly.store(outage.is_lasting, Relaxed);
        let provider = &self.name;
        let received = &outage.cause;
        let fix = &outage.fix;
        let mut warned = self.warned.lock();
        if warned
            .as_ref()
            .is_some_and(|(at, cause)| at.elapsed() < RECENT && cause == received)
        {
            tracing::debug!(provider, received, fix, "a provider gave no usable answer");
        } else {
            *warned = Some((Instant::now(), received.clone()));
            tracing::warn!(provider, received, fix, "a provider gave no usable answer");
        }
    }

    /// For a caller who gets no verdict.
    pub fn refusal(&self, wait: Duration) -> Refusal {
        if self.is_set_up_wrongly.load(Relaxed) && self.is_failing() {
            return Refusal::ProviderMisconfigured(wait);
        }
        Refusal::ProviderUnavailable(wait)
    }

    pub fn is_failing(&self) -> bool {
        self.warned
            .lock()
            .as_ref()
            .is_some_and(|(at, _)| at.elapsed() < RECENT)
    }

    /// A provider that has answered once stays ready, because its cached callers can still be served.
    pub fn status(&self) -> Status {
        Status {
            ready: self.answered.load(Relaxed) || !self.is_failing(),
            provider_calls: self.calls.load(Relaxed),
            provider_failures: self.failures.load(Relaxed),
            ..Status::default()
        }
    }

    /// `HTTPS_PROXY` applies to https off loopback only: a proxy could read anything sent as plain http.
    fn client(&self, url: &Url) -> reqwest::Result<&reqwest::Client> {
        let trusting = || match &self.tls {
            Some(tls) => builder().tls_backend_preconfigured(tls.clone()),
            None => builder(),
        };
        let (cell, make): (_, &dyn Fn() -> ClientBuilder) = match url.scheme() {
            "https" if is_loopback(url) => (&self.local, &|| trusting().no_proxy()),
            "https" => (&self.secure, &trusting),
            _ => (&self.plain, &|| builder().tls_certs_only([]).no_proxy()),
        };
        match cell.get() {
            Some(client) => Ok(client),
            None => make().build().map(|client| cell.get_or_init(|| client)),
        }
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().map(str::trim)
    }

    /// The body of a 200.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Outage> {
        if self.status != StatusCode::OK {
            return Err(self.outage());
        }
        serde_json::from_slice(&self.body).map_err(|_| {
            let cause = format!("{} did not answer with the expected JSON", shown(&self.url));
            Outage::new(
                cause,
                "check the URL, and that no login page or proxy stands before the provider",
            )
        })
    }

    /// A text in the JSON of a refusal, or nothing.
    pub fn member(&self, name: &str) -> String {
        let body: serde_json::Value = serde_json::from_slice(&self.body).unwrap_or_default();
        body[name].as_str().unwrap_or_default().to_owned()
    }

    /// This reply as one that holds no verdict.
    pub fn outage(&self) -> Outage {
        let fix = match self.status.as_u16() {
            300..=399 => "redirects are never followed: configure the URL that it leads to",
            429 => "wait, or raise cache_ttl or the provider's rate limit",
            500.. => "wait for the provider; stale_grace keeps known callers served meanwhile",
            _ => "check the URL, and that the provider lets this gateway in",
        };
        let wait = |text: &str| {
            let until = |time: SystemTime| time.duration_since(clock::now()).unwrap_or_default();
            text.parse()
                .map(Duration::from_secs)
                .ok()
                .or_else(|| http_date(text).map(until))
        };
        let throttled = self.status == StatusCode::TOO_MANY_REQUESTS;
        Outage {
            backoff: if throttled {
                BackoffScope::UnknownTokens
            } else {
                BackoffScope::Everyone
            },
            is_lasting: matches!(self.status.as_u16(), 300..=405),
            ..Outage::new(
                format!("{} answered {}", shown(&self.url), self.status),
                fix,
            )
        }
        .asking_for(self.header(RETRY_AFTER.as_str()).and_then(wait))
    }

    /// `outage`, with the fix for a document or key set that the provider does not show to everyone.
    pub fn explain_denial(&self, outage: Outage) -> Outage {
        let fix =
            "give the gateway a token that may read it in bearer_file, or the keys in jwks_file";
        if matches!(self.status.as_u16(), 401 | 403) {
            Outage {
                fix: fix.into(),
                ..outage
            }
        } else {
            outage
        }
    }

    /// When the provider sent it, by the provider's clock.
    pub fn date(&self) -> Option<SystemTime> {
        http_date(self.header(DATE.as_str())?)
    }

    /// Compares the provider's clock with ours.
    pub fn clock(&self) -> Option<Finding> {
        let (skew, side) = match self.date()?.duration_since(clock::now()) {
            Ok(skew) => (skew, "ahead of"),
            Err(behind) => (behind.duration(), "behind"),
        };
        if skew <= LEEWAY {
            return Some(Finding::pass(
                "clock",
                "the provider's clock agrees with this machine's",
            ));
        }
        let detail = format!(
            "clock skew: the provider's clock is {} s {side} this machine's",
            skew.as_secs()
        );
        Some(Finding::fail(
            "clock",
            detail,
            "synchronise both clocks with NTP",
        ))
    }
}

impl Outage {
    pub(crate) fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            fix: fix.into(),
            retry_after: None,
            backoff: BackoffScope::Everyone,
            is_lasting: false,
        }
    }

    pub(crate) fn asking_for(self, wait: Option<Duration>) -> Self {
        Self {
            retry_after: wait.map(|wait| wait.min(LONGEST_PAUSE)),
            ..self
        }
    }

    pub(crate) fn refusal(&self) -> Refusal {
        Refusal::ProviderUnavailable(self.retry_after.unwrap_or(USUAL_WAIT))
    }

    pub(crate) fn finding(self, check: &'static str) -> Finding {
        Finding::fail(check, self.cause, self.fix)
    }

    fn of_transport(url: &Url, error: &(dyn Error + 'static)) -> Self {
        let root = std::iter::successors(Some(error), |&error| error.source())
            .last()
            .unwrap_or(error);
        let fix = "check the URL, the network and `timeout`; a private CA needs ca_file";
        Self::new(format!("{} cannot be read: {root}", shown(url)), fix)
    }
}

fn builder() -> ClientBuilder {
    reqwest::Client::builder()
        .user_agent(concat!("seatgate/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        // Node closes an idle connection after 5 s, and a call that crossed that close would be an outage.
        .pool_idle_timeout(Duration::from_secs(4))
}

/// Without the query, which may hold a key.
fn shown(url: &Url) -> &str {
    &url[..url::Position::AfterPath]
}

fn http_date(text: &str) -> Option<SystemTime> {
    let time = jiff::fmt::rfc2822::DateTimeParser::new()
        .parse_timestamp(text)
        .ok()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(time.as_second().try_into().ok()?))
}
