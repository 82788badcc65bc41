//! Makes the HTTP requests of rmcp's transport.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStream, TryStreamExt};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use reqwest::Response;
use rmcp::model::{ClientJsonRpcMessage, GetExtensions};
use rmcp::transport::common::client_side_sse::BoxedSseResponse;
use rmcp::transport::streamable_http_client::{
    SseError, StreamableHttpClient, StreamableHttpError, StreamableHttpPostResponse as Reply,
};
use seatgate::Message;
use seatgate::util::method::{DISCOVER, INITIALIZE};
use seatgate::util::protocol::{HEADER_MISMATCH, LAST_EVENT_ID, METHOD_HEADER, SESSION_ID};
use seatgate::util::{is_event_stream, says_session_is_lost, sse};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::LARGEST_MESSAGE;
use super::gateway_client::{GatewayClient, is_transient};
use super::pending::{Answer, Outcome, PendingRequests, RelayedCall};
use crate::client::endpoint::body_of;

/// The pause before a stream is first reopened. It doubles with each failure.
pub const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The longest pause between attempts to reopen a stream.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long a handshake or a notification may take. All other messages wait behind a handshake, so
/// it gets less time than a call.
const SHORT_PATIENCE: Duration = Duration::from_secs(60);
/// How long a call's response may take to begin.
const LONG_PATIENCE: Duration = Duration::from_secs(60 * 60);
/// The prefix that marks an event id as belonging to a call's stream. Such a stream is resumed only
/// for a limited time, unlike the listening stream. A server's event id cannot contain NUL.
const OF_A_CALL: &str = "\0";

type Error = StreamableHttpError<Infallible>;
type Headers = HashMap<HeaderName, HeaderValue>;
/// An event as rmcp takes it. rmcp does not export this type by name.
type RmcpEvent = <BoxedSseResponse as TryStream>::Ok;

/// An extension that marks a notification as meant only for rmcp, so that it is not sent.
#[derive(Clone)]
pub struct LocalOnly;

/// The HTTP client under rmcp. It sends each message's original text, with the current token.
#[derive(Clone)]
pub struct HttpTransport {
    gateway: GatewayClient,
    pending: Arc<PendingRequests>,
    /// Whether the server has ever answered a GET with a stream.
    has_listened: Arc<AtomicBool>,
}

impl StreamableHttpClient for HttpTransport {
    type Error = Infallible;

    async fn post_message(
        &self,
        _: Arc<str>,
        message: ClientJsonRpcMessage,
        session: Option<Arc<str>>,
        _: Option<String>,
        mirrored: Headers,
    ) -> Result<Reply, Error> {
        let mut headers = headers(mirrored, session.as_deref());
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let original = match &message {
            ClientJsonRpcMessage::Request(request) => {
                return match request.request.extensions().get::<RelayedCall>() {
                    Some(call) => self.ask(call, &headers).await,
                    None => reply(
                        json!({"jsonrpc": "2.0", "id": request.id, "result": {}}),
                        None,
                    ),
                };
            }
            ClientJsonRpcMessage::Notification(notification) => {
                let extensions = notification.notification.extensions();
                if extensions.get::<LocalOnly>().is_some() {
                    return Ok(Reply::Accepted);
                }
                extensions.get::<Message>()
            }
            _ => {
                // A response has no method, but rmcp still passes the header of its first request.
                headers.remove(METHOD_HEADER);
                None
            }
        };
        let body = match original {
            Some(original) => original.as_bytes().to_vec(),
            None => serde_json::to_vec(&message)?,
        };
        // A failure is only logged. No answer is expected, and rmcp would stop on an error.
        match self
            .gateway
            .send(Method::POST, &headers, body.into(), SHORT_PATIENCE)
            .await
        {
            Ok(response) if response.status().is_success() => {}
            Ok(response) => {
                tracing::warn!(
                    status = response.status().as_u16(),
                    "a notification or reply was refused"
                )
            }
            Err(cause) => tracing::warn!("a notification or reply was lost: {cause}"),
        }
        Ok(Reply::Accepted)
    }

