//! The registry as an operator sees it.

use std::collections::BTreeMap;

use super::SeatTerms;
use super::document::{Document, Row};

/// A registry's seats, without their digests.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Roster {
    /// The plane that the registry belongs to.
    pub plane: String,
    /// The current generation.
    pub generation: u64,
    /// The [`issuer`](crate::Identity::issuer) of its seats.
    pub issuer: String,
    /// The registry's revision, which rises with every write.
    pub revision: u64,
    /// Every seat, revoked ones included, sorted by name.
    pub seats: Vec<Seat>,
}

/// One seat.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Seat {
    /// The name, without a leading `@`.
    pub name: String,
    /// The generation of its last token.
    pub generation: u64,
    /// Whether it is revoked, so that it has no valid token and a rotation gives it none.
    pub revoked: bool,
    /// When its last token was minted, in RFC 3339.
    pub minted_at: Option<String>,
    /// When it was revoked, in RFC 3339.
    pub revoked_at: Option<String>,
    /// Its expiry, groups and owner.
    pub terms: SeatTerms,
}

impl Roster {
    pub(super) fn of(document: &Document, issuer: String) -> Self {
        let seat = |row: &Row, revoked| Seat {
            name: row.name().to_owned(),
            generation: row.revoked_in_generation.unwrap_or(document.generation),
            revoked,
            minted_at: row.minted_at.clone(),
            revoked_at: row.revoked_at.clone(),
            terms: row.terms.clone(),
        };
        let mut by_name = BTreeMap::new();
        for row in &document.revoked {
            by_name.insert(row.name(), seat(row, true));
        }
        for row in &document.rows {
            by_name.insert(row.name(), seat(row, false));
        }
        Self {
            plane: document.plane_id.clone(),
            generation: document.generation,
            revision: document.revision,
            issuer,
            seats: by_name.into_values().collect(),
        }
    }
}
