//! Reads what a remote MCP server says about its authorization (RFC 9728).

use http::header::{ACCEPT, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderMap, Method, StatusCode};
use serde::Deserialize;
use url::Url;

use crate::base::scopes;
use crate::connections::reach::Reach;
use crate::outbound::client::Outage;

const WELL_KNOWN: &str = "/.well-known/oauth-protected-resource";
const PING: &str = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;
const MOST_SCOPES: usize = 128;

/// An MCP server's protected resource metadata.
#[derive(Deserialize)]
pub(super) struct ProtectedResource {
    #[serde(rename = "resource")]
    pub url: String,
    #[serde(default, rename = "authorization_servers")]
    pub issuers: Vec<String>,
    #[serde(default, rename = "scopes_supported")]
    pub scopes: Vec<String>,
}

/// Returns the metadata of `upstream`, or `None` if it publishes none.
pub(super) async fn discover(
    reach: &Reach,
    upstream: &Url,
) -> Result<Option<ProtectedResource>, Outage> {
    let challenge = challenge(reach, upstream).await;
    let mut places = Vec::new();
    if let Some(named) = parameter(&challenge, "resource_metadata") {
        places.push(reach.parse(named)?);
    }
    for path in [upstream.path().trim_end_matches('/'), ""] {
        let mut url = upstream.clone();
        url.set_path(&format!("{WELL_KNOWN}{path}"));
        url.set_query(None);
        if !places.contains(&url) {
            places.push(url);
        }
    }
    for url in places {
        let client = reach.client(&url)?;
        let get = client.call(Method::GET, &url, |request| {
            request.header(ACCEPT, "application/json")
        });
        let reply = get.await?;
        if matches!(reply.status.as_u16(), 429 | 502..=504) {
            return Err(reply.outage());
        }
        let Ok(mut resource) = reply.json::<ProtectedResource>() else {
            continue;
        };
        // Otherwise this server could have the gateway fetch a token that is meant for another.
        if !covers(&resource.url, upstream) {
            return Err(Outage::new(
                "the upstream's metadata is about another resource",
                "set `upstream` to the URL that the server names as its own",
            ));
        }
        if let Some(scopes) = parameter(&challenge, "scope") {
            resource.scopes = scopes.split_whitespace().map(str::to_owned).collect();
        }
        if resource.scopes.len() > MOST_SCOPES || scopes::check("scopes", &resource.scopes).is_err()
        {
            resource.scopes.clear();
        }
        return Ok(Some(resource));
    }
    Ok(None)
}

/// Returns the headers of the upstream's 401 to a ping without a token, or none.
async fn challenge(reach: &Reach, upstream: &Url) -> HeaderMap {
    let Ok(client) = reach.client(upstream) else {
        return HeaderMap::new();
    };
    let ping = client.call(Method::POST, upstream, |request| {
        request
            .header(CONTENT_TYPE, "application/json")
            .header(ACCEPT, "application/json, text/event-stream")
            .body(PING)
    });
    match ping.await {
        Ok(reply) if reply.status == StatusCode::UNAUTHORIZED => reply.headers,
        _ => HeaderMap::new(),
    }
}

/// Returns the parameter `name` of a challenge. URLs and scopes have no quotation mark to escape.
fn parameter<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    for line in headers.get_all(WWW_AUTHENTICATE) {
        let mut rest = line.to_str().unwrap_or_default();
        while let Some((before, after)) = rest.split_once('=') {
            let key = before.trim_end().rsplit([' ', ',']).next();
            let after = after.trim_start();
            let (value, tail) = match after.strip_prefix('"') {
                Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
                None => after.split_once([',', ' ']).unwrap_or((after, "")),
            };
            if key.is_some_and(|key| key.eq_ignore_ascii_case(name)) {
                return Some(value);
            }
            rest = tail;
        }
    }
    None
}

/// Whether `resource` is the URL of `upstream`, or of a folder above it.
fn covers(resource: &str, upstream: &Url) -> bool {
    let Ok(resource) = Url::parse(resource) else {
        return false;
    };
    let below = upstream
        .path()
        .strip_prefix(resource.path().trim_end_matches('/'));
    resource.origin() == upstream.origin()
        && below.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_resource_covers_only_its_own_origin_and_whole_segments() {
        let upstream = "https://a.example/v1/mcp".parse().unwrap();
        for own in [
            "https://a.example",
            "https://A.example/v1/",
            "https://a.example/v1/mcp/",
        ] {
            assert!(covers(own, &upstream), "{own}");
        }
        for other in [
            "https://b.example/v1/mcp",
            "https://a.example/v",
            "http://a.example",
            "",
        ] {
            assert!(!covers(other, &upstream), "{other}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_parameter_is_found_whatever_another_one_quotes(text in "(scope|[ ,=a-c]){0,12}", junk in "[ -~]{0,40}") {
            let mut headers = HeaderMap::new();
            let line = format!(r#"Bearer error="{text}", my_scope=x, Scope = "a b""#);
            headers.append(WWW_AUTHENTICATE, line.parse().unwrap());
            headers.append(WWW_AUTHENTICATE, junk.parse().unwrap());
            prop_assert_eq!(parameter(&headers, "scope"), Some("a b"));
            prop_assert_eq!(parameter(&headers, "resource_metadata"), None);
        }
    }
}
