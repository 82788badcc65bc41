//! A provider's complete response, and what its status and headers mean for the gateway.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, StatusCode};
use serde::de::DeserializeOwned;
use url::Url;

use super::outage::{BackoffScope, Outage, without_query};
use crate::base::clock;
use crate::base::status::Finding;

/// How far a provider's clock may be from ours.
pub const LEEWAY: Duration = Duration::from_secs(30);

/// A response whose body has been read to its end.
pub struct Reply {
    pub url: Url,
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    /// Returns the trimmed value of the header `name`.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().map(str::trim)
    }

    /// Parses the body. It fails unless the status is 200 and the body is a `T`.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Outage> {
        if self.status != StatusCode::OK {
            return Err(self.outage());
        }
        // The parser's error is not kept as the source, because it can quote a token from the body.
        serde_json::from_slice(&self.body).map_err(|_| self.not_json())
    }

    /// Returns the string member `name` of a JSON body, or an empty string.
    pub fn member(&self, name: &str) -> String {
        let body: serde_json::Value = serde_json::from_slice(&self.body).unwrap_or_default();
        body[name].as_str().unwrap_or_default().to_owned()
    }

    /// Returns the outage for a reply whose body is not the JSON that was asked for.
    pub(super) fn not_json(&self) -> Outage {
        Outage::new(
            format!(
                "{} did not answer with the expected JSON",
                without_query(&self.url)
            ),
            "check the URL, and that no login page or proxy stands before the provider",
        )
    }

    /// Returns the outage for a reply whose status is not the expected one.
    pub fn outage(&self) -> Outage {
        let fix = match self.status.as_u16() {
            300..=399 => "redirects are never followed: configure the URL that it leads to",
            429 => "wait, or raise cache_ttl or the provider's rate limit",
            500.. => "wait for the provider; stale_grace keeps known callers served meanwhile",
            _ => "check the URL, and that the provider lets this gateway in",
        };
        let cause = format!("{} answered {}", without_query(&self.url), self.status);
        let mut outage = Outage::new(cause, fix).asking_for(self.retry_after());
        outage.is_lasting = matches!(self.status.as_u16(), 300..=405);
        // With these a proxy says that it stopped waiting for the provider. The second is Cloudflare's.
        outage.may_have_acted = matches!(self.status.as_u16(), 504 | 524);
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            outage.backoff = BackoffScope::UnknownTokens;
        }
        outage
    }

    /// Changes the fix of `outage` if this reply says that the document or key set needs a token.
    pub fn explain_denial(&self, mut outage: Outage) -> Outage {
        if matches!(self.status.as_u16(), 401 | 403) {
            outage.fix =
                "give the gateway a token that may read it in bearer_file, or the keys in jwks_file".into();
        }
        outage
    }

    /// Returns when the provider sent the reply, by the provider's clock.
    pub fn date(&self) -> Option<SystemTime> {
        http_date(self.header(DATE.as_str())?)
    }

    /// Compares the provider's clock with ours, for `doctor`. Returns `None` if the reply has no
    /// date.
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

    /// Reads `Retry-After`, which is either a number of seconds or a date.
    fn retry_after(&self) -> Option<Duration> {
        let text = self.header(RETRY_AFTER.as_str())?;
        if let Ok(seconds) = text.parse() {
            return Some(Duration::from_secs(seconds));
        }
        Some(
            http_date(text)?
                .duration_since(clock::now())
                .unwrap_or_default(),
        )
    }
}

fn http_date(text: &str) -> Option<SystemTime> {
    let time = jiff::fmt::rfc2822::DateTimeParser::new()
        .parse_timestamp(text)
        .ok()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(time.as_second().try_into().ok()?))
}
