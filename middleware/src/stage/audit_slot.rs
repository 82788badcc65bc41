//! How layers that are mounted one by one report to an audit layer further out.

use http::HeaderValue;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Call;
use super::interruption::Interruption;
use crate::identity::Identity;
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;
use crate::policy::Decision;

/// Travels with a request to gather what the layers learn about it.
#[derive(Clone)]
pub(crate) struct AuditSlot {
    pub request_id: HeaderValue,
    fields: Arc<Mutex<AuditFields>>,
}

#[derive(Default)]
pub(crate) struct AuditFields {
    pub identity: Option<Identity>,
    pub message: Option<Message>,
    pub reported: Option<Refusal>,
    pub decision: Option<Decision>,
    pub former_holder: Option<Identity>,
    pub interruption: Option<Interruption>,
    pub forwarded: Option<bool>,
}

impl AuditSlot {
    pub fn new(request_id: HeaderValue) -> Self {
        Self {
            request_id,
            fields: Arc::default(),
        }
    }

    /// Layers finish from the inside out, and the innermost knows best.
    pub fn note(&self, call: &Call) {
        let mut fields = self.fields.lock();
        fields.identity = fields.identity.take().or_else(|| call.identity.clone());
        fields.message = fields.message.take().or_else(|| call.message.clone());
        fields.reported = fields.reported.take().or_else(|| call.reported.clone());
        fields.decision = fields.decision.take().or_else(|| call.decision.clone());
        fields.former_holder = fields
            .former_holder
            .take()
            .or_else(|| call.former_holder.clone());
        fields.interruption = fields
            .interruption
            .take()
            .or_else(|| call.interruption.clone());
        fields.forwarded.get_or_insert(call.forwarded);
    }

    pub fn take(&self) -> AuditFields {
        std::mem::take(&mut *self.fields.lock())
    }
}
