//! The changes that an operator can make to a registry, and what they return.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::document::Document;
use super::lifecycle::check_name;
use super::plane::Plane;
use super::{Minted, SeatError, SeatTerms};
use crate::identity::admission::bare_name;

const LONGEST_OVERLAP: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// One change for [`Registry::apply`](super::Registry::apply). A leading `@` is dropped from every name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum SeatChange {
    /// Gives each of these seats its token of the current generation, or none of them if any has had one.
    Mint(Vec<String>),
    /// Does the same for seats that expire, are in groups or have an owner.
    MintWith(Vec<String>, SeatTerms),
    /// Opens the next generation, with a new token for every seat that is not revoked.
    RotateAll,
    /// Gives one seat a new token.
    Rotate {
        /// The seat's name.
        name: String,
        /// How long the seat's old token still works, at most 30 days.
        overlap: Duration,
    },
    /// Gives one seat a new token even if it is revoked, which it then no longer is.
    Reinstate(String),
    /// Withdraws the tokens of these seats. An unknown name does not stop the others from being revoked.
    Revoke(Vec<String>),
}

/// What a [`SeatChange`] did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SeatOutcome {
    /// The new tokens, in the order in which they were asked for.
    pub minted: Vec<Minted>,
    /// The seats that were to be revoked and now are, including any that were revoked already.
    pub revoked: Vec<String>,
    /// The names that were to be revoked, but that no seat has.
    pub unknown: Vec<String>,
    /// The registry's generation after the change.
    pub generation: u64,
    /// The registry's revision after the change.
    pub revision: u64,
}

impl SeatChange {
    /// Drops leading `@`s and repeated names, and checks what can be checked without the registry.
    pub(super) fn normalize(self) -> Result<Self, SeatError> {
        Ok(match self {
            Self::Mint(names) => Self::Mint(new_names(&names)?),
            Self::MintWith(names, terms) => {
                terms.check()?;
                Self::MintWith(new_names(&names)?, terms)
            }
            Self::RotateAll => Self::RotateAll,
            Self::Rotate { overlap, .. } if overlap > LONGEST_OVERLAP => {
                let message = "an overlap is at most 30 days: shorten it";
                return Err(SeatError::Unusable(message.into()));
            }
            Self::Rotate { name, overlap } => Self::Rotate {
                name: bare_name(&name).to_owned(),
                overlap,
            },
            Self::Reinstate(name) => Self::Reinstate(bare_name(&name).to_owned()),
            Self::Revoke(names) => Self::Revoke(distinct_bare_names(&names)),
        })
    }

    /// Changes `document`. `pending` are tokens that an interrupted command registered and may not have delivered, so
    /// their seats are not minted again.
    pub(super) fn apply_to(
        &self,
        document: &mut Document,
        plane: &Plane,
        pending: &[Minted],
    ) -> Result<SeatOutcome, SeatError> {
        let mut outcome = SeatOutcome::default();
        match self {
            Self::Mint(names) => {
                outcome.minted = mint(document, names, &SeatTerms::default(), plane, pending)?;
            }
            Self::MintWith(names, terms) => {
                outcome.minted = mint(document, names, terms, plane, pending)?;
            }
            Self::RotateAll => outcome.minted = document.rotate(plane)?,
            Self::Rotate { name, overlap } => {
                check_unexpired(document, name)?;
                outcome.minted = document.replace(&[name], *overlap, plane)?;
            }
            Self::Reinstate(name) => {
                // An expired seat is reinstated too, because that frees its name for a new mint.
                outcome.minted = document.reinstate(name, plane)?;
            }
            Self::Revoke(names) => {
                let known = document.seat_names();
                for name in names {
                    if known.contains(name.as_str()) {
                        outcome.revoked.push(name.clone());
                    } else {
                        outcome.unknown.push(name.clone());
                    }
                }
                document.revoke(&names.iter().map(String::as_str).collect())?;
            }
        }
        outcome.generation = document.generation;
        outcome.revision = document.revision;
        Ok(outcome)
    }

    /// Whether this change adds seats, and so creates a registry that is missing.
    pub(super) fn is_mint(&self) -> bool {
        matches!(self, Self::Mint(_) | Self::MintWith(..))
    }

    /// Picks from `delivered` the tokens that this change asked for, in the order of asking. The others are those of
    /// an earlier, interrupted command.
    pub(super) fn requested(&self, delivered: Vec<Minted>) -> Vec<Minted> {
        let names = match self {
            Self::Mint(names) | Self::MintWith(names, _) => names.as_slice(),
            Self::Rotate { name, .. } | Self::Reinstate(name) => std::slice::from_ref(name),
            Self::RotateAll | Self::Revoke(_) => return delivered,
        };
        let mut by_name: HashMap<String, Minted> = delivered
            .into_iter()
            .map(|seat| (seat.name.clone(), seat))
            .collect();
        names
            .iter()
            .filter_map(|name| by_name.remove(name))
            .collect()
    }
}

/// Mints those of `names` that are not among the `pending` tokens of an interrupted command.
fn mint(
    document: &mut Document,
    names: &[String],
    terms: &SeatTerms,
    plane: &Plane,
    pending: &[Minted],
) -> Result<Vec<Minted>, SeatError> {
    let mut done: HashSet<&str> = pending.iter().map(Minted::name).collect();
    // The token of a seat with other terms must not pass for the one that is asked for now.
    for row in &document.rows {
        if !row.terms.is_like(terms) {
            done.remove(row.name());
        }
    }
    let mut names: Vec<&str> = names.iter().map(String::as_str).collect();
    names.retain(|name| !done.contains(name));
    document.mint(&names, terms, plane)
}

fn check_unexpired(document: &Document, name: &str) -> Result<(), SeatError> {
    let mut rows = document.rows.iter();
    if rows.any(|row| row.name() == name && row.terms.is_expired()) {
        return Err(SeatError::Expired(name.to_owned()));
    }
    Ok(())
}

fn new_names(names: &[String]) -> Result<Vec<String>, SeatError> {
    let names = distinct_bare_names(names);
    for name in &names {
        check_name(name)?;
    }
    Ok(names)
}

fn distinct_bare_names(names: &[String]) -> Vec<String> {
    let mut seen = HashSet::new();
    let mut distinct = Vec::new();
    for name in names {
        let name = bare_name(name);
        if seen.insert(name) {
            distinct.push(name.to_owned());
        }
    }
    distinct
}
