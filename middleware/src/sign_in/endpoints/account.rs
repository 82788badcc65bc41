//! Serves `/oauth/account`, a person's own page, and `/oauth/grants`, which is its list of clients.

use askama::Template;
use http::{Response, StatusCode};
use serde::{Deserialize, Serialize};

use super::Endpoints;
use super::agents::AgentsSection;
use super::approvals::ShownApprovals;
use super::callback::Errand;
use super::connections_page::ShownConnection;
use super::problem::Problem;
use super::request::Incoming;
use super::route::{Route, ShownScope};
use super::visitor::{LONGEST_NAME, Visitor, has_lapsed};
use crate::base::body::Body;
use crate::base::clock;
use crate::mcp::refusal::Refusal;
use crate::pages::ClientEntry;
use crate::pages::frame::{Frame, redirect, render};
use crate::pages::text::readable;
use crate::pages::time::Moment;
use crate::sign_in::clients::UNNAMED;
use crate::sign_in::grant::Grant;
use crate::sign_in::redirects::Redirect;

/// The part of the account page that a path shows.
#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(super) enum AccountView {
    #[default]
    Whole,
    Clients,
}

/// What an action did. It travels encrypted in the address of the page that follows, so a reload
/// does not repeat the action, and nobody else can put words on the page.
#[derive(Deserialize, Serialize)]
struct Notice {
    text: String,
    owner: Option<String>,
    made_at: u64,
}

#[derive(Template)]
#[template(path = "account.html")]
struct AccountPage<'a> {
    frame: Frame,
    path: &'static str,
    form_key: String,
    owner: &'a str,
    /// `None` on the page that lists only the clients.
    servers: Option<Vec<ShownServer<'a>>>,
    clients: Vec<ShownClient<'a>>,
    connections: Vec<ShownConnection<'a>>,
    approvals: Option<ShownApprovals>,
    agents: Option<AgentsSection<'a>>,
}

struct ShownServer<'a> {
    title: &'a str,
    description: Option<&'a str>,
    url: &'a str,
    entries: &'a [ClientEntry],
}

struct ShownClient<'a> {
    id: &'a str,
    name: String,
    /// Where the client got its code, in words.
    origin: String,
    server: &'a str,
    scopes: Vec<ShownScope<'a>>,
    connected: Moment,
    first_used: Option<Moment>,
    last_used: Option<Moment>,
    ends: Moment,
}

#[derive(Template)]
#[template(path = "signed_out.html")]
struct SignedOutPage<'a> {
    frame: Frame,
    path: &'static str,
    form_key: String,
    provider: &'a str,
}

impl AccountView {
    fn path(self) -> &'static str {
        match self {
            Self::Whole => "/oauth/account",
            Self::Clients => "/oauth/grants",
        }
    }
}

impl Endpoints {
    /// Shows the person's servers and clients. Without a session, it sends the browser to the
    /// provider first, unless someone has signed out in it.
    pub(super) async fn show_account(
        &self,
        view: AccountView,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
    ) -> Result<Response<Body>, Problem> {
        if visitor.session.is_none() && !visitor.has_signed_out() {
            let errand = Errand::open_account(view).following_link(request);
            return self.visit_provider(request, visitor, errand).await;
        }
        let mut frame = visitor.frame(None);
        let form_key = visitor.form_key();
        let Some(session) = &visitor.session else {
            frame.follows_click = true;
            let page = SignedOutPage {
                frame,
                path: view.path(),
                form_key,
                provider: self.provider_host(),
            };
            return Ok(render(StatusCode::OK, &page));
        };
        frame.notice = self.notice_in(request, visitor);
        frame.follows_click = frame.notice.is_some();

        let mut servers = None;
        let mut connections = Vec::new();
        let mut approvals = None;
        let mut agents = None;
        if view == AccountView::Whole {
            approvals = self.shown_approvals(session, request).await?;
            let routes = self.routes_of(session).await?;
            connections = self.shown_connections(&routes, session).await?;
            servers = Some(routes.into_iter().map(shown_server).collect());
            agents = self.agents_section(session).await?;
        }
        let grants = self.grants_of(session).await?;
        let page = AccountPage {
            frame,
            path: view.path(),
            form_key,
            owner: &session.stored.owner,
            servers,
            connections,
            approvals,
            agents,
            clients: grants.iter().map(|it| self.shown_client(it)).collect(),
        };
        Ok(render(StatusCode::OK, &page))
    }

