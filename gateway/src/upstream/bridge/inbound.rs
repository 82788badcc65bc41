//! Takes each message from a server to the client that it is for.
//!
//! One server serves all of a caller's clients, and an agent with few rights may be among them. So a question or log
//! message goes only to the client whose call caused it. Where that cannot be told, the question is refused and the
//! message is dropped.

use std::sync::Arc;

use seatgate::Refusal;
use seatgate::util::json::Object;
use seatgate::util::method;
use seatgate::util::protocol::{INTERNAL_ERROR, METHOD_NOT_FOUND};
use serde_json::json;
use serde_json::value::RawValue;

use super::calls::{CallKind, OpenCall, OpenCalls};
use super::intake::Intake;
use super::peer::Peer;
use super::requester::{Origin, QUESTIONS_CLOSED, ROOTS_LIST};
use super::rpc::{
    ENDED_SUBSCRIPTION, LONGEST_ID, PROGRESS_TOKEN, REQUEST_ID, Rpc, SUBSCRIPTION, URI,
};
use super::session::{Asker, Session};

/// The least that a question or notification counts against `limits.buffered`. A call has only one response, but a
/// server can send any number of these, so even the smallest must count.
const LEAST_COUNTED: usize = 4 << 10;
/// The most bytes in a batch. The bridge sends none, so a server has little cause to.
const LARGEST_BATCH: usize = 64 << 10;
/// The most bytes in a notification of a change, of which every session gets a copy.
const LARGEST_ANNOUNCEMENT: usize = 16 << 10;

impl Peer {
    /// Takes one line or event from the server.
    ///
    /// # Errors
    ///
    /// Gives `text` back if it is not meant as JSON-RPC, such as a banner or a log line.
    pub async fn receive(
        self: &Arc<Self>,
        text: String,
        intake: &mut Intake,
    ) -> Result<(), String> {
        let bytes = text.len();
        let (messages, text) = intake
            .caller()
            .compute(bytes, move || (parse(&text), text))
            .await;
        let Some(messages) = messages else {
            return match self.salvage(&text) {
                Some(response) => {
                    drop(text);
                    self.accept(vec![response], intake).await;
                    Ok(())
                }
                None => {
                    intake.reset();
                    Err(text)
                }
            };
        };
        drop(text);
        self.accept(messages, intake).await;
        Ok(())
    }

    /// Tells the clients that want to know that a list or a resource has changed.
    pub(super) fn announce(&self, notification: Rpc) {
        if notification.size() > LARGEST_ANNOUNCEMENT {
            return;
        }
        let calls = self.calls();
        let mut sessions = self.audience.sessions();
        if notification.method() == method::RESOURCE_UPDATED {
            let uri: String = notification.get(URI).unwrap_or_default();
            // Some servers send updates that nobody has subscribed to. Only a server's sole client may see those.
            let only_session = calls
                .only_client()
                .and_then(|origin| origin.session.upgrade());
            sessions.retain(|session| {
                session.is_subscribed_to(&uri)
                    || only_session
                        .as_ref()
                        .is_some_and(|only| only.id == session.id)
            });
        }
        let notification = Arc::new(notification);
        for session in sessions {
            match running_call_of(&calls, &session) {
                Some(call) if !session.has_stream() => call.deliver(Rpc::clone(&notification)),
                _ => {
                    session.push(&notification);
                }
            }
        }
    }

    /// Fails the server's unanswered questions and any later ones, so that no call of its waits for a person.
    pub(super) fn close_questions(&self) {
        {
            // With this lock, no question is halfway to its session.
            let _calls = self.calls();
            self.questions_closed.cancel();
        }
        for session in self.audience.sessions() {
            for envelope in session.questions_of(self) {
                let withdrawal = Rpc::calling(method::CANCELLED, &json!({}));
                self.pass_cancellation(withdrawal.with(REQUEST_ID, &envelope.id()));
                self.try_send(envelope.error(INTERNAL_ERROR, QUESTIONS_CLOSED));
            }
        }
    }

    /// Counts `messages` against the caller's buffers, and then passes each on.
    async fn accept(self: &Arc<Self>, messages: Vec<Object>, intake: &mut Intake) {
        let mut bytes = 0;
        for message in &messages {
            let size = message.as_str().len();
            let is_response = !message.has(&["method"]);
            bytes += if is_response {
                size
            } else {
                size.max(LEAST_COUNTED)
            };
        }
        let Ok(permit) = self.until_ended(intake.finish(bytes)).await else {
            return;
        };
        let permit = permit.map(Arc::new);
        for message in messages {
            if let Some(answer) = self.route(Rpc::new(message, permit.clone())) {
                // If the server has ended, it needs no answer.
                let _ = self.send(answer, None).await;
            }
        }
    }

