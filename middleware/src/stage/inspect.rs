//! Reading a call's body as one message, and putting another message in its place.

use bytes::Bytes;
use http::Method;
use http::header::CONTENT_LENGTH;

use super::{Call, read};
use crate::base::body::Body;
use crate::base::scheduler::SHORT;
use crate::mcp::limits::{DEEPEST, Limits};
use crate::mcp::message::Message;
use crate::mcp::mirror;
use crate::mcp::refusal::Refusal;

impl Call {
    /// Calls [`inspect`](Self::inspect) if that is still needed. The future is smaller, which suits
    /// a stage that usually finds the request inspected.
    pub async fn ensure_inspected(&mut self, limits: &Limits) -> Result<(), Refusal> {
        if self.message.is_some() && self.identity.is_some() && self.method == Method::POST {
            return Ok(());
        }
        Box::pin(self.inspect(limits)).await
    }

    /// Reads and parses the body of a POST, unless an earlier stage has. It refuses a GET or DELETE
    /// that has a body, and every other method.
    pub async fn inspect(&mut self, limits: &Limits) -> Result<(), Refusal> {
        let caller = self.identity()?.holder();
        match self.method {
            Method::POST if self.message.is_some() => Ok(()),
            Method::POST => {
                let reservation = limits.reserve(caller);
                let bytes = read::json_body(&mut self.request, limits, reservation).await?;
                *self.request.body_mut() = Body::from(bytes.clone());
                let message = self.parse(bytes, limits).await?;
                self.checked_depth = limits.depth;
                let message = self.message.insert(message);
                mirror::check(self.request.headers(), message)
            }
            Method::GET | Method::DELETE => read::no_body(&mut self.request, limits).await,
            _ => Err(Refusal::MethodNotAllowed("GET, POST, DELETE")),
        }
    }

    /// Parses `bytes` as a message, in the caller's turn and on another thread if it is long.
    pub async fn parse(&mut self, bytes: Bytes, limits: &Limits) -> Result<Message, Refusal> {
        let size = bytes.len();
        if size < SHORT {
            return Message::parse(bytes, limits);
        }
        let caller = self.identity()?.holder();
        let own_limits = limits.clone();
        let parse = move || Message::parse(bytes, &own_limits);
        // Boxed, so that small calls do not carry its state.
        Box::pin(limits.shared_scheduler().run_for(caller, size, parse)).await
    }

    /// Makes `bytes` the call's body and message, for later stages and the service.
    pub async fn replace_message(
        &mut self,
        bytes: Vec<u8>,
        limits: &Limits,
    ) -> Result<&mut Message, Refusal> {
        let mut reservation = limits.reserve(self.identity()?.holder());
        reservation.force(bytes.len());
        let bytes = reservation.attach(bytes);
        // The limits are on what the caller sent, which has met them.
        let mut wider = limits.clone();
        wider.body = bytes.len();
        wider.depth = DEEPEST;
        let message = self.parse(bytes.clone(), &wider).await?;
        let message = message.replacing(self.message.as_ref());
        let headers = self.request.headers_mut();
        mirror::follow(headers, self.message.as_ref(), &message);
        headers.insert(CONTENT_LENGTH, bytes.len().into());
        *self.request.body_mut() = Body::from(bytes);
        self.checked_depth = wider.depth;
        Ok(self.message.insert(message))
    }
}
