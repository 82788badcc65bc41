//! What each tool of Memory Core 13.1 does to other tenants. `docs/memory-core.md` has the same table.

use super::arguments::{Arguments, Confinement};
use crate::mcp::refusal::Refusal;

#[derive(Clone, Copy)]
pub(super) enum ToolRule {
    /// It keeps to its caller by itself.
    Pass,
    /// It keeps to its caller once this has checked or completed its arguments.
    Confine(Confinement),
    /// No argument makes it safe. Holds what it does, to follow "it".
    Refuse(&'static str),
}

use ToolRule::{Confine, Pass, Refuse};

const READS_GRAPH: ToolRule =
    Refuse("shows the subject, sender and recipient of other users' messages");
const SHOWS_HOST: ToolRule = Refuse("shows the server's paths and processes");
const BROADCAST: &str = "AGENT:*";

pub(super) const TOOLS: [(&str, ToolRule); 36] = [
    // Sessions have no owner in Memory Core, and under its `team` policy an id is all that it asks for.
    ("add_memory", Confine(|call| call.own_session(true))),
    (
        "get_session_memories",
        Confine(|call| call.own_session(false)),
    ),
    ("resume_session", Confine(|call| call.own_session(false))),
    ("purge_session", Confine(|call| call.own_session(false))),
    (
        "set_session_id",
        Refuse("sets one session id for the whole server"),
    ),
    // The argument overrides the server's sharing policy, in both directions.
    (
        "query_raw_memories",
        Confine(|call| only_private(call).and_then(|()| call.own_session(false))),
    ),
    ("query_summaries", Confine(only_private)),
    ("get_all_summaries", Confine(own_summaries)),
    // It filters by the caller's user id, whichever agent is asked for.
    ("query_recent_turns", Pass),
    // Messages are nodes that everyone may see, and summaries written in the background have no owner.
    ("get_node", READS_GRAPH),
    ("get_neighbors", READS_GRAPH),
    ("search_nodes", READS_GRAPH),
    ("query_hybrid_graph", READS_GRAPH),
    ("pre_brief_session", READS_GRAPH),
    (
        "get_context_frontier",
        Refuse("shows the titles of other users' session summaries"),
    ),
    (
        "mutate_frontier",
        Refuse("changes the graph that all users share, and can lock a user out"),
    ),
    ("add_message", Confine(no_broadcast)),
    ("list_messages", Confine(no_broadcast)),
    ("transition_task", Confine(no_expected_state)),
    // Each checks that the caller is the message's sender or recipient, or was granted the inbox.
    ("get_message", Pass),
    ("mark_read", Pass),
    ("archive_message", Pass),
    ("delete_message", Pass),
    // Each acts on the caller's own grants or presence.
    ("grant_permission", Pass),
    ("revoke_permission", Pass),
    ("list_permissions", Pass),
    ("record_turn_presence", Pass),
    ("manage_wake_subscription", Confine(no_delivery)),
    (
        "who_is_online",
        Refuse("shows every user's name and last activity"),
    ),
    // The server's state and totals, with no user's name or text. Launchers and probes depend on it.
    ("healthcheck", Pass),
    // Fixed text.
    ("get_mcp_tool_handbook", Pass),
    (
        "get_memory_core_tool_metrics",
        Refuse("shows which tools other users call, and when"),
    ),
    (
        "get_rem_pipeline_state",
        Refuse("shows how far other users' sessions have been processed"),
    ),
    ("get_deployment_state_snapshot", SHOWS_HOST),
    ("inspect_deployment", SHOWS_HOST),
    ("get_sqlite_holder_diagnostics", SHOWS_HOST),
];

pub(super) fn verdict(tool: &str) -> ToolRule {
    let known = TOOLS.iter().find(|(name, _)| *name == tool);
    known.map_or(
        Refuse("is not known to keep to its caller"),
        |(_, verdict)| *verdict,
    )
}

/// Memory Core runs what follows the last `__` of a name.
pub(super) fn tool_run_for(name: &str) -> &str {
    name.rsplit_once("__").map_or(name, |(_, tool)| tool)
}

fn only_private(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    match call.text("memorySharing")?.as_deref() {
        None => call.add("memorySharing", "private"),
        Some("private") => {}
        Some(_) => {
            return Err(crosses(
                "that `memorySharing` reads other users' memories. Leave it out",
            ));
        }
    }
    Ok(())
}

/// A summary that is written in the background has no owner, but it lists its authors.
fn own_summaries(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    match call.text("agentIdentity")?.as_deref() {
        None => call.add("agentIdentity", "@me"),
        Some(name) if name == "@me" || name.strip_prefix('@') == Some(call.user()) => {}
        Some(_) => {
            return Err(crosses(
                "that `agentIdentity` reads other users' summaries. Leave it out",
            ));
        }
    }
    Ok(())
}

/// A broadcast passes both the `blocked` reply policy and a `BLOCKED_BY`, and anyone may list them all.
fn no_broadcast(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    if call.text("to")?.as_deref() == Some(BROADCAST) {
        return Err(crosses(
            "`AGENT:*` stands for every user, whether or not they agreed. Name one in `to`",
        ));
    }
    Ok(())
}

/// A mismatch is answered with the task's state, before Memory Core asks whose task it is.
fn no_expected_state(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    if call.text("expectedCurrentState")?.is_some() {
        return Err(crosses(
            "`expectedCurrentState` tells the state of anyone's task. Leave it out",
        ));
    }
    Ok(())
}

/// `mcp-notifications` go to every open session, a webhook to any address, and the bridge daemon drives the
/// host's programs. `bootstrap`, and an `update` without a target, use one that the call does not show.
fn no_delivery(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    match (
        call.text("action")?.as_deref(),
        call.text("harnessTarget")?.as_deref(),
    ) {
        (Some("list" | "unsubscribe" | "resync"), _)
        | (Some("subscribe" | "update"), Some("none" | "disabled")) => Ok(()),
        _ => Err(crosses(
            "wake events would go to other users' sessions or into the server's network. Use `subscribe` or \
             `update` with the `harnessTarget` \"none\", and fetch events with `resync`",
        )),
    }
}

fn crosses(cause: &'static str) -> Refusal {
    Refusal::CrossesTenants(cause.into())
}
