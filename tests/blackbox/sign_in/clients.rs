//! Who may be a client, and where its codes may go.

use axum::Json;
use axum::response::Redirect;
use axum::routing::get;

use super::*;

#[tokio::test]
async fn registration_takes_the_real_clients_addresses_and_no_lookalike() {
    let site = Site::start("", "", "allow_redirects = ['https://app.example.com/back']").await;
    let good = [
        "cursor://anysphere.cursor-mcp/oauth/callback",
        "https://claude.ai/api/mcp/auth_callback",
        "http://localhost:8787/callback",
        "https://chatgpt.com/connector/oauth/a_1",
        "https://vscode.dev/redirect",
        "http://[::1]/",
        "https://app.example.com/back",
    ];
    let reply = site
        .register(
            json!({"redirect_uris": good, "grant_types": ["urn:ietf:params:oauth:grant-type:device_code"]}),
        )
        .await;
    assert_eq!(
        (reply.status, &reply.json()["redirect_uris"]),
        (201, &json!(good))
    );
    for uri in [
        "https://evil.example/",
        "https://app.example.com/back/more",
        "https://app.example.com/x/../back",
        "JavaScript:alert(1)",
        " javascript:alert(1)",
        "java\tscript:alert(1)",
        "http://localhost@evil.example/",
        "http://localhost.evil.example/",
        "https://chatgpt.com/connector/oauth/../../x",
        "http://127.0.0.1/#x",
        "http://localhost\\@evil.example/",
    ] {
        let alone = site.register(json!({"redirect_uris": [uri]})).await;
        assert_eq!(alone.text("error"), "invalid_redirect_uri", "{uri}");
        let beside = site
            .register(json!({"redirect_uris": [uri, REDIRECT]}))
            .await;
        assert_eq!(beside.json()["redirect_uris"], json!([REDIRECT]), "{uri}");
        let client = beside.text("client_id");
        let asked = [("client_id", client.as_str()), ("redirect_uri", uri)];
        let page = site.consent_page(&mut Browser::default(), &asked).await;
        assert!(page.is_error_page(), "{uri}");
    }
    let large = site
        .register(json!({"redirect_uris": [REDIRECT], "client_name": "x".repeat(20_000)}))
        .await;
    assert_eq!(large.status, 400);
}

#[tokio::test]
async fn an_unchecked_client_or_address_is_never_redirected_to_and_a_loopback_port_may_change() {
    let site = Site::start("", "", "").await;
    let forged = site.client.replacen("sgd_e", "sgd_f", 1);
    let browser = &mut Browser::default();
    for change in [
        ("client_id", forged.as_str()),
        ("client_id", "unknown"),
        ("redirect_uri", "http://127.0.0.1:7/other"),
        ("redirect_uri", "https://claude.ai/api/mcp/auth_callback"),
        ("redirect_uri", "http://127.0.0.1:7/x/../callback"),
    ] {
        assert!(
            site.consent_page(browser, &[change, ("response_type", "token")])
                .await
                .is_error_page(),
            "{change:?}"
        );
    }
    let moved = ("redirect_uri", "http://127.0.0.1:8/callback");
    let code = &site.authorize(&[moved]).await.parameters()["code"];
    assert_eq!(site.redeem(code, &[]).await.text("error"), "invalid_grant");
    assert_eq!(site.redeem(code, &[moved]).await.status, 200);
}

#[tokio::test]
async fn an_address_that_is_no_longer_allowed_gets_no_code_from_a_flow_under_way() {
    let site = Site::start("", "", "allow_redirects = ['https://app.example.com/back']").await;
    let browser = &mut Browser::default();
    let client = site
        .register(json!({"redirect_uris": ["https://app.example.com/back"]}))
        .await
        .text("client_id");
    let callback = site
        .allow(browser, &[("client_id", &client), ("redirect_uri", "")])
        .await;
    let folder = &site.gateway.folder;
    folder.write(
        "seatgate.toml",
        folder
            .read("seatgate.toml")
            .replace("allow_redirects", "# allow_redirects"),
    );
    site.gateway.event("reloaded the configuration").await;
    assert!(browser.send(http().get(callback)).await.is_error_page());
}

#[tokio::test]
async fn a_listed_client_needs_its_secret() {
    let table = "[[sign_in.client]]\nid = 'reports'\nredirects = ['https://reports.example.com/']\nsecret_file = 'client.secret'";
    let site = Site::start("", "", table).await;
    let client = [("client_id", "reports"), ("redirect_uri", "")];
    let code = &site.authorize(&client).await.parameters()["code"];
    for (secret, status) in [("", 401), ("wrong", 401), ("hush", 200)] {
        assert_eq!(
            site.redeem(code, &[client[0], client[1], ("client_secret", secret)])
                .await
                .status,
            status
        );
    }
}

