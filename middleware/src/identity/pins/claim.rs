//! Which name an account gets, and what has to be written first.

use super::UserPins;
use super::record::{ATTEMPTS, Holder, Record, Transaction, account_key, contended, name_key};
use super::store::PinError;
use crate::identity::names::{looks_mapped, mapped};
use crate::mcp::refusal::Refusal;

/// One more is refused and none is forgotten, or enough renames would shake off a denial.
pub(super) const MOST_ALIASES: usize = 32;
const LONGEST_SUBJECT: usize = 2048;

/// An account that its source admits, and the name that it has there now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PinRequest<'a> {
    pub issuer: &'a str,
    pub subject: &'a str,
    pub name: &'a str,
    pub shared_names: bool,
}

/// Whether an account is denied. If so it is remembered, and takes no name.
pub(super) type Denies<'a> = &'a (dyn Fn(&Record) -> bool + Sync);

pub(super) enum Settled {
    Recorded(Record),
    Refused(Refusal),
}

impl PinRequest<'_> {
    pub(super) fn is_met_by(&self, record: &Record, denies: Denies<'_>) -> bool {
        record.knows(self.name) && (record.name.is_some() || denies(record))
    }

    pub(super) async fn settle(
        self,
        pins: &UserPins,
        denies: Denies<'_>,
    ) -> Result<Settled, PinError> {
        if self.subject.len() > LONGEST_SUBJECT {
            return Ok(self.unusable(
                "its subject is longer than 2048 bytes",
                "choose another subject_claim",
            ));
        }
        if looks_mapped(self.name) {
            return Ok(self.unusable("it imitates a mapped id", "rename the account"));
        }
        for _ in 0..ATTEMPTS {
            if let Some(settled) = self.attempt(pins, denies).await? {
                return Ok(settled);
            }
        }
        Err(contended())
    }

    /// `None` if another writer came first.
    async fn attempt(
        self,
        pins: &UserPins,
        denies: Denies<'_>,
    ) -> Result<Option<Settled>, PinError> {
        let ids = [self.name.to_owned(), mapped(self.name)];
        let on_nodes = match &pins.nodes {
            Some(nodes) => nodes.around(self.holder(self.name), ids.clone()).await?,
            None => Vec::new(),
        };
        let (own_nodes, other_nodes): (Vec<_>, Vec<_>) =
            on_nodes.into_iter().partition(|pin| self.owns(pin));
        let names = ids.iter().chain(own_nodes.iter().map(|pin| &pin.name));
        let keys = names
            .map(|name| name_key(name))
            .chain([account_key(self.issuer, self.subject)]);
        let mut change = Transaction::over(&*pins.store, keys.collect()).await?;
        let mut record = change.record(self.issuer, self.subject)?;
        if self.is_met_by(&record, denies) {
            return Ok(Some(Settled::Recorded(record)));
        }

        if !denies(&record) {
            // The graph knows a mapped id and not the name behind it, until the account shows that name.
            let had = record.name.clone().or_else(|| {
                let current = own_nodes.iter().find(|pin| ids.contains(&pin.name));
                current.or(own_nodes.first()).map(|pin| pin.name.clone())
            });
            let name = had
                .as_deref()
                .filter(|had| *had != ids[1])
                .unwrap_or(self.name);
            let holders = [
                change.holders(&ids[0])?,
                change.holders(&ids[1])?,
                other_nodes,
            ]
            .concat();
            // The new name of a renamed account counts too, since an allowlist may have let it in by that.
            let is_its_own = had.is_some() && name == self.name;
            let mut rivals = holders
                .into_iter()
                .filter(|other| self.is_rival(other, &ids, is_its_own));
            let mut rival = rivals.next();
            if rival.is_none() && record.name.is_none() && name != self.name {
                let id = [name.to_owned()];
                rival = change
                    .holders(name)?
                    .into_iter()
                    .find(|other| self.is_rival(other, &id, true));
            }
            if let Some(rival) = rival {
                return Ok(Some(self.collision(&rival)));
            }
            if record.name.as_deref() != Some(name) {
                change.add_holder(self.holder(name))?;
                record.hold(name);
            }
        }
        record.note(self.name);
        own_nodes
            .iter()
            .filter(|pin| pin.name != ids[1])
            .for_each(|pin| record.note(&pin.name));
        if record.aliases.len() > MOST_ALIASES {
            let fix =
                "go back to an earlier name, or shorten its aliases with `seatgate identity pin`";
            return Ok(Some(
                self.unusable("the account has had too many names", fix),
            ));
        }
        change.set_record(self.issuer, self.subject, &record);
        if pins.is_read_only {
            tracing::debug!(received = ?self.name, "this name is new, and a real request would record it");
        } else if change.commit().await? {
            let name = record.name.as_deref().unwrap_or_default();
            tracing::info!(?name, seen_as = ?self.name, subject = ?self.subject, "recorded an account");
        } else {
            return Ok(None);
        }
        Ok(Some(Settled::Recorded(record)))
    }

    /// A name in another case is taken too, unless the account held its own spelling already.
    fn is_rival(&self, other: &Holder, ids: &[String], is_its_own: bool) -> bool {
        match (self.owns(other), ids.contains(&other.name)) {
            (true, _) => false,
            (false, true) => !self.shared_names || other.issuer == self.issuer,
            (false, false) => !is_its_own,
        }
    }

    fn owns(&self, holder: &Holder) -> bool {
        holder.is(self.issuer, self.subject)
    }

    fn holder(&self, name: &str) -> Holder {
        Holder {
            name: name.to_owned(),
            issuer: self.issuer.to_owned(),
            subject: self.subject.to_owned(),
        }
    }

    fn collision(&self, rival: &Holder) -> Settled {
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

    fn unusable(&self, why: &str, fix: &str) -> Settled {
        tracing::info!(received = ?self.name, fix, "a user id is unusable: {why}");
        Settled::Refused(Refusal::UnusableIdentity)
    }
}
