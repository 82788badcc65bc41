//! Makes the calls to a forge's API that identify one token.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;

use super::{Api, Forge, GroupLookup};
use crate::identity::admission::{bare_name, covers};
use crate::identity::principal::{Principal, ProviderAccount};
use crate::identity::unknown::{ClaimKind, Unknown};
use crate::mcp::refusal::Refusal;
use crate::outbound::client::{BackoffScope, Outage, Reply};
use crate::outbound::lookup::Failure;

const PAGE: usize = 100;
const MOST_PAGES: usize = 20;
/// The wait after a rate limit that names no time. Both forges count by the minute, and GitHub bans
/// clients that keep asking.
pub(super) const THROTTLE_WAIT: Duration = Duration::from_secs(60);
const FAULT_WAIT: Duration = Duration::from_secs(2);

/// Calls a forge's API with one caller's token.
pub(super) struct ApiClient<A> {
    pub forge: Arc<Forge<A>>,
    pub token: SecretString,
}

/// A list of groups, with the reason why it may be incomplete.
pub(super) struct Listing<T> {
    pub items: Vec<T>,
    pub unknown: Option<Unknown>,
}

impl<A: Api> ApiClient<A> {
    /// Fetches `path`. The reply is either a 200 or the forge's rejection of the token, and
    /// anything else is an outage.
    pub async fn get(&self, path: &str) -> Result<Reply, Outage> {
        let reply = self.send(path).await?;
        match A::outage(&reply) {
            Some(outage) => Err(outage),
            None => Ok(reply),
        }
    }

    /// Fetches `path` for a token whose owner is already known. An outage then delays only this
    /// token, and the API's own 4xx errors count as rejections.
    pub async fn get_own(&self, path: &str) -> Result<Reply, Outage> {
        let reply = self.send(path).await?;
        let is_refusal = matches!(reply.status.as_u16(), 400 | 404 | 410 | 422)
            && !(reply.member("message").is_empty() && reply.member("error").is_empty());
        match A::outage(&reply) {
            Some(outage) if !is_refusal => Err(personal(outage, &reply)),
            _ => Ok(reply),
        }
    }

    /// Fetches `path`, and returns the reply whatever its status.
    pub async fn send(&self, path: &str) -> Result<Reply, Outage> {
        let url = self.forge.url(path)?;
        let reply = self.forge.lookup.client.call(Method::GET, &url, |request| {
            let mut request = request.bearer_auth(self.token.expose_secret());
            for (name, value) in A::HEADERS {
                request = request.header(*name, *value);
            }
            request
        });
        reply.await
    }

    /// Builds the principal for the account `id`. `name` is its display name.
    pub fn principal(
        &self,
        id: u64,
        username: String,
        name: Option<String>,
    ) -> Result<Principal, Refusal> {
        if username.is_empty() {
            return Err(Refusal::InvalidToken("it names nobody".into()));
        }
        let base_url = self.forge.base.clone();
        let user_id = id.to_string();
        let display_name = name
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| username.clone());
        let login = if self.forge.options.numeric_ids {
            &user_id
        } else {
            &username
        };
        Ok(Principal::new(&base_url, format!("{base_url}#{id}"), login)
            .into_static()
            .ignoring_case()
            .with_display_name(&display_name)
            .with_provider(ProviderAccount {
                provider: A::PROVIDER,
                base_url,
                user_id,
                username,
                display_name,
            }))
    }

    /// Fetches every page of a list of groups. `path` must end in `?` or `&`.
    pub async fn groups<T: DeserializeOwned>(&self, path: &str) -> Result<Listing<T>, Failure> {
        let mut groups = Vec::new();
        let mut unknown = None;
        if self.forge.options.groups == GroupLookup::Off {
            let fix = "set read_groups = true, or leave this source out of the rule's `sources`";
            return self.incomplete(groups, "this source's groups are not read", fix);
        }
        // Pages are counted here. A `Link` is never followed, since it could name another host.
        for page in 1..=MOST_PAGES {
            let reply = self
                .get_own(&format!("{path}per_page={PAGE}&page={page}"))
                .await?;
            if reply.status != StatusCode::OK {
                return self.incomplete(groups, "it may not list its groups", A::GROUPS_FIX);
            }
            if reply
                .header("x-github-sso")
                .is_some_and(|sso| sso.starts_with("partial-results"))
            {
                let fix = "authorize the token for single sign-on with each organization";
                unknown = Some(Unknown::new(
                    ClaimKind::Groups,
                    "GitHub left out organizations that use SAML",
                    fix,
                ));
            }
            let batch: Vec<T> = reply.json()?;
            let goes_on = match (reply.header("x-next-page"), reply.header("link")) {
                (Some(next), _) => !next.is_empty(),
                (None, Some(links)) => links.contains(r#"rel="next""#),
                (None, None) => batch.len() == PAGE,
            };
            groups.extend(batch);
            if !goes_on {
                return Ok(Listing {
                    items: groups,
                    unknown,
                });
            }
        }
        self.incomplete(
            groups,
            "its owner is in more than 2000 groups",
            "use an account with fewer groups",
        )
    }

    /// Returns whether [`with_groups`](Self::with_groups) could keep `group`.
    #[cfg(feature = "gitlab")]
    pub fn wants(&self, principal: &Principal, group: &str) -> bool {
        let entries = self.forge.options.only_groups.as_ref();
        entries.is_none_or(|entries| {
            entries
                .iter()
                .any(|entry| covers(principal, bare_name(entry), group))
        })
    }

    /// Adds the listed groups to `principal`. With `only_groups`, it adds only the first group that
    /// matches each entry.
    pub fn with_groups(&self, principal: Principal, listing: Listing<String>) -> Principal {
        let Listing {
            items: mut groups,
            mut unknown,
        } = listing;
        if let Some(entries) = &self.forge.options.only_groups {
            let first = |entry: &String| {
                groups
                    .iter()
                    .find(|group| covers(&principal, bare_name(entry), group))
            };
            let kept: BTreeSet<String> = entries.iter().filter_map(first).cloned().collect();
            groups = kept.into_iter().collect();
            let cause = "only the groups in allow_groups are kept";
            unknown.get_or_insert(Unknown::new(
                ClaimKind::Groups,
                cause,
                "set read_groups = true if rules need others",
            ));
        }
        let principal = principal.with_groups(groups);
        match unknown {
            Some(unknown) => principal.with_unknown(unknown),
            None => principal,
        }
    }

    /// Returns `items` as an incomplete list, or rejects the token if all groups are required.
    fn incomplete<T>(
        &self,
        items: Vec<T>,
        cause: &'static str,
        fix: &'static str,
    ) -> Result<Listing<T>, Failure> {
        if self.forge.options.groups == GroupLookup::Required {
            tracing::debug!(
                provider = A::PROVIDER,
                fix,
                "a token's groups are not all known: {cause}"
            );
            return Err(Refusal::InvalidToken(cause.into()).into());
        }
        Ok(Listing {
            items,
            unknown: Some(Unknown::new(ClaimKind::Groups, cause, fix)),
        })
    }
}

/// Changes `outage` so that it delays only this token, and no other caller's.
pub(super) fn personal(outage: Outage, reply: &Reply) -> Outage {
    let usual = if reply.status == StatusCode::TOO_MANY_REQUESTS {
        THROTTLE_WAIT
    } else {
        FAULT_WAIT
    };
    let wait = outage.retry_after.unwrap_or(usual);
    Outage {
        backoff: BackoffScope::Owner,
        ..outage
    }
    .asking_for(Some(wait))
}
