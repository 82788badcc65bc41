//! Claims that are missing, cut short or of another shape.

use axum::{Json, Router};
use serde_json::json;

use super::*;
use crate::support::*;

const GUESTS: &str = "groups = [\"guests\"]";

#[tokio::test]
async fn a_group_claim_of_another_shape_passes_no_deny_rule() {
    let issuer = Issuer::start().await;
    for rule in [GUESTS, "when = '\"guests\" in caller.groups'"] {
        let (gateway, upstream) = start(&(all_but(rule) + &issuer.table())).await;
        for (claims, passes) in [
            (json!({"groups": {"guests": {"1": "example.test"}}}), false),
            (
                json!({"groups": [{"guests": {"1": "example.test"}}]}),
                false,
            ),
            (json!({"_claim_names": {"groups": "src1"}}), false),
            (
                json!({"_claim_names": {"groups": "src1"}, "groups": ["staff"]}),
                false,
            ),
            (json!({"hasgroups": true}), false),
            (
                json!({"groups": [{"value": "7", "display": "guests"}]}),
                false,
            ),
            (json!({"groups": {"names": ["guests"]}}), false),
            (json!({"groups": "staff,guests"}), false),
            (json!({"groups": "staff guests"}), false),
            (json!({"groups": "[\"guests\"]"}), false),
            (json!({"groups": ["Guests"]}), false),
            (json!({"groups": {"staff": {"1": "example.test"}}}), true),
            (json!({"groups": ["staff", "Domain Users", 7]}), true),
            (json!({"groups": "staff"}), true),
            (json!({"groups": []}), true),
        ] {
            let token = issuer.token_with("eve", AUDIENCE, claims.clone());
            assert_eq!(
                reaches(&gateway, &upstream, &token).await,
                passes,
                "{rule} {claims}"
            );
        }
    }
}

#[tokio::test]
async fn zitadels_roles_admit() {
    let issuer = Issuer::start().await;
    let (gateway, upstream) = start(&recipe_at("Zitadel", &issuer)).await;
    let roles = json!({"client_id": "CLIENT-ID", "urn:zitadel:iam:org:project:roles": {"mcp": {"1": "example.test"}}});
    assert_eq!(
        gateway
            .ping(&issuer.token_with("1", AUDIENCE, roles))
            .await
            .verdict(),
        SERVED
    );
    assert_eq!(upstream.last().header("x-auth-groups"), "mcp");
}

#[tokio::test]
async fn a_keycloak_token_without_roles_passes_no_deny_rule_and_explain_names_the_claim() {
    let issuer = Issuer::start().await;
    let (gateway, upstream) = start(&(all_but(GUESTS) + &recipe_at("Keycloak", &issuer))).await;
    let bare = issuer.token_with("1", AUDIENCE, json!({"preferred_username": "eve"}));
    assert!(!reaches(&gateway, &upstream, &bare).await);
    let roles =
        json!({"preferred_username": "pat", "realm_access": {"roles": ["default-roles-neo"]}});
    assert!(
        reaches(
            &gateway,
            &upstream,
            &issuer.token_with("2", AUDIENCE, roles)
        )
        .await
    );

    let report = output(
        &mut gateway.folder.command(&["explain", "--tool", "search"]),
        &bare,
    )
    .await
    .stdout;
    assert!(
        report.contains("`realm_access.roles` is not in the token"),
        "{report}"
    );
    assert!(report.contains("groups_claim"), "{report}");
}

#[tokio::test]
async fn seats_and_a_source_without_a_group_claim_are_known_to_have_no_groups() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let tables = format!(
        "{}{}groups_claim = []\n[seats]\nuser_prefix = \"seat.\"",
        all_but(GUESTS),
        issuer.table()
    );
    let folder = folder(&upstream, "", &tables);
    let seat = folder.mint("agent").await;
    let gateway = folder.serve().await;
    for token in [seat, issuer.token("alice", AUDIENCE)] {
        assert!(reaches(&gateway, &upstream, &token).await);
    }
}

#[tokio::test]
async fn a_denied_user_does_not_enter_by_a_token_without_her_name() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let gateway = folder(&upstream, "deny_users = [\"eve\"]", &issuer.table())
        .serve()
        .await;
    let nameless = issuer.token("id-eve", AUDIENCE);
    let named = |name: &str| {
        issuer.token_with(
            &format!("id-{name}"),
            AUDIENCE,
            json!({"preferred_username": name}),
        )
    };
    let as_client = issuer.token_with("", AUDIENCE, json!({"sub": null, "client_id": "app"}));
    for token in [&nameless, &named("eve"), &as_client] {
        assert_eq!(
            (gateway.ping(token).await.verdict(), upstream.count()),
            (NOT_ADMITTED, 0)
        );
    }
    let report = output(&mut gateway.folder.command(&["explain"]), &nameless)
        .await
        .stdout;
    assert!(
        report.contains("`preferred_username` is not in") && report.contains("user_claim"),
        "{report}"
    );

    let account = "system:serviceaccount:agents:planner";
    let own = issuer.token_with("indexer", AUDIENCE, json!({"client_id": "indexer"}));
    for (token, user) in [
        (named("pat"), "pat"),
        (own, "indexer"),
        (issuer.token(account, AUDIENCE), account),
    ] {
        assert_eq!(gateway.ping(&token).await.verdict(), SERVED, "{user}");
        assert_eq!(upstream.last().header("x-auth-user"), user);
    }
}

