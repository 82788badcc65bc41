//! Serves the grant types that make delegated tokens, and the revocation of those tokens. None of
//! this needs a provider, so a gateway that has only seats serves it too.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::header::{ALLOW, CACHE_CONTROL, PRAGMA};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use serde_json::{Value, json};
use url::form_urlencoded;

use super::client_credentials::CLIENT_CREDENTIALS;
use super::request::Incoming;
use super::route::is_url_of;
use super::token::required;
use super::{MOST_REQUESTS, OAuthError, json as json_reply, with_status};
use crate::base::body::Body;
use crate::base::clock;
use crate::base::error::ConfigError;
use crate::base::share::Pool;
use crate::gate::Gate;
use crate::identity::Identity;
use crate::identity::actor::Actor;
use crate::identity::agents::{Agents, DelegatedToken, Delegation, DelegationError};
use crate::identity::token::Token;
use crate::layers::audit::AuditLog;
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

pub(super) const TOKEN_EXCHANGE: &str = "urn:ietf:params:oauth:grant-type:token-exchange";
const ACCESS_TOKEN: &str = "urn:ietf:params:oauth:token-type:access_token";
const JWT: &str = "urn:ietf:params:oauth:token-type:jwt";
/// The name of an agent whose client knows only the parameters of RFC 8693.
const UNNAMED: &str = "agent";
const SINGLE_PARAMETERS: [&str; 7] = [
    "grant_type",
    "subject_token",
    "subject_token_type",
    "requested_token_type",
    "scope",
    "name",
    "expires_in",
];

/// Answers `/oauth/token` and `/oauth/revoke` for delegated tokens, and passes every other request
/// on. Mount it outside the gates. A [`SignInLayer`](super::SignInLayer) does the same by itself.
#[derive(Clone)]
pub struct TokenExchangeLayer {
    exchange: Arc<Exchange>,
    requests: Arc<Pool>,
}

pub(super) struct Exchange {
    /// The gates whose sources have [`Agents`].
    pub gates: Vec<Gate>,
    audit: Option<AuditLog>,
}

impl TokenExchangeLayer {
    /// Creates the layer for those of `gates` whose sources have [`Agents`]. It records each new
    /// and each revoked token in `audit`.
    ///
    /// # Errors
    ///
    /// Fails if there is no such gate.
    pub fn new<'a>(
        gates: impl IntoIterator<Item = &'a Gate>,
        audit: Option<AuditLog>,
    ) -> Result<Self, ConfigError> {
        let exchange = Exchange::new(gates, audit);
        if !exchange.allows_delegation() {
            let message = "no gate takes delegated tokens: give its sources `Agents`";
            return Err(ConfigError::new("agents", message));
        }
        Ok(Self {
            exchange: Arc::new(exchange),
            requests: Pool::new(MOST_REQUESTS),
        })
    }

    /// Returns whether `path` is one of the layer's two endpoints.
    pub fn serves(&self, path: &str) -> bool {
        matches!(path, "/oauth/token" | "/oauth/revoke")
    }

    /// Answers a request to one of the endpoints. Any other path gets 404.
    pub async fn answer(self, request: Request<Body>) -> Response<Body> {
        if !self.serves(request.uri().path()) {
            return Refusal::NotFound.into_reply(None);
        }
        let mut response = if request.method() == Method::POST {
            let outcome = self.post(request).await;
            outcome.unwrap_or_else(OAuthError::response)
        } else {
            let mut response = OAuthError("invalid_request", "Use POST.".into()).response();
            let allowed = HeaderValue::from_static("POST");
            response.headers_mut().insert(ALLOW, allowed);
            with_status(StatusCode::METHOD_NOT_ALLOWED, response)
        };
        let headers = response.headers_mut();
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(PRAGMA, HeaderValue::from_static("no-cache"));
        response
    }

    async fn post(&self, request: Request<Body>) -> Result<Response<Body>, OAuthError> {
        let is_revocation = request.uri().path() == "/oauth/revoke";
        let gate = &self.exchange.gates[0];
        let (request, _share) = Incoming::admit(request, gate, &self.requests).await?;
        if is_revocation {
            return self.exchange.revoke(&request).await;
        }
        self.exchange.token(&request).await
    }
}

impl fmt::Debug for TokenExchangeLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenExchangeLayer").finish_non_exhaustive()
    }
}

stage_layer!(TokenExchangeLayer);

