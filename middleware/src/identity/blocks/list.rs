//! The stored list of blocks, the changes to it, and an index that says whether a caller is blocked.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use unicase::UniCase;

use crate::base::clock;
use crate::identity::Identity;
use crate::identity::owner::SeatOwner;
use crate::identity::unknown::ClaimKind;
use crate::store::{ErrorKind, StoreError};

const FORMAT_VERSION: u64 = 1;

/// The latest block of one user, which is in force or has been lifted.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Block {
    /// The user's name, as [`Identity::name`] gives it.
    pub user: String,
    /// The issuer and subject of each of their accounts, which a rename does not change.
    pub accounts: Vec<(String, String)>,
    /// Whether the block is in force. Once it is lifted, the entry stays, so that no older copy brings the block back.
    pub in_force: bool,
    /// In Unix milliseconds, and later than the change before it whatever the clock says.
    changed_at: u64,
}

impl Block {
    /// Returns when the block was set or lifted.
    pub fn changed_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.changed_at)
    }
}

/// One change for [`UserBlocks::apply`](super::UserBlocks::apply).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum BlockChange {
    /// Blocks a user. A block that is in force already keeps its accounts, and gains these.
    Block {
        /// The name to refuse.
        user: String,
        /// The issuer and subject of each account to refuse under any name.
        accounts: Vec<(String, String)>,
    },
    /// Lifts a user's block.
    Unblock {
        /// The name that was blocked.
        user: String,
    },
    /// Sets a block from a backup again, if it was in force then and the store has no later entry for its user.
    Restore(Block),
}

/// The stored document.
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
    /// Parses the stored list. `place` says where it came from, for the error.
    pub fn parse(bytes: &[u8], place: impl Display) -> Result<Self, StoreError> {
        let damaged = || {
            let fix = "upgrade Seatgate, or move it away and run `seatgate restore`";
            let message =
                format!("the user blocks in {place} are damaged, or from a later release: {fix}");
            StoreError::new(ErrorKind::Damaged, message)
        };
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let list: Self =
            serde_json::from_slice(text).map_err(|error| damaged().caused_by(error))?;
        if list.format_version != FORMAT_VERSION {
            return Err(damaged());
        }
        Ok(list)
    }

    /// Adds the entries of `seen` that this list has lost, and returns whether there were any. It lifts no block, and
    /// sets none that this list has as lifted later.
    pub fn recover(&mut self, seen: &Self) -> bool {
        let restores = seen.blocks.iter().cloned().map(BlockChange::Restore);
        let mut recovered = self.apply(&restores.collect::<Vec<_>>());
        // The entry of a lifted block keeps a replica that missed the lifting from setting the block again.
        let mut users: HashSet<String> = self.blocks.iter().map(|it| it.user.clone()).collect();
        for block in &seen.blocks {
            if users.insert(block.user.clone()) {
                self.blocks.push(block.clone());
                recovered += 1;
            }
        }
        recovered > 0
    }

    /// Serializes the list for the store.
    pub fn to_text(&self) -> String {
        format!("{:#}\n", serde_json::json!(self))
    }

    /// Applies `changes` in order, and returns how many took effect. A changed user's entry moves to the end.
    pub fn apply(&mut self, changes: &[BlockChange]) -> usize {
        // A list that was edited by hand may have several entries for one user.
        let mut positions: HashMap<String, Vec<usize>> = HashMap::new();
        for (position, block) in self.blocks.iter().enumerate() {
            positions
                .entry(block.user.clone())
                .or_default()
                .push(position);
        }
        let mut slots: Vec<Option<Block>> = self.blocks.drain(..).map(Some).collect();
        let mut applied = 0;
        for change in changes {
            let own_positions = positions.entry(change.user().to_owned()).or_default();
            let earlier: Vec<&Block> = own_positions
                .iter()
                .filter_map(|position| slots[*position].as_ref())
                .collect();
            let Some(block) = change.next_entry(&earlier) else {
                continue;
            };
            for position in own_positions.drain(..) {
                slots[position] = None;
            }
            own_positions.push(slots.len());
            slots.push(Some(block));
            applied += 1;
        }
        self.blocks = slots.into_iter().flatten().collect();
        applied
    }
}

impl BlockChange {
    fn user(&self) -> &str {
        match self {
            Self::Block { user, .. } | Self::Unblock { user } => user,
            Self::Restore(block) => &block.user,
        }
    }

