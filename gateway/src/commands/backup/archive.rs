//! Writes and reads a backup's file.
//!
//! The file is a SQLite database: a snapshot of the identity graph, or else an empty one, with one more table that
//! holds everything else as JSON.

use std::io::{IsTerminal, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use jiff::Timestamp;
use rusqlite::{Connection, MAIN_DB, OpenFlags};
use seatgate::seat::SeatBackup;
use seatgate::sign_in::GrantBackup;
use seatgate::store::StoreBackup;
use seatgate::{Block, PinnedAccount};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::config::state::SECRET_FILE;

/// The format of a backup without records, which every release can restore.
const FIRST_FORMAT: u64 = 1;
/// The format of a backup with records. The first release would drop them, so it has to refuse the file.
const FORMAT_WITH_RECORDS: u64 = 2;
/// How long to wait for another process that is writing to the graph.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

/// Everything in a backup but the graph. It has no `Debug`, because it holds secrets.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    format_version: u64,
    pub made_at: Timestamp,
    pub blocks: Vec<Block>,
    pub seats: Option<SeatBackup>,
    pub pins: Vec<PinnedAccount>,
    pub grants: Option<GrantBackup>,
    /// The records of every other kind, if there was a store for them.
    pub records: Option<StoreBackup>,
    /// The current secret, if the gateway made it for itself.
    pub secret: Option<String>,
    /// The previous secret, if the gateway made it for itself.
    pub previous_secret: Option<String>,
    pub has_graph: bool,
}

/// A backup that has been read.
pub struct Archive {
    pub manifest: Manifest,
    /// A private copy of the file, which restoring the graph changes.
    copy: NamedTempFile,
}

impl Manifest {
    /// Returns an empty manifest for a backup that begins at `made_at`.
    pub fn new(made_at: Timestamp) -> Self {
        Self {
            format_version: FIRST_FORMAT,
            made_at,
            ..Self::default()
        }
    }

    /// Adds the records. Unless there are none, that raises the format.
    pub fn set_records(&mut self, records: StoreBackup) {
        if !records.is_empty() {
            self.format_version = FORMAT_WITH_RECORDS;
        }
        self.records = Some(records);
    }

    /// Names each part of the backup that holds anything.
    pub fn contents(&self) -> Vec<&'static str> {
        let mut names = self.lasting_contents();
        if self.grants.as_ref().is_some_and(|it| !it.is_empty()) {
            names.push("grants");
        }
        if self.records.as_ref().is_some_and(|it| !it.is_empty()) {
            names.push("records");
        }
        if self.secret.is_some() || self.previous_secret.is_some() {
            names.push(SECRET_FILE);
        }
        names
    }

    /// Names the parts that hold anything and never become empty by themselves, as grants do when they expire.
    fn lasting_contents(&self) -> Vec<&'static str> {
        let mut names = Vec::new();
        if self.seats.is_some() {
            names.push("the seat registry and its token files");
        }
        if !self.pins.is_empty() {
            names.push("user pins");
        }
        if !self.blocks.is_empty() {
            names.push("user blocks");
        }
        if self.has_graph {
            names.push("the identity graph");
        }
        names
    }
}

/// Writes a backup to `path`, or for `-` to stdout. The file is written whole or not at all, with mode 0600.
/// `state_folder` takes a temporary file if the system's folder cannot.
///
/// # Errors
///
/// Fails if the file cannot be written, or if writing it would destroy something else.
pub fn write(
    path: &Path,
    manifest: &Manifest,
    graph: Option<&Path>,
    state_folder: &Path,
) -> anyhow::Result<()> {
    let failed = || format!("cannot write {}", path.display());
    if path == Path::new("-") {
        ensure!(
            !std::io::stdout().is_terminal(),
            "stdout is a terminal: redirect it to a file"
        );
        let mut draft = temporary_file(state_folder)?;
        fill(draft.path(), manifest, graph)?;
        std::io::copy(&mut draft, &mut std::io::stdout()).with_context(failed)?;
        return Ok(());
    }
    check_replaceable(path, manifest)?;
    let draft = NamedTempFile::new_in(path.with_file_name(".")).with_context(failed)?;
    fill(draft.path(), manifest, graph)?;
    draft.as_file().sync_all().with_context(failed)?;
    draft.persist(path).with_context(failed)?;
    Ok(())
}

