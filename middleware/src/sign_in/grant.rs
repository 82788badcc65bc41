//! One person's consent for one client on one route, as it is stored.

use serde::{Deserialize, Serialize};

use super::clients::Client;
use super::keys::{ACCESS, GrantId, Keys, REFRESH, digest};
use crate::identity::principal::stored::Person;
use crate::store::{ErrorKind, StoreError};

pub(super) const VERSION: u64 = 1;
/// Clients refresh from several processes at once, and lose replies.
const REPLACED_GRACE: u64 = 120;
/// Of each kind.
const MOST_TOKENS: usize = 32;

/// Times are Unix seconds. Tokens are kept as digests, so a copy of the store admits nobody.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Grant {
    pub version: u64,
    pub id: String,
    /// The provider's configured URL.
    pub provider: String,
    pub person: Person,
    pub user: String,
    pub source: String,
    pub client: Client,
    pub redirect: String,
    pub resource: String,
    pub scopes: Vec<String>,
    /// The scopes that the client asked for, and that the provider withheld or has withdrawn. A
    /// refresh that names them gets the others, and no error.
    #[serde(default)]
    pub withheld: Vec<String>,
    pub created_at: u64,
    pub expires_at: u64,
    pub code: Code,
    pub access: Vec<AccessToken>,
    pub refresh: Vec<RefreshToken>,
    /// The provider's, sealed.
    pub tokens: String,
    /// When the provider last vouched for the person, and how often it has.
    pub checked_at: u64,
    pub checks: u64,
    /// While one replica asks the provider, which takes each of its refresh tokens once.
    pub checking_until: u64,
    /// Random, so that no two claims to that turn are the same text.
    pub checker: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Code {
    pub digest: String,
    pub challenge: String,
    pub is_spent: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct AccessToken {
    pub digest: String,
    pub expires_at: u64,
    pub scopes: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct RefreshToken {
    digest: String,
    pub replaced_at: Option<u64>,
    /// The grant's, when this was issued.
    pub checks: u64,
}

impl Grant {
    /// Parses a stored grant. The parser's own error is dropped, because it could quote the grant.
    pub fn parse(text: &[u8]) -> Result<Self, StoreError> {
        match serde_json::from_slice::<Self>(text) {
            Ok(grant) if grant.version == VERSION => Ok(grant),
            _ => Err(StoreError::new(
                ErrorKind::Damaged,
                "a grant is damaged, or was written by a later release: upgrade seatgate",
            )),
        }
    }

    /// Groups a person's grants.
    pub fn owner(person: &Person) -> String {
        digest(&format!("{}\0{}", person.issuer, person.subject))
    }

    /// What [`tokens`](Self::tokens) are sealed for, so that they open in no other grant.
    pub fn seal_purpose(&self) -> String {
        format!("provider tokens {}", self.id)
    }

    /// Moves each scope that is not among `permitted` to [`withheld`](Self::withheld).
    pub fn keep_scopes(&mut self, permitted: &[String]) {
        self.withheld.extend(
            self.scopes
                .extract_if(.., |scope| !permitted.contains(scope)),
        );
    }

    /// The entry of `token`, if that may still be used.
    pub fn refresh_token(&self, token: &str, now: u64) -> Option<&RefreshToken> {
        let digest = digest(token);
        self.refresh
            .iter()
            .find(|known| known.digest == digest && known.is_good(now))
    }

    /// An access token that lasts until `expires_at`, and the refresh token that follows `presented`.
    ///
    /// All who present one token get the same successor, so a client's processes never hold rival tokens.
    pub fn issue(
        &mut self,
        keys: &Keys,
        id: &GrantId,
        access: (u64, Vec<String>),
        presented: Option<&str>,
        now: u64,
    ) -> [String; 2] {
        let (expires_at, scopes) = access;
        let refresh = match presented {
            Some(token) => self.replace(keys, id, token, now),
            None => keys.mint(REFRESH, id, self.expires_at),
        };
        let access = keys.derive(
            ACCESS,
            id,
            expires_at,
            &format!("{refresh} {expires_at} {scopes:?}"),
        );
        let [access_digest, refresh_digest] = [digest(&access), digest(&refresh)];
        self.access
            .retain(|token| token.expires_at > now && token.digest != access_digest);
        self.refresh
            .retain(|token| token.is_good(now) && token.digest != refresh_digest);
        self.access.push(AccessToken {
            digest: access_digest,
            expires_at,
            scopes,
        });
        self.refresh.push(RefreshToken {
            digest: refresh_digest,
            replaced_at: None,
            checks: self.checks,
        });
        self.access
            .drain(..self.access.len().saturating_sub(MOST_TOKENS));
        self.refresh
            .drain(..self.refresh.len().saturating_sub(MOST_TOKENS));
        [access, refresh]
    }

    /// Begins the grace of `token`, and returns the newest of its successors.
    fn replace(&mut self, keys: &Keys, id: &GrantId, token: &str, now: u64) -> String {
        for known in self
            .refresh
            .iter_mut()
            .filter(|known| known.digest == digest(token))
        {
            known.replaced_at.get_or_insert(now);
        }
        let mut token = token.to_owned();
        while self
            .refresh_token(&token, now)
            .is_some_and(|known| known.replaced_at.is_some())
        {
            token = keys.derive(REFRESH, id, self.expires_at, &token);
        }
        token
    }
}

impl RefreshToken {
    fn is_good(&self, now: u64) -> bool {
        self.replaced_at
            .is_none_or(|time| now <= time + REPLACED_GRACE)
    }
}
