//! Limits how often the provider is asked about each person.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;

use crate::base::digest::sha256;
use crate::outbound::cache::{Digest, of_recent_entries};
use crate::outbound::queue::TokenBucket;

const BURST: u32 = 30;
const INTERVAL: Duration = Duration::from_secs(1);
/// How many people's limits are remembered. Someone who is forgotten has a full burst again.
const MOST_PEOPLE: usize = 16_384;

/// A rate limit for each person, by the id of their login.
pub(super) struct Pacing(Cache<Digest, Arc<TokenBucket>>);

impl Pacing {
    pub fn new() -> Self {
        Self(of_recent_entries(MOST_PEOPLE))
    }

    /// Returns whether the next call about `owner` has to wait.
    pub fn is_throttled(&self, owner: &str) -> bool {
        let bucket = self.0.get(&sha256(owner));
        bucket.is_some_and(|bucket| bucket.wait().is_some())
    }

    /// Counts one call about `owner`.
    pub fn spend(&self, owner: &str) {
        let key = sha256(owner);
        if let Some(bucket) = self.0.get(&key) {
            bucket.spend();
            return;
        }
        let bucket = TokenBucket::new(BURST, INTERVAL);
        bucket.spend();
        self.0.insert(key, Arc::new(bucket));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_person_over_their_limit_slows_nobody_else() {
        let pacing = Pacing::new();
        for _ in 0..BURST {
            assert!(!pacing.is_throttled("alice"));
            pacing.spend("alice");
        }
        for number in 0..4000 {
            let other = format!("person {number}");
            pacing.spend(&other);
            assert!(!pacing.is_throttled(&other), "{other}");
        }
        assert!(pacing.is_throttled("alice"));
        tokio::time::advance(INTERVAL).await;
        assert!(!pacing.is_throttled("alice"));
    }
}
