//! `seatgate import`: prints routes for the servers in an MCP client's file, and saves their secrets as files.

mod draft;
mod file;
mod harmless;
mod local;
mod remote;
mod variables;

use std::collections::HashSet;
use std::fs::{DirBuilder, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context as _, ensure};
use secrecy::{ExposeSecret, SecretString};

use self::draft::Draft;
use self::file::{ClientFile, Server};

/// The paths that the gateway uses itself, and the one that a configuration most likely has already.
const RESERVED: [&str; 4] = ["oauth", "healthz", "readyz", "mcp"];
const LONGEST_SLUG: usize = 48;

/// The arguments of `seatgate import`.
#[derive(clap::Args)]
pub struct Args {
    /// The file of Claude Desktop, Claude Code, Cursor or VS Code
    file: std::path::PathBuf,
    /// The folder to save secrets in
    #[arg(long, value_name = "DIR", default_value = "secrets")]
    secrets: String,
    /// Have each person paste their own key for a server, in place of the one in the file
    #[arg(long)]
    personal: bool,
    /// Also print the arguments and URLs that cannot be told from a password
    #[arg(long)]
    show_args: bool,
}

/// Runs `seatgate import`. Routes go to stdout, and notes to stderr.
///
/// # Errors
///
/// Fails if the file cannot be read or has no servers, or if a secret cannot be saved.
pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let file = ClientFile::read(&args.file)?;
    let mut taken: HashSet<String> = RESERVED.map(str::to_owned).into();
    let mut drafts = Vec::new();
    for server in &file.servers {
        let slug = free_slug(&server.name, &mut taken);
        drafts.push(convert(server, Draft::new(&server.name, slug, &file, args)));
    }
    keep_servers_from_open_upstreams(&mut drafts);

    // Nothing is printed unless every secret is in its place.
    let mut imported = 0;
    for draft in drafts.iter().filter(|draft| draft.is_imported()) {
        imported += 1;
        for (path, secret) in &draft.secrets {
            save(Path::new(path), secret)?;
        }
    }
    let routes: String = drafts.iter().map(Draft::to_toml).collect();
    std::io::stdout().write_all(routes.as_bytes())?;
    for draft in &drafts {
        eprint!("{}", draft.report());
    }
    eprintln!("\nImported {imported} of {} servers.", drafts.len());
    if imported == 0 {
        return Ok(ExitCode::FAILURE);
    }
    eprintln!("Add the routes to a seatgate.toml in this folder, and run `seatgate doctor`.");
    Ok(ExitCode::SUCCESS)
}

fn convert<'a>(server: &Server, mut draft: Draft<'a>) -> Draft<'a> {
    if server.is_disabled {
        draft.leave_out("it is disabled in the file");
    }
    for key in &server.unreadable {
        draft.leave_out(format!("{key} is not of the kind that clients take"));
    }
    if let Some(bridged) = remote::behind_bridge(server) {
        draft.note("the gateway calls the server itself, so mcp-remote is not needed");
        remote::convert(&bridged, &mut draft);
    } else if server.command.is_some() {
        local::convert(server, &mut draft);
    } else if server.url.is_some() {
        remote::convert(server, &mut draft);
    } else {
        draft.leave_out("it has neither `command` nor `url`");
    }
    if !server.other_keys.is_empty() {
        draft.note(format!("not carried over: {:?}", server.other_keys));
    }
    draft
}

/// An HTTPS upstream without a credential believes whoever connects, so `check` refuses a stdio server that may
/// open port 443 by itself.
fn keep_servers_from_open_upstreams(drafts: &mut [Draft<'_>]) {
    let is_open = |draft: &Draft<'_>| draft.is_imported() && draft.is_open_on_https;
    if !drafts.iter().any(is_open) {
        return;
    }
    for draft in drafts {
        if draft.route.contains_key("command") {
            draft.process["network"] = toml_edit::value(toml_edit::Array::from_iter(["*"]));
            draft.note(
                "it reaches public hosts only through the gateway's proxy, because another route's \
                 HTTPS server takes no credential",
            );
        }
    }
}

/// Returns a name for `name` that fits in a URL and a file's name, and that no other server has.
fn free_slug(name: &str, taken: &mut HashSet<String>) -> String {
    let name = name.to_ascii_lowercase();
    let words = name.split(|char: char| !char.is_ascii_alphanumeric() && char != '_');
    let mut stem = words
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("-");
    stem.truncate(LONGEST_SLUG);
    if stem.is_empty() {
        stem.push_str("server");
    }
    let mut slug = stem.clone();
    let mut number = 1;
    while !taken.insert(slug.clone()) {
        number += 1;
        slug = format!("{stem}-{number}");
    }
    slug
}

/// Writes `secret` to a new file that only this user can read. A file that already holds it is left alone.
fn save(path: &Path, secret: &SecretString) -> anyhow::Result<()> {
    let failed = || {
        format!(
            "cannot write {}: choose another folder with --secrets",
            path.display()
        )
    };
    if let Some(folder) = path.parent()
        && !folder.as_os_str().is_empty()
        && !folder.exists()
    {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .with_context(failed)?;
        std::fs::write(folder.join(".gitignore"), "*\n").with_context(failed)?;
    }
    let secret = secret.expose_secret();
    match OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
    {
        Ok(mut file) => writeln!(file, "{secret}").with_context(failed),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            ensure!(
                std::fs::read_to_string(path).is_ok_and(|old| old.trim() == secret.trim()),
                "{} already holds something else: delete it, or choose another folder with --secrets",
                path.display()
            );
            Ok(())
        }
        Err(error) => Err(error).with_context(failed),
    }
}
