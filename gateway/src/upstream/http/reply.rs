//! Decides what of an upstream's reply reaches the client, and which replies become refusals.

use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderName};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use memchr::memmem;
use seatgate::upstream_token::UpstreamToken;
use seatgate::util::{is_event_stream, is_sign_in_cookie, says_session_is_lost};
use seatgate::{Body, Refusal};

use super::headers::{list_items, remove_hop_headers};
use super::redact::conceal_address;
use super::{Sent, Target};

/// The largest error page that is passed on. Each is held whole, outside `limits.buffered`, and
/// searched on a worker.
const LARGEST_ERROR: usize = 64 << 10;

/// Prepares a 2xx reply for the client. Its headers are filtered, and its body is not searched.
pub(super) fn success(
    mut response: Response<Body>,
    target: &Target,
    token: Option<&UpstreamToken>,
) -> Response<Body> {
    let headers = response.headers_mut();
    filter_headers(headers, target, |name, value| {
        let holds_token = token.is_some_and(|token| contains(value, token.expose()));
        // An operator's header can repeat a protocol version or a media type, which the client
        // needs.
        holds_token || (!belongs_to_the_protocol(name) && target.secrets.occur_in(value))
    });
    if is_event_stream(headers) {
        headers.insert(
            const { HeaderName::from_static("x-accel-buffering") },
            HeaderValue::from_static("no"),
        );
    }
    response
}

/// Prepares a reply with any other status for the client, without the upstream's address and
/// secrets.
///
/// # Errors
///
/// Returns a refusal for a reply that the client could not act on, or would misread: a redirect, a
/// 401 or 407, a lost session, a head that was too large, and a page that breaks off.
pub(super) async fn error(
    response: Response<Body>,
    target: &Target,
    sent: &Sent,
) -> Result<Response<Body>, Refusal> {
    let (mut head, body) = response.into_parts();
    let upstream = target.name();
    if head.status == StatusCode::UNAUTHORIZED {
        return Err(unauthorized(body, upstream, sent).await);
    }
    check_status(head.status, upstream)?;

    let page = read_page(&head.headers, body).await?;
    if page.is_empty() {
        head.headers.remove(header::CONTENT_ENCODING);
        head.headers.remove(header::CONTENT_TYPE);
    }
    if head.status == StatusCode::BAD_REQUEST {
        // Clients start a new session only on a 404.
        if sent.in_session && says_session_is_lost(&page) {
            return Err(Refusal::UnknownSession);
        }
        // nginx says this with a 400, and not with a 431.
        if contains(&page, "Request Header Or Cookie Too Large") {
            return Err(headers_too_large(upstream));
        }
    }

    let mut secrets = target.secrets.clone();
    if let Some(token) = &sent.token {
        secrets.add_secret(token.expose().as_bytes());
    }
    if let Some(assertion) = &sent.assertion {
        secrets.add_secret(assertion.as_bytes());
    }
    filter_headers(&mut head.headers, target, |_, value| {
        secrets.occur_in(value)
    });
    let mut page = conceal_address(&secrets.redact(&page), upstream);
    if let Some(host) = target.uri.host() {
        page = conceal_address(&page, host);
    }
    Ok(Response::from_parts(head, Bytes::from(page).into()))
}

/// Reads an error page. It returns no bytes for one that cannot be searched for secrets: one that
/// is too large, or compressed though the upstream was asked not to.
async fn read_page(headers: &HeaderMap, body: Body) -> Result<Bytes, Refusal> {
    if is_compressed(headers) {
        return Ok(Bytes::new());
    }
    match Limited::new(body, LARGEST_ERROR).collect().await {
        Ok(page) => Ok(page.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Ok(Bytes::new()),
        Err(_) => Err(Refusal::UpstreamInvalid),
    }
}

/// Returns the refusal for an upstream's 401, which no client can fix. Some servers say so of a
/// session they have lost.
async fn unauthorized(body: Body, upstream: &str, sent: &Sent) -> Refusal {
    let page = tokio::time::timeout(Duration::from_secs(1), Limited::new(body, 1024).collect());
    if sent.in_session
        && let Ok(Ok(page)) = page.await
        && says_session_is_lost(&page.to_bytes())
    {
        return Refusal::UnknownSession;
    }
    let fix = match sent.token {
        Some(_) => "if it refuses every caller's token, check [route.upstream_token]",
        None => {
            "turn its own authentication off, have it trust the gateway's headers, or set upstream_bearer_file"
        }
    };
    tracing::warn!(upstream, fix, "the upstream answered 401");
    Refusal::UpstreamRefused
}

/// Refuses the statuses that are never passed on, whatever their page says.
fn check_status(status: StatusCode, upstream: &str) -> Result<(), Refusal> {
    if status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
        let fix = "check upstream_proxy_credentials_file";
        tracing::warn!(upstream, fix, "the proxy answered 407");
        return Err(Refusal::UpstreamRefused);
    }
    if status == StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE {
        return Err(headers_too_large(upstream));
    }
    // Following a redirect would take the client round the gateway.
    if status.is_redirection() || status.is_informational() {
        let fix = "set the route's `upstream` to the exact URL, minding a final slash";
        let status = status.as_u16();
        tracing::warn!(upstream, status, fix, "the upstream redirects");
        return Err(Refusal::UpstreamInvalid);
    }
    Ok(())
}

fn headers_too_large(upstream: &str) -> Refusal {
    let fix = "narrow the route's forward_groups, or raise the server's limit on headers";
    tracing::warn!(
        upstream,
        fix,
        "the upstream finds a request's headers too large"
    );
    Refusal::HeadersTooLarge
}

/// Removes the headers that concern this hop, tell where the upstream is, speak for the gateway or
/// hold a secret.
fn filter_headers(
    headers: &mut HeaderMap,
    target: &Target,
    holds_secret: impl Fn(&HeaderName, &[u8]) -> bool,
) {
    remove_hop_headers(headers);
    let mut unwanted = Vec::new();
    for (name, value) in &*headers {
        let value = value.as_bytes();
        // A short host name can be part of a session id or a media type by chance.
        let holds_address = !belongs_to_the_protocol(name) && contains(value, target.name());
        if holds_address || is_reserved(name, value) || holds_secret(name, value) {
            unwanted.push(name.clone());
        }
    }
    for name in unwanted {
        headers.remove(name);
    }
}

fn belongs_to_the_protocol(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, "content-type" | "cache-control" | "date") || name.starts_with("mcp-")
}

/// Whether only the gateway may send this header: it names a location, a challenge, a CORS rule or
/// a sign-in cookie.
fn is_reserved(name: &HeaderName, value: &[u8]) -> bool {
    match name.as_str() {
        "alt-svc" | "content-location" | "location" | "refresh" | "via" | "www-authenticate"
        | "x-seatgate-reason" => true,
        "set-cookie" => is_sign_in_cookie(value),
        name => name.starts_with("access-control-"),
    }
}

fn is_compressed(headers: &HeaderMap) -> bool {
    list_items(headers, &header::CONTENT_ENCODING)
        .any(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(b"identity"))
}

fn contains(text: &[u8], part: &str) -> bool {
    text.len() >= part.len() && memmem::find(text, part.as_bytes()).is_some()
}
