//! The gateway as one application at the provider.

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
use crate::outbound::credentials::ClientCredentials;
use crate::outbound::lookup::Failure;
use crate::outbound::queue::{Allowance, CallQueue};
use crate::outbound::tokens::ProviderTokens;
use crate::verifiers::forge::OAuthForge;
use crate::verifiers::forge::github::GitHubVerifier;
use crate::verifiers::forge::gitlab::GitLabVerifier;
use crate::verifiers::oidc::{OidcVerifier, PersonQuery};

const OFFLINE: &str = "offline_access";

/// Where people sign in. It is made from a reference to the source's verifier.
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

pub(super) struct Application {
    kind: Kind,
    pub credentials: ClientCredentials,
    scopes: Option<Vec<String>>,
    /// The scopes above, and the declared ones that the provider grants.
    named_scopes: Vec<String>,
    callback: String,
    /// Strangers can cause calls here, by address. Refreshes have a queue of their own, by person.
    strangers: CallQueue,
    pub junk: Allowance,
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
        let strangers = CallQueue::new();
        let refreshes = CallQueue::new();
        let junk = Allowance::new(300);
        Ok(Self {
            kind,
            credentials,
            scopes,
            named_scopes,
            callback,
            strangers,
            junk,
            refreshes,
        })
    }

    /// Its configured URL, which a grant is tied to.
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

    /// Runs `call` in a stranger's turn.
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

    /// Where the browser goes. A client `wants` scopes; a person who only looks at their grants needs no refresh token.
    pub async fn login_url(
        &self,
        state: &str,
        verifier: &str,
        wants: Option<&[String]>,
    ) -> Result<Url, Failure> {
        let mut scopes = self.scopes().await?;
        let is_lasting = wants.is_some();
        if let Kind::Oidc(oidc) = &self.kind {
            oidc.metadata().await?;
        }
        for scope in wants.unwrap_or_default() {
            if self.can_be_asked_for(scope)
                && !scopes.iter().any(|full| is_spelling_of(full, scope))
            {
                scopes.push(scope.clone());
            }
        }
        scopes.retain(|scope| is_lasting || scope != OFFLINE);
        let scope = scopes.join(" ");
        let challenge = digest(verifier);
        let nonce = nonce(verifier);
        let mut query = vec![
            ("response_type", "code"),
            ("client_id", &self.credentials.id),
            ("redirect_uri", &self.callback),
            ("scope", &scope),
            ("state", state),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
        ];
        let endpoint = match &self.kind {
            Kind::Forge(forge) => forge.endpoints()[0].clone(),
            Kind::Oidc(oidc) => {
                let metadata = oidc.metadata().await?;
                query.push(("nonce", &nonce));
                if is_lasting && metadata.issuer() == "https://accounts.google.com" {
                    query.extend([("access_type", "offline"), ("prompt", "consent")]);
                } else if scopes.iter().any(|scope| scope == OFFLINE)
                    && metadata.needs_consent_to_refresh()
                {
                    query.push(("prompt", "consent"));
                }
                metadata
                    .text("authorization_endpoint")
                    .unwrap_or_default()
                    .to_owned()
            }
        };
        let mut url = self
            .client()
            .settings
            .url("authorization_endpoint", &endpoint)
            .map_err(|_| no_sign_in())?;
        url.query_pairs_mut().extend_pairs(query);
        Ok(url)
    }

    /// RFC 9207: whether an answer that names `issuer`, or none, can be from this provider.
    pub async fn could_have_sent(&self, issuer: Option<&str>) -> Result<bool, Failure> {
        let Kind::Oidc(oidc) = &self.kind else {
            return Ok(true);
        };
        let metadata = oidc.metadata().await?;
        let always_says = metadata.flag("authorization_response_iss_parameter_supported");
        Ok(issuer.map_or(!always_says, |issuer| issuer == metadata.issuer()))
    }

    pub async fn redeem(&self, code: &str, verifier: &str) -> Result<ProviderTokens, Failure> {
        let form = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", verifier),
            ("redirect_uri", &self.callback),
        ];
        self.post(&form).await
    }

    /// New tokens. Without a refresh token, the old ones for as long as they last.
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
        let mut form = vec![("grant_type", "refresh_token"), ("refresh_token", token)];
        let scope = self.scopes().await?.join(" ");
        match &self.kind {
            Kind::Oidc(oidc) if oidc.metadata().await?.refreshes_by_scope() => {
                form.push(("scope", &scope))
            }
            Kind::Oidc(_) => {}
            Kind::Forge(_) => form.push(("redirect_uri", &self.callback)),
        }
        let new = self.post(&form).await?;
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

    /// A made-up code is refused as a code only if the application itself is in order.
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

    async fn scopes(&self) -> Result<Vec<String>, Outage> {
        Ok(match (&self.scopes, &self.kind) {
            (Some(scopes), _) => scopes.clone(),
            (None, Kind::Forge(forge)) => vec![forge.usual_scope().to_owned()],
            (None, Kind::Oidc(oidc)) => {
                let metadata = oidc.metadata().await?;
                let is_offered = |scope: &&str| {
                    metadata
                        .lists("scopes_supported", scope)
                        .unwrap_or(*scope != OFFLINE)
                };
                ["openid"]
                    .into_iter()
                    .chain(["profile", "email", OFFLINE].into_iter().filter(is_offered))
                    .map(str::to_owned)
                    .collect()
            }
        })
    }

    async fn post(&self, form: &[(&str, &str)]) -> Result<ProviderTokens, Failure> {
        let (url, basic) = match &self.kind {
            Kind::Oidc(oidc) => oidc
                .endpoint("token_endpoint")
                .await?
                .ok_or_else(no_sign_in)?,
            Kind::Forge(forge) => (
                Url::parse(&forge.endpoints()[1]).map_err(|_| no_sign_in())?,
                false,
            ),
        };
        ProviderTokens::of(
            &self
                .credentials
                .post(self.client(), &url, basic, form)
                .await?,
        )
    }
}

/// Whether `full` is `scope`, or that behind an application's URI.
pub(super) fn is_spelling_of(full: &str, scope: &str) -> bool {
    full.strip_suffix(scope)
        .is_some_and(|start| start.is_empty() || (start.ends_with('/') && start.contains("://")))
}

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
