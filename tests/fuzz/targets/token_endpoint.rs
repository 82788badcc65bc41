//! The token endpoint gives a token only for a JWT that is of the right kind and for this server,
//! an assertion works once, an `act` claim is never dropped, and an altered token is refused.
//!
//! An input is four lines: a form, a JWT's header, its claims, and text to splice into the issued
//! token. `JWT` in the form stands for that JWT, correctly signed. In the claims, `SOON` stands for
//! a time a minute ahead, and `JTI` for a new id.

#![no_main]

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::UNIX_EPOCH;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::Request;
use http_body_util::BodyExt;
use libfuzzer_sys::fuzz_target;
use seatgate::seat::{Registry, SeatVerifier};
use seatgate::sign_in::{ClientKeys, Grants, SignIn, SignInLayer};
use seatgate::store::RecordStore;
use seatgate::{Actor, Agents, Gate, OidcVerifier, Source, Sources};
use seatgate_fuzz::RUNTIME;
use serde_json::{Value, json};

const PUBLIC: &str = "https://mcp.example.com";
const RESOURCE: &str = "https://mcp.example.com/mcp";
const ERRORS: [&str; 8] = [
    "invalid_client",
    "invalid_grant",
    "invalid_request",
    "invalid_scope",
    "invalid_target",
    "temporarily_unavailable",
    "unauthorized_client",
    "unsupported_grant_type",
];

/// One key signs for the provider and for the client `reports`, so only a JWT's content tells them apart.
struct Site {
    key: Ed25519KeyPair,
    gate: Gate,
    endpoints: SignInLayer,
    _folder: tempfile::TempDir,
}

static SITE: LazyLock<Site> = LazyLock::new(|| RUNTIME.block_on(site()));
static IDS: AtomicU64 = AtomicU64::new(0);

async fn site() -> Site {
    let folder = tempfile::tempdir().expect("a folder");
    let path = |name: &str| folder.path().join(name);
    let key = Ed25519KeyPair::from_seed_unchecked(&[7; 32]).expect("a key");
    let x = URL_SAFE_NO_PAD.encode(key.public_key().as_ref());
    let jwks = json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "x": x}]}).to_string();
    let oidc = OidcVerifier::builder("https://auth.example.com", [RESOURCE])
        .jwks(jwks.clone())
        .build()
        .expect("a verifier");
    let keys = ClientKeys::jwks(&jwks).expect("keys");
    let sign_in = SignIn::builder(PUBLIC, &oidc, "gateway")
        .client("editor", "Editor", &[], Some("hush"))
        .client_with_keys("reports", "Reports", &[], keys)
        .build(Grants::open(path("grants")).expect("a store"), &[7; 32])
        .expect("sign-in");
    sign_in
        .accept_identity_assertions("oidc", &oidc)
        .expect("an issuer with keys");

    let registry = Registry::file(path("registry"), "local").expect("a registry");
    registry.mint(["reports"]).await.expect("a seat");
    let seats = SeatVerifier::new(&registry).expect("seats");
    let records = RecordStore::open(path("records")).expect("a store");
    let sources = Sources::new([
        Source::new("oidc", oidc).also(sign_in.clone()),
        Source::new("seats", seats).user_prefix("seat:"),
    ]);
    let sources = sources.agents(Agents::new(&[7; 32], &records).expect("agents"));
    let gate = Gate::builder(RESOURCE, sources).build().expect("a gate");
    Site {
        key,
        endpoints: sign_in.endpoints([&gate]).expect("endpoints"),
        gate,
        _folder: folder,
    }
}

