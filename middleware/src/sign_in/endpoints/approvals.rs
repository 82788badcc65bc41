//! The account page's section of calls that wait for approval, and its form.

use std::time::{SystemTime, UNIX_EPOCH};

use super::Endpoints;
use super::problem::Problem;
use super::request::Incoming;
use super::session::Session;
use super::visitor::Visitor;
use crate::layers::approvals::{Approval, ApprovalArguments, ApprovalOutcome};
use crate::mcp::json;
use crate::mcp::refusal::Refusal;
use crate::pages::text::visible;
use crate::pages::time::Moment;

/// The most calls that are shown with their arguments. Further ones are links.
const MOST_OPEN: usize = 10;
/// No further call is opened once the page has this many bytes of arguments.
const ARGUMENT_BYTES: usize = 64 << 10;
const MOST_LISTED: usize = 200;

pub(super) struct ShownApprovals {
    pub calls: Vec<ShownCall>,
    /// How many calls wait, which may be more than are shown.
    pub count: usize,
    /// Whether the page's address names a call that is not among them.
    pub misses_linked: bool,
}

pub(super) struct ShownCall {
    pub id: String,
    /// Who calls, in words.
    pub caller: String,
    pub tool: String,
    pub server: String,
    pub approvers: String,
    pub may_decide: bool,
    pub requested: Moment,
    pub expires: Moment,
    /// Each key and its value as JSON. It is `None` for a call that is only linked, which cannot be
    /// decided on this page.
    pub arguments: Option<Vec<(String, String)>>,
}

impl Endpoints {
    /// Returns the calls that the session's person may decide or waits for, or `None` if no route
    /// has approvals. With a link to one call, only that call can be decided.
    pub(super) async fn shown_approvals(
        &self,
        session: &Session,
        request: &Incoming,
    ) -> Result<Option<ShownApprovals>, Refusal> {
        let Some(approvals) = &self.approvals else {
            return Ok(None);
        };
        let person = self.identity_of(session).await?;
        let mut waiting = approvals.list_for(&person).await?;
        let linked = request.get("approval");
        let is_linked = |approval: &Approval| linked == Some(approval.id.as_str());
        waiting.sort_by_key(|(approval, may_decide)| (!is_linked(approval), !may_decide));

        let mut shown = ShownApprovals {
            calls: Vec::new(),
            count: waiting.len(),
            misses_linked: linked.is_some() && !waiting.iter().any(|(it, _)| is_linked(it)),
        };
        let mut bytes = 0;
        for (approval, may_decide) in waiting.into_iter().take(MOST_LISTED) {
            let has_room = shown.calls.len() < MOST_OPEN && bytes < ARGUMENT_BYTES;
            let mut arguments = None;
            if (is_linked(&approval) || (linked.is_none() && has_room))
                && let Some(stored) = approvals.arguments(&approval.id).await?
            {
                bytes += stored.arguments.len() + stored.other_params.len();
                arguments = Some(rows(&stored));
            }
            shown.calls.push(ShownCall {
                caller: caller_of(&approval),
                tool: one_line(&approval.tool),
                server: self.server_of(&approval),
                approvers: one_line(&approval.approvers),
                may_decide,
                requested: moment(approval.requested_at),
                expires: moment(approval.expires_at),
                arguments,
                id: approval.id,
            });
        }
        Ok(Some(shown))
    }

    /// Takes the decision in the form, and returns what to tell the person.
    pub(super) async fn decide_approval(
        &self,
        request: &Incoming,
        visitor: &Visitor<'_>,
    ) -> Result<String, Problem> {
        let Some(session) = &visitor.session else {
            return Err(Problem::session_ended());
        };
        if request.get("owner") != Some(session.stored.owner.as_str()) {
            return Ok(format!(
                "Nothing was decided, because this browser is now signed in as {}.",
                session.label()
            ));
        }
        let allows = match request.get("decision") {
            Some("allow") => true,
            Some("deny") => false,
            _ => return Ok("Nothing was decided. Choose Allow or Deny.".to_owned()),
        };
        let approvals = self.approvals.as_ref().ok_or(Refusal::NotFound)?;
        let person = self.identity_of(session).await?;
        let id = request.get("approval").unwrap_or_default();
        let outcome = approvals.decide(id, &person, allows).await;
        Ok(match outcome.map_err(Refusal::from)? {
            ApprovalOutcome::Decided(call) | ApprovalOutcome::Unchanged(call) => {
                let caller = caller_of(&call);
                if !allows {
                    format!("Denied. The call of {caller} will not run.")
                } else if call.approvers.is_empty() {
                    let end = moment(call.expires_at).words();
                    format!("Allowed. It runs once when {caller} repeats it, until {end}.")
                } else {
                    let others = one_line(&call.approvers);
                    format!("Allowed. The call still needs the approval of {others}.")
                }
            }
            ApprovalOutcome::DeniedEarlier(_) => {
                "Nothing was allowed, because the call has been denied.".to_owned()
            }
            ApprovalOutcome::NotAnApprover => {
                "Nothing was decided, because you are not an approver of that call.".to_owned()
            }
            ApprovalOutcome::Unknown => {
                "Nothing was decided, because that call has expired or has already run.".to_owned()
            }
        })
    }

    /// Names the call's route, with its title if it has one.
    fn server_of(&self, approval: &Approval) -> String {
        let url = format!("{}{}", self.server.url.url(), approval.route);
        let route = self.routes.iter().find(|route| route.is_at(&url));
        match route.map(|route| route.title()) {
            Some(title) if title != approval.route => format!("{title} ({})", approval.route),
            _ => approval.route.clone(),
        }
    }
}

/// Says who calls. An agent's name was chosen by the caller, so it comes after the verified one.
fn caller_of(approval: &Approval) -> String {
    let mut text = approval.user.clone();
    if let Some(owner) = &approval.owner {
        text += &format!(" (a seat of {owner})");
    }
    if let Some(actor) = &approval.actor {
        text += &format!(", through the agent “{actor}”");
    }
    one_line(&text)
}

/// Returns a row for each argument, and for each other parameter. Values stay JSON, so that a
/// string can be told from a number, and an escape from a backslash.
fn rows(stored: &ApprovalArguments) -> Vec<(String, String)> {
    let mut rows = Vec::new();
    for (object, note) in [
        (&stored.arguments, ""),
        (&stored.other_params, " (outside the arguments)"),
    ] {
        for (key, value) in json::members(object) {
            let key = format!("\"{}\"{note}", visible(key.0));
            rows.push((key, visible(value).into_owned()));
        }
    }
    rows
}

fn one_line(text: &str) -> String {
    visible(text).replace('\n', r"\n").replace('\t', r"\t")
}

fn moment(time: SystemTime) -> Moment {
    Moment::at(
        time.duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs(),
    )
}
