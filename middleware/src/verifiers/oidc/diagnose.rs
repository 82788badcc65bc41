//! Tests an issuer's discovery, keys and introspection for `seatgate doctor`, without using the
//! verifier's caches.

use serde_json::{Map, Value};

use super::introspect::{Introspection, is_about_the_token};
use super::issuer::{Issuer, no_usable_key};
use crate::base::status::Finding;
use crate::outbound::client::Outage;
use crate::outbound::discovery::{ServerMetadata, well_known};

/// A token that no provider has issued.
const PROBE: &str = "seatgate-doctor-probe";

pub async fn run(
    issuer: &Issuer,
    introspection: Option<&Introspection>,
    checks_keys: bool,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let document = discovery(issuer, &mut findings).await;
    if issuer.discovers && document.is_none() {
        return findings;
    }
    if checks_keys {
        findings.push(
            keys(issuer, document.as_ref())
                .await
                .unwrap_or_else(|outage| outage.finding("keys")),
        );
    }
    if let Some(introspection) = introspection {
        let finding = introspect(issuer, introspection, document.as_ref()).await;
        findings.push(finding.unwrap_or_else(|outage| outage.finding("introspection")));
    }
    findings
}

/// Fetches the discovery document if the source uses one, and adds findings about it and about
/// clock skew.
async fn discovery(issuer: &Issuer, findings: &mut Vec<Finding>) -> Option<ServerMetadata> {
    let locator = &issuer.locator;
    let client = &issuer.client;
    // An issuer whose keys were handed over may be out of reach on purpose.
    if !issuer.fetches() {
        return None;
    }
    if !issuer.discovers {
        let keys_url = issuer.keys_url(None).ok().flatten()?;
        if let Ok(reply) = locator.get(client, &keys_url).await {
            findings.extend(reply.clock());
        }
        return None;
    }
    let found = locator.find(client).await;
    let clock = found.as_ref().ok().and_then(|(_, reply)| reply.clock());
    let found =
        found.and_then(|(document, reply)| Ok((issuer.accept_document(document)?, reply.url)));
    let document = match found {
        Ok((document, url)) => {
            findings.push(Finding::pass(
                "discovery",
                format!("{url} names the issuer {:?}", document.issuer()),
            ));
            findings.push(login(issuer, &document, &url));
            Some(document)
        }
        Err(outage) => {
            findings.push(outage.finding("discovery"));
            None
        }
    };
    findings.extend(clock);
    document
}

/// Checks that MCP clients can sign in by the document, which they look for under the issuer's own
/// URL.
fn login(issuer: &Issuer, document: &ServerMetadata, found_at: &url::Url) -> Finding {
    let has_pkce = document.lists("code_challenge_methods_supported", "S256") == Some(true);
    let is_public = issuer
        .locator
        .issuer
        .parse()
        .is_ok_and(|url| well_known(&url).contains(found_at));
    if document.text("authorization_endpoint").is_none() {
        Finding::pass(
            "login",
            "the issuer has no interactive login, so clients must bring a token",
        )
    } else if !has_pkce {
        let detail =
            "the issuer does not advertise PKCE with S256, so MCP clients refuse to sign in";
        let fix =
            "have it list S256 in code_challenge_methods_supported, or give clients their tokens";
        Finding::fail("login", detail, fix)
    } else if is_public {
        Finding::pass(
            "login",
            "clients can discover the authorization-code flow with PKCE",
        )
    } else {
        Finding::pass(
            "login",
            "the issuer offers PKCE; its public URL, which clients use, was not tried",
        )
    }
}

async fn keys(issuer: &Issuer, document: Option<&ServerMetadata>) -> Result<Finding, Outage> {
    let keys = match issuer.keys_url(document)? {
        Some(url) => issuer.locator.keys(&issuer.client, &url).await?.into(),
        None => issuer.keys.load_full(),
    };
    if keys.is_empty() {
        return Err(no_usable_key());
    }
    Ok(Finding::pass(
        "keys",
        format!("usable signing keys: {:?}", keys.ids()),
    ))
}

/// Introspects a made-up token, to check the client's credentials.
async fn introspect(
    issuer: &Issuer,
    introspection: &Introspection,
    document: Option<&ServerMetadata>,
) -> Result<Finding, Outage> {
    let reply = introspection.send(issuer, document, PROBE).await?;
    if !is_about_the_token(&reply)
        && reply.json::<Map<String, Value>>()?.get("active") == Some(&true.into())
    {
        return Err(Outage::new(
            "the provider calls a made-up token active",
            "check introspection_url",
        ));
    }
    Ok(Finding::pass(
        "introspection",
        format!(
            "the provider accepts the client {:?}",
            introspection.client.id
        ),
    ))
}
