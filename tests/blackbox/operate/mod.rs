//! A gateway in production: probes, telemetry, limits, reloads, shutdown, and the commands that explain it.

mod admin;
mod cluster;
mod explain;
mod import;
mod lifecycle;
mod limits;
mod messages;
mod proxies;
mod reload;
mod traces;

use crate::support::*;

const ADMIN: &str = "admin_listen = \"127.0.0.1:0\"\n";

async fn admin(gateway: &Gateway, path: &str) -> Reply {
    let address = gateway.event("listening").await["admin"]
        .as_str()
        .unwrap()
        .to_owned();
    send(http().get(format!("http://{address}{path}"))).await
}

async fn shows(gateway: &Gateway, line: &str) {
    eventually(line, async || {
        admin(gateway, "/metrics")
            .await
            .text
            .lines()
            .any(|shown| shown == line)
    })
    .await;
}

async fn listen(gateway: &Gateway, token: &str) -> reqwest::Response {
    http()
        .get(gateway.mcp())
        .bearer_auth(token)
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap()
}

async fn exit_status(gateway: &mut Gateway) -> Option<i32> {
    tokio::time::timeout(PATIENCE, gateway.child.wait())
        .await
        .expect("the gateway should have exited")
        .unwrap()
        .code()
}
