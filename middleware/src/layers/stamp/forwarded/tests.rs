use http::HeaderValue;
use std::net::SocketAddr;

use proptest::prelude::*;

use super::*;
use crate::base::resource::Resource;

const PROXY: &str = "10.0.0.1";

type Lines<'a> = &'a [(&'static str, &'a str)];

fn proxies() -> TrustedProxies {
    TrustedProxies::new(["10.0.0.0/8", " fd00::/8 "])
        .unwrap()
        .allowed_hosts(["Other.example.com"])
}

fn request(peer: Option<&str>, lines: &[(&'static str, impl AsRef<[u8]>)]) -> Request<()> {
    let mut request = Request::new(());
    if let Some(peer) = peer {
        request
            .extensions_mut()
            .insert(PeerAddress(peer.parse().unwrap()));
    }
    for (name, value) in lines {
        request
            .headers_mut()
            .append(*name, HeaderValue::from_bytes(value.as_ref()).unwrap());
    }
    request
}

fn stamped(mut request: Request<()>) -> Request<()> {
    let site = RequestOrigin::of(&Resource::parse("https://mcp.example.com/mcp").unwrap());
    let forwarded = proxies().resolve(request.headers(), peer_of(&request), site.as_ref());
    crate::layers::stamp::scrub::scrub(request.headers_mut());
    forwarded.write(&mut Writer::new(request.headers_mut()), None);
    request
}

#[test]
fn the_client_is_the_nearest_hop_that_is_not_trusted() {
    let xff = "x-forwarded-for";
    let standard = "forwarded";
    let endless = format!("1.1.1.1{}", ", 10.0.0.2".repeat(40));
    let cases: &[(Lines<'_>, &str)] = &[
        (&[], PROXY),
        (&[(xff, "6.6.6.6, 1.1.1.1,10.0.0.2")], "1.1.1.1"),
        (&[(xff, "6.6.6.6"), (xff, "1.1.1.1:4711")], "1.1.1.1"),
        (&[(xff, "::ffff:1.1.1.1, [::ffff:10.0.0.2]:80")], "1.1.1.1"),
        (&[(xff, "10.0.0.3, 10.0.0.2")], "10.0.0.3"),
        (&[(xff, "6.6.6.6, unknown, 10.0.0.2")], "10.0.0.2"),
        (&[(xff, "6.6.6.6,")], PROXY),
        (&[(xff, &endless)], "10.0.0.2"),
        (
            &[(
                standard,
                r#"for=6.6.6.6, For="[2001:db8::1]:_a";by=_b, for="[fd00::1]""#,
            )],
            "2001:db8::1",
        ),
        (&[(standard, r#"for="6.6.6.6, for=1.1.1.1"#)], "1.1.1.1"),
        (
            &[(standard, r#"for=1.1.1.1;host="a,for=6.6.6.6;b=""#)],
            "1.1.1.1",
        ),
        (
            &[(standard, r#"for=1.1.1.1;host="a,for=6.6.6.6;b=\"c""#)],
            PROXY,
        ),
        (&[(standard, "for=1.1.1.1;for=6.6.6.6")], PROXY),
        (&[(standard, "for=6.6.6.6, for=_hidden")], PROXY),
        (&[(standard, "for=6.6.6.6, proto=https")], PROXY),
        (&[(standard, "for=1.1.1.1"), (xff, "1.1.1.1")], "1.1.1.1"),
        (&[(standard, "for=6.6.6.6"), (xff, "1.1.1.1")], PROXY),
    ];
    for (lines, expected) in cases {
        let found = proxies().client_address(&request(Some("::ffff:10.0.0.1"), lines));
        assert_eq!(found, expected.parse().ok(), "{lines:?}");
    }
}

#[test]
fn a_proxy_may_name_the_scheme_the_port_and_a_host_that_is_served() {
    let proto = "x-forwarded-proto";
    let host = "x-forwarded-host";
    let port = "x-forwarded-port";
    let cases: &[(Lines<'_>, [&str; 3])] = &[
        (&[(proto, "https, HTTP")], ["http", "mcp.example.com", "80"]),
        (
            &[(proto, "javascript"), (host, "evil.example"), (port, "x")],
            ["https", "mcp.example.com", "443"],
        ),
        (
            &[(host, "other.example.COM"), (port, "8443")],
            ["https", "other.example.com:8443", "8443"],
        ),
        (
            &[(host, "mcp.example.com:1@evil.example")],
            ["https", "mcp.example.com", "443"],
        ),
        (
            &[
                (
                    "forwarded",
                    r#"for=1.1.1.1;host="other.example.com:81", for=10.0.0.2;proto=http"#,
                ),
                (port, "1"),
            ],
            ["https", "other.example.com:81", "81"],
        ),
        (
            &[
                ("forwarded", "for=1.1.1.1;proto=http"),
                ("x-forwarded-for", "1.1.1.1"),
            ],
            ["https", "mcp.example.com", "443"],
        ),
    ];
    for (lines, expected) in cases {
        let request = stamped(request(Some(PROXY), lines));
        assert_eq!(
            [proto, host, port].map(|name| &request.headers()[name]),
            *expected,
            "{lines:?}"
        );
    }
}

#[test]
fn without_a_peer_no_address_is_told() {
    let request = stamped(request(
        None,
        &[("x-forwarded-for", "6.6.6.6"), ("x-real-ip", "6.6.6.6")],
    ));
    assert_eq!(
        request.headers()["forwarded"],
        r#"proto=https;host="mcp.example.com""#
    );
    assert!(!format!("{request:?}").contains("6.6.6.6"));
}

#[test]
fn a_network_is_taken_only_where_its_meaning_is_plain() {
    for text in [
        "",
        "proxy.example.com",
        "10.0.0.1:80",
        "10.0.0.0/33",
        "10.0.0.1/8",
        "0.0.0.0/0",
        "::/0",
    ] {
        assert_eq!(
            TrustedProxies::new([text]).unwrap_err().setting(),
            "trusted_proxies",
            "{text}"
        );
    }
    assert!(network("::ffff:0:0/96").is_err());
    assert_eq!(
        network("::ffff:10.0.0.0/104").unwrap(),
        network("10.0.0.0/8").unwrap()
    );
}

fn forgery() -> impl Strategy<Value = Vec<u8>> {
    let pieces =
        "(for=|host=|proto=http|6\\.6\\.6\\.6|10\\.0\\.0\\.9|::1|[\\[\\]\",;:\\\\ _]){0,16}";
    prop_oneof![
        pieces.prop_map(String::into_bytes),
        prop::collection::vec(prop_oneof![32..127u8, 128u8..], 0..40)
    ]
}

fn stranger() -> impl Strategy<Value = IpAddr> {
    any::<IpAddr>().prop_filter("a proxy", |address| {
        !proxies()
            .networks
            .iter()
            .any(|network| network.contains(&address.to_canonical()))
    })
}

proptest! {
    #![proptest_config(crate::base::test_support::seeded())]

    #[test]
    fn nothing_that_a_client_writes_changes_its_address(
        client in stranger(), forged in forgery(), other in prop::option::of(forgery()),
        inner_proxies in 0..4usize, standard: bool, own_line: bool,
    ) {
        let node = SocketAddr::new(client, 4711);
        let (name, other_name, chain) = if standard {
            ("forwarded", "x-forwarded-for", format!("for=\"{node}\"{}", ",for=10.0.0.2".repeat(inner_proxies)))
        } else {
            ("x-forwarded-for", "forwarded", format!("{node}{}", ", fd00::2".repeat(inner_proxies)))
        };
        let mut lines = if own_line {
            vec![(name, forged), (name, chain.into_bytes())]
        } else {
            vec![(name, [&forged[..], b", ", chain.as_bytes()].concat())]
        };
        lines.extend(other.clone().map(|value| (other_name, value)));
        let request = request(Some(PROXY), &lines);
        let found = proxies().client_address(&request);
        prop_assert!(found == Some(client.to_canonical()) || (other.is_some() && found == PROXY.parse().ok()));
        prop_assert_eq!(proxies().client_address(&stamped(request)), found);
    }

    #[test]
    fn a_strangers_headers_count_for_nothing(peer in stranger(), forged in forgery()) {
        let peer = peer.to_string();
        let lines = ["forwarded", "x-forwarded-for", "x-forwarded-proto", "x_forwarded_host", "x-real-ip"]
            .map(|name| (name, forged.clone()));
        let [with, without] = [&lines[..], &[]].map(|lines| stamped(request(Some(&peer), lines)));
        prop_assert_eq!(with.headers(), without.headers());
    }
}
