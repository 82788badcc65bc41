//! What each tool of Memory Core may do without reaching another tenant.
//!
//! The tools are those of npm `neo.mjs` 13.1. The arguments also cover its successor,
//! `neo-agent-brain`. `docs/memory-core.md` has the same table, and a test compares the two.

use super::arguments::{Arguments, Confinement};
use crate::mcp::refusal::Refusal;

/// The profile's verdict on one tool.
#[derive(Clone, Copy)]
pub(super) enum ToolRule {
    /// The tool keeps to its caller as long as a call has only these arguments.
    Pass(&'static [&'static str]),
    /// The tool keeps to its caller if a call has only these arguments, and the function has
    /// checked or completed their values.
    Confine(&'static [&'static str], Confinement),
    /// No argument makes the tool safe. The text says what it does, and follows "this tool".
    Refuse(&'static str),
}

use ToolRule::{Confine, Pass, Refuse};

const READS_GRAPH: ToolRule =
    Refuse("shows the subject, sender and recipient of other users' messages");
const SHOWS_HOST: ToolRule = Refuse("shows the server's paths and processes");
const BROADCAST: &str = "AGENT:*";

const ADD_MEMORY: &[&str] = &[
    "prompt",
    "thought",
    "decisionContext",
    "response",
    "sessionId",
    "agent",
    "model",
    "amountToolCalls",
    "toolsUsed",
];
const QUERY_RAW_MEMORIES: &[&str] = &[
    "query",
    "nResults",
    "sessionId",
    "memorySharing",
    "minTrustTier",
    "detail",
    "projection",
    "agentIdentity",
    "conceptWalk",
];
const QUERY_SUMMARIES: &[&str] = &[
    "query",
    "nResults",
    "category",
    "memorySharing",
    "minTrustTier",
];
const QUERY_RECENT_TURNS: &[&str] = &[
    "agentIdentity",
    "limit",
    "before",
    "detail",
    "projection",
    "memorySharing",
];
const ADD_MESSAGE: &[&str] = &[
    "to",
    "subject",
    "body",
    "originSessionId",
    "relatedSessions",
    "relatedTickets",
    "inReplyTo",
    "priority",
    "partOfThread",
    "taggedConcepts",
    "wakeSuppressed",
    "task",
    "requestPublish",
];
const LIST_MESSAGES: &[&str] = &[
    "box",
    "status",
    "to",
    "threadId",
    "fromIdentity",
    "taggedConcepts",
    "limit",
    "offset",
    "includeArchived",
    "projection",
    "taskStates",
    "taskOrder",
];
const RECORD_TURN_PRESENCE: &[&str] =
    &["action", "turnId", "terminalState", "source", "note", "now"];
const MANAGE_WAKE_SUBSCRIPTION: &[&str] = &[
    "action",
    "subscriptionId",
    "trigger",
    "filters",
    "harnessTarget",
    "harnessTargetMetadata",
    "sinceLogId",
];
const HEALTHCHECK: &[&str] = &[
    "freshObservability",
    "chromaProbeTimeoutMs",
    "embeddingWriteCanaryTimeoutMs",
];

