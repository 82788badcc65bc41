//! Renders the HTML pages of sign-in. The templates escape every value, and the pages can neither
//! load nor run anything.

use std::sync::LazyLock;

use askama::Template;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{self, HeaderValue};
use http::{Response, StatusCode};

use super::with_status;
use crate::base::body::Body;
use crate::base::digest::sha256;
use crate::mcp::refusal::Refusal;

const STYLE: &str = include_str!("../../../templates/style.css");
const AGAIN: &str = "Go back to your application and connect again.";

/// The page that asks a person whether to connect a client.
#[derive(Template)]
#[template(path = "consent.html")]
pub(super) struct Consent<'a> {
    pub base: &'a str,
    pub client: &'a str,
    pub chose_name: bool,
    pub resource: &'a str,
    pub scopes: Vec<ShownScope<'a>>,
    pub redirect_host: &'a str,
    pub is_loopback: bool,
    pub provider: &'a str,
    pub request: &'a str,
}

/// A scope as the consent page lists it.
pub(super) struct ShownScope<'a> {
    pub name: &'a str,
    pub description: Option<&'a str>,
}

/// The page that lists a person's connected clients.
#[derive(Template)]
#[template(path = "grants.html")]
pub(super) struct Connected<'a> {
    pub base: &'a str,
    pub login: &'a str,
    pub form_key: &'a str,
    pub clients: Vec<ConnectedClient>,
}

pub(super) struct ConnectedClient {
    pub id: String,
    pub name: String,
    pub host: String,
    pub resource: String,
    pub scopes: String,
    pub since: String,
    pub until: String,
}

/// An error page, which says what happened and what to do next.
#[derive(Template)]
#[template(path = "problem.html")]
pub(super) struct Problem {
    pub status: StatusCode,
    pub title: &'static str,
    pub happened: String,
    pub next: &'static str,
    /// A link back to the client's checked redirect URI, with the OAuth error.
    pub back: Option<String>,
}

impl Problem {
    pub fn expired() -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            "This sign-in has expired",
            "It was begun over 15 minutes ago, or is finished already.",
            AGAIN,
        )
    }

    pub fn other_browser() -> Self {
        let happened = "It was begun in another browser or over 15 minutes ago, or this browser blocks cookies.";
        let next = "Connect again from your application, and finish in the browser that it opens. If someone sent you this link, close it.";
        Self::new(
            StatusCode::BAD_REQUEST,
            "This sign-in cannot go on here",
            happened,
            next,
        )
    }

    pub fn provider_said(error: &str, description: &str) -> Self {
        let words: String = format!("{error}. {description}")
            .chars()
            .take(300)
            .collect();
        let next = "Connect again. If this comes back, show this page to whoever runs this server.";
        Self::new(
            StatusCode::BAD_REQUEST,
            "Your identity provider did not sign you in",
            format!("It said: {}", words.trim()),
            next,
        )
    }

    pub fn not_admitted(login: &str, refusal: Refusal) -> Self {
        let why = match refusal {
            Refusal::NotAdmitted | Refusal::UserBlocked | Refusal::InsufficientScope(_) => {
                "That account may not use this server.".to_owned()
            }
            refusal if refusal.status().is_server_error() => return refusal.into(),
            refusal => refusal.to_string(),
        };
        let next = "Ask whoever runs this server for access. To use another account, sign out at your identity provider and connect again.";
        Self::new(
            StatusCode::FORBIDDEN,
            "You are not admitted",
            format!("You signed in as {login}. {why}"),
            next,
        )
    }

    pub fn page(self) -> Response<Body> {
        let mut response = with_status(self.status, render(&self));
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, 2.into());
        }
        response
    }

    fn new(
        status: StatusCode,
        title: &'static str,
        happened: impl Into<String>,
        next: &'static str,
    ) -> Self {
        Self {
            status,
            title,
            happened: happened.into(),
            next,
            back: None,
        }
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let status = refusal.status();
        let tell = "Show this page to whoever runs this server.";
        let (title, happened, next) = match refusal {
            Refusal::BadRequest(cause) => (
                "This application cannot sign in here",
                format!("The request was refused, because {cause}."),
                "Remove this server from the application and add it again. If this comes back, show this page to whoever runs this server.",
            ),
            Refusal::InvalidToken(cause) => {
                let next = "Connect again. If this comes back, show this page to whoever runs this server.";
                return Self::new(
                    StatusCode::BAD_REQUEST,
                    "The sign-in could not be confirmed",
                    format!("Your identity provider's answer was refused: {cause}."),
                    next,
                );
            }
            Refusal::ProviderMisconfigured(_) | Refusal::Misconfigured => (
                "Sign-in is set up wrongly",
                "This server and its identity provider do not agree. Its log says why.".to_owned(),
                tell,
            ),
            Refusal::ProviderUnavailable(_) | Refusal::StoreUnavailable | Refusal::OverShare(_) => {
                (
                    "Sign-in is unavailable right now",
                    "This server is busy, or cannot reach a service that it needs.".to_owned(),
                    "Wait a moment, then connect again from your application.",
                )
            }
            Refusal::NotFound => (
                "The sign-in could not go on",
                "This server no longer has the address that it was for.".to_owned(),
                tell,
            ),
            refusal => ("The sign-in could not go on", refusal.to_string(), AGAIN),
        };
        Self::new(
            if status == StatusCode::UNAUTHORIZED {
                StatusCode::BAD_REQUEST
            } else {
                status
            },
            title,
            happened,
            next,
        )
    }
}

/// Renders `page` with the headers that forbid scripts and framing.
pub(super) fn render(page: &impl Template) -> Response<Body> {
    // No `form-action`: Chrome applies it to the redirect after a form too, which leads to the provider or a client.
    static POLICY: LazyLock<String> = LazyLock::new(|| {
        let style = STANDARD.encode(sha256(STYLE));
        format!(
            "default-src 'none'; style-src 'sha256-{style}'; base-uri 'none'; frame-ancestors 'none'"
        )
    });
    let mut response = Response::new(page.render().unwrap_or_default().into());
    response.headers_mut().extend(
        [
            (header::CONTENT_TYPE, "text/html; charset=utf-8"),
            (header::CONTENT_SECURITY_POLICY, POLICY.as_str()),
            (header::X_FRAME_OPTIONS, "DENY"),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // With `no-referrer`, a browser would send our own forms with `Origin: null`.
            (header::REFERRER_POLICY, "same-origin"),
        ]
        .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    response
}

pub(super) fn redirect(url: &str) -> Response<Body> {
    let mut response = with_status(StatusCode::SEE_OTHER, Response::default());
    if let Ok(url) = HeaderValue::try_from(url) {
        response.headers_mut().insert(header::LOCATION, url);
    }
    response
}
