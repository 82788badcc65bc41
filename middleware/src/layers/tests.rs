//! The layers mounted one by one.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use serde_json::{Value, json};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};

use super::authenticate::watch::test_support::{FakeVerifier, person, reason, request};
use crate::base::clock;
use crate::graph::{BindLayer, Graph};
use crate::identity::test_support::{Backend, backend, identity, post, tool_call, user, verdict};
use crate::*;

const URL: &str = "http://localhost/mcp";

/// Every layer, in the order of docs/library.md.
const LAYERS: [&str; 15] = [
    "audit",
    "origin",
    "metadata",
    "credential",
    "audience",
    "bind",
    "inspect",
    "tenancy",
    "guard",
    "session",
    "lease",
    "policy",
    "rate",
    "stamp",
    "assertion",
];

fn verifier() -> FakeVerifier {
    FakeVerifier::always(Verdict::Valid(person("alice").into_static()))
}

fn assertion() -> AssertionLayer {
    let keys = AssertionKeys::new(&[7; 32]).unwrap();
    AssertionLayer::new(keys, "https://gate", "http://backend").unwrap()
}

fn session() -> SessionLayer {
    SessionLayer::new("/mcp", SessionKey::random().unwrap())
}

fn allow_all() -> PolicyLayer {
    PolicyLayer::new(Rules::new([Rule::allow()]))
}

fn rate_limit() -> RateLimitLayer {
    let limit = RateLimit::new(10, Duration::from_secs(1)).unwrap();
    RateLimitLayer::new("/mcp", [limit])
}

/// Builds stacks from the names in [`LAYERS`], and `gate`.
struct Stacks {
    graph: Graph,
    log: AuditLog,
    _folder: tempfile::TempDir,
}

impl Stacks {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            graph: Graph::open(folder.path().join("graph.sqlite")).unwrap(),
            log: AuditLog::new(std::io::sink()).unwrap(),
            _folder: folder,
        }
    }

    fn mount(&self, name: &str, inner: Backend) -> Backend {
        let service = match name {
            "audit" => AuditLayer::new("/mcp", self.log.clone()).layer(inner),
            "origin" => OriginLayer::new(URL).unwrap().layer(inner),
            "metadata" => MetadataLayer::new(URL, &[], &[]).unwrap().layer(inner),
            "credential" => AuthenticateLayer::new(verifier()).unwrap().layer(inner),
            "audience" => AudienceLayer::new([URL]).unwrap().layer(inner),
            "bind" => BindLayer::new(&self.graph).layer(inner),
            "inspect" => InspectLayer::default().layer(inner),
            "tenancy" => {
                let layer = TenancyLayer::new(Profile::MemoryCore).trust_tools(["work"]);
                layer.unwrap().layer(inner)
            }
            "guard" => AntiSpoofLayer::default().layer(inner),
            "session" => session().layer(inner),
            "lease" => SingleSessionLayer::new("/mcp").layer(inner),
            "policy" => allow_all().layer(inner),
            "rate" => rate_limit().layer(inner),
            "stamp" => StampLayer::default().layer(inner),
            "assertion" => assertion().layer(inner),
            "gate" => verifier().gate().build().unwrap().layer(inner),
            _ => panic!("no layer is called {name}"),
        };
        Backend::new(service)
    }

    /// Returns whether a tool call gets through `order`, outermost first. If not, it must have got
    /// a 500 without reaching the service.
    async fn serves(&self, order: &[&str]) -> bool {
        let calls = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&calls);
        let mut stack = backend(move || {
            counter.fetch_add(1, Ordering::Relaxed);
            Response::default()
        });
        for name in order.iter().rev() {
            stack = self.mount(name, stack);
        }
        let response = stack.oneshot(request("t", "tools/call")).await.unwrap();
        let calls = calls.load(Ordering::Relaxed);
        match (response.status().as_u16(), reason(&response), calls) {
            (200, "", 1) => true,
            (500, "misconfigured", 0) => false,
            other => panic!("{order:?}: {other:?}"),
        }
    }
}

/// The last column of the table of single layers in docs/library.md.
fn must_be_inside(layer: &str) -> &'static [&'static str] {
    match layer {
        "audit" | "origin" | "metadata" => &["credential"],
        "credential" => &LAYERS[4..],
        "bind" => &["policy", "stamp", "assertion"],
        "tenancy" => &["guard", "session", "policy", "rate"],
        "session" => &["lease", "policy"],
        "stamp" => &["assertion"],
        _ => &[],
    }
}

