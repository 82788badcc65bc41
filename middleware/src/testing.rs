//! Callers, tokens and messages for testing your own [`Policy`], [`Verifier`](crate::Verifier) and handlers.
//!
//! Nothing here authenticates. An identity from this module has the [`source`](Identity::source) `testing`, a
//! [`Gate`](crate::Gate) replaces it, and no layer will stamp or sign it. Enable the feature in
//! `[dev-dependencies]` only.
//!
//! ```
//! use seatgate::testing;
//!
//! let caller = testing::unverified_identity(testing::principal("ada").with_groups(vec!["eng".into()]));
//! assert_eq!((caller.user_id(), caller.source()), ("ada", "testing"));
//! ```

use http::request::Parts;
use http::{Method, Request};
use serde_json::{Value, json};

use crate::identity::principal::Principal;
use crate::identity::token::Token;
use crate::identity::{Identity, IdentityInner, UNVERIFIED};
use crate::layers::step::{Step, StepRequest};
use crate::mcp::limits::Limits;
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;
use crate::policy::action::Action;
use crate::policy::{Decision, Policy};

/// A person with this login, to give groups and scopes to.
pub fn principal(login: &str) -> Principal {
    Principal::new("urn:seatgate:testing", login, login)
}

/// `principal` as a handler or a policy would get them, with no token checked.
pub fn unverified_identity(principal: Principal) -> Identity {
    Identity::new(IdentityInner {
        principal,
        source: UNVERIFIED,
        source_name: UNVERIFIED.into(),
        prefixed: None,
        mapped: None,
        node_id: None,
        route_scopes: None,
    })
}

/// Returns `text` as the token that a verifier would get.
pub fn token(text: &str) -> Token {
    Token::new(text)
}

/// Builds a JSON-RPC request, and parses it as a gate does.
///
/// # Errors
///
/// Returns the refusal that a gate would give the request.
pub fn message(method: &str, params: Value) -> Result<Message, Refusal> {
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    Message::parse(request.to_string(), &Limits::default())
}

/// Builds a `tools/call` request for the tool `name`, and parses it as a gate does.
///
/// # Errors
///
/// Returns the refusal that a gate would give the request.
pub fn tool_call(name: &str, arguments: Value) -> Result<Message, Refusal> {
    message("tools/call", json!({"name": name, "arguments": arguments}))
}

/// Asks `policy` about `message` as a gate does, and returns its decision.
///
/// # Errors
///
/// Fails if the policy does, or if the message does not say what it acts on.
pub async fn decide(
    policy: &impl Policy,
    caller: &Identity,
    message: &Message,
) -> Result<Decision, Refusal> {
    let mut decisive = Decision::allow();
    for action in Action::all_of(message)? {
        decisive = policy.decide(caller, &action).await?;
        if !decisive.is_allowed() {
            break;
        }
    }
    Ok(decisive)
}

/// Runs `step` for a POST of `message`, and returns the head that the service would get.
///
/// # Errors
///
/// Returns the step's refusal.
pub async fn run_step(
    step: &impl Step,
    caller: &Identity,
    message: &Message,
) -> Result<Parts, Refusal> {
    let (mut head, ()) = Request::new(()).into_parts();
    head.method = Method::POST;
    step.run(StepRequest {
        caller,
        token: &token("testing"),
        message: Some(message),
        head: &mut head,
    })
    .await?;
    Ok(head)
}
