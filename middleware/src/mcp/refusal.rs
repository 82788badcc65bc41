//! Every way a request can be turned away, and the one mapping to status, challenge and body.

use std::borrow::Cow;
use std::time::Duration;

use http::header::{ALLOW, CACHE_CONTROL, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use serde_json::json;

use super::challenge::Challenge;
use super::message::Message;
use super::protocol;
use super::waiting_call::{WaitingCall, advice};
use crate::base::body::{Body, json_response};

/// The reason why a request was not served. Its text tells the caller what to do, and never holds a
/// secret.
///
/// The response for a refusal has the refusal in its extensions. It also has the [`Message`] if one
/// was read, and the [`Decision`](crate::Decision) if a policy or rate limit denied the request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// No bearer token was sent.
    #[error(
        "No token was sent. Send one in the header `Authorization: Bearer <token>`, with the word `Bearer`."
    )]
    MissingToken,
    /// The token has a form that no source of this route takes.
    #[error(
        "The token is not in a form that this server takes. Check that it was copied whole, and is under 48 KiB."
    )]
    MalformedToken,
    /// A signature or claim failed, or the provider said no. Holds the cause.
    #[error("The token was refused: {0}. Get a new token.")]
    InvalidToken(Cow<'static, str>),
    /// The token's lifetime is over.
    #[error("The token has expired. Refresh it or sign in again.")]
    ExpiredToken,
    /// The token was issued for another resource.
    #[error("The token was issued for another resource. Request one for this server's URL.")]
    WrongAudience,
    /// The seat registry does not hold the token.
    #[error("This seat token is not in the registry. Ask the operator for a seat.")]
    UnknownToken,
    /// The seat token is from before a rotation.
    #[error("This seat token was replaced by a rotation. Read the seat's token file again.")]
    StaleGeneration,
    /// The seat token, or the registry, belongs to another deployment.
    #[error("This seat token and this server belong to different planes. Use this plane's token.")]
    WrongPlane,
    /// The seat, or the sign-in, was revoked.
    #[error("This token was revoked. Sign in again, or ask the operator for a new seat.")]
    RevokedToken,
    /// The provider wants more of the caller before it issues a token for the upstream. Holds its
    /// challenge, in base64.
    #[error(
        "Your identity provider asks for more before this server may act as you. Sign in again."
    )]
    InsufficientClaims(String),
    /// There is no token with which the upstream could act as the caller. Holds why, and what the
    /// caller can do.
    #[error("This server acts as you, and has no token for that: {0}.")]
    NoUpstreamToken(Cow<'static, str>),
    /// The route acts with the caller's own account at a third party, and they have no connection
    /// that works. Holds why, and where to connect.
    #[error("{0}")]
    NotConnected(String),
    /// The caller's token for a third party could not be refreshed in time for this call. Holds
    /// what the caller can do.
    #[error("{0}")]
    ThirdPartyUnavailable(String),
    /// The token is valid, but its source's allowlist does not admit the caller.
    #[error("Your account is not admitted to this server. Ask the operator to allow it.")]
    NotAdmitted,
    /// An operator has blocked the caller.
    #[error("Your access to this server has been ended. If that is a mistake, ask the operator.")]
    UserBlocked,
    /// The user id could be taken for someone else's.
    #[error(
        "Your user name is reserved or could be taken for someone else's. Use another account."
    )]
    UnusableIdentity,
    /// The identity graph holds the user id for someone or something else.
    #[error("Your user name already belongs to someone else here. Ask the operator to resolve it.")]
    IdentityCollision,
    /// The token lacks a scope. Holds the scopes that a new token should have, held and missing
    /// alike.
    #[error("The token lacks a scope. Get one with: {}.", .0.join(" "))]
    InsufficientScope(Vec<String>),
    /// The `Origin` is not allowed.
    #[error(
        "Requests from this origin are not allowed. Ask the operator to add it to `allowed_origins`."
    )]
    ForbiddenOrigin,
    /// The `Host` is not allowed.
    #[error(
        "This host name is not served. Use the public URL, or have it added to `allowed_hosts`."
    )]
    ForbiddenHost,
    /// The policy does not let this caller send this message.
    #[error("The access policy does not allow this call. Change the call, or ask the operator.")]
    DeniedByPolicy,
    /// The agent's token has a list of tools, and the call asks for something else.
    #[error(
        "This token is limited to a list of tools, and this is not on it. Use a listed tool, or ask whoever gave you the token for another."
    )]
    NotDelegated,
    /// A [`Step`](crate::Step) or a handler denied the call. Holds the text that tells the caller
    /// why, and what to do.
    #[error("{0}")]
    Denied(Cow<'static, str>),
    /// A person must allow the call first. Holds the request that was made of them, or `None` if
    /// there is no store of approvals to make one in.
    #[error("{}", advice(.0.as_deref()))]
    ApprovalRequired(Option<Box<WaitingCall>>),
    /// The call could read or change another tenant's data. Holds why, and what the caller can do.
    #[error("This server keeps its users apart, and {0}, or ask the operator about `trust_tools`.")]
    CrossesTenants(Cow<'static, str>),
    /// The credential died while the call was running, so the service may have seen it.
    #[error(
        "Your access ended while the call was running. It may have taken effect: check before repeating it."
    )]
    /// The token expired or was revoked while the call was running, so the service may have seen
    /// the call.
    CallInterrupted,
    /// The tool is not in the route's [`ToolLock`](crate::ToolLock), or differs from it.
    #[error(
        "This tool is unknown, or has changed since the operator reviewed it, so the call was not made. Use another tool, or ask the operator to lock this one."
    )]
    ToolChanged,
    /// An argument claims an identity. Holds the guarded key.
    #[error("Identity-override spoof rejected: '{0}' is set by the server. Call again without it.")]
    IdentitySpoof(String),
    /// The HTTP request is ill-formed. Holds the cause and the fix.
    #[error("Bad request: {0}.")]
    BadRequest(Cow<'static, str>),
    /// The body is not one unambiguous JSON-RPC message. Holds the cause and the fix.
    #[error("Malformed message: {0}.")]
    MalformedMessage(Cow<'static, str>),
    /// The named `Mcp-*` header is missing, or differs from the body.
    #[error("The {0} header must be sent once and agree with the body.")]
    HeaderMismatch(&'static str),
    /// Nothing is served at this path.
    #[error("Nothing is served at this path. Check the server's URL.")]
    NotFound,
    /// The session does not exist, or is someone else's.
    #[error("Session not found. Start a new one with `initialize`.")]
    UnknownSession,
    /// The task does not exist, or is someone else's.
    #[error("Task not found. Use a task id that this server gave you.")]
    UnknownTask,
    /// The revision that the request names has no such method.
    #[error("Method not found in this revision of MCP.")]
    UnknownMethod,
    /// The `requestState` was not given to this caller.
    #[error("This `requestState` was not given to you. Send the request again without it.")]
    UnknownState,
    /// The `Last-Event-ID` is not of a stream of this caller's.
    #[error("No stream of yours has this `Last-Event-ID`. Open a stream without it.")]
    UnknownStream,
    /// The path does not take this method. Holds those that it takes.
    #[error("This path takes only {0}.")]
    MethodNotAllowed(&'static str),
    /// The body did not arrive in time.
    #[error("The request body did not arrive in time. Send it again.")]
    RequestTimeout,
    /// The seat already has a live session.
    #[error("This seat already has a live session. End that one, or use another seat.")]
    SeatInUse,
    /// The body is over the limit. Holds the limit in bytes.
    #[error("The request body is over the limit of {0} bytes. Send less.")]
    TooLarge(usize),
    /// The body is not declared as plain UTF-8 JSON.
    #[error("Send the body as `Content-Type: application/json`, in UTF-8 and uncompressed.")]
    UnsupportedMedia,
    /// The caller is over a rate limit. Holds the wait.
    #[error("You are over a rate limit. Try again in {} s.", seconds(.0))]
    RateLimited(Duration),
    /// The identity provider gave no verdict. Holds the wait.
    #[error("The identity provider cannot be asked now. Keep your token and try again in {} s.", seconds(.0))]
    ProviderUnavailable(Duration),
    /// The identity provider gave no verdict, and its answer points to a wrong URL or secret.
    #[error(
        "The identity provider refuses this server, or is not where it looks. Keep your token, and tell the operator."
    )]
    /// The identity provider's answer shows that its URL or the gateway's secret is wrong. Holds
    /// how long the caller should wait.
    ProviderMisconfigured(Duration),
    /// The seat registry, Redis or the identity graph cannot be used.
    #[error("The server cannot reach its own records. Keep your token and try again shortly.")]
    StoreUnavailable,
    /// A bound on connections or buffered bytes was reached.
    #[error("The server is overloaded. Try again shortly.")]
    Overloaded,
    /// The caller has as much of something that all share as they can have now. Holds what that is.
    #[error(
        "You have reached your share of this server's {0}. End some of your calls, or try again shortly."
    )]
    /// The caller has used up their share of a resource that all callers use. Holds the resource's
    /// name.
    OverShare(&'static str),
    /// A layer ran without its prerequisite, or a setting is wrong.
    #[error("The server is set up wrongly. Its log tells the operator why.")]
    Misconfigured,
    /// The upstream could not be reached, or broke off.
    #[error(
        "The MCP server did not answer. The call may have taken effect: check before repeating it."
    )]
    UpstreamUnavailable,
    /// The upstream is a program that could not be started, or that exited before its first answer.
    #[error("The MCP server did not start, so the call was not made. Tell the operator.")]
    UpstreamNotStarted,
    /// The upstream's reply cannot be passed on safely.
    #[error("The MCP server sent a reply that cannot be passed on. Tell the operator.")]
    UpstreamInvalid,
    /// The upstream answered 401, which no client can fix.
    #[error("The MCP server refused the gateway. Your token is fine: tell the operator.")]
    UpstreamRefused,
    /// The upstream found the request's head too large.
    #[error(
        "The MCP server refused the request's headers as too large. Send fewer cookies, or ask the operator to \
         narrow `forward_groups`."
    )]
    HeadersTooLarge,
    /// The upstream did not answer in time.
    #[error(
        "The MCP server took too long. The call may have taken effect: check before repeating it."
    )]
    UpstreamTimeout,
}

