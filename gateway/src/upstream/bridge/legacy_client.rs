//! The calls of a client of a revision before 2026-07-28.
//!
//! Such a client expects its server to remember its log level and its subscriptions. The session remembers them
//! instead, because one server may serve several sessions, and one session may see several servers.

use seatgate::Refusal;
use seatgate::util::json::Object;
use seatgate::util::{method, protocol};
use serde_json::json;
use tokio::sync::oneshot;

use super::handshake::modernize;
use super::instance::Instance;
use super::reply::ToClient;
use super::requester::{QUESTIONS_CLOSED, Requester};
use super::rpc::{LEVEL, LOG_LEVEL, Level, REQUEST_STATE, RESULT_TYPE, Rpc, URI};
use super::session::Asker;
use super::{subscriptions, translate};

/// How often one call is repeated for a server that keeps asking for input.
const MOST_ROUNDS: usize = 64;

/// Runs `request` at a server of an earlier revision, and sends what comes back to `client`.
///
/// # Errors
///
/// Fails if the server ends first, or the client has gone.
pub async fn call_legacy(
    instance: &Instance,
    mut request: Rpc,
    requester: &Requester,
    client: &ToClient,
) -> Result<(), Refusal> {
    let audience = &instance.peer.audience;
    let mut subscribed = None;
    match (request.method().as_str(), subscription_uri(&request)) {
        (method::SET_LEVEL, _) => {
            if let Some(level) = Level::at(&request, LEVEL) {
                if let Some(session) = &requester.session {
                    session.set_level(level);
                }
                // The server sends what any session wants, and each session's own level filters that.
                if let Some(lowest) = subscriptions::lowest_level(audience) {
                    request = request.with(LEVEL, &lowest.name());
                }
            }
        }
        (method::SUBSCRIBE, Some(uri)) => {
            if let Some(session) = &requester.session {
                let is_new = !session.has_uri(&uri);
                // It is noted first, since the server's first update can follow its answer at once.
                if !session.subscribe(&uri) {
                    return client.send(too_many_subscriptions(&request)).await;
                }
                if is_new {
                    subscribed = Some((session, uri));
                }
            }
        }
        (method::UNSUBSCRIBE, Some(uri)) => {
            if let Some(session) = &requester.session {
                session.unsubscribe(&uri);
            }
            if audience.sessions().iter().any(|other| other.has_uri(&uri)) {
                return client.send(request.result(&json!({}))).await;
            }
        }
        _ => {}
    }

    let mut call = instance.peer.call(request, requester).await?;
    let Some(response) = client.relay_until_response(&mut call).await? else {
        return Ok(());
    };
    if let Some((session, uri)) = subscribed
        && !response.has(&["result"])
    {
        session.unsubscribe(&uri);
    }
    client.send(response).await
}

/// Runs `request` at a server of revision 2026-07-28, and sends what comes back to `client`.
///
/// # Errors
///
/// Fails if the server ends first, or the client has gone.
pub async fn call_modern(
    instance: &Instance,
    request: Rpc,
    requester: &Requester,
    client: &ToClient,
) -> Result<(), Refusal> {
    let session = requester.session.as_ref();
    match (request.method().as_str(), subscription_uri(&request)) {
        (method::PING, _) => {}
        (method::SET_LEVEL, _) => {
            if let Some(session) = session
                && let Some(level) = Level::at(&request, LEVEL)
            {
                session.set_level(level);
            }
        }
        (method::SUBSCRIBE, Some(uri)) => {
            if let Some(session) = session {
                if !session.subscribe(&uri) {
                    return client.send(too_many_subscriptions(&request)).await;
                }
                subscriptions::listen_for_sessions(instance).await?;
            }
        }
        (method::UNSUBSCRIBE, Some(uri)) => {
            if let Some(session) = session {
                session.unsubscribe(&uri);
                subscriptions::listen_for_sessions(instance).await?;
            }
        }
        _ => return call_until_complete(instance, request, requester, client).await,
    }
    client.send(request.result(&json!({}))).await
}

/// Calls the server again with the client's answers, for as long as it responds with `input_required`.
async fn call_until_complete(
    instance: &Instance,
    request: Rpc,
    requester: &Requester,
    client: &ToClient,
) -> Result<(), Refusal> {
    let method = request.method();
    let level = requester
        .session
        .as_ref()
        .and_then(|session| session.level())
        .unwrap_or(Level::INFO);
    let initialize = requester.initialize();
    let bytes = request.size();
    let add_meta = move || modernize(request, &initialize).with(LOG_LEVEL, &level.name());
    let first = requester.caller.compute(bytes, add_meta).await;

    let mut request = first.clone();
    for _ in 0..MOST_ROUNDS {
        let mut call = instance.peer.call(request, requester).await?;
        let Some(response) = client.relay_until_response(&mut call).await? else {
            return Ok(());
        };
        if response.get::<String>(RESULT_TYPE).as_deref() != Some("input_required") {
            return client
                .send(translate::response_for_legacy(response, &method))
                .await;
        }

        request = first.clone();
        if let Some(state) = response.raw(&["result", "requestState"]) {
            request = request.with(REQUEST_STATE, &state);
        }
        let questions: Object = response
            .get(&["result", "inputRequests"])
            .unwrap_or_default();
        // Each answer stays counted until the call has been sent again.
        let mut answers = Vec::new();
        for (key, question) in questions.members() {
            let question = Object::parse(question.get().as_bytes()).unwrap_or_default();
            let answer = ask(instance, Rpc::new(question, None), requester, client).await?;
            let Some(result) = answer.raw(&["result"]) else {
                return client.send(answer.with(&["id"], &first.id())).await;
            };
            request = request.with(&["params", "inputResponses", &key], &result);
            answers.push(answer);
        }
    }
    client
        .send(first.error(
            protocol::INTERNAL_ERROR,
            "The server keeps asking for input.",
        ))
        .await
}

/// Puts one entry of `inputRequests` to the client. Returns its answer, or an error response if it cannot be asked.
async fn ask(
    instance: &Instance,
    question: Rpc,
    requester: &Requester,
    client: &ToClient,
) -> Result<Rpc, Refusal> {
    let (sender, answer) = oneshot::channel();
    let mut id = None;
    if let Some(session) = &requester.session
        && requester.abilities.can_answer(&question)
    {
        id = session.add_question(Asker::Bridge(sender));
    }
    let Some(id) = id else {
        let text = format!(
            "The server needs {}, which this client cannot be asked for.",
            question.method()
        );
        return Ok(question.error(protocol::INTERNAL_ERROR, &text));
    };
    let envelope = question.envelope();
    client
        .send(translate::question_for_legacy(question, id))
        .await?;
    let answer = instance.peer.questions_closed.run_until_cancelled(answer);
    let Some(answer) = instance.peer.until_ended(answer).await? else {
        return Ok(envelope.error(protocol::INTERNAL_ERROR, QUESTIONS_CLOSED));
    };
    // The sender is dropped when the session ends.
    answer.map_err(|_| Refusal::UnknownSession)
}

/// Returns the URI of a request that subscribes or unsubscribes. Other requests can be large, and are not searched.
fn subscription_uri(request: &Rpc) -> Option<String> {
    match request.method().as_str() {
        method::SUBSCRIBE | method::UNSUBSCRIBE => request.get(URI),
        _ => None,
    }
}

fn too_many_subscriptions(request: &Rpc) -> Rpc {
    request.error(
        protocol::INVALID_PARAMS,
        "Too many subscriptions: end some first.",
    )
}
