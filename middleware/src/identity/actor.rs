//! Defines [`Actor`]: the agent that acts for a caller, and the agents that it acts for in turn.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::ser::{Serialize, SerializeMap, Serializer};
use wildmatch::WildMatch;

use crate::base::error::ConfigError;

const LONGEST_NAME: usize = 64;
const MOST_TOOLS: usize = 256;
/// A caller writes both the patterns and the names that they are tried on, so both are bounded.
const MOST_PATTERNS: usize = 32;
const LONGEST_TOOL: usize = 128;
/// More agents than a provider's chain and our own can have together.
const LONGEST_CHAIN: usize = 16;

/// An agent that acts for the user of an [`Identity`](crate::Identity). It is cheap to clone.
///
/// A sub-agent's actor has a [`parent`](Self::parent), and may use only the tools that every agent
/// of its chain may use. An actor serializes as the `act` claim of RFC 8693.
///
/// ```
/// use seatgate::Actor;
///
/// let ci = Actor::new("ci", None)?.with_tools(["get_*"]);
/// let reviewer = Actor::new("reviewer", Some(ci))?;
/// assert_eq!(reviewer.name(), "ci/reviewer");
/// assert!(!reviewer.allows_tool("delete_note"));
/// # Ok::<(), seatgate::ConfigError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Actor(Arc<Link>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Link {
    parent: Option<Actor>,
    /// The names from the first agent to this one, joined by `/`.
    name: Box<str>,
    /// `None` where the name is all that tells two actors of one user apart.
    id: Option<Box<str>>,
    tools: Option<ToolList>,
    /// The scopes to which the agent's token was narrowed, if it was.
    scopes: Option<Box<[String]>>,
}

#[derive(Clone, Debug)]
struct ToolList {
    globs: Box<[String]>,
    /// Those of the globs that have a wildcard, compiled.
    patterns: Box<[WildMatch]>,
}

impl Actor {
    /// Creates the agent `name`, which acts for `parent`, or else for the user directly.
    ///
    /// # Errors
    ///
    /// Fails unless `name` has 1 to 64 ASCII letters, digits, spaces and signs of `-_.:@`, and
    /// neither begins nor ends with a space.
    pub fn new(name: &str, parent: Option<Self>) -> Result<Self, ConfigError> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b" -_.:@".contains(&byte);
        if !(1..=LONGEST_NAME).contains(&name.len())
            || !name.bytes().all(is_plain)
            || name.trim() != name
        {
            let message = format!(
                "an agent's name has 1 to {LONGEST_NAME} ASCII letters, digits, inner spaces and \
                 signs of -_.:@"
            );
            return Err(ConfigError::new("name", message));
        }
        Ok(Self::named(name, parent))
    }

    /// Makes the actor whose [`name`](Self::name) is `chain`, as an audit line has it, to judge a
    /// call again. It has no list of tools, and its names are not checked.
    pub fn from_chain(chain: &str) -> Self {
        let mut names = chain.split('/');
        let mut actor = Self::named(names.next().unwrap_or_default(), None);
        for name in names.take(LONGEST_CHAIN) {
            actor = Self::named(name, Some(actor));
        }
        actor
    }

    /// Limits the agent to the tools that match one of `globs`. It can then use no prompt and no
    /// resource. In a glob, `*` stands for any text and `?` for one character, in a name
    /// of up to 128 bytes.
    #[must_use]
    pub fn with_tools(mut self, globs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let globs: Box<[String]> = globs.into_iter().map(Into::into).collect();
        let wild = globs.iter().filter(|glob| glob.contains(['*', '?']));
        let patterns = wild.map(|glob| WildMatch::new(glob)).collect();
        Arc::make_mut(&mut self.0).tools = Some(ToolList { globs, patterns });
        self
    }

    /// Returns the names from the first agent of the chain to this one, joined by `/`. Callers
    /// choose the names, and two tokens can have the same.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Returns the id of the agent's token, to which its sessions and tasks belong. An actor that
    /// a provider names has no token of ours, and its id is its name.
    pub fn id(&self) -> &str {
        self.0.id.as_deref().unwrap_or(self.name())
    }

    /// Returns the agent from whose token this one's was made.
    pub fn parent(&self) -> Option<&Self> {
        self.0.parent.as_ref()
    }

    /// Returns the globs of this agent's own tool list. Those of its ancestors apply too.
    pub fn tools(&self) -> Option<&[String]> {
        Some(&self.0.tools.as_ref()?.globs)
    }

    /// Returns whether this agent or an ancestor is limited to a list of tools.
    pub fn has_tool_list(&self) -> bool {
        self.chain().any(|actor| actor.0.tools.is_some())
    }

    /// Returns whether every tool list of the chain has `tool`.
    pub fn allows_tool(&self, tool: &str) -> bool {
        let mut lists = self.chain().filter_map(|actor| actor.0.tools.as_ref());
        lists.all(|list| list.has(tool))
    }

    /// Creates an agent under any `name` that has no `/`.
    pub(crate) fn named(name: &str, parent: Option<Self>) -> Self {
        let name = match &parent {
            Some(parent) => [parent.name(), "/", name].concat().into(),
            None => name.into(),
        };
        Self(Arc::new(Link {
            parent,
            name,
            id: None,
            tools: None,
            scopes: None,
        }))
    }

    /// Returns whether the agent's token was made here, and not by a provider.
    pub(crate) fn holds_own_token(&self) -> bool {
        self.0.id.is_some()
    }

    pub(crate) fn with_id(mut self, id: &str) -> Self {
        Arc::make_mut(&mut self.0).id = Some(id.into());
        self
    }

    pub(crate) fn with_scopes(mut self, scopes: &[String]) -> Self {
        Arc::make_mut(&mut self.0).scopes = Some(scopes.into());
        self
    }

    /// Returns the scopes to which this agent or its nearest ancestor was narrowed.
    pub(crate) fn scopes(&self) -> Option<&[String]> {
        self.chain().find_map(|actor| actor.0.scopes.as_deref())
    }

    /// Estimates the bytes that the chain takes, to weigh it in a cache.
    #[cfg(any(
        feature = "assertion",
        feature = "oidc",
        feature = "gitlab",
        feature = "github"
    ))]
    pub(crate) fn size(&self) -> usize {
        let size_of_link = |actor: &Self| {
            let scopes = actor.0.scopes.as_deref();
            let lists = actor.tools().into_iter().chain(scopes);
            192 + actor.name().len() + lists.map(list_size).sum::<usize>()
        };
        self.chain().map(size_of_link).sum()
    }

    /// Returns this agent's own part of the [`name`](Self::name).
    pub(crate) fn own_name(&self) -> &str {
        self.name().rsplit('/').next().unwrap_or_default()
    }

    /// Returns this agent, and then its ancestors.
    pub(crate) fn chain(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |actor| actor.parent())
    }
}

