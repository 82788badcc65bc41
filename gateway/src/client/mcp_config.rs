//! Writes the configuration entries with which an MCP client reaches a gateway.

use std::path::Path;

use serde_json::{Value, json};

use super::endpoint::Endpoint;
use super::short_digest;
use crate::error::UsageError;

/// An MCP client whose configuration format is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum McpClientKind {
    ClaudeCode,
    ClaudeDesktop,
    Vscode,
    Cursor,
    Codex,
    Gemini,
}

/// One server in a client's configuration.
pub struct Entry {
    name: String,
    way: Way,
}

/// How the client reaches the gateway.
enum Way {
    /// The client calls this URL, and signs in by itself.
    Url(String),
    /// The client runs this program with these arguments, as a stdio server.
    Command(String, Vec<String>),
}

impl Entry {
    /// Creates the entry that runs `seatgate connect` with a seat's token file. If the seat has
    /// several entries, `route` is added to the name to tell them apart.
    ///
    /// # Errors
    ///
    /// Fails if the path of this program or of the token file cannot be found, or is not UTF-8.
    pub fn of_seat(
        seat: &str,
        route: Option<&str>,
        url: &str,
        token_file: &Path,
    ) -> anyhow::Result<Self> {
        // Clients start their servers in a folder, and with a PATH, of their own choosing.
        let program = std::env::current_exe()?;
        let token_file = std::path::absolute(token_file)?;
        let mut args = vec!["connect", url, "--token-file", text_of(&token_file)?];
        if Endpoint::parse_allowing(url, true).is_ok_and(|url| url.is_exposed()) {
            args.push("--allow-http");
        }
        let way = Way::Command(
            text_of(&program)?.to_owned(),
            args.into_iter().map(str::to_owned).collect(),
        );
        Ok(Self {
            name: server_name(seat) + &route.map(route_suffix).unwrap_or_default(),
            way,
        })
    }

    /// Creates the entry for a person on another machine. With `connects` it runs `seatgate
    /// connect`, which must be on their `PATH`, and otherwise it names the URL.
    pub fn of_person(route: &str, url: &str, connects: bool) -> Self {
        let way = if connects {
            let args = vec!["connect".to_owned(), url.to_owned()];
            Way::Command("seatgate".to_owned(), args)
        } else {
            Way::Url(url.to_owned())
        };
        Self {
            name: format!("seatgate{}", route_suffix(route)),
            way,
        }
    }

    /// Returns the entry in `client`'s format. It fails if the client would expand part of it as a
    /// variable.
    fn to_json(&self, client: McpClientKind) -> Result<Value, UsageError> {
        let (kind, mut server, texts) = match &self.way {
            Way::Url(url) if client == McpClientKind::Gemini => {
                ("http", json!({"httpUrl": url}), vec![url])
            }
            Way::Url(url) => ("http", json!({"url": url}), vec![url]),
            Way::Command(program, args) => (
                "stdio",
                json!({"command": program, "args": args}),
                args.iter().chain([program]).collect(),
            ),
        };
        if let Some(mark) = client.variable_mark()
            && let Some(text) = texts.iter().find(|text| text.contains(mark))
        {
            let message = format!(
                "this client would read the `{mark}` in {text:?} as a variable: rename that"
            );
            return Err(UsageError::new(message));
        }
        if matches!(
            (client, kind),
            (McpClientKind::ClaudeCode | McpClientKind::Vscode, _)
                | (McpClientKind::Cursor, "stdio")
        ) {
            server["type"] = kind.into();
        }
        Ok(server)
    }
}

impl McpClientKind {
    /// Returns the client's name for people.
    pub fn name(self) -> &'static str {
        match self {
            Self::ClaudeCode => "Claude Code",
            Self::ClaudeDesktop => "Claude Desktop",
            Self::Vscode => "VS Code",
            Self::Cursor => "Cursor",
            Self::Codex => "Codex",
            Self::Gemini => "Gemini CLI",
        }
    }

    /// Returns whether the client's file can name a URL. Claude Desktop's takes only commands.
    pub fn takes_urls(self) -> bool {
        self != Self::ClaudeDesktop
    }

    /// Returns the name of the file that holds this client's servers, as it is shown to a person.
    pub fn file(self) -> &'static str {
        match self {
            Self::ClaudeCode => ".mcp.json in the project",
            Self::ClaudeDesktop => "claude_desktop_config.json (Settings, Developer, Edit Config)",
            Self::Vscode => ".vscode/mcp.json",
            Self::Cursor => ".cursor/mcp.json or ~/.cursor/mcp.json",
            Self::Codex => ".codex/config.toml or ~/.codex/config.toml",
            Self::Gemini => ".gemini/settings.json or ~/.gemini/settings.json",
        }
    }

    /// Returns the text that starts a variable in this client's configuration. No client documents
    /// a way to escape it.
    fn variable_mark(self) -> Option<&'static str> {
        match self {
            Self::ClaudeCode | Self::Vscode | Self::Cursor => Some("${"),
            Self::Gemini => Some("$"),
            Self::ClaudeDesktop | Self::Codex => None,
        }
    }
}

