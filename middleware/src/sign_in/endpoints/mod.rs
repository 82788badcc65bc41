//! Routes requests to the OAuth endpoints. Strangers can reach them, so they store nothing for an
//! unknown caller, and every request is bounded in size and time.

mod account;
mod agents;
mod approvals;
mod authorize;
mod callback;
mod client_auth;
mod client_credentials;
mod connections;
mod connections_page;
mod consent;
mod consent_page;
mod cookies;
mod exchange;
mod identity_assertion;
mod problem;
mod refresh;
mod request;
mod route;
mod session;
mod token;
mod visitor;

use std::fmt;
use std::sync::Arc;

use http::header::{self, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use serde_json::{Value, json};

use self::account::AccountView;
use self::client_credentials::CLIENT_CREDENTIALS;
use self::connections::ConnectionPath;
pub use self::exchange::TokenExchangeLayer;
use self::exchange::{Exchange, TOKEN_EXCHANGE};
use self::identity_assertion::{ID_JAG_PROFILE, JWT_BEARER};
use self::problem::Problem;
use self::request::Incoming;
use self::route::Route;
use self::visitor::Visitor;
use super::Server;
use crate::base::body::{Body, json_response};
use crate::base::error::ConfigError;
use crate::base::share::Pool;
use crate::gate::Gate;
use crate::layers::approvals::Approvals;
use crate::mcp::refusal::Refusal;
use crate::pages::Listing;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};
use crate::verifiers::oidc::ALGORITHMS;

const METADATA: &str = "/.well-known/oauth-authorization-server";
const MOST_REQUESTS: usize = 1024;

/// Answers the endpoints of a [`SignIn`](super::SignIn), and passes every other request on.
#[derive(Clone)]
pub struct SignInLayer(Arc<Endpoints>);

struct Endpoints {
    server: Arc<Server>,
    /// The routes that offer sign-in. There is at least one.
    routes: Vec<Route>,
    exchange: Exchange,
    requests: Arc<Pool>,
    /// The approvals of the first gate that has any, even if it takes no token from signing in.
    approvals: Option<Approvals>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Endpoint {
    Metadata,
    OpenIdMetadata,
    Register,
    Token,
    Revoke,
    Authorize,
    Callback,
    Account(AccountView),
    /// A path for the third party of the route with this index.
    Connection(usize, ConnectionPath),
    Agents,
}

/// An RFC 6749 error code and its description, for a client.
struct OAuthError(&'static str, String);

impl SignInLayer {
    /// Returns whether `path` is one of the sign-in endpoints. If the public URL has a path,
    /// requests must arrive without that prefix.
    pub fn serves(&self, path: &str) -> bool {
        self.0.endpoint(path).is_some()
    }

    /// Answers a request to a sign-in endpoint. Any other path gets 404.
    pub async fn answer(self, request: Request<Body>) -> Response<Body> {
        let Some(endpoint) = self.0.endpoint(request.uri().path()) else {
            return Refusal::NotFound.into_reply(None);
        };
        let is_page = matches!(
            endpoint,
            Endpoint::Connection(_, ConnectionPath::Page | ConnectionPath::Callback)
                | Endpoint::Authorize
                | Endpoint::Callback
                | Endpoint::Account(_)
                | Endpoint::Agents
        );
        let request = Incoming::admit(request, &self.0.routes[0].gate, &self.0.requests);
        let mut response = match request.await {
            Ok((request, _share)) if is_page => self.0.page(endpoint, &request).await,
            Ok((request, _share)) => self
                .0
                .api(endpoint, &request)
                .await
                .unwrap_or_else(OAuthError::response),
            Err(refusal) if is_page => self.0.show_problem(refusal.into(), None),
            Err(refusal) => OAuthError::from(refusal).response(),
        };
        let headers = response.headers_mut();
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(header::PRAGMA, HeaderValue::from_static("no-cache"));
        // Clients in a browser call these endpoints. They read no cookie, so any origin may.
        if !is_page {
            headers.insert(
                header::ACCESS_CONTROL_ALLOW_ORIGIN,
                HeaderValue::from_static("*"),
            );
            headers.insert(
                header::ACCESS_CONTROL_ALLOW_HEADERS,
                HeaderValue::from_static("authorization, *"),
            );
        }
        response
    }

    pub(super) fn new<'a>(
        server: Arc<Server>,
        gates: impl IntoIterator<Item = (&'a Gate, Listing)>,
    ) -> Result<Self, ConfigError> {
        let gates = Vec::from_iter(gates);
        let approvals = gates.iter().find_map(|(gate, _)| gate.approvals.clone());
        let exchange = Exchange::new(gates.iter().map(|(gate, _)| *gate), server.audit.clone());
        let routes: Vec<Route> = gates
            .into_iter()
            .filter_map(|(gate, listing)| Route::register(gate, listing, &server))
            .collect();
        if routes.is_empty() {
            return Err(ConfigError::new(
                "source",
                "no route accepts the source that people sign in at: check `accept`",
            ));
        }
        Ok(Self(Arc::new(Endpoints {
            server,
            routes,
            exchange,
            requests: Pool::new(MOST_REQUESTS),
            approvals,
        })))
    }
}

impl fmt::Debug for SignInLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SignInLayer").finish_non_exhaustive()
    }
}

