//! Renders a person's accounts at third parties: the account page's section, and the page that asks
//! for one.

use askama::Template;
use http::{Response, StatusCode};

use super::Endpoints;
use super::connections::{Visit, Waiting};
use super::problem::Problem;
use super::request::Incoming;
use super::route::Route;
use super::session::Session;
use super::visitor::Visitor;
use crate::base::body::Body;
use crate::connections::{AttemptError, Connection, ConnectionState, Connector, Owner, PAGE_PATH};
use crate::mcp::refusal::Refusal;
use crate::pages::frame::{Frame, render};
use crate::pages::text::readable;
use crate::pages::time::Moment;

const LONGEST_ERROR: usize = 60;

/// A route's third party, as a page shows it to one person.
pub(super) struct ShownConnection<'a> {
    pub title: &'a str,
    pub label: Option<&'a str>,
    pub help_url: Option<&'a str>,
    /// Where its forms are sent, below the gateway's URL.
    pub path: String,
    pub takes_key: bool,
    pub connected: Option<Moment>,
    /// Why the connection that the person has does not work.
    pub fault: Option<&'static str>,
}

#[derive(Template)]
#[template(path = "connect.html")]
struct ConnectPage<'a> {
    frame: Frame,
    form_key: String,
    owner: String,
    connection: ShownConnection<'a>,
    /// The encrypted [`Waiting`].
    next: Option<&'a str>,
}

impl Endpoints {
    /// Returns the third parties of those of `routes` that have one, for the account page.
    pub(super) async fn shown_connections<'a>(
        &self,
        routes: &[&'a Route],
        session: &Session,
    ) -> Result<Vec<ShownConnection<'a>>, Refusal> {
        let mut all = Vec::new();
        for &route in routes {
            if let Some(connector) = &route.gate.connector
                && let Some(identity) = self.identity_at(route, session, None).await?
            {
                let connection = connector.connection(Owner::of(&identity)).await?;
                all.push(shown(route, connector, connection.as_ref()));
            }
        }
        Ok(all)
    }

    /// Shows the page that asks for one connection. `fault` is why the last try failed.
    pub(super) async fn connect_page(
        &self,
        visit: &Visit<'_>,
        visitor: &mut Visitor<'_>,
        next: Option<&str>,
        fault: Option<(StatusCode, String)>,
    ) -> Result<Response<Body>, Problem> {
        let connection = visit.connector.connection(Owner::of(&visit.identity));
        let connection = connection.await.map_err(Refusal::from)?;
        let waiting = next.and_then(|sealed| self.open::<Waiting>("connect", sealed));
        let mut frame = visitor.frame(waiting.map(|it| self.seal("resume", &it.pending)));
        let (status, notice) = fault.unzip();
        frame.notice = notice;
        frame.follows_click = true;
        let page = ConnectPage {
            frame,
            form_key: visitor.form_key(),
            owner: visitor.owner().unwrap_or_default().to_owned(),
            connection: shown(visit.route, visit.connector, connection.as_ref()),
            next,
        };
        Ok(render(status.unwrap_or(StatusCode::OK), &page))
    }
}

/// Returns the status and the words with which a page reports `error`. The store's outage has a
/// page of its own.
pub(super) fn describe(
    error: AttemptError,
    visit: &Visit<'_>,
    request: &Incoming,
) -> Result<(StatusCode, String), Refusal> {
    let title = visit.route.title();
    match error {
        AttemptError::Store(error) => Err(error.into()),
        AttemptError::Declined => {
            let code = readable(request.get("error").unwrap_or_default(), LONGEST_ERROR);
            let code = code.as_deref().unwrap_or("no reason");
            let text = format!("{title} was not connected. It gave this reason: {code}.");
            Ok((StatusCode::BAD_REQUEST, text))
        }
        AttemptError::ThirdParty => Ok((
            StatusCode::BAD_GATEWAY,
            format!(
                "{title} could not be connected now. Try again, and if this comes back, tell whoever runs this server. Its log says why."
            ),
        )),
    }
}

fn shown<'a>(
    route: &'a Route,
    connector: &'a Connector,
    connection: Option<&Connection>,
) -> ShownConnection<'a> {
    ShownConnection {
        title: route.title(),
        label: connector.label(),
        help_url: connector.help_url(),
        path: format!("{PAGE_PATH}{}", connector.route()),
        takes_key: connector.redirect_uri().is_none(),
        connected: connection.map(|it| Moment::at(it.connected_at_in_seconds())),
        fault: match connection.map(Connection::state) {
            Some(ConnectionState::Refused) => {
                Some("The third party refused your key or token. Connect again.")
            }
            Some(ConnectionState::Expired) => Some("This connection has expired. Connect again."),
            _ => None,
        },
    }
}
