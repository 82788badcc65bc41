//! GitLab and GitHub.

use serde_json::json;

use super::stand_in::Provider;
use super::*;
use crate::support::*;

#[tokio::test]
async fn gitlab_tokens_of_every_kind_name_their_owner() {
    let gitlab = Provider::start().await;
    let (gateway, upstream) =
        start(&format!("{}token_prefixes = [\"acme-\"]", gitlab.gitlab())).await;
    for token in [
        "glpat-classic",
        "glpat-cGF5bG9hZA.01.0w1a2b3c4",
        "acme-custom",
        &"0f".repeat(32),
    ] {
        gitlab.issue(token, "Alice", json!({"name": "Ada"}));
        assert_eq!(gateway.ping(token).await.verdict(), SERVED, "{token}");
        let stamps = ["user", "name", "source", "subject"]
            .map(|name| upstream.last().header(&format!("x-auth-{name}")));
        assert_eq!(
            stamps,
            ["Alice", "Ada", "gitlab-pat", &gitlab.url("/gitlab#42")]
        );
    }
    gitlab.issue(
        "glpat-bot",
        "project_7_bot_1a",
        json!({"bot": true, "name": "Ada"}),
    );
    assert_eq!(gateway.ping("glpat-bot").await.verdict(), SERVED);
    assert_eq!(upstream.last().header("x-auth-name"), "project_7_bot_1a");
    let whoami = send(
        http()
            .get(format!("{}/whoami", gateway.mcp()))
            .bearer_auth("glpat-classic"),
    )
    .await;
    assert!(
        whoami.text.contains("\"42\"") && whoami.text.contains(&gitlab.url("/gitlab")),
        "{whoami:?}"
    );
    gateway.event("no allowlist").await;
}

#[tokio::test]
async fn gitlab_refusals_and_dead_accounts_never_reach_the_upstream() {
    let gitlab = Provider::start().await;
    let (gateway, upstream) = start(&gitlab.gitlab()).await;
    gitlab.issue("glpat-scope", "alice", json!({"scope": "read_repository"}));
    gitlab.issue("glpat-blocked", "alice", json!({"state": "blocked"}));
    gitlab.issue("glpat-banned", "alice", json!({"state": "banned"}));
    gitlab.issue("glpat-stateless", "alice", json!({"state": null}));
    for token in ["unknown", "scope", "blocked", "banned", "stateless"] {
        assert_eq!(
            gateway.ping(&format!("glpat-{token}")).await.verdict(),
            INVALID,
            "{token}"
        );
    }
    assert!(gateway.ping("glpat-scope").await.text.contains("read_user"));
    assert_eq!((gitlab.requests.count(), upstream.count()), (5, 0));
}

#[tokio::test]
async fn allowlists_take_users_groups_on_any_page_and_subgroups() {
    let gitlab = Provider::start().await;
    let lists = "allow_users = [\"@ALICE\"]\nallow_groups = [\"Acme\", \"lab/*\"]";
    let (gateway, upstream) = start(&format!("{}{lists}", gitlab.gitlab())).await;
    let many: Vec<String> = (0..230)
        .map(|index| format!("g{index}"))
        .chain(["acme".to_owned()])
        .collect();
    for (name, changes, verdict) in [
        ("alice", json!({"scope": "read_user"}), SERVED),
        ("paged", json!({"groups": many}), SERVED),
        ("below", json!({"groups": ["lab/a/b"]}), SERVED),
        ("nobody", json!({}), NOT_ADMITTED),
        ("guest", json!({"groups": ["acme/guests"]}), NOT_ADMITTED),
        (
            "alike",
            json!({"groups": ["acme2", "labs/a", "x/acme"]}),
            NOT_ADMITTED,
        ),
        (
            "unreadable",
            json!({"groups": ["acme"], "scope": "read_user"}),
            NOT_ADMITTED,
        ),
    ] {
        gitlab.issue(&format!("glpat-{name}"), name, changes);
        assert_eq!(
            gateway.ping(&format!("glpat-{name}")).await.verdict(),
            verdict,
            "{name}"
        );
    }
    assert_eq!(upstream.count(), 3);
}

