//! A client of revision 2026-07-28 at a server of an earlier one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use seatgate::Refusal;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::instance::Lease;
use super::json::Object;
use super::peer::{Call, Role};
use super::protocol::*;
use super::reply::ToClient;
use crate::secrets::random_secret;

const LONGEST_PARKED: Duration = Duration::from_secs(10 * 60);
const MOST_PARKED: usize = 64;
const MOST_SUBSCRIPTIONS: usize = 256;
/// The key of the one question in an `input_required` result.
const INPUT: &str = "input";
const LEVELS: [&str; 8] = [
    "debug",
    "info",
    "notice",
    "warning",
    "error",
    "critical",
    "alert",
    "emergency",
];

/// Calls in which the server has asked something, and whose clients are to come back with the answer. Oldest first.
#[derive(Default)]
pub struct ParkedCalls(VecDeque<Parked>);

struct Parked {
    state: String,
    /// Rules judge the retry, so that has to be for the same thing.
    target: [Option<String>; 3],
    call: Call,
    question: Object,
    _deadline: AbortOnDropHandle<()>,
}

/// `greeting` is the server's answer to `initialize`.
pub async fn call(
    lease: Lease,
    greeting: &Object,
    request: Object,
    client: &ToClient,
) -> Result<(), Refusal> {
    if let Some(version) = request
        .get::<String>(VERSION)
        .filter(|version| version != MODERN)
    {
        let error = request.error(UNSUPPORTED_VERSION, "Unsupported protocol version");
        return client
            .send(error.with(
                &["error", "data"],
                &json!({"supported": [MODERN], "requested": version}),
            ))
            .await;
    }
    match request.method().as_str() {
        DISCOVER => {
            let result = greeting
                .get::<Object>(&["result"])
                .unwrap_or_default()
                .with(&["supportedVersions"], &[MODERN]);
            let result = result
                .without(&["protocolVersion"])
                .without(&["serverInfo"])
                .without(&["capabilities", "tasks"]);
            let response = request
                .result(&result)
                .with(SERVER_INFO, &greeting.raw(&["result", "serverInfo"]));
            client.send(complete(response, DISCOVER)).await
        }
        LISTEN => listen(lease, greeting, &request, client).await,
        PING | SET_LEVEL | SUBSCRIBE | UNSUBSCRIBE => {
            client
                .send(request.error(METHOD_NOT_FOUND, "Method not found"))
                .await
        }
        _ => relay(&lease, request, client).await,
    }
}

async fn relay(lease: &Lease, request: Object, client: &ToClient) -> Result<(), Refusal> {
    let method = request.method();
    let peer = &lease.peer;
    let can_be_asked = matches!(
        method.as_str(),
        "tools/call" | "prompts/get" | "resources/read"
    );
    let target = [
        Some(method.clone()),
        request.get(&["params", "name"]),
        request.get(URI),
    ];
    let mut call = match request.get::<String>(REQUEST_STATE) {
        None => {
            let plain = [VERSION, CLIENT_INFO, CAPABILITIES, LOG_LEVEL]
                .into_iter()
                .fold(request.clone(), Object::without);
            peer.call(
                plain,
                if can_be_asked {
                    Role::Running
                } else {
                    Role::Unasked
                },
            )
            .await?
        }
        Some(state) => {
            let Some(parked) = lease.parked.lock().take(&state, &target) else {
                return client
                    .send(request.error(
                        INVALID_PARAMS,
                        "This requestState has lapsed. Call again without it.",
                    ))
                    .await;
            };
            let Some(answer) = request.raw(&["params", "inputResponses", INPUT]) else {
                let again = lease.parked.lock().put(parked, &request);
                return client.send(again).await;
            };
            parked.call.set_role(Role::Running);
            peer.send(parked.question.result(&answer)).await?;
            parked.call
        }
    };
    call.cancels = true;
    let rank = |level: String| LEVELS.iter().position(|known| *known == level);
    let lowest = request.get(LOG_LEVEL).and_then(rank);
    let progress = request.raw(ASKED_PROGRESS);
    while let Some(mut message) = call.next().await? {
        if message.is_response() {
            return client
                .send(complete(message.with(&["id"], &request.id()), &method))
                .await;
        } else if !message.is_request() {
            match message.method().as_str() {
                PROGRESS if progress.is_some() => {
                    client.send(message.with(PROGRESS_TOKEN, &progress)).await?
                }
                LOG if lowest.is_some()
                    && message.get(&["params", "level"]).and_then(rank) >= lowest =>
                {
                    client.send(message).await?
                }
                _ => {}
            }
        } else {
            let state = random_secret().map_err(|_| Refusal::Misconfigured)?;
            message.room = None;
            let _deadline = deadline(lease, state.clone(), target.clone());
            let response = lease.parked.lock().put(
                Parked {
                    state,
                    target,
                    call,
                    question: message,
                    _deadline,
                },
                &request,
            );
            return client.send(response).await;
        }
    }
    Ok(())
}

