//! Finds how a server differs from its lock, down to the member, and prints that for a reviewer.

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use seatgate::ToolLock;
use seatgate::pages::visible;
use serde::Serialize;
use serde_json::Value;

/// One tool that differs, or the instructions.
#[derive(Serialize)]
pub struct Difference {
    /// `new`, `changed`, `missing` or `instructions`.
    change: &'static str,
    tool: Option<String>,
    members: Vec<Member>,
}

/// One value that differs. A side is `None` if it lacks the member.
#[derive(Serialize)]
struct Member {
    /// The keys that lead to the value, joined by dots.
    path: String,
    locked: Option<Value>,
    offered: Option<Value>,
}

/// Returns all differences, with the tools in the order of their names. Without a `locked`, every
/// tool is new.
pub fn between(locked: Option<&ToolLock>, offered: &ToolLock) -> Vec<Difference> {
    let mut differences = Vec::new();
    let locked_instructions = locked.and_then(ToolLock::instructions);
    if locked_instructions != offered.instructions() {
        differences.push(Difference {
            change: "instructions",
            tool: None,
            members: vec![Member {
                path: "instructions".to_owned(),
                locked: locked_instructions.map(Value::from),
                offered: offered.instructions().map(Value::from),
            }],
        });
    }
    let tools = locked.into_iter().flat_map(ToolLock::tools);
    let names: BTreeSet<&str> = tools.chain(offered.tools()).map(name_of).collect();
    for name in names {
        let old = locked.and_then(|locked| locked.tool(name));
        let new = offered.tool(name);
        let mut members = Vec::new();
        let change = match (old, new) {
            (_, None) => "missing",
            (_, Some(new)) if locked.is_some_and(|locked| locked.admits(new)) => continue,
            (None, Some(new)) => {
                let unnamed = serde_json::json!({"name": name});
                compare("", Some(&unnamed), Some(new), &mut members);
                "new"
            }
            (Some(_), Some(_)) => {
                compare("", old, new, &mut members);
                "changed"
            }
        };
        differences.push(Difference {
            change,
            tool: Some(name.to_owned()),
            members,
        });
    }
    differences
}

/// Returns the name of a tool of a lock.
pub fn name_of(tool: &Value) -> &str {
    tool["name"].as_str().unwrap_or_default()
}

/// Adds to `members` each value at or below `path` that differs.
fn compare(path: &str, locked: Option<&Value>, offered: Option<&Value>, members: &mut Vec<Member>) {
    if locked == offered {
        return;
    }
    if let (Some(Value::Object(locked)), Some(Value::Object(offered))) = (locked, offered) {
        let keys: BTreeSet<&String> = locked.keys().chain(offered.keys()).collect();
        for key in keys {
            let inner = if path.is_empty() {
                key.clone()
            } else {
                format!("{path}.{key}")
            };
            compare(&inner, locked.get(key), offered.get(key), members);
        }
        return;
    }
    members.push(Member {
        path: path.to_owned(),
        locked: locked.cloned(),
        offered: offered.cloned(),
    });
}

impl Difference {
    /// Returns one line that says what differs, such as `new: write_file`.
    pub fn heading(&self) -> String {
        match &self.tool {
            Some(tool) => format!("{}: {}", self.change, one_line(tool)),
            None => "changed: the server's instructions".to_owned(),
        }
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.heading())?;
        for member in &self.members {
            write!(f, "\n  {}", one_line(&member.path))?;
            let locked = lines(member.locked.as_ref());
            let offered = lines(member.offered.as_ref());
            let mut removed = not_among(&locked, &offered);
            let mut added = not_among(&offered, &locked);
            // The same lines in another order are shown whole.
            if removed.is_empty() && added.is_empty() {
                removed = locked.iter().collect();
                added = offered.iter().collect();
            }
            for line in removed {
                write!(f, "\n    - {line}")?;
            }
            for line in added {
                write!(f, "\n    + {line}")?;
            }
        }
        Ok(())
    }
}

/// Returns a value as lines to show. A text has a line for each of its own, and anything else has
/// one line of JSON.
fn lines(value: Option<&Value>) -> Vec<String> {
    match value {
        None => Vec::new(),
        Some(Value::String(text)) => text.split('\n').map(one_line).collect(),
        Some(other) => vec![one_line(&other.to_string())],
    }
}

fn not_among<'a>(lines: &'a [String], others: &[String]) -> Vec<&'a String> {
    let others: HashSet<&String> = others.iter().collect();
    lines.iter().filter(|line| !others.contains(line)).collect()
}

/// Escapes what a terminal would act on or not show, so that a server cannot forge a line of the
/// output.
fn one_line(text: &str) -> String {
    let shown = visible(text).replace('\n', r"\n").replace('\t', r"\t");
    let kept = shown.trim_end_matches(' ');
    kept.to_owned() + &r"\u0020".repeat(shown.len() - kept.len())
}
