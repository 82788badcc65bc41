//! How a tree of delegated tokens ends.

use super::*;

async fn comes_to(gateway: &Gateway, token: &str, reason: &str) {
    let has_reason = async || gateway.ping(token).await.verdict().1 == reason;
    eventually(&format!("the token gets {reason:?}"), has_reason).await;
}

#[tokio::test]
async fn revoking_a_token_ends_its_tree_on_every_replica_and_nothing_else() {
    let site = Site::start("").await;
    let replica = site.gateway.folder.serve().await;
    let parent = site.child(&site.seat, "ci", &[]).await;
    let namesake = site.child(&site.seat, "ci", &[]).await;
    let child = site.child(&parent, "reviewer", &[]).await;
    let grandchild = site.child(&child, "linter", &["lint"]).await;
    let stream = listen(&replica, &grandchild).await;

    revoke(&site.gateway, &child).await;

    ended(stream).await;
    for token in [&child, &grandchild] {
        assert_eq!(site.reason_for(token, "lint").await, "revoked-token");
        assert_eq!(replica.ping(token).await.verdict().1, "revoked-token");
        assert_eq!(exchange(&replica, token, &[]).await.status, 400);
    }
    for token in [&site.seat, &parent, &namesake] {
        assert_eq!(replica.ping(token).await.verdict(), SERVED);
    }
    revoke(&site.gateway, "sgx_unknown").await;
    let again = site.child(&parent, "reviewer", &[]).await;
    let restarted = site.gateway.folder.serve().await;
    comes_to(&restarted, &again, "").await;
    assert_eq!(restarted.ping(&child).await.verdict().1, "revoked-token");
}

#[tokio::test]
async fn revoking_or_rotating_the_seat_ends_the_whole_tree() {
    for (command, reason) in [("revoke", "revoked-token"), ("rotate", "stale-generation")] {
        let site = Site::start("").await;
        let child = site.child(&site.seat, "ci", &[]).await;
        let grandchild = site.child(&child, "reviewer", &[]).await;
        let stream = listen(&site.gateway, &grandchild).await;

        let output = site.gateway.folder.run(&["seat", command, "alice"]).await;
        assert_eq!(output.status, Some(0), "{output:?}");

        ended(stream).await;
        for token in [&child, &grandchild] {
            assert_eq!(site.reason_for(token, "read").await, reason);
        }
    }
}

#[tokio::test]
async fn a_restore_does_not_bring_back_a_token_that_was_revoked_after_the_backup() {
    let mut site = Site::start("").await;
    let folder = site.gateway.folder.clone();
    let token = site.child(&site.seat, "ci", &[]).await;
    assert_eq!(folder.run(&["backup", "all.backup"]).await.status, Some(0));
    revoke(&site.gateway, &token).await;
    site.gateway.child.kill().await.unwrap();
    for ending in ["", "-wal", "-shm"] {
        drop(std::fs::remove_file(
            folder.path(&format!("records.sqlite{ending}")),
        ));
    }

    let output = folder.run(&["restore", "all.backup"]).await;

    assert!(output.stdout.contains("delegate again"), "{output:?}");
    site.gateway = folder.serve().await;
    assert_eq!(site.reason_for(&token, "read").await, "revoked-token");
    let next = site.child(&site.seat, "ci", &[]).await;
    assert_eq!(site.reason_for(&next, "read").await, "");
}

#[tokio::test]
async fn taking_agents_out_of_the_configuration_ends_every_token() {
    let site = Site::start("").await;
    let token = site.child(&site.seat, "ci", &[]).await;
    let stream = listen(&site.gateway, &token).await;
    let folder = &site.gateway.folder;
    folder.write(
        "seatgate.toml",
        folder.read("seatgate.toml").replace("[agents]", ""),
    );

    ended(stream).await;
    assert_eq!(site.reason_for(&token, "read").await, "invalid-token");
    assert_eq!(exchange(&site.gateway, &site.seat, &[]).await.status, 404);
}

#[tokio::test]
async fn a_revocation_ends_a_call_that_has_outlasted_its_token() {
    let site = Site::start("").await;
    let token = delegate(&site.gateway, &site.seat, &[("expires_in", "3")]).await;
    let call = start_call(&site.gateway, &token).await;
    comes_to(&site.gateway, &token, "expired-token").await;
    assert!(!site.upstream.stream().is_closed());

    revoke(&site.gateway, &token).await;

    ended(call).await;
}

#[tokio::test]
async fn a_token_that_is_revoked_while_its_route_is_gone_stays_revoked() {
    let site = Site::start("").await;
    let token = site.child(&site.seat, "ci", &[]).await;
    let folder = &site.gateway.folder;
    let config = folder.read("seatgate.toml");
    folder.write(
        "seatgate.toml",
        config.replacen("\"/mcp\"", "\"/other\"", 1),
    );
    comes_to(&site.gateway, &site.seat, "not-found").await;

    revoke(&site.gateway, &token).await;

    folder.write("seatgate.toml", config);
    comes_to(&site.gateway, &site.seat, "").await;
    assert_eq!(site.reason_for(&token, "read").await, "revoked-token");
}

#[tokio::test]
async fn a_new_store_brings_back_no_revoked_token() {
    let site = Site::start("").await;
    let revoked = site.child(&site.seat, "ci", &[]).await;
    revoke(&site.gateway, &revoked).await;
    for file in ["records.sqlite", "records.sqlite-wal", "records.sqlite-shm"] {
        let _ = std::fs::remove_file(site.gateway.folder.path(file));
    }

    let restarted = site.gateway.folder.serve().await;
    let seen = site.upstream.count();
    assert_eq!(restarted.ping(&revoked).await.status, 401);
    let fresh = delegate(&restarted, &site.seat, &[("name", "ci")]).await;
    assert_eq!(restarted.ping(&revoked).await.status, 401);
    assert_eq!(site.upstream.count(), seen);
    assert_eq!(restarted.ping(&fresh).await.verdict(), SERVED);
}
