//! Sends one HTTP request to the gateway with the current token.
//!
//! A request is repeated only when it cannot have run: after a 401 or a refused session, or when no
//! connection was made.

use std::time::Duration;

use bytes::Bytes;
use http::header::ACCEPT;
use http::{HeaderMap, Method, StatusCode};
use reqwest::{Client, Response};
use seatgate::util::protocol::SESSION_ID;
use seatgate::util::root_cause;
use secrecy::{ExposeSecret, SecretString};
use tokio::time::{sleep, timeout};

use crate::client::credential::{Credential, TokenError};
use crate::client::endpoint::Endpoint;
use crate::client::whoami::REASON_HEADER;
use crate::error::describe;

/// The pauses between attempts, which add up to 3 s. They bridge a rotation, which reaches the
/// token file and the gateway at different moments and in either order.
const PAUSES_IN_MILLISECONDS: [u64; 6] = [50, 150, 300, 500, 1000, 1000];

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The HTTP client for one route of a gateway.
#[derive(Clone)]
pub struct GatewayClient {
    endpoint: Endpoint,
    http: Client,
    credential: Credential,
}

/// The reason why a request got no response. The text is for the MCP client, and says whether the
/// call may have run.
#[derive(Debug, thiserror::Error)]
pub enum SendError {
    #[error("Nothing was sent: {}.", describe(.0))]
    NoToken(#[source] TokenError),
    #[error("Nothing was sent: cannot reach {url}: {}.", root_cause(.source))]
    Unreachable { url: String, source: reqwest::Error },
    #[error(
        "{url} gave no answer: {}. The call may have taken effect: check before repeating it.",
        root_cause(&**.source)
    )]
    NoAnswer { url: String, source: BoxError },
}

impl GatewayClient {
    /// Creates a client for `endpoint`, without using the network.
    ///
    /// # Errors
    ///
    /// Fails if no CA certificates can be loaded for an https URL.
    pub fn new(endpoint: Endpoint, credential: Credential) -> anyhow::Result<Self> {
        Ok(Self {
            http: endpoint.client()?,
            endpoint,
            credential,
        })
    }

    /// Sends a request, and repeats it while that is safe and may help. Each attempt waits up to
    /// `patience` for the response to begin.
    ///
    /// # Errors
    ///
    /// Fails if there is no token, the gateway cannot be reached, or no response begins in time. A
    /// response with any status is `Ok`.
    pub async fn send(
        &self,
        method: Method,
        headers: &HeaderMap,
        body: Bytes,
        patience: Duration,
    ) -> Result<Response, SendError> {
        let mut pauses = PAUSES_IN_MILLISECONDS.into_iter();
        let mut refused_token = None;
        let mut has_renewed = false;
        loop {
            let token = self.credential.token(refused_token.take()).await;
            let outcome = match token {
                Ok(token) => {
                    let outcome = self
                        .send_once(&method, headers, &body, &token, patience)
                        .await;
                    if outcome.as_ref().is_ok_and(another_token_may_help) {
                        if has_renewed {
                            return outcome;
                        }
                        // A login is renewed once. A token file is read again after every pause.
                        has_renewed = matches!(self.credential, Credential::Login(_));
                        refused_token = Some(token);
                    }
                    outcome
                }
                Err(error) => Err(SendError::NoToken(error)),
            };
            if !is_worth_repeating(&outcome, headers) {
                return outcome;
            }
            let Some(pause) = pauses.next() else {
                return outcome;
            };
            sleep(Duration::from_millis(pause)).await;
        }
    }

    /// Returns the error for a request that was sent, and whose answer did not arrive because of
    /// `cause`.
    pub fn no_answer(&self, cause: impl Into<BoxError>) -> SendError {
        SendError::NoAnswer {
            url: self.endpoint.resource(),
            source: cause.into(),
        }
    }

    /// Explains an HTTP error that came without a JSON-RPC error, such as a load balancer's page.
    pub fn explain_status(&self, status: StatusCode) -> String {
        let advice = match status.as_u16() {
            300..400 => {
                "A token is never sent across a redirect: give `seatgate connect` the final URL."
            }
            401 | 403 => "Check the token, or sign in again.",
            400 | 431 | 494 => {
                "Check the request. A proxy may also find the token too long for its header buffers."
            }
            400..500 => "Check the URL and the request.",
            _ => "The call may have taken effect: check before repeating it.",
        };
        format!("{} answered HTTP {status}. {advice}", self.endpoint)
    }

    async fn send_once(
        &self,
        method: &Method,
        headers: &HeaderMap,
        body: &Bytes,
        token: &SecretString,
        patience: Duration,
    ) -> Result<Response, SendError> {
        let request = self
            .http
            .request(method.clone(), self.endpoint.url().clone())
            .headers(headers.clone())
            .header(ACCEPT, "application/json, text/event-stream")
            .bearer_auth(token.expose_secret())
            .body(body.clone());
        match timeout(patience, request.send()).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(error)) if error.is_connect() => Err(SendError::Unreachable {
                url: self.endpoint.resource(),
                source: error.without_url(),
            }),
            Ok(Err(error)) => Err(self.no_answer(error.without_url())),
            Err(_) => Err(self.no_answer("it took too long")),
        }
    }
}

/// Returns whether a request with `headers` has certainly not run, and might succeed in a moment.
fn is_worth_repeating(outcome: &Result<Response, SendError>, headers: &HeaderMap) -> bool {
    match outcome {
        // A client that restarts may be here before its predecessor has ended its session.
        Ok(response) if reason(response) == "seat-in-use" => !headers.contains_key(SESSION_ID),
        Ok(response) => another_token_may_help(response),
        // The token file may be in the middle of being written.
        Err(SendError::NoToken(error)) => matches!(error, TokenError::File(_)),
        Err(SendError::Unreachable { source, .. }) => !source.is_timeout(),
        Err(SendError::NoAnswer { .. }) => false,
    }
}

fn another_token_may_help(response: &Response) -> bool {
    response.status() == StatusCode::UNAUTHORIZED
        && !matches!(reason(response), "revoked-token" | "wrong-audience")
}

/// Returns whether the request that got `response` could succeed later.
pub fn is_transient(response: &Response) -> bool {
    matches!(
        response.status().as_u16(),
        408 | 409 | 429 | 500 | 502..=504
    ) || another_token_may_help(response)
        || reason(response) == "call-interrupted"
}

/// Returns the gateway's reason for a refusal, or an empty string.
fn reason(response: &Response) -> &str {
    response
        .headers()
        .get(REASON_HEADER)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}
