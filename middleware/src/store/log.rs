//! A table's change log, which tells followers what changed and whether the table went back in time.
//!
//! | Key | Value |
//! |---|---|
//! | The table's stamp key | The stamp: a random number that every announced write replaces |
//! | `~head` | A [`Head`]: the number and stamp of the latest entry |
//! | `~log:<number>` | An [`Entry`], for each of the last 1,024 announced writes |
//!
//! A follower remembers the last head that it saw. If the log no longer has that entry with that stamp, the table has
//! lost a write, however many were made since.
//!
//! Earlier releases change the stamp and know nothing of the log. So a stamp that differs from the head's means that
//! any key may have changed.

use std::collections::HashSet;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;

use super::backend::{Outcome, Swap, WRITE_COUNT_KEY};
use super::mark::MARK_KEY;
use super::retry::{REQUEST_PATIENCE, Retry, contended};
use super::table::Table;
use super::{StoreError, Written};
use crate::base::clock;

pub(super) const HEAD_KEY: &str = "~head";
pub(super) const LOG_LENGTH: u64 = 1024;
/// How far two machines' clocks may differ, in seconds.
pub(super) const CLOCK_SKEW: u64 = 300;

/// The end of the log.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Head {
    /// Zero until the first restore, and then the time of the latest, in Unix microseconds.
    epoch: u64,
    /// The number of the latest entry. The first is 1.
    number: u64,
    stamp: String,
}

/// One announced write.
#[derive(Deserialize, Serialize)]
struct Entry {
    stamp: String,
    /// In Unix seconds.
    time: u64,
    keys: Vec<String>,
    /// Whether a writer that keeps no log changed the table between the entry before and this one.
    follows_unlogged_write: bool,
}

/// A table's state at one moment, as far as a follower needs to remember it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    pub(super) stamp: Option<Bytes>,
    pub(super) head: Option<Head>,
    pub(super) write_count: u64,
    /// The table's [mark](super::mark), if a follower has left one.
    pub(super) mark: Option<Bytes>,
}

/// What may have changed in a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// Only these keys have changed.
    Keys(Vec<String>),
    /// Something has changed, and it may be any key.
    AnyKey,
    /// The table has no stamp, so nobody can tell. It is empty, or was filled by hand.
    Untracked,
}

/// How a table's present state relates to an earlier [`Position`].
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Unchanged,
    Advanced(Change),
    /// The log no longer reaches back to the position, so a rollback cannot be ruled out or shown.
    TooFarAhead,
    /// The table has lost an announced write that it had at the position.
    RolledBack,
}

/// One key that a write set, and its value. While the table has it, the table has the whole write.
#[derive(Debug)]
#[must_use = "pass it to `confirm`, unless the write need not wait for replicas"]
pub(crate) struct Receipt {
    pub key: String,
    pub value: Bytes,
}

impl Table {
    /// Applies all of `swaps` or none, and adds the keys that changed to the log in the same step.
    pub async fn announce(&self, swaps: Vec<Swap>) -> Result<Outcome<Receipt>, StoreError> {
        self.append(swaps, false).await
    }

    /// Waits for the replicas to have a write, if there was one, and returns `value` as its result. A
    /// replica that lacks the write is a warning, not an error.
    pub async fn confirm<T>(
        &self,
        receipt: Option<Receipt>,
        value: T,
    ) -> Result<Written<T>, StoreError> {
        let mut unconfirmed = None;
        if let Some(Receipt { key, value }) = receipt {
            unconfirmed = self.backend.confirm(key, value).await?;
        }
        Ok(Written { value, unconfirmed })
    }

    /// Adds an entry to the log if it has none, or if its latest is older than the stamp. From then on, followers
    /// notice if the table loses what it holds now.
    pub async fn begin_log(&self) -> Result<(), StoreError> {
        let position = self.position().await?;
        if position.head.is_none() || !position.is_stamp_logged() {
            drop(self.append(Vec::new(), false).await?);
        }
        Ok(())
    }

    /// Logs the end of a restore, and deletes the mark. Followers that saw a rollback then trust the table again.
    pub async fn begin_epoch(&self) -> Result<Receipt, StoreError> {
        let outcome = self.append(Vec::new(), true).await?;
        outcome.done().ok_or_else(contended)
    }

