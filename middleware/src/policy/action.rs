//! Splits an MCP message into the actions that a policy judges, each with a method, a target and
//! arguments.

use std::borrow::Cow;
use std::fmt;

use crate::mcp::json;
use crate::mcp::message::Message;
use crate::mcp::method::{self, LIST_CHANGES, LISTEN, LONGEST_NAME, TASKS_GET, TargetKind};
use crate::mcp::refusal::Refusal;

const MOST_SUBSCRIPTIONS: usize = 256;

/// The thing that an action, or an entry of a list, is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target<'a> {
    /// A tool, by name.
    Tool(&'a str),
    /// A prompt, by name.
    Prompt(&'a str),
    /// A resource, by its URI as it was sent: neither decoded nor normalized.
    Resource(&'a str),
    /// The resources that a URI template can name.
    Template(&'a str),
    /// A method that is not about a tool, prompt or resource.
    Method(&'a str),
}

impl<'a> Target<'a> {
    /// Returns the target's name, URI, template or method.
    pub fn name(self) -> &'a str {
        let (Self::Tool(name)
        | Self::Prompt(name)
        | Self::Resource(name)
        | Self::Template(name)
        | Self::Method(name)) = self;
        name
    }
}

/// One thing that a message asks for. A completion or subscription is about the prompt or resource
/// that it names, and one that names several is several actions.
pub struct Action<'a> {
    method: &'a str,
    target: ToTarget,
    name: Cow<'a, str>,
    arguments: Option<&'a str>,
}

/// Wraps a name in the right variant of [`Target`]. An action may own its name, so it cannot store
/// a borrowing `Target`.
type ToTarget = for<'n> fn(&'n str) -> Target<'n>;

impl<'a> Action<'a> {
    /// Returns the message's method.
    pub fn method(&self) -> &str {
        self.method
    }

    /// Returns the tool, prompt, resource or method that the action is about.
    pub fn target(&self) -> Target<'_> {
        (self.target)(&self.name)
    }

    /// Returns the arguments of a tool or prompt as a JSON object. For a prompt's completion, they
    /// are the arguments entered so far.
    pub fn arguments(&self) -> Option<&str> {
        self.arguments
    }

    /// Returns every action in `message`. There is none for a message that no policy may block,
    /// such as a ping.
    pub(crate) fn all_of(message: &'a Message) -> Result<Vec<Self>, Refusal> {
        let Some(method) = message.method() else {
            return Ok(Vec::new());
        };
        // Without a name it is judged as the empty one, and the service says in its own way what is
        // missing.
        let name = Some(message.tool().or(message.name()).unwrap_or_default().into());
        let only = match method::names(method) {
            TargetKind::Free => return Ok(Vec::new()),
            TargetKind::Tool => {
                Self::new(method, |name| Target::Tool(name), name, message.arguments())
            }
            TargetKind::Prompt => Self::new(
                method,
                |name| Target::Prompt(name),
                name,
                message.arguments(),
            ),
            TargetKind::Resource => {
                let uri = if message.name().is_some() {
                    name
                } else {
                    text(message.params(), "uri")?
                };
                Self::new(method, |uri| Target::Resource(uri), uri, None)
            }
            TargetKind::Reference => Self::of_completion(method, message.params()),
            TargetKind::Subscriptions => return Self::of_subscriptions(message.params()),
            _ if method::imitates_another(method) => {
                Err(malformed("write the method in lower case, without spaces"))
            }
            TargetKind::Nothing | TargetKind::Task => Self::of_method(method),
        };
        Ok(vec![only?])
    }

    fn of_method(method: &'a str) -> Result<Self, Refusal> {
        Self::new(
            method,
            |name| Target::Method(name),
            Some(method.into()),
            None,
        )
    }

    /// Returns the action of `completion/complete`, which is about the prompt or resource in its
    /// `ref`.
    fn of_completion(method: &'a str, params: Option<&'a str>) -> Result<Self, Refusal> {
        let reference = member(params, "ref")?;
        match text(reference, "type")?.as_deref() {
            Some("ref/prompt") => {
                let arguments = member(member(params, "context")?, "arguments")?;
                Self::new(
                    method,
                    |name| Target::Prompt(name),
                    text(reference, "name")?,
                    arguments,
                )
            }
            Some("ref/resource") => {
                Self::new(method, resource_or_template, text(reference, "uri")?, None)
            }
            _ => Err(malformed(
                "`ref.type` must be `ref/prompt` or `ref/resource`",
            )),
        }
    }

    /// Returns an action for each resource that `subscriptions/listen` subscribes to. Listening to
    /// tasks counts as `tasks/get`, and listening to anything unknown as the method itself.
    fn of_subscriptions(params: Option<&'a str>) -> Result<Vec<Self>, Refusal> {
        const RESOURCES: &str = "resourceSubscriptions";
        const TASKS: &str = "taskIds";
        let filter = member(params, "notifications")?;
        let resource =
            |uri| Self::new(LISTEN, |uri| Target::Resource(uri), json::string(uri), None);
        let mut actions = subscribed(filter, RESOURCES)?
            .into_iter()
            .map(resource)
            .collect::<Result<Vec<_>, _>>()?;
        // Its notifications hold all that `tasks/get` would return.
        if !subscribed(filter, TASKS)?.is_empty() {
            actions.push(Self::of_method(TASKS_GET)?);
        }
        let is_known = |key: &str| {
            [RESOURCES, TASKS].contains(&key) || LIST_CHANGES.iter().any(|(flag, _)| *flag == key)
        };
        if actions.is_empty()
            || json::members(filter.unwrap_or_default()).any(|(key, _)| !is_known(&key.decoded()))
        {
            actions.push(Self::of_method(LISTEN)?);
        }
        Ok(actions)
    }

    fn new(
        method: &'a str,
        target: ToTarget,
        name: Option<Cow<'a, str>>,
        arguments: Option<&'a str>,
    ) -> Result<Self, Refusal> {
        match name {
            Some(name) if name.len() <= LONGEST_NAME => Ok(Self {
                method,
                target,
                name,
                arguments,
            }),
            Some(_) => Err(malformed(format!(
                "a name or URI has at most {LONGEST_NAME} bytes, so shorten it"
            ))),
            None => Err(malformed(format!(
                "`{method}` must name what it is about, in a string"
            ))),
        }
    }
}

