//! Picks a token's subject and login from its claims. A missing claim must not give one person a
//! second user id.

use serde_json::Value;

use super::values::{find, is_true, text};
use crate::identity::names::begins_with;
use crate::identity::principal::Principal;
use crate::identity::unknown::{ClaimKind, Unknown};
use crate::mcp::refusal::Refusal;
use crate::verifiers::remote::invalid;

pub const USUAL_USER_CLAIMS: [&str; 3] = ["preferred_username", "sub", "client_id"];
/// The claims that show that a token is a person's. `username` is RFC 7662's member, and
/// `user_name` is Spring's.
const PERSON_CLAIMS: [&str; 4] = ["preferred_username", "username", "user_name", "email"];
const CLIENT_PREFIX: &str = "client.";
const ONE_CLAIM: &str = "have the provider put it in every access token; if it is in none, set user_claim to the \
                         claim that is, such as \"sub\"; if the token is a client's own, list that in service_clients";

/// A source's settings for naming callers.
pub struct Naming {
    /// The claims to take the login from. The first that a token has is used.
    pub user: Vec<String>,
    /// The operator chose `user`, and so expects people's tokens to have its first claim.
    pub is_chosen: bool,
    /// The claim that holds the subject, if it is not `sub`.
    pub subject: Option<String>,
    pub service_clients: Vec<String>,
    pub assume_email_verified: bool,
}

impl Naming {
    /// Returns a principal with the subject and login in `claims`. `sends_usernames` says whether
    /// the issuer's tokens can have a `preferred_username`, if that is known.
    pub fn principal(
        &self,
        issuer: &str,
        claims: &Value,
        sends_usernames: Option<bool>,
    ) -> Result<Principal, Refusal> {
        let named = self
            .user
            .iter()
            .find_map(|claim| Some((claim.as_str(), text(find(claims, claim)?)?)));
        let Some((claim, name)) = named else {
            let received: Vec<&String> = claims
                .as_object()
                .into_iter()
                .flat_map(|all| all.keys())
                .collect();
            let fix = "set user_claim to a claim that the provider sends";
            tracing::warn!(expected = ?self.user, ?received, fix, "a token names nobody");
            return Err(Refusal::InvalidToken("it names nobody".into()));
        };
        tracing::debug!(claim, received = ?name, "the user's name comes from this claim");
        if !self.can_rely_on(claim, claims) {
            let fix = "verify the address at the provider, and have it send `email_verified`; if all its \
                       addresses are verified, set assume_email_verified = true";
            return Err(invalid("its e-mail address is not verified", fix));
        }
        let (subject, unknown_subject) = self.subject(claims, claim, &name)?;
        let unknown_login = self.check_fallback(claims, claim, sends_usernames)?;
        let login = match claim {
            "client_id" => format!("{CLIENT_PREFIX}{name}"),
            _ if begins_with(&name, CLIENT_PREFIX) => {
                return Err(unusable(&name, "`client.` is kept for clients"));
            }
            _ => name,
        };
        let mut principal = Principal::new(issuer, subject, login);
        for unknown in [unknown_subject, unknown_login].into_iter().flatten() {
            principal = principal.with_unknown(unknown);
        }
        Ok(principal)
    }

    /// Returns whether `claim` can be trusted. Only `email` may not be, because people often type
    /// in their own address. It needs `email_verified`, or Entra ID's `xms_edov`.
    pub fn can_rely_on(&self, claim: &str, claims: &Value) -> bool {
        claim != "email"
            || ["email_verified", "xms_edov"]
                .iter()
                .find_map(|name| find(claims, name))
                .map_or(self.assume_email_verified, is_true)
    }

    /// Handles a login that came from `claim` because the token lacks the first claim of
    /// `user_claim`. If the holder's other tokens have that claim, the token is refused. If they
    /// might, the login is marked as unknown.
    fn check_fallback(
        &self,
        claims: &Value,
        claim: &str,
        sends_usernames: Option<bool>,
    ) -> Result<Option<Unknown>, Refusal> {
        let Some(first) = self.user.first().filter(|first| *first != claim) else {
            return Ok(None);
        };
        if self.own_client(claims).is_some() {
            return Ok(None);
        }
        let sub = text(&claims["sub"]);
        let is_expected = match &sub {
            // This could be a client's own token, or a person's that lacks its claims.
            None if claim == "client_id" => None,
            _ if self.is_chosen => Some(true),
            Some(sub) if sub.starts_with("system:serviceaccount:") => Some(false),
            _ => sends_usernames,
        };
        let cause = || {
            format!(
                "the claim `{first}` is not in the token, so the user id would be from `{claim}`"
            )
        };
        match is_expected {
            Some(false) => Ok(None),
            None => Ok(Some(Unknown::new(ClaimKind::Login, cause(), ONE_CLAIM))),
            Some(true) => {
                tracing::warn!(
                    received = cause(),
                    fix = ONE_CLAIM,
                    "a token would give its holder a second id"
                );
                Err(Refusal::InvalidToken(
                    "it lacks the claim that names its user".into(),
                ))
            }
        }
    }