    /// Reads the table's present position.
    pub async fn position(&self) -> Result<Position, StoreError> {
        let keys = [self.stamp_key, HEAD_KEY, WRITE_COUNT_KEY, MARK_KEY].map(String::from);
        let mut values = self.read(keys.into()).await?.into_iter();
        Ok(Position {
            stamp: values.next().flatten(),
            head: parse(values.next().flatten()),
            write_count: parse(values.next().flatten()).unwrap_or(0),
            mark: values.next().flatten(),
        })
    }

    /// Works out what happened between two positions. It reads the log only if their heads differ.
    pub async fn progress(&self, known: &Position, now: &Position) -> Result<Progress, StoreError> {
        // Quiet writes were lost, or a writer that keeps no log was at work.
        let has_unlogged_change = now.write_count < known.write_count
            || (now.stamp != known.stamp && !now.is_stamp_logged());
        if now.head == known.head {
            return Ok(if has_unlogged_change || now.stamp != known.stamp {
                Progress::Advanced(Change::AnyKey)
            } else if now.stamp.is_none() {
                Progress::Advanced(Change::Untracked)
            } else {
                Progress::Unchanged
            });
        }
        let Some(known_head) = &known.head else {
            return Ok(Progress::Advanced(Change::AnyKey));
        };
        let Some(head) = &now.head else {
            return Ok(Progress::RolledBack);
        };
        if let Some(progress) = compare_heads(known_head, head) {
            return Ok(progress);
        }

        let mut entries = self.entries(known_head.number, head.number).await?;
        if !is_entry_of(entries.remove(0).as_ref(), known_head) {
            return Ok(Progress::RolledBack);
        }
        let mut keys = Vec::new();
        for entry in entries {
            match entry {
                Some(entry) if !entry.follows_unlogged_write && !has_unlogged_change => {
                    keys.extend(entry.keys);
                }
                _ => return Ok(Progress::Advanced(Change::AnyKey)),
            }
        }
        Ok(Progress::Advanced(Change::Keys(keys)))
    }

    /// Reads `keys`, and checks in the same step that the table has lost nothing since `known`. `None` if it has, or
    /// if it is marked.
    pub async fn read_unless_rolled_back(
        &self,
        known: &Position,
        mut keys: Vec<String>,
    ) -> Result<Option<Vec<Option<Bytes>>>, StoreError> {
        if let Some(known_head) = &known.head {
            keys.push(entry_key(known_head.number));
            keys.push(HEAD_KEY.to_owned());
        }
        keys.push(MARK_KEY.to_owned());
        let mut values = self.read(keys).await?;
        if values.pop().flatten().is_some() {
            return Ok(None);
        }
        let Some(known_head) = &known.head else {
            return Ok(Some(values));
        };
        let Some(head) = parse::<Head>(values.pop().flatten()) else {
            return Ok(None);
        };
        let entry = parse::<Entry>(values.pop().flatten());
        let is_intact = match compare_heads(known_head, &head) {
            Some(progress) => progress != Progress::RolledBack,
            None => is_entry_of(entry.as_ref(), known_head),
        };
        Ok(is_intact.then_some(values))
    }

    /// Lists the keys of all announced writes since `time`, in Unix seconds. `None` if the log does not have them all.
    pub async fn keys_announced_since(
        &self,
        time: u64,
    ) -> Result<Option<HashSet<String>>, StoreError> {
        let position = self.position().await?;
        if !position.is_stamp_logged() {
            return Ok(None);
        }
        let mut keys = HashSet::new();
        let Some(head) = position.head else {
            return Ok(Some(keys));
        };
        let first = head.number.saturating_sub(LOG_LENGTH) + 1;
        let mut reaches_back = first == 1;
        for entry in self.entries(first, head.number).await? {
            let Some(entry) = entry else {
                return Ok(None);
            };
            if entry.time.saturating_add(CLOCK_SKEW) < time {
                reaches_back = true;
            } else if entry.follows_unlogged_write {
                return Ok(None);
            } else {
                keys.extend(entry.keys);
            }
        }
        Ok(reaches_back.then_some(keys))
    }

    /// Reads the entries from `first` to `last`, both included.
    async fn entries(&self, first: u64, last: u64) -> Result<Vec<Option<Entry>>, StoreError> {
        let values = self.read((first..=last).map(entry_key).collect()).await?;
        Ok(values.into_iter().map(parse).collect())
    }

