//! One rule: what it is about, whom it is for, and its condition.

use std::borrow::Cow;
use std::sync::Arc;

use super::condition::{Arguments, Condition, Failure};
use super::glob::{MatchInput, NameGlob};
use super::uri::UriGlob;
use crate::base::error::ConfigError;
use crate::base::scopes;
use crate::identity::Identity;
use crate::identity::admission::may_have_prefix;
use crate::identity::unknown::{ClaimKind, Unknown};
use crate::mcp::method::{self, TargetKind, is_free};
use crate::policy::action::Target;

/// One of the [`Rules`](crate::Rules).
///
/// It is about whatever its `tools`, `prompts`, `resources` or `methods` match, or about everything if it
/// has none of them. It applies when all the other parts that it was given hold.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rule {
    pub(super) allows: bool,
    pub(super) name: Option<Arc<str>>,
    tools: Vec<NameGlob>,
    prompts: Vec<NameGlob>,
    resources: Vec<UriGlob>,
    methods: Vec<NameGlob>,
    users: Vec<String>,
    groups: Vec<String>,
    sources: Vec<String>,
    pub(super) scopes: Vec<String>,
    condition: Option<Arc<Condition>>,
}

impl Rule {
    /// Allows everything to everyone, until it is narrowed.
    pub fn allow() -> Self {
        Self {
            allows: true,
            name: None,
            tools: Vec::new(),
            prompts: Vec::new(),
            resources: Vec::new(),
            methods: Vec::new(),
            users: Vec::new(),
            groups: Vec::new(),
            sources: Vec::new(),
            scopes: Vec::new(),
            condition: None,
        }
    }

    /// Denies everything to everyone, until it is narrowed. Its globs ignore case, as some backends do,
    /// and so do its users and groups. It also applies to a caller of whom that cannot be told.
    pub fn deny() -> Self {
        Self {
            allows: false,
            ..Self::allow()
        }
    }

    /// What the audit trail calls it.
    pub fn named(self, name: &str) -> Self {
        Self {
            name: Some(name.into()),
            ..self
        }
    }

