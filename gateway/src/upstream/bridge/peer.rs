//! JSON-RPC with one server over one channel: each call gets an id of ours, and each message finds its call.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use seatgate::Refusal;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio_util::sync::CancellationToken;

use super::json::Object;
use super::protocol::*;

/// Of one message from a server, and of all that its clients have not taken yet. The server waits beyond that.
pub const LARGEST_MESSAGE: usize = 16 << 20;
const MOST_UNHEARD: usize = 16;
const LARGEST_UNHEARD: usize = 16 << 10;

pub struct Peer {
    outgoing: mpsc::Sender<Bytes>,
    /// Its one client can be asked things outside a call.
    has_session: bool,
    state: Mutex<State>,
    /// What bounds the channels to calls and listeners.
    room: Arc<Semaphore>,
    over: CancellationToken,
    ending: OnceLock<(Refusal, String)>,
}

#[derive(Default)]
struct State {
    last_id: u64,
    calls: BTreeMap<u64, Slot>,
    listeners: Vec<UnboundedSender<Object>>,
    /// For a session's next listener.
    unheard: VecDeque<Object>,
}

struct Slot {
    sender: UnboundedSender<Object>,
    client_id: Option<Box<RawValue>>,
    role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Also carries what the server says without naming a call.
    Running,
    /// The same, but its client cannot be asked anything.
    Unasked,
    /// Waits for its client to come back, and takes no notifications.
    Parked,
    /// Takes only what names it.
    Quiet,
}

/// A request that the server has not answered yet.
pub struct Call {
    peer: Arc<Peer>,
    id: u64,
    receiver: UnboundedReceiver<Object>,
    /// Whether dropping it cancels it.
    pub cancels: bool,
}

impl Peer {
    /// With the lines for the server.
    pub(super) fn new(has_session: bool) -> (Arc<Self>, mpsc::Receiver<Bytes>) {
        let (outgoing, lines) = mpsc::channel(16);
        let (state, over, ending) = Default::default();
        let room = Arc::new(Semaphore::new(LARGEST_MESSAGE));
        (
            Arc::new(Self {
                outgoing,
                has_session,
                state,
                room,
                over,
                ending,
            }),
            lines,
        )
    }

    /// Fails every call with `refusal`, and has the transport stop. The first cause counts.
    pub fn end(&self, refusal: Refusal, cause: impl Into<String>) {
        self.ending.get_or_init(|| (refusal, cause.into()));
        self.over.cancel();
        *self.state.lock() = State::default();
    }

    pub async fn ended(&self) {
        self.over.cancelled().await;
    }

