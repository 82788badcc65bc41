//! Who gets in, and what the others are told.

use serde_json::json;

use super::{Mount, PUBLIC_MCP, everywhere};
use crate::support::*;

everywhere! {
    async fn a_jwt_and_a_seat_token_both_reach_the_service_under_their_own_name(mount: Mount) {
        let jwt = mount.jwt_with("u-1", json!({"preferred_username": "carol", "scope": "mcp:tools x", "azp": "app"}));
        assert_eq!(mount.ping(&jwt).await.verdict(), SERVED);
        let seen = mount.backend.last();
        for (name, value) in [
            ("x-auth-user", "carol"),
            ("x-preferred-username", "carol"),
            ("x-auth-subject", "u-1"),
            ("x-auth-issuer", mount.issuer.url()),
            ("x-auth-source", "oidc"),
            ("x-auth-scopes", "mcp:tools,x"),
            ("x-auth-client", "app"),
            ("x-auth-plane", ""),
            ("authorization", ""),
        ] {
            assert_eq!(seen.header(name), value, "{name}");
        }

        assert_eq!(mount.ping(&mount.alice).await.verdict(), SERVED);
        let seen = mount.backend.last();
        let stamps = ["x-auth-user", "x-auth-source", "x-auth-plane", "x-auth-generation"].map(|name| seen.header(name));
        assert_eq!(stamps, ["seat.alice", "seat-token", "test", "1"]);
    }

    async fn bad_credentials_get_their_named_refusal(mount: Mount) {
        let stranger = Issuer::start().await;
        let claims = json!({"iss": mount.issuer.url(), "scope": "mcp:tools"});
        let now = unix_time();
        let good = mount.jwt("carol");
        let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", good.split('.').nth(1).unwrap());
        for (token, verdict) in [
            (stranger.token_with("carol", PUBLIC_MCP, claims), (401, "invalid-token")),
            (stranger.token("carol", PUBLIC_MCP), (401, "invalid-token")),
            (unsigned, (401, "invalid-token")),
            (mount.jwt_with("carol", json!({"exp": now - 3600})), (401, "expired-token")),
            (mount.jwt_with("carol", json!({"exp": null})), (401, "invalid-token")),
            (mount.jwt_with("carol", json!({"nbf": now + 1800})), (401, "invalid-token")),
            (mount.jwt_with("carol", json!({"sub": null})), (401, "invalid-token")),
            (mount.jwt_with("carol", json!({"aud": "https://other.example/mcp"})), (401, "wrong-audience")),
            (mount.jwt_with("carol", json!({"aud": null})), (401, "wrong-audience")),
            (mount.jwt_with("carol", json!({"scope": "other"})), (403, "insufficient-scope")),
            (mount.jwt("shared"), (403, "unusable-identity")),
            (mount.jwt("seat.alice"), (403, "unusable-identity")),
            ("A".repeat(43), (401, "unknown-token")),
            (mount.alice[..mount.alice.len() - 1].to_owned(), (401, "malformed-token")),
            ("two words".to_owned(), (401, "malformed-token")),
            ("x".repeat(20_000), (401, "malformed-token")),
        ] {
            let reply = mount.refused(mount.post(rpc("ping", json!({}))).bearer_auth(&token)).await;
            assert_eq!(reply.verdict(), verdict, "{token:.200}");
            assert!(reply.header("www-authenticate").contains("error=") || verdict.1 == "unusable-identity");
            assert!(!reply.text.contains(&token));
        }
    }

    async fn only_one_bearer_header_counts_as_a_credential(mount: Mount) {
        let ping = || mount.post(rpc("ping", json!({})));
        let basic = mount.refused(ping().header("authorization", "Basic YTpi")).await;
        assert_eq!(basic.verdict(), (401, "missing-token"));
        let in_query = mount.refused(ping().query(&[("access_token", &mount.alice)])).await;
        assert_eq!(in_query.verdict(), (401, "missing-token"));
        let doubled = mount.refused(ping().bearer_auth(&mount.alice).bearer_auth(&mount.bob)).await;
        assert_eq!(doubled.verdict(), (400, "bad-request"));
        for method in [http::Method::GET, http::Method::DELETE] {
            assert_eq!(mount.refused(http().request(method, mount.mcp())).await.verdict(), (401, "missing-token"));
        }
        assert_eq!(send(ping().header("authorization", format!("bEARER  {}", mount.alice))).await.verdict(), SERVED);
    }

    async fn the_audience_may_stand_anywhere_in_a_list_and_in_any_case_of_host(mount: Mount) {
        for audience in [json!(["account", PUBLIC_MCP]), json!([PUBLIC_MCP, "account"]), json!("HTTPS://MCP.example.com/mc/mcp")] {
            assert_eq!(mount.ping(&mount.jwt_with("carol", json!({"aud": audience}))).await.verdict(), SERVED);
        }
    }

    async fn challenges_and_metadata_come_from_the_public_url_and_never_from_headers(mount: Mount) {
        let forged = mount.post("{}").header("x-forwarded-host", "evil.example").header("x-forwarded-proto", "http");
        let reply = mount.refused(forged).await;
        let path = "/.well-known/oauth-protected-resource/mc/mcp";
        let challenge = format!(r#"Bearer resource_metadata="{PUBLIC_MCP}/.well-known/oauth-protected-resource", scope="mcp:tools""#);
        assert_eq!((reply.verdict(), reply.header("www-authenticate")), ((401, "missing-token"), challenge.as_str()));

        let metadata = send(http().get(format!("{}{path}", mount.url))).await;
        assert_eq!(metadata.header("content-type"), "application/json");
        let expected = json!({
            "resource": PUBLIC_MCP,
            "authorization_servers": [mount.issuer.url()],
            "scopes_supported": ["mcp:tools"],
            "bearer_methods_supported": ["header"],
        });
        assert_eq!(metadata.json(), expected);
    }

    async fn a_step_up_names_the_held_and_the_missing_scopes(mount: Mount) {
        let reply = mount.ping(&mount.jwt_with("carol", json!({"scope": "email offline_access"}))).await;
        let challenge = reply.header("www-authenticate");
        assert!(challenge.contains(r#"error="insufficient_scope""#) && challenge.contains(r#"scope="email mcp:tools""#), "{challenge}");
    }

    async fn whoami_tells_the_caller_and_not_the_service(mount: Mount) {
        let whoami = || http().get(format!("{}/whoami", mount.mcp()));
        assert_eq!(mount.refused(whoami()).await.verdict(), (401, "missing-token"));
        let answer = send(whoami().bearer_auth(&mount.alice)).await.json();
        assert_eq!(answer["userId"], "seat.alice");
        assert_eq!(answer["identity"], json!({"source": "seat-token", "bound": false, "nodeId": null}));
        assert_eq!(mount.backend.count(), 0);
    }

    async fn stamps_stay_text_and_an_id_that_memory_core_cannot_take_is_mapped(mount: Mount) {
        let token = mount.jwt_with("a|1%\r\nX-Evil: é", json!({"preferred_username": "a@example.com"}));
        assert_eq!(mount.ping(&token).await.verdict(), SERVED);
        let seen = mount.backend.last();
        assert_eq!(seen.header("x-auth-subject"), "a|1%25%0D%0AX-Evil:%20%C3%A9");
        assert!(seen.header("x-preferred-username").starts_with("a-example.com--"));
        assert_eq!(seen.header("x-auth-user"), seen.header("x-preferred-username"));
    }

    async fn no_identity_header_of_the_clients_gets_through_and_none_of_ours_can_be_removed(mount: Mount) {
        let forged = [
            "X-Auth-User", "x_auth_user", "X.Auth.User", "X-Auth-Groups", "X-Auth-Agent", "X-Auth-Assertion",
            "X-Preferred-Username", "x_preferred_username", "X-Auth-Request-Preferred-Username", "X-Forwarded-User",
            "X-Forwarded-Email", "Remote-User", "REMOTE_USER", "X-Remote-User", "Cf-Access-Jwt-Assertion",
            "X-Goog-Authenticated-User-Email", "Proxy-Authorization", "Mcp_Session_Id", "X-Original-URL", "X-Original-URI", "X-User-Role", "SM_USER",
        ];
        let request = mount.post(rpc("ping", json!({}))).bearer_auth(&mount.alice).header("x-custom", "kept");
        let request = forged.iter().fold(request, |request, name| request.header(*name, "mallory"));
        assert_eq!(send(request.header("connection", "X-Auth-User, x-preferred-username")).await.verdict(), SERVED);
        let seen = mount.backend.last();
        assert!(seen.headers.values().all(|value| value != "mallory"), "{:?}", seen.headers);
        let left = ["x-auth-user", "x-preferred-username", "connection", "x-custom"].map(|name| seen.header(name));
        assert_eq!(left, ["seat.alice", "seat.alice", "", "kept"]);
    }
}
