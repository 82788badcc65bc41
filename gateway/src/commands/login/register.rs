//! Registering this program as a client, by RFC 7591.

use anyhow::{Context, bail};
use http::Request;
use http::header::{ACCEPT, CONTENT_TYPE};
use serde_json::{Value, json};

use super::discovery::Server;
use crate::client::provider::{printable, send};
use crate::error::UsageError;

/// The client's id, and a secret if the server insists on one. Without a `redirect` it is for the device flow.
pub async fn register(
    server: &Server,
    redirect: Option<&str>,
) -> anyhow::Result<(String, Option<String>)> {
    let issuer = printable(server.0.issuer());
    let Some(url) = server.0.text("registration_endpoint") else {
        bail!(UsageError::new(format!(
            "{issuer} registers no clients: pass --client-id"
        )));
    };
    let grant = if redirect.is_some() {
        "authorization_code"
    } else {
        "urn:ietf:params:oauth:grant-type:device_code"
    };
    let client = json!({
        "client_name": "Seatgate on the command line",
        "application_type": "native",
        "redirect_uris": redirect.as_slice(),
        "grant_types": [grant, "refresh_token"],
        "response_types": redirect.map(|_| "code").as_slice(),
        "token_endpoint_auth_method": "none",
    });
    let request = Request::post(url)
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json");
    let response = send(request.body(client.to_string().into_bytes())?).await?;
    let reply: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let text = |name: &str| reply[name].as_str().map(str::to_owned);
    let id = text("client_id")
        .filter(|_| response.status().is_success())
        .with_context(|| {
            let why = text("error_description")
                .or(text("error"))
                .unwrap_or_else(|| response.status().to_string());
            format!(
                "{issuer} did not register this client ({}): pass --client-id",
                printable(&why)
            )
        })?;
    Ok((id, text("client_secret")))
}
