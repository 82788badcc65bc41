//! What minting, rotating and revoking do to the document.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;

use super::document::{Document, FORMAT_VERSION, Members, Row};
use super::plane::Plane;
use super::{Minted, SeatError, SeatTerms};
use crate::base::clock;

const LONGEST_NAME: usize = 128;
/// How many replaced tokens are remembered for one seat. An earlier one is refused as unknown, not
/// as stale.
const MOST_REPLACED: usize = 8;
const MOST_SEATS: usize = 100_000;

impl Document {
    /// Makes an empty registry in generation 1.
    pub fn begin(plane: &Plane) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            begun_at: Some(Timestamp::now()),
            plane_id: plane.name.clone(),
            generation: 1,
            ..Self::default()
        }
    }

    /// Mints all of `names`, or none. The name of a seat that has expired is free again.
    pub fn mint(
        &mut self,
        names: &[&str],
        terms: &SeatTerms,
        plane: &Plane,
    ) -> Result<Vec<Minted>, SeatError> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        if self.rows.len() + names.len() > MOST_SEATS {
            return Err(SeatError::Unusable(
                "a registry holds at most 100,000 seats: use a second plane".into(),
            ));
        }
        let returning: HashSet<&str> = names.iter().copied().collect();
        for rows in [&mut self.rows, &mut self.replaced] {
            rows.retain(|row| !(row.terms.is_expired() && returning.contains(row.name())));
        }
        self.check_free(names)?;
        self.revise()?;
        self.revoked.retain(|row| !returning.contains(row.name()));

        let now = clock::timestamp();
        let mut all_minted = Vec::new();
        for name in names {
            let minted = Minted::new(name, plane, self.generation)?;
            self.rows.push(Row {
                token_hash: minted.digest(),
                agent_identity_node_id: format!("AGENT_IDENTITY:@{name}"),
                minted_at: Some(now.clone()),
                token_generation: Some(self.generation),
                revoked_at: None,
                revoked_in_generation: None,
                valid_until: None,
                terms: terms.clone(),
                unknown: Members::new(),
            });
            all_minted.push(minted);
        }
        Ok(all_minted)
    }

    /// Opens the next generation, with a new token for every seat that is not revoked.
    pub fn rotate(&mut self, plane: &Plane) -> Result<Vec<Minted>, SeatError> {
        self.revise()?;
        let mut previous = Vec::new();
        let mut retired = Vec::new();
        for row in self
            .rows
            .iter()
            .chain(self.newly_revoked())
            .chain(&self.replaced)
        {
            previous.push(row.token_hash);
            if row.token_generation.is_none() {
                retired.push(row.token_hash);
            }
        }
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
        let mut all_minted = Vec::new();
        for row in &mut self.rows {
            let minted = Minted::new(row.name(), plane, self.generation)?;
            row.token_hash = minted.digest();
            row.minted_at = Some(now.clone());
            row.token_generation = Some(self.generation);
            all_minted.push(minted);
        }
        Ok(all_minted)
    }

    /// Gives a seat a new token even if it is revoked. The tokens that it had stay withdrawn.
    pub fn reinstate(&mut self, name: &str, plane: &Plane) -> Result<Vec<Minted>, SeatError> {
        for mut row in self.revoked.extract_if(.., |row| row.name() == name) {
            row.revoked_at = None;
            row.revoked_in_generation = None;
            self.rows.push(row);
        }
        self.replace(&[name], Duration::ZERO, plane)
    }

    /// Gives each of these seats a new token. Its latest token stays valid for `overlap`, and all before that end now.
    pub fn replace(
        &mut self,
        names: &[&str],
        overlap: Duration,
        plane: &Plane,
    ) -> Result<Vec<Minted>, SeatError> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        self.revise()?;
        let mut valid_until = None;
        if !overlap.is_zero() {
            valid_until = Timestamp::try_from(clock::now() + overlap).ok();
        }
        let wanted: HashSet<&str> = names.iter().copied().collect();
        let mut current = take_rows(&mut self.rows, &wanted);
        let mut earlier = take_rows(&mut self.replaced, &wanted);
        let revoked: HashSet<&str> = self.revoked.iter().map(Row::name).collect();

        let mut all_minted = Vec::new();
        for &name in names {
            if revoked.contains(name) {
                return Err(SeatError::Revoked(name.to_owned()));
            }
            // Memory Core can give a seat several rows.
            let old_rows = current.remove(name).unwrap_or_default();
            let Some(mut new_row) = old_rows.first().cloned() else {
                return Err(SeatError::UnknownSeat(name.to_owned()));
            };
            let earlier_rows = earlier.remove(name).unwrap_or_default();
            let forgotten = earlier_rows.len().saturating_sub(MOST_REPLACED - 1);
            for mut row in earlier_rows.into_iter().skip(forgotten) {
                row.valid_until = None;
                self.replaced.push(row);
            }
            for row in old_rows {
                self.replaced.push(Row { valid_until, ..row });
            }

            let minted = Minted::new(name, plane, self.generation)?;
            new_row.token_hash = minted.digest();
            new_row.minted_at = Some(clock::timestamp());
            new_row.token_generation = Some(self.generation);
            self.rows.push(new_row);
            all_minted.push(minted);
        }
        Ok(all_minted)
    }

    /// Revokes these seats. A seat that is unknown or already revoked changes nothing.
    pub fn revoke(&mut self, names: &HashSet<&str>) -> Result<(), SeatError> {
        let is_named = |row: &mut Row| names.contains(row.name());
        let rows: Vec<Row> = self.rows.extract_if(.., is_named).collect();
        if rows.is_empty() {
            return Ok(());
        }
        self.revise()?;
        for row in &mut self.replaced {
            if names.contains(row.name()) {
                row.valid_until = None;
            }
        }
        for mut row in rows {
            row.revoked_at = Some(clock::timestamp());
            row.revoked_in_generation = Some(self.generation);
            self.revoked.push(row);
        }
        Ok(())
    }

    /// Fails if one of `names`, in any case, has had a token in this generation or comes twice.
    fn check_free(&self, names: &[&str]) -> Result<(), SeatError> {
        let mut taken: HashMap<String, &str> = HashMap::new();
        for row in self.rows.iter().chain(self.newly_revoked()) {
            taken.insert(row.name().to_ascii_lowercase(), row.name());
        }
        for &name in names {
            let Some(other) = taken.insert(name.to_ascii_lowercase(), name) else {
                continue;
            };
            if other == name {
                return Err(SeatError::AlreadyMinted(name.to_owned()));
            }
            return Err(SeatError::SimilarName(name.to_owned(), other.to_owned()));
        }
        Ok(())
    }

    /// Raises the revision, and converts a registry that Memory Core wrote to Seatgate's format.
    fn revise(&mut self) -> Result<(), SeatError> {
        if self.format_version == 0 {
            self.retired_hashes.extend(&self.previous_generation_hashes);
        }
        self.format_version = FORMAT_VERSION;
        self.revision = successor(self.revision)?;
        Ok(())
    }
}

/// Removes the rows of the seats `names` from `rows`, and returns them by name, in their order.
fn take_rows(rows: &mut Vec<Row>, names: &HashSet<&str>) -> HashMap<String, Vec<Row>> {
    let mut taken: HashMap<String, Vec<Row>> = HashMap::new();
    for row in rows.extract_if(.., |row| names.contains(row.name())) {
        taken.entry(row.name().to_owned()).or_default().push(row);
    }
    taken
}

/// Checks that `name` is safe as a file's name, and that Memory Core takes it as a user id.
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
