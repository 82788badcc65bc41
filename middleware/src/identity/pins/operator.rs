//! Listing and changing user pins, for an operator. Running gateways notice a change within a second.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::UserPins;
use super::claim::MOST_ALIASES;
use super::record::{NamePin, Record, Transaction};
use crate::base::status::Finding;
use crate::identity::admission::bare_name;
use crate::identity::names::mapped;
use crate::store::retry::{COMMAND_PATIENCE, Retry};
use crate::store::{ErrorKind, StoreError, Written};

/// An account and its names, each with its source's prefix and before a profile maps it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PinnedAccount {
    /// The name that the account enters under. Someone who was only ever denied has none.
    #[serde(deserialize_with = "Option::deserialize")]
    pub name: Option<String>,
    /// The account's issuer, as [`Identity::issuer`](crate::Identity::issuer) gives it.
    pub issuer: String,
    /// The account's subject, as [`Identity::subject`](crate::Identity::subject) gives it.
    pub subject: String,
    /// The other names that the account was seen with, which denials match too.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// Names that the account once entered under. Data may be filed under them, so nobody else gets them.
    #[serde(default)]
    pub reserved: Vec<String>,
}

/// One change for [`UserPins::apply`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum PinChange<'a> {
    /// Gives these accounts their names, as [`UserPins::pin`] does.
    Pin(&'a [PinnedAccount]),
    /// Frees one name or user id, as [`UserPins::unpin`] does.
    Unpin(&'a str),
    /// Frees every name at an issuer, as [`UserPins::unpin_issuer`] does.
    UnpinIssuer(&'a str),
}

impl UserPins {
    /// Lists every account, ordered by issuer and subject.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read, is damaged, or has a later format.
    pub async fn accounts(&self) -> Result<Vec<PinnedAccount>, StoreError> {
        let stored = Transaction::over_all(&self.table).await?;
        let mut accounts: BTreeMap<(String, String), PinnedAccount> = BTreeMap::new();
        for (issuer, subject) in stored.accounts()? {
            let record = stored.record(&issuer, &subject)?;
            let account = accounts.entry((issuer, subject)).or_default();
            account.name = record.name;
            account.aliases = record.aliases;
        }
        for pin in stored.all_pins()? {
            let account = accounts.entry((pin.issuer, pin.subject)).or_default();
            account.reserve(pin.name);
        }
        for pin in self.node_pins().await? {
            let account = accounts.entry((pin.issuer, pin.subject)).or_default();
            account.name.get_or_insert_with(|| pin.name.clone());
            account.reserve(pin.name);
        }
        let accounts = accounts
            .into_iter()
            .map(|((issuer, subject), account)| PinnedAccount {
                issuer,
                subject,
                ..account
            });
        Ok(accounts.collect())
    }

    /// Hands a name or user id, with all that is filed under it, to the next account that signs in with it.
    /// Returns how many accounts held it.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written, is damaged, or has a later format.
    pub async fn unpin(&self, name: &str) -> Result<usize, StoreError> {
        Ok(self.apply(PinChange::Unpin(name)).await?.log_warning())
    }

    /// Frees every name that an account at `issuer` holds, as [`unpin`](Self::unpin) frees one. Returns how many
    /// accounts held a name.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written, is damaged, or has a later format.
    pub async fn unpin_issuer(&self, issuer: &str) -> Result<usize, StoreError> {
        let written = self.apply(PinChange::UnpinIssuer(issuer)).await?;
        Ok(written.log_warning())
    }

    /// Gives these accounts their names, and takes those names from all others. Returns how many accounts
    /// lost one. A name that an account leaves stays reserved for it.
    ///
    /// # Errors
    ///
    /// Fails if the list contradicts itself, or if the store cannot be read or written, is damaged, or has a later
    /// format.
    pub async fn pin(&self, accounts: &[PinnedAccount]) -> Result<usize, StoreError> {
        Ok(self.apply(PinChange::Pin(accounts)).await?.log_warning())
    }

    /// Makes one change in one write, and returns how many accounts lost a name by it.
    ///
    /// # Errors
    ///
    /// Fails if a list of accounts contradicts itself, or if the store cannot be read or written, is damaged, or has a
    /// later format.
    pub async fn apply(&self, change: PinChange<'_>) -> Result<Written<usize>, StoreError> {
        let freed = match change {
            PinChange::Pin(accounts) => {
                check(accounts)?;
                let new_pins = pins_by_id(accounts);
                self.rewrite(|pin| is_displaced(pin, &new_pins), accounts)
                    .await?
            }
            PinChange::Unpin(name) => {
                let spellings = [name, bare_name(name)];
                let is_named = |pin: &NamePin| spellings.iter().any(|id| is_same_id(id, &pin.name));
                self.rewrite(is_named, &[]).await?
            }
            PinChange::UnpinIssuer(issuer) => self.rewrite(|pin| pin.issuer == issuer, &[]).await?,
        };
        Ok(freed.map(|pins| {
            let accounts: HashSet<_> = pins.iter().map(|pin| (&pin.issuer, &pin.subject)).collect();
            accounts.len()
        }))
    }

    /// Checks the store without changing it.
    pub async fn diagnose(&self) -> Vec<Finding> {
        let place = &self.table;
        let finding = match self.accounts().await {
            Ok(accounts) => Finding::pass(
                "user pins",
                format!("in {place}; accounts: {}", accounts.len()),
            ),
            Err(error) => Finding::fail(
                "user pins",
                error.to_string(),
                format!("correct user_pins, or restore {place}"),
            ),
        };
        [vec![finding], self.table.diagnose().await].concat()
    }

    /// Removes the pins that `is_freed` picks and assigns `accounts`, in one write. Returns the removed pins.
    async fn rewrite(
        &self,
        is_freed: impl Fn(&NamePin) -> bool,
        accounts: &[PinnedAccount],
    ) -> Result<Written<Vec<NamePin>>, StoreError> {
        if self.is_read_only {
            let message = "the user pins were opened read-only";
            return Err(StoreError::new(ErrorKind::InvalidInput, message));
        }
        let mut on_nodes = self.node_pins().await?;
        on_nodes.retain(&is_freed);

        let retry = Retry::within(COMMAND_PATIENCE);
        let (mut freed, receipt) = loop {
            let mut transaction = Transaction::over_all(&self.table).await?;
            let mut freed = transaction.all_pins()?;
            freed.retain(&is_freed);
            if freed.is_empty() && accounts.is_empty() {
                break (freed, None);
            }
            for pin in &freed {
                free(&mut transaction, pin)?;
            }
            for account in accounts {
                assign(&mut transaction, account)?;
            }
            if let Some(receipt) = transaction.commit_and_announce().await? {
                break (freed, Some(receipt));
            }
            retry.pause().await?;
        };

        // The graph comes last, so that a failure leaves names pinned and not free. Running this again finishes it.
        if let Some(nodes) = &self.nodes {
            nodes.release(on_nodes.clone()).await?;
        }
        freed.extend(on_nodes);
        self.cache.follower.catch_up().await;
        self.table.confirm(receipt, freed).await
    }

    async fn node_pins(&self) -> Result<Vec<NamePin>, StoreError> {
        match &self.nodes {
            Some(nodes) => nodes.all().await,
            None => Ok(Vec::new()),
        }
    }
}

impl PinnedAccount {
    /// Returns the account's name as [`Profile::MemoryCore`](crate::Profile::MemoryCore) maps it to a user id.
    pub fn mapped_id(&self) -> Option<String> {
        self.name.as_deref().map(mapped)
    }

    /// Lists the pins that the account needs: one on its name, and one on each reserved name.
    fn pins(&self) -> impl Iterator<Item = NamePin> {
        self.name.iter().chain(&self.reserved).map(|name| NamePin {
            name: name.clone(),
            issuer: self.issuer.clone(),
            subject: self.subject.clone(),
        })
    }

    /// Adds `name` to the reserved names, unless the account holds that id already.
    fn reserve(&mut self, name: String) {
        let mut held = self.name.iter().chain(&self.reserved);
        if !held.any(|held| is_same_id(held, &name)) {
            self.reserved.push(name);
        }
    }
}

/// Whether two names are equal, or one is the other as a profile maps it.
fn is_same_id(one: &str, other: &str) -> bool {
    one == other || mapped(one) == other || one == mapped(other)
}

/// Indexes the pins of `accounts` by name and by mapped name.
fn pins_by_id(accounts: &[PinnedAccount]) -> HashMap<String, Vec<NamePin>> {
    let mut pins: HashMap<String, Vec<NamePin>> = HashMap::new();
    for pin in accounts.iter().flat_map(PinnedAccount::pins) {
        pins.entry(mapped(&pin.name)).or_default().push(pin.clone());
        pins.entry(pin.name.clone()).or_default().push(pin);
    }
    pins
}

/// Whether `new_pins` give the name of the pin `old` to other accounts only.
fn is_displaced(old: &NamePin, new_pins: &HashMap<String, Vec<NamePin>>) -> bool {
    let on_same_id = new_pins
        .get(&old.name)
        .or_else(|| new_pins.get(&mapped(&old.name)));
    let Some(on_same_id) = on_same_id else {
        return false;
    };
    !on_same_id
        .iter()
        .any(|new| new.belongs_to(&old.issuer, &old.subject))
}

/// Takes one name from its account. The account's other names stay, so that a denial of one of them does too.
fn free(transaction: &mut Transaction<'_>, pin: &NamePin) -> Result<(), StoreError> {
    let mut record = transaction.record(&pin.issuer, &pin.subject)?;
    record.name.take_if(|name| *name == pin.name);
    record.aliases.retain(|alias| *alias != pin.name);
    transaction.set_record(&pin.issuer, &pin.subject, &record);
    transaction.remove_pin(pin)
}

/// Replaces an account's record and adds its pins. The name that it had before becomes an alias.
fn assign(transaction: &mut Transaction<'_>, account: &PinnedAccount) -> Result<(), StoreError> {
    let earlier = transaction.record(&account.issuer, &account.subject)?.name;
    let mut record = Record {
        name: account.name.clone(),
        aliases: Vec::new(),
    };
    for name in account
        .aliases
        .iter()
        .chain(&account.reserved)
        .chain(&earlier)
    {
        record.add_alias(name);
    }
    transaction.set_record(&account.issuer, &account.subject, &record);
    for pin in account.pins() {
        transaction.add_pin(pin)?;
    }
    Ok(())
}

/// Checks that a list of accounts is complete and does not contradict itself.
fn check(accounts: &[PinnedAccount]) -> Result<(), StoreError> {
    let mut listed_accounts = HashSet::new();
    let mut listed_names = HashSet::new();
    for (index, account) in accounts.iter().enumerate() {
        let mut texts = [&account.issuer, &account.subject]
            .into_iter()
            .chain(&account.name)
            .chain(&account.aliases)
            .chain(&account.reserved);
        let fault = if texts.any(|text| text.trim().is_empty()) {
            "has an empty name, issuer or subject: fill it in"
        } else if !listed_accounts.insert((&account.issuer, &account.subject)) {
            "repeats an account: list each once"
        } else if !account
            .pins()
            .all(|pin| listed_names.insert((pin.name, pin.issuer)))
        {
            "has a name that is listed already for this issuer: give each name to one subject"
        } else if account.aliases.len() > MOST_ALIASES {
            "has more than 32 aliases: drop some"
        } else {
            continue;
        };
        let message = format!("entry {} ({:?}) {fault}", index + 1, account.subject);
        return Err(StoreError::new(ErrorKind::InvalidInput, message));
    }
    Ok(())
}
