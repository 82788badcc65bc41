//! Telling a registry that moved on from one that went backwards.

use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::digest::DigestMap;
use super::document::Document;
use super::index::{Index, TokenState};
use super::mark::{Counters, Mark, brings_back};

/// What verifiers have seen of a plane's registry, by which they refuse an older copy of it.
///
/// It is kept in memory. Give the same one to [`SeatVerifier::with_history`](super::SeatVerifier::with_history)
/// when a change of settings replaces a verifier. A verifier that finds the registry lost or older also writes it to
/// the store, for verifiers in other processes.
#[derive(Clone, Default)]
pub struct History(Arc<Mutex<Memory>>);

#[derive(Default)]
struct Memory {
    seen: Option<Seen>,
    /// What the marks in the store have said since a registry was last accepted.
    learned: Option<Mark>,
}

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
        let mut memory = self.0.lock();
        if let Some(seen) = &memory.seen {
            seen.counters().check(document)?;
            seen.check_tokens(index)?;
        }
        if let Some(mark) = &memory.learned {
            mark.check(document, index)?;
        }

        let mut withdrawn = DigestMap::default();
        if let Some(seen) = memory.seen.take() {
            withdrawn = seen.withdrawn;
            // A registry of an earlier generation is refused anyway, so its tokens need not be remembered.
            withdrawn.retain(|_, generation| *generation == index.generation);
            let is_begun_anew = document.begun_at != seen.begun_at;
            for (digest, state) in &seen.index.tokens {
                let is_remembered = match state {
                    TokenState::Stale => false,
                    // A token that went with its whole registry was lost, so a restore may bring it back.
                    TokenState::Valid(_) => !is_begun_anew,
                    TokenState::Replaced(_) | TokenState::Revoked(_) => true,
                };
                if is_remembered && !index.tokens.contains_key(digest) {
                    withdrawn.insert(*digest, index.generation);
                }
            }
        }
        if let Some(mark) = memory.learned.take() {
            for digest in mark.withdrawn {
                withdrawn.insert(digest, index.generation);
            }
        }
        memory.seen = Some(Seen {
            begun_at: document.begun_at,
            index: Arc::clone(index),
            withdrawn,
        });
        Ok(())
    }

    /// Adds what another verifier has seen.
    pub(super) fn learn(&self, mut mark: Mark) {
        let mut memory = self.0.lock();
        if let Some(earlier) = &memory.learned {
            mark.merge(earlier);
        }
        memory.learned = Some(mark);
    }

    /// Makes the mark that passes this history on. Returns `None` if nothing has been seen or learned.
    pub(super) fn to_mark(&self) -> Option<Mark> {
        let memory = self.0.lock();
        let Some(seen) = &memory.seen else {
            return memory.learned.clone();
        };
        let mut mark = Mark {
            counters: seen.counters(),
            withdrawn: seen.withdrawn.keys().copied().collect(),
        };
        for (digest, state) in &seen.index.tokens {
            if !matches!(state, TokenState::Valid(_)) {
                mark.withdrawn.insert(*digest);
            }
        }
        if let Some(learned) = &memory.learned {
            mark.merge(learned);
        }
        Some(mark)
    }
}

impl fmt::Debug for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("History").finish_non_exhaustive()
    }
}

impl Seen {
    fn counters(&self) -> Counters {
        Counters {
            begun_at: self.begun_at,
            generation: self.index.generation,
            revision: self.index.revision,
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
                _ => return Err(brings_back(seat.login())),
            }
        }
        Ok(())
    }
}
