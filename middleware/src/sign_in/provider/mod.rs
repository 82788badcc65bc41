//! The gateway's side of a sign-in at the provider, where the gateway is one registered OAuth
//! application.

mod probe;
mod revoke;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use url::Url;

use super::keys::digest;
use super::pacing::Pacing;
use crate::base::error::ConfigError;
use crate::base::share::Holder;
use crate::identity::audience::Audiences;
use crate::identity::principal::stored::{Person, ProviderAnswer, ProviderScopes};
use crate::mcp::refusal::Refusal;
use crate::outbound::client::{Client, Outage};
use crate::outbound::credentials::{ClientAuth, ClientCredentials};
use crate::outbound::discovery::ServerMetadata;
use crate::outbound::lookup::Failure;
use crate::outbound::oauth::{AuthorizationRequest, OAuthClient, OAuthError};
use crate::outbound::queue::{Allowance, CallQueue};
use crate::outbound::tokens::ProviderTokens;
use crate::verifiers::forge::OAuthForge;
use crate::verifiers::forge::github::GitHubVerifier;
use crate::verifiers::forge::gitlab::GitLabVerifier;
use crate::verifiers::oidc::{OidcVerifier, PersonQuery};

const OFFLINE: &str = "offline_access";
/// The error codes with which some providers refuse another application's refresh token.
const OTHER_APPLICATION: [&str; 2] = ["invalid_client", "unauthorized_client"];
const INVALID_CODES_PER_MINUTE: u32 = 300;
const GOOGLE: &str = "https://accounts.google.com";
/// The least time that the provider gets for a refresh. Giving up sooner could lose the only
/// refresh token, which the provider may have replaced already.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(30);

/// The provider at which people sign in. Convert a reference to the source's verifier into it.
#[derive(Clone)]
pub struct Provider(Kind);

#[derive(Clone)]
enum Kind {
    Oidc(OidcVerifier),
    Forge(Arc<dyn OAuthForge>),
}

impl From<&OidcVerifier> for Provider {
    fn from(verifier: &OidcVerifier) -> Self {
        Self(Kind::Oidc(verifier.clone()))
    }
}

impl From<&GitLabVerifier> for Provider {
    fn from(verifier: &GitLabVerifier) -> Self {
        Self(Kind::Forge(verifier.as_provider()))
    }
}

impl From<&GitHubVerifier> for Provider {
    fn from(verifier: &GitHubVerifier) -> Self {
        Self(Kind::Forge(verifier.as_provider()))
    }
}

/// The gateway's OAuth application at the provider, and the limits on the calls that it makes.
pub(super) struct Application {
    kind: Kind,
    pub credentials: ClientCredentials,
    /// The scopes that every sign-in asks for. `None` means the usual ones for this provider.
    scopes: Option<Vec<String>>,
    /// The scopes above, and the declared ones that the provider grants.
    named_scopes: Vec<String>,
    /// The redirect URI that is registered at the provider.
    callback: String,
    /// The queue for calls that anyone can cause before signing in, shared out by IP address.
    strangers: CallQueue,
    /// Limits how many invalid codes are sent on to the provider.
    pub junk: Allowance,
    /// The queue for refreshes, shared out by person.
    pub refreshes: CallQueue,
    /// Each person's rate limit on refreshes.
    pub refresh_limits: Pacing,
    /// Whether some route sends the provider's access tokens to its upstream.
    pub lends_tokens: AtomicBool,
    /// Whether some route does that, or exchanges those tokens for its upstream's.
    pub passes_tokens: AtomicBool,
}

