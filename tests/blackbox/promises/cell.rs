//! The assertions that every cell makes, on a new call, a running call and an open stream.
//!
//! Alice and Bob each open a session, a stream and a slow call. Then Alice is refused. Only after that does
//! the backend answer the slow calls and send a notification.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::backend::{STREAM, late_text};
use super::credential::Credential;
use super::refusal::{Expected, Fate, Refusal};
use super::stage::Stage;
use super::upstream::Upstream;
use crate::support::{PATIENCE, Reply, post, rpc, send, tool_call};

/// What went wrong in a cell.
type Checked<T = ()> = Result<T, String>;

/// The first lifetime of a token that has to expire. It doubles if a busy machine cannot set up in time.
const SHORTEST_LIFETIME: Duration = Duration::from_secs(4);

/// Checks the cells of one credential and one refusal, and returns a line for each that fails.
pub async fn check_every_upstream(
    credential: Credential,
    refusal: Refusal,
    expected: Expected,
) -> Vec<String> {
    let mut lifetime = (refusal == Refusal::Expiry).then_some(SHORTEST_LIFETIME);
    let (stage, mut cells) = loop {
        let stage = Stage::start(credential, refusal).await;
        let mut bobs_tokens = None;
        if credential.traits().bystander.is_ok() {
            bobs_tokens = Some(stage.tokens("bob", None).await);
        }
        let issued_at = Instant::now();
        let alices_tokens = stage.tokens("alice", lifetime).await;
        let mut setups = Vec::new();
        for (index, &upstream) in Upstream::ALL.iter().enumerate() {
            let bob = bobs_tokens.as_ref().map(|tokens| tokens[index].as_str());
            setups.push(Cell::begin(
                &stage,
                credential,
                upstream,
                &alices_tokens[index],
                bob,
            ));
        }
        let cells = join_all(setups).await;
        match lifetime {
            // An expiry is a whole second, so a token can be up to a second short.
            Some(time)
                if issued_at.elapsed() + Duration::from_secs(1) > time && time < PATIENCE =>
            {
                lifetime = Some(time * 2);
            }
            _ => break (stage, cells),
        }
    };

    stage.shut_out().await;
    join_all(cells.iter_mut().map(async |slot| {
        if let Ok(cell) = slot
            && let Err(failure) = cell.check_refusal(&stage, refusal, expected).await
        {
            *slot = Err(failure);
        }
    }))
    .await;
    stage.backend.release();
    let outcomes = join_all(
        cells
            .into_iter()
            .map(async |cell| cell?.check_delivery(expected).await),
    );

    let mut failures = Vec::new();
    for (upstream, outcome) in Upstream::ALL.iter().zip(outcomes.await) {
        if let Err(failure) = outcome {
            failures.push(format!(
                "{credential:?}, {refusal:?}, {upstream:?}: {failure}"
            ));
        }
    }
    failures
}

struct Cell {
    alice: Caller,
    bob: Option<Caller>,
}

/// One person's session, with its running call and its open stream.
struct Caller {
    session: Session,
    call: Transfer,
    stream: Transfer,
}

struct Session {
    upstream: Upstream,
    /// The user that the backend is told.
    user: &'static str,
    url: String,
    token: String,
    id: String,
}

/// A reply that is being read in the background.
struct Transfer {
    what: String,
    received: Arc<Mutex<Option<String>>>,
    task: AbortOnDropHandle<()>,
}

impl Cell {
    async fn begin(
        stage: &Stage,
        credential: Credential,
        upstream: Upstream,
        alices_token: &str,
        bobs_token: Option<&str>,
    ) -> Checked<Self> {
        let mut bob = None;
        if let Some(token) = bobs_token {
            bob = Some(Caller::begin(stage, upstream, "bob", token).await?);
        }
        let user = if credential.traits().user.is_ok() {
            "alice"
        } else {
            ""
        };
        let alice = Caller::begin(stage, upstream, user, alices_token).await?;
        Ok(Self { alice, bob })
    }

