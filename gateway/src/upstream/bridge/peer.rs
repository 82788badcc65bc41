//! JSON-RPC with one server over one channel: sending to it, and ending the conversation.
//!
//! Each call gets an id of the bridge's own, so that the ids of several clients cannot collide. The `inbound` module
//! takes what the server sends.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use seatgate::util::{Holder, ToolsVersion, method};
use seatgate::{Interruption, Refusal};
use serde_json::json;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::caller::{Caller, Digest};
use super::calls::{CANCELLATION_GRACE, CallKind, OpenCall, OpenCalls};
use super::ending::Ending;
use super::requester::{Abilities, Requester};
use super::rpc::{ASKED_PROGRESS, REQUEST_ID, Rpc};
use super::sessions::Audience;

/// The most messages that wait to be written to a server.
const QUEUED_MESSAGES: usize = 256;
/// The most of those that come from clients. The rest is kept for the bridge's own, such as answers to pings.
const QUEUED_FROM_CLIENTS: usize = 16;
/// The most open calls at one server. A call whose client has gone no longer counts as an open request at the gate.
const MOST_OPEN_CALLS: usize = 1024;

/// The bridge's end of the conversation with one server.
pub struct Peer {
    pub(super) audience: Audience,
    outgoing: mpsc::Sender<Outgoing>,
    client_slots: Arc<Semaphore>,
    /// Tracks the messages of [`try_send`](Self::try_send) until the server has them.
    undelivered: TaskTracker,
    calls: Mutex<OpenCalls>,
    is_greeted: AtomicBool,
    tools_version: AtomicU64,
    /// Cancelled once the server may no longer wait for a client's answer.
    pub(super) questions_closed: CancellationToken,
    over: CancellationToken,
    ending: OnceLock<Ending>,
}

/// A message that waits to be written to a server.
pub struct Outgoing {
    /// One line of JSON, with its line ending.
    pub line: Bytes,
    /// The caller of the request that brought the message. `None` for a message of the bridge's own.
    pub caller: Option<Arc<Caller>>,
    /// The bridge's id of the call, if the message is a request.
    pub call: Option<u64>,
    /// The transport drops this once the server has the message.
    pub receipt: Option<TaskTrackerToken>,
    _client_slot: Option<OwnedSemaphorePermit>,
}

/// The receiving end of a request that was sent to a server.
pub struct PendingCall {
    peer: Arc<Peer>,
    id: u64,
    receiver: UnboundedReceiver<Rpc>,
    on_drop: OnDrop,
}

/// What happens to an unanswered call when its [`PendingCall`] is dropped.
enum OnDrop {
    /// It is forgotten, because it was never sent or because nothing depends on it.
    Forget,
    /// The server is told to cancel it.
    Cancel,
    /// It goes on, and keeps the server from being idle for up to `timeout` more. `silent_since` is set while the
    /// server has sent nothing for the call, and the time then counts from there. A call that the gate has
    /// ended is cancelled instead.
    Finish {
        interruption: Interruption,
        timeout: Duration,
        silent_since: Option<Instant>,
    },
}

