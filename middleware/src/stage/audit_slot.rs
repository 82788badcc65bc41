//! How layers that are mounted one by one report to an audit layer further out.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Call;
use crate::identity::Identity;
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;
use crate::policy::Decision;

/// Travels with a request to gather what the layers learn about it.
#[derive(Clone, Default)]
pub(crate) struct AuditSlot(Arc<Mutex<AuditFields>>);

#[derive(Default)]
pub(crate) struct AuditFields {
    pub identity: Option<Identity>,
    pub message: Option<Message>,
    pub reported: Option<Refusal>,
    pub decision: Option<Decision>,
    pub forwarded: Option<bool>,
}

impl AuditSlot {
    /// Layers finish from the inside out, and the innermost knows best.
    pub fn note(&self, call: &Call) {
        let mut fields = self.0.lock();
        fields.identity = fields.identity.take().or_else(|| call.identity.clone());
        fields.message = fields.message.take().or_else(|| call.message.clone());
        fields.reported = fields.reported.take().or_else(|| call.reported.clone());
        fields.decision = fields.decision.take().or_else(|| call.decision.clone());
        fields.forwarded.get_or_insert(call.forwarded);
    }

    pub fn take(&self) -> AuditFields {
        std::mem::take(&mut *self.0.lock())
    }
}
