//! Tries a bridged server for `seatgate doctor`.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use seatgate::util::json::Object;
use seatgate::util::method;
use seatgate::{Finding, Refusal};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::ending::{Ending, StopCause};
use super::handshake::{self, Greeting, Opening};
use super::peer::Peer;
use super::rpc::Rpc;
use super::sessions::{Audience, Reach};
use super::{Bridged, Caller, Channel};
use crate::upstream::{MOST_PAGES, Offer, Visit};

const CHECK: &str = "upstream";
/// How long the server may take. A first `npx` downloads its package.
const PATIENCE: Duration = Duration::from_secs(60);
/// The most tool names that the finding shows.
const MOST_NAMES: usize = 20;

impl Bridged {
    /// Starts the server for a made-up caller, and returns a finding with the tools that it lists.
    ///
    /// `acts_as_caller` tells that the route has an upstream token, without which a server may refuse to answer.
    pub async fn diagnose(&self, acts_as_caller: bool, visit: &Visit) -> (Finding, Option<Offer>) {
        let settings = self.settings();
        let transport = &self.bridge.launcher.transport;
        let mut caller = Caller {
            shares_server: settings.shares_process(),
            upstream_token: visit.token.clone(),
            ..Caller::default()
        };
        if settings.is_process() {
            caller
                .headers
                .insert("x-auth-user", HeaderValue::from_static("seatgate-doctor"));
        }
        let caller = Arc::new(caller);
        let (peer, outgoing) = Peer::new(Audience {
            owner: Arc::default(),
            reach: Reach::Caller,
        });
        let channel = Channel {
            route: settings.path.clone(),
            first_caller: Arc::clone(&caller),
            caller: watch::channel(caller).1,
            outgoing,
            peer: Arc::clone(&peer),
            process_id: Arc::default(),
        };
        let list = async {
            let tools = tokio::time::timeout(PATIENCE, list_tools(&peer, visit)).await;
            peer.end(Ending::from(StopCause::Idle).because("it did not answer within a minute"));
            tools.unwrap_or(Err(Refusal::UpstreamTimeout))
        };
        let (tools, ()) = tokio::join!(list, transport.run(channel));

        let name = transport.name();
        let finding = match &tools {
            Ok(Some(Offer { tools, .. })) => {
                let names: Vec<String> = tools
                    .iter()
                    .take(MOST_NAMES)
                    .map(|tool| tool["name"].to_string())
                    .collect();
                Finding::pass(
                    CHECK,
                    format!(
                        "{name} answers, and lists {} tool(s): {}",
                        tools.len(),
                        names.join(", ")
                    ),
                )
            }
            Ok(None) => Finding::fail(
                CHECK,
                format!("{name} refuses `initialize`"),
                "check that it is an MCP server",
            ),
            Err(Refusal::UpstreamRefused) if acts_as_caller => {
                Finding::pass(CHECK, format!("{name} answers, and wants a token"))
            }
            Err(_) => {
                let usual_fix = if settings.is_process() {
                    "run `command` by hand; it gets only a few variables beside those of [route.process]"
                } else {
                    "set `upstream` to its event stream, often /sse"
                };
                let ending = peer.ending();
                let detail = ending.map_or("", |ending| &ending.detail);
                let fix = ending
                    .and_then(|ending| ending.fix.as_deref())
                    .unwrap_or(usual_fix);
                Finding::fail(
                    CHECK,
                    format!("{name} lists no tools: {detail}"),
                    fix.to_owned(),
                )
            }
        };
        (finding, tools.ok().flatten())
    }
}

/// Opens the conversation and reads every page of `tools/list`. Returns `None` if the server refuses `initialize`.
async fn list_tools(peer: &Arc<Peer>, visit: &Visit) -> Result<Option<Offer>, Refusal> {
    let opening = Opening {
        initialize: Opening::own_initialize(&Object::of(&visit.capabilities)),
        probes: false,
        is_shared: false,
        session: None,
    };
    let greeting = opening.greet(peer).await?;
    peer.set_greeted();
    let answer = match &greeting {
        Greeting::Legacy(answer) => {
            peer.send(handshake::initialized(), None).await?;
            answer
        }
        Greeting::Modern(answer) => answer,
        Greeting::Refused(_) => return Ok(None),
    };

    let mut offer = Offer {
        instructions: answer.get(&["result", "instructions"]),
        ..Offer::default()
    };
    let mut params = json!({});
    for _ in 0..MOST_PAGES {
        let mut request = Rpc::calling(method::TOOLS_LIST, &params);
        if matches!(greeting, Greeting::Modern(_)) {
            request = handshake::modernize(request, &opening.initialize);
        }
        let page = peer.ask(request).await?;
        // Go servers write an empty list as `null`.
        let Some(tools) = page.get::<Option<Vec<Value>>>(&["result", "tools"]) else {
            break;
        };
        offer.tools.extend(tools.unwrap_or_default());
        let cursor: String = page.get(&["result", "nextCursor"]).unwrap_or_default();
        if cursor.is_empty() {
            offer.is_whole = true;
            break;
        }
        params = json!({"cursor": cursor});
    }
    Ok(Some(offer))
}
