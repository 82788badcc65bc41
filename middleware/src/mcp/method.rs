//! The methods of MCP and its extensions: what each one names, and which list it returns.

use super::json::Key;

/// The request that opens a connection in a legacy revision.
pub const INITIALIZE: &str = "initialize";
/// The request that asks a modern server for its revisions and capabilities.
pub const DISCOVER: &str = "server/discover";
/// The request that checks whether the other side is alive.
pub const PING: &str = "ping";
/// The request that runs a tool.
pub const TOOLS_CALL: &str = "tools/call";
/// The request that lists the tools.
pub const TOOLS_LIST: &str = "tools/list";
/// The request that fills in a prompt.
pub const PROMPTS_GET: &str = "prompts/get";
/// The request that reads a resource.
pub const RESOURCES_READ: &str = "resources/read";
/// The legacy request for notifications about one resource.
pub const SUBSCRIBE: &str = "resources/subscribe";
/// The legacy request that ends the notifications about one resource.
pub const UNSUBSCRIBE: &str = "resources/unsubscribe";
/// The modern request that opens a stream of notifications.
pub const LISTEN: &str = "subscriptions/listen";
/// The legacy request that sets which log messages the server sends.
pub const SET_LEVEL: &str = "logging/setLevel";
/// The request for a task's status.
pub const TASKS_GET: &str = "tasks/get";
/// The request for a task's result.
pub const TASKS_RESULT: &str = "tasks/result";
/// The request that lists the tasks.
pub const TASKS_LIST: &str = "tasks/list";
/// The notification with which a client completes the legacy handshake.
pub const INITIALIZED: &str = "notifications/initialized";
/// The notification with which a server accepts a [`LISTEN`] request.
pub const ACKNOWLEDGED: &str = "notifications/subscriptions/acknowledged";
/// The notification that cancels a request.
pub const CANCELLED: &str = "notifications/cancelled";
/// The notification that reports a request's progress.
pub const PROGRESS: &str = "notifications/progress";
/// The notification that carries a log message.
pub const LOG: &str = "notifications/message";
/// The notification that a resource has changed.
pub const RESOURCE_UPDATED: &str = "notifications/resources/updated";
/// The notification that the list of tools has changed.
pub const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
/// The notification that a task has changed, as revision 2025-11-25 names it and as the tasks
/// extension does.
pub(crate) const TASK_NOTIFICATIONS: [&str; 2] =
    ["notifications/tasks/status", "notifications/tasks"];
/// For each list, the flag with which a [`LISTEN`] request asks to hear of changes, and the
/// notification it gets.
pub const LIST_CHANGES: [(&str, &str); 3] = [
    ("toolsListChanged", TOOLS_CHANGED),
    ("promptsListChanged", "notifications/prompts/list_changed"),
    (
        "resourcesListChanged",
        "notifications/resources/list_changed",
    ),
];

/// The longest name or URI in bytes. Matching one against rules takes time in proportion to its
/// length.
pub(crate) const LONGEST_NAME: usize = 8192;

/// A request that a client can send.
#[derive(Debug)]
pub(crate) struct Method {
    pub name: &'static str,
    pub names: TargetKind,
    pub returns: Option<&'static List>,
    /// The member of `params` that `Mcp-Name` mirrors.
    mirrors: Option<&'static str>,
}

/// The kind of thing that a request names, which decides the rules that apply to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TargetKind {
    /// The request names nothing, and every client needs it to connect or to see lists.
    Free,
    /// The request names nothing, so rules match its method. Unknown methods are of this kind.
    Nothing,
    Tool,
    Prompt,
    Resource,
    /// A prompt, resource or template, in `ref`.
    Reference,
    /// Any number of resources and tasks, in `notifications`.
    Subscriptions,
    Task,
}

/// An array in a result, each entry of which a caller may or may not see.
#[derive(Debug)]
pub(crate) struct List {
    /// The member of the result that holds the entries.
    pub array: &'static str,
    pub entries: Entries,
}

/// The kind of entry that a [`List`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entries {
    Tools,
    Prompts,
    Resources,
    Templates,
    /// Resources, each of which lists more of them.
    Skills,
}

static TOOLS: List = List {
    array: "tools",
    entries: Entries::Tools,
};
static PROMPTS: List = List {
    array: "prompts",
    entries: Entries::Prompts,
};
static RESOURCES: List = List {
    array: "resources",
    entries: Entries::Resources,
};
static TEMPLATES: List = List {
    array: "resourceTemplates",
    entries: Entries::Templates,
};
static SKILLS: List = List {
    array: "skills",
    entries: Entries::Skills,
};
static CONTENTS: List = List {
    array: "contents",
    entries: Entries::Resources,
};
pub(crate) static LISTS: [&List; 6] =
    [&TOOLS, &PROMPTS, &RESOURCES, &TEMPLATES, &SKILLS, &CONTENTS];

