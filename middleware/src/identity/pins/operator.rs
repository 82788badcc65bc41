//! What an operator may see and change. Running gateways notice a change within about a second.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::UserPins;
use super::claim::MOST_ALIASES;
use super::record::{ATTEMPTS, Holder, Record, Transaction, contended};
use super::store::PinError;
use crate::base::status::Finding;
use crate::identity::admission::bare_name;
use crate::identity::names::mapped;

/// An account and its names, each with its source's prefix and before a profile maps it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PinnedAccount {
    /// The name that it enters under. Someone who was only ever denied has none.
    #[serde(deserialize_with = "Option::deserialize")]
    pub name: Option<String>,
    /// See [`Identity::issuer`](crate::Identity::issuer).
    pub issuer: String,
    /// See [`Identity::subject`](crate::Identity::subject).
    pub subject: String,
    /// The other names that it was seen with, which denials match too.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// Names that it once entered under. Data may be filed under them, so nobody else gets them.
    #[serde(default)]
    pub reserved: Vec<String>,
}

impl UserPins {
    /// Every account, by issuer and subject.
    pub async fn accounts(&self) -> Result<Vec<PinnedAccount>, PinError> {
        let stored = Transaction::over_all(&*self.store).await?;
        let mut accounts = BTreeMap::new();
        for (issuer, subject) in stored.accounts()? {
            let Record { name, aliases } = stored.record(&issuer, &subject)?;
            accounts.insert(
                (issuer, subject),
                PinnedAccount {
                    name,
                    aliases,
                    ..PinnedAccount::default()
                },
            );
        }
        for Holder {
            name,
            issuer,
            subject,
        } in stored.all_holders()?
        {
            accounts.entry((issuer, subject)).or_default().reserve(name);
        }
        for Holder {
            name,
            issuer,
            subject,
        } in self.node_pins().await?
        {
            let account = accounts.entry((issuer, subject)).or_default();
            account.name.get_or_insert_with(|| name.clone());
            account.reserve(name);
        }
        let whole = |((issuer, subject), account)| PinnedAccount {
            issuer,
            subject,
            ..account
        };
        Ok(accounts.into_iter().map(whole).collect())
    }

    /// Hands a name or user id, with all that is filed under it, to the next account that signs in with it.
    /// Returns how many accounts held it.
    pub async fn unpin(&self, name: &str) -> Result<usize, PinError> {
        let names = [name, bare_name(name)];
        let is_meant = |holder: &Holder| names.iter().any(|name| is_same_id(name, &holder.name));
        let freed = self.rewrite(is_meant, &[]).await?;
        Ok(freed
            .iter()
            .map(|holder| (&holder.issuer, &holder.subject))
            .collect::<HashSet<_>>()
            .len())
    }

    /// The same for every name that an account at `issuer` holds. Returns how many accounts held one.
    pub async fn unpin_issuer(&self, issuer: &str) -> Result<usize, PinError> {
        let freed = self.rewrite(|holder| holder.issuer == issuer, &[]).await?;
        Ok(freed
            .iter()
            .map(|holder| &holder.subject)
            .collect::<HashSet<_>>()
            .len())
    }

    /// Gives these accounts their names, and takes those names from all others. Returns how many accounts
    /// lost one. A name that an account leaves stays reserved for it.
    pub async fn pin(&self, accounts: &[PinnedAccount]) -> Result<usize, PinError> {
        check(accounts)?;
        let mut owners: HashMap<String, Vec<Holder>> = HashMap::new();
        for holder in accounts.iter().flat_map(PinnedAccount::holds) {
            owners
                .entry(mapped(&holder.name))
                .or_default()
                .push(holder.clone());
            owners.entry(holder.name.clone()).or_default().push(holder);
        }
        let is_displaced = |old: &Holder| {
            let new = owners
                .get(&old.name)
                .or_else(|| owners.get(&mapped(&old.name)));
            new.is_some_and(|new| !new.iter().any(|new| new.is(&old.issuer, &old.subject)))
        };
        let lost = self.rewrite(is_displaced, accounts).await?;
        Ok(lost
            .iter()
            .map(|holder| (&holder.issuer, &holder.subject))
            .collect::<HashSet<_>>()
            .len())
    }

    /// Checks the store without changing it.
    pub async fn diagnose(&self) -> Vec<Finding> {
        let place = self.store.place();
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
        [vec![finding], self.store.diagnose().await].concat()
    }

