//! Supplies the values of `args`, `caller` and `tool` to the CEL interpreter. They borrow from the
//! request, and are built only when a condition reads them.

use std::collections::HashMap;

use cel::ExecutionError;
use cel::common::traits::Container;
use cel::common::types::{CelList, CelMap, CelMapKey, CelString, DYN_TYPE, Type};
use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use regex::Regex;

use super::paths::{self, text};
use super::spelling::CallerAlias;
use super::strict::{any_equals, wrong_type};
use crate::identity::Identity;
use crate::identity::actor::Actor;
use crate::identity::unknown::ClaimKind;
use crate::policy::rules::rule::{is_in_group, may_be_in_group, may_be_user};

pub(super) const CALLER_FIELDS: [&str; 11] = [
    "user", "id", "subject", "issuer", "source", "groups", "scopes", "client", "agent", "plane",
    "actor",
];

/// This and the next three are the variable names that the compiler substitutes for a
/// [`Comparison`]. CEL source cannot contain `@`, so they clash with nothing.
pub(super) const USER: &str = "@user";
pub(super) const ID: &str = "@id";
pub(super) const GROUPS: &str = "@groups";
pub(super) const SCOPES: &str = "@scopes";

/// A regular expression of a condition, compiled once, and its name.
#[derive(Debug)]
pub(super) struct Pattern(pub String, pub Regex);

pub(super) struct Variables<'a> {
    pub caller: &'a Identity,
    /// Names to use in place of the caller's own.
    pub spelling: Option<&'a CallerAlias>,
    pub tool: CelString<'a>,
    pub args: Option<CelMap<'a>>,
    pub patterns: &'a [Pattern],
    pub facts: &'a [ClaimKind],
}

impl VariableResolver for Variables<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        Some(match name {
            "args" => CowVal::Borrowed(self.args.as_ref()?),
            "tool" => CowVal::Borrowed(&self.tool),
            // `has(caller.groups)` goes by way of the whole, and must not take unknown for empty.
            "caller" if self.facts.iter().any(|fact| is_unknown(self.caller, *fact)) => {
                return None;
            }
            "caller" => CowVal::owned(whole(self.caller, self.spelling)),
            USER => CowVal::owned(Comparison::User(self.caller)),
            ID => CowVal::owned(Comparison::Id(self.caller)),
            GROUPS => CowVal::owned(Comparison::Groups(self.caller)),
            SCOPES => CowVal::owned(Comparison::Scopes(self.caller)),
            // The interpreter asks for a dotted name before it asks for its parts.
            _ => match name.strip_prefix("caller.") {
                Some(name) => CowVal::Owned(field(self.caller, self.spelling, name)?),
                None => CowVal::owned(Comparison::Matches(
                    &self.patterns.iter().find(|each| each.0 == name)?.1,
                )),
            },
        })
    }
}

/// Returns the fact that a `field` of `caller` depends on, if that fact can be unknown.
pub(super) fn fact_of(field: &str) -> Option<ClaimKind> {
    match field {
        "user" | "id" | "agent" => Some(ClaimKind::Login),
        "subject" => Some(ClaimKind::Subject),
        "groups" => Some(ClaimKind::Groups),
        "scopes" => Some(ClaimKind::Scopes),
        "client" => Some(ClaimKind::Client),
        _ => None,
    }
}

fn is_unknown(caller: &Identity, fact: ClaimKind) -> bool {
    caller.principal().unknown(fact).is_some()
}

