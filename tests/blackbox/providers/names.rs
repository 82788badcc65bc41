//! Several sources at once: who gets a token, who gets a name, and who may enter.

use serde_json::json;

use super::stand_in::Provider;
use super::*;
use crate::support::*;

const LOCAL: &str = "[local_bearer]\ntoken_file = \"local.token\"\n";
const LOCAL_TOKEN: &str = "0123456789abcdef0123456789abcdef";

#[tokio::test]
async fn a_token_goes_to_one_provider_at_most() {
    let issuer = Issuer::start().await;
    let gitlab = Provider::start().await;
    let github = Provider::start().await;
    let tables = format!(
        "{}{}user_prefix = \"gl.\"\n{}user_prefix = \"gh.\"",
        issuer.table(),
        gitlab.gitlab(),
        github.github()
    );
    let upstream = Upstream::start().await;
    let gateway = folder(&upstream, "opaque_tokens = \"gitlab\"", &tables)
        .serve()
        .await;
    for (token, calls) in [
        (
            issuer
                .token_with("alice", AUDIENCE, json!({"exp": 1}))
                .as_str(),
            (0, 0),
        ),
        (
            &issuer.token_with("alice", AUDIENCE, json!({"iss": "urn:other"})),
            (0, 0),
        ),
        ("sgs_seat", (0, 0)),
        ("gldt-deploy", (0, 0)),
        ("ghr_refresh", (0, 0)),
        ("glpat-cGF5bG9hZA.01.0w1a2b3c4", (1, 0)),
        ("ghp_personal", (1, 1)),
        ("no.known.shape", (2, 1)),
    ] {
        assert_eq!(gateway.ping(token).await.status, 401, "{token}");
        assert_eq!(
            (gitlab.requests.count(), github.requests.count()),
            calls,
            "{token}"
        );
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_custom_prefix_keeps_a_token_from_other_providers_where_its_own_is_not_accepted() {
    let gitlab = Provider::start().await;
    let github = Provider::start().await;
    let (gateway, upstream) = start(&format!(
        "accept = [\"github\"]\n{}token_prefixes = [\"acme-\"]\n{}user_prefix = \"gh.\"",
        gitlab.gitlab(),
        github.github()
    ))
    .await;
    assert_eq!(gateway.ping("acme-personal").await.verdict(), INVALID);
    assert_eq!(
        (
            gitlab.requests.count(),
            github.requests.count(),
            upstream.count()
        ),
        (0, 0, 0)
    );
    github.issue("unprefixed", "alice", json!({}));
    assert_eq!(gateway.ping("unprefixed").await.verdict(), SERVED);
}

#[tokio::test]
async fn two_issuers_keep_their_users_apart() {
    let staff = Issuer::start().await;
    let guests = Issuer::start().await;
    let upstream = Upstream::start().await;
    let second = guests.table().replace("\"oidc\"", "\"guests\"") + "user_claim = \"sub\"\n";
    let tables = format!(
        "{}{second}user_prefix = \"guest.\"\nallow_users = [\"alice\", \"eve\"]",
        staff.table()
    );
    let gateway = folder(&upstream, "deny_users = [\"guest.eve\"]", &tables)
        .serve()
        .await;
    for (issuer, name, user) in [
        (&staff, "alice", "alice"),
        (&guests, "alice", "guest.alice"),
        (&staff, "eve", "eve"),
    ] {
        assert_eq!(
            gateway.ping(&issuer.token(name, AUDIENCE)).await.verdict(),
            SERVED
        );
        assert_eq!(upstream.last().header("x-auth-user"), user);
    }
    for (token, verdict) in [
        (guests.token("eve", AUDIENCE), NOT_ADMITTED),
        (guests.token("Alice", AUDIENCE), NOT_ADMITTED),
        (
            staff.token("guest.alice", AUDIENCE),
            (403, "unusable-identity"),
        ),
        (
            guests.token_with("alice", AUDIENCE, json!({"iss": staff.url()})),
            INVALID,
        ),
    ] {
        assert_eq!(gateway.ping(&token).await.verdict(), verdict);
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn deny_users_ignores_case_where_the_provider_does() {
    let gitlab = Provider::start().await;
    let upstream = Upstream::start().await;
    gitlab.issue("glpat-eve", "Eve", json!({}));
    let gateway = folder(&upstream, "deny_users = [\"@eve\"]", &gitlab.gitlab())
        .serve()
        .await;
    assert_eq!(
        (gateway.ping("glpat-eve").await.verdict(), upstream.count()),
        (NOT_ADMITTED, 0)
    );
}

#[tokio::test]
async fn deny_users_takes_an_id_before_or_after_its_mapping() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let denied =
        "deny_users = [\"b@example.com\", \"a-example.com--08168cd80dfd534ab0f10af10f1303fe\"]";
    let tables = format!("profile = \"memory-core\"\n{}", issuer.table());
    let gateway = folder(&upstream, denied, &tables).serve().await;
    for name in ["a@example.com", "b@example.com"] {
        assert_eq!(
            gateway.ping(&issuer.token(name, AUDIENCE)).await.verdict(),
            NOT_ADMITTED,
            "{name}"
        );
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_mistake_about_names_is_reported_on_its_own_line() {
    let upstream = Upstream::start().await;
    let gitlab = "[gitlab]\nurl = \"http://127.0.0.1:1\"\n";
    let issuer = "[[oidc]]\nissuer = \"http://127.0.0.1:1\"\n";
    for (top, tables, line, fix) in [
        (
            "deny_users = [\"eve\"]",
            format!("{gitlab}user_prefix = \"gl.\""),
            "deny_users",
            "\"gl.\"",
        ),
        ("", format!("[seats]\n{gitlab}"), "[gitlab]", "user_prefix"),
        (
            "",
            format!("{issuer}user_prefix = \"g\"\n{gitlab}user_prefix = \"gl\""),
            "\"gl\"",
            "begins with",
        ),
    ] {
        let folder = folder(&upstream, top, &tables);
        let config = std::fs::read_to_string(folder.path("seatgate.toml")).unwrap();
        let place = format!(
            "seatgate.toml:{}:",
            config.lines().position(|text| text.contains(line)).unwrap() + 1
        );
        let output = folder.run(&["check"]).await;
        assert_eq!(output.status, Some(2), "{output:?}");
        assert!(
            output.stderr.contains(&place) && output.stderr.contains(fix),
            "{place} {output:?}"
        );
    }
}

#[tokio::test]
async fn an_emptied_allowlist_admits_nobody() {
    let issuer = Issuer::start().await;
    let (gateway, upstream) = start(&format!("{}allow_users = []", issuer.table())).await;
    assert_eq!(
        (
            gateway
                .ping(&issuer.token("alice", AUDIENCE))
                .await
                .verdict(),
            upstream.count()
        ),
        (NOT_ADMITTED, 0)
    );
}

#[tokio::test]
async fn the_memory_core_profile_maps_odd_names_and_refuses_reserved_ones() {
    let issuer = Issuer::start().await;
    let (gateway, upstream) =
        start(&format!("profile = \"memory-core\"\n{}", issuer.table())).await;
    assert_eq!(
        gateway
            .ping(&issuer.token("a@example.com", AUDIENCE))
            .await
            .verdict(),
        SERVED
    );
    let mapped = upstream.last().header("x-preferred-username");
    assert_eq!(mapped, "a-example.com--08168cd80dfd534ab0f10af10f1303fe");
    for name in ["shared", "system", &mapped] {
        assert_eq!(
            gateway.ping(&issuer.token(name, AUDIENCE)).await.verdict(),
            (403, "unusable-identity")
        );
    }
    assert_eq!(upstream.count(), 1);
}

#[tokio::test]
async fn a_local_bearer_token_enters_with_or_without_a_name() {
    for (key, user) in [("", ""), ("user = \"me\"", "me")] {
        let upstream = Upstream::start().await;
        let folder = folder(&upstream, "", &format!("{LOCAL}{key}"));
        folder.write("local.token", format!("\u{feff}{LOCAL_TOKEN}\r\n"));
        let gateway = folder.serve().await;
        assert_eq!(
            (
                gateway.ping(&LOCAL_TOKEN[1..]).await.verdict(),
                upstream.count()
            ),
            (INVALID, 0)
        );
        assert_eq!(gateway.ping(LOCAL_TOKEN).await.verdict(), SERVED);
        assert_eq!(upstream.last().header("x-auth-user"), user);
    }
}

/// `check` is offline, so no host here is called.
#[tokio::test]
async fn an_unsafe_set_up_is_refused_with_its_fix() {
    let upstream = Upstream::start().await;
    let issuer = "[[oidc]]\nissuer = \"http://127.0.0.1:1\"\n";
    let gitlab = "[gitlab]\nurl = \"http://127.0.0.1:1\"\n";
    for (tables, fix) in [
        ("[gitlab]".to_owned(), "allow_anyone"),
        (
            "[github]\nurl = \"https://GitHub.com/\"".to_owned(),
            "allow_anyone",
        ),
        (
            "[[oidc]]\nissuer = \"http://auth.invalid\"".to_owned(),
            "allow_http",
        ),
        (format!("{issuer}{gitlab}"), "user_prefix"),
        (
            format!("{issuer}user_prefix = \"g\"\n{gitlab}user_prefix = \"gl\""),
            "begins with",
        ),
        (
            format!("{issuer}client_id = \"c\"\n{gitlab}user_prefix = \"gl.\""),
            "opaque_tokens",
        ),
        (format!("{issuer}validate = \"introspect\""), "client_id"),
        (format!("{issuer}ca_file = \"client.secret\""), "PEM"),
        (
            format!("{issuer}jwks_file = \"client.secret\""),
            "at its line 1",
        ),
        (format!("{issuer}allow_user = []"), "allow_users"),
        (
            format!("{gitlab}allow_anyone = true\nallow_users = [\"a\"]"),
            "contradicts",
        ),
        (format!("{gitlab}user_prefix = \"gl.\"\n{LOCAL}"), "alone"),
        (format!("profile = \"memory-core\"\n{LOCAL}"), "user ="),
    ] {
        let folder = folder(&upstream, "", &tables);
        folder.write("local.token", LOCAL_TOKEN);
        let output = folder.run(&["check"]).await;
        assert!(
            output.status == Some(2) && output.stderr.contains(fix),
            "{tables}\n{output:?}"
        );
    }
    let folder = Folder::new();
    let public = "listen = \"0.0.0.0:1\"\npublic_url = \"https://mcp.invalid\"";
    folder.write(
        "seatgate.toml",
        format!("{public}\n{}{LOCAL}", upstream.route()),
    );
    assert!(
        folder
            .run(&["check"])
            .await
            .stderr
            .contains("loopback only")
    );
}

#[tokio::test]
async fn a_name_that_memory_core_trusts_needs_to_be_listed() {
    let issuer = Issuer::start().await;
    for (keys, verdict) in [
        ("", (403, "unusable-identity")),
        ("allow_users = [\"tobiu\"]", SERVED),
    ] {
        let (gateway, upstream) = start(&format!(
            "profile = \"memory-core\"\n{}{keys}",
            issuer.table()
        ))
        .await;
        assert_eq!(
            gateway
                .ping(&issuer.token("tobiu", AUDIENCE))
                .await
                .verdict(),
            verdict
        );
        assert_eq!(upstream.count(), usize::from(verdict == SERVED));
    }
}
