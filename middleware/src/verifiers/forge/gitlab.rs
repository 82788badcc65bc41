//! Verifies personal, project, group and OAuth tokens at one GitLab instance.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use futures_util::future::try_join_all;
use http::StatusCode;
use secrecy::ExposeSecret;
use serde::Deserialize;

use super::api_client::{Listing, personal};
use super::{Api, ApiClient, CLIENT_NOT_READ, OTHER_SOURCES, Options};
use crate::base::clock;
use crate::identity::principal::Principal;
use crate::identity::token::Shape;
use crate::identity::unknown::{ClaimKind, Unknown};
use crate::mcp::refusal::Refusal;
use crate::outbound::client::{Outage, Reply};
use crate::outbound::lookup::Failure;
use crate::verifiers::remote::invalid;

/// The most groups whose membership is checked one by one for a token.
const MOST_CHECKS: usize = 64;
/// How many of a token's membership checks run at once.
const CHECKS_AT_ONCE: usize = 8;

forge_verifier! {
    /// Verifies tokens at a GitLab instance's `/api/v4/user`. Clones share their cache.
    ///
    /// ```
    /// use seatgate::{Allowlist, GitLabPatLayer, GitLabVerifier, GroupLookup, Source};
    ///
    /// let verifier = GitLabVerifier::builder("https://gitlab.example.com").groups(GroupLookup::IfReadable).build()?;
    /// let source = Source::new("gitlab", verifier).admission(Allowlist::default().groups(["acme/agents"]));
    /// let layer = GitLabPatLayer::from_sources(source)?;
    /// # Ok::<(), seatgate::ConfigError>(())
    /// ```
    GitLabVerifier, GitLabBuilder, GitLab
}

impl GitLabVerifier {
    /// Starts building a verifier for the instance at `url`. Include the instance's relative root
    /// if it has one, and leave out `/api/v4`.
    pub fn builder(url: impl Into<String>) -> GitLabBuilder {
        GitLabBuilder(Options {
            url: url.into(),
            ..Options::default()
        })
    }
}

struct GitLab;

#[derive(Deserialize)]
struct User {
    id: u64,
    username: String,
    name: Option<String>,
    state: Option<String>,
    bot: Option<bool>,
}

#[derive(Deserialize)]
struct Group {
    full_path: String,
}

#[derive(Deserialize)]
struct Member {
    access_level: u32,
    membership_state: Option<String>,
}

/// The answer of `/oauth/token/info`.
#[derive(Deserialize)]
struct Grant {
    application: Option<Application>,
    scope: Option<Vec<String>>,
    expires_in: Option<u32>,
}

#[derive(Deserialize)]
struct Application {
    uid: Option<String>,
}

