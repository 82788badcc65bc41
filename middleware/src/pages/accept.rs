//! Tells a person's browser from an MCP client, by the `Accept` header.

use http::header::ACCEPT;
use http::{Method, Request};

/// Returns whether `request` is a GET that ranks HTML above both JSON and event streams, as a
/// browser's navigation does. `Accept: */*` does not.
pub fn prefers_html<B>(request: &Request<B>) -> bool {
    if request.method() != Method::GET {
        return false;
    }
    let mut html: f32 = 0.0;
    let mut mcp: f32 = 0.0;
    for line in request.headers().get_all(ACCEPT) {
        for range in line.to_str().unwrap_or_default().split(',') {
            let (kind, parameters) = range.split_once(';').unwrap_or((range, ""));
            let is = |name: &str| kind.trim().eq_ignore_ascii_case(name);
            if is("text/html") {
                html = html.max(weight(parameters));
            } else if is("application/json") || is("text/event-stream") {
                mcp = mcp.max(weight(parameters));
            }
        }
    }
    html > mcp
}

/// Returns the `q` among a media range's parameters. A malformed one counts as 0.
fn weight(parameters: &str) -> f32 {
    for parameter in parameters.split(';') {
        if let Some((name, value)) = parameter.split_once('=')
            && name.trim().eq_ignore_ascii_case("q")
        {
            return value.trim().parse().unwrap_or(0.0);
        }
    }
    1.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_that_ranks_html_first_prefers_it() {
        for (accept, expected) in [
            ("text/html,application/xml;q=0.9,*/*;q=0.8", true),
            ("TEXT/HTML ; charset=utf-8", true),
            ("application/json;q=0.5, text/html", true),
            ("*/*", false),
            ("", false),
            ("text/event-stream", false),
            ("text/html, text/event-stream", false),
            ("text/html;q=0.5, application/json", false),
            ("text/html;q=0", false),
            ("text/html;q=NaN", false),
            ("text/html;q=high", false),
        ] {
            let get = Request::get("/").header(ACCEPT, accept).body(()).unwrap();
            assert_eq!(prefers_html(&get), expected, "{accept}");
            let post = Request::post("/").header(ACCEPT, accept).body(()).unwrap();
            assert!(!prefers_html(&post));
        }
    }
}
