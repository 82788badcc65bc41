//! The layers mounted one by one, in every order and with any left out.

use std::convert::Infallible;

use http::{Request, Response};
use seatgate::{
    AntiSpoofLayer, AudienceLayer, BearerLayer, Body, InspectLayer, OidcVerifier, Profile,
    SessionKey, SessionLayer, StampLayer,
};
use serde_json::json;
use tower::util::BoxCloneService;
use tower::{Layer, ServiceExt, service_fn};

use crate::support::*;

type Stack = BoxCloneService<Request<Body>, Response<Body>, Infallible>;

fn end(backend: &Backend) -> Stack {
    let backend = backend.clone();
    BoxCloneService::new(service_fn(move |request: Request<Body>| {
        let backend = backend.clone();
        async move {
            Ok(backend
                .answer(request.map(axum::body::Body::new))
                .await
                .map(Body::new))
        }
    }))
}

async fn verdict(stack: &Stack, token: &str, arguments: serde_json::Value) -> (u16, &'static str) {
    let request = Request::post("/mcp")
        .header("content-type", "application/json")
        .header("x-auth-user", "mallory");
    let request = request
        .header("authorization", format!("Bearer {token}"))
        .body(Body::from(tool_call("t", arguments).to_string()));
    let response = stack.clone().oneshot(request.unwrap()).await.unwrap();
    (
        response.status().as_u16(),
        response
            .extensions()
            .get()
            .map_or("", seatgate::Refusal::reason),
    )
}

/// Every ordered selection of `items`.
fn arrangements(items: &[&'static str]) -> Vec<Vec<&'static str>> {
    let mut all = vec![Vec::new()];
    for first in items {
        let rest: Vec<_> = items.iter().copied().filter(|item| item != first).collect();
        all.extend(
            arrangements(&rest)
                .into_iter()
                .map(|tail| [vec![*first], tail].concat()),
        );
    }
    all
}

fn bearer(issuer: &Issuer) -> BearerLayer {
    BearerLayer::new(
        OidcVerifier::builder(issuer.url(), ["mcp", "other"])
            .build()
            .unwrap(),
    )
    .unwrap()
}

#[tokio::test]
async fn a_layer_whose_prerequisite_did_not_run_lets_nothing_through() {
    let issuer = Issuer::start().await;
    let bearer = bearer(&issuer);
    let good = issuer.token("alice", "mcp");
    let elsewhere = issuer.token("alice", "other");
    for order in arrangements(&["bearer", "audience", "inspect", "guard", "session", "stamp"])
        .iter()
        .skip(1)
    {
        let backend = Backend::default();
        let stack = order
            .iter()
            .rev()
            .fold(end(&backend), |inner, layer| match *layer {
                "bearer" => Stack::new(bearer.layer(inner)),
                "audience" => Stack::new(AudienceLayer::new(["mcp"]).unwrap().layer(inner)),
                "inspect" => Stack::new(
                    InspectLayer::new(seatgate::Limits::default().body(200).unwrap()).layer(inner),
                ),
                "guard" => Stack::new(AntiSpoofLayer::default().layer(inner)),
                "session" => Stack::new(
                    SessionLayer::new("/mcp", SessionKey::random().unwrap()).layer(inner),
                ),
                _ => Stack::new(StampLayer::default().layer(inner)),
            });
        if order[0] != "bearer" {
            assert_eq!(
                verdict(&stack, &good, json!({})).await,
                (500, "misconfigured"),
                "{order:?}"
            );
            assert_eq!(backend.count(), 0, "{order:?}");
            continue;
        }
        // After authentication, each layer that is there does its job in any order.
        assert_eq!(verdict(&stack, "junk", json!({})).await.0, 401, "{order:?}");
        if order.contains(&"audience") {
            assert_eq!(
                verdict(&stack, &elsewhere, json!({})).await,
                (401, "wrong-audience"),
                "{order:?}"
            );
        }
        if order.contains(&"inspect") {
            assert_eq!(
                verdict(&stack, &good, json!({"a": "x".repeat(200)})).await,
                (413, "too-large"),
                "{order:?}"
            );
        }
        if order.contains(&"guard") {
            assert_eq!(
                verdict(&stack, &good, json!({"from": 1})).await,
                (200, "identity-spoof"),
                "{order:?}"
            );
        }
        assert_eq!(backend.count(), 0, "{order:?}");
        assert_eq!(verdict(&stack, &good, json!({})).await, SERVED, "{order:?}");
        if order.contains(&"stamp") {
            assert_eq!(backend.last().header("x-auth-user"), "alice", "{order:?}");
        }
    }
}

#[tokio::test]
async fn a_profile_stamps_no_name_that_the_credential_layer_did_not_check_under_it() {
    let issuer = Issuer::start().await;
    let backend = Backend::default();
    let stack = |bearer: BearerLayer| {
        Stack::new(bearer.layer(StampLayer::new(Profile::MemoryCore).layer(end(&backend))))
    };
    let unchecked = stack(bearer(&issuer));
    let checked = stack(bearer(&issuer).profile(Profile::MemoryCore));
    let token = issuer.token("shared", "mcp");
    assert_eq!(
        verdict(&unchecked, &token, json!({})).await,
        (500, "misconfigured")
    );
    assert_eq!(
        verdict(&checked, &token, json!({})).await,
        (403, "unusable-identity")
    );
    assert_eq!(backend.count(), 0);
}

#[tokio::test]
async fn the_extractor_gives_the_caller_or_a_500() {
    let issuer = Issuer::start().await;
    let app = axum::Router::new().route(
        "/",
        axum::routing::get(async |caller: seatgate::Identity| caller.user_id().to_owned()),
    );
    let bare = serve(|_| app.clone()).await;
    let guarded = serve(|_| app.layer(bearer(&issuer))).await;
    let get = |url: &str| send(http().get(url).bearer_auth(issuer.token("alice", "mcp")));
    assert_eq!(get(&bare.url).await.verdict(), (500, "misconfigured"));
    assert_eq!(get(&guarded.url).await.text, "alice");
}

#[tokio::test]
async fn the_inner_services_error_comes_out_as_it_is() {
    let issuer = Issuer::start().await;
    let failing = service_fn(async |_: Request<Body>| Err::<Response<String>, _>("broken"));
    let request = Request::get("/").header(
        "authorization",
        format!("Bearer {}", issuer.token("alice", "mcp")),
    );
    let outcome = bearer(&issuer)
        .layer(failing)
        .oneshot(request.body(String::new()).unwrap())
        .await;
    assert_eq!(outcome.unwrap_err(), "broken");
}
