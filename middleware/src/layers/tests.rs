//! The layers mounted one by one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http::Response;
use tower::{Layer, ServiceExt};

use super::authenticate::watch::test_support::{FakeVerifier, person, reason, request};
use crate::graph::{BindLayer, Graph};
use crate::identity::test_support::{Backend, backend};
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
