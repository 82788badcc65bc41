//! The requests that one server has not answered yet, and which client caused each.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use seatgate::util::json::Object;
use seatgate::util::{Share, method};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use super::caller::Digest;
use super::requester::{Abilities, ELICITATION, Origin, ROOTS_LIST, SAMPLING};
use super::rpc::{LONGEST_ID, Rpc};

/// The first id of a call. Servers number their own requests from 0 or 1, so a logged copy of a client's answer is
/// never taken for the response to a call.
const FIRST_ID: u64 = 1_000_001;
/// How long a cancelled call is taken to go on. A server need not say when it has stopped one.
pub const CANCELLATION_GRACE: Duration = Duration::from_secs(5);
const MOST_TASKS: usize = 256;
/// How long a task is remembered if the server names a longer time, or none.
const LONGEST_TASK: Duration = Duration::from_secs(60 * 60);
const LISTED_TASKS: &[&str] = &["result", "tasks"];
const RELATED_TASK: &[&str] = &[
    "params",
    "_meta",
    "io.modelcontextprotocol/related-task",
    "taskId",
];

/// A server's open calls by the id that the bridge gave them.
#[derive(Default)]
pub struct OpenCalls {
    count: u64,
    pub by_id: BTreeMap<u64, OpenCall>,
    tasks: VecDeque<Task>,
    served: Served,
    /// The client that last said that its roots have changed.
    pub roots_changed_by: Option<Origin>,
}

/// One request that a server has not answered.
pub struct OpenCall {
    pub kind: CallKind,
    /// Who made the call. `None` for a request of the bridge's own.
    pub origin: Option<Origin>,
    /// The request's id as its client wrote it.
    pub envelope: Rpc,
    pub abilities: Abilities,
    /// Takes the call's messages to its client. `None` once the client has gone or has cancelled the call.
    pub sender: Option<UnboundedSender<Rpc>>,
    /// When a call without a client is given up.
    pub expires: Option<Instant>,
    /// Whether the client has been asked something, and is to come back with the answer.
    pub is_parked: bool,
    /// Whether the server has been sent `notifications/cancelled` for it.
    pub is_cancelled: bool,
    /// The call's part of the room that all callers share. A request of the bridge's own takes none.
    pub _slot: Option<Share>,
}

/// What a request asks of a server, as far as that tells which of the server's messages it can cause.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// Any request that is none of the others.
    Work,
    /// A request for a list. It causes no sampling or elicitation.
    Listing,
    /// A ping or a request of the bridge's own. It causes nothing.
    Quiet,
    /// A `subscriptions/listen` request. It stays open, and its messages name it.
    Subscription,
}

/// A task of revision 2025-11-25, which goes on after the call that started it has been answered.
struct Task {
    id: String,
    call: u64,
    origin: Origin,
    expires: Instant,
}

/// The clients that a server has served since it started.
#[derive(Default)]
enum Served {
    #[default]
    Nobody,
    One(Origin),
    Several,
}

impl OpenCalls {
    /// Adds `call`, and returns its id.
    pub fn add(&mut self, call: OpenCall) -> u64 {
        if let Some(origin) = &call.origin
            && call.kind != CallKind::Quiet
        {
            self.note_client(origin);
        }
        let id = FIRST_ID + self.count;
        self.count += 1;
        self.by_id.insert(id, call);
        id
    }

    /// Notes that the server has heard from the client at `origin`.
    pub fn note_client(&mut self, origin: &Origin) {
        match &self.served {
            Served::Nobody => self.served = Served::One(origin.clone()),
            Served::One(only) if only.client != origin.client => self.served = Served::Several,
            Served::One(_) | Served::Several => {}
        }
    }

    /// Remembers who started the task in `response`, if it has one. `call` is the id of the call that it answers.
    pub fn note_task(&mut self, call: u64, origin: &Origin, response: &Rpc) {
        // A search for the key is much faster than parsing a large result.
        if !response.as_str().contains("taskId") {
            return;
        }
        let Some(id) = response.get::<String>(&["result", "task", "taskId"]) else {
            return;
        };
        if id.len() > LONGEST_ID {
            return;
        }
        let ttl = match response.get(&["result", "task", "ttl"]) {
            Some(milliseconds) => Duration::from_millis(milliseconds).min(LONGEST_TASK),
            None => LONGEST_TASK,
        };
        if self.tasks.len() >= MOST_TASKS {
            self.tasks.pop_front();
        }
        self.tasks.push_back(Task {
            id,
            call,
            origin: origin.clone(),
            expires: Instant::now() + ttl,
        });
    }

    /// Whether the task `id` is known to have been started by a client other than the one at `origin`.
    pub fn is_anothers_task(&self, id: &str, origin: &Origin) -> bool {
        self.task(id).is_some_and(|task| !task.belongs_to(origin))
    }

