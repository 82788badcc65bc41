//! A token from signing in can do nothing that the same person's provider token could not.

use axum::Json;
use axum::response::{IntoResponse, Redirect};
use serde_json::Value;

use super::*;

const ALLOW_ALL: &str = "[[route.rule]]\neffect = 'allow'\n";
const DENIED: &str = "denied-by-policy";

fn deny(part: &str) -> String {
    format!("{ALLOW_ALL}[[route.rule]]\neffect = 'deny'\ntools = ['write']\n{part}\n")
}

fn allow_with(scope: &str) -> String {
    format!("[[route.rule]]\neffect = 'allow'\ntools = ['write']\nscopes = ['{scope}']\n")
}

/// Adds the route's audience to the claims of an access token.
fn ours(mut claims: Value) -> Option<Value> {
    claims["aud"] = RESOURCE.into();
    Some(claims)
}

impl Site {
    /// Calls the tool `write`. Returns "served", or why the upstream never saw the call.
    async fn try_write(&self, token: &str) -> String {
        let before = self.upstream.count();
        let reply = self
            .gateway
            .call(token, tool_call("write", json!({})))
            .await;
        let (_, reason) = reply.verdict();
        assert_eq!(
            self.upstream.count() - before,
            usize::from(reason.is_empty()),
            "{reply:?}"
        );
        if reason.is_empty() { "served" } else { reason }.to_owned()
    }

    fn providers_token(&self) -> String {
        self.provider.state().issued.last().unwrap().clone()
    }

    async fn is_turned_away(&self) -> bool {
        let reply = self.authorize(&[]).await;
        reply.status == 403 && reply.is_error_page()
    }
}

#[tokio::test]
async fn a_deny_rule_sees_the_scopes_and_roles_that_the_client_did_not_ask_for() {
    let unless = "[[route.rule]]\neffect = 'allow'\nwhen = '!(\"read-only\" in caller.scopes)'\n";
    for rules in [
        deny("scopes = ['read-only']"),
        deny("scopes = ['contractor']"),
        deny("when = 'caller.scopes.exists(s, s.startsWith(\"read-\"))'"),
        unless.to_owned(),
    ] {
        let site = Site::start(&rules, "scope_claim = ['scope', 'roles']", "").await;
        site.upstream.script(|seen| {
            let list = json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": "write"}]}});
            (seen.json()["method"] == "tools/list").then(|| Json(list).into_response())
        });
        for (claims, verdict) in [
            (
                json!({"scope": "openid read-only", "roles": ["contractor"]}),
                DENIED,
            ),
            (json!({"scope": null}), DENIED),
            (json!({"scope": "openid", "roles": ["staff"]}), "served"),
        ] {
            site.provider.state().access_claims = ours(claims.clone());
            let [access, _] = site.sign_in(&[]).await;
            assert_eq!(site.try_write(&site.providers_token()).await, verdict);
            assert_eq!(site.try_write(&access).await, verdict, "{rules} {claims}");
            let list = site
                .gateway
                .call(&access, rpc("tools/list", json!({})))
                .await;
            assert_eq!(list.text.contains("write"), verdict == "served");
        }
        assert_eq!(site.upstream.last().header("x-auth-scopes"), "");
    }
}

#[tokio::test]
async fn nobody_grants_themselves_a_scope_that_the_provider_withholds() {
    // Discovery lists `admin`, and does not list `root`.
    for (scope, is_opaque) in [("root", false), ("admin", false), ("admin", true)] {
        for is_required in [false, true] {
            let route = if is_required {
                format!("required_scopes = ['{scope}']\n")
            } else {
                allow_with(scope)
            };
            let site = Site::start(&route, "", "").await;
            site.provider.state().withheld = vec![scope];
            site.provider.state().omitted = vec!["scope"];
            site.provider.state().is_opaque = is_opaque;
            if is_required {
                assert!(site.is_turned_away().await, "{scope}");
            } else {
                let [access, _] = site.sign_in(&[("scope", scope)]).await;
                assert_eq!(site.try_write(&access).await, "insufficient-scope");
            }
        }
    }
}