/// In the extensions of a refusal's response, this says that its body is not the refusal's usual
/// one, and must be kept.
#[derive(Clone)]
#[cfg_attr(not(feature = "sign-in"), allow(dead_code))]
pub(crate) struct OwnBody;

impl Refusal {
    /// Every value that [`reason`](Self::reason) can return, in sorted order.
    #[rustfmt::skip]
    pub const REASONS: &[&str] = &[
        "approval-required",
        "bad-request", "call-interrupted", "crosses-tenants", "denied-by-policy", "expired-token",
        "forbidden-host", "forbidden-origin", "header-mismatch", "headers-too-large", "identity-collision",
        "identity-spoof", "insufficient-claims", "insufficient-scope", "invalid-token", "malformed-message",
        "malformed-token", "method-not-allowed", "misconfigured", "missing-token", "no-upstream-token",
        "not-admitted", "not-connected", "not-delegated", "not-found", "overloaded", "provider-unavailable", "rate-limited", "request-timeout",
        "revoked-token", "seat-in-use", "stale-generation", "store-unavailable", "too-large",
        "tool-changed",
        "unknown-method",
        "unknown-session", "unknown-state", "unknown-stream", "unknown-task", "unknown-token",
        "unsupported-media", "unusable-identity", "upstream-invalid", "upstream-refused", "upstream-timeout",
        "upstream-unavailable", "user-blocked", "wrong-audience", "wrong-plane",
    ];

