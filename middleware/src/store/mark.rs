//! The mark that a follower leaves in a table which has lost changes, so that every other follower refuses it too.
//!
//! The mark holds what the follower had seen. For a table of records, that is the end of the log, and a restore
//! deletes the mark. A view that judges rollbacks by content, as the seat registry's does, chooses its own text.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::StoreError;
use super::backend::Swap;
use super::log::{Head, Position, Progress, parse};
use super::table::Table;
use crate::base::clock;
use crate::base::status::Finding;

/// The key of the mark.
pub(crate) const MARK_KEY: &str = "~lost";

/// The mark in a table of records.
#[derive(Deserialize, Serialize)]
struct LogMark {
    /// The end of the log that was lost.
    #[serde(flatten)]
    head: Option<Head>,
    /// When the mark was written, in Unix seconds.
    marked_at: u64,
}

impl Table {
    /// Marks the table as having lost the write at `known`, unless it is marked already or has that write again.
    pub(super) async fn mark_rollback(&self, known: &Position) -> Result<(), StoreError> {
        let now = self.position().await?;
        if now.mark.is_some() {
            return Ok(());
        }
        let progress = self.progress(known, &now).await?;
        if !matches!(progress, Progress::RolledBack | Progress::TooFarAhead) {
            return Ok(());
        }
        // A restore replaces the stamp, so this condition keeps a late mark from undoing one.
        let same_stamp = Swap {
            key: self.stamp_key.to_owned(),
            old: now.stamp.clone(),
            new: now.stamp,
        };
        let content = LogMark {
            head: known.head.clone(),
            marked_at: clock::unix(),
        };
        let mark = Swap {
            key: MARK_KEY.to_owned(),
            old: None,
            new: Some(json!(content).to_string().into()),
        };
        // After a conflict, the next poll judges the table again.
        let _ = self.write_quietly(vec![same_stamp, mark]).await?;
        Ok(())
    }

    /// Replaces the mark if it is still `old`. `None` stands for no mark.
    pub async fn replace_mark(
        &self,
        old: Option<&Bytes>,
        new: Option<&Bytes>,
    ) -> Result<(), StoreError> {
        let swap = Swap {
            key: MARK_KEY.to_owned(),
            old: old.cloned(),
            new: new.cloned(),
        };
        if swap.is_change() {
            // After a conflict, the next poll finds the other follower's mark.
            let _ = self.write_quietly(vec![swap]).await?;
        }
        Ok(())
    }

    /// Returns whether the table has a mark that is older than `time`, in Unix seconds.
    pub(super) async fn was_marked_before(&self, time: u64) -> Result<bool, StoreError> {
        let mark = parse::<LogMark>(self.get(MARK_KEY).await?);
        Ok(mark.is_some_and(|mark| mark.marked_at < time))
    }

    /// Reports a mark that only a restore deletes, if the table has one.
    pub(super) async fn diagnose_mark(&self) -> Option<Finding> {
        parse::<Head>(self.get(MARK_KEY).await.ok()?)?;
        Some(Finding::fail(
            "lost changes",
            format!("a gateway found that {self} went backwards, so no gateway trusts it"),
            "run `seatgate restore`; if there is no backup, make one now and restore that",
        ))
    }
}

impl Position {
    /// Returns the position that the table's mark says was lost, if there is a mark.
    pub(super) fn marked_as_lost(&self) -> Option<Self> {
        let mark = self.mark.clone()?;
        Some(Self {
            head: parse(Some(mark)),
            ..Self::default()
        })
    }
}
