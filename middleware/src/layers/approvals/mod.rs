//! Holds tool calls until a person allows them.
//!
//! A call that needs approval is recorded and refused. Once it is allowed, the caller's next equal
//! call runs. No call is ever stored in order to run it later.

mod call;
mod decide;
mod record;
mod stage;
#[cfg(test)]
#[cfg(feature = "rules")]
mod tests;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

pub use self::decide::ApprovalOutcome;
use self::record::{Details, Ledger};
pub(crate) use self::stage::{ApprovalCheck, Phase};
use super::audit::AuditLog;
use crate::base::clock;
use crate::base::error::ConfigError;
use crate::base::share::Holder;
use crate::store::{Collection, Record, RecordStore};

const DEFAULT_TTL: Duration = Duration::from_secs(15 * 60);
const LONGEST_TTL: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// The calls that wait for a person, and the decisions about them. Replicas that share the store
/// share these, and each approval is used once among all of them.
///
/// Give it to [`GateBuilder::approvals`](crate::GateBuilder::approvals) or
/// [`PolicyLayer::approvals`](crate::PolicyLayer::approvals). A policy asks for approval with
/// [`Decision::needs_approval`](crate::Decision::needs_approval).
///
/// ```
/// # #[cfg(all(feature = "rules", feature = "sqlite"))]
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use seatgate::store::RecordStore;
/// use seatgate::{Approvals, Approvers, PolicyLayer, Rule, Rules};
///
/// # let (folder, secret) = (tempfile::tempdir()?, [7; 32]);
/// # let path = folder.path().join("records.sqlite");
/// let store = RecordStore::open(path)?.secret(&secret, None)?;
/// let approvals = Approvals::new(&store).on_request(|call| println!("{} waits", call.id));
///
/// let leads = Approvers::named(["ada"], ["leads"])?;
/// let rules = Rules::new([Rule::allow(), Rule::approve(leads).tools(["delete_*"])?]);
/// let layer = PolicyLayer::new(rules).approvals("/mcp", approvals);
/// # Ok(())
/// # }
/// # #[cfg(not(all(feature = "rules", feature = "sqlite")))]
/// # fn main() {}
/// ```
#[derive(Clone)]
pub struct Approvals {
    ledgers: Collection<Ledger>,
    details: Collection<Details>,
    /// In seconds.
    ttl: u64,
    page: Option<Arc<str>>,
    audit: Option<AuditLog>,
    listener: Option<Listener>,
}

type Listener = Arc<dyn Fn(&Approval) + Send + Sync>;

/// A request for the approval of one call. The caller chose the text of `actor` and `tool`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Approval {
    /// The request's id. It carries no authority.
    pub id: String,
    /// The caller's user id.
    pub user: String,
    /// The name of the source that verified the caller.
    pub source: String,
    /// The issuer's permanent id for the caller.
    pub subject: String,
    /// The agent that acts for the user, if there is one.
    pub actor: Option<String>,
    /// The owner of the seat that calls, if it has one.
    pub owner: Option<String>,
    /// The path of the route.
    pub route: String,
    /// The tool's name.
    pub tool: String,
    /// The first rule that holds the call, if the policy named one.
    pub rule: Option<String>,
    /// Who has yet to allow the call, in words. It is empty once all have.
    pub approvers: String,
    /// The page on which an approver decides, if there is one.
    pub url: Option<String>,
    /// When the call was first made.
    pub requested_at: SystemTime,
    /// When the request, and any approval of it, expires.
    pub expires_at: SystemTime,
}

/// What a call that waits would pass to its tool. Each field is a JSON object on one line.
#[derive(Clone)]
#[non_exhaustive]
pub struct ApprovalArguments {
    /// The tool's arguments.
    pub arguments: String,
    /// The call's other parameters, such as `inputResponses`, but not its `_meta`.
    pub other_params: String,
}

impl Approvals {
    /// The [kinds](Record::KIND) of the records that hold approvals. Never restore them from a
    /// backup, which may have an approval that was used since.
    pub const KINDS: [&str; 2] = [Ledger::KIND, Details::KIND];

    /// Keeps approvals in `store`, which needs a [secret](RecordStore::secret).
    pub fn new(store: &RecordStore) -> Self {
        Self {
            ledgers: store.collection(),
            details: store.collection(),
            ttl: DEFAULT_TTL.as_secs(),
            page: None,
            audit: None,
            listener: None,
        }
    }

    /// Sets the time from a call's first attempt within which it must be allowed and repeated. The
    /// default is 15 minutes.
    ///
    /// # Errors
    ///
    /// Fails unless `ttl` is between one second and seven days.
    pub fn ttl(self, ttl: Duration) -> Result<Self, ConfigError> {
        if ttl.as_secs() == 0 || ttl > LONGEST_TTL {
            let message = "an approval's ttl must be between 1s and 7d";
            return Err(ConfigError::new("ttl", message));
        }
        Ok(Self {
            ttl: ttl.as_secs(),
            ..self
        })
    }

    /// Sets the URL of the page on which people decide. Links add `?approval=<id>` to it. With
    /// sign-in, that page is `<public URL>/oauth/account`.
    #[must_use]
    pub fn page(self, url: &str) -> Self {
        Self {
            page: Some(url.into()),
            ..self
        }
    }

    /// Records each request, each decision of a person, and each use in `log`.
    #[must_use]
    pub fn audit(self, log: AuditLog) -> Self {
        Self {
            audit: Some(log),
            ..self
        }
    }

    /// Calls `listener` once for each new request, on the replica that recorded it. It runs in the
    /// caller's task, so it must not block.
    #[must_use]
    pub fn on_request(self, listener: impl Fn(&Approval) + Send + Sync + 'static) -> Self {
        Self {
            listener: Some(Arc::new(listener)),
            ..self
        }
    }

    /// Adds the audit line of `event`, with the members of the JSON object `more`.
    fn record(&self, event: &str, approval: &Approval, more: Value) {
        let Some(audit) = &self.audit else { return };
        let mut line = json!({"time": clock::timestamp(), "event": event});
        for part in [approval.audit_details(), more] {
            if let (Value::Object(line), Value::Object(part)) = (&mut line, part) {
                line.extend(part);
            }
        }
        audit.append(format!("{line}\n").as_bytes(), || {
            Holder::of(&approval.subject)
        });
    }
}

impl Approval {
    /// Returns the members that every audit line about this request has, as a JSON object. They
    /// include no argument.
    pub fn audit_details(&self) -> Value {
        json!({
            "approval": self.id,
            "caller": self.user,
            "source": self.source,
            "subject": self.subject,
            "actor": self.actor,
            "route": self.route,
            "tool": self.tool,
            "rule": self.rule,
        })
    }
}

impl fmt::Debug for Approvals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Approvals")
            .field("ttl", &self.ttl)
            .field("page", &self.page)
            .finish_non_exhaustive()
    }
}

/// Leaves out the arguments, which may be anyone's secrets.
impl fmt::Debug for ApprovalArguments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ApprovalArguments").finish_non_exhaustive()
    }
}
