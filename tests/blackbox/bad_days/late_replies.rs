//! A reply that is still arriving counts against its caller and ends with their access, however it is framed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::*;

const DENY_ALL: &str = "[[route.rule]]\neffect = \"deny\"\n";

/// An upstream that sends the first bytes of each reply, and then waits for the gateway to hang up.
struct Stalling {
    served: Served,
    /// What it sends at the path `/0`, `/1` and so on.
    beginnings: Arc<Vec<String>>,
    open: Arc<AtomicUsize>,
}

impl Stalling {
    async fn start() -> Self {
        let beginnings = Arc::new(beginnings());
        let open = Arc::new(AtomicUsize::new(0));
        let shared = (Arc::clone(&beginnings), Arc::clone(&open));
        let served = serve_with("http", move |stream| {
            let (beginnings, open) = shared.clone();
            async move {
                let mut gateway = Raw(stream);
                let request = gateway.until("\r\n\r\n").await;
                let path = request.split(' ').nth(1).unwrap();
                let beginning = &beginnings[path[1..].parse::<usize>().unwrap()];
                gateway.0.write_all(beginning.as_bytes()).await.unwrap();
                open.fetch_add(1, Ordering::SeqCst);
                drop(tokio::io::copy(&mut gateway.0, &mut tokio::io::sink()).await);
                open.fetch_sub(1, Ordering::SeqCst);
            }
        });
        Self {
            served: served.await,
            beginnings,
            open,
        }
    }

    /// One route for each beginning, each followed by `rules`.
    fn routes(&self, rules: &str) -> String {
        let mut config = String::new();
        for index in 0..self.beginnings.len() {
            let upstream = format!("{}/{index}", self.served.url);
            config +=
                &format!("[[route]]\npath = \"/{index}\"\nupstream = \"{upstream}\"\n{rules}");
        }
        config + "[limits]\nrequests_per_caller = 2\n"
    }

    /// Sends `message` to every route, in HTTP/1.1 and in HTTP/2, and waits until the upstream has them all. Each
    /// task ends with the body that its client got, or with `None` if that broke off.
    async fn call_all(
        &self,
        gateway: &Gateway,
        token: &str,
        message: &serde_json::Value,
    ) -> Vec<tokio::task::JoinHandle<Option<String>>> {
        let clients = [http(), client().http2_prior_knowledge().build().unwrap()];
        let mut calls = Vec::new();
        for index in 0..self.beginnings.len() {
            for client in &clients {
                let request = client.post(format!("{}/{index}", gateway.url));
                let request = request
                    .bearer_auth(token)
                    .json(message)
                    .timeout(PATIENCE * 3);
                calls.push(tokio::spawn(async {
                    request.send().await.ok()?.text().await.ok()
                }));
            }
        }
        eventually("every call arrived", async || {
            self.open.load(Ordering::SeqCst) == calls.len()
        })
        .await;
        calls
    }

    /// Asserts that the gateway drops every call, and that no client takes its part of a reply for the whole.
    async fn assert_all_end(&self, calls: Vec<tokio::task::JoinHandle<Option<String>>>) {
        eventually("the gateway dropped every call", async || {
            self.open.load(Ordering::SeqCst) == 0
        })
        .await;
        for (index, body) in join_all(calls).await.into_iter().enumerate() {
            if let Some(body) = body.unwrap() {
                let beginning = &self.beginnings[index / 2];
                assert!(body.contains("call-interrupted"), "{beginning:?}: {body}");
            }
        }
    }
}

/// No bytes at all, and then each status, media type and framing with the first bytes of a body.
fn beginnings() -> Vec<String> {
    let mut all = vec![String::new()];
    for status in ["200 OK", "500 Internal Server Error"] {
        for (kind, start) in [("application/json", "{"), ("text/event-stream", ":\n\n")] {
            let head = format!("HTTP/1.1 {status}\r\ncontent-type: {kind}\r\n");
            let length = start.len();
            all.push(format!("{head}content-length: 100\r\n\r\n"));
            all.push(format!("{head}content-length: 1000000\r\n\r\n{start}"));
            all.push(format!(
                "{head}transfer-encoding: chunked\r\n\r\n{length}\r\n{start}\r\n"
            ));
            all.push(format!("{head}connection: close\r\n\r\n{start}"));
        }
    }
    all
}

#[tokio::test]
async fn a_late_reply_counts_against_its_caller_and_ends_with_their_seat() {
    // With rules, the gateway reads a list in order to filter it.
    for rules in ["", RULE] {
        let upstream = Stalling::start().await;
        let (folder, token, _) = two_seats(&upstream.routes(rules)).await;
        let gateway = folder.serve().await;
        let list = rpc("tools/list", json!({}));
        let calls = upstream.call_all(&gateway, &token, &list).await;

        for (index, beginning) in upstream.beginnings.iter().enumerate() {
            let third = post(&format!("{}/{index}", gateway.url), &list).bearer_auth(&token);
            assert_eq!(third.send().await.unwrap().status(), 503, "{beginning:?}");
        }
        assert_eq!(upstream.open.load(Ordering::SeqCst), calls.len());

        let revoked = folder.run(&["seat", "revoke", "noisy"]).await;
        assert_eq!(revoked.status, Some(0), "{revoked:?}");
        upstream.assert_all_end(calls).await;
    }
}

#[tokio::test]
async fn a_late_reply_ends_when_a_reload_denies_its_call() {
    let upstream = Stalling::start().await;
    let (folder, token, _) = two_seats(&upstream.routes("")).await;
    let gateway = folder.serve().await;
    let call = tool_call("slow", json!({}));
    let calls = upstream.call_all(&gateway, &token, &call).await;
    configure(&folder, &upstream.routes(DENY_ALL));
    upstream.assert_all_end(calls).await;
}

#[tokio::test]
async fn a_request_whose_body_arrives_after_a_reload_is_judged_by_the_new_rules() {
    let upstream = Upstream::start().await;
    let (folder, token, _) = two_seats(&upstream.route()).await;
    let gateway = folder.serve().await;
    let body = tool_call("slow", json!({})).to_string();
    let head = format!(
        "{}expect: 100-continue\r\ncontent-length: {}\r\n\r\n",
        Raw::head(&token),
        body.len()
    );
    let mut request = Raw::send(&gateway.url, head).await;
    assert!(request.until("\r\n\r\n").await.contains("100 Continue"));

    configure(&folder, &(upstream.route() + DENY_ALL));
    gateway.event("reloaded").await;
    request.0.write_all(body.as_bytes()).await.unwrap();
    let answer = request.until("\r\n\r\n").await;
    assert!(answer.contains("denied-by-policy"), "{answer}");
    assert_eq!(upstream.count(), 0);
}
