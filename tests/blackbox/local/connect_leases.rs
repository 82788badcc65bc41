//! `connect` on a seat that may have only one session.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::json;

use super::peer::*;
use crate::support::{Folder, Upstream, tool_call};

fn seat_in_use() -> Response {
    (StatusCode::CONFLICT, [("x-seatgate-reason", "seat-in-use")]).into_response()
}

#[tokio::test]
async fn a_second_client_gets_the_seat_only_after_the_first_has_left() {
    let upstream = Upstream::start().await;
    let seats = "[seats]\nsingle_session = true\nsession_lease = \"1h\"\n";
    let folder = Folder::with_config(&(upstream.route() + seats));
    folder.mint("alice").await;
    let gateway = folder.serve().await;
    let mut first = Peer::seated(&gateway);
    let mut second = Peer::seated(&gateway);
    first.initialize().await;
    reached(&upstream, 3).await;

    let refused = second.ask(initialize()).await;
    assert_eq!(
        (&refused["id"], &refused["error"]["data"]["reason"]),
        (&json!(0), &json!("seat-in-use"))
    );
    assert_eq!(upstream.count(), 3);
    assert_eq!(
        first.ask(tool_call("a", json!({}))).await["result"],
        json!({})
    );

    first.end().await;
    second.initialize().await;
    assert_eq!(
        second.ask(tool_call("a", json!({}))).await["result"],
        json!({})
    );
}

#[tokio::test]
async fn a_handshake_waits_for_a_predecessor_that_is_leaving() {
    let server = Upstream::start().await;
    let held = AtomicBool::new(true);
    server.script(move |_| held.swap(false, Ordering::SeqCst).then(seat_in_use));
    let (mut peer, _folder) = Peer::direct(&server);
    assert!(peer.ask(initialize()).await["result"].is_object());
    assert_eq!(server.count(), 2);
}

#[tokio::test]
async fn a_call_of_a_session_that_has_lost_its_seat_is_not_sent_again() {
    let server = Upstream::start().await;
    let (mut peer, _folder) = Peer::direct(&server);
    peer.initialize().await;
    reached(&server, 3).await;
    server.script(|_| Some(seat_in_use()));
    assert!(error_text(&peer.ask(tool_call("a", json!({}))).await).contains("409"));
    assert_eq!(server.count(), 4);
}
