//! One person's consent for one client on one route, as it is stored.

use serde::{Deserialize, Serialize};

use super::agent_tokens::AgentTerms;
use super::clients::Client;
use super::keys::{ACCESS, GrantId, Keys, REFRESH, digest};
use super::login::TokenSet;
use crate::base::clock;
use crate::identity::principal::stored::Person;
use crate::store::{ErrorKind, StoreError};

/// Format 1 held the provider's tokens in each grant. Format 2 names a login instead.
pub(super) const VERSION: u64 = 2;
/// The most access tokens that a grant keeps, and the most refresh tokens.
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
    /// The scopes that the route offered at the consent, and that the client did not ask for.
    #[serde(default)]
    pub unasked: Vec<String>,
    pub created_at: u64,
    pub expires_at: u64,
    pub first_used_at: Option<u64>,
    pub last_used_at: Option<u64>,
    pub code: Code,
    pub access: Vec<AccessToken>,
    pub refresh: Vec<RefreshToken>,
    /// `None` in format 1.
    pub login: Option<LoginLink>,
    /// The provider's answer from which [`person`](Self::person) was taken.
    #[serde(default)]
    pub answer_id: String,
    /// When the provider gave that answer. `None` in format 1.
    pub answered_at: Option<u64>,
    /// When the provider's refresh token lapses unless the client refreshes.
    pub renew_by: Option<u64>,
    /// Set if a person made the grant for an agent, on the account page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent: Option<AgentTerms>,
    /// In format 1, the provider's tokens, encrypted.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub tokens: String,
    /// In format 1, until when one replica may spend the provider's refresh token.
    #[serde(default, skip_serializing)]
    pub checking_until: u64,
}

/// Names the token set of a login on which something depends.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct LoginLink {
    pub owner: String,
    pub set: String,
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
}

impl Grant {
    /// Parses a stored grant. The parser's own error is dropped, because it could quote the grant.
    pub fn parse(text: &[u8]) -> Result<Self, StoreError> {
        match serde_json::from_slice::<Self>(text) {
            Ok(grant) if (1..=VERSION).contains(&grant.version) => Ok(grant),
            _ => Err(StoreError::new(
                ErrorKind::Damaged,
                "a grant is damaged, or was written by a later release: upgrade seatgate",
            )),
        }
    }

    /// Returns the id of the person's login, under which their records are listed.
    pub fn owner(&self) -> String {
        match &self.login {
            Some(link) => link.owner.clone(),
            None => owner_of(&self.person),
        }
    }

    /// Takes over the `person` from the provider's answer in `set`.
    pub fn adopt(&mut self, person: &Person, set: &TokenSet) {
        self.person = person.clone();
        self.answer_id.clone_from(&set.answer_id);
        self.answered_at = Some(set.answered_at);
        self.renew_by = set.renew_by;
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

    /// Returns the entry of `token`, unless it was replaced more than `grace` seconds ago.
    pub fn refresh_token(&self, token: &str, now: u64, grace: u64) -> Option<&RefreshToken> {
        let digest = digest(token);
        self.refresh
            .iter()
            .find(|known| known.digest == digest && known.is_good(now, grace))
    }

    /// An access token that lasts until `expires_at`, and the refresh token that follows
    /// `presented`.
    ///
    /// All who present one token get the same successor, so a client's processes never hold rival
    /// tokens.
    pub fn issue(
        &mut self,
        keys: &Keys,
        id: &GrantId,
        access: (u64, Vec<String>),
        presented: Option<&str>,
        grace: u64,
    ) -> [String; 2] {
        let now = clock::unix();
        let (expires_at, scopes) = access;
        let refresh = match presented {
            Some(token) => self.replace(keys, id, token, now, grace),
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
            .retain(|token| token.is_good(now, grace) && token.digest != refresh_digest);
        self.access.push(AccessToken {
            digest: access_digest,
            expires_at,
            scopes,
        });
        self.refresh.push(RefreshToken {
            digest: refresh_digest,
            replaced_at: None,
        });
        self.access
            .drain(..self.access.len().saturating_sub(MOST_TOKENS));
        self.refresh
            .drain(..self.refresh.len().saturating_sub(MOST_TOKENS));
        [access, refresh]
    }

    /// Begins the grace of `token`, and returns the newest of its successors.
    fn replace(&mut self, keys: &Keys, id: &GrantId, token: &str, now: u64, grace: u64) -> String {
        for known in self
            .refresh
            .iter_mut()
            .filter(|known| known.digest == digest(token))
        {
            known.replaced_at.get_or_insert(now);
        }
        let mut token = token.to_owned();
        while self
            .refresh_token(&token, now, grace)
            .is_some_and(|known| known.replaced_at.is_some())
        {
            token = keys.derive(REFRESH, id, self.expires_at, &token);
        }
        token
    }
}

impl RefreshToken {
    fn is_good(&self, now: u64, grace: u64) -> bool {
        self.replaced_at.is_none_or(|time| now <= time + grace)
    }
}

/// Returns the id of the login of `person`.
pub(super) fn owner_of(person: &Person) -> String {
    digest(&format!("{}\0{}", person.issuer, person.subject))
}
