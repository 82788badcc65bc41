//! What a pod needs of the gateway: draining, probes by address, its log as a trail, and a token without a file.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::{ADMIN, admin};
use crate::gateway::{SEATS, with_seat};
use crate::support::*;

async fn drain(gateway: &Gateway) {
    let output = gateway.folder.run(&["drain"]).await;
    assert_eq!(output.status, Some(0), "{output:?}");
}

fn ping(token: &str) -> String {
    let body = rpc("ping", json!({})).to_string();
    let head = Raw::head(token);
    format!("{head}content-length: {}\r\n\r\n{body}", body.len())
}

#[tokio::test]
async fn after_a_drain_each_connection_closes_with_its_next_reply_and_new_ones_are_served() {
    let upstream = Upstream::start().await;
    let (gateway, token) = with_seat(&format!("{ADMIN}{}", upstream.route())).await;
    let mut idle = Raw::send(&gateway.url, ping(&token)).await;
    let mut kept = Raw::send(&gateway.url, ping(&token)).await;
    for connection in [&mut idle, &mut kept] {
        assert!(!connection.until("}").await.contains("connection: close"));
    }
    let running = post(&gateway.mcp(), tool_call("stream", json!({})))
        .bearer_auth(&token)
        .send()
        .await
        .unwrap();

    drain(&gateway).await;
    kept.0.write_all(ping(&token).as_bytes()).await.unwrap();
    let last = kept.until_closed().await;
    assert!(
        last.contains("HTTP/1.1 200") && last.contains("connection: close"),
        "{last}"
    );
    assert!(!idle.until_closed().await.contains("HTTP/1.1"));

    // The call outlasts the idle connection, and a second drain changes nothing.
    drain(&gateway).await;
    let result = "data: result\n\n";
    upstream.stream().send(result.to_owned()).await.unwrap();
    upstream.end_streams();
    assert!(ended(running).await.ends_with(result));
    assert_eq!(gateway.ping(&token).await.verdict(), SERVED);
    assert_eq!(admin(&gateway, "/readyz").await.status, 503);
    assert_eq!(admin(&gateway, "/healthz").await.status, 200);
    let report = gateway.folder.run(&["doctor"]).await;
    assert!(report.stdout.contains("it was drained"), "{report:?}");
}

#[tokio::test]
async fn a_drain_moves_busy_clients_to_the_next_gateway_and_fails_no_call() {
    let old_upstream = Upstream::start().await;
    let new_upstream = Upstream::start().await;
    let (old, token) = with_seat(&old_upstream.route()).await;
    let seats = SEATS.replace(
        "registry.json",
        old.folder.path("registry.json").to_str().unwrap(),
    );
    let new = Gateway::start(&format!("{}{seats}", new_upstream.route())).await;
    eventually("the new gateway knew the seat", async || {
        new.ping(&token).await.verdict() == SERVED
    })
    .await;

    // Like a Service, this picks a pod for each new connection, and leaves open ones alone.
    let pods = [&old, &new].map(|pod| pod.url.trim_start_matches("http://").to_owned());
    let chosen = Arc::new(AtomicUsize::new(0));
    let choice = Arc::clone(&chosen);
    let service = serve_with("http", move |mut client| {
        let pod = pods[choice.load(Ordering::SeqCst)].clone();
        async move {
            let mut pod = TcpStream::connect(pod).await.unwrap();
            _ = tokio::io::copy_bidirectional(&mut client, &mut pod).await;
        }
    })
    .await;
    let clients = [client(), client().http2_prior_knowledge()].map(|it| it.build().unwrap());
    let call_with_each = async || {
        for client in &clients {
            let request = client
                .post(format!("{}/mcp", service.url))
                .bearer_auth(&token)
                .json(&rpc("ping", json!({})));
            assert_eq!(send(request).await.verdict(), SERVED);
        }
    };
    call_with_each().await;
    chosen.store(1, Ordering::SeqCst);
    call_with_each().await;
    assert_eq!(old_upstream.count(), 4);

    drain(&old).await;
    eventually("both clients had moved", async || {
        let before = new_upstream.count();
        call_with_each().await;
        new_upstream.count() == before + 2
    })
    .await;
}