#[tokio::test]
async fn every_wrong_order_of_two_layers_is_a_500_and_every_other_order_works() {
    let stacks = Stacks::new();
    assert!(stacks.serves(&LAYERS).await);
    for outer in LAYERS {
        for inner in LAYERS {
            if outer == inner {
                continue;
            }
            // Add what the two need, so that only their own order can be at fault.
            let mut order = vec![outer, inner];
            if !order.contains(&"session")
                && let Some(lease) = order.iter().position(|name| *name == "lease")
            {
                order.insert(lease, "session");
            }
            if !order.contains(&"credential")
                && let Some(first) = order.iter().position(|name| LAYERS[4..].contains(name))
            {
                order.insert(first, "credential");
            }
            let is_right = order.iter().enumerate().all(|(index, layer)| {
                let outside = &order[..index];
                !outside.iter().any(|it| must_be_inside(layer).contains(it))
            });
            assert_eq!(stacks.serves(&order).await, is_right, "{order:?}");
        }
    }
}

#[tokio::test]
async fn a_layer_without_the_layers_that_it_needs_is_a_500() {
    let stacks = Stacks::new();
    for (index, layer) in LAYERS.into_iter().enumerate() {
        assert_eq!(stacks.serves(&[layer]).await, index < 4, "{layer}");
    }
    assert!(!stacks.serves(&["credential", "inspect", "lease"]).await);
}

#[tokio::test]
async fn a_gate_counts_as_the_layers_that_it_holds() {
    let stacks = Stacks::new();
    let cases: [(&[&str], bool); 8] = [
        (&["audit", "origin", "metadata", "gate"], true),
        (&["credential", "gate"], true),
        (&["gate", "lease", "policy", "rate", "assertion"], true),
        (&["credential", "policy", "gate"], false),
        (&["credential", "assertion", "gate"], false),
        (&["gate", "audit"], false),
        (&["gate", "bind"], false),
        (&["gate", "tenancy"], false),
    ];
    for (order, is_right) in cases {
        assert_eq!(stacks.serves(order).await, is_right, "{order:?}");
    }
}

/// Returns a service that answers with the headers that it got.
fn reflect() -> Backend {
    Backend::new(service_fn(async |request: Request<Body>| {
        let mut response = Response::<Body>::default();
        *response.headers_mut() = request.into_parts().0.headers;
        Ok(response)
    }))
}

async fn headers_behind(service: Guarded<Backend>, request: Request<Body>) -> HeaderMap {
    let response = service.oneshot(request).await.unwrap();
    assert_eq!(reason(&response), "");
    response.into_parts().0.headers
}

#[tokio::test]
async fn each_layer_that_reads_the_body_does_so_within_its_own_limits() {
    let limits = || Limits::default().body(20).unwrap();
    let caller = user("alice");
    let call = || tool_call("work", "{}");
    let tenancy = TenancyLayer::new(Profile::MemoryCore);
    let verdicts = [
        verdict(&InspectLayer::new(limits()), &caller, call()).await,
        verdict(&tenancy.limits(limits()), &caller, call()).await,
        verdict(&AntiSpoofLayer::default().limits(limits()), &caller, call()).await,
        verdict(&session().limits(limits()), &caller, call()).await,
        verdict(&allow_all().limits(limits()), &caller, call()).await,
        verdict(&rate_limit().limits(limits()), &caller, call()).await,
    ];
    assert_eq!(verdicts, ["too-large"; 6]);
}

#[tokio::test(start_paused = true)]
async fn a_credential_layer_counts_and_ends_streams_by_its_own_settings() {
    let expiry = clock::now() + Duration::from_millis(10_500);
    let verifier = FakeVerifier::always(Verdict::Valid(person("alice").with_expiry(expiry)));
    let presence = Presence::default();
    let layer = AuthenticateLayer::new(verifier)
        .unwrap()
        .limits(Limits::default().requests_per_caller(1))
        .keep_alive(Duration::from_secs(7))
        .expiry_grace(Duration::from_secs(20))
        .unwrap()
        .presence(presence.clone(), URL)
        .profile(Profile::MemoryCore);
    assert!(layer.clone().expiry_grace(Duration::MAX).is_err());
    let service = layer.layer(backend(|| {
        let silence = futures_util::stream::pending::<Result<http_body::Frame<_>, Infallible>>();
        let response = Response::builder().header("content-type", "text/event-stream");
        response.body(Body::new(StreamBody::new(silence))).unwrap()
    }));

    let start = Instant::now();
    let first = service.clone().oneshot(request("t", "tools/call")).await;
    let second = service.oneshot(request("t", "tools/call")).await;
    assert_eq!(reason(&second.unwrap()), "overloaded");
    assert_eq!(presence.callers().len(), 1);
    let stream = first.unwrap().into_body().collect().await.unwrap();
    assert_eq!(stream.to_bytes(), ": keep-alive\n\n".repeat(4));
    assert_eq!(start.elapsed().as_secs(), 30);
}

