//! What a command asks an upstream with, and what it learns of the upstream's tools.

use seatgate::upstream_token::UpstreamToken;
use serde_json::{Value, json};

/// How a command presents itself to an upstream.
pub struct Visit {
    /// The client's capabilities.
    pub capabilities: Value,
    /// The credential with which the upstream acts as someone.
    pub token: Option<UpstreamToken>,
}

/// What an upstream gives a model to read.
#[derive(Default)]
pub struct Offer {
    pub tools: Vec<Value>,
    pub instructions: Option<String>,
    /// Whether every page of the list was read.
    pub is_whole: bool,
}

impl Visit {
    /// Returns the visit of a client that has no capabilities.
    pub fn plain() -> Self {
        Self {
            capabilities: json!({}),
            token: None,
        }
    }

    /// Returns the visit of a client that can answer every kind of question, since a server may offer some tools
    /// only to such a client. `has_roots` tells whether the route lets a client offer its roots.
    pub fn capable(has_roots: bool) -> Self {
        let mut capabilities = json!({
            "sampling": {},
            "elicitation": {"form": {}, "url": {}},
            "tasks": {"requests": {"sampling": {"createMessage": {}}, "elicitation": {"create": {}}}},
        });
        if has_roots {
            capabilities["roots"] = json!({});
        }
        Self {
            capabilities,
            token: None,
        }
    }
}