impl Stage for TokenExchangeLayer {
    const NAME: &'static str = "token-exchange";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        if !self.serves(call.request.uri().path()) {
            return next.run(call).await;
        }
        Ok(Box::pin(self.clone().answer(std::mem::take(&mut call.request))).await)
    }
}

impl Exchange {
    pub fn new<'a>(gates: impl IntoIterator<Item = &'a Gate>, audit: Option<AuditLog>) -> Self {
        let has_agents = |gate: &&Gate| gate.auth.authenticator.agents.is_some();
        Self {
            gates: gates.into_iter().filter(has_agents).cloned().collect(),
            audit,
        }
    }

    pub fn allows_delegation(&self) -> bool {
        let mut all = self
            .gates
            .iter()
            .flat_map(|it| &it.auth.authenticator.agents);
        all.any(Agents::allows_delegation)
    }

    /// Serves every grant type that needs no sign-in.
    pub async fn token(&self, request: &Incoming) -> Result<Response<Body>, OAuthError> {
        if SINGLE_PARAMETERS
            .iter()
            .any(|name| request.is_repeated(name))
        {
            return Err(invalid_request("Send each parameter once."));
        }
        match required(request, "grant_type")? {
            TOKEN_EXCHANGE if self.allows_delegation() => self.delegate(request).await,
            CLIENT_CREDENTIALS if self.has_seats() => self.client_credentials(request).await,
            TOKEN_EXCHANGE => Err(DelegationError::Off.into()),
            _ => Err(OAuthError(
                "unsupported_grant_type",
                "This server does not serve that grant type. Check its metadata.".into(),
            )),
        }
    }

    /// Ends a delegated token and its descendants. Holding it is the proof that is needed. As
    /// RFC 7009 requires, an unknown token succeeds too.
    pub async fn revoke(&self, request: &Incoming) -> Result<Response<Body>, OAuthError> {
        let text = required(request, "token")?;
        if let Ok(token) = Token::parse(text.as_bytes())
            && let Some(gate) = self.gate_of(&token)
        {
            let authenticator = &gate.auth.authenticator;
            let agents = authenticator.agents.as_ref();
            if !agents.is_some_and(Agents::allows_delegation) {
                return Err(OAuthError(
                    "unsupported_token_type",
                    "This token works until it expires. To revoke it, ask the operator to add [agents].".into(),
                ));
            }
            let token = sent(text, gate, request)?;
            let holder = authenticator.authenticate(&token, &mut None).await;
            if authenticator.revoke_delegated(&token).await?
                && let Ok(holder) = holder
            {
                let details = json!({"reason": "by-client"});
                self.record("revocation", gate, &holder, details);
            }
        }
        Ok(json_reply(&json!({})))
    }

    /// Returns the gate that made the delegated `token`. If that route is not served now, it returns
    /// another that can read the token, because the route may come back.
    fn gate_of(&self, token: &Token) -> Option<&Gate> {
        let mut other = None;
        for gate in &self.gates {
            let authenticator = &gate.auth.authenticator;
            match authenticator.route_of_delegated(token) {
                Some(route) if route == authenticator.resource() => return Some(gate),
                Some(_) => other = Some(gate),
                None => {}
            }
        }
        other
    }

    /// Returns the gate that the request's `resource` or `audience` names, or else the only one.
    pub fn gate_for(&self, request: &Incoming) -> Result<&Gate, OAuthError> {
        let urls = [request.all("resource"), request.all("audience")].concat();
        let mut named = self.gates.iter().filter(|gate| {
            let resource = gate.auth.authenticator.resource();
            urls.iter().all(|url| is_url_of(url, resource))
        });
        match (named.next(), named.next()) {
            (Some(gate), None) => Ok(gate),
            _ => Err(OAuthError(
                "invalid_target",
                "Send the URL of one of this server's MCP endpoints as resource.".into(),
            )),
        }
    }

    /// Records a `token` that `gate` has issued, and returns the reply that carries it.
    pub fn reply(&self, gate: &Gate, token: &DelegatedToken) -> Response<Body> {
        let holder = token.identity();
        let lifetime = token.lifetime().as_secs();
        let actor = holder.actor();
        let details = json!({
            "parent_id": actor.and_then(Actor::parent).map(Actor::id),
            "tools": actor.and_then(Actor::tools),
            "expires_in": lifetime,
        });
        self.record("delegation", gate, holder, details);
        let mut reply = json!({
            "access_token": token.expose(),
            "issued_token_type": ACCESS_TOKEN,
            "token_type": "Bearer",
            "expires_in": lifetime,
        });
        if !holder.scopes().is_empty() {
            reply["scope"] = holder.scopes().join(" ").into();
        }
        json_reply(&reply)
    }

    /// Serves token exchange (RFC 8693). The subject token is all the authentication that it needs.
    async fn delegate(&self, request: &Incoming) -> Result<Response<Body>, OAuthError> {
        let parent = required(request, "subject_token")?;
        if ![ACCESS_TOKEN, JWT].contains(&required(request, "subject_token_type")?) {
            return Err(invalid_request(format!(
                "Send {ACCESS_TOKEN} as subject_token_type."
            )));
        }
        if request
            .get("requested_token_type")
            .is_some_and(|kind| kind != ACCESS_TOKEN)
        {
            return Err(invalid_request("This server issues only access tokens."));
        }
        if !request.all("actor_token").is_empty() || !request.all("actor_token_type").is_empty() {
            return Err(invalid_request(
                "Send the agent's name as name, and no actor_token.",
            ));
        }
        let terms = terms(request)?;
        let gate = self.gate_for(request)?;
        let parent = sent(parent, gate, request)?;
        let token = gate.auth.authenticator.delegate(&parent, &terms).await?;
        Ok(self.reply(gate, &token))
    }

    /// Writes an audit line about `holder`'s token. It counts against their share of the trail.
    fn record(&self, event: &str, gate: &Gate, holder: &Identity, details: Value) {
        let Some(audit) = &self.audit else {
            return;
        };
        let mut line = json!({
            "time": clock::timestamp(),
            "event": event,
            "caller": holder.user_id(),
            "source": holder.source_name(),
            "subject": holder.subject(),
            "resource": gate.auth.authenticator.resource(),
            "client": holder.client(),
            "actor": holder.actor().map(Actor::name),
            "actor_id": holder.actor().map(Actor::id),
            "verdict": "allow",
        });
        if let (Some(line), Value::Object(details)) = (line.as_object_mut(), details) {
            line.extend(details);
        }
        audit.append(format!("{line}\n").as_bytes(), || holder.holder());
    }
}