/// Leaves out the arguments, which may be anyone's secrets.
impl fmt::Debug for Action<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Action")
            .field("method", &self.method)
            .field("target", &self.target())
            .finish_non_exhaustive()
    }
}

fn resource_or_template(uri: &str) -> Target<'_> {
    if uri.contains('{') {
        Target::Template(uri)
    } else {
        Target::Resource(uri)
    }
}

/// Returns the entries of the array `name` in a subscription's filter.
fn subscribed<'a>(filter: Option<&'a str>, name: &'static str) -> Result<Vec<&'a str>, Refusal> {
    let Some(array) = member(filter, name)? else {
        return Ok(Vec::new());
    };
    let entries: Vec<&str> = json::elements(array).take(MOST_SUBSCRIPTIONS + 1).collect();
    if !array.starts_with('[') || entries.len() > MOST_SUBSCRIPTIONS {
        return Err(malformed(format!(
            "`{name}` must list at most {MOST_SUBSCRIPTIONS} entries"
        )));
    }
    Ok(entries)
}

/// Returns the member `name` of `object`, unless it is absent or null.
///
/// A key that only resembles `name` is refused. Some backends accept a key in another case or in
/// snake case, and would act on a value that was not judged.
fn member<'a>(object: Option<&'a str>, name: &'static str) -> Result<Option<&'a str>, Refusal> {
    if object.is_some_and(|object| !object.starts_with('{')) {
        return Err(malformed(format!("`{name}` must stand in an object")));
    }
    let mut found = None;
    for (key, value) in json::members(object.unwrap_or_default()) {
        if key.decoded() == name {
            found = Some(value).filter(|value| *value != "null");
        } else if key.resembles(name) {
            return Err(malformed(format!("write the key exactly as `{name}`")));
        }
    }
    Ok(found)
}

/// Returns the string member `name` of `object`. It is empty if the member is absent, and `None` if
/// it is not a string.
fn text<'a>(object: Option<&'a str>, name: &'static str) -> Result<Option<Cow<'a, str>>, Refusal> {
    Ok(member(object, name)?.map_or(Some("".into()), json::string))
}

fn malformed(cause: impl Into<Cow<'static, str>>) -> Refusal {
    Refusal::MalformedMessage(cause.into())
}
