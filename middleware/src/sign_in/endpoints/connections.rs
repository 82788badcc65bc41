//! Serves the pages with which a person connects their account at a third party: during a sign-in,
//! and from the account page.

use http::{Method, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Endpoints;
use super::account::AccountView;
use super::authorize::Pending;
use super::callback::Errand;
use super::connections_page::describe;
use super::problem::Problem;
use super::request::Incoming;
use super::route::Route;
use super::session::Session;
use super::visitor::{Visitor, has_lapsed};
use crate::base::body::Body;
use crate::base::clock;
use crate::connections::{
    CALLBACK_PATH, Callback, Connection, ConnectionState, Connector, DOCUMENT_PATH, Key, Owner,
    PAGE_PATH,
};
use crate::identity::Identity;
use crate::mcp::refusal::Refusal;
use crate::pages::frame::redirect;
use crate::sign_in::keys::digest;

/// Which of a route's paths for connections a request is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ConnectionPath {
    Page,
    Callback,
    Document,
}

/// A client's request that the person has allowed, and that waits while they connect. The browser
/// carries it, encrypted.
#[derive(Deserialize, Serialize)]
pub(super) struct Waiting {
    pub pending: Pending,
    /// Names the browser session in which the client was allowed. No other can go on with it.
    session: String,
    allowed_at: u64,
}

/// One request about one person's connection.
pub(super) struct Visit<'a> {
    pub route: &'a Route,
    pub connector: &'a Connector,
    pub identity: Identity,
    /// Names the browser's session.
    session: String,
}

impl Endpoints {
    /// Returns the index of the route whose connections `path` is about, and which path it is.
    pub(super) fn connection_path(&self, path: &str) -> Option<(usize, ConnectionPath)> {
        let starts = [
            (CALLBACK_PATH, ConnectionPath::Callback),
            (PAGE_PATH, ConnectionPath::Page),
            (DOCUMENT_PATH, ConnectionPath::Document),
        ];
        let (rest, which) = starts
            .into_iter()
            .find_map(|(start, which)| Some((path.strip_prefix(start)?, which)))?;
        let is_meant = |route: &Route| {
            let connector = route.gate.connector.as_ref();
            connector.is_some_and(|connector| connector.route() == rest)
        };
        Some((self.routes.iter().position(is_meant)?, which))
    }

    /// Redirects to the page that asks for a connection, if the route of the allowed request
    /// `pending` needs one that the person lacks, and they have not been asked.
    pub(super) async fn ask_to_connect(
        &self,
        route: &Route,
        session: &Session,
        pending: &Pending,
    ) -> Result<Option<Response<Body>>, Refusal> {
        let connector = match &route.gate.connector {
            Some(connector) if !pending.was_asked_to_connect => connector,
            _ => return Ok(None),
        };
        let client = Some(&pending.asked.client);
        let Some(identity) = self.identity_at(route, session, client).await? else {
            return Ok(None);
        };
        let connection = connector.connection(Owner::of(&identity)).await?;
        if connection.is_some_and(|it| it.state() == ConnectionState::Connected) {
            return Ok(None);
        }
        let waiting = Waiting {
            pending: pending.clone(),
            session: session_name(session),
            allowed_at: clock::unix(),
        };
        let next = self.seal("connect", &waiting);
        let base = self.server.url.url();
        let url = format!("{base}{PAGE_PATH}{}?next={next}", connector.route());
        Ok(Some(redirect(&url)))
    }

    /// Serves the page, the form and the redirect URI of `self.routes[index]`.
    pub(super) async fn serve_connection(
        &self,
        index: usize,
        path: ConnectionPath,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
    ) -> Result<Response<Body>, Problem> {
        let route = &self.routes[index];
        let connector = route.gate.connector.as_ref().ok_or(Refusal::NotFound)?;
        let is_form = request.method == Method::POST && path == ConnectionPath::Page;
        if !is_form && request.method != Method::GET {
            return Err(Refusal::MethodNotAllowed("GET").into());
        }
        let Some(session) = &visitor.session else {
            if is_form || path == ConnectionPath::Callback {
                return Err(Problem::connection_elsewhere());
            }
            return Ok(self.to_account(AccountView::Whole, visitor, None));
        };
        let next = request.get("next");
        let waiting = next.and_then(|sealed| self.open::<Waiting>("connect", sealed));
        let client = waiting.as_ref().map(|it| &it.pending.asked.client);
        let Some(identity) = self.identity_at(route, session, client).await? else {
            return Err(Problem::not_admitted(
                &session.account,
                Refusal::NotAdmitted,
            ));
        };
        let visit = Visit {
            route,
            connector,
            identity,
            session: session_name(session),
        };
        if path == ConnectionPath::Callback {
            return self.return_from_third_party(&visit, request, visitor).await;
        }
        let next = waiting.and(next);
        if !is_form {
            return self.connect_page(&visit, visitor, next, None).await;
        }
        if !visitor.has_form_key(request.get("key").unwrap_or_default()) {
            return Err(Problem::no_cookie());
        }
        // A form that was opened under one account must not put its key into another.
        if request.get("owner") != visitor.owner() {
            return Err(Problem::connection_elsewhere());
        }
        self.take_connection_form(&visit, request, visitor, next)
            .await
    }