fn new_tools_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Peer {
    /// Returns the peer, and the messages that a transport has to write to the server.
    pub(super) fn new(audience: Audience) -> (Arc<Self>, mpsc::Receiver<Outgoing>) {
        let (outgoing, receiver) = mpsc::channel(QUEUED_MESSAGES);
        let peer = Self {
            audience,
            outgoing,
            client_slots: Arc::new(Semaphore::new(QUEUED_FROM_CLIENTS)),
            undelivered: TaskTracker::new(),
            calls: Mutex::default(),
            is_greeted: AtomicBool::new(false),
            tools_version: AtomicU64::new(new_tools_version()),
            questions_closed: CancellationToken::new(),
            over: CancellationToken::new(),
            ending: OnceLock::new(),
        };
        (Arc::new(peer), receiver)
    }

    /// Returns a version that no other server has, and that changes when this one announces a change of its tools.
    pub(super) fn tools_version(&self) -> ToolsVersion {
        ToolsVersion(self.tools_version.load(Ordering::Relaxed))
    }

    /// Notes that the server has announced a change of its tools.
    pub(super) fn note_tools_changed(&self) {
        self.tools_version
            .store(new_tools_version(), Ordering::Relaxed);
    }

    /// Fails every open call, and makes the transport stop the server. Only the first ending counts.
    pub fn end(&self, ending: impl Into<Ending>) {
        self.ending.get_or_init(|| ending.into());
        self.over.cancel();
        *self.calls.lock() = OpenCalls::default();
    }

    /// Waits until [`end`](Self::end) has been called.
    pub async fn ended(&self) {
        self.over.cancelled().await;
    }

    /// Returns how the conversation ended, or `None` while it goes on.
    pub fn ending(&self) -> Option<&Ending> {
        self.ending.get()
    }

    /// Runs `work` unless the conversation ends first.
    ///
    /// # Errors
    ///
    /// Returns what the ending tells open calls.
    pub(super) async fn until_ended<T>(&self, work: impl Future<Output = T>) -> Result<T, Refusal> {
        self.over
            .run_until_cancelled(work)
            .await
            .ok_or_else(|| self.refusal())
    }

    /// Whether the server has answered its opening request. One that ends before that has failed to start.
    pub fn is_greeted(&self) -> bool {
        self.is_greeted.load(Ordering::Relaxed)
    }

    pub(super) fn set_greeted(&self) {
        self.is_greeted.store(true, Ordering::Relaxed);
    }

    /// Locks the open calls, after giving up those whose time is over.
    pub(super) fn calls(&self) -> MutexGuard<'_, OpenCalls> {
        let mut calls = self.calls.lock();
        calls.prune();
        calls
    }

    /// Fails the call with the id `call`, which the server did not accept.
    pub fn fail(&self, call: u64, refusal: &Refusal) {
        if let Some(call) = self.calls().by_id.remove(&call) {
            call.deliver(call.envelope.refusal(refusal));
        }
    }

    /// Sends a notification or response. `caller` is `None` for a message of the bridge's own.
    ///
    /// # Errors
    ///
    /// Returns what the ending tells open calls, if the conversation ends before the message is queued.
    pub(super) async fn send(
        &self,
        message: Rpc,
        caller: Option<&Arc<Caller>>,
    ) -> Result<(), Refusal> {
        self.enqueue(message.into_line(), caller, None).await
    }

    /// Sends a message of the bridge's own, unless the server has left a full queue unread.
    pub(super) fn try_send(&self, message: Rpc) {
        let _ = self.outgoing.try_send(Outgoing {
            line: message.into_line(),
            caller: None,
            call: None,
            receipt: Some(self.undelivered.token()),
            _client_slot: None,
        });
    }

    /// Waits until the server has every message that [`try_send`](Self::try_send) has queued.
    pub(super) async fn flush(&self) {
        self.undelivered.close();
        self.undelivered.wait().await;
    }

    /// Sends a client's request.
    ///
    /// # Errors
    ///
    /// Refuses the request if it names another client's task, or if the server has too many open calls or has ended.
    pub(super) async fn call(
        self: &Arc<Self>,
        request: Rpc,
        requester: &Requester,
    ) -> Result<PendingCall, Refusal> {
        let name = request.method();
        if name.starts_with("tasks/")
            && let Some(task) = request.get::<String>(&["params", "taskId"])
            && self.calls().is_anothers_task(&task, &requester.origin())
        {
            return Err(Refusal::UnknownTask);
        }
        let kind = CallKind::of(&name);
        let mut call = self.start_call(request, kind, Some(requester)).await?;
        // From revision 2026-07-28 on, a client cancels a call by closing its response. Before, that means nothing.
        call.on_drop = if requester.is_modern {
            OnDrop::Cancel
        } else {
            OnDrop::Finish {
                interruption: requester.caller.interruption.clone(),
                timeout: requester.response_timeout,
                silent_since: Some(Instant::now()),
            }
        };
        Ok(call)
    }

    /// Sends a request of the bridge's own, and returns the response.
    ///
    /// # Errors
    ///
    /// Fails if the server has too many open calls, or ends first.
    pub(super) async fn ask(self: &Arc<Self>, request: Rpc) -> Result<Rpc, Refusal> {
        let mut call = self.start_call(request, CallKind::Quiet, None).await?;
        while let Some(message) = call.next().await? {
            if message.is_response() {
                return Ok(message);
            }
        }
        Err(Refusal::UpstreamUnavailable)
    }

    /// Sends a `subscriptions/listen` request of the bridge's own. Dropping the result cancels it.
    ///
    /// # Errors
    ///
    /// Fails if the server has too many open calls, or has ended.
    pub(super) async fn listen(self: &Arc<Self>, request: Rpc) -> Result<PendingCall, Refusal> {
        let mut call = self
            .start_call(request, CallKind::Subscription, None)
            .await?;
        call.on_drop = OnDrop::Cancel;
        Ok(call)
    }

    /// Passes on a client's `notifications/cancelled`, if it names exactly one of that client's own calls.
    ///
    /// # Errors
    ///
    /// Fails if the server ends before the notification is queued.
    pub(super) async fn cancel(
        &self,
        notification: Rpc,
        requester: &Requester,
    ) -> Result<(), Refusal> {
        let Some(named) = notification.raw(REQUEST_ID) else {
            return Ok(());
        };
        let client = requester.origin().client;
        let id = {
            let mut calls = self.calls();
            let mut matching = calls.by_id.iter_mut().filter(|(_, call)| {
                let is_own = call
                    .origin
                    .as_ref()
                    .is_some_and(|origin| origin.client == client);
                is_own && call.envelope.id().is_some_and(|id| id.get() == named.get())
            });
            let Some((id, call)) = matching.next() else {
                return Ok(());
            };
            if matching.next().is_some() {
                return Ok(());
            }
            call.cancel();
            *id
        };
        self.send(notification.with(REQUEST_ID, &id), Some(&requester.caller))
            .await
    }

    /// Cancels the calls that were made with `token`, and returns whether there were any.
    pub(super) fn cancel_made_with(&self, token: &Digest) -> bool {
        let ids = self.calls().made_with(token);
        for id in &ids {
            if let Some(call) = self.calls().by_id.get(id) {
                call.deliver(call.envelope.refusal(&Refusal::CallInterrupted));
            }
            self.cancel_by_id(*id);
        }
        !ids.is_empty()
    }

    fn cancel_by_id(&self, id: u64) {
        let mut calls = self.calls();
        if let Some(call) = calls.by_id.get_mut(&id)
            && call.cancel()
        {
            self.try_send(Rpc::calling(method::CANCELLED, &json!({"requestId": id})));
        }
    }

    async fn start_call(
        self: &Arc<Self>,
        request: Rpc,
        kind: CallKind,
        requester: Option<&Requester>,
    ) -> Result<PendingCall, Refusal> {
        let too_many = || Refusal::OverShare("calls that are still running");
        let mut slot = None;
        if let Some(requester) = requester {
            let owner = Holder::of(Arc::as_ptr(&self.audience.owner));
            let taken = requester.call_slots.take_one(owner, usize::MAX);
            slot = Some(taken.ok_or_else(too_many)?);
        }
        let (sender, receiver) = mpsc::unbounded_channel();
        let open = OpenCall {
            kind,
            origin: requester.map(Requester::origin),
            envelope: request.envelope(),
            abilities: requester.map_or(Abilities::default(), |requester| requester.abilities),
            sender: Some(sender),
            expires: None,
            is_parked: false,
            is_cancelled: false,
            _slot: slot,
        };
        let id = {
            let mut calls = self.calls();
            if calls.by_id.len() >= MOST_OPEN_CALLS {
                return Err(too_many());
            }
            calls.add(open)
        };
        let call = PendingCall {
            peer: Arc::clone(self),
            id,
            receiver,
            on_drop: OnDrop::Forget,
        };
        let caller = requester.map(|requester| &requester.caller);
        let line = match caller {
            Some(caller) => {
                caller
                    .compute(request.size(), move || encode_call(request, id))
                    .await
            }
            None => encode_call(request, id),
        };
        self.enqueue(line, caller, Some(id)).await?;
        Ok(call)
    }

    async fn enqueue(
        &self,
        line: Bytes,
        caller: Option<&Arc<Caller>>,
        call: Option<u64>,
    ) -> Result<(), Refusal> {
        let mut outgoing = Outgoing {
            line,
            caller: caller.cloned(),
            call,
            receipt: None,
            _client_slot: None,
        };
        let enqueue = async {
            if caller.is_some() {
                outgoing._client_slot = Arc::clone(&self.client_slots).acquire_owned().await.ok();
            }
            if self.outgoing.send(outgoing).await.is_err() {
                // The transport has stopped writing, and is about to say why.
                std::future::pending::<()>().await;
            }
        };
        self.until_ended(enqueue).await
    }

    fn refusal(&self) -> Refusal {
        match self.ending() {
            Some(ending) => ending.refusal.clone(),
            None => Refusal::UpstreamUnavailable,
        }
    }
}

