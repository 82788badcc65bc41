//! Deciding which name an account gets, and recording that.

use bytes::Bytes;

use super::UserPins;
use super::record::{NamePin, Record, Transaction, account_key, name_key};
use crate::identity::names::{looks_mapped, mapped};
use crate::mcp::refusal::Refusal;
use crate::store::StoreError;
use crate::store::retry::{REQUEST_PATIENCE, Retry};

/// A further alias is refused and none is dropped, because otherwise enough renames would shake off a denial.
pub(super) const MOST_ALIASES: usize = 32;
const LONGEST_SUBJECT: usize = 2048;

/// An account that its source admits, and the name that it has there now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PinRequest<'a> {
    pub issuer: &'a str,
    pub subject: &'a str,
    pub name: &'a str,
    /// Whether accounts at different issuers may share a name.
    pub shared_names: bool,
}

/// Says whether an account is denied. A denied account is recorded, but no name is pinned to it.
pub(super) type Denies<'a> = &'a (dyn Fn(&Record) -> bool + Sync);

/// The outcome of a [`PinRequest`].
pub(super) enum Settled {
    Recorded {
        record: Record,
        /// The record as the store holds it.
        text: Option<Bytes>,
    },
    Refused(Refusal),
}

/// The two user ids that a name can become: the name itself, and the name as a profile maps it.
struct UserIds {
    plain: String,
    mapped: String,
}

impl UserIds {
    fn contains(&self, id: &str) -> bool {
        id == self.plain || id == self.mapped
    }
}

