//! The fields of an audit line, and how they are filled in.

use std::borrow::Cow;
use std::time::SystemTime;

use http::StatusCode;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use wildmatch::WildMatch;

use crate::identity::Identity;
use crate::identity::actor::Actor;
use crate::identity::unknown::ClaimKind;
use crate::mcp::json;
use crate::mcp::message::Message;
use crate::mcp::method::PROMPTS_GET;
use crate::mcp::refusal::Refusal;
use crate::policy::Decision;
use crate::stage::Call;
use crate::stage::interruption::Interruption;

/// The most bytes kept of any text that a caller chose, so that a caller cannot make a line large.
const LONGEST_TEXT: usize = 256;
const LONGEST_LIST: usize = 2048;
const LONGEST_ARGUMENTS: usize = 4096;
const MOST_ARGUMENTS: usize = 64;

/// All that is known about a request once it is answered, or its caller has gone.
pub(super) struct RequestRecord<'a> {
    pub time: SystemTime,
    pub request_id: &'a str,
    pub route: &'a str,
    pub call: &'a Call,
    pub arguments: Option<Arguments<'a>>,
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
    #[serde(flatten)]
    credential: Option<Credential<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    guarded_key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_of: Option<FormerHolder<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    arguments: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    omitted: &'a [Cow<'a, str>],
}

/// What rules can ask about a caller, so that the call can be judged again.
#[derive(Serialize)]
struct Credential<'a> {
    subject: &'a str,
    issuer: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    /// The caller's groups, or `None` if they take more than [`LONGEST_LIST`] bytes. The same holds
    /// for the scopes.
    groups: Option<&'a [String]>,
    scopes: Option<&'a [String]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    provider_scopes: Option<&'a [String]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    client: Option<&'a str>,
    /// The chain of agents that act for the caller.
    #[serde(skip_serializing_if = "Option::is_none")]
    actor: Option<&'a str>,
    /// The id of the last agent's token, which tells apart agents of one name.
    #[serde(skip_serializing_if = "Option::is_none")]
    actor_id: Option<&'a str>,
    /// The owner of the caller's seat.
    #[serde(skip_serializing_if = "Option::is_none")]
    owner: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unknown: Vec<&'static str>,
}

#[derive(Serialize)]
struct FormerHolder<'a> {
    user: &'a str,
    source: &'a str,
    subject: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    actor: Option<&'a str>,
}

/// Those of a call's arguments that the operator has asked for.
pub(super) struct Arguments<'a> {
    /// The recorded arguments, as a JSON object.
    kept: Box<RawValue>,
    /// The keys that were left out. A final `*` stands for any further keys.
    omitted: Vec<Cow<'a, str>>,
}

impl<'a> Arguments<'a> {
    pub fn of(message: Option<&'a Message>, globs: &[WildMatch]) -> Option<Self> {
        let message = message?;
        if globs.is_empty() || message.name().is_none() {
            return None;
        }
        let mut kept = String::new();
        let mut omitted = Vec::new();
        for (index, (key, value)) in
            json::members(message.arguments().unwrap_or_default()).enumerate()
        {
            if index == MOST_ARGUMENTS || key.0.len() > LONGEST_TEXT / 4 {
                omitted.push("*".into());
                break;
            }
            let name = key.decoded();
            let fits = kept.len() + key.0.len() + value.len() < LONGEST_ARGUMENTS;
            if fits && globs.iter().any(|glob| glob.matches(&name)) {
                // A line break in JSON can only be white space, so replacing it changes no value.
                kept.extend([",\"", key.0, "\":", &value.replace(['\r', '\n'], " ")]);
            } else {
                omitted.push(name);
            }
        }
        let kept = RawValue::from_string(format!("{{{}}}", kept.trim_start_matches(','))).ok()?;
        Some(Self { kept, omitted })
    }
}

impl<'a> Credential<'a> {
    fn of(caller: &'a Identity) -> Self {
        let short = |list: &&[String]| {
            list.iter().map(|item| item.len() + 3).sum::<usize>() <= LONGEST_LIST
        };
        // A call cannot be judged again with only one of the two lists of scopes.
        let has_room_for_scopes =
            short(&caller.scopes()) && caller.provider_scopes().as_ref().is_none_or(short);
        let facts = [
            (ClaimKind::Login, "login"),
            (ClaimKind::Groups, "groups"),
            (ClaimKind::Scopes, "scopes"),
            (ClaimKind::Client, "client"),
        ];
        let unknown = facts
            .into_iter()
            .filter(|(fact, _)| caller.principal().unknown(*fact).is_some());
        Self {
            subject: caller.subject(),
            issuer: caller.issuer(),
            name: Some(caller.name()).filter(|name| *name != caller.user_id()),
            groups: Some(caller.groups()).filter(short),
            scopes: has_room_for_scopes.then(|| caller.scopes()),
            provider_scopes: caller.provider_scopes().filter(short),
            client: caller.client().map(cut),
            actor: caller.actor().map(Actor::name),
            actor_id: caller
                .actor()
                .filter(|actor| actor.id() != actor.name())
                .map(Actor::id),
            owner: caller.owner().map(|owner| owner.user.as_str()),
            unknown: unknown.map(|(_, name)| name).collect(),
        }
    }
}

