//! Decides what may be printed. A password can be any word, so a text needs a reason to count as harmless.

use std::path::Path;

use url::Url;

use super::variables::Reference;
use crate::config::sensitive::{is_plain, is_secret_name};

/// Programs that start a server whose name follows.
const RUNNERS: &str = "npx npm pnpx pnpm yarn bunx bun node deno tsx uvx uv pipx poetry python python3 \
                       java dotnet dnx go php ruby docker podman";
/// Their options that take a value.
const RUNNER_OPTIONS: &str = "-p --package --from --with --python --directory --project -e --env -v \
                              --volume --name --network";
/// The usual subcommands of runners and servers.
const SUBCOMMANDS: &str = "run exec dlx tool x serve server start stdio mcp";
/// The extensions of scripts and data.
const EXTENSIONS: &str = "js mjs cjs ts py rb php sh jar dll json jsonl yaml yml toml db sqlite";
/// The last words of names that say where a file is.
const PLACES: &str = "path paths file dir dirs directory folder root";
/// The last words of other names whose values are settings.
const SETTINGS: &str = "host hostname port url uri endpoint domain region zone user username email name id ref \
                        database schema bucket project org organization workspace team profile env environment \
                        level debug mode transport format encoding model version lang locale tz timezone \
                        timeout limit size tools toolsets features";

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|it| it.eq_ignore_ascii_case(word))
}

fn last_word(name: &str) -> &str {
    name.rsplit(['_', '-', '.']).next().unwrap_or(name)
}

pub(super) fn is_runner(program: &str) -> bool {
    is_among(RUNNERS, program)
}

/// Whether `name` says that its value is a path, as `SSH_KEY_FILE` does.
pub(super) fn names_a_place(name: &str) -> bool {
    is_among(PLACES, last_word(name))
}

/// Whether `text` is empty or a truth value, as in `USE_AUTH=false`.
pub(super) fn is_switch(text: &str) -> bool {
    text.trim().is_empty() || is_among("true false 0 1 none", text.trim())
}

/// Whether both the name of a variable, header or parameter and its value `text` are those of a setting.
pub(super) fn is_setting(name: &str, text: &str) -> bool {
    let is_count = is_among("tokens", last_word(name)) && text.parse::<u32>().is_ok();
    let is_known = is_among(SETTINGS, last_word(name))
        || names_a_place(name)
        || name.to_ascii_lowercase().ends_with("_db");
    is_switch(text) || is_count || (is_known && !is_secret_name(name) && is_plain_value(text))
}

/// Whether `url` has no password, no token in its path, and only settings in its query.
pub(super) fn is_plain_url(url: &Url) -> bool {
    let is_word = |segment: &str| {
        let has_both_cases =
            segment.contains(char::is_uppercase) && segment.contains(char::is_lowercase);
        is_plain(segment) && !(has_both_cases && segment.len() >= 12)
    };
    url.has_host()
        && url.password().is_none()
        && url.fragment().is_none()
        && url.path().split('/').all(is_word)
        && url
            .query_pairs()
            .all(|(name, text)| !text.is_empty() && is_setting(&name, &text))
}

/// Whether `text` is plain, and no login such as `name:password` or `name/password@host`.
fn is_plain_value(text: &str) -> bool {
    if text.contains("://") {
        return Url::parse(text).is_ok_and(|url| is_plain_url(&url));
    }
    let host = match text.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => text,
    };
    let is_login = host.contains(':') || (host.contains('@') && host.contains('/'));
    is_plain(text) && !is_login
}

pub(super) fn is_windows_path(text: &str) -> bool {
    matches!(text.as_bytes(), [drive, b':', b'\\' | b'/', ..] if drive.is_ascii_alphabetic())
}

fn is_path(text: &str) -> bool {
    let extension = Path::new(text).extension().and_then(|it| it.to_str());
    text.starts_with('/')
        || text.starts_with("./")
        || text.starts_with("../")
        || [".", ".."].contains(&text)
        || is_windows_path(text)
        || (!text.contains([' ', ':', '=']) && extension.is_some_and(|it| is_among(EXTENSIONS, it)))
}

fn is_package(text: &str) -> bool {
    let is_usual = |char: char| char.is_ascii_alphanumeric() || "@/._-:+[],<>=~^".contains(char);
    let is_assignment =
        text.contains('=') && !["==", ">=", "<=", "~="].iter().any(|it| text.contains(it));
    text.chars().all(is_usual) && !is_assignment
}

/// Reads the words of a command in order.
#[derive(Default)]
pub(super) struct CommandLine {
    previous: Option<String>,
    /// Whether the words still belong to a runner such as `npx`, and not yet to the server.
    is_at_runner: bool,
}

impl CommandLine {
    /// Takes the next word, and returns whether its place or its form shows that it is no password.
    pub fn explains(&mut self, word: &str) -> bool {
        let Some(previous) = self.previous.replace(word.to_owned()) else {
            self.is_at_runner = is_runner(word.rsplit('/').next().unwrap_or(word));
            return !word.contains('=');
        };
        if self.is_at_runner && !word.starts_with('-') && is_package(word) {
            self.is_at_runner = is_among(RUNNER_OPTIONS, &previous)
                || is_among(SUBCOMMANDS, word)
                || is_runner(word);
            return true;
        }
        if previous.eq_ignore_ascii_case("-p") && !word.starts_with("--") {
            return false;
        }
        if word.starts_with('-') && !word.contains('=') {
            return is_flag(word);
        }
        let is_number = word.parse::<u16>().is_ok();
        let is_scoped_package = word.starts_with('@') && word.contains('/') && is_package(word);
        if is_data(word) || is_number || is_scoped_package || is_among(SUBCOMMANDS, word) {
            return true;
        }
        match word.split_once('=') {
            Some((flag, text)) if flag.starts_with("--") => {
                is_flag(flag) && (is_data(text) || is_plain_value(text))
            }
            Some((name, text)) => is_plain(name) && is_setting(name, text),
            // A long flag names its value, and the caller has seen that the name is no secret's.
            None => {
                previous.starts_with("--")
                    && previous.len() > 2
                    && !previous.contains('=')
                    && is_plain_value(word)
            }
        }
    }
}

/// Whether `word` is only a flag, unlike `-pPASSWORD`.
fn is_flag(word: &str) -> bool {
    let is_usual = |char: char| char.is_ascii_alphanumeric() || "-_.".contains(char);
    let name = word.trim_start_matches('-');
    let is_known =
        is_among("jar cp it", name) || is_among(SUBCOMMANDS, name) || is_among(SETTINGS, name);
    word.chars().all(is_usual) && (word.starts_with("--") || name.len() <= 1 || is_known)
}

/// Whether `text` is a path, a plain URL, a truth value or only a variable's name.
fn is_data(text: &str) -> bool {
    if text.contains("://") {
        return is_plain_value(text);
    }
    is_path(text) || is_switch(text) || Reference::of(text).is_some()
}
