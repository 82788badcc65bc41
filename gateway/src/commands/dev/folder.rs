//! Creates and updates the files of `seatgate dev`. A later run changes only what its flags set.

use std::fs::{DirBuilder, File};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::Context as _;
use toml_edit::{DocumentMut, Table, value};

use crate::config::{ConfigFlag, FILE_NAME, Purpose};
use crate::error::UsageError;
use crate::secrets::random_secret;

/// The first words of a configuration that `dev` may edit.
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

/// The names that `.gitignore` lists. The folder may hold the user's files too, so it is not
/// ignored as a whole.
const OWN_FILES: [&str; 11] = [
    ".gitignore",
    FILE_NAME,
    "gateway.secret",
    "registry.json*",
    "pins.sqlite*",
    "records.sqlite*",
    "curl.header",
    "tokens/",
    "homes/",
    "blocks.json*",
    "audit.jsonl*",
];

/// The MCP server behind the gateway.
pub(super) enum Target<'a> {
    Url(String),
    Command(&'a [String]),
}

/// Creates `dir` and locks it for as long as the returned file is open.
///
/// A second run would otherwise rewrite the configuration, and the first would reload it and
/// forward to the wrong upstream.
///
/// # Errors
///
/// Fails if the folder cannot be created, or another `dev` has locked it.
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

/// Creates the files that `dir` lacks, applies the flags to its configuration, and returns the flag
/// that loads it.
///
/// # Errors
///
/// Fails if the folder has a configuration that is invalid or that `dev` did not write, or if a
/// file cannot be written.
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
    config.entry("agents").or_insert_with(toml_edit::table);
    let route = config
        .get_mut("route")
        .and_then(|routes| routes.as_array_of_tables_mut()?.get_mut(0));
    let route = route.ok_or_else(|| {
        UsageError::new(format!(
            "{} has no [[route]]: add one, or delete the file",
            file.display()
        ))
    })?;
    set_upstream(route, upstream)?;
    if let Some(profile) = profile {
        route["profile"] = value(profile);
    } else {
        route.remove("profile");
    }

    ignore_own_files(dir)?;
    let secret_file = dir.join("gateway.secret");
    if !secret_file.exists() {
        write_private(&secret_file, &format!("{}\n", random_secret()?))?;
    }
    write_private(&file, &config.to_string())?;
    Ok(flag)
}

/// Points `route` at `upstream`, and removes the keys of the other kind of upstream.
fn set_upstream(route: &mut Table, upstream: &Target<'_>) -> anyhow::Result<()> {
    match upstream {
        Target::Url(url) => {
            route.retain(|key, _| !matches!(key, "command" | "process"));
            route["upstream"] = value(url);
        }
        Target::Command(words) => {
            route.remove("upstream");
            route["command"] = value(words.iter().collect::<toml_edit::Array>());
            let process = route.entry("process").or_insert_with(toml_edit::table);
            let dir = std::env::current_dir()?;
            process["dir"] = value(dir.to_str().context("this folder's path is not UTF-8")?);
            // Here the caller is also the operator, and expects the server to see their files.
            if process.get("sandbox").is_none() && process.get("network").is_none() {
                process["sandbox"] = value("off");
            }
            if process.get("client_roots").is_none() {
                process["client_roots"] = value(true);
            }
        }
    }
    Ok(())
}

/// Adds those of [`OWN_FILES`] to the folder's `.gitignore` that it lacks.
fn ignore_own_files(dir: &Path) -> std::io::Result<()> {
    let path = dir.join(".gitignore");
    let listed = std::fs::read_to_string(&path).unwrap_or_default();
    let is_missing = |name: &&str| {
        !listed
            .lines()
            .any(|line| line.strip_prefix('/') == Some(name))
    };
    let missing: Vec<&str> = OWN_FILES.into_iter().filter(is_missing).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let mut file = File::options().create(true).append(true).open(&path)?;
    if !listed.is_empty() {
        writeln!(file)?;
    }
    for name in missing {
        writeln!(file, "/{name}")?;
    }
    Ok(())
}

/// Replaces `path` in one step, with mode 0600.
///
/// # Errors
///
/// Fails if the file's folder cannot be written.
pub(super) fn write_private(path: &Path, text: &str) -> anyhow::Result<()> {
    let write = || -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(text.as_bytes())?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
