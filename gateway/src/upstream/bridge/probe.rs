//! Trying a bridged server for `seatgate doctor`.

use crate::upstream::MOST_PAGES;
use std::time::Duration;

use http::HeaderValue;
use seatgate::{Finding, Refusal};
use serde_json::{Value, json};

use super::handshake::{Greeting, Opening};
use super::instance::Instance;
use super::json::Object;
use super::{Bridged, Caller};

const CHECK: &str = "upstream";
/// A first `npx` downloads its package.
const PATIENCE: Duration = Duration::from_secs(60);
const MOST_NAMES: usize = 20;

impl Bridged {
    /// Starts the server for a made-up caller, and lists its tools.
    pub async fn diagnose(&self, acts_as_caller: bool) -> (Finding, Option<Vec<Value>>) {
        let transport = &self.bridge.0.table.transport;
        let mut caller = Caller::default();
        if transport.is_process() {
            caller
                .headers
                .insert("x-auth-user", HeaderValue::from_static("seatgate-doctor"));
        }
        let (instance, channel) = Instance::new(
            None,
            Default::default(),
            Opening::own(&Object::default(), false),
            Default::default(),
            &caller,
        );
        let list = async {
            let tools = tokio::time::timeout(PATIENCE, tools(&instance)).await;
            instance.end("it did not answer within a minute");
            tools
        };
        let (name, (tools, ())) = (transport.name(), tokio::join!(list, transport.run(channel)));
        let cause = instance.peer.ending().map_or("", |(_, cause)| cause);
        let finding = match &tools {
            Ok(Ok(Some(tools))) => {
                let names: Vec<_> = tools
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
            Ok(Ok(None)) => Finding::fail(
                CHECK,
                format!("{name} refuses `initialize`"),
                "check that it is an MCP server",
            ),
            Ok(Err(Refusal::UpstreamRefused)) if acts_as_caller => {
                Finding::pass(CHECK, format!("{name} answers, and wants a token"))
            }
            _ if transport.is_process() => {
                let fix = "run `command` by hand; it gets only PATH, LANG, TZ and the variables of [route.process]";
                Finding::fail(CHECK, format!("{name} lists no tools: {cause}"), fix)
            }
            _ => Finding::fail(
                CHECK,
                format!("{name} lists no tools: {cause}"),
                "set `upstream` to its event stream, often /sse",
            ),
        };
        (finding, tools.ok().and_then(Result::ok).flatten())
    }
}

async fn tools(instance: &Instance) -> Result<Option<Vec<Value>>, Refusal> {
    let mut all = Vec::new();
    let mut params = json!({});
    for _ in 0..MOST_PAGES {
        let request = Object::calling("tools/list", &params);
        let request = match &*instance.greeting.clone().await? {
            Greeting::Legacy(_) => request,
            Greeting::Modern(_) => instance.opening.modernize(request),
            Greeting::Refused(_) => return Ok(None),
        };
        let page = instance.peer.ask(request).await?;
        all.extend(
            page.get::<Vec<Value>>(&["result", "tools"])
                .unwrap_or_default(),
        );
        let Some(cursor) = page.get::<String>(&["result", "nextCursor"]) else {
            break;
        };
        params = json!({"cursor": cursor});
    }
    Ok(Some(all))
}
