use std::future::pending;
use std::time::Duration;

use http::{HeaderValue, Request, Response};
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt};

use super::*;
use crate::base::body::Body;
use crate::gate::Gate;
use crate::identity::verifier::Verdict;
use crate::layers::authenticate::AuthenticateLayer;
use crate::layers::authenticate::watch::test_support::{
    FakeVerifier, Stream, person, reason, request, send,
};

/// The token `alice.2` is the seat alice in generation 2. A token without a dot is not a seat.
fn verifier() -> FakeVerifier {
    FakeVerifier::new(|token| match token.split_once('.') {
        Some((name, generation)) => {
            Verdict::Valid(person(name).with_seat("local", generation.parse().unwrap()))
        }
        None => Verdict::Valid(person(token)),
    })
}

fn gate() -> Gate {
    verifier()
        .gate()
        .single_session(SingleSessionLayer::new("/mcp"))
        .build()
        .unwrap()
}

fn answer(status: u16) -> Response<Body> {
    Response::builder()
        .status(status)
        .body(Body::default())
        .unwrap()
}

/// The new session's id, or `None` if the seat is in use, in which case the service was not called.
async fn initialize(gate: &Gate, token: &str) -> Option<HeaderValue> {
    let (called, mut was_called) = tokio::sync::oneshot::channel();
    let response = send(gate, request(token, "initialize"), async {
        called.send(()).unwrap();
        Response::builder()
            .header(SESSION_ID, random_holder().unwrap())
            .body(Body::default())
            .unwrap()
    });
    let response = response.await;
    assert_eq!(
        reason(&response),
        if was_called.try_recv().is_ok() {
            ""
        } else {
            "seat-in-use"
        }
    );
    response.headers().get(SESSION_ID).cloned()
}

fn within(session: &HeaderValue, what: &str) -> Request<Body> {
    let mut request = request("alice.1", what);
    request.headers_mut().insert(SESSION_ID, session.clone());
    request
}

async fn status(gate: &Gate, request: Request<Body>, of_service: u16) -> u16 {
    send(gate, request, async move { answer(of_service) })
        .await
        .status()
        .as_u16()
}

async fn seconds(count: u64) {
    sleep(Duration::from_secs(count)).await;
}

#[tokio::test(start_paused = true)]
async fn a_second_session_is_refused_and_the_first_goes_on() {
    let gate = gate();
    let first = initialize(&gate, "alice.1").await.unwrap();
    assert_eq!(initialize(&gate, "alice.1").await, None);
    assert_eq!(status(&gate, within(&first, "ping"), 200).await, 200);
}

#[tokio::test(start_paused = true)]
async fn other_seats_other_callers_and_requests_without_a_session_are_not_limited() {
    let gate = gate();
    for token in ["alice.1", "bob.1", "carol", "carol"] {
        assert!(initialize(&gate, token).await.is_some(), "{token}");
    }
    assert_eq!(status(&gate, request("alice.1", "ping"), 200).await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_rotation_frees_the_seat() {
    let gate = gate();
    initialize(&gate, "alice.1").await.unwrap();
    assert!(initialize(&gate, "alice.2").await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_crashed_clients_lease_lapses_and_its_session_cannot_come_back_beside_the_next() {
    let gate = gate();
    let crashed = initialize(&gate, "alice.1").await.unwrap();
    seconds(29).await;
    assert_eq!(initialize(&gate, "alice.1").await, None);
    seconds(2).await;
    initialize(&gate, "alice.1").await.unwrap();

    assert_eq!(status(&gate, within(&crashed, "ping"), 200).await, 409);
    assert_eq!(status(&gate, within(&crashed, "DELETE"), 204).await, 204);
    assert_eq!(initialize(&gate, "alice.1").await, None);
}

#[tokio::test(start_paused = true)]
async fn an_idle_session_takes_its_free_seat_back() {
    let gate = gate();
    let idle = initialize(&gate, "alice.1").await.unwrap();
    seconds(600).await;
    assert_eq!(status(&gate, within(&idle, "ping"), 200).await, 200);
    assert_eq!(initialize(&gate, "alice.1").await, None);
}

#[tokio::test(start_paused = true)]
async fn an_open_stream_or_a_slow_call_keeps_the_lease() {
    let gate = gate();
    let session = initialize(&gate, "alice.1").await.unwrap();
    let stream = Stream::open(&gate, within(&session, "GET")).await;
    seconds(600).await;
    assert_eq!(initialize(&gate, "alice.1").await, None);
    drop(stream);

    let slow = timeout(
        Duration::from_secs(600),
        send(&gate, within(&session, "tools/call"), pending()),
    );
    assert!(slow.await.is_err());
    assert_eq!(initialize(&gate, "alice.1").await, None);
    seconds(31).await;
    assert!(initialize(&gate, "alice.1").await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_session_that_ends_frees_the_seat_at_once() {
    let gate = gate();
    for (what, of_service) in [
        ("DELETE", 200),
        ("DELETE", 405),
        ("ping", 404),
        ("GET", 404),
    ] {
        let session = initialize(&gate, "alice.1").await.unwrap();
        assert_eq!(
            status(&gate, within(&session, what), of_service).await,
            of_service
        );
    }
    assert!(initialize(&gate, "alice.1").await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_outlives_its_session_ends_when_the_next_one_begins() {
    let gate = gate();
    let session = initialize(&gate, "alice.1").await.unwrap();
    let stream = Stream::open(&gate, within(&session, "GET")).await;
    status(&gate, within(&session, "DELETE"), 405).await;
    seconds(15).await;
    initialize(&gate, "alice.1").await.unwrap();
    assert_eq!(stream.lasts().await, Some(5));
}

#[tokio::test(start_paused = true)]
async fn an_initialize_holds_the_seat_only_while_it_can_still_open_a_session() {
    let gate = gate();
    for of_service in [200, 500] {
        assert_eq!(
            status(&gate, request("alice.1", "initialize"), of_service).await,
            of_service
        );
    }
    let abandoned = timeout(
        Duration::from_secs(2),
        send(&gate, request("alice.1", "initialize"), pending()),
    );
    let rival = async {
        seconds(1).await;
        initialize(&gate, "alice.1").await
    };
    assert_eq!(tokio::join!(abandoned, rival).1, None);
    seconds(1).await;
    assert!(initialize(&gate, "alice.1").await.is_some());
}

#[tokio::test]
async fn without_its_prerequisites_it_lets_nothing_through() {
    let service = tower::service_fn(async |_| -> Result<Response<Body>, ()> {
        panic!("the service was called")
    });
    let alone = SingleSessionLayer::new("/mcp").layer(service);
    let uninspected = AuthenticateLayer::new(verifier())
        .unwrap()
        .layer(alone.clone());
    assert_eq!(
        reason(&alone.oneshot(request("alice.1", "GET")).await.unwrap()),
        "misconfigured"
    );
    assert_eq!(
        reason(
            &uninspected
                .oneshot(request("alice.1", "initialize"))
                .await
                .unwrap()
        ),
        "misconfigured"
    );
}
