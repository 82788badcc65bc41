//! Getting a token for each route by client credentials, or by an identity assertion.

use serde_json::{Value, json};

use super::upstream::Upstream;
use crate::sign_in::client_assertions::{ASSERTION_TYPE, fresh_claims};
use crate::support::*;

/// Returns tokens of the client `id`, which has the `keys` of an issuer and a seat that is new.
pub async fn by_key(gateway: &Gateway, keys: &Issuer, id: &str) -> Vec<String> {
    let mut tokens = Vec::new();
    for upstream in Upstream::ALL {
        let resource = format!("{}{}", gateway.url, upstream.path());
        let mut token = None;
        eventually("the gateway knows the seat", async || {
            let claims = fresh_claims(json!({"iss": id}), json!({}));
            let form = [
                ("grant_type", "client_credentials"),
                ("resource", &resource),
                ("client_assertion_type", ASSERTION_TYPE),
                (
                    "client_assertion",
                    &keys.token_with(id, &gateway.url, claims),
                ),
            ];
            let reply = send(endpoint(gateway).form(&form)).await;
            token = reply.json()["access_token"].as_str().map(str::to_owned);
            // On a busy machine a short seat expires first, and the cell then begins again.
            token.is_some() || reply.text.contains("expired-token")
        })
        .await;
        tokens.push(token.unwrap_or_default());
    }
    tokens
}

/// Returns tokens of `user`, about whom `issuer` asserts these `facts` to the client `editor`.
pub async fn by_assertion(
    gateway: &Gateway,
    issuer: &Issuer,
    user: &str,
    facts: Value,
) -> Vec<String> {
    let mut tokens = Vec::new();
    for upstream in Upstream::ALL {
        let resource = format!("{}{}", gateway.url, upstream.path());
        let target = json!({"client_id": "editor", "resource": resource});
        let claims = fresh_claims(facts.clone(), target);
        let assertion = issuer.typed_token("oauth-id-jag+jwt", user, &gateway.url, claims);
        let form = [
            ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"),
            ("assertion", &assertion),
        ];
        let request = endpoint(gateway).basic_auth("editor", Some("hush"));
        tokens.push(send(request.form(&form)).await.text("access_token"));
    }
    tokens
}

fn endpoint(gateway: &Gateway) -> reqwest::RequestBuilder {
    http().post(format!("{}/oauth/token", gateway.url))
}
