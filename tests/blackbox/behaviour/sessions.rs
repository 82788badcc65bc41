//! Sessions and streams.

use http::Method;
use serde_json::json;

use super::{Mount, everywhere};
use crate::support::*;

everywhere! {
    async fn a_session_survives_a_token_refresh_and_is_unknown_to_anyone_else(mount: Mount) {
        let opened = mount.call(&mount.jwt("carol"), rpc("initialize", json!({}))).await;
        let session = opened.header("mcp-session-id");
        let request = |method, token: &str, session: &str| {
            let request = if method == Method::POST { mount.post(rpc("ping", json!({}))) } else { http().request(method, mount.mcp()) };
            request.bearer_auth(token).header("mcp-session-id", session)
        };

        let refreshed = mount.jwt_with("carol", json!({"jti": "2", "preferred_username": "renamed"}));
        assert_eq!(send(request(Method::POST, &refreshed, session)).await.verdict(), SERVED);
        assert_eq!(mount.backend.last().header("mcp-session-id"), "session-1");

        let namesake = mount.jwt_with("other", json!({"preferred_username": "carol"}));
        for method in [Method::POST, Method::GET, Method::DELETE] {
            for (token, session) in [(&namesake, session), (&mount.bob, session), (&mount.bob, "session-1"), (&refreshed, "session-1")] {
                let reply = mount.refused(request(method.clone(), token, session)).await;
                assert_eq!((reply.verdict(), &reply.json()["error"]["code"]), ((404, "unknown-session"), &json!(-32001)));
            }
        }
        assert_eq!(send(request(Method::POST, &refreshed, "")).await.verdict(), SERVED);
        let doubled = request(Method::POST, &refreshed, session).header("mcp-session-id", "session-9");
        assert_eq!(mount.refused(doubled).await.verdict(), (400, "bad-request"));
        assert_eq!(send(request(Method::DELETE, &refreshed, session)).await.status, 202);
    }

    async fn events_arrive_one_by_one_and_a_disconnect_drops_the_call(mount: Mount) {
        for request in [http().get(mount.mcp()), mount.post(tool_call("stream", json!({})))] {
            let mut stream = request.bearer_auth(&mount.alice).send().await.unwrap();
            assert_eq!(stream.chunk().await.unwrap().unwrap(), "data: open\n\n");
            let upstream = mount.backend.stream();
            for event in [": keep-alive\n\n", "event: message\ndata: {}\n\n"] {
                upstream.send(event.to_owned()).await.unwrap();
                assert_eq!(stream.chunk().await.unwrap().unwrap(), event);
            }
            drop(stream);
            eventually("the call was dropped", async || upstream.is_closed()).await;
        }
    }

    async fn a_client_that_does_not_read_holds_the_service_back(mount: Mount) {
        let stream = http().get(mount.mcp()).bearer_auth(&mount.alice).send().await.unwrap();
        let upstream = mount.backend.stream();
        let event = format!("data: {}\n\n", "x".repeat(1 << 20));
        let mut sent = 0;
        while upstream.send_timeout(event.clone(), std::time::Duration::from_millis(300)).await.is_ok() {
            sent += 1;
            assert!(sent < 200, "the stream is being buffered without a bound");
        }
        drop(upstream);
        mount.backend.end_streams();
        assert_eq!(ended(stream).await.matches("data: x").count(), sent);
    }
}
