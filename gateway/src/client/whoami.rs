//! Asks a gateway's `whoami` endpoint what it makes of a token.

use http::StatusCode;
use serde_json::Value;

use super::endpoint::{Endpoint, body_of};
use super::provider::TIMEOUT;

/// The header in which the gateway names its reason for a refusal.
pub const REASON_HEADER: &str = "x-seatgate-reason";
const LARGEST_ANSWER: usize = 1 << 20;

/// What a route said about a token.
pub enum Whoami {
    /// The route accepts the token. The value is its JSON description of the caller.
    Accepted(Value),
    /// The gateway refuses the token, with this message.
    Refused(String),
    /// The route could not be asked, or is not served by Seatgate.
    Unknown,
}

/// Sends `token` to the `whoami` endpoint of `route`.
pub async fn ask(route: &Endpoint, token: &str) -> Whoami {
    let Ok(client) = route.client() else {
        return Whoami::Unknown;
    };
    let request = client
        .get(format!("{route}/whoami"))
        .bearer_auth(token)
        .timeout(TIMEOUT);
    let Ok(response) = request.send().await else {
        return Whoami::Unknown;
    };
    let status = response.status();
    let is_refusal = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
        && response.headers().contains_key(REASON_HEADER);
    let body = body_of(response, LARGEST_ANSWER).await.unwrap_or_default();
    let answer = serde_json::from_slice::<Value>(&body);
    if is_refusal {
        let answer = answer.unwrap_or_default();
        return Whoami::Refused(
            answer["error"]["message"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
        );
    }
    match answer {
        Ok(answer) if status.is_success() => Whoami::Accepted(answer),
        _ => Whoami::Unknown,
    }
}
