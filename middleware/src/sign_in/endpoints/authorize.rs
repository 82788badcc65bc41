//! Serves `/oauth/authorize`: it shows the consent page, and then sends the browser to the
//! provider.
//!
//! The provider remembers its own consent for the gateway's one application, and would skip it for
//! every client. The gateway therefore asks each time.

use http::Response;
use serde::{Deserialize, Serialize};

use super::Endpoints;
use super::pages::{self, Consent, Problem, ShownScope};
use super::request::Incoming;
use super::route::Route;
use crate::base::body::Body;
use crate::mcp::refusal::Refusal;
use crate::sign_in::clients::Client;
use crate::sign_in::keys::{decode, digest, encode, is_same, random};
use crate::sign_in::redirects::Redirect;

const BROWSER: &str = "browser";
/// The longest `state` of a client. With the rest of a [`Flow`], it has to fit into a cookie.
const LONGEST_STATE: usize = 1024;

/// A client's checked authorization request. It travels encrypted, first in the consent form and
/// then in a cookie.
#[derive(Deserialize, Serialize)]
pub(super) struct Authorization {
    pub client: Client,
    pub redirect: String,
    pub state: Option<String>,
    pub challenge: String,
    pub resource: String,
    pub scopes: Vec<String>,
}

/// The state of one login at the provider, kept in a cookie until the callback.
#[derive(Deserialize, Serialize)]
pub(super) struct Flow {
    pub state: String,
    pub verifier: String,
    /// `None` for a person who wants to see their grants.
    pub authorization: Option<Authorization>,
}

impl Flow {
    /// Returns the name of a flow's cookie. Each flow has its own, so that one browser can run
    /// several at once.
    pub fn cookie(state: &str) -> String {
        format!("flow-{}", &digest(state)[..12])
    }
}

impl Endpoints {
    /// Checks an authorization request, and shows the consent page.
    pub(super) async fn ask_consent(&self, request: &Incoming) -> Result<Response<Body>, Problem> {
        let server = &self.server;
        // Until the client and its redirect URI are checked, errors are shown and never redirected.
        let id = match request.get("client_id") {
            Some(id) if !request.is_repeated("redirect_uri") => id,
            _ => {
                let cause = "the link does not name one application and one address";
                return Err(Refusal::BadRequest(cause.into()).into());
            }
        };
        let (client, chose_name, redirect) = server
            .clients
            .find(
                &server.keys,
                id,
                request.get("redirect_uri"),
                request.address,
            )
            .await?;
        let mut authorization = Authorization {
            client,
            redirect: redirect.0.to_string(),
            state: request.get("state").map(str::to_owned),
            challenge: request.get("code_challenge").unwrap_or_default().to_owned(),
            resource: String::new(),
            scopes: Vec::new(),
        };
        let route = match self.check(request) {
            Ok(route) => route,
            Err((error, why)) => {
                return self.back_to(
                    &authorization,
                    &[("error", error), ("error_description", why)],
                );
            }
        };
        authorization.resource.clone_from(&route.resource);
        authorization.scopes = route.grantable(request.get("scope"));

        let browser: String = self
            .cookie(request, BROWSER)
            .unwrap_or_else(|| encode(random::<16>()));
        let mut response = pages::render(&Consent {
            base: server.url.url(),
            client: &authorization.client.name,
            chose_name,
            resource: &authorization.resource,
            scopes: authorization
                .scopes
                .iter()
                .map(|name| ShownScope {
                    name,
                    description: server.scopes.description(name),
                })
                .collect(),
            redirect_host: &redirect.host(),
            is_loopback: redirect.is_loopback(),
            provider: server
                .application
                .name()
                .split('/')
                .nth(2)
                .unwrap_or_default(),
            request: &self.seal("consent", &(&browser, &authorization)),
        });
        self.set_cookie(&mut response, BROWSER, Some(&browser));
        Ok(response)
    }

    /// Handles the consent form, which must come from the browser that was shown the page.
    pub(super) async fn take_decision(
        &self,
        request: &Incoming,
    ) -> Result<Response<Body>, Problem> {
        let opened = request
            .get("request")
            .and_then(|sealed| self.open::<(String, Authorization)>("consent", sealed));
        let (shown_to, authorization) = opened.ok_or_else(Problem::expired)?;
        if !self
            .cookie(request, BROWSER)
            .is_some_and(|browser: String| is_same(browser, &shown_to))
        {
            return Err(Problem::other_browser());
        }
        match request.get("decision") {
            Some("allow") => {
                self.redirect_of(&authorization)?;
                self.visit_provider(request, Some(authorization)).await
            }
            _ => self.back_to(
                &authorization,
                &[
                    ("error", "access_denied"),
                    ("error_description", "The person said no."),
                ],
            ),
        }
    }

