//! What a caller may read in an upstream's error page.

use std::io::Write;

use axum::response::IntoResponse;
use flate2::write::GzEncoder;
use http::StatusCode;
use serde_json::json;

use super::{SEATS, route_to, with_seat};
use crate::support::*;

/// The part that all the secrets of these tests have in common, in any spelling.
const MARK: &str = "hush";

/// Returns `text` as it came, and as servers of various kinds quote it.
fn spellings(text: &str) -> String {
    let decoded = text
        .replace("%2F", "/")
        .replace("%2B", "+")
        .replace("%26", "&");
    let encoded: String = url::form_urlencoded::byte_serialize(text.as_bytes()).collect();
    let html = decoded.replace('&', "&amp;").replace('/', "&#x2F;");
    let json = decoded.replace('&', "\\u0026").replace('/', "\\/");
    [text, &decoded, &encoded, &html, &json].join(" ")
}

#[tokio::test]
async fn no_secret_of_the_configuration_is_in_an_error_page_or_a_header() {
    let proxy = Upstream::start().await;
    proxy.script(|seen| {
        let names = [
            "authorization",
            "x-api-key",
            "proxy-authorization",
            "x-auth-assertion",
        ];
        let headers = names.map(|name| seen.header(name)).join(" ");
        let quoted = spellings(&format!("no route for {} with {headers}", seen.uri));
        let message = seen.json();
        let status = StatusCode::from_u16(message["id"].as_u64()? as u16).ok()?;
        let headers = [
            ("content-type", message["params"]["type"].as_str()?),
            ("x-query", &spellings(seen.uri.query()?)),
            ("x-key", &seen.header("x-api-key")),
            ("x-harmless", "kept"),
        ];
        let page = if status.is_success() {
            String::new()
        } else {
            format!("{quoted}; wrong password proxy-{MARK}")
        };
        Some((status, headers, page).into_response())
    });
    let route = route_to(&format!(
        "http://backend.invalid/path-{MARK}-0123456789/mcp?key=query%2F{MARK}%2B1%26&v=1"
    ));
    let folder = Folder::with_config(&format!(
        "{route}assertion = true\nupstream_bearer_file = 'bearer'\nupstream_proxy = '{}'\nupstream_proxy_credentials_file = 'proxy'\n\
         [[route.upstream_header]]\nname = 'X-Api-Key'\nvalue_file = 'key'\n{SEATS}",
        proxy.url().replace("/backend", "")
    ));
    folder.write("bearer", format!("bearer/{MARK}+="));
    folder.write("key", MARK);
    folder.write("proxy", format!("user:proxy-{MARK}"));
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;

    for (status, kind) in [
        (404, "text/html"),
        (500, "application/json"),
        (503, "text/event-stream"),
        (200, "application/json"),
    ] {
        let call =
            json!({"jsonrpc": "2.0", "id": status, "method": "ping", "params": {"type": kind}});
        let reply = gateway.call(&token, call).await;
        assert_eq!(reply.verdict(), (status, ""));
        let all = format!("{reply:?}");
        let basic = proxy.last().header("proxy-authorization");
        assert!(!all.contains(MARK), "{all}");
        assert!(!all.contains(&basic["Basic ".len()..]), "{all}");
        let assertion = proxy.last().header("x-auth-assertion");
        assert!(!all.contains(&assertion), "{all}");
        assert_eq!(reply.header("x-harmless"), "kept");
        let start = "no route for http://upstream/[redacted]/mcp?key=[redacted]&v=[redacted] with Bearer [redacted]";
        assert_eq!(reply.text.starts_with(start), status != 200, "{all}");
    }
}

