//! One client's session. It holds all that a server would remember of the client, so it can outlive the server.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use seatgate::util::method;
use seatgate::util::protocol::INTERNAL_ERROR;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::caller::{Caller, Digest, digest};
use super::peer::Peer;
use super::requester::Abilities;
use super::rpc::{LEVEL, Level, Rpc};
use super::sessions::Sessions;

/// Roughly the memory of a session that holds nothing.
const EMPTY_SESSION: usize = 1024;
/// Roughly the memory that one more URI, message or question takes beside its text.
const ENTRY: usize = 128;
/// The most bytes in all the URIs that one session subscribes to.
const SUBSCRIBED_BYTES: usize = 64 << 10;
/// The most messages, and the most bytes, that are kept for a session that has no open stream.
const BACKLOG_MESSAGES: usize = 16;
const BACKLOG_BYTES: usize = 32 << 10;
/// The most messages that wait in an open stream. Further ones are dropped until the client reads.
const STREAM_MESSAGES: usize = 256;
/// The most questions that wait for one client's answers.
const MOST_QUESTIONS: usize = 64;

/// A session, or the `subscriptions/listen` stream of a client that has no sessions.
pub struct Session {
    pub id: String,
    /// The client's `initialize` request, with which a later server is opened.
    pub initialize: Rpc,
    pub abilities: Abilities,
    /// Stands for the client program. When a caller has too many sessions, the program with the most loses one.
    pub program: Digest,
    /// Cancelled when the session ends.
    pub closed: CancellationToken,
    table: Weak<Sessions>,
    state: Mutex<State>,
}

struct State {
    last_used: Instant,
    /// The launcher and the fingerprint of the last server that the session saw.
    server: Option<(u64, Digest)>,
    level: Option<Level>,
    uris: BTreeSet<String>,
    stream: Option<mpsc::Sender<Arc<Rpc>>>,
    backlog: VecDeque<Arc<Rpc>>,
    last_question: u64,
    questions: BTreeMap<u64, Asker>,
}

/// Whoever waits for a client's answer to a question.
pub enum Asker {
    /// A server, whose request is the `envelope`.
    Server { peer: Weak<Peer>, envelope: Rpc },
    /// The bridge, which needs the answer to repeat a call.
    Bridge(oneshot::Sender<Rpc>),
}

impl Session {
    pub fn new(id: String, initialize: Rpc, caller: &Caller, table: Weak<Sessions>) -> Self {
        let capabilities = initialize
            .get(&["params", "capabilities"])
            .unwrap_or_default();
        let name: String = initialize
            .get(&["params", "clientInfo", "name"])
            .unwrap_or_default();
        Self {
            id,
            abilities: Abilities::of(&capabilities),
            program: digest([caller.header("x-auth-client"), &name]),
            initialize: initialize.uncounted(),
            closed: CancellationToken::new(),
            table,
            state: Mutex::new(State {
                last_used: Instant::now(),
                server: None,
                level: None,
                uris: BTreeSet::new(),
                stream: None,
                backlog: VecDeque::new(),
                last_question: 0,
                questions: BTreeMap::new(),
            }),
        }
    }

    /// Notes that the client has used the session just now.
    pub fn touch(&self) {
        self.state.lock().last_used = Instant::now();
    }

    /// Notes the server that now serves the session. Returns true if the last one was set up differently.
    pub fn meets_server(&self, launcher: u64, fingerprint: Digest) -> bool {
        let last = self.state.lock().server.replace((launcher, fingerprint));
        last.is_some_and(|last| last != (launcher, fingerprint))
    }

    /// Returns a key by which the sessions that would be missed least sort first.
    pub fn importance(&self) -> (bool, Instant) {
        let state = self.state.lock();
        (state.has_stream(), state.last_used)
    }

    /// Estimates the memory that the session takes.
    pub fn bytes(&self) -> usize {
        let state = self.state.lock();
        let questions = state.questions.len() * ENTRY;
        EMPTY_SESSION
            + self.initialize.size()
            + state.uri_bytes()
            + state.backlog_bytes()
            + questions
    }

    /// Ends the session and its stream. Servers that wait for its answers get errors.
    pub fn close(&self) {
        self.closed.cancel();
        let questions = {
            let mut state = self.state.lock();
            state.stream = None;
            std::mem::take(&mut state.questions)
        };
        for asker in questions.into_values() {
            if let Asker::Server { peer, envelope } = asker
                && let Some(peer) = peer.upgrade()
            {
                peer.try_send(envelope.error(INTERNAL_ERROR, "The client has ended its session."));
            }
        }
    }

    /// Returns the level that the client has set with `logging/setLevel`.
    pub fn level(&self) -> Option<Level> {
        self.state.lock().level
    }

    pub fn set_level(&self, level: Level) {
        self.state.lock().level = Some(level);
    }

    /// Whether the client wants `message`. It wants all but log messages below its level.
    pub fn wants(&self, message: &Rpc) -> bool {
        message.method() != method::LOG || Level::at(message, LEVEL) >= self.level()
    }

    /// Returns the URIs of the resources that the client has subscribed to.
    pub fn uris(&self) -> Vec<String> {
        self.state.lock().uris.iter().cloned().collect()
    }

    pub fn has_uri(&self, uri: &str) -> bool {
        self.state.lock().uris.contains(uri)
    }

