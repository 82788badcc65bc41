//! Keeping a stored login's token current. Providers end the whole login when a refresh token is used twice, so one
//! task of one process spends each, and its answer is never dropped.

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

/// Between renewals that fail while the token is still good.
const PAUSE: Duration = Duration::from_secs(5);
/// A token with less left might not last the way to the gateway.
const MARGIN: SignedDuration = SignedDuration::from_secs(1);

type Renewing = Shared<BoxFuture<'static, Result<String, String>>>;

pub struct Renewer {
    store: LoginStore,
    /// The latest renewal, and when it began.
    latest: Mutex<Option<(Renewing, Instant)>>,
    /// A login that could not be written. Its lock keeps other processes from the spent token in the file.
    unsaved: Mutex<Option<(Login, Arc<Lock>)>>,
}

impl Renewer {
    pub fn new(store: LoginStore) -> Arc<Self> {
        Arc::new(Self {
            store,
            latest: Mutex::default(),
            unsaved: Mutex::default(),
        })
    }

    /// An access token. One that is near its end is renewed meanwhile, and one that is over or `refused` first.
    pub async fn access_token(
        self: &Arc<Self>,
        refused: Option<&str>,
    ) -> Result<SecretString, String> {
        let seen = self.current().map_err(|error| format!("{error:#}"))?;
        let now = Timestamp::now();
        let is_over = seen.refresh_token.is_some()
            && seen
                .expires_at
                .is_some_and(|time| time.duration_since(now) < MARGIN);
        let is_good = refused != Some(&seen.access_token) && !is_over;
        if is_good {
            if seen.renew_at.is_some_and(|time| time <= now) {
                drop(self.start(&seen, PAUSE));
            }
            return Ok(seen.access_token.into());
        }
        let renewed = timeout(TIMEOUT, self.start(&seen, Duration::ZERO)).await;
        renewed
            .unwrap_or_else(|_| Err("the provider has not answered yet".to_owned()))
            .map(Into::into)
            .map_err(|cause| {
                format!(
                    "cannot renew the login: {cause}; if this lasts, run `{}`",
                    seen.command()
                )
            })
    }

    /// Waits for a renewal that is under way. If its result cannot be stored, the spent token does not stay behind.
    pub async fn settle(&self) {
        let latest = self.latest.lock().take();
        if let Some((renewing, _)) = latest {
            drop(renewing.await);
        }
        drop(self.current());
        if let Some((login, _lock)) = self.unsaved.lock().take() {
            let _ = std::fs::remove_file(self.store.path());
            tracing::error!(
                "the renewed login could not be stored: run `{}`",
                login.command()
            );
        }
    }

    fn current(&self) -> anyhow::Result<Login> {
        let mut unsaved = self.unsaved.lock();
        unsaved.take_if(|(login, lock)| self.store.save(login, lock).is_ok());
        unsaved
            .as_ref()
            .map_or_else(|| self.store.load(), |(login, _)| Ok(login.clone()))
    }

    /// The renewal that is under way or began within `pause`, or else a new one.
    fn start(self: &Arc<Self>, seen: &Login, pause: Duration) -> Renewing {
        let mut latest = self.latest.lock();
        latest.take_if(|(renewing, began)| renewing.peek().is_some() && began.elapsed() >= pause);
        let (renewing, _) = latest.get_or_insert_with(|| {
            let this = Arc::clone(self);
            let seen = seen.clone();
            let renew = async move {
                this.renew(&seen)
                    .await
                    .map_err(|error| format!("{error:#}"))
            };
            let renewing = renew.inspect(|outcome| {
                outcome
                    .as_ref()
                    .err()
                    .into_iter()
                    .for_each(|cause| tracing::warn!("cannot renew the login: {cause}"))
            });
            let renewing = renewing.boxed().shared();
            // A task of its own, so that a cancelled request cannot cut it short.
            tokio::spawn(renewing.clone());
            (renewing, Instant::now())
        });
        renewing.clone()
    }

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
        let mut login = self.current()?;
        if (&login.access_token, login.renew_at) == (&seen.access_token, seen.renew_at) {
            login = login.renewed().await?;
            let mut unsaved = self.unsaved.lock();
            *unsaved = self.store.save(&login, &lock).err().map(|error| {
                tracing::warn!("the renewed login is kept in memory: {error:#}");
                (login.clone(), lock)
            });
        }
        Ok(login.access_token)
    }
}
