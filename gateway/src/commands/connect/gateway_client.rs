//! Sending one HTTP request with the current token. It is repeated only where it cannot have run: after
//! a 401 or a refused session, or when no connection was made.

use std::time::Duration;

use http::header::ACCEPT;
use http::{HeaderMap, Method, StatusCode};
use reqwest::{Client, Response};
use secrecy::ExposeSecret;
use tokio::time::{sleep, timeout};

use super::credential::Credential;
use crate::client::endpoint::{Endpoint, cause};

pub const SESSION: &str = "mcp-session-id";
/// A rotation reaches the token file and the gateway at different moments, in either order. These
/// milliseconds add up to 3 s.
const PAUSES: [u64; 6] = [50, 150, 300, 500, 1000, 1000];

#[derive(Clone)]
pub struct GatewayClient {
    endpoint: Endpoint,
    http: Client,
    credential: Credential,
}

impl GatewayClient {
    pub fn new(endpoint: Endpoint, credential: Credential) -> anyhow::Result<Self> {
        Ok(Self {
            http: endpoint.client()?,
            endpoint,
            credential,
        })
    }

    /// `patience` bounds the wait for the response to begin. The error is for the client to read, and says
    /// whether the request may have run.
    pub async fn send(
        &self,
        method: Method,
        headers: &HeaderMap,
        body: bytes::Bytes,
        patience: Duration,
    ) -> Result<Response, String> {
        let is_file = matches!(self.credential, Credential::File(_));
        let mut pauses = PAUSES.into_iter();
        let mut refused = None;
        let mut renewed = false;
        loop {
            let outcome = match self.credential.token(refused.take()).await {
                // The file may be in the middle of being written.
                Err(cause) if is_file => Err(format!("Nothing was sent: {cause}.")),
                Err(cause) => return Err(format!("Nothing was sent: {cause}.")),
                Ok(token) => {
                    let request = self
                        .http
                        .request(method.clone(), self.endpoint.url().clone());
                    let request = request
                        .headers(headers.clone())
                        .header(ACCEPT, "application/json, text/event-stream");
                    let request = request
                        .bearer_auth(token.expose_secret())
                        .body(body.clone());
                    match timeout(patience, request.send())
                        .await
                        .map_err(|_| self.broke_off("it took too long"))?
                    {
                        // A client that restarts may be quicker than its predecessor is to end its session.
                        Ok(response)
                            if reason(&response) == "seat-in-use"
                                && !headers.contains_key(SESSION) =>
                        {
                            Ok(response)
                        }
                        Ok(response) if !another_token_may_help(&response) || renewed => {
                            return Ok(response);
                        }
                        Ok(response) => {
                            (refused, renewed) = (Some(token), !is_file);
                            Ok(response)
                        }
                        Err(error) if error.is_connect() => {
                            let failure = format!(
                                "Nothing was sent: cannot reach {}: {}.",
                                self.endpoint,
                                cause(&error)
                            );
                            if error.is_timeout() {
                                return Err(failure);
                            }
                            Err(failure)
                        }
                        Err(error) => return Err(self.broke_off(&cause(&error))),
                    }
                }
            };
            let Some(pause) = pauses.next() else {
                return outcome;
            };
            sleep(Duration::from_millis(pause)).await;
        }
    }

    pub fn broke_off(&self, cause: &str) -> String {
        format!(
            "{} gave no answer: {cause}. The call may have taken effect: check before repeating it.",
            self.endpoint
        )
    }

    /// For a failure without a JSON-RPC error, such as a load balancer's page.
    pub fn describe(&self, status: StatusCode) -> String {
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
}

pub fn another_token_may_help(response: &Response) -> bool {
    response.status() == StatusCode::UNAUTHORIZED
        && !matches!(reason(response), "revoked-token" | "wrong-audience")
}

/// Whether the same request could succeed later.
pub fn is_transient(response: &Response) -> bool {
    matches!(
        response.status().as_u16(),
        408 | 409 | 429 | 500 | 502..=504
    ) || another_token_may_help(response)
        || reason(response) == "call-interrupted"
}

fn reason(response: &Response) -> &str {
    response
        .headers()
        .get("x-seatgate-reason")
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}