impl PinRequest<'_> {
    /// Whether `record` already says all that this request would record.
    pub(super) fn is_met_by(&self, record: &Record, denies: Denies<'_>) -> bool {
        record.knows(self.name) && (record.name.is_some() || denies(record))
    }

    /// Decides the request against the store, and records the result.
    pub(super) async fn settle(
        self,
        pins: &UserPins,
        denies: Denies<'_>,
    ) -> Result<Settled, StoreError> {
        if self.subject.len() > LONGEST_SUBJECT {
            return Ok(self.unusable(
                "its subject is longer than 2048 bytes",
                "choose another subject_claim",
            ));
        }
        if looks_mapped(self.name) {
            return Ok(self.unusable("it imitates a mapped id", "rename the account"));
        }
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            if let Some(settled) = self.attempt(pins, denies).await? {
                return Ok(settled);
            }
            retry.pause().await?;
        }
    }

    /// Makes one attempt at [`settle`](Self::settle). Returns `None` if another writer came first.
    async fn attempt(
        self,
        pins: &UserPins,
        denies: Denies<'_>,
    ) -> Result<Option<Settled>, StoreError> {
        let ids = UserIds {
            plain: self.name.to_owned(),
            mapped: mapped(self.name),
        };
        let mut on_nodes = Vec::new();
        if let Some(nodes) = &pins.nodes {
            let both = [ids.plain.clone(), ids.mapped.clone()];
            on_nodes = nodes.related_to(self.pin_on(self.name), both).await?;
        }
        let (own_nodes, other_nodes): (Vec<_>, Vec<_>) =
            on_nodes.into_iter().partition(|pin| self.owns(pin));

        let mut keys = vec![
            account_key(self.issuer, self.subject),
            name_key(&ids.plain),
            name_key(&ids.mapped),
        ];
        keys.extend(own_nodes.iter().map(|pin| name_key(&pin.name)));
        let mut transaction = Transaction::over(&pins.table, keys).await?;
        let mut record = transaction.record(self.issuer, self.subject)?;
        if self.is_met_by(&record, denies) {
            let text = transaction.record_text(self.issuer, self.subject);
            return Ok(Some(Settled::Recorded { record, text }));
        }

        if !denies(&record) {
            let earlier_name = earlier_name(&record, &own_nodes, &ids);
            let name = match &earlier_name {
                // The graph knows only a mapped id, and not the name behind it, until the account shows that name.
                Some(earlier) if *earlier != ids.mapped => earlier,
                _ => self.name,
            };
            // The new name of a renamed account is checked too, since an allowlist may have admitted it by that name.
            let holds_it_already = earlier_name.is_some() && name == self.name;
            let mut rival = transaction
                .pins_on(&ids.plain)?
                .into_iter()
                .chain(transaction.pins_on(&ids.mapped)?)
                .chain(other_nodes)
                .find(|other| self.is_rival(other, ids.contains(&other.name), holds_it_already));
            // A name that comes from the graph may meanwhile be someone else's in this store.
            if rival.is_none() && record.name.is_none() && name != self.name {
                rival = transaction
                    .pins_on(name)?
                    .into_iter()
                    .find(|other| self.is_rival(other, other.name == name, true));
            }
            if let Some(rival) = rival {
                return Ok(Some(self.collision(&rival)));
            }
            if record.name.as_deref() != Some(name) {
                transaction.add_pin(self.pin_on(name))?;
                record.set_name(name);
            }
        }

        record.add_alias(self.name);
        for pin in &own_nodes {
            if pin.name != ids.mapped {
                record.add_alias(&pin.name);
            }
        }
        if record.aliases.len() > MOST_ALIASES {
            let fix =
                "go back to an earlier name, or shorten its aliases with `seatgate identity pin`";
            return Ok(Some(
                self.unusable("the account has had too many names", fix),
            ));
        }
        transaction.set_record(self.issuer, self.subject, &record);
        let text = transaction.record_text(self.issuer, self.subject);
        if pins.is_read_only {
            tracing::debug!(received = ?self.name, "this name is new, and a real request would record it");
        } else if transaction.commit(self.issuer, self.subject).await? {
            let name = record.name.as_deref().unwrap_or_default();
            tracing::info!(?name, seen_as = ?self.name, subject = ?self.subject, "recorded an account");
        } else {
            return Ok(None);
        }
        Ok(Some(Settled::Recorded { record, text }))
    }

    /// Whether the pin `other`, on the wanted name in some case, stands in this account's way.
    ///
    /// Another account's pin on the same spelling does, unless names are shared and it is at another issuer. Its pin
    /// on another spelling does too, unless this account `holds_it_already` in its own spelling.
    fn is_rival(&self, other: &NamePin, is_same_spelling: bool, holds_it_already: bool) -> bool {
        if self.owns(other) {
            false
        } else if is_same_spelling {
            !self.shared_names || other.issuer == self.issuer
        } else {
            !holds_it_already
        }
    }

    fn owns(&self, pin: &NamePin) -> bool {
        pin.belongs_to(self.issuer, self.subject)
    }

    /// Makes a pin of `name` to this account.
    fn pin_on(&self, name: &str) -> NamePin {
        NamePin {
            name: name.to_owned(),
            issuer: self.issuer.to_owned(),
            subject: self.subject.to_owned(),
        }
    }

    /// Logs that the name is pinned to `rival`, and refuses the request.
    fn collision(&self, rival: &NamePin) -> Settled {
        let what = if rival.issuer == self.issuer {
            "subject"
        } else {
            "issuer"
        };
        let fix = "rename the account; or, to hand it the id and its data, run `seatgate identity unpin`; after \
                   a change of issuer or subject_claim, move the pins with `seatgate identity pin`";
        let expected = (&rival.issuer, &rival.subject);
        let received = (self.issuer, self.subject);
        tracing::warn!(
            ?expected,
            ?received,
            fix,
            "a user id is taken: {:?} is pinned to another {what}",
            rival.name
        );
        Settled::Refused(Refusal::IdentityCollision)
    }

    /// Logs why the account cannot be pinned, and refuses the request.
    fn unusable(&self, why: &str, fix: &str) -> Settled {
        tracing::info!(received = ?self.name, fix, "a user id is unusable: {why}");
        Settled::Refused(Refusal::UnusableIdentity)
    }
}

/// Finds the name that an account has already: in its record, or else on one of its nodes in the graph. Among nodes,
/// the one that matches its present name comes first.
fn earlier_name(record: &Record, own_nodes: &[NamePin], ids: &UserIds) -> Option<String> {
    if record.name.is_some() {
        return record.name.clone();
    }
    let matching = own_nodes.iter().find(|pin| ids.contains(&pin.name));
    Some(matching.or(own_nodes.first())?.name.clone())
}