stage_layer!(SignInLayer);

impl Stage for SignInLayer {
    const NAME: &'static str = "sign-in";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        if !self.serves(call.request.uri().path()) {
            return next.run(call).await;
        }
        Ok(Box::pin(self.clone().answer(std::mem::take(&mut call.request))).await)
    }
}

impl Endpoints {
    fn endpoint(&self, path: &str) -> Option<Endpoint> {
        if let Some((index, path)) = self.connection_path(path) {
            return Some(Endpoint::Connection(index, path));
        }
        let prefix = self.server.url.path();
        Some(match path {
            "/oauth/register" => Endpoint::Register,
            "/oauth/token" => Endpoint::Token,
            "/oauth/revoke" => Endpoint::Revoke,
            "/oauth/authorize" => Endpoint::Authorize,
            "/oauth/callback" => Endpoint::Callback,
            "/oauth/account" | "/oauth/account/" => Endpoint::Account(AccountView::Whole),
            "/oauth/agents" if self.server.agent_ttl.is_some() => Endpoint::Agents,
            "/oauth/grants" => Endpoint::Account(AccountView::Clients),
            // Under a path prefix, this is the only place at which clients look for metadata.
            "/.well-known/openid-configuration" if !prefix.is_empty() => Endpoint::OpenIdMetadata,
            _ if ["", prefix].contains(&path.strip_prefix(METADATA)?.trim_end_matches('/')) => {
                Endpoint::Metadata
            }
            _ => return None,
        })
    }

    /// Answers a browser with a page or a redirect, and with the changes to its cookies.
    async fn page(&self, endpoint: Endpoint, request: &Incoming) -> Response<Body> {
        let mut visitor = Visitor::new(self, request);
        let mut response = match Box::pin(self.dispatch(endpoint, request, &mut visitor)).await {
            Ok(response) => response,
            Err(mut problem) => {
                problem.is_reloadable =
                    request.method == Method::GET && endpoint != Endpoint::Callback;
                self.show_problem(problem, Some(&mut visitor))
            }
        };
        visitor.trim_browsers();
        visitor.jar.write(response.headers_mut());
        response
    }

    /// Dispatches to the endpoints that a browser visits. A form must come from the gateway's own
    /// origin.
    async fn dispatch(
        &self,
        endpoint: Endpoint,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
    ) -> Result<Response<Body>, Problem> {
        let loaded = visitor.load_session().await;
        if request.method == Method::POST && !request.is_from(&self.server.url.origin()) {
            return Err(Problem::other_site());
        }
        // Signing out, saying no and a new login work even if the session cannot be checked now.
        match (endpoint, &request.method) {
            (Endpoint::Authorize, &Method::GET) => {
                loaded?;
                self.ask_consent(request, visitor).await
            }
            (Endpoint::Authorize, &Method::POST) => {
                self.take_decision(request, visitor, loaded).await
            }
            (Endpoint::Connection(index, path), _) => {
                loaded?;
                self.serve_connection(index, path, request, visitor).await
            }
            (Endpoint::Callback, &Method::GET) => self.callback(request, visitor).await,
            (Endpoint::Account(view), &Method::GET) => {
                loaded?;
                self.show_account(view, request, visitor).await
            }
            (Endpoint::Account(view), &Method::POST) => {
                self.take_action(view, request, visitor, loaded).await
            }
            (Endpoint::Agents, &Method::GET) => {
                loaded?;
                self.show_agent_form(request, visitor).await
            }
            (Endpoint::Agents, &Method::POST) => {
                loaded?;
                self.take_agent_form(request, visitor).await
            }
            _ => Err(Refusal::MethodNotAllowed("GET").into()),
        }
    }

    /// Dispatches to the endpoints that a client calls.
    async fn api(
        &self,
        endpoint: Endpoint,
        request: &Incoming,
    ) -> Result<Response<Body>, OAuthError> {
        match (endpoint, &request.method) {
            (_, &Method::OPTIONS) => Ok(with_status(StatusCode::NO_CONTENT, Response::default())),
            (Endpoint::Metadata | Endpoint::OpenIdMetadata, &Method::GET | &Method::HEAD) => {
                Ok(json(&self.metadata(endpoint)))
            }
            (Endpoint::Connection(index, _), &Method::GET | &Method::HEAD) => {
                let connector = self.routes[index].gate.connector.as_ref();
                Ok(match connector.and_then(|it| it.client_document()) {
                    Some(document) => json(&document),
                    None => Refusal::NotFound.into_reply(None),
                })
            }
            (Endpoint::Register, &Method::POST) => self.register(request),
            (Endpoint::Token, &Method::POST) => self.token(request).await,
            (Endpoint::Revoke, &Method::POST) => self.revoke(request).await,
            _ => {
                let allowed = if matches!(
                    endpoint,
                    Endpoint::Metadata | Endpoint::OpenIdMetadata | Endpoint::Connection(..)
                ) {
                    "GET"
                } else {
                    "POST"
                };
                let mut response =
                    OAuthError("invalid_request", format!("Use {allowed}.")).response();
                response
                    .headers_mut()
                    .insert(header::ALLOW, HeaderValue::from_static(allowed));
                Ok(with_status(StatusCode::METHOD_NOT_ALLOWED, response))
            }
        }
    }

