//! Users whom an operator has shut out, on every replica and whatever token they hold.

mod list;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwap;
use bytes::Bytes;
use parking_lot::Mutex;

pub use self::list::{Block, BlockChange};
use self::list::{Index, List};
use super::Identity;
use super::owner::SeatOwner;
use crate::base::status::Finding;
use crate::mcp::refusal::Refusal;
use crate::store::follower::{FollowPolicy, Follower, View};
use crate::store::log::Change;
use crate::store::retry::{COMMAND_PATIENCE, Retry};
use crate::store::table::Table;
use crate::store::{StoreError, Written};

/// The blocked users, in a file or in Redis. Give it to [`Sources::user_blocks`](crate::Sources::user_blocks).
///
/// Callers are judged from a copy in memory, which follows the store within a second. Nobody enters until the store has
/// been read, or while it is damaged. While Redis does not answer, the copy is used. Blocks that the store loses
/// are written back from the copy. Clones share the copy.
#[derive(Clone)]
pub struct UserBlocks {
    table: Table,
    follower: Arc<Follower<BlocksInForce>>,
}

/// The copy in memory.
#[derive(Default)]
struct BlocksInForce {
    /// Every entry that was seen, lifted ones too.
    list: Mutex<List>,
    index: ArcSwap<Index>,
    /// Whether the store lacked some of `list` when it was last read.
    has_lost_entries: AtomicBool,
}

impl UserBlocks {
    /// Keeps blocks in the JSON file at `path`, which the first block creates.
    pub fn file(path: impl AsRef<Path>) -> Self {
        Self::new(Table::document_in_file(path.as_ref()))
    }

    /// Keeps blocks in Redis, where replicas share them.
    #[cfg(feature = "redis")]
    pub fn in_redis(redis: &crate::store::redis::Redis) -> Self {
        Self::new(redis.table(&["blocks"], crate::store::document::STAMP_KEY))
    }

    /// Starts following the store now, and not at the first request, so that an outage before then keeps nobody out.
    ///
    /// # Panics
    ///
    /// Panics outside a Tokio runtime.
    pub fn follow(&self) {
        self.follower.start();
    }

    /// Returns whether there is a copy of the blocks to judge callers by.
    pub fn is_ready(&self) -> bool {
        self.follower.is_usable()
    }

    /// Refuses the name `user`, and each of these pairs of issuer and subject under any name. Their open streams and
    /// calls end. If a Redis replica does not confirm the change, that is logged.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written, or is damaged.
    pub async fn block(&self, user: &str, accounts: &[(String, String)]) -> Result<(), StoreError> {
        let change = BlockChange::Block {
            user: user.to_owned(),
            accounts: accounts.to_vec(),
        };
        self.apply(&[change]).await?.log_warning();
        Ok(())
    }

    /// Lifts the block of `user`. If a Redis replica does not confirm the change, that is logged.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written, or is damaged.
    pub async fn unblock(&self, user: &str) -> Result<(), StoreError> {
        let user = user.to_owned();
        self.apply(&[BlockChange::Unblock { user }])
            .await?
            .log_warning();
        Ok(())
    }

    /// Sets again those of `blocks` that were in force, unless they have been lifted since. Returns how many the store
    /// lacked.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written, or is damaged.
    pub async fn restore(&self, blocks: &[Block]) -> Result<usize, StoreError> {
        let changes: Vec<_> = blocks.iter().cloned().map(BlockChange::Restore).collect();
        Ok(self.apply(&changes).await?.log_warning())
    }

    /// Applies all of `changes` in one write, and returns how many took effect.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written, or is damaged.
    pub async fn apply(&self, changes: &[BlockChange]) -> Result<Written<usize>, StoreError> {
        let retry = Retry::within(COMMAND_PATIENCE);
        loop {
            let old = self.table.document().await?;
            let mut list = parse(old.as_ref(), &self.table)?;
            let applied = list.apply(changes);
            if applied == 0 {
                return self.table.confirm(None, 0).await;
            }
            let new = list.to_text();
            if let Some(receipt) = self.table.replace_document(old, new.into()).await? {
                return self.table.confirm(Some(receipt), applied).await;
            }
            retry.pause().await?;
        }
    }

    /// Lists every block, lifted ones too.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read, or is damaged.
    pub async fn list(&self) -> Result<Vec<Block>, StoreError> {
        let document = self.table.document().await?;
        Ok(parse(document.as_ref(), &self.table)?.blocks)
    }

    /// Checks the store without changing it.
    pub async fn diagnose(&self) -> Vec<Finding> {
        let finding = match self.list().await {
            Ok(blocks) => {
                let count = blocks.iter().filter(|block| block.in_force).count();
                let detail = format!("in {}; in force: {count}", self.table);
                Finding::pass("user blocks", detail)
            }
            Err(error) => Finding::fail(
                "user blocks",
                error.to_string(),
                "repair the block list; until then, a gateway that has no copy of it answers 503 to all requests",
            ),
        };
        [vec![finding], self.table.diagnose().await].concat()
    }

    /// Refuses a caller who is blocked, and every caller while there is no copy of the blocks.
    pub(super) async fn check(&self, caller: &Identity) -> Result<(), Refusal> {
        if !self.is_ready() {
            self.follow();
            // Only the first poll is worth waiting for.
            if self.follower.failure().is_none() {
                Box::pin(self.follower.catch_up()).await;
            }
            if !self.is_ready() {
                return Err(Refusal::StoreUnavailable);
            }
        }
        if self.is_blocked(caller) {
            let fix = "`seatgate user list` shows the blocks, and `user unblock` lifts one";
            tracing::debug!(received = ?caller.name(), fix, "a caller is blocked");
            return Err(Refusal::UserBlocked);
        }
        Ok(())
    }

