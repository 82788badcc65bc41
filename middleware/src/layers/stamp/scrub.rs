//! Removes the client's headers that a backend could take for an identity or an address, or that
//! could make the next hop drop the stamp.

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

/// Families in which a proxy states the client's address, or the scheme, host or port that it
/// called.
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

/// The last words of vendors' headers for the client's address, such as `True-Client-IP` and
/// `X-ProxyUser-Ip`.
const ADDRESS_ENDS: &[&str] = &["clientip", "ip", "ipaddress", "ipv4", "ipv6", "realip"];

/// Last words that mark a forwarding header only if they stand alone or after one of [`OWNERS`]. So
/// `X-Url-Scheme` is removed, and `X-Database-Host` stays.
const PARTS: &[&str] = &[
    "addr", "address", "host", "https", "port", "proto", "protocol", "scheme", "ssl",
];
const OWNERS: &[&str] = &[
    "client", "http", "ip", "original", "proxy", "remote", "request", "source", "url", "x",
];

/// The headers that earlier stages have checked. Other spellings of them were not checked, and are
/// removed.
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

/// Removes the client's credentials, and every header that could pass for an identity or an
/// address.
pub(super) fn scrub(headers: &mut HeaderMap) {
    headers.remove(AUTHORIZATION);
    let mut unwanted = Vec::new();
    let mut has_our_cookie = false;
    for (name, value) in &*headers {
        if name == CONNECTION {
            // The next hop would drop every header that `Connection` names, even one of the stamp.
            // So those headers are dropped here, before the stamp is written.
            for named in value.as_bytes().split(|&byte| byte == b',') {
                if let Ok(named) = HeaderName::from_bytes(named.trim_ascii())
                    && !CHECKED.contains(&named.as_str())
                {
                    unwanted.push(named);
                }
            }
        }
        has_our_cookie |= name == COOKIE && is_sign_in_cookie(value.as_bytes());
        if is_dangerous(name.as_str()) {
            unwanted.push(name.clone());
        }
    }
    for name in unwanted {
        headers.remove(name);
    }
    if has_our_cookie {
        remove_sign_in_cookies(headers);
    }
}

/// Removes the cookies that signing in sets, and keeps all others.
fn remove_sign_in_cookies(headers: &mut HeaderMap) {
    let mut others = Vec::new();
    for line in headers.get_all(COOKIE) {
        for cookie in line.as_bytes().split(|&byte| byte == b';') {
            if !is_sign_in_cookie(cookie) {
                others.push(cookie.trim_ascii());
            }
        }
    }
    let line = others.join(&b"; "[..]);
    match HeaderValue::try_from(line) {
        Ok(line) if !line.is_empty() => headers.insert(COOKIE, line),
        _ => headers.remove(COOKIE),
    };
}

/// Returns whether a header of this name must not reach the service.
///
/// CGI, WSGI and PHP turn all punctuation into `_`, so to them `X_Auth.User` is `X-Auth-User`.
fn is_dangerous(name: &str) -> bool {
    // Nearly every request has these headers, so they skip the search through the lists.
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

/// Returns whether a backend could take a header of this name for the client's address, scheme,
/// host or port.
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
