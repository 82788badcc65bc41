//! Tests of the store, and a backend in memory that can fail as Redis does.

mod files;
mod following;
mod log;
mod records;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::backend::{Backend, Outcome, Page, StoreFuture, Swap, WRITE_COUNT_KEY};
use super::table::Table;
use super::{ErrorKind, StoreError, Unconfirmed};

/// Small, so that every scan has several pages.
const PAGE_SIZE: usize = 3;

pub(crate) type Content = BTreeMap<String, Bytes>;

/// A table in memory. Clones share it, as processes share a Redis.
#[derive(Clone, Default)]
pub(crate) struct MemoryBackend(Arc<Mutex<Memory>>);

#[derive(Default)]
struct Memory {
    content: Content,
    failure: Option<ErrorKind>,
    lacks_replica: bool,
    calls: usize,
}

impl MemoryBackend {
    /// A handle of its own on the table, as another process would have.
    pub fn table(&self) -> Table {
        self.table_stamped_at("stamp")
    }

    pub fn table_stamped_at(&self, stamp_key: &'static str) -> Table {
        Table::new(self.clone(), stamp_key)
    }

    pub fn set_down(&self, is_down: bool) {
        self.fail_with(is_down.then_some(ErrorKind::Unavailable));
    }

    pub fn fail_with(&self, failure: Option<ErrorKind>) {
        self.0.lock().failure = failure;
    }

    pub fn lose_replica(&self) {
        self.0.lock().lacks_replica = true;
    }

    pub fn snapshot(&self) -> Content {
        self.0.lock().content.clone()
    }

    pub fn roll_back(&self, snapshot: &Content) {
        self.0.lock().content.clone_from(snapshot);
    }

    pub fn flush(&self) {
        self.roll_back(&Content::new());
    }

    /// Sets a key as an earlier release or a person would, with no entry in the log.
    pub fn set(&self, key: &str, value: &str) {
        let value = value.to_owned().into();
        self.0.lock().content.insert(key.to_owned(), value);
    }

    pub fn unset(&self, key: &str) {
        self.0.lock().content.remove(key);
    }

    /// How many round trips have been made.
    pub fn calls(&self) -> usize {
        self.0.lock().calls
    }

    /// Yields before and after `work`, so that concurrent callers interleave as they would over a network.
    fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Memory) -> T + Send + 'static,
    ) -> StoreFuture<'_, T> {
        Box::pin(async move {
            tokio::task::yield_now().await;
            let answer = {
                let mut memory = self.0.lock();
                memory.calls += 1;
                match memory.failure {
                    Some(kind) => Err(StoreError::new(kind, "the memory failed")),
                    None => Ok(work(&mut memory)),
                }
            };
            tokio::task::yield_now().await;
            answer
        })
    }
}

impl Backend for MemoryBackend {
    fn place(&self) -> String {
        "memory".to_owned()
    }

    fn read(&self, keys: Vec<String>) -> StoreFuture<'_, Vec<Option<Bytes>>> {
        self.call(move |memory| {
            keys.iter()
                .map(|key| memory.content.get(key).cloned())
                .collect()
        })
    }

    fn scan(&self, prefix: String, cursor: Option<String>) -> StoreFuture<'_, Page> {
        self.call(move |memory| {
            let mut entries = memory
                .content
                .range(cursor.unwrap_or_default()..)
                .filter(|(key, _)| key.starts_with(&prefix))
                .map(|(key, value)| (key.clone(), value.clone()));
            Page {
                entries: entries.by_ref().take(PAGE_SIZE).collect(),
                next: entries.next().map(|(key, _)| key),
            }
        })
    }

    fn swap(&self, mut swaps: Vec<Swap>) -> StoreFuture<'_, Outcome> {
        self.call(move |memory| {
            let content = &mut memory.content;
            for swap in &swaps {
                if content.get(&swap.key) != swap.old.as_ref() {
                    return Outcome::Conflict(swap.key.clone());
                }
            }
            swaps.retain(Swap::is_change);
            for swap in swaps {
                match swap.new {
                    Some(new) => content.insert(swap.key, new),
                    None => content.remove(&swap.key),
                };
            }
            let count = content.entry(WRITE_COUNT_KEY.into()).or_insert("0".into());
            *count = (serde_json::from_slice::<u64>(count).unwrap() + 1)
                .to_string()
                .into();
            Outcome::Done(())
        })
    }

    fn confirm(&self, key: String, value: Bytes) -> StoreFuture<'_, Option<Unconfirmed>> {
        self.call(move |memory| {
            assert_eq!(memory.content.get(&key), Some(&value));
            memory
                .lacks_replica
                .then(|| Unconfirmed("a replica is missing".into()))
        })
    }
}

fn swap(key: &str, old: Option<&'static str>, new: Option<&'static str>) -> Swap {
    Swap {
        key: key.to_owned(),
        old: old.map(Bytes::from),
        new: new.map(Bytes::from),
    }
}

/// Makes the swap that sets `key` to `value`, whatever it holds now.
async fn overwrite(table: &Table, key: &str, value: &str) -> Vec<Swap> {
    vec![Swap {
        key: key.to_owned(),
        old: table.get(key).await.unwrap(),
        new: Some(value.to_owned().into()),
    }]
}

async fn announce(table: &Table, key: &str, value: &str) {
    let outcome = table.announce(overwrite(table, key, value).await).await;
    assert!(outcome.unwrap().done().is_some());
}

async fn write_quietly(table: &Table, key: &str, value: &str) {
    let outcome = table
        .write_quietly(overwrite(table, key, value).await)
        .await;
    assert_eq!(outcome, Ok(Outcome::Done(())));
}