    /// Returns the token's subject. If the subject claim is missing, it builds one such as
    /// `client_id:app`, and marks a person's as unknown. `name` is the login, which came from
    /// `claim`.
    fn subject(
        &self,
        claims: &Value,
        claim: &str,
        name: &str,
    ) -> Result<(String, Option<Unknown>), Refusal> {
        let wanted = self.subject.as_deref().unwrap_or("sub");
        if let Some(subject) = find(claims, wanted).and_then(text) {
            if self.is_tagged(&subject) {
                return Err(unusable(&subject, "it imitates a tagged subject"));
            }
            // This is the form that a token without `sub` gets, so setting subject_claim keeps every pin.
            if PERSON_CLAIMS.contains(&wanted) {
                return Ok((format!("{wanted}:{subject}"), None));
            }
            return Ok((subject, None));
        }
        let own_client = self.own_client(claims);
        let cause = format!("the claim `{wanted}` is not in the token");
        let fix = "have the provider put it in every token, or set subject_claim to a claim that always is";
        // A person comes before a client, or all users of one client would own each other's sessions.
        let subject = match (&own_client, text(&claims["preferred_username"])) {
            (Some(client), _) if self.subject.is_some() => format!("client_id:{client}"),
            _ if self.subject.is_some() => {
                tracing::warn!(received = cause, fix, "a token has no subject");
                return Err(Refusal::InvalidToken(
                    "it lacks the claim that holds its subject".into(),
                ));
            }
            (_, Some(username)) => format!("preferred_username:{username}"),
            _ if claim == "client_id" && self.user.len() > 1 && names_a_person(claims) => {
                let fix = "put the claim that names the person, such as `username` or `email`, first in user_claim";
                tracing::warn!(expected = ?self.user, fix, "all users of a client would share its id");
                return Err(Refusal::InvalidToken(
                    "it names its user by a claim that is not read".into(),
                ));
            }
            _ => format!("{claim}:{name}"),
        };
        if own_client.is_some() {
            return Ok((subject, None));
        }
        Ok((subject, Some(Unknown::new(ClaimKind::Subject, cause, fix))))
    }

    /// Returns the client, if the claims show that it acts for itself and not for a person. A
    /// missing claim never shows that.
    fn own_client(&self, claims: &Value) -> Option<String> {
        let sub = claims["sub"].as_str();
        client(claims).filter(|client| {
            // RFC 9068 makes `sub` the client, and Auth0 adds `@clients`. Entra ID makes `sub` equal
            // `oid`, or sends `idtyp`.
            sub.is_some_and(|sub| {
                sub == client
                    || sub.strip_suffix("@clients") == Some(client)
                    || claims["oid"] == sub && claims["tid"].is_string()
            }) || claims["idtyp"] == "app"
                || self.service_clients.contains(client)
        })
    }

    /// Returns whether `sub` looks like a subject that was built from another claim, such as
    /// `client_id:app`.
    fn is_tagged(&self, sub: &str) -> bool {
        let mut tags = self
            .user
            .iter()
            .map(String::as_str)
            .chain(["preferred_username", "client_id"]);
        tags.any(|tag| {
            tag != "sub"
                && sub
                    .strip_prefix(tag)
                    .is_some_and(|rest| rest.starts_with(':'))
        })
    }
}

/// The OAuth client that the token was issued to.
pub fn client(claims: &Value) -> Option<String> {
    ["client_id", "azp", "appid", "cid"]
        .iter()
        .find_map(|name| text(&claims[name]))
}

fn names_a_person(claims: &Value) -> bool {
    PERSON_CLAIMS
        .iter()
        .any(|claim| text(&claims[claim]).is_some())
}

/// Logs why `name` cannot be a user id, and returns the refusal.
fn unusable(name: &str, why: &str) -> Refusal {
    let fix = "rename the account, or change user_claim";
    tracing::info!(received = ?name, fix, "a user id is unusable: {why}");
    Refusal::UnusableIdentity
}
