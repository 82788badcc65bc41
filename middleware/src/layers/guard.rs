//! The anti-spoof guard: no tool argument may say who the caller is.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::base::error::ConfigError;
use crate::base::scheduler::LONG;
use crate::mcp::json::{self, Event, Key};
use crate::mcp::limits::{DEEPEST, Limits};
use crate::mcp::message::{Message, PROTO};
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, CheckResult, Next, Stage, StageResult, stage_layer};

const DEFAULT_KEYS: [&str; 8] = [
    "userId",
    "agentId",
    "agentIdentityNodeId",
    "githubLogin",
    "from",
    "sender",
    "authorLogin",
    "agent.authorLogin",
];

/// Refuses a `tools/call` whose arguments hold an identity key, whatever its value, with a failed tool
/// result that the model can correct. It needs a credential layer outside it.
///
/// Keys match after unescaping and Unicode case folding, at the top level of the arguments. A dot names a
/// nested key.
///
/// ```
/// use seatgate::{AntiSpoofLayer, Limits, Message};
///
/// let guard = AntiSpoofLayer::default().allow("send_mail", ["from"])?;
/// let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"post","arguments":{"From":"x"}}}"#;
/// assert!(guard.check(&Message::parse(call, &Limits::default())?).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct AntiSpoofLayer {
    mode: GuardMode,
    nested: bool,
    keys: Vec<GuardedKey>,
    /// For tools with exceptions, the keys that are left.
    keys_of: HashMap<String, Vec<GuardedKey>>,
    limits: Limits,
}

/// What the guard does about a hit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GuardMode {
    /// Refuses the call.
    #[default]
    Enforce,
    /// Logs the hit and forwards the call.
    Report,
    /// Does not look.
    Off,
}

#[derive(Clone, Debug)]
struct GuardedKey {
    name: String,
    folded: String,
    path: Vec<String>,
}

/// Guards `userId`, `agentId`, `agentIdentityNodeId`, `githubLogin`, `from`, `sender`, `authorLogin` and
/// `agent.authorLogin`.
impl Default for AntiSpoofLayer {
    fn default() -> Self {
        Self::guarding(DEFAULT_KEYS.map(GuardedKey::new).into())
    }
}

impl AntiSpoofLayer {
    /// Guards `keys` in place of the default ones.
    pub fn new(keys: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        let keys: Vec<GuardedKey> = keys
            .into_iter()
            .map(|key| GuardedKey::new(key.as_ref().trim()))
            .collect();
        if keys.is_empty() {
            return Err(ConfigError::new(
                "keys",
                "the guard has no keys: list some, or set its mode to off",
            ));
        }
        if let Some(key) = keys
            .iter()
            .find(|key| key.path.iter().any(String::is_empty))
        {
            let message = format!(
                "{:?} is not a key: write a name, or names joined by single dots",
                key.name
            );
            return Err(ConfigError::new("keys", message));
        }
        Ok(Self::guarding(keys))
    }

    /// Sets what happens on a hit.
    pub fn mode(mut self, mode: GuardMode) -> Self {
        self.mode = mode;
        self
    }

    /// Looks at every depth. Some tools carry other people's names in nested data, so this is off by default.
    pub fn nested(mut self, nested: bool) -> Self {
        self.nested = nested;
        self
    }

    /// Lets the one tool `tool` take `keys`.
    pub fn allow(
        mut self,
        tool: &str,
        keys: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        if tool.contains(['*', '?']) {
            return Err(ConfigError::new(
                "allow",
                format!("{tool:?} is a pattern: name each tool exactly"),
            ));
        }
        let left = self
            .keys_of
            .entry(tool.to_owned())
            .or_insert_with(|| self.keys.clone());
        for key in keys {
            let (key, folded) = (key.as_ref(), Key::fold(key.as_ref().trim()));
            if self.keys.iter().all(|guarded| guarded.folded != folded) {
                let names: Vec<&str> = self
                    .keys
                    .iter()
                    .map(|guarded| guarded.name.as_str())
                    .collect();
                let message = format!(
                    "{key:?} is allowed for {tool:?} but is not guarded: choose among {names:?}"
                );
                return Err(ConfigError::new("allow", message));
            }
            left.retain(|guarded| guarded.folded != folded);
        }
        Ok(self)
    }

    /// Sets the limits for reading the body, if no layer further out has read it, and the scheduler for scanning long
    /// arguments. A gate uses its own limits.
    #[must_use]
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Judges one message, for transports other than HTTP.
    pub fn check(&self, message: &Message) -> Result<(), Refusal> {
        self.judge(message).map(drop)
    }

    fn guarding(keys: Vec<GuardedKey>) -> Self {
        Self {
            mode: GuardMode::Enforce,
            nested: false,
            keys,
            keys_of: HashMap::new(),
            limits: Limits::default(),
        }
    }

