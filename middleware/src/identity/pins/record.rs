//! The stored format of user pins, and a transaction over it.
//!
//! | Key | Value |
//! |---|---|
//! | `format` | `1` |
//! | `revision` | The table's stamp. It changes when a record that a gateway may have cached does. |
//! | `account:["<issuer>","<subject>"]` | A [`Record`] |
//! | `name:<name, case-folded>` | A list of [`NamePin`]s |

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use unicase::UniCase;

use crate::store::backend::Swap;
use crate::store::log::Receipt;
use crate::store::table::Table;
use crate::store::{ErrorKind, StoreError, Written};

pub(crate) const STAMP_KEY: &str = "revision";
const FORMAT_KEY: &str = "format";
const FORMAT: &str = "1";
const ACCOUNT_PREFIX: &str = "account:";
const NAME_PREFIX: &str = "name:";

/// What is known of one account.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The name that the account enters under. Someone who was only ever denied has none.
    pub name: Option<String>,
    /// The other names that the account was seen with. They count for denials alone.
    pub aliases: Vec<String>,
}

/// One name, pinned to one account.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NamePin {
    pub name: String,
    pub issuer: String,
    pub subject: String,
}

impl Record {
    /// Whether `name` is the account's name or one of its aliases, in any case.
    pub fn knows(&self, name: &str) -> bool {
        self.name
            .iter()
            .chain(&self.aliases)
            .any(|known| known == name || unicase::eq(known.as_str(), name))
    }

    /// Adds `name` to the aliases, unless it is known already.
    pub fn add_alias(&mut self, name: &str) {
        if !self.knows(name) {
            self.aliases.push(name.to_owned());
        }
    }

    /// Makes `name` the name that the account enters under.
    pub fn set_name(&mut self, name: &str) {
        self.aliases
            .retain(|alias| !unicase::eq(alias.as_str(), name));
        self.name = Some(name.to_owned());
    }
}

impl NamePin {
    pub fn belongs_to(&self, issuer: &str, subject: &str) -> bool {
        self.issuer == issuer && self.subject == subject
    }
}

/// Part of the table as it was read, and changes to it that are written all or not at all.
pub(super) struct Transaction<'a> {
    table: &'a Table,
    read: BTreeMap<String, Option<Bytes>>,
    written: BTreeMap<String, Option<Bytes>>,
}

impl<'a> Transaction<'a> {
    /// Begins a transaction that has read `keys`. Any other key counts as absent.
    pub async fn over(table: &'a Table, mut keys: Vec<String>) -> Result<Self, StoreError> {
        keys.push(FORMAT_KEY.to_owned());
        let values = table.read(keys.clone()).await?;
        Self::new(table, keys.into_iter().zip(values).collect())
    }

    /// Begins a transaction that has read every account and name.
    pub async fn over_all(table: &'a Table) -> Result<Self, StoreError> {
        let mut read = BTreeMap::new();
        for (key, value) in table.read_all("").await? {
            if key == FORMAT_KEY || key.starts_with(ACCOUNT_PREFIX) || key.starts_with(NAME_PREFIX)
            {
                read.insert(key, Some(value));
            }
        }
        Self::new(table, read)
    }

    pub fn record(&self, issuer: &str, subject: &str) -> Result<Record, StoreError> {
        self.get(&account_key(issuer, subject))
    }

    /// Returns an account's record as it is stored, or will be after the commit.
    pub fn record_text(&self, issuer: &str, subject: &str) -> Option<Bytes> {
        self.text(&account_key(issuer, subject)).cloned()
    }

    /// Lists the pins on `name` in any case.
    pub fn pins_on(&self, name: &str) -> Result<Vec<NamePin>, StoreError> {
        self.get(&name_key(name))
    }

    /// Lists the issuer and subject of each account that was read.
    pub fn accounts(&self) -> Result<Vec<(String, String)>, StoreError> {
        let mut accounts = Vec::new();
        for key in self.read.keys() {
            if let Some(account) = key.strip_prefix(ACCOUNT_PREFIX) {
                accounts.push(self.parse(key, account.as_bytes())?);
            }
        }
        Ok(accounts)
    }

    /// Lists the pins on every name that was read.
    pub fn all_pins(&self) -> Result<Vec<NamePin>, StoreError> {
        let mut pins = Vec::new();
        for key in self.read.keys() {
            if key.starts_with(NAME_PREFIX) {
                pins.extend(self.get::<Vec<NamePin>>(key)?);
            }
        }
        Ok(pins)
    }

    /// Sets an account's record. An empty record is deleted.
    pub fn set_record(&mut self, issuer: &str, subject: &str, record: &Record) {
        let text = if *record == Record::default() {
            None
        } else {
            Some(json!(record).to_string().into())
        };
        self.written.insert(account_key(issuer, subject), text);
    }