/// Estimates the bytes that an actor's list of tools or scopes takes, with its compiled patterns.
pub(crate) fn list_size(list: &[String]) -> usize {
    let size = |text: &String| {
        let pattern = usize::from(text.contains(['*', '?'])) * (64 + 4 * text.len());
        48 + text.len() + pattern
    };
    list.iter().map(size).sum()
}

/// Checks a tool list that a caller has written. The error says what is wrong with it.
pub(crate) fn check_tools(globs: &[String]) -> Result<(), &'static str> {
    if globs.len() > MOST_TOOLS {
        return Err("a list has at most 256 entries, so use a glob such as get_*");
    }
    if globs
        .iter()
        .filter(|glob| glob.contains(['*', '?']))
        .count()
        > MOST_PATTERNS
    {
        return Err("a list has at most 32 globs with a wildcard");
    }
    let is_plain = |glob: &String| {
        (1..=LONGEST_TOOL).contains(&glob.len()) && glob.bytes().all(|it| it.is_ascii_graphic())
    };
    if !globs.iter().all(is_plain) {
        return Err("a tool's name or glob has 1 to 128 ASCII characters, without spaces");
    }
    Ok(())
}

impl Serialize for Actor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut claim = serializer.serialize_map(None)?;
        claim.serialize_entry("sub", self.own_name())?;
        if let Some(parent) = self.parent() {
            claim.serialize_entry("act", parent)?;
        }
        claim.end()
    }
}

impl ToolList {
    fn has(&self, tool: &str) -> bool {
        self.globs.iter().any(|glob| glob == tool)
            || (tool.len() <= LONGEST_TOOL
                && self.patterns.iter().any(|pattern| pattern.matches(tool)))
    }
}

impl PartialEq for ToolList {
    fn eq(&self, other: &Self) -> bool {
        self.globs == other.globs
    }
}

impl Eq for ToolList {}

impl Hash for Actor {
    /// Leaves out the lists, which can be long and never differ for one id.
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name(), self.id()).hash(state);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_chain_nests_as_an_act_claim_and_keeps_every_list() {
        let ci = Actor::new("ci", None).unwrap().with_tools(["get_*", "add"]);
        let reviewer = Actor::new("reviewer", Some(ci)).unwrap();
        let reviewer = reviewer.with_tools(["*_note", "add"]);
        assert_eq!(
            json!(reviewer),
            json!({"sub": "reviewer", "act": {"sub": "ci"}})
        );
        for (tool, is_allowed) in [
            ("get_note", true),
            ("add", true),
            ("ADD", false),
            ("get_mail", false),
            ("delete_note", false),
        ] {
            assert_eq!(reviewer.allows_tool(tool), is_allowed, "{tool}");
        }
    }

    #[test]
    fn the_work_of_matching_is_bounded() {
        let patterns = vec!["*a".to_owned(); MOST_PATTERNS + 1];
        assert!(check_tools(&patterns).is_err());
        assert!(check_tools(&patterns[1..]).is_ok());
        let actor = Actor::new("ci", None).unwrap().with_tools(["*"]);
        assert!(actor.allows_tool(&"a".repeat(LONGEST_TOOL)));
        assert!(!actor.allows_tool(&"a".repeat(LONGEST_TOOL + 1)));
    }

    #[test]
    fn a_name_cannot_pass_for_a_chain_or_hide_anything() {
        for name in [
            "",
            "a/b",
            " a",
            "a\n",
            "a%2Fb",
            "\u{202e}a",
            &"a".repeat(65),
        ] {
            assert!(Actor::new(name, None).is_err(), "{name:?}");
        }
    }
}
