//! Reads the servers in a client's file, which may have comments and trailing commas.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use jsonc_parser::{ParseOptions, parse_to_serde_value};
use serde_json::Value;

use crate::error::UsageError;
use crate::secrets::{read_file, text_of};

/// Where clients keep their servers: most of them, VS Code's `mcp.json`, and two forms in its `settings.json`.
const PLACES: [&str; 4] = ["/mcpServers", "/servers", "/mcp/servers", "/mcp.servers"];

/// The servers of one file.
pub(super) struct ClientFile {
    pub servers: Vec<Server>,
    /// VS Code's `inputs`: the values that it asks each person for.
    inputs: Value,
    /// The folder of the project that the file belongs to.
    pub project: PathBuf,
}

/// One entry of the file. It has no `Debug`, because any part may be a secret.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Server {
    pub name: String,
    pub command: Option<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub url: Option<String>,
    pub transport: Option<String>,
    pub headers: BTreeMap<String, String>,
    pub is_disabled: bool,
    /// The keys that mean nothing to the gateway.
    pub other_keys: Vec<String>,
    /// The keys whose values have the wrong type.
    pub unreadable: Vec<String>,
}

impl ClientFile {
    /// Reads `path`. An error quotes nothing of the file.
    pub fn read(path: &Path) -> Result<Self, UsageError> {
        let text = read_file(path).and_then(|bytes| text_of(path, bytes));
        let text = text.map_err(UsageError::new)?;
        let name = path.display();
        let root: Value =
            parse_to_serde_value(&text, &ParseOptions::default()).map_err(|error| {
                UsageError::new(format!(
                    "{name}:{}:{}: this is not JSON: {}",
                    error.line_display(),
                    error.column_display(),
                    error.kind()
                ))
            })?;

        let mut tables: Vec<&Value> = PLACES.iter().filter_map(|it| root.pointer(it)).collect();
        // Claude Code's ~/.claude.json has more servers for each project.
        if let Some(projects) = root["projects"].as_object() {
            tables.extend(projects.values().map(|project| &project["mcpServers"]));
        }
        // A plugin's file, and a snippet from a README, have the servers at the top.
        let is_server = |entry: &Value| entry["command"].is_string() || entry["url"].is_string();
        if tables.is_empty()
            && root
                .as_object()
                .is_some_and(|it| it.values().all(is_server))
        {
            tables.push(&root);
        }
        let mut servers = Vec::new();
        for (name, entry) in tables.into_iter().filter_map(Value::as_object).flatten() {
            let server = Server::read(name, entry);
            if !servers.contains(&server) {
                servers.push(server);
            }
        }
        if servers.is_empty() {
            return Err(UsageError::new(format!(
                "{name} has no servers under `mcpServers` or `servers`: give a file such as \
                 claude_desktop_config.json, .mcp.json, .cursor/mcp.json or .vscode/mcp.json"
            )));
        }
        let inputs = root.get("inputs").unwrap_or(&root["mcp"]["inputs"]).clone();
        Ok(Self {
            servers,
            inputs,
            project: project_of(path),
        })
    }

    /// Returns the definition of the input `id`, or null.
    pub fn input(&self, id: &str) -> &Value {
        let mut inputs = self.inputs.as_array().into_iter().flatten();
        inputs
            .find(|input| input["id"] == id)
            .unwrap_or(&Value::Null)
    }
}

impl Server {
    fn read(name: &str, entry: &Value) -> Self {
        let mut server = Self {
            name: name.to_owned(),
            ..Self::default()
        };
        for (key, value) in entry.as_object().into_iter().flatten() {
            if !value.is_null() && server.set(key, value).is_none() {
                server.unreadable.push(format!("`{key}`"));
            }
        }
        server
    }

    /// Takes one member of the entry. Returns `None` if its value has the wrong type.
    fn set(&mut self, key: &str, value: &Value) -> Option<()> {
        match key {
            "command" => self.command = Some(text(value)?),
            "args" => self.args = value.as_array()?.iter().map(text).collect::<Option<_>>()?,
            "env" => self.env = texts_by_name(value)?,
            "cwd" => self.cwd = Some(text(value)?),
            "url" | "serverUrl" | "httpUrl" => self.url = Some(text(value)?),
            "type" | "transport" | "transportType" => self.transport = Some(text(value)?),
            "headers" => self.headers = texts_by_name(value)?,
            "disabled" => self.is_disabled |= value.as_bool()?,
            "enabled" => self.is_disabled |= !value.as_bool()?,
            _ => self.other_keys.push(key.to_owned()),
        }
        Some(())
    }
}

/// Returns a string, number or truth value as text. People write ports and switches without quotes.
fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

fn texts_by_name(value: &Value) -> Option<BTreeMap<String, String>> {
    let mut texts = BTreeMap::new();
    for (name, value) in value.as_object()? {
        if !value.is_null() {
            texts.insert(name.clone(), text(value)?);
        }
    }
    Some(texts)
}

fn project_of(file: &Path) -> PathBuf {
    let mut folder = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
    folder.pop();
    if folder.ends_with(".vscode") || folder.ends_with(".cursor") {
        folder.pop();
    }
    folder
}