#[tokio::test]
async fn the_subject_is_a_user_id_only_at_an_issuer_that_announces_no_usernames() {
    let signer = Issuer::start().await;
    for (claims, verdict) in [
        (json!(["sub", "preferred_username"]), INVALID),
        (json!(["sub"]), SERVED),
    ] {
        let issuer = serve(|url| {
            let document = json!({"issuer": url, "jwks_uri": format!("{}/jwks", signer.url()), "claims_supported": claims});
            Router::new().fallback(async move || Json(document))
        })
        .await;
        let upstream = Upstream::start().await;
        let table = format!("[[oidc]]\nissuer = \"{}\"", issuer.url);
        let gateway = folder(&upstream, "deny_users = [\"id-eve\"]", &table)
            .serve()
            .await;
        let token = signer.token_with("id-pat", AUDIENCE, json!({"iss": issuer.url}));
        assert_eq!(
            (gateway.ping(&token).await.verdict(), upstream.count() > 0),
            (verdict, verdict == SERVED)
        );
    }
}

#[tokio::test]
async fn a_deny_rule_holds_for_a_name_in_another_case_or_left_out() {
    let issuer = Issuer::start().await;
    for rule in [
        "users = [\"pat@example.test\"]",
        "when = 'caller.user == \"pat@example.test\"'",
        "when = 'caller.id in [\"pat@example.test\"]'",
    ] {
        let (gateway, upstream) = start(&(all_but(rule) + &issuer.table())).await;
        for (subject, name, passes) in [
            ("1", Some("Pat@Example.test"), false),
            ("2", None, false),
            ("3", Some("Sam"), true),
        ] {
            let token = issuer.token_with(subject, AUDIENCE, json!({"preferred_username": name}));
            assert_eq!(
                reaches(&gateway, &upstream, &token).await,
                passes,
                "{rule} {name:?}"
            );
        }
    }
}

#[tokio::test]
async fn the_next_holder_of_an_okta_login_gets_neither_its_id_nor_its_session() {
    let issuer = Issuer::start().await;
    let (gateway, upstream) = start(&recipe_at("Okta", &issuer)).await;
    let token = |uid: Option<&str>| {
        issuer.token_with(
            "pat@example.test",
            AUDIENCE,
            json!({"uid": uid, "cid": "app"}),
        )
    };
    upstream.script(|_| {
        Some(axum::response::IntoResponse::into_response([(
            "mcp-session-id",
            "s1",
        )]))
    });
    let opened = gateway
        .call(&token(Some("00u1")), rpc("initialize", json!({})))
        .await;
    assert_eq!(
        ["user", "subject"].map(|name| upstream.last().header(&format!("x-auth-{name}"))),
        ["00u1"; 2]
    );
    let resume = |uid| {
        let request = post(&gateway.mcp(), rpc("ping", json!({}))).bearer_auth(token(uid));
        send(request.header("mcp-session-id", opened.header("mcp-session-id")))
    };
    assert_eq!(
        (
            resume(Some("00u2")).await.status,
            resume(None).await.status,
            upstream.count()
        ),
        (404, 401, 1)
    );
    assert_eq!(resume(Some("00u1")).await.status, 200);

    let own = issuer.token_with("0oa1", AUDIENCE, json!({"cid": "0oa1"}));
    assert_eq!(gateway.ping(&own).await.verdict(), SERVED);
    assert_eq!(upstream.last().header("x-auth-user"), "0oa1");
}

#[tokio::test]
async fn a_persons_permissions_at_auth0_are_not_their_clients_scopes() {
    let issuer = Issuer::start().await;
    for table in [
        issuer.table() + "scope_claim = [\"scope\", \"permissions\"]",
        recipe_at("Auth0", &issuer),
    ] {
        let (gateway, upstream) = start(&format!("required_scopes = [\"write\"]\n{table}")).await;
        let token = |scope: Option<&str>| {
            issuer.token_with(
                "auth0|1",
                AUDIENCE,
                json!({"scope": scope, "permissions": ["mcp:access", "write"]}),
            )
        };
        for scope in [Some("read"), None] {
            assert_eq!(
                (
                    gateway.ping(&token(scope)).await.verdict(),
                    upstream.count()
                ),
                ((403, "insufficient-scope"), 0)
            );
        }
        assert_eq!(gateway.ping(&token(Some("write"))).await.verdict(), SERVED);
    }
}

#[tokio::test]
async fn a_deny_condition_holds_in_another_case_and_after_a_rename() {
    let issuer = Issuer::start().await;
    let condition =
        r#"when = 'caller.user.endsWith("@ext.test") || caller.groups.exists(g, g == "guests")'"#;
    let (gateway, upstream) = start(&(all_but(condition) + &issuer.table())).await;
    for (subject, name, group, reached) in [
        ("1", "pat@corp.test", "Staff", true),
        ("2", "Sam@Ext.test", "Staff", false),
        ("3", "lee@corp.test", "Guests", false),
        ("1", "pat@ext.test", "Staff", false),
    ] {
        let token = issuer.token_with(
            subject,
            AUDIENCE,
            json!({"preferred_username": name, "groups": [group]}),
        );
        assert_eq!(
            reaches(&gateway, &upstream, &token).await,
            reached,
            "{name}"
        );
    }
}