#[tokio::test]
async fn drain_fails_if_no_gateway_runs() {
    let output = Folder::with_config(SEATS).run(&["drain"]).await;
    assert_eq!(output.status, Some(1));
    assert!(
        output
            .stderr
            .contains("no gateway runs here with seatgate.toml")
    );
}

#[tokio::test]
async fn the_traffic_port_answers_probes_for_any_host_with_a_bare_status() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&format!("{}{SEATS}[audit]\npath = '-'", upstream.route()));
    let gateway = folder.serve().await;
    let probe = async |path: &str| {
        let request = http().get(format!("{}{path}", gateway.url));
        let reply = send(request.header("host", "10.1.2.3:8080")).await;
        (reply.status, reply.text.is_empty())
    };
    assert_eq!(probe("/healthz").await, (200, true));
    assert_eq!(probe("/readyz").await, (503, true));
    folder.mint("alice").await;
    eventually("it was ready", async || {
        probe("/readyz").await == (200, true)
    })
    .await;
    drain(&gateway).await;
    assert_eq!(probe("/readyz").await, (503, true));
    assert_eq!(probe("/healthz").await, (200, true));
    assert!(!gateway.stdout().contains("verdict"));
    assert_eq!(probe("/metrics").await.0, 403);
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_route_at_the_path_of_a_probe_keeps_its_gate() {
    let upstream = Upstream::start().await;
    let (gateway, _) = with_seat(&upstream.route().replace("\"/mcp\"", "\"/healthz\"")).await;
    let reply = send(http().get(format!("{}/healthz", gateway.url))).await;
    assert_eq!((reply.status, upstream.count()), (401, 0));
}

#[tokio::test]
async fn a_search_of_a_rotated_log_says_which_period_it_read() {
    let line = |time| json!({"time": time, "verdict": "allow", "caller": "bob"});
    let log = format!(
        "{}\n{}\n",
        line("2026-12-28T10:00:00.000Z"),
        line("2026-12-28T09:00:00.000Z")
    );
    let period = "Read 2 audit line(s), from 2026-12-28T09:00:00.000Z to 2026-12-28T10:00:00.000Z.";
    let folder = Folder::new();
    folder.write("trail", &log);
    let search = async |args: &str, input: &str| {
        let args: Vec<_> = args.split(' ').collect();
        output(&mut folder.command(&args), input).await.stderr
    };
    let piped = search("audit - --user alice", &log).await;
    assert!(
        piped.contains(period) && piped.contains("rotation"),
        "{piped}"
    );
    assert!(search("audit - --user bob", &log).await.contains(period));
    assert!(
        search("audit -", "")
            .await
            .contains("Read 0 audit line(s).")
    );
    assert!(
        search("audit trail --since 2026-12-27", "")
            .await
            .contains(period)
    );
    assert_eq!(search("audit trail --user bob", "").await, "");
}

#[tokio::test]
async fn a_printed_token_works_and_is_in_no_file() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&(upstream.route() + SEATS));
    let two = folder.run(&["seat", "mint", "a", "b", "--print"]).await;
    assert_eq!((two.status, two.stdout.as_str()), (Some(2), ""));
    assert!(!folder.path("registry.json").exists());

    let minted = folder.run(&["seat", "mint", "alice", "--print"]).await;
    let token = minted.stdout.strip_suffix('\n').unwrap();
    assert!(!folder.path("tokens").exists() && !minted.stderr.contains(token));
    assert!(!folder.read("registry.json").contains(token));
    assert_eq!(folder.serve().await.ping(token).await.verdict(), SERVED);
}
