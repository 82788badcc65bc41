//! Answers a caller who has no connection yet, so that their client starts and can show them why.

use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use serde_json::{Value, json};

use super::Connector;
use crate::base::body::{Body, json_response};
use crate::mcp::message::Message;
use crate::mcp::refusal::{OwnBody, Refusal};
use crate::mcp::{method, protocol};
use crate::outbound::oauth::random_secret;

/// The start of the id of a session that the gateway opened itself. Once the caller has connected,
/// such a session is unknown, so their client opens one with the upstream.
const SESSION: &str = "seatgate-unconnected-";
/// Follows [`SESSION`] if the client can open a URL that an elicitation names.
const OPENS_URLS: &str = "url.";
/// The key of the gateway's entry in `inputRequests`.
const QUESTION: &str = "seatgate-connect";
const URL_ELICITATION_REQUIRED: i32 = -32042;
/// Longer parameters are not searched for the client's capabilities.
const LONGEST_PARAMS: usize = 64 << 10;

/// A request of a caller without a connection.
pub(crate) struct Unconnected<'a> {
    pub connector: &'a Connector,
    pub method: &'a Method,
    pub headers: &'a HeaderMap,
    pub message: Option<&'a Message>,
    pub is_seat: bool,
    /// What the caller is told for anything that needs the upstream.
    pub refusal: Refusal,
}

/// Whether a request is in a session that the gateway opened itself.
pub(crate) fn is_own_session(headers: &HeaderMap) -> bool {
    let id = headers.get(protocol::SESSION_ID);
    id.is_some_and(|id| id.as_bytes().starts_with(SESSION.as_bytes()))
}

impl Unconnected<'_> {
    /// Answers what needs no upstream, and refuses the rest.
    pub fn answer(self) -> Result<Response<Body>, Refusal> {
        let Some(message) = self.message else {
            return match *self.method {
                Method::DELETE if is_own_session(self.headers) => Ok(empty(StatusCode::NO_CONTENT)),
                Method::GET if is_own_session(self.headers) => {
                    Err(Refusal::MethodNotAllowed("POST, DELETE"))
                }
                _ => Err(self.refusal),
            };
        };
        let (Some(name), Some(_)) = (message.method(), message.id()) else {
            return Ok(empty(StatusCode::ACCEPTED));
        };
        let result = match name {
            method::INITIALIZE => return Ok(self.initialize(message)),
            method::DISCOVER => json!({
                "supportedVersions": [protocol::MODERN],
                "capabilities": {"tools": {}},
                "instructions": self.refusal.to_string(),
                "_meta": {protocol::META_SERVER_INFO: self.server_info()},
            }),
            method::PING => json!({}),
            method::TOOLS_LIST => json!({"tools": self.connector.0.tools}),
            "prompts/list" => json!({"prompts": []}),
            "resources/list" => json!({"resources": []}),
            "resources/templates/list" => json!({"resourceTemplates": []}),
            method::TOOLS_CALL => return self.elicitation(message).ok_or(self.refusal),
            _ => return Err(self.refusal),
        };
        Ok(complete(message, result))
    }

    fn initialize(&self, message: &Message) -> Response<Body> {
        let params = params_of(message);
        let version = match params["protocolVersion"].as_str() {
            Some(asked) if protocol::LEGACY.contains(&asked) => asked,
            _ => protocol::NEWEST_LEGACY,
        };
        let result = json!({
            "protocolVersion": version,
            "capabilities": {"tools": {}},
            "serverInfo": self.server_info(),
            "instructions": self.refusal.to_string(),
        });
        let mut response = reply(message, "result", &result);
        let mut id = SESSION.to_owned();
        if opens_urls(&params["capabilities"]) {
            id += OPENS_URLS;
        }
        if let Ok(id) = HeaderValue::try_from(id + &random_secret()) {
            response.headers_mut().insert(protocol::SESSION_ID, id);
        }
        response
    }

    /// Asks the client to open the account page, if it has declared that it can.
    fn elicitation(&self, message: &Message) -> Option<Response<Body>> {
        let url = self.connector.page_for(self.is_seat)?;
        let text = self.refusal.to_string();
        let mut question = json!({"mode": "url", "url": url, "message": text});
        let mut response = if message.is_modern() {
            let params = params_of(message);
            let was_asked = !params["inputResponses"][QUESTION].is_null();
            if was_asked || !opens_urls(&params["_meta"][protocol::META_CLIENT_CAPABILITIES]) {
                return None;
            }
            let result = json!({
                "resultType": "input_required",
                "inputRequests": {QUESTION: {"method": "elicitation/create", "params": question}},
            });
            reply(message, "result", &result)
        } else {
            let id = self.headers.get(protocol::SESSION_ID)?.to_str().ok()?;
            id.strip_prefix(SESSION)?.strip_prefix(OPENS_URLS)?;
            question["elicitationId"] = random_secret().into();
            let error = json!({
                "code": URL_ELICITATION_REQUIRED,
                "message": text,
                "data": {"reason": self.refusal.reason(), "elicitations": [question]},
            });
            reply(message, "error", &error)
        };
        let reason = HeaderValue::from_static(self.refusal.reason());
        response.headers_mut().insert("x-seatgate-reason", reason);
        response.extensions_mut().insert(self.refusal.clone());
        response.extensions_mut().insert(OwnBody);
        Some(response)
    }

    fn server_info(&self) -> Value {
        json!({"name": self.connector.0.title, "version": env!("CARGO_PKG_VERSION")})
    }
}

fn params_of(message: &Message) -> Value {
    match message.params() {
        Some(text) if text.len() <= LONGEST_PARAMS => {
            serde_json::from_str(text).unwrap_or_default()
        }
        _ => Value::Null,
    }
}

fn opens_urls(capabilities: &Value) -> bool {
    capabilities["elicitation"]["url"].is_object()
}

/// Answers with `result`, which no client may cache, since it changes when the caller connects.
fn complete(message: &Message, mut result: Value) -> Response<Body> {
    if message.is_modern() {
        result["resultType"] = "complete".into();
        result["ttlMs"] = 0.into();
        result["cacheScope"] = "private".into();
    }
    reply(message, "result", &result)
}

fn reply(message: &Message, member: &str, value: &Value) -> Response<Body> {
    let id = message.id().unwrap_or("null");
    json_response(format!(
        r#"{{"jsonrpc":"2.0","id":{id},"{member}":{value}}}"#
    ))
}

fn empty(status: StatusCode) -> Response<Body> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}
