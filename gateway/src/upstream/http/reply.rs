//! What of an upstream's reply reaches the client.

use std::time::Duration;

use http::header::{self, HeaderName};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use seatgate::upstream_token::UpstreamToken;
use seatgate::util::{is_event_stream, is_sign_in_cookie, says_session_is_lost};
use seatgate::{Body, Refusal};

use super::Target;
use crate::upstream::REDACTED;

const LARGEST_ERROR: usize = 1 << 20;

/// Without the headers that tell where the upstream lives, repeat its token or speak for the gateway.
pub(super) fn without_secrets(
    mut response: Response<Body>,
    target: &Target,
    token: Option<&UpstreamToken>,
) -> Response<Body> {
    let holds = |value: &HeaderValue, text: &str| {
        value.len() >= text.len()
            && memchr::memmem::find(value.as_bytes(), text.as_bytes()).is_some()
    };
    let is_unwanted = |(name, value): &(&HeaderName, &HeaderValue)| {
        // A short host name can be part of a session id or a media type by chance.
        let is_exempt = matches!(name.as_str(), "content-type" | "cache-control" | "date")
            || name.as_str().starts_with("mcp-");
        (!is_exempt && (is_the_gateways(name) || holds(value, target.name())))
            || (*name == header::SET_COOKIE && is_sign_in_cookie(value.as_bytes()))
            || token.is_some_and(|token| holds(value, token.expose()))
    };
    let headers = response.headers_mut();
    for name in headers
        .iter()
        .filter(is_unwanted)
        .map(|(name, _)| name.clone())
        .collect::<Vec<_>>()
    {
        headers.remove(name);
    }
    if is_event_stream(headers) {
        headers.insert(
            const { HeaderName::from_static("x-accel-buffering") },
            HeaderValue::from_static("no"),
        );
    }
    response
}

/// For any status but a success.
pub(super) async fn error(
    response: Response<Body>,
    target: &Target,
    in_session: bool,
    token: Option<&UpstreamToken>,
) -> Result<Response<Body>, Refusal> {
    let (head, body) = without_secrets(response, target, token).into_parts();
    let upstream = target.name();
    let status = head.status;
    if status == StatusCode::UNAUTHORIZED {
        let page = tokio::time::timeout(Duration::from_secs(1), Limited::new(body, 1024).collect());
        if in_session
            && let Ok(Ok(page)) = page.await
            && says_session_is_lost(&page.to_bytes())
        {
            return Err(Refusal::UnknownSession);
        }
        let fix = "turn its own authentication off, have it trust the gateway's headers, or set upstream_bearer_file";
        tracing::warn!(upstream, fix, "the upstream answered 401");
        return Err(Refusal::UpstreamRefused);
    }
    if status == StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE {
        return Err(too_large(upstream));
    }
    // Following a redirect would take the client round the gateway.
    if status.is_redirection() || status.is_informational() {
        let fix = "set the route's `upstream` to the exact URL, minding a final slash";
        tracing::warn!(
            upstream,
            status = status.as_u16(),
            fix,
            "the upstream redirects"
        );
        return Err(Refusal::UpstreamInvalid);
    }

    if is_event_stream(&head.headers) {
        return Ok(Response::from_parts(head, body));
    }
    let bytes = Limited::new(body, LARGEST_ERROR)
        .collect()
        .await
        .map_err(|_| Refusal::UpstreamInvalid)?
        .to_bytes();
    let mut text = String::from_utf8_lossy(&bytes);
    if let Some(token) = token {
        text = text.replace(token.expose(), REDACTED).into();
    }
    match status {
        // Clients start a new session only on a 404.
        StatusCode::BAD_REQUEST if in_session && says_session_is_lost(&bytes) => {
            Err(Refusal::UnknownSession)
        }
        // nginx's way.
        StatusCode::BAD_REQUEST if text.contains("Request Header Or Cookie Too Large") => {
            Err(too_large(upstream))
        }
        _ => {
            let host = target.uri.host().unwrap_or(upstream);
            Ok(Response::from_parts(
                head,
                conceal(&conceal(&text, upstream), host).into(),
            ))
        }
    }
}

fn too_large(upstream: &str) -> Refusal {
    let fix = "narrow the route's forward_groups, or raise the server's limit on headers";
    tracing::warn!(
        upstream,
        fix,
        "the upstream finds a request's headers too large"
    );
    Refusal::HeadersTooLarge
}

/// Headers that point at where the upstream lives, or speak for the gateway.
fn is_the_gateways(name: &HeaderName) -> bool {
    let standard = [
        header::ALT_SVC,
        header::CONTENT_LOCATION,
        header::LOCATION,
        header::REFRESH,
        header::VIA,
        header::WWW_AUTHENTICATE,
    ];
    standard.contains(name)
        || name.as_str().starts_with("access-control-")
        || name == "x-seatgate-reason"
}

/// Error pages quote the host that they were called by. Clients tell protocol eras apart by these bodies,
/// so only the address itself is replaced, where it stands as a whole word.
fn conceal(text: &str, address: &str) -> String {
    // A host such as `mcp` or `server` is also an ordinary word, unless it is introduced as a host.
    let is_ordinary = address.bytes().all(|byte| byte.is_ascii_alphabetic());
    let is_word = |char: char| char.is_ascii_alphanumeric() || matches!(char, '-' | '_');
    let mut concealed = String::new();
    let mut copied = 0;
    for (start, _) in text.match_indices(address) {
        let before = &text[..start];
        let after = &text[start + address.len()..];
        let introduced = ["//", "Host: ", "host: "]
            .iter()
            .any(|lead| before.ends_with(lead));
        let has_port = after
            .strip_prefix(':')
            .is_some_and(|rest| rest.starts_with(|digit: char| digit.is_ascii_digit()));
        if !before.ends_with(is_word)
            && !after.starts_with(is_word)
            && !has_port
            && (introduced || !is_ordinary)
        {
            concealed.extend([&text[copied..start], "upstream"]);
            copied = start + address.len();
        }
    }
    concealed + &text[copied..]
}

#[cfg(test)]
mod tests {
    use super::conceal;

    #[test]
    fn an_address_is_concealed_and_other_words_are_kept() {
        assert_eq!(
            conceal("Invalid Host: mc-server", "mc-server"),
            "Invalid Host: upstream"
        );
        assert_eq!(
            conceal("10.0.0.1, 10.0.0.12, 10.0.0.1:9", "10.0.0.1"),
            "upstream, 10.0.0.12, 10.0.0.1:9"
        );
        assert_eq!(
            conceal("the server at http://server/", "server"),
            "the server at http://upstream/"
        );
    }
}
