//! One life of rmcp's transport: a session, or a run of requests that need none.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rmcp::model::{
    ClientJsonRpcMessage, ClientNotification, ClientRequest, ClientResult, CustomNotification,
    CustomResult, GetExtensions, RequestId,
};
use rmcp::transport::common::client_side_sse::ExponentialBackoff;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::transport::{StreamableHttpClientTransport, Transport};
use seatgate::Message;
use seatgate::util::method::{INITIALIZE, INITIALIZED, PING};
use seatgate::util::protocol::{ASSUMED_LEGACY, META_VERSION};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::gateway_client::GatewayClient;
use super::pending::{Answer, PendingRequests, RelayedCall};
use super::transport::{FIRST_PAUSE, HttpTransport, LONGEST_PAUSE, LocalOnly};

/// Requests whose response has not begun. Further ones wait their turn.
const CONCURRENT_POSTS: usize = 128;
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

/// Messages are queued in the order of the calls here, whenever their futures are polled.
#[derive(Clone)]
pub struct Session {
    /// The relay bounds what is in flight.
    queue: mpsc::UnboundedSender<Queued>,
    pending: Arc<PendingRequests>,
    closing: CancellationToken,
}

/// A client's message in rmcp's terms.
pub enum Outgoing {
    Request(Request),
    Other(Box<ClientJsonRpcMessage>),
}

#[derive(Clone)]
pub struct Request {
    pub call: RelayedCall,
    typed: Box<ClientJsonRpcMessage>,
}

/// The sender is dropped once the message has gone out.
type Queued = (ClientJsonRpcMessage, Option<oneshot::Sender<()>>);

impl Session {
    /// For a conversation that begins with `first`, which the caller still has to send.
    pub fn open(gateway: GatewayClient, client: mpsc::Sender<String>, first: &Outgoing) -> Self {
        let mut backoff = ExponentialBackoff::default();
        (backoff.base_duration, backoff.max_delay) = (FIRST_PAUSE, Some(LONGEST_PAUSE));
        // The transport knows the URL.
        let mut config = StreamableHttpClientTransportConfig::with_uri("");
        config.retry_config = Arc::new(backoff);
        config.max_concurrent_requests = CONCURRENT_POSTS;
        config.control_request_timeout = LONGEST_PAUSE * 6;
        config.session_recovery_timeout = LONGEST_PAUSE;
        (config.allow_stateless, config.reinit_on_expired_session) = (true, true);

        let pending = Arc::new(PendingRequests::new(client));
        let closing = CancellationToken::new();
        let transport = StreamableHttpClientTransport::with_client(
            HttpTransport::new(gateway, Arc::clone(&pending)),
            config,
        );
        let (queue, queued) = mpsc::unbounded_channel();
        tokio::spawn(drive(
            transport,
            queued,
            Arc::clone(&pending),
            closing.clone(),
        ));
        if let Some(primer) = primer(first) {
            let _ = queue.send((primer, None));
        }
        Self {
            queue,
            pending,
            closing,
        }
    }

    pub fn ask(&self, request: &Request) -> impl Future<Output = Answer> + use<> {
        let id = request.call.id.clone();
        let answer = self.pending.expect(request.call.clone());
        if self.queue.send(((*request.typed).clone(), None)).is_err() {
            self.pending.forget(&id);
        }
        async move { answer.await.unwrap_or_else(|_| Answer::truncated(&id)) }
    }

    /// Sends a notification or a response.
    pub fn tell(&self, message: ClientJsonRpcMessage) -> impl Future<Output = ()> + use<> {
        if let Some(id) = cancelled_by(&message) {
            self.pending.forget(id);
        }
        let (sending, sent) = oneshot::channel();
        let _ = self.queue.send((message, Some(sending)));
        async move { drop(sent.await) }
    }

    pub fn is_closed(&self) -> bool {
        self.queue.is_closed()
    }

    /// Ends the session, or gives up on that after 5 s.
    pub async fn close(&self) {
        self.closing.cancel();
        self.queue.closed().await;
    }
}

