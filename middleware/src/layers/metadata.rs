//! RFC 9728 metadata, and the `WWW-Authenticate` challenges that point at it.

use std::sync::Arc;

use http::Method;
use serde_json::json;

use crate::base::body::json_response;
use crate::base::error::ConfigError;
use crate::base::resource::{METADATA, Resource};
use crate::base::scopes;
use crate::identity::source::Source;
use crate::mcp::challenge::{Challenge, is_advertisable};
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, Check, CheckResult, StageResult, stage_layer};

/// Serves a resource's OAuth metadata without a token, and makes the challenges of the layers
/// inside it point there. Every URL comes from the configured resource, never from a request.
///
/// If no source has an authorization server, the metadata path is 404 and challenges do not name
/// it: a client with a static token would otherwise drop it and start a login.
#[derive(Clone, Debug)]
pub struct MetadataLayer {
    resource: Resource,
    path: String,
    /// A second path for the metadata, below the endpoint. It serves an ingress that strips a
    /// prefix and routes nothing outside that prefix.
    beside: Option<String>,
    sources: Vec<Source>,
    challenge: Arc<Challenge>,
}

impl MetadataLayer {
    /// Creates the layer for the endpoint at `url`. The metadata names the authorization servers of
    /// `sources`, and tells clients to request `scopes`.
    ///
    /// # Errors
    ///
    /// Fails if a scope is invalid, or unless `url` is an `http` or `https` URL without
    /// credentials, query or fragment.
    pub fn new(url: &str, sources: &[Source], scopes: &[String]) -> Result<Self, ConfigError> {
        let resource = Resource::parse(url)?;
        scopes::check("advertised_scopes", scopes)?;
        let sources: Vec<Source> = sources
            .iter()
            .filter(|source| !source.authorization_servers().is_empty())
            .cloned()
            .collect();
        let path = resource.metadata_path();
        let mut challenge = Challenge::default();
        if !sources.is_empty() {
            challenge.metadata_url = Some(format!("{}{path}", resource.origin()));
            challenge.scopes = scopes
                .iter()
                .filter(|scope| is_advertisable(scope))
                .cloned()
                .collect();
        }
        Ok(Self {
            resource,
            path,
            beside: None,
            sources,
            challenge: Arc::new(challenge),
        })
    }

    /// Sets the endpoint's path as requests reach this layer, if an ingress strips a prefix from
    /// the URL's path. The metadata is then also served below the endpoint, and challenges point
    /// there.
    #[must_use]
    pub fn endpoint_path(self, path: &str) -> Self {
        let endpoint = path.trim_end_matches('/');
        if endpoint == self.resource.path() || self.sources.is_empty() {
            return self;
        }
        let metadata_url = Some(format!("{}{METADATA}", self.resource.url()));
        let challenge = Arc::new(Challenge {
            metadata_url,
            scopes: self.challenge.scopes.clone(),
        });
        Self {
            beside: Some(format!("{endpoint}{METADATA}")),
            challenge,
            ..self
        }
    }

    pub(crate) fn serves(&self, path: &str) -> bool {
        let path = path.strip_suffix('/').unwrap_or(path);
        path == self.path || self.beside.as_deref() == Some(path)
    }

    fn document(&self) -> String {
        let mut sources: Vec<&Source> = self.sources.iter().collect();
        sources.sort_by_cached_key(|source| !source.signs_people_in());
        let mut servers: Vec<String> = sources
            .into_iter()
            .flat_map(Source::authorization_servers)
            .collect();
        // Clients use the first server, so the gateway's own authorization server goes first.
        servers.sort_by_key(|server| {
            !format!("{}/", self.resource.url()).starts_with(&format!("{server}/"))
        });
        let mut document = json!({
            "resource": self.resource.url(),
            "authorization_servers": servers,
            "bearer_methods_supported": ["header"],
        });
        if !self.challenge.scopes.is_empty() {
            document["scopes_supported"] = json!(self.challenge.scopes);
        }
        document.to_string()
    }
}

stage_layer!(MetadataLayer, Metadata);

impl Check for MetadataLayer {
    const NAME: &'static str = "metadata";

    fn check(&self, call: &mut Call) -> CheckResult {
        if !self.serves(call.request.uri().path()) {
            call.challenge = Some(Arc::clone(&self.challenge));
            return Ok(None);
        }
        if self.sources.is_empty() {
            return Err(Refusal::NotFound);
        }
        publish(&call.method, || self.document()).map(Some)
    }
}

/// Answers a GET or HEAD with the JSON `document`, and any other method with 405.
pub(crate) fn publish(method: &Method, document: impl FnOnce() -> String) -> StageResult {
    match *method {
        Method::GET | Method::HEAD => Ok(json_response(document())),
        _ => Err(Refusal::MethodNotAllowed("GET, HEAD")),
    }
}
