//! The result of a write that is in force.

use std::fmt;

/// The result of a write that is in force, though perhaps not yet on every Redis replica.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the change may not be on every replica"]
pub struct Written<T = ()> {
    /// What the operation returns.
    pub value: T,
    /// A warning to show if a Redis replica did not confirm the change, so that a failover could undo it.
    pub unconfirmed: Option<Unconfirmed>,
}

/// A warning that a change is in force but not on every Redis replica. Its text names the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unconfirmed(pub(super) String);

impl<T> Written<T> {
    /// Logs the warning, if there is one, and returns the value.
    pub fn log_warning(self) -> T {
        if let Some(warning) = &self.unconfirmed {
            tracing::warn!("{warning}");
        }
        self.value
    }

    /// Replaces the value with what `convert` makes of it, and keeps the warning.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Written<U> {
        Written {
            value: convert(self.value),
            unconfirmed: self.unconfirmed,
        }
    }
}

impl fmt::Display for Unconfirmed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
