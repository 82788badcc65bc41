//! The graph's connections to its SQLite file.

use std::path::Path;

use rusqlite::Connection;

use super::Error;
use super::error::InternalResult;
use super::schema::{self, SchemaState};
use crate::store::StoreError;
use crate::store::sqlite::Pool;

const READERS: usize = 4;

pub(super) struct Database {
    pool: Pool,
    is_read_only: bool,
}

impl Database {
    /// Opens the graph at `path`, and creates whatever it lacks.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let writer = schema::create(path)?;
        let mut readers = Vec::new();
        for _ in 0..READERS {
            let (reader, _) = schema::connect(path)?;
            readers.push(reader);
        }
        Ok(Self {
            pool: Pool::new(readers, Some(writer)),
            is_read_only: false,
        })
    }

    /// Opens the graph at `path` without changing it. A missing or empty file counts as an empty graph.
    pub fn open_read_only(path: &Path) -> Result<Self, Error> {
        let is_missing = path.try_exists().is_ok_and(|exists| !exists);
        let reader = if is_missing {
            schema::empty_in_memory()?
        } else {
            match schema::connect_to_look(path)? {
                (_, SchemaState::Nothing) => schema::empty_in_memory()?,
                (db, _) => db,
            }
        };
        Ok(Self {
            pool: Pool::new(vec![reader], None),
            is_read_only: true,
        })
    }

    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Runs `work` on one snapshot of the graph.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> InternalResult<T> + Send + 'static,
    ) -> Result<T, Error> {
        Ok(self.pool.read(work).await.map_err(unavailable)??)
    }

    /// Runs `work` as one transaction. It holds the write lock from the start, so what it checks stays true.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> InternalResult<T> + Send + 'static,
    ) -> Result<T, Error> {
        Ok(self.pool.write(work).await.map_err(unavailable)??)
    }
}

fn unavailable(error: StoreError) -> Error {
    Error::Unavailable(error.to_string())
}
