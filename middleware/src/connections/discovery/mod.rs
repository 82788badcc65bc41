//! Finds a third party's authorization server, and the client as which the gateway acts there.

mod authority;
mod resource;

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::Instant;
use url::Url;

use self::authority::Application;
pub(super) use self::authority::Authority;
use self::resource::ProtectedResource;
use super::reach::Reach;
use super::{CALLBACK_PATH, DOCUMENT_PATH, OAuthSettings};
use crate::base::error::ConfigError;
use crate::base::resource::is_loopback;
use crate::base::scopes;
use crate::base::status::Finding;
use crate::outbound::ProviderSettings;
use crate::outbound::client::Outage;
use crate::outbound::credentials::ClientCredentials;
use crate::outbound::discovery::ServerMetadata;
use crate::outbound::oauth::OAuthError;
use crate::outbound::provider_client::ProviderClient;

/// How long what was discovered and registered serves new connections. A third party may forget a
/// registration without saying so, and each connection keeps its own anyway.
const KEPT: Duration = Duration::from_secs(10 * 60);
/// How long a failure to discover or register is repeated to those who ask.
const FAILURE_KEPT: Duration = Duration::from_secs(2);
const CHECK: &str = "connections";
const AUTH_METHODS: &str = "token_endpoint_auth_methods_supported";
const REGISTER_BY_HAND: &str = "register an application there with this route's redirect URI, and set client_id and client_secret_file";

/// The OAuth side of one route's third party.
pub(super) struct ThirdParty {
    pub redirect_uri: String,
    /// Whether the latest refresh got no answer.
    pub is_silent: AtomicBool,
    /// The URL of the client ID metadata document, if a third party could fetch it.
    document_url: Option<String>,
    client_name: String,
    upstream: Option<Url>,
    issuer: Option<Url>,
    /// The authorization endpoint and the token endpoint, if the operator gave them.
    endpoints: Option<(Url, Url)>,
    client: Option<ClientCredentials>,
    scopes: Vec<String>,
    reach: Reach,
    /// The latest outcome of discovery, and until when it serves.
    latest: Mutex<Option<(Instant, Result<Authority, Outage>)>>,
}

impl ThirdParty {
    pub fn new(
        settings: OAuthSettings,
        public_url: &str,
        route: &str,
    ) -> Result<Self, ConfigError> {
        scopes::check("scopes", &settings.scopes)?;
        let mut reach = Reach::new();
        let mut upstream = None;
        if let Some(text) = &settings.upstream {
            let lenient = ProviderSettings {
                allow_http: true,
                ..ProviderSettings::default()
            };
            let url = lenient.url("upstream", text)?;
            reach.trust(&url, settings.upstream_ca_pem.clone())?;
            upstream = Some(url);
        }
        let mut own_url = |setting, text: &Option<String>| {
            let Some(text) = text else {
                return Ok(None);
            };
            let url = ProviderSettings::default()
                .url(setting, text)
                .map_err(|_| {
                    let message =
                        format!("{setting} must be an https URL, with no user or fragment");
                    ConfigError::new(setting, message)
                })?;
            reach.trust(&url, None)?;
            Ok::<_, ConfigError>(Some(url))
        };
        let issuer = own_url("issuer", &settings.issuer)?;
        let authorization = own_url("authorization_endpoint", &settings.authorization_endpoint)?;
        let token = own_url("token_endpoint", &settings.token_endpoint)?;
        check(&settings)?;

        let own = Url::parse(public_url).ok();
        let is_reachable = own
            .as_ref()
            .is_some_and(|url| url.scheme() == "https" && !is_loopback(url));
        let mut document_url = None;
        if is_reachable && settings.client.is_none() {
            document_url = Some(format!("{public_url}{DOCUMENT_PATH}{route}"));
        }
        let host = own.as_ref().and_then(Url::host_str).unwrap_or_default();
        Ok(Self {
            redirect_uri: format!("{public_url}{CALLBACK_PATH}{route}"),
            is_silent: AtomicBool::new(false),
            document_url,
            client_name: format!("Seatgate at {host}"),
            upstream,
            issuer,
            endpoints: authorization.zip(token),
            client: settings.client,
            scopes: settings.scopes,
            reach,
            latest: Mutex::new(None),
        })
    }

    /// Returns where a new connection is authorized. One caller at a time discovers and registers,
    /// and the others share the outcome.
    pub async fn authority(&self) -> Result<Authority, Outage> {
        let mut latest = self.latest.lock().await;
        if let Some((until, outcome)) = &*latest
            && Instant::now() < *until
        {
            return outcome.clone();
        }
        let outcome = self.find_and_register().await;
        let kept = if outcome.is_ok() { KEPT } else { FAILURE_KEPT };
        *latest = Some((Instant::now() + kept, outcome.clone()));
        outcome
    }

