//! The methods of MCP and its extensions: what each one names, and which list it returns.

use super::json::Key;

pub(crate) const INITIALIZE: &str = "initialize";
pub(crate) const TOOLS_CALL: &str = "tools/call";
pub(crate) const PROMPTS_GET: &str = "prompts/get";
pub(crate) const RESOURCES_READ: &str = "resources/read";
pub(crate) const LISTEN: &str = "subscriptions/listen";
pub(crate) const TASKS_GET: &str = "tasks/get";
pub(crate) const TASKS_RESULT: &str = "tasks/result";
pub(crate) const TASKS_LIST: &str = "tasks/list";
pub(crate) const RESOURCE_UPDATED: &str = "notifications/resources/updated";
/// As revision 2025-11-25 calls it, and as the extension does.
pub(crate) const TASK_NOTIFICATIONS: [&str; 2] =
    ["notifications/tasks/status", "notifications/tasks"];
/// The flag with which a listener asks to hear that a list has changed, and the notification.
pub(crate) const LIST_CHANGES: [(&str, &str); 3] = [
    ("toolsListChanged", "notifications/tools/list_changed"),
    ("promptsListChanged", "notifications/prompts/list_changed"),
    (
        "resourcesListChanged",
        "notifications/resources/list_changed",
    ),
];

/// Of a name or URI. Matching takes time in proportion to it.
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

/// What a request names, and so what judges it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TargetKind {
    /// Nothing, and a client needs it just to connect and look around.
    Free,
    /// Nothing, so it is judged by its method. So is any method that the table lacks.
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

/// The most frequent first.
pub(crate) static METHODS: [Method; 23] = [
    row(TOOLS_CALL, TargetKind::Tool, None).mirroring("name"),
    row(INITIALIZE, TargetKind::Free, None),
    row("server/discover", TargetKind::Free, None),
    row("ping", TargetKind::Free, None),
    row("tools/list", TargetKind::Free, Some(&TOOLS)),
    row("prompts/list", TargetKind::Free, Some(&PROMPTS)),
    row("resources/list", TargetKind::Free, Some(&RESOURCES)),
    row(
        "resources/templates/list",
        TargetKind::Free,
        Some(&TEMPLATES),
    ),
    row(PROMPTS_GET, TargetKind::Prompt, None).mirroring("name"),
    row(RESOURCES_READ, TargetKind::Resource, Some(&CONTENTS)).mirroring("uri"),
    row("resources/subscribe", TargetKind::Resource, None),
    row("resources/unsubscribe", TargetKind::Resource, None),
    row(
        "resources/directory/read",
        TargetKind::Resource,
        Some(&RESOURCES),
    ),
    row("skills/list", TargetKind::Nothing, Some(&SKILLS)),
    row("skills/get", TargetKind::Resource, Some(&SKILLS)),
    row("completion/complete", TargetKind::Reference, None),
    row(LISTEN, TargetKind::Subscriptions, None),
    row("logging/setLevel", TargetKind::Nothing, None),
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
    /// The member that names an entry.
    pub fn key(self) -> &'static str {
        match self {
            Self::Tools | Self::Prompts => "name",
            Self::Resources | Self::Skills => "uri",
            Self::Templates => "uriTemplate",
        }
    }
}

pub(crate) fn names(method: &str) -> TargetKind {
    let usual = if method.starts_with("notifications/") {
        TargetKind::Free
    } else {
        TargetKind::Nothing
    };
    find(method).map_or(usual, |method| method.names)
}

pub(crate) fn returns(method: &str) -> Option<&'static List> {
    find(method)?.returns
}

pub(crate) fn name_key(method: &str) -> Option<&'static str> {
    find(method)?.mirrors
}

/// Whether no rule or limit may block `method`.
pub(crate) fn is_free(method: &str) -> bool {
    names(method) == TargetKind::Free
}

/// Whether a lenient backend would take `method`, such as `Prompts/Get`, for one whose request or result
/// has to be checked.
pub(crate) fn imitates_another(method: &str) -> bool {
    let is_checked = |known: &Method| known.names != TargetKind::Free || known.returns.is_some();
    find(method).is_none() && {
        let folded = Key::fold(method.trim());
        METHODS
            .iter()
            .any(|known| is_checked(known) && known.name.eq_ignore_ascii_case(&folded))
    }
}

fn find(method: &str) -> Option<&'static Method> {
    METHODS.iter().find(|known| known.name == method)
}