    /// Is about these tools. In a glob, `*` stands for any text and `?` for one character.
    pub fn tools(
        self,
        globs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            tools: self.globs(&entries("tools", globs)?),
            ..self
        })
    }

    /// Is about these prompts, and their completions.
    pub fn prompts(
        self,
        globs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            prompts: self.globs(&entries("prompts", globs)?),
            ..self
        })
    }

    /// Is about these resources, and their subscriptions and completions. Only `*` is special in a URI.
    pub fn resources(
        self,
        globs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            resources: entries("resources", globs)?
                .iter()
                .map(|glob| UriGlob::new(glob))
                .collect(),
            ..self
        })
    }

    /// Is about these methods. Allowing a method never allows a tool, prompt or resource that it names;
    /// denying one denies them all.
    pub fn methods(
        self,
        globs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let globs = entries("methods", globs)?;
        let refuse = |message: String| Err(ConfigError::new("methods", message));
        for method in &globs {
            let names = method::names(method);
            if self.allows
                && matches!(
                    names,
                    TargetKind::Tool
                        | TargetKind::Prompt
                        | TargetKind::Resource
                        | TargetKind::Reference
                )
            {
                let fix =
                    r#"allow that with `tools`, `prompts` or `resources`, such as tools = ["*"]"#;
                return refuse(format!("{method:?} is allowed by what it names: {fix}"));
            }
            if !self.allows && is_free(method) {
                return refuse(format!(
                    "rules never block {method:?}, which clients need: take it out"
                ));
            }
        }
        Ok(Self {
            methods: self.globs(&globs),
            ..self
        })
    }

    /// Is for any of these users, by [`Identity::name`].
    pub fn users(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let bare = |name: String| name.strip_prefix('@').map(str::to_owned).unwrap_or(name);
        Ok(Self {
            users: exact("users", names)?.into_iter().map(bare).collect(),
            ..self
        })
    }

    /// Is for members of any of these groups.
    pub fn groups(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            groups: exact("groups", names)?,
            ..self
        })
    }

    /// Is for callers from any of these sources, by [`Identity::source_name`].
    pub fn sources(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            sources: exact("sources", names)?,
            ..self
        })
    }

    /// Is for tokens that hold all of these scopes, or others that imply them.
    pub fn scopes(
        self,
        scopes: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let scopes = entries("scopes", scopes)?;
        scopes::check("scopes", &scopes)?;
        Ok(Self { scopes, ..self })
    }

    /// Applies only if this CEL expression over `args`, `caller` and `tool` is true. One that fails for a
    /// call never admits it: an allow rule then does not apply, and a deny rule does.
    pub fn when(self, condition: &str) -> Result<Self, ConfigError> {
        let condition =
            Condition::compile(condition).map_err(|cause| ConfigError::new("when", cause))?;
        Ok(Self {
            condition: Some(Arc::new(condition)),
            ..self
        })
    }

    pub(super) fn covers(&self, subject: &MatchInput<'_>) -> bool {
        let any = |globs: &[NameGlob], name: &str| globs.iter().any(|glob| glob.matches(name));
        let by_target = match subject.target {
            Target::Tool(name) => any(&self.tools, name),
            Target::Prompt(name) => any(&self.prompts, name),
            Target::Method(name) => any(&self.methods, name),
            Target::Resource(_) | Target::Template(_) => self
                .resources
                .iter()
                .any(|glob| subject.is_within(glob, self.allows)),
        };
        let is_about_all = [&self.tools, &self.prompts, &self.methods]
            .iter()
            .all(|globs| globs.is_empty())
            && self.resources.is_empty();
        by_target || is_about_all || (!self.allows && any(&self.methods, subject.method))
    }

    pub(super) fn is_for(&self, caller: &Identity) -> bool {
        let any = |names: &[String], fits: &dyn Fn(&str) -> bool| {
            names.is_empty() || names.iter().any(|name| fits(name))
        };
        // A denial holds for whoever it could be meant for.
        let is_user =
            |name: &str| caller.is_named(name) || (!self.allows && may_be_user(caller, name));
        let is_member = |name: &str| {
            is_in_group(caller, name) || (!self.allows && may_be_in_group(caller, name))
        };
        any(&self.users, &is_user)
            && any(&self.groups, &is_member)
            && any(&self.sources, &|name| caller.source_name() == name)
    }

    pub(super) fn missing_scopes(&self, caller: &Identity) -> usize {
        if !self.allows && !caller.scopes_known() {
            return 0;
        }
        self.scopes
            .iter()
            .filter(|scope| !caller.has_scope(scope))
            .count()
    }

    /// Something that the rule asks about `caller`, and that is not known.
    pub(super) fn unknown<'a>(&self, caller: &'a Identity) -> Option<&'a Unknown> {
        let lists = [
            (ClaimKind::Login, &self.users),
            (ClaimKind::Groups, &self.groups),
            (ClaimKind::Scopes, &self.scopes),
        ];
        let listed = lists
            .into_iter()
            .filter(|(_, list)| !list.is_empty())
            .map(|(fact, _)| fact);
        let read = self
            .condition
            .iter()
            .flat_map(|condition| condition.facts.iter().copied());
        listed
            .chain(read)
            .find_map(|fact| caller.principal().unknown(fact))
    }

    /// Whether it is about `subject` and for `caller` with their scopes, or else the one of `missing` that this
    /// depends on.
    pub(super) fn applies<'a>(
        &self,
        caller: &Identity,
        subject: &MatchInput<'_>,
        arguments: &Arguments<'_>,
        missing: &[&'a str],
    ) -> Result<bool, &'a str> {
        let mut known = Cow::Borrowed(self);
        let mut open = None;
        for &name in missing {
            match name {
                "uri"
                    if !self.resources.is_empty()
                        && matches!(subject.target, Target::Resource(_)) =>
                {
                    known.to_mut().resources = vec![UriGlob::new(subject.target.name())];
                }
                "caller.groups" if !self.groups.is_empty() => known.to_mut().groups.clear(),
                "caller.scopes" if !self.scopes.is_empty() => known.to_mut().scopes.clear(),
                _ if !self
                    .condition
                    .as_ref()
                    .is_some_and(|condition| condition.may_read(name)) =>
                {
                    continue;
                }
                _ => {}
            }
            if self
                .condition
                .as_ref()
                .is_some_and(|condition| condition.may_read(name))
            {
                known.to_mut().condition = None;
            }
            open = open.or(Some(name));
        }
        let may_apply = known.covers(subject)
            && known.is_for(caller)
            && known.missing_scopes(caller) == 0
            && known
                .holds(caller, subject.target, arguments)
                .unwrap_or(!self.allows);
        open.filter(|_| may_apply).map_or(Ok(may_apply), Err)
    }

    pub(super) fn names_prompts(&self) -> bool {
        !self.prompts.is_empty()
    }

    pub(super) fn reads_arguments(&self) -> bool {
        self.condition
            .as_ref()
            .is_some_and(|condition| condition.reads_arguments())
    }

    pub(super) fn mentions(&self) -> impl Iterator<Item = &String> {
        self.condition
            .iter()
            .flat_map(|condition| condition.mentions())
    }

    pub(super) fn holds(
        &self,
        caller: &Identity,
        target: Target<'_>,
        arguments: &Arguments<'_>,
    ) -> Result<bool, Failure> {
        let tool = if let Target::Tool(name) = target {
            name
        } else {
            ""
        };
        let holds = if self.allows {
            Condition::holds
        } else {
            Condition::may_hold
        };
        self.condition.as_ref().map_or(Ok(true), |condition| {
            holds(condition, caller, tool, arguments)
        })
    }

    fn globs(&self, globs: &[String]) -> Vec<NameGlob> {
        globs
            .iter()
            .map(|glob| NameGlob::new(glob, !self.allows))
            .collect()
    }
}

