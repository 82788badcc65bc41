//! The operator's handle on a plane's seats.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::document::Document;
use super::lifecycle::check_name;
use super::plane::Plane;
use super::token_files::{TokenFiles, token_path};
use super::{Minted, Roster, SeatError};
use crate::base::error::ConfigError;
use crate::identity::admission::bare_name;
use crate::store::document::{ReadResult, Store};

const LONGEST_OVERLAP: Duration = Duration::from_secs(30 * 24 * 60 * 60);
const STALE_GRACE: Duration = Duration::from_secs(5);
/// How long a writer to Redis goes on losing races before it gives up.
const CONTENTION: Duration = Duration::from_secs(60);

/// The seats of one plane, in a file or in Redis. Making one touches neither.
///
/// Each operation is atomic, also against other processes, and runs to its end even if its future is dropped.
#[derive(Clone, Debug)]
pub struct Registry {
    pub(super) store: Store,
    pub(super) plane: Plane,
    pub(super) tokens_dir: Option<Arc<Path>>,
    pub(super) stale_grace: Duration,
}

impl Registry {
    /// The registry in the JSON file at `path`, which may be one that Memory Core wrote.
    pub fn file(path: impl AsRef<Path>, plane: &str) -> Result<Self, ConfigError> {
        Self::new(Store::File(path.as_ref().into()), plane)
    }

    /// The registry in Redis, for replicas.
    #[cfg(feature = "redis")]
    pub fn redis(redis: &crate::store::redis::Redis, plane: &str) -> Result<Self, ConfigError> {
        let hash = crate::store::document::Hash {
            redis: redis.clone(),
            key: redis.key(&["seats", plane]),
        };
        Self::new(Store::Redis(hash), plane)
    }

    /// Has new tokens written to `NAME.token` in `folder`, with mode 0600. Then no kill can lose one.
    #[must_use]
    pub fn tokens_dir(mut self, folder: impl AsRef<Path>) -> Self {
        self.tokens_dir = Some(folder.as_ref().into());
        self
    }

    /// How long a verifier trusts its copy while the store does not answer: 5 s unless set.
    pub fn stale_grace(mut self, grace: Duration) -> Result<Self, ConfigError> {
        if !(Duration::from_secs(1)..=Duration::from_secs(3600)).contains(&grace) {
            return Err(ConfigError::new(
                "stale_grace",
                "the grace must be between 1s and 1h",
            ));
        }
        self.stale_grace = grace;
        Ok(self)
    }

    /// Where the seat's token is written, if there is a [`tokens_dir`](Self::tokens_dir).
    pub fn token_path(&self, name: &str) -> Option<PathBuf> {
        self.tokens_dir
            .as_deref()
            .map(|folder| token_path(folder, bare_name(name)))
    }

    /// Gives each seat its token of the current generation, or none of them if any has had one. The first
    /// mint creates the registry. A leading `@` is dropped.
    pub async fn mint(
        &self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<Minted>, SeatError> {
        let mut names: Vec<String> = names
            .into_iter()
            .map(|name| bare_name(name.as_ref()).to_owned())
            .collect();
        names.iter().try_for_each(|name| check_name(name))?;
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(name.clone()));
        self.apply(Change::Mint(names)).await
    }

    /// Opens the next generation, with a new token for every seat that is not revoked.
    pub async fn rotate(&self) -> Result<Vec<Minted>, SeatError> {
        self.apply(Change::Rotate).await
    }

    /// Gives one seat a new token, and leaves the others theirs. Its old one works for `overlap` more, at most 30
    /// days.
    pub async fn rotate_seat(&self, name: &str, overlap: Duration) -> Result<Minted, SeatError> {
        if overlap > LONGEST_OVERLAP {
            return Err(SeatError::Unusable(
                "an overlap is at most 30 days: shorten it".into(),
            ));
        }
        let mut minted = self
            .apply(Change::Replace(bare_name(name).to_owned(), overlap))
            .await?;
        minted
            .pop()
            .ok_or_else(|| SeatError::UnknownSeat(name.to_owned()))
    }

    /// The same for a seat that may be revoked, which it no longer is then.
    pub async fn reinstate(&self, name: &str) -> Result<Minted, SeatError> {
        let mut minted = self
            .apply(Change::Reinstate(bare_name(name).to_owned()))
            .await?;
        minted
            .pop()
            .ok_or_else(|| SeatError::UnknownSeat(name.to_owned()))
    }

    /// Withdraws the seat's token, and leaves the seat out of later rotations.
    pub async fn revoke(&self, name: &str) -> Result<(), SeatError> {
        // Trouble with the token files must never stand in the way of a revocation.
        Self {
            tokens_dir: None,
            ..self.clone()
        }
        .apply(Change::Revoke(bare_name(name).to_owned()))
        .await?;
        Ok(())
    }

    /// The seats, revoked ones included. Fails with [`SeatError::NoRegistry`] before the first mint.
    pub async fn list(&self) -> Result<Roster, SeatError> {
        Ok(Roster::of(&self.load().await?.0, self.plane.issuer()))
    }

    /// The document and its version.
    pub(super) async fn load(&self) -> Result<(Document, String), SeatError> {
        let ReadResult::Found { bytes, version } = self.store.read("").await? else {
            return Err(SeatError::NoRegistry(self.store.to_string()));
        };
        Ok((self.parse(&bytes)?, version))
    }

