//! The caller of one request: what a server is told about them, and the token that the bridge watches.

use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use http::request::Parts;
use http::{HeaderMap, HeaderValue};
use seatgate::upstream_token::UpstreamToken;
use seatgate::util::CallerBudget;
use seatgate::{Gate, Identity, Interruption, Refusal, Step, StepRequest};
use secrecy::SecretString;

/// A SHA-256 digest, which stands for a token or for a list of names.
pub type Digest = [u8; 32];

/// The most bytes in the headers of a request to an SSE server, beside the identity stamp.
pub const LARGEST_KEPT_HEADERS: usize = 16 << 10;

/// The variables that describe the person, each with the stamp header that it is copied from.
const PERSON_VARIABLES: [(&str, &str); 7] = [
    ("SEATGATE_USER", "x-auth-user"),
    ("SEATGATE_SUBJECT", "x-auth-subject"),
    ("SEATGATE_ISSUER", "x-auth-issuer"),
    ("SEATGATE_SOURCE", "x-auth-source"),
    ("SEATGATE_GROUPS", "x-auth-groups"),
    ("SEATGATE_GROUPS_PARTIAL", "x-auth-groups-partial"),
    (seatgate::stdio::IDENTITY_VARIABLE, "x-preferred-username"),
];

/// The variables that differ between one person's tokens. A process that those tokens share does not get them.
const TOKEN_VARIABLES: [(&str, &str); 2] = [
    ("SEATGATE_SCOPES", "x-auth-scopes"),
    ("SEATGATE_CLIENT", "x-auth-client"),
];

/// The verified caller of one request. The default value stands for `seatgate doctor`.
#[derive(Clone, Default)]
pub struct Caller {
    /// The request's headers, with the identity stamp.
    pub headers: HeaderMap,
    pub upstream_token: Option<UpstreamToken>,
    pub(super) credential: Option<Credential>,
    /// Tells whether the gate has ended the request.
    pub(super) interruption: Interruption,
    pub(super) budget: Option<CallerBudget>,
    /// Whether one server serves all of this person's tokens.
    pub(super) shares_server: bool,
}

/// The caller's own token. The bridge watches it for expiry and revocation, and no server ever sees it.
#[derive(Clone)]
pub(super) struct Credential {
    pub token: Arc<SecretString>,
    pub digest: Digest,
    pub identity: Identity,
}

/// The [`Step`] that hands the caller's token to the bridge. Every gate in front of a bridge needs it.
pub struct KeepCredential;

impl Step for KeepCredential {
    async fn run(&self, request: StepRequest<'_>) -> Result<(), Refusal> {
        request.head.extensions.insert(Credential {
            token: Arc::new(request.token.expose().into()),
            digest: *request.token.digest(),
            identity: request.caller.clone(),
        });
        Ok(())
    }
}

impl Caller {
    /// Reads the caller from a request that has passed `gate`.
    ///
    /// # Errors
    ///
    /// Returns [`Refusal::Misconfigured`] if the gate lacks [`KeepCredential`].
    pub(super) fn of(mut head: Parts, gate: &Gate, shares_server: bool) -> Result<Self, Refusal> {
        let credential: Credential = head.extensions.remove().ok_or(Refusal::Misconfigured)?;
        Ok(Self {
            headers: head.headers,
            upstream_token: head.extensions.remove(),
            interruption: head.extensions.remove().unwrap_or_default(),
            budget: Some(gate.budget_of(&credential.identity)),
            credential: Some(credential),
            shares_server,
        })
    }

