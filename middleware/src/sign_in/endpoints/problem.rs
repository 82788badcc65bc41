//! Renders the error pages of sign-in. Each says what happened, and offers the ways on that can
//! work.

use askama::Template;
use http::header::{ALLOW, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use super::Endpoints;
use super::authorize::Pending;
use super::visitor::{Visitor, account_name};
use crate::base::body::Body;
use crate::mcp::refusal::Refusal;
use crate::pages::frame::{Frame, render};
use crate::pages::text::readable;

const TELL_OPERATOR: &str = "If this comes back, show this page to whoever runs this server.";
const LONGEST_QUOTE: usize = 300;

/// The reason why a page or a form cannot go on.
pub(super) struct Problem {
    status: StatusCode,
    title: &'static str,
    happened: String,
    next: &'static str,
    remedy: Remedy,
    /// The client's request, if the problem is about one. The client is still waiting for an
    /// answer.
    pending: Option<Box<Pending>>,
    /// Whether loading the page's address again repeats the step that failed.
    pub is_reloadable: bool,
}

/// The main way on from a problem.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Remedy {
    /// The same steps may work now.
    StartAgain,
    /// The same steps may work after a wait.
    TryAgain,
    AnotherAccount,
    SignIn,
    /// Nothing at this gateway helps.
    None,
}

#[derive(Template)]
#[template(path = "problem.html")]
struct ProblemPage<'a> {
    frame: Frame,
    title: &'a str,
    happened: &'a str,
    next: &'a str,
    /// The label and the address of the main link.
    again: Option<(&'static str, String)>,
    /// The CSRF token of the form that switches the account.
    switch_key: Option<String>,
    resume: Option<String>,
    /// The client's redirect URI, with the OAuth error.
    back: Option<String>,
}

impl Problem {
    pub fn expired() -> Self {
        Self::new(
            "This sign-in has expired",
            "It waited for more than 15 minutes.",
            "Nothing was connected. Start again, or connect again from your application.",
            Remedy::StartAgain,
        )
    }

    /// For a form, link or `state` that the gateway cannot decrypt.
    pub fn unreadable() -> Self {
        Self::new(
            "This sign-in cannot be read",
            "Its link is incomplete, belongs to another server, or is from before an update of this one.",
            "Go back to your application and connect again.",
            Remedy::None,
        )
    }

    /// For a visit to the provider that this browser began, and that is over without a result.
    pub fn interrupted() -> Self {
        Self::new(
            "This login is over",
            "A login works only once. This one has been used, or newer ones in this browser have replaced it.",
            "Start again, or connect again from your application.",
            Remedy::StartAgain,
        )
    }

    pub fn answered(pending: &Pending) -> Self {
        let client = &pending.asked.client.name;
        let problem = Self::new(
            "You have already allowed this request",
            format!("{client} was sent your answer, and nothing more was granted now."),
            "You can close this tab. If the application is not connected, connect again from there.",
            Remedy::None,
        );
        problem.with_status(StatusCode::CONFLICT)
    }

    pub fn no_cookie() -> Self {
        Self::new(
            "This browser did not send its cookie",
            "The form was opened in another browser or before this one restarted, or this site's cookies are blocked.",
            "Nothing was connected or changed. Allow cookies for this site, and start again.",
            Remedy::StartAgain,
        )
    }

    pub fn other_browser() -> Self {
        Self::new(
            "This sign-in cannot go on here",
            "It was begun in another browser, or this one has lost its cookies since.",
            "Connect again from your application, and finish in the browser that it opens. If someone sent you this link, close it.",
            Remedy::None,
        )
    }

    /// For a form or a third party's answer that is not of this browser's session.
    pub fn connection_elsewhere() -> Self {
        Self::new(
            "No account was connected now",
            "This step was begun under another sign-in or in another browser, has been finished already, or waited for more than 15 minutes.",
            "Your account page shows what is connected, and lets you start again. If someone sent you this link, close it.",
            Remedy::None,
        )
    }

    pub fn other_site() -> Self {
        Self::new(
            "This form came from another site",
            "This server takes forms only from its own pages, at its public address.",
            "Nothing was connected or changed.",
            Remedy::None,
        )
    }

    pub fn session_ended() -> Self {
        Self::new(
            "Nothing was disconnected",
            "You were no longer signed in when you pressed the button.",
            "Sign in, and disconnect the application again.",
            Remedy::SignIn,
        )
    }

    pub fn provider_said(error: &str, description: &str) -> Self {
        let happened = match readable(&format!("{error} {description}"), LONGEST_QUOTE) {
            Some(_) if error == "access_denied" && description.is_empty() => {
                "The login was cancelled or refused there.".to_owned()
            }
            Some(words) => format!("It said: {}", words.replacen(' ', ". ", 1)),
            None => "It gave no reason.".to_owned(),
        };
        Self::new(
            "Your identity provider did not sign you in",
            happened,
            TELL_OPERATOR,
            Remedy::StartAgain,
        )
    }