    /// Whether the client has subscribed to `uri`, or to a resource that `uri` is a part of.
    pub fn is_subscribed_to(&self, uri: &str) -> bool {
        self.state
            .lock()
            .uris
            .iter()
            .any(|own| match uri.strip_prefix(own.as_str()) {
                Some(rest) => {
                    rest.is_empty() || own.ends_with('/') || rest.starts_with(['/', '?', '#'])
                }
                None => false,
            })
    }

    /// Adds a subscription. Returns false if the session has too many.
    pub fn subscribe(&self, uri: &str) -> bool {
        let bytes = uri.len() + ENTRY;
        {
            let mut state = self.state.lock();
            if !state.uris.contains(uri) && state.uri_bytes() + bytes > SUBSCRIBED_BYTES {
                return false;
            }
            state.uris.insert(uri.to_owned());
        }
        self.note_growth(bytes);
        true
    }

    pub fn unsubscribe(&self, uri: &str) {
        self.state.lock().uris.remove(uri);
    }

    pub fn has_stream(&self) -> bool {
        self.state.lock().has_stream()
    }

    /// Whether the client is waiting for changes to resources, which only a running server can notice.
    pub fn watches_resources(&self) -> bool {
        let state = self.state.lock();
        state.has_stream() && !state.uris.is_empty()
    }

    /// Opens the stream for messages that belong to no call. It takes the place of any earlier stream.
    pub fn open_stream(&self) -> mpsc::Receiver<Arc<Rpc>> {
        let (sender, receiver) = mpsc::channel(STREAM_MESSAGES);
        let mut state = self.state.lock();
        for message in state.backlog.drain(..) {
            // The stream has room for the whole backlog.
            let _ = sender.try_send(message);
        }
        if !self.closed.is_cancelled() {
            state.stream = Some(sender);
        }
        receiver
    }

    /// Sends `message` on the session's stream, or keeps it until one opens. Returns false if there is no room.
    pub fn push(&self, message: &Arc<Rpc>) -> bool {
        let bytes = message.size() + ENTRY;
        {
            let mut state = self.state.lock();
            if let Some(stream) = &state.stream
                && !stream.is_closed()
            {
                return stream.try_send(Arc::clone(message)).is_ok();
            }
            if state
                .backlog
                .iter()
                .any(|kept| kept.as_str() == message.as_str())
            {
                return true;
            }
            if state.backlog.len() >= BACKLOG_MESSAGES
                || state.backlog_bytes() + bytes > BACKLOG_BYTES
            {
                return false;
            }
            // The stream may never open, so the backlog counts as the session's memory and not as a buffer.
            state
                .backlog
                .push_back(Arc::new(Rpc::clone(message).uncounted()));
        }
        self.note_growth(bytes);
        true
    }

    /// Notes that `asker` waits for an answer, and returns the id under which the client is to be asked.
    ///
    /// Ids count up for the whole session, so that a late answer to one server cannot reach its successor.
    /// Returns `None` if the session has ended, or too many questions are open.
    pub fn add_question(&self, asker: Asker) -> Option<u64> {
        let mut state = self.state.lock();
        state.questions.retain(|_, asker| asker.is_waiting());
        if self.closed.is_cancelled() || state.questions.len() >= MOST_QUESTIONS {
            return None;
        }
        state.last_question += 1;
        let id = state.last_question;
        state.questions.insert(id, asker);
        Some(id)
    }

    /// Removes the question that the client knows as `id`, and returns who asked it.
    pub fn take_question(&self, id: u64) -> Option<Asker> {
        self.state.lock().questions.remove(&id)
    }

    /// Returns the envelopes of the questions of `server` that the client has not answered.
    pub fn questions_of(&self, server: &Peer) -> Vec<Rpc> {
        let mut envelopes = Vec::new();
        for asker in self.state.lock().questions.values() {
            if let Asker::Server { peer, envelope } = asker
                && std::ptr::eq(peer.as_ptr(), server)
            {
                envelopes.push(envelope.clone());
            }
        }
        envelopes
    }

    /// Removes the question that `server` asked under `server_id`, and returns the id that the client knows.
    pub fn withdraw_question(&self, server: &Peer, server_id: &str) -> Option<u64> {
        let mut state = self.state.lock();
        let (&id, _) = state.questions.iter().find(|(_, asker)| match asker {
            Asker::Server { peer, envelope } => {
                std::ptr::eq(peer.as_ptr(), server)
                    && envelope.id().is_some_and(|id| id.get() == server_id)
            }
            Asker::Bridge(_) => false,
        })?;
        state.questions.remove(&id);
        Some(id)
    }

    fn note_growth(&self, bytes: usize) {
        if let Some(table) = self.table.upgrade() {
            table.note_growth(bytes);
        }
    }
}

impl State {
    fn has_stream(&self) -> bool {
        self.stream
            .as_ref()
            .is_some_and(|stream| !stream.is_closed())
    }

    fn uri_bytes(&self) -> usize {
        self.uris.iter().map(|uri| uri.len() + ENTRY).sum()
    }

    fn backlog_bytes(&self) -> usize {
        self.backlog
            .iter()
            .map(|message| message.size() + ENTRY)
            .sum()
    }
}

impl Asker {
    fn is_waiting(&self) -> bool {
        match self {
            Self::Server { peer, .. } => peer.upgrade().is_some_and(|peer| peer.ending().is_none()),
            Self::Bridge(sender) => !sender.is_closed(),
        }
    }
}
