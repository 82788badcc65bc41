//! What minting, rotating and revoking do to the document.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;

use super::document::{Document, FORMAT_VERSION, Members, Row};
use super::plane::Plane;
use super::{Minted, SeatError};
use crate::base::clock;

const LONGEST_NAME: usize = 128;
/// Of one seat. An earlier token is then unknown, and no longer stale.
const MOST_REPLACED: usize = 8;
const MOST_SEATS: usize = 100_000;

impl Document {
    pub fn begin(plane: &Plane) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            begun_at: Some(Timestamp::now()),
            plane_id: plane.name.clone(),
            generation: 1,
            ..Self::default()
        }
    }

    /// Mints all of `names`, or none.
    pub fn mint(&mut self, names: &[&str], plane: &Plane) -> Result<Vec<Minted>, SeatError> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        if self.rows.len() + names.len() > MOST_SEATS {
            return Err(SeatError::Unusable(
                "a registry holds at most 100,000 seats: use a second plane".into(),
            ));
        }
        self.check_free(names)?;
        self.revise()?;
        let returning: HashSet<&str> = names.iter().copied().collect();
        self.revoked.retain(|row| !returning.contains(row.name()));

        let now = clock::timestamp();
        let mint = |name: &&str| {
            let minted = Minted::new(name, plane, self.generation)?;
            self.rows.push(Row {
                token_hash: minted.digest(),
                agent_identity_node_id: format!("AGENT_IDENTITY:@{name}"),
                minted_at: Some(now.clone()),
                token_generation: Some(self.generation),
                revoked_at: None,
                revoked_in_generation: None,
                valid_until: None,
                unknown: Members::new(),
            });
            Ok(minted)
        };
        names.iter().map(mint).collect()
    }

    pub fn rotate(&mut self, plane: &Plane) -> Result<Vec<Minted>, SeatError> {
        self.revise()?;
        let ending = || {
            self.rows
                .iter()
                .chain(self.newly_revoked())
                .chain(&self.replaced)
        };
        let previous = ending().map(|row| row.token_hash).collect();
        let retired: Vec<_> = ending()
            .filter(|row| row.token_generation.is_none())
            .map(|row| row.token_hash)
            .collect();
        self.previous_generation_hashes = previous;
        self.retired_hashes.extend(retired);
        self.replaced.clear();

        // Memory Core can give a seat several rows. A row that is also revoked stays revoked.
        let mut done: HashSet<String> = self
            .newly_revoked()
            .map(|row| row.name().to_owned())
            .collect();
        self.rows.retain(|row| done.insert(row.name().to_owned()));
        for row in &mut self.revoked {
            row.revoked_in_generation.get_or_insert(self.generation);
        }
        self.generation = successor(self.generation)?;

        let now = clock::timestamp();
        let renew = |row: &mut Row| {
            let minted = Minted::new(row.name(), plane, self.generation)?;
            row.token_hash = minted.digest();
            row.minted_at = Some(now.clone());
            row.token_generation = Some(self.generation);
            Ok(minted)
        };
        self.rows.iter_mut().map(renew).collect()
    }

    /// Gives a revoked seat a new token. Those that it had stay withdrawn.
    pub fn reinstate(&mut self, name: &str, plane: &Plane) -> Result<Minted, SeatError> {
        let revoked = self.revoked.extract_if(.., |row| row.name() == name);
        self.rows.extend(revoked.map(|row| Row {
            revoked_at: None,
            revoked_in_generation: None,
            ..row
        }));
        self.replace(name, Duration::ZERO, plane)
    }

    /// Gives one seat a new token. Its latest stays valid for `overlap`, and all before that end now.
    pub fn replace(
        &mut self,
        name: &str,
        overlap: Duration,
        plane: &Plane,
    ) -> Result<Minted, SeatError> {
        let old: Vec<Row> = self.rows.extract_if(.., |row| row.name() == name).collect();
        let is_revoked = self.revoked.iter().any(|row| row.name() == name);
        let row = match old.first() {
            Some(row) if !is_revoked => row.clone(),
            _ if is_revoked => return Err(SeatError::Revoked(name.to_owned())),
            _ => return Err(SeatError::UnknownSeat(name.to_owned())),
        };
        self.revise()?;
        let valid_until = Timestamp::try_from(clock::now() + overlap)
            .ok()
            .filter(|_| !overlap.is_zero());
        let earlier: Vec<Row> = self
            .replaced
            .extract_if(.., |row| row.name() == name)
            .collect();
        let earlier = earlier.into_iter().rev().take(MOST_REPLACED - 1).rev();
        self.replaced.extend(earlier.map(|row| Row {
            valid_until: None,
            ..row
        }));
        self.replaced
            .extend(old.into_iter().map(|row| Row { valid_until, ..row }));

        let minted = Minted::new(name, plane, self.generation)?;
        let minted_at = Some(clock::timestamp());
        let token_generation = Some(self.generation);
        self.rows.push(Row {
            token_hash: minted.digest(),
            minted_at,
            token_generation,
            ..row
        });
        Ok(minted)
    }

    /// Revoking a seat again changes nothing.
    pub fn revoke(&mut self, name: &str) -> Result<(), SeatError> {
        let rows: Vec<Row> = self.rows.extract_if(.., |row| row.name() == name).collect();
        if rows.is_empty() {
            let known = self.revoked.iter().any(|row| row.name() == name);
            return if known {
                Ok(())
            } else {
                Err(SeatError::UnknownSeat(name.to_owned()))
            };
        }
        self.revise()?;
        self.replaced
            .iter_mut()
            .filter(|row| row.name() == name)
            .for_each(|row| row.valid_until = None);
        let revoked_in_generation = Some(self.generation);
        self.revoked.extend(rows.into_iter().map(|row| Row {
            revoked_at: Some(clock::timestamp()),
            revoked_in_generation,
            ..row
        }));
        Ok(())
    }

    fn check_free(&self, names: &[&str]) -> Result<(), SeatError> {
        let mut taken: HashMap<String, &str> = (self.rows.iter().chain(self.newly_revoked()))
            .map(|row| (row.name().to_ascii_lowercase(), row.name()))
            .collect();
        names.iter().try_for_each(
            |&name| match taken.insert(name.to_ascii_lowercase(), name) {
                None => Ok(()),
                Some(other) if other == name => Err(SeatError::AlreadyMinted(name.to_owned())),
                Some(other) => Err(SeatError::SimilarName(name.to_owned(), other.to_owned())),
            },
        )
    }

    fn revise(&mut self) -> Result<(), SeatError> {
        if self.format_version == 0 {
            self.retired_hashes.extend(&self.previous_generation_hashes);
        }
        self.format_version = FORMAT_VERSION;
        self.revision = successor(self.revision)?;
        Ok(())
    }
}

/// A name that is safe as a file's name, and that Memory Core takes as a user id.
pub(super) fn check_name(name: &str) -> Result<(), SeatError> {
    let fits = name.len() <= LONGEST_NAME
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if fits {
        Ok(())
    } else {
        Err(SeatError::BadName(
            name.chars().take(LONGEST_NAME + 1).collect(),
        ))
    }
}

fn successor(counter: u64) -> Result<u64, SeatError> {
    counter
        .checked_add(1)
        .ok_or_else(|| SeatError::Unusable("a counter has run out: begin a new registry".into()))
}