/// Keeps the server from making room while a person thinks, and gives the call up after that.
fn deadline(lease: &Lease, state: String, target: [Option<String>; 3]) -> AbortOnDropHandle<()> {
    let instance = Arc::clone(lease);
    let lease = lease.lease();
    AbortOnDropHandle::new(tokio::spawn(async move {
        instance
            .peer
            .until_ended(tokio::time::sleep(LONGEST_PARKED))
            .await;
        drop((instance.parked.lock().take(&state, &target), lease));
    }))
}

async fn listen(
    mut lease: Lease,
    greeting: &Object,
    request: &Object,
    client: &ToClient,
) -> Result<(), Refusal> {
    let mut news = lease.peer.listen();
    let mut filter = json!({});
    let mut methods = Vec::new();
    let mut uris = Vec::new();
    for list in LISTS {
        let key = format!("{list}ListChanged");
        let is_offered =
            greeting.get(&["result", "capabilities", list, "listChanged"]) == Some(true);
        if is_offered && request.get(&["params", "notifications", &key]) == Some(true) {
            filter[key] = true.into();
            methods.push(format!("notifications/{list}/list_changed"));
        }
    }
    let asked: Vec<String> = request
        .get(&["params", "notifications", "resourceSubscriptions"])
        .unwrap_or_default();
    for uri in asked.into_iter().take(MOST_SUBSCRIPTIONS) {
        if lease
            .peer
            .ask(Object::calling(SUBSCRIBE, &json!({"uri": uri})))
            .await?
            .raw(&["result"])
            .is_some()
        {
            uris.push(uri);
            filter["resourceSubscriptions"] = json!(uris);
        }
    }
    lease.only_listen();
    client
        .send(
            Object::calling(ACKNOWLEDGED, &json!({"notifications": filter}))
                .with(SUBSCRIPTION, &request.id()),
        )
        .await?;
    while let Some(message) = news.recv().await {
        let is_subscribed = |uri: String| uris.iter().any(|own| uri.starts_with(own));
        if methods.contains(&message.method())
            || (message.method() == UPDATED && message.get(URI).is_some_and(is_subscribed))
        {
            client
                .send(message.with(SUBSCRIPTION, &request.id()))
                .await?;
        }
    }
    Ok(())
}

/// With the members that this revision adds to a result.
fn complete(mut response: Object, method: &str) -> Object {
    if response.raw(&["result"]).is_none() {
        return response;
    }
    if method.ends_with("/list") || matches!(method, DISCOVER | "resources/read") {
        response = response
            .with(&["result", "ttlMs"], &0)
            .with(&["result", "cacheScope"], &"private");
    }
    response.with(RESULT_TYPE, &"complete")
}

impl ParkedCalls {
    fn take(&mut self, state: &str, target: &[Option<String>; 3]) -> Option<Parked> {
        self.0.remove(
            self.0
                .iter()
                .position(|parked| parked.state == state && parked.target == *target)?,
        )
    }

    /// Returns the response to `request`, which puts the question.
    fn put(&mut self, parked: Parked, request: &Object) -> Object {
        let question = parked
            .question
            .clone()
            .without(&["id"])
            .without(&["jsonrpc"]);
        let response =
            request.result(&json!({"resultType": "input_required", "requestState": parked.state}));
        parked.call.set_role(Role::Parked);
        self.0.drain(..self.0.len().saturating_sub(MOST_PARKED - 1));
        self.0.push_back(parked);
        response.with(&["result", "inputRequests", INPUT], &question)
    }
}
