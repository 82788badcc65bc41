//! What a line says.

use std::time::SystemTime;

use http::{Method, StatusCode};
use serde::{Serialize, Serializer};

use crate::identity::Identity;
use crate::mcp::message::Message;
use crate::mcp::method::PROMPTS_GET;
use crate::mcp::refusal::Refusal;

/// Of any text that a caller chose, so that a caller cannot choose the size of a line.
const LONGEST_TEXT: usize = 256;

/// All that is known about a request once it is answered, or its caller has gone.
pub(super) struct RequestRecord<'a> {
    pub time: SystemTime,
    pub request_id: &'a str,
    pub route: &'a str,
    pub http_method: &'a Method,
    pub identity: Option<&'a Identity>,
    pub message: Option<&'a Message>,
    pub reported: Option<&'a Refusal>,
    pub rule: Option<&'a str>,
    pub forwarded: bool,
    pub status: Option<StatusCode>,
    pub refusal: Option<&'a Refusal>,
}

#[derive(Serialize)]
struct Line<'a> {
    time: Time,
    request_id: &'a str,
    caller: Option<&'a str>,
    source: Option<&'a str>,
    route: &'a str,
    method: Option<&'a str>,
    tool: Option<&'a str>,
    verdict: &'static str,
    reason: Option<&'static str>,
    rule: Option<&'a str>,
    status: Option<u16>,
    http_method: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    guarded_key: Option<&'a str>,
}

impl RequestRecord<'_> {
    /// `None` for what anyone may have: public documents and preflights.
    pub fn line(&self) -> Option<Vec<u8>> {
        let verdict = self.verdict()?;
        let caller = self.identity.filter(|identity| !identity.is_anonymous());
        let method = self.message.and_then(Message::method);
        let guarded_key = [self.refusal, self.reported].into_iter().find_map(|refusal| match refusal {
            Some(Refusal::IdentitySpoof(key)) => Some(key.as_str()),
            _ => None,
        });
        Some(encode(&Line {
            time: Time(self.time),
            request_id: self.request_id,
            caller: caller.map(Identity::user_id),
            source: self.identity.map(Identity::source_name),
            route: self.route,
            method: method.map(cut),
            tool: self.message.and_then(Message::tool).map(cut),
            verdict,
            reason: self.refusal.or(self.reported).map(Refusal::reason),
            rule: self.rule,
            status: self.status.map(|status| status.as_u16()),
            http_method: cut(self.http_method.as_str()),
            subject: caller.map(Identity::subject),
            prompt: self.message.and_then(Message::name).filter(|_| method == Some(PROMPTS_GET)).map(cut),
            guarded_key,
        }))
    }

    fn verdict(&self) -> Option<&'static str> {
        let passed = if self.reported.is_some() { "report" } else { "allow" };
        match self.refusal {
            // The service may have acted, whatever became of its answer.
            None
            | Some(
                Refusal::CallInterrupted
                | Refusal::HeadersTooLarge
                | Refusal::OverShare(_)
                | Refusal::UnknownSession
                | Refusal::UpstreamInvalid
                | Refusal::UpstreamRefused
                | Refusal::UpstreamTimeout
                | Refusal::UpstreamUnavailable,
            ) if self.forwarded => Some(passed),
            Some(_) => Some("deny"),
            None if self.status.is_none() => Some("abandoned"),
            None => self.identity.map(|_| passed),
        }
    }
}

/// The line that stands where `count` others are missing.
pub(super) fn gap(count: u64) -> Vec<u8> {
    #[derive(Serialize)]
    struct Gap {
        time: Time,
        lost: u64,
    }
    encode(&Gap { time: Time(SystemTime::now()), lost: count })
}

fn encode(line: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(512);
    // Text and numbers always serialize, and a vector takes any write.
    let _ = serde_json::to_writer(&mut bytes, line);
    bytes.push(b'\n');
    bytes
}

fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_TEXT)]
}

struct Time(SystemTime);

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let time = jiff::Timestamp::try_from(self.0).unwrap_or_default();
        serializer.collect_str(&format_args!("{time:.3}"))
    }
}
