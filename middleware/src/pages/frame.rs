//! What every page shares: the header, the style, and the response's security headers.

use std::sync::LazyLock;

use askama::Template;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::header::{self, HeaderValue};
use http::{Response, StatusCode};

use crate::base::body::Body;
use crate::base::digest::sha256;
use crate::base::resource::Resource;

/// The style sheet. A browser reads CRLF as LF before it checks the policy's hash, so a checkout
/// with CRLF must not change the text.
pub(crate) static STYLE: LazyLock<String> =
    LazyLock::new(|| include_str!("../../templates/style.css").replace('\r', ""));

/// The values of `page.html`, which every page extends.
pub(crate) struct Frame {
    /// The gateway's public URL, without a final slash.
    pub base: String,
    pub account: Option<AccountMenu>,
    /// What the person's last action did.
    pub notice: Option<String>,
    /// Whether the page's buttons ignore the pointer for a moment. Set it on a page that follows a
    /// click, so that the second half of a double click presses nothing.
    pub follows_click: bool,
}

/// The account that a browser is signed in to, and the form that signs out or switches.
pub(crate) struct AccountMenu {
    pub name: String,
    /// The CSRF token.
    pub key: String,
    /// The encrypted authorization request to go on with afterwards.
    pub resume: Option<String>,
}

impl Frame {
    pub fn new(url: &Resource) -> Self {
        Self {
            base: url.url().to_owned(),
            account: None,
            notice: None,
            follows_click: false,
        }
    }

    /// Returns the public URL without its scheme, which is the gateway's name on its pages.
    pub fn site(&self) -> &str {
        match self.base.split_once("://") {
            Some((_, site)) => site,
            None => &self.base,
        }
    }
}

/// Renders `page` with the headers that forbid scripts, framing and caching.
pub(crate) fn render(status: StatusCode, page: &impl Template) -> Response<Body> {
    // There is no `form-action`, because Chrome also applies it to the redirects after a form,
    // which lead to the provider or to a client.
    static POLICY: LazyLock<String> = LazyLock::new(|| {
        let style = STANDARD.encode(sha256(STYLE.as_str()));
        format!(
            "default-src 'none'; style-src 'sha256-{style}'; img-src data:; base-uri 'none'; \
             frame-ancestors 'none'"
        )
    });
    let mut response = Response::new(page.render().unwrap_or_default().into());
    *response.status_mut() = status;
    for (name, value) in [
        (header::CONTENT_TYPE, "text/html; charset=utf-8"),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, POLICY.as_str()),
        (header::X_FRAME_OPTIONS, "DENY"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // With `no-referrer`, a browser would send our own forms with `Origin: null`.
        (header::REFERRER_POLICY, "same-origin"),
    ] {
        let value = HeaderValue::from_static(value);
        response.headers_mut().insert(name, value);
    }
    response
}

/// Returns a 303 to `url`.
pub(crate) fn redirect(url: &str) -> Response<Body> {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SEE_OTHER;
    if let Ok(url) = HeaderValue::try_from(url) {
        response.headers_mut().insert(header::LOCATION, url);
    }
    response
}