/// Returns the text to merge into `client`'s configuration, without a final newline.
///
/// # Errors
///
/// Fails if the client would expand part of an entry as a variable.
pub fn render(client: McpClientKind, entries: &[Entry]) -> anyhow::Result<String> {
    let mut servers = serde_json::Map::new();
    for entry in entries {
        servers.insert(entry.name.clone(), entry.to_json(client)?);
    }
    Ok(match client {
        McpClientKind::Codex => toml::to_string(&json!({"mcp_servers": servers}))?
            .trim_end()
            .to_owned(),
        McpClientKind::Vscode => format!("{:#}", json!({"servers": servers})),
        _ => format!("{:#}", json!({"mcpServers": servers})),
    })
}

/// Turns a route's path into the end of an entry's name, such as `-docs-mcp` for `/docs/mcp`. A
/// digest is added if another path could give the same text.
fn route_suffix(path: &str) -> String {
    let path = path.trim_end_matches('/');
    let plain = path.replace(|char: char| !char.is_ascii_alphanumeric(), "-");
    if plain.replace('-', "/") == path {
        plain
    } else {
        format!("{plain}-{}", short_digest(path, 2))
    }
}

/// Returns the name of a seat's entry.
///
/// Clients build tool names from it, and only letters, digits and `-` work in all of them. If other
/// characters had to be replaced, a digest keeps the name unique.
fn server_name(seat: &str) -> String {
    let seat = seat.strip_prefix('@').unwrap_or(seat);
    let plain = seat.replace(|char: char| !char.is_ascii_alphanumeric(), "-");
    if plain == seat {
        return format!("seatgate-{seat}");
    }
    format!("seatgate-{plain}-{}", short_digest(seat, 3))
}

fn text_of(path: &Path) -> Result<&str, UsageError> {
    path.to_str().ok_or_else(|| {
        UsageError::new(format!(
            "{} is not UTF-8, so no client can name it: rename it",
            path.display()
        ))
    })
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    fn render(
        client: McpClientKind,
        seat: &str,
        program: &str,
        args: &[&str],
    ) -> anyhow::Result<String> {
        let way = Way::Command(
            program.to_owned(),
            args.iter().map(ToString::to_string).collect(),
        );
        super::render(
            client,
            &[Entry {
                name: server_name(seat),
                way,
            }],
        )
    }

    #[test]
    fn quotes_backslashes_and_line_breaks_stay_text_for_every_client() {
        let path = "/a \"b\"\\c'''\n[d]\u{7f}/zoë.token";
        for &client in McpClientKind::value_variants() {
            let text = render(client, "a\"]\n.b", path, &["connect", path]).unwrap();
            let config: Value = match client {
                McpClientKind::Codex => toml::from_str(&text).unwrap(),
                _ => serde_json::from_str(&text).unwrap(),
            };
            let servers = config.as_object().unwrap().values().next().unwrap();
            let server = &servers[server_name("a\"]\n.b")];
            assert_eq!(
                (&server["command"], &server["args"]),
                (&json!(path), &json!(["connect", path]))
            );
        }
    }

    #[test]
    fn a_path_that_the_client_would_expand_is_refused() {
        assert!(render(McpClientKind::Gemini, "a", "seatgate", &["/$HOME/a"]).is_err());
        assert!(render(McpClientKind::Vscode, "a", "/${command:x}/seatgate", &[]).is_err());
        assert!(render(McpClientKind::Vscode, "a", "seatgate", &["/$HOME/a"]).is_ok());
    }

    #[test]
    fn server_names_suit_every_client_and_stay_distinct() {
        assert_eq!(server_name("@a-b"), "seatgate-a-b");
        assert_ne!(server_name("a.b"), server_name("a_b"));
        assert!(
            server_name("a_b.ë")
                .chars()
                .all(|char| char.is_ascii_alphanumeric() || char == '-')
        );
    }
}
