//! Tells a chat or any other service that a call waits for approval.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use http::header::CONTENT_TYPE;
use seatgate::Approval;
use seatgate::util::{Holder, Pool, http_client_builder, root_cause};
use serde_json::json;
use url::Url;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The pause before each attempt.
const PAUSES: [Duration; 3] = [
    Duration::ZERO,
    Duration::from_secs(1),
    Duration::from_secs(10),
];
/// The most messages that are being sent at once.
const MOST_OPEN: usize = 128;

/// The operator's webhook. Its URL is a secret, so no message here quotes it.
#[derive(Clone)]
pub(super) struct Webhook {
    url: Url,
    client: reqwest::Client,
    open: Arc<Pool>,
}

impl Webhook {
    pub fn new(url: &str) -> Result<Self, String> {
        let url = match Url::parse(url) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => url,
            _ => return Err("the webhook is not a URL: give one that begins with https://".into()),
        };
        let builder = http_client_builder(&url, None).map_err(|error| error.to_string())?;
        let client = builder.timeout(TIMEOUT).build().map_err(|error| {
            format!("cannot set up the webhook's client: {}", root_cause(&error))
        })?;
        Ok(Self {
            url,
            client,
            open: Pool::new(MOST_OPEN),
        })
    }

    /// Sends the message about `approval` in the background. A failure is logged, and the call waits
    /// all the same.
    pub fn announce(&self, approval: &Approval) {
        let id = approval.id.clone();
        let Some(share) = self.open.take_one(Holder::of(&approval.user), usize::MAX) else {
            return warn(&id, "too many messages to it are open");
        };
        let body = json!({"text": text(approval), "url": approval.url}).to_string();
        let webhook = self.clone();
        tokio::spawn(async move {
            if let Err(cause) = webhook.send(body).await {
                warn(&id, &cause);
            }
            drop(share);
        });
    }

    async fn send(&self, body: String) -> Result<(), String> {
        let mut cause = String::new();
        for pause in PAUSES {
            tokio::time::sleep(pause).await;
            let request = self.client.post(self.url.clone());
            let request = request.header(CONTENT_TYPE, "application/json");
            match request.body(body.clone()).send().await {
                Ok(response) if response.status().is_success() => return Ok(()),
                Ok(response) => {
                    let status = response.status();
                    cause = format!("it answered {status}");
                    if !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS {
                        break;
                    }
                }
                Err(error) => cause = root_cause(&error.without_url()).to_string(),
            }
        }
        Err(cause)
    }
}

fn warn(approval: &str, cause: &str) {
    let fix = "check the webhook in [approvals]; `seatgate approval list` shows what waits";
    tracing::warn!(approval, cause, fix, "the webhook was not told of a call");
}

/// Describes the call without its arguments. The link is in the text too, since chats show no other
/// member.
fn text(approval: &Approval) -> String {
    let mut text = quoted(&approval.user);
    if let Some(actor) = &approval.actor {
        text += &format!(", through the agent {},", quoted(actor));
    }
    text += &format!(
        " wants to call {} on {}. It needs the approval of {}",
        quoted(&approval.tool),
        quoted(&approval.route),
        quoted(&approval.approvers)
    );
    match &approval.url {
        Some(url) => format!("{text}: {url}"),
        None => format!("{text}: `seatgate approval allow {}`", approval.id),
    }
}

/// Returns `name` as a code span, without any character that a chat could read as markup, a mention
/// or a link.
fn quoted(name: &str) -> String {
    let is_plain = |char: char| char.is_ascii_alphanumeric() || " _-.,/".contains(char);
    let name = name.replace('@', " at ");
    format!("`{}`", name.replace(|char: char| !is_plain(char), "?"))
}
