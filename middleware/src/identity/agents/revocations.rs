//! Remembers which delegated tokens were revoked before their expiry, in one bounded record for
//! each user.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::envelope::{Envelope, Link};
use super::mint::LONGEST_TTL;
use crate::base::clock;
use crate::store::retry::{REQUEST_PATIENCE, Retry};
use crate::store::{Collection, Record, RecordStore, StoreError, Written};

/// The most unexpired tokens that a record lists.
const MOST_LISTED: usize = 2000;
/// The most of them in one tree, so that a sub-agent cannot end its user's other trees.
const MOST_OF_A_TREE: usize = MOST_LISTED / 2;
/// For how many seconds a token is listed at least, so that every running call finds it there.
const SHORTEST_LISTING: u64 = 60;
/// The key of the record that applies to every user. A user's own key is longer.
const EVERYONE: &str = "all";
/// The expiry of that record.
const NEVER: u64 = u64::MAX;

#[derive(Clone)]
pub(super) struct Revocations {
    store: RecordStore,
    lists: Collection<RevokedTokens>,
}

/// One user's revoked tokens. Times are Unix seconds. It has no owner, so that no command removes
/// it together with a user's other records.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RevokedTokens {
    /// For each token's id: when its chain began, until when it is listed, and the id of the
    /// chain's first token.
    tokens: BTreeMap<String, (u64, u64, String)>,
    /// Every chain that began by this time is revoked. It is set when the list overflows, and by a restore.
    begun_by: u64,
    /// In the record for everyone, a random id of this store. Each token carries it, so that a new
    /// and empty store does not bring back the tokens that an earlier one had revoked.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    store: String,
    expires_at: u64,
}

impl Record for RevokedTokens {
    const KIND: &'static str = "revoked-delegations";

    fn expires_at(&self) -> Option<SystemTime> {
        if self.expires_at == NEVER {
            return None;
        }
        UNIX_EPOCH.checked_add(Duration::from_secs(self.expires_at))
    }
}

impl Revocations {
    pub fn new(store: &RecordStore) -> Self {
        Self {
            store: store.clone(),
            lists: store.collection(),
        }
    }

    pub async fn changed(&self) {
        self.store.changed().await;
    }

    /// Returns the id of the store, and gives it one if it has none.
    pub async fn store_id(&self) -> Result<String, StoreError> {
        if self.for_everyone().await?.is_none() {
            self.change(EVERYONE, |_| {}).await?.log_warning();
        }
        // If the record is gone again, the empty id makes a token that is refused.
        let list = self.for_everyone().await?;
        Ok(list.map(|list| list.store.clone()).unwrap_or_default())
    }

    /// Returns whether a token of the chain `links` is revoked, or was made with another `store`.
    /// It reads the store only for a user's first request, and after a change.
    pub async fn has(
        &self,
        store: &str,
        user: &str,
        began_at: u64,
        links: &[Link],
    ) -> Result<bool, StoreError> {
        let Some(everyone) = self.for_everyone().await? else {
            return Ok(true);
        };
        if everyone.store != store || everyone.has(began_at, links) {
            return Ok(true);
        }
        let list = self.lists.cached_or_absent(user).await?;
        Ok(list.is_some_and(|list| list.has(began_at, links)))
    }

    /// An absence is never cached, since another replica may have just written the record.
    async fn for_everyone(&self) -> Result<Option<Arc<RevokedTokens>>, StoreError> {
        self.lists.cached(EVERYONE).await
    }

    /// Revokes the token of `envelope` and its descendants, on every replica. Returns false if it
    /// was revoked already.
    pub async fn add(&self, envelope: &Envelope) -> Result<bool, StoreError> {
        if self
            .has(
                &envelope.store,
                &envelope.user,
                envelope.began_at,
                &envelope.links,
            )
            .await?
        {
            return Ok(false);
        }
        self.change(&envelope.user, |list| list.add(envelope))
            .await?
            .log_warning();
        Ok(true)
    }

    /// Revokes every token that has been made so far.
    pub async fn add_all(&self) -> Result<Written, StoreError> {
        let now = clock::unix();
        let written = self
            .change(EVERYONE, |list| list.begun_by = list.begun_by.max(now))
            .await?;
        // Times are whole seconds, and a token that is made after this returns must work.
        let since_epoch = clock::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        sleep(
            Duration::from_secs(now + 1)
                .saturating_sub(since_epoch)
                .min(Duration::from_secs(1)),
        )
        .await;
        Ok(written)
    }