    /// Returns the refusal's stable name, which is sent in the header `X-Seatgate-Reason`.
    pub fn reason(&self) -> &'static str {
        self.row().1
    }

    /// Returns the refusal's HTTP status. A response that reports the refusal as a failed tool
    /// result has the status 200 instead.
    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.row().0).unwrap_or(StatusCode::FORBIDDEN)
    }

    /// Returns the HTTP response that refuses a request with `message`, for a service that makes
    /// its own refusals.
    pub fn into_reply(self, message: Option<&Message>) -> Response<Body> {
        self.respond(message, None)
    }

    /// Returns the JSON-RPC response that refuses `message`. It is a failed tool result if the
    /// model could correct its call, and otherwise an error.
    pub fn to_json(&self, message: Option<&Message>) -> String {
        self.to_traceable_json(message, None)
    }

    /// Returns [`to_json`](Self::to_json) with the id of the request's audit line. The id is also
    /// put into the text, because most clients show nothing else.
    pub(crate) fn to_traceable_json(
        &self,
        message: Option<&Message>,
        request_id: Option<&HeaderValue>,
    ) -> String {
        let reason = self.reason();
        let request_id = request_id.and_then(|id| id.to_str().ok());
        let text = match request_id {
            Some(id) => format!("{self} (Request id: {id})"),
            None => self.to_string(),
        };
        let (member, value) = if self.is_tool_result(message) {
            let mut result = json!({
                "content": [{"type": "text", "text": text}],
                "isError": true,
                "_meta": {"seatgate/reason": reason},
            });
            if message.is_some_and(Message::is_modern) {
                result["resultType"] = "complete".into();
            }
            if let Some(id) = request_id {
                result["_meta"]["seatgate/requestId"] = id.into();
            }
            if let Self::ApprovalRequired(Some(waiting)) = self {
                result["_meta"]["seatgate/approvalId"] = waiting.id.as_str().into();
            }
            ("result", result)
        } else {
            let mut error =
                json!({"code": self.code(), "message": text, "data": {"reason": reason}});
            if let Some(id) = request_id {
                error["data"]["requestId"] = id.into();
            }
            ("error", error)
        };
        // The id is echoed as it was written, so that no number loses a digit.
        let id = message
            .filter(|message| message.method().is_some())
            .and_then(Message::id)
            .unwrap_or("null");
        format!(r#"{{"jsonrpc":"2.0","id":{id},"{member}":{value}}}"#)
    }

    /// Builds the HTTP response. `challenge` holds the route's parameters for `WWW-Authenticate`.
    pub(crate) fn respond(
        self,
        message: Option<&Message>,
        challenge: Option<&Challenge>,
    ) -> Response<Body> {
        tracing::debug!(target: "seatgate::refusal", reason = self.reason(), "refused: {self}");
        let mut response = json_response(self.to_json(message));
        if !self.is_tool_result(message) {
            *response.status_mut() = self.status();
        }
        let headers = response.headers_mut();
        headers.insert("x-seatgate-reason", HeaderValue::from_static(self.reason()));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        let extra = match &self {
            Self::RateLimited(wait)
            | Self::ProviderUnavailable(wait)
            | Self::ProviderMisconfigured(wait) => Some((RETRY_AFTER, seconds(wait).into())),
            Self::StoreUnavailable
            | Self::ThirdPartyUnavailable(_)
            | Self::Overloaded
            | Self::OverShare(_) => Some((RETRY_AFTER, 1.into())),
            Self::MethodNotAllowed(methods) => HeaderValue::from_str(methods)
                .ok()
                .map(|value| (ALLOW, value)),
            _ => self
                .challenge(challenge.unwrap_or(&Challenge::default()))
                .map(|value| (WWW_AUTHENTICATE, value)),
        };
        headers.extend(extra);
        response.extensions_mut().insert(self);
        if let Some(message) = message {
            response.extensions_mut().insert(message.clone());
        }
        response
    }

    /// Returns the value of `WWW-Authenticate`, if this refusal has one.
    pub(crate) fn challenge(&self, challenge: &Challenge) -> Option<HeaderValue> {
        match self {
            Self::MissingToken => challenge.header(None, None),
            Self::InsufficientScope(scopes) => {
                challenge.header(Some("insufficient_scope"), Some(scopes))
            }
            Self::InsufficientClaims(claims) => {
                let start = challenge.header(Some("insufficient_claims"), None)?;
                HeaderValue::try_from(format!("{}, claims=\"{claims}\"", start.to_str().ok()?)).ok()
            }
            Self::BadRequest(_) => challenge.header(Some("invalid_request"), None),
            _ if self.row().0 == 401 => challenge.header(Some("invalid_token"), None),
            _ => None,
        }
    }

    /// Returns whether this refusal of `message` is sent as a failed tool result.
    fn is_tool_result(&self, message: Option<&Message>) -> bool {
        matches!(
            self,
            Self::IdentitySpoof(_)
                | Self::ToolChanged
                | Self::ApprovalRequired(_)
                | Self::DeniedByPolicy
                | Self::NotDelegated
                | Self::Denied(_)
                | Self::CrossesTenants(_)
                | Self::NotConnected(_)
        ) && message.and_then(Message::tool).is_some()
    }

    /// Returns the JSON-RPC error code. MCP reserves the negative codes, so Seatgate's own are the
    /// HTTP status times 100.
    fn code(&self) -> i32 {
        match self {
            Self::MalformedMessage(_) => -32600,
            Self::HeaderMismatch(_) => protocol::HEADER_MISMATCH,
            Self::UnknownSession => -32001,
            Self::UnknownMethod => protocol::METHOD_NOT_FOUND,
            Self::UnknownTask | Self::UnknownState => protocol::INVALID_PARAMS,
            _ => i32::from(self.row().0) * 100,
        }
    }

    /// Returns the HTTP status and the reason.
    fn row(&self) -> (u16, &'static str) {
        match self {
            Self::BadRequest(_) => (400, "bad-request"),
            Self::MalformedMessage(_) => (400, "malformed-message"),
            Self::HeaderMismatch(_) => (400, "header-mismatch"),
            Self::MissingToken => (401, "missing-token"),
            Self::MalformedToken => (401, "malformed-token"),
            Self::InvalidToken(_) => (401, "invalid-token"),
            Self::ExpiredToken => (401, "expired-token"),
            Self::WrongAudience => (401, "wrong-audience"),
            Self::UnknownToken => (401, "unknown-token"),
            Self::StaleGeneration => (401, "stale-generation"),
            Self::WrongPlane => (401, "wrong-plane"),
            Self::RevokedToken => (401, "revoked-token"),
            Self::InsufficientClaims(_) => (401, "insufficient-claims"),
            Self::NoUpstreamToken(_) => (403, "no-upstream-token"),
            Self::NotConnected(_) => (403, "not-connected"),
            Self::ThirdPartyUnavailable(_) => (503, "provider-unavailable"),
            Self::NotAdmitted => (403, "not-admitted"),
            Self::UserBlocked => (403, "user-blocked"),
            Self::UnusableIdentity => (403, "unusable-identity"),
            Self::IdentityCollision => (403, "identity-collision"),
            Self::InsufficientScope(_) => (403, "insufficient-scope"),
            Self::ForbiddenOrigin => (403, "forbidden-origin"),
            Self::ForbiddenHost => (403, "forbidden-host"),
            Self::DeniedByPolicy | Self::Denied(_) => (403, "denied-by-policy"),
            Self::NotDelegated => (403, "not-delegated"),
            Self::CrossesTenants(_) => (403, "crosses-tenants"),
            Self::ApprovalRequired(_) => (403, "approval-required"),
            Self::CallInterrupted => (403, "call-interrupted"),
            Self::IdentitySpoof(_) => (403, "identity-spoof"),
            Self::ToolChanged => (403, "tool-changed"),
            // These are not 404, because a client drops its session on a 404.
            Self::UnknownTask => (403, "unknown-task"),
            Self::UnknownState => (403, "unknown-state"),
            Self::UnknownStream => (403, "unknown-stream"),
            Self::NotFound => (404, "not-found"),
            Self::UnknownMethod => (404, "unknown-method"),
            Self::UnknownSession => (404, "unknown-session"),
            Self::MethodNotAllowed(_) => (405, "method-not-allowed"),
            Self::RequestTimeout => (408, "request-timeout"),
            Self::SeatInUse => (409, "seat-in-use"),
            Self::TooLarge(_) => (413, "too-large"),
            Self::UnsupportedMedia => (415, "unsupported-media"),
            Self::RateLimited(_) => (429, "rate-limited"),
            Self::HeadersTooLarge => (431, "headers-too-large"),
            Self::Misconfigured => (500, "misconfigured"),
            Self::UpstreamUnavailable | Self::UpstreamNotStarted => (502, "upstream-unavailable"),
            Self::UpstreamInvalid => (502, "upstream-invalid"),
            Self::UpstreamRefused => (502, "upstream-refused"),
            Self::ProviderUnavailable(_) | Self::ProviderMisconfigured(_) => {
                (503, "provider-unavailable")
            }
            Self::StoreUnavailable => (503, "store-unavailable"),
            Self::Overloaded | Self::OverShare(_) => (503, "overloaded"),
            Self::UpstreamTimeout => (504, "upstream-timeout"),
        }
    }
}

#[cfg(feature = "axum")]
impl axum_core::response::IntoResponse for Refusal {
    fn into_response(self) -> axum_core::response::Response {
        self.respond(None, None).map(axum_core::body::Body::new)
    }
}

/// Returns `wait` in whole seconds, rounded up so that a client does not retry too early.
fn seconds(wait: &Duration) -> u64 {
    wait.as_secs()
        .saturating_add(u64::from(wait.subsec_nanos() > 0))
        .max(1)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_list_of_reasons_is_that_of_the_table() {
        // A row is a tuple such as `(400, "bad-request")`, wherever rustfmt breaks its match arm.
        let source = include_str!("refusal.rs");
        let (table, _) = source.split_once("#[cfg(test)]").unwrap();
        let mut rows = BTreeSet::new();
        for tuple in table.split('(') {
            if let Some((status, rest)) = tuple.split_once(", \"")
                && status.parse::<u16>().is_ok()
            {
                rows.insert(rest.split('"').next().unwrap());
            }
        }
        assert_eq!(Vec::from_iter(rows), super::Refusal::REASONS);
    }
}