#[tokio::test]
async fn a_token_cannot_hide_its_groups_when_they_are_required() {
    let gitlab = Provider::start().await;
    let (gateway, upstream) = start(&format!("{}read_groups = true", gitlab.gitlab())).await;
    gitlab.issue(
        "glpat-narrow",
        "alice",
        json!({"groups": ["contractors"], "scope": "read_user"}),
    );
    assert_eq!(
        (
            gateway.ping("glpat-narrow").await.verdict(),
            upstream.count()
        ),
        (INVALID, 0)
    );
}

#[tokio::test]
async fn an_allowlist_alone_passes_on_one_group_for_each_entry() {
    let gitlab = Provider::start().await;
    let groups: Vec<String> = (0..900)
        .map(|index| format!("lab/team-{index}"))
        .chain(["acme".into()])
        .collect();
    gitlab.issue("glpat-busy", "alice", json!({"groups": groups}));
    let list = "allow_groups = [\"@Acme\", \"lab/*\", \"other\"]";
    for (keys, stamped) in [
        ("", "acme,lab/team-0".to_owned()),
        ("read_groups = true", groups.join(",")),
    ] {
        let (gateway, upstream) = start(&format!(
            "forward_groups = [\"*\"]\n{}timeout = \"1m\"\n{list}\n{keys}",
            gitlab.gitlab()
        ))
        .await;
        assert_eq!(gateway.ping("glpat-busy").await.verdict(), SERVED);
        assert_eq!(upstream.last().header("x-auth-groups"), stamped);
    }
}

#[tokio::test]
async fn only_a_rule_about_this_sources_groups_needs_them_all() {
    let gitlab = Provider::start().await;
    gitlab.issue(
        "glpat-narrow",
        "alice",
        json!({"groups": ["guests"], "scope": "read_user"}),
    );
    let table = format!(
        "[seats]\nuser_prefix = \"seat.\"\n{}allow_users = [\"alice\"]",
        gitlab.gitlab()
    );
    let rules = "[[route.rule]]\neffect = \"allow\"\n[[route.rule]]\neffect = \"deny\"";
    for (denied, verdict) in [
        ("groups = [\"guests\"]", INVALID),
        ("when = '\"guests\" in caller.groups'", INVALID),
        ("groups = [\"guests\"]\nsources = [\"seats\"]", SERVED),
        ("tools = [\"erase\"]", SERVED),
    ] {
        let (gateway, upstream) = start(&format!(
            "{rules}\n{denied}\n{table}\nallow_groups = [\"acme\"]"
        ))
        .await;
        assert_eq!(
            gateway.ping("glpat-narrow").await.verdict(),
            verdict,
            "{denied}"
        );
        assert_eq!(upstream.count() == 0, verdict == INVALID);
    }
    let (gateway, _upstream) = start(&format!("{rules}\ngroups = [\"guests\"]\n{table}")).await;
    gateway.event("a rule is about groups").await;
}

#[tokio::test]
async fn allow_clients_refuses_a_token_of_no_application() {
    let gitlab = Provider::start().await;
    let (gateway, upstream) =
        start(&format!("{}allow_clients = [\"ours\"]", gitlab.gitlab())).await;
    for (token, app, verdict) in [
        ("glpat-personal", None, NOT_ADMITTED),
        ("unprefixed-personal", None, NOT_ADMITTED),
        ("oauth-theirs", Some("theirs"), NOT_ADMITTED),
        ("oauth-ours", Some("ours"), SERVED),
    ] {
        gitlab.issue(token, "alice", json!({"app": app}));
        assert_eq!(gateway.ping(token).await.verdict(), verdict, "{token}");
    }
    assert_eq!(
        (
            upstream.count(),
            upstream.last().header("x-auth-client").as_str()
        ),
        (1, "ours")
    );
}

