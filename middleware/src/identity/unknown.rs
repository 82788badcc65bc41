//! What a provider did not tell about a caller. It is not the same as telling that there is nothing.

use std::borrow::Cow;

pub type Text = Cow<'static, str>;

/// Something about a caller that a check can depend on.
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
    /// Names the claim.
    pub cause: Text,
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