/// Says how the provider's tokens were obtained.
pub(super) enum TokenOrigin<'a> {
    /// A person has come back from the provider's login, which had this PKCE verifier.
    SignIn { verifier: &'a str },
    /// The tokens that gave this answer have been refreshed.
    Refresh(&'a ProviderAnswer),
}

impl Application {
    pub fn new(
        provider: Provider,
        credentials: ClientCredentials,
        scopes: Option<Vec<String>>,
        mut named_scopes: Vec<String>,
        callback: String,
    ) -> Result<Self, ConfigError> {
        let Provider(kind) = provider;
        if matches!(kind, Kind::Oidc(_))
            && scopes
                .as_ref()
                .is_some_and(|list| list.iter().all(|scope| scope != "openid"))
        {
            return Err(ConfigError::new(
                "scopes",
                "an OIDC provider names nobody without the scope openid: add it",
            ));
        }
        named_scopes.extend(scopes.iter().flatten().cloned());
        Ok(Self {
            kind,
            credentials,
            scopes,
            named_scopes,
            callback,
            strangers: CallQueue::new(),
            junk: Allowance::new(INVALID_CODES_PER_MINUTE),
            refreshes: CallQueue::new(),
            refresh_limits: Pacing::new(),
            lends_tokens: AtomicBool::new(false),
            passes_tokens: AtomicBool::new(false),
        })
    }

    /// Returns the provider's configured URL. A grant is valid only at the provider that it was
    /// made at.
    pub fn name(&self) -> &str {
        match &self.kind {
            Kind::Oidc(oidc) => oidc.name(),
            Kind::Forge(forge) => forge.name(),
        }
    }

    pub fn client(&self) -> &Client {
        match &self.kind {
            Kind::Oidc(oidc) => oidc.client(),
            Kind::Forge(forge) => forge.client(),
        }
    }

    /// Runs `call` for someone at `address` who has not signed in yet, once it is their turn.
    pub async fn for_stranger<T>(
        &self,
        address: Holder,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let turn = self
            .strangers
            .turn(address, self.client().settings.timeout)
            .await;
        let _turn =
            turn.ok_or_else(|| Outage::new("too many sign-ins wait for the provider", "wait"))?;
        call.await
    }

    /// Returns whether upstreams are sent the access tokens of a forge, where a refresh ends them.
    pub fn lends_forge_tokens(&self) -> bool {
        matches!(self.kind, Kind::Forge(_)) && self.lends_tokens.load(Relaxed)
    }

    /// Returns whether upstreams are sent the provider's access tokens, or tokens made from them.
    pub fn passes_tokens_on(&self) -> bool {
        self.passes_tokens.load(Relaxed)
    }

    /// Returns whether a new login can itself end the person's earlier refresh token. The
    /// provider's refusal of that token then says nothing about them.
    pub async fn ends_earlier_tokens(&self) -> Result<bool, Outage> {
        match &self.kind {
            Kind::Oidc(oidc) => Ok(oidc.metadata().await?.keeps_one_refresh_token()),
            Kind::Forge(_) => Ok(false),
        }
    }

    pub fn refresh_timeout(&self) -> Duration {
        self.client().settings.timeout.max(REFRESH_TIMEOUT)
    }

    /// Returns the scopes that every sign-in asks for, and those of `wanted` that the provider has.
    pub async fn scopes_to_ask(&self, wanted: &[String]) -> Result<Vec<String>, Failure> {
        let mut scopes = self.scopes().await?;
        if let Kind::Oidc(oidc) = &self.kind {
            // `can_be_asked_for` needs the discovery document to be loaded.
            oidc.metadata().await?;
        }
        for scope in wanted {
            if self.can_be_asked_for(scope)
                && !scopes.iter().any(|full| is_spelling_of(full, scope))
            {
                scopes.push(scope.clone());
            }
        }
        Ok(scopes)
    }

    /// Returns whether a new visit would ask the provider for any of `scopes`.
    pub fn could_give_any(&self, scopes: &[String]) -> bool {
        scopes.iter().any(|scope| self.can_be_asked_for(scope))
    }

    /// Returns the URL of the provider's login page. With `another_account`, the provider is asked
    /// not to reuse its own session unseen.
    pub async fn login_url(
        &self,
        state: &str,
        verifier: &str,
        scopes: &[String],
        another_account: bool,
    ) -> Result<Url, Failure> {
        let nonce = nonce(verifier);
        let mut extra = Vec::new();
        let mut prompts = Vec::new();
        let endpoint = match &self.kind {
            Kind::Forge(forge) => {
                if another_account {
                    prompts.push(forge.switch_prompt());
                }
                forge.authorization_endpoint()
            }
            Kind::Oidc(oidc) => {
                let metadata = oidc.metadata().await?;
                extra.push(("nonce", nonce.as_str()));
                if another_account {
                    prompts.push(switch_prompt(&metadata));
                }
                if metadata.issuer() == GOOGLE {
                    extra.push(("access_type", "offline"));
                    prompts.push("consent");
                } else if scopes.iter().any(|scope| scope == OFFLINE)
                    && metadata.needs_consent_to_refresh()
                {
                    prompts.push("consent");
                }
                metadata
                    .text("authorization_endpoint")
                    .unwrap_or_default()
                    .to_owned()
            }
        };
        let prompt = prompts.join(" ");
        if !prompt.is_empty() {
            extra.push(("prompt", prompt.as_str()));
        }
        let endpoint = self
            .client()
            .settings
            .url("authorization_endpoint", &endpoint)
            .map_err(|_| no_sign_in())?;
        let request = AuthorizationRequest {
            redirect_uri: &self.callback,
            scopes,
            state,
            verifier,
            extra: &extra,
        };
        // No secret goes into this URL, so the way of sending one does not matter.
        let oauth = OAuthClient::over(self.client(), &self.credentials, ClientAuth::Form);
        Ok(oauth.authorization_url(&endpoint, request))
    }

    /// Returns whether a redirect that names `issuer`, or none, can be from this provider (RFC
    /// 9207).
    pub async fn could_have_sent(&self, issuer: Option<&str>) -> Result<bool, Failure> {
        let Kind::Oidc(oidc) = &self.kind else {
            return Ok(true);
        };
        Ok(oidc.metadata().await?.could_have_sent(issuer))
    }

    /// Exchanges the code that the browser brought back for the provider's tokens.
    pub async fn redeem(&self, code: &str, verifier: &str) -> Result<ProviderTokens, Failure> {
        let (oauth, url) = self.token_endpoint().await?;
        Ok(oauth
            .redeem_code(&url, code, verifier, &self.callback)
            .await?)
    }

    /// Gets new tokens. Without a refresh token, it returns the old ones for as long as they are
    /// valid.
    ///
    /// `is_accepted` says that the provider has just accepted the application's id and secret. If it
    /// now refuses the application, the tokens were issued to another one and will never work.
    pub async fn refresh(
        &self,
        old: ProviderTokens,
        is_accepted: bool,
    ) -> Result<ProviderTokens, Failure> {
        let Some(token) = &old.refresh else {
            if !old.lasts(0) {
                return Err(Refusal::ExpiredToken.into());
            }
            if let Kind::Oidc(oidc) = &self.kind {
                oidc.check_access(&old.access).await?;
            }
            return Ok(old);
        };
        let scope = self.scopes().await?.join(" ");
        let mut extra = Vec::new();
        match &self.kind {
            Kind::Oidc(oidc) if oidc.metadata().await?.refreshes_by_scope() => {
                extra.push(("scope", scope.as_str()));
            }
            Kind::Oidc(_) => {}
            Kind::Forge(_) => extra.push(("redirect_uri", &self.callback)),
        }
        let (oauth, url) = self.token_endpoint().await?;
        let oauth = oauth.timeout(self.refresh_timeout());
        let new = match oauth.refresh(&url, token, &extra).await {
            Err(OAuthError::Refused(response))
                if response.ends_refresh_token()
                    || (is_accepted && OTHER_APPLICATION.contains(&response.code.as_str())) =>
            {
                let code = response.safe_code();
                tracing::info!(received = code, "the provider has ended a login");
                return Err(
                    Refusal::InvalidToken("the provider has ended the sign-in".into()).into(),
                );
            }
            outcome => outcome?,
        };
        // The old scopes are not carried over: if the provider names none, they are unknown.
        Ok(ProviderTokens {
            refresh: new.refresh.or(old.refresh),
            ..new
        })
    }

    /// Returns what the provider's `tokens` say about their person, for routes with these
    /// audiences.
    pub async fn identify(
        &self,
        tokens: &ProviderTokens,
        origin: TokenOrigin<'_>,
        routes: Vec<Audiences>,
    ) -> Result<ProviderAnswer, Failure> {
        match &self.kind {
            Kind::Oidc(oidc) => {
                let mut query = self.query(routes);
                match origin {
                    TokenOrigin::SignIn { verifier } => query.nonce = Some(nonce(verifier)),
                    TokenOrigin::Refresh(previous) => query.previous = Some(previous),
                }
                oidc.person(tokens, &query).await
            }
            Kind::Forge(forge) => {
                let mut person = Person::of(&forge.person(&tokens.access).await?);
                if let Some(scopes) = &mut person.scopes
                    && scopes.unknown.is_some()
                {
                    scopes.grantable = tokens.scopes.clone().unwrap_or_default();
                }
                Ok(ProviderAnswer::of(person))
            }
        }
    }

    /// Works out the scopes of a person whom an earlier release stored without them, from the
    /// stored `tokens`. It also takes away what that release should not have counted.
    pub async fn reread(
        &self,
        mut person: Person,
        tokens: &ProviderTokens,
        audiences: Option<Audiences>,
    ) -> Result<Person, Refusal> {
        match &self.kind {
            Kind::Oidc(oidc) => {
                // In an outage, the scopes that depend on the document stay unknown until a
                // refresh.
                drop(oidc.metadata().await);
                oidc.reread(person, tokens, &self.query(Vec::from_iter(audiences)))
            }
            Kind::Forge(_) => {
                person.scopes = Some(ProviderScopes {
                    grantable: tokens.scopes.clone().unwrap_or_default(),
                    ..ProviderScopes::unrecorded()
                });
                Ok(person)
            }
        }
    }

    fn query(&self, routes: Vec<Audiences>) -> PersonQuery<'_> {
        PersonQuery {
            client_id: &self.credentials.id,
            nonce: None,
            previous: None,
            routes,
            named_scopes: &self.named_scopes,
        }
    }

    /// Returns whether the provider is known to have `scope`. Providers refuse a whole login for
    /// a scope that they lack, and a declared name may be a role where scopes include roles.
    fn can_be_asked_for(&self, scope: &String) -> bool {
        let is_named = self.named_scopes.contains(scope);
        match &self.kind {
            Kind::Oidc(oidc) => oidc.offers(scope) || (is_named && !oidc.assigns_scopes()),
            Kind::Forge(_) => is_named,
        }
    }

    /// Returns the scopes that every sign-in asks the provider for.
    async fn scopes(&self) -> Result<Vec<String>, Outage> {
        if let Some(scopes) = &self.scopes {
            return Ok(scopes.clone());
        }
        let metadata = match &self.kind {
            Kind::Forge(forge) => return Ok(vec![forge.usual_scope().to_owned()]),
            Kind::Oidc(oidc) => oidc.metadata().await?,
        };
        let mut scopes = vec!["openid".to_owned()];
        for scope in ["profile", "email", OFFLINE] {
            // A provider that lists no scopes is assumed to have `profile` and `email` only.
            if metadata
                .lists("scopes_supported", scope)
                .unwrap_or(scope != OFFLINE)
            {
                scopes.push(scope.to_owned());
            }
        }
        Ok(scopes)
    }

    /// Returns the OAuth client for the provider's token endpoint, and that endpoint's URL.
    async fn token_endpoint(&self) -> Result<(OAuthClient<'_>, Url), Outage> {
        let (url, auth) = match &self.kind {
            Kind::Oidc(oidc) => oidc
                .endpoint("token_endpoint")
                .await?
                .ok_or_else(no_sign_in)?,
            Kind::Forge(forge) => {
                let url = Url::parse(&forge.token_endpoint()).map_err(|_| no_sign_in())?;
                (url, ClientAuth::Form)
            }
        };
        Ok((
            OAuthClient::over(self.client(), &self.credentials, auth),
            url,
        ))
    }
}

/// Returns whether `full` is `scope`, alone or after an application's URI, as in
/// `api://billing/read`.
pub(super) fn is_spelling_of(full: &str, scope: &str) -> bool {
    full.strip_suffix(scope)
        .is_some_and(|start| start.is_empty() || (start.ends_with('/') && start.contains("://")))
}

/// Returns the `prompt` that lets a person use another account. Only `login` is supported
/// everywhere.
fn switch_prompt(metadata: &ServerMetadata) -> &'static str {
    let is_listed = metadata.lists("prompt_values_supported", "select_account") == Some(true);
    if is_listed || metadata.is_entra() || metadata.issuer() == GOOGLE {
        "select_account"
    } else {
        "login"
    }
}

/// Derives the OpenID nonce from the PKCE verifier, so that a sign-in has only one secret to keep.
fn nonce(verifier: &str) -> String {
    digest(&format!("nonce {verifier}"))
}

fn no_sign_in() -> Outage {
    let outage = Outage::new(
        "the provider names no endpoints at which a person can sign in",
        "choose another `source`",
    );
    Outage {
        is_lasting: true,
        ..outage
    }
}
