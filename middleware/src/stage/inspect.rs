//! Reading a call's body as one message, and putting another in its place.

use http::Method;
use http::header::CONTENT_LENGTH;

use super::{Call, read};
use crate::base::body::Body;
use crate::base::work;
use crate::mcp::limits::{DEEPEST, Limits};
use crate::mcp::message::Message;
use crate::mcp::mirror;
use crate::mcp::refusal::Refusal;

impl Call {
    /// For a stage that usually finds the request inspected, and so should not carry the state of reading it.
    pub async fn ensure_inspected(&mut self, limits: &Limits) -> Result<(), Refusal> {
        if self.message.is_some() && self.identity.is_some() && self.method == Method::POST {
            return Ok(());
        }
        Box::pin(self.inspect(limits)).await
    }

    /// Inspects the request, unless a stage further out has.
    pub async fn inspect(&mut self, limits: &Limits) -> Result<(), Refusal> {
        self.identity()?;
        match self.method {
            Method::POST if self.message.is_some() => Ok(()),
            Method::POST => {
                let caller = self.identity()?.holder();
                let bytes =
                    read::json_body(&mut self.request, limits, limits.reserve(caller)).await?;
                work::turn(caller, bytes.len()).await;
                *self.request.body_mut() = Body::from(bytes.clone());
                let message = self.message.insert(Message::parse(bytes, limits)?);
                mirror::check(self.request.headers(), message)
            }
            Method::GET | Method::DELETE => read::no_body(&mut self.request, limits).await,
            _ => Err(Refusal::MethodNotAllowed("GET, POST, DELETE")),
        }
    }

    /// Puts `bytes` in the place of an inspected body, for later stages and the service.
    pub fn replace_message(
        &mut self,
        bytes: Vec<u8>,
        limits: &Limits,
    ) -> Result<&mut Message, Refusal> {
        let mut reservation = limits.reserve(self.identity()?.holder());
        reservation.force(bytes.len());
        let bytes = reservation.attach(bytes);
        // The limits are on what the caller sent, which has met them.
        let mut wider = limits.clone();
        (wider.body, wider.depth) = (bytes.len(), DEEPEST);
        let message = Message::parse(bytes.clone(), &wider)?.replacing(self.message.as_ref());
        mirror::follow(self.request.headers_mut(), self.message.as_ref(), &message);
        self.request
            .headers_mut()
            .insert(CONTENT_LENGTH, bytes.len().into());
        *self.request.body_mut() = Body::from(bytes);
        Ok(self.message.insert(message))
    }
}