    /// Takes the tasks out of a list `response` that the client at `origin` is not known to have started.
    pub fn keep_own_tasks(&self, response: Rpc, origin: &Origin) -> Rpc {
        if !response.as_str().contains("taskId") || !response.has(LISTED_TASKS) {
            return response;
        }
        let mut listed: Vec<Object> = response.get(LISTED_TASKS).unwrap_or_default();
        listed.retain(|entry| {
            let id: Option<String> = entry.get(&["taskId"]);
            let task = id.and_then(|id| self.task(&id));
            task.is_some_and(|task| task.belongs_to(origin))
        });
        response.with(LISTED_TASKS, &listed)
    }

    fn task(&self, id: &str) -> Option<&Task> {
        self.tasks.iter().find(|task| task.id == id)
    }

    /// Gives up the calls and tasks whose time is over.
    pub fn prune(&mut self) {
        let now = Instant::now();
        self.by_id
            .retain(|_, call| call.expires.is_none_or(|time| time > now));
        self.tasks.retain(|task| task.expires > now);
    }

    /// Whether the server is working on a call, even one whose client has gone.
    pub fn is_busy(&self) -> bool {
        self.by_id.values().any(OpenCall::is_work)
    }

    /// Whether the server may hold a task that its client will come back for.
    pub fn has_tasks(&self) -> bool {
        !self.tasks.is_empty()
    }

    /// Returns the ids of the open calls that were made with `token`.
    pub fn made_with(&self, token: &Digest) -> Vec<u64> {
        let mut ids = Vec::new();
        for (id, call) in &self.by_id {
            if call
                .origin
                .as_ref()
                .is_some_and(|origin| origin.token == *token)
            {
                ids.push(*id);
            }
        }
        ids
    }

    /// Returns who made the call with the id `call`, if that call has started a task.
    pub fn starter_of_task(&self, call: u64) -> Option<&Origin> {
        let task = self.tasks.iter().find(|task| task.call == call)?;
        Some(&task.origin)
    }

    /// Returns the one client that the server has served, if there has been no other.
    pub fn only_client(&self) -> Option<&Origin> {
        match &self.served {
            Served::One(origin) => Some(origin),
            Served::Nobody | Served::Several => None,
        }
    }

    /// Returns the client that caused `message`, a question or notification that names no call.
    ///
    /// Returns `None` if that cannot be told: when calls of several clients are open, or when none is open and the
    /// server has served several clients.
    pub fn cause_of(&self, message: &Rpc) -> Option<&Origin> {
        let task: Option<String> = message
            .get(RELATED_TASK)
            .or_else(|| message.get(&["params", "taskId"]));
        if let Some(task) = self
            .tasks
            .iter()
            .find(|known| Some(&known.id) == task.as_ref())
        {
            return Some(&task.origin);
        }

        let method = message.method();
        let mut suspects: Vec<&OpenCall> =
            self.by_id.values().filter(|call| call.is_work()).collect();
        if matches!(method.as_str(), SAMPLING | ELICITATION) {
            suspects.retain(|call| call.kind == CallKind::Work);
        }
        let mut origins: Vec<&Origin> = suspects
            .iter()
            .filter_map(|call| call.origin.as_ref())
            .collect();
        if method == ROOTS_LIST {
            origins.extend(&self.roots_changed_by);
        }
        let Some(&first) = origins.first() else {
            return self.only_client();
        };
        if origins.iter().any(|origin| origin.client != first.client) {
            return None;
        }
        Some(first)
    }

    /// Returns the calls of `client` whose responses are still being read, newest first.
    pub fn attended_by(&self, client: &Digest) -> impl Iterator<Item = &OpenCall> {
        self.by_id.values().rev().filter(move |call| {
            let is_own = call
                .origin
                .as_ref()
                .is_some_and(|origin| origin.client == *client);
            is_own && call.is_work() && call.sender.is_some()
        })
    }
}

impl Task {
    /// Whether `origin` is the client that started the task. It may come back with a new session and a new token.
    fn belongs_to(&self, origin: &Origin) -> bool {
        self.origin.client == origin.client || self.origin.rights == origin.rights
    }
}

impl OpenCall {
    /// Passes `message` to the call's client, if that is still there.
    pub fn deliver(&self, message: Rpc) {
        if let Some(sender) = &self.sender {
            // The client may be leaving just now.
            let _ = sender.send(message);
        }
    }

    /// Ends the client's response. The call still counts as running until `expires`.
    pub fn detach(&mut self, expires: Instant) {
        self.sender = None;
        self.expires = Some(expires);
    }

    /// Ends the client's response, and marks the call as cancelled. Returns false if it was cancelled before.
    pub fn cancel(&mut self) -> bool {
        if self.is_cancelled {
            return false;
        }
        self.is_cancelled = true;
        self.detach(Instant::now() + CANCELLATION_GRACE);
        true
    }

    fn is_work(&self) -> bool {
        matches!(self.kind, CallKind::Work | CallKind::Listing)
    }
}

impl CallKind {
    /// Classifies a client's request by its method.
    pub fn of(method: &str) -> Self {
        match method {
            method::PING => Self::Quiet,
            method::LISTEN => Self::Subscription,
            method::DISCOVER => Self::Listing,
            _ if method.ends_with("/list") => Self::Listing,
            _ => Self::Work,
        }
    }
}
