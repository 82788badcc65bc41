//! Remembers the ids of assertions until they expire, so that each works once on all replicas.
//!
//! Each client, and each person of an identity assertion, has a bounded number of records of their
//! own. So nobody can use up another's room, and no id is forgotten early.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Grants;
use super::assertion::Assertion;
use super::keys::encode;
use super::storage::{SPENT_PREFIX, to_text};
use crate::base::clock;
use crate::base::digest::sha256;
use crate::outbound::client::LEEWAY;
use crate::store::backend::Swap;
use crate::store::retry::{REQUEST_PATIENCE, Retry};
use crate::store::{ErrorKind, StoreError};

const VERSION: u64 = 1;
/// Over how many records one subject's ids are spread, so that concurrent requests seldom conflict.
const RECORDS_EACH: u8 = 64;
const MOST_IN_A_RECORD: usize = 256;

/// Some of the ids of one subject's assertions.
#[derive(Deserialize, Serialize)]
#[serde(tag = "kind", rename = "assertions")]
pub(super) struct SpentIds {
    version: u64,
    /// For the digest of each id, until when it is remembered, in Unix seconds.
    ids: BTreeMap<String, u64>,
}

/// What came of spending an assertion.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Spending {
    /// It had not been used before, and now has been.
    First,
    Repeated,
    /// Its subject has used too many that have not expired yet.
    TooMany,
}

impl SpentIds {
    pub fn parse(text: &[u8]) -> Result<Self, StoreError> {
        match serde_json::from_slice::<Self>(text) {
            Ok(record) if record.version == VERSION => Ok(record),
            _ => Err(StoreError::new(
                ErrorKind::Damaged,
                "a list of used assertions is damaged, or was written by a later release: upgrade seatgate",
            )),
        }
    }

    /// Returns when the last of the ids may be forgotten.
    pub fn expires_at(&self) -> u64 {
        self.ids.values().copied().max().unwrap_or_default()
    }

    fn add(&mut self, id: &str, until: u64) -> Spending {
        let now = clock::unix();
        self.ids.retain(|_, until| *until > now);
        if self.ids.contains_key(id) {
            return Spending::Repeated;
        }
        if self.ids.len() >= MOST_IN_A_RECORD {
            return Spending::TooMany;
        }
        self.ids.insert(id.to_owned(), until);
        Spending::First
    }
}

impl Grants {
    /// Records that `assertion` has been used. Of all who try that with one assertion, one is first.
    pub(super) async fn spend(&self, assertion: &Assertion<'_>) -> Result<Spending, StoreError> {
        let subject = sha256(format!("{}\0{}", assertion.issuer, assertion.subject));
        let digest = sha256(assertion.id);
        let number = digest[31] % RECORDS_EACH;
        let key = format!("{SPENT_PREFIX}{}.{number}", encode(&subject[..18]));
        let id = encode(&digest[..12]);
        // A replica whose clock is behind accepts the assertion for longer.
        let until = assertion.expires_at + LEEWAY.as_secs();

        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            let old = self.0.store.get(&key).await?;
            let mut record = match &old {
                Some(text) => SpentIds::parse(text)?,
                None => SpentIds {
                    version: VERSION,
                    ids: BTreeMap::new(),
                },
            };
            let spending = record.add(&id, until);
            if spending != Spending::First {
                return Ok(spending);
            }
            if old.is_none() {
                self.records().table.begin_log().await?;
            }
            let swap = Swap {
                key: key.clone(),
                old,
                new: Some(to_text(&record)),
            };
            if self.records().write_quietly(swap).await? {
                return Ok(spending);
            }
            retry.pause().await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::store::tests::MemoryBackend;

    fn assertion<'a>(subject: &'a str, id: &'a str) -> Assertion<'a> {
        Assertion {
            issuer: "https://auth.example.com",
            subject,
            id,
            expires_at: clock::unix() + 60,
        }
    }

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        let text = include_str!("fixtures/assertions-1.json").trim_end();
        let record = SpentIds::parse(text.as_bytes()).unwrap();
        assert_eq!(record.expires_at(), 1_798_761_690);
        assert_eq!(to_text(&record), text);
    }

    #[tokio::test(start_paused = true)]
    async fn one_of_several_replicas_is_first() {
        let backend = MemoryBackend::default();
        let replicas = [(); 4].map(|()| Grants::new(backend.table()));
        let alices = assertion("alice", "1");
        let attempts = replicas.iter().map(|replica| replica.spend(&alices));
        let mut outcomes = futures_util::future::try_join_all(attempts).await.unwrap();
        outcomes.retain(|outcome| *outcome != Spending::Repeated);
        assert_eq!(outcomes, [Spending::First]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_record_forgets_nothing_and_holds_up_nobody_else() {
        let grants = Grants::new(MemoryBackend::default().table());
        let ids: Vec<String> = (0..)
            .map(|number: u32| number.to_string())
            .filter(|id| sha256(id)[31].is_multiple_of(RECORDS_EACH))
            .take(MOST_IN_A_RECORD + 1)
            .collect();
        let spend = async |subject, id| grants.spend(&assertion(subject, id)).await.unwrap();
        for id in &ids[1..] {
            assert_eq!(spend("alice", id).await, Spending::First);
        }
        assert_eq!(spend("alice", &ids[0]).await, Spending::TooMany);
        assert_eq!(spend("alice", &ids[1]).await, Spending::Repeated);
        assert_eq!(spend("bob", &ids[0]).await, Spending::First);
        tokio::time::sleep(Duration::from_secs(120)).await;
        assert_eq!(spend("alice", &ids[0]).await, Spending::First);
    }
}
