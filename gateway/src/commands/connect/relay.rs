//! Reads the client's messages, and gives each request one answer unless the client cancels it.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::{AbortHandle, BoxFuture, abortable};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rmcp::model::RequestId;
use seatgate::util::method::{LISTEN, TOOLS_CALL, TOOLS_LIST};
use seatgate::util::protocol::META_PREFIX;
use seatgate::{Limits, Message, Refusal};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::LARGEST_MESSAGE;
use super::gateway_client::GatewayClient;
use super::pending::{Answer, Outcome};
use super::session::{Outgoing, Request, Session, cancelled_by};
use super::transport::{FIRST_PAUSE, LONGEST_PAUSE};
use crate::process::lines::Line;

/// How many requests may wait for their answers at once.
const MOST_REQUESTS: usize = 1024;
/// How many bytes all waiting requests may hold together.
const MOST_BYTES: usize = 2 * LARGEST_MESSAGE;
const MOST_PAGES: usize = 100;
/// How long answers are waited for after the end of input.
const LAST_ANSWERS: Duration = Duration::from_secs(60);

/// The client's side of `connect`.
pub struct Relay {
    gateway: GatewayClient,
    client: mpsc::Sender<String>,
    session: Option<Session>,
    open: HashMap<RequestId, InFlightRequest>,
    /// The messages that are being sent. A request yields its answer, and any other message `None`.
    running: FuturesUnordered<BoxFuture<'static, Option<(RequestId, Answer)>>>,
}

struct InFlightRequest {
    message: Message,
    task: AbortHandle,
}

impl Relay {
    /// Creates a relay that has no session yet. Its output goes to `client`.
    pub fn new(gateway: GatewayClient, client: mpsc::Sender<String>) -> Self {
        Self {
            gateway,
            client,
            session: None,
            open: HashMap::new(),
            running: FuturesUnordered::new(),
        }
    }

    /// Relays `input` until it has ended and been answered, or until the client stops reading.
    pub async fn run(&mut self, mut input: mpsc::Receiver<Line>, limits: &Limits) {
        loop {
            tokio::select! {
                biased;
                () = self.client.closed() => return,
                Some(done) = self.running.next() => self.finish(done).await,
                // Past the limit on requests, there is still room for cancellations and replies.
                line = input.recv(), if self.running.len() < 2 * MOST_REQUESTS => {
                    let Some(line) = line else { break };
                    self.relay_line(&line, limits).await;
                }
            }
        }
        // A subscription never ends by itself, so its answer is not waited for.
        let subscriptions = self
            .open
            .extract_if(|_, open| open.message.method() == Some(LISTEN));
        for (_, subscription) in subscriptions {
            subscription.task.abort();
        }
        let rest = async {
            while let Some(done) = self.running.next().await {
                self.finish(done).await;
            }
        };
        if timeout(LAST_ANSWERS, rest).await.is_err() {
            tracing::warn!(
                calls = self.open.len(),
                "the input has ended, and these were not answered in time"
            );
        }
    }

    /// Ends the session, if there is one.
    pub async fn close(self) {
        if let Some(session) = self.session {
            session.close().await;
        }
    }

    /// Starts sending the message in `line`, or tells the client why it is refused.
    async fn relay_line(&mut self, line: &Line, limits: &Limits) {
        if line.is_blank() {
            return;
        }
        if let Err(refusal) = self.start_sending(line, limits).await {
            let _ = self.client.send(line.refuse(&refusal)).await;
        }
    }