/// The known requests. The table is searched in order, so the most frequent come first.
pub(crate) static METHODS: [Method; 23] = [
    row(TOOLS_CALL, TargetKind::Tool, None).mirroring("name"),
    row(INITIALIZE, TargetKind::Free, None),
    row(DISCOVER, TargetKind::Free, None),
    row(PING, TargetKind::Free, None),
    row(TOOLS_LIST, TargetKind::Free, Some(&TOOLS)),
    row("prompts/list", TargetKind::Free, Some(&PROMPTS)),
    row("resources/list", TargetKind::Free, Some(&RESOURCES)),
    row(
        "resources/templates/list",
        TargetKind::Free,
        Some(&TEMPLATES),
    ),
    row(PROMPTS_GET, TargetKind::Prompt, None).mirroring("name"),
    row(RESOURCES_READ, TargetKind::Resource, Some(&CONTENTS)).mirroring("uri"),
    row(SUBSCRIBE, TargetKind::Resource, None),
    row(UNSUBSCRIBE, TargetKind::Resource, None),
    row(
        "resources/directory/read",
        TargetKind::Resource,
        Some(&RESOURCES),
    ),
    row("skills/list", TargetKind::Nothing, Some(&SKILLS)),
    row("skills/get", TargetKind::Resource, Some(&SKILLS)),
    row("completion/complete", TargetKind::Reference, None),
    row(LISTEN, TargetKind::Subscriptions, None),
    row(SET_LEVEL, TargetKind::Nothing, None),
    row(TASKS_GET, TargetKind::Task, None).mirroring("taskId"),
    row(TASKS_RESULT, TargetKind::Task, None),
    row("tasks/update", TargetKind::Task, None).mirroring("taskId"),
    row("tasks/cancel", TargetKind::Task, None).mirroring("taskId"),
    row(TASKS_LIST, TargetKind::Nothing, None),
];

const fn row(name: &'static str, names: TargetKind, returns: Option<&'static List>) -> Method {
    Method {
        name,
        names,
        returns,
        mirrors: None,
    }
}

impl Method {
    const fn mirroring(self, key: &'static str) -> Self {
        Self {
            mirrors: Some(key),
            ..self
        }
    }
}

impl Entries {
    /// Returns the member that holds an entry's name.
    pub fn key(self) -> &'static str {
        match self {
            Self::Tools | Self::Prompts => "name",
            Self::Resources | Self::Skills => "uri",
            Self::Templates => "uriTemplate",
        }
    }
}

/// Returns each known request that a client can send, and whether a policy is asked about it.
pub fn requests() -> impl Iterator<Item = (&'static str, bool)> {
    METHODS
        .iter()
        .map(|known| (known.name, known.names != TargetKind::Free))
}

/// Returns the kind of thing that a message with `method` names.
pub(crate) fn names(method: &str) -> TargetKind {
    match find(method) {
        Some(known) => known.names,
        None if method.starts_with("notifications/") => TargetKind::Free,
        None => TargetKind::Nothing,
    }
}

/// Returns the list that the result of `method` holds, if it holds one.
pub(crate) fn returns(method: &str) -> Option<&'static List> {
    find(method)?.returns
}

/// Returns the member of `params` that the header `Mcp-Name` repeats for `method`.
pub(crate) fn name_key(method: &str) -> Option<&'static str> {
    find(method)?.mirrors
}

/// Returns whether `method` is exempt from all rules and rate limits.
pub(crate) fn is_free(method: &str) -> bool {
    names(method) == TargetKind::Free
}

/// Returns whether `method`, such as `Prompts/Get`, is another spelling of a method whose request
/// or result has to be checked. A lenient backend would run it as that method.
pub(crate) fn imitates_another(method: &str) -> bool {
    let is_checked = |known: &Method| known.names != TargetKind::Free || known.returns.is_some();
    if find(method).is_some() {
        return false;
    }
    let folded = Key::fold(method.trim());
    METHODS
        .iter()
        .any(|known| is_checked(known) && known.name.eq_ignore_ascii_case(&folded))
}

fn find(method: &str) -> Option<&'static Method> {
    METHODS.iter().find(|known| known.name == method)
}
