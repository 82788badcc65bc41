//! What the bridge holds for a caller stays within `limits.buffered`, and leaves others their share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::response::IntoResponse;

use super::*;

/// Sends `message` on a connection whose reply is never read.
async fn unread(client: &Client, message: &Value) -> Raw {
    let body = message.to_string();
    let head = Raw::head(&client.token);
    let session = &client.session;
    let request = format!(
        "{head}mcp-session-id: {session}\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    Raw::send(client.url.trim_end_matches("/mcp"), request).await
}

/// Waits until `count` has stood still for two seconds, and returns it.
async fn settled(count: &AtomicUsize) -> usize {
    loop {
        let before = count.load(Ordering::SeqCst);
        tokio::time::sleep(Duration::from_secs(2)).await;
        if before > 0 && before == count.load(Ordering::SeqCst) {
            return before;
        }
    }
}

#[tokio::test]
async fn calls_that_wait_for_a_busy_process_count_against_their_callers_share() {
    let stage = Stage::start("[limits]\nbuffered = '8MiB'").await;
    let (alice, _deaf) = stage.open(&stage.alice).await;
    let large = tool_call("work", json!({"text": "x".repeat(300 << 10)}));

    // Once a call's stream has begun, only the bridge holds its request.
    let mut waiting = Vec::new();
    for _ in 0..8 {
        let mut round: Vec<Pending> = (0..4).map(|_| alice.begin(&large)).collect();
        for call in &mut round {
            let headers = call.headers().await;
            if headers.contains_key("x-seatgate-reason") {
                assert_eq!(headers["x-seatgate-reason"], "overloaded");
                let (bob, mut bobs) = stage.open(&stage.bob).await;
                let mut pending = bob.begin(&large);
                bobs.answer("tools/call", json!({})).await;
                assert_eq!(pending.next().await["result"], json!({}));
                return;
            }
        }
        waiting.append(&mut round);
    }
    panic!("over 9 MiB are held for one caller");
}

#[tokio::test]
async fn results_that_a_caller_leaves_unread_on_many_sse_sessions_are_not_all_taken_from_the_server()
 {
    let upstream = Upstream::start().await;
    upstream
        .script(|seen| (seen.method == "POST").then(|| http::StatusCode::ACCEPTED.into_response()));
    let folder = Folder::with_config(&format!("{}transport = 'sse'\n{SEATS}", upstream.route()));
    let tokens = [folder.mint("alice").await, folder.mint("bob").await];
    let gateway = folder.serve().await;
    let [alice, bob] = tokens.map(|token| Client::new(&gateway, token));

    let next_message = async |before: usize| {
        eventually("the server has heard", async || upstream.count() > before).await;
        upstream.last().json()
    };
    let open = async |client: &Client| {
        let before = upstream.count();
        let mut pending = client.begin(initialize());
        next_message(before).await;
        let stream = upstream.stream();
        stream
            .send("event: endpoint\ndata: /messages\n\n".into())
            .await
            .unwrap();
        let answer = result(&next_message(before + 1).await, initialized());
        stream.send(format!("data: {answer}\n\n")).await.unwrap();
        let session = pending.headers().await["mcp-session-id"]
            .to_str()
            .unwrap()
            .to_owned();
        (
            Client {
                session,
                ..client.clone()
            },
            stream,
        )
    };
    // It comes in pieces, so that the server can tell how much of it was taken.
    let send_result = async |stream: tokio::sync::mpsc::Sender<String>,
                             id: Value,
                             mebibytes: usize,
                             sent: Arc<AtomicUsize>| {
        stream
            .send(format!(
                r#"data: {{"jsonrpc":"2.0","id":{id},"result":{{"text":""#
            ))
            .await?;
        for _ in 0..mebibytes {
            stream.send("x".repeat(1 << 20)).await?;
            sent.fetch_add(1, Ordering::SeqCst);
        }
        stream.send("\"}}\n\n".into()).await
    };

    let sent = Arc::new(AtomicUsize::new(0));
    let mut connections = Vec::new();
    let mut servers = tokio::task::JoinSet::new();
    for _ in 0..8 {
        let (session, stream) = open(&alice).await;
        let before = upstream.count();
        connections.push(unread(&session, &work()).await);
        let id = next_message(before).await["id"].take();
        servers.spawn(send_result(stream, id, 15, Arc::clone(&sent)));
    }
    settled(&sent).await;
    let mut taken = 0;
    while servers.try_join_next().is_some() {
        taken += 1;
    }
    assert!(
        taken <= 2,
        "{taken} results of 15 MiB are held for one caller"
    );

    let (bob, stream) = open(&bob).await;
    let before = upstream.count();
    let mut pending = bob.begin(work());
    let id = next_message(before).await["id"].take();
    send_result(stream, id, 1, sent).await.unwrap();
    assert_eq!(
        pending.next().await["result"]["text"]
            .as_str()
            .unwrap()
            .len(),
        1 << 20
    );
}
