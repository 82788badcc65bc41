//! `user block`, and replacing one seat's token.

use super::*;
use crate::sign_in::Site;

#[tokio::test]
async fn a_block_ends_streams_follows_a_rename_and_outlasts_a_restart_and_nobody_else_feels_it() {
    let mut team = Team::start("").await;
    let alice = team.token("alice", &[]);
    let bob = team.token("bob", &[]);
    let hers = team.listen(&alice).await;
    let _his = team.listen(&bob).await;
    assert!(
        team.run("user block id-alice")
            .await
            .starts_with("Blocked \"alice\"")
    );
    ended(hers).await;
    assert!(!team.upstream.stream().is_closed());
    let renamed = team.issuer.token_with(
        "id-alice",
        AUDIENCE,
        json!({"preferred_username": "alicia"}),
    );
    team.restart().await;
    for token in [&alice, &renamed] {
        assert_eq!(
            team.gateway.ping(token).await.verdict(),
            (403, "user-blocked")
        );
    }
    assert_eq!(
        (
            team.upstream.count(),
            team.gateway.ping(&bob).await.verdict()
        ),
        (2, SERVED)
    );
    assert_eq!(
        gist(
            &team.json("user list --blocked").await["users"][0],
            ["user", "blocked"]
        ),
        json!(["alice", true])
    );
    assert!(
        team.attempt("explain --as alice")
            .await
            .stdout
            .contains("user-blocked")
    );
    team.run("user unblock alice").await;
    eventually("she is back", async || {
        team.gateway.ping(&alice).await.verdict() == SERVED
    })
    .await;
    assert_eq!(team.attempt("user unblock alice").await.status, Some(1));
}

#[tokio::test]
async fn a_block_cuts_a_call_whose_token_has_expired_meanwhile() {
    let team = Team::start("").await;
    let token = team.issuer.token_with(
        "id-al",
        AUDIENCE,
        json!({"preferred_username": "al", "exp": unix_time() + 3}),
    );
    let call = post(&team.gateway.mcp(), tool_call("stream", json!({})))
        .bearer_auth(&token)
        .send()
        .await
        .unwrap();
    team.refuses(&token, "expired-token").await;
    team.run("user block al").await;
    assert!(ended(call).await.contains("call-interrupted"));
}

