//! Defines [`Rule`]: the targets that it covers, the callers that it is for, and its condition.

use std::borrow::Cow;
use std::sync::Arc;

use super::condition::{Arguments, Condition, Failure};
use super::glob::{MatchInput, NameGlob};
use super::uri::UriGlob;
use crate::base::error::ConfigError;
use crate::base::scopes;
use crate::identity::Identity;
use crate::identity::admission::may_have_prefix;
use crate::identity::deny_list::DenyList;
use crate::identity::name_list::NameList;
use crate::identity::unknown::{ClaimKind, Unknown};
use crate::mcp::method::{self, TargetKind, is_free};
use crate::policy::action::Target;
use crate::policy::approvers::Approvers;

/// One allow, deny or approve rule of [`Rules`](crate::Rules).
///
/// A rule covers whatever its `tools`, `prompts`, `resources` or `methods` match, or everything if
/// it has none of them. It applies to a call that it covers when all its other parts hold.
#[derive(Clone, Debug)]
#[must_use]
pub struct Rule {
    pub(super) allows: bool,
    /// Makes a rule that does not allow an approve rule.
    pub(super) approvers: Option<Approvers>,
    pub(super) only_reports: bool,
    pub(super) name: Option<Arc<str>>,
    tools: Vec<NameGlob>,
    prompts: Vec<NameGlob>,
    resources: Vec<UriGlob>,
    methods: Vec<NameGlob>,
    users: NameList,
    /// The same users, as a rule that does not allow matches them.
    denied_users: Arc<DenyList>,
    groups: Vec<String>,
    sources: Vec<String>,
    pub(super) scopes: Vec<String>,
    condition: Option<Arc<Condition>>,
}

impl Rule {
    /// Creates a rule that allows everything to everyone, until other methods narrow it.
    pub fn allow() -> Self {
        Self {
            allows: true,
            approvers: None,
            only_reports: false,
            name: None,
            tools: Vec::new(),
            prompts: Vec::new(),
            resources: Vec::new(),
            methods: Vec::new(),
            users: NameList::default(),
            denied_users: Arc::default(),
            groups: Vec::new(),
            sources: Vec::new(),
            scopes: Vec::new(),
            condition: None,
        }
    }

    /// Creates a rule that denies everything to everyone, until other methods narrow it.
    ///
    /// Its globs, users and groups ignore case, as some backends do. It also applies to a caller
    /// whose user, groups or scopes it asks about and are unknown.
    pub fn deny() -> Self {
        Self {
            allows: false,
            ..Self::allow()
        }
    }

    /// Creates a rule that holds every tool call for `approvers`, until other methods narrow it.
    ///
    /// It allows nothing by itself, and a deny rule wins over it. It matches as a
    /// [deny rule](Self::deny) does. If several apply to a call, each must be satisfied.
    pub fn approve(approvers: Approvers) -> Self {
        Self {
            approvers: Some(approvers),
            ..Self::deny()
        }
    }

    /// Makes a deny or approve rule only record what it would do, while the other rules hold.
    ///
    /// # Errors
    ///
    /// Fails for an allow rule.
    pub fn only_report(self) -> Result<Self, ConfigError> {
        if self.allows {
            let message = "only a deny or approve rule can report: take `mode` out, or try the \
                           rule with `seatgate check --replay`";
            return Err(ConfigError::new("mode", message));
        }
        Ok(Self {
            only_reports: true,
            ..self
        })
    }

    /// Sets the rule's name in the audit trail.
    pub fn named(self, name: &str) -> Self {
        Self {
            name: Some(name.into()),
            ..self
        }
    }

