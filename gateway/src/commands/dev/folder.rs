//! The files that `seatgate dev` keeps. A second run changes only what its flags say.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::Context as _;
use toml_edit::{DocumentMut, value};

use crate::config::{ConfigFlag, FILE_NAME, Purpose};
use crate::error::UsageError;
use crate::secrets::random_secret;

/// Marks a configuration as ours to edit.
const HEADING: &str = "# Written by `seatgate dev`.";
const TEMPLATE: &str = r#" Each run sets listen, the upstream and profile from its flags, and keeps other edits.
listen = ""
secret_file = "gateway.secret"

[[route]]
path = "/mcp"
upstream = ""

[seats]
plane = "local"
registry = "registry.json"
tokens_dir = "tokens"
"#;

pub(super) enum Target<'a> {
    Url(String),
    Command(&'a [String]),
}

/// Keeps `dir` to this process. A second run would point the first, which follows the file, at its own upstream.
pub(super) fn claim(dir: &Path) -> anyhow::Result<File> {
    let made = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .and_then(|()| File::open(dir));
    let folder = made.with_context(|| format!("cannot create {}", dir.display()))?;
    let busy = || {
        format!(
            "another `seatgate dev` uses {}: stop it, or pass another --dir and --listen",
            dir.display()
        )
    };
    folder.try_lock().with_context(busy)?;
    Ok(folder)
}

/// Makes what is missing in `dir`, and returns the flag that loads its configuration.
pub(super) fn prepare(
    dir: &Path,
    listen: SocketAddr,
    upstream: &Target<'_>,
    profile: Option<&str>,
) -> anyhow::Result<ConfigFlag> {
    let file = dir.join(FILE_NAME);
    let flag = ConfigFlag {
        config: Some(file.clone()),
    };
    let text = if file.exists() {
        flag.load(Purpose::Check)?.1.source().to_owned()
    } else {
        [HEADING, TEMPLATE].concat()
    };
    if !text.starts_with(HEADING) {
        let fix = "run it with `seatgate serve --config`, or give `dev` another --dir";
        return Err(UsageError::new(format!(
            "{} was not written by `seatgate dev`: {fix}",
            file.display()
        ))
        .into());
    }
    let mut config: DocumentMut = text.parse()?;
    config["listen"] = value(listen.to_string());
    let route = config
        .get_mut("route")
        .and_then(|routes| routes.as_array_of_tables_mut()?.get_mut(0));
    let route = route.ok_or_else(|| {
        UsageError::new(format!(
            "{} has no [[route]]: add one, or delete the file",
            file.display()
        ))
    })?;
    match upstream {
        Target::Url(url) => {
            route.retain(|key, _| !matches!(key, "command" | "process"));
            route["upstream"] = value(url);
        }
        Target::Command(words) => {
            route.remove("upstream");
            route["command"] = value(words.iter().collect::<toml_edit::Array>());
            let process = route.entry("process").or_insert_with(toml_edit::table);
            process["dir"] = value(
                std::env::current_dir()?
                    .to_str()
                    .context("this folder's path is not UTF-8")?,
            );
            // Here the caller and the operator are one person, who expects the server to see their files.
            if process.get("sandbox").is_none() && process.get("network").is_none() {
                process["sandbox"] = value("off");
            }
            if process.get("client_roots").is_none() {
                process["client_roots"] = value(true);
            }
        }
    }
    match profile {
        Some(profile) => route["profile"] = value(profile),
        None => drop(route.remove("profile")),
    }

    // The folder may be one with other files in it, so only ours are ignored.
    let ignored = [
        ".gitignore",
        FILE_NAME,
        "gateway.secret",
        "registry.json*",
        "pins.sqlite*",
        "curl.header",
        "tokens/",
        "homes/",
        "blocks.json*",
        "audit.jsonl*",
    ]
    .map(|name| format!("/{name}\n"));
    let ignore_file = dir.join(".gitignore");
    let listed = std::fs::read_to_string(&ignore_file).unwrap_or_default();
    if !listed.contains("/gateway.secret") {
        let mut file = std::fs::OpenOptions::new()
            .create(true)
            .append(true)
            .open(&ignore_file)?;
        write!(
            file,
            "{}{}",
            if listed.is_empty() { "" } else { "\n" },
            ignored.concat()
        )?;
    }
    if !dir.join("gateway.secret").exists() {
        write_private(
            &dir.join("gateway.secret"),
            &format!("{}\n", random_secret()?),
        )?;
    }
    write_private(&file, &config.to_string())?;
    Ok(flag)
}

/// Replaces `path` in one step, with mode 0600.
pub(super) fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(text.as_bytes())?;
        std::io::Result::Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