    pub fn add_pin(&mut self, pin: NamePin) -> Result<(), StoreError> {
        let mut pins = self.pins_on(&pin.name)?;
        if !pins.contains(&pin) {
            let key = name_key(&pin.name);
            pins.push(pin);
            self.set_pins(key, &pins);
        }
        Ok(())
    }

    pub fn remove_pin(&mut self, pin: &NamePin) -> Result<(), StoreError> {
        let mut pins = self.pins_on(&pin.name)?;
        pins.retain(|other| other != pin);
        self.set_pins(name_key(&pin.name), &pins);
        Ok(())
    }

    /// Commits a request's changes to the record of one account, and waits for Redis's replicas to have them. Returns
    /// false if the request has to be decided again, because another writer came first or a failover lost the write.
    pub async fn commit(self, issuer: &str, subject: &str) -> Result<bool, StoreError> {
        let table = self.table;
        let key = account_key(issuer, subject);
        // A new account is in nobody's cache, so its first request need not make every gateway look again.
        let is_new_account = self.old_text(&key).is_none();
        let has_stamp = self.old_text(FORMAT_KEY).is_some();
        let receipt = match self.text(&key).cloned() {
            Some(value) if is_new_account && has_stamp => {
                let outcome = table.write_quietly(self.into_swaps()).await?;
                outcome.done().map(|()| Receipt { key, value })
            }
            _ => self.commit_and_announce().await?,
        };
        if receipt.is_none() {
            return Ok(false);
        }
        let confirmed = table.confirm(receipt, ()).await;
        Ok(confirmed.map(Written::log_warning).is_ok())
    }

    /// Commits, and tells every gateway. Returns `None`, and writes nothing, if another writer has changed what was read.
    pub async fn commit_and_announce(self) -> Result<Option<Receipt>, StoreError> {
        Ok(self.table.announce(self.into_swaps()).await?.done())
    }

    fn new(table: &'a Table, read: BTreeMap<String, Option<Bytes>>) -> Result<Self, StoreError> {
        if let Some(Some(format)) = read.get(FORMAT_KEY)
            && format != FORMAT
        {
            let message = format!(
                "the user pins in {table} have format {:?}, and this release knows only {FORMAT}: upgrade to a \
                 newer release",
                String::from_utf8_lossy(format)
            );
            return Err(StoreError::new(ErrorKind::Damaged, message));
        }
        Ok(Self {
            table,
            read,
            written: BTreeMap::new(),
        })
    }

    /// Makes a swap for every key that was written, and a condition of every key that was only read.
    fn into_swaps(mut self) -> Vec<Swap> {
        self.written
            .insert(FORMAT_KEY.to_owned(), Some(FORMAT.into()));
        let mut swaps = Vec::new();
        for (key, new) in self.written {
            let old = self.read.remove(&key).flatten();
            swaps.push(Swap { key, old, new });
        }
        for (key, old) in self.read {
            let new = old.clone();
            swaps.push(Swap { key, old, new });
        }
        swaps
    }

    fn set_pins(&mut self, key: String, pins: &[NamePin]) {
        let text = if pins.is_empty() {
            None
        } else {
            Some(json!(pins).to_string().into())
        };
        self.written.insert(key, text);
    }

    fn old_text(&self, key: &str) -> Option<&Bytes> {
        self.read.get(key)?.as_ref()
    }

    fn text(&self, key: &str) -> Option<&Bytes> {
        match self.written.get(key) {
            Some(new) => new.as_ref(),
            None => self.old_text(key),
        }
    }

    fn get<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T, StoreError> {
        match self.text(key) {
            Some(text) => self.parse(key, text),
            None => Ok(T::default()),
        }
    }

    fn parse<T: DeserializeOwned>(&self, key: &str, text: &[u8]) -> Result<T, StoreError> {
        serde_json::from_slice(text).map_err(|error| {
            let message = format!(
                "{key:?} in {} is damaged ({error}): restore it from a backup",
                self.table
            );
            StoreError::new(ErrorKind::Damaged, message).caused_by(error)
        })
    }
}

pub(super) fn account_key(issuer: &str, subject: &str) -> String {
    format!("{ACCOUNT_PREFIX}{}", json!([issuer, subject]))
}

/// Reads the issuer and subject from a key that [`account_key`] made.
pub(super) fn parse_account_key(key: &str) -> Option<(String, String)> {
    serde_json::from_str(key.strip_prefix(ACCOUNT_PREFIX)?).ok()
}

pub(super) fn name_key(name: &str) -> String {
    format!("{NAME_PREFIX}{}", UniCase::new(name).to_folded_case())
}
