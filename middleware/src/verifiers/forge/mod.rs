//! Verifies tokens of GitLab and GitHub, called forges here, by calling their API with the token.

/// Declares the public types of one forge over [`Forge`].
macro_rules! forge_verifier {
    ($(#[$doc:meta])* $verifier:ident, $builder:ident, $api:ty) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $verifier(std::sync::Arc<super::Forge<$api>>);

        #[doc = concat!("The settings of a [`", stringify!($verifier), "`].")]
        #[must_use]
        #[derive(Debug)]
        pub struct $builder(super::Options);

        impl $builder {
            /// Sets how the instance is reached, and how long its answers are cached.
            pub fn settings(mut self, settings: $crate::outbound::ProviderSettings) -> Self {
                self.0.settings = settings;
                self
            }

            /// Adds prefixes that mark a token as this instance's, besides the usual ones.
            pub fn token_prefixes(mut self, prefixes: impl IntoIterator<Item = impl Into<String>>) -> Self {
                self.0.prefixes.extend(prefixes.into_iter().map(Into::into));
                self
            }

            /// Sets whether the caller's groups are fetched. An allowlist of groups needs them.
            pub fn groups(mut self, lookup: super::GroupLookup) -> Self {
                self.0.groups = lookup;
                self
            }

            /// Keeps only the first group that matches each of `entries`, which are written as in
            /// an [`Allowlist`](crate::Allowlist).
            ///
            /// Use it where hundreds of groups would overflow a backend's headers. Rules then treat
            /// the caller's other groups as unknown.
            pub fn only_groups(mut self, entries: impl IntoIterator<Item = impl Into<String>>) -> Self {
                self.0.only_groups = Some(entries.into_iter().map(Into::into).collect());
                self
            }

            /// Sets whether a token's OAuth application is looked up. An allowlist of clients needs
            /// it.
            pub fn clients(mut self, clients: bool) -> Self {
                self.0.clients = clients;
                self
            }

            /// Sets whether the user id is the account's numeric id, which a rename does not
            /// change.
            pub fn numeric_ids(mut self, numeric: bool) -> Self {
                self.0.numeric_ids = numeric;
                self
            }

            /// Builds the verifier, without using the network.
            ///
            /// # Errors
            ///
            /// Fails if the URL, a token prefix or a provider setting is invalid.
            pub fn build(self) -> Result<$verifier, $crate::base::error::ConfigError> {
                super::Forge::new(self.0).map($verifier)
            }
        }

        impl $verifier {
            #[cfg(feature = "sign-in")]
            pub(crate) fn as_provider(&self) -> std::sync::Arc<dyn super::OAuthForge> {
                std::sync::Arc::new(std::sync::Arc::clone(&self.0))
            }

            /// Copies the cached verdicts of `earlier`, whose settings may differ only in times and
            /// limits. Call it when a reload replaces a verifier.
            pub fn take_over(&self, earlier: &Self) {
                self.0.lookup.take_over(&earlier.0.lookup);
            }
        }

        impl $crate::identity::verifier::Verifier for $verifier {
            fn kind(&self) -> &'static str {
                <$api as super::Api>::KIND
            }

            async fn verify(&self, token: &$crate::identity::token::Token) -> $crate::identity::verifier::Verdict {
                if !self.0.claims(token) {
                    return $crate::identity::verifier::Verdict::NotMine;
                }
                self.0.judge(token).await
            }

            fn takes_opaque_tokens(&self) -> bool {
                true
            }

            async fn verify_opaque(&self, token: &$crate::identity::token::Token) -> $crate::identity::verifier::Verdict {
                self.0.judge(token).await
            }

            fn is_public(&self) -> bool {
                self.0.is_public
            }

            fn status(&self) -> $crate::base::status::Status {
                self.0.lookup.status()
            }

            async fn diagnose(&self) -> Vec<$crate::base::status::Finding> {
                self.0.diagnose().await
            }
        }
    };
}

mod api_client;
#[cfg(feature = "github")]
pub mod github;
#[cfg(feature = "gitlab")]
pub mod gitlab;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, StatusCode};
use url::Url;

use self::api_client::ApiClient;
use super::remote::verdict;
use crate::base::error::ConfigError;
use crate::base::status::Finding;
use crate::identity::principal::Principal;
use crate::identity::token::{Shape, Token};
use crate::identity::verifier::Verdict;
use crate::mcp::refusal::Refusal;
use crate::outbound::ProviderSettings;
use crate::outbound::client::{Client, Outage, Reply};
use crate::outbound::lookup::{CachedLookup, Failure};

