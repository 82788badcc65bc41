//! What a browser gets at the root and at a route's URL.

use crate::support::*;

const BROWSER: &str = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8";

async fn start(upstream: &Upstream, issuer: &Issuer) -> Gateway {
    let hidden = format!(
        "[[route]]\npath = '/payroll'\nupstream = '{}'\n",
        upstream.url()
    );
    Gateway::start(&format!(
        "{}title = 'Notes'\ndescription = 'Private notes'\n{hidden}{}",
        upstream.route(),
        issuer.table()
    ))
    .await
}

async fn open(gateway: &Gateway, path: &str, accept: &str) -> Reply {
    let url = format!("{}{path}", gateway.url);
    send(http().get(url).header("accept", accept)).await
}

#[tokio::test]
async fn a_browser_gets_pages_that_tell_a_stranger_only_what_this_is() {
    let upstream = Upstream::start().await;
    let issuer = Issuer::start().await;
    let gateway = start(&upstream, &issuer).await;

    let root = open(&gateway, "/", BROWSER).await;
    let route = open(&gateway, "/mcp", BROWSER).await;
    let unknown = open(&gateway, "/mpc", BROWSER).await;

    assert_eq!(root.verdict(), SERVED);
    assert_eq!(route.verdict(), (401, "missing-token"));
    assert_eq!(unknown.verdict(), (404, "not-found"));
    assert!(
        route
            .text
            .contains(&format!("seatgate login {}", gateway.mcp()))
    );
    for page in [&root, &route, &unknown] {
        assert_eq!(page.header("content-type"), "text/html; charset=utf-8");
        assert_eq!(page.header("cache-control"), "no-store");
        assert_eq!(page.header("x-frame-options"), "DENY");
        assert_eq!(page.header("set-cookie"), "");
        for secret in ["Notes", "Private notes", "payroll", "/oauth/account"] {
            assert!(!page.text.contains(secret), "{secret}: {page:?}");
        }
    }
    let challenge = open(&gateway, "/mcp", "*/*").await;
    assert!(route.header("www-authenticate").starts_with("Bearer "));
    assert_eq!(
        route.header("www-authenticate"),
        challenge.header("www-authenticate")
    );
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn clients_and_foreign_hosts_get_no_page() {
    let upstream = Upstream::start().await;
    let issuer = Issuer::start().await;
    let gateway = start(&upstream, &issuer).await;

    for accept in ["*/*", "text/event-stream", "application/json, text/html"] {
        for (path, status) in [("/", 404), ("/mcp", 401)] {
            let reply = open(&gateway, path, accept).await;
            assert_eq!(reply.status, status);
            assert!(reply.json()["error"].is_object());
        }
    }
    for path in ["/", "/mcp"] {
        let request = http().get(format!("{}{path}", gateway.url));
        let request = request.header("accept", BROWSER);
        let reply = send(request.header("host", "other.example")).await;
        assert_eq!(reply.verdict(), (403, "forbidden-host"));
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn an_empty_title_is_refused_with_the_fix() {
    let upstream = Upstream::start().await;
    let issuer = Issuer::start().await;
    let config = format!("{}title = ' '\n{}", upstream.route(), issuer.table());
    let output = Folder::with_config(&config).run(&["check"]).await;
    assert_eq!(output.status, Some(2));
    assert!(output.stderr.contains("title is empty: write one"));
}
