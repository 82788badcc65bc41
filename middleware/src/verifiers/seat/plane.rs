//! The name of one deployment's data.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::base::error::ConfigError;

const LONGEST: usize = 255;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Clone, Debug)]
pub(super) struct Plane {
    pub name: String,
    /// The name as tokens spell it. A bearer token may hold `~` but not `%`.
    pub label: String,
}

impl Plane {
    /// Checks `name` by Memory Core's rules, so that Memory Core can read every registry that
    /// Seatgate writes.
    pub fn new(name: &str) -> Result<Self, ConfigError> {
        let flaw = if name.is_empty() || name.len() > LONGEST {
            "must have 1 to 255 bytes"
        } else if name != name.trim() || name.contains(char::is_control) {
            "cannot hold control characters, or begin or end with a space"
        } else if name.contains(['/', '\\']) || name.contains(".neo-ai-data") {
            "cannot be a path"
        } else if name == "unknown" {
            "cannot be \"unknown\""
        } else {
            let label = utf8_percent_encode(name, ESCAPED)
                .to_string()
                .replace('%', "~");
            return Ok(Self {
                name: name.to_owned(),
                label,
            });
        };
        Err(ConfigError::new(
            "plane",
            format!("a plane's name {flaw}: write one such as \"local\""),
        ))
    }

    /// Returns the issuer of this plane's seats. Sessions and graph nodes are tied to it, so its
    /// form must not change.
    pub fn issuer(&self) -> String {
        format!("urn:seatgate:plane:{}", self.label)
    }
}
