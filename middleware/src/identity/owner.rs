//! Defines [`SeatOwner`]: the person with whom a seat ends.

use serde::{Deserialize, Serialize};

use super::Identity;

/// The person who answers for a seat. The seat is refused while they are blocked or denied, or
/// while their provider refuses them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[non_exhaustive]
pub struct SeatOwner {
    /// The owner's name, as [`Identity::name`] gives it.
    pub user: String,
    /// The issuer and subject of each of their accounts, which a rename does not change. It is empty
    /// if the owner had never called when the seat was minted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accounts: Vec<(String, String)>,
}

impl SeatOwner {
    /// Names an owner, with those of their `accounts` that are known.
    pub fn new(user: impl Into<String>, accounts: Vec<(String, String)>) -> Self {
        Self {
            user: user.into(),
            accounts,
        }
    }

    /// Returns whether `caller` is the owner: by account, or by name if no account is known. Use it
    /// to allow something.
    pub fn is(&self, caller: &Identity) -> bool {
        if self.accounts.is_empty() {
            return caller.name() == self.user;
        }
        self.accounts
            .iter()
            .any(|(issuer, subject)| issuer == caller.issuer() && subject == caller.subject())
    }

    /// Returns whether `caller` has one of the owner's accounts, or their name in any case. Use it
    /// to refuse something.
    pub fn may_be(&self, caller: &Identity) -> bool {
        self.is(caller) || caller.may_be_named(&self.user)
    }
}
