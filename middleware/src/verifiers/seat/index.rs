//! One revision of the registry, laid out so that a verdict is one look-up.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;
use std::time::UNIX_EPOCH;

use super::digest::{Digest, DigestMap};
use super::document::{Document, Row};
use super::plane::Plane;
use crate::identity::principal::Principal;
use crate::identity::token::Token;

pub(super) struct Index {
    pub generation: u64,
    pub revision: u64,
    pub tokens: DigestMap<TokenState>,
    /// Made when a call first outlives its token.
    by_name: OnceLock<HashMap<String, Principal>>,
}

pub(super) enum TokenState {
    Valid(Principal),
    /// Its seat has another. It works until the principal expires.
    Replaced(Principal),
    Stale,
    Revoked(Principal),
}

impl Index {
    pub fn of(document: &Document, plane: &Plane) -> Self {
        let issuer = plane.issuer();
        let stale = document
            .retired_hashes
            .iter()
            .chain(&document.previous_generation_hashes);
        let stale = stale.chain(document.revoked.iter().map(|row| &row.token_hash));
        let seat = |row: &Row| {
            Principal::new(&issuer, row.name(), row.name())
                .with_seat(&plane.name, document.generation)
        };
        let valid = document
            .rows
            .iter()
            .map(|row| (row.token_hash, TokenState::Valid(seat(row))));
        // An earlier release revokes and rotates without a look at these.
        let live: HashSet<&str> = document.rows.iter().map(Row::name).collect();
        let replaced = document.replaced.iter().map(|row| {
            let is_current = row
                .token_generation
                .is_none_or(|own| own == document.generation);
            let until = row
                .valid_until
                .filter(|_| is_current && live.contains(row.name()));
            (
                row.token_hash,
                TokenState::Replaced(
                    seat(row).with_expiry(
                        until
                            .and_then(|time| time.try_into().ok())
                            .unwrap_or(UNIX_EPOCH),
                    ),
                ),
            )
        });
        let revoked = document
            .newly_revoked()
            .map(|row| (row.token_hash, TokenState::Revoked(seat(row))));
        // A later entry replaces an earlier one, so a revocation beats a row.
        let stale = stale.map(|digest| (*digest, TokenState::Stale));
        let tokens = replaced.chain(stale).chain(valid).chain(revoked).collect();
        Self {
            generation: document.generation,
            revision: document.revision,
            tokens,
            by_name: OnceLock::new(),
        }
    }

    /// Looks a token up. `None` if the registry does not hold it.
    pub fn state_of(&self, token: &Token) -> Option<&TokenState> {
        self.tokens.get(&Digest(*token.digest()))
    }

    pub fn seat(&self, name: &str) -> Option<&Principal> {
        let named = |state: &TokenState| match state {
            TokenState::Valid(seat) => Some((seat.subject().to_owned(), seat.clone())),
            _ => None,
        };
        self.by_name
            .get_or_init(|| self.tokens.values().filter_map(named).collect())
            .get(name)
    }
}