#[tokio::test]
async fn a_declared_scope_is_described_and_comes_from_the_person_or_is_asked_of_the_provider() {
    let declared = "[[sign_in.scope]]\nname = 'notes'\ndescription = 'Change <your> notes'\n\
                    granted_by = 'person'\n[[sign_in.scope]]\nname = 'root'\n";
    let site = Site::start(&allow_with("notes"), "", declared).await;
    let asked = [("scope", "notes root")];
    let page = site.consent_page(&mut Browser::default(), &asked).await;
    assert!(
        page.text.contains("Change &#60;your&#62; notes"),
        "{}",
        page.text
    );
    for (withheld, scopes) in [(vec![], "notes,root"), (vec!["root", "notes"], "notes")] {
        site.provider.state().withheld = withheld;
        let [access, _] = site.sign_in(&asked).await;
        assert_eq!(site.try_write(&access).await, "served");
        assert_eq!(site.upstream.last().header("x-auth-scopes"), scopes);
    }

    let [access, _] = site.sign_in(&asked).await;
    assert_eq!(site.try_write(&access).await, "served");
    let folder = &site.gateway.folder;
    folder.write(
        "seatgate.toml",
        folder
            .read("seatgate.toml")
            .replace("'person'", "'provider'"),
    );
    site.gateway.event("reloaded the configuration").await;
    assert_eq!(site.try_write(&access).await, "insufficient-scope");
}

#[tokio::test]
async fn a_scope_that_the_providers_scope_implies_can_be_granted_alone() {
    let route = format!(
        "implied_scopes = {{ admin = ['notes'] }}\n{}",
        allow_with("notes")
    );
    let site = Site::start(&route, "", "").await;
    site.provider.state().access_claims = ours(json!({"scope": "admin"}));
    let [access, _] = site.sign_in(&[("scope", "notes")]).await;
    assert_eq!(site.try_write(&access).await, "served");
    assert_eq!(site.upstream.last().header("x-auth-scopes"), "notes");
}

#[tokio::test]
async fn a_scope_that_the_provider_withdraws_is_dropped_at_the_next_refresh() {
    for (is_opaque, omitted) in [
        (false, vec!["scope"]),
        (true, vec!["id_token"]),
        (true, vec!["scope"]),
    ] {
        let site = Site::start(&allow_with("admin"), "", "").await;
        site.provider.state().is_opaque = is_opaque;
        let asked = [("scope", "admin")];
        let [first, mut refresh] = site.sign_in(&asked).await;
        assert_eq!(site.try_write(&first).await, "served");
        site.provider.state().withheld = vec!["admin"];
        site.provider.state().omitted = omitted;
        // Many clients repeat their first request's scopes at every refresh.
        for changes in [&[][..], &asked] {
            let reply = site.refresh(&refresh, changes).await;
            let [access, next] = reply.pair();
            assert_eq!(site.try_write(&access).await, "insufficient-scope");
            assert!(reply.json()["scope"].is_null(), "{reply:?}");
            refresh = next;
        }
        assert_eq!(site.try_write(&first).await, "insufficient-scope");
    }
}

#[tokio::test]
async fn losing_a_required_scope_ends_the_grant() {
    let site = Site::start("required_scopes = ['admin']", "", "").await;
    let [access, refresh] = site.sign_in(&[]).await;
    site.provider.state().withheld = vec!["admin"];
    assert_eq!(
        site.refresh(&refresh, &[]).await.text("error"),
        "invalid_grant"
    );
    assert_eq!(site.refusal(&access).await, "revoked-token");
}

#[tokio::test]
async fn a_refresh_with_only_userinfo_judges_the_person_afresh() {
    let member = json!({"department": "it", "groups": ["staff"]});
    for (source, later) in [
        (
            "require_claims = { department = 'it' }",
            json!({"department": "sales"}),
        ),
        ("allow_groups = ['staff']", json!({"department": "it"})),
        (
            "allow_groups = ['staff']",
            json!({"preferred_username": null}),
        ),
    ] {
        let site = Site::start("", source, "").await;
        site.provider.state().is_opaque = true;
        site.provider.state().profile = Some(member.clone());
        let [_, refresh] = site.sign_in(&[]).await;
        site.provider.state().omitted = vec!["id_token"];
        let [access, refresh] = site.refresh(&refresh, &[]).await.pair();
        site.provider.state().profile = Some(later);
        let reply = site.refresh(&refresh, &[]).await;
        assert_eq!(reply.json()["error"], "invalid_grant", "{source}");
        assert_eq!(site.refusal(&access).await, "revoked-token");
    }
}

#[tokio::test]
async fn a_refresh_that_says_little_keeps_the_name_and_makes_the_groups_unknown() {
    let site = Site::start(&deny("groups = ['interns']"), "", "").await;
    site.provider.state().is_opaque = true;
    site.provider.state().claims = Some(json!({"groups": ["staff"]}));
    site.provider.state().profile = Some(json!({"preferred_username": null}));
    let [access, refresh] = site.sign_in(&[]).await;
    assert_eq!(site.try_write(&access).await, "served");
    site.provider.state().omitted = vec!["id_token"];
    let [access, _] = site.refresh(&refresh, &[]).await.pair();
    assert_eq!(site.try_write(&access).await, DENIED);
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    assert_eq!(site.upstream.last().header("x-auth-user"), "alice");
}

