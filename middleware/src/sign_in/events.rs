//! Counting and auditing what happens to grants.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::Grants;
use super::grant::Grant;
use crate::base::clock;
use crate::base::share::Holder;
use crate::layers::audit::AuditLog;

/// What can happen to a grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A person came back from the provider.
    SignIn,
    /// A client asked for new tokens.
    Refresh,
    /// The grant was ended.
    Revocation,
}

impl Event {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::SignIn, Self::Refresh, Self::Revocation];

    /// As in the audit trail.
    pub fn name(self) -> &'static str {
        ["sign-in", "refresh", "revocation"][self as usize]
    }
}

impl Grants {
    /// How often `event` has succeeded, or else been refused, in this process.
    pub fn count(&self, event: Event, succeeded: bool) -> u64 {
        self.0.counts[event as usize * 2 + usize::from(succeeded)].load(Relaxed)
    }

    pub(super) fn record(
        &self,
        audit: Option<&AuditLog>,
        event: Event,
        succeeded: bool,
        reason: Option<&str>,
        grant: &Grant,
    ) {
        self.0.counts[event as usize * 2 + usize::from(succeeded)].fetch_add(1, Relaxed);
        let Some(audit) = audit else { return };
        let mut line = json!({
            "time": clock::timestamp(),
            "event": event.name(),
            "caller": grant.user,
            "source": grant.source,
            "subject": grant.person.subject,
            "resource": grant.resource,
            "client": grant.client.id,
            "client_name": grant.client.name,
            "grant": grant.id,
            "verdict": if succeeded { "allow" } else { "deny" },
            "reason": reason,
        });
        if let Some(terms) = &grant.agent {
            if event == Event::SignIn {
                line["event"] = json!("delegation");
            }
            line["actor"] = json!(terms.name);
            line["actor_id"] = json!(grant.id);
            line["tools"] = json!(terms.tools);
        }
        audit.append(format!("{line}\n").as_bytes(), || {
            Holder::of(&grant.person.subject)
        });
    }
}