impl Api for GitLab {
    const KIND: &'static str = "gitlab-pat";
    const PROVIDER: &'static str = "gitlab";
    const SHAPE: Shape = Shape::GitLab;
    const PREFIXES: &'static [&'static str] = &["glpat-"];
    const PUBLIC_HOSTS: &'static [&'static str] = &["gitlab.com", "www.gitlab.com"];
    const PUBLIC_API: &'static str = "https://gitlab.com";
    const USER_PATH: &'static str = "/api/v4/user";
    const HEADERS: &'static [(&'static str, &'static str)] = &[("accept", "application/json")];
    const URL_FIX: &'static str =
        "set `url` to the instance's address, with its relative root and without /api/v4";
    const GROUPS_FIX: &'static str = "create a token with the scope read_api";
    #[cfg(feature = "sign-in")]
    const OAUTH: super::OAuthSettings = super::OAuthSettings {
        authorization_path: "/oauth/authorize",
        token_path: "/oauth/token",
        revocation_path: Some("/oauth/revoke"),
        switch_prompt: "login",
        user_scope: "read_user",
        groups_scope: "read_api",
    };

    fn outage(reply: &Reply) -> Option<Outage> {
        // The API's own 403s are JSON. Any other comes from a firewall or a ban on this address.
        let is_from_api =
            || !(reply.member("error").is_empty() && reply.member("message").is_empty());
        // The limits of single endpoints are per user, and unlike the throttles they answer in
        // JSON.
        let is_owners_limit = || match reply.header("ratelimit-name") {
            Some(name) => name.starts_with("throttle_authenticated"),
            None => reply.status == StatusCode::TOO_MANY_REQUESTS && reply.body.starts_with(b"{"),
        };
        match reply.status {
            StatusCode::OK | StatusCode::UNAUTHORIZED => None,
            StatusCode::FORBIDDEN if is_from_api() => None,
            _ if is_owners_limit() => Some(personal(reply.outage(), reply)),
            _ => Some(reply.outage()),
        }
    }

    async fn identify(api: &ApiClient<Self>) -> Result<Principal, Failure> {
        let reply = api.get(Self::USER_PATH).await?;
        if reply.status != StatusCode::OK {
            return Err(refusal(&reply).into());
        }
        let user: User = reply.json()?;
        // `locked` is ignored, because anyone can lock an account with three wrong passwords.
        if user.state.as_deref() != Some("active") {
            let fix = "have an administrator activate it";
            tracing::debug!(expected = "active", received = ?user.state, fix, "a GitLab account is refused");
            return Err(Refusal::InvalidToken("its GitLab account is not active".into()).into());
        }
        // A bot is named after its token, and any maintainer can choose that name.
        let is_bot = user.bot == Some(true);
        let name = if is_bot { None } else { user.name };
        let principal = with_grant(api, api.principal(user.id, user.username, name)?).await?;
        let groups = groups(api, &principal, user.id).await?;
        Ok(api.with_groups(principal, groups))
    }
}

/// Finds all groups of which `user` is a member.
///
/// GitLab has no single list of them. The list by access level lacks the groups that invited one of
/// the user's groups. The list of related groups has those, but also parent groups and the groups
/// of single projects, so the membership in each of these is checked.
async fn groups(
    api: &ApiClient<GitLab>,
    principal: &Principal,
    user: u64,
) -> Result<Listing<String>, Failure> {
    let own: Listing<Group> = api.groups("/api/v4/groups?min_access_level=10&").await?;
    let items = own.items.into_iter().map(|group| group.full_path).collect();
    let mut groups = Listing {
        items,
        unknown: own.unknown,
    };
    if groups.unknown.is_some() {
        return Ok(groups);
    }
    // Without `all_available=false`, an administrator would get every group.
    let related: Listing<Group> = api.groups("/api/v4/groups?all_available=false&").await?;
    groups.unknown = related.unknown;
    let mut members: HashSet<String> = groups.items.iter().cloned().collect();
    // Parents are checked first, since their members are members of all their subgroups.
    let mut by_depth = BTreeMap::<usize, Vec<String>>::new();
    for Group { full_path: path } in related.items {
        if !members.contains(&path) && api.wants(principal, &path) {
            by_depth
                .entry(path.matches('/').count())
                .or_default()
                .push(path);
        }
    }
    let mut checks_left = MOST_CHECKS;
    for paths in by_depth.into_values() {
        let inherits = |path: &String| {
            path.match_indices('/')
                .any(|(at, _)| members.contains(&path[..at]))
        };
        let (mut found, mut open): (Vec<String>, Vec<String>) =
            paths.into_iter().partition(inherits);
        if open.len() > checks_left {
            let cause = "its owner can see too many groups without being a direct member";
            groups.unknown = Some(Unknown::new(
                ClaimKind::Groups,
                cause,
                "use an account with fewer groups",
            ));
            open.truncate(checks_left);
        }
        checks_left -= open.len();
        for batch in open.chunks(CHECKS_AT_ONCE) {
            let checks: Vec<_> = batch
                .iter()
                .map(|path| is_member(api, path, user))
                .collect();
            for (path, answer) in batch.iter().zip(try_join_all(checks).await?) {
                match answer {
                    Some(true) => found.push(path.clone()),
                    Some(false) => {}
                    None => {
                        let cause = format!("the token may not read the members of {path:?}");
                        groups.unknown =
                            Some(Unknown::new(ClaimKind::Groups, cause, GitLab::GROUPS_FIX));
                    }
                }
            }
        }
        members.extend(found.iter().cloned());
        groups.items.extend(found);
    }
    Ok(groups)
}

