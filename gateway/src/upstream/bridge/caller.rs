//! A caller, as the server behind a bridge learns of them.

use std::borrow::Cow;
use std::sync::Arc;

use http::HeaderMap;
use http::request::Parts;
use seatgate::upstream_token::UpstreamToken;
use seatgate::{Refusal, Step, StepRequest};
use secrecy::SecretString;

use crate::upstream::REDACTED;

/// The variables of a process, and the stamps that they are copied from.
const VARIABLES: [(&str, &str); 9] = [
    ("SEATGATE_USER", "x-auth-user"),
    ("SEATGATE_SUBJECT", "x-auth-subject"),
    ("SEATGATE_ISSUER", "x-auth-issuer"),
    ("SEATGATE_SOURCE", "x-auth-source"),
    ("SEATGATE_GROUPS", "x-auth-groups"),
    ("SEATGATE_GROUPS_PARTIAL", "x-auth-groups-partial"),
    ("SEATGATE_SCOPES", "x-auth-scopes"),
    ("SEATGATE_CLIENT", "x-auth-client"),
    (seatgate::stdio::IDENTITY_VARIABLE, "x-preferred-username"),
];

#[derive(Clone, Default)]
pub struct Caller {
    /// Of their latest request, stamped.
    pub headers: HeaderMap,
    pub upstream_token: Option<UpstreamToken>,
    /// `None` for `doctor`.
    pub(super) credential: Option<Credential>,
}

/// The caller's own token, which is only watched.
#[derive(Clone)]
pub(super) struct Credential {
    pub token: Arc<SecretString>,
    pub digest: [u8; 32],
}

/// The step that a gate needs in front of a bridge.
pub struct KeepCredential;

impl Step for KeepCredential {
    async fn run(&self, request: StepRequest<'_>) -> Result<(), Refusal> {
        let token = Arc::new(request.token.expose().into());
        let digest = *request.token.digest();
        request.head.extensions.insert(Credential { token, digest });
        Ok(())
    }
}

impl Caller {
    pub(super) fn of(mut head: Parts) -> Result<Self, Refusal> {
        let credential = Some(head.extensions.remove().ok_or(Refusal::Misconfigured)?);
        Ok(Self {
            headers: head.headers,
            upstream_token: head.extensions.remove(),
            credential,
        })
    }

    /// Empty for a local bearer token without a user.
    pub fn user(&self) -> &str {
        self.header("x-auth-user")
    }

    pub fn is_doctor(&self) -> bool {
        self.credential.is_none()
    }

    pub fn variables(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let all = VARIABLES
            .into_iter()
            .map(|(variable, header)| (variable, self.header(header)));
        all.filter(|(variable, value)| {
            !value.is_empty() || matches!(*variable, "SEATGATE_GROUPS" | "SEATGATE_SCOPES")
        })
    }

    /// Whether the gateway sets the variable `name`.
    pub fn is_variable(name: &str) -> bool {
        VARIABLES.iter().any(|(variable, _)| *variable == name)
    }

    /// What their server has sent, as text and without their upstream token.
    pub fn redact<'a>(&self, sent: &'a [u8]) -> Cow<'a, str> {
        let text = String::from_utf8_lossy(sent);
        match &self.upstream_token {
            Some(token) if text.contains(token.expose()) => {
                text.replace(token.expose(), REDACTED).into()
            }
            _ => text,
        }
    }

    pub(super) fn key(&self) -> [String; 3] {
        ["x-auth-issuer", "x-auth-subject", "x-auth-user"].map(|name| self.header(name).to_owned())
    }

    pub(super) fn header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
    }
}
