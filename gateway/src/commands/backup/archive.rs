//! A backup's file. It is a SQLite database: a snapshot of the identity graph, or else an empty one, with one more
//! table that holds everything else as JSON.

use std::io::{IsTerminal, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use jiff::Timestamp;
use rusqlite::{Connection, MAIN_DB, OpenFlags};
use seatgate::seat::SeatBackup;
use seatgate::sign_in::GrantBackup;
use seatgate::{Block, PinnedAccount};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub const FORMAT_VERSION: u64 = 1;
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// It has no `Debug`, because of the secret.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub format_version: u64,
    pub made_at: Timestamp,
    pub blocks: Vec<Block>,
    pub seats: Option<SeatBackup>,
    pub pins: Vec<PinnedAccount>,
    pub grants: Option<GrantBackup>,
    /// Only one that the gateway made for itself.
    pub secret: Option<String>,
    pub has_graph: bool,
}

/// A private copy of a backup.
pub struct Archive {
    pub manifest: Manifest,
    copy: NamedTempFile,
}

/// Whole or not at all, with mode 0600, and never over a file that is something else.
pub fn write(
    path: &Path,
    manifest: &Manifest,
    graph: Option<&Path>,
    state_folder: &Path,
) -> anyhow::Result<()> {
    let is_stdout = path == Path::new("-");
    ensure!(
        !is_stdout || !std::io::stdout().is_terminal(),
        "stdout is a terminal: redirect it to a file"
    );
    if !is_stdout && path.metadata().is_ok_and(|file| file.len() > 0) {
        let earlier = manifest_in(path)
            .ok()
            .and_then(|text| serde_json::from_str::<Manifest>(&text).ok());
        let earlier = earlier.with_context(|| {
            format!(
                "{} exists and is no backup: choose another name",
                path.display()
            )
        })?;
        let has = |it: &Manifest| {
            [
                it.seats.is_some(),
                !it.pins.is_empty(),
                !it.blocks.is_empty(),
                it.has_graph,
            ]
        };
        ensure!(
            has(&earlier)
                .into_iter()
                .zip(has(manifest))
                .all(|(then, now)| now || !then),
            "{} has a store that is empty now, so it stays: restore it, or choose another name",
            path.display()
        );
    }
    let failed = || format!("cannot write {}", path.display());
    let mut draft = if is_stdout {
        scratch(state_folder)?
    } else {
        NamedTempFile::new_in(path.with_file_name(".")).with_context(failed)?
    };
    if let Some(graph) = graph {
        let snapshot = || {
            open(graph, OpenFlags::SQLITE_OPEN_READ_ONLY)?
                .execute("VACUUM INTO ?", [draft.path().to_str()])
        };
        snapshot().with_context(|| format!("cannot copy {}", graph.display()))?;
    }
    let db = Connection::open(draft.path())?;
    db.execute(
        "CREATE TABLE SeatgateBackup AS SELECT ? AS manifest",
        [serde_json::to_string(manifest)?],
    )?;
    drop(db);
    if is_stdout {
        return std::io::copy(&mut draft, &mut std::io::stdout())
            .map(drop)
            .with_context(failed);
    }
    draft.as_file().sync_all().with_context(failed)?;
    draft.persist(path).map(drop).with_context(failed)
}

impl Archive {
    pub fn read(path: &Path, state_folder: &Path) -> anyhow::Result<Self> {
        let failed = || format!("cannot read {}", path.display());
        let mut source: Box<dyn Read> = if path == Path::new("-") {
            Box::new(std::io::stdin())
        } else {
            Box::new(std::fs::File::open(path).with_context(failed)?)
        };
        let mut copy = scratch(state_folder)?;
        std::io::copy(&mut source, &mut copy).with_context(failed)?;
        let damaged = || {
            format!(
                "{} is not a whole backup: name a file that `seatgate backup` wrote",
                path.display()
            )
        };
        let text = manifest_in(copy.path()).ok().with_context(damaged)?;
        // The parser's own message could quote a secret.
        let document: serde_json::Value = serde_json::from_str(&text).ok().with_context(damaged)?;
        ensure!(
            document["formatVersion"] == FORMAT_VERSION,
            "{} is from a later release: upgrade",
            path.display()
        );
        Ok(Self {
            manifest: serde_json::from_value(document)
                .ok()
                .with_context(damaged)?,
            copy,
        })
    }

    /// Puts the graph at `path`, unless that has one with nodes, and says whether it did.
    pub fn restore_graph(&self, path: &Path) -> anyhow::Result<bool> {
        let is_new = !path.exists();
        seatgate::graph::Graph::open(path)?;
        if let Some(folder) = path.with_file_name(".").metadata().ok().filter(|_| is_new) {
            drop(std::os::unix::fs::lchown(path, Some(folder.uid()), None));
        }
        let mut live = open(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        if live.prepare("SELECT 1 FROM Nodes")?.exists([])? {
            return Ok(false);
        }
        // Overwritten, so that no secret stays behind in a free page.
        Connection::open(self.copy.path())?
            .execute_batch("PRAGMA secure_delete = ON; DROP TABLE SeatgateBackup")?;
        live.restore(MAIN_DB, self.copy.path(), None::<fn(_)>)?;
        Ok(true)
    }
}

fn manifest_in(path: &Path) -> anyhow::Result<String> {
    let db = open(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let text = db.query_row("SELECT manifest FROM SeatgateBackup", [], |row| row.get(0))?;
    ensure!(db.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))? == "ok");
    Ok(text)
}

fn open(path: &Path, flags: OpenFlags) -> rusqlite::Result<Connection> {
    let db = Connection::open_with_flags(Path::new(".").join(path), flags)?;
    db.busy_timeout(LONGEST_WAIT).map(|()| db)
}

/// A container may have no temporary folder that can be written.
fn scratch(state_folder: &Path) -> anyhow::Result<NamedTempFile> {
    let file = NamedTempFile::new().or_else(|_| NamedTempFile::new_in(state_folder.join(".")));
    file.context(
        "there is no room for a temporary file: set TMPDIR to a folder that this user can write",
    )
}
