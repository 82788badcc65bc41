//! A client of a revision before 2026-07-28 at a server that speaks only that one.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use seatgate::Refusal;
use serde_json::json;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::instance::Instance;
use super::json::Object;
use super::peer::Role;
use super::protocol::*;
use super::reply::ToClient;

const MOST_ROUNDS: usize = 64;
/// Of all the URIs that one session subscribes to.
const SUBSCRIBED_BYTES: usize = 64 << 10;

/// What such a client expects its server to remember.
#[derive(Default)]
pub struct LegacyClient {
    level: Option<String>,
    uris: BTreeSet<String>,
    last_id: u64,
    questions: HashMap<u64, oneshot::Sender<Object>>,
    subscription: Option<AbortOnDropHandle<Option<()>>>,
}

/// The answer to `initialize`, from `greeting`, the one to `server/discover`.
pub fn initialized(request: &Object, greeting: &Object) -> Object {
    let asked: String = request
        .get(&["params", "protocolVersion"])
        .unwrap_or_default();
    let version = LEGACY
        .into_iter()
        .find(|known| *known == asked)
        .unwrap_or(LEGACY[0]);
    let server = greeting
        .get(SERVER_INFO)
        .unwrap_or_else(|| json!({"name": "unnamed", "version": "0"}));
    let result: Object = greeting.get(&["result"]).unwrap_or_default();
    let result = ["resultType", "supportedVersions", "ttlMs", "cacheScope"]
        .iter()
        .fold(result, |result, key| result.without(&[key]));
    request.result(
        &result
            .with(&["protocolVersion"], &version)
            .with(&["serverInfo"], &server),
    )
}

/// Starts listening for news, once.
pub async fn begin(instance: &Instance) -> Result<(), Refusal> {
    let has_begun = instance.legacy_client.lock().subscription.is_some();
    if has_begun {
        Ok(())
    } else {
        subscribe(instance).await
    }
}

/// Takes a notification or a response.
pub async fn take(instance: &Instance, message: Object) -> Result<(), Refusal> {
    if message.method() == INITIALIZED {
        begin(instance).await?;
    } else if message.is_response() {
        let waiting = message
            .get(&["id"])
            .and_then(|id| instance.legacy_client.lock().questions.remove(&id));
        drop(waiting.map(|waiting| waiting.send(message)));
    }
    Ok(())
}

pub async fn call(instance: &Instance, request: Object, client: &ToClient) -> Result<(), Refusal> {
    match (request.method().as_str(), request.get::<String>(URI)) {
        (PING, _) => {}
        (SET_LEVEL, _) => instance.legacy_client.lock().level = request.get(&["params", "level"]),
        (SUBSCRIBE, Some(uri)) => {
            if uri.len()
                + instance
                    .legacy_client
                    .lock()
                    .uris
                    .iter()
                    .map(String::len)
                    .sum::<usize>()
                > SUBSCRIBED_BYTES
            {
                return client
                    .send(request.error(INVALID_PARAMS, "Too many subscriptions: end some first."))
                    .await;
            }
            instance.legacy_client.lock().uris.insert(uri);
            subscribe(instance).await?;
        }
        (UNSUBSCRIBE, Some(uri)) => {
            instance.legacy_client.lock().uris.remove(&uri);
            subscribe(instance).await?;
        }
        _ => return relay(instance, request, client).await,
    }
    client.send(request.result(&json!({}))).await
}

/// Calls again with the client's answers for as long as the server needs input.
async fn relay(instance: &Instance, request: Object, client: &ToClient) -> Result<(), Refusal> {
    let level = instance
        .legacy_client
        .lock()
        .level
        .clone()
        .unwrap_or_else(|| "info".into());
    let first = instance.opening.modernize(request).with(LOG_LEVEL, &level);
    let mut request = first.clone();
    for _ in 0..MOST_ROUNDS {
        let mut call = instance.peer.call(request, Role::Running).await?;
        let mut response = loop {
            match call.next().await? {
                Some(message) if message.is_response() => break message,
                Some(message) => client.send(message).await?,
                None => return Ok(()),
            }
        };
        if response
            .get::<String>(RESULT_TYPE)
            .is_none_or(|kind| kind != "input_required")
        {
            return client.send(response.without(RESULT_TYPE)).await;
        }
        response.room = None;
        request = response
            .raw(&["result", "requestState"])
            .iter()
            .fold(first.clone(), |request, state| {
                request.with(REQUEST_STATE, state)
            });
        let questions: Object = response
            .get(&["result", "inputRequests"])
            .unwrap_or_default();
        for (key, question) in questions.members() {
            let answer = ask(
                instance,
                Object::parse(question.get().as_bytes()).unwrap_or_default(),
                client,
            )
            .await?;
            let Some(result) = answer.raw(&["result"]) else {
                return client.send(answer.with(&["id"], &first.id())).await;
            };
            request = request.with(&["params", "inputResponses", key], &result);
        }
    }
    client
        .send(first.error(INTERNAL_ERROR, "The server keeps asking for input."))
        .await
}

async fn ask(instance: &Instance, question: Object, client: &ToClient) -> Result<Object, Refusal> {
    let (sender, answer) = oneshot::channel();
    let id = {
        let state = &mut *instance.legacy_client.lock();
        state.last_id += 1;
        state.questions.retain(|_, waiting| !waiting.is_closed());
        state.questions.insert(state.last_id, sender);
        state.last_id
    };
    client
        .send(question.with(&["jsonrpc"], &"2.0").with(&["id"], &id))
        .await?;
    instance
        .peer
        .until_ended(answer)
        .await
        .and_then(Result::ok)
        .ok_or(Refusal::UpstreamUnavailable)
}

/// Listens for all that the client would be told, in place of any earlier subscription.
async fn subscribe(instance: &Instance) -> Result<(), Refusal> {
    let mut filter = json!({"resourceSubscriptions": instance.legacy_client.lock().uris});
    LISTS
        .iter()
        .for_each(|list| filter[format!("{list}ListChanged")] = true.into());
    let request = instance
        .opening
        .modernize(Object::calling(LISTEN, &json!({"notifications": filter})));
    let mut call = instance.peer.call(request, Role::Quiet).await?;
    let peer = Arc::clone(&instance.peer);
    call.cancels = true;
    // Its acknowledgement, or the error of a server that has no news.
    call.next().await?;
    let task = tokio::spawn(async move {
        loop {
            peer.announce(
                call.next()
                    .await
                    .ok()?
                    .filter(|message| !message.is_response())?
                    .without(SUBSCRIPTION),
            );
        }
    });
    instance.legacy_client.lock().subscription = Some(AbortOnDropHandle::new(task));
    Ok(())
}