#[tokio::test]
async fn a_numeric_user_id_cannot_be_claimed_by_a_username() {
    let gitlab = Provider::start().await;
    let (gateway, upstream) = start(&format!(
        "{}user_claim = [\"id\"]\nallow_users = [\"alice\", \"7\"]",
        gitlab.gitlab()
    ))
    .await;
    gitlab.issue("glpat-alice", "alice", json!({}));
    gitlab.issue("glpat-seven", "7", json!({"id": 8}));
    assert_eq!(gateway.ping("glpat-alice").await.verdict(), SERVED);
    assert_eq!(gateway.ping("glpat-seven").await.verdict(), NOT_ADMITTED);
    assert_eq!(
        (
            upstream.count(),
            upstream.last().header("x-auth-user").as_str()
        ),
        (1, "42")
    );
}

#[tokio::test]
async fn github_admits_by_organization_and_team() {
    let github = Provider::start().await;
    let (gateway, upstream) = start(&format!(
        "{}allow_groups = [\"acme\", \"lab/core\"]",
        github.github()
    ))
    .await;
    let many: Vec<String> = (0..120)
        .map(|index| format!("lab/t{index}"))
        .chain(["lab/core".to_owned()])
        .collect();
    github.issue("ghp_member", "Octocat", json!({"groups": ["Acme"]}));
    github.issue("github_pat_team", "hubot", json!({"groups": many}));
    github.issue("gho_outsider", "eve", json!({"groups": ["lab"]}));
    for (token, verdict) in [
        ("ghp_member", SERVED),
        ("github_pat_team", SERVED),
        ("gho_outsider", NOT_ADMITTED),
        ("ghp_unknown", INVALID),
    ] {
        assert_eq!(gateway.ping(token).await.verdict(), verdict, "{token}");
    }
    assert_eq!(
        (
            upstream.count(),
            upstream.last().header("x-auth-source").as_str()
        ),
        (2, "github-pat")
    );
    assert!(
        github
            .requests
            .last()
            .header("user-agent")
            .starts_with("seatgate/")
    );
}

#[tokio::test]
async fn one_github_users_spent_quota_holds_up_nobody_else() {
    let github = Provider::start().await;
    let (gateway, _upstream) = start(&github.github()).await;
    github.issue("ghp_other", "bob", json!({}));
    let reset = (unix_time() + 600).to_string();
    github.fail(
        403,
        &[
            ("x-ratelimit-limit", "5000"),
            ("x-ratelimit-remaining", "0"),
            ("x-ratelimit-reset", &reset),
        ],
    );
    let reply = gateway.ping("ghp_busy").await;
    assert_eq!(reply.verdict(), UNAVAILABLE);
    assert!(reply.header("retry-after").parse::<u32>().unwrap() > 500);
    github.recover();
    assert_eq!(gateway.ping("ghp_other").await.verdict(), SERVED);
}

#[tokio::test]
async fn a_member_by_an_invited_group_counts_in_deny_rules_and_allowlists() {
    let gitlab = Provider::start().await;
    let below: Vec<String> = (0..150).map(|index| format!("acme/ext/{index}")).collect();
    let invited = [vec!["acme/ext".to_owned()], below].concat();
    gitlab.issue(
        "glpat-invited",
        "eve",
        json!({"groups": ["agency"], "invited": invited, "visible": ["acme"]}),
    );
    gitlab.issue(
        "glpat-project",
        "pat",
        json!({"groups": ["agency"], "visible": ["acme", "acme/ext"]}),
    );
    let rules = all_but("groups = [\"acme/ext\"]");
    let (gateway, upstream) = start(&format!("{rules}{}read_groups = true", gitlab.gitlab())).await;
    assert!(!reaches(&gateway, &upstream, "glpat-invited").await);
    assert!(reaches(&gateway, &upstream, "glpat-project").await);

    for entry in ["acme/ext", "acme/ext/149", "acme/*"] {
        let (gateway, upstream) =
            start(&format!("{}allow_groups = [\"{entry}\"]", gitlab.gitlab())).await;
        assert_eq!(
            (
                gateway.ping("glpat-project").await.verdict(),
                upstream.count()
            ),
            (NOT_ADMITTED, 0)
        );
        assert_eq!(
            gateway.ping("glpat-invited").await.verdict(),
            SERVED,
            "{entry}"
        );
    }
}

