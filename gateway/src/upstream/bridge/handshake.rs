//! Opening a conversation with a server, and finding out which era it is of.

use std::sync::Arc;
use std::time::Duration;

use seatgate::Refusal;
use serde_json::json;

use super::json::Object;
use super::peer::Peer;
use super::protocol::*;

/// Some servers leave an unknown method unanswered.
const PROBE_PATIENCE: Duration = Duration::from_secs(3);

/// A server's first answer.
pub enum Greeting {
    /// To `initialize`.
    Legacy(Object),
    /// To `server/discover`.
    Modern(Object),
    /// Its error for `initialize`.
    Refused(Object),
}

/// What a server is opened with.
#[derive(Clone)]
pub struct Opening {
    pub initialize: Object,
    /// Whether to try `server/discover` first.
    pub probes: bool,
    /// False where the client will send `notifications/initialized` itself.
    pub confirms: bool,
}

impl Opening {
    /// For clients without a session.
    pub fn own(capabilities: &Object, probes: bool) -> Self {
        let client = json!({"name": "seatgate", "version": env!("CARGO_PKG_VERSION")});
        let initialize = Object::calling(
            INITIALIZE,
            &json!({"protocolVersion": LEGACY[0], "clientInfo": client}),
        );
        Self {
            initialize: initialize.with(&["params", "capabilities"], capabilities),
            probes,
            confirms: true,
        }
    }

    /// `request` with what `initialize` says of its client, as a modern server wants it.
    pub fn modernize(&self, request: Object) -> Object {
        let capabilities: Object = self
            .initialize
            .get(&["params", "capabilities"])
            .unwrap_or_default();
        let client = self.initialize.raw(&["params", "clientInfo"]);
        let request = request
            .with(VERSION, &MODERN)
            .with(CAPABILITIES, &capabilities.without(&["tasks"]));
        client
            .iter()
            .fold(request, |request, client| request.with(CLIENT_INFO, client))
    }

    pub async fn greet(self, peer: Arc<Peer>) -> Result<Arc<Greeting>, Refusal> {
        if self.probes
            && let Some(greeting) = self.discover(&peer).await?
        {
            return Ok(greeting);
        }
        let answer = peer.ask(self.initialize.clone()).await?;
        if answer.raw(&["result"]).is_none() {
            let modern = self.discover(&peer).await.ok().flatten();
            return Ok(modern.unwrap_or_else(|| Arc::new(Greeting::Refused(kept(answer)))));
        }
        if self.confirms {
            peer.send(Object::calling(INITIALIZED, &json!({}))).await?;
        }
        Ok(Arc::new(Greeting::Legacy(kept(answer))))
    }

    async fn discover(&self, peer: &Arc<Peer>) -> Result<Option<Arc<Greeting>>, Refusal> {
        let ask = peer.ask(self.modernize(Object::calling(DISCOVER, &json!({}))));
        let answer = tokio::time::timeout(PROBE_PATIENCE, ask)
            .await
            .ok()
            .transpose()?;
        let is_modern = |answer: &Object| {
            answer
                .get(&["result", "supportedVersions"])
                .is_some_and(|all: Vec<String>| all.iter().any(|one| one == MODERN))
        };
        Ok(answer
            .filter(is_modern)
            .map(|answer| Arc::new(Greeting::Modern(kept(answer)))))
    }
}

/// It lasts as long as the server, and must leave all the room to others.
fn kept(mut answer: Object) -> Object {
    answer.room = None;
    answer
}
