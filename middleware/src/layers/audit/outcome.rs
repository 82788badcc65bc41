//! Writes a second audit line for a call that fails or is cut after its reply has begun.

use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderValue, Response};
use http_body::{Frame, SizeHint};
use memchr::memmem::Finder;
use serde_json::json;

use super::{AuditLayer, AuditLog, line};
use crate::base::body::{Body, BoxError, Framed};
use crate::identity::Identity;
use crate::mcp::message::Message;
use crate::mcp::reply::{Answer, AnswerScanner, PEEK};
use crate::stage::interruption::Interruption;
use crate::stage::{Call, abort};

/// Follows one reply. When it is dropped, it writes the outcome line unless the call succeeded.
pub(super) struct Watched {
    log: AuditLog,
    route: Arc<str>,
    request_id: HeaderValue,
    caller: Identity,
    request: Option<Message>,
    interruption: Option<Interruption>,
    /// Finds the answer in the reply. It is `None` unless the request is a tool call.
    scanner: Option<AnswerScanner>,
    /// Whether the reply's body was wrapped. If not, there is no outcome to record.
    is_passed_on: bool,
}

struct WatchedBody {
    body: Framed,
    watched: Option<Watched>,
}

impl Watched {
    /// Returns `None` unless the service got the call, and it is a tool call or its reply is still
    /// arriving.
    pub fn of(
        layer: &AuditLayer,
        call: &Call,
        request_id: &HeaderValue,
        response: &Response<Body>,
    ) -> Option<Self> {
        let is_tool_call = call
            .message
            .as_ref()
            .is_some_and(|message| message.tool().is_some());
        if !call.forwarded || !(is_tool_call || abort::is_still_arriving(response)) {
            return None;
        }
        let caller = call.identity.as_ref()?;
        // A long message would count against the memory budget for as long as the reply lasts.
        let names = |message: &Message| {
            if message.as_bytes().len() > 1024 {
                message.stub()
            } else {
                message.clone()
            }
        };
        Some(Self {
            log: layer.log.clone(),
            route: Arc::clone(&layer.route),
            request_id: request_id.clone(),
            caller: caller.clone(),
            request: call.message.as_ref().map(names),
            interruption: call.interruption.clone(),
            scanner: None,
            is_passed_on: false,
        })
    }

    /// Wraps the reply's `body`, unless it is plainly a successful result.
    pub fn over(mut self, body: Body, is_event_stream: bool) -> Body {
        if body.whole().is_some_and(|bytes| is_plain_result(bytes)) {
            return body;
        }
        self.is_passed_on = true;
        if self.request.as_ref().and_then(Message::tool).is_some() {
            self.scanner = Some(AnswerScanner::new(is_event_stream));
        }
        Body::new(WatchedBody {
            body: Framed::new(body),
            watched: Some(self),
        })
    }
}

/// Returns whether a whole reply has a result, no other message, and no key that ends like `error`
/// or `isError`. Most replies do, and need no scanning.
fn is_plain_result(reply: &[u8]) -> bool {
    static SIGNS: LazyLock<[Finder<'static>; 3]> =
        LazyLock::new(|| ["\"result\"", "rror\"", "\"method\""].map(Finder::new));
    let [result, error, method] = &*SIGNS;
    reply.len() <= PEEK
        && result.find(reply).is_some()
        && error.find(reply).is_none()
        && method.find(reply).is_none()
}

impl Drop for Watched {
    fn drop(&mut self) {
        if !self.is_passed_on {
            return;
        }
        let cause = self.interruption.as_ref().and_then(Interruption::cause);
        let (outcome, code) = match (self.scanner.as_ref().map(AnswerScanner::answer), cause) {
            (Some(Some(Answer::Result)), _) | (None, None) => return,
            (Some(Some(Answer::FailedResult)), _) => ("tool-error", None),
            (_, Some(_)) => ("cut", None),
            (Some(Some(Answer::Error(code))), None) => ("error", code),
            (Some(None), None) => ("unanswered", None),
        };
        let caller = &self.caller;
        let request = self.request.as_ref();
        let details = json!({
            "request_id": self.request_id.to_str().unwrap_or_default(),
            "caller": caller.user_id(),
            "source": caller.source_name(),
            "subject": caller.subject(),
            "route": &*self.route,
            "method": request.and_then(Message::method).map(line::cut),
            "tool": request.and_then(Message::tool).map(line::cut),
            "outcome": outcome,
            "code": code,
            "cause": cause,
        });
        self.log
            .append(&line::event("outcome", &details), || caller.holder());
    }
}

impl http_body::Body for WatchedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &frame
            && let Some(data) = frame.data_ref()
            && let Some(watched) = &mut self.watched
            && let Some(scanner) = &mut watched.scanner
        {
            scanner.feed(data);
            if scanner.answer().is_some() {
                self.watched = None;
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
