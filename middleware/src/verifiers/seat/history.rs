//! Telling a registry that moved on from one that went backwards.

use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::digest::DigestMap;
use super::document::Document;
use super::index::{Index, TokenState};

/// What verifiers have seen of a plane's registry, by which they refuse an older copy of it.
///
/// It is kept in memory. Give the same one to [`SeatVerifier::with_history`](super::SeatVerifier::with_history)
/// when a change of settings replaces a verifier.
#[derive(Clone, Default)]
pub struct History(Arc<Mutex<Option<Seen>>>);

/// The newest registry that was accepted.
struct Seen {
    begun_at: Option<Timestamp>,
    index: Arc<Index>,
    /// The tokens that have left the registry, each with the generation in which that was seen.
    withdrawn: DigestMap<u64>,
}

impl History {
    /// Records `index` as the newest, or says how it went backwards.
    pub(super) fn advance(&self, document: &Document, index: &Arc<Index>) -> Result<(), String> {
        let mut seen = self.0.lock();
        let mut withdrawn = DigestMap::default();
        if let Some(seen) = &mut *seen {
            seen.check_counters(document)?;
            seen.check_tokens(index)?;
            withdrawn = std::mem::take(&mut seen.withdrawn);
            // A registry of an earlier generation is refused anyway, so its tokens need not be remembered.
            withdrawn.retain(|_, generation| *generation == index.generation);
            for (digest, state) in &seen.index.tokens {
                if !matches!(state, TokenState::Stale) && !index.tokens.contains_key(digest) {
                    withdrawn.insert(*digest, index.generation);
                }
            }
        }
        *seen = Some(Seen {
            begun_at: document.begun_at,
            index: Arc::clone(index),
            withdrawn,
        });
        Ok(())
    }
}

impl fmt::Debug for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("History").finish_non_exhaustive()
    }
}

impl Seen {
    /// Refuses a registry whose start, generation or revision is earlier than the one that was
    /// seen.
    fn check_counters(&self, next: &Document) -> Result<(), String> {
        let Index {
            generation,
            revision,
            ..
        } = *self.index;
        // Memory Core's own rotation drops the members that it does not know.
        let rotated_by_memory_core = next.format_version == 0 && next.generation > generation;
        if next.begun_at > self.begun_at || (rotated_by_memory_core && self.begun_at.is_none()) {
            Ok(())
        } else if next.begun_at < self.begun_at {
            Err("it was begun before the one that it replaces".into())
        } else if next.generation < generation {
            Err(format!(
                "it has generation {} after generation {generation} was seen",
                next.generation
            ))
        } else if next.revision < revision {
            Err(format!(
                "it has revision {} after revision {revision} was seen",
                next.revision
            ))
        } else {
            Ok(())
        }
    }

    /// Refuses a registry that brings back a withdrawn token, or gives a token to another seat. The
    /// counters alone would miss this, because writes to an old copy raise its revision again.
    fn check_tokens(&self, next: &Index) -> Result<(), String> {
        for (digest, state) in &next.tokens {
            let TokenState::Valid(seat) = state else {
                continue;
            };
            match self.index.tokens.get(digest) {
                Some(TokenState::Valid(before)) if before.login() == seat.login() => {}
                Some(TokenState::Valid(before)) => {
                    return Err(format!(
                        "it gives the token of {:?} to {:?}",
                        before.login(),
                        seat.login()
                    ));
                }
                None if !self.withdrawn.contains_key(digest) => {}
                _ => {
                    return Err(format!(
                        "it brings back a withdrawn token of {:?}",
                        seat.login()
                    ));
                }
            }
        }
        Ok(())
    }
}
