//! What a delegated token may do, and whose sessions and limits it uses.

use axum::response::IntoResponse;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::*;

#[tokio::test]
async fn a_tool_list_refuses_and_hides_all_else_with_or_without_rules() {
    for rules in ["", "[[route.rule]]\neffect = 'allow'"] {
        let site = Site::start(rules).await;
        site.upstream.script(|seen| {
            let result = json!({
                "tools": [{"name": "get_note"}, {"name": "get_mail"}, {"name": "delete_note"}],
                "prompts": [{"name": "get_note"}],
                "resources": [{"uri": "file:///get_note"}],
            });
            let reply = json!({"jsonrpc": "2.0", "id": seen.json()["id"], "result": result});
            Some(axum::Json(reply).into_response())
        });
        let parent = site.child(&site.seat, "ci", &["get_*"]).await;
        let child = site.child(&parent, "reviewer", &["*_note"]).await;
        let unlisted = site.child(&child, "helper", &[]).await;

        for token in [&child, &unlisted] {
            assert_eq!(site.reason_for(token, "get_note").await, "");
            for message in [
                tool_call("get_mail", json!({})),
                tool_call("delete_note", json!({})),
                tool_call("GET_NOTE", json!({})),
                rpc("prompts/get", json!({"name": "get_note"})),
                rpc("resources/read", json!({"uri": "file:///get_note"})),
                rpc("vendor/export", json!({})),
            ] {
                assert_eq!(site.reason(token, message).await, "not-delegated");
            }
            let lists = site.gateway.call(token, rpc("tools/list", json!({}))).await;
            let lists = &lists.json()["result"];
            assert_eq!(lists["tools"], json!([{"name": "get_note"}]));
            assert_eq!([&lists["prompts"], &lists["resources"]], [&json!([]); 2]);
        }
        let refused = site
            .gateway
            .call(&child, tool_call("get_mail", json!({})))
            .await;
        assert_eq!(
            (refused.status, &refused.json()["result"]["isError"]),
            (200, &json!(true))
        );
        let whole = site.child(&site.seat, "deputy", &[]).await;
        assert_eq!(
            site.reason(&whole, rpc("prompts/get", json!({"name": "a"})))
                .await,
            ""
        );
    }
}

#[tokio::test]
async fn a_name_that_a_caller_chooses_gains_nothing_and_escapes_nothing() {
    let site = Site::start(
        "rule = [\
           { effect = 'allow', tools = ['read', 'write'] }, \
           { effect = 'allow', tools = ['deploy'], when = 'caller.actor == \"release\"' }, \
           { effect = 'deny', tools = ['write'], when = 'caller.actor == \"intern\"' }]",
    )
    .await;
    let release = site.child(&site.seat, "release", &[]).await;
    let intern = site.child(&site.seat, "intern", &[]).await;
    let renamed = site.child(&intern, "senior", &[]).await;
    assert_eq!(site.reason_for(&release, "write").await, "");
    assert_eq!(site.reason_for(&renamed, "read").await, "");
    for (token, tool) in [
        (&release, "deploy"),
        (&intern, "write"),
        (&renamed, "write"),
    ] {
        assert_eq!(site.reason_for(token, tool).await, "denied-by-policy");
    }
}

#[tokio::test]
async fn a_session_belongs_to_the_token_and_not_to_its_name() {
    let site = Site::start("").await;
    let first = site.child(&site.seat, "ci", &[]).await;
    let namesake = site.child(&site.seat, "ci", &[]).await;
    let child = site.child(&first, "helper", &[]).await;
    let tokens = [&site.seat, &first, &namesake, &child];
    // One connection carries them all, so that what it remembers is tested too.
    let connection = client().build().unwrap();
    for owner in tokens {
        let opened = site.gateway.call(owner, rpc("initialize", json!({}))).await;
        for token in [owner].into_iter().chain(tokens) {
            let request = connection
                .post(site.gateway.mcp())
                .json(&rpc("ping", json!({})))
                .bearer_auth(token)
                .header("mcp-session-id", opened.header("mcp-session-id"));
            let before = site.upstream.count();
            let expected = if token == owner {
                SERVED
            } else {
                (404, "unknown-session")
            };
            assert_eq!(send(request).await.verdict(), expected);
            assert_eq!(site.upstream.count() - before, usize::from(token == owner));
        }
    }
}

#[tokio::test]
async fn agents_use_up_their_users_limits_and_nobody_elses() {
    let site = Site::start("[[route.limit]]\ntools = ['read']\nrequests = 2\nper = '1h'").await;
    for expected in ["", "", "rate-limited"] {
        let token = site.child(&site.seat, "fresh", &[]).await;
        assert_eq!(site.reason_for(&token, "read").await, expected);
    }
    assert_eq!(site.reason_for(&site.seat, "read").await, "rate-limited");
    let bob = site.gateway.folder.mint("bob").await;
    assert_eq!(site.reason_for(&bob, "read").await, "");
}

#[tokio::test]
async fn a_providers_own_actor_begins_the_chain_and_the_assertion_nests_it() {
    let issuer = Issuer::start().await;
    let site = Site::start(&format!(
        "assertion = true\n{}user_prefix = 'corp.'\n",
        issuer.table()
    ))
    .await;
    let audience = format!("{PUBLIC}/mcp");
    let jwt = |act| issuer.token_with("bob", &audience, json!({"act": act, "scope": "a b"}));
    let form = [("name", "reviewer"), ("scope", "a")];
    let token = delegate(&site.gateway, &jwt(json!({"sub": "planner"})), &form).await;

    assert_eq!(site.reason_for(&token, "read").await, "");
    let seen = site.upstream.last();
    assert_eq!(seen.header("x-auth-actor"), "planner/reviewer");
    assert_eq!(seen.header("x-auth-scopes"), "a");
    let assertion = seen.header("x-auth-assertion");
    let claims = URL_SAFE_NO_PAD.decode(assertion.split('.').nth(1).unwrap());
    let claims: Value = serde_json::from_slice(&claims.unwrap()).unwrap();
    assert_eq!(claims["sub"], seen.header("x-auth-user"));
    assert_eq!(
        claims["act"],
        json!({"sub": "reviewer", "act": {"sub": "planner"}})
    );

    let wider = exchange(&site.gateway, &token, &[("scope", "a b")]).await;
    assert_eq!(wider.text("error"), "invalid_scope");
    assert_eq!(
        site.reason_for(&jwt(json!("planner")), "read").await,
        "invalid-token"
    );
}
