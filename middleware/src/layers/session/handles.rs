//! Task ids and `requestState` carry a MAC over their owner.
//!
//! MCP has a server tie both to the caller's credential, which a server behind a gateway never
//! sees.

use http::Method;
use http::header::ACCEPT_ENCODING;

use super::key::{Handle, Owner};
use super::sealer::{Sealer, disguise_id};
use crate::base::scheduler::LONG;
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

/// What a request says about tasks and `requestState`, once its handles have been checked.
#[derive(Default)]
struct Opened {
    /// The tasks that it names, by the service's own ids.
    tasks: Vec<(String, StartedBy)>,
    /// The message as the service must get it, if that differs from what was sent.
    replacement: Option<String>,
    /// How the reply is searched for handles, or `None` if it cannot hold any.
    strictness: Option<Strictness>,
}

/// Checks the handles in the call's message and gives the service its own values back. It returns
/// the editor that seals the handles in the reply, if the reply can hold any.
pub(super) async fn open(
    call: &mut Call,
    owner: &Owner,
    limits: &Limits,
) -> Result<Option<Rewrite<Sealer>>, Refusal> {
    // The waits are boxed, so that the usual call does not carry their state.
    let opened = match &call.message {
        Some(message) if message.as_bytes().len() >= LONG => {
            let caller = call.identity()?.holder();
            let message = message.clone();
            let owner = owner.clone();
            let open = move || open_message(&message, &owner);
            Box::pin(limits.shared_scheduler().offload(caller, open)).await?
        }
        Some(message) => open_message(message, owner)?,
        // Any earlier answer can be replayed on a GET.
        None if call.method == Method::GET => Opened {
            strictness: Some(Strictness::Lenient),
            ..Opened::default()
        },
        None => Opened::default(),
    };
    if let Some(replacement) = opened.replacement {
        let original = call.message.clone();
        Box::pin(call.replace_message(replacement.into(), limits)).await?;
        // The id of a `tasks/list` was replaced too. Later stages answer the client under the id
        // that it knows.
        if original.as_ref().and_then(Message::method) == Some(TASKS_LIST) {
            call.message = original;
        }
    }
    let Some(strictness) = opened.strictness else {
        return Ok(None);
    };
    let starts = match &call.message {
        Some(message) => Some(StartedBy::of(message)),
        None => call.resumes.last().cloned(),
    };
    for (_, started_by) in &opened.tasks {
        call.resumes.push(started_by.clone());
    }
    call.request.headers_mut().remove(ACCEPT_ENCODING);
    let sealer = Sealer {
        owner: owner.clone(),
        tasks: opened.tasks,
        starts: starts.filter(|started_by| *started_by != StartedBy::default()),
    };
    Ok(Some(Rewrite::new(sealer, strictness)))
}

/// Finds the handles in `message`, and refuses it unless `owner` owns them all.
fn open_message(message: &Message, owner: &Owner) -> Result<Opened, Refusal> {
    let mut opened = Opened::default();
    // A response or notification about a task is about one that the client runs itself.
    let Some(name) = message
        .method()
        .filter(|name| !name.starts_with("notifications/"))
    else {
        return Ok(opened);
    };
    if method::imitates_another(name) {
        return Err(Refusal::MalformedMessage(
            "write the method in lower case, without spaces".into(),
        ));
    }
    // The server would say the same, but the id must not reach one of an earlier revision
    // unchecked.
    if name == method::TASKS_RESULT && message.is_modern() {
        return Err(Refusal::UnknownMethod);
    }
    let mut handles = Vec::new();
    let mut asks_for_a_task = false;
    let names_a_task = name
        .get(..6)
        .is_some_and(|start| start.eq_ignore_ascii_case("tasks/"));
    for (key, value) in message.params_members() {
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
                // A value that is not an array is checked as one id.
                if !ids.starts_with('[') {
                    handles.push((Handle::Task, ids));
                }
                for id in json::elements(ids).take(MOST_HANDLES + 1) {
                    handles.push((Handle::Task, id));
                }
            }
        }
        asks_for_a_task |= key.0 == "task";
    }
    handles.retain(|(_, value)| *value != "null");

    let list_id = if name == TASKS_LIST {
        message.id()
    } else {
        None
    };
    if !handles.is_empty() || list_id.is_some() {
        let text = str::from_utf8(message.as_bytes()).unwrap_or_default();
        let mut edits = Edits::new(text);
        open_each(&handles, owner, &mut edits, &mut opened.tasks)?;
        if let Some(id) = list_id {
            edits.replace(id, disguise_id(id)?);
        }
        opened.replacement = edits.apply();
    }
    // From 2026-07-28 on, the server alone decides whether it answers with a task or asks for
    // input.
    let may_get_one = message.is_modern()
        && !matches!(
            method::names(name),
            TargetKind::Free | TargetKind::Subscriptions
        );
    if name == TASKS_LIST {
        opened.strictness = Some(Strictness::Required(message.stub()));
    } else if may_get_one || asks_for_a_task || !handles.is_empty() {
        opened.strictness = Some(Strictness::BestEffort);
    }
    Ok(opened)
}

/// Puts the service's own value in place of each of `handles`, and notes in `tasks` those that are
/// tasks.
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
