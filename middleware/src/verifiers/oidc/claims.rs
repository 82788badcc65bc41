//! Checks the claims of a JWT or of an introspection reply, and builds a principal from them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;

use super::act::actor_in;
use super::names::{Naming, client};
use super::values::{ListClaim, each, find, text};
use crate::base::clock;
use crate::identity::audience::Audiences;
use crate::identity::principal::Principal;
use crate::mcp::refusal::Refusal;
use crate::outbound::client::LEEWAY;
use crate::verifiers::remote::invalid;

/// The end of the year 9999.
const LATEST: f64 = 253_402_300_799.0;

/// A source's settings for reading claims.
pub struct ClaimRules {
    pub audiences: Audiences,
    pub audience_claim: String,
    pub naming: Naming,
    pub groups: ListClaim,
    pub scopes: ListClaim,
    /// The claims that an allowlist asks about.
    pub kept: Vec<String>,
}

impl ClaimRules {
    /// Checks the times, kind and audience in `claims`, and returns the token's holder. `claims`
    /// must be known to come from `issuer`. For `sends_usernames`, see [`Naming::principal`].
    pub fn principal(
        &self,
        issuer: &str,
        claims: &Value,
        sends_usernames: Option<bool>,
    ) -> Result<Principal, Refusal> {
        let expiry = check_times(claims)?;
        check_kind(claims)?;
        let audiences = self.audiences_in(claims);
        if audiences.is_empty() && !claims["client_id"].is_null() {
            let fix = r#"if the provider never sends one, set audience_claim = "client_id""#;
            tracing::debug!(
                expected = self.audience_claim,
                fix,
                "a token names no audience"
            );
        }
        self.audiences.check(&audiences).inspect_err(|_| {
            tracing::debug!(
                claim = self.audience_claim,
                "the audience comes from this claim"
            );
        })?;

        let mut principal = self
            .holder(issuer, claims, sends_usernames)?
            .with_audiences(audiences);
        if let Some(actor) = actor_in(claims)? {
            principal = principal.with_actor(actor);
        }
        if let Some(expiry) = expiry {
            principal = principal.with_expiry(expiry);
        }
        Ok(principal)
    }

    /// Returns the audiences that `claims` name.
    pub fn audiences_in(&self, claims: &Value) -> Vec<String> {
        match find(claims, &self.audience_claim) {
            Some(value) => each(value).iter().filter_map(text).collect(),
            None => Vec::new(),
        }
    }

    /// Reads all that an access token's `claims` say about its holder, without checking its times,
    /// kind or audience.
    pub fn holder(
        &self,
        issuer: &str,
        claims: &Value,
        sends_usernames: Option<bool>,
    ) -> Result<Principal, Refusal> {
        let named = self.naming.principal(issuer, claims, sends_usernames)?;
        let (scopes, unknown_scopes) = self.scopes.read(claims);
        if !self.scopes.claims.is_empty() {
            tracing::trace!(claims = ?self.scopes.claims, received = ?scopes, "the scopes come from these claims");
        }
        let mut roles = Vec::new();
        if self.scopes.claims.iter().any(|claim| claim == "roles") {
            let is_role =
                |scope: &&String| each(&claims["roles"]).iter().any(|role| role == *scope);
            roles = scopes.iter().filter(is_role).cloned().collect();
        }
        let mut principal = self
            .describe(named, claims)
            .with_scopes(scopes)
            .with_roles(roles);
        principal = match client(claims) {
            Some(client) => principal.with_client(client),
            None => principal.with_unknown_client(
                "none of the claims `client_id`, `azp`, `appid` and `cid` is in the token",
                "have the provider send one, or leave this source out of the rule's `sources`",
            ),
        };
        if let Some(unknown) = unknown_scopes {
            principal = principal.with_unknown(unknown);
        }
        Ok(principal)
    }

