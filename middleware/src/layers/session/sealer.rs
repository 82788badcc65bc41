//! Seals the task ids and `requestState` of a reply to their owner, and takes others' tasks out of
//! it.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::handles::{RELATED_TASK, REQUEST_STATE, TASK_ID};
use super::key::{Handle, Owner};
use crate::mcp::json;
use crate::mcp::method::TASK_NOTIFICATIONS;
use crate::mcp::refusal::Refusal;
use crate::mcp::reply::{Editor, Edits, Outline, Prefilter, Unreadable};
use crate::policy::started_by::StartedBy;

const LIST_ID: &str = "\"seatgate-tasks/";

/// Edits one reply. An id that it misses is harmless, since no request with an unsealed id gets
/// through.
pub(super) struct Sealer {
    pub owner: Owner,
    /// The tasks that the request has shown to be the caller's.
    pub tasks: Vec<(String, StartedBy)>,
    /// The call that is being answered, if it can start a task.
    pub starts: Option<StartedBy>,
}

/// Returns an unguessable request id for a `tasks/list`, which holds the client's `id`.
///
/// Servers route answers by id. With a known id, a caller could have the list sent as the answer to
/// another request, whose reply is not filtered.
pub(super) fn disguise_id(id: &str) -> Result<String, Refusal> {
    let mut nonce = [0; 16];
    getrandom::fill(&mut nonce).map_err(|_| Refusal::Overloaded)?;
    Ok(format!(
        "{LIST_ID}{}/{}\"",
        URL_SAFE_NO_PAD.encode(nonce),
        URL_SAFE_NO_PAD.encode(id)
    ))
}

/// Returns the client's id inside one that [`disguise_id`] made.
fn original_id(id: &str) -> Option<String> {
    let encoded = id
        .strip_prefix(LIST_ID)?
        .strip_suffix('"')?
        .rsplit('/')
        .next()?;
    let original = String::from_utf8(URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()?;
    json::validate(&original, 1, 0).ok().map(|()| original)
}

impl Sealer {
    /// Seals the task `id`, and returns false if it is not one of the caller's. An absent id
    /// returns true. With `may_be_new`, an unknown task is recorded as the one that this call has
    /// started.
    fn seal_task(&self, id: Option<&str>, may_be_new: bool, edits: &mut Edits<'_>) -> bool {
        let Some(value) = id else {
            return true;
        };
        let Some(own) = json::string(value) else {
            return false;
        };
        let started = self.owner.started();
        let call = if let Some((_, call)) = self.tasks.iter().find(|(known, _)| *known == own) {
            call.clone()
        } else if let Some(call) = started.find(&self.owner, &own) {
            call
        } else if may_be_new && let Some(call) = &self.starts {
            started.add(&self.owner, &own, call.clone());
            call.clone()
        } else {
            return false;
        };
        append(
            value,
            self.owner.suffix_with(Handle::Task, own.as_bytes(), &call),
            edits,
        );
        true
    }

    fn seal_result<'a>(
        &self,
        message: &Outline<'a>,
        result: &'a str,
        edits: &mut Edits<'_>,
    ) -> Result<(), Unreadable> {
        let [id, task, tasks, state, meta] =
            message.pick(result, [TASK_ID, "task", "tasks", REQUEST_STATE, "_meta"])?;
        for id in [id, member(task, TASK_ID), related(meta)] {
            self.seal_task(id, true, edits);
        }
        if let Some(value) = state
            && let Some(own) = json::string(value)
        {
            append(
                value,
                self.owner.suffix(Handle::RequestState, own.as_bytes()),
                edits,
            );
        }
        // A server that cannot tell callers apart lists everyone's.
        edits.retain(tasks.unwrap_or_default(), |task, edits| {
            let id = member(Some(task), TASK_ID);
            id.is_some() && self.seal_task(id, false, edits)
        });
        Ok(())
    }
}

impl Editor for Sealer {
    fn markers(&self) -> &'static Prefilter {
        static MARKERS: LazyLock<Prefilter> = LazyLock::new(|| {
            Prefilter::new(["\"taskId", "\"requestState\"", "\"inputRequests\"", LIST_ID])
        });
        &MARKERS
    }

    fn edit(&self, message: &Outline<'_>, edits: &mut Edits<'_>) -> Result<bool, Unreadable> {
        let [id, result, name, params] =
            message.pick(message.text(), ["id", "result", "method", "params"])?;
        if let Some(id) = id
            && let Some(original) = original_id(id)
        {
            edits.replace(id, original);
        }
        match (result, name.and_then(json::string)) {
            (Some(result), _) => self.seal_result(message, result, edits)?,
            // The server asks about a task of the client's, whose id the client chose.
            (None, Some(name)) if name.starts_with("tasks/") => {}
            (None, name) => {
                let is_news = name.is_some_and(|name| TASK_NOTIFICATIONS.contains(&&*name));
                if is_news && !self.seal_task(member(params, TASK_ID), false, edits) {
                    return Ok(false);
                }
                let acknowledged =
                    member(member(params, "notifications"), "taskIds").unwrap_or_default();
                for id in json::elements(acknowledged) {
                    self.seal_task(Some(id), false, edits);
                }
                self.seal_task(related(member(params, "_meta")), true, edits);
            }
        }
        Ok(true)
    }
}

/// Adds `suffix` inside the quotes of the string `value`.
fn append(value: &str, suffix: String, edits: &mut Edits<'_>) {
    edits.replace(&value[value.len() - 1..], suffix + "\"");
}

/// Returns the id of the related task in a message's `_meta`.
fn related(meta: Option<&str>) -> Option<&str> {
    member(member(meta, RELATED_TASK), TASK_ID)
}

fn member<'a>(object: Option<&'a str>, name: &str) -> Option<&'a str> {
    json::members(object?)
        .find(|(key, _)| key.decoded() == name)
        .map(|(_, value)| value)
}