/// Returns whether `user` is at least a guest of `group`, directly or not. Returns `None` if the
/// token may not read the group's members.
async fn is_member(
    api: &ApiClient<GitLab>,
    group: &str,
    user: u64,
) -> Result<Option<bool>, Outage> {
    let group: String = url::form_urlencoded::byte_serialize(group.as_bytes()).collect();
    let reply = api
        .send(&format!("/api/v4/groups/{group}/members/all/{user}"))
        .await?;
    match (reply.status, GitLab::outage(&reply)) {
        // A proxy that decodes the `%2F` gets a 404 too, but one with `error` in place of
        // `message`.
        (StatusCode::NOT_FOUND, _) => Ok((!reply.member("message").is_empty()).then_some(false)),
        (_, Some(outage)) => Err(personal(outage, &reply)),
        (StatusCode::OK, None) => {
            let member: Member = reply.json()?;
            Ok(Some(
                member.access_level >= 10 && member.membership_state.as_deref() != Some("awaiting"),
            ))
        }
        (_, None) => Ok(None),
    }
}

/// Returns the refusal for GitLab's 401 or 403 to a token.
fn refusal(reply: &Reply) -> Refusal {
    if reply.status == StatusCode::UNAUTHORIZED {
        let fix = "create a new token, and check that `url` is the instance that issued it";
        return invalid("GitLab says that it is unknown, expired or revoked", fix);
    }
    let received = reply.member("error");
    if matches!(
        received.as_str(),
        "insufficient_scope" | "insufficient_granular_scope"
    ) {
        let expected = "the scope read_user, read_api or api";
        let fix = "create a token with the scope read_user, or with read_api if groups are checked";
        tracing::debug!(expected, received, fix, "a GitLab token lacks a scope");
        return Refusal::InvalidToken(
            "it lacks the GitLab scope read_user, read_api or api".into(),
        );
    }
    let fix =
        "sign in to GitLab, which says whether the account is blocked or has a step to finish";
    invalid("GitLab does not let its account use the API", fix)
}

/// Adds the scopes, expiry and application of an OAuth token. A token with a prefix is a personal,
/// project or group token, which has no application.
async fn with_grant(api: &ApiClient<GitLab>, principal: Principal) -> Result<Principal, Outage> {
    let unread = |principal: Principal| {
        principal.with_unknown_scopes("this token's scopes are not read", OTHER_SOURCES)
    };
    if api.forge.has_prefix(api.token.expose_secret()) {
        return Ok(unread(principal));
    }
    if !api.forge.options.clients {
        return Ok(unread(principal).with_unknown_client(CLIENT_NOT_READ, OTHER_SOURCES));
    }
    let reply = api.send("/oauth/token/info").await?;
    if matches!(reply.status.as_u16(), 400 | 401 | 404) {
        return Ok(unread(principal));
    }
    if let Some(outage) = GitLab::outage(&reply) {
        return Err(personal(outage, &reply));
    }
    let grant: Grant = reply.json()?;
    let mut principal = principal;
    if let Some(seconds) = grant.expires_in {
        principal = principal.with_expiry(clock::now() + Duration::from_secs(seconds.into()));
    }
    if let Some(client) = grant.application.and_then(|application| application.uid) {
        principal = principal.with_client(client);
    }
    Ok(principal.with_scopes(grant.scope.unwrap_or_default()))
}