const USUAL_TTL: Duration = Duration::from_secs(5 * 60);
const CLIENT_NOT_READ: &str = "a token's application is read only with allow_clients";
const OTHER_SOURCES: &str = "leave this source out of the rule's `sources`";

/// Whether a verifier asks GitLab or GitHub for a caller's groups, which takes a token with more
/// scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupLookup {
    /// Callers' groups are unknown, so every deny rule on a group applies to them.
    #[default]
    Off,
    /// A token that may not list all its groups has those that it could list, and the rest are
    /// unknown.
    IfReadable,
    /// A token that may not list its groups is refused.
    Required,
}

/// The parts of verifying a token that differ between GitLab and GitHub.
trait Api: Sized + Send + Sync + 'static {
    const KIND: &'static str;
    const PROVIDER: &'static str;
    const SHAPE: Shape;
    /// The prefixes of the tokens that belong to a user.
    const PREFIXES: &'static [&'static str];
    const PUBLIC_HOSTS: &'static [&'static str];
    /// The API of the public instance, whichever of its hosts is configured.
    const PUBLIC_API: &'static str;
    const USER_PATH: &'static str;
    const HEADERS: &'static [(&'static str, &'static str)];
    /// The advice for an operator whose `url` is wrong.
    const URL_FIX: &'static str;
    /// The advice for a caller whose token may not list their groups.
    const GROUPS_FIX: &'static str;
    #[cfg(feature = "sign-in")]
    const OAUTH: OAuthSettings;

    /// Returns the URL of the instance's web pages, given the configured URL.
    #[cfg(feature = "sign-in")]
    fn web_url(base: &str) -> String {
        base.to_owned()
    }

    /// Returns the outage that `reply` reports, unless it is a 200 or a rejection of the token.
    fn outage(reply: &Reply) -> Option<Outage>;

    /// Asks the forge whose token `api` holds, and for that account's groups.
    fn identify(api: &ApiClient<Self>) -> impl Future<Output = Result<Principal, Failure>> + Send;
}

/// Where and how people sign in at a forge.
#[cfg(feature = "sign-in")]
struct OAuthSettings {
    authorization_path: &'static str,
    token_path: &'static str,
    /// The path of RFC 7009's endpoint. GitHub has none, and revokes tokens through its API.
    revocation_path: Option<&'static str>,
    /// The value of `prompt` that lets a person use another account.
    switch_prompt: &'static str,
    /// The scope that lets a token read its user.
    user_scope: &'static str,
    /// The scope that lets a token read its user's groups as well.
    groups_scope: &'static str,
}

#[derive(Debug, Default)]
struct Options {
    url: String,
    settings: ProviderSettings,
    prefixes: Vec<String>,
    groups: GroupLookup,
    only_groups: Option<Vec<String>>,
    clients: bool,
    numeric_ids: bool,
}

/// The verifier for one instance of a forge.
struct Forge<A> {
    /// The instance's URL, without a final slash.
    base: String,
    is_public: bool,
    options: Options,
    lookup: Arc<CachedLookup<Principal>>,
    api: PhantomData<A>,
}

impl<A: Api> Forge<A> {
    fn new(options: Options) -> Result<Arc<Self>, ConfigError> {
        let url = options.settings.url("url", &options.url)?;
        if url.query().is_some() || url.path().trim_end_matches('/').ends_with("/api/v4") {
            return Err(ConfigError::new(
                "url",
                format!("this URL will not do: {}", A::URL_FIX),
            ));
        }
        if options
            .prefixes
            .iter()
            .any(|prefix| prefix.is_empty() || prefix.contains(char::is_whitespace))
        {
            let message =
                r#"a prefix is empty or holds a space: write it as tokens begin, such as "acme-""#;
            return Err(ConfigError::new("token_prefixes", message));
        }
        let is_public =
            A::PUBLIC_HOSTS.contains(&url.host_str().unwrap_or_default().trim_end_matches('.'));
        let base = if is_public {
            A::PUBLIC_API.to_owned()
        } else {
            url.as_str().trim_end_matches('/').to_owned()
        };
        let lookup = CachedLookup::new(
            Arc::new(Client::new(&base, options.settings.clone())?),
            USUAL_TTL,
        );
        Ok(Arc::new(Self {
            base,
            is_public,
            options,
            lookup,
            api: PhantomData,
        }))
    }

    fn has_prefix(&self, token: &str) -> bool {
        let mut prefixes = A::PREFIXES
            .iter()
            .copied()
            .chain(self.options.prefixes.iter().map(String::as_str));
        prefixes.any(|prefix| token.starts_with(prefix))
    }

