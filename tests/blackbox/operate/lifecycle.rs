//! Reloads and shutdown.

use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;

use super::{ADMIN, admin, exit_status, listen, shows};
use crate::gateway::{SEATS, with_seat};
use crate::support::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn twenty_reloads_and_a_shutdown_under_load_fail_no_accepted_request() {
    let upstream = Upstream::start().await;
    let (mut gateway, token) = with_seat(&upstream.route()).await;
    let session = gateway
        .call(&token, rpc("initialize", json!({})))
        .await
        .header("mcp-session-id")
        .to_owned();
    let served = AtomicUsize::new(1);
    // Each client keeps one connection, and stops when a new one is refused. Any other error fails the test.
    let load = join_all((0..8).map(async |index| {
        let client = if index % 2 == 0 {
            client()
        } else {
            client().http2_prior_knowledge()
        }
        .build()
        .unwrap();
        for _ in 0..100_000 {
            let request = client
                .post(gateway.mcp())
                .bearer_auth(&token)
                .header("mcp-session-id", &session);
            match request.json(&rpc("ping", json!({}))).send().await {
                Ok(response) => {
                    assert_eq!(
                        (response.status().as_u16(), response.text().await.is_ok()),
                        (200, true)
                    )
                }
                Err(error) if error.is_connect() => return,
                // HTTP/2 says which requests it has not taken, and the count below shows that this one was not.
                Err(error) if index % 2 == 1 && !gateway.events("shutting down").is_empty() => {
                    return drop(error);
                }
                Err(error) => panic!("{error:?}"),
            }
            served.fetch_add(1, Ordering::SeqCst);
        }
        panic!("the gateway never stopped");
    }));
    let operator = async {
        for round in 1..=20 {
            let before = served.load(Ordering::SeqCst);
            gateway.folder.configure(&format!(
                "deny_users = [\"user-{round}\"]\n{}{SEATS}",
                upstream.route()
            ));
            gateway.signal(Signal::HUP);
            eventually("it reloaded", async || {
                gateway.events("reloaded").len() >= round && served.load(Ordering::SeqCst) > before
            })
            .await;
        }
        gateway.signal(Signal::TERM);
    };
    tokio::join!(load, operator);
    assert_eq!(exit_status(&mut gateway).await, Some(0));
    assert_eq!(upstream.count(), served.into_inner());
}

#[tokio::test]
async fn a_changed_file_is_followed_and_a_bad_one_leaves_the_old_settings() {
    let upstream = Upstream::start().await;
    let config = format!(
        "{ADMIN}{}upstream_bearer_file = \"backend.token\"\n{SEATS}",
        upstream.route()
    );
    let folder = Folder::with_config(&config);
    folder.write("backend.token", "one");
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let bearer_is = async |expected: &str| {
        gateway.ping(&token).await.verdict() == SERVED
            && upstream.last().header("authorization") == expected
    };

    folder.write("backend.token", "two");
    eventually("the new secret was used", async || {
        bearer_is("Bearer two").await
    })
    .await;

    folder.configure(&config.replace("backend.token", "next.token"));
    assert!(
        gateway.event("kept the old").await["error"]
            .as_str()
            .unwrap()
            .contains("seatgate.toml:6")
    );
    shows(&gateway, "seatgate_config_last_reload_successful 0").await;
    assert!(bearer_is("Bearer two").await);

    folder.write("next.token", "three");
    eventually("the mended configuration was used", async || {
        bearer_is("Bearer three").await
    })
    .await;
    shows(&gateway, "seatgate_config_last_reload_successful 1").await;
}

