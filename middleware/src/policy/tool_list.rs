//! Holds an agent to the tools on its token's list, before any policy is asked.

use super::action::{Action, Target};
use crate::identity::Identity;
use crate::mcp::message::Message;
use crate::mcp::method::{self, LISTEN, TASKS_LIST, TargetKind};
use crate::mcp::refusal::Refusal;

/// Returns whether the tool lists of `caller`'s agents, if they have any, leave `target` open.
pub(super) fn covers(caller: &Identity, target: Target<'_>) -> bool {
    let Some(actor) = caller.actor() else {
        return true;
    };
    match target {
        Target::Tool(name) => actor.allows_tool(name),
        // These only follow calls of tools. An unknown method could read or change anything.
        Target::Method(name)
            if method::names(name) == TargetKind::Task
                || [TASKS_LIST, LISTEN, "logging/setLevel"].contains(&name) =>
        {
            true
        }
        _ => !actor.has_tool_list(),
    }
}

/// Refuses `message` if it asks for anything that the tool lists of `caller`'s agents leave out.
pub(super) fn check(caller: &Identity, message: &Message) -> Result<(), Refusal> {
    if !caller.has_tool_list() {
        return Ok(());
    }
    for action in Action::all_of(message)? {
        if !covers(caller, action.target()) {
            return Err(Refusal::NotDelegated);
        }
    }
    Ok(())
}