    /// Adds the groups, the display name and the kept claims in `claims` to `principal`.
    pub fn describe(&self, mut principal: Principal, claims: &Value) -> Principal {
        let (groups, unknown_groups) = self.groups.read(claims);
        if !self.groups.claims.is_empty() {
            tracing::trace!(claims = ?self.groups.claims, received = ?groups, "the groups come from these claims");
        }
        principal = principal.with_groups(groups);
        if let Some(unknown) = unknown_groups {
            principal = principal.with_unknown(unknown);
        }
        if let Some(name) = display_name(claims) {
            principal = principal.with_display_name(name);
        }
        for name in &self.kept {
            if !self.naming.can_rely_on(name, claims) {
                continue;
            }
            let mut values = Vec::new();
            for value in find(claims, name).map(each).unwrap_or_default() {
                match value {
                    Value::Bool(flag) => values.push(flag.to_string()),
                    value => values.extend(text(value)),
                }
            }
            principal = principal.with_claim(name, values);
        }
        principal
    }
}

/// Returns the name in `claims` that is best to show to people.
pub fn display_name(claims: &Value) -> Option<String> {
    ["name", "preferred_username", "email"]
        .iter()
        .find_map(|name| text(&claims[name]))
}

/// Refuses a token that has expired or is not valid yet, and returns its expiry.
pub fn check_times(claims: &Value) -> Result<Option<SystemTime>, Refusal> {
    let time = |name: &str| match &claims[name] {
        Value::Null => Ok(None),
        value => value
            .as_f64()
            .map(|seconds| Some(UNIX_EPOCH + Duration::from_secs_f64(seconds.clamp(0.0, LATEST))))
            .ok_or_else(|| {
                tracing::debug!(claim = name, "this claim is not a number");
                invalid(
                    "one of its times is not a number",
                    "have the provider send seconds",
                )
            }),
    };
    let now = clock::now();
    let expiry = time("exp")?;
    if let Some(age) = expiry.and_then(|expiry| now.duration_since(expiry).ok()) {
        let received = format!("an `exp` {} s in the past", age.as_secs());
        let fix =
            "get a new token; if it is new, synchronise this machine's clock and the provider's";
        tracing::debug!(
            expected = "an `exp` in the future",
            received,
            fix,
            "a token has expired"
        );
        return Err(Refusal::ExpiredToken);
    }
    for name in ["nbf", "iat"] {
        if let Some(ahead) = time(name)?.and_then(|time| time.duration_since(now).ok())
            && ahead > LEEWAY
        {
            let expected = format!("an `{name}` at most {} s ahead", LEEWAY.as_secs());
            let received = format!("an `{name}` {} s ahead", ahead.as_secs());
            let fix = "synchronise this machine's clock and the provider's with NTP";
            tracing::warn!(
                expected,
                received,
                fix,
                "a token is not valid yet, which suggests clock skew"
            );
            return Err(Refusal::InvalidToken("it is not valid yet".into()));
        }
    }
    Ok(expiry)
}

/// Refuses ID, refresh and logout tokens, and tokens that are bound to a key. Providers sign and
/// introspect those too.
pub fn check_kind(claims: &Value) -> Result<(), Refusal> {
    let is = |claim: &str, kinds: &[&str]| {
        claims[claim]
            .as_str()
            .is_some_and(|kind| kinds.iter().any(|other| kind.eq_ignore_ascii_case(other)))
    };
    let other_kinds = ["refresh_token", "refresh", "id"];
    let signs = [
        ("typ", is("typ", &["ID", "Refresh", "Offline", "Logout"])),
        ("token_type", is("token_type", &other_kinds)),
        ("token_use", is("token_use", &other_kinds)),
        ("events", claims["events"].is_object()),
    ];
    if let Some((claim, _)) = signs.into_iter().find(|(_, is_shown)| *is_shown) {
        tracing::debug!(claim, "this claim shows the token's kind");
        return Err(invalid(
            "it is not an access token",
            "send the access token, not the ID or refresh token",
        ));
    }
    if !claims["cnf"].is_null() {
        tracing::debug!(claim = "cnf", "this claim binds the token to a key");
        let fix = "have the provider issue plain bearer tokens, without DPoP or mutual TLS";
        return Err(invalid(
            "it is bound to a key, and no proof of that is checked here",
            fix,
        ));
    }
    Ok(())
}
