//! Whatever a stranger sends to the endpoints of sign-in, they get no token, no markup into a page, and no redirect to
//! an address that is not allowed.
//!
//! An input is four lines: a registration, an authorization request, a form, and a header's value. `ID` stands for the
//! client id that the registration got.

#![no_main]

use std::sync::LazyLock;

use http::{Request, Response};
use http_body_util::BodyExt;
use libfuzzer_sys::fuzz_target;
use seatgate::sign_in::{Grants, SignIn, SignInLayer};
use seatgate::{Gate, OidcVerifier, Source};
use seatgate_fuzz::RUNTIME;
use serde_json::Value;
use url::{Host, Url};

const ALLOWED: [&str; 8] = [
    "anysphere.cursor-mcp",
    "app.example.com",
    "chatgpt.com",
    "claude.ai",
    "claude.com",
    "insiders.vscode.dev",
    "vscode.dev",
    "www.cursor.com",
];

static SITE: LazyLock<(Gate, SignInLayer)> = LazyLock::new(|| {
    let url = "https://mcp.example.com/mcp";
    let oidc = OidcVerifier::builder("http://127.0.0.1:1", [url])
        .build()
        .expect("a verifier");
    let sign_in = SignIn::builder("https://mcp.example.com", &oidc, "gateway")
        .allow_redirects(["https://app.example.com/back"])
        .build(
            Grants::open_read_only("absent").expect("an empty store"),
            &[7; 32],
        )
        .expect("sign-in");
    let gate = Gate::builder(url, Source::new("oidc", oidc).also(sign_in.clone()))
        .build()
        .expect("a gate");
    (gate.clone(), sign_in.endpoints([&gate]).expect("endpoints"))
});

fuzz_target!(|text: &str| {
    let [registration, query, form, header] = text.split('\n').collect::<Vec<_>>()[..] else {
        return;
    };
    let Some(registered) = send("POST", "/oauth/register", registration, "") else {
        return;
    };
    let registered: Value = serde_json::from_str(registered.body()).expect("JSON");
    for uri in registered["redirect_uris"].as_array().into_iter().flatten() {
        check_address(uri.as_str().expect("text"));
    }
    let id = registered["client_id"].as_str().unwrap_or_default();
    let [query, form] = [query, form].map(|text| text.replace("ID", id));

    // A document's URL would be fetched.
    let is_fetched = url::form_urlencoded::parse(query.as_bytes())
        .any(|(name, value)| name == "client_id" && value.starts_with("https"));
    let pages = [
        ("GET", format!("/oauth/authorize?{query}")),
        ("GET", format!("/oauth/callback?{query}")),
        ("POST", "/oauth/authorize".into()),
    ];
    for page in pages
        .iter()
        .filter(|_| !is_fetched)
        .filter_map(|(method, path)| send(method, path, &form, header))
    {
        assert!(!page.body().contains("<x"), "markup passed");
        if let Some(to) = page.headers().get("location") {
            check_address(to.to_str().expect("ASCII"));
        }
    }
    if let Some(reply) = send("POST", "/oauth/token", &form, header) {
        assert!(reply.status().is_client_error() && reply.headers()["cache-control"] == "no-store");
    }
    send("POST", "/oauth/revoke", &form, header);
    if header.starts_with("sg") {
        assert!(RUNTIME.block_on(SITE.0.authenticate(header)).is_err());
    }
});

/// `None` for what is no HTTP request.
fn send(method: &str, path: &str, body: &str, header: &str) -> Option<Response<String>> {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header("cookie", header)
        .header("authorization", header);
    let (head, body) = RUNTIME
        .block_on(
            SITE.1
                .clone()
                .answer(request.body(body.to_owned().into()).ok()?),
        )
        .into_parts();
    let body = RUNTIME.block_on(body.collect()).expect("a body").to_bytes();
    Some(Response::from_parts(
        head,
        String::from_utf8(body.into()).expect("UTF-8"),
    ))
}

fn check_address(text: &str) {
    let url = Url::parse(text).expect("a URL");
    let is_allowed = match url.host().expect("a host") {
        Host::Domain(name) => {
            ALLOWED.contains(&name) || name == "localhost" || name.ends_with(".localhost")
        }
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.to_canonical().is_loopback(),
    };
    assert!(
        is_allowed && matches!(url.scheme(), "http" | "https" | "cursor"),
        "{text}"
    );
}