    /// Starts a flow, and redirects the browser to the provider's login.
    pub(super) async fn visit_provider(
        &self,
        request: &Incoming,
        authorization: Option<Authorization>,
    ) -> Result<Response<Body>, Problem> {
        let flow = Flow {
            state: encode(random::<32>()),
            verifier: encode(random::<32>()),
            authorization,
        };
        let application = &self.server.application;
        let wanted = flow.authorization.as_ref().map(|asked| {
            let mut scopes = asked.scopes.clone();
            scopes.retain(|scope| !self.server.scopes.is_granted_by_person(scope));
            scopes
        });
        let url = application.login_url(&flow.state, &flow.verifier, wanted.as_deref());
        let url = application
            .for_stranger(request.address, url)
            .await
            .map_err(|failure| self.server.refusal(failure))?;
        let mut response = pages::redirect(url.as_str());
        self.set_cookie(&mut response, &Flow::cookie(&flow.state), Some(&flow));
        Ok(response)
    }

    /// Redirects the browser back to the client, with the parameters in `answer`.
    pub(super) fn back_to(
        &self,
        authorization: &Authorization,
        answer: &[(&str, &str)],
    ) -> Result<Response<Body>, Problem> {
        self.address_of(authorization, answer)
            .map(|url| pages::redirect(&url))
    }

    /// Returns the client's redirect URI with `answer`, the client's `state` and the gateway's
    /// `iss` added.
    pub(super) fn address_of(
        &self,
        authorization: &Authorization,
        answer: &[(&str, &str)],
    ) -> Result<String, Problem> {
        let Redirect(mut url) = self.redirect_of(authorization)?;
        let state = authorization.state.as_deref().map(|state| ("state", state));
        url.query_pairs_mut()
            .extend_pairs(answer)
            .extend_pairs(state)
            .append_pair("iss", self.server.url.url());
        Ok(url.into())
    }

    /// Returns the request's redirect URI, if the settings still allow it.
    fn redirect_of(&self, authorization: &Authorization) -> Result<Redirect, Problem> {
        if let Some(redirect) = Redirect::parse(&authorization.redirect)
            && self
                .server
                .clients
                .allow(&authorization.client.id, &redirect)
        {
            return Ok(redirect);
        }
        Err(Refusal::BadRequest("the application's address is no longer allowed".into()).into())
    }

    /// Checks the remaining parameters of an authorization request, and returns its route. The
    /// error is an OAuth error code with a description.
    fn check(&self, request: &Incoming) -> Result<&Route, (&'static str, &'static str)> {
        let is_challenge = |text| decode(text).is_some_and(|digest| digest.len() == 32);
        if ["response_type", "scope", "state"]
            .iter()
            .any(|name| request.is_repeated(name))
        {
            return Err(("invalid_request", "Send each parameter once."));
        }
        match request.get("response_type") {
            Some("code") => {}
            Some(_) => {
                return Err((
                    "unsupported_response_type",
                    "Only response_type=code is offered.",
                ));
            }
            None => return Err(("invalid_request", "Send response_type=code.")),
        }
        if request.get("code_challenge_method") != Some("S256")
            || !request.get("code_challenge").is_some_and(is_challenge)
        {
            return Err((
                "invalid_request",
                "PKCE is required: send code_challenge, with code_challenge_method=S256.",
            ));
        }
        if request
            .get("state")
            .is_some_and(|state| state.len() + state.matches(['"', '\\']).count() > LONGEST_STATE)
        {
            return Err(("invalid_request", "The state may have at most 1024 bytes."));
        }
        // Clients of revision 2025-03-26 name no resource, and some name only the origin.
        let named = request
            .get("resource")
            .filter(|url| url.trim_end_matches('/') != self.server.url.url());
        let route = match (named, self.routes.as_slice()) {
            (None, [only]) if !request.is_repeated("resource") => Some(only),
            _ => self
                .routes
                .iter()
                .find(|route| request.get("resource").is_some_and(|url| route.is_at(url))),
        };
        route.ok_or((
            "invalid_target",
            "Send as resource the URL of one MCP endpoint of this server.",
        ))
    }
}
