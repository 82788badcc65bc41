//! Task ids and `requestState` carry a MAC over their owner.
//!
//! MCP has a server tie both to the caller's credential, which a server behind a gateway never sees.

use std::sync::LazyLock;

use http::Method;
use http::header::ACCEPT_ENCODING;

use super::key::{Handle, Owner};
use super::{SESSION_ID, started};
use crate::layers::inspect;
use crate::mcp::json::{self, alike};
use crate::mcp::limits::Limits;
use crate::mcp::message::Message;
use crate::mcp::method::{self, LISTEN, Names, TASK_NOTIFICATIONS, TASKS_LIST};
use crate::mcp::refusal::Refusal;
use crate::mcp::reply::{Editor, Edits, Markers, Rewrite, Strictness, Unreadable};
use crate::stage::Call;

const TASK_ID: &str = "taskId";
const RELATED_TASK: &str = "io.modelcontextprotocol/related-task";
const REQUEST_STATE: &str = "requestState";
const MOST_HANDLES: usize = 256;

/// Gives the service its own handles back, and returns what seals those of its reply, if that can hold any.
pub(super) fn open(
    call: &mut Call,
    owner: &Owner,
    limits: &Limits,
) -> Result<Option<Rewrite<Sealer>>, Refusal> {
    let strictness = match call.message.clone() {
        Some(message) => open_message(call, &message, owner, limits)?,
        // Outside a session, such a stream is not known to be this caller's alone.
        None if call.method == Method::GET && call.request.headers().contains_key(SESSION_ID) => {
            Some(Strictness::BestEffort)
        }
        None => None,
    };
    Ok(strictness.map(|strictness| {
        call.request.headers_mut().remove(ACCEPT_ENCODING);
        Rewrite::new(Sealer(owner.clone()), strictness)
    }))
}

fn open_message(
    call: &mut Call,
    message: &Message,
    owner: &Owner,
    limits: &Limits,
) -> Result<Option<Strictness>, Refusal> {
    // A response or notification about a task is about one that the client runs itself.
    let Some(name) = message.method().filter(|name| !name.starts_with("notifications/")) else {
        return Ok(None);
    };
    if method::imitates_another(name) {
        return Err(Refusal::MalformedMessage("write the method in lower case, without spaces".into()));
    }
    let (mut handles, mut asks_for_a_task) = (Vec::new(), false);
    let names_a_task = name.get(..6).is_some_and(|start| start.eq_ignore_ascii_case("tasks/"));
    for (key, value) in json::members(message.params().unwrap_or_default()) {
        if key.resembles("meta") {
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

    if !handles.is_empty() {
        let text = str::from_utf8(message.as_bytes()).unwrap_or_default();
        inspect::replace_message(call, opened(text, &handles, owner)?.into(), limits)?;
    }
    // From 2026-07-28 on, the server alone decides whether it answers with a task or asks for input.
    let may_get_one =
        message.is_modern() && !matches!(method::names(name), Names::Free | Names::Subscriptions);
    Ok(if name == TASKS_LIST {
        Some(Strictness::Required(message.stub()))
    } else {
        (may_get_one || asks_for_a_task || !handles.is_empty()).then_some(Strictness::BestEffort)
    })
}

/// `text` with the service's own value in place of each of `handles`, which are slices of it.
fn opened(text: &str, handles: &[(Handle, &str)], owner: &Owner) -> Result<String, Refusal> {
    if handles.len() > MOST_HANDLES {
        return Err(Refusal::MalformedMessage(format!("name at most {MOST_HANDLES} tasks").into()));
    }
    let mut edits = Edits::new(text);
    for &(handle, value) in handles {
        let sealed = json::string(value).unwrap_or_default();
        let own = owner.open(handle, sealed.as_bytes()).map(|own| &sealed[..own.len()]);
        let own =
            own.ok_or(if handle == Handle::Task { Refusal::UnknownTask } else { Refusal::UnknownState })?;
        edits.replace(value, serde_json::Value::from(own).to_string());
    }
    Ok(edits.applied().unwrap_or_default())
}

/// Seals the handles in a reply. One that it misses is of no use to anybody.
pub(super) struct Sealer(Owner);

impl Sealer {
    fn seal(&self, handle: Handle, value: Option<&str>, edits: &mut Edits<'_>) {
        if let Some((value, own)) = value.zip(value.and_then(json::string)) {
            edits.replace(&value[value.len() - 1..], self.0.suffix(handle, own.as_bytes()) + "\"");
        }
    }

    fn seal_related(&self, meta: Option<&str>, edits: &mut Edits<'_>) {
        self.seal(Handle::Task, member(member(meta, RELATED_TASK), TASK_ID), edits);
    }

    fn seal_result(&self, result: &str, edits: &mut Edits<'_>) -> Result<(), Unreadable> {
        let [id, task, tasks, state, meta] =
            json::pick(result, [TASK_ID, "task", "tasks", REQUEST_STATE, "_meta"])?;
        let created = member(task, TASK_ID);
        if let Some(id) = created.and_then(json::string) {
            started::add(&self.0, &id);
        }
        self.seal(Handle::Task, id, edits);
        self.seal(Handle::Task, created, edits);
        self.seal(Handle::RequestState, state, edits);
        self.seal_related(meta, edits);
        // A server that cannot tell callers apart lists everyone's.
        edits.retain(tasks.unwrap_or_default(), |task, edits| {
            let id = member(Some(task), TASK_ID);
            let is_own = id.and_then(json::string).is_some_and(|id| started::has(&self.0, &id));
            self.seal(Handle::Task, id.filter(|_| is_own), edits);
            is_own
        });
        Ok(())
    }
}

impl Editor for Sealer {
    fn markers(&self) -> &'static Markers {
        static MARKERS: LazyLock<Markers> =
            LazyLock::new(|| Markers::new(["\"taskId", "\"requestState\"", "\"inputRequests\""]));
        &MARKERS
    }

    fn edit(&self, message: &str, edits: &mut Edits<'_>) -> Result<bool, Unreadable> {
        let [result, name, params] = json::pick(message, ["result", "method", "params"])?;
        match (result, name.and_then(json::string)) {
            (Some(result), _) => self.seal_result(result, edits)?,
            // The server asks about a task of the client's, whose id the client chose.
            (None, Some(name)) if name.starts_with("tasks/") => {}
            (None, name) => {
                if name.is_some_and(|name| TASK_NOTIFICATIONS.contains(&&*name)) {
                    self.seal(Handle::Task, member(params, TASK_ID), edits);
                }
                let acknowledged = member(member(params, "notifications"), "taskIds").unwrap_or_default();
                json::elements(acknowledged).for_each(|id| self.seal(Handle::Task, Some(id), edits));
                self.seal_related(member(params, "_meta"), edits);
            }
        }
        Ok(true)
    }
}

fn member<'a>(object: Option<&'a str>, name: &str) -> Option<&'a str> {
    json::members(object?).find(|(key, _)| key.decoded() == name).map(|(_, value)| value)
}
