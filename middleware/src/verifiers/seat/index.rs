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
    /// The valid seats by name. It is built when a running call first outlives its token.
    by_name: OnceLock<HashMap<String, Principal>>,
}

/// What the registry says of one token.
pub(super) enum TokenState {
    Valid(Principal),
    /// The seat has a newer token. This one works until the principal expires.
    Replaced(Principal),
    /// The token is from an earlier generation.
    Stale,
    Revoked(Principal),
}

impl Index {
    /// Indexes every token that `document` mentions.
    pub fn of(document: &Document, plane: &Plane) -> Self {
        let issuer = plane.issuer();
        let seat = |row: &Row| {
            let seat = Principal::new(&issuer, row.name(), row.name())
                .with_seat(&plane.name, document.generation);
            row.terms.apply_to(seat)
        };
        let live: HashSet<&str> = document.rows.iter().map(Row::name).collect();

        // A later entry replaces an earlier one, so a revocation wins over everything else.
        let mut tokens = DigestMap::default();
        tokens.reserve(document.rows.len() + document.previous_generation_hashes.len());
        for row in &document.replaced {
            // An earlier release revokes and rotates without ending overlaps, so both are checked here.
            let is_current = row
                .token_generation
                .is_none_or(|own| own == document.generation);
            let mut expiry = UNIX_EPOCH;
            if is_current
                && live.contains(row.name())
                && let Some(until) = row.valid_until
            {
                expiry = until.try_into().unwrap_or(UNIX_EPOCH);
            }
            if let Some(end) = row.terms.expires_at() {
                expiry = expiry.min(end);
            }
            tokens.insert(
                row.token_hash,
                TokenState::Replaced(seat(row).with_expiry(expiry)),
            );
        }
        for digest in document
            .retired_hashes
            .iter()
            .chain(&document.previous_generation_hashes)
        {
            tokens.insert(*digest, TokenState::Stale);
        }
        for row in &document.revoked {
            tokens.insert(row.token_hash, TokenState::Stale);
        }
        for row in &document.rows {
            let state = if row.was_left_behind(document.generation) {
                TokenState::Stale
            } else {
                TokenState::Valid(seat(row))
            };
            tokens.insert(row.token_hash, state);
        }
        for row in document.newly_revoked() {
            tokens.insert(row.token_hash, TokenState::Revoked(seat(row)));
        }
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

    /// Looks a seat up by name. `None` if it has no valid token.
    pub fn seat(&self, name: &str) -> Option<&Principal> {
        let by_name = self.by_name.get_or_init(|| {
            let mut by_name = HashMap::new();
            for state in self.tokens.values() {
                if let TokenState::Valid(seat) = state {
                    by_name.insert(seat.subject().to_owned(), seat.clone());
                }
            }
            by_name
        });
        by_name.get(name)
    }
}
