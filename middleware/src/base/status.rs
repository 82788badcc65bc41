//! The types in which a verifier reports its health, for metrics and for `seatgate doctor`.

/// A verifier's readiness, and its counters since it was built.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Whether the verifier can judge tokens now.
    pub ready: bool,
    /// Whether the verifier is not ready only because no token has been issued yet, as with a new seat registry in
    /// Redis.
    pub awaits_first_token: bool,
    /// How many tokens were answered from the cache.
    pub cache_hits: u64,
    /// How many tokens were not in the cache, and had to be verified.
    pub cache_misses: u64,
    /// How many requests were sent to the provider.
    pub provider_calls: u64,
    /// How many requests to the provider brought no usable answer.
    pub provider_failures: u64,
    /// The seat registry's generation, or `None` for a verifier of another kind.
    pub generation: Option<u64>,
}

impl Default for Status {
    fn default() -> Self {
        Self {
            ready: true,
            awaits_first_token: false,
            cache_hits: 0,
            cache_misses: 0,
            provider_calls: 0,
            provider_failures: 0,
            generation: None,
        }
    }
}

/// The result of one diagnostic check of a verifier, as `seatgate doctor` prints it.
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
    /// Creates the finding for a check that passed.
    pub fn pass(check: &'static str, detail: impl Into<String>) -> Self {
        Self {
            check,
            detail: detail.into(),
            fix: None,
        }
    }

    /// Creates the finding for a check that failed. `fix` tells the operator what to do.
    pub fn fail(check: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            check,
            detail: detail.into(),
            fix: Some(fix.into()),
        }
    }
}
