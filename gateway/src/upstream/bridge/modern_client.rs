//! The calls of a client of revision 2026-07-28, which has no session and cannot be sent requests.

use std::sync::Arc;

use seatgate::Refusal;
use seatgate::util::json::Object;
use seatgate::util::{method, protocol};
use serde_json::json;
use serde_json::value::RawValue;

use super::caller::Digest;
use super::handshake::Greeting;
use super::instance::Lease;
use super::parked::{self, ParkedCall};
use super::peer::PendingCall;
use super::reply::ToClient;
use super::requester::Requester;
use super::rpc::{
    ASKED_PROGRESS, CAPABILITIES, CLIENT_INFO, ENDED_SUBSCRIPTION, INPUT_RESPONSES, LEVEL,
    LOG_LEVEL, Level, PROGRESS_TOKEN, REQUEST_STATE, Rpc, SUBSCRIPTION, VERSION,
};
use super::sessions::{Owner, Sessions};
use super::translate;
use crate::secrets::random_secret;

/// The most resources that one `subscriptions/listen` subscribes to at an earlier server.
const MOST_SUBSCRIPTIONS: usize = 256;
/// The key of the one question in an `input_required` result.
const INPUT: &str = "input";

/// What is needed of a request once it has been sent, to pass an earlier server's messages back.
struct Relay {
    envelope: Rpc,
    method: String,
    target: Digest,
    lowest_level: Option<Level>,
    progress_token: Option<Box<RawValue>>,
}

/// Whether a call of `method` may be answered with `input_required`.
pub fn can_be_asked(method: &str) -> bool {
    matches!(
        method,
        method::TOOLS_CALL | method::PROMPTS_GET | method::RESOURCES_READ
    )
}

/// Runs `request` at a server of revision 2026-07-28, and sends what comes back to `client`.
///
/// # Errors
///
/// Fails if the server ends first, or the client has gone.
pub async fn call_modern(
    lease: Lease,
    request: Rpc,
    requester: &Requester,
    client: &ToClient,
) -> Result<(), Refusal> {
    if request.method() == method::LISTEN {
        return listen_at_modern(lease, request, requester, client).await;
    }
    let mut call = lease.peer.call(request, requester).await?;
    match client.relay_until_response(&mut call).await? {
        Some(response) => client.send(response).await,
        None => Ok(()),
    }
}

/// Runs `request` at an earlier server, whose answer to `initialize` is `greeting`.
///
/// # Errors
///
/// Fails if the server ends first, or the client has gone.
pub async fn call_legacy(
    lease: Lease,
    greeting: &Rpc,
    mut request: Rpc,
    requester: &Requester,
    sessions: &Arc<Sessions>,
    client: &ToClient,
) -> Result<(), Refusal> {
    if let Some(version) = request.get::<String>(VERSION)
        && version != protocol::MODERN
    {
        let error = request.error(
            protocol::UNSUPPORTED_VERSION,
            "Unsupported protocol version",
        );
        let data = json!({"supported": [protocol::MODERN], "requested": version});
        return client.send(error.with(&["error", "data"], &data)).await;
    }
    match request.method().as_str() {
        method::DISCOVER => {
            return client
                .send(translate::discover_from_initialize(&request, greeting))
                .await;
        }
        method::LISTEN => {
            return listen_at_legacy(lease, greeting, request, requester, sessions, client).await;
        }
        method::PING | method::SET_LEVEL | method::SUBSCRIBE | method::UNSUBSCRIBE => {
            return client
                .send(request.error(protocol::METHOD_NOT_FOUND, "Method not found"))
                .await;
        }
        _ => {}
    }
    if request.has(REQUEST_STATE) {
        let text = "This requestState has lapsed. Call again without it.";
        return client
            .send(request.error(protocol::INVALID_PARAMS, text))
            .await;
    }
    if declines_a_url(&request) {
        let text = "The server needs the user to open a URL first, and the user did not.";
        return client
            .send(request.error(protocol::INTERNAL_ERROR, text))
            .await;
    }

    let bytes = request.size();
    let rewrite = move || {
        let relay = Relay::of(&request);
        for path in [
            VERSION,
            CLIENT_INFO,
            CAPABILITIES,
            LOG_LEVEL,
            INPUT_RESPONSES,
        ] {
            request = request.without(path);
        }
        (relay, request)
    };
    let (relay, request) = requester.caller.compute(bytes, rewrite).await;
    let call = lease.peer.call(request, requester).await?;
    relay
        .run(call, &lease.peer.audience.owner, requester, client)
        .await
}

