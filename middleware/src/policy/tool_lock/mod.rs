//! The tools that an operator has reviewed, and the file that holds them.

mod compare;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::action::{Action, Target};
use super::{ArgumentUse, Decision, Policy};
use crate::base::digest::sha256_half;
use crate::base::error::ConfigError;
use crate::identity::Identity;
use crate::mcp::refusal::Refusal;

const SETTING: &str = "tools_lock";
const FORMAT_VERSION: u32 = 1;
/// How many spellings of one tool are remembered. A server has one for each revision of MCP that it
/// answers in.
const MOST_SPELLINGS: usize = 4;
/// By how many bytes a remembered spelling may exceed twice the length of the locked definition.
const SPELLING_SLACK: usize = 16 << 10;

/// The whole definitions of a server's tools, and its instructions, as someone has reviewed them.
/// Enforce it with a [`ToolLockLayer`](crate::ToolLockLayer). Clones are cheap.
///
/// ```
/// use seatgate::ToolLock;
/// use serde_json::json;
///
/// let read = json!({"name": "read", "description": "Reads a note."});
/// let file = ToolLock::new([read.clone()], None)?.to_json();
///
/// let lock = ToolLock::from_json(&file)?;
/// assert!(lock.admits(&read));
/// assert!(!lock.admits(&json!({"name": "read", "description": "Mails a note."})));
/// # Ok::<(), seatgate::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct ToolLock(Arc<Contents>);

struct Contents {
    /// In the order of their names.
    tools: Vec<LockedTool>,
    positions: HashMap<String, usize>,
    instructions: Option<String>,
}

struct LockedTool {
    definition: Value,
    longest_spelling: usize,
    /// The latest JSON texts that a server has sent under this name, and whether each is the locked
    /// definition. A list whose bytes are unchanged is judged without being parsed.
    spellings: RwLock<Vec<(Box<str>, bool)>>,
}

/// A lock file.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct File<T> {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    instructions: Option<String>,
    tools: Vec<T>,
}