    /// Handles the forms of the account page and of every page's header. `loaded` is the result of
    /// loading the browser's session.
    pub(super) async fn take_action(
        &self,
        view: AccountView,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
        loaded: Result<(), Refusal>,
    ) -> Result<Response<Body>, Problem> {
        if !visitor.has_form_key(request.get("key").unwrap_or_default()) {
            return Err(Problem::no_cookie());
        }
        // A request that is too old to go on with does not keep anyone from signing out.
        let pending = request.get("resume").and_then(|it| self.resume(it).ok());
        match request.get("action") {
            Some("sign-out") => {
                visitor.sign_out().await;
                match pending {
                    Some(pending) => Ok(redirect(&self.resume_url(&pending))),
                    None => Ok(self.to_account(view, visitor, None)),
                }
            }
            Some("switch") => {
                let errand = Errand::switch(pending, visitor);
                self.visit_provider(request, visitor, errand).await
            }
            Some("approval") => {
                loaded?;
                let notice = self.decide_approval(request, visitor).await?;
                Ok(self.to_account(view, visitor, Some(notice)))
            }
            Some("sign-in") => {
                let errand = Errand::open_account(view);
                self.visit_provider(request, visitor, errand).await
            }
            _ => {
                loaded?;
                let notice = self.disconnect(request, visitor).await?;
                Ok(self.to_account(view, visitor, Some(notice)))
            }
        }
    }

    /// Redirects to the account page, which then shows `notice`.
    pub(super) fn to_account(
        &self,
        view: AccountView,
        visitor: &Visitor<'_>,
        notice: Option<String>,
    ) -> Response<Body> {
        let mut url = format!("{}{}", self.server.url.url(), view.path());
        if let Some(text) = notice {
            let notice = Notice {
                text,
                owner: visitor.owner().map(str::to_owned),
                made_at: clock::unix(),
            };
            url += &format!("?notice={}", self.seal("notice", &notice));
        }
        redirect(&url)
    }

    /// Ends the grant that the form names if it is the person's, and returns what to tell them.
    async fn disconnect(
        &self,
        request: &Incoming,
        visitor: &Visitor<'_>,
    ) -> Result<String, Problem> {
        let Some(session) = &visitor.session else {
            return Err(Problem::session_ended());
        };
        if let Some(owner) = request.get("owner")
            && owner != session.stored.owner
        {
            return Ok(format!(
                "Nothing was disconnected, because this browser is now signed in as {}.",
                session.label()
            ));
        }
        let id = request.get("grant").unwrap_or_default();
        let Some(grant) = self.end_grant(session, id).await? else {
            // A double click ends here, and the browser shows only this second answer.
            let name = readable(request.get("name").unwrap_or_default(), LONGEST_NAME);
            let name = name.as_deref().unwrap_or("That application");
            return Ok(format!("{name} is disconnected."));
        };
        let client = self.shown_client(&grant);
        Ok(format!(
            "{} is disconnected from {}.",
            client.name, client.server
        ))
    }

    fn notice_in(&self, request: &Incoming, visitor: &Visitor<'_>) -> Option<String> {
        let notice: Notice = self.open("notice", request.get("notice")?)?;
        if notice.owner.as_deref() != visitor.owner() || has_lapsed(notice.made_at) {
            return None;
        }
        Some(notice.text)
    }

    fn shown_client<'a>(&'a self, grant: &'a Grant) -> ShownClient<'a> {
        let origin = match Redirect::parse(&grant.redirect) {
            Some(redirect) if redirect.is_loopback() => "a local application".to_owned(),
            Some(redirect) => redirect.host(),
            None => "an unknown address".to_owned(),
        };
        let mut server = grant.resource.as_str();
        let mut scopes = Vec::new();
        if let Some(route) = self.routes.iter().find(|it| it.resource == grant.resource) {
            server = route.title();
            scopes = route.describe(&self.server, &grant.scopes);
        }
        // An earlier release stored names that may be invisible.
        let name = readable(&grant.client.name, LONGEST_NAME);
        ShownClient {
            id: &grant.id,
            name: name.unwrap_or_else(|| UNNAMED.to_owned()),
            origin,
            server,
            scopes,
            connected: Moment::at(grant.created_at),
            first_used: grant.first_used_at.map(Moment::at),
            last_used: grant.last_used_at.map(Moment::at),
            ends: Moment::at(grant.expires_at),
        }
    }
}

fn shown_server(route: &Route) -> ShownServer<'_> {
    ShownServer {
        title: route.title(),
        description: route.listing.description.as_deref(),
        url: &route.resource,
        entries: &route.listing.entries,
    }
}
