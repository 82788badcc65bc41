//! Opens the conversation with a server, and finds out which era of MCP the server speaks.

use std::sync::Arc;
use std::time::Duration;

use seatgate::Refusal;
use seatgate::util::json::Object;
use seatgate::util::{method, protocol};
use serde_json::json;

use super::RouteSettings;
use super::ending::{Ending, StopCause};
use super::peer::Peer;
use super::requester::{Abilities, Requester};
use super::rpc::{CAPABILITIES, CLIENT_INFO, Rpc, VERSION};
use super::sessions::{Audience, Reach};

/// How long to wait for an answer to `server/discover`. Some servers leave an unknown method unanswered.
const PROBE_PATIENCE: Duration = Duration::from_secs(3);
/// The most bytes in a server's first answer, which is kept for as long as the server runs.
const LARGEST_GREETING: usize = 256 << 10;
const INITIAL_CAPABILITIES: &[&str] = &["params", "capabilities"];

/// A server's first answer.
pub enum Greeting {
    /// The result of `initialize`, from a server of a revision before 2026-07-28.
    Legacy(Rpc),
    /// The result of `server/discover`, from a server of revision 2026-07-28.
    Modern(Rpc),
    /// The error with which the server refused `initialize`.
    Refused(Rpc),
}

/// What a server is opened with.
pub struct Opening {
    pub initialize: Rpc,
    /// Whether to try `server/discover` before `initialize`.
    pub probes: bool,
    /// Whether the server will serve several clients, so that `initialize` is not as any one of them sent it.
    pub is_shared: bool,
    /// The session whose own `initialize` starts the server. Its client will send `notifications/initialized`.
    pub session: Option<String>,
}

impl Opening {
    /// Prepares to open a server for `audience`, at a request from the client whose introduction is `initialize`.
    ///
    /// `is_initialize` tells that the request is that `initialize` itself.
    pub fn new(
        mut initialize: Rpc,
        audience: &Audience,
        requester: &Requester,
        probes: bool,
        is_initialize: bool,
        settings: &RouteSettings,
    ) -> Self {
        let is_shared = !matches!(audience.reach, Reach::Session(_));
        if is_shared {
            let capabilities = initialize.get(INITIAL_CAPABILITIES).unwrap_or_default();
            let capabilities = shared_capabilities(capabilities, audience, settings.client_roots);
            initialize = initialize
                .with(INITIAL_CAPABILITIES, &capabilities)
                .with(&["params", "protocolVersion"], &protocol::NEWEST_LEGACY);
        }
        let mut session = None;
        if is_initialize {
            session = requester.session_id().map(str::to_owned);
        }
        Self {
            initialize,
            probes,
            is_shared,
            session,
        }
    }

    /// Builds the `initialize` request for a client that has sent none.
    pub fn own_initialize(capabilities: &Object) -> Rpc {
        let client = json!({"name": "seatgate", "version": env!("CARGO_PKG_VERSION")});
        let params = json!({"protocolVersion": protocol::NEWEST_LEGACY, "clientInfo": client});
        Rpc::calling(method::INITIALIZE, &params).with(INITIAL_CAPABILITIES, capabilities)
    }

    /// Sends the opening requests, and returns the server's answer.
    ///
    /// # Errors
    ///
    /// Fails if the server ends first, or its answer is too large to keep.
    pub async fn greet(&self, peer: &Arc<Peer>) -> Result<Greeting, Refusal> {
        if self.probes
            && let Some(answer) = self.discover(peer).await?
        {
            return kept(answer, peer).map(Greeting::Modern);
        }
        let answer = peer.ask(self.initialize.clone()).await?;
        if answer.has(&["result"]) {
            return kept(answer, peer).map(Greeting::Legacy);
        }
        let refusal = kept(answer, peer)?;
        match self.discover(peer).await {
            Ok(Some(answer)) => kept(answer, peer).map(Greeting::Modern),
            Ok(None) | Err(_) => Ok(Greeting::Refused(refusal)),
        }
    }

    /// Returns the server's answer to `server/discover`, if it speaks revision 2026-07-28.
    async fn discover(&self, peer: &Arc<Peer>) -> Result<Option<Rpc>, Refusal> {
        let request = modernize(Rpc::calling(method::DISCOVER, &json!({})), &self.initialize);
        let Ok(answer) = tokio::time::timeout(PROBE_PATIENCE, peer.ask(request)).await else {
            return Ok(None);
        };
        let answer = answer?;
        let versions: Vec<String> = answer
            .get(&["result", "supportedVersions"])
            .unwrap_or_default();
        if !versions.iter().any(|version| version == protocol::MODERN) {
            return Ok(None);
        }
        Ok(Some(answer))
    }
}

/// Adds to `request` what `initialize` says of its client, as a server of revision 2026-07-28 expects it.
pub fn modernize(mut request: Rpc, initialize: &Rpc) -> Rpc {
    let capabilities: Object = initialize.get(INITIAL_CAPABILITIES).unwrap_or_default();
    if let Some(client) = initialize.raw(&["params", "clientInfo"]) {
        request = request.with(CLIENT_INFO, &client);
    }
    request
        .with(VERSION, &protocol::MODERN)
        .with(CAPABILITIES, &capabilities.without(&["tasks"]))
}

/// Builds the notification that ends the handshake with a server of an earlier revision.
pub fn initialized() -> Rpc {
    Rpc::calling(method::INITIALIZED, &json!({}))
}

/// Widens the first client's `capabilities` for a server that its caller's other clients will use too.
///
/// A server hears capabilities only once, and some choose their tools by them. So it is always offered sampling and
/// forms, and the bridge refuses a question to a client that cannot answer it.
fn shared_capabilities(
    mut capabilities: Object,
    audience: &Audience,
    client_roots: bool,
) -> Object {
    let mut wanted = vec!["sampling", "elicitation"];
    if client_roots {
        wanted.push("roots");
    }
    let opens_urls = Abilities::of(&capabilities).url_elicitation
        || audience
            .sessions()
            .iter()
            .any(|session| session.abilities.url_elicitation);
    let mut paths: Vec<Vec<&str>> = wanted.into_iter().map(|name| vec![name]).collect();
    if opens_urls {
        paths.push(vec!["elicitation", "form"]);
        paths.push(vec!["elicitation", "url"]);
    }
    for path in paths {
        if !capabilities.has(&path) {
            capabilities = capabilities.with(&path, &json!({}));
        }
    }
    capabilities
}

/// Takes a server's first answer out of `limits.buffered`, where it would hold room for as long as the server runs.
fn kept(answer: Rpc, peer: &Peer) -> Result<Rpc, Refusal> {
    if answer.size() > LARGEST_GREETING {
        let ending = Ending::from(StopCause::InvalidOutput);
        peer.end(ending.because("its first answer is over 256 KiB"));
        return Err(Refusal::UpstreamInvalid);
    }
    Ok(answer.uncounted())
}