    pub(super) fn parse(&self, bytes: &[u8]) -> Result<Document, SeatError> {
        let document = Document::parse(bytes, &self.store.to_string())?;
        if document.plane_id != self.plane.name {
            return Err(SeatError::WrongPlane(
                document.plane_id,
                self.plane.name.clone(),
            ));
        }
        Ok(document)
    }

    fn new(store: Store, plane: &str) -> Result<Self, ConfigError> {
        Ok(Self {
            store,
            plane: Plane::new(plane)?,
            tokens_dir: None,
            stale_grace: STALE_GRACE,
        })
    }

    /// In a task of its own, because dropping it halfway would release the locks during a write.
    async fn apply(&self, change: Change) -> Result<Vec<Minted>, SeatError> {
        let registry = self.clone();
        let task = tokio::spawn(async move { registry.transact(&change).await });
        task.await
            .map_err(|error| SeatError::Storage(error.to_string()))?
    }

    async fn transact(&self, change: &Change) -> Result<Vec<Minted>, SeatError> {
        if !matches!(change, Change::Mint(_)) {
            // Fails before any lock file is made beside a registry that is not there.
            self.load().await?;
        }
        let files = match &self.tokens_dir {
            Some(folder) => Some(TokenFiles::lock(Arc::clone(folder)).await?),
            None => None,
        };
        let _lock = self.store.lock().await?;
        let start = Instant::now();
        while start.elapsed() < CONTENTION {
            if let Some(minted) = self.attempt(change, files.as_ref()).await? {
                return Ok(minted);
            }
            sleep(Duration::from_millis(5)).await;
        }
        Err(SeatError::Storage(
            "other commands kept changing the registry: run this one again".into(),
        ))
    }

    /// `None` if another writer came first.
    async fn attempt(
        &self,
        change: &Change,
        files: Option<&TokenFiles>,
    ) -> Result<Option<Vec<Minted>>, SeatError> {
        let (mut document, version) = match (self.load().await, change) {
            (Err(SeatError::NoRegistry(_)), Change::Mint(_)) => {
                (Document::begin(&self.plane), String::new())
            }
            (loaded, _) => loaded?,
        };
        let pending = match files {
            Some(files) => files.pending(&document).await?,
            None => Vec::new(),
        };
        let revision = document.revision;
        let minted = change.apply(&mut document, &self.plane, &pending)?;
        // The old journal's tokens stay in the new one, in case this write is interrupted too.
        let journal: Vec<&Minted> = pending.iter().chain(&minted).collect();
        let written = if document.revision != revision {
            let bytes = document.to_bytes()?;
            if let Some(files) = files {
                files.prepare(&journal).await?;
            }
            self.store.replace(&version, bytes).await
        } else if matches!(change, Change::Revoke(_)) {
            // This may be the second run of a revocation that replicas lacked.
            self.store.confirm(&version).await
        } else {
            Ok(true)
        };
        // An unconfirmed change is in force, so its tokens are delivered all the same.
        let doubt = match written.map_err(SeatError::from) {
            Ok(true) => None,
            Ok(false) => return Ok(None),
            // A mint that is lost admits nobody.
            Err(error @ SeatError::Unconfirmed(_)) => {
                (!matches!(change, Change::Mint(_))).then_some(error)
            }
            Err(error) => return Err(error),
        };
        let live: HashSet<_> = document.rows.iter().map(|row| row.token_hash).collect();
        let mut valid: Vec<Minted> = pending
            .into_iter()
            .chain(minted)
            .filter(|seat| live.contains(&seat.digest()))
            .collect();
        if let Some(files) = files {
            valid = files.deliver(valid).await?;
        }
        doubt.map_or_else(|| Ok(Some(change.answer(valid))), Err)
    }
}

enum Change {
    Mint(Vec<String>),
    Rotate,
    Replace(String, Duration),
    Reinstate(String),
    Revoke(String),
}

impl Change {
    /// `pending` are the tokens that an interrupted command minted, and may not have delivered.
    fn apply(
        &self,
        document: &mut Document,
        plane: &Plane,
        pending: &[Minted],
    ) -> Result<Vec<Minted>, SeatError> {
        match self {
            Self::Mint(names) => {
                let done: HashSet<&str> = pending.iter().map(Minted::name).collect();
                let names: Vec<&str> = names
                    .iter()
                    .map(String::as_str)
                    .filter(|name| !done.contains(name))
                    .collect();
                document.mint(&names, plane)
            }
            Self::Rotate => document.rotate(plane),
            Self::Reinstate(name) => document.reinstate(name, plane).map(|minted| vec![minted]),
            Self::Replace(name, overlap) => document
                .replace(name, *overlap, plane)
                .map(|minted| vec![minted]),
            Self::Revoke(name) => document.revoke(name).map(|()| Vec::new()),
        }
    }

    /// The tokens that were asked for, in the order of asking.
    fn answer(&self, delivered: Vec<Minted>) -> Vec<Minted> {
        let names = match self {
            Self::Mint(names) => names.as_slice(),
            Self::Replace(name, _) | Self::Reinstate(name) => std::slice::from_ref(name),
            Self::Rotate | Self::Revoke(_) => return delivered,
        };
        let mut by_name: HashMap<String, Minted> = delivered
            .into_iter()
            .map(|seat| (seat.name.clone(), seat))
            .collect();
        names
            .iter()
            .filter_map(|name| by_name.remove(name))
            .collect()
    }
}
