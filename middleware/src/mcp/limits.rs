//! The bounds on request bodies.

use std::sync::Arc;
use std::time::Duration;

use super::budget::{Budget, Reservation};
use crate::base::error::ConfigError;

const MIB: usize = 1 << 20;
const LARGEST_BODY: usize = 1024 * MIB;
/// The parser recurses once per level.
pub(crate) const DEEPEST: usize = 1024;

/// Bounds on request bodies. Clones draw on one budget of buffered bytes.
#[derive(Clone, Debug)]
pub struct Limits {
    pub(crate) body: usize,
    pub(crate) depth: usize,
    pub(crate) body_timeout: Duration,
    buffered: usize,
    budget: Arc<Budget>,
}

impl Default for Limits {
    fn default() -> Self {
        let body_timeout = Duration::from_secs(30);
        Self { body: 4 * MIB, depth: 128, body_timeout, buffered: 64 * MIB, budget: Arc::default() }
    }
}

impl Limits {
    /// The largest body in bytes: 4 MiB unless set, and at most 1 GiB.
    pub fn body(mut self, bytes: usize) -> Result<Self, ConfigError> {
        if !(1..=LARGEST_BODY).contains(&bytes) {
            return Err(ConfigError::new("body", "the body limit must be between 1 byte and 1GiB"));
        }
        self.body = bytes;
        Ok(self)
    }

    /// The deepest nesting of objects and arrays, the message itself included: 128 unless set, and at most 1024.
    pub fn depth(mut self, levels: usize) -> Result<Self, ConfigError> {
        if !(1..=DEEPEST).contains(&levels) {
            return Err(ConfigError::new(
                "depth",
                format!("the depth limit must be between 1 and {DEEPEST}"),
            ));
        }
        self.depth = levels;
        Ok(self)
    }

    /// How long a whole body may take to arrive: 30 s unless set.
    pub fn body_timeout(mut self, timeout: Duration) -> Self {
        self.body_timeout = timeout;
        self
    }

    /// How many bytes of bodies may be held at once: 64 MiB unless set. One caller may hold a quarter
    /// of that. Neither is ever less than one body.
    pub fn buffered(mut self, bytes: usize) -> Self {
        self.buffered = bytes;
        self
    }

    /// The largest body in bytes, for a caller that reads messages itself.
    pub fn max_body(&self) -> usize {
        self.body
    }

    pub(crate) fn reserve(&self, subject: &str) -> Reservation {
        Reservation::new(&self.budget, subject, self.buffered, self.body)
    }
}
