//! Ties a server's life to the tokens that have used it.
//!
//! When the last of them expires or is revoked, its calls are cancelled and the server is stopped. When only one of
//! several does, as when a person signs out on one device, the calls of the others finish.

use std::sync::Arc;
use std::time::Duration;

use seatgate::Gate;
use secrecy::ExposeSecret;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::caller::{Caller, Digest};
use super::ending::{Ending, StopCause};
use super::instance::Instance;

/// The most tokens without an open call that are watched for one server.
const MOST_WATCHED: usize = 8;
/// How long a server whose caller has lost access is given to take the cancellations of its calls.
const CANCELLATION_PATIENCE: Duration = Duration::from_millis(500);

/// The tokens that have used one server, each with the task that watches it. The latest is last.
#[derive(Default)]
pub struct WatchedTokens(Vec<(Digest, AbortOnDropHandle<()>)>);

impl Instance {
    /// Watches the token of `caller`, unless it is watched already.
    pub fn watch_credential(self: &Arc<Self>, caller: &Caller, gate: &Gate) {
        let Some(credential) = &caller.credential else {
            return;
        };
        let digest = credential.digest;
        let watched = &mut self.tokens.lock().0;
        if let Some(index) = watched.iter().position(|(known, _)| *known == digest) {
            watched[index..].rotate_left(1);
            return;
        }
        if watched.len() >= MOST_WATCHED {
            let calls = self.peer.calls();
            if let Some(index) = watched
                .iter()
                .position(|(known, _)| calls.made_with(known).is_empty())
            {
                drop(watched.remove(index));
            }
        }

        let token = Arc::clone(&credential.token);
        let upstream_token = caller.upstream_token.clone();
        let gate = gate.clone();
        let instance = Arc::downgrade(self);
        let task = tokio::spawn(async move {
            let watch = gate.watch(token.expose_secret()).await;
            // Otherwise the server would keep this configuration alive through every reload.
            drop(gate);
            let reason = match (watch, upstream_token) {
                (Ok(watch), None) => watch.ended().await,
                (Ok(watch), Some(upstream_token)) => tokio::select! {
                    reason = watch.ended() => reason,
                    () = upstream_token.removed() => "not-connected",
                },
                (Err(refusal), _) => refusal.reason(),
            };
            if let Some(instance) = instance.upgrade() {
                instance.credential_ended(&digest, reason);
            }
        });
        watched.push((digest, AbortOnDropHandle::new(task)));
    }

    /// Cancels the calls of `token`, which has ended for `reason`, and stops the server if it is due.
    fn credential_ended(self: Arc<Self>, token: &Digest, reason: &str) {
        let was_last = {
            let watched = &mut self.tokens.lock().0;
            watched.retain(|(known, _)| known != token);
            watched.is_empty()
        };
        let had_calls = self.peer.cancel_made_with(token);
        if !was_last {
            // A server may ignore a cancellation, and it keeps the upstream token that it was started with.
            if had_calls || self.has_upstream_token_of(token) {
                self.stop_when_free(StopCause::CredentialEnded);
            }
            return;
        }

        let detail = format!("its caller's last token has ended: {reason}");
        let ending = Ending::from(StopCause::CredentialEnded).because(detail);
        if !had_calls {
            self.peer.end(ending);
            return;
        }
        // An SSE server need not stop a call when its stream closes, so the cancellations go out first.
        self.retire(StopCause::CredentialEnded);
        tokio::spawn(async move {
            // The server ends in either case.
            let _ = timeout(CANCELLATION_PATIENCE, self.peer.flush()).await;
            self.peer.end(ending);
        });
    }
}
