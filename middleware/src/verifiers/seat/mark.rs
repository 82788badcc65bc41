//! What a verifier writes beside a registry that was lost or went backwards, so that every other verifier refuses it.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::document::Document;
use super::index::{Index, TokenState};

/// The newest registry that was seen, as far as it takes to recognize an older one.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Mark {
    pub counters: Counters,
    /// The tokens that must not be valid again. They are sorted, so that equal marks have equal text.
    pub withdrawn: BTreeSet<Digest>,
}

/// How far a registry has come.
#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Counters {
    pub begun_at: Option<Timestamp>,
    pub generation: u64,
    pub revision: u64,
}

impl Mark {
    /// Adds what `other` knows. The order of merges does not matter, so replicas come to agree on one mark.
    pub fn merge(&mut self, other: &Self) {
        self.withdrawn.extend(&other.withdrawn);
        let ours = &mut self.counters;
        let theirs = other.counters;
        if theirs.begun_at > ours.begun_at {
            *ours = theirs;
        } else if theirs.begun_at == ours.begun_at {
            ours.generation = ours.generation.max(theirs.generation);
            ours.revision = ours.revision.max(theirs.revision);
        }
    }

    /// Says how a registry is older than the one that was seen, if it is.
    pub fn check(&self, document: &Document, index: &Index) -> Result<(), String> {
        self.counters.check(document)?;
        for digest in &self.withdrawn {
            if let Some(TokenState::Valid(seat)) = index.tokens.get(digest) {
                return Err(brings_back(seat.login()));
            }
        }
        Ok(())
    }
}

impl Counters {
    /// Refuses a registry whose start, generation or revision is earlier than these.
    pub fn check(self, next: &Document) -> Result<(), String> {
        let Self {
            begun_at,
            generation,
            revision,
        } = self;
        // Memory Core's own rotation drops the members that it does not know.
        let rotated_by_memory_core = next.format_version == 0 && next.generation > generation;
        if next.begun_at > begun_at || (rotated_by_memory_core && begun_at.is_none()) {
            Ok(())
        } else if next.begun_at < begun_at {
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
}

/// Says that a registry makes a withdrawn token of `seat` valid again.
pub(super) fn brings_back(seat: impl std::fmt::Debug) -> String {
    format!("it brings back a withdrawn token of {seat:?}")
}
