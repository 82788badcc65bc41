//! The stored list of blocks, and whom it holds for.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use unicase::UniCase;

use super::BlockError;
use crate::base::clock;
use crate::identity::Identity;
use crate::identity::unknown::ClaimKind;

const FORMAT_VERSION: u64 = 1;

/// The operator's latest word on one user.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Block {
    /// As [`Identity::name`] has it.
    pub user: String,
    /// The issuer and subject of each of their accounts, which a rename does not change.
    pub accounts: Vec<(String, String)>,
    /// False once it is lifted. The entry stays, so that no older copy brings it back.
    pub in_force: bool,
    /// In Unix milliseconds, and later than the change before it whatever the clock says.
    changed_at: u64,
}

impl Block {
    /// When it was set or lifted.
    pub fn changed_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.changed_at)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct List {
    format_version: u64,
    pub blocks: Vec<Block>,
}

impl Default for List {
    fn default() -> Self {
        Self {
            format_version: FORMAT_VERSION,
            blocks: Vec::new(),
        }
    }
}

impl List {
    pub fn parse(bytes: &[u8], place: &str) -> Result<Self, BlockError> {
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let list = serde_json::from_slice(text)
            .ok()
            .filter(|list: &Self| list.format_version == FORMAT_VERSION);
        list.ok_or_else(|| {
            let fix = "upgrade Seatgate, or move it away and run `seatgate restore`";
            BlockError::Damaged(format!(
                "the user blocks in {place} are damaged, or from a later release: {fix}"
            ))
        })
    }

    /// Keeps the accounts that a block in force has already.
    pub fn set(&mut self, user: &str, accounts: &[(String, String)], in_force: bool) {
        let now = clock::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_millis() as u64;
        let mut block = Block {
            user: user.to_owned(),
            accounts: accounts.to_vec(),
            in_force,
            changed_at: now,
        };
        for earlier in self.blocks.extract_if(.., |earlier| earlier.user == user) {
            block.changed_at = now.max(earlier.changed_at.saturating_add(1));
            block
                .accounts
                .extend(earlier.accounts.into_iter().filter(|_| earlier.in_force));
        }
        block.accounts.sort();
        block.accounts.dedup();
        self.blocks.push(block);
    }

    /// Takes in each of `others` that is in force, unless this list has a later word on its user.
    pub fn merge(&mut self, others: &[Block]) -> usize {
        let known: HashMap<&str, u64> = self
            .blocks
            .iter()
            .map(|block| (&*block.user, block.changed_at))
            .collect();
        let is_news =
            |block: &&Block| block.in_force && known.get(&*block.user) < Some(&block.changed_at);
        let news: Vec<Block> = others.iter().filter(is_news).cloned().collect();
        self.blocks
            .retain(|block| news.iter().all(|new| new.user != block.user));
        self.blocks.extend_from_slice(&news);
        news.len()
    }
}

/// The blocks in force, laid out for look-ups.
#[derive(Debug, Default)]
pub(super) struct Index {
    /// The issuers of each subject.
    subjects: HashMap<String, Vec<String>>,
    /// For each folded name, the issuers at which its account is known.
    names: HashMap<String, Vec<String>>,
    has_bare_names: bool,
}

impl Index {
    pub fn of(list: &List) -> Self {
        let mut index = Self::default();
        for block in list.blocks.iter().filter(|block| block.in_force) {
            let issuers = index
                .names
                .entry(UniCase::new(&block.user).to_folded_case())
                .or_default();
            for (issuer, subject) in &block.accounts {
                issuers.push(issuer.clone());
                index
                    .subjects
                    .entry(subject.clone())
                    .or_default()
                    .push(issuer.clone());
            }
            index.has_bare_names |= block.accounts.is_empty();
        }
        index
    }

    /// Where a blocked user's account is known, the subject decides, so that the name can pass to someone new. Elsewhere
    /// the name does, and a caller whose login is unknown could have any.
    pub fn holds_for(&self, caller: &Identity) -> bool {
        if self.names.is_empty() {
            return false;
        }
        let is_theirs =
            |issuers: &Vec<String>| issuers.iter().any(|issuer| issuer == caller.issuer());
        let is_named = |name: &str| {
            self.names
                .get(&UniCase::new(name).to_folded_case())
                .is_some_and(|issuers| !is_theirs(issuers))
        };
        self.subjects.get(caller.subject()).is_some_and(is_theirs)
            || is_named(caller.name())
            || (caller.user_id() != caller.name() && is_named(caller.user_id()))
            || caller.aliases().iter().any(|alias| is_named(alias))
            || (self.has_bare_names && caller.principal().unknown(ClaimKind::Login).is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole() {
        let bytes = include_bytes!("fixtures/blocks-1.json");
        let list = List::parse(bytes, "the fixture").unwrap();
        let gist: Vec<_> = list
            .blocks
            .iter()
            .map(|it| (&*it.user, it.accounts.len(), it.in_force))
            .collect();
        assert_eq!(gist, [("alice", 1, true), ("bob", 0, false)]);
        assert_eq!(
            serde_json::json!(list),
            serde_json::from_slice::<serde_json::Value>(bytes).unwrap()
        );
        assert!(List::parse(br#"{"formatVersion":2,"blocks":[]}"#, "").is_err());
    }

    #[test]
    fn an_older_copy_neither_lifts_a_block_nor_brings_one_back() {
        let mut list = List::default();
        list.set("alice", &[], true);
        list.set("bob", &[], false);
        let copy = list.clone();
        list.set("alice", &[], false);
        list.set("bob", &[], true);
        let expected = list.clone();
        assert_eq!((list.merge(&copy.blocks), &list), (0, &expected));
        assert_eq!(List::default().merge(&copy.blocks), 1);
    }
}
