//! What an operator should know about a registry and its token files.

use std::path::Path;

use super::digest::Digest;
use super::document::Document;
use super::index::Index;
use super::mark::Mark;
use super::token_files::{read_token, token_path};
use super::{Registry, SeatError};
use crate::base::status::Finding;
use crate::store::disk::{self, blocking};
use crate::store::mark::MARK_KEY;

/// Checks the registry, its store and its token files, without changing anything.
pub(super) async fn diagnose(registry: &Registry) -> Vec<Finding> {
    let mut findings = registry.table.diagnose().await;
    if let Some(path) = &registry.path {
        findings.extend(registry_mode(path));
    }
    let mark = read_mark(registry).await;
    let document = match registry.load().await {
        Ok(document) => document,
        Err(SeatError::NoRegistry(place)) if mark.is_some() => {
            findings.push(Finding::fail(
                "registry",
                format!(
                    "there is no seat registry at {place}, though a gateway has seen one there"
                ),
                "run `seatgate restore`; if there is no backup, run `seat mint` with every name",
            ));
            return findings;
        }
        Err(error) => {
            findings.push(unusable(&error));
            return findings;
        }
    };
    let Document {
        generation,
        revision,
        ..
    } = document;
    let seats = document.rows.len();
    let detail = format!(
        "{}: generation {generation}, revision {revision}, seats: {seats}",
        registry.table
    );
    findings.push(Finding::pass("registry", detail));
    if let Some(mark) = mark
        && let Err(how) = mark.check(&document, &Index::of(&document, &registry.plane))
    {
        findings.push(Finding::fail(
            "lost changes",
            format!("the seat registry went backwards, so no gateway trusts it: {how}"),
            "put the newest copy back; or revoke or rotate again what it revives, and run `seatgate restore`",
        ));
    }
    findings.push(Finding::pass("plane", &document.plane_id));
    // A gateway needs no token files, and usually has none.
    if let Some(folder) = registry.tokens_dir.clone()
        && folder.exists()
    {
        let checked = blocking(move || Ok(token_files(&folder, &document))).await;
        findings.extend(checked.unwrap_or_default());
    }
    findings
}

/// Reads the mark of a verifier that found the registry lost or older. A damaged mark counts as absent.
async fn read_mark(registry: &Registry) -> Option<Mark> {
    let text = registry.table.get(MARK_KEY).await.ok()??;
    serde_json::from_slice(&text).ok()
}

/// Makes the finding for a registry that cannot be loaded.
fn unusable(error: &SeatError) -> Finding {
    let check = if matches!(error, SeatError::WrongPlane(..)) {
        "plane"
    } else {
        "registry"
    };
    // Each of these errors ends with its fix.
    let text = error.to_string();
    let (detail, fix) = text
        .rsplit_once("; ")
        .or_else(|| text.rsplit_once(": "))
        .unwrap_or((&text, "try again"));
    Finding::fail(check, detail, fix)
}

/// Checks that not everyone can write the registry's file. Returns `None` if there is no file.
fn registry_mode(path: &Path) -> Option<Finding> {
    let mode = disk::mode(path)?;
    let detail = format!("{} has mode {mode:04o}", path.display());
    if mode & 0o002 == 0 {
        return Some(Finding::pass("registry mode", detail));
    }
    Some(Finding::fail(
        "registry mode",
        detail + ", so any user can add a seat",
        "run `chmod o-w` on it",
    ))
}

/// Checks that each seat's token file, if it has one, is private and holds the seat's valid token.
fn token_files(folder: &Path, document: &Document) -> Vec<Finding> {
    let mut present = 0;
    let mut exposed = Vec::new();
    let mut outdated = Vec::new();
    for row in &document.rows {
        let path = token_path(folder, row.name());
        let Some(mode) = disk::mode(&path) else {
            continue;
        };
        present += 1;
        if mode & 0o077 != 0 {
            exposed.push(row.name());
        }
        if let Ok(Some(token)) = read_token(&path)
            && Digest::of(token) != row.token_hash
        {
            outdated.push(row.name());
        }
    }

    let folder = folder.display();
    let mut findings = Vec::new();
    for (names, flaw, fix) in [
        (
            exposed,
            "are open to other users",
            "run `seat rotate`, which writes new ones with mode 0600",
        ),
        (outdated, "hold no valid token", "run `seat rotate`"),
    ] {
        if let Some(first) = names.first() {
            let count = names.len();
            let detail = format!("{count} in {folder} {flaw}, among them that of {first:?}");
            findings.push(Finding::fail("token files", detail, fix));
        }
    }
    if findings.is_empty() {
        findings.push(Finding::pass(
            "token files",
            format!("{present} in {folder}, all valid and private"),
        ));
    }
    findings
}
