//! Keeps a stored login's access token current.
//!
//! Providers end the whole login when a refresh token is used twice. So only one task of one
//! process spends each refresh token, and the provider's reply is never dropped.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use secrecy::SecretString;
use tokio::time::{Instant, timeout};

use crate::client::login::{Lock, Login, LoginStore};
use crate::client::provider::TIMEOUT;
use crate::error::describe;

/// The time between attempts to renew a token that is still valid.
const PAUSE: Duration = Duration::from_secs(5);
/// A token with less time left counts as expired, since it might expire on its way to the gateway.
const MARGIN: SignedDuration = SignedDuration::from_secs(1);

/// A renewal that several requests can wait for. It yields the new access token.
type Renewal = Shared<BoxFuture<'static, Result<String, SharedError>>>;
type SharedError = Arc<dyn std::error::Error + Send + Sync>;

/// Hands out the access token of one stored login, and renews it when that is due.
pub struct Renewer {
    store: LoginStore,
    /// The latest renewal, and when it began.
    latest: Mutex<Option<(Renewal, Instant)>>,
    /// A renewed login that could not be written. Its lock keeps other processes from using the
    /// spent token in the file.
    unsaved: Mutex<Option<(Login, Arc<Lock>)>>,
}

/// The reason why a stored login gave no access token.
#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    #[error(transparent)]
    Unreadable(anyhow::Error),
    #[error(
        "cannot renew the login: the provider has not answered yet; if this lasts, run `{command}`"
    )]
    RenewalPending { command: String },
    #[error("cannot renew the login: {}; if this lasts, run `{command}`", describe(&**.source))]
    RenewalFailed {
        command: String,
        source: SharedError,
    },
}

impl Renewer {
    /// Creates a renewer for the login in `store`, without reading it.
    pub fn new(store: LoginStore) -> Arc<Self> {
        Arc::new(Self {
            store,
            latest: Mutex::default(),
            unsaved: Mutex::default(),
        })
    }

    /// Returns an access token. `refused` is a token that the gateway has just refused.
    ///
    /// A token that is near its expiry is returned at once and renewed in the background. One that
    /// has expired or was refused is renewed first.
    ///
    /// # Errors
    ///
    /// Fails if the login cannot be read, or if it has to be renewed and that fails or takes over
    /// 15 s.
    pub async fn access_token(
        self: &Arc<Self>,
        refused: Option<&str>,
    ) -> Result<SecretString, LoginError> {
        let login = self.current().map_err(LoginError::Unreadable)?;
        let now = Timestamp::now();
        let has_expired = login
            .expires_at
            .is_some_and(|time| time.duration_since(now) < MARGIN);
        // Without a refresh token, the gateway is left to judge a token that looks expired.
        let must_renew =
            refused == Some(&login.access_token) || (has_expired && login.refresh_token.is_some());
        if !must_renew {
            if login.renew_at.is_some_and(|time| time <= now) {
                drop(self.join_or_start(&login, PAUSE));
            }
            return Ok(login.access_token.into());
        }
        let command = login.command();
        match timeout(TIMEOUT, self.join_or_start(&login, Duration::ZERO)).await {
            Ok(Ok(token)) => Ok(token.into()),
            Ok(Err(source)) => Err(LoginError::RenewalFailed { command, source }),
            Err(_) => Err(LoginError::RenewalPending { command }),
        }
    }

    /// Waits for a renewal that is under way. Call it before the process exits.
    ///
    /// If the renewed login cannot be stored, the file is deleted, because its refresh token is
    /// spent.
    pub async fn settle(&self) {
        let latest = self.latest.lock().take();
        if let Some((renewal, _)) = latest {
            drop(renewal.await);
        }
        // This tries once more to save the login.
        drop(self.current());
        if let Some((login, _lock)) = self.unsaved.lock().take() {
            let _ = std::fs::remove_file(self.store.path());
            tracing::error!(
                "the renewed login could not be stored: run `{}`",
                login.command()
            );
        }
    }

    /// Returns the newest login. If that is only in memory so far, it first tries to save it.
    fn current(&self) -> anyhow::Result<Login> {
        let mut unsaved = self.unsaved.lock();
        if let Some((login, lock)) = &*unsaved {
            if self.store.save(login, lock).is_err() {
                return Ok(login.clone());
            }
            *unsaved = None;
        }
        self.store.load()
    }

    /// Returns the renewal that is under way or began within `pause`, or else starts one for
    /// `seen`.
    fn join_or_start(self: &Arc<Self>, seen: &Login, pause: Duration) -> Renewal {
        let mut latest = self.latest.lock();
        if let Some((renewal, began)) = &*latest
            && (renewal.peek().is_none() || began.elapsed() < pause)
        {
            return renewal.clone();
        }
        let this = Arc::clone(self);
        let seen = seen.clone();
        let renew = async move {
            this.renew(&seen).await.map_err(|error| {
                tracing::warn!("cannot renew the login: {}", describe(&*error));
                SharedError::from(error.into_boxed_dyn_error())
            })
        };
        let renewal = renew.boxed().shared();
        // The renewal has its own task, so that a cancelled request cannot cut it short.
        tokio::spawn(renewal.clone());
        *latest = Some((renewal.clone(), Instant::now()));
        renewal
    }

    /// Renews the login under the file's lock, unless another process has replaced `seen`
    /// meanwhile.
    async fn renew(&self, seen: &Login) -> anyhow::Result<String> {
        let held = self
            .unsaved
            .lock()
            .as_ref()
            .map(|(_, lock)| Arc::clone(lock));
        let lock = match held {
            Some(lock) => lock,
            None => Arc::new(self.store.lock().await?),
        };
        let login = self.current()?;
        if login.access_token != seen.access_token || login.renew_at != seen.renew_at {
            return Ok(login.access_token);
        }
        let login = login.renewed().await?;
        let mut unsaved = self.unsaved.lock();
        *unsaved = None;
        if let Err(error) = self.store.save(&login, &lock) {
            tracing::warn!("the renewed login is kept in memory: {error:#}");
            *unsaved = Some((login.clone(), lock));
        }
        Ok(login.access_token)
    }
}
