//! The layer that reads a request's body, once, and parses it strictly.

#[cfg(test)]
mod tests;

use crate::mcp::limits::Limits;
use crate::mcp::message::Message;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

/// Reads a POST's body within [`Limits`], and puts it on the request as a [`Message`] or refuses
/// it. The service gets the original bytes. A GET or DELETE must have no body, and other methods
/// are refused.
///
/// It needs a credential layer outside it, so that a stranger cannot make it buffer a body. Without
/// this layer, the first layer that needs the message reads it within its own limits.
#[derive(Clone, Debug, Default)]
pub struct InspectLayer {
    limits: Limits,
}

impl InspectLayer {
    /// Creates a layer that reads bodies within `limits`.
    pub fn new(limits: Limits) -> Self {
        Self { limits }
    }
}

stage_layer!(InspectLayer);

impl Stage for InspectLayer {
    const NAME: &'static str = "inspect";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        // A layer further out has inspected within its own limits, which may be wider.
        if let Some(bytes) = call.message.as_ref().map(Message::bytes)
            && (bytes.len() > self.limits.body || call.checked_depth > self.limits.depth)
        {
            Box::pin(call.parse(bytes, &self.limits)).await?;
        }
        call.inspect(&self.limits).await?;
        next.run(call).await
    }
}
