//! A connection as it is stored, and as operators and pages see it.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use super::Settings;
use super::discovery::Authority;
use crate::base::clock;
use crate::base::digest::sha256;
use crate::identity::Identity;
use crate::outbound::oauth::random_secret;
use crate::outbound::tokens::ProviderTokens;
use crate::store::{Record, RecordStore, StoreError, Written};

/// How many seconds before its expiry an access token is replaced.
const MARGIN: u64 = 30;
/// After how many seconds a refresh that has stored no outcome counts as interrupted.
const LONGEST_REFRESH: u64 = 20;
const SHORTEST_KEY: usize = 4;
pub(super) const LONGEST_SECRET: usize = 8192;

/// The caller whom a connection belongs to. A person's agents have the same owner as the person.
#[derive(Clone, Copy, Debug)]
pub struct Owner<'a> {
    issuer: &'a str,
    subject: &'a str,
    user: &'a str,
}

/// A key that has the form of one: a single line of printable ASCII.
#[derive(Debug)]
pub struct Key(SecretString);

/// The reason why a text is not a [`Key`]. It names the fix, and does not quote the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidKey(&'static str);

/// One caller's connection for one route. It does not show its credential.
#[derive(Clone)]
pub struct Connection {
    id: String,
    pub(super) stored: Stored,
}

/// Whether a connection works, as far as the gateway knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionState {
    /// Nothing speaks against it.
    Connected,
    /// The third party refused it when it was last used.
    Refused,
    /// Its token has expired, and cannot be refreshed.
    Expired,
}

/// The stored form of a connection. It has no expiry, since a refresh token outlives its access
/// token.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Stored {
    /// Random text that changes whenever the caller connects again.
    pub id: String,
    pub user: String,
    pub issuer: String,
    pub subject: String,
    pub route: String,
    pub binding: String,
    /// This and the other times are in Unix seconds.
    pub connected_at: u64,
    /// The key, or the access token.
    pub secret: String,
    /// How often the access token has been replaced.
    pub renewals: u64,
    pub refused_at: Option<u64>,
    /// `None` for a key.
    pub grant: Option<Grant>,
}

/// What it takes to refresh and revoke an access token.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Grant {
    /// The server and the client that the tokens came from. They are never sent to any other.
    pub authority: Authority,
    pub refresh: Option<String>,
    pub expires_at: Option<u64>,
    pub renew_at: Option<u64>,
    /// Whether the last refresh left the refresh token as it was.
    pub keeps_refresh_token: bool,
    /// When a replica began the refresh whose outcome is not stored yet. This is the lock.
    /// Once it has lapsed, the refresh counts as interrupted.
    pub refresh_began_at: Option<u64>,
    /// The earliest time for another refresh, after one that failed.
    pub retry_at: u64,
    /// When a refresh last succeeded that was made because the upstream had refused the token.
    pub forced_at: u64,
}

impl<'a> Owner<'a> {
    /// Names an account by its `issuer` and `subject`. `user` is its [`Identity::name`], under
    /// which the connection is listed and a block finds it.
    pub fn new(issuer: &'a str, subject: &'a str, user: &'a str) -> Self {
        Self {
            issuer,
            subject,
            user,
        }
    }

    /// Returns the owner of the connections that `caller` uses.
    pub fn of(caller: &'a Identity) -> Self {
        Self::new(caller.issuer(), caller.subject(), caller.name())
    }

    /// Returns the key of the owner's record for `route`. The store binds a record's ciphertext to
    /// its key, so this must never change.
    pub(super) fn record_key(&self, route: &str) -> String {
        let mut bytes =
            Vec::with_capacity(24 + self.issuer.len() + self.subject.len() + route.len());
        for part in [self.issuer, self.subject, route] {
            bytes.extend_from_slice(&(part.len() as u64).to_be_bytes());
            bytes.extend_from_slice(part.as_bytes());
        }
        URL_SAFE_NO_PAD.encode(sha256(bytes))
    }
}