impl Outgoing {
    pub fn of(message: Message) -> serde_json::Result<Self> {
        let mut typed: Box<ClientJsonRpcMessage> = serde_json::from_slice(message.as_bytes())?;
        match &mut *typed {
            ClientJsonRpcMessage::Request(request) => {
                let call = RelayedCall::new(request.id.clone(), message);
                if call.is(INITIALIZE) {
                    // rmcp keeps a session only for an `initialize` that fits its types, and servers take more.
                    let client = json!({"name": "", "version": ""});
                    let params =
                        json!({"protocolVersion": "", "capabilities": {}, "clientInfo": client});
                    request.request =
                        serde_json::from_value(json!({"method": INITIALIZE, "params": params}))?;
                }
                request.request.extensions_mut().insert(call.clone());
                return Ok(Self::Request(Request { call, typed }));
            }
            ClientJsonRpcMessage::Notification(notification) => {
                notification.notification.extensions_mut().insert(message);
            }
            // A response has no extensions to carry its text.
            ClientJsonRpcMessage::Response(response) => {
                let result = serde_json::from_slice::<Value>(message.as_bytes())?["result"].take();
                response.result = ClientResult::CustomResult(CustomResult::new(result));
            }
            ClientJsonRpcMessage::Error(_) => {}
        }
        Ok(Self::Other(typed))
    }

    pub fn is_initialize(&self) -> bool {
        matches!(self, Self::Request(request) if is_initialize(&request.typed))
    }
}

/// The request that `message` cancels, if it is a cancellation.
pub fn cancelled_by(message: &ClientJsonRpcMessage) -> Option<&RequestId> {
    match notification_in(message)? {
        ClientNotification::CancelledNotification(cancelled) => {
            cancelled.params.request_id.as_ref()
        }
        _ => None,
    }
}

async fn drive(
    mut transport: StreamableHttpClientTransport<HttpTransport>,
    mut queued: mpsc::UnboundedReceiver<Queued>,
    pending: Arc<PendingRequests>,
    closing: CancellationToken,
) {
    let mut sending = FuturesUnordered::new();
    let mut after_initialize = false;
    loop {
        tokio::select! {
            biased;
            () = closing.cancelled() => break,
            seen = transport.receive() => match seen {
                Some(seen) => pending.release(&seen),
                None => break,
            },
            Some(()) = sending.next() => {}
            next = queued.recv() => {
                let Some((message, sent)) = next else { break };
                // rmcp takes whatever follows `initialize` for `initialized`, and would drop its answer.
                let is_initialized = matches!(notification_in(&message), Some(ClientNotification::InitializedNotification(_)));
                let filler = (after_initialize && !is_initialized).then(|| (unsent_initialized(), None));
                after_initialize = is_initialize(&message);
                for (message, sent) in filler.into_iter().chain([(message, sent)]) {
                    let id = if let ClientJsonRpcMessage::Request(request) = &message { Some(request.id.clone()) } else { None };
                    let send = transport.send(message);
                    let pending = Arc::clone(&pending);
                    sending.push(async move {
                        if let (Err(error), Some(id)) = (send.await, id) {
                            pending.fail(&id, &format!("The session ended, and no new one could be opened: {error}"));
                        }
                        drop(sent);
                    });
                }
            }
        }
    }
    let close = async {
        // In the middle of a handshake, rmcp neither stops nor ends the session.
        if after_initialize {
            let _ = transport.send(unsent_initialized()).await;
        }
        transport.close().await
    };
    let _ = timeout(CLOSE_PATIENCE, close).await;
    queued.close();
    pending.close();
}

/// rmcp does nothing else until its first request is answered, and takes the revision from it. Unless that
/// is `initialize`, it gets one that the transport answers at once.
fn primer(first: &Outgoing) -> Option<ClientJsonRpcMessage> {
    let version = match first {
        _ if first.is_initialize() => return None,
        Outgoing::Request(request) => request.call.message.protocol_version(),
        Outgoing::Other(_) => None,
    };
    let params = json!({"_meta": {META_VERSION: version.unwrap_or(ASSUMED_LEGACY)}});
    let ping = json!({"jsonrpc": "2.0", "id": "seatgate/primer", "method": PING, "params": params});
    serde_json::from_value(ping).ok()
}

fn unsent_initialized() -> ClientJsonRpcMessage {
    let mut notification = CustomNotification::new(INITIALIZED, None);
    notification.extensions.insert(LocalOnly);
    ClientJsonRpcMessage::notification(ClientNotification::CustomNotification(notification))
}

fn is_initialize(message: &ClientJsonRpcMessage) -> bool {
    matches!(message, ClientJsonRpcMessage::Request(request) if matches!(request.request, ClientRequest::InitializeRequest(_)))
}

fn notification_in(message: &ClientJsonRpcMessage) -> Option<&ClientNotification> {
    match message {
        ClientJsonRpcMessage::Notification(notification) => Some(&notification.notification),
        _ => None,
    }
}