fuzz_target!(|text: &str| {
    let [form, header, claims, splice] = text.split('\n').collect::<Vec<_>>()[..] else {
        return;
    };
    let soon = UNIX_EPOCH.elapsed().expect("a time").as_secs() + 60;
    let claims = claims
        .replace("SOON", &soon.to_string())
        .replace("JTI", &IDS.fetch_add(1, Ordering::Relaxed).to_string());
    let parts = [header, claims.as_str()].map(|part| URL_SAFE_NO_PAD.encode(part));
    let signed = parts.join(".");
    let signature = URL_SAFE_NO_PAD.encode(SITE.key.sign(signed.as_bytes()).as_ref());
    let jwt = format!("{signed}.{signature}");
    let header: Value = serde_json::from_str(header).unwrap_or_default();
    let claims: Value = serde_json::from_str(&claims).unwrap_or_default();

    // The document of a client whose id is a URL would be fetched.
    let is_url = claims["sub"]
        .as_str()
        .is_some_and(|it| it.starts_with("https"));
    if is_url || parameter(form, "client_assertion").contains('.') {
        return;
    }
    check_actor(&jwt, &claims);
    let form = form.replace("JWT", &jwt);
    if let Some(token) = post(&form) {
        check_grant(&form, &header, &claims);
        check_altered(&token, splice);
    }
});

/// Returns the token that the endpoint gives for `form`, if it gives one.
fn post(form: &str) -> Option<String> {
    let request = Request::post("/oauth/token").body(form.to_owned().into());
    let answer = SITE.endpoints.clone().answer(request.expect("a request"));
    let (head, body) = RUNTIME.block_on(answer).into_parts();
    let body = RUNTIME.block_on(body.collect()).expect("a body").to_bytes();
    let reply: Value = serde_json::from_slice(&body).expect("JSON");
    assert_eq!(head.headers["cache-control"], "no-store");
    assert!(reply["refresh_token"].is_null());
    if !head.status.is_success() {
        assert!(ERRORS.iter().any(|code| reply["error"] == *code), "{reply}");
        return None;
    }
    Some(reply["access_token"].as_str().expect("a token").to_owned())
}

/// Returns the first value of `name` in `form` that is not empty.
fn parameter(form: &str, name: &str) -> String {
    let mut pairs = url::form_urlencoded::parse(form.as_bytes());
    let found = pairs.find(|(key, value)| key == name && !value.is_empty());
    found.map(|(_, value)| value.into()).unwrap_or_default()
}

/// Checks that a `form` which got a token had a JWT that was fit for its grant type.
fn check_grant(form: &str, header: &Value, claims: &Value) {
    let kind = header["typ"].as_str().unwrap_or_default().to_lowercase();
    let is_id_jag = kind.ends_with("oauth-id-jag+jwt");
    let audience = claims["aud"].to_string();
    assert!(audience.to_lowercase().contains(PUBLIC), "{audience}");
    match parameter(form, "grant_type").rsplit(':').next() {
        Some("token-exchange") => {
            assert!(!is_id_jag && claims["iss"] != "reports");
            return;
        }
        Some("client_credentials") => {
            assert!(!is_id_jag && claims["iss"] == "reports" && claims["sub"] == "reports");
        }
        Some("jwt-bearer") => {
            assert!(is_id_jag && claims["client_id"] == "editor" && claims["act"].is_null());
            assert_eq!(parameter(form, "client_secret"), "hush");
        }
        other => panic!("{other:?} got a token"),
    }
    assert!(!audience.contains(RESOURCE), "{audience}");
    assert!(post(form).is_none(), "an assertion worked twice");
}

/// Checks that an accepted access token has one agent for each level of its `act` claim.
fn check_actor(jwt: &str, claims: &Value) {
    let Ok(caller) = RUNTIME.block_on(SITE.gate.authenticate(jwt)) else {
        return;
    };
    let levels = std::iter::successors(Some(&claims["act"]), |act| Some(&act["act"]));
    let depth = levels.take_while(|act| !act.is_null()).count();
    let names = caller.actor().map(Actor::name);
    assert_eq!(names.map_or(0, |chain| chain.split('/').count()), depth);
}

/// Checks that `token` is refused once `splice` has replaced some of it.
fn check_altered(token: &str, splice: &str) {
    if !splice.bytes().all(|byte| byte.is_ascii_graphic()) {
        return;
    }
    let start = splice.bytes().map(usize::from).sum::<usize>() % token.len();
    let rest = token.get(start + splice.len()..).unwrap_or_default();
    let altered = [&token[..start], splice, rest].concat();
    if altered != token {
        assert!(RUNTIME.block_on(SITE.gate.authenticate(&altered)).is_err());
    }
}