    /// Finds the response to an open call in a line that is not valid JSON-RPC as a whole.
    fn salvage(&self, text: &str) -> Option<Object> {
        let answers_open_call = |message: &Object| {
            let id = call_id(message.raw(&["id"]));
            let is_response = message.has(&["jsonrpc"]) && !message.has(&["method"]);
            is_response && id.is_some_and(|id| self.calls().by_id.contains_key(&id))
        };
        // A banner may lack its line ending. Anything but a response after one is a log line that quotes a message.
        let start = text.find("{\"")?;
        if start > 0 {
            return Object::parse(&text.as_bytes()[start..])
                .ok()
                .filter(answers_open_call);
        }
        // Python writes NaN, for one. If the id comes before the result, it tells which call to fail.
        let (head, _) = text.split_once(r#""result""#)?;
        let broken = Object::parse(format!(r#"{head}"result":0}}"#).as_bytes()).ok()?;
        if !broken.has(&["jsonrpc"]) {
            return None;
        }
        tracing::warn!(
            fix = "have it send no NaN, and one message on each line",
            "a server's result is not JSON"
        );
        Some(Object::clone(
            &Rpc::new(broken, None).refusal(&Refusal::UpstreamInvalid),
        ))
    }

    /// Passes `message` on. Returns the answer if it is a request that the bridge answers itself.
    fn route(self: &Arc<Self>, message: Rpc) -> Option<Rpc> {
        let method = message.method();
        if method == method::TOOLS_CHANGED {
            self.note_tools_changed();
        }
        if message.is_response() {
            self.finish_call(message);
        } else if message.is_request() {
            if message.id()?.get().len() > LONGEST_ID {
                return None;
            }
            if method == method::PING {
                return Some(message.result(&json!({})));
            }
            return self.pass_question(message).err();
        } else if method == method::PROGRESS {
            self.pass_progress(message);
        } else if method == method::CANCELLED {
            self.pass_cancellation(message);
        } else if let Some(id) = call_id(message.raw(SUBSCRIPTION)) {
            if let Some(call) = self.calls().by_id.get(&id) {
                call.deliver(message.with(SUBSCRIPTION, &call.envelope.id()));
            }
        } else if method.ends_with("/list_changed") || method == method::RESOURCE_UPDATED {
            self.announce(message);
        } else {
            let calls = self.calls();
            notify(&calls, calls.cause_of(&message)?, message);
        }
        None
    }

    fn finish_call(&self, mut response: Rpc) {
        let Some(id) = call_id(response.id()) else {
            return;
        };
        let call = {
            let mut calls = self.calls();
            let Some(call) = calls.by_id.remove(&id) else {
                return;
            };
            if let Some(origin) = &call.origin {
                calls.note_task(id, origin, &response);
                if call.kind == CallKind::Listing {
                    response = calls.keep_own_tasks(response, origin);
                }
            }
            call
        };
        if call.kind == CallKind::Subscription && response.has(&["result"]) {
            response = response.with(ENDED_SUBSCRIPTION, &call.envelope.id());
        }
        call.deliver(response.with(&["id"], &call.envelope.id()));
    }

    /// Puts `question` to the client that caused it.
    ///
    /// # Errors
    ///
    /// Returns the error response for the server if that client is unknown, or cannot be asked.
    fn pass_question(self: &Arc<Self>, question: Rpc) -> Result<(), Rpc> {
        let envelope = question.envelope();
        let unreachable = || envelope.error(INTERNAL_ERROR, "No client is there to be asked.");
        let unsupported = || {
            envelope.error(
                METHOD_NOT_FOUND,
                "The client does not support this request.",
            )
        };

        let mut calls = self.calls();
        if self.questions_closed.is_cancelled() {
            return Err(envelope.error(INTERNAL_ERROR, QUESTIONS_CLOSED));
        }
        let origin = calls.cause_of(&question).cloned();
        if question.method() == ROOTS_LIST {
            calls.roots_changed_by = None;
        }
        let Some(origin) = origin else {
            let text = "The gateway cannot tell which of this user's clients to ask.";
            return Err(envelope.error(INTERNAL_ERROR, text));
        };
        let call = calls
            .attended_by(&origin.client)
            .filter(|call| call.abilities.can_answer(&question))
            .min_by_key(|call| (call.is_parked, call.kind != CallKind::Work));

        let Some(session) = origin.session.upgrade() else {
            // A client without a session gets the question as an `input_required` result.
            call.ok_or_else(unsupported)?.deliver(question);
            return Ok(());
        };
        if !session.abilities.can_answer(&question) {
            return Err(unsupported());
        }
        let takes_only_json = call.is_none() && calls.attended_by(&origin.client).next().is_some();
        if takes_only_json && !session.has_stream() {
            return Err(unreachable());
        }
        let asker = Asker::Server {
            peer: Arc::downgrade(self),
            envelope: envelope.clone(),
        };
        let id = session.add_question(asker).ok_or_else(unreachable)?;
        let question = question.with(&["id"], &id);
        if let Some(call) = call {
            call.deliver(question);
        } else if !session.push(&Arc::new(question)) {
            session.take_question(id);
            return Err(unreachable());
        }
        Ok(())
    }

    /// Passes on a progress notification, whose token is the call's id, a colon and the client's own token.
    fn pass_progress(&self, notification: Rpc) -> Option<()> {
        let token: String = notification.get(PROGRESS_TOKEN)?;
        let (id, client_token) = token.split_once(':')?;
        let id: u64 = id.parse().ok()?;
        let client_token: &RawValue = serde_json::from_str(client_token).ok()?;
        let notification = notification.with(PROGRESS_TOKEN, &client_token);

        let calls = self.calls();
        match calls.by_id.get(&id) {
            Some(call) if call.is_parked => {}
            Some(call) => call.deliver(notification),
            None => notify(&calls, calls.starter_of_task(id)?, notification),
        }
        Some(())
    }

    /// Handles a server's `notifications/cancelled`, which ends a subscription or withdraws a question.
    fn pass_cancellation(&self, notification: Rpc) -> Option<()> {
        let named = notification.raw(REQUEST_ID)?;
        let calls = self.calls();
        if let Some(id) = call_id(Some(named))
            && calls
                .by_id
                .get(&id)
                .is_some_and(|call| call.kind == CallKind::Subscription)
        {
            drop(calls);
            // Over HTTP, a subscription ends with a result. Only stdio has this notification for it.
            self.finish_call(
                notification
                    .with(&["id"], &id)
                    .result(&json!({"resultType": "complete"})),
            );
            return Some(());
        }
        for session in self.audience.sessions() {
            let Some(id) = session.withdraw_question(self, named.get()) else {
                continue;
            };
            let notification = notification.with(REQUEST_ID, &id);
            match running_call_of(&calls, &session) {
                Some(call) => call.deliver(notification),
                None => {
                    session.push(&Arc::new(notification));
                }
            }
            break;
        }
        Some(())
    }
}

/// Parses one message, or a batch. Returns `None` for anything that is not JSON-RPC, such as a log line in JSON.
fn parse(text: &str) -> Option<Vec<Object>> {
    let messages: Vec<Object> =
        if text.trim_ascii_start().starts_with('[') && text.len() <= LARGEST_BATCH {
            serde_json::from_str(text).ok()?
        } else {
            vec![Object::parse(text.as_bytes()).ok()?]
        };
    if messages.is_empty() || !messages.iter().all(|message| message.has(&["jsonrpc"])) {
        return None;
    }
    Some(messages)
}

/// Reads an id that the bridge gave to a call. Some servers turn the number into a string.
fn call_id(id: Option<&RawValue>) -> Option<u64> {
    id?.get().trim_matches('"').parse().ok()
}

/// Sends `notification` to the client at `origin`: with its newest running call, or else on its session's stream.
fn notify(calls: &OpenCalls, origin: &Origin, notification: Rpc) {
    let session = origin.session.upgrade();
    if session
        .as_ref()
        .is_some_and(|session| !session.wants(&notification))
    {
        return;
    }
    let call = calls
        .attended_by(&origin.client)
        .filter(|call| !call.is_parked)
        .min_by_key(|call| call.kind != CallKind::Work);
    if let Some(call) = call {
        call.deliver(notification);
    } else if let Some(session) = session {
        session.push(&Arc::new(notification));
    }
}

/// Returns the newest call of `session` whose response is still being read.
fn running_call_of<'a>(calls: &'a OpenCalls, session: &Arc<Session>) -> Option<&'a OpenCall> {
    calls.by_id.values().rev().find(|call| {
        let origin = call.origin.as_ref();
        let is_own = origin.is_some_and(|origin| origin.session.as_ptr() == Arc::as_ptr(session));
        is_own && call.sender.is_some() && call.kind != CallKind::Quiet
    })
}