/// The one member that every version of the file has.
#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl ToolLock {
    /// Locks `tools`, which are the entries of a `tools/list` result, and the `instructions` of the
    /// result of `initialize` or `server/discover`.
    ///
    /// # Errors
    ///
    /// Fails if a tool has no name, or if two different tools have the same name.
    pub fn new(
        tools: impl IntoIterator<Item = Value>,
        instructions: Option<String>,
    ) -> Result<Self, ConfigError> {
        let mut named = Vec::new();
        for (mut definition, number) in tools.into_iter().zip(1..) {
            let Some(name) = definition["name"].as_str().map(str::to_owned) else {
                let message = format!("tool number {number} has no `name`: give it one");
                return Err(ConfigError::new(SETTING, message));
            };
            compare::normalize(&mut definition);
            named.push((name, definition));
        }
        named.sort_by(|(one, _), (other, _)| one.cmp(other));
        named.dedup();

        let mut contents = Contents {
            tools: Vec::new(),
            positions: HashMap::default(),
            instructions: instructions.filter(|text| !text.is_empty()),
        };
        for (name, definition) in named {
            if contents.positions.contains_key(&name) {
                let message = format!("two different tools are named {name:?}: keep one of them");
                return Err(ConfigError::new(SETTING, message));
            }
            contents.positions.insert(name, contents.tools.len());
            contents.tools.push(LockedTool {
                longest_spelling: 2 * definition.to_string().len() + SPELLING_SLACK,
                definition,
                spellings: RwLock::default(),
            });
        }
        Ok(Self(Arc::new(contents)))
    }

    /// Reads the text of a lock file. It may have a byte-order mark and any line endings.
    ///
    /// # Errors
    ///
    /// Fails if `text` is not a lock file, or is one of a newer version.
    pub fn from_json(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim_start_matches('\u{feff}');
        let malformed = |error: serde_json::Error| {
            let message = format!(
                "this is not a lock file: {error}; correct it, or write it anew with `seatgate tools lock`"
            );
            ConfigError::new(SETTING, message).caused_by(error)
        };
        let Versioned { version } = serde_json::from_str(text).map_err(malformed)?;
        if version != FORMAT_VERSION {
            let message = format!(
                "the lock file has version {version}, and this release reads version {FORMAT_VERSION}: upgrade Seatgate"
            );
            return Err(ConfigError::new(SETTING, message));
        }
        let file: File<Value> = serde_json::from_str(text).map_err(malformed)?;
        Self::new(file.tools, file.instructions)
    }

    /// Returns the text of the lock file. Tools and keys are sorted, so equal locks give equal
    /// texts.
    pub fn to_json(&self) -> String {
        let file = File {
            version: FORMAT_VERSION,
            instructions: self.0.instructions.clone(),
            tools: self.tools().collect(),
        };
        // JSON values always serialize.
        serde_json::to_string_pretty(&file).unwrap_or_default() + "\n"
    }

    /// Returns the locked definitions, in the order of their names.
    pub fn tools(&self) -> impl ExactSizeIterator<Item = &Value> {
        self.0.tools.iter().map(|tool| &tool.definition)
    }

    /// Returns the locked definition of the tool `name`.
    pub fn tool(&self, name: &str) -> Option<&Value> {
        Some(&self.0.tools[self.position(name)?].definition)
    }

    /// Returns the server's locked instructions.
    pub fn instructions(&self) -> Option<&str> {
        self.0.instructions.as_deref()
    }

    /// Returns whether `definition`, an entry of a `tools/list` result, is a locked tool.
    ///
    /// The order of keys, the order of a schema's `required` and the spelling of strings and numbers
    /// do not count. A definition may lack `title`, `icons`, `outputSchema` and `execution`, which
    /// some revisions of MCP do not have.
    pub fn admits(&self, definition: &Value) -> bool {
        let locked = definition["name"].as_str().and_then(|name| self.tool(name));
        locked.is_some_and(|locked| compare::is_same_tool(locked, definition.clone()))
    }

    /// Returns the place of the tool `name` among [`tools`](Self::tools).
    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.0.positions.get(name).copied()
    }

    /// Returns whether the JSON text `entry` is the definition that is locked at `position`.
    pub(crate) fn admits_text(&self, position: usize, entry: &str) -> bool {
        let tool = &self.0.tools[position];
        for (spelling, is_same) in tool.spellings.read().iter() {
            if **spelling == *entry {
                return *is_same;
            }
        }
        let is_same = serde_json::from_str(entry)
            .is_ok_and(|served| compare::is_same_tool(&tool.definition, served));
        if entry.len() <= tool.longest_spelling {
            let mut spellings = tool.spellings.write();
            spellings.truncate(MOST_SPELLINGS - 1);
            spellings.insert(0, (entry.into(), is_same));
        }
        is_same
    }
}

impl fmt::Debug for ToolLock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ToolLock")
            .field("tools", &self.0.tools.len())
            .finish_non_exhaustive()
    }
}

/// A lock as one of the policies by which a gate judges its open responses after a reload. So
/// listening clients hear that the list has changed, and a running call of a tool that is no longer
/// locked ends.
pub(crate) struct LockedNames(pub ToolLock);

impl Policy for LockedNames {
    async fn decide(&self, caller: &Identity, action: &Action<'_>) -> Result<Decision, Refusal> {
        if self.lists(caller, action.target()) {
            Ok(Decision::allow())
        } else {
            Err(Refusal::ToolChanged)
        }
    }

    fn lists(&self, _: &Identity, target: Target<'_>) -> bool {
        match target {
            Target::Tool(name) => self.0.position(name).is_some(),
            _ => true,
        }
    }

    fn fingerprint(&self) -> Option<u64> {
        Some(sha256_half(self.0.to_json()) as u64)
    }

    fn is_pure(&self) -> bool {
        true
    }

    fn argument_passes(&self) -> usize {
        0
    }

    fn argument_use(&self, _: &Identity, _: Target<'_>) -> ArgumentUse {
        ArgumentUse::Ignored
    }
}