    /// Returns the entry that replaces the user's `earlier` ones, or `None` if they stay.
    fn next_entry(&self, earlier: &[&Block]) -> Option<Block> {
        let last_change = earlier.iter().map(|block| block.changed_at).max();
        let (mut accounts, in_force) = match self {
            Self::Block { accounts, .. } => (accounts.clone(), true),
            Self::Unblock { .. } => (Vec::new(), false),
            Self::Restore(block) if block.in_force && last_change < Some(block.changed_at) => {
                return Some(block.clone());
            }
            Self::Restore(_) => return None,
        };
        for block in earlier {
            if block.in_force {
                accounts.extend_from_slice(&block.accounts);
            }
        }
        accounts.sort();
        accounts.dedup();

        let since_epoch = clock::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut changed_at = since_epoch.as_millis() as u64;
        if let Some(last_change) = last_change {
            changed_at = changed_at.max(last_change.saturating_add(1));
        }
        Some(Block {
            user: self.user().to_owned(),
            accounts,
            in_force,
            changed_at,
        })
    }
}

/// The blocks in force, laid out for look-ups.
#[derive(Debug, Default)]
pub(super) struct Index {
    /// For each blocked subject, the issuers at which it is blocked.
    subjects: HashMap<String, Vec<String>>,
    /// For each blocked name, case-folded, the issuers at which its account is known.
    names: HashMap<String, Vec<String>>,
    /// Whether some block knows no account, only a name.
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

    /// Whether `caller` is blocked.
    ///
    /// At an issuer where a blocked user's account is known, only the subject counts, so that the name can pass to
    /// someone new. At other issuers the name counts. A caller whose login is unknown could have any name, so a block
    /// that knows only a name refuses them too.
    pub fn is_blocked(&self, caller: &Identity) -> bool {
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
            || caller.owner().is_some_and(|owner| self.has_owner(owner))
    }

    /// Whether a seat's `owner` is blocked, under their name or under one of their accounts.
    pub fn has_owner(&self, owner: &SeatOwner) -> bool {
        let is_blocked_account = |(issuer, subject): &(String, String)| {
            self.subjects
                .get(subject)
                .is_some_and(|issuers| issuers.contains(issuer))
        };
        if owner.accounts.iter().any(is_blocked_account) {
            return true;
        }
        // As for a caller, the name does not count where both accounts are known and differ.
        let name = UniCase::new(&owner.user).to_folded_case();
        self.names.get(&name).is_some_and(|issuers| {
            let mut accounts = owner.accounts.iter();
            !accounts.any(|(issuer, _)| issuers.contains(issuer))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::principal::Principal;
    use crate::identity::test_support::identity;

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

    fn block(user: &str, subject: &str) -> BlockChange {
        BlockChange::Block {
            user: user.into(),
            accounts: vec![("issuer".into(), subject.into())],
        }
    }

    fn unblock(user: &str) -> BlockChange {
        BlockChange::Unblock { user: user.into() }
    }

    #[test]
    fn an_older_copy_neither_lifts_a_block_nor_brings_one_back() {
        let mut list = List::default();
        list.apply(&[block("alice", "1"), unblock("bob")]);
        let copy: Vec<_> = list
            .blocks
            .iter()
            .cloned()
            .map(BlockChange::Restore)
            .collect();
        assert_eq!(list.apply(&copy), 0);

        list.apply(&[unblock("alice"), block("bob", "2")]);
        let expected = list.clone();
        assert_eq!(list.apply(&copy), 0);
        assert_eq!(list, expected);
        assert_eq!(List::default().apply(&copy), 1);
    }

    #[test]
    fn a_block_keeps_its_accounts_until_it_is_lifted() {
        let subjects = |list: &List| -> Vec<String> {
            assert_eq!(list.blocks.len(), 1);
            list.blocks[0]
                .accounts
                .iter()
                .map(|it| it.1.clone())
                .collect()
        };
        let mut list = List::default();
        let changes = [
            block("alice", "2"),
            block("alice", "1"),
            block("alice", "2"),
        ];
        assert_eq!(list.apply(&changes), 3);
        assert_eq!(subjects(&list), ["1", "2"]);

        list.apply(&[unblock("alice"), block("alice", "3")]);
        assert_eq!(subjects(&list), ["3"]);
    }

    #[test]
    fn a_block_follows_the_account_at_its_issuer_and_the_name_elsewhere() {
        let mut list = List::default();
        list.apply(&[block("alice", "1"), block("bob", "2"), unblock("bob")]);
        let index = Index::of(&list);
        for (issuer, subject, name, is_blocked) in [
            ("issuer", "1", "renamed", true),
            ("issuer", "9", "alice", false),
            ("other", "9", "ALICE", true),
            ("other", "1", "carol", false),
            ("issuer", "2", "bob", false),
        ] {
            let caller = identity(Principal::new(issuer, subject, name));
            assert_eq!(index.is_blocked(&caller), is_blocked, "{issuer} {name}");
        }
    }

    #[test]
    fn a_change_is_later_than_the_one_before_whatever_the_clock_says() {
        let mut list = List::default();
        list.apply(&[block("alice", "1")]);
        list.blocks[0].changed_at = 1 << 60;
        list.apply(&[unblock("alice")]);
        assert_eq!(list.blocks[0].changed_at, (1 << 60) + 1);
    }
}