#[tokio::test]
async fn a_key_in_the_query_is_not_in_the_status_line_or_the_page_that_quote_it() {
    let backend = serve_with("http", async |stream| {
        let mut raw = Raw(stream);
        let request = raw.until("\"ping\"").await;
        let target = request.split(' ').nth(1).unwrap();
        let reply = format!("HTTP/1.1 404 No {target}\r\nconnection: close\r\n\r\nNo {target}");
        tokio::io::AsyncWriteExt::write_all(&mut raw.0, reply.as_bytes())
            .await
            .unwrap();
    })
    .await;
    let route = route_to(&format!("{}/mcp?key={MARK}-1234", backend.url));
    let (gateway, token) = with_seat(&route).await;
    let body = rpc("ping", json!({})).to_string();
    let rest = format!(
        "connection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut client = Raw::send(&gateway.url, Raw::head(&token) + &rest).await;
    let reply = client.until_closed().await;
    assert!(reply.starts_with("HTTP/1.1 404 Not Found\r\n"), "{reply}");
    assert!(reply.ends_with("\r\nNo /mcp?key=[redacted]"), "{reply}");
}

#[tokio::test]
async fn an_error_page_is_asked_for_uncompressed_and_withheld_if_it_is_compressed_anyway() {
    let upstream = Upstream::start().await;
    // Without `Accept-Encoding`, RFC 9110 lets a server choose any coding.
    upstream.script(|seen| {
        let is_stubborn = seen.json()["params"]["stubborn"] == true;
        if seen.header("accept-encoding") == "identity" && !is_stubborn {
            return Some((StatusCode::NOT_FOUND, "no such page").into_response());
        }
        let mut page = GzEncoder::new(Vec::new(), flate2::Compression::none());
        page.write_all(b"no such page").unwrap();
        let headers = [("content-encoding", "gzip")];
        Some((StatusCode::NOT_FOUND, headers, page.finish().unwrap()).into_response())
    });
    let (gateway, token) = with_seat(&upstream.route()).await;
    for (stubborn, page) in [(false, "no such page"), (true, "")] {
        let request = post(&gateway.mcp(), rpc("ping", json!({"stubborn": stubborn})));
        let reply = send(
            request
                .bearer_auth(&token)
                .header("accept-encoding", "gzip"),
        )
        .await;
        assert_eq!((reply.status, reply.text.as_str()), (404, page));
        assert_eq!(reply.header("content-encoding"), "");
    }
}

#[tokio::test]
async fn a_call_from_an_allowed_page_passes_a_server_that_refuses_cross_site_requests() {
    let upstream = Upstream::start().await;
    // The rule of Go's `http.CrossOriginProtection`.
    upstream.script(|seen| match seen.header("sec-fetch-site").as_str() {
        "" | "same-origin" | "none" => None,
        _ => Some(StatusCode::FORBIDDEN.into_response()),
    });
    let origin = "https://app.example.com";
    let config = format!("allowed_origins = ['{origin}']\n{}", upstream.route());
    let (gateway, token) = with_seat(&config).await;
    let request = post(&gateway.mcp(), rpc("ping", json!({})))
        .bearer_auth(&token)
        .header("origin", origin)
        .header("sec-fetch-site", "cross-site")
        .header("sec-fetch-mode", "cors");
    assert_eq!(send(request).await.verdict(), SERVED);
    assert_eq!(upstream.last().header("sec-fetch-mode"), "");
}

#[tokio::test]
async fn of_an_error_page_over_64_kib_only_the_status_is_passed_on() {
    let upstream = Upstream::start().await;
    upstream.script(|seen| {
        let page = "x".repeat(seen.json()["params"]["size"].as_u64()? as usize);
        Some((StatusCode::INTERNAL_SERVER_ERROR, page).into_response())
    });
    let (gateway, token) = with_seat(&upstream.route()).await;
    for (size, passed) in [(64 << 10, 64 << 10), ((64 << 10) + 1, 0)] {
        let call = rpc("ping", json!({"size": size}));
        let reply = gateway.call(&token, call).await;
        assert_eq!((reply.verdict(), reply.text.len()), ((500, ""), passed));
    }
}
