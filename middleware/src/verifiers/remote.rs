//! Helpers for the verifiers that ask a provider.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::identity::principal::Principal;
use crate::identity::verifier::Verdict;
use crate::mcp::refusal::Refusal;
use crate::outbound::cache::Cacheable;

impl Cacheable for Principal {
    fn size(&self) -> usize {
        Self::size(self)
    }

    fn expires_at(&self) -> Option<SystemTime> {
        Self::expires_at(self)
    }

    fn fresh_until(&self) -> Option<Instant> {
        Self::fresh_until(self)
    }

    fn fresh_for(self, lifetime: Duration) -> Self {
        Self::fresh_for(self, lifetime)
    }
}

/// Converts the outcome of a lookup into a verdict, in which an outage differs from a rejection.
pub fn verdict(outcome: Result<Principal, Refusal>) -> Verdict {
    match outcome {
        Ok(principal) => Verdict::Valid(principal),
        Err(refusal @ (Refusal::ProviderUnavailable(_) | Refusal::ProviderMisconfigured(_))) => {
            Verdict::Unavailable(refusal)
        }
        Err(refusal) => Verdict::Invalid(refusal),
    }
}

/// Returns the refusal of an invalid token, and logs `cause` and `fix` for `seatgate explain`.
pub fn invalid(cause: &'static str, fix: &str) -> Refusal {
    tracing::debug!(fix, "a token is refused: {cause}");
    Refusal::InvalidToken(cause.into())
}