    /// Returns whether scanning the arguments of `message` takes long enough to be moved to another thread.
    fn has_long_scan(&self, message: &Message) -> bool {
        self.mode != GuardMode::Off && message.arguments().is_some_and(|text| text.len() >= LONG)
    }

    /// `Ok` holds what report mode let through.
    fn judge(&self, message: &Message) -> Result<Option<Refusal>, Refusal> {
        let Some(key) = self.find(message) else {
            return Ok(None);
        };
        let refusal = Refusal::IdentitySpoof(key.to_owned());
        if self.mode == GuardMode::Enforce {
            return Err(refusal);
        }
        let tool: String = message
            .tool()
            .unwrap_or_default()
            .chars()
            .take(128)
            .collect();
        tracing::warn!(
            ?tool,
            key,
            "an argument claims an identity, and the guard only reports"
        );
        Ok(Some(refusal))
    }

    fn find(&self, message: &Message) -> Option<&str> {
        let tool = message.tool().filter(|_| self.mode != GuardMode::Off)?;
        let keys = self.keys_of.get(tool).unwrap_or(&self.keys);
        let arguments = message.arguments()?;
        if let Some(hit) = self.scan(keys, arguments, Vec::new()) {
            return Some(hit);
        }
        // The Python SDK decodes an argument that is a string of JSON, so such a string can hold keys too.
        // Its quotes would be escaped, so arguments without a backslash need no second look.
        memchr::memchr(b'\\', arguments.as_bytes())?;
        json::members(arguments).find_map(|(key, value)| {
            let text = Key(value.strip_prefix('"')?.strip_suffix('"')?);
            let key = key.folded();
            let leads_on = |guarded: &GuardedKey| {
                guarded.path.len() > 1 && key.eq_ignore_ascii_case(&guarded.path[0])
            };
            let text = (self.nested || keys.iter().any(leads_on)).then(|| text.decoded())?;
            text.trim_start()
                .starts_with(['{', '['])
                .then(|| self.scan(keys, &text, vec![key]))?
        })
    }

    /// The first of `keys` in `value`, which stands at `path`.
    fn scan<'k, 'a>(
        &self,
        keys: &'k [GuardedKey],
        value: &'a str,
        mut path: Vec<Cow<'a, str>>,
    ) -> Option<&'k str> {
        // How many keys of the path lead to each open object.
        let mut open: Vec<usize> = Vec::new();
        for event in json::events(value) {
            match event {
                // Only a string can be this deep. What cannot be followed is not let through.
                Event::Open if open.len() > DEEPEST => {
                    return keys.last().map(|guarded| guarded.name.as_str());
                }
                Event::Open => open.push(path.len()),
                Event::Close => path.truncate(open.pop()?),
                Event::Key(key) => {
                    path.truncate(*open.last()?);
                    let key = key.folded();
                    // In JavaScript its members can become those of the object around it.
                    if !key.eq_ignore_ascii_case(PROTO) {
                        path.push(key);
                        if let Some(hit) = keys
                            .iter()
                            .find(|guarded| guarded.is_at(&path, self.nested))
                        {
                            return Some(&hit.name);
                        }
                    }
                }
            }
        }
        None
    }
}

stage_layer!(AntiSpoofLayer, AntiSpoof);

impl Stage for AntiSpoofLayer {
    const NAME: &'static str = "guard";

    fn at_once(&self, call: &mut Call) -> Option<CheckResult> {
        let message = call.message.as_ref()?;
        if call.identity.is_none() || self.has_long_scan(message) {
            return None;
        }
        match self.judge(message) {
            Ok(reported) => call.reported = reported,
            Err(refusal) => return Some(Err(refusal)),
        }
        Some(Ok(None))
    }

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        call.inspect(&self.limits).await?;
        if let Some(message) = call.message.clone() {
            call.reported = if self.has_long_scan(&message) {
                let caller = call.identity()?.holder();
                let guard = self.clone();
                let judge = move || guard.judge(&message);
                self.limits
                    .shared_scheduler()
                    .offload(caller, judge)
                    .await?
            } else {
                self.judge(&message)?
            };
        }
        next.run(call).await
    }
}

impl GuardedKey {
    fn new(name: &str) -> Self {
        let folded = Key::fold(name);
        Self {
            name: name.to_owned(),
            path: folded.split('.').map(str::to_owned).collect(),
            folded,
        }
    }

    /// A dotted name matches nested keys, and also one key that holds the dots.
    fn is_at(&self, path: &[Cow<'_, str>], nested: bool) -> bool {
        let ends_with = |names: &[String]| {
            path.len().checked_sub(names.len()).is_some_and(|start| {
                (nested || start == 0)
                    && path[start..]
                        .iter()
                        .zip(names)
                        .all(|(key, name)| key.eq_ignore_ascii_case(name))
            })
        };
        ends_with(&self.path)
            || (self.path.len() > 1 && ends_with(std::slice::from_ref(&self.folded)))
    }
}
