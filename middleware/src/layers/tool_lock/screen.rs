//! Removes from a client's reply what the lock does not have.

use std::sync::{Arc, LazyLock};

use super::views::{Stamp, View};
use super::{Entry, Shared, ToolChangeKind};
use crate::identity::Identity;
use crate::mcp::json;
use crate::mcp::method::TOOLS_CHANGED;
use crate::mcp::reply::{Editor, Edits, Outline, Prefilter, Unreadable};

const INSTRUCTIONS: &str = "instructions";

/// Edits one reply.
pub(super) struct Screen {
    pub shared: Arc<Shared>,
    pub caller: Identity,
    pub purpose: Purpose,
}

/// What the reply was asked for. Any reply on a stream or in a session can still hold a list or
/// instructions.
pub(super) enum Purpose {
    /// `tools/list`, whose result then vouches for calls in this view.
    List(Arc<View>, Stamp),
    /// `initialize` or `server/discover`.
    Greeting,
    Other,
}

impl Screen {
    fn edit_result<'a>(
        &self,
        message: &Outline<'a>,
        result: &'a str,
        edits: &mut Edits<'_>,
    ) -> Result<(), Unreadable> {
        let [tools, instructions, capabilities] =
            message.pick(result, ["tools", INSTRUCTIONS, "capabilities"])?;
        match tools {
            Some(tools) if tools.starts_with('[') => self.edit_tools(tools, edits),
            // Go servers write an empty list as `null`.
            None | Some("null") => {}
            Some(_) if matches!(self.purpose, Purpose::List(..)) => {
                return Err(Unreadable("its `tools` is not a list"));
            }
            Some(_) => {}
        }
        let is_greeting = matches!(self.purpose, Purpose::Greeting) || capabilities.is_some();
        if is_greeting
            && let Some(instructions) = instructions
            && !matches!(instructions, "null" | r#""""#)
            && !self.are_locked(instructions)
        {
            let changes = &self.shared.changes;
            changes.note(ToolChangeKind::Instructions, "", &self.caller);
            edits.remove(result, &[INSTRUCTIONS]);
        }
        Ok(())
    }

    /// Returns whether the JSON value `instructions` is the locked text.
    fn are_locked(&self, instructions: &str) -> bool {
        let served = serde_json::from_str::<String>(instructions);
        served.is_ok_and(|served| self.shared.lock.instructions() == Some(&served))
    }

    fn edit_tools(&self, tools: &str, edits: &mut Edits<'_>) {
        let mut record = None;
        if let Purpose::List(view, stamp) = &self.purpose {
            record = Some((view, self.shared.views.begin_list(*stamp)));
        }
        edits.retain(tools, |entry, _| {
            let Entry::Locked { position, is_same } = self.shared.judge(entry, &self.caller) else {
                return false;
            };
            if let Some((_, listed)) = &mut record {
                listed.add(position, is_same);
            }
            is_same
        });
        if let Some((view, listed)) = record {
            view.set(listed);
        }
    }
}

impl Editor for Screen {
    fn markers(&self) -> &'static Prefilter {
        markers()
    }

    fn edit(&self, message: &Outline<'_>, edits: &mut Edits<'_>) -> Result<bool, Unreadable> {
        let [result, method] = message.pick(message.text(), ["result", "method"])?;
        if let Some(result) = result {
            self.edit_result(message, result, edits)?;
        }
        if method.and_then(json::string).as_deref() == Some(TOOLS_CHANGED) {
            self.shared.views.doubt_all();
        }
        Ok(true)
    }
}

/// Returns the prefilter for a list, instructions, the announcement of a change, and any escaped
/// letter.
pub(super) fn markers() -> &'static Prefilter {
    static MARKERS: LazyLock<Prefilter> = LazyLock::new(|| {
        Prefilter::new([
            "\"tools\"",
            "\"instructions\"",
            "/list_changed\"",
            r"\u005",
            r"\u006",
            r"\u007",
        ])
    });
    &MARKERS
}