#[tokio::test]
async fn another_apis_permissions_and_scopes_do_not_count_here_and_realm_roles_do() {
    let other_api = "https://billing.example.com";
    let claims =
        json!({"permissions": ["enter"], "scope": "enter", "realm_access": {"roles": ["enter"]}});
    let elsewhere = "[[route]]\npath = '/other'\nupstream = 'http://127.0.0.1:7/'\naudiences = ['https://billing.example.com']\n";
    for (route, source, counts_anywhere) in [
        ("", "require_claims = { permissions = 'enter' }", false),
        (
            elsewhere,
            "require_claims = { permissions = 'enter' }",
            false,
        ),
        (
            "",
            "groups_claim = 'permissions'\nallow_groups = ['enter']",
            false,
        ),
        (
            "required_scopes = ['enter']",
            "scope_claim = 'permissions'",
            false,
        ),
        ("required_scopes = ['enter']", "", false),
        (
            "",
            "groups_claim = 'realm_access.roles'\nallow_groups = ['enter']",
            true,
        ),
    ] {
        let site = Site::start(route, source, "scopes = ['openid', 'enter']").await;
        site.provider.state().access_claims = ours(claims.clone());
        let [_, refresh] = site.sign_in(&[]).await;
        site.provider.state().access_claims.as_mut().unwrap()["aud"] = other_api.into();
        assert_eq!(site.is_turned_away().await, !counts_anywhere, "{source}");
        let refreshed = site.refresh(&refresh, &[]).await;
        assert_eq!(refreshed.status == 200, counts_anywhere, "{source}");
    }
}

#[tokio::test]
async fn an_id_token_adds_nothing_to_an_access_token_that_the_route_would_take() {
    let introspects = "client_id = 'gateway'\nclient_secret_file = 'client.secret'\n";
    for (is_opaque, keys) in [(false, ""), (true, introspects)] {
        let site = Site::start("", &format!("{keys}allow_groups = ['staff']"), "").await;
        site.provider.state().is_opaque = is_opaque;
        site.provider.state().claims = Some(json!({"groups": ["staff"]}));
        site.provider.state().access_claims = ours(json!({}));
        assert!(site.is_turned_away().await);
        assert_eq!(
            site.try_write(&site.providers_token()).await,
            "not-admitted"
        );
        site.provider.state().access_claims = ours(json!({"groups": ["staff"]}));
        let [access, _] = site.sign_in(&[]).await;
        assert_eq!(site.try_write(&access).await, "served");
    }
}

#[tokio::test]
async fn an_auth0_tenant_on_its_own_domain_is_a_public_issuer() {
    for (source, is_admitted) in [
        ("", false),
        ("allow_clients = ['gateway']", false),
        ("allow_users = ['alice']", true),
        ("allow_anyone = true", true),
    ] {
        let provider = Provider::start().await;
        let endpoint = format!("{}/mfa/challenge", provider.issuer.url());
        provider
            .issuer
            .announce(json!({"mfa_challenge_endpoint": endpoint}));
        provider.state().access_claims = ours(json!({"azp": "gateway"}));
        let site = Site::start_at(provider, Upstream::route, source, "", "").await;
        assert_eq!(site.is_turned_away().await, !is_admitted, "{source}");
        let verdict = if is_admitted {
            "served"
        } else {
            "not-admitted"
        };
        assert_eq!(site.try_write(&site.providers_token()).await, verdict);
        let doctor = site.gateway.folder.run(&["doctor"]).await;
        assert_eq!(
            doctor.stdout.contains("anyone can sign up"),
            !is_admitted,
            "{doctor:?}"
        );
    }
}

/// Starts a stand-in for a GitHub OAuth app or for GitLab, whose tokens have the scope `repo`.
async fn forge() -> Upstream {
    let forge = Upstream::start().await;
    forge.script(|seen| {
        let path = seen.uri.path();
        Some(if path.ends_with("/authorize") {
            let asked = form(seen.uri.query().unwrap());
            Redirect::to(&format!(
                "{}?code=c&state={}",
                asked["redirect_uri"], asked["state"]
            ))
            .into_response()
        } else if path.ends_with("token") {
            Json(json!({"access_token": "gho_alice", "scope": "repo"})).into_response()
        } else {
            let user = json!({"id": 7, "login": "alice", "username": "alice", "state": "active"});
            ([("x-oauth-scopes", "repo")], Json(user)).into_response()
        })
    });
    forge
}

