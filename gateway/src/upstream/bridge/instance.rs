//! One running server, which serves one caller: a process, or a connection.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use seatgate::{Gate, Refusal};
use secrecy::ExposeSecret;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::Channel;
use super::caller::Caller;
use super::handshake::{Greeting, Opening};
use super::legacy_client::LegacyClient;
use super::modern_client::ParkedCalls;
use super::peer::Peer;

/// Held while an instance runs. Its successor shares it, and so starts when it is gone.
pub type Place = Arc<tokio::sync::Mutex<()>>;

/// Digests of what a server is told at its start, and cannot be told again.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Fingerprint {
    pub caller: [u8; 32],
    pub upstream_token: [u8; 32],
    /// Of a modern client.
    pub capabilities: Option<[u8; 32]>,
}

pub struct Instance {
    /// `None` for one that a caller's requests without a session share.
    pub session: Option<String>,
    pub fingerprint: Fingerprint,
    pub place: Place,
    started: Instant,
    pub opening: Opening,
    pub peer: Arc<Peer>,
    pub greeting: Shared<BoxFuture<'static, Result<Arc<Greeting>, Refusal>>>,
    pub legacy_client: Mutex<LegacyClient>,
    pub parked: Mutex<ParkedCalls>,
    caller: watch::Sender<Caller>,
    usage: Mutex<Usage>,
    /// With the digest of the token that it follows.
    credential_watch: Mutex<Option<([u8; 32], AbortOnDropHandle<()>)>>,
}

struct Usage {
    calls: usize,
    listeners: usize,
    last: Instant,
    /// It takes no new calls, and ends with its last.
    is_retired: bool,
}

/// Keeps an instance from counting as idle.
pub struct Lease {
    instance: Arc<Instance>,
    is_listening: bool,
}

impl Instance {
    pub fn new(
        session: Option<String>,
        fingerprint: Fingerprint,
        opening: Opening,
        place: Place,
        caller: &Caller,
    ) -> (Arc<Self>, Channel) {
        let (peer, outgoing) = Peer::new(session.is_some());
        let (caller, latest) = watch::channel(caller.clone());
        let channel = Channel {
            caller: latest,
            outgoing,
            peer: Arc::clone(&peer),
        };
        let greeting = opening.clone().greet(Arc::clone(&peer)).boxed().shared();
        let usage = Mutex::new(Usage {
            calls: 0,
            listeners: 0,
            last: Instant::now(),
            is_retired: false,
        });
        let (legacy_client, parked, credential_watch) = Default::default();
        let instance = Self {
            session,
            fingerprint,
            place,
            started: Instant::now(),
            opening,
            peer,
            greeting,
            legacy_client,
            parked,
            caller,
            usage,
            credential_watch,
        };
        (Arc::new(instance), channel)
    }

    /// Ends it if that has not come within `patience` of its start.
    pub async fn greeted(&self, patience: Duration) -> Result<Arc<Greeting>, Refusal> {
        tokio::time::timeout_at(self.started + patience, self.greeting.clone())
            .await
            .unwrap_or_else(|_| {
                self.peer.end(
                    Refusal::UpstreamTimeout,
                    "it did not answer within limits.response_timeout",
                );
                Err(Refusal::UpstreamTimeout)
            })
    }

    /// A modern server reads a client's capabilities from each request.
    pub fn fits(&self, wanted: Fingerprint) -> bool {
        let is_modern = || matches!(self.greeting.peek(), Some(Ok(greeting)) if matches!(**greeting, Greeting::Modern(_)));
        let capabilities = self.fingerprint.capabilities;
        self.fingerprint == wanted
            || (capabilities.and(wanted.capabilities).is_some()
                && self.fingerprint
                    == Fingerprint {
                        capabilities,
                        ..wanted
                    }
                && is_modern())
    }

    /// `None` if it is ending.
    pub fn lease(self: &Arc<Self>) -> Option<Lease> {
        let mut usage = self.usage.lock();
        (!usage.is_retired && !self.is_ending()).then(|| {
            usage.calls += 1;
            Lease {
                instance: Arc::clone(self),
                is_listening: false,
            }
        })
    }

    /// Notes the caller's latest request. The instance ends when the token of that does.
    pub fn follow(&self, caller: &Caller, gate: &Gate) {
        self.caller.send_replace(caller.clone());
        let mut current = self.credential_watch.lock();
        let Some(credential) = caller.credential.clone() else {
            return;
        };
        if current
            .as_ref()
            .is_some_and(|(digest, _)| *digest == credential.digest)
        {
            return;
        }
        let gate = gate.clone();
        let peer = Arc::clone(&self.peer);
        let digest = credential.digest;
        let task = tokio::spawn(async move {
            let cause = match gate.watch(credential.token.expose_secret()).await {
                Ok(watch) => watch.ended().await,
                Err(refusal) => refusal.reason(),
            };
            peer.end(Refusal::CallInterrupted, cause);
        });
        *current = Some((digest, AbortOnDropHandle::new(task)));
    }

    pub fn end(&self, cause: &str) {
        self.peer.end(Refusal::UpstreamUnavailable, cause);
    }

    pub fn is_ending(&self) -> bool {
        self.peer.ending().is_some()
    }

    pub fn retire(&self) {
        let mut usage = self.usage.lock();
        usage.is_retired = true;
        self.settle(&usage);
    }

    /// `None` while it runs a call. Those that sort first are missed least.
    pub fn idleness(&self) -> Option<(bool, Instant)> {
        let usage = self.usage.lock();
        (usage.calls == 0).then_some((usage.listeners > 0, usage.last))
    }

    /// Ends it once nobody has called or listened for `idle`.
    pub async fn end_when_idle(&self, idle: Duration) {
        let mut deadline = Instant::now() + idle;
        loop {
            sleep_until(deadline).await;
            let usage = self.usage.lock();
            deadline = if usage.calls + usage.listeners > 0 {
                Instant::now()
            } else {
                usage.last
            } + idle;
            if deadline <= Instant::now() {
                return self.end("idle");
            }
        }
    }

    fn settle(&self, usage: &Usage) {
        if usage.is_retired && usage.calls == 0 {
            self.end("its route changed");
        }
    }
}

impl Lease {
    /// Whether no other call is running.
    pub fn is_alone(&self) -> bool {
        self.instance.usage.lock().calls == 1
    }

    /// From now on the instance may make room for another.
    pub fn only_listen(&mut self) {
        let mut usage = self.instance.usage.lock();
        (usage.calls, usage.listeners, self.is_listening) =
            (usage.calls - 1, usage.listeners + 1, true);
        self.instance.settle(&usage);
    }
}

impl std::ops::Deref for Lease {
    type Target = Arc<Instance>;

    fn deref(&self) -> &Arc<Instance> {
        &self.instance
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut usage = self.instance.usage.lock();
        *if self.is_listening {
            &mut usage.listeners
        } else {
            &mut usage.calls
        } -= 1;
        usage.last = Instant::now();
        self.instance.settle(&usage);
    }
}
