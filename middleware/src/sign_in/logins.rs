//! Loads and stores logins and browser sessions. They are in the table of the grants, so that one
//! write can change a login together with what depends on it.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::Grants;
use super::grant::Grant;
use super::grants::parse_in_force;
use super::login::{Login, StoredSession};
use super::storage::{LOGIN_PREFIX, SESSION_PREFIX, login_key, session_key, to_text};
use crate::base::clock;
use crate::store::backend::Swap;
use crate::store::retry::{REQUEST_PATIENCE, Retry, contended};
use crate::store::table::BATCH;
use crate::store::{StoreError, Written};

/// How long a change to a login is tried again. It may hold the provider's only refresh token.
const UPDATE_PATIENCE: Duration = Duration::from_secs(30);
const UPDATE_PAUSE: Duration = Duration::from_millis(50);

/// A login, and the stored text that it was read from.
pub(super) struct LoadedLogin {
    pub login: Login,
    /// `None` if the store does not have the login yet.
    pub text: Option<Bytes>,
}

/// What depends on one person's login, and is in force.
pub(super) struct Dependents {
    /// Oldest first.
    pub grants: Vec<Grant>,
    /// Each session with its id, oldest first.
    pub sessions: Vec<(String, StoredSession)>,
}

impl LoadedLogin {
    /// Returns the write that stores the changed login, unless someone else has changed it.
    pub fn swap(&self) -> Swap {
        Swap {
            key: login_key(&self.login.owner),
            old: self.text.clone(),
            new: Some(to_text(&self.login)),
        }
    }
}

impl Dependents {
    /// Returns when the last of them expires, or `None` if there are none.
    pub fn last_expiry(&self) -> Option<u64> {
        let grants = self.grants.iter().map(|grant| grant.expires_at);
        let sessions = self.sessions.iter().map(|(_, session)| session.expires_at);
        grants.chain(sessions).max()
    }

    /// Returns the names by which they know the login's token sets.
    pub fn set_names(&self) -> Vec<&str> {
        let links = self.grants.iter().filter_map(|grant| grant.login.as_ref());
        links.map(|link| link.set.as_str()).collect()
    }
}

impl Grants {
    /// Ends every browser session of the people with these user ids, and returns how many there
    /// were. Their grants stay.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read or written.
    pub async fn sign_out_browsers(&self, users: &[&str]) -> Result<Written<usize>, StoreError> {
        let users: HashSet<&str> = users.iter().copied().collect();
        let mut ids = Vec::new();
        for (key, text) in self.records().list(SESSION_PREFIX).await? {
            if let Some(id) = key.strip_prefix(SESSION_PREFIX)
                && let Ok(session) = StoredSession::parse(&text)
                && users.contains(session.user.as_str())
                && session.expires_at > clock::unix()
            {
                ids.push(id.to_owned());
            }
        }
        let listed: Vec<&str> = ids.iter().map(String::as_str).collect();
        Ok(self.delete_sessions(listed).await?.map(|()| ids.len()))
    }

    /// Reads the login of `owner`.
    pub(super) async fn login(&self, owner: &str) -> Result<Option<LoadedLogin>, StoreError> {
        let Some(text) = self.0.store.get(&login_key(owner)).await? else {
            return Ok(None);
        };
        Ok(Some(LoadedLogin {
            login: Login::parse(&text)?,
            text: Some(text),
        }))
    }

    /// Reads the login of `owner`, or returns an empty one if they have none at `provider`.
    pub(super) async fn login_or_new(
        &self,
        owner: &str,
        provider: &str,
    ) -> Result<LoadedLogin, StoreError> {
        let text = self.0.store.get(&login_key(owner)).await?;
        let login = match text.as_deref().map(Login::parse) {
            Some(Ok(login)) if login.provider == provider => login,
            // A damaged login is replaced, or its person could never sign in again.
            _ => Login::new(owner.to_owned(), provider),
        };
        Ok(LoadedLogin { login, text })
    }

    /// Returns the owners of the logins that are due for a review.
    pub(super) async fn logins_to_review(&self) -> Result<Vec<String>, StoreError> {
        let mut owners = Vec::new();
        let mut scan = self.records().table.scan(LOGIN_PREFIX);
        while let Some(page) = scan.next_page().await? {
            for (_, text) in page {
                if let Ok(login) = Login::parse(&text)
                    && login.review_at <= clock::unix()
                {
                    owners.push(login.owner);
                }
            }
        }
        Ok(owners)
    }

    /// Makes the logins of `owners` due at the gateways' next review. A failure is only logged,
    /// because each login still ends at its usual review.
    pub(super) async fn mark_for_review(&self, owners: &BTreeSet<String>) {
        let keys: Vec<String> = owners.iter().map(|owner| login_key(owner)).collect();
        for batch in keys.chunks(BATCH) {
            if let Err(error) = self.mark_batch_for_review(batch).await {
                tracing::warn!(%error, "some logins are revoked at the provider later than usual");
            }
        }
    }

