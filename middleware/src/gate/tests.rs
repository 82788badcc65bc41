use std::convert::Infallible;

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};

use crate::*;

const URL: &str = "http://localhost/mcp";

/// Takes the tokens with its prefix, or all opaque ones if that is empty, as ada's.
struct Prefixed(&'static str, fn(Principal) -> Principal);

impl Verifier for Prefixed {
    fn kind(&self) -> &'static str {
        "prefixed"
    }

    async fn verify(&self, token: &Token) -> Verdict {
        let is_mine = !self.0.is_empty() && token.expose().starts_with(self.0);
        if is_mine {
            self.verify_opaque(token).await
        } else {
            Verdict::NotMine
        }
    }

    fn takes_opaque_tokens(&self) -> bool {
        self.0.is_empty()
    }

    async fn verify_opaque(&self, _: &Token) -> Verdict {
        Verdict::Valid(self.1(Principal::new("urn:test", "1", "ada")))
    }

    fn authorization_server(&self) -> Option<String> {
        Some("https://auth.example".to_owned())
    }
}

async fn ping(gate: &Gate, serve: fn(Request<Body>) -> Response<Body>) -> Response<Body> {
    let request = Request::post(URL)
        .header("authorization", "Bearer a1")
        .header("content-type", "application/json");
    let body = Body::from(
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a"}}"#.to_owned(),
    );
    let service =
        service_fn(move |request| std::future::ready(Ok::<_, Infallible>(serve(request))));
    gate.layer(service)
        .oneshot(request.body(body).unwrap())
        .await
        .unwrap()
}

#[tokio::test]
async fn every_verifier_of_a_source_gives_one_user_id_and_only_a_static_credential_needs_no_scope()
{
    let source = Source::new("keys", Prefixed("a", Principal::into_static))
        .also(Prefixed("b", |principal| {
            principal
                .with_audiences(vec![URL.into()])
                .with_scopes(vec!["mcp".into()])
        }))
        .also(Prefixed("c", |principal| {
            principal.with_audiences(vec![URL.into()])
        }))
        .also(Prefixed("d", |principal| principal));
    let gate = Gate::builder(URL, source.user_prefix("k."))
        .required_scopes(["mcp"])
        .build()
        .unwrap();
    for token in ["a1", "b1"] {
        assert_eq!(gate.authenticate(token).await.unwrap().user_id(), "k.ada");
    }
    for token in ["c1", "d1"] {
        assert_eq!(
            gate.authenticate(token).await.unwrap_err().reason(),
            "insufficient-scope"
        );
    }
}

#[test]
fn a_local_bearer_token_cannot_hide_behind_another_verifier() {
    let local = LocalBearerVerifier::new("0123456789abcdef").unwrap();
    let source = Source::new("keys", Prefixed("a", Principal::into_static)).also(local);
    assert_eq!(
        Gate::builder(URL, source).build().unwrap_err().setting(),
        "accept"
    );
}

#[tokio::test]
async fn our_own_tokens_never_go_to_the_source_of_opaque_ones() {
    let gate = Gate::builder(
        URL,
        Source::new("any", Prefixed("", Principal::into_static)),
    )
    .build()
    .unwrap();
    assert!(gate.authenticate("other").await.is_ok());
    for token in ["sga_1", "sgr_1", "sgs_1"] {
        assert_eq!(
            gate.authenticate(token).await.unwrap_err().reason(),
            "invalid-token"
        );
    }
}

#[tokio::test]
async fn a_401_from_the_service_says_where_to_sign_in() {
    let gate = Gate::builder(
        URL,
        Source::new("keys", Prefixed("a", Principal::into_static)),
    )
    .build()
    .unwrap();
    let response = ping(&gate, |_| Refusal::ExpiredToken.into_reply(None)).await;
    assert!(
        response.headers()["www-authenticate"]
            .to_str()
            .unwrap()
            .contains("resource_metadata=")
    );
}

#[tokio::test]
async fn the_service_can_read_which_rule_let_a_call_through() {
    struct Named;
    impl Policy for Named {
        async fn decide(&self, _: &Identity, _: &Action<'_>) -> Result<Decision, Refusal> {
            Ok(Decision::allow().by("staff"))
        }

        fn lists(&self, _: &Identity, _: Target<'_>) -> bool {
            true
        }
    }
    let source = Source::new("keys", Prefixed("a", Principal::into_static));
    let gate = Gate::builder(URL, source).policy(Named).build().unwrap();
    let response = ping(&gate, |request| {
        assert_eq!(
            request.extensions().get::<Decision>().unwrap().rule(),
            Some("staff")
        );
        Refusal::NotFound.into_reply(None)
    });
    assert_eq!(response.await.status(), 404);
}