pub(super) const TOOLS: [(&str, ToolRule); 36] = [
    // Sessions have no owner in Memory Core. Under its `team` policy, an id is enough to read one.
    ("add_memory", Confine(ADD_MEMORY, own_or_current_session)),
    (
        "get_session_memories",
        Confine(&["sessionId", "limit", "offset"], own_session),
    ),
    ("resume_session", Confine(&["sessionId"], own_session)),
    ("purge_session", Confine(&["sessionId"], own_session)),
    (
        "set_session_id",
        Refuse("sets one session id for the whole server"),
    ),
    (
        "query_raw_memories",
        Confine(QUERY_RAW_MEMORIES, own_memories),
    ),
    ("query_summaries", Confine(QUERY_SUMMARIES, private_search)),
    (
        "get_all_summaries",
        Confine(
            &["limit", "offset", "category", "agentIdentity"],
            own_summaries,
        ),
    ),
    ("query_recent_turns", Confine(QUERY_RECENT_TURNS, own_turns)),
    // Messages are graph nodes that everyone may see, and background summaries have no owner.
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
    ("add_message", Confine(ADD_MESSAGE, direct_message)),
    ("list_messages", Confine(LIST_MESSAGES, no_broadcast)),
    (
        "transition_task",
        Confine(
            &["taskId", "newState", "expectedCurrentState"],
            no_expected_state,
        ),
    ),
    // These check that the caller is the message's sender or recipient, or was granted the inbox.
    ("get_message", Pass(&["messageId"])),
    ("mark_read", Pass(&["messageId", "all", "includeUnseen"])),
    ("archive_message", Pass(&["messageId"])),
    ("delete_message", Pass(&["messageId"])),
    // These act on the caller's own grants or presence.
    ("grant_permission", Pass(&["to", "scope"])),
    ("revoke_permission", Pass(&["to", "scope"])),
    ("list_permissions", Pass(&["forIdentity"])),
    ("record_turn_presence", Pass(RECORD_TURN_PRESENCE)),
    (
        "manage_wake_subscription",
        Confine(MANAGE_WAKE_SUBSCRIPTION, no_delivery),
    ),
    (
        "who_is_online",
        Refuse("shows every user's name and last activity"),
    ),
    // It shows the server's state and totals, and no user's name or text. Probes depend on it.
    ("healthcheck", Pass(HEALTHCHECK)),
    // It returns fixed text.
    ("get_mcp_tool_handbook", Pass(&["toolId"])),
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

/// Returns the verdict on `tool`. A tool that `table` does not have is refused.
pub(super) fn verdict(table: &[(&str, ToolRule)], tool: &str) -> ToolRule {
    match table.iter().find(|(name, _)| *name == tool) {
        Some((_, rule)) => *rule,
        None => Refuse("is not known to keep to its caller"),
    }
}

/// Returns the tool that Memory Core runs for `name`, which is what follows the last `__`.
pub(super) fn tool_run_for(name: &str) -> &str {
    name.rsplit_once("__").map_or(name, |(_, tool)| tool)
}

fn own_session(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    call.own_session(false)
}

fn own_or_current_session(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    call.own_session(true)
}

/// Keeps a search of raw memories to the caller's own.
fn own_memories(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    private_search(call)?;
    only_the_caller(call, "memories")?;
    if call.is_switched_on("conceptWalk")? {
        return Err(crosses(
            "`conceptWalk` follows the graph that all users share. Leave it out",
        ));
    }
    call.own_session(false)
}

/// Makes a search private. `memorySharing` overrides the server's own sharing policy.
fn private_search(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    no_sharing(call)?;
    if call.text("memorySharing")?.is_none() {
        call.add("memorySharing", "private");
    }
    Ok(())
}

/// Keeps recent turns to the caller's own.
///
/// Nothing is added: the tool defaults to the caller, and 13.1 declares no `memorySharing` for it.
fn own_turns(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    no_sharing(call)?;
    only_the_caller(call, "turns")
}

/// Keeps summaries to those that list the caller as an author, since background ones have no owner.
fn own_summaries(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    only_the_caller(call, "summaries")?;
    if call.text("agentIdentity")?.is_none() {
        call.add("agentIdentity", "@me");
    }
    Ok(())
}

/// Refuses any `memorySharing` but `private`.
fn no_sharing(call: &Arguments<'_>) -> Result<(), Refusal> {
    match call.text("memorySharing")?.as_deref() {
        None | Some("private") => Ok(()),
        Some(_) => Err(crosses(
            "that `memorySharing` reads other users' memories. Leave it out",
        )),
    }
}

/// Refuses an `agentIdentity` that is not the caller. `data` is what the tool would return.
fn only_the_caller(call: &Arguments<'_>, data: &str) -> Result<(), Refusal> {
    let Some(name) = call.text("agentIdentity")? else {
        return Ok(());
    };
    if name == "@me" || name.strip_prefix('@') == Some(call.user()) {
        return Ok(());
    }
    let cause = format!("that `agentIdentity` reads other users' {data}. Leave it out");
    Err(Refusal::CrossesTenants(cause.into()))
}

/// Lets a message go only to one recipient, and only by the way that their reply policy guards.
fn direct_message(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    no_broadcast(call)?;
    if call.is_switched_on("requestPublish")? {
        return Err(crosses(
            "`requestPublish` reaches a user whether or not they agreed. Leave it out",
        ));
    }
    Ok(())
}

/// Refuses broadcasts. One passes the `blocked` reply policy and a `BLOCKED_BY`, and anyone may
/// list them.
fn no_broadcast(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    if call.text("to")?.as_deref() == Some(BROADCAST) {
        return Err(crosses(
            "`AGENT:*` stands for every user, whether or not they agreed. Name one in `to`",
        ));
    }
    Ok(())
}

/// Refuses `expectedCurrentState`. Memory Core answers a mismatch with the task's state before it
/// checks whose task it is.
fn no_expected_state(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    if call.text("expectedCurrentState")?.is_some() {
        return Err(crosses(
            "`expectedCurrentState` tells the state of anyone's task. Leave it out",
        ));
    }
    Ok(())
}

/// Allows only wake subscriptions whose events the caller fetches.
///
/// `mcp-notifications` go to every open session, a webhook goes to any address, and the bridge
/// daemon drives the host's programs. `bootstrap`, `resume` and an `update` without a target use a
/// target that the call does not show. `fleet-identities` lists other users.
fn no_delivery(call: &mut Arguments<'_>) -> Result<(), Refusal> {
    let action = call.text("action")?;
    let target = call.text("harnessTarget")?;
    let is_safe = match action.as_deref() {
        Some("list" | "unsubscribe" | "resync" | "poll-digest") => true,
        Some("subscribe" | "update") => matches!(target.as_deref(), Some("none" | "disabled")),
        _ => false,
    };
    if is_safe {
        return Ok(());
    }
    Err(crosses(
        "this action would list other users, or send wake events to their sessions or into the \
         server's network. Use `subscribe` or `update` with the `harnessTarget` \"none\", and fetch \
         events with `resync` or `poll-digest`",
    ))
}

fn crosses(cause: &'static str) -> Refusal {
    Refusal::CrossesTenants(cause.into())
}