/// Goes on with a parked call of `owner`, whose client has sent `request` again.
///
/// # Errors
///
/// Fails if the server has ended, or the client has gone.
pub async fn resume(
    owner: Arc<Owner>,
    parked: ParkedCall,
    request: Rpc,
    requester: Requester,
    client: ToClient,
) -> Result<(), Refusal> {
    let relay = Relay::of(&request);
    let Some(answer) = request.raw(&["params", "inputResponses", INPUT]) else {
        return client.send(relay.park(&owner, parked)).await;
    };
    let ParkedCall { call, question, .. } = parked;
    call.resume(&requester);
    let answer = question.result(&answer).counted_with(&request);
    drop((question, request));
    call.peer().send(answer, Some(&requester.caller)).await?;
    relay.run(call, &owner, &requester, &client).await
}

impl Relay {
    fn of(request: &Rpc) -> Self {
        Self {
            envelope: request.envelope(),
            method: request.method(),
            target: parked::target_of(request),
            lowest_level: Level::at(request, LOG_LEVEL),
            progress_token: request.raw(ASKED_PROGRESS).map(RawValue::to_owned),
        }
    }

    /// Passes the messages of `call` to `client`, until the server responds or asks a question.
    async fn run(
        self,
        mut call: PendingCall,
        owner: &Arc<Owner>,
        requester: &Requester,
        client: &ToClient,
    ) -> Result<(), Refusal> {
        while let Some(message) = call.next().await? {
            if message.is_response() {
                let response = message.with(&["id"], &self.envelope.id());
                return client
                    .send(translate::response_for_modern(
                        response,
                        &self.method,
                        requester.abilities,
                    ))
                    .await;
            }
            if message.is_request() {
                let state = random_secret().map_err(|_| Refusal::Misconfigured)?;
                let parked = ParkedCall {
                    state,
                    target: self.target,
                    call,
                    question: message,
                };
                return client.send(self.park(owner, parked)).await;
            }
            match message.method().as_str() {
                method::PROGRESS if self.progress_token.is_some() => {
                    client
                        .send(message.with(PROGRESS_TOKEN, &self.progress_token))
                        .await?;
                }
                method::LOG
                    if self.lowest_level.is_some()
                        && Level::at(&message, LEVEL) >= self.lowest_level =>
                {
                    client.send(message).await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Parks a call, and returns the `input_required` result that puts its question to the client.
    fn park(&self, owner: &Arc<Owner>, parked: ParkedCall) -> Rpc {
        let question = translate::question_for_modern(parked.question.clone());
        let result = json!({"resultType": "input_required", "requestState": parked.state});
        let response = self
            .envelope
            .result(&result)
            .with(&["result", "inputRequests", INPUT], &*question);
        parked::park(owner, parked);
        response.counted_with(&question)
    }
}

/// Whether `request` comes back from URLs that an earlier server's error named, and the user did not open them all.
fn declines_a_url(request: &Rpc) -> bool {
    let answers: Object = request.get(INPUT_RESPONSES).unwrap_or_default();
    answers.members().any(|(key, answer)| {
        let answer = Object::parse(answer.get().as_bytes()).unwrap_or_default();
        key.starts_with(translate::URL_KEY)
            && answer.get::<String>(&["action"]).as_deref() != Some("accept")
    })
}

/// Passes `subscriptions/listen` to a server of this revision, and then to each server that takes its place.
async fn listen_at_modern(
    mut lease: Lease,
    request: Rpc,
    requester: &Requester,
    client: &ToClient,
) -> Result<(), Refusal> {
    let owner = Arc::clone(&lease.peer.audience.owner);
    let mut successors = owner.newest_server.subscribe();
    let uris: Vec<String> = request
        .get(&["params", "notifications", "resourceSubscriptions"])
        .unwrap_or_default();
    let needs_server = !uris.is_empty() || request.has(&["params", "notifications", "taskIds"]);
    drop(uris);
    let fingerprint = lease.fingerprint;
    let mut is_acknowledged = false;
    loop {
        let mut call = lease.peer.call(request.clone(), requester).await?;
        let _watch = if needs_server {
            Some(lease.watch_resources())
        } else {
            None
        };
        drop(lease);
        loop {
            let message = match call.next().await {
                Ok(Some(message)) => message,
                Ok(None) => return Ok(()),
                Err(_) if is_acknowledged => break,
                Err(refusal) => return Err(refusal),
            };
            let is_acknowledgment = message.method() == method::ACKNOWLEDGED;
            let is_last = message.is_response();
            if !(is_acknowledgment && is_acknowledged) {
                client.send(message).await?;
            }
            if is_last {
                return Ok(());
            }
            is_acknowledged |= is_acknowledgment;
        }
        drop(call);

        // This cannot fail, since `owner` holds the sender.
        let _ = successors.changed().await;
        let successor = successors.borrow_and_update().upgrade();
        match successor.and_then(|instance| instance.lease()) {
            Some(next)
                if next.fingerprint == fingerprint
                    && matches!(next.greeting().as_deref(), Some(Greeting::Modern(_))) =>
            {
                lease = next;
            }
            // The client listens again, and is then served as any new request is.
            _ => return client.send(subscription_ended(&request)).await,
        }
    }
}

/// Serves `subscriptions/listen` from the notifications of an earlier server, and of any that takes its place.
async fn listen_at_legacy(
    lease: Lease,
    greeting: &Rpc,
    request: Rpc,
    requester: &Requester,
    sessions: &Arc<Sessions>,
    client: &ToClient,
) -> Result<(), Refusal> {
    // A session without an `initialize` gets the server's notifications, and has its subscriptions restored.
    let guard = sessions.open(
        &lease.peer.audience.owner,
        Rpc::default(),
        &requester.caller,
    )?;
    let session = &guard.session;
    let mut notifications = session.open_stream();

    let mut granted = json!({});
    let mut methods = vec![method::RESOURCE_UPDATED];
    for (flag, notification) in method::LIST_CHANGES {
        let list = flag.trim_end_matches("ListChanged");
        let is_offered =
            greeting.get(&["result", "capabilities", list, "listChanged"]) == Some(true);
        if is_offered && request.get(&["params", "notifications", flag]) == Some(true) {
            granted[flag] = true.into();
            methods.push(notification);
        }
    }
    let asked: Vec<String> = request
        .get(&["params", "notifications", "resourceSubscriptions"])
        .unwrap_or_default();
    let mut uris = Vec::new();
    for uri in asked.into_iter().take(MOST_SUBSCRIPTIONS) {
        if !session.subscribe(&uri) {
            break;
        }
        let answer = lease
            .peer
            .ask(Rpc::calling(method::SUBSCRIBE, &json!({"uri": uri})))
            .await?;
        if answer.has(&["result"]) {
            uris.push(uri);
        } else {
            session.unsubscribe(&uri);
        }
    }
    if !uris.is_empty() {
        granted["resourceSubscriptions"] = uris.into();
    }
    let envelope = request.envelope();
    drop((lease, request));

    let acknowledgment = Rpc::calling(method::ACKNOWLEDGED, &json!({"notifications": granted}));
    client
        .send(acknowledgment.with(SUBSCRIPTION, &envelope.id()))
        .await?;
    while let Some(notification) = notifications.recv().await {
        if methods.contains(&notification.method().as_str()) {
            client
                .send(Arc::unwrap_or_clone(notification).with(SUBSCRIPTION, &envelope.id()))
                .await?;
        }
    }
    client.send(subscription_ended(&envelope)).await
}

/// Builds the result with which a server ends the subscription that `request` has opened.
fn subscription_ended(request: &Rpc) -> Rpc {
    request
        .result(&json!({"resultType": "complete"}))
        .with(ENDED_SUBSCRIPTION, &request.id())
}
