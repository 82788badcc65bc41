//! The way from a bare 401 to an authorization server, walked through the public URL as a client walks it.

use std::time::Duration;

use reqwest::Client;
use rustls::CertificateError;
use seatgate::oauth::ProviderClient;
use seatgate::util::{certificate_error, http_client_builder, root_cause};
use seatgate::{Finding, ProviderSettings};
use serde_json::{Value, json};
use url::Url;

use super::Outcome;
use crate::client::endpoint::{body_of, ca_file};
use crate::client::provider::challenge_parameter;

const LARGEST_DOCUMENT: usize = 1 << 20;

/// Sends no credential, so it is safe wherever the public URL leads.
pub(super) async fn walk(resource: &str) -> Vec<Outcome> {
    let client = match http_client(resource) {
        Ok(client) => client,
        Err(error) => {
            return vec![Outcome::Skipped(
                "challenge",
                format!("there is no HTTP client: {error}"),
            )];
        }
    };
    let response = match client.post(resource).send().await {
        Ok(response) => response,
        Err(error) => return vec![unanswered(resource, error)],
    };
    if response
        .headers()
        .get("x-seatgate-reason")
        .is_none_or(|reason| reason != "missing-token")
    {
        let detail = format!(
            "{resource} answered {} to a call without a token, not the gateway's 401",
            response.status()
        );
        let fix = "have the ingress send this URL to the route's path with its Host and headers, or correct public_url";
        return vec![Outcome::Found(Finding::fail("challenge", detail, fix))];
    }
    let mut findings = vec![Finding::pass(
        "challenge",
        format!("{resource} asks for a token"),
    )];
    if let Some(url) = challenge_parameter(response.headers(), "resource_metadata") {
        findings.extend(metadata(&client, &url, resource).await);
    }
    findings.into_iter().map(Outcome::Found).collect()
}

/// A URL that leads nowhere from here is no fault: the gateway may not run yet, or sit behind an ingress.
fn unanswered(resource: &str, error: reqwest::Error) -> Outcome {
    let connected = !error.is_connect();
    let cause = root_cause(&error);
    // A private CA that this machine does not know may well be known to clients.
    let is_bad_certificate =
        certificate_error(&error).is_some_and(|error| *error != CertificateError::UnknownIssuer);
    let fix = if connected {
        "read the logs of the gateway and of the ingress"
    } else if is_bad_certificate {
        "serve a certificate that is valid for this name"
    } else {
        return Outcome::Skipped(
            "challenge",
            format!("{resource} cannot be reached from here ({cause}); is the gateway running?"),
        );
    };
    Outcome::Found(Finding::fail(
        "challenge",
        format!("{resource} gave no answer: {cause}"),
        fix,
    ))
}

async fn metadata(client: &Client, url: &str, resource: &str) -> Vec<Finding> {
    let document = document(client, url).await.unwrap_or_default();
    let named = document["resource"]
        .as_str()
        .and_then(|named| Url::parse(named).ok());
    if named.is_none() || named != Url::parse(resource).ok() {
        let fix = "have the ingress send this URL to the gateway as it does the route's own";
        return vec![Finding::fail(
            "metadata",
            format!("{url} does not describe {resource}"),
            fix,
        )];
    }
    let mut findings = vec![Finding::pass(
        "metadata",
        format!("{url} describes the route"),
    )];
    for issuer in document["authorization_servers"]
        .as_array()
        .into_iter()
        .flatten()
        .take(16)
        .filter_map(Value::as_str)
    {
        findings.push(authorization_server(issuer).await);
    }
    findings
}

/// A provider that clients cannot sign in at is no fault: its tokens may come another way, as Kubernetes' do.
async fn authorization_server(issuer: &str) -> Finding {
    const CHECK: &str = "sign-in";
    let mut settings = ProviderSettings::default();
    settings.allow_http = true;
    let found = async {
        ProviderClient::new(settings)
            .ok()?
            .discover(issuer)
            .await
            .ok()
    };
    let Some(document) = found.await else {
        return Finding::pass(
            CHECK,
            format!("{issuer} shows strangers here no metadata, so clients must bring a token"),
        );
    };
    if document.issuer() != issuer {
        let detail = format!(
            "the provider names the issuer {:?}, and the route {issuer:?}",
            document.issuer()
        );
        return Finding::fail(CHECK, detail, "set `issuer` to the provider's own spelling");
    }
    let has_pkce = document.lists("code_challenge_methods_supported", "S256") == Some(true);
    let way = match document.text("registration_endpoint") {
        _ if !has_pkce => "announces no PKCE, so clients must bring a token",
        None => "signs in clients that were registered with it, `seatgate login` among them",
        Some(endpoint) => match registration_status(endpoint).await {
            Some(401 | 403) => {
                "refuses anonymous registration from here, so it signs in only clients that were registered with \
                 it; with [sign_in], any client can sign in through the gateway"
            }
            Some(200 | 201 | 400) => "lets clients register and sign in",
            _ => "announces registration, but its endpoint gave no usable answer",
        },
    };
    Finding::pass(CHECK, format!("{issuer} {way}"))
}

/// Asks to register a client, and returns the status of the reply. The redirect URI has a fragment,
/// which RFC 6749 forbids. So a provider that lets strangers register answers 400 and stores
/// nothing.
async fn registration_status(endpoint: &str) -> Option<u16> {
    let metadata = json!({
        "client_name": "seatgate doctor",
        "redirect_uris": ["http://127.0.0.1/callback#invalid"],
        "token_endpoint_auth_method": "none",
    });
    let client = http_client(endpoint).ok()?;
    let request = client
        .post(endpoint)
        .header("content-type", "application/json");
    let response = request.body(metadata.to_string()).send().await.ok()?;
    Some(response.status().as_u16())
}

async fn document(client: &Client, url: &str) -> Option<Value> {
    let response = client.get(url).send().await.ok()?.error_for_status().ok()?;
    serde_json::from_slice(&body_of(response, LARGEST_DOCUMENT).await.ok()?).ok()
}

/// Creates an HTTP client for `url`, with short timeouts.
fn http_client(url: &str) -> anyhow::Result<Client> {
    let client = http_client_builder(&Url::parse(url)?, ca_file().as_deref())?
        .connect_timeout(Duration::from_secs(3))
        .timeout(Duration::from_secs(5))
        .build()?;
    Ok(client)
}
