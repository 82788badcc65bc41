//! The anti-spoof guard, which refuses tool arguments that claim to say who the caller is.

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

/// Refuses a `tools/call` whose arguments hold an identity key, whatever its value, with a failed
/// tool result that the model can correct. It needs a credential layer outside it.
///
/// Keys match after unescaping and Unicode case folding, at the top level of the arguments. A dot
/// names a nested key.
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
    /// For each tool that has exceptions, the keys that are still guarded.
    keys_of: HashMap<String, Vec<GuardedKey>>,
    limits: Limits,
}

/// What an [`AntiSpoofLayer`] does when an argument has a guarded key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GuardMode {
    /// Refuses the call.
    #[default]
    Enforce,
    /// Logs the key and forwards the call.
    Report,
    /// Does not check the arguments.
    Off,
}

#[derive(Clone, Debug)]
struct GuardedKey {
    /// The key as it was configured.
    name: String,
    /// The key after case folding.
    folded: String,
    /// The folded key, split at its dots.
    path: Vec<String>,
}

/// Guards `userId`, `agentId`, `agentIdentityNodeId`, `githubLogin`, `from`, `sender`,
/// `authorLogin` and `agent.authorLogin`.
impl Default for AntiSpoofLayer {
    fn default() -> Self {
        Self::guarding(DEFAULT_KEYS.map(GuardedKey::new).into())
    }
}

impl AntiSpoofLayer {
    /// Creates a guard for `keys`, in place of the default ones.
    ///
    /// # Errors
    ///
    /// Fails if the list is empty, or if a key is empty or has an empty part, as `a..b` does.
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

    /// Sets what happens when an argument has a guarded key. The default is to refuse the call.
    pub fn mode(mut self, mode: GuardMode) -> Self {
        self.mode = mode;
        self
    }

    /// Sets whether keys are guarded at every depth of the arguments. This is off by default, since
    /// some tools carry other people's names in nested data.
    pub fn nested(mut self, nested: bool) -> Self {
        self.nested = nested;
        self
    }

    /// Lets calls of the tool named `tool` have the guarded `keys`.
    ///
    /// # Errors
    ///
    /// Fails if `tool` is a glob, or if one of `keys` is not guarded.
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
            let key = key.as_ref();
            let folded = Key::fold(key.trim());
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

    /// Sets the limits for reading the body, if no layer further out has read it, and the scheduler
    /// for scanning long arguments. A gate uses its own limits.
    #[must_use]
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Checks one message, for a transport other than HTTP.
    ///
    /// # Errors
    ///
    /// Returns [`Refusal::IdentitySpoof`] if an argument has a guarded key and the mode is
    /// `Enforce`.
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

    /// Returns whether scanning the arguments of `message` takes long enough to be moved to another
    /// thread.
    fn has_long_scan(&self, message: &Message) -> bool {
        self.mode != GuardMode::Off && message.arguments().is_some_and(|text| text.len() >= LONG)
    }

    /// Refuses a message that has a guarded key. In report mode it logs the key, and returns the
    /// refusal as `Ok(Some(_))`.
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

    /// Returns the first guarded key in the arguments of a tool call.
    fn find(&self, message: &Message) -> Option<&str> {
        if self.mode == GuardMode::Off {
            return None;
        }
        let tool = message.tool()?;
        let keys = self.keys_of.get(tool).unwrap_or(&self.keys);
        self.scan(keys, message.arguments()?, Vec::new())
    }

    /// Returns the first of `keys` in the argument `key`, if its string holds JSON. `key` is
    /// folded, and `written` is the text between the string's quotes.
    ///
    /// The Python SDK decodes an argument that is a string of JSON, so such a string can hold keys
    /// too.
    fn scan_string<'k>(&self, keys: &'k [GuardedKey], key: &str, written: &str) -> Option<&'k str> {
        let starts_a_path = keys
            .iter()
            .any(|guarded| guarded.path.len() > 1 && key.eq_ignore_ascii_case(&guarded.path[0]));
        // The quotes of any key in it would be escaped.
        if !(self.nested || starts_a_path) || !written.contains('\\') {
            return None;
        }
        let text = Key(written).decoded();
        if !text.trim_start().starts_with(['{', '[']) {
            return None;
        }
        self.scan(keys, &text, vec![key.into()])
    }

    /// Returns the first of `keys` in the JSON `value`. `path` holds the keys that lead to `value`.
    fn scan<'k, 'a>(
        &self,
        keys: &'k [GuardedKey],
        value: &'a str,
        mut path: Vec<Cow<'a, str>>,
    ) -> Option<&'k str> {
        // Only the arguments themselves have no path. Strings are not read inside a string.
        let is_arguments = path.is_empty();
        // How many keys of the path lead to each open object.
        let mut open: Vec<usize> = Vec::new();
        for event in json::events(value) {
            match event {
                // Only JSON inside a string can be this deep. It is refused, since it cannot be
                // checked.
                Event::Open if open.len() > DEEPEST => {
                    return keys.last().map(|guarded| guarded.name.as_str());
                }
                Event::Open => open.push(path.len()),
                Event::Close => path.truncate(open.pop()?),
                Event::Key(key, string) => {
                    path.truncate(*open.last()?);
                    let key = key.folded();
                    if is_arguments
                        && open.len() == 1
                        && let Some(hit) = string.and_then(|it| self.scan_string(keys, &key, it))
                    {
                        return Some(hit);
                    }
                    // In JavaScript, the members of `__proto__` can act as members of the object
                    // around it.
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

    /// Returns whether `path` leads to this key. The key `a.b` matches `b` inside `a`, and also a
    /// single key `a.b`. With `nested`, it matches at any depth.
    fn is_at(&self, path: &[Cow<'_, str>], nested: bool) -> bool {
        let ends_with = |names: &[String]| {
            let Some(start) = path.len().checked_sub(names.len()) else {
                return false;
            };
            let mut pairs = path[start..].iter().zip(names);
            (nested || start == 0) && pairs.all(|(key, name)| key.eq_ignore_ascii_case(name))
        };
        ends_with(&self.path)
            || (self.path.len() > 1 && ends_with(std::slice::from_ref(&self.folded)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_string_that_is_an_argument_itself_is_read_as_json() {
        let inner = r#" {"authorLogin": "x"}"#;
        // Whether the arguments are refused, by default and with `nested`.
        for (arguments, expected) in [
            (json!({"a": "\"\\", "Agent": inner}), [true, true]),
            (json!({"text": inner}), [false, true]),
            (json!({"__proto__": inner}), [false, true]),
            (json!({"agent": [inner]}), [false, false]),
            (json!({"a": {"agent": inner}}), [false, false]),
            (
                json!({"agent": json!({"a": inner}).to_string()}),
                [false, false],
            ),
            (json!({"a": "userId", "b": r#"":"#}), [false, false]),
        ] {
            let params = json!({"name": "t", "arguments": arguments});
            let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
            let message = Message::parse(format!("{call:#}"), &Limits::default()).unwrap();
            let refused = [false, true].map(|nested| {
                let guard = AntiSpoofLayer::default().nested(nested);
                guard.check(&message).is_err()
            });
            assert_eq!(refused, expected, "{arguments}");
        }
    }
}
