use super::*;
use crate::support::{SERVED, tool_call};

#[tokio::test]
async fn a_freed_login_is_not_given_to_someone_else() {
    for tables in ["", "[graph]"] {
        let site = Site::new().await;
        let folder = site.configure("", "", tables);
        assert_eq!(
            site.enter(&folder.serve().await, "1", "alice").await,
            "alice"
        );
        let restarted = folder.serve().await;
        assert_eq!(site.enter(&restarted, "2", "alice").await, TAKEN);
        assert_eq!(site.enter(&restarted, "2", "Alice").await, TAKEN);
        assert_eq!(site.enter(&restarted, "1", "alice").await, "alice");
        assert_eq!(folder.path("pins.sqlite").exists(), tables.is_empty());
    }
}

#[tokio::test]
async fn a_renamed_person_keeps_their_id_and_cannot_take_anothers_name() {
    let site = Site::new().await;
    let gateway = site
        .configure("", "profile = \"memory-core\"", "")
        .serve()
        .await;
    let id = site.enter(&gateway, "1", "a@example.com").await;
    assert_eq!(id, "a-example.com--08168cd80dfd534ab0f10af10f1303fe");
    assert_eq!(site.enter(&gateway, "1", "alice").await, id);
    assert_eq!(site.upstream.last().header("x-preferred-username"), id);
    assert_eq!(site.enter(&gateway, "2", "bob").await, "bob");
    assert_eq!(site.enter(&gateway, "1", "bob").await, TAKEN);
}

#[tokio::test]
async fn a_denied_person_who_renames_herself_stays_denied() {
    let site = Site::new().await;
    let gateway = site.configure("", "", "").serve().await;
    for (subject, name) in [("1", "eve"), ("2", "mallory"), ("2", "mal")] {
        site.enter(&gateway, subject, name).await;
    }
    let gateway = site
        .configure(r#"deny_users = ["eve", "mal"]"#, "", "")
        .serve()
        .await;
    assert_eq!(site.enter(&gateway, "1", "eva").await, DENIED);
    assert_eq!(site.enter(&gateway, "2", "molly").await, DENIED);
    assert_eq!(site.enter(&gateway, "3", "eva").await, "eva");
}

#[tokio::test]
async fn someone_who_was_only_seen_while_denied_stays_denied_and_holds_no_name() {
    let site = Site::new().await;
    let folder = site.configure(r#"deny_users = ["eve"]"#, "", "");
    assert_eq!(site.enter(&folder.serve().await, "1", "eve").await, DENIED);
    let restarted = folder.serve().await;
    assert_eq!(site.enter(&restarted, "1", "carol").await, DENIED);
    assert_eq!(site.enter(&restarted, "2", "carol").await, "carol");
}

#[tokio::test]
async fn a_deny_rule_follows_a_person_through_a_rename() {
    let site = Site::new().await;
    let rules =
        "[[route.rule]]\neffect = \"allow\"\n[[route.rule]]\neffect = \"deny\"\nusers = [\"eve\"]";
    let gateway = site.configure("", rules, "").serve().await;
    let call = async |subject, name| {
        gateway
            .call(&site.token(subject, name), tool_call("read", json!({})))
            .await
    };
    for name in ["eve", "eva"] {
        assert_eq!(
            call("1", name).await.verdict(),
            (200, "denied-by-policy"),
            "{name}"
        );
    }
    assert_eq!(site.upstream.count(), 0);
    assert_eq!(call("2", "bob").await.verdict(), SERVED);
}

#[tokio::test]
async fn a_refused_stranger_leaves_no_record() {
    let site = Site::new().await;
    let gateway = site
        .configure(r#"deny_users = ["eve"]"#, "", r#"allow_users = ["alice"]"#)
        .serve()
        .await;
    for (subject, name) in [("1", "bob"), ("2", "eve")] {
        assert_eq!(site.enter(&gateway, subject, name).await, DENIED);
    }
    let elsewhere =
        site.issuer
            .token_with("3", "api://other", json!({"preferred_username": "alice"}));
    assert_eq!(gateway.ping(&elsewhere).await.status, 401);
    assert!(site.accounts().await.is_empty());
}

#[tokio::test]
async fn a_new_prefix_or_claim_changes_nobodys_id() {
    let site = Site::new().await;
    assert_eq!(
        site.enter(&site.configure("", "", "").serve().await, "1", "alice")
            .await,
        "alice"
    );
    let gateway = site
        .configure("", "", "user_prefix = \"corp.\"\nuser_claim = [\"sub\"]")
        .serve()
        .await;
    assert_eq!(site.enter(&gateway, "1", "alice").await, "alice");
    assert_eq!(site.enter(&gateway, "2", "bob").await, "corp.2");
}

#[tokio::test]
async fn pins_can_be_turned_off() {
    let site = Site::new().await;
    let gateway = site.configure(r#"user_pins = "off""#, "", "").serve().await;
    for subject in ["1", "2"] {
        assert_eq!(site.enter(&gateway, subject, "alice").await, "alice");
    }
    assert!(!site.folder.path("pins.sqlite").exists());
}