#[tokio::test]
async fn groups_that_are_not_read_or_not_all_checked_pass_no_deny_rule() {
    let gitlab = Provider::start().await;
    let visible: Vec<String> = (0..300).map(|index| format!("g{index}")).collect();
    gitlab.issue("glpat-busy", "alice", json!({"visible": visible}));
    for keys in ["", "read_groups = true\ntimeout = \"1m\""] {
        let rules = all_but("groups = [\"g299\"]");
        let (gateway, upstream) = start(&format!("{rules}{}{keys}", gitlab.gitlab())).await;
        assert!(!reaches(&gateway, &upstream, "glpat-busy").await, "{keys}");
    }
    assert!(gitlab.requests.count() < 80);
}

#[tokio::test]
async fn a_github_token_that_may_not_see_every_organization_passes_no_deny_rule() {
    let github = Provider::start().await;
    let rules = all_but("groups = [\"rival\"]");
    let (gateway, upstream) = start(&format!("{rules}{}read_groups = true", github.github())).await;
    for (token, headers, passes) in [
        ("github_pat_fine", json!({}), false),
        ("ghp_narrow", json!({"x-oauth-scopes": "user"}), false),
        (
            "gho_app",
            json!({"x-oauth-scopes": "read:org", "x-oauth-client-id": "app"}),
            false,
        ),
        (
            "ghp_saml",
            json!({"x-oauth-scopes": "read:org", "x-github-sso": "partial-results; organizations=1"}),
            false,
        ),
        (
            "ghp_classic",
            json!({"x-oauth-scopes": "gist, read:org"}),
            true,
        ),
    ] {
        github.issue(
            token,
            "eve",
            json!({"groups": ["acme"], "headers": headers}),
        );
        assert_eq!(reaches(&gateway, &upstream, token).await, passes, "{token}");
    }
}

#[tokio::test]
async fn a_github_token_stops_at_its_expiry_unless_that_is_wrongly_the_present() {
    let github = Provider::start().await;
    let (gateway, upstream) = start(&format!("{}stale_grace = \"1h\"", github.github())).await;
    let now = i64::try_from(unix_time()).unwrap();
    let ahead = |seconds: i64, zone: &str| {
        format!(
            "{} {zone}",
            jiff::Timestamp::from_second(now + seconds)
                .unwrap()
                .strftime("%Y-%m-%d %H:%M:%S")
        )
    };
    for (token, time) in [
        ("ghp_utc", ahead(6, "UTC")),
        ("ghp_offset", ahead(5 * 3600 + 6, "+0500")),
        ("github_pat_present", ahead(5 * 3600, "+0500")),
    ] {
        github.issue(
            token,
            "alice",
            json!({"headers": {"github-authentication-token-expiration": time}}),
        );
        assert_eq!(gateway.ping(token).await.verdict(), SERVED, "{token}");
    }
    github.fail(503, &[]);
    eventually("it has expired", async || {
        gateway.ping("ghp_utc").await.verdict() != SERVED
    })
    .await;
    let before = upstream.count();
    for token in ["ghp_utc", "ghp_offset"] {
        assert_eq!(
            (gateway.ping(token).await.verdict(), upstream.count()),
            ((401, "expired-token"), before)
        );
    }
    assert_eq!(gateway.ping("github_pat_present").await.verdict(), SERVED);
}