    async fn start_sending(&mut self, line: &Line, limits: &Limits) -> Result<(), Refusal> {
        let outgoing = Outgoing::of(line.parse(limits)?).map_err(|_| {
            Refusal::MalformedMessage(
                "the id must be a string or an integer, and all text valid Unicode".into(),
            )
        })?;
        if let Outgoing::Request(Request { call, .. }) = &outgoing {
            let held: usize = self
                .open
                .values()
                .map(|open| open.message.as_bytes().len())
                .sum();
            if self.open.len() >= MOST_REQUESTS || held + call.message.as_bytes().len() > MOST_BYTES
            {
                return Err(Refusal::Overloaded);
            }
            if self.open.contains_key(&call.id) {
                return Err(Refusal::MalformedMessage(
                    "a running request has this id, so take another".into(),
                ));
            }
        }
        let session = self.session_for(&outgoing).await;
        let sending = match outgoing {
            Outgoing::Request(request) => {
                let id = request.call.id.clone();
                let message = request.call.message.clone();
                let (answer, task) =
                    abortable(answer_or_repeat(session.ask(&request), session, request));
                self.open
                    .insert(id.clone(), InFlightRequest { message, task });
                answer.map(|answer| Some((id, answer.ok()?))).boxed()
            }
            Outgoing::Other(message) => {
                if let Some(open) = cancelled_by(&message).and_then(|id| self.open.remove(id)) {
                    open.task.abort();
                }
                session.tell(*message).map(|()| None).boxed()
            }
        };
        self.running.push(sending);
        Ok(())
    }

    /// Returns the session in which to send `outgoing`. Every `initialize` opens a new one, even
    /// after a failed `initialize` or a `server/discover`.
    async fn session_for(&mut self, outgoing: &Outgoing) -> Session {
        if let Some(old) = self
            .session
            .take_if(|session| session.is_closed() || outgoing.is_initialize())
        {
            old.close().await;
        }
        self.session
            .get_or_insert_with(|| {
                Session::open(self.gateway.clone(), self.client.clone(), outgoing)
            })
            .clone()
    }

    /// Passes a finished request's answer to the client.
    async fn finish(&mut self, done: Option<(RequestId, Answer)>) {
        if let Some((id, answer)) = done {
            self.open.remove(&id);
            let _ = self.client.send(answer.text).await;
        }
    }
}

/// Waits for the `first` answer to `request`, and sends the request again where that is harmless:
/// after a header mismatch, and when a subscription's stream ends.
async fn answer_or_repeat(
    first: impl Future<Output = Answer>,
    session: Session,
    request: Request,
) -> Answer {
    let mut answer = first.await;
    // A client on stdio knows nothing of headers, so it would not list the tools again by itself.
    if answer.outcome == Outcome::HeaderMismatch && request.call.is(TOOLS_CALL) {
        list_tools(&session, &request).await;
        return session.ask(&request).await;
    }
    // The gateway ends a subscription's stream when its token is rotated or expires.
    if answer.outcome == Outcome::Truncated && request.call.is(LISTEN) {
        let mut pause = FIRST_PAUSE;
        while matches!(answer.outcome, Outcome::Truncated | Outcome::Transient)
            && !session.is_closed()
        {
            sleep(pause).await;
            let asked = Instant::now();
            answer = session.ask(&request).await;
            pause = if asked.elapsed() > LONGEST_PAUSE {
                FIRST_PAUSE
            } else {
                LONGEST_PAUSE.min(pause * 2)
            };
        }
    }
    answer
}

/// Fetches every page of the tool list, from which rmcp learns the `Mcp-Param-*` headers. The
/// result has no meaning: `None` only ends the function early.
async fn list_tools(session: &Session, request: &Request) -> Option<()> {
    let mut meta = serde_json::from_str::<Value>(request.call.message.params()?)
        .ok()?
        .get_mut("_meta")?
        .take();
    meta.as_object_mut()?
        .retain(|key, _| key.starts_with(META_PREFIX));
    let mut params = json!({"_meta": meta});
    for page in 0..MOST_PAGES {
        let id = format!("seatgate/list/{page}/{}", request.call.message.id()?);
        let list = json!({"jsonrpc": "2.0", "id": id, "method": TOOLS_LIST, "params": params});
        let list = Message::parse(list.to_string(), &Limits::default()).ok()?;
        let Outgoing::Request(list) = Outgoing::of(list).ok()? else {
            break;
        };
        let reply: Value = serde_json::from_str(&session.ask(&list).await.text).ok()?;
        params["cursor"] = reply["result"]["nextCursor"].as_str()?.into();
    }
    None
}