    /// Makes the rule cover the tools that match `globs`. In a glob, `*` stands for any text and
    /// `?` for one character.
    ///
    /// # Errors
    ///
    /// Fails if the list is empty or has an empty entry.
    pub fn tools(
        self,
        globs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            tools: self.globs(&entries("tools", globs)?),
            ..self
        })
    }

    /// Makes the rule cover the prompts that match `globs`, and their completions.
    ///
    /// # Errors
    ///
    /// Fails if the list is empty or has an empty entry.
    pub fn prompts(
        self,
        globs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        self.refuse_if_approving("prompts")?;
        Ok(Self {
            prompts: self.globs(&entries("prompts", globs)?),
            ..self
        })
    }

    /// Makes the rule cover the resources that match `globs`, and their subscriptions and
    /// completions. Only `*` is special in a URI.
    ///
    /// # Errors
    ///
    /// Fails if the list is empty or has an empty entry.
    pub fn resources(
        self,
        globs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        self.refuse_if_approving("resources")?;
        Ok(Self {
            resources: entries("resources", globs)?
                .iter()
                .map(|glob| UriGlob::new(glob))
                .collect(),
            ..self
        })
    }

    /// Makes the rule cover the methods that match `globs`. Allowing a method never allows a tool,
    /// prompt or resource that it names. Denying a method denies them all.
    ///
    /// # Errors
    ///
    /// Fails if the list is empty or has an empty entry. It also fails if an allow rule names a
    /// method such as `tools/call`, which is allowed by its target, or if a deny rule names a
    /// method that clients always need.
    pub fn methods(
        self,
        globs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        self.refuse_if_approving("methods")?;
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

    /// Limits the rule to these users, matched by [`Identity::name`].
    ///
    /// # Errors
    ///
    /// Fails if the list is empty, or has an entry that is empty or contains `*`.
    pub fn users(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let bare = |name: String| name.strip_prefix('@').map(str::to_owned).unwrap_or(name);
        let mut users = NameList::default();
        users.extend(exact("users", names)?.into_iter().map(bare));
        Ok(Self {
            denied_users: Arc::new(DenyList::new(users.as_slice())),
            users,
            ..self
        })
    }

    /// Limits the rule to members of any of these groups.
    ///
    /// # Errors
    ///
    /// Fails if the list is empty, or has an entry that is empty or contains `*`.
    pub fn groups(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            groups: exact("groups", names)?,
            ..self
        })
    }

    /// Limits the rule to callers from any of these sources, matched by [`Identity::source_name`].
    ///
    /// # Errors
    ///
    /// Fails if the list is empty, or has an entry that is empty or contains `*`.
    pub fn sources(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            sources: exact("sources", names)?,
            ..self
        })
    }

    /// Limits the rule to tokens that hold all of these scopes, or others that imply them.
    ///
    /// # Errors
    ///
    /// Fails if the list is empty, or has an entry that is not a valid OAuth scope.
    pub fn scopes(
        self,
        scopes: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let scopes = entries("scopes", scopes)?;
        scopes::check("scopes", &scopes)?;
        Ok(Self { scopes, ..self })
    }

    /// Limits the rule to calls for which this CEL expression over `args`, `caller` and `tool` is
    /// true. If the expression fails to evaluate, an allow rule does not apply and a deny rule
    /// does.
    ///
    /// # Errors
    ///
    /// Fails if the expression does not compile. The error gives the line and column.
    pub fn when(self, condition: &str) -> Result<Self, ConfigError> {
        let condition =
            Condition::compile(condition).map_err(|cause| ConfigError::new("when", cause))?;
        Ok(Self {
            condition: Some(Arc::new(condition)),
            ..self
        })
    }

    /// Returns whether the rule's globs match the target or, for a deny rule, the method.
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

    /// Returns whether the rule's users, groups and sources match `caller`. Scopes are checked
    /// separately.
    pub(super) fn is_for(&self, caller: &Identity) -> bool {
        let any = |names: &[String], fits: &dyn Fn(&str) -> bool| {
            names.is_empty() || names.iter().any(|name| fits(name))
        };
        // A denial holds for whoever it could be meant for.
        let is_user = self.users.is_empty()
            || self.users.has(caller.name(), caller.principal())
            || (!self.allows && self.may_have_user(caller));
        let is_member = |name: &str| {
            is_in_group(caller, name) || (!self.allows && may_be_in_group(caller, name))
        };
        is_user
            && any(&self.groups, &is_member)
            && any(&self.sources, &|name| caller.source_name() == name)
    }

    /// Returns whether `caller` [may be](may_be_user) one of the rule's users.
    fn may_have_user(&self, caller: &Identity) -> bool {
        if caller.principal().unknown(ClaimKind::Login).is_none() {
            return self.denied_users.may_name(caller);
        }
        let users = self.users.as_slice();
        users.iter().any(|name| may_be_user(caller, name))
    }

    /// Counts the rule's scopes that `caller` lacks. For a deny rule, unknown scopes count as held.
    pub(super) fn missing_scopes(&self, caller: &Identity) -> usize {
        if !self.allows && !caller.scopes_known() {
            return 0;
        }
        self.scopes
            .iter()
            .filter(|scope| !caller.has_scope(scope))
            .count()
    }

    /// Returns a fact that the rule asks about, and that the provider did not tell about `caller`.
    pub(super) fn unknown<'a>(&self, caller: &'a Identity) -> Option<&'a Unknown> {
        let lists = [
            (ClaimKind::Login, self.users.as_slice()),
            (ClaimKind::Groups, self.groups.as_slice()),
            (ClaimKind::Scopes, self.scopes.as_slice()),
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

    /// Returns whether the rule applies to a call of which the facts in `missing` are not known.
    /// If that depends on one of those facts, the error is its name.
    pub(super) fn applies<'a>(
        &self,
        caller: &Identity,
        subject: &MatchInput<'_>,
        arguments: &Arguments<'_>,
        missing: &[&'a str],
    ) -> Result<bool, &'a str> {
        // A copy of the rule without the parts that read a missing fact.
        let mut known = Cow::Borrowed(self);
        let mut depends_on = None;
        for &name in missing {
            let is_read = self
                .condition
                .as_ref()
                .is_some_and(|condition| condition.may_read(name));
            let is_resource = matches!(subject.target, Target::Resource(_));
            match name {
                "uri" if is_resource && !self.resources.is_empty() => {
                    known.to_mut().resources = vec![UriGlob::new(subject.target.name())];
                }
                "caller.groups" if !self.groups.is_empty() => known.to_mut().groups.clear(),
                "caller.scopes" if !self.scopes.is_empty() => known.to_mut().scopes.clear(),
                _ if is_read => {}
                _ => continue,
            }
            if is_read {
                known.to_mut().condition = None;
            }
            depends_on.get_or_insert(name);
        }
        let may_apply = known.covers(subject)
            && known.is_for(caller)
            && known.missing_scopes(caller) == 0
            && known
                .holds(caller, subject.target, arguments)
                .unwrap_or(!self.allows);
        match depends_on {
            Some(name) if may_apply => Err(name),
            _ => Ok(may_apply),
        }
    }

    pub(super) fn names_prompts(&self) -> bool {
        !self.prompts.is_empty()
    }

    pub(super) fn reads_arguments(&self) -> bool {
        self.condition
            .as_ref()
            .is_some_and(|condition| condition.reads_arguments())
    }

    /// Returns the top-level argument keys that the condition reads.
    pub(super) fn mentions(&self) -> impl Iterator<Item = &String> {
        self.condition
            .iter()
            .flat_map(|condition| condition.mentions())
    }

    /// Evaluates the rule's condition. A deny rule also tries the caller's earlier names and other
    /// spellings.
    pub(super) fn holds(
        &self,
        caller: &Identity,
        target: Target<'_>,
        arguments: &Arguments<'_>,
    ) -> Result<bool, Failure> {
        let Some(condition) = &self.condition else {
            return Ok(true);
        };
        let tool = match target {
            Target::Tool(name) => name,
            _ => "",
        };
        if self.allows {
            condition.holds(caller, tool, arguments)
        } else {
            condition.may_hold(caller, tool, arguments)
        }
    }

    fn refuse_if_approving(&self, setting: &'static str) -> Result<(), ConfigError> {
        if self.approvers.is_some() {
            let message = format!("only tool calls can wait for approval: take `{setting}` out");
            return Err(ConfigError::new(setting, message));
        }
        Ok(())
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

/// Returns whether `caller` could be in the group `name`: their groups are unknown, or one matches
/// in any case.
pub(super) fn may_be_in_group(caller: &Identity, name: &str) -> bool {
    !caller.groups_known()
        || caller
            .groups()
            .iter()
            .any(|group| unicase::eq(group.as_str(), name))
}

/// Returns whether `name` could be meant for `caller`, which includes any name of their source if
/// their login is unknown.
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

/// Trims the entries of a list. An empty list is an error: it could mean "nothing" or "no
/// restriction", and a wrong guess would open or close everything.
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

/// Trims the entries of a list of names, and refuses globs in it.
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
