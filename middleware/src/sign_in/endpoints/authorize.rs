//! Serves `/oauth/authorize`: it checks a client's request, and acts on the person's decision.
//!
//! The provider remembers its own consent for the gateway's one application, and would skip it for
//! every client. The gateway therefore asks each time, before any visit to the provider.

use std::collections::BTreeSet;

use http::Response;
use serde::{Deserialize, Serialize};

use super::Endpoints;
use super::callback::Errand;
use super::consent::{Authorization, Consented};
use super::consent_page::{ConsentForm, Occasion};
use super::problem::Problem;
use super::request::Incoming;
use super::route::Route;
use super::visitor::{Visitor, has_lapsed};
use crate::base::body::Body;
use crate::base::clock;
use crate::mcp::refusal::Refusal;
use crate::pages::frame::redirect;
use crate::sign_in::keys::{decode, digest};
use crate::sign_in::redirects::Redirect;

/// The longest `state` of a client. With the rest of its request, it has to fit into a cookie.
const LONGEST_STATE: usize = 1024;
/// How long after a client's request a page still offers to start it again, in seconds.
const RESUMABLE: u64 = 24 * 60 * 60;

/// An OAuth error code with its description.
type Rejection = (&'static str, &'static str);

/// A client's request that waits for a person's decision. The browser carries it, encrypted.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Pending {
    /// Its `resource` is empty until the person has chosen a route, if the client named none.
    pub asked: Authorization,
    /// Whether the client named itself, and was not listed by the operator.
    pub chose_name: bool,
    asked_at: u64,
    /// Whether the person has been asked for their account at the route's third party.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_asked_to_connect: bool,
}

impl Pending {
    pub fn is_resumable(&self) -> bool {
        clock::unix() <= self.asked_at + RESUMABLE
    }

    /// Derives the request's id from its content and the browser. A reload, a second tab and the
    /// Back button then all answer the same request, which makes one grant.
    pub fn bind(&mut self, visitor: &mut Visitor<'_>) {
        self.asked.id.clear();
        let content = serde_json::to_string(&self.asked).unwrap_or_default();
        self.asked.id = digest(&format!("{} {content}", visitor.browser()))[..22].to_owned();
    }
}

impl Endpoints {
    /// Checks an authorization request, and shows the consent page.
    pub(super) async fn ask_consent(
        &self,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
    ) -> Result<Response<Body>, Problem> {
        if let Some(sealed) = request.get("resume") {
            let pending = self.resume(sealed)?;
            let occasion = Occasion::Resumed;
            return self.show_consent(visitor, pending, occasion).await;
        }
        // Until the client and its redirect URI are checked, errors are shown and never redirected.
        let id = match request.get("client_id") {
            Some(id) if !request.is_repeated("redirect_uri") => id,
            _ => {
                let cause = "the link does not name one application and one address";
                return Err(Refusal::BadRequest(cause.into()).into());
            }
        };
        let server = &self.server;
        let wanted = request.get("redirect_uri");
        let found = server
            .clients
            .find(&server.keys, id, wanted, request.address);
        let (client, chose_name, redirect) = found.await?;
        let mut pending = Pending {
            asked: Authorization {
                id: String::new(),
                client,
                redirect: redirect.0.into(),
                state: request.get("state").map(str::to_owned),
                challenge: request.get("code_challenge").unwrap_or_default().to_owned(),
                resource: String::new(),
                scopes: Vec::new(),
            },
            chose_name,
            asked_at: clock::unix(),
            was_asked_to_connect: false,
        };
        match check(request).and_then(|()| self.route_named_by(request)) {
            Ok(Some(route)) => {
                pending.asked.resource.clone_from(&route.resource);
                pending.asked.scopes = route.grantable(request.get("scope"));
            }
            Ok(None) => {
                let mut known = BTreeSet::new();
                for route in &self.routes {
                    known.extend(route.named_in(request.get("scope")));
                }
                pending.asked.scopes = known.into_iter().cloned().collect();
            }
            Err((error, why)) => {
                let answer = [("error", error), ("error_description", why)];
                return self.back_to(&pending.asked, &answer);
            }
        }
        self.show_consent(visitor, pending, Occasion::Asked).await
    }

    /// Handles the consent form, which must come from the browser that was shown the page.
    /// `loaded` is the result of loading the browser's session.
    pub(super) async fn take_decision(
        &self,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
        loaded: Result<(), Refusal>,
    ) -> Result<Response<Body>, Problem> {
        let sealed = request.get("request").unwrap_or_default();
        let form: ConsentForm = self
            .open("consent", sealed)
            .ok_or_else(Problem::unreadable)?;
        let mut pending = form.pending;
        if !visitor.is_browser(&form.browser) {
            return Err(Problem::no_cookie().about(&pending));
        }
        pending.bind(visitor);
        if request.get("decision") != Some("allow") {
            let why = ("error_description", "The person said no.");
            return self.back_to(&pending.asked, &[("error", "access_denied"), why]);
        }
        loaded.map_err(|refusal| Problem::from(refusal).about(&pending))?;
        self.route_of(&pending)?;
        self.check_unanswered(&pending).await?;
        if has_lapsed(form.shown_at) {
            return Err(Problem::expired().about(&pending));
        }
        if visitor.session.is_none() {
            let errand = Errand::connect(&pending, None);
            return self.visit_provider(request, visitor, errand).await;
        }
        if visitor.owner() != form.owner.as_deref() {
            let occasion = Occasion::AccountChanged;
            return self.show_consent(visitor, pending, occasion).await;
        }
        if let Some(response) = self.connect(visitor, &pending).await? {
            return Ok(response);
        }
        let errand = Errand::connect(&pending, form.owner);
        self.visit_provider(request, visitor, errand).await
    }

