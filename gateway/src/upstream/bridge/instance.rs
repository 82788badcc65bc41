//! One server for one caller: a process or an SSE connection, from its wait for room until it is gone.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::Pid;
use seatgate::Refusal;
use seatgate::upstream_token::UpstreamToken;
use tokio::sync::{Notify, OnceCell, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::caller::{Caller, Digest};
use super::credentials::WatchedTokens;
use super::ending::{Ending, StopCause};
use super::handshake::{self, Greeting, Opening};
use super::peer::Peer;
use super::requester::{Origin, Requester};
use super::sessions::{Audience, Reach};
use super::{Bridged, Channel, Launcher, subscriptions};
use crate::telemetry::ProcessMetrics;

/// How often a server that is to stop is checked for whether its calls have ended.
const DRAIN_POLL: Duration = Duration::from_millis(25);
/// How long a retired server may still wait for a client's answer. Its successor waits 30 s for it to end.
const QUESTION_GRACE: Duration = Duration::from_secs(10);

/// One server, which serves one caller.
pub struct Instance {
    pub(super) launcher: Arc<Launcher>,
    pub peer: Arc<Peer>,
    pub opening: Opening,
    /// Stands for what the server was told about its caller. See [`Caller::fingerprint`].
    pub fingerprint: Digest,
    /// The folder that the process writes to. `None` for an SSE connection.
    pub home: Option<PathBuf>,
    pub process_id: Arc<OnceLock<Pid>>,
    pub metrics: Option<Arc<ProcessMetrics>>,
    /// Cancelled when there is room for the server to start.
    pub admitted: CancellationToken,
    /// Cancelled when the server is gone.
    pub gone: CancellationToken,
    pub tokens: Mutex<WatchedTokens>,
    /// The task that listens at a server of revision 2026-07-28 for its earlier clients.
    pub subscription: tokio::sync::Mutex<Option<AbortOnDropHandle<Result<(), Refusal>>>>,
    caller: watch::Sender<Arc<Caller>>,
    /// The upstream token in the process's environment, and whose request brought it.
    upstream_token: Option<(UpstreamToken, Origin)>,
    greeting: OnceLock<Arc<Greeting>>,
    greeted: CancellationToken,
    confirmed: OnceCell<()>,
    usage: Mutex<Usage>,
    memory: Mutex<Option<usize>>,
    stop_requested: Notify,
    /// Cancelled once the server takes no new calls.
    retired: CancellationToken,
    /// Has one more reference for each stream that needs the server to notice changes to resources.
    resource_watchers: Arc<()>,
}

struct Usage {
    leases: usize,
    last_used: Instant,
    /// Set once the server is to stop as soon as it has no call.
    pending_stop: Option<StopCause>,
}

/// One request's use of a server. A server is not idle while it has a lease.
pub struct Lease(Arc<Instance>);

impl Instance {
    /// Prepares a server for `audience`, and returns the first lease on it with the channel for its transport.
    pub fn prepare(
        route: &Bridged,
        audience: Audience,
        requester: &Requester,
        opening: Opening,
    ) -> (Lease, Channel) {
        let launcher = Arc::clone(&route.bridge.launcher);
        let caller = &requester.caller;
        let (peer, outgoing) = Peer::new(audience);
        if opening.session.is_some() {
            // What a server says right after its start is for the client whose `initialize` started it.
            peer.calls().note_client(&requester.origin());
        }
        let mut upstream_token = None;
        if launcher.settings.is_process()
            && let Some(token) = &caller.upstream_token
        {
            upstream_token = Some((token.clone(), requester.origin()));
        }
        let instance = Self {
            peer: Arc::clone(&peer),
            opening,
            fingerprint: caller.fingerprint(),
            home: launcher.transport.home(caller.user()),
            process_id: Arc::default(),
            metrics: route.metrics.clone(),
            admitted: CancellationToken::new(),
            gone: CancellationToken::new(),
            tokens: Mutex::default(),
            subscription: tokio::sync::Mutex::default(),
            caller: watch::Sender::new(Arc::clone(caller)),
            upstream_token,
            greeting: OnceLock::new(),
            greeted: CancellationToken::new(),
            confirmed: OnceCell::new(),
            usage: Mutex::new(Usage {
                leases: 1,
                last_used: Instant::now(),
                pending_stop: None,
            }),
            memory: Mutex::new(None),
            stop_requested: Notify::new(),
            retired: CancellationToken::new(),
            resource_watchers: Arc::new(()),
            launcher,
        };
        let channel = Channel {
            route: instance.launcher.settings.path.clone(),
            first_caller: Arc::clone(caller),
            caller: instance.caller.subscribe(),
            outgoing,
            peer,
            process_id: Arc::clone(&instance.process_id),
        };
        (Lease(Arc::new(instance)), channel)
    }

    /// Returns a lease, unless the server takes no new calls.
    pub fn lease(self: &Arc<Self>) -> Option<Lease> {
        let mut usage = self.usage.lock();
        if self.retired.is_cancelled() || self.is_ending() {
            return None;
        }
        usage.leases += 1;
        Some(Lease(Arc::clone(self)))
    }

    /// Notes that `caller` has sent the latest request.
    pub fn set_caller(&self, caller: &Arc<Caller>) {
        self.caller.send_replace(Arc::clone(caller));
    }

    /// Returns the user id for the log.
    pub fn user(&self) -> String {
        self.caller.borrow().user().to_owned()
    }

    /// Whether the server was told the same about its caller as it would be about `caller`.
    pub fn fits(&self, caller: &Caller) -> bool {
        self.fingerprint == caller.fingerprint()
    }

    /// Whether this server must not run beside `other`.
    pub fn excludes(&self, other: &Self) -> bool {
        let audience = &self.peer.audience;
        if matches!(audience.reach, Reach::Session(_)) && audience.is(&other.peer.audience) {
            return true;
        }
        if self.home.is_none() || self.home != other.home {
            return false;
        }
        let own = &self.launcher.settings;
        let others = &other.launcher.settings;
        if own.per_session && others.per_session {
            return false;
        }
        // An operator may give two different programs one `home`. They would otherwise keep stopping each other.
        own.path == others.path
            || own.command == others.command
            || other.launcher.retired.is_cancelled()
    }

    /// Whether the process has an upstream token that should give way to that of `requester`.
    ///
    /// Another client's token is no reason while the process's own is good. Otherwise two clients that take turns
    /// would restart it for every call.
    pub fn has_outdated_upstream_token(&self, requester: &Requester) -> bool {
        let Some((own, origin)) = &self.upstream_token else {
            return false;
        };
        let Some(new) = &requester.caller.upstream_token else {
            return false;
        };
        if own.expose() == new.expose() {
            return false;
        }
        let requester = requester.origin();
        own.is_expiring() || requester.client == origin.client || requester.token == origin.token
    }

    /// Whether the process has a credential that its caller's connection no longer has.
    pub fn has_superseded_upstream_token(&self, requester: &Requester) -> bool {
        match (&self.upstream_token, &requester.caller.upstream_token) {
            (Some((own, _)), Some(new)) => own.expose() != new.expose() && new.supersedes(own),
            _ => false,
        }
    }

    /// Whether the process's upstream token was got with the caller's own token `token`.
    pub fn has_upstream_token_of(&self, token: &Digest) -> bool {
        self.upstream_token
            .as_ref()
            .is_some_and(|(_, origin)| origin.token == *token)
    }

    /// Returns the server's first answer, once the server is ready for calls.
    pub fn greeting(&self) -> Option<Arc<Greeting>> {
        self.greeting.get().cloned()
    }

    /// Waits until the server is ready for calls.
    ///
    /// # Errors
    ///
    /// Returns why the server has not started.
    pub async fn greeted(&self) -> Result<Arc<Greeting>, Refusal> {
        let waited = self.peer.until_ended(self.greeted.cancelled()).await;
        self.greeting()
            .ok_or_else(|| waited.err().unwrap_or(Refusal::UpstreamUnavailable))
    }

    /// Opens the conversation with a server that is starting. Ends the server if it has not answered in `patience`.
    pub async fn greet(self: &Arc<Self>, patience: Duration) {
        let greeting = match timeout(patience, self.opening.greet(&self.peer)).await {
            Ok(Ok(greeting)) => greeting,
            // The server has ended.
            Ok(Err(_)) => return,
            Err(_) => {
                let ending =
                    Ending::from(StopCause::StartFailed).refusing(Refusal::UpstreamTimeout);
                return self
                    .peer
                    .end(ending.because("it did not answer within limits.response_timeout"));
            }
        };
        self.peer.set_greeted();
        if subscriptions::restore(self, &greeting).await.is_err() {
            return;
        }
        let is_refused = matches!(greeting, Greeting::Refused(_));
        self.greeting.get_or_init(|| Arc::new(greeting));
        self.greeted.cancel();
        if is_refused {
            self.peer
                .end(Ending::from(StopCause::StartFailed).because("it refused `initialize`"));
        } else if self.opening.is_shared {
            self.peer
                .audience
                .owner
                .newest_server
                .send_replace(Arc::downgrade(self));
        }
    }

    /// Completes the handshake for clients of earlier revisions. Only the first call does anything.
    ///
    /// # Errors
    ///
    /// Fails if the server ends meanwhile.
    pub async fn confirm(&self, greeting: &Greeting) -> Result<(), Refusal> {
        let confirm = async || match greeting {
            Greeting::Legacy(_) => self.peer.send(handshake::initialized(), None).await,
            Greeting::Modern(_) => subscriptions::listen_for_sessions(self).await,
            Greeting::Refused(_) => Ok(()),
        };
        self.confirmed.get_or_try_init(confirm).await?;
        Ok(())
    }

    /// Returns the bytes that the process and its children took when they were last measured.
    pub fn memory(&self) -> Option<usize> {
        *self.memory.lock()
    }

    /// Records a measurement, or with `None` that the process is gone, and keeps the route's gauge in step.
    pub fn set_memory(&self, bytes: Option<usize>) {
        let before = std::mem::replace(&mut *self.memory.lock(), bytes);
        if let Some(metrics) = &self.metrics {
            metrics.memory_changed(before.unwrap_or(0), bytes.unwrap_or(0));
        }
    }

    pub fn is_ending(&self) -> bool {
        self.peer.ending().is_some()
    }

    /// Returns since when the server has been idle, or `None` while a request uses it or it works on a call.
    pub fn idle_since(&self) -> Option<Instant> {
        let mut usage = self.usage.lock();
        if self.is_busy(&mut usage) {
            return None;
        }
        Some(usage.last_used)
    }

    /// Stops the server if it is idle, and returns whether it did.
    pub fn stop_if_idle(&self, cause: StopCause) -> bool {
        let mut usage = self.usage.lock();
        if self.is_busy(&mut usage) {
            return false;
        }
        self.peer.end(cause);
        true
    }

    /// Has the server stop at the first moment without a call. It takes new calls until then.
    pub fn stop_when_free(&self, cause: StopCause) {
        self.usage.lock().pending_stop.get_or_insert(cause);
        self.stop_requested.notify_one();
    }

    /// Has the server take no new calls, and stop after those that it has.
    pub fn retire(&self, cause: StopCause) {
        self.retired.cancel();
        self.stop_when_free(cause);
    }

    /// Keeps the server from stopping for idleness until the result is dropped.
    pub fn watch_resources(&self) -> Arc<()> {
        Arc::clone(&self.resource_watchers)
    }

    /// Whether a client would notice if the idle server stopped: it waits for changes to a resource, or for a task.
    pub fn is_awaited(&self) -> bool {
        Arc::strong_count(&self.resource_watchers) > 1
            || self.peer.calls().has_tasks()
            || self
                .peer
                .audience
                .sessions()
                .iter()
                .any(|session| session.watches_resources())
    }

    /// Ends the server when it is due: when it is idle, was asked to stop, or has lost its session or its route.
    pub async fn stop_when_due(&self) {
        let route_changed = async {
            self.launcher.retired.cancelled().await;
            self.retire(StopCause::Replaced);
            std::future::pending().await
        };
        let close_questions = async {
            self.retired.cancelled().await;
            sleep(QUESTION_GRACE).await;
            self.peer.close_questions();
            std::future::pending().await
        };
        tokio::select! {
            () = route_changed => {}
            () = close_questions => {}
            () = self.stop_after_idle_time() => {}
            () = self.stop_when_requested() => {}
            () = self.stop_with_session() => {}
        }
    }

    async fn stop_after_idle_time(&self) {
        let idle = self.launcher.settings.idle;
        let mut wait = idle;
        loop {
            sleep(wait).await;
            let idle_for = self.idle_since().map(|since| since.elapsed());
            wait = match idle_for {
                Some(time) if time < idle => idle - time,
                Some(_) if !self.is_awaited() && self.stop_if_idle(StopCause::Idle) => return,
                _ => idle,
            };
        }
    }

    async fn stop_when_requested(&self) {
        self.stop_requested.notified().await;
        let cause = self
            .usage
            .lock()
            .pending_stop
            .unwrap_or(StopCause::Replaced);
        while !self.stop_if_idle(cause) {
            sleep(DRAIN_POLL).await;
        }
    }

    async fn stop_with_session(&self) {
        if !matches!(self.peer.audience.reach, Reach::Session(_)) {
            return std::future::pending().await;
        }
        if let Some(session) = self.peer.audience.sessions().pop() {
            session.closed.cancelled().await;
        }
        self.peer.end(StopCause::SessionEnded);
    }

    /// Whether a request uses the server, or it works on a call. Being seen busy counts as a use.
    fn is_busy(&self, usage: &mut Usage) -> bool {
        let is_busy = usage.leases > 0 || self.peer.calls().is_busy();
        if is_busy {
            usage.last_used = Instant::now();
        }
        is_busy
    }
}

impl Deref for Lease {
    type Target = Arc<Instance>;

    fn deref(&self) -> &Arc<Instance> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut usage = self.0.usage.lock();
        usage.leases -= 1;
        usage.last_used = Instant::now();
    }
}