    async fn delete_session(
        &self,
        _: Arc<str>,
        session: Arc<str>,
        _: Option<String>,
        mirrored: Headers,
    ) -> Result<(), Error> {
        let headers = headers(mirrored, Some(&session));
        if let Err(cause) = self
            .gateway
            .send(Method::DELETE, &headers, Bytes::new(), SHORT_PATIENCE)
            .await
        {
            tracing::warn!("the session was not ended: {cause}");
        }
        Ok(())
    }

    /// Opens or resumes a stream. It retries by itself, because rmcp gives up after one failure or
    /// a 401, even though a new token may be about to arrive.
    async fn get_stream(
        &self,
        _: Arc<str>,
        session: Option<Arc<str>>,
        last_event: Option<String>,
        _: Option<String>,
        mirrored: Headers,
    ) -> Result<BoxedSseResponse, Error> {
        let mut headers = headers(mirrored, session.as_deref());
        let last_event = last_event.unwrap_or_default();
        let of_a_call = last_event.starts_with(OF_A_CALL);
        if let Ok(id) = HeaderValue::try_from(last_event.trim_start_matches(OF_A_CALL))
            && !id.is_empty()
        {
            headers.insert(LAST_EVENT_ID, id);
        }
        let deadline = Instant::now() + SHORT_PATIENCE;
        let mut pause = FIRST_PAUSE;
        while !of_a_call || Instant::now() < deadline {
            match self
                .gateway
                .send(Method::GET, &headers, Bytes::new(), LONG_PATIENCE)
                .await
            {
                Ok(response)
                    if response.status().is_success() && is_event_stream(response.headers()) =>
                {
                    self.has_listened.store(true, Ordering::Relaxed);
                    return Ok(self.events(response, None, of_a_call));
                }
                // A 404 means a lost session only if this server is known to serve GET.
                Ok(response)
                    if response.status() == StatusCode::NOT_FOUND
                        && self.has_listened.load(Ordering::Relaxed) =>
                {
                    return Err(Error::SessionExpired);
                }
                Ok(response) if is_transient(&response) => {
                    tracing::debug!(status = %response.status(), "cannot listen")
                }
                Ok(_) => break,
                Err(cause) => tracing::debug!("cannot listen: {cause}"),
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        Err(Error::ServerDoesNotSupportSse)
    }
}

impl HttpTransport {
    /// Creates a transport that sends through `gateway`, and gives the replies to `pending`.
    pub fn new(gateway: GatewayClient, pending: Arc<PendingRequests>) -> Self {
        Self {
            gateway,
            pending,
            has_listened: Arc::default(),
        }
    }

    /// Sends `call`, and reads its reply. A lost session is an error, so that rmcp opens a new one.
    /// Every other failure becomes the call's answer.
    async fn ask(&self, call: &RelayedCall, headers: &HeaderMap) -> Result<Reply, Error> {
        let is_handshake = call.is(INITIALIZE) || call.is(DISCOVER);
        let patience = if is_handshake {
            SHORT_PATIENCE
        } else {
            LONG_PATIENCE
        };
        let body = Bytes::copy_from_slice(call.message.as_bytes());
        let response = match self
            .gateway
            .send(Method::POST, headers, body, patience)
            .await
        {
            Ok(response) => response,
            Err(error) => return self.fail(call, Outcome::Transient, &error.to_string()),
        };
        let status = response.status();
        if status == StatusCode::NOT_FOUND && headers.contains_key(SESSION_ID) {
            return Err(Error::SessionExpired);
        }
        let session = response
            .headers()
            .get(SESSION_ID)
            .and_then(|id| id.to_str().ok())
            .map(str::to_owned);
        if status.is_success() && is_event_stream(response.headers()) {
            return Ok(Reply::Sse(
                self.events(response, Some(call.clone()), true),
                session,
            ));
        }
        let mut outcome = if is_transient(&response) {
            Outcome::Transient
        } else {
            Outcome::Final
        };
        let body = match body_of(response, LARGEST_MESSAGE).await {
            Ok(body) => body,
            Err(cause) => {
                let error = self.gateway.no_answer(cause);
                return self.fail(call, Outcome::Transient, &error.to_string());
            }
        };
        if status.is_success() {
            let text = str::from_utf8(&body).unwrap_or_default();
            if let Some(shown) = self.pending.receive(text, Some(call)).await {
                return reply(shown, session);
            }
            let cause = "its reply is no JSON-RPC response to the call";
            return self.fail(call, outcome, &self.gateway.no_answer(cause).to_string());
        }
        if status == StatusCode::BAD_REQUEST
            && headers.contains_key(SESSION_ID)
            && says_session_is_lost(&body)
        {
            return Err(Error::SessionExpired);
        }
        let error = &serde_json::from_slice::<Value>(&body).unwrap_or_default()["error"];
        if !(error["code"].is_i64() && error["message"].is_string()) {
            return self.fail(call, outcome, &self.gateway.explain_status(status));
        }
        if status == StatusCode::BAD_REQUEST && error["code"] == HEADER_MISMATCH {
            outcome = Outcome::HeaderMismatch;
        }
        // A refusal has no id if the gateway did not read the body. A stdio client needs the id to
        // match the error to its request, so the error is sent with the call's.
        let answer = Answer::error(&call.id, outcome, error);
        reply(self.pending.refuse(call, answer), None)
    }

    /// Logs `message`, and makes it the error that answers `call`.
    fn fail(&self, call: &RelayedCall, outcome: Outcome, message: &str) -> Result<Reply, Error> {
        tracing::warn!("{message}");
        let answer = Answer::failure(&call.id, outcome, message);
        reply(self.pending.refuse(call, answer), None)
    }

    /// Reads an event stream. Each message goes to the pending requests, and rmcp gets only what it
    /// needs to finish a call or to resume the stream.
    fn events(
        &self,
        response: Response,
        call: Option<RelayedCall>,
        of_a_call: bool,
    ) -> BoxedSseResponse {
        let chunks = response.bytes_stream().map_err(reqwest::Error::without_url);
        let pending = Arc::clone(&self.pending);
        let events = sse::events(chunks, LARGEST_MESSAGE).then(move |event| {
            let pending = Arc::clone(&pending);
            let call = call.clone();
            async move {
                let received = event.map_err(|error| SseError::Body(error.into()))?;
                let mut event = RmcpEvent::default();
                if let Some(text) = received.message() {
                    let shown = pending.receive(text, call.as_ref()).await;
                    event.data = shown.map(|shown| shown.to_string());
                }
                // Modern revisions, which name their version in the message, cannot resume.
                let resumable = call.is_none_or(|call| call.message.protocol_version().is_none());
                if resumable
                    && let Some(id) = received.id
                    && !id.is_empty()
                {
                    let mark = if of_a_call { OF_A_CALL } else { "" };
                    event.id = Some(format!("{mark}{id}"));
                }
                event.retry = received.retry;
                Ok(event)
            }
        });
        events.boxed()
    }
}

fn reply(message: Value, session: Option<String>) -> Result<Reply, Error> {
    Ok(Reply::Json(serde_json::from_value(message)?, session))
}

/// Returns the `Mcp-*` headers that rmcp derived from a message, together with the session id.
fn headers(mirrored: Headers, session: Option<&str>) -> HeaderMap {
    let mut headers: HeaderMap = mirrored.into_iter().collect();
    if let Some(id) = session
        && let Ok(id) = HeaderValue::try_from(id)
    {
        headers.append(SESSION_ID, id);
    }
    headers
}
