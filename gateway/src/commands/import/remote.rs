//! Turns a server that the client reaches by URL into a route with `upstream`.

use http::HeaderName;
use toml_edit::{ArrayOfTables, Item, Table, value};
use url::Url;

use super::draft::{Draft, HIDDEN, Origin, is_usable_name};
use super::file::Server;
use super::harmless::is_plain_url;
use super::local;
use super::variables::{expand, fill, has_variable};
use crate::config::sensitive::{holds_secret, is_plain, is_secret_name};
use crate::upstream::http::is_settable;

/// Returns the remote server that `server` reaches through `mcp-remote`, as Claude Desktop has to.
pub(super) fn behind_bridge(server: &Server) -> Option<Server> {
    let words = local::words(server);
    let is_bridge = |word: &String| word.split('@').next() == Some("mcp-remote");
    let mut arguments = words[words.iter().position(is_bridge)? + 1..].iter();
    let filled = |text: &str| fill(text, |name| server.env.get(name).cloned());
    let mut remote = Server::default();
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--header" => {
                let (name, text) = arguments.next()?.split_once(':')?;
                remote
                    .headers
                    .insert(name.trim().to_owned(), filled(text.trim()));
            }
            "--transport" => remote.transport = Some(arguments.next()?.clone()),
            "--allow-http" | "--debug" => {}
            url if url.starts_with("http") && remote.url.is_none() => {
                remote.url = Some(filled(url))
            }
            // Any other option may matter, so the server stays a command.
            _ => return None,
        }
    }
    remote.url.is_some().then_some(remote)
}

pub(super) fn convert(server: &Server, draft: &mut Draft<'_>) {
    let written = server.url.as_deref().unwrap_or_default().trim();
    let text = expand(written, draft.file);
    let url = Url::parse(&text).ok();
    let url = url.filter(|url| ["http", "https"].contains(&url.scheme()));
    let mut shown = text.clone();
    if holds_secret(written) || holds_secret(&text) {
        draft.leave_out(
            "its URL seems to hold a secret: give that in `headers` and import again, or copy the URL yourself",
        );
        shown = HIDDEN.to_owned();
    } else if has_variable(&text) {
        draft.leave_out("its URL has a variable: write its value");
        shown = HIDDEN.to_owned();
    } else if url.is_none() {
        draft.leave_out("its URL is not one of HTTP or HTTPS");
        shown = HIDDEN.to_owned();
    } else if !url.as_ref().is_some_and(is_plain_url) && draft.hides_doubtful("its URL") {
        shown = HIDDEN.to_owned();
    }
    draft.route["upstream"] = value(shown);
    let is_sse = match &server.transport {
        Some(transport) => transport.starts_with("sse"),
        None => url
            .as_ref()
            .is_some_and(|url| url.path().trim_end_matches('/').ends_with("/sse")),
    };
    if is_sse {
        draft.route["transport"] = value("sse");
    }
    if !server.env.is_empty() {
        draft.note("`env` is not carried over, since the server is no process");
    }

    let mut has_credential = false;
    let mut headers = ArrayOfTables::new();
    for (name, text) in &server.headers {
        has_credential |= header(name, &expand(text, draft.file), &mut headers, draft);
    }
    if !headers.is_empty() {
        draft.route["upstream_header"] = Item::ArrayOfTables(headers);
    }
    if !has_credential {
        draft.is_open_on_https = url.is_some_and(|url| url.port_or_known_default() == Some(443));
        draft.note(r#"it gets no credential: if people sign in to it, add upstream_token = { kind = "oauth" }"#);
    }
}

/// Carries one header over, and returns whether it is a credential.
fn header(name: &str, text: &str, headers: &mut ArrayOfTables, draft: &mut Draft<'_>) -> bool {
    let parsed = name.parse::<HeaderName>();
    if !is_usable_name(name) {
        draft.leave_out("`headers` has a name that is no header's");
        return false;
    } else if !parsed.is_ok_and(|name| is_settable(&name)) {
        draft.note(format!(
            "the header {name} is not carried over, since the gateway sets it"
        ));
        return false;
    }
    let is_authorization = name.eq_ignore_ascii_case("authorization");
    let bearer = match text.trim().split_once(' ') {
        Some((scheme, token)) if is_authorization && scheme.eq_ignore_ascii_case("bearer") => {
            Some(token.trim())
        }
        _ => None,
    };
    let origin = draft.place(
        name,
        bearer.unwrap_or(text),
        bearer.is_some() || !is_authorization,
    );
    if let Origin::Environment(variable) = &origin {
        draft.note(format!(
            "{name} comes from {variable} in the gateway's own environment: set it there"
        ));
    }
    // A plain word under an unknown name is kept in a file too, but the server may not ask for it.
    let may_be_credential = is_secret_name(name) || !is_plain(text);
    let (key, text) = match origin {
        Origin::Personal(mut key) => {
            if bearer.is_none() {
                key["header"] = value(name);
            }
            draft.personal_key = Some(key);
            return true;
        }
        Origin::File(path) if bearer.is_some() => {
            draft.route["upstream_bearer_file"] = value(path);
            return true;
        }
        Origin::Environment(variable) if bearer.is_some() => {
            draft.route["upstream_bearer_env"] = value(variable);
            return true;
        }
        Origin::File(path) => ("value_file", path),
        Origin::Environment(variable) => ("value_env", variable),
        Origin::Text(_) => ("value", text.to_owned()),
    };
    let mut table = Table::new();
    table["name"] = value(name);
    table[key] = value(text);
    headers.push(table);
    key != "value" && may_be_credential
}
