//! The gateway's side of a sign-in at the provider, where the gateway is one registered OAuth application.

use std::sync::Arc;

use url::Url;

use super::keys::digest;
use crate::base::clock;
use crate::base::error::ConfigError;
use crate::base::share::Holder;
use crate::base::status::Finding;
use crate::identity::audience::Audiences;
use crate::identity::principal::stored::{Person, ProviderScopes};
use crate::mcp::refusal::Refusal;
use crate::outbound::client::{Client, Outage};
use crate::outbound::credentials::{ClientAuth, ClientCredentials};
use crate::outbound::lookup::Failure;
use crate::outbound::oauth::{AuthorizationRequest, OAuthClient};
use crate::outbound::queue::{Allowance, CallQueue};
use crate::outbound::tokens::ProviderTokens;
use crate::verifiers::forge::OAuthForge;
use crate::verifiers::forge::github::GitHubVerifier;
use crate::verifiers::forge::gitlab::GitLabVerifier;
use crate::verifiers::oidc::{OidcVerifier, PersonQuery};

const OFFLINE: &str = "offline_access";
const INVALID_CODES_PER_MINUTE: u32 = 300;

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
}

/// Says why the provider's tokens are being read.
pub(super) enum Occasion<'a> {
    /// A person has come back from the provider's login, which had this PKCE verifier.
    SignIn { verifier: &'a str },
    /// The tokens of this person have been refreshed.
    Refresh(&'a Person),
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
        })
    }

    /// Returns the provider's configured URL. A grant is valid only at the provider that it was made at.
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

    /// Returns the URL of the provider's login page.
    ///
    /// `wants` are the scopes that the MCP client asked for. It is `None` for a person who only opens the account
    /// page, and so needs no refresh token.
    pub async fn login_url(
        &self,
        state: &str,
        verifier: &str,
        wants: Option<&[String]>,
    ) -> Result<Url, Failure> {
        let mut scopes = self.scopes().await?;
        let needs_refresh_token = wants.is_some();
        if let Kind::Oidc(oidc) = &self.kind {
            // `can_be_asked_for` needs the discovery document to be loaded.
            oidc.metadata().await?;
        }
        for scope in wants.unwrap_or_default() {
            if self.can_be_asked_for(scope)
                && !scopes.iter().any(|full| is_spelling_of(full, scope))
            {
                scopes.push(scope.clone());
            }
        }
        scopes.retain(|scope| needs_refresh_token || scope != OFFLINE);
        let nonce = nonce(verifier);
        let mut extra = Vec::new();
        let endpoint = match &self.kind {
            Kind::Forge(forge) => forge.authorization_endpoint(),
            Kind::Oidc(oidc) => {
                let metadata = oidc.metadata().await?;
                extra.push(("nonce", nonce.as_str()));
                if needs_refresh_token && metadata.issuer() == "https://accounts.google.com" {
                    extra.extend([("access_type", "offline"), ("prompt", "consent")]);
                } else if scopes.iter().any(|scope| scope == OFFLINE)
                    && metadata.needs_consent_to_refresh()
                {
                    extra.push(("prompt", "consent"));
                }
                metadata
                    .text("authorization_endpoint")
                    .unwrap_or_default()
                    .to_owned()
            }
        };
        let endpoint = self
            .client()
            .settings
            .url("authorization_endpoint", &endpoint)
            .map_err(|_| no_sign_in())?;
        let request = AuthorizationRequest {
            redirect_uri: &self.callback,
            scopes: &scopes,
            state,
            verifier,
            extra: &extra,
        };
        // No secret goes into this URL, so the way of sending one does not matter.
        let oauth = OAuthClient::over(self.client(), &self.credentials, ClientAuth::Form);
        Ok(oauth.authorization_url(&endpoint, request))
    }

    /// Returns whether a redirect that names `issuer`, or none, can be from this provider (RFC 9207).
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

    /// Gets new tokens. Without a refresh token, it returns the old ones for as long as they are valid.
    pub async fn refresh(&self, old: ProviderTokens) -> Result<ProviderTokens, Failure> {
        let Some(token) = &old.refresh else {
            if old.expires_at.is_some_and(|time| time <= clock::unix()) {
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
        let new = oauth.refresh(&url, token, &extra).await?;
        // The old scopes are not carried over: if the provider names none, they are unknown.
        Ok(ProviderTokens {
            refresh: new.refresh.or(old.refresh),
            ..new
        })
    }

    /// Returns the person whom the provider's `tokens` name. `audiences` are those of the route
    /// that they sign in for.
    pub async fn identify(
        &self,
        tokens: &ProviderTokens,
        occasion: Occasion<'_>,
        audiences: Option<Audiences>,
    ) -> Result<Person, Failure> {
        match &self.kind {
            Kind::Oidc(oidc) => {
                let mut query = self.query(audiences);
                match occasion {
                    Occasion::SignIn { verifier } => query.nonce = Some(nonce(verifier)),
                    Occasion::Refresh(previous) => query.previous = Some(previous),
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
                Ok(person)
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
                // In an outage, the scopes that depend on the document stay unknown until a refresh.
                drop(oidc.metadata().await);
                oidc.reread(person, tokens, &self.query(audiences))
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

    fn query(&self, audiences: Option<Audiences>) -> PersonQuery<'_> {
        PersonQuery {
            client_id: &self.credentials.id,
            nonce: None,
            previous: None,
            audiences,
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

    /// Checks the application's id and secret for `doctor`, by redeeming a made-up code. A provider complains about
    /// the code only after it has accepted the application.
    pub async fn diagnose(&self) -> Finding {
        let register = format!("its redirect URI must be {}", self.callback);
        match self.redeem("seatgate-doctor", &digest("")).await {
            Err(Failure::Outage(outage)) => Finding::fail(
                "sign-in",
                format!("{}; {register}", outage.cause),
                outage.fix,
            ),
            _ => Finding::pass(
                "sign-in",
                format!(
                    "the provider takes the application {:?}; {register}",
                    self.credentials.id
                ),
            ),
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

/// Returns whether `full` is `scope`, alone or after an application's URI, as in `api://billing/read`.
pub(super) fn is_spelling_of(full: &str, scope: &str) -> bool {
    full.strip_suffix(scope)
        .is_some_and(|start| start.is_empty() || (start.ends_with('/') && start.contains("://")))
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
