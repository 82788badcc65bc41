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
    let url = listening_url(&mut output).await;
    for _ in 0..300 {
        assert_eq!(
            send(post(&url, tool_call("a", json!({}))).bearer_auth(&token))
                .await
                .verdict(),
            SERVED
        );
    }
    terminate(&child);
    let status = tokio::time::timeout(PATIENCE, child.wait()).await;
    // The audit trail is on that output too, and is not written.
    assert_eq!(status.unwrap().unwrap().code(), Some(1));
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

#[tokio::test]
async fn an_audit_file_at_the_size_limit_loses_lines_and_stops_no_call() {
    let upstream = Upstream::start().await;
    let (folder, token, _) = two_seats(&(upstream.route() + "[audit]\npath = \"audit\"")).await;
    // The limit is in blocks of 512 or 1024 bytes.
    folder.write("audit", "\n".repeat(1 << 20));
    let mut serve = in_shell(&folder, "ulimit -f 1024", "serve");
    let gateway = folder.start(&mut serve).await;
    let admin = gateway.event("listening").await["admin"].clone();
    let metrics = format!("http://{}/metrics", admin.as_str().unwrap());
    for lost in 1..=2 {
        let reply = gateway.call(&token, tool_call("a", json!({}))).await;
        assert_eq!(reply.verdict(), SERVED);
        let line = format!("seatgate_audit_lines_lost_total {lost}\n");
        eventually("the line was counted as lost", async || {
            send(http().get(&metrics)).await.text.contains(&line)
        })
        .await;
    }
}

#[tokio::test]
async fn a_shutdown_waits_for_a_slow_audit_trail_and_exits_with_0_only_if_it_is_whole() {
    const CALLS: usize = 300;
    let upstream = Upstream::start().await;
    let config = upstream.route() + "[audit]\npath = \"-\"\n[limits]\nshutdown_timeout = \"100ms\"";
    let (folder, token, _) = two_seats(&config).await;
    let mut child = folder.command(&["serve"]).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap());
    let url = listening_url(&mut log).await;
    // More lines than the pipe takes.
    for _ in 0..CALLS {
        let call = post(&url, tool_call("a", json!({}))).bearer_auth(&token);
        assert_eq!(send(call).await.verdict(), SERVED);
    }
    terminate(&child);
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    let output = child.wait_with_output().await.unwrap();
    let lines = String::from_utf8_lossy(&output.stdout).lines().count();
    // On a machine that is slow enough, the gateway gives up before this test reads.
    assert_eq!(output.status.success(), lines == CALLS, "{lines} lines");
}

/// Reads the log up to the line that names the gateway's address, and returns the URL of `/mcp`.
async fn listening_url(log: &mut (impl AsyncBufReadExt + Unpin)) -> String {
    let mut line = String::new();
    while !line.contains("listening") {
        line.clear();
        assert!(log.read_line(&mut line).await.unwrap() > 0);
    }
    let event: serde_json::Value = serde_json::from_str(&line).unwrap();
    format!("http://{}/mcp", event["address"].as_str().unwrap())
}

fn terminate(child: &tokio::process::Child) {
    let pid = rustix::process::Pid::from_raw(child.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
}
