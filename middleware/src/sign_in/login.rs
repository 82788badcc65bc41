//! The stored forms of a person's login at the provider, and of a browser's session.
//!
//! A person has one [`Login`]. Whatever acts for them, such as a grant, names that login and one of
//! its [token sets](TokenSet), and holds no token of the provider's itself. Times are Unix seconds.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::clients::Client;
use super::keys::{Keys, encode, random};
use crate::base::clock;
use crate::identity::principal::stored::ProviderAnswer;
use crate::outbound::tokens::ProviderTokens;
use crate::store::{ErrorKind, StoreError};

const VERSION: u64 = 1;
/// Begins the name of a token set that was asked for the scopes of all clients. No scope has a
/// quotation mark.
pub(super) const WIDENED: &str = "\"all\" ";

/// The tokens that the provider has issued to the gateway for one person.
#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "kind", rename = "login")]
pub(super) struct Login {
    version: u64,
    /// The digest of the person's issuer and subject, which is also the login's id.
    pub owner: String,
    /// The provider's configured URL.
    pub provider: String,
    pub sets: Vec<TokenSet>,
    /// For each set that has been merged into another: the name that its grants know, and the name
    /// of the set that serves them now.
    pub aliases: BTreeMap<String, String>,
    /// When to look whether anything still needs the login. It has no expiry, because its tokens
    /// are revoked at the provider when it ends.
    pub review_at: u64,
    /// How often the login has been announced to replicas, which hear only of a record that
    /// changes.
    pub announcements: u64,
    /// Set once the person owns a seat. The login is then never deleted, though its tokens end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<SeatHold>,
}

/// Says that seats depend on a login.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct SeatHold {
    /// The name under which the seats know their owner.
    pub user: String,
    /// Until when the login's tokens are kept for the seats alone.
    pub until: u64,
}

/// The provider's tokens for one set of scopes, and what the provider last said about the person.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct TokenSet {
    /// The scopes that were asked of the provider, sorted and joined by spaces. It may begin with
    /// [`WIDENED`].
    pub name: String,
    /// Random text. A new visit to the provider replaces the set with one of another id.
    pub id: String,
    /// The provider's tokens, encrypted.
    tokens: String,
    /// The gateway's client id under which the provider last accepted the tokens, if it has.
    pub application: Option<String>,
    /// Since when the provider has renewed the tokens without an answer that could be read.
    pub unread_since: Option<u64>,
    /// When the refresh token lapses unless it is used, if the provider said so.
    pub renew_by: Option<u64>,
    pub answer: ProviderAnswer,
    /// Random text that changes with each answer.
    pub answer_id: String,
    pub answered_at: u64,
    /// The grant whose refresh asked for the answer, if one did.
    pub answered_for: Option<String>,
    /// Until when one replica has the right to spend the refresh token, which works only once.
    pub locked_until: u64,
    /// Random text, so that two replicas never write the same lock.
    pub lock_id: String,
    /// Set while these are the unproven tokens of one migrated grant: the scopes that it asked for.
    pub migrated_scopes: Option<Vec<String>>,
}

/// A browser's session, as it is stored. Its cookie holds the secret whose digest is its id.
#[derive(Clone, Deserialize, Serialize)]
#[serde(tag = "kind", rename = "session")]
pub(super) struct StoredSession {
    version: u64,
    /// The [owner](Login::owner) of the login.
    pub owner: String,
    /// The person's user id when the session began.
    #[serde(default)]
    pub user: String,
    /// The client with which the person was admitted, if they needed one.
    pub client: Option<Client>,
    /// The id of the authorization request for which the browser visited the provider.
    pub visited_for: Option<String>,
    /// When the person came back from the provider.
    #[serde(default)]
    pub began_at: u64,
    pub expires_at: u64,
}

impl Login {
    pub fn new(owner: String, provider: &str) -> Self {
        Self {
            version: VERSION,
            owner,
            provider: provider.to_owned(),
            sets: Vec::new(),
            aliases: BTreeMap::new(),
            review_at: u64::MAX,
            announcements: 0,
            hold: None,
        }
    }

    pub fn parse(text: &[u8]) -> Result<Self, StoreError> {
        parse(text, "login", |login: &Self| login.version)
    }

    /// Returns the set that serves whatever knows it as `name`.
    pub fn set(&self, name: &str) -> Option<&TokenSet> {
        let name = self.aliases.get(name).map_or(name, String::as_str);
        self.sets.iter().find(|set| set.name == name)
    }

    /// Returns the set with this `id`, or `None` if it has been replaced or has ended.
    pub fn find_set_mut(&mut self, id: &str) -> Option<&mut TokenSet> {
        self.sets.iter_mut().find(|set| set.id == id)
    }

    /// Returns the set with the provider's latest answer.
    pub fn freshest_set(&self) -> Option<&TokenSet> {
        self.sets.iter().max_by_key(|set| set.answered_at)
    }

