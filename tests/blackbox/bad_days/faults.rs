//! A fault affects only what needs the thing that failed.

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::*;
use crate::gateway::route_to;

#[tokio::test]
async fn a_reload_during_an_outage_keeps_the_issuers_keys() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let config = format!(
        "{}audiences = [\"a\"]\n{}",
        upstream.route(),
        issuer.table()
    );
    let gateway = Gateway::start(&config).await;
    let token = issuer.token("ada", "a");
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
    issuer.set_down(true);
    gateway.folder.configure(&format!(
        "{config}stale_grace = \"1h\"\n{}",
        upstream.route().replace("/mcp", "/new")
    ));
    gateway.event("reloaded the configuration").await;
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
}

#[tokio::test]
async fn an_upstreams_refusal_arrives_though_it_closes_before_it_has_read_the_body() {
    let upstream = serve_with("http", async |socket| {
        let mut socket = BufReader::new(socket);
        socket.read_line(&mut String::new()).await.unwrap();
        let answer =
            b"HTTP/1.1 413 Payload Too Large\r\ncontent-length: 2\r\nconnection: close\r\n\r\nno";
        socket.write_all(answer).await.unwrap();
    });
    let upstream = upstream.await;
    let (folder, token, _) = two_seats(&route_to(&upstream.url)).await;
    let gateway = folder.serve().await;
    let call = tool_call("put", json!({"text": "x".repeat(4_000_000)})).to_string();
    for _ in 0..10 {
        assert_eq!(gateway.call(&token, &call).await.verdict(), (413, ""));
    }
}

#[tokio::test]
async fn sigterm_ends_a_gateway_whose_output_nobody_reads() {
    let upstream = Upstream::start().await;
    let config = upstream.route() + "[audit]\npath = \"-\"\n[limits]\nshutdown_timeout = \"1s\"";
    let (folder, token, _) = two_seats(&config).await;
    let mut child = in_shell(&folder, "export SEATGATE_LOG=seatgate=trace", "serve 2>&1")
        .spawn()
        .unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    let mut line = String::new();
    while !line.contains("listening") {
        line.clear();
        assert!(output.read_line(&mut line).await.unwrap() > 0);
    }
    let url = format!(
        "http://{}/mcp",
        serde_json::from_str::<serde_json::Value>(&line).unwrap()["address"]
            .as_str()
            .unwrap()
    );
    for _ in 0..150 {
        assert_eq!(
            send(post(&url, tool_call("a", json!({}))).bearer_auth(&token))
                .await
                .verdict(),
            SERVED
        );
    }
    let pid = rustix::process::Pid::from_raw(child.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    assert!(
        tokio::time::timeout(PATIENCE, child.wait())
            .await
            .unwrap()
            .unwrap()
            .success()
    );
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_under_the_audit_file_stops_no_call() {
    let upstream = Upstream::start().await;
    let (folder, token, _) = two_seats(&(upstream.route() + "[audit]\npath = \"/dev/full\"")).await;
    let gateway = folder.serve().await;
    for _ in 0..2 {
        assert_eq!(
            gateway
                .call(&token, tool_call("a", json!({})))
                .await
                .verdict(),
            SERVED
        );
        gateway.event("audit lines were lost").await;
    }
}

#[tokio::test]
async fn a_running_call_outlives_a_rotation_but_not_the_revocation_or_denial_after_it() {
    for is_revoked in [true, false] {
        let upstream = Upstream::start().await;
        let (folder, token, _) = two_seats(&upstream.route()).await;
        let gateway = folder.serve().await;
        let mut call = post(&gateway.mcp(), tool_call("stream", json!({})))
            .bearer_auth(&token)
            .send()
            .await
            .unwrap();
        let feed = upstream.stream();
        let _ = call.chunk().await;
        let listening = http()
            .get(gateway.mcp())
            .bearer_auth(&token)
            .send()
            .await
            .unwrap();
        folder.run(&["seat", "rotate"]).await;
        ended(listening).await;
        feed.send("data: later\n\n".to_owned()).await.unwrap();
        assert_eq!(call.chunk().await.unwrap().unwrap(), "data: later\n\n");
        if is_revoked {
            folder.run(&["seat", "revoke", "noisy"]).await;
        } else {
            folder.write(
                "seatgate.toml",
                format!("deny_users = [\"noisy\"]\n{}", folder.read("seatgate.toml")),
            );
        }
        assert!(ended(call).await.contains("call-interrupted"));
    }
}
