//! Everyone whom the stores know, and whom an operator means by a name.

use std::collections::{BTreeMap, BTreeSet};

use seatgate::seat::{Roster, SeatError};
use seatgate::sign_in::GrantSummary;

use super::journal;
use crate::assemble::{pins, seats, sign_in};
use crate::config::pins::has_provider;
use crate::config::{Config, Context};
use crate::trail;

/// Of those who are known only from the audit trail.
const MOST_FROM_THE_TRAIL: usize = 100_000;

#[derive(Default)]
pub struct People(BTreeMap<String, Person>);

/// The holder of one user id.
#[derive(Default)]
pub struct Person {
    /// With its source's prefix, and before a profile maps it.
    pub name: String,
    /// What a profile makes of the name, and the names that they have had.
    pub aliases: BTreeSet<String>,
    /// Issuers and subjects.
    pub accounts: BTreeSet<(String, String)>,
    /// Its name, and whether it is revoked.
    pub seat: Option<(String, bool)>,
    pub grants: Vec<GrantSummary>,
}

impl People {
    pub async fn load(config: &Config, cx: &mut Context) -> anyhow::Result<Self> {
        let mut people = Self::default();
        match pins::open(config, cx)? {
            Some(pins) => {
                for account in pins.accounts().await? {
                    let Some(name) = account.name.as_ref().or(account.aliases.first()) else {
                        continue;
                    };
                    let person = people.entry(name);
                    person.aliases.extend(
                        account
                            .mapped_id()
                            .into_iter()
                            .chain(account.aliases.clone()),
                    );
                    person.accounts.insert((account.issuer, account.subject));
                }
            }
            None if has_provider(config) => people.add_callers(config, cx)?,
            None => {}
        }
        if let Some((table, roster)) = config.seats.as_ref().zip(roster(config, cx).await?) {
            for seat in roster.seats {
                let person = people.entry(&format!("{}{}", table.user_prefix, seat.name));
                person
                    .accounts
                    .insert((roster.issuer.clone(), seat.name.clone()));
                person.seat = Some((seat.name, seat.revoked));
            }
        }
        if config.sign_in.is_some() {
            for grant in sign_in::grants(config, cx)?.list().await? {
                let account = (grant.issuer.clone(), grant.subject.clone());
                let known = people
                    .all()
                    .find(|person| person.accounts.contains(&account));
                let person =
                    people.entry(&known.map_or(&grant.user, |person| &person.name).clone());
                person.accounts.insert(account);
                person.grants.push(grant);
            }
        }
        if let Some(local) = &config.local_bearer {
            local
                .user
                .iter()
                .for_each(|user| _ = people.entry(&format!("{}{user}", local.user_prefix)));
        }
        Ok(people)
    }

    pub fn all(&self) -> impl Iterator<Item = &Person> {
        self.0.values()
    }

    /// Those who fit `text` best: by user id, or else by any name or subject, or else by a name without its prefix.
    pub fn find(&self, text: &str) -> Vec<&Person> {
        let text = text.trim().trim_start_matches('@');
        let fits: [&dyn Fn(&Person) -> bool; 3] = [
            &|person| person.name == text,
            &|person| {
                person.is_called(text) || person.accounts.iter().any(|(_, subject)| subject == text)
            },
            &|person| person.is_called_after_a_prefix(text),
        ];
        let mut found = fits
            .iter()
            .map(|fits| self.all().filter(|person| fits(person)).collect::<Vec<_>>());
        found.find(|people| !people.is_empty()).unwrap_or_default()
    }

    /// The names that have `text` in them, or for an e-mail address what stands before its `@`.
    pub fn resembling(&self, text: &str) -> Vec<&str> {
        let part = text
            .trim()
            .trim_start_matches('@')
            .split('@')
            .next()
            .unwrap_or_default()
            .to_lowercase();
        let alike = self
            .all()
            .filter(|person| !part.is_empty() && person.name.to_lowercase().contains(&part));
        alike.map(|person| person.name.as_str()).take(10).collect()
    }

    fn entry(&mut self, name: &str) -> &mut Person {
        self.0.entry(name.to_owned()).or_insert_with(|| Person {
            name: name.to_owned(),
            ..Person::default()
        })
    }

    fn add_callers(&mut self, config: &Config, cx: &Context) -> anyhow::Result<()> {
        trail::read(&journal::files(config, cx), "\"issuer\":", |line, _| {
            if line.caller.is_some() && line.subject.is_some() && self.0.len() < MOST_FROM_THE_TRAIL
            {
                let person = self.entry(line.rule_name());
                person.aliases.insert(line.caller.to_string());
                person
                    .accounts
                    .insert((line.issuer.to_string(), line.subject.to_string()));
            }
            Ok(())
        })
        .map(drop)
    }
}

impl Person {
    /// As `deny_users` matches.
    pub fn is_called(&self, text: &str) -> bool {
        self.aliases
            .iter()
            .chain([&self.name])
            .any(|name| name.to_lowercase() == text.to_lowercase())
    }

    fn is_called_after_a_prefix(&self, text: &str) -> bool {
        let prefix = self.name.strip_suffix(text);
        prefix.is_some_and(|prefix| !text.is_empty() && prefix.ends_with([':', '/', '|']))
    }
}

/// `None` without seats, and before the first mint.
pub async fn roster(config: &Config, cx: &mut Context) -> anyhow::Result<Option<Roster>> {
    if config.seats.is_none() {
        return Ok(None);
    }
    match seats::registry(config, cx)?.list().await {
        Err(SeatError::NoRegistry(_)) => Ok(None),
        roster => Ok(Some(roster?)),
    }
}
