//! Renders the consent page, and the choice of a server for a client that named none.

use askama::Template;
use http::{Response, StatusCode};
use serde::{Deserialize, Serialize};

use super::Endpoints;
use super::authorize::Pending;
use super::problem::Problem;
use super::route::ShownScope;
use super::visitor::Visitor;
use crate::base::body::Body;
use crate::base::clock;
use crate::pages::frame::{Frame, render};
use crate::pages::time::duration;

/// What the consent page showed, and to whom. Its form carries this, encrypted.
#[derive(Deserialize, Serialize)]
pub(super) struct ConsentForm {
    pub pending: Pending,
    pub browser: String,
    /// The person whose account the page named.
    pub owner: Option<String>,
    pub shown_at: u64,
}

/// The reason why the consent page is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    /// A client has sent the browser here.
    Asked,
    /// A link or a form on one of the gateway's pages has.
    Resumed,
    /// The provider has named an account, which the person has not seen yet.
    Confirm,
    /// The person asked for another account, and the provider named the same one.
    SameAccount,
    /// The browser's account has changed since the page was shown.
    AccountChanged,
}

#[derive(Template)]
#[template(path = "consent.html")]
struct ConsentPage<'a> {
    frame: Frame,
    client: &'a str,
    chose_name: bool,
    /// The host that published the client's name.
    document_host: Option<&'a str>,
    title: &'a str,
    description: Option<&'a str>,
    resource: &'a str,
    scopes: Vec<ShownScope<'a>>,
    lasts: String,
    redirect_host: String,
    is_loopback: bool,
    provider: &'a str,
    request: String,
}

#[derive(Template)]
#[template(path = "choice.html")]
struct ChoicePage<'a> {
    frame: Frame,
    client: &'a str,
    choices: Vec<Choice<'a>>,
    request: String,
}

struct Choice<'a> {
    title: &'a str,
    description: Option<&'a str>,
    resource: &'a str,
    /// The address of the consent page for this route.
    link: String,
}

impl Endpoints {
    /// Shows what the client will be able to do, as whom and for how long. A request that names
    /// no route gets the choice of one first.
    pub(super) async fn show_consent(
        &self,
        visitor: &mut Visitor<'_>,
        mut pending: Pending,
        occasion: Occasion,
    ) -> Result<Response<Body>, Problem> {
        if pending.asked.resource.is_empty() {
            return self.show_choice(visitor, &pending).await;
        }
        pending.bind(visitor);
        let route = self.route_of(&pending)?;
        self.check_unanswered(&pending).await?;
        let asked = &pending.asked;
        let redirect = self.redirect_of(asked)?;

        let mut description = None;
        if let Some(session) = &visitor.session
            && let Ok(admitted) = self.routes_of(session).await
            && admitted.iter().any(|own| own.resource == route.resource)
        {
            description = route.listing.description.as_deref();
        }
        let mut frame = visitor.frame(Some(self.seal("resume", &pending)));
        frame.follows_click = occasion != Occasion::Asked;
        frame.notice = self.consent_notice(visitor, occasion);
        let page = ConsentPage {
            frame,
            client: &asked.client.name,
            chose_name: pending.chose_name,
            document_host: asked.client.document_host(),
            title: route.title(),
            description,
            resource: &route.resource,
            scopes: route.describe(&self.server, &asked.scopes),
            lasts: duration(self.server.grant_ttl),
            redirect_host: redirect.host(),
            is_loopback: redirect.is_loopback(),
            provider: self.provider_host(),
            request: self.consent_form(visitor, &pending),
        };
        Ok(render(StatusCode::OK, &page))
    }

    /// Lists the routes, each with a link to its consent page. With a session, it lists those that
    /// admit the person.
    async fn show_choice(
        &self,
        visitor: &mut Visitor<'_>,
        pending: &Pending,
    ) -> Result<Response<Body>, Problem> {
        let routes = match &visitor.session {
            Some(session) => self.routes_of(session).await?,
            None => self.routes.iter().collect(),
        };
        let mut choices = Vec::new();
        for route in routes {
            let mut chosen = pending.clone();
            chosen.asked.resource.clone_from(&route.resource);
            chosen.asked.scopes = route.grantable(Some(&pending.asked.scopes.join(" ")));
            let mut description = None;
            if visitor.session.is_some() {
                description = route.listing.description.as_deref();
            }
            choices.push(Choice {
                title: route.title(),
                description,
                resource: &route.resource,
                link: self.resume_url(&chosen),
            });
        }
        let page = ChoicePage {
            frame: visitor.frame(Some(self.seal("resume", pending))),
            client: &pending.asked.client.name,
            choices,
            request: self.consent_form(visitor, pending),
        };
        Ok(render(StatusCode::OK, &page))
    }

    fn consent_form(&self, visitor: &mut Visitor<'_>, pending: &Pending) -> String {
        let form = ConsentForm {
            pending: pending.clone(),
            browser: visitor.browser(),
            owner: visitor.owner().map(str::to_owned),
            shown_at: clock::unix(),
        };
        self.seal("consent", &form)
    }

    fn consent_notice(&self, visitor: &Visitor<'_>, occasion: Occasion) -> Option<String> {
        let Some(session) = &visitor.session else {
            if occasion == Occasion::Resumed && visitor.has_signed_out() {
                return Some("You are signed out.".to_owned());
            }
            return None;
        };
        let account = session.label();
        match occasion {
            Occasion::Asked | Occasion::Resumed => None,
            Occasion::Confirm => Some(format!(
                "{} signed you in as {account}. Check that this is your account.",
                self.provider_host()
            )),
            Occasion::SameAccount => Some(self.same_account_notice(session)),
            Occasion::AccountChanged => Some(format!(
                "Nothing is connected yet, because this browser is now signed in as {account}."
            )),
        }
    }
}