    pub fn not_admitted(account: &str, refusal: Refusal) -> Self {
        let why = match refusal {
            Refusal::NotAdmitted | Refusal::UserBlocked | Refusal::InsufficientScope(_) => {
                "That account may not use this server.".to_owned()
            }
            refusal if refusal.status().is_server_error() => return refusal.into(),
            refusal => refusal.to_string(),
        };
        let problem = Self::new(
            "You are not admitted",
            format!("You signed in as {}. {why}", account_name(account)),
            "Ask whoever runs this server for access, or use another account.",
            Remedy::AnotherAccount,
        );
        problem.with_status(StatusCode::FORBIDDEN)
    }

    /// Names the client's request that the problem is about, so that the page can start it again
    /// and can lead back to the client.
    pub fn about<'a>(mut self, pending: impl Into<Option<&'a Pending>>) -> Self {
        self.pending = pending.into().cloned().map(Box::new);
        self
    }

    fn new(
        title: &'static str,
        happened: impl Into<String>,
        next: &'static str,
        remedy: Remedy,
    ) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            title,
            happened: happened.into(),
            next,
            remedy,
            pending: None,
            is_reloadable: false,
        }
    }

    fn with_status(mut self, status: StatusCode) -> Self {
        self.status = status;
        self
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        // A 401 needs a challenge, which a page does not have.
        let status = match refusal.status() {
            StatusCode::UNAUTHORIZED => StatusCode::BAD_REQUEST,
            status => status,
        };
        let problem = match refusal {
            Refusal::BadRequest(cause) => Self::new(
                "This application cannot sign in here",
                format!("The request was refused, because {cause}."),
                "Remove this server from the application and add it again. If this comes back, show this page to whoever runs this server.",
                Remedy::None,
            ),
            Refusal::InvalidToken(cause) => Self::new(
                "The sign-in could not be confirmed",
                format!("Your identity provider's answer was refused: {cause}."),
                TELL_OPERATOR,
                Remedy::StartAgain,
            ),
            Refusal::ProviderMisconfigured(_) | Refusal::Misconfigured => Self::new(
                "Sign-in is set up wrongly",
                "This server and its identity provider do not agree. Its log says why.",
                "Show this page to whoever runs this server.",
                Remedy::TryAgain,
            ),
            Refusal::ProviderUnavailable(_) => {
                unavailable("Your identity provider does not answer.")
            }
            Refusal::StoreUnavailable => unavailable("This server cannot reach its own records."),
            Refusal::OverShare(_) | Refusal::Overloaded => {
                unavailable("This server has too many sign-in requests.")
            }
            Refusal::NotFound => Self::new(
                "The sign-in could not go on",
                "This server no longer has the address that it was for.",
                "Your account page lists the addresses that you may use.",
                Remedy::None,
            ),
            refusal => Self::new(
                "The sign-in could not go on",
                refusal.to_string(),
                TELL_OPERATOR,
                Remedy::StartAgain,
            ),
        };
        problem.with_status(status)
    }
}

impl Endpoints {
    /// Renders `problem`. `visitor` is `None` if the request could not be read.
    pub(super) fn show_problem(
        &self,
        problem: Problem,
        visitor: Option<&mut Visitor<'_>>,
    ) -> Response<Body> {
        let pending = problem.pending.as_deref();
        let resumable = pending.filter(|pending| pending.is_resumable());
        let resume = resumable.map(|pending| self.seal("resume", pending));
        let mut frame = Frame::new(&self.server.url);
        let mut switch_key = None;
        if let Some(visitor) = visitor {
            frame = visitor.frame(resume.clone());
            if problem.remedy == Remedy::AnotherAccount {
                switch_key = Some(visitor.form_key());
            }
        }
        frame.follows_click = true;

        let account = format!("{}/oauth/account", frame.base);
        let again = match (problem.remedy, resumable) {
            (Remedy::StartAgain, Some(pending)) => Some(("Start again", self.resume_url(pending))),
            (Remedy::TryAgain, Some(pending)) => Some(("Try again", self.resume_url(pending))),
            // An empty address loads this page again, with its query.
            (Remedy::TryAgain, None) if problem.is_reloadable => Some(("Try again", String::new())),
            (Remedy::SignIn, _) => Some(("Sign in", account)),
            _ => None,
        };
        let mut next = problem.next;
        if problem.remedy == Remedy::StartAgain && pending.is_some() && again.is_none() {
            next = "Connect again from your application.";
        }
        let error = if problem.status.is_server_error() {
            "temporarily_unavailable"
        } else {
            "access_denied"
        };
        let back = pending.and_then(|it| self.address_of(&it.asked, &[("error", error)]).ok());
        let page = ProblemPage {
            frame,
            title: problem.title,
            happened: &problem.happened,
            next,
            again,
            switch_key,
            resume,
            back,
        };
        let mut response = render(problem.status, &page);
        let headers = response.headers_mut();
        if problem.status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(RETRY_AFTER, 2.into());
        } else if problem.status == StatusCode::METHOD_NOT_ALLOWED {
            headers.insert(ALLOW, HeaderValue::from_static("GET"));
        }
        response
    }
}

fn unavailable(happened: &'static str) -> Problem {
    Problem::new(
        "Sign-in is unavailable right now",
        happened,
        "Wait a moment, then try again.",
        Remedy::TryAgain,
    )
}
