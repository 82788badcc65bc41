//! A seat's expiry, groups and owner.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::SeatError;
use crate::base::clock;
use crate::identity::owner::SeatOwner;
use crate::identity::principal::Principal;

const LONGEST_TTL: Duration = Duration::from_secs(10 * 366 * 24 * 60 * 60);
const MOST_GROUPS: usize = 64;
const LONGEST_TEXT: usize = 256;

/// The expiry, groups and owner of a seat. They are set at the mint, and a rotation keeps them.
///
/// ```
/// use std::time::Duration;
///
/// use seatgate::seat::{SeatChange, SeatTerms};
///
/// let terms = SeatTerms::default().ttl(Duration::from_secs(3600))?.group("ci");
/// let change = SeatChange::MintWith(vec!["nightly".into()], terms);
/// # Ok::<(), seatgate::seat::SeatError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
// A term that a later release adds must not be ignored.
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SeatTerms {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    expires_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    groups: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<SeatOwner>,
}

impl SeatTerms {
    /// Has the seat expire `ttl` from now.
    ///
    /// # Errors
    ///
    /// Fails unless `ttl` is between one second and ten years.
    pub fn ttl(mut self, ttl: Duration) -> Result<Self, SeatError> {
        if !(Duration::from_secs(1)..=LONGEST_TTL).contains(&ttl) {
            let message = "a seat's ttl is between 1s and ten years: leave it out for no expiry";
            return Err(SeatError::BadTerms(message.into()));
        }
        let end = Timestamp::try_from(clock::now() + ttl).unwrap_or_default();
        self.expires_at = Some(end);
        Ok(self)
    }

    /// Puts the seat in a group, which rules can name.
    #[must_use]
    pub fn group(mut self, group: impl Into<String>) -> Self {
        let group = group.into();
        if !self.groups.contains(&group) {
            self.groups.push(group);
        }
        self
    }

    /// Has the seat end with `owner`.
    #[must_use]
    pub fn owned_by(mut self, owner: SeatOwner) -> Self {
        self.owner = Some(owner);
        self
    }

    /// Returns when the seat expires, if it does.
    pub fn expires_at(&self) -> Option<SystemTime> {
        self.expires_at
            .map(|time| time.try_into().unwrap_or(UNIX_EPOCH))
    }

    /// Returns whether the seat is past its expiry.
    pub fn is_expired(&self) -> bool {
        self.expires_at().is_some_and(|time| time <= clock::now())
    }

    /// Returns the seat's groups.
    pub fn groups(&self) -> &[String] {
        &self.groups
    }

    /// Returns the seat's owner, if it has one.
    pub fn owner(&self) -> Option<&SeatOwner> {
        self.owner.as_ref()
    }

    /// Returns whether the seat has no expiry, groups or owner.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Checks that the groups and the owner are names that a rule or a block could match.
    pub(super) fn check(&self) -> Result<(), SeatError> {
        if self.groups.len() > MOST_GROUPS {
            let message = format!("a seat is in at most {MOST_GROUPS} groups: name fewer");
            return Err(SeatError::BadTerms(message));
        }
        for group in &self.groups {
            if !is_name(group) || group.contains(',') {
                return Err(SeatError::BadTerms(format!(
                    "a group has 1 to {LONGEST_TEXT} bytes, with no comma or control character and no space at \
                     either end: give each group by itself"
                )));
            }
        }
        if self.owner().is_some_and(|owner| !is_name(&owner.user)) {
            let message = "that cannot be an owner: give a user id, as `user list` shows it";
            return Err(SeatError::BadTerms(message.into()));
        }
        Ok(())
    }

    /// Whether a command that was run again could have asked for `other`, while these terms still hold.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.groups == other.groups
            && self.owner == other.owner
            && self.expires_at.is_some() == other.expires_at.is_some()
            && self.expires_at <= other.expires_at
            && !self.is_expired()
    }

    /// Gives `seat` these terms.
    pub(super) fn apply_to(&self, mut seat: Principal) -> Principal {
        if let Some(time) = self.expires_at() {
            seat = seat.with_expiry(time);
        }
        if let Some(owner) = &self.owner {
            seat = seat.with_owner(owner.clone());
        }
        seat.with_groups(self.groups.clone())
    }
}

fn is_name(text: &str) -> bool {
    (1..=LONGEST_TEXT).contains(&text.len())
        && text.trim() == text
        && !text.contains(char::is_control)
}
