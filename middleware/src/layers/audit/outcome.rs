//! A second line for a call that fails or is cut after its reply has begun.

use memchr::memmem::Finder;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderValue, Response};
use http_body::{Frame, SizeHint};
use serde_json::json;

use super::{AuditLayer, AuditLog, line};
use crate::base::body::{Body, BoxError, Framed};
use crate::identity::Identity;
use crate::mcp::message::Message;
use crate::mcp::reply::{Answer, AnswerScanner, PEEK};
use crate::stage::interruption::Interruption;
use crate::stage::{Call, abort};

/// Writes its line when it is dropped, unless all went well.
pub(super) struct Watched {
    log: AuditLog,
    route: Arc<str>,
    request_id: HeaderValue,
    caller: Identity,
    request: Option<Message>,
    interruption: Option<Interruption>,
    /// Only a tool's reply is read.
    scanner: Option<AnswerScanner>,
    is_passed_on: bool,
}

struct WatchedBody {
    body: Framed,
    watched: Option<Watched>,
}

impl Watched {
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
        let caller = call
            .identity
            .as_ref()
            .filter(|_| call.forwarded && (is_tool_call || abort::is_still_arriving(response)))?;
        // A long one would count against the budget for bodies as long as the reply lasts.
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

    pub fn over(mut self, body: Body, is_event_stream: bool) -> Body {
        // Most replies are whole, with a result, no other message, and no key that ends like `error` or `isError`.
        static SIGNS: LazyLock<[Finder<'static>; 3]> =
            LazyLock::new(|| ["\"result\"", "rror\"", "\"method\""].map(Finder::new));
        let whole = body.whole().filter(|bytes| bytes.len() <= PEEK);
        if whole.is_some_and(|bytes| {
            SIGNS.each_ref().map(|sign| sign.find(bytes).is_some()) == [true, false, false]
        }) {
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

impl Drop for Watched {
    fn drop(&mut self) {
        let cause = self.interruption.as_ref().and_then(Interruption::cause);
        let (outcome, code) = match (self.scanner.as_ref().map(AnswerScanner::answer), cause) {
            _ if !self.is_passed_on => return,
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
        let data = frame.iter().flatten().find_map(Frame::data_ref);
        if let Some((scanner, data)) = self
            .watched
            .as_mut()
            .and_then(|it| it.scanner.as_mut())
            .zip(data)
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