impl RequestRecord<'_> {
    /// Returns the encoded line, or `None` for a public document or a preflight, which are not
    /// recorded.
    pub fn line(&self) -> Option<Vec<u8>> {
        let verdict = self.verdict()?;
        let call = self.call;
        let message = call.message.as_ref();
        let decision = call.decision.as_ref();
        let caller = call
            .identity
            .as_ref()
            .filter(|identity| !identity.is_anonymous());
        let method = message.and_then(Message::method);
        let refusals = || self.refusal.into_iter().chain(&call.reported);
        let guarded_key = refusals().find_map(|refusal| match refusal {
            Refusal::IdentitySpoof(key) => Some(key.as_str()),
            _ => None,
        });
        let cause = match self.refusal {
            Some(Refusal::InvalidToken(cause) | Refusal::CrossesTenants(cause)) => Some(&**cause),
            Some(Refusal::OverShare(what)) => Some(*what),
            _ => call
                .interruption
                .as_ref()
                .and_then(Interruption::cause)
                .or(decision.and_then(Decision::cause)),
        };
        let prompt = match message {
            Some(message) if method == Some(PROMPTS_GET) => message.name(),
            _ => None,
        };
        let would_deny = decision.and_then(Decision::reported_reason);
        Some(encode(&Line {
            time: Time(self.time),
            request_id: self.request_id,
            caller: caller.map(Identity::user_id),
            source: call.identity.as_ref().map(Identity::source_name),
            route: self.route,
            method: method.map(cut),
            tool: message.and_then(Message::tool).map(cut),
            verdict,
            reason: self
                .refusal
                .map(Refusal::reason)
                .or(would_deny)
                .or(call.reported.as_ref().map(Refusal::reason)),
            rule: decision.and_then(Decision::rule),
            status: self.status.map(|status| status.as_u16()),
            http_method: cut(call.method.as_str()),
            credential: caller.map(Credential::of),
            prompt: prompt.map(cut),
            guarded_key,
            cause: cause.map(cut),
            token_of: call.former_holder.as_ref().map(|holder| FormerHolder {
                user: holder.user_id(),
                source: holder.source_name(),
                subject: holder.subject(),
                actor: holder.actor().map(Actor::name),
            }),
            arguments: self.arguments.as_ref().map(|arguments| &*arguments.kept),
            omitted: self
                .arguments
                .as_ref()
                .map_or(&[], |arguments| &arguments.omitted),
        }))
    }

    fn would_deny(&self) -> bool {
        self.call
            .decision
            .as_ref()
            .is_some_and(Decision::is_only_reported)
    }

    /// Returns the line's `verdict`, or `None` for a request that needed no token.
    fn verdict(&self) -> Option<&'static str> {
        let passed = if self.call.reported.is_some() || self.would_deny() {
            "report"
        } else {
            "allow"
        };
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
            ) if self.call.forwarded => Some(passed),
            Some(_) => Some("deny"),
            None if self.status.is_none() => Some("abandoned"),
            None => self.call.identity.as_ref().map(|_| passed),
        }
    }
}

/// Returns the line that marks where `count` lines were lost.
pub(super) fn gap(count: u64) -> Vec<u8> {
    #[derive(Serialize)]
    struct Gap {
        time: Time,
        lost: u64,
    }
    encode(&Gap {
        time: Time(SystemTime::now()),
        lost: count,
    })
}

/// Returns a line with the time, `event` and the members of `details`.
pub(super) fn event(event: &str, details: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Event<'a, T> {
        time: Time,
        event: &'a str,
        #[serde(flatten)]
        details: T,
    }
    encode(&Event {
        time: Time(SystemTime::now()),
        event,
        details,
    })
}

fn encode(line: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(512);
    // Text and numbers always serialize, and a vector takes any write.
    let _ = serde_json::to_writer(&mut bytes, line);
    bytes.push(b'\n');
    bytes
}

/// Shortens `text` to at most [`LONGEST_TEXT`] bytes.
pub(super) fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_TEXT)]
}

struct Time(SystemTime);

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let time = jiff::Timestamp::try_from(self.0).unwrap_or_default();
        serializer.collect_str(&format_args!("{time:.3}"))
    }
}
