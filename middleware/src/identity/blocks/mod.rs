//! Users whom an operator has shut out, on every replica and whatever token they hold.

mod list;

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub use self::list::Block;
use self::list::{Index, List};
use super::Identity;
use crate::base::status::Finding;
use crate::mcp::refusal::Refusal;
use crate::store::StoreError;
use crate::store::document::{ReadResult, Store};

const POLL: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// How often a change is made again after another writer came first.
const ATTEMPTS: usize = 100;

/// The blocked users, in a file or in Redis. Give it to [`Sources::user_blocks`](crate::Sources::user_blocks).
///
/// Callers are judged from a copy that follows the store within a second. Nobody enters until it has been read, or while
/// it is damaged. While Redis does not answer, the copy stands. Clones share it.
#[derive(Clone)]
pub struct UserBlocks(Arc<Shared>);

/// Why blocks could not be read or changed. The text names the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BlockError {
    /// The store holds something else.
    #[error("{0}")]
    Damaged(String),
    /// The store is failing. The same call may work later.
    #[error("the user blocks cannot be used: {0}")]
    Unavailable(String),
}

struct Shared {
    store: Store,
    index: ArcSwapOption<Index>,
    /// Whether the store has been tried. It fires again with each change.
    tried: watch::Sender<bool>,
    poller: Once,
}

impl UserBlocks {
    /// In the JSON file at `path`, which the first block creates.
    pub fn file(path: impl AsRef<Path>) -> Self {
        Self::new(Store::File(path.as_ref().into()))
    }

    /// In Redis, for replicas.
    #[cfg(feature = "redis")]
    pub fn in_redis(redis: &crate::store::redis::Redis) -> Self {
        Self::new(Store::Redis(crate::store::document::Hash {
            redis: redis.clone(),
            key: redis.key(&["blocks"]),
        }))
    }

    /// Begins to follow the store now, and not with the first caller, so that an outage before then keeps nobody out.
    /// Call it inside a Tokio runtime.
    pub fn follow(&self) {
        self.0
            .poller
            .call_once(|| drop(tokio::spawn(follow(Arc::downgrade(&self.0)))));
    }

    /// Whether there is a copy to judge callers by.
    pub fn is_ready(&self) -> bool {
        self.0.index.load().is_some()
    }

    /// Refuses the name `user`, and these issuers' subjects under any name. Their open streams and calls end.
    pub async fn block(&self, user: &str, accounts: &[(String, String)]) -> Result<(), BlockError> {
        self.change(|list| list.set(user, accounts, true)).await
    }

    /// Lifts the block of `user`.
    pub async fn unblock(&self, user: &str) -> Result<(), BlockError> {
        self.change(|list| list.set(user, &[], false)).await
    }

    /// Every block, lifted ones too.
    pub async fn list(&self) -> Result<Vec<Block>, BlockError> {
        Ok(self.load().await?.0.blocks)
    }

    /// Sets again those of `blocks` that were in force, unless they have been lifted since. Returns how many were missing.
    pub async fn restore(&self, blocks: &[Block]) -> Result<usize, BlockError> {
        if self.load().await?.0.merge(blocks) == 0 {
            return Ok(0);
        }
        self.change(|list| list.merge(blocks)).await
    }

    /// Checks the store without changing it.
    pub async fn diagnose(&self) -> Vec<Finding> {
        let finding = match self.list().await {
            Ok(blocks) => {
                let count = blocks.iter().filter(|block| block.in_force).count();
                Finding::pass(
                    "user blocks",
                    format!("in {}; in force: {count}", self.0.store),
                )
            }
            Err(error) => Finding::fail(
                "user blocks",
                error.to_string(),
                "mend the store: nobody enters without it",
            ),
        };
        match &self.0.store {
            Store::File(_) => vec![finding],
            #[cfg(feature = "redis")]
            Store::Redis(hash) => [vec![finding], hash.redis.diagnose_durability().await].concat(),
        }
    }