    /// Connects the client in the name of the session's person, and redirects to it with the code.
    /// Returns `None` if the browser has to visit the provider first.
    pub(super) async fn connect(
        &self,
        visitor: &Visitor<'_>,
        pending: &Pending,
    ) -> Result<Option<Response<Body>>, Problem> {
        let asked = &pending.asked;
        let route = self.route_of(pending)?;
        let Some(session) = &visitor.session else {
            return Ok(None);
        };
        // This comes first, because a grant's code lasts only a minute.
        match self.ask_to_connect(route, session, pending).await {
            Ok(None) => {}
            outcome => return outcome.map_err(|refusal| Problem::from(refusal).about(pending)),
        }
        match self.consent(session, asked).await {
            Ok(Consented::Code(code)) => self.back_to(asked, &[("code", &code)]).map(Some),
            Ok(Consented::NeedsVisit) => Ok(None),
            Ok(Consented::AlreadyAnswered) => Err(Problem::answered(pending)),
            Ok(Consented::NotAdmitted(refusal)) => {
                Err(Problem::not_admitted(&session.account, refusal).about(pending))
            }
            Err(refusal) => Err(Problem::from(refusal).about(pending)),
        }
    }

    /// Fails if the request has made a grant already.
    pub(super) async fn check_unanswered(&self, pending: &Pending) -> Result<(), Problem> {
        match self.is_answered(&pending.asked).await {
            Ok(false) => Ok(()),
            Ok(true) => Err(Problem::answered(pending)),
            Err(refusal) => Err(Problem::from(refusal).about(pending)),
        }
    }

    /// Returns the request's route, if the settings still have it and still allow the redirect URI.
    /// Every step checks this, because a reload can change both.
    pub(super) fn route_of(&self, pending: &Pending) -> Result<&Route, Problem> {
        self.redirect_of(&pending.asked)?;
        let mut routes = self.routes.iter();
        let route = routes.find(|route| route.resource == pending.asked.resource);
        route.ok_or_else(|| Problem::from(Refusal::NotFound).about(pending))
    }

    /// Returns the address of the consent page for `pending`.
    pub(super) fn resume_url(&self, pending: &Pending) -> String {
        let sealed = self.seal("resume", pending);
        format!("{}/oauth/authorize?resume={sealed}", self.server.url.url())
    }

    /// Opens the request in a `resume` parameter.
    pub(super) fn resume(&self, sealed: &str) -> Result<Pending, Problem> {
        let pending: Pending = self
            .open("resume", sealed)
            .ok_or_else(Problem::unreadable)?;
        if !pending.is_resumable() {
            return Err(Problem::expired().about(&pending));
        }
        Ok(pending)
    }

    /// Redirects the browser back to the client, with the parameters in `answer`.
    pub(super) fn back_to(
        &self,
        authorization: &Authorization,
        answer: &[(&str, &str)],
    ) -> Result<Response<Body>, Problem> {
        Ok(redirect(&self.address_of(authorization, answer)?))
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
    pub(super) fn redirect_of(&self, authorization: &Authorization) -> Result<Redirect, Problem> {
        let clients = &self.server.clients;
        if let Some(redirect) = Redirect::parse(&authorization.redirect)
            && clients.allow(&authorization.client.id, &redirect)
        {
            return Ok(redirect);
        }
        Err(Refusal::BadRequest("the application's address is no longer allowed".into()).into())
    }

    /// Returns the route that the request's `resource` names, or `None` if the person has to
    /// choose.
    fn route_named_by(&self, request: &Incoming) -> Result<Option<&Route>, Rejection> {
        let mut named: Option<&Route> = None;
        for url in request.all("resource") {
            match self.routes.iter().find(|route| route.is_at(url)) {
                Some(route) if named.is_none_or(|other| other.resource == route.resource) => {
                    named = Some(route);
                }
                // Some clients name only the gateway, and those of revision 2025-03-26 name
                // nothing.
                None if url.trim_end_matches('/') == self.server.url.url() => {}
                _ => {
                    let fix = "Send as resource the URL of one MCP endpoint of this server.";
                    return Err(("invalid_target", fix));
                }
            }
        }
        match self.routes.as_slice() {
            [only] => Ok(Some(only)),
            _ => Ok(named),
        }
    }
}

/// Checks the parameters of an authorization request, other than its client and its resource.
fn check(request: &Incoming) -> Result<(), Rejection> {
    for name in ["response_type", "scope", "state"] {
        if request.is_repeated(name) {
            return Err(("invalid_request", "Send each parameter once."));
        }
    }
    match request.get("response_type") {
        Some("code") => {}
        Some(_) => {
            let why = "Only response_type=code is offered.";
            return Err(("unsupported_response_type", why));
        }
        None => return Err(("invalid_request", "Send response_type=code.")),
    }
    let challenge = request.get("code_challenge").and_then(decode);
    if request.get("code_challenge_method") != Some("S256")
        || challenge.is_none_or(|digest| digest.len() != 32)
    {
        let why = "PKCE is required: send code_challenge, with code_challenge_method=S256.";
        return Err(("invalid_request", why));
    }
    // The state is measured as JSON, which is the form in which the browser carries it.
    let state = serde_json::Value::from(request.get("state").unwrap_or_default());
    if state.to_string().len() > LONGEST_STATE + "\"\"".len() {
        return Err(("invalid_request", "The state may have at most 1024 bytes."));
    }
    Ok(())
}