/// Encodes `request` as the call with the bridge's own `id`, which its progress token also gets.
fn encode_call(mut request: Rpc, id: u64) -> Bytes {
    // The new token holds the client's, because a task reports progress after its call has been answered.
    if let Some(token) = request.raw(ASKED_PROGRESS) {
        let token = format!("{id}:{token}");
        request = request.with(ASKED_PROGRESS, &token);
    }
    request.with(&["id"], &id).into_line()
}

impl PendingCall {
    /// Returns the server's next message for this call, or `None` after its response or its cancellation.
    ///
    /// # Errors
    ///
    /// Returns what the ending tells open calls, if the server ends first.
    pub async fn next(&mut self) -> Result<Option<Rpc>, Refusal> {
        let message = self.receiver.recv().await;
        if message.is_none() && self.peer.ending().is_some() {
            return Err(self.peer.refusal());
        }
        if let OnDrop::Finish { silent_since, .. } = &mut self.on_drop {
            *silent_since = None;
        }
        Ok(message)
    }

    pub fn peer(&self) -> &Arc<Peer> {
        &self.peer
    }

    /// Notes that the client has been asked something, and is to come back with the answer.
    pub fn park(&self) {
        if let Some(call) = self.peer.calls().by_id.get_mut(&self.id) {
            call.is_parked = true;
        }
    }

    /// Hands a parked call to `requester`, who has come back with the answer, perhaps under a refreshed token.
    pub fn resume(&self, requester: &Requester) {
        if let Some(call) = self.peer.calls().by_id.get_mut(&self.id) {
            call.is_parked = false;
            call.origin = Some(requester.origin());
            call.abilities = requester.abilities;
        }
    }
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        let mut calls = self.peer.calls();
        let Some(call) = calls.by_id.get_mut(&self.id) else {
            return;
        };
        if call.sender.is_none() {
            // It has been cancelled already.
            return;
        }
        match &self.on_drop {
            OnDrop::Forget => {
                calls.by_id.remove(&self.id);
            }
            OnDrop::Finish {
                interruption,
                timeout,
                silent_since,
            } if !interruption.is_interrupted() => {
                let now = Instant::now();
                let expires = silent_since.unwrap_or(now) + *timeout;
                call.detach(expires.max(now + CANCELLATION_GRACE));
            }
            OnDrop::Cancel | OnDrop::Finish { .. } => {
                drop(calls);
                self.peer.cancel_by_id(self.id);
            }
        }
    }
}