pub(super) fn is_in_group(caller: &Identity, name: &str) -> bool {
    caller
        .groups()
        .iter()
        .any(|group| caller.principal().same_name(group, name))
}

pub(super) fn may_be_in_group(caller: &Identity, name: &str) -> bool {
    !caller.groups_known()
        || caller
            .groups()
            .iter()
            .any(|group| unicase::eq(group.as_str(), name))
}

pub(super) fn may_be_user(caller: &Identity, name: &str) -> bool {
    let principal = caller.principal();
    let prefix = || {
        caller
            .name()
            .strip_suffix(principal.login())
            .unwrap_or_default()
    };
    caller.may_be_named(name)
        || (principal.unknown(ClaimKind::Login).is_some() && may_have_prefix(name, prefix()))
}

/// An empty list could mean nothing or no restriction, and a wrong guess would open or close everything.
fn entries(
    setting: &'static str,
    entries: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<String>, ConfigError> {
    let entries: Vec<String> = entries
        .into_iter()
        .map(|entry| entry.as_ref().trim().to_owned())
        .collect();
    if entries.is_empty() || entries.iter().any(String::is_empty) {
        let message =
            format!("`{setting}` is empty or has an empty entry: fill it in, or leave it out");
        return Err(ConfigError::new(setting, message));
    }
    Ok(entries)
}

fn exact(
    setting: &'static str,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<String>, ConfigError> {
    let names = entries(setting, names)?;
    if let Some(name) = names.iter().find(|name| name.contains('*')) {
        let fix = "leave the key out to mean everyone, or match a pattern in `when`";
        return Err(ConfigError::new(
            setting,
            format!("`{setting}` takes no glob such as {name:?}: {fix}"),
        ));
    }
    Ok(names)
}