    /// Adds `set`, in place of any of the same name. Returns whether there was one.
    pub fn put(&mut self, set: TokenSet) -> bool {
        let before = self.sets.len();
        self.sets.retain(|other| other.name != set.name);
        let is_replaced = self.sets.len() < before;
        self.aliases.remove(&set.name);
        self.sets.push(set);
        is_replaced
    }

    /// Drops the other sets, and has the set `name` serve their grants. Migrated sets stay, because
    /// the provider has yet to judge them.
    pub fn merge_all_into(&mut self, name: &str) {
        let is_merged = |set: &mut TokenSet| set.name != name && set.migrated_scopes.is_none();
        for merged in self.sets.extract_if(.., is_merged) {
            for target in self.aliases.values_mut() {
                if *target == merged.name {
                    name.clone_into(target);
                }
            }
            self.aliases.insert(merged.name, name.to_owned());
        }
    }

    /// Merges the migrated set `id`, which the provider has just accepted, into the shared set
    /// `name`. The shared set's tokens are kept if they were accepted after `stale_before`.
    pub fn merge(&mut self, id: &str, name: &str, stale_before: u64) {
        let Some(index) = self.sets.iter().position(|set| set.id == id) else {
            return;
        };
        let mut migrated = self.sets.remove(index);
        // The migrated tokens may have fewer scopes than a set that `name` has been merged into.
        if let Some(wider) = self.set(name)
            && wider.name != name
        {
            let target = wider.name.clone();
            self.aliases.insert(migrated.name, target);
            return;
        }
        let old_name = std::mem::replace(&mut migrated.name, name.to_owned());
        self.aliases.insert(old_name, name.to_owned());
        migrated.migrated_scopes = None;
        if self
            .set(name)
            .is_none_or(|shared| shared.answered_at < stale_before)
        {
            self.put(migrated);
        }
    }

    /// Drops the sets that none of `used` names, apart from the `spare` newest of them.
    pub fn prune(&mut self, used: &[&str], spare: usize) {
        self.aliases.retain(|name, _| used.contains(&name.as_str()));
        let aliases = &self.aliases;
        let mut unused = 0;
        self.sets.reverse();
        self.sets.retain(|set| {
            if used.contains(&set.name.as_str()) || aliases.values().any(|name| *name == set.name) {
                return true;
            }
            unused += 1;
            unused <= spare
        });
        self.sets.reverse();
    }
}

impl TokenSet {
    /// Makes a set from the provider's `tokens`, and from what they say about the person.
    pub fn new(name: String, keys: &Keys, tokens: &ProviderTokens, answer: ProviderAnswer) -> Self {
        let mut set = Self {
            name,
            id: encode(random::<12>()),
            tokens: String::new(),
            application: None,
            unread_since: None,
            renew_by: None,
            answer,
            answer_id: encode(random::<12>()),
            answered_at: clock::unix(),
            answered_for: None,
            locked_until: 0,
            lock_id: String::new(),
            migrated_scopes: None,
        };
        set.store_tokens(keys, tokens);
        set
    }

    /// Decrypts the provider's tokens. Returns `None` if the secret has been replaced.
    pub fn tokens(&self, keys: &Keys) -> Option<ProviderTokens> {
        keys.open(&self.seal_purpose(), &self.tokens)
    }

    pub fn store_tokens(&mut self, keys: &Keys, tokens: &ProviderTokens) {
        self.tokens = keys.seal(&self.seal_purpose(), tokens);
        if let Some(lifetime) = tokens.refresh_lifetime {
            self.renew_by = Some(clock::unix().saturating_add(lifetime.as_secs()));
        }
    }

    /// Returns whether the tokens may have scopes that a client which they serve did not ask for.
    pub fn is_widened(&self) -> bool {
        self.name.starts_with(WIDENED)
    }

    /// Returns how many seconds ago the provider vouched for the person.
    pub fn age(&self) -> u64 {
        clock::unix().saturating_sub(self.answered_at)
    }

    /// Returns what the tokens are encrypted for, so that they open in no other set.
    fn seal_purpose(&self) -> String {
        format!("login tokens {}", self.id)
    }
}

impl StoredSession {
    pub fn new(owner: String, expires_at: u64) -> Self {
        Self {
            version: VERSION,
            owner,
            user: String::new(),
            client: None,
            visited_for: None,
            began_at: clock::unix(),
            expires_at,
        }
    }

    pub fn parse(text: &[u8]) -> Result<Self, StoreError> {
        parse(text, "session", |session: &Self| session.version)
    }
}

/// Parses a stored record. The parser's own error is dropped, because it could quote the record.
fn parse<T: DeserializeOwned>(
    text: &[u8],
    kind: &str,
    version: impl Fn(&T) -> u64,
) -> Result<T, StoreError> {
    match serde_json::from_slice(text) {
        Ok(record) if version(&record) == VERSION => Ok(record),
        _ => Err(StoreError::new(
            ErrorKind::Damaged,
            format!("a {kind} is damaged, or was written by a later release: upgrade seatgate"),
        )),
    }
}
