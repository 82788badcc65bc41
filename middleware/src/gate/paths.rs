//! The stage that serves a gate's public documents, and answers 404 for any path that is not the
//! gate's.

use crate::base::error::ConfigError;
use crate::layers::metadata::publish;
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, Check, CheckResult};

#[derive(Debug)]
pub(super) struct Paths {
    /// The endpoint's path without a final slash, so it is empty for the root.
    endpoint: String,
    /// The path and JSON text of each document that needs no token.
    documents: Vec<(&'static str, String)>,
}

impl Paths {
    pub fn new(
        endpoint: &str,
        documents: Vec<(&'static str, String)>,
    ) -> Result<Self, ConfigError> {
        let endpoint = endpoint.strip_suffix('/').unwrap_or(endpoint);
        let is_plain = |segment: &str| {
            !matches!(segment, "" | "." | ".." | ".well-known")
                && segment
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-._~:@".contains(&byte))
        };
        let mut segments = endpoint.split('/');
        if segments.next() != Some("") || !segments.all(is_plain) {
            let fix =
                "write one such as /mcp, of letters, digits and `-._~:@` between single slashes";
            return Err(ConfigError::new(
                "path",
                format!("{endpoint:?} cannot be an endpoint's path: {fix}"),
            ));
        }
        Ok(Self {
            endpoint: endpoint.to_owned(),
            documents,
        })
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    pub fn serves(&self, path: &str) -> bool {
        self.is_guarded(path) || self.document(path).is_some()
    }

    pub fn is_whoami(&self, path: &str) -> bool {
        matches!(
            path.strip_prefix(&self.endpoint),
            Some("/whoami" | "/whoami/")
        )
    }

    /// Returns whether `path` is the endpoint or its `whoami`, which both need a token.
    fn is_guarded(&self, path: &str) -> bool {
        matches!(path.strip_prefix(&self.endpoint), Some("" | "/")) || self.is_whoami(path)
    }

    fn document(&self, path: &str) -> Option<&String> {
        self.documents
            .iter()
            .find(|(at, _)| *at == path)
            .map(|(_, json)| json)
    }
}

impl Check for Paths {
    const NAME: &'static str = "path";

    fn check(&self, call: &mut Call) -> CheckResult {
        let path = call.request.uri().path();
        if self.is_guarded(path) {
            return Ok(None);
        }
        let document = self.document(path).ok_or(Refusal::NotFound)?;
        publish(&call.method, || document.clone()).map(Some)
    }
}
