//! One revision of the registry, laid out so that a verdict is one look-up.

use std::collections::HashMap;
use std::sync::OnceLock;

use super::digest::DigestMap;
use super::document::Document;
use super::plane::Plane;
use crate::identity::principal::Principal;

pub(super) struct Index {
    pub generation: u64,
    pub revision: u64,
    pub tokens: DigestMap<TokenState>,
    /// Made when a call first outlives its token.
    by_name: OnceLock<HashMap<String, Principal>>,
}

pub(super) enum TokenState {
    Valid(Principal),
    Stale,
    Revoked,
}

impl Index {
    pub fn of(document: &Document, plane: &Plane) -> Self {
        let issuer = plane.issuer();
        let stale = document.retired_hashes.iter().chain(&document.previous_generation_hashes);
        let stale = stale.chain(document.revoked.iter().map(|row| &row.token_hash));
        let valid = document.rows.iter().map(|row| {
            let principal = Principal::new(&issuer, row.name(), row.name());
            (row.token_hash, TokenState::Valid(principal.with_seat(&plane.name, document.generation)))
        });
        let revoked = document.newly_revoked().map(|row| (row.token_hash, TokenState::Revoked));
        // A later entry replaces an earlier one, so a revocation beats a row.
        let tokens = stale.map(|digest| (*digest, TokenState::Stale)).chain(valid).chain(revoked).collect();
        Self {
            generation: document.generation,
            revision: document.revision,
            tokens,
            by_name: OnceLock::new(),
        }
    }

    pub fn seat(&self, name: &str) -> Option<&Principal> {
        let named = |state: &TokenState| match state {
            TokenState::Valid(seat) => Some((seat.subject().to_owned(), seat.clone())),
            TokenState::Stale | TokenState::Revoked => None,
        };
        self.by_name.get_or_init(|| self.tokens.values().filter_map(named).collect()).get(name)
    }
}
