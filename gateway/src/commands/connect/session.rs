//! Runs one instance of rmcp's transport, for a session or for requests that need no session.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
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

/// How many requests may wait for their response to begin. Further requests are queued.
const CONCURRENT_POSTS: usize = 128;
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);

/// A handle on a running transport.
///
/// Messages are sent in the order in which [`ask`](Self::ask) and [`tell`](Self::tell) are called,
/// regardless of when their futures are polled.
#[derive(Clone)]
pub struct Session {
    /// The messages to send. The relay limits how many are in flight, so the channel needs no
    /// bound.
    queue: mpsc::UnboundedSender<Queued>,
    pending: Arc<PendingRequests>,
    closing: CancellationToken,
}

/// A message from the client, parsed into rmcp's types.
pub enum Outgoing {
    Request(Request),
    /// A notification or a response.
    Other(Box<ClientJsonRpcMessage>),
}

/// A request from the client, both as its original text and in rmcp's types.
#[derive(Clone)]
pub struct Request {
    pub call: RelayedCall,
    typed: Box<ClientJsonRpcMessage>,
}

/// A message to send, with a channel that is dropped once it has been sent.
type Queued = (ClientJsonRpcMessage, Option<oneshot::Sender<()>>);

impl Session {
    /// Starts a transport for a conversation that begins with `first`. The caller still has to send
    /// that message.
    pub fn open(gateway: GatewayClient, client: mpsc::Sender<String>, first: &Outgoing) -> Self {
        let mut backoff = ExponentialBackoff::default();
        backoff.base_duration = FIRST_PAUSE;
        backoff.max_delay = Some(LONGEST_PAUSE);
        // rmcp needs no URL, because `HttpTransport` has it.
        let mut config = StreamableHttpClientTransportConfig::with_uri("");
        config.retry_config = Arc::new(backoff);
        config.max_concurrent_requests = CONCURRENT_POSTS;
        config.control_request_timeout = LONGEST_PAUSE * 6;
        config.session_recovery_timeout = LONGEST_PAUSE;
        config.allow_stateless = true;
        config.reinit_on_expired_session = true;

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

    /// Queues `request`, and returns a future for its answer.
    pub fn ask(&self, request: &Request) -> impl Future<Output = Answer> + use<> {
        let id = request.call.id.clone();
        let answer = self.pending.expect(request.call.clone());
        if self.queue.send(((*request.typed).clone(), None)).is_err() {
            self.pending.forget(&id);
        }
        async move { answer.await.unwrap_or_else(|_| Answer::truncated(&id)) }
    }

    /// Queues a notification or a response, and returns a future that resolves once it is sent.
    pub fn tell(&self, message: ClientJsonRpcMessage) -> impl Future<Output = ()> + use<> {
        if let Some(id) = cancelled_by(&message) {
            self.pending.forget(id);
        }
        let (sending, sent) = oneshot::channel();
        let _ = self.queue.send((message, Some(sending)));
        async move { drop(sent.await) }
    }

    /// Returns whether the transport has stopped, so that further messages need a new session.
    pub fn is_closed(&self) -> bool {
        self.queue.is_closed()
    }

    /// Ends the session at the server, and waits up to 5 s for that.
    pub async fn close(&self) {
        self.closing.cancel();
        self.queue.closed().await;
    }
}

impl Outgoing {
    /// Parses `message` into rmcp's types, and attaches its original text.
    ///
    /// # Errors
    ///
    /// Fails if rmcp cannot represent the message, as with an id that is a fraction.
    pub fn of(message: Message) -> serde_json::Result<Self> {
        let mut typed: Box<ClientJsonRpcMessage> = serde_json::from_slice(message.as_bytes())?;
        match &mut *typed {
            ClientJsonRpcMessage::Request(request) => {
                let call = RelayedCall::new(request.id.clone(), message);
                if call.is(INITIALIZE) {
                    // rmcp keeps a session only if `initialize` fits its types, which are stricter
                    // than servers are. So rmcp sees a placeholder, and the server gets the
                    // original.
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

    /// Returns whether this is an `initialize` request.
    pub fn is_initialize(&self) -> bool {
        matches!(self, Self::Request(request) if is_initialize(&request.typed))
    }
}

/// Returns the id of the request that `message` cancels, if it is a cancellation.
pub fn cancelled_by(message: &ClientJsonRpcMessage) -> Option<&RequestId> {
    match notification_in(message)? {
        ClientNotification::CancelledNotification(cancelled) => {
            cancelled.params.request_id.as_ref()
        }
        _ => None,
    }
}

/// Passes queued messages to rmcp and releases the answers that it has seen, until the session
/// closes.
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
                // rmcp treats whatever follows `initialize` as `initialized`, and would drop its
                // answer. So it gets a stand-in if the client skipped that notification.
                if after_initialize && !is_initialized(&message) {
                    let stand_in = unsent_initialized();
                    sending.push(start_sending(&mut transport, stand_in, None, &pending));
                }
                after_initialize = is_initialize(&message);
                sending.push(start_sending(&mut transport, message, sent, &pending));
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

/// Hands `message` to rmcp. The future ends a request that could not be sent, and then drops
/// `sent`.
fn start_sending(
    transport: &mut StreamableHttpClientTransport<HttpTransport>,
    message: ClientJsonRpcMessage,
    sent: Option<oneshot::Sender<()>>,
    pending: &Arc<PendingRequests>,
) -> BoxFuture<'static, ()> {
    let id = match &message {
        ClientJsonRpcMessage::Request(request) => Some(request.id.clone()),
        _ => None,
    };
    let send = transport.send(message);
    let pending = Arc::clone(pending);
    Box::pin(async move {
        if let Err(error) = send.await
            && let Some(id) = id
        {
            let message = format!("The session ended, and no new one could be opened: {error}");
            pending.fail(&id, &message);
        }
        drop(sent);
    })
}

/// Returns a request to give rmcp before `first`, unless `first` is `initialize`.
///
/// rmcp takes the revision from its first request, and sends nothing else until that is answered.
/// [`HttpTransport`] answers this ping at once, without sending it.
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

/// Returns an `initialized` notification that completes rmcp's handshake and is not sent.
fn unsent_initialized() -> ClientJsonRpcMessage {
    let mut notification = CustomNotification::new(INITIALIZED, None);
    notification.extensions.insert(LocalOnly);
    ClientJsonRpcMessage::notification(ClientNotification::CustomNotification(notification))
}

fn is_initialize(message: &ClientJsonRpcMessage) -> bool {
    let ClientJsonRpcMessage::Request(request) = message else {
        return false;
    };
    matches!(request.request, ClientRequest::InitializeRequest(_))
}

fn is_initialized(message: &ClientJsonRpcMessage) -> bool {
    matches!(
        notification_in(message),
        Some(ClientNotification::InitializedNotification(_))
    )
}

fn notification_in(message: &ClientJsonRpcMessage) -> Option<&ClientNotification> {
    match message {
        ClientJsonRpcMessage::Notification(notification) => Some(&notification.notification),
        _ => None,
    }
}