    /// Prepares the headers to be kept for as long as an SSE connection lasts.
    ///
    /// # Errors
    ///
    /// Refuses the request if its headers are too large for that.
    pub(super) fn keep_headers(&mut self) -> Result<(), Refusal> {
        let mut bytes = 0;
        for (name, value) in &mut self.headers {
            if !name.as_str().starts_with("x-auth-") {
                bytes += name.as_str().len() + value.len();
            }
            // A header value keeps alive the whole buffer that it was read into.
            if let Ok(mut copy) = HeaderValue::from_bytes(value.as_bytes()) {
                copy.set_sensitive(value.is_sensitive());
                *value = copy;
            }
        }
        if bytes > LARGEST_KEPT_HEADERS {
            return Err(Refusal::BadRequest(
                "send at most 16 KiB of headers to this server, beside the token".into(),
            ));
        }
        Ok(())
    }

    /// Returns the user id as the stamp encodes it. It is empty for a local bearer token without a user.
    pub fn user(&self) -> &str {
        self.header("x-auth-user")
    }

    /// Returns the verified identity, which `seatgate doctor` does not have.
    pub fn identity(&self) -> Option<&Identity> {
        self.credential
            .as_ref()
            .map(|credential| &credential.identity)
    }

    /// Whether this is the made-up caller of `seatgate doctor`.
    pub fn is_doctor(&self) -> bool {
        self.credential.is_none()
    }

    /// Returns the environment variables that tell a process who its caller is.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let mut sources = PERSON_VARIABLES.to_vec();
        if !self.shares_server {
            sources.extend(TOKEN_VARIABLES);
        }
        sources
            .into_iter()
            .map(|(variable, header)| (variable, self.header(header)))
            .filter(|(variable, value)| !value.is_empty() || is_list(variable))
    }

    /// Whether `name` is a variable that only the gateway may set.
    pub fn is_variable(name: &str) -> bool {
        let mut all = PERSON_VARIABLES.iter().chain(&TOKEN_VARIABLES);
        all.any(|(variable, _)| *variable == name)
    }

    /// Digests what a server is told about this caller when it starts. It serves only requests with that digest.
    ///
    /// The order of groups and scopes does not count. Nor does the kind of token, since one person may use several.
    pub(super) fn fingerprint(&self) -> Digest {
        let mut parts = Vec::new();
        for (variable, value) in self.variables() {
            if variable == "SEATGATE_SOURCE" {
                continue;
            }
            let mut items: Vec<&str> = value.split(',').collect();
            if is_list(variable) {
                items.sort_unstable();
                items.dedup();
            }
            parts.extend([variable, "="]);
            parts.extend(items);
            parts.push("\n");
        }
        digest(parts)
    }

    /// Digests the client id, the actor and the scopes, in which one person's tokens can differ while they share a server.
    pub(super) fn rights(&self) -> Digest {
        let mut parts: Vec<&str> = self.header("x-auth-scopes").split([',', ' ']).collect();
        parts.sort_unstable();
        parts.dedup();
        parts.push(self.header("x-auth-client"));
        parts.push(self.identity().map_or("", Identity::actor_id));
        digest(parts)
    }

    /// Runs `work`, which parses or edits a message of `bytes`, so that a large one holds up no other caller.
    pub(super) async fn compute<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        match &self.budget {
            Some(budget) => budget.run(bytes, work).await,
            None => work(),
        }
    }

    /// Returns the digest of the caller's own token.
    pub(super) fn token_digest(&self) -> Digest {
        match &self.credential {
            Some(credential) => credential.digest,
            None => Digest::default(),
        }
    }

    /// Returns the value of a request header, or an empty string.
    pub(super) fn header(&self, name: impl http::header::AsHeaderName) -> &str {
        let value = self.headers.get(name).and_then(|value| value.to_str().ok());
        value.unwrap_or_default()
    }
}

/// Digests a list of strings so that no two lists give the same digest.
pub(super) fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> Digest {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&part.len().to_le_bytes());
        context.update(part.as_bytes());
    }
    context.finish().as_ref().try_into().unwrap_or_default()
}

/// Whether `variable` holds a comma-separated list. A list is set even when it is empty.
fn is_list(variable: &str) -> bool {
    matches!(variable, "SEATGATE_GROUPS" | "SEATGATE_SCOPES")
}