#[tokio::test]
async fn a_block_says_whom_it_matched_and_fails_if_nobody() {
    let team = Team::start("").await;
    team.gateway.ping(&team.token("alice", &[])).await;
    let missed = team.attempt("user block alice@example.com").await;
    assert!(
        missed.status == Some(1)
            && missed
                .stderr
                .contains(r#"matches nobody, so nobody was blocked. Named alike: ["alice"]"#),
        "{missed:?}"
    );
    assert!(!team.folder.path("blocks.json").exists());
    let said = team.run("user block ci").await;
    assert!(
        said.contains(r#"Blocked "seat:ci""#) && said.contains("revoked the seat"),
        "{said}"
    );
    team.refuses(&team.ci, "revoked-token").await;
    team.run("user block --unseen Newcomer").await;
    team.refuses(&team.token("newcomer", &[]), "user-blocked")
        .await;
}

#[tokio::test]
async fn a_command_with_several_names_goes_on_after_one_fails_and_records_the_others() {
    let team = Team::start("").await;
    let first = team.folder.mint("first").await;
    let last = team.folder.mint("last").await;
    let revoked = team.attempt("seat revoke first nobody last").await;
    assert_eq!(revoked.status, Some(1), "{revoked:?}");
    assert!(revoked.stderr.contains("nobody"), "{revoked:?}");
    for (seat, token) in [("first", first), ("last", last)] {
        team.refuses(&token, "revoked-token").await;
        team.line(&format!("--event seat-revoke --user {seat}"))
            .await;
    }

    let alice = team.token("alice", &[]);
    assert_eq!(team.gateway.ping(&alice).await.verdict(), SERVED);
    let blocked = team.attempt("user block alice nobody ci").await;
    assert_eq!(blocked.status, Some(1), "{blocked:?}");
    assert!(blocked.stderr.contains(r#""nobody" matches nobody"#));
    team.refuses(&alice, "user-blocked").await;
    team.refuses(&team.ci, "revoked-token").await;
    for user in ["alice", "seat:ci"] {
        team.line(&format!("--event user-block --user {user}"))
            .await;
    }
    assert_eq!(team.run("audit --json --user nobody").await, "");
}

#[tokio::test]
async fn a_lost_file_lifts_no_block_and_a_damaged_one_lets_nobody_in() {
    let mut team = Team::start("").await;
    let before = r#"{"formatVersion":1,"blocks":[]}"#;
    team.run("user block --unseen alice").await;
    team.refuses(&team.token("alice", &[]), "user-blocked")
        .await;
    team.folder.write("blocks.json", "{");
    team.refuses(&team.ci, "store-unavailable").await;
    team.folder.write("blocks.json", before);
    eventually("it serves", async || {
        team.gateway.ping(&team.ci).await.verdict() == SERVED
    })
    .await;
    team.refuses(&team.token("alice", &[]), "user-blocked")
        .await;
    team.gateway.event("this gateway has written back").await;
    team.restart().await;
    team.refuses(&team.token("alice", &[]), "user-blocked")
        .await;

    // If no gateway outlives the loss, only the trail knows of it.
    team.gateway.child.kill().await.unwrap();
    team.folder.write("blocks.json", before);
    team.gateway = team.folder.serve().await;
    let report = team.attempt("doctor").await.stdout;
    assert!(report.contains("has lost the blocks"), "{report}");
    team.run("user block --unseen alice").await;
    team.refuses(&team.token("alice", &[]), "user-blocked")
        .await;
    team.run("user unblock alice").await;
    eventually("she is back", async || {
        team.gateway.ping(&team.token("alice", &[])).await.verdict() == SERVED
    })
    .await;
}

#[tokio::test]
async fn a_block_revokes_grants_for_good() {
    let site = Site::start("", "", "").await;
    let ([access, _], folder) = (site.sign_in(&[]).await, &site.gateway.folder);
    assert!(
        folder
            .run(&["user", "block", "alice"])
            .await
            .stdout
            .contains("revoked the grant")
    );
    folder.run(&["user", "unblock", "alice"]).await;
    eventually("it is revoked", async || {
        site.gateway.ping(&access).await.verdict() == (401, "revoked-token")
    })
    .await;
}

#[tokio::test]
async fn one_seats_token_is_replaced_alone_and_the_old_one_works_only_for_its_overlap() {
    let team = Team::start("").await;
    let other = team.folder.mint("other").await;
    let rotate = async |flags: &str| {
        team.run(&format!("seat rotate ci{flags}")).await;
        let token = team.folder.read("tokens/ci.token").trim().to_owned();
        assert_eq!(team.gateway.ping(&token).await.verdict(), SERVED);
        token
    };
    let second = rotate(" --overlap 1h").await;
    assert_eq!(team.gateway.ping(&team.ci).await.verdict(), SERVED);
    let third = rotate("").await;
    let fourth = rotate(" --overlap 1s").await;
    for token in [&team.ci, &second, &third] {
        team.refuses(token, "stale-generation").await;
    }
    assert_eq!(
        team.line_of(&team.gateway.ping(&second).await).await["token_of"]["user"],
        "seat:ci"
    );
    rotate(" --overlap 1h").await;
    team.run("seat revoke ci").await;
    team.refuses(&fourth, "stale-generation").await;
    assert_eq!(team.gateway.ping(&other).await.verdict(), SERVED);
    for line in [
        "seat rotate ci",
        "seat rotate nobody",
        "seat rotate --overlap 1h",
        "seat rotate other --overlap 1y",
    ] {
        assert_ne!(team.attempt(line).await.status, Some(0), "{line}");
    }
    let revoked = team.folder.read("tokens/ci.token");
    rotate(" --reinstate").await;
    team.refuses(revoked.trim(), "stale-generation").await;
}
