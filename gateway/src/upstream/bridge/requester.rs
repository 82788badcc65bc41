//! The client behind one request, as far as the bridge has to tell it from its caller's other clients.

use std::sync::{Arc, Weak};
use std::time::Duration;

use seatgate::util::Pool;
use seatgate::util::json::Object;

use super::caller::{Caller, Digest, digest};
use super::handshake::Opening;
use super::rpc::Rpc;
use super::session::Session;

pub const SAMPLING: &str = "sampling/createMessage";
pub const ELICITATION: &str = "elicitation/create";
pub const ROOTS_LIST: &str = "roots/list";
/// The error for a question that a retired server may no longer ask.
pub const QUESTIONS_CLOSED: &str =
    "The server is being replaced, and cannot wait for the client's answer. Call again.";

/// The sender of one request.
#[derive(Clone)]
pub struct Requester {
    pub caller: Arc<Caller>,
    pub session: Option<Arc<Session>>,
    /// Whether the request is of revision 2026-07-28 or later.
    pub is_modern: bool,
    /// The questions that can be put to the client during this request.
    pub abilities: Abilities,
    /// The value of `limits.response_timeout`.
    pub response_timeout: Duration,
    /// The room for open calls, which all callers share.
    pub call_slots: Arc<Pool>,
}

/// What is remembered of a call's sender for as long as the server may still send messages about the call.
#[derive(Clone)]
pub struct Origin {
    /// Stands for one client: a session, or without sessions a token.
    pub client: Digest,
    pub token: Digest,
    /// See [`Caller::rights`].
    pub rights: Digest,
    pub session: Weak<Session>,
}

/// The kinds of question that a client has declared that it can answer.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    /// False for a client that cannot be sent any question.
    is_reachable: bool,
    sampling: bool,
    form_elicitation: bool,
    pub url_elicitation: bool,
    roots: bool,
}

impl Requester {
    pub fn origin(&self) -> Origin {
        let token = self.caller.token_digest();
        let rights = self.caller.rights();
        match &self.session {
            // A session keeps its identity when its token is refreshed.
            Some(session) => Origin {
                client: digest([session.id.as_str(), self.caller.header("x-auth-client")]),
                token,
                rights,
                session: Arc::downgrade(session),
            },
            None => Origin {
                client: token,
                token,
                rights,
                session: Weak::new(),
            },
        }
    }

    /// Returns the `initialize` of the client's session. A client without one is introduced as having no capabilities.
    pub fn initialize(&self) -> Rpc {
        match &self.session {
            Some(session) => session.initialize.clone(),
            None => Opening::own_initialize(&Object::default()),
        }
    }

    pub fn session_id(&self) -> Option<&str> {
        self.session.as_ref().map(|session| session.id.as_str())
    }
}

impl Abilities {
    /// Reads a client's `capabilities`.
    pub fn of(capabilities: &Object) -> Self {
        let url_elicitation = capabilities.has(&["elicitation", "url"]);
        // An `elicitation` capability that names no mode means forms.
        let form_elicitation = capabilities.has(&["elicitation", "form"])
            || (capabilities.has(&["elicitation"]) && !url_elicitation);
        Self {
            is_reachable: true,
            sampling: capabilities.has(&["sampling"]),
            form_elicitation,
            url_elicitation,
            roots: capabilities.has(&["roots"]),
        }
    }

    /// Whether the client can answer `question`. A method that the bridge does not know is left to the client.
    pub fn can_answer(self, question: &Rpc) -> bool {
        match question.method().as_str() {
            SAMPLING => self.sampling,
            ELICITATION if is_url_elicitation(question) => self.url_elicitation,
            ELICITATION => self.form_elicitation,
            ROOTS_LIST => self.roots,
            _ => self.is_reachable,
        }
    }
}

/// Whether `question` asks the user to open a URL.
pub fn is_url_elicitation(question: &Rpc) -> bool {
    let mode: Option<String> = question.get(&["params", "mode"]);
    question.method() == ELICITATION && mode.as_deref() == Some("url")
}
