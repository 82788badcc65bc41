//! Rewrites single messages from one era of MCP into what the other era allows.

use seatgate::util::json::Object;
use seatgate::util::{method, protocol};
use serde_json::json;

use super::requester::{Abilities, ELICITATION, is_url_elicitation};
use super::rpc::{RESULT_TYPE, Rpc, SERVER_INFO};

/// The code of "resource not found" before revision 2026-07-28, which forbids it.
const RESOURCE_NOT_FOUND: i32 = -32002;
/// The code with which a server of revision 2025-11-25 says that the user must first open a URL.
const URL_ELICITATION_REQUIRED: i32 = -32042;
const ERROR_CODE: &[&str] = &["error", "code"];
const ELICITATION_ID: &[&str] = &["params", "elicitationId"];
const STRUCTURED_CONTENT: &[&str] = &["result", "structuredContent"];
/// The start of the keys under which the URLs of such an error are put to a client of revision 2026-07-28.
pub const URL_KEY: &str = "url-";
/// The most of those URLs in one result.
const MOST_URLS: usize = 16;

/// Answers a session's `initialize` from `greeting`, which a server gave for all of its caller's sessions.
///
/// The session gets the revision that it asked for, unless the server knows only an older one.
pub fn shared_initialize(request: &Rpc, greeting: &Rpc) -> Rpc {
    let asked = agreed_version(request);
    let offered: String = greeting
        .get(&["result", "protocolVersion"])
        .unwrap_or_default();
    if asked >= offered.as_str() {
        return greeting.clone();
    }
    greeting
        .clone()
        .with(&["result", "protocolVersion"], &asked)
}

/// Answers `initialize` from `greeting`, the result of `server/discover`.
pub fn initialize_from_discover(request: &Rpc, greeting: &Rpc) -> Rpc {
    let server = greeting
        .get(SERVER_INFO)
        .unwrap_or_else(|| json!({"name": "unnamed", "version": "0"}));
    let mut result: Object = greeting.get(&["result"]).unwrap_or_default();
    for key in ["resultType", "supportedVersions", "ttlMs", "cacheScope"] {
        result = result.without(&[key]);
    }
    result = result.with(&["protocolVersion"], &agreed_version(request));
    request.result(&result.with(&["serverInfo"], &server))
}

/// Answers `server/discover` from `greeting`, the result of `initialize`.
pub fn discover_from_initialize(request: &Rpc, greeting: &Rpc) -> Rpc {
    let result: Object = greeting.get(&["result"]).unwrap_or_default();
    let result = result
        .with(&["supportedVersions"], &[protocol::MODERN])
        .without(&["protocolVersion"])
        .without(&["serverInfo"])
        .without(&["capabilities", "tasks"]);
    let response = request
        .result(&result)
        .with(SERVER_INFO, &greeting.raw(&["result", "serverInfo"]));
    response_for_modern(response, method::DISCOVER, Abilities::default())
}

/// Rewrites an earlier server's `response` to a call of `method` for a client of revision 2026-07-28.
pub fn response_for_modern(mut response: Rpc, method: &str, abilities: Abilities) -> Rpc {
    if !response.has(&["result"]) {
        return match response.get(ERROR_CODE) {
            Some(RESOURCE_NOT_FOUND) => response.with(ERROR_CODE, &protocol::INVALID_PARAMS),
            Some(URL_ELICITATION_REQUIRED) => ask_to_open_urls(response, abilities),
            _ => response,
        };
    }
    if method.ends_with("/list") || matches!(method, method::DISCOVER | method::RESOURCES_READ) {
        response = response
            .with(&["result", "ttlMs"], &0)
            .with(&["result", "cacheScope"], &"private");
    }
    response.with(RESULT_TYPE, &"complete")
}

/// Rewrites an earlier server's `question` as an entry of `inputRequests`.
pub fn question_for_modern(question: Rpc) -> Rpc {
    question
        .without(&["id"])
        .without(&["jsonrpc"])
        .without(ELICITATION_ID)
}

/// Rewrites the `response` of a server of revision 2026-07-28 to a call of `method` for an earlier client.
///
/// Earlier revisions allow only objects as a tool's `outputSchema` and `structuredContent`. Their clients reject a
/// whole list for one other schema. So both are left out, and the client reads the result's `content`.
pub fn response_for_legacy(response: Rpc, method: &str) -> Rpc {
    let response = response.without(RESULT_TYPE);
    match method {
        method::TOOLS_LIST => without_other_schemas(response),
        method::TOOLS_CALL => without_other_content(response),
        _ => response,
    }
}

/// Rewrites an entry of `inputRequests` as the request `id` to an earlier client.
pub fn question_for_legacy(mut question: Rpc, id: u64) -> Rpc {
    if is_url_elicitation(&question) && !question.has(ELICITATION_ID) {
        question = question.with(ELICITATION_ID, &format!("seatgate-{id}"));
    }
    question.with(&["jsonrpc"], &"2.0").with(&["id"], &id)
}

/// Returns the revision that `initialize` asks for, or the newest earlier one if the bridge does not know it.
fn agreed_version(initialize: &Rpc) -> &'static str {
    let asked: String = initialize
        .get(&["params", "protocolVersion"])
        .unwrap_or_default();
    protocol::LEGACY
        .into_iter()
        .find(|known| *known == asked)
        .unwrap_or(protocol::NEWEST_LEGACY)
}

/// Turns an error that lists URLs for the user to open into an `input_required` result.
///
/// A client that cannot open URLs gets the error under a code that its revision allows.
fn ask_to_open_urls(error: Rpc, abilities: Abilities) -> Rpc {
    let elicitations: Vec<Object> = error
        .get(&["error", "data", "elicitations"])
        .unwrap_or_default();
    if !abilities.url_elicitation || elicitations.is_empty() {
        return error.with(ERROR_CODE, &protocol::INTERNAL_ERROR);
    }
    let mut response = error
        .without(&["error"])
        .with(RESULT_TYPE, &"input_required");
    for (index, params) in elicitations.iter().take(MOST_URLS).enumerate() {
        let question = question_for_modern(Rpc::calling(ELICITATION, params));
        response = response.with(
            &["result", "inputRequests", &format!("{URL_KEY}{index}")],
            &*question,
        );
    }
    response
}

fn without_other_schemas(response: Rpc) -> Rpc {
    let is_allowed = |tool: &Object| {
        let kind: Option<String> = tool.get(&["outputSchema", "type"]);
        !tool.has(&["outputSchema"]) || kind.as_deref() == Some("object")
    };
    let mut tools: Vec<Object> = response.get(&["result", "tools"]).unwrap_or_default();
    if tools.iter().all(is_allowed) {
        return response;
    }
    for tool in &mut tools {
        if !is_allowed(tool) {
            *tool = std::mem::take(tool).without(&["outputSchema"]);
        }
    }
    response.with(&["result", "tools"], &tools)
}

fn without_other_content(mut response: Rpc) -> Rpc {
    let Some(structured) = response.raw(STRUCTURED_CONTENT) else {
        return response;
    };
    if structured.get().starts_with('{') {
        return response;
    }
    let content: Vec<serde::de::IgnoredAny> =
        response.get(&["result", "content"]).unwrap_or_default();
    if content.is_empty() {
        let text = json!([{"type": "text", "text": structured.get()}]);
        response = response.with(&["result", "content"], &text);
    }
    response.without(STRUCTURED_CONTENT)
}
