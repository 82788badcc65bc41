//! Removing what a client sent that a backend could take for an identity or an address, or that could undo
//! a stamp.

use http::header::{AUTHORIZATION, CONNECTION, COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::base::headers::is_sign_in_cookie;

/// Families of headers in which this gateway or another proxy states an identity.
const FAMILIES: &[&str] = &[
    "auth-",
    "cf-access-",
    "impersonate-",
    "iv-",
    "ngrok-auth-",
    "oidc-",
    "remote-",
    "sm-user",
    "ssl-client-",
    "tailscale-",
    "teleport-",
    "x-amzn-mtls-",
    "x-amzn-oidc-",
    "x-appengine-user-",
    "x-auth-",
    "x-authenticated-",
    "x-authentik-",
    "x-consumer-",
    "x-credential-",
    "x-goog-authenticated-",
    "x-goog-iap-",
    "x-grafana-",
    "x-jwt-",
    "x-ms-client-principal",
    "x-ms-token-",
    "x-openwebui-user-",
    "x-pomerium-",
    "x-remote-",
    "x-ssl-client-",
    "x-token-",
    "x-user-",
    "x-vouch-",
    "x-webauth-",
];

const SINGLES: &[&str] = &[
    "authorization",
    "client-cert",
    "client-cert-chain",
    "gap-auth",
    "l5d-client-id",
    "private-token",
    "proxy-authorization",
    "x-access-token",
    "x-apigateway-api-userinfo",
    "x-client-cert",
    "x-email",
    "x-endpoint-api-userinfo",
    "x-groups",
    "x-id-token",
    "x-preferred-username",
    "x-seatgate-reason",
    "x-user",
    "x-userid",
    "x-userinfo",
    "x-username",
    // These make a backend see another method or path than the one that was checked.
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-rewrite-url",
    // These act on the next hop, or announce headers that arrive after the body.
    "connection",
    "proxy",
    "trailer",
];

/// Families in which a proxy states the client's address, or the scheme, host or port that it called.
const FORWARDING: &[&str] = &[
    "cf-connecting-",
    "cf-ip",
    "cf-visitor",
    "cloudfront-",
    "fastly-",
    "fly-",
    "front-end-https",
    "x-arr-",
    "x-azure-",
    "x-envoy-",
    "x-http-host-override",
    // Also `X-Original-URL` and its like, which override the path.
    "x-original-",
    "x-real-",
];

/// Vendors have names of their own for the address, and they end alike: `True-Client-IP`, `X-ProxyUser-Ip`.
const ADDRESS_ENDS: &[&str] = &["clientip", "ip", "ipaddress", "ipv4", "ipv6", "realip"];

/// These endings count only alone or after one of `OWNERS`: `X-Url-Scheme` goes, `X-Database-Host` stays.
const PARTS: &[&str] = &[
    "addr", "address", "host", "https", "port", "proto", "protocol", "scheme", "ssl",
];
const OWNERS: &[&str] = &[
    "client", "http", "ip", "original", "proxy", "remote", "request", "source", "url", "x",
];

/// These were checked in this spelling only.
const CHECKED: [&str; 9] = [
    "content-encoding",
    "content-length",
    "content-type",
    "last-event-id",
    "mcp-method",
    "mcp-name",
    "mcp-protocol-version",
    "mcp-session-id",
    "transfer-encoding",
];

pub(super) fn scrub(headers: &mut HeaderMap) {
    headers.remove(AUTHORIZATION);
    let mut doomed = Vec::new();
    let mut has_our_cookie = false;
    for (name, value) in &*headers {
        if name == CONNECTION {
            // The next hop would drop whatever it names. Doing it here leaves it nothing to do to a stamp.
            let named = value
                .as_bytes()
                .split(|&byte| byte == b',')
                .map(<[u8]>::trim_ascii);
            doomed.extend(
                named
                    .flat_map(HeaderName::from_bytes)
                    .filter(|name| !CHECKED.contains(&name.as_str())),
            );
        }
        has_our_cookie |= name == COOKIE && is_sign_in_cookie(value.as_bytes());
        doomed.extend(is_dangerous(name.as_str()).then(|| name.clone()));
    }
    for name in doomed {
        headers.remove(name);
    }
    if has_our_cookie {
        let all = headers
            .get_all(COOKIE)
            .iter()
            .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let others: Vec<&[u8]> = all
            .map(<[u8]>::trim_ascii)
            .filter(|cookie| !is_sign_in_cookie(cookie))
            .collect();
        match HeaderValue::try_from(others.join(&b"; "[..]))
            .ok()
            .filter(|line| !line.is_empty())
        {
            Some(line) => headers.insert(COOKIE, line),
            None => headers.remove(COOKIE),
        };
    }
}

/// CGI, WSGI and PHP turn all punctuation into `_`, so to them `X_Auth.User` is `X-Auth-User`.
fn is_dangerous(name: &str) -> bool {
    // Nearly every request has these, and they are spared the lists.
    if matches!(
        name,
        "host"
            | "accept"
            | "user-agent"
            | "content-type"
            | "content-length"
            | "mcp-protocol-version"
            | "mcp-session-id"
            | "mcp-method"
            | "mcp-name"
            | "accept-encoding"
            | "accept-language"
            | "sec-fetch-mode"
            | "x-request-id"
    ) {
        return false;
    }
    let is_odd = |char: char| !char.is_ascii_alphanumeric() && char != '-';
    if name.contains(is_odd) {
        let plain = name.replace(is_odd, "-");
        return is_dangerous(&plain) || CHECKED.contains(&plain.as_str());
    }
    SINGLES.contains(&name)
        || FAMILIES.iter().any(|family| name.starts_with(family))
        || is_forwarding(name)
}

fn is_forwarding(name: &str) -> bool {
    let mut words = name.rsplit('-');
    let last = words.next().unwrap_or_default();
    let ends_alike = ADDRESS_ENDS.contains(&last)
        || (PARTS.contains(&last) && words.next().is_none_or(|word| OWNERS.contains(&word)));
    // `Mcp-Param-Ip` mirrors a tool's argument.
    !name.starts_with("mcp-param-")
        && (ends_alike
            || name.contains("forwarded")
            || FORWARDING.iter().any(|family| name.starts_with(family)))
}