/// Returns the field `name` of `caller`. An unknown fact has no value, so that reading it fails.
fn field<'a>(
    caller: &'a Identity,
    spelling: Option<&'a CallerAlias>,
    name: &str,
) -> Option<Box<dyn Val + 'a>> {
    if fact_of(name).is_some_and(|fact| is_unknown(caller, fact)) {
        return None;
    }
    let text = |text: &'a str| Box::new(CelString::from(text)) as Box<dyn Val + 'a>;
    let list = |items: &'a [String]| {
        Box::new(CelList::from(
            items.iter().map(|item| text(item)).collect::<Vec<_>>(),
        )) as Box<dyn Val + 'a>
    };
    Some(match name {
        "user" => text(spelling.map_or(caller.name(), |names| &names.user)),
        "id" => text(spelling.map_or(caller.user_id(), |names| &names.id)),
        "subject" => text(caller.subject()),
        "issuer" => text(caller.issuer()),
        "source" => text(caller.source_name()),
        "groups" => list(spelling.map_or(caller.groups(), |names| &names.groups)),
        "scopes" => list(caller.scopes()),
        "client" => text(caller.client().unwrap_or_default()),
        "agent" => text(caller.node_id().unwrap_or_default()),
        "plane" => text(caller.plane().unwrap_or_default()),
        "actor" => text(caller.actor().map_or("", Actor::name)),
        _ => return None,
    })
}

/// Returns `caller` as a map. Empty fields are left out, so that `has(caller.client)` is
/// meaningful.
fn whole<'a>(caller: &'a Identity, spelling: Option<&'a CallerAlias>) -> CelMap<'a> {
    let fields = CALLER_FIELDS
        .into_iter()
        .filter_map(|name| Some((CelMapKey::from(name), field(caller, spelling, name)?)));
    let is_set = |value: &dyn Val| value.as_zeroer().is_none_or(|value| !value.is_zero_value());
    fields
        .filter(|(_, value)| is_set(value.as_ref()))
        .collect::<HashMap<_, _>>()
        .into()
}

/// The right side of an `in` that the compiler wrote, for a comparison that plain values would get
/// wrong or make slow.
///
/// It fails where the answer is not certain. A condition may negate it, so neither true nor false
/// would be safe.
#[derive(Clone, Copy, Debug)]
enum Comparison<'a> {
    /// Matches a list that holds the caller's name, compared as their provider compares names.
    User(&'a Identity),
    /// Matches a list that holds exactly the user id that the backend gets.
    Id(&'a Identity),
    /// Contains the caller's groups.
    Groups(&'a Identity),
    /// Contains the token's scopes, and those that they imply.
    Scopes(&'a Identity),
    /// Contains the strings that the regular expression matches.
    Matches(&'a Regex),
}

impl Val for Comparison<'_> {
    fn get_type(&self) -> &Type {
        &DYN_TYPE
    }

    fn cel_type() -> &'static Type {
        &DYN_TYPE
    }

    fn as_container(&self) -> Option<&dyn Container> {
        Some(self)
    }

    fn equals(&self, other: &dyn Val) -> bool {
        match (self, text(other)) {
            (Self::User(caller), Some(name)) => caller.is_named(name),
            (Self::Id(caller), Some(id)) => caller.user_id() == id,
            _ => false,
        }
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v>
    where
        Self: 'v,
    {
        Box::new(*self)
    }
}

impl Container for Comparison<'_> {
    fn contains(&self, value: &dyn Val) -> Result<bool, ExecutionError> {
        let names_any = |fits: &dyn Fn(&str) -> bool| {
            let Some(mut items) = value.as_iterable().map(|items| items.iter()) else {
                return false;
            };
            while let Some(item) = items.next() {
                if text(item).is_some_and(fits) {
                    return true;
                }
            }
            false
        };
        let text = || text(value).ok_or_else(wrong_type);
        let cannot_tell = || Err(ExecutionError::undeclared_reference("caller"));
        match *self {
            Self::User(caller) | Self::Id(caller) => match any_equals(self, value)? {
                false if names_any(&|name| may_be_user(caller, name)) => cannot_tell(),
                found => Ok(found),
            },
            Self::Groups(caller) => match is_in_group(caller, text()?) {
                false if may_be_in_group(caller, text()?) => cannot_tell(),
                found => Ok(found),
            },
            Self::Scopes(caller) => match caller.has_scope(text()?) {
                false if !caller.scopes_known() => cannot_tell(),
                found => Ok(found),
            },
            Self::Matches(regex) => paths::matches(text()?, regex),
        }
    }
}