    /// Returns whether `token` has one of this forge's prefixes. A custom prefix never matches a
    /// token that has another provider's shape.
    fn claims(&self, token: &Token) -> bool {
        self.has_prefix(token.expose()) && (*token.shape() == A::SHAPE || token.is_opaque())
    }

    /// Returns the cached verdict on `token`, or asks the forge.
    async fn judge(self: &Arc<Self>, token: &Token) -> Verdict {
        let ask = || {
            let api = ApiClient {
                forge: Arc::clone(self),
                token: token.expose().into(),
            };
            Box::pin(async move { A::identify(&api).await })
        };
        // A forge never extends a token's life, so after its expiry no answer is needed.
        let has_expired = || {
            self.lookup
                .cache
                .known(token.digest())
                .is_some_and(|known| known.is_expired())
        };
        let outcome = self
            .lookup
            .get_or_fetch(token.digest(), || token.sender(), ask)
            .await;
        match verdict(outcome) {
            Verdict::Unavailable(_) if has_expired() => Verdict::Invalid(Refusal::ExpiredToken),
            verdict => verdict,
        }
    }

    /// Appends `path` to the instance's URL. `Url::join` would drop a relative URL root.
    fn url(&self, path: &str) -> Result<Url, Outage> {
        Url::parse(&[&self.base, path].concat())
            .map_err(|error| Outage::new(error.to_string(), A::URL_FIX))
    }

    /// Checks for `doctor` that the API answers 401 without a token, and that the clocks agree.
    async fn diagnose(&self) -> Vec<Finding> {
        let reply = async {
            self.lookup
                .client
                .call(Method::GET, &self.url(A::USER_PATH)?, |get| get)
                .await
        };
        let reply = match reply.await {
            Ok(reply) => reply,
            Err(outage) => return vec![outage.finding(A::PROVIDER)],
        };
        let reached = match reply.status {
            StatusCode::UNAUTHORIZED => Finding::pass(
                A::PROVIDER,
                format!("{} answers, and asks for a token", reply.url),
            ),
            status if status.as_u16() >= 429 => reply.outage().finding(A::PROVIDER),
            _ => Finding::fail(
                A::PROVIDER,
                format!("{} without a token", reply.outage().cause),
                A::URL_FIX,
            ),
        };
        let mut findings = vec![reached];
        findings.extend(reply.clock());
        findings
    }
}

/// A forge as the place where people sign in.
#[cfg(feature = "sign-in")]
pub(crate) trait OAuthForge: Send + Sync {
    fn client(&self) -> &Client;
    fn name(&self) -> &str;
    fn authorization_endpoint(&self) -> String;
    fn token_endpoint(&self) -> String;
    fn revocation_endpoint(&self) -> Option<String>;
    fn switch_prompt(&self) -> &'static str;
    /// Returns the scope that the verifier needs to read a person and, if configured, their groups.
    fn usual_scope(&self) -> &'static str;
    /// Asks the forge whose `token` it is, without using the cache.
    fn person(
        &self,
        token: &str,
    ) -> futures_util::future::BoxFuture<'static, Result<Principal, Failure>>;
}

#[cfg(feature = "sign-in")]
impl<A: Api> OAuthForge for Arc<Forge<A>> {
    fn client(&self) -> &Client {
        &self.lookup.client
    }

    fn name(&self) -> &str {
        &self.base
    }

    fn authorization_endpoint(&self) -> String {
        A::web_url(&self.base) + A::OAUTH.authorization_path
    }

    fn token_endpoint(&self) -> String {
        A::web_url(&self.base) + A::OAUTH.token_path
    }

    fn revocation_endpoint(&self) -> Option<String> {
        Some(A::web_url(&self.base) + A::OAUTH.revocation_path?)
    }

    fn switch_prompt(&self) -> &'static str {
        A::OAUTH.switch_prompt
    }

    fn usual_scope(&self) -> &'static str {
        match self.options.groups {
            GroupLookup::Off => A::OAUTH.user_scope,
            GroupLookup::IfReadable | GroupLookup::Required => A::OAUTH.groups_scope,
        }
    }

    fn person(
        &self,
        token: &str,
    ) -> futures_util::future::BoxFuture<'static, Result<Principal, Failure>> {
        let api = ApiClient {
            forge: Arc::clone(self),
            token: token.into(),
        };
        Box::pin(async move { A::identify(&api).await })
    }
}

impl<A> fmt::Debug for Forge<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Forge")
            .field("url", &self.base)
            .finish_non_exhaustive()
    }
}
