//! Gathers everyone whom the stores know, and finds whom an operator means by a name.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use seatgate::seat::{Roster, SeatError, SeatTerms};
use seatgate::sign_in::GrantSummary;

use super::journal;
use crate::assemble::{grants, pins, seats};
use crate::config::pins::has_provider;
use crate::config::{Config, Context};
use crate::trail;

/// The most people to take from the audit trail, where no pins are kept.
const MOST_FROM_THE_TRAIL: usize = 100_000;
/// The most names to suggest for one that matches nobody.
const MOST_SUGGESTIONS: usize = 10;

/// Everyone who has called, has a seat or has signed in.
#[derive(Default)]
pub struct People {
    by_user_id: BTreeMap<String, Person>,
    /// For each name or alias in lower case, the user ids of those who have it.
    by_name: Index,
    by_subject: Index,
    /// For each name without its prefix, such as `ci` for `seat:ci`, the user ids that end so.
    by_bare_name: Index,
}

type Index = HashMap<String, BTreeSet<String>>;

/// The holder of one user id.
#[derive(Clone, Default)]
pub struct Person {
    /// The user id, with its source's prefix and before a profile maps it.
    pub name: String,
    /// What a profile makes of the name, and the names that they have had before.
    pub aliases: BTreeSet<String>,
    /// The issuer and subject of each of their accounts.
    pub accounts: BTreeSet<(String, String)>,
    /// The name of their seat, and whether it is revoked.
    pub seat: Option<(String, bool)>,
    /// The expiry, groups and owner of their seat.
    pub seat_terms: SeatTerms,
    /// The names of the seats that they own, apart from revoked ones.
    pub owned_seats: Vec<String>,
    pub grants: Vec<GrantSummary>,
}

impl People {
    /// Reads the pins, the seats and the grants.
    ///
    /// # Errors
    ///
    /// Fails if any of these stores cannot be read.
    pub async fn load(config: &Config, cx: &mut Context) -> anyhow::Result<Self> {
        let (people, errors) = Self::load_readable(config, cx).await;
        match errors.into_iter().next() {
            Some(error) => Err(error),
            None => Ok(people),
        }
    }

    /// Reads those stores that can be read, and also returns the error of each other one.
    pub async fn load_readable(config: &Config, cx: &mut Context) -> (Self, Vec<anyhow::Error>) {
        let mut people = Self::default();
        let outcomes = [
            people.add_accounts(config, cx).await,
            people.add_seats(config, cx).await,
            people.add_grants(config, cx).await,
        ];
        if let Some(local) = &config.local_bearer
            && let Some(user) = &local.user
        {
            people.entry(&format!("{}{user}", local.user_prefix));
        }
        people.build_indexes();
        let errors = outcomes.into_iter().filter_map(Result::err).collect();
        (people, errors)
    }

    /// Returns everyone, in the order of their user ids.
    pub fn all(&self) -> impl Iterator<Item = &Person> {
        self.by_user_id.values()
    }

    /// Returns the person with exactly this user id.
    pub fn get(&self, user_id: &str) -> Option<&Person> {
        self.by_user_id.get(user_id)
    }

    /// Whether anyone has `text` as a name or an alias, ignoring case. This is how `deny_users` matches.
    pub fn has_name(&self, text: &str) -> bool {
        self.by_name.contains_key(&text.to_lowercase())
    }

    /// Returns those whom `text` fits best: by user id, or else by any name or subject, or else by a name without
    /// its prefix.
    pub fn find(&self, text: &str) -> Vec<&Person> {
        let text = user_id(text);
        if let Some(person) = self.get(text) {
            return vec![person];
        }
        let mut found = BTreeSet::new();
        found.extend(self.by_name.get(&text.to_lowercase()).into_iter().flatten());
        found.extend(self.by_subject.get(text).into_iter().flatten());
        if found.is_empty() {
            found.extend(self.by_bare_name.get(text).into_iter().flatten());
        }
        found.into_iter().filter_map(|id| self.get(id)).collect()
    }

    /// Suggests user ids that contain `text`, or for an e-mail address the part before its `@`.
    ///
    /// This goes through everyone, so call it only for a few names.
    pub fn resembling(&self, text: &str) -> Vec<&str> {
        let text = user_id(text);
        let part = text.split('@').next().unwrap_or(text).to_lowercase();
        if part.is_empty() {
            return Vec::new();
        }
        self.all()
            .map(|person| person.name.as_str())
            .filter(|name| name.to_lowercase().contains(&part))
            .take(MOST_SUGGESTIONS)
            .collect()
    }

