//! The settings that all providers have in common.

use std::time::Duration;

use url::Url;

use crate::base::error::ConfigError;
use crate::base::resource::is_loopback;

const YEAR: Duration = Duration::from_secs(366 * 24 * 60 * 60);

/// How a provider is reached, and how long its answers are cached. Start from `default()` and set
/// fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ProviderSettings {
    /// Certificates in PEM form, to trust in place of the system's.
    pub ca_pem: Option<String>,
    /// Permits plain http to a host that is not loopback.
    pub allow_http: bool,
    /// How long the provider may take to judge one token. The default is 5 s.
    pub timeout: Duration,
    /// How long a token that the provider accepted is cached. `None` means 30 s for introspection,
    /// and 5 minutes for GitLab and GitHub.
    pub cache_ttl: Option<Duration>,
    /// How long after `cache_ttl` a cached token is still accepted while the provider is down. The
    /// default is zero.
    pub stale_grace: Duration,
    /// How many calls about unknown tokens may fail or be rejected in a minute. The default is 300.
    pub rejections_per_minute: u32,
}

impl Default for ProviderSettings {
    fn default() -> Self {
        Self {
            ca_pem: None,
            allow_http: false,
            timeout: Duration::from_secs(5),
            cache_ttl: None,
            stale_grace: Duration::ZERO,
            rejections_per_minute: 300,
        }
    }
}

impl ProviderSettings {
    /// Parses the URL in `setting`, and checks that a credential may be sent there. The error does
    /// not quote the URL, since it may hold a password.
    pub(crate) fn url(&self, setting: &'static str, text: &str) -> Result<Url, ConfigError> {
        let usable = |url: &Url| {
            matches!(url.scheme(), "http" | "https")
                && url.username().is_empty()
                && url.password().is_none()
                && url.fragment().is_none()
        };
        let url = Url::parse(text).ok().filter(usable).ok_or_else(|| {
            let message = format!(
                "{setting} must look like https://auth.example.com, with no user or fragment"
            );
            ConfigError::new(setting, message)
        })?;
        if url.scheme() == "http" && !self.allow_http && !is_loopback(&url) {
            let fix = "use https, or set allow_http = true if the network between is trusted";
            return Err(ConfigError::new(
                setting,
                format!("{setting} is plain http off loopback: {fix}"),
            ));
        }
        Ok(url)
    }

    /// Checks that each setting is within its range.
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let (setting, range) = if self.timeout.is_zero() || self.timeout > Duration::from_secs(300)
        {
            ("timeout", "more than 0s and at most 5m")
        } else if self.cache_ttl.is_some_and(|ttl| ttl > YEAR) {
            ("cache_ttl", "at most a year")
        } else if self.stale_grace > YEAR {
            ("stale_grace", "at most a year")
        } else if self.rejections_per_minute == 0 {
            ("rejections_per_minute", "at least 1")
        } else {
            return Ok(());
        };
        let message = format!("{setting} must be {range}");
        Err(ConfigError::new(setting, message))
    }
}