    /// Resolves once `caller` is blocked.
    pub(super) async fn until_blocked(&self, caller: &Identity) {
        loop {
            // The subscription comes before the check, so that no change is missed.
            let changed = self.follower.changed();
            if self.is_blocked(caller) {
                return;
            }
            changed.await;
        }
    }

    /// Returns whether the person with this name and account is blocked.
    pub(crate) fn has_account(&self, name: &str, issuer: &str, subject: &str) -> bool {
        let person = SeatOwner::new(name, vec![(issuer.to_owned(), subject.to_owned())]);
        self.follower.view().index.load().has_owner(&person)
    }

    fn is_blocked(&self, caller: &Identity) -> bool {
        self.follower.view().index.load().is_blocked(caller)
    }

    fn new(table: Table) -> Self {
        let policy = FollowPolicy {
            subject: "the user blocks",
            consequence: "nobody can enter",
            outlasts_outage: true,
            refuses_rollback: false,
        };
        let follower = Follower::new(table.clone(), BlocksInForce::default(), policy);
        Self {
            table,
            follower: Arc::new(follower),
        }
    }
}

impl View for BlocksInForce {
    async fn update(&self, table: &Table, change: Change) -> Result<bool, StoreError> {
        let mut list = parse(table.document_after(&change).await?.as_ref(), table)?;
        let mut known = self.list.lock();
        // A store that was emptied, or put back from an older copy, lifts no block.
        self.has_lost_entries.store(list.recover(&known), Relaxed);
        if list == *known {
            return Ok(false);
        }
        self.index.store(Arc::new(Index::of(&list)));
        *known = list;
        Ok(true)
    }

    async fn write_back(&self, table: &Table, _mark: Option<&Bytes>) -> Result<(), StoreError> {
        if !self.has_lost_entries.load(Relaxed) {
            return Ok(());
        }
        let old = table.document().await?;
        let mut list = parse(old.as_ref(), table)?;
        let has_recovered = list.recover(&self.list.lock());
        if has_recovered {
            let receipt = table.replace_document(old, list.to_text().into()).await?;
            if receipt.is_none() {
                // Another writer came first, so this is tried again after the next poll.
                return Ok(());
            }
            let fix = "run `seatgate doctor`";
            tracing::warn!(
                fix,
                "{table} had lost user blocks, which this gateway has written back"
            );
        }
        self.has_lost_entries.store(false, Relaxed);
        Ok(())
    }
}

/// Parses the document of `table`. A table without one has no blocks.
fn parse(document: Option<&Bytes>, table: &Table) -> Result<List, StoreError> {
    match document {
        Some(bytes) => List::parse(bytes, table),
        None => Ok(List::default()),
    }
}

impl fmt::Debug for UserBlocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UserBlocks")
            .field("table", &self.table)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::future::join_all;

    use super::*;
    use crate::store::tests::MemoryBackend;

    fn in_force(blocks: &UserBlocks) -> Vec<String> {
        let list = blocks.follower.view().list.lock();
        let blocks = list.blocks.iter().filter(|block| block.in_force);
        blocks.map(|block| block.user.clone()).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn blocks_outlast_an_outage_and_a_flush_but_not_damage() {
        let backend = MemoryBackend::default();
        let blocks = UserBlocks::new(backend.table());
        blocks.follow();
        blocks.block("alice", &[]).await.unwrap();
        blocks.follower.catch_up().await;

        backend.set_down(true);
        tokio::time::sleep(Duration::from_secs(60)).await;
        assert!(blocks.is_ready());
        backend.flush();
        backend.set_down(false);
        blocks.follower.catch_up().await;
        assert!(blocks.is_ready());
        assert_eq!(in_force(&blocks), ["alice"]);

        backend.set("document", "{");
        blocks.follower.catch_up().await;
        assert!(!blocks.is_ready());
        backend.flush();
        blocks.unblock("alice").await.unwrap();
        blocks.follower.catch_up().await;
        assert!(blocks.is_ready() && in_force(&blocks).is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn lost_blocks_are_written_back_but_not_one_that_was_lifted() {
        let backend = MemoryBackend::default();
        let [current, behind, later] = [(); 3].map(|()| UserBlocks::new(backend.table()));
        current.follow();
        for user in ["alice", "bob"] {
            current.block(user, &[]).await.unwrap();
        }
        // This replica is not following, so it misses the lifting of a block.
        let stale = behind.follower.view();
        stale.update(&behind.table, Change::AnyKey).await.unwrap();
        current.unblock("bob").await.unwrap();
        current.follower.catch_up().await;

        backend.flush();
        current.follower.catch_up().await;
        drop(current);
        let written_back = backend.snapshot();
        for blocks in [later, behind] {
            blocks.follow();
            blocks.follower.catch_up().await;
            assert_eq!(in_force(&blocks), ["alice"]);
        }
        assert_eq!(backend.snapshot(), written_back);
    }

    #[tokio::test]
    async fn a_change_that_is_cancelled_midway_overwrites_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("blocks.json");
        let writers = (0..8_u64).map(async |number| {
            let blocks = UserBlocks::file(&path);
            for round in 0..4 {
                let patience = Duration::from_micros(300 * (number + round));
                let _ = tokio::time::timeout(patience, blocks.block("cancelled", &[])).await;
                let user = format!("user-{number}-{round}");
                blocks.block(&user, &[]).await.unwrap();
            }
        });
        join_all(writers).await;
        let mut stored = UserBlocks::file(&path).list().await.unwrap();
        stored.retain(|block| block.user != "cancelled");
        assert_eq!(stored.len(), 32);
    }
}
