//! A seat's key ends with the seat, and `explain` says who has one.

use serde_json::{Value, json};

use super::keys::{KEY, listed, with_seats};
use super::{NOT_CONNECTED, Site, set_key};
use crate::gateway::SEATS;
use crate::support::*;

async fn run(folder: &Folder, args: &[&str]) -> String {
    let output = folder.run(args).await;
    assert_eq!(output.status, Some(0), "{output:?}");
    output.stdout
}

#[tokio::test]
async fn a_key_survives_a_rotation_and_ends_with_a_revocation() {
    let upstream = Upstream::start().await;
    let (gateway, _) = with_seats(&format!("{}{KEY}", upstream.route())).await;
    let folder = &gateway.folder;
    for seat in ["ci", "other"] {
        set_key(folder, "/mcp", seat, "old-key").await;
    }
    run(folder, &["seat", "rotate", "other"]).await;
    assert_eq!(folder.run(&["seat", "mint", "other"]).await.status, Some(1));
    run(folder, &["seat", "revoke", "ci"]).await;
    let left = listed(folder).await;
    assert_eq!(
        [&left[0]["user"], &left[1]],
        [&json!("other"), &Value::Null]
    );
}

#[tokio::test]
async fn a_new_seat_does_not_get_the_key_of_an_expired_one() {
    let upstream = Upstream::start().await;
    let (gateway, _) = with_seats(&format!("{}{KEY}", upstream.route())).await;
    let folder = &gateway.folder;
    run(folder, &["seat", "mint", "job", "--ttl", "1s"]).await;
    set_key(folder, "/mcp", "job", "old-key").await;
    eventually("the seat has expired", async || {
        run(folder, &["seat", "list"]).await.contains("expired")
    })
    .await;
    let token = run(folder, &["seat", "mint", "job", "--print"]).await;
    eventually("the new seat is known", async || {
        let call = gateway.call(token.trim(), tool_call("work", json!({})));
        call.await.verdict() == NOT_CONNECTED
    })
    .await;
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_block_removes_the_keys_of_the_seats_that_the_user_owns() {
    let site = Site::start(&format!("{KEY}[seats]\nuser_prefix = 'seat:'"), "", "").await;
    site.unconnected("alice").await;
    let folder = &site.gateway.folder;
    run(folder, &["seat", "mint", "ci", "--owner", "alice"]).await;
    set_key(folder, "/mcp", "ci", "key-of-ci").await;
    assert!(
        run(folder, &["explain", "--as", "ci"])
            .await
            .contains("have connected one")
    );
    run(folder, &["user", "block", "alice"]).await;
    assert_eq!(listed(folder).await, json!([]));
}

#[tokio::test]
async fn explain_refuses_a_call_of_a_seat_until_it_has_a_key() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&format!("{}{KEY}{SEATS}", upstream.route()));
    folder.mint("ci").await;
    let args = ["explain", "--as", "ci", "--tool", "work"];
    let refused = folder.run(&args).await;
    assert_eq!(refused.status, Some(1), "{refused:?}");
    assert!(
        refused.stdout.contains("refused  connection")
            && refused.stdout.contains("seatgate connection set")
            && !refused.stdout.contains("Admitted"),
        "{refused:?}"
    );

    set_key(&folder, "/mcp", "ci", "key-of-ci").await;
    assert!(run(&folder, &args).await.contains("Admitted"));
    let report = run(&folder, &["explain", "--as", "ci", "--json"]).await;
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(report["routes"][0]["connection"]["status"], "connected");
}
