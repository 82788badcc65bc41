//! Records which facts about a caller the provider left out.
//!
//! An unknown fact is not an empty one: a deny rule on a group applies to a caller whose groups are
//! unknown.

use std::borrow::Cow;

/// A message that is usually a constant.
pub type Text = Cow<'static, str>;

/// A fact about a caller that a check can depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimKind {
    /// The name that the caller's other tokens give them.
    Login,
    Subject,
    Groups,
    Scopes,
    Client,
}

/// Why a [`ClaimKind`] is missing or incomplete.
#[derive(Clone, Debug)]
pub struct Unknown {
    pub fact: ClaimKind,
    /// The reason, for the operator's log. It names the claim.
    pub cause: Text,
    /// What the operator can do about it.
    pub fix: Text,
}

impl Unknown {
    pub fn new(fact: ClaimKind, cause: impl Into<Text>, fix: impl Into<Text>) -> Self {
        Self {
            fact,
            cause: cause.into(),
            fix: fix.into(),
        }
    }
}