/// Reads what a token exchange asks for.
fn terms(request: &Incoming) -> Result<Delegation, OAuthError> {
    // An empty parameter counts as absent, which here would mean every tool.
    if form_urlencoded::parse(&request.body).any(|(name, value)| {
        (name == "tool" && value.is_empty()) || name == "tools" || name == "tool[]"
    }) {
        return Err(invalid_request(
            "Send each tool's name or glob as a parameter named tool.",
        ));
    }
    let mut terms = Delegation::new(request.get("name").unwrap_or(UNNAMED));
    if !request.all("tool").is_empty() {
        terms = terms.tools(request.all("tool"));
    }
    if let Some(scopes) = request.get("scope") {
        let mut scopes: Vec<&str> = scopes.split_ascii_whitespace().collect();
        scopes.sort_unstable();
        scopes.dedup();
        terms = terms.scopes(scopes);
    }
    if let Some(seconds) = request.get("expires_in") {
        let seconds = seconds
            .parse()
            .map_err(|_| invalid_request("Send expires_in as a whole number of seconds."))?;
        terms = terms.ttl(Duration::from_secs(seconds));
    }
    Ok(terms)
}

/// Parses a token in a form. Verifying it counts against the sender's address.
pub(super) fn sent(text: &str, gate: &Gate, request: &Incoming) -> Result<Token, Refusal> {
    let scheduler = gate.auth.limits.shared_scheduler();
    Ok(Token::parse(text.as_bytes())?.sent_from(request.ip, scheduler))
}

fn invalid_request(why: impl Into<String>) -> OAuthError {
    OAuthError("invalid_request", why.into())
}

impl From<DelegationError> for OAuthError {
    fn from(error: DelegationError) -> Self {
        let code = match &error {
            DelegationError::Off => "unsupported_grant_type",
            DelegationError::InvalidScope => "invalid_scope",
            DelegationError::Refused(Refusal::WrongAudience) => "invalid_target",
            DelegationError::Refused(refusal) => return refusal.clone().into(),
            DelegationError::Invalid(_) => "invalid_request",
        };
        Self(code, error.to_string())
    }
}
