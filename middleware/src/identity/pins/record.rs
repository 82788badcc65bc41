//! The stored format, and a set of changes to it that is written all or not at all.
//!
//! | Key | Value |
//! |---|---|
//! | `format` | `1` |
//! | `revision` | Random. It changes when a record that a gateway may remember does. |
//! | `account:["<issuer>","<subject>"]` | A [`Record`] |
//! | `name:<name, case-folded>` | A list of [`Holder`]s |

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use unicase::UniCase;

use super::store::{PinError, Store, Swap};

pub(super) const FORMAT_KEY: &str = "format";
const REVISION_KEY: &str = "revision";
const FORMAT: &str = "1";
const ACCOUNT: &str = "account:";
const NAME: &str = "name:";
/// How often a change is worked out again after another writer came first.
pub(super) const ATTEMPTS: usize = 8;

/// What is known of one account.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The name that it enters under. Someone who was only ever denied has none.
    pub name: Option<String>,
    /// The other names that it was seen with. They count for denials alone.
    pub aliases: Vec<String>,
}

/// An account's hold on a name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub name: String,
    pub issuer: String,
    pub subject: String,
}

impl Record {
    pub fn knows(&self, name: &str) -> bool {
        self.name
            .iter()
            .chain(&self.aliases)
            .any(|known| known == name || unicase::eq(known.as_str(), name))
    }

    pub fn note(&mut self, name: &str) {
        if !self.knows(name) {
            self.aliases.push(name.to_owned());
        }
    }

    pub fn hold(&mut self, name: &str) {
        self.aliases
            .retain(|alias| !unicase::eq(alias.as_str(), name));
        self.name = Some(name.to_owned());
    }
}

impl Holder {
    pub fn is(&self, issuer: &str, subject: &str) -> bool {
        self.issuer == issuer && self.subject == subject
    }
}

/// Part of a store as it was read, and the changes to it.
pub(super) struct Transaction<'a> {
    store: &'a dyn Store,
    read: BTreeMap<String, Option<String>>,
    written: BTreeMap<String, Option<String>>,
}

impl<'a> Transaction<'a> {
    pub async fn over(store: &'a dyn Store, keys: Vec<String>) -> Result<Self, PinError> {
        let keys = [keys, vec![FORMAT_KEY.to_owned(), REVISION_KEY.to_owned()]].concat();
        let values = store.read(keys.clone()).await?;
        Self::new(store, keys.into_iter().zip(values).collect())
    }

    pub async fn over_all(store: &'a dyn Store) -> Result<Self, PinError> {
        Self::new(
            store,
            store
                .read_all()
                .await?
                .into_iter()
                .map(|(key, value)| (key, Some(value)))
                .collect(),
        )
    }

    pub fn revision(&self) -> Option<&str> {
        self.text(REVISION_KEY)
    }

    pub fn record(&self, issuer: &str, subject: &str) -> Result<Record, PinError> {
        self.get(&account_key(issuer, subject))
    }

    /// Those who hold `name` in any case.
    pub fn holders(&self, name: &str) -> Result<Vec<Holder>, PinError> {
        self.get(&name_key(name))
    }

    /// The issuer and subject of each account that was read.
    pub fn accounts(&self) -> Result<Vec<(String, String)>, PinError> {
        let accounts = self.read.keys().filter_map(|key| key.strip_prefix(ACCOUNT));
        accounts
            .map(|account| self.parse(account, account))
            .collect()
    }

    pub fn all_holders(&self) -> Result<Vec<Holder>, PinError> {
        let lists = self
            .read
            .keys()
            .filter(|key| key.starts_with(NAME))
            .map(|key| self.get(key));
        Ok(lists.collect::<Result<Vec<Vec<Holder>>, _>>()?.concat())
    }

    pub fn set_record(&mut self, issuer: &str, subject: &str, record: &Record) {
        let value = (*record != Record::default()).then(|| json!(record).to_string());
        self.written.insert(account_key(issuer, subject), value);
    }

    pub fn add_holder(&mut self, holder: Holder) -> Result<(), PinError> {
        let key = name_key(&holder.name);
        let mut holders = self.holders(&holder.name)?;
        if !holders.contains(&holder) {
            holders.push(holder);
            self.written.insert(key, Some(json!(holders).to_string()));
        }
        Ok(())
    }

    pub fn remove_holder(&mut self, holder: &Holder) -> Result<(), PinError> {
        let mut holders = self.holders(&holder.name)?;
        holders.retain(|other| other != holder);
        self.written.insert(
            name_key(&holder.name),
            (!holders.is_empty()).then(|| json!(holders).to_string()),
        );
        Ok(())
    }

    /// Returns false, and writes nothing, if another writer has changed what was read.
    pub async fn commit(mut self) -> Result<bool, PinError> {
        let old = |key: &str| self.read.get(key).cloned().flatten();
        // A new account is in nobody's memory, so first requests do not make every gateway look again.
        let is_news = old(REVISION_KEY).is_none()
            || self
                .written
                .keys()
                .any(|key| key.starts_with(ACCOUNT) && old(key).is_some());
        if is_news {
            let revision =
                getrandom::u64().map_err(|error| PinError::Unavailable(error.to_string()))?;
            self.written
                .insert(REVISION_KEY.to_owned(), Some(format!("{revision:016x}")));
        }
        self.written
            .insert(FORMAT_KEY.to_owned(), Some(FORMAT.to_owned()));
        let unchanged = self
            .read
            .iter()
            .filter(|(key, _)| !self.written.contains_key(*key));
        let swaps = self.written.iter().chain(unchanged);
        let swaps = swaps.map(|(key, new)| Swap {
            key: key.clone(),
            old: old(key),
            new: new.clone(),
        });
        self.store.swap(swaps.collect()).await
    }

    fn new(store: &'a dyn Store, read: BTreeMap<String, Option<String>>) -> Result<Self, PinError> {
        check_format(
            &store.place(),
            read.get(FORMAT_KEY).and_then(Option::as_deref),
        )?;
        Ok(Self {
            store,
            read,
            written: BTreeMap::new(),
        })
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.written
            .get(key)
            .or_else(|| self.read.get(key))?
            .as_deref()
    }

    fn get<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T, PinError> {
        self.text(key)
            .map_or_else(|| Ok(T::default()), |text| self.parse(key, text))
    }

    fn parse<T: DeserializeOwned>(&self, key: &str, text: &str) -> Result<T, PinError> {
        serde_json::from_str(text).map_err(|error| {
            let place = self.store.place();
            PinError::Invalid(format!(
                "{key:?} in {place} is damaged ({error}): restore it from a backup"
            ))
        })
    }
}

pub(super) fn check_format(place: &str, format: Option<&str>) -> Result<(), PinError> {
    match format {
        None | Some(FORMAT) => Ok(()),
        Some(other) => Err(PinError::Invalid(format!(
            "the user pins in {place} have format {other:?}, and this release knows only {FORMAT}: upgrade to \
             a newer release"
        ))),
    }
}

pub(super) fn contended() -> PinError {
    PinError::Unavailable("other writers kept changing them".to_owned())
}

pub(super) fn account_key(issuer: &str, subject: &str) -> String {
    format!("{ACCOUNT}{}", json!([issuer, subject]))
}

pub(super) fn name_key(name: &str) -> String {
    format!("{NAME}{}", UniCase::new(name).to_folded_case())
}