    async fn change(
        &self,
        key: &str,
        change: impl Fn(&mut RevokedTokens),
    ) -> Result<Written, StoreError> {
        let retry = Retry::within(REQUEST_PATIENCE);
        let (expires_at, store) = if key == EVERYONE {
            (NEVER, new_store_id())
        } else {
            // No token that exists now outlasts this time.
            (clock::unix() + LONGEST_TTL + 60, String::new())
        };
        loop {
            let Some(mut list) = self.lists.get(key).await? else {
                // Replicas are not told of a new record, so it begins empty and is then replaced.
                let empty = RevokedTokens {
                    expires_at,
                    store: store.clone(),
                    ..RevokedTokens::default()
                };
                if !self.lists.insert(key, &empty).await? {
                    retry.pause().await?;
                }
                continue;
            };
            change(&mut list.record);
            list.record.expires_at = expires_at;
            let written = self.lists.replace(&list).await?;
            if written.value {
                return Ok(written.map(drop));
            }
            retry.pause().await?;
        }
    }
}

/// The id need not be secret. It only has to differ from that of every other store.
fn new_store_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(clock::now()))
}

impl RevokedTokens {
    fn has(&self, began_at: u64, links: &[Link]) -> bool {
        began_at <= self.begun_by || links.iter().any(|link| self.tokens.contains_key(&link.id))
    }

    fn add(&mut self, envelope: &Envelope) {
        let (Some(first), Some(last)) = (envelope.links.first(), envelope.links.last()) else {
            return;
        };
        let now = clock::unix();
        self.tokens.retain(|_, (_, until, _)| *until > now);
        let entry = |until| (envelope.began_at, until, first.id.clone());

        // A revocation never fails for lack of room. Its own tree ends as a whole instead.
        let of_tree = self.tokens.values().filter(|(.., tree)| *tree == first.id);
        if of_tree.count() >= MOST_OF_A_TREE {
            self.tokens.retain(|_, (.., tree)| *tree != first.id);
            let until = now + LONGEST_TTL + SHORTEST_LISTING;
            self.tokens.insert(first.id.clone(), entry(until));
            return;
        }
        let until = envelope.expires_at.max(now + SHORTEST_LISTING);
        self.tokens.insert(last.id.clone(), entry(until));

        // If many trees fill the list, the oldest of them end.
        if self.tokens.len() > MOST_LISTED
            && let Some(oldest) = self.tokens.values().map(|(began_at, ..)| *began_at).min()
        {
            self.begun_by = self.begun_by.max(oldest);
            self.tokens.retain(|_, (began_at, ..)| *began_at > oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::agents::Root;

    fn envelope(number: u64) -> Envelope {
        Envelope {
            root: Root::Token(String::new()),
            user: String::new(),
            resource: String::new(),
            began_at: number,
            store: String::new(),
            expires_at: u64::MAX,
            links: vec![Link {
                id: number.to_string(),
                name: None,
                tools: None,
                scopes: None,
            }],
        }
    }

    #[test]
    fn a_full_list_stays_bounded_and_forgets_no_revocation() {
        let revoked = 1..=MOST_LISTED as u64 + 50;
        let mut list = RevokedTokens::default();
        for number in revoked.clone() {
            list.add(&envelope(number));
        }
        assert_eq!(list.tokens.len(), MOST_LISTED);
        for number in 1..=revoked.end() + 1 {
            let is_listed = list.has(number, &envelope(number).links);
            assert_eq!(is_listed, revoked.contains(&number), "{number}");
        }
    }

    #[test]
    fn a_sub_agent_that_revokes_without_end_ends_only_its_own_tree() {
        let mut list = RevokedTokens::default();
        for number in 0..=MOST_LISTED as u64 {
            let mut child = envelope(200);
            child.links.extend(envelope(1000 + number).links);
            if !list.has(child.began_at, &child.links) {
                list.add(&child);
            }
            assert!(list.has(child.began_at, &child.links));
        }
        assert_eq!(list.tokens.len(), 1);
        assert!(list.has(200, &envelope(200).links));
        assert!(!list.has(100, &envelope(100).links));
    }

    #[test]
    fn the_first_format_is_read() {
        let text = include_str!("fixtures/revoked-1.json");
        let list: RevokedTokens = serde_json::from_str(text).unwrap();
        for (number, is_revoked) in [(100, true), (200, true), (201, false)] {
            assert_eq!(list.has(number, &envelope(number).links), is_revoked);
        }
    }
}