    /// Checks what has to happen while the backend still holds its answers.
    async fn check_refusal(&self, stage: &Stage, refusal: Refusal, expected: Expected) -> Checked {
        let alice = &self.alice.session;
        if expected.alice == Fate::Ends {
            let is_refused = async || !alice.call("probe", json!({})).await.verdict().1.is_empty();
            until("a new call of Alice's is refused", is_refused).await?;
        }
        let arguments = match refusal {
            Refusal::Guard => json!({"userId": "bob"}),
            _ => json!({}),
        };
        let reply = alice.call("after", arguments).await;
        // A block also revokes the user's seats and grants, and the gateway may learn of either first.
        let is_revoked = refusal == Refusal::Block && reply.verdict().1 == "revoked-token";
        if reply.verdict().1 != expected.reason && !is_revoked {
            return Err(format!(
                "Alice's new call got {:?}: {}",
                reply.verdict(),
                reply.text
            ));
        }
        self.alice
            .check_ending(stage, expected.alice, expected.alice)
            .await?;

        if let Some(bob) = &self.bob {
            bob.check_ending(stage, expected.bobs_call, expected.bobs_stream)
                .await?;
            let is_served = bob.session.check_served(stage, "after").await;
            if expected.bob_is_served {
                is_served?;
            } else if stage.backend.has_seen(alice.upstream, "bob", "after") {
                return Err("Bob's call reached the upstream".to_owned());
            }
        }
        if stage.backend.has_seen(alice.upstream, alice.user, "after") {
            return Err("the refused call reached the upstream".to_owned());
        }
        Ok(())
    }

    /// Checks who gets the answers that the backend has released.
    async fn check_delivery(self, expected: Expected) -> Checked {
        if let Some(bob) = &self.bob {
            bob.check_delivery(expected.bobs_call, expected.bobs_stream)
                .await?;
        }
        self.alice
            .check_delivery(expected.alice, expected.alice)
            .await
    }
}

impl Caller {
    async fn begin(
        stage: &Stage,
        upstream: Upstream,
        user: &'static str,
        token: &str,
    ) -> Checked<Self> {
        let session = Session::open(stage, upstream, user, token).await?;
        session.check_served(stage, "quick").await?;
        let listen = reader()
            .get(&session.url)
            .header("accept", "text/event-stream");
        let stream = Transfer::begin(format!("{user}'s open stream"), session.sign(listen));
        let slow = reader()
            .post(&session.url)
            .header("content-type", "application/json")
            .header("accept", "application/json, text/event-stream")
            .body(tool_call("slow", json!({})).to_string());
        let call = Transfer::begin(format!("{user}'s running call"), session.sign(slow));

        let has_begun = async || {
            // The bridge serves a GET by itself.
            let is_listening = if upstream.is_bridged() {
                stream.has_head()
            } else {
                stage.backend.has_seen(upstream, user, STREAM)
            };
            let is_running = stage.backend.has_seen(upstream, user, "slow");
            (is_listening && is_running) || call.has_ended() || stream.has_ended()
        };
        until("the call and the stream have begun", has_begun).await?;
        for transfer in [&call, &stream] {
            if transfer.has_ended() {
                return Err(format!(
                    "{} ended too early: {}",
                    transfer.what,
                    transfer.text()
                ));
            }
        }
        Ok(Self {
            session,
            call,
            stream,
        })
    }

    /// Waits until whatever has to end has ended, at the client and at the upstream.
    async fn check_ending(&self, stage: &Stage, call: Fate, stream: Fate) -> Checked {
        let Session { upstream, user, .. } = self.session;
        for (transfer, tool, fate) in [(&self.call, "slow", call), (&self.stream, STREAM, stream)] {
            if fate == Fate::Continues {
                continue;
            }
            let what = &transfer.what;
            until(&format!("{what} ends"), async || transfer.has_ended()).await?;
            if stage.backend.has_seen(upstream, user, tool) {
                let is_abandoned = async || stage.backend.was_abandoned(upstream, user, tool);
                until(&format!("the upstream loses {what}"), is_abandoned).await?;
            }
        }
        Ok(())
    }