#[tokio::test]
async fn refusals_behind_a_trusted_proxy_are_each_clients_own() {
    let gate = Gate::builder(
        URL,
        Source::new("keys", Prefixed("a", Principal::into_static)),
    );
    let gate = gate
        .trusted_proxies(TrustedProxies::new(["10.0.0.1"]).unwrap())
        .build()
        .unwrap();
    let sender = async |peer: u8, client: &str| {
        let peer = PeerAddress([10, 0, 0, peer].into());
        let request = Request::post(URL)
            .header("x-forwarded-for", client)
            .extension(peer);
        let service = service_fn(async |_| Ok::<_, Infallible>(Response::<Body>::default()));
        let response = gate
            .layer(service)
            .oneshot(request.body(Body::default()).unwrap())
            .await
            .unwrap();
        util::refused_sender(&response).unwrap()
    };
    assert_eq!(sender(1, "192.0.2.1").await, sender(1, "192.0.2.1").await);
    assert_ne!(sender(1, "192.0.2.1").await, sender(1, "192.0.2.2").await);
    assert_eq!(sender(2, "192.0.2.1").await, sender(2, "192.0.2.2").await);
}

#[tokio::test]
async fn forward_hands_over_the_stamp_as_lines_and_nothing_that_could_pass_for_it() {
    let source = Source::new("keys", Prefixed("a", Principal::into_static));
    let gate = Gate::builder(URL, source).build().unwrap();
    let connection = util::ClientConnection::new([192, 0, 2, 1].into());
    let forward = |token: &str| {
        let request = Request::get(URL)
            .header("authorization", format!("Bearer {token}"))
            .header("x-auth-user", "eve")
            .header("accept", "text/event-stream");
        let request = request.body(Body::default()).unwrap();
        gate.forward(request, &connection, async |admitted| {
            let names: Vec<_> = admitted.request.headers().keys().collect();
            assert_eq!(names, ["accept"]);
            Response::new(admitted.stamp.into())
        })
    };
    let response = forward("a1").await;
    let stamp = str::from_utf8(response.body().whole().unwrap()).unwrap();
    for line in ["x-auth-user: ada\r\n", "x-forwarded-for: 192.0.2.1\r\n"] {
        assert!(stamp.contains(line) && !stamp.contains("eve"), "{stamp}");
    }
    assert_eq!(forward("b1").await.status(), 401);
}

#[tokio::test]
async fn forward_sends_nothing_through_a_gate_with_a_tool_lock() {
    let source = Source::new("keys", Prefixed("a", Principal::into_static));
    let lock = ToolLock::new([serde_json::json!({"name": "read"})], None).unwrap();
    let gate = Gate::builder(URL, source).tool_lock(ToolLockLayer::new(lock));
    let gate = gate.build().unwrap();
    let connection = util::ClientConnection::new([192, 0, 2, 1].into());
    for method in ["tools/call", "tools/list", "ping"] {
        let message =
            format!(r#"{{"jsonrpc":"2.0","id":1,"method":"{method}","params":{{"name":"read"}}}}"#);
        let request = Request::post(URL)
            .header("authorization", "Bearer a1")
            .header("content-type", "application/json");
        let request = request.body(Body::from(message)).unwrap();
        let response = gate.forward(request, &connection, async |_| {
            panic!("a request was sent");
        });
        assert_eq!(response.await.status(), 500, "{method}");
    }
}

#[tokio::test]
async fn neither_a_handler_nor_a_policy_that_may_wait_changes_thread_for_a_large_body() {
    /// Names the thread that it ran on as its rule.
    struct OnThread {
        is_pure: bool,
        passes: usize,
    }
    impl Policy for OnThread {
        async fn decide(&self, _: &Identity, _: &Action<'_>) -> Result<Decision, Refusal> {
            Ok(Decision::allow().by(thread()))
        }

        fn lists(&self, _: &Identity, _: Target<'_>) -> bool {
            true
        }

        fn is_pure(&self) -> bool {
            self.is_pure
        }

        fn argument_passes(&self) -> usize {
            self.passes
        }
    }
    fn thread() -> String {
        format!("{:?}", std::thread::current().id())
    }

    for (size, is_pure, passes, policy_moves) in [
        (10, true, 100, false),
        (5_000, true, 1, false),
        (5_000, true, 4, true),
        (1 << 20, true, 0, false),
        (1 << 20, true, usize::MAX, true),
        (1 << 20, false, 4, false),
    ] {
        let source = Source::new("keys", Prefixed("a", Principal::into_static));
        let gate = Gate::builder(URL, source).policy(OnThread { is_pure, passes });
        let handler = service_fn(async |request: Request<Body>| {
            let decision = request.extensions().get::<Decision>().unwrap();
            let mut response = Response::new(Body::from(thread()));
            response.extensions_mut().insert(decision.clone());
            Ok::<_, Infallible>(response)
        });
        let params = serde_json::json!({"name": "a", "arguments": {"text": "x".repeat(size)}});
        let message =
            format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#);
        let request = Request::post(URL)
            .header("authorization", "Bearer a1")
            .header("content-type", "application/json");
        let service = gate.build().unwrap().layer(handler);
        let response = service
            .oneshot(request.body(message).unwrap())
            .await
            .unwrap();

        assert_eq!(response.body().whole().unwrap(), &thread(), "{size}");
        let policy_thread = response.extensions().get::<Decision>().unwrap().rule();
        assert_eq!(policy_thread != Some(&thread()), policy_moves, "{size}");
    }
}
