//! Task ids and `requestState` carry a MAC over their owner.
//!
//! MCP has a server tie both to the caller's credential, which a server behind a gateway never sees.

use http::Method;
use http::header::ACCEPT_ENCODING;

use super::key::{Handle, Owner};
use super::sealer::{Sealer, disguise_id};
use crate::mcp::json::{self, alike};
use crate::mcp::limits::Limits;
use crate::mcp::message::Message;
use crate::mcp::method::{self, LISTEN, TASKS_LIST, TargetKind};
use crate::mcp::refusal::Refusal;
use crate::mcp::reply::{Edits, Rewrite, Strictness};
use crate::policy::started_by::StartedBy;
use crate::stage::Call;

pub(super) const TASK_ID: &str = "taskId";
pub(super) const RELATED_TASK: &str = "io.modelcontextprotocol/related-task";
pub(super) const REQUEST_STATE: &str = "requestState";
const MOST_HANDLES: usize = 256;

/// Gives the service its own handles back, and returns what seals those of its reply, if that can hold any.
pub(super) fn open(
    call: &mut Call,
    owner: &Owner,
    limits: &Limits,
) -> Result<Option<Rewrite<Sealer>>, Refusal> {
    let mut tasks = Vec::new();
    let strictness = match call.message.clone() {
        Some(message) => open_message(call, &message, owner, limits, &mut tasks)?,
        // Any earlier answer can be replayed on it.
        None => (call.method == Method::GET).then_some(Strictness::Lenient),
    };
    let Some(strictness) = strictness else {
        return Ok(None);
    };
    let starts = call
        .message
        .as_ref()
        .map(StartedBy::of)
        .or_else(|| call.resumes.last().cloned());
    call.resumes
        .extend(tasks.iter().map(|(_, started_by)| started_by.clone()));
    call.request.headers_mut().remove(ACCEPT_ENCODING);
    let starts = starts.filter(|started_by| *started_by != StartedBy::default());
    Ok(Some(Rewrite::new(
        Sealer {
            owner: owner.clone(),
            tasks,
            starts,
        },
        strictness,
    )))
}

fn open_message(
    call: &mut Call,
    message: &Message,
    owner: &Owner,
    limits: &Limits,
    tasks: &mut Vec<(String, StartedBy)>,
) -> Result<Option<Strictness>, Refusal> {
    // A response or notification about a task is about one that the client runs itself.
    let Some(name) = message
        .method()
        .filter(|name| !name.starts_with("notifications/"))
    else {
        return Ok(None);
    };
    if method::imitates_another(name) {
        return Err(Refusal::MalformedMessage(
            "write the method in lower case, without spaces".into(),
        ));
    }
    // The server would say the same, but the id must not reach one of an earlier revision unchecked.
    if name == method::TASKS_RESULT && message.is_modern() {
        return Err(Refusal::UnknownMethod);
    }
    let mut handles = Vec::new();
    let mut asks_for_a_task = false;
    let names_a_task = name
        .get(..6)
        .is_some_and(|start| start.eq_ignore_ascii_case("tasks/"));
    for (key, value) in json::members(message.params().unwrap_or_default()) {
        if matches!(key.0, "name" | "arguments") {
            continue;
        } else if key.resembles("meta") {
            let related = alike(value, RELATED_TASK).flat_map(|related| alike(related, TASK_ID));
            handles.extend(related.map(|id| (Handle::Task, id)));
        } else if key.resembles(REQUEST_STATE) {
            handles.push((Handle::RequestState, value));
        } else if names_a_task && key.resembles(TASK_ID) {
            handles.push((Handle::Task, value));
        } else if name == LISTEN && key.resembles("notifications") {
            for ids in alike(value, "taskIds") {
                // Anything but an array is taken as one id, which it fails to be.
                let ids = json::elements(ids).chain(Some(ids).filter(|ids| !ids.starts_with('[')));
                handles.extend(ids.take(MOST_HANDLES + 1).map(|id| (Handle::Task, id)));
            }
        }
        asks_for_a_task |= key.0 == "task";
    }
    handles.retain(|(_, value)| *value != "null");

    let list_id = message.id().filter(|_| name == TASKS_LIST);
    if !handles.is_empty() || list_id.is_some() {
        let text = str::from_utf8(message.as_bytes()).unwrap_or_default();
        let mut edits = Edits::new(text);
        open_each(&handles, owner, &mut edits, tasks)?;
        if let Some(id) = list_id {
            edits.replace(id, disguise_id(id)?);
        }
        call.replace_message(edits.apply().unwrap_or_default().into(), limits)?;
        if list_id.is_some() {
            // Later stages answer the client, under the id that it knows.
            call.message = Some(message.clone());
        }
    }
    // From 2026-07-28 on, the server alone decides whether it answers with a task or asks for input.
    let may_get_one = message.is_modern()
        && !matches!(
            method::names(name),
            TargetKind::Free | TargetKind::Subscriptions
        );
    Ok(if name == TASKS_LIST {
        Some(Strictness::Required(message.stub()))
    } else {
        (may_get_one || asks_for_a_task || !handles.is_empty()).then_some(Strictness::BestEffort)
    })
}

/// Puts the service's own value in place of each of `handles`, and notes in `tasks` those that are tasks.
fn open_each(
    handles: &[(Handle, &str)],
    owner: &Owner,
    edits: &mut Edits<'_>,
    tasks: &mut Vec<(String, StartedBy)>,
) -> Result<(), Refusal> {
    if handles.len() > MOST_HANDLES {
        return Err(Refusal::MalformedMessage(
            format!("name at most {MOST_HANDLES} tasks").into(),
        ));
    }
    for &(handle, value) in handles {
        let sealed = json::string(value).unwrap_or_default();
        let own = if handle == Handle::Task {
            let (own, started_by) = owner
                .open_with(handle, sealed.as_bytes())
                .ok_or(Refusal::UnknownTask)?;
            tasks.push((sealed[..own.len()].to_owned(), started_by));
            own
        } else {
            owner
                .open(handle, sealed.as_bytes())
                .ok_or(Refusal::UnknownState)?
        };
        edits.replace(
            value,
            serde_json::Value::from(&sealed[..own.len()]).to_string(),
        );
    }
    Ok(())
}