    pub(super) async fn until_ended<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.over.run_until_cancelled(work).await
    }

    pub fn ending(&self) -> Option<&(Refusal, String)> {
        self.ending.get()
    }

    /// Fails the call that `request` began, which the server did not take.
    pub fn fail(&self, request: &[u8], refusal: &Refusal) {
        if let Some(request) = Object::parse(request).filter(Object::is_request) {
            self.route(request.refusal(refusal), 0);
        }
    }

    /// Takes what the server has sent. False if that is not meant as JSON-RPC.
    pub async fn receive(&self, text: &str) -> bool {
        let bytes = text.as_bytes();
        let messages = if bytes.trim_ascii_start().starts_with(b"[") {
            serde_json::from_slice(bytes)
                .ok()
                .filter(|batch: &Vec<Object>| !batch.is_empty())
        } else {
            Object::parse(bytes).map(|message| vec![message])
        };
        let is_rpc = |message: &Object| message.raw(&["jsonrpc"]).is_some();
        let Some(messages) = messages.filter(|messages| messages.iter().all(is_rpc)) else {
            // Python writes NaN, for one. The id comes before the result, and tells which call to fail.
            let start = text
                .split_once(r#""result""#)
                .map(|(start, _)| format!(r#"{start}"result":0}}"#));
            let Some(broken) = start
                .and_then(|start| Object::parse(start.as_bytes()))
                .filter(is_rpc)
            else {
                return false;
            };
            tracing::warn!(
                fix = "have it send no NaN, and one message on each line",
                "a server's result is not JSON"
            );
            self.route(broken.refusal(&Refusal::UpstreamInvalid), 0);
            return true;
        };
        let size = (bytes.len() + 512 * messages.len()).min(LARGEST_MESSAGE);
        let room = Arc::clone(&self.room)
            .acquire_many_owned(size as u32)
            .await
            .ok()
            .map(Arc::new);
        for mut message in messages {
            message.room.clone_from(&room);
            if let Some(answer) = self.route(message, size) {
                drop(self.outgoing.try_send(answer.framed("", "\n")));
            }
        }
        true
    }

    pub(super) async fn send(&self, message: Object) -> Result<(), Refusal> {
        let sent = self
            .until_ended(self.outgoing.send(message.framed("", "\n")))
            .await;
        if !matches!(sent, Some(Ok(()))) {
            self.ended().await;
            return Err(self.refusal());
        }
        Ok(())
    }

    pub(super) async fn call(
        self: &Arc<Self>,
        mut request: Object,
        role: Role,
    ) -> Result<Call, Refusal> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let id = {
            let mut state = self.state.lock();
            state.last_id += 1;
            let id = state.last_id;
            state.calls.insert(
                id,
                Slot {
                    sender,
                    client_id: request.id().map(RawValue::to_owned),
                    role,
                },
            );
            id
        };
        let call = Call {
            peer: Arc::clone(self),
            id,
            receiver,
            cancels: false,
        };
        // It holds the client's own, since a task reports progress after its call is over.
        if let Some(token) = request
            .raw(ASKED_PROGRESS)
            .map(|token| format!("{id}:{token}"))
        {
            request = request.with(ASKED_PROGRESS, &token);
        }
        self.send(request.with(&["id"], &id)).await?;
        Ok(call)
    }

    /// The response to a request of the bridge's own.
    pub(super) async fn ask(self: &Arc<Self>, request: Object) -> Result<Object, Refusal> {
        self.call(request, Role::Quiet)
            .await?
            .next()
            .await?
            .ok_or(Refusal::UpstreamUnavailable)
    }

    /// Passes on a client's cancellation, unless it could mean several calls.
    pub(super) async fn cancel(&self, notification: Object) -> Result<(), Refusal> {
        let id = {
            let mut state = self.state.lock();
            let named = notification.raw(REQUEST_ID).map(RawValue::get);
            let is_named = |slot: &Slot| {
                named.is_some() && slot.client_id.as_deref().map(RawValue::get) == named
            };
            let ids: Vec<u64> = state
                .calls
                .iter()
                .filter(|(_, slot)| is_named(slot))
                .map(|(id, _)| *id)
                .collect();
            let [id] = ids[..] else { return Ok(()) };
            state.calls.remove(&id);
            id
        };
        self.send(notification.with(REQUEST_ID, &id)).await
    }

    /// What belongs to no call. A session's newest listener takes the place of the one before.
    pub(super) fn listen(&self) -> UnboundedReceiver<Object> {
        let ((sender, receiver), mut state) = (mpsc::unbounded_channel(), self.state.lock());
        state
            .unheard
            .drain(..)
            .for_each(|message| drop(sender.send(message)));
        state
            .listeners
            .retain(|earlier| !self.has_session && !earlier.is_closed());
        state
            .listeners
            .extend(self.ending().is_none().then_some(sender));
        receiver
    }

    pub(super) fn announce(&self, notification: Object) {
        self.route(notification, 0);
    }

    /// Returns the answer to a request that no client can be asked.
    fn route(&self, mut message: Object, size: usize) -> Option<Object> {
        let method = message.method();
        let mut named = None;
        if message.is_response() {
            let slot = self.state.lock().calls.remove(&own_id(&message)?)?;
            slot.deliver(message, Some(&["id"]));
            return None;
        } else if method == PING {
            return Some(message.result(&json!({})));
        } else if method == PROGRESS {
            let token: String = message.get(PROGRESS_TOKEN)?;
            let (id, own) = token.split_once(':')?;
            message = message.with(
                PROGRESS_TOKEN,
                &serde_json::from_str::<&RawValue>(own).ok()?,
            );
            named = id.parse().ok();
        } else if let Some(id) = message.get(SUBSCRIPTION) {
            self.state
                .lock()
                .calls
                .get(&id)?
                .deliver(message, Some(SUBSCRIPTION));
            return None;
        }

        let mut state = self.state.lock();
        state.listeners.retain(|listener| !listener.is_closed());
        let newest = |role| state.calls.values().rev().find(|slot| slot.role == role);
        let is_news = method.ends_with("/list_changed") || method == UPDATED;
        let slot = match named {
            Some(id) => state
                .calls
                .get(&id)
                .filter(|slot| matches!(slot.role, Role::Running | Role::Unasked)),
            None if is_news && !(self.has_session && state.listeners.is_empty()) => None,
            None => newest(Role::Running).or_else(|| {
                newest(if message.is_request() {
                    Role::Parked
                } else {
                    Role::Unasked
                })
            }),
        };
        let can_wait =
            self.has_session && size <= LARGEST_UNHEARD && state.unheard.len() < MOST_UNHEARD;
        if let Some(slot) = slot {
            slot.deliver(message, None);
        } else if !state.listeners.is_empty() && (self.has_session || !message.is_request()) {
            state
                .listeners
                .iter()
                .for_each(|listener| drop(listener.send(message.clone())));
        } else if can_wait && named.is_none() {
            // So little needs no room, and must not keep the largest message waiting.
            message.room = None;
            state.unheard.push_back(message);
        } else if message.is_request() {
            return Some(message.error(INTERNAL_ERROR, "No client is there to be asked."));
        }
        None
    }

    fn refusal(&self) -> Refusal {
        self.ending()
            .map_or(Refusal::UpstreamUnavailable, |(refusal, _)| refusal.clone())
    }
}

/// Some servers turn a number into a string.
fn own_id(response: &Object) -> Option<u64> {
    response.id()?.get().trim_matches('"').parse().ok()
}

impl Slot {
    /// With the client's id at `path`.
    fn deliver(&self, message: Object, path: Option<&[&str]>) {
        drop(
            self.sender.send(
                path.into_iter()
                    .fold(message, |message, path| message.with(path, &self.client_id)),
            ),
        );
    }
}

impl Call {
    /// `None` after the response, or a cancellation.
    pub async fn next(&mut self) -> Result<Option<Object>, Refusal> {
        let message = self.receiver.recv().await;
        if message.is_none() && self.peer.ending().is_some() {
            return Err(self.peer.refusal());
        }
        Ok(message)
    }

    pub fn set_role(&self, role: Role) {
        self.peer
            .state
            .lock()
            .calls
            .entry(self.id)
            .and_modify(|slot| slot.role = role);
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let was_open = self.peer.state.lock().calls.remove(&self.id).is_some();
        if was_open && self.cancels {
            let notification = Object::calling(CANCELLED, &json!({"requestId": self.id}));
            drop(self.peer.outgoing.try_send(notification.framed("", "\n")));
        }
    }
}
