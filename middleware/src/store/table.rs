//! A table of versioned records: reading, scanning and writing by compare-and-set.
//!
//! There are two kinds of write. A quiet one, such as a new sign-in, takes no access away. An announced one, such as a
//! revocation, is also added to the table's change [log](super::log), so that followers act on it and notice if it is
//! ever lost.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Mutex;

use super::StoreError;
use super::backend::{Backend, INTERNAL_PREFIX, Outcome, Swap};
use crate::base::status::Finding;

/// How many records a long operation handles in one round trip.
pub(crate) const BATCH: usize = 500;

/// One table of a backend. Clones share it.
#[derive(Clone)]
pub(crate) struct Table {
    pub(super) backend: Arc<dyn Backend>,
    /// The key whose value, the stamp, changes with every announced write. Each stored format names its own.
    pub(super) stamp_key: &'static str,
    /// Queues this process's announced writes, which would otherwise conflict over the end of the log.
    pub(super) announcing: Arc<Mutex<()>>,
}

/// A scan that is under way.
pub(crate) struct Scan<'a> {
    table: &'a Table,
    prefix: &'a str,
    cursor: Option<String>,
    is_finished: bool,
}

impl Table {
    pub fn new(backend: impl Backend, stamp_key: &'static str) -> Self {
        Self {
            backend: Arc::new(backend),
            stamp_key,
            announcing: Arc::default(),
        }
    }

    /// Reads the values of `keys`, all at one moment.
    pub async fn read(&self, keys: Vec<String>) -> Result<Vec<Option<Bytes>>, StoreError> {
        self.backend.read(keys).await
    }

    /// Reads one value.
    pub async fn get(&self, key: &str) -> Result<Option<Bytes>, StoreError> {
        let mut values = self.read(vec![key.to_owned()]).await?;
        Ok(values.pop().flatten())
    }

    /// Begins a scan of the keys that begin with `prefix`. It includes internal keys only if `prefix` is internal.
    pub fn scan<'a>(&'a self, prefix: &'a str) -> Scan<'a> {
        Scan {
            table: self,
            prefix,
            cursor: None,
            is_finished: false,
        }
    }

    /// Reads every key that begins with `prefix`, page by page. The result is not a snapshot of one moment.
    pub async fn read_all(&self, prefix: &str) -> Result<BTreeMap<String, Bytes>, StoreError> {
        let mut all = BTreeMap::new();
        let mut scan = self.scan(prefix);
        while let Some(page) = scan.next_page().await? {
            all.extend(page);
        }
        Ok(all)
    }

    /// Applies all of `swaps` or none, without telling followers.
    pub async fn write_quietly(&self, swaps: Vec<Swap>) -> Result<Outcome, StoreError> {
        self.backend.swap(swaps).await
    }

    /// Checks whether the backend can be written and keeps what was written, and whether it is marked as rolled back.
    pub async fn diagnose(&self) -> Vec<Finding> {
        let mut findings = self.backend.diagnose().await;
        findings.extend(self.diagnose_mark().await);
        findings
    }
}

impl Scan<'_> {
    /// Reads the next page, which may be empty. Returns `None` after the last.
    pub async fn next_page(&mut self) -> Result<Option<Vec<(String, Bytes)>>, StoreError> {
        if self.is_finished {
            return Ok(None);
        }
        let backend = &self.table.backend;
        let mut page = backend
            .scan(self.prefix.to_owned(), self.cursor.take())
            .await?;
        self.is_finished = page.next.is_none();
        self.cursor = page.next;
        if !self.prefix.starts_with(INTERNAL_PREFIX) {
            page.entries
                .retain(|(key, _)| !key.starts_with(INTERNAL_PREFIX));
        }
        Ok(Some(page.entries))
    }
}

/// Says where the table is.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.backend.place())
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Table").field(&self.backend.place()).finish()
    }
}