impl Archive {
    /// Reads the backup at `path`, or for `-` from stdin. `state_folder` takes a temporary file if the system's
    /// folder cannot.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read, is not a whole backup, or is from a later release.
    pub fn read(path: &Path, state_folder: &Path) -> anyhow::Result<Self> {
        let name = path.display();
        let failed = || format!("cannot read {name}");
        let mut source: Box<dyn Read> = if path == Path::new("-") {
            Box::new(std::io::stdin())
        } else {
            Box::new(std::fs::File::open(path).with_context(failed)?)
        };
        let mut copy = temporary_file(state_folder)?;
        std::io::copy(&mut source, &mut copy).with_context(failed)?;

        // The parser's own errors are dropped, because they could quote a secret.
        let damaged =
            || format!("{name} is not a whole backup: name a file that `seatgate backup` wrote");
        let text = manifest_text(copy.path()).ok().with_context(damaged)?;
        let document: serde_json::Value = serde_json::from_str(&text).ok().with_context(damaged)?;
        let version = &document["formatVersion"];
        ensure!(
            *version == FIRST_FORMAT || *version == FORMAT_WITH_RECORDS,
            "{name} is from a later release: upgrade"
        );
        let manifest = serde_json::from_value(document)
            .ok()
            .with_context(damaged)?;
        Ok(Self { manifest, copy })
    }

    /// Puts the backup's graph at `path`, unless a graph with nodes is there. Returns whether it did.
    ///
    /// # Errors
    ///
    /// Fails if `path` cannot be written, or holds something other than a graph.
    pub fn restore_graph(&self, path: &Path) -> anyhow::Result<bool> {
        let is_new = !path.exists();
        seatgate::graph::Graph::open(path)?;
        // If root creates the file, the gateway's user must still be able to open it.
        if is_new && let Ok(folder) = path.with_file_name(".").metadata() {
            _ = std::os::unix::fs::lchown(path, Some(folder.uid()), None);
        }
        let mut live = open(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        if live.prepare("SELECT 1 FROM Nodes")?.exists([])? {
            return Ok(false);
        }
        // The manifest is overwritten, so that no secret stays behind in a free page.
        Connection::open(self.copy.path())?
            .execute_batch("PRAGMA secure_delete = ON; DROP TABLE SeatgateBackup")?;
        live.restore(MAIN_DB, self.copy.path(), None::<fn(_)>)?;
        Ok(true)
    }
}

/// Lets a backup overwrite only an earlier backup, and only if that has no data for a store which is now empty.
fn check_replaceable(path: &Path, manifest: &Manifest) -> anyhow::Result<()> {
    if !path.metadata().is_ok_and(|file| file.len() > 0) {
        return Ok(());
    }
    let name = path.display();
    let text = manifest_text(path).unwrap_or_default();
    let Ok(earlier) = serde_json::from_str::<Manifest>(&text) else {
        bail!("{name} exists and is no backup: choose another name");
    };
    let now = manifest.lasting_contents();
    ensure!(
        earlier.lasting_contents().iter().all(|it| now.contains(it)),
        "{name} has a store that is empty now, so it stays: restore it, or choose another name"
    );
    Ok(())
}

/// Turns the empty file at `path` into a backup.
fn fill(path: &Path, manifest: &Manifest, graph: Option<&Path>) -> anyhow::Result<()> {
    if let Some(graph) = graph {
        open(graph, OpenFlags::SQLITE_OPEN_READ_ONLY)
            .and_then(|graph| graph.execute("VACUUM INTO ?", [path.to_str()]))
            .with_context(|| format!("cannot copy {}", graph.display()))?;
    }
    Connection::open(path)?.execute(
        "CREATE TABLE SeatgateBackup AS SELECT ? AS manifest",
        [serde_json::to_string(manifest)?],
    )?;
    Ok(())
}

/// Reads the manifest of the backup at `path`, and checks that the file is whole.
fn manifest_text(path: &Path) -> anyhow::Result<String> {
    let db = open(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let text = db.query_row("SELECT manifest FROM SeatgateBackup", [], |row| row.get(0))?;
    let health: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(health == "ok");
    Ok(text)
}

fn open(path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
    // With a folder before it, no name is one that SQLite treats specially, such as `:memory:`.
    let db = Connection::open_with_flags(Path::new(".").join(path), flags)?;
    db.busy_timeout(BUSY_TIMEOUT)?;
    Ok(db)
}

/// Creates a temporary file. A container may have no temporary folder that can be written, so `fallback` is next.
fn temporary_file(fallback: &Path) -> anyhow::Result<NamedTempFile> {
    NamedTempFile::new()
        .or_else(|_| NamedTempFile::new_in(fallback.join(".")))
        .context(
            "there is no room for a temporary file: set TMPDIR to a folder that this user can write",
        )
}
