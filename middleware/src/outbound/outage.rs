//! The error for a provider that gave no usable answer.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use url::Url;

use super::http::{certificate_error, root_cause};
use crate::base::body::BoxError;
use crate::base::status::Finding;
use crate::mcp::refusal::Refusal;

/// The longest `Retry-After` that is obeyed.
const LONGEST_PAUSE: Duration = Duration::from_secs(60 * 60);
/// The wait that a caller is told when the provider named none.
const USUAL_WAIT: Duration = Duration::from_secs(2);

/// The reason why a provider gave no usable answer.
///
/// Its text includes the innermost cause. It never holds a token, a URL's query or text from the
/// provider's reply.
#[derive(Clone, Debug)]
pub struct Outage {
    pub(crate) kind: OutageKind,
    pub(crate) cause: String,
    /// What the operator can do about it.
    pub(crate) fix: String,
    /// How long the provider asked its clients to wait.
    pub(crate) retry_after: Option<Duration>,
    pub(crate) backoff: BackoffScope,
    /// Whether the answer points at a wrong URL or secret, so that waiting will not help.
    pub(crate) is_lasting: bool,
    pub(crate) may_have_acted: bool,
    pub(crate) source: Option<Arc<dyn Error + Send + Sync>>,
}

/// The way in which a call to a provider failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutageKind {
    /// Nothing was sent, because the URL or the TLS settings cannot be used.
    NotSent,
    /// The connection could not be made, or broke before the reply was complete.
    Network,
    /// The provider's certificate was not accepted.
    Certificate,
    /// The provider did not answer in time.
    Timeout,
    /// The provider answered with an error status, or with something other than what was asked for.
    BadReply,
}

/// Who has to wait when a provider asks for a pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackoffScope {
    /// All callers, because the provider is down.
    Everyone,
    /// Callers with tokens that the provider has not accepted before, since invalid tokens may have
    /// spent its quota.
    UnknownTokens,
    /// Only the token's owner, whose own quota is spent or whose account has a problem.
    Owner,
}

impl Outage {
    /// Returns the way in which the call failed.
    pub fn kind(&self) -> OutageKind {
        self.kind
    }

    /// Returns whether the provider may have acted on the request, so that repeating it could spend
    /// a code or a token twice. It has not if the request was never sent, or if it reported a failure.
    pub fn may_have_acted(&self) -> bool {
        self.may_have_acted
    }

    /// Creates an outage of the kind [`OutageKind::BadReply`].
    pub(crate) fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            kind: OutageKind::BadReply,
            cause: cause.into(),
            fix: fix.into(),
            retry_after: None,
            backoff: BackoffScope::Everyone,
            is_lasting: false,
            may_have_acted: true,
            source: None,
        }
    }

    /// Creates the outage for a request that could not be made.
    pub(super) fn not_sent(error: impl Error + Send + Sync + 'static, fix: &str) -> Self {
        Self {
            kind: OutageKind::NotSent,
            cause: error.to_string(),
            may_have_acted: false,
            source: Some(Arc::new(error)),
            ..Self::new("", fix)
        }
    }

    /// Creates the outage for a call to `url` that failed before its reply was complete.
    pub(super) fn of_transport(url: &Url, error: impl Into<BoxError>) -> Self {
        let mut kind = OutageKind::Network;
        let mut may_have_acted = true;
        let error: BoxError = match error.into().downcast::<reqwest::Error>() {
            Ok(error) => {
                may_have_acted = !error.is_connect() && !error.is_builder();
                if error.is_timeout() {
                    kind = OutageKind::Timeout;
                } else if error.is_builder() {
                    kind = OutageKind::NotSent;
                } else if certificate_error(&*error).is_some() {
                    kind = OutageKind::Certificate;
                }
                error.without_url().into()
            }
            // The only other error is that of the limit on a reply's size.
            Err(too_large) => {
                kind = OutageKind::BadReply;
                too_large
            }
        };
        let cause = format!(
            "{} cannot be read: {}",
            without_query(url),
            root_cause(&*error)
        );
        let fix = "check the URL, the network and `timeout`; a private CA needs ca_file";
        Self {
            kind,
            may_have_acted,
            source: Some(error.into()),
            ..Self::new(cause, fix)
        }
    }

    /// Records how long the provider asked its clients to wait.
    pub(crate) fn asking_for(self, wait: Option<Duration>) -> Self {
        Self {
            retry_after: wait.map(|wait| wait.min(LONGEST_PAUSE)),
            ..self
        }
    }

    /// Returns the answer for a caller whom this outage affects.
    pub(crate) fn refusal(&self) -> Refusal {
        Refusal::ProviderUnavailable(self.retry_after.unwrap_or(USUAL_WAIT))
    }

    /// Returns this outage as the result of `doctor`'s check named `check`.
    pub(crate) fn finding(self, check: &'static str) -> Finding {
        Finding::fail(check, self.cause, self.fix)
    }
}

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl Error for Outage {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

/// Returns `url` as it may be shown in a message. The query is left out, because it may hold a key.
pub(super) fn without_query(url: &Url) -> &str {
    &url[..url::Position::AfterPath]
}
