//! Replies of token and device endpoints, cut down to what a login uses.
//!
//! `openidconnect` fails on any member that is not as the standard has it, and most providers have one.

use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use openidconnect::HttpResponse;
use serde_json::{Value, json};

const TEXTS: [&str; 5] = [
    "refresh_token",
    "error",
    "error_description",
    "device_code",
    "user_code",
];
/// For a device code whose lifetime is not stated.
const USUAL_LIFETIME: u64 = 600;

/// `token_member` holds the token that the gateway will get.
pub(super) fn normalize(mut response: HttpResponse, token_member: &str) -> HttpResponse {
    let Ok(reply @ Value::Object(_)) = serde_json::from_slice(response.body()) else {
        return response;
    };
    let text = |name: &str| reply[name].as_str().filter(|text| !text.is_empty());
    let seconds = |name: &str| {
        let number = reply[name]
            .as_f64()
            .or_else(|| text(name)?.trim().parse().ok());
        number
            .filter(|seconds| *seconds >= 1.0)
            .map(|seconds| seconds as u64)
    };
    let mut used = json!({
        "access_token": text(token_member),
        "token_type": "bearer",
        "verification_uri": text("verification_uri").or(text("verification_url")),
        "expires_in": seconds("expires_in").or(text("device_code").map(|_| USUAL_LIFETIME)),
        "interval": seconds("interval").or(reply["interval"].as_u64()),
    });
    TEXTS.iter().for_each(|name| used[name] = text(name).into());
    used.as_object_mut()
        .into_iter()
        .for_each(|members| members.retain(|_, value| !value.is_null()));

    // GitHub refuses with a 200.
    if response.status().is_success() {
        *response.status_mut() = if text("error").is_some() {
            StatusCode::BAD_REQUEST
        } else {
            StatusCode::OK
        };
    }
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.map(|_| used.to_string().into_bytes())
}