#[tokio::test]
async fn a_credential_layer_reads_tokens_scopes_and_addresses_by_its_own_settings() {
    let principal = person("alice")
        .with_audiences(vec![URL.into()])
        .with_scopes(vec!["admin".into()]);
    let layer = AuthenticateLayer::new(FakeVerifier::always(Verdict::Valid(principal)))
        .unwrap()
        .trusted_proxies(TrustedProxies::new(["10.0.0.1"]).unwrap())
        .token_headers(["X-Api-Key"])
        .unwrap()
        .scope_implies("admin", ["read"])
        .unwrap();
    assert!(layer.clone().token_headers(["Cookie"]).is_err());
    assert!(layer.clone().scope_implies("a b", ["c"]).is_err());

    let needs_read = AudienceLayer::new([URL]).unwrap().required_scopes(["read"]);
    let service = layer.layer(Backend::new(needs_read.unwrap().layer(reflect())));
    let with_key = Request::get(URL).header("x-api-key", "t");
    let headers = headers_behind(service.clone(), with_key.body(Body::default()).unwrap()).await;
    assert!(headers.is_empty(), "{headers:?}");

    let mut senders = Vec::new();
    for client in ["192.0.2.1", "192.0.2.2"] {
        let request = Request::get(URL)
            .header("x-forwarded-for", client)
            .extension(PeerAddress([10, 0, 0, 1].into()));
        let response = service
            .clone()
            .oneshot(request.body(Body::default()).unwrap());
        senders.push(util::refused_sender(&response.await.unwrap()).unwrap());
    }
    assert_ne!(senders[0], senders[1]);
}

#[tokio::test]
async fn a_stamp_and_an_assertion_forward_what_their_own_settings_say() {
    let caller = identity(person("alice").with_groups(vec!["mcp-a".into(), "hr".into()]));
    let call = || post(&caller, tool_call("work", "{}"));

    let stamp = StampLayer::default().forward_groups(["mcp-*"]);
    let stamp = stamp.public_url("https://mcp.example.com/mcp").unwrap();
    let headers = headers_behind(stamp.layer(reflect()), call()).await;
    assert_eq!(headers["x-auth-groups"], "mcp-a");
    assert_eq!(headers["x-forwarded-host"], "mcp.example.com");

    let all = assertion();
    let some = all.clone().forward_groups(["mcp-*"]);
    for (layer, groups) in [(all, json!(["mcp-a", "hr"])), (some, json!(["mcp-a"]))] {
        let headers = headers_behind(layer.layer(reflect()), call()).await;
        let claims = headers["x-auth-assertion"]
            .to_str()
            .unwrap()
            .split('.')
            .nth(1);
        let claims = URL_SAFE_NO_PAD.decode(claims.unwrap()).unwrap();
        assert_eq!(
            serde_json::from_slice::<Value>(&claims).unwrap()["groups"],
            groups
        );
    }
}

#[tokio::test]
async fn metadata_is_served_below_an_endpoint_whose_prefix_was_stripped() {
    let sources = [Source::new("test", verifier())];
    let layer = MetadataLayer::new("https://example.com/team/mcp", &sources, &[]).unwrap();
    let service = layer.endpoint_path("/mcp/").layer(reflect());
    let request = Request::get("/mcp/.well-known/oauth-protected-resource");
    let headers = headers_behind(service, request.body(Body::default()).unwrap()).await;
    assert_eq!(headers["content-type"], "application/json");
}

#[test]
fn an_error_keeps_its_cause_and_says_whether_the_value_or_the_system_is_at_fault() {
    use std::error::Error;

    let folder = tempfile::tempdir().unwrap();
    let error = AuditLog::open(folder.path().join("absent/audit.jsonl")).unwrap_err();
    let cause: &std::io::Error = error.source().unwrap().downcast_ref().unwrap();
    assert_eq!(cause.kind(), std::io::ErrorKind::NotFound);
    assert_eq!(error.kind(), ConfigErrorKind::Unavailable);

    let origin = || OriginLayer::new(URL).unwrap();
    for error in [
        OriginLayer::new("mcp.example.com").unwrap_err(),
        origin().allow_host("a b").unwrap_err(),
        origin().allow_origin("app.example.com").unwrap_err(),
        TrustedProxies::new(["ingress"]).unwrap_err(),
    ] {
        assert!(error.source().is_some(), "{error}");
        assert_eq!(error.kind(), ConfigErrorKind::InvalidValue);
    }
}
