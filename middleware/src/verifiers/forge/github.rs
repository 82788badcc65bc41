//! Verifies users' tokens at GitHub or at one GitHub Enterprise instance.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::StatusCode;
use serde::Deserialize;

use super::api_client::{Listing, THROTTLE_WAIT};
use super::{Api, ApiClient, Options};
use crate::base::clock;
use crate::identity::principal::Principal;
use crate::identity::token::Shape;
use crate::identity::unknown::{ClaimKind, Unknown};
use crate::outbound::client::{BackoffScope, Outage, Reply};
use crate::outbound::lookup::Failure;
use crate::verifiers::remote::invalid;

/// GitHub's hourly quota for requests from one address that have no valid token.
const ANONYMOUS_QUOTA: u64 = 60;

forge_verifier! {
    /// Verifies tokens at the `/user` of GitHub's API. Groups are organizations, and teams as
    /// `org/team`. Clones share their cache.
    ///
    /// ```
    /// use seatgate::{Allowlist, GitHubPatLayer, GitHubVerifier, Source};
    ///
    /// let verifier = GitHubVerifier::builder("https://api.github.com").build()?;
    /// let source = Source::new("github", verifier).admission(Allowlist::default().users(["octocat"]));
    /// let layer = GitHubPatLayer::from_sources(source)?;
    /// # Ok::<(), seatgate::ConfigError>(())
    /// ```
    GitHubVerifier, GitHubBuilder, GitHub
}

impl GitHubVerifier {
    /// Starts building a verifier for the API at `url`. That is `https://api.github.com`, or
    /// `https://HOST/api/v3` for Enterprise Server.
    pub fn builder(url: impl Into<String>) -> GitHubBuilder {
        GitHubBuilder(Options {
            url: url.into(),
            ..Options::default()
        })
    }
}

struct GitHub;

#[derive(Deserialize)]
struct User {
    id: u64,
    login: String,
    name: Option<String>,
    suspended_at: Option<String>,
}

#[derive(Deserialize)]
struct Organization {
    login: String,
}

#[derive(Deserialize)]
struct Team {
    slug: String,
    organization: Organization,
}

impl Api for GitHub {
    const KIND: &'static str = "github-pat";
    const PROVIDER: &'static str = "github";
    const SHAPE: Shape = Shape::GitHub;
    const PREFIXES: &'static [&'static str] = &["ghp_", "github_pat_", "gho_", "ghu_"];
    const PUBLIC_HOSTS: &'static [&'static str] =
        &["api.github.com", "github.com", "www.github.com"];
    const PUBLIC_API: &'static str = "https://api.github.com";
    const USER_PATH: &'static str = "/user";
    const HEADERS: &'static [(&'static str, &'static str)] = &[
        ("accept", "application/vnd.github+json"),
        ("x-github-api-version", "2022-11-28"),
    ];
    const URL_FIX: &'static str =
        "set `url` to the API's address: https://HOST/api/v3 for Enterprise Server";
    const GROUPS_FIX: &'static str = "create a token with the scope read:org";
    #[cfg(feature = "sign-in")]
    const OAUTH: super::OAuthSettings = super::OAuthSettings {
        authorization_path: "/login/oauth/authorize",
        token_path: "/login/oauth/access_token",
        revocation_path: None,
        switch_prompt: "select_account",
        user_scope: "read:user",
        groups_scope: "read:org",
    };

    /// GitHub's API is below `/api/v3`, or on a host whose name starts with `api.`.
    #[cfg(feature = "sign-in")]
    fn web_url(base: &str) -> String {
        base.trim_end_matches("/api/v3")
            .replacen("://api.", "://", 1)
    }

    /// GitHub throttles with a 403 as well as with a 429.
    fn outage(reply: &Reply) -> Option<Outage> {
        match reply.status {
            StatusCode::OK | StatusCode::UNAUTHORIZED => None,
            StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS if is_throttle(reply) => {
                Some(throttle(reply))
            }
            StatusCode::FORBIDDEN if !reply.member("message").is_empty() => None,
            status if status.is_server_error() => Some(reply.outage()),
            _ => Some(Outage {
                fix: Self::URL_FIX.into(),
                ..reply.outage()
            }),
        }
    }

    async fn identify(api: &ApiClient<Self>) -> Result<Principal, Failure> {
        let reply = api.get(Self::USER_PATH).await?;
        if reply.status == StatusCode::UNAUTHORIZED {
            let fix = "create a new token, and check that `url` is the instance that issued it";
            return Err(invalid("GitHub says that it is unknown, expired or revoked", fix).into());
        }
        let mut user: Option<User> = None;
        if reply.status == StatusCode::OK {
            user = Some(reply.json()?);
        }
        let Some(user) = user.filter(|user| user.suspended_at.is_none()) else {
            let fix = "use the token of a user who is not suspended";
            return Err(invalid("GitHub does not let it read its user", fix).into());
        };
        let principal = api.principal(user.id, user.login, user.name)?;
        let mut principal = with_grant(api, principal, &reply);
        if let Some(time) = expiry(&reply) {
            principal = principal.with_expiry(time);
        }

        let organizations: Listing<Organization> = api.groups("/user/orgs?").await?;
        let teams: Listing<Team> = api.groups("/user/teams?").await?;
        let unknown = organizations
            .unknown
            .or(teams.unknown)
            .or_else(|| hidden_groups(&principal, &reply));
        let mut items = Vec::new();
        for organization in organizations.items {
            items.push(organization.login);
        }
        for team in teams.items {
            items.push(format!("{}/{}", team.organization.login, team.slug));
        }
        Ok(api.with_groups(principal, Listing { items, unknown }))
    }
}