#[tokio::test]
async fn a_metadata_document_comes_only_from_a_listed_host_unredirected_small_and_with_allowed_addresses()
 {
    let certificate = Certificate::new();
    let fetches = Backend::default();
    let document = async |headers: http::HeaderMap, uri: http::Uri| {
        let own = format!("https://{}{uri}", headers["host"].to_str().unwrap());
        Json(json!({
            "client_id": if uri == "/other" { "https://claude.ai/x" } else { &own },
            "client_name": "Editor",
            "redirect_uris": [if uri == "/evil" { "https://evil.example/" } else { "http://127.0.0.1/callback" }],
            "padding": " ".repeat(if uri == "/large" { 20_000 } else { 0 }),
        }))
    };
    let unlisted = certificate.serve(fetches.router()).await;
    let elsewhere = unlisted.url.clone();
    let app = axum::Router::new()
        .route("/moved", get(async move || Redirect::temporary(&elsewhere)))
        .fallback(document);
    let listed = certificate.serve(app).await;
    let hosts = format!(
        "client_document_hosts = ['{}']",
        &listed.url["https://".len()..]
    );
    let site = Site::start_with(Upstream::route, "", &hosts, &certificate.pem()).await;

    let id = listed.url.clone() + "/client.json";
    let code = &site.authorize(&[("client_id", &id)]).await.parameters()["code"];
    assert_eq!(
        site.gateway
            .ping(
                &site
                    .redeem(code, &[("client_id", &id)])
                    .await
                    .text("access_token")
            )
            .await
            .verdict(),
        SERVED
    );
    assert_eq!(site.upstream.last().header("x-auth-client"), id);
    for id in ["/other", "/evil", "/large", "/moved"]
        .map(|path| listed.url.clone() + path)
        .into_iter()
        .chain([unlisted.url.clone() + "/c"])
    {
        let page = site
            .consent_page(
                &mut Browser::default(),
                &[("client_id", &id), ("redirect_uri", "")],
            )
            .await;
        assert!(page.is_error_page(), "{id}");
    }
    assert_eq!(fetches.count(), 0);
}

#[tokio::test]
async fn a_prefix_allows_the_paths_below_it_and_nothing_that_could_lead_out() {
    let site = Site::start(
        "",
        "",
        "allow_redirects = ['https://app.example.com/back/*']",
    )
    .await;
    for (end, status) in [
        ("/back/user-7", 201),
        ("/back/a/b.c", 201),
        ("/back", 400),
        ("/backdoor", 400),
        ("/back/../admin", 400),
        ("/back/..;/admin", 400),
        ("/back/..%2fadmin", 400),
        ("/back/%2e%2e/admin", 400),
        ("/back/x?next=https://evil.example", 400),
        (".evil.example/back/x", 400),
    ] {
        let uri = format!("https://app.example.com{end}");
        let reply = site.register(json!({"redirect_uris": [uri]})).await;
        assert_eq!(reply.status, status, "{uri}");
    }
    let config = site.gateway.folder.read("seatgate.toml");
    for bad in ["*", "/*", "/*/back", "/back?to=*", "/back/**"] {
        let folder = Folder::new();
        folder.write("client.secret", "hush");
        folder.write("seatgate.toml", config.replace("/back/*", bad));
        let done = folder.run(&["check"]).await;
        assert!(
            done.status == Some(2) && done.stderr.contains("wildcard"),
            "{bad}: {done:?}"
        );
    }
}

#[tokio::test]
async fn a_client_whose_document_cannot_be_had_signs_in_and_is_unknown_to_rules() {
    let certificate = Certificate::new();
    let fetches = Backend::default();
    let unlisted = certificate.serve(fetches.router()).await;
    let app = axum::Router::new().fallback(async || http::StatusCode::FORBIDDEN);
    let refusing = certificate.serve(app).await;
    // The gateway does not trust this one's certificate, so it cannot connect.
    let unreachable = Certificate::new().serve(fetches.router()).await;
    let host = |url: &str| url["https://".len()..].to_owned();
    let hosts = format!(
        "client_document_hosts = {:?}",
        [host(&refusing.url), host(&unreachable.url)]
    );
    let rules = "[[route.rule]]\neffect = 'allow'\n[[route.rule]]\neffect = 'deny'\ntools = ['write']\n\
                 when = 'caller.client == \"banned\"'\n";
    let route = |upstream: &Upstream| upstream.route() + rules;
    let site = Site::start_with(route, "", &hosts, &certificate.pem()).await;

    for url in [&unlisted.url, &refusing.url, &unreachable.url] {
        let id = format!("{url}/client.json");
        let client = [("client_id", id.as_str())];
        let elsewhere = [client[0], ("redirect_uri", "https://evil.example/")];
        let page = site.consent_page(&mut Browser::default(), &elsewhere).await;
        assert!(page.is_error_page(), "{id}");

        let code = &site.authorize(&client).await.parameters()["code"];
        let [_, refresh] = site.redeem(code, &client).await.pair();
        let [access, _] = site.refresh(&refresh, &client).await.pair();
        let read = site
            .gateway
            .call(&access, tool_call("read", json!({})))
            .await;
        assert_eq!(read.verdict(), SERVED);
        assert_eq!(site.upstream.last().header("x-auth-client"), "");
        let before = site.upstream.count();
        let write = site
            .gateway
            .call(&access, tool_call("write", json!({})))
            .await;
        assert_eq!(
            (write.verdict().1, site.upstream.count()),
            ("denied-by-policy", before)
        );
    }
    assert_eq!(fetches.count(), 0);

    let claimed = format!("{}/client.json", unlisted.url);
    site.reconfigure(
        "[sign_in]",
        &format!("allow_clients = ['{claimed}']\n[sign_in]"),
    )
    .await;
    assert_eq!(site.authorize(&[("client_id", &claimed)]).await.status, 403);
}

#[tokio::test]
async fn a_grant_keeps_the_client_authentication_that_it_was_issued_under() {
    let id = "https://reports.example.com/client";
    let table = format!(
        "[[sign_in.client]]\nid = '{id}'\nredirects = ['{REDIRECT}']\nsecret_file = 'client.secret'"
    );
    let site = Site::start("", "", &table).await;
    let public = [("client_id", id)];
    let code = &site.authorize(&public).await.parameters()["code"];
    let [_, refresh] = site
        .redeem(code, &[public[0], ("client_secret", "hush")])
        .await
        .pair();
    // Anyone can claim the id now, as that of a document.
    site.reconfigure(&table, "").await;
    assert_eq!(
        site.refresh(&refresh, &public).await.text("error"),
        "invalid_grant"
    );
}