    async fn mark_batch_for_review(&self, keys: &[String]) -> Result<(), StoreError> {
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            let mut swaps = Vec::new();
            for text in self.records().table.read(keys.to_vec()).await? {
                if let Some(Ok(mut login)) = text.as_deref().map(Login::parse) {
                    login.review_at = 0;
                    swaps.push(LoadedLogin { login, text }.swap());
                }
            }
            if self.records().write_all_quietly(swaps).await? {
                return Ok(());
            }
            retry.pause().await?;
        }
    }

    /// Applies `change` to the login of `owner`, and returns its result, or `None` if there is no
    /// such login. It tries again after a conflict, and through a short outage of the store.
    pub(super) async fn update_login<T>(
        &self,
        owner: &str,
        change: impl Fn(&mut Login) -> T,
    ) -> Result<Option<T>, StoreError> {
        let deadline = Instant::now() + UPDATE_PATIENCE;
        loop {
            let failure = match self.login(owner).await {
                Ok(None) => return Ok(None),
                Ok(Some(mut loaded)) => {
                    let result = change(&mut loaded.login);
                    match self.records().write_quietly(loaded.swap()).await {
                        Ok(true) => return Ok(Some(result)),
                        Ok(false) => contended(),
                        Err(error) => error,
                    }
                }
                Err(error) => error,
            };
            if Instant::now() >= deadline {
                return Err(failure);
            }
            sleep(UPDATE_PAUSE).await;
        }
    }

    /// Tells every replica that tokens in the login of `owner` have been replaced.
    pub(super) async fn announce_login(&self, owner: &str) -> Result<(), StoreError> {
        let retry = Retry::within(REQUEST_PATIENCE);
        while let Some(mut loaded) = self.login(owner).await? {
            loaded.login.announcements += 1;
            if self.records().announce(loaded.swap()).await?.is_some() {
                self.follower().catch_up().await;
                break;
            }
            retry.pause().await?;
        }
        Ok(())
    }

    /// Lists what depends on the login of `owner`.
    pub(super) async fn dependents(&self, owner: &str) -> Result<Dependents, StoreError> {
        let records = self.records().of_owner(owner).await?;
        let mut sessions = Vec::new();
        for (key, text) in &records {
            if let Some(id) = key.strip_prefix(SESSION_PREFIX)
                && let Ok(session) = StoredSession::parse(text)
                && session.expires_at > clock::unix()
            {
                sessions.push((id.to_owned(), session));
            }
        }
        sessions.sort_by_key(|(_, session)| session.expires_at);
        Ok(Dependents {
            grants: parse_in_force(records),
            sessions,
        })
    }

    /// Reads the browser session `id`. Returns `None` if it has ended, or cannot be parsed.
    pub(super) async fn session(&self, id: &str) -> Result<Option<StoredSession>, StoreError> {
        let key = session_key(id);
        let Some(text) = self.0.store.get(&key).await? else {
            return Ok(None);
        };
        if self.follower().view().revoked.contains_key(&key) {
            return Ok(None);
        }
        let session = StoredSession::parse(&text).ok();
        Ok(session.filter(|session| session.expires_at > clock::unix()))
    }

    /// Deletes the browser sessions `ids` in one write.
    async fn delete_sessions(
        &self,
        ids: impl IntoIterator<Item = &str>,
    ) -> Result<Written<()>, StoreError> {
        let keys = ids.into_iter().map(session_key).collect();
        let deleted = self.records().delete(keys).await?;
        self.records().table.confirm(deleted.receipt, ()).await
    }

    /// Ends the browser sessions `ids` during a request, and logs if a replica has not confirmed that.
    pub(super) async fn end_sessions(
        &self,
        ids: impl IntoIterator<Item = &str>,
    ) -> Result<(), StoreError> {
        self.delete_sessions(ids).await?.log_warning();
        Ok(())
    }

    /// Deletes every browser session of `owners` in one write, and does not wait for replicas. A
    /// replica that confirms the caller's next write has this one too.
    pub(super) async fn delete_sessions_of(
        &self,
        owners: impl IntoIterator<Item = &String>,
    ) -> Result<(), StoreError> {
        let mut keys = BTreeSet::new();
        for owner in owners {
            for (id, _) in self.dependents(owner).await?.sessions {
                keys.insert(session_key(&id));
            }
        }
        self.records().delete(keys).await?;
        Ok(())
    }

    /// Ends every browser session of `owner`.
    pub(super) async fn end_sessions_of(&self, owner: &str) -> Result<(), StoreError> {
        let sessions = self.dependents(owner).await?.sessions;
        let ids: Vec<&str> = sessions.iter().map(|(id, _)| id.as_str()).collect();
        self.end_sessions(ids).await
    }
}
