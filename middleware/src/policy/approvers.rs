//! Defines [`Approvers`]: who may decide about a call that waits for a person.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::error::ConfigError;
use crate::identity::Identity;

/// The people of whom one must allow a call before it runs.
///
/// Stored approvals contain this type, so its JSON form must not change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Approvers(pub(crate) Who);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Who {
    OwnPerson,
    Named {
        users: Vec<String>,
        groups: Vec<String>,
    },
}

impl Approvers {
    /// Names the person for whom the call is made: the caller, or a seat's owner. A seat without an
    /// owner is denied.
    pub fn own_person() -> Self {
        Self(Who::OwnPerson)
    }

    /// Names `users` and the members of `groups`. The caller and a seat's owner never count as one
    /// of them.
    ///
    /// # Errors
    ///
    /// Fails if both lists are empty, or if an entry is empty or contains `*`.
    pub fn named(
        users: impl IntoIterator<Item = impl AsRef<str>>,
        groups: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let users = exact_names(users, "@")?;
        let groups = exact_names(groups, "")?;
        if users.is_empty() && groups.is_empty() {
            let message = r#"`approvers` names nobody: give it users or groups, or write "self""#;
            return Err(ConfigError::new("approvers", message));
        }
        Ok(Self(Who::Named { users, groups }))
    }

    /// Returns whether there is nobody who could approve a call of `caller`.
    pub(crate) fn are_absent_for(&self, caller: &Identity) -> bool {
        let is_no_person = caller.is_anonymous() || caller.plane().is_some();
        self.0 == Who::OwnPerson && is_no_person && caller.owner().is_none()
    }
}

/// Describes the approvers in words, such as `ada or a member of leads`.
impl fmt::Display for Approvers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Who::Named { users, groups } = &self.0 else {
            return f.write_str("the person for whom it is made");
        };
        let mut choices = users.clone();
        if !groups.is_empty() {
            choices.push(format!("a member of {}", groups.join(" or ")));
        }
        f.write_str(&choices.join(" or "))
    }
}

/// Trims and sorts `names`, and removes `prefix` from each.
fn exact_names(
    names: impl IntoIterator<Item = impl AsRef<str>>,
    prefix: &str,
) -> Result<Vec<String>, ConfigError> {
    let mut exact = Vec::new();
    for name in names {
        let name = name.as_ref().trim();
        let name = name.strip_prefix(prefix).unwrap_or(name);
        if name.is_empty() || name.contains('*') {
            let message = format!(
                "`approvers` takes whole names, and {name:?} is none: name a user or a group"
            );
            return Err(ConfigError::new("approvers", message));
        }
        exact.push(name.to_owned());
    }
    exact.sort();
    exact.dedup();
    Ok(exact)
}