    /// Has the next connection discover and register anew.
    pub async fn forget(&self) {
        *self.latest.lock().await = None;
    }

    /// Prepares a call to `endpoint`, which is one of those of `authority`.
    pub fn application<'a>(
        &self,
        authority: &'a Authority,
        endpoint: &Url,
    ) -> Result<Application<'a>, Outage> {
        let credentials = match &self.client {
            Some(client) => client.clone(),
            None => ClientCredentials {
                id: authority.client_id.clone(),
                secret: authority.client_secret.as_deref().map(Into::into),
            },
        };
        Ok(Application {
            http: self.reach.client(endpoint)?,
            credentials,
            authority,
        })
    }

    pub fn client_document(&self) -> Option<Value> {
        let mut document = self.client_metadata("none");
        document["client_id"] = self.document_url.as_deref()?.into();
        Some(document)
    }

    pub async fn diagnose(&self) -> Vec<Finding> {
        let finding = match self.find().await {
            Err(outage) => outage.finding(CHECK),
            Ok((authority, metadata)) => {
                let client = match &metadata {
                    Some(metadata) if authority.client_id.is_empty() => self
                        .registration_endpoint(metadata)
                        .map(|_| "a client that the gateway registers".to_owned()),
                    _ => Ok(format!("the client {:?}", authority.client_id)),
                };
                let at = &authority.authorization_endpoint;
                match client {
                    Ok(client) => {
                        Finding::pass(CHECK, format!("people authorize {client} at {at}"))
                    }
                    Err(outage) => outage.finding(CHECK),
                }
            }
        };
        vec![finding, Finding::pass("redirect URI", &self.redirect_uri)]
    }

    async fn find_and_register(&self) -> Result<Authority, Outage> {
        let (mut authority, metadata) = self.find().await?;
        let metadata = match metadata {
            Some(metadata) if authority.client_id.is_empty() => metadata,
            _ => return Ok(authority),
        };
        let endpoint = self.registration_endpoint(&metadata)?;
        let is_offered = |method: &&str| metadata.lists(AUTH_METHODS, method) != Some(false);
        let method = ["none", "client_secret_post"].into_iter().find(is_offered);
        let method = method.unwrap_or("client_secret_basic");
        let mut request = self.client_metadata(method);
        if !authority.scopes.is_empty() {
            request["scope"] = authority.scopes.join(" ").into();
        }
        let http = ProviderClient(self.reach.client(&endpoint)?);
        let registered = match http.register(endpoint.as_str(), &request).await {
            Ok(registered) => registered,
            Err(OAuthError::Unavailable(outage)) if !outage.is_lasting => return Err(outage),
            Err(error) => {
                let cause = format!("the third party did not register the gateway: {error}");
                return Err(Outage::new(cause, REGISTER_BY_HAND));
            }
        };
        authority.uses_basic =
            registered.auth_method.as_deref().unwrap_or(method) == "client_secret_basic";
        authority.client_id = registered.id;
        authority.client_secret = registered.secret;
        authority.is_registered = true;
        Ok(authority)
    }

    /// Finds the authorization server. Its `client_id` is empty if the gateway has yet to register.
    async fn find(&self) -> Result<(Authority, Option<ServerMetadata>), Outage> {
        if let Some((authorization, token)) = &self.endpoints {
            return Ok((
                self.authority_at(authorization.clone(), token.clone()),
                None,
            ));
        }
        let (mut issuer, resource) = self.find_issuer().await?;
        let mut metadata = self.metadata_of(&issuer).await?;
        // Slack and Atlassian have named another issuer than the URL that was asked. The upstream
        // could as well have named that one itself, so it is taken if its own metadata agrees.
        if self.issuer.is_none() && !is_same_issuer(metadata.issuer(), &issuer) {
            issuer = self.reach.parse(metadata.issuer())?;
            metadata = self.metadata_of(&issuer).await?;
        }
        if !is_same_issuer(metadata.issuer(), &issuer) {
            let cause = format!("the metadata of {issuer} names another issuer");
            return Err(Outage::new(cause, "set `issuer` to the one that it names"));
        }
        if metadata.lists("code_challenge_methods_supported", "S256") == Some(false) {
            let cause = format!("{issuer} does not offer PKCE with S256");
            return Err(Outage::new(cause, r#"use kind = "key""#));
        }
        let endpoint = |member| self.reach.parse(metadata.text(member).unwrap_or_default());
        let authorization = endpoint("authorization_endpoint")?;
        let mut authority = self.authority_at(authorization, endpoint("token_endpoint")?);
        authority.revocation_endpoint = endpoint("revocation_endpoint").ok();
        authority.issuer = Some(metadata.issuer().to_owned());
        authority.sends_iss = metadata.flag("authorization_response_iss_parameter_supported");
        authority.uses_basic = metadata.lists(AUTH_METHODS, "client_secret_post") != Some(true);
        if let Some(resource) = resource {
            authority.resource = Some(resource.url);
            if authority.scopes.is_empty() && !resource.scopes.is_empty() {
                authority.scopes = resource.scopes;
                let offline = "offline_access".to_owned();
                if metadata.lists("scopes_supported", &offline) == Some(true)
                    && !authority.scopes.contains(&offline)
                {
                    authority.scopes.push(offline);
                }
            }
        }
        if let Some(url) = &self.document_url
            && metadata.flag("client_id_metadata_document_supported")
        {
            authority.client_id.clone_from(url);
        }
        Ok((authority, Some(metadata)))
    }

    async fn metadata_of(&self, issuer: &Url) -> Result<ServerMetadata, Outage> {
        let http = ProviderClient(self.reach.client(issuer)?);
        http.discover(issuer.as_str()).await.map_err(|mut outage| {
            outage.fix = "check `issuer`, or set authorization_endpoint and token_endpoint".into();
            outage
        })
    }

    /// Returns the issuer, and what the upstream says of itself if it names that issuer.
    async fn find_issuer(&self) -> Result<(Url, Option<ProtectedResource>), Outage> {
        let mut resource = None;
        if let Some(upstream) = &self.upstream {
            resource = resource::discover(&self.reach, upstream).await?;
        }
        if let Some(issuer) = &self.issuer {
            let is_named = |it: &ProtectedResource| {
                it.issuers.iter().any(|named| is_same_issuer(named, issuer))
            };
            return Ok((issuer.clone(), resource.filter(is_named)));
        }
        let issuer = match (
            resource.as_ref().and_then(|it| it.issuers.first()),
            &self.upstream,
        ) {
            (Some(named), _) => named.clone(),
            // Under revision 2025-03-26, an MCP server is its own authorization server.
            (None, Some(upstream)) => upstream.origin().ascii_serialization(),
            (None, None) => String::new(),
        };
        Ok((self.reach.parse(&issuer)?, resource))
    }

    fn authority_at(&self, authorization_endpoint: Url, token_endpoint: Url) -> Authority {
        let client_id = self.client.as_ref().map(|client| client.id.clone());
        Authority {
            issuer: None,
            sends_iss: false,
            authorization_endpoint,
            token_endpoint,
            revocation_endpoint: None,
            resource: None,
            scopes: self.scopes.clone(),
            client_id: client_id.unwrap_or_default(),
            client_secret: None,
            is_registered: false,
            uses_basic: false,
        }
    }

    fn registration_endpoint(&self, metadata: &ServerMetadata) -> Result<Url, Outage> {
        match metadata.text("registration_endpoint") {
            Some(url) => self.reach.parse(url),
            None => {
                let cause = "the third party does not register clients by itself";
                Err(Outage::new(cause, REGISTER_BY_HAND))
            }
        }
    }

    fn client_metadata(&self, auth_method: &str) -> Value {
        json!({
            "client_name": self.client_name,
            "redirect_uris": [self.redirect_uri],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": auth_method,
        })
    }
}

/// Checks that the settings name the authorization server in exactly one way.
fn check(settings: &OAuthSettings) -> Result<(), ConfigError> {
    let has_endpoints = settings.token_endpoint.is_some();
    let (setting, message) = if settings.authorization_endpoint.is_some() != has_endpoints {
        (
            "token_endpoint",
            "give both authorization_endpoint and token_endpoint",
        )
    } else if has_endpoints && settings.issuer.is_some() {
        ("issuer", "keep either issuer or the two endpoints")
    } else if has_endpoints && settings.client.is_none() {
        (
            "client_id",
            "the gateway cannot register itself without metadata: set client_id",
        )
    } else if !has_endpoints && settings.issuer.is_none() && settings.upstream.is_none() {
        (
            "issuer",
            "there is no upstream to ask: set issuer, or authorization_endpoint and token_endpoint",
        )
    } else if settings.client.as_ref().is_some_and(|it| it.id.is_empty()) {
        (
            "client_id",
            "client_id is empty: give the id of the application at the third party",
        )
    } else {
        return Ok(());
    };
    Err(ConfigError::new(setting, message))
}

fn is_same_issuer(named: &str, issuer: &Url) -> bool {
    Url::parse(named).is_ok_and(|named| {
        named.as_str().trim_end_matches('/') == issuer.as_str().trim_end_matches('/')
    })
}
