//! `/oauth/authorize`: our consent page, and then the way to the provider.
//!
//! The provider remembers its consent for our one application, and would skip it for any client. So ours is asked
//! every time.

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
/// With the rest of a flow, this fits a cookie.
const LONGEST_STATE: usize = 1024;

/// What a client asks for. It travels sealed: in the consent form, and then in a cookie.
#[derive(Deserialize, Serialize)]
pub(super) struct Authorization {
    pub client: Client,
    pub redirect: String,
    pub state: Option<String>,
    pub challenge: String,
    pub resource: String,
    pub scopes: Vec<String>,
}

/// A visit to the provider.
#[derive(Deserialize, Serialize)]
pub(super) struct Flow {
    pub state: String,
    pub verifier: String,
    /// `None` for a person who wants to see their grants.
    pub authorization: Option<Authorization>,
}

impl Flow {
    /// Each has its own, so that several can be under way.
    pub fn cookie(state: &str) -> String {
        format!("flow-{}", &digest(state)[..12])
    }
}

impl Endpoints {
    pub(super) async fn ask_consent(&self, request: &Incoming) -> Result<Response<Body>, Problem> {
        let server = &self.server;
        // Until both are checked, an error goes to the person and never to the address.
        let id = request
            .get("client_id")
            .filter(|_| !request.is_repeated("redirect_uri"));
        let id = id.ok_or_else(|| {
            Refusal::BadRequest("the link does not name one application and one address".into())
        })?;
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
        (authorization.resource, authorization.scopes) = (
            route.resource.clone(),
            route.grantable(request.get("scope")),
        );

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

    pub(super) fn back_to(
        &self,
        authorization: &Authorization,
        answer: &[(&str, &str)],
    ) -> Result<Response<Body>, Problem> {
        self.address_of(authorization, answer)
            .map(|url| pages::redirect(&url))
    }

    /// The client's redirect URI with `answer`, its state and our issuer.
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

    fn redirect_of(&self, authorization: &Authorization) -> Result<Redirect, Problem> {
        let redirect = Redirect::parse(&authorization.redirect);
        let redirect = redirect.filter(|redirect| {
            self.server
                .clients
                .allow(&authorization.client.id, redirect)
        });
        redirect.ok_or_else(|| {
            Refusal::BadRequest("the application's address is no longer allowed".into()).into()
        })
    }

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