    fn entry(&mut self, name: &str) -> &mut Person {
        self.by_user_id
            .entry(name.to_owned())
            .or_insert_with(|| Person::unseen(name))
    }

    /// Adds those who have called with a provider's token: from the pins, or without pins from the audit trail.
    async fn add_accounts(&mut self, config: &Config, cx: &mut Context) -> anyhow::Result<()> {
        let Some(pins) = pins::open(config, cx)? else {
            if has_provider(config) {
                self.add_callers_in_trail(config, cx)?;
            }
            return Ok(());
        };
        for account in pins.accounts().await? {
            let Some(name) = account.name.as_ref().or(account.aliases.first()) else {
                continue;
            };
            let person = self.entry(name);
            person.aliases.extend(account.mapped_id());
            person.aliases.extend(account.aliases);
            person.accounts.insert((account.issuer, account.subject));
        }
        Ok(())
    }

    fn add_callers_in_trail(&mut self, config: &Config, cx: &Context) -> anyhow::Result<()> {
        trail::read(&journal::files(config, cx), "\"issuer\":", |line, _| {
            let has_room = self.by_user_id.len() < MOST_FROM_THE_TRAIL;
            if has_room && line.caller.is_some() && line.subject.is_some() {
                let account = (line.issuer.to_string(), line.subject.to_string());
                let person = self.entry(line.rule_name());
                person.aliases.insert(line.caller.to_string());
                person.accounts.insert(account);
            }
            Ok(())
        })?;
        Ok(())
    }

    async fn add_seats(&mut self, config: &Config, cx: &mut Context) -> anyhow::Result<()> {
        let (Some(table), Some(roster)) = (&config.seats, roster(config, cx).await?) else {
            return Ok(());
        };
        for seat in roster.seats {
            if !seat.revoked
                && let Some(owner) = seat.terms.owner()
            {
                self.entry(&owner.user).owned_seats.push(seat.name.clone());
            }
            let person = self.entry(&format!("{}{}", table.user_prefix, seat.name));
            let account = (roster.issuer.clone(), seat.name.clone());
            person.accounts.insert(account);
            person.seat_terms = seat.terms;
            person.seat = Some((seat.name, seat.revoked));
        }
        Ok(())
    }

    /// Gives each grant to the holder of its account, whose name may have changed since they signed in.
    async fn add_grants(&mut self, config: &Config, cx: &mut Context) -> anyhow::Result<()> {
        if config.sign_in.is_none() {
            return Ok(());
        }
        let mut holders = HashMap::new();
        for person in self.all() {
            for account in &person.accounts {
                holders
                    .entry(account.clone())
                    .or_insert_with(|| person.name.clone());
            }
        }
        for grant in grants::grants(config, cx)?.list().await? {
            let account = (grant.issuer.clone(), grant.subject.clone());
            let holder = holders
                .entry(account.clone())
                .or_insert_with(|| grant.user.clone());
            let person = self.entry(holder);
            person.accounts.insert(account);
            person.grants.push(grant);
        }
        Ok(())
    }

    fn build_indexes(&mut self) {
        for (id, person) in &self.by_user_id {
            for name in person.aliases.iter().chain([id]) {
                add(&mut self.by_name, name.to_lowercase(), id);
            }
            for (_, subject) in &person.accounts {
                add(&mut self.by_subject, subject.clone(), id);
            }
            for (position, _) in id.match_indices([':', '/', '|']) {
                let bare_name = &id[position + 1..];
                if !bare_name.is_empty() {
                    add(&mut self.by_bare_name, bare_name.to_owned(), id);
                }
            }
        }
    }
}

impl Person {
    /// Returns someone of whom nothing is known but the user id.
    pub fn unseen(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ..Self::default()
        }
    }
}

/// Returns a user id as an operator typed it, without spaces around it or a leading `@`.
pub fn user_id(text: &str) -> &str {
    text.trim().trim_start_matches('@')
}

/// Lists the seats. Returns `None` without `[seats]`, and before the first mint.
///
/// # Errors
///
/// Fails if the registry cannot be read.
pub async fn roster(config: &Config, cx: &mut Context) -> anyhow::Result<Option<Roster>> {
    if config.seats.is_none() {
        return Ok(None);
    }
    match seats::registry(config, cx)?.list().await {
        Ok(roster) => Ok(Some(roster)),
        Err(SeatError::NoRegistry(_)) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn add(index: &mut Index, key: String, user_id: &str) {
    index.entry(key).or_default().insert(user_id.to_owned());
}