    /// Returns the authorization server's metadata (RFC 8414).
    fn metadata(&self, endpoint: Endpoint) -> Value {
        let url = self.server.url.url();
        let methods = [
            "none",
            "client_secret_basic",
            "client_secret_post",
            "private_key_jwt",
        ];
        let mut document = json!({
            "issuer": url,
            "authorization_endpoint": format!("{url}/oauth/authorize"),
            "token_endpoint": format!("{url}/oauth/token"),
            "registration_endpoint": format!("{url}/oauth/register"),
            "revocation_endpoint": format!("{url}/oauth/revoke"),
            "response_types_supported": ["code"],
            "response_modes_supported": ["query"],
            "grant_types_supported": self.grant_types(),
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": methods,
            "revocation_endpoint_auth_methods_supported": methods,
            "token_endpoint_auth_signing_alg_values_supported": ALGORITHMS,
            "revocation_endpoint_auth_signing_alg_values_supported": ALGORITHMS,
            "client_id_metadata_document_supported": true,
            "authorization_response_iss_parameter_supported": true,
        });
        if self.takes_identity_assertions() {
            document["authorization_grant_profiles_supported"] = json!([ID_JAG_PROFILE]);
        }
        // Only required scopes are listed, because some clients ask for every listed scope.
        let required: std::collections::BTreeSet<_> = self
            .routes
            .iter()
            .flat_map(|route| &route.required)
            .collect();
        if !required.is_empty() {
            document["scopes_supported"] = json!(required);
        }
        // Clients refuse an OpenID document without these members, though no ID token is issued.
        if endpoint == Endpoint::OpenIdMetadata {
            document["jwks_uri"] = format!("{url}/.well-known/seatgate/jwks.json").into();
            document["subject_types_supported"] = json!(["public"]);
            document["id_token_signing_alg_values_supported"] = json!([]);
        }
        document
    }

    /// Returns the grant types that can succeed here.
    fn grant_types(&self) -> Vec<&'static str> {
        let mut types = vec!["authorization_code", "refresh_token"];
        if self.exchange.allows_delegation() {
            types.push(TOKEN_EXCHANGE);
        }
        if self.exchange.has_seats() {
            types.push(CLIENT_CREDENTIALS);
        }
        if self.takes_identity_assertions() {
            types.push(JWT_BEARER);
        }
        types
    }

    /// Serves dynamic client registration (RFC 7591).
    fn register(&self, request: &Incoming) -> Result<Response<Body>, OAuthError> {
        let asked: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let registered = self.server.clients.register(&self.server.keys, &asked);
        let (id, secret, metadata) = registered.map_err(|(error, why)| OAuthError(error, why))?;
        let mut reply = json!({
            "client_id": id,
            "client_id_issued_at": crate::base::clock::unix(),
            "client_name": metadata.name,
            "redirect_uris": metadata.redirects,
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": "none",
        });
        if let Some(secret) = secret {
            reply["client_secret"] = secret.into();
            reply["client_secret_expires_at"] = 0.into();
            reply["token_endpoint_auth_method"] = asked["token_endpoint_auth_method"].clone();
        }
        Ok(with_status(StatusCode::CREATED, json(&reply)))
    }
}

impl OAuthError {
    fn response(self) -> Response<Body> {
        let Self(error, description) = self;
        let mut response = json(&json!({"error": error, "error_description": description}));
        let headers = response.headers_mut();
        let status = match error {
            "invalid_client" => {
                headers.insert(
                    header::WWW_AUTHENTICATE,
                    HeaderValue::from_static(r#"Basic realm="oauth""#),
                );
                StatusCode::UNAUTHORIZED
            }
            "temporarily_unavailable" => {
                headers.insert(header::RETRY_AFTER, HeaderValue::from_static("2"));
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ => StatusCode::BAD_REQUEST,
        };
        with_status(status, response)
    }
}

impl From<Refusal> for OAuthError {
    fn from(refusal: Refusal) -> Self {
        Self(
            if refusal.status().is_server_error() {
                "temporarily_unavailable"
            } else {
                "invalid_request"
            },
            refusal.to_string(),
        )
    }
}

fn json(value: &Value) -> Response<Body> {
    json_response(value.to_string())
}

fn with_status(status: StatusCode, mut response: Response<Body>) -> Response<Body> {
    *response.status_mut() = status;
    response
}
