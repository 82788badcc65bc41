//! What the upstream is told of the client's address, scheme, host and port.

use serde_json::json;

use crate::gateway::{SEATS, with_seat};
use crate::support::*;

const PUBLIC: &str =
    "public_url = \"https://mcp.example.com\"\nallowed_hosts = [\"other.example.com\"]\n";
const OURS: [&str; 6] = [
    "x-forwarded-for",
    "x-real-ip",
    "x-forwarded-proto",
    "x-forwarded-host",
    "x-forwarded-port",
    "forwarded",
];
#[rustfmt::skip]
const VENDORS: &[&str] = &[
    "True-Client-IP", "CF-Connecting-IP", "CF-Connecting-IPv6", "CF-Pseudo-IPv4", "CF-Visitor", "Client-IP",
    "X-Client-IP", "X-Cluster-Client-IP", "Fastly-Client-IP", "Fastly-SSL", "Fly-Client-IP", "X-Azure-ClientIP",
    "X-Envoy-External-Address", "X-Envoy-Internal", "CloudFront-Viewer-Address", "X-Original-Forwarded-For",
    "X-Original-Host", "X-Original-URL", "X-Forwarded", "Forwarded-For", "X-Forwarded-Ssl", "X-Forwarded-Scheme",
    "X-Forwarded-Prefix", "X-Url-Scheme", "X-Scheme", "X-Host", "Front-End-Https", "X-ARR-SSL", "X-Client-Port",
];

async fn seen(settings: &str, headers: &[(&str, &str)]) -> Seen {
    let upstream = Upstream::start().await;
    let (gateway, token) = with_seat(&format!("{PUBLIC}{settings}\n{}", upstream.route())).await;
    let request = post(&gateway.mcp(), rpc("ping", json!({}))).bearer_auth(&token);
    let request = headers.iter().fold(request, |request, (name, value)| {
        request.header(*name, *value)
    });
    assert_eq!(send(request).await.verdict(), SERVED);
    upstream.last()
}

#[tokio::test]
async fn a_client_cannot_choose_its_address_or_scheme_under_any_name() {
    let names = OURS.iter().chain(VENDORS);
    let names: Vec<String> = names
        .flat_map(|name| [name.to_string(), name.replace('-', "_")])
        .collect();
    let forged: Vec<_> = names
        .iter()
        .map(|name| (name.as_str(), "192.0.2.66"))
        .collect();
    for settings in ["", r#"trusted_proxies = ["10.0.0.0/8"]"#] {
        let seen = seen(settings, &forged).await;
        assert!(
            !format!("{:?}", seen.headers).contains("192.0.2.66"),
            "{:?}",
            seen.headers
        );
        let line = r#"for=127.0.0.1;proto=https;host="mcp.example.com""#;
        assert_eq!(
            OURS.map(|name| seen.header(name)),
            [
                "127.0.0.1",
                "127.0.0.1",
                "https",
                "mcp.example.com",
                "443",
                line
            ]
        );
    }
}

#[tokio::test]
async fn a_trusted_proxy_is_believed_but_not_what_it_passes_on() {
    let mut headers = vec![
        ("x-forwarded-for", "192.0.2.66"),
        (
            "x-forwarded-for",
            "192.0.2.66, [2001:db8::7]:4711, 10.1.2.3",
        ),
        ("x_forwarded_for", "192.0.2.66"),
        ("x-real-ip", "192.0.2.66"),
        ("x-forwarded-proto", "http"),
        ("x-forwarded-host", "other.example.com:8080"),
    ];
    headers.extend(VENDORS.iter().map(|name| (*name, "192.0.2.66")));
    let seen = seen(r#"trusted_proxies = ["127.0.0.1", "10.0.0.0/8"]"#, &headers).await;
    assert!(
        !format!("{:?}", seen.headers).contains("192.0.2.66"),
        "{:?}",
        seen.headers
    );
    let line = r#"for="[2001:db8::7]";proto=http;host="other.example.com:8080""#;
    assert_eq!(
        OURS.map(|name| seen.header(name)),
        [
            "2001:db8::7",
            "2001:db8::7",
            "http",
            "other.example.com:8080",
            "8080",
            line
        ]
    );
}

#[tokio::test]
async fn where_the_two_families_disagree_neither_is_believed() {
    let headers = [
        ("x-forwarded-for", "203.0.113.7"),
        ("forwarded", "for=192.0.2.66;proto=http"),
    ];
    let seen = seen(r#"trusted_proxies = ["127.0.0.1"]"#, &headers).await;
    assert_eq!(
        [
            seen.header("x-forwarded-for"),
            seen.header("x-forwarded-proto")
        ],
        ["127.0.0.1", "https"]
    );
}

#[tokio::test]
async fn a_backends_own_headers_pass_and_connection_cannot_remove_ours() {
    let kept = [
        "x-database-host",
        "x-email-address",
        "mcp-param-ip",
        "mcp-param-forwarded",
    ];
    let mut headers = kept.map(|name| (name, "kept")).to_vec();
    headers.push(("connection", "x-forwarded-for"));
    let seen = seen("", &headers).await;
    assert_eq!(kept.map(|name| seen.header(name)), ["kept"; 4]);
    assert_eq!(seen.header("x-forwarded-for"), "127.0.0.1");
}

#[tokio::test]
async fn a_network_that_cannot_be_meant_is_refused_with_its_fix() {
    for (network, fix) in [
        ("ingress", "10.0.0.0/8"),
        ("10.1.2.3/16", "10.1.0.0/16"),
        ("0.0.0.0/0", "list only"),
    ] {
        let route = crate::gateway::route_to("http://127.0.0.1:1/mcp");
        let folder = Folder::with_config(&format!(
            "trusted_proxies = [\"{network}\"]\n{route}{SEATS}"
        ));
        let output = folder.run(&["check"]).await;
        assert_eq!(output.status, Some(2));
        assert!(
            output.stderr.contains(network) && output.stderr.contains(fix),
            "{}",
            output.stderr
        );
    }
}
