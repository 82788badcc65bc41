//! What a source tells an operator about itself.

/// A verifier's readiness, and its counters since it was built.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether it can give verdicts now.
    pub ready: bool,
    /// Tokens answered from the cache.
    pub cache_hits: u64,
    /// Tokens that had to be verified.
    pub cache_misses: u64,
    /// Requests sent to the provider.
    pub provider_calls: u64,
    /// Those among them that brought no usable answer.
    pub provider_failures: u64,
    /// The seat registry's generation.
    pub generation: Option<u64>,
}

impl Default for Status {
    fn default() -> Self {
        Self {
            ready: true,
            cache_hits: 0,
            cache_misses: 0,
            provider_calls: 0,
            provider_failures: 0,
            generation: None,
        }
    }
}

/// The result of one check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked, such as `discovery`.
    pub check: &'static str,
    /// What was found.
    pub detail: String,
    /// What to do about it, if the check failed.
    pub fix: Option<String>,
}

impl Finding {
    /// A check that passed.
    pub fn pass(check: &'static str, detail: impl Into<String>) -> Self {
        Self {
            check,
            detail: detail.into(),
            fix: None,
        }
    }

    /// A check that failed.
    pub fn fail(check: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            check,
            detail: detail.into(),
            fix: Some(fix.into()),
        }
    }
}
