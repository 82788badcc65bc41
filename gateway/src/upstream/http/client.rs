//! Sends one request to an upstream, on an idle connection of the same caller or on a new one.

use std::sync::Arc;
use std::time::Duration;

use http::header::TRANSFER_ENCODING;
use http::{HeaderMap, Response, StatusCode};
use hyper::body::Incoming;
use seatgate::Body;
use tokio::time::{Instant, timeout_at};

use super::body::ReplyBody;
use super::connection::{Connection, Outgoing, Unanswered};
use super::connector::Connector;
use super::error::SendError;
use super::headers::list_items;
use super::owner::Owner;
use super::pool::Pool;

/// How long an upstream that has answered with a success gets to read the rest of the request.
const LATE_READING: Duration = Duration::from_secs(4);

/// The HTTP/1.1 client of one route.
pub(super) struct Client {
    pub connector: Connector,
    pool: Arc<Pool>,
}

/// The terms on which a request's connection is taken from the pool and returned to it.
pub(super) struct Reuse {
    pub owner: Owner,
    /// Whether the connection is kept after any 2xx, and not only after a 200.
    ///
    /// After an error the server may have left the body unread, and would take it for the next
    /// request. Some do that after a 202 as well, and others follow it with a second reply. In
    /// Streamable HTTP a 202 is rare enough to cost a connection, while an SSE server answers every
    /// message with one.
    pub after_any_success: bool,
}

impl Reuse {
    fn allows(&self, status: StatusCode) -> bool {
        status == StatusCode::OK || (self.after_any_success && status.is_success())
    }
}

impl Client {
    /// Creates a client with no connections.
    pub fn new(connector: Connector) -> Self {
        Self {
            connector,
            pool: Arc::default(),
        }
    }

    /// Sends `request`, and returns the reply once its head has come. Without `reuse` it gets a
    /// connection of its own.
    ///
    /// A request moves to another connection only if none of it was written, so no call ever runs
    /// twice.
    ///
    /// # Errors
    ///
    /// Fails if there is no connection, if the reply is not valid HTTP/1.1, or if it has not begun
    /// by `deadline`.
    pub async fn send(
        &self,
        mut request: Outgoing,
        reuse: Option<Reuse>,
        deadline: Instant,
    ) -> Result<Response<Body>, SendError> {
        loop {
            let idle = reuse
                .as_ref()
                .and_then(|reuse| self.pool.take(&reuse.owner));
            let was_idle = idle.is_some();
            let mut connection = match idle {
                Some(connection) => connection,
                // Boxed, so that the usual request's future has no room for a handshake.
                None => Box::pin(timeout_at(deadline, self.connector.connect()))
                    .await
                    .map_err(|_| SendError::ResponseTimeout)??,
            };
            match connection.send(request, deadline).await {
                Ok(response) => return self.receive(response, connection, reuse).await,
                Err(Unanswered {
                    unsent: Some(unsent),
                    ..
                }) if was_idle => request = *unsent,
                Err(Unanswered { error, .. }) => return Err(error),
            }
        }
    }

    /// Joins a reply to its connection, which its body drives from here on.
    async fn receive(
        &self,
        response: Response<Incoming>,
        mut connection: Box<Connection>,
        reuse: Option<Reuse>,
    ) -> Result<Response<Body>, SendError> {
        // The rest of the head is left behind, since a reason phrase can quote the request line.
        let (head, incoming) = response.into_parts();
        let status = head.status;
        let headers = head.headers;
        if has_unknown_coding(&headers) {
            return Err(SendError::TransferCoding);
        }
        if let Some(timeout) = announced_timeout(&headers) {
            self.pool.note_announced_timeout(timeout);
        }
        // A request's body counts against `limits.buffered` only until this returns, so it must be
        // gone by then.
        if connection.is_sending() {
            let patience = if status.is_success() {
                LATE_READING
            } else {
                Duration::ZERO
            };
            Box::pin(connection.finish_sending(patience)).await;
        }
        let reuse = match reuse {
            Some(reuse) if reuse.allows(status) => Some((Arc::clone(&self.pool), reuse.owner)),
            _ => None,
        };
        let body = ReplyBody::new(incoming, connection, reuse);
        let mut response = Response::new(body.into_body().await);
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }
}

/// Whether the body has a transfer coding, such as gzip, that hyper would pass on undecoded.
fn has_unknown_coding(headers: &HeaderMap) -> bool {
    list_items(headers, &TRANSFER_ENCODING).any(|coding| {
        !coding.eq_ignore_ascii_case(b"chunked") && !coding.eq_ignore_ascii_case(b"identity")
    })
}

/// Reads the seconds of `Keep-Alive: timeout=5`.
fn announced_timeout(headers: &HeaderMap) -> Option<Duration> {
    static KEEP_ALIVE: http::HeaderName = http::HeaderName::from_static("keep-alive");
    let seconds =
        list_items(headers, &KEEP_ALIVE).find_map(|item| item.strip_prefix(b"timeout="))?;
    let seconds = str::from_utf8(seconds).ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds))
}

#[cfg(test)]
mod tests;
