//! `seat mint` with `--ttl`, `--group`, `--owner` and `--print`.

use serde_json::json;

use super::*;

#[tokio::test]
async fn a_seat_ends_at_its_ttl_and_can_then_be_minted_anew() {
    let (folder, upstream) = site("").await;
    seat(&folder, &["mint", "nightly", "--ttl", "1s"]).await;
    let old = token(&folder, "nightly");
    let gateway = folder.serve().await;
    comes_to_be_refused(&gateway, &upstream, &old, (401, "expired-token")).await;
    assert_eq!(roster(&folder).await["seats"][0]["status"], "expired");
    let rotated = folder.run(&["seat", "rotate", "nightly"]).await;
    assert!(rotated.stderr.contains("has expired"), "{rotated:?}");

    seat(&folder, &["mint", "nightly", "--ttl", "1h"]).await;
    comes_to(&gateway, &token(&folder, "nightly"), SERVED).await;
    comes_to_be_refused(&gateway, &upstream, &old, (401, "unknown-token")).await;
}

#[tokio::test]
async fn rules_see_a_seats_groups_also_after_a_rotation() {
    let upstream = Upstream::start().await;
    let rule = "[[route.rule]]\neffect = 'allow'\ngroups = ['deploy']\n";
    let folder = Folder::with_config(&format!("{}{rule}[seats]\n", upstream.route()));
    seat(
        &folder,
        &["mint", "in", "--group", "ci", "--group", "deploy"],
    )
    .await;
    seat(&folder, &["mint", "out", "--group", "ci"]).await;
    seat(&folder, &["rotate"]).await;
    assert_eq!(
        roster(&folder).await["seats"][0]["groups"],
        json!(["ci", "deploy"])
    );
    let gateway = folder.serve().await;
    let call = tool_call("ship", json!({}));
    let denied = gateway.call(&token(&folder, "out"), &call).await;
    assert_eq!(upstream.count(), 0, "{denied:?}");
    let served = gateway.call(&token(&folder, "in"), &call).await;
    assert_eq!((served.verdict(), upstream.count()), (SERVED, 1));
}

#[tokio::test]
async fn a_block_of_the_owner_ends_the_seat_for_good() {
    let (folder, upstream) = site("").await;
    seat(&folder, &["mint", "hers", "--owner", "alice"]).await;
    seat(&folder, &["mint", "his", "--owner", "bob"]).await;
    assert_eq!(roster(&folder).await["seats"][0]["owner"], "alice");
    let gateway = folder.serve().await;
    let hers = token(&folder, "hers");
    assert_eq!(gateway.ping(&hers).await.verdict(), SERVED);

    let blocked = folder.run(&["user", "block", "alice"]).await;
    assert!(blocked.stdout.contains("revoked the seat"), "{blocked:?}");
    // A seat that the block did not find is refused all the same.
    let later = seat(&folder, &["mint", "later", "--owner", "alice", "--print"]).await;
    comes_to_be_refused(&gateway, &upstream, later.trim(), (403, "user-blocked")).await;
    assert_eq!(gateway.ping(&token(&folder, "his")).await.verdict(), SERVED);

    folder.run(&["user", "unblock", "alice"]).await;
    comes_to(&gateway, later.trim(), SERVED).await;
    comes_to_be_refused(&gateway, &upstream, &hers, (401, "revoked-token")).await;
    assert!(!folder.path("tokens/later.token").exists());
}

#[tokio::test]
async fn deny_users_refuses_the_seats_of_those_it_names() {
    let upstream = Upstream::start().await;
    let config = format!("deny_users = ['Alice']\n{}[seats]\n", upstream.route());
    let folder = Folder::with_config(&config);
    seat(&folder, &["mint", "hers", "--owner", "alice"]).await;
    let gateway = folder.serve().await;
    let hers = token(&folder, "hers");
    comes_to_be_refused(&gateway, &upstream, &hers, (403, "not-admitted")).await;
}

#[tokio::test]
async fn a_bad_flag_mints_nothing() {
    let (folder, _upstream) = site("").await;
    for (flags, cause) in [
        (&["--ttl", "0s"][..], "between 1s and ten years"),
        (&["--ttl", "500years"], "between 1s and ten years"),
        (&["--group", "a,b"], "each group by itself"),
        (&["--group", ""], "each group by itself"),
        (&["--owner", " "], "cannot be an owner"),
        (&["second", "--print"], "give one name"),
    ] {
        let output = folder.run(&[&["seat", "mint", "x"], flags].concat()).await;
        assert_eq!(output.status, Some(2), "{output:?}");
        assert!(output.stderr.contains(cause), "{output:?}");
        assert!(!folder.path("registry.json").exists());
    }
}