    /// Ends the holds that `is_freed` picks and adds `accounts`, in one step. Returns the holds that ended.
    async fn rewrite(
        &self,
        is_freed: impl Fn(&Holder) -> bool,
        accounts: &[PinnedAccount],
    ) -> Result<Vec<Holder>, PinError> {
        if self.is_read_only {
            return Err(PinError::Invalid(
                "the user pins were opened read-only".to_owned(),
            ));
        }
        let on_nodes: Vec<Holder> = self
            .node_pins()
            .await?
            .into_iter()
            .filter(&is_freed)
            .collect();
        for _ in 0..ATTEMPTS {
            let mut change = Transaction::over_all(&*self.store).await?;
            let freed: Vec<Holder> = change
                .all_holders()?
                .into_iter()
                .filter(&is_freed)
                .collect();
            freed
                .iter()
                .try_for_each(|holder| free(&mut change, holder))?;
            accounts
                .iter()
                .try_for_each(|account| assign(&mut change, account))?;
            if (freed.is_empty() && accounts.is_empty()) || change.commit().await? {
                // Last, so that a failure leaves names closed and not open. Running it again finishes it.
                if let Some(nodes) = &self.nodes {
                    nodes.release(on_nodes.clone()).await?;
                }
                self.cache.refresh(&*self.store, &mut None).await?;
                return Ok([freed, on_nodes].concat());
            }
        }
        Err(contended())
    }

    async fn node_pins(&self) -> Result<Vec<Holder>, PinError> {
        match &self.nodes {
            Some(nodes) => nodes.all().await,
            None => Ok(Vec::new()),
        }
    }
}

impl PinnedAccount {
    /// Its name as [`Profile::MemoryCore`](crate::Profile::MemoryCore) maps it, where that changes it.
    pub fn mapped_id(&self) -> Option<String> {
        self.name.as_deref().map(mapped)
    }

    fn holds(&self) -> impl Iterator<Item = Holder> {
        let names = self.name.iter().chain(&self.reserved).cloned();
        names.map(|name| Holder {
            name,
            issuer: self.issuer.clone(),
            subject: self.subject.clone(),
        })
    }

    fn reserve(&mut self, name: String) {
        if !self
            .name
            .iter()
            .chain(&self.reserved)
            .any(|held| is_same_id(held, &name))
        {
            self.reserved.push(name);
        }
    }
}

fn is_same_id(one: &str, other: &str) -> bool {
    one == other || mapped(one) == other || one == mapped(other)
}

/// The account's other names stay, so that a denial of one of them does too.
fn free(change: &mut Transaction<'_>, holder: &Holder) -> Result<(), PinError> {
    let mut record = change.record(&holder.issuer, &holder.subject)?;
    record.name.take_if(|name| *name == holder.name);
    record.aliases.retain(|alias| *alias != holder.name);
    change.set_record(&holder.issuer, &holder.subject, &record);
    change.remove_holder(holder)
}

fn assign(change: &mut Transaction<'_>, account: &PinnedAccount) -> Result<(), PinError> {
    let earlier = change.record(&account.issuer, &account.subject)?.name;
    let mut record = Record {
        name: account.name.clone(),
        aliases: Vec::new(),
    };
    account
        .aliases
        .iter()
        .chain(&account.reserved)
        .chain(&earlier)
        .for_each(|name| record.note(name));
    change.set_record(&account.issuer, &account.subject, &record);
    account
        .holds()
        .try_for_each(|holder| change.add_holder(holder))
}

fn check(accounts: &[PinnedAccount]) -> Result<(), PinError> {
    let mut listed = HashSet::new();
    let mut held = HashSet::new();
    for (index, account) in accounts.iter().enumerate() {
        let names = account
            .name
            .iter()
            .chain(&account.aliases)
            .chain(&account.reserved);
        let fault = if names
            .chain([&account.issuer, &account.subject])
            .any(|text| text.trim().is_empty())
        {
            "has an empty name, issuer or subject: fill it in"
        } else if !listed.insert((&account.issuer, &account.subject)) {
            "repeats an account: list each once"
        } else if !account
            .holds()
            .all(|holder| held.insert((holder.name, holder.issuer)))
        {
            "has a name that is listed already for this issuer: give each name to one subject"
        } else if account.aliases.len() > MOST_ALIASES {
            "has more than 32 aliases: drop some"
        } else {
            continue;
        };
        return Err(PinError::Invalid(format!(
            "entry {} ({:?}) {fault}",
            index + 1,
            account.subject
        )));
    }
    Ok(())
}
