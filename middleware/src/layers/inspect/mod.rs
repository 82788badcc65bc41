//! The request body, read once and parsed strictly, and the guard against arguments that claim an identity.

#[cfg(test)]
mod tests;

use http::Method;
use http::header::CONTENT_LENGTH;

use crate::mcp::limits::Limits;
use crate::mcp::message::Message;

use crate::base::body::Body;
use crate::mcp::refusal::Refusal;
use crate::mcp::{limits, mirror};
use crate::stage::{Call, Next, Stage, StageResult, read, stage_layer};

/// Reads a POST's body within [`Limits`], and puts it on the request as a [`Message`] or refuses it. The
/// service gets the original bytes. A GET or DELETE must have no body, and other methods are refused.
///
/// It needs a credential layer outside it, so that a stranger cannot make it buffer a body. Layers that
/// need a message inspect with the default limits if this layer has not run.
#[derive(Clone, Debug, Default)]
pub struct InspectLayer {
    limits: Limits,
}

impl InspectLayer {
    /// Inspects within `limits`.
    pub fn new(limits: Limits) -> Self {
        Self { limits }
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Inspects the request, unless a layer further out has.
    pub(crate) async fn ensure(&self, call: &mut Call) -> Result<(), Refusal> {
        call.identity()?;
        match call.method {
            Method::POST if call.message.is_some() => Ok(()),
            Method::POST => {
                let reservation = self.limits.reserve(call.identity()?);
                let bytes = read::json_body(&mut call.request, &self.limits, reservation).await?;
                *call.request.body_mut() = Body::from(bytes.clone());
                let message = call.message.insert(Message::parse(bytes, &self.limits)?);
                mirror::check(call.request.headers(), message)
            }
            Method::GET | Method::DELETE => read::no_body(&mut call.request, &self.limits).await,
            _ => Err(Refusal::MethodNotAllowed("GET, POST, DELETE")),
        }
    }
}

/// Puts `bytes` in the place of an inspected body, for later stages and the service.
pub(crate) fn replace_message<'c>(
    call: &'c mut Call,
    bytes: Vec<u8>,
    limits: &Limits,
) -> Result<&'c mut Message, Refusal> {
    let bytes = read::replacement(bytes, limits.reserve(call.identity()?));
    // The limits are on what the caller sent, which has met them.
    let mut wider = limits.clone();
    (wider.body, wider.depth) = (bytes.len(), limits::DEEPEST);
    let message = Message::parse(bytes.clone(), &wider)?.replacing(call.message.as_ref());
    mirror::follow(call.request.headers_mut(), call.message.as_ref(), &message);
    call.request.headers_mut().insert(CONTENT_LENGTH, bytes.len().into());
    *call.request.body_mut() = Body::from(bytes);
    Ok(call.message.insert(message))
}

stage_layer!(InspectLayer);

impl Stage for InspectLayer {
    const NAME: &'static str = "inspect";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        // A layer further out has inspected within its own limits, which may be wider.
        if let Some(message) = &call.message {
            Message::parse(message.bytes(), &self.limits)?;
        }
        self.ensure(call).await?;
        next.run(call).await
    }
}