    pub(super) async fn check(&self, caller: &Identity) -> Result<(), Refusal> {
        if !self.is_ready() {
            self.follow();
            let mut tried = self.0.tried.subscribe();
            drop(Box::pin(timeout(LONGEST_WAIT, tried.wait_for(|tried| *tried))).await);
        }
        match self.holds_for(caller) {
            Some(false) => Ok(()),
            Some(true) => {
                let fix = "`seatgate user list` shows the blocks, and `user unblock` lifts one";
                tracing::debug!(received = ?caller.name(), fix, "a caller is blocked");
                Err(Refusal::UserBlocked)
            }
            None => Err(Refusal::StoreUnavailable),
        }
    }

    /// Resolves once `caller` is blocked.
    pub(super) async fn until_blocked(&self, caller: &Identity) {
        let mut changes = self.0.tried.subscribe();
        while self.holds_for(caller) != Some(true) && changes.changed().await.is_ok() {}
    }

    fn holds_for(&self, caller: &Identity) -> Option<bool> {
        self.0
            .index
            .load()
            .as_ref()
            .map(|index| index.holds_for(caller))
    }

    fn new(store: Store) -> Self {
        let (index, tried) = Default::default();
        Self(Arc::new(Shared {
            store,
            index,
            tried,
            poller: Once::new(),
        }))
    }

    async fn load(&self) -> Result<(List, String), BlockError> {
        match self.0.store.read("").await? {
            ReadResult::Found { bytes, version } => {
                Ok((List::parse(&bytes, &self.0.store.to_string())?, version))
            }
            ReadResult::Missing | ReadResult::Unchanged => Ok(Default::default()),
        }
    }

    async fn change<T>(&self, change: impl Fn(&mut List) -> T) -> Result<T, BlockError> {
        let _lock = self.0.store.lock().await?;
        for _ in 0..ATTEMPTS {
            let (mut list, version) = self.load().await?;
            let outcome = change(&mut list);
            if self
                .0
                .store
                .replace(&version, format!("{:#}\n", serde_json::json!(list)).into())
                .await?
            {
                return Ok(outcome);
            }
        }
        Err(BlockError::Unavailable(
            "other commands kept changing them, so run this one again".into(),
        ))
    }
}

async fn follow(shared: Weak<Shared>) {
    let mut known = List::default();
    let mut version = String::new();
    let mut failure = None;
    while let Some(shared) = shared.upgrade() {
        let read = match shared.store.read(&version).await {
            Ok(ReadResult::Found {
                bytes,
                version: latest,
            }) => List::parse(&bytes, &shared.store.to_string()).inspect(|_| version = latest),
            Ok(ReadResult::Missing | ReadResult::Unchanged) => Ok(List::default()),
            Err(error) => Err(error.into()),
        };
        match read {
            Ok(mut list) => {
                // A store that was emptied, or put back from an older copy, lifts no block.
                list.merge(&known.blocks);
                list.blocks.retain(|block| block.in_force);
                if list != known || shared.index.load().is_none() {
                    shared.index.store(Some(Arc::new(Index::of(&list))));
                    shared.tried.send_replace(true);
                }
                (known, failure) = (list, None);
            }
            Err(error) => {
                if matches!(error, BlockError::Damaged(_)) || !shared.store.is_remote() {
                    shared.index.store(None);
                }
                if failure.replace(error.clone()).is_none() {
                    let effect = if shared.index.load().is_some() {
                        "their copy stands"
                    } else {
                        "nobody can enter"
                    };
                    tracing::error!(fix = "run `seatgate doctor`", "{error}; {effect} for now");
                    shared.tried.send_replace(true);
                }
            }
        }
        drop(shared);
        sleep(POLL).await;
    }
}

impl From<StoreError> for BlockError {
    fn from(error: StoreError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl fmt::Debug for UserBlocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UserBlocks")
            .field("store", &self.0.store.to_string())
            .finish_non_exhaustive()
    }
}