    /// Applies `swaps` with a new log entry. A conflict over the log itself is retried here.
    async fn append(
        &self,
        swaps: Vec<Swap>,
        begins_epoch: bool,
    ) -> Result<Outcome<Receipt>, StoreError> {
        let retry = Retry::within(REQUEST_PATIENCE);
        let Ok(_turn) = timeout(REQUEST_PATIENCE, self.announcing.lock()).await else {
            return Err(contended());
        };
        let mut changed_keys = Vec::new();
        for swap in &swaps {
            if swap.is_change() {
                changed_keys.push(swap.key.clone());
            }
        }
        loop {
            let (log_swaps, receipt) = self.next_entry(changed_keys.clone(), begins_epoch).await?;
            match self.backend.swap([&swaps[..], &log_swaps].concat()).await? {
                Outcome::Done(()) => return Ok(Outcome::Done(receipt)),
                Outcome::Conflict(key) if log_swaps.iter().any(|swap| swap.key == key) => {
                    retry.pause().await?;
                }
                Outcome::Conflict(key) => return Ok(Outcome::Conflict(key)),
            }
        }
    }

    /// Prepares the swaps that replace the stamp, add an entry for `keys`, and drop the oldest entry.
    async fn next_entry(
        &self,
        keys: Vec<String>,
        begins_epoch: bool,
    ) -> Result<(Vec<Swap>, Receipt), StoreError> {
        let position = self.position().await?;
        let (mut epoch, number) = match &position.head {
            Some(head) => (head.epoch, head.number.saturating_add(1)),
            None => (0, 1),
        };
        if begins_epoch {
            // The new epoch must also be later than the one that was lost, whatever the clock says.
            if let Some(lost) = parse::<Head>(position.mark.clone()) {
                epoch = epoch.max(lost.epoch);
            }
            let now = jiff::Timestamp::now().as_microsecond().unsigned_abs();
            epoch = now.max(epoch.saturating_add(1));
        }
        // The first release counts revoked grants in the stamp, so it has to be a number that Lua holds exactly. When
        // the count jumps by more than that release remembers, or falls, it drops its whole cache.
        let stamp = (getrandom::u64()? >> 12).to_string();
        let entry = Bytes::from(
            json!(Entry {
                stamp: stamp.clone(),
                time: clock::unix(),
                keys,
                follows_unlogged_write: !position.is_stamp_logged(),
            })
            .to_string(),
        );
        let head = Head {
            epoch,
            number,
            stamp: stamp.clone(),
        };

        let slots = vec![
            HEAD_KEY.to_owned(),
            entry_key(number),
            entry_key(number.saturating_sub(LOG_LENGTH)),
        ];
        let old_values = self.read(slots.clone()).await?;
        let new_values = [
            Some(json!(head).to_string().into()),
            Some(entry.clone()),
            None,
        ];
        // Every writer replaces the stamp, so this swap fails if anyone has written since `position` was read.
        let mut swaps = vec![Swap {
            key: self.stamp_key.to_owned(),
            old: position.stamp,
            new: Some(stamp.into()),
        }];
        for ((key, old), new) in slots.into_iter().zip(old_values).zip(new_values) {
            swaps.push(Swap { key, old, new });
        }
        if begins_epoch {
            swaps.push(Swap {
                key: MARK_KEY.to_owned(),
                old: position.mark,
                new: None,
            });
        }
        let receipt = Receipt {
            key: entry_key(number),
            value: entry,
        };
        Ok((swaps, receipt))
    }
}

impl Position {
    /// Whether the latest change of the stamp, if there was any, is in the log.
    pub fn is_stamp_logged(&self) -> bool {
        self.stamp.as_deref() == self.head.as_ref().map(|head| head.stamp.as_bytes())
    }
}

/// Tells from two heads alone what happened between them. `None` if the log has to be read for that.
fn compare_heads(known: &Head, now: &Head) -> Option<Progress> {
    if now.epoch > known.epoch {
        Some(Progress::Advanced(Change::AnyKey))
    } else if now.epoch < known.epoch || now.number < known.number {
        Some(Progress::RolledBack)
    } else if now.number - known.number >= LOG_LENGTH {
        Some(Progress::TooFarAhead)
    } else {
        None
    }
}

fn is_entry_of(entry: Option<&Entry>, head: &Head) -> bool {
    entry.is_some_and(|entry| entry.stamp == head.stamp)
}

pub(super) fn entry_key(number: u64) -> String {
    format!("~log:{number}")
}

/// Damaged bookkeeping counts as absent. Followers take that for a rollback, and the next write replaces it.
pub(super) fn parse<T: DeserializeOwned>(value: Option<Bytes>) -> Option<T> {
    serde_json::from_slice(&value?).ok()
}
