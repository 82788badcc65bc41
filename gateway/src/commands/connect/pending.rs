//! Passes the server's messages to the client unchanged, and matches responses to requests.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};
use rmcp::model::{RequestId, ServerJsonRpcMessage, ServerResult};
use seatgate::Message;
use seatgate::util::method::{
    ACKNOWLEDGED, INITIALIZE, LIST_CHANGES, RESOURCE_UPDATED, TOOLS_LIST,
};
use seatgate::util::protocol::INTERNAL_ERROR;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

/// A client's request, which may be sent more than once.
#[derive(Clone)]
pub struct RelayedCall {
    pub id: RequestId,
    pub message: Message,
    /// Whether the server has acknowledged this subscription before. Clones share the flag, so its
    /// address also identifies the call.
    acknowledged: Arc<AtomicBool>,
}

/// How a request ended, with the reply for the client.
pub struct Answer {
    pub text: String,
    pub outcome: Outcome,
}

/// How a request ended, which decides whether it is sent again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// The server answered, or refused in a way that repeating will not change.
    Final,
    /// The server did not run the request, because its `Mcp-*` headers were missing or wrong.
    HeaderMismatch,
    /// The request failed, and might succeed a little later.
    Transient,
    /// The reply's stream ended early.
    Truncated,
}

/// The requests that wait for their answers.
///
/// An answer is held here until rmcp has seen it too. Otherwise the client could call a tool before
/// rmcp has learned from the tool list which arguments go into headers.
pub struct PendingRequests {
    client: mpsc::Sender<String>,
    waiting: Mutex<HashMap<RequestId, Waiting>>,
}

struct Waiting {
    call: RelayedCall,
    answer: Option<Answer>,
    asker: oneshot::Sender<Answer>,
}

/// The members that tell what kind of message the server sent.
#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(default)]
    id: Value,
    method: Option<String>,
    #[serde(borrow)]
    result: Option<&'a RawValue>,
    error: Option<Value>,
}

impl<'a> Envelope<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        // serde would also read a struct from an array, which would be a batch.
        if !text.trim_start().starts_with('{') {
            return None;
        }
        serde_json::from_str(text).ok()
    }
}

impl RelayedCall {
    pub fn new(id: RequestId, message: Message) -> Self {
        Self {
            id,
            message,
            acknowledged: Arc::default(),
        }
    }

    /// Returns whether this is a request for `method`.
    pub fn is(&self, method: &str) -> bool {
        self.message.method() == Some(method)
    }
}

impl Answer {
    /// Creates an internal error with `message` as the answer to the request `id`.
    pub fn failure(id: &RequestId, outcome: Outcome, message: &str) -> Self {
        Self::error(
            id,
            outcome,
            &json!({"code": INTERNAL_ERROR, "message": message}),
        )
    }

    /// Creates the answer for a request whose stream ended before its response.
    pub fn truncated(id: &RequestId) -> Self {
        let message = "The connection ended before the answer came. The call may have taken effect: check before repeating it.";
        Self::failure(id, Outcome::Truncated, message)
    }

    /// Creates the answer that carries the JSON-RPC `error` object.
    pub fn error(id: &RequestId, outcome: Outcome, error: &Value) -> Self {
        Self {
            text: json!({"jsonrpc": "2.0", "id": id, "error": error}).to_string(),
            outcome,
        }
    }
}

impl PendingRequests {
    /// Creates an empty table. The server's requests and notifications go to `client`.
    pub fn new(client: mpsc::Sender<String>) -> Self {
        Self {
            client,
            waiting: Mutex::default(),
        }
    }

    /// Registers `call`, and returns the channel on which its answer will arrive.
    pub fn expect(&self, call: RelayedCall) -> oneshot::Receiver<Answer> {
        let (asker, answer) = oneshot::channel();
        self.waiting().insert(
            call.id.clone(),
            Waiting {
                call,
                answer: None,
                asker,
            },
        );
        answer
    }

    /// Stops waiting for the answer to the request `id`.
    pub fn forget(&self, id: &RequestId) {
        self.waiting().remove(id);
    }

    /// Handles one message from the server, which came in the reply to `call` or on a GET stream.
    ///
    /// A request or notification goes straight to the client. A response is held, and the result is
    /// the shortened form of it that rmcp has to see.
    pub async fn receive(&self, text: &str, call: Option<&RelayedCall>) -> Option<Value> {
        let Some(envelope) = Envelope::parse(text) else {
            tracing::warn!("dropped something from the server that is not one JSON-RPC message");
            return None;
        };
        if let Some(method) = envelope.method {
            // A subscription is renewed when its stream ends, but the client made it only once.
            let is_renewal = method == ACKNOWLEDGED
                && call.is_some_and(|call| call.acknowledged.swap(true, Ordering::Relaxed));
            let lines = if is_renewal {
                catch_up(text)
            } else {
                vec![text.to_owned()]
            };
            for line in lines {
                let _ = self.client.send(line).await;
            }
            return None;
        }
        let id = RequestId::deserialize(&envelope.id).ok();
        let call = match call {
            Some(call) => call.clone(),
            None => self.waiting().get(id.as_ref()?)?.call.clone(),
        };
        let is_its_own = id.as_ref() == Some(&call.id);
        let answer = Answer {
            text: text.to_owned(),
            outcome: Outcome::Final,
        };
        match (envelope.result, envelope.error) {
            (_, Some(_)) if is_its_own => Some(self.refuse(&call, answer)),
            (_, Some(error)) => {
                Some(self.refuse(&call, Answer::error(&call.id, Outcome::Final, &error)))
            }
            (Some(result), None) if is_its_own => {
                self.hold(&call, answer);
                Some(json!({"jsonrpc": "2.0", "id": call.id, "result": gist(&call, result.get())}))
            }
            _ => None,
        }
    }

