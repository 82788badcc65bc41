//! How layers that are mounted one by one report to an audit layer further out.

use std::sync::Arc;

use http::HeaderValue;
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

    /// Records what one layer knows of `call`. A field that is already set stays, since layers
    /// finish from the inside out and the innermost knows most.
    pub fn note(&self, call: &Call) {
        let mut fields = self.fields.lock();
        fill(&mut fields.identity, call.identity.as_ref());
        fill(&mut fields.message, call.message.as_ref());
        fill(&mut fields.reported, call.reported.as_ref());
        fill(&mut fields.decision, call.decision.as_ref());
        fill(&mut fields.former_holder, call.former_holder.as_ref());
        fill(&mut fields.interruption, call.interruption.as_ref());
        fields.forwarded.get_or_insert(call.forwarded);
    }

    pub fn take(&self) -> AuditFields {
        std::mem::take(&mut *self.fields.lock())
    }
}

fn fill<T: Clone>(field: &mut Option<T>, value: Option<&T>) {
    if field.is_none() {
        *field = value.cloned();
    }
}