#[tokio::test]
async fn people_from_gitlab_and_github_pass_no_deny_rule_and_get_no_scope_that_their_token_would_not()
 {
    let forge = forge().await;
    // GitLab's scopes are not read, so every deny rule on a scope applies.
    for (name, rules, verdict) in [
        ("github", deny("scopes = ['repo']"), DENIED),
        ("github", deny("scopes = ['gist']"), "served"),
        ("github", allow_with("admin"), "insufficient-scope"),
        ("github", allow_with("repo"), "served"),
        ("gitlab", deny("scopes = ['gist']"), DENIED),
        ("gitlab", allow_with("admin"), "insufficient-scope"),
    ] {
        let source = format!("user_prefix = 'o-'\n[{name}]\nurl = '{}'\n", forge.url());
        let site = Site::start(&rules, &source, &format!("source = '{name}'")).await;
        let [first, refresh] = site.sign_in(&[("scope", "admin repo")]).await;
        let [second, _] = site.refresh(&refresh, &[]).await.pair();
        for token in [first, second] {
            assert_eq!(site.try_write(&token).await, verdict, "{name} {rules}");
        }
    }
}

#[tokio::test]
async fn explain_says_how_a_person_can_get_the_scope_that_allows_a_tool() {
    for (declared, advice) in [
        (String::new(), "the provider must grant it"),
        (by_person("notes"), "sign in again and consent"),
    ] {
        let site = Site::start(&allow_with("notes"), "", &declared).await;
        site.upstream.script(|seen| {
            let result = match seen.json()["method"].as_str()? {
                "initialize" => json!({"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}),
                "tools/list" => json!({"tools": [{"name": "write", "inputSchema": {"type": "object"}}]}),
                _ => return None,
            };
            Some(Json(json!({"jsonrpc": "2.0", "id": seen.json()["id"], "result": result})).into_response())
        });
        for more in [&[][..], &["--tool", "write"]] {
            let output = site
                .gateway
                .folder
                .run(&[&["explain", "--as", "bob"], more].concat())
                .await;
            assert!(
                output.stdout.contains("the scope notes") && output.stdout.contains(advice),
                "{output:?}"
            );
            assert!(!output.stdout.contains("no rule allows it"), "{output:?}");
        }
    }
}

#[tokio::test]
async fn explain_and_replay_see_the_providers_scopes_as_the_gateway_did() {
    let site = Site::start(&deny("scopes = ['read-only']"), "", "").await;
    site.provider.state().access_claims = ours(json!({"scope": "read-only"}));
    let [access, _] = site.sign_in(&[]).await;
    assert_eq!(site.try_write(&access).await, DENIED);
    let folder = &site.gateway.folder;
    eventually("the call is recorded", async || {
        folder.read("audit.log").contains(DENIED)
    })
    .await;
    let explained = folder
        .run(&["explain", "--as", "alice", "--tool", "write"])
        .await;
    assert!(explained.stdout.contains(DENIED), "{explained:?}");
    let replayed = folder.run(&["check", "--replay", "audit.log"]).await;
    assert!(
        replayed.stdout.contains("1 unchanged, 0 lost, 0 gained"),
        "{replayed:?}"
    );
}

#[tokio::test]
async fn check_names_each_scope_that_nobody_who_signs_in_can_get() {
    let rules = ["notes", "root", "asked", "implied"]
        .map(allow_with)
        .concat();
    let config = format!(
        "[[route]]\npath = '/mcp'\nupstream = 'http://127.0.0.1:7/'\nrequired_scopes = ['mcp']\n\
         implied_scopes = {{ notes = ['implied'] }}\n{rules}[gitlab]\nurl = 'https://gitlab.example.com'\n\
         [sign_in]\nclient_id = 'gateway'\nscopes = ['asked']\n{}",
        by_person("notes")
    );
    let output = Folder::with_config(&config).run(&["check"]).await;
    let warnings = output
        .stdout
        .lines()
        .filter(|line| line.contains("nobody who signs in"));
    let named: Vec<_> = warnings.filter_map(|line| line.split('"').nth(1)).collect();
    assert_eq!(
        (output.status, named),
        (Some(0), vec!["mcp", "root"]),
        "{output:?}"
    );

    for (more, cause) in [
        (by_person("notes"), "declared twice"),
        (by_person("a b"), "is not a scope"),
    ] {
        let output = Folder::with_config(&format!("{config}{more}"))
            .run(&["check"])
            .await;
        assert!(
            output.status == Some(2) && output.stderr.contains(cause),
            "{output:?}"
        );
    }
}