    /// Holds an error as the answer to `call`, and returns the form of it that rmcp has to see.
    pub fn refuse(&self, call: &RelayedCall, answer: Answer) -> Value {
        let reply: Value = serde_json::from_str(&answer.text).unwrap_or_default();
        self.hold(call, answer);
        let message = reply["error"]["message"].as_str().unwrap_or_default();
        let error = json!({"code": INTERNAL_ERROR, "message": message});
        json!({"jsonrpc": "2.0", "id": call.id, "error": error})
    }

    /// Delivers the held answer to the request that rmcp has `seen` a response for.
    ///
    /// If no answer is held, rmcp made the response up because the stream was lost. The request
    /// then ends as truncated.
    pub fn release(&self, seen: &ServerJsonRpcMessage) {
        let (id, result) = match seen {
            ServerJsonRpcMessage::Response(response) => {
                (Some(&response.id), Some(&response.result))
            }
            ServerJsonRpcMessage::Error(error) => (error.id.as_ref(), None),
            _ => return,
        };
        let Some(Waiting {
            call,
            answer,
            asker,
        }) = id.and_then(|id| self.waiting().remove(id))
        else {
            return;
        };
        let mut answer = answer.unwrap_or_else(|| Answer::truncated(&call.id));
        if let Some(ServerResult::ListToolsResult(kept)) = result
            && let Ok(mut reply) = serde_json::from_str::<Value>(&answer.text)
            && let Some(Value::Array(tools)) = reply.pointer_mut("/result/tools")
            && tools.len() != kept.tools.len()
        {
            // An HTTP client must not offer a tool whose `x-mcp-header` marks are invalid.
            tools.retain(|tool| kept.tools.iter().any(|kept| tool["name"] == *kept.name));
            answer.text = reply.to_string();
        }
        let _ = asker.send(answer);
    }

    /// Ends a request that rmcp could not send, with `message` as its error.
    pub fn fail(&self, id: &RequestId, message: &str) {
        if let Some(waiting) = self.waiting().remove(id) {
            let _ = waiting
                .asker
                .send(Answer::failure(id, Outcome::Transient, message));
        }
    }

    /// Ends all requests without an answer.
    pub fn close(&self) {
        self.waiting().clear();
    }

    fn hold(&self, call: &RelayedCall, answer: Answer) {
        // rmcp repeats `initialize` by itself, and another call may have its id by then.
        if let Some(waiting) = self.waiting().get_mut(&call.id)
            && Arc::ptr_eq(&waiting.call.acknowledged, &call.acknowledged)
        {
            waiting.answer = Some(answer);
        }
    }

    fn waiting(&self) -> MutexGuard<'_, HashMap<RequestId, Waiting>> {
        self.waiting.lock()
    }
}

/// Returns a change notification for each list and resource in a renewed subscription's
/// `acknowledgement`. The server does not replay what the client missed in between.
fn catch_up(acknowledgement: &str) -> Vec<String> {
    let params = &serde_json::from_str::<Value>(acknowledgement).unwrap_or_default()["params"];
    let followed = &params["notifications"];
    let notification = |method: &str, mut details: Value| {
        if let Some(meta) = params.get("_meta") {
            details["_meta"] = meta.clone();
        }
        json!({"jsonrpc": "2.0", "method": method, "params": details}).to_string()
    };
    let mut notifications = Vec::new();
    for (flag, method) in LIST_CHANGES {
        if followed[flag] == true {
            notifications.push(notification(method, json!({})));
        }
    }
    if let Some(uris) = followed["resourceSubscriptions"].as_array() {
        for uri in uris {
            notifications.push(notification(RESOURCE_UPDATED, json!({"uri": uri})));
        }
    }
    notifications
}

/// Returns the part of `result` that rmcp acts on, in a form that its types always accept.
fn gist(call: &RelayedCall, result: &str) -> Value {
    let parse = |text| serde_json::from_str::<Value>(text).unwrap_or_default();
    if call.is(INITIALIZE) {
        let agreed = parse(result);
        let asked = parse(call.message.params().unwrap_or_default());
        let version = agreed["protocolVersion"]
            .as_str()
            .or(asked["protocolVersion"].as_str());
        return json!({"protocolVersion": version, "capabilities": {}, "serverInfo": {"name": "", "version": ""}});
    }
    if call.is(TOOLS_LIST)
        && call.message.protocol_version().is_some()
        && let Some(tools) = parse(result)["tools"].as_array()
    {
        let schemas = tools
            .iter()
            .map(|tool| json!({"name": tool["name"], "inputSchema": tool["inputSchema"]}));
        return json!({"tools": schemas.collect::<Vec<_>>()});
    }
    json!({})
}
