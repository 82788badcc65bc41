//! The HTTP side of rmcp's transport.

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

pub const FIRST_PAUSE: Duration = Duration::from_millis(250);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Everything else queues behind a handshake, so it gets less time than a call.
const SHORT_PATIENCE: Duration = Duration::from_secs(60);
const LONG_PATIENCE: Duration = Duration::from_secs(60 * 60);
/// Marks the event ids of a call's stream, which unlike the listening stream is not resumed for ever. No
/// server's id has this character.
const OF_A_CALL: &str = "\0";

type Error = StreamableHttpError<Infallible>;
type Headers = HashMap<HeaderName, HeaderValue>;
/// An event as rmcp takes it. rmcp does not export this type by name.
type RmcpEvent = <BoxedSseResponse as TryStream>::Ok;

/// In a message's extensions: it only moves rmcp's transport along, and is not sent.
#[derive(Clone)]
pub struct LocalOnly;

#[derive(Clone)]
pub struct HttpTransport {
    gateway: GatewayClient,
    pending: Arc<PendingRequests>,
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
                // rmcp leaves its first request's in place.
                headers.remove(METHOD_HEADER);
                None
            }
        };
        let body = original.map_or_else(
            || serde_json::to_vec(&message),
            |text| Ok(text.as_bytes().to_vec()),
        )?;
        // Nobody waits for these, and rmcp would take a failure for the end of the transport.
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

    /// rmcp gives up on a first failure or a 401, but a new token may be on its way.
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
                // From a server that never served a GET, a 404 says nothing of the session.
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
    pub fn new(gateway: GatewayClient, pending: Arc<PendingRequests>) -> Self {
        Self {
            gateway,
            pending,
            has_listened: Arc::default(),
        }
    }

    /// Every failure becomes the call's answer, but for a lost session, which rmcp replaces.
    async fn ask(&self, call: &RelayedCall, headers: &HeaderMap) -> Result<Reply, Error> {
        let failed = |answer| reply(self.pending.refuse(call, answer), None);
        let fail = |kind, message: &str| {
            tracing::warn!("{message}");
            failed(Answer::failure(&call.id, kind, message))
        };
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
            Err(error) => return fail(Outcome::Transient, &error.to_string()),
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
        let kind = if is_transient(&response) {
            Outcome::Transient
        } else {
            Outcome::Final
        };
        let body = match body_of(response, LARGEST_MESSAGE).await {
            Ok(body) => body,
            Err(cause) => {
                return fail(
                    Outcome::Transient,
                    &self.gateway.no_answer(cause).to_string(),
                );
            }
        };
        if status.is_success() {
            return match self
                .pending
                .receive(str::from_utf8(&body).unwrap_or_default(), Some(call))
                .await
            {
                Some(shown) => reply(shown, session),
                None => fail(
                    kind,
                    &self
                        .gateway
                        .no_answer("its reply is no JSON-RPC response to the call")
                        .to_string(),
                ),
            };
        }
        if status == StatusCode::BAD_REQUEST
            && headers.contains_key(SESSION_ID)
            && says_session_is_lost(&body)
        {
            return Err(Error::SessionExpired);
        }
        // A refusal that came before the body was read has no id, which is all that a stdio client goes by.
        let error = &serde_json::from_slice::<Value>(&body).unwrap_or_default()["error"];
        if !(error["code"].is_i64() && error["message"].is_string()) {
            return fail(kind, &self.gateway.explain_status(status));
        }
        let mismatch = status == StatusCode::BAD_REQUEST && error["code"] == HEADER_MISMATCH;
        failed(Answer::error(
            &call.id,
            if mismatch {
                Outcome::HeaderMismatch
            } else {
                kind
            },
            error,
        ))
    }

    /// Hands each event's message to its pending request, and leaves rmcp what it needs to resume and finish.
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
                event.id = received.id.clone();
                if let Some(text) = received.message() {
                    let shown = pending.receive(text, call.as_ref()).await;
                    event.data = shown.map(|shown| shown.to_string());
                }
                // Revisions that put their version in the message have no resumption.
                let resumable = call.is_none_or(|call| call.message.protocol_version().is_none());
                let mark = if of_a_call { OF_A_CALL } else { "" };
                event.id = event
                    .id
                    .filter(|id| resumable && !id.is_empty())
                    .map(|id| format!("{mark}{id}"));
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

fn headers(mirrored: Headers, session: Option<&str>) -> HeaderMap {
    let session = session.and_then(|id| Some((SESSION_ID, HeaderValue::try_from(id).ok()?)));
    mirrored.into_iter().chain(session).collect()
}