impl Key {
    /// Reads a key as someone pasted or saved it. Spaces and line ends around it are dropped.
    ///
    /// # Errors
    ///
    /// Fails if the text is too short or too long, is not one line of printable ASCII, or is a
    /// token that a gateway issued.
    pub fn parse(text: &str) -> Result<Self, InvalidKey> {
        let key = text.trim_start_matches('\u{feff}').trim();
        let problem = if key.len() < SHORTEST_KEY {
            "The key is empty or too short. Copy all of it."
        } else if key.len() > LONGEST_SECRET {
            "The key is longer than 8 KiB. Copy only the key."
        } else if !key.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            "The key has a line break, or a character that is not printable ASCII. Copy only the key."
        } else if ["sga_", "sgr_", "sgs_", "sgx_"]
            .iter()
            .any(|own| key.starts_with(own))
        {
            "That is a token for this gateway. Give the key that the third party issued."
        } else {
            return Ok(Self(key.into()));
        };
        Err(InvalidKey(problem))
    }

    pub(super) fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl Connection {
    /// The [kind](Record::KIND) of the records that hold connections.
    pub const KIND: &'static str = "connection";

    /// Lists the connections of all callers and routes, by user and then by route.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read.
    pub async fn list(store: &RecordStore) -> Result<Vec<Self>, StoreError> {
        let records = store.collection::<Stored>().list().await?;
        let mut all: Vec<Self> = records
            .into_iter()
            .map(|(id, stored)| Self::new(id, stored))
            .collect();
        all.sort_by(|one, other| (one.user(), one.route()).cmp(&(other.user(), other.route())));
        Ok(all)
    }

    /// Deletes `connections` in one write, and returns the ids of those that still existed.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written.
    pub async fn remove(
        store: &RecordStore,
        connections: &[Self],
    ) -> Result<Written<Vec<String>>, StoreError> {
        let ids: Vec<&str> = connections.iter().map(Self::id).collect();
        store.collection::<Stored>().revoke(ids).await
    }

    /// Returns the key of the connection's record, which follows from its owner and route.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Returns the owner's user id at the time when they connected.
    pub fn user(&self) -> &str {
        &self.stored.user
    }

    /// Returns the issuer and the subject of the owner.
    pub fn account(&self) -> (&str, &str) {
        (&self.stored.issuer, &self.stored.subject)
    }

    /// Returns the route's path.
    pub fn route(&self) -> &str {
        match self.stored.route.as_str() {
            "" => "/",
            path => path,
        }
    }

    /// Returns `key` or `oauth`.
    pub fn kind(&self) -> &'static str {
        match self.stored.grant {
            Some(_) => "oauth",
            None => "key",
        }
    }

    /// Returns whether the connection works, as far as the gateway knows.
    pub fn state(&self) -> ConnectionState {
        self.stored.state()
    }

    /// Returns when the owner connected.
    pub fn connected_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(self.stored.connected_at)
    }

    pub(crate) fn connected_at_in_seconds(&self) -> u64 {
        self.stored.connected_at
    }

    pub(super) fn new(id: String, stored: Stored) -> Self {
        Self { id, stored }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("user", &self.user())
            .field("route", &self.route())
            .finish_non_exhaustive()
    }
}

impl ConnectionState {
    /// Returns `connected`, `refused` or `expired`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Connected => "connected",
            Self::Refused => "refused",
            Self::Expired => "expired",
        }
    }
}

impl Record for Stored {
    const KIND: &'static str = Connection::KIND;
    const SEALED: bool = true;

    fn owner(&self) -> Option<String> {
        Some(self.user.clone())
    }
}

impl Stored {
    pub fn new(owner: Owner<'_>, settings: &Settings, secret: String) -> Self {
        Self {
            id: random_secret(),
            user: owner.user.to_owned(),
            issuer: owner.issuer.to_owned(),
            subject: owner.subject.to_owned(),
            route: settings.route.clone(),
            binding: settings.binding.clone(),
            connected_at: clock::unix(),
            secret,
            renewals: 0,
            refused_at: None,
            grant: None,
        }
    }

    pub fn record_key(&self) -> String {
        Owner::new(&self.issuer, &self.subject, &self.user).record_key(&self.route)
    }

    pub fn state(&self) -> ConnectionState {
        if self.refused_at.is_some() {
            ConnectionState::Refused
        } else if self.is_expired() && !self.grant.as_ref().is_some_and(Grant::can_refresh) {
            ConnectionState::Expired
        } else {
            ConnectionState::Connected
        }
    }

    /// Whether neither a new connection nor a refresh has replaced the credential of `other`.
    pub fn has_secret_of(&self, other: &Self) -> bool {
        self.id == other.id && self.renewals == other.renewals
    }

    pub fn is_expired(&self) -> bool {
        let expires_at = self.grant.as_ref().and_then(|grant| grant.expires_at);
        expires_at.is_some_and(|time| time <= clock::unix())
    }

    /// Whether it is time to refresh the access token. This does not look at the lock, of which a
    /// cached copy may be out of date.
    pub fn is_due(&self) -> bool {
        self.grant.as_ref().is_some_and(|grant| {
            grant.refresh.is_some() && grant.renew_at.is_some_and(|time| time <= clock::unix())
        })
    }
}

impl Grant {
    pub fn new(authority: Authority, tokens: &ProviderTokens) -> Self {
        let mut grant = Self {
            authority,
            refresh: None,
            expires_at: None,
            renew_at: None,
            keeps_refresh_token: false,
            refresh_began_at: None,
            retry_at: 0,
            forced_at: 0,
        };
        grant.adopt(tokens);
        grant
    }

    /// Takes the times of `tokens`, and their refresh token. A reply without one leaves the stored
    /// one valid.
    pub fn adopt(&mut self, tokens: &ProviderTokens) {
        if tokens.refresh.is_some() {
            self.refresh.clone_from(&tokens.refresh);
        }
        let lifetime = tokens.lifetime.unwrap_or_default().as_secs();
        self.expires_at = tokens.expires_at;
        self.renew_at = tokens
            .expires_at
            .map(|time| time.saturating_sub(MARGIN.min(lifetime / 2)));
    }

    /// Whether some replica is refreshing the token now.
    pub fn is_locked(&self) -> bool {
        self.refresh_began_at
            .is_some_and(|time| clock::unix() < time.saturating_add(LONGEST_REFRESH))
    }

    /// Marks a refresh whose outcome will never be known, as a lock that has lapsed does.
    pub fn interrupt(&mut self) {
        self.refresh_began_at = Some(0);
    }

    /// Whether there is a refresh token that may be sent. After a refresh that was interrupted,
    /// the token may have been spent, so it is sent again only if it is known not to rotate.
    pub fn can_refresh(&self) -> bool {
        let was_interrupted = self.refresh_began_at.is_some() && !self.is_locked();
        self.refresh.is_some() && (self.keeps_refresh_token || !was_interrupted)
    }
}

pub(super) fn digest(text: &str) -> String {
    URL_SAFE_NO_PAD.encode(sha256(text))
}