    async fn take_connection_form(
        &self,
        visit: &Visit<'_>,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
        next: Option<&str>,
    ) -> Result<Response<Body>, Problem> {
        let connector = visit.connector;
        let owner = Owner::of(&visit.identity);
        if request.get("action") == Some("remove") {
            let notice = self.remove_connection(visit).await?;
            return Ok(self.to_account(AccountView::Whole, visitor, Some(notice)));
        }
        if request.get("decision") != Some("allow") {
            return self.go_on_to(next, visit, request, visitor, None).await;
        }
        if connector.redirect_uri().is_some() {
            return match connector.begin(owner, &visit.session, next).await {
                Ok(url) => Ok(redirect(url.as_str())),
                Err(error) => {
                    let fault = describe(error, visit, request)?;
                    self.connect_page(visit, visitor, next, Some(fault)).await
                }
            };
        }
        let key = match Key::parse(request.get("secret").unwrap_or_default()) {
            Ok(key) => key,
            Err(error) => {
                let fault = (StatusCode::BAD_REQUEST, error.to_string());
                return self.connect_page(visit, visitor, next, Some(fault)).await;
            }
        };
        let written = connector.set_key(owner, &key).await;
        let connection = written.map_err(Refusal::from)?.log_warning();
        self.go_on_to(next, visit, request, visitor, Some(connection))
            .await
    }

    async fn return_from_third_party(
        &self,
        visit: &Visit<'_>,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
    ) -> Result<Response<Body>, Problem> {
        let callback = Callback {
            state: request.get("state").unwrap_or_default(),
            code: request.get("code"),
            iss: request.get("iss"),
        };
        if request.is_repeated("iss") {
            return Err(Problem::unreadable());
        }
        let owner = Owner::of(&visit.identity);
        let returned = visit.connector.finish(owner, &visit.session, callback);
        let returned = returned.await.map_err(Refusal::from)?;
        let returned = returned.ok_or_else(Problem::connection_elsewhere)?;
        let next = returned.next.as_deref();
        match returned.outcome {
            Ok(connection) => {
                self.go_on_to(next, visit, request, visitor, Some(connection))
                    .await
            }
            Err(error) => {
                let fault = describe(error, visit, request)?;
                self.connect_page(visit, visitor, next, Some(fault)).await
            }
        }
    }

    /// Records the connection that was `made`, if any. Then it goes on with the client's request in
    /// `next`, or else to the account page.
    async fn go_on_to(
        &self,
        next: Option<&str>,
        visit: &Visit<'_>,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
        made: Option<Connection>,
    ) -> Result<Response<Body>, Problem> {
        let mut notice = None;
        if let Some(connection) = made {
            self.record_connection("connection", visit, &connection);
            notice = Some(format!("{} is connected.", visit.route.title()));
        }
        let Some(waiting) = next.and_then(|it| self.open::<Waiting>("connect", it)) else {
            return Ok(self.to_account(AccountView::Whole, visitor, notice));
        };
        let mut pending = waiting.pending;
        if waiting.session != visit.session {
            return Err(Problem::other_browser());
        }
        if has_lapsed(waiting.allowed_at) {
            return Ok(redirect(&self.resume_url(&pending)));
        }
        pending.was_asked_to_connect = true;
        if let Some(response) = self.connect(visitor, &pending).await? {
            return Ok(response);
        }
        let errand = Errand::connect(&pending, visitor.owner().map(str::to_owned));
        self.visit_provider(request, visitor, errand).await
    }

    /// Deletes the person's connection, has the third party revoke it, and says what happened.
    async fn remove_connection(&self, visit: &Visit<'_>) -> Result<String, Refusal> {
        let title = visit.route.title();
        let removed = visit.connector.remove(Owner::of(&visit.identity)).await?;
        let Some(connection) = removed else {
            return Ok(format!("{title} is disconnected."));
        };
        self.record_connection("revocation", visit, &connection);
        // As a task, so that a browser that leaves does not keep the tokens alive.
        let connector = visit.connector.clone();
        let revoked = tokio::spawn(async move { connector.revoke(&connection).await });
        Ok(match revoked.await {
            Ok(Ok(true)) => format!("{title} is disconnected, and its token is revoked."),
            _ => format!(
                "{title} is disconnected. The gateway has deleted its copy of your key or token, which you can also revoke at the third party."
            ),
        })
    }

    fn record_connection(&self, event: &str, visit: &Visit<'_>, connection: &Connection) {
        let Some(audit) = &self.server.audit else {
            return;
        };
        let line = json!({
            "time": clock::timestamp(),
            "event": event,
            "caller": visit.identity.user_id(),
            "source": visit.identity.source_name(),
            "subject": visit.identity.subject(),
            "route": connection.route(),
            "kind": Connection::KIND,
            "grant": connection.id(),
            "verdict": "allow",
            "reason": "by-person",
        });
        audit.append(format!("{line}\n").as_bytes(), || visit.identity.holder());
    }
}

fn session_name(session: &Session) -> String {
    digest(&format!("connect {}", session.key.id))
}
