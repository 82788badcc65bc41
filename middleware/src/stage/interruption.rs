//! The signal that a layer, and not the client, has ended a call.

use std::sync::{Arc, OnceLock};

/// Tells a service whether a call was ended because its caller lost access, for example by a
/// revocation, an expiry or new rules. It is in the extensions of every request that has passed a
/// credential layer.
///
/// The layers end a call by dropping the service's future or its response's body, and so does a
/// client that hangs up. The signal is set before that drop and only in the first case, so a `Drop`
/// implementation can tell the two apart and cancel work that would otherwise go on.
///
/// ```
/// use seatgate::Interruption;
///
/// struct Job {
///     interruption: Interruption,
///     worker: tokio::task::AbortHandle,
/// }
///
/// impl Drop for Job {
///     fn drop(&mut self) {
///         if self.interruption.is_interrupted() {
///             self.worker.abort();
///         }
///     }
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Interruption(Arc<OnceLock<&'static str>>);

impl Interruption {
    /// Returns whether a layer has ended the call.
    pub fn is_interrupted(&self) -> bool {
        self.cause().is_some()
    }

    /// Returns why a layer ended the call, such as `revoked-token`, or `None` if none has.
    pub fn cause(&self) -> Option<&'static str> {
        self.0.get().copied()
    }

    /// Marks the call as ended. The first cause stands.
    pub(crate) fn set(&self, cause: &'static str) {
        self.0.get_or_init(|| cause);
    }
}