    async fn check_delivery(&self, call: Fate, stream: Fate) -> Checked {
        let own = late_text(self.session.user);
        for (transfer, fate) in [(&self.call, call), (&self.stream, stream)] {
            let what = &transfer.what;
            let is_settled = async || transfer.has_ended() || transfer.text().contains(&own);
            until(&format!("{what} delivers"), is_settled).await?;
            let text = transfer.text();
            if text.contains(&own) != (fate == Fate::Continues) {
                return Err(format!("{what} should be {fate:?}, and got: {text}"));
            }
            if text.replace(&own, "").contains("late-for-") {
                return Err(format!("{what} got another caller's text: {text}"));
            }
        }
        Ok(())
    }
}

impl Session {
    async fn open(
        stage: &Stage,
        upstream: Upstream,
        user: &'static str,
        token: &str,
    ) -> Checked<Self> {
        let url = format!("{}{}", stage.gateway.url, upstream.path());
        let params = json!({
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "notes", "version": "1"},
        });
        let reply = send(post(&url, rpc("initialize", params)).bearer_auth(token)).await;
        if reply.header("mcp-session-id").is_empty() {
            return Err(format!("{user} got no session: {reply:?}"));
        }
        let session = Self {
            upstream,
            user,
            url,
            token: token.to_owned(),
            id: reply.header("mcp-session-id").to_owned(),
        };
        let initialized = json!({"jsonrpc": "2.0", "method": "notifications/initialized"});
        send(session.sign(post(&session.url, initialized))).await;
        Ok(session)
    }

    /// Checks that a call reaches the upstream under this user's name, and is answered.
    async fn check_served(&self, stage: &Stage, tool: &str) -> Checked {
        let reply = self.call(tool, json!({})).await;
        let has_arrived = stage.backend.has_seen(self.upstream, self.user, tool);
        if has_arrived && reply.text.contains(r#""content":[]"#) {
            return Ok(());
        }
        Err(format!(
            "{}'s call of {tool} was not served: {reply:?}",
            self.user
        ))
    }

    async fn call(&self, tool: &str, arguments: Value) -> Reply {
        let mut message = tool_call(tool, arguments);
        // The running call has the id 1.
        message["id"] = tool.into();
        let request = self.sign(post(&self.url, message));
        let response = request.send().await.unwrap();
        Reply {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            // A probe can be cut off by the very refusal that it waits for.
            text: response.text().await.unwrap_or_default(),
        }
    }

    fn sign(&self, request: reqwest::RequestBuilder) -> reqwest::RequestBuilder {
        request
            .bearer_auth(&self.token)
            .header("mcp-session-id", &self.id)
    }
}

impl Transfer {
    fn begin(what: String, request: reqwest::RequestBuilder) -> Self {
        let received = Arc::<Mutex<Option<String>>>::default();
        let shared = Arc::clone(&received);
        let read = async move {
            let Ok(mut response) = request.send().await else {
                return;
            };
            let mut text = format!("{} ", response.status());
            *shared.lock().unwrap() = Some(text.clone());
            while let Ok(Some(chunk)) = response.chunk().await {
                text += &String::from_utf8_lossy(&chunk);
                *shared.lock().unwrap() = Some(text.clone());
            }
        };
        Self {
            what,
            received,
            task: AbortOnDropHandle::new(tokio::spawn(read)),
        }
    }

    fn has_head(&self) -> bool {
        self.received.lock().unwrap().is_some()
    }

    fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    fn text(&self) -> String {
        self.received.lock().unwrap().clone().unwrap_or_default()
    }
}

/// Returns a client whose own timeout comes too late to pass for the gateway ending a reply.
fn reader() -> reqwest::Client {
    let builder = crate::support::client().timeout(PATIENCE * 100);
    builder.build().unwrap()
}

/// Polls until `condition` holds. Unlike `eventually`, it lets the other cells go on if it never does.
async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) -> Checked {
    let deadline = Instant::now() + PATIENCE;
    while !condition().await {
        if Instant::now() > deadline {
            return Err(format!("never saw that {what}"));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
