//! A table with a single record, such as the seat registry. It can be kept in a plain file as well as in Redis.

use std::path::Path;

use bytes::Bytes;

use super::backend::Swap;
use super::disk::LARGEST_FILE;
use super::file::DocumentFile;
use super::log::{Change, Receipt};
use super::table::Table;
use super::{ErrorKind, StoreError};

pub(super) const DOCUMENT_KEY: &str = "document";
pub(crate) const STAMP_KEY: &str = "stamp";

impl Table {
    /// The document in the file at `path`, which need not exist yet.
    pub fn document_in_file(path: &Path) -> Self {
        Self::new(DocumentFile::new(path), STAMP_KEY)
    }

    /// Reads the document, if there is one.
    pub async fn document(&self) -> Result<Option<Bytes>, StoreError> {
        self.get(DOCUMENT_KEY).await
    }

    /// Reads the document for a follower. One that was imported by hand gets a stamp, so that it is not read again at
    /// every poll.
    pub async fn document_after(&self, change: &Change) -> Result<Option<Bytes>, StoreError> {
        let document = self.document().await?;
        if let Some(bytes) = &document
            && *change == Change::Untracked
            && let Err(error) = self.replace_document(document.clone(), bytes.clone()).await
        {
            tracing::debug!(%error, "cannot stamp {self}, so it is read at every poll");
        }
        Ok(document)
    }

    /// Replaces the document if it is still `old`. Returns `None` if another writer came first.
    pub async fn replace_document(
        &self,
        old: Option<Bytes>,
        new: Bytes,
    ) -> Result<Option<Receipt>, StoreError> {
        if new.len() > LARGEST_FILE {
            let message = format!("{self} would be larger than 64MiB; keep less in it");
            return Err(StoreError::new(ErrorKind::InvalidInput, message));
        }
        let swap = Swap {
            key: DOCUMENT_KEY.to_owned(),
            old,
            new: Some(new),
        };
        Ok(self.announce(vec![swap]).await?.done())
    }
}