/// Adds the token's scopes and OAuth application, which GitHub reports in the headers of `reply`.
fn with_grant(api: &ApiClient<GitHub>, principal: Principal, reply: &Reply) -> Principal {
    let principal = match reply.header("x-oauth-scopes") {
        Some(list) => {
            let scopes = list
                .split(',')
                .map(str::trim)
                .filter(|scope| !scope.is_empty());
            principal.with_scopes(scopes.map(str::to_owned).collect())
        }
        None => principal.with_unknown_scopes(
            "GitHub does not say what this token may do",
            super::OTHER_SOURCES,
        ),
    };
    match reply.header("x-oauth-client-id") {
        Some(client) if api.forge.options.clients => principal.with_client(client),
        Some(_) => principal.with_unknown_client(super::CLIENT_NOT_READ, super::OTHER_SOURCES),
        None => principal,
    }
}

/// Returns the reason why GitHub's lists may lack some groups. A fine-grained token or an
/// application sees only the organizations that have approved it.
fn hidden_groups(principal: &Principal, reply: &Reply) -> Option<Unknown> {
    let reads_all = principal
        .scopes()
        .iter()
        .any(|scope| ["read:org", "write:org", "admin:org"].contains(&&**scope));
    if reads_all && reply.header("x-oauth-client-id").is_none() {
        return None;
    }
    Some(Unknown::new(
        ClaimKind::Groups,
        "GitHub may show this kind of token only some of its owner's organizations",
        "use a classic personal token with the scope read:org",
    ))
}

/// Returns when the token expires. GitHub sometimes sends the current time in this header, so a
/// time that is not in the future is ignored.
fn expiry(reply: &Reply) -> Option<SystemTime> {
    let text = reply
        .header("github-authentication-token-expiration")?
        .replace("UTC", "+0000");
    let seconds = jiff::Timestamp::strptime("%Y-%m-%d %H:%M:%S %z", text)
        .ok()?
        .as_second();
    let time = UNIX_EPOCH.checked_add(Duration::from_secs(seconds.try_into().ok()?))?;
    (time > reply.date().unwrap_or_else(clock::now) + Duration::from_secs(1)).then_some(time)
}

/// Returns whether a 403 or 429 reports one of GitHub's rate limits.
fn is_throttle(reply: &Reply) -> bool {
    let message = reply.member("message");
    reply.status == StatusCode::TOO_MANY_REQUESTS
        || reply.header("retry-after").is_some()
        || reply.header("x-ratelimit-remaining") == Some("0")
        || ["rate limit", "abuse detection", "login attempts"]
            .iter()
            .any(|words| message.contains(words))
}

/// Returns the outage for a rate limit, with how long it lasts and whose tokens it affects.
fn throttle(reply: &Reply) -> Outage {
    let number = |name: &str| reply.header(name)?.parse::<u64>().ok();
    let reset = || {
        if number("x-ratelimit-remaining") != Some(0) {
            return None;
        }
        let time = number("x-ratelimit-reset")?;
        UNIX_EPOCH
            .checked_add(Duration::from_secs(time))?
            .duration_since(clock::now())
            .ok()
    };
    let is_personal = number("x-ratelimit-limit").is_some_and(|quota| quota > ANONYMOUS_QUOTA)
        || ["secondary rate limit", "abuse detection", "for user"]
            .iter()
            .any(|words| reply.member("message").contains(words));
    let outage = reply.outage();
    let wait = outage
        .retry_after
        .or_else(reset)
        .or((!reply.member("message").is_empty()).then_some(THROTTLE_WAIT));
    let backoff = if is_personal {
        BackoffScope::Owner
    } else {
        BackoffScope::UnknownTokens
    };
    Outage {
        backoff,
        fix: "wait for GitHub's rate limit, or raise cache_ttl".into(),
        ..outage
    }
    .asking_for(wait)
}