#[tokio::test]
async fn settings_that_would_lock_out_a_working_source_are_not_taken() {
    let upstream = Upstream::start().await;
    let (gateway, token) = with_seat(&upstream.route()).await;
    gateway
        .folder
        .configure(&(upstream.route() + &SEATS.replace("registry.json", "typo.json")));
    assert!(
        gateway.event("kept the old").await["error"]
            .as_str()
            .unwrap()
            .contains("seatgate doctor")
    );
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_store_of_blocks_that_cannot_be_read_is_not_taken() {
    let upstream = Upstream::start().await;
    let (gateway, token) = with_seat(&upstream.route()).await;
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
    gateway.folder.configure(&format!(
        "user_blocks = 'tokens/'\n{}{SEATS}",
        upstream.route()
    ));
    assert!(
        gateway.event("kept the old").await["error"]
            .as_str()
            .unwrap()
            .contains("user_blocks")
    );
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_shutdown_waits_for_an_http2_client_that_reads_slowly() {
    let upstream = Upstream::start().await;
    upstream.script(|_| Some(axum::response::Response::new("x".repeat(1 << 20).into())));
    let (mut gateway, token) = with_seat(&format!("{ADMIN}{}", upstream.route())).await;
    let client = client()
        .http2_prior_knowledge()
        .http2_initial_stream_window_size(1024)
        .build()
        .unwrap();
    let reply = client
        .post(gateway.mcp())
        .bearer_auth(&token)
        .json(&rpc("ping", json!({})))
        .send()
        .await
        .unwrap();
    let mut silent = Raw::send(&gateway.url, "").await;
    gateway.signal(Signal::TERM);
    silent.until_closed().await;
    // Longer than an idle connection is given, so that the reader would have been cut by now.
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    assert_eq!(ended(reply).await.len(), 1 << 20);
    assert_eq!(exit_status(&mut gateway).await, Some(0));
}

#[tokio::test]
async fn a_reload_keeps_a_providers_keys_and_ends_only_the_streams_that_it_refuses() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let config = issuer.table() + "user_claim = \"sub\"\n" + &upstream.route();
    let gateway = Gateway::start(&config).await;
    let denied = listen(&gateway, &issuer.token("bob", &gateway.mcp())).await;
    let mut kept = listen(&gateway, &issuer.token("alice", &gateway.mcp())).await;
    let feed = upstream.stream();
    kept.chunk().await.unwrap();

    issuer.set_down(true);
    gateway
        .folder
        .configure(&format!("deny_users = [\"bob\"]\n{config}"));
    ended(denied).await;
    assert_eq!(
        gateway
            .ping(&issuer.token("carol", &gateway.mcp()))
            .await
            .verdict(),
        SERVED
    );
    feed.send("data: still\n\n".to_owned()).await.unwrap();
    assert_eq!(kept.chunk().await.unwrap().unwrap(), "data: still\n\n");

    issuer.set_down(false);
    gateway
        .folder
        .configure(&config.replace("\"/mcp\"", "\"/moved\""));
    ended(kept).await;
}

#[tokio::test]
async fn a_shutdown_ends_listening_streams_and_lets_a_running_call_finish() {
    let upstream = Upstream::start().await;
    let (mut gateway, token) = with_seat(&format!("{ADMIN}{}", upstream.route())).await;
    let listening = listen(&gateway, &token).await;
    let subscribed = post(&gateway.mcp(), rpc("subscriptions/listen", json!({})))
        .bearer_auth(&token)
        .send()
        .await
        .unwrap();
    let running = post(&gateway.mcp(), tool_call("stream", json!({})))
        .bearer_auth(&token)
        .send()
        .await
        .unwrap();

    gateway.signal(Signal::TERM);
    tokio::join!(ended(listening), ended(subscribed));
    assert_eq!(
        (
            admin(&gateway, "/readyz").await.status,
            admin(&gateway, "/healthz").await.status
        ),
        (503, 200)
    );
    upstream
        .stream()
        .send("data: result\n\n".to_owned())
        .await
        .unwrap();
    upstream.end_streams();
    assert!(ended(running).await.ends_with("data: result\n\n"));
    assert_eq!(exit_status(&mut gateway).await, Some(0));
}

#[tokio::test]
async fn a_call_that_never_ends_holds_a_shutdown_only_until_its_bound() {
    let upstream = Upstream::start().await;
    let (mut gateway, token) = with_seat(&format!(
        "{}[limits]\nshutdown_timeout = \"200ms\"",
        upstream.route()
    ))
    .await;
    let _running = post(&gateway.mcp(), tool_call("stream", json!({})))
        .bearer_auth(&token)
        .send()
        .await
        .unwrap();
    gateway.signal(Signal::TERM);
    assert_eq!(exit_status(&mut gateway).await, Some(0));
}

#[tokio::test]
async fn during_the_shutdown_delay_it_is_not_ready_and_still_serves_until_a_second_signal() {
    let upstream = Upstream::start().await;
    let (mut gateway, token) = with_seat(&format!(
        "{ADMIN}{}[limits]\nshutdown_delay = \"1h\"",
        upstream.route()
    ))
    .await;
    gateway.signal(Signal::TERM);
    eventually("readiness went off", async || {
        admin(&gateway, "/readyz").await.status == 503
    })
    .await;
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
    gateway.signal(Signal::TERM);
    assert_eq!(exit_status(&mut gateway).await, Some(0));
}
