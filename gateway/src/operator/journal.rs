//! Writes what operators have done into the audit trail, and reads it back.

use std::collections::{BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use seatgate::{AuditLog, Block, ConfigError};
use serde_json::{Map, Value};

use crate::assemble::audit::audit_file;
use crate::config::{Config, Context};
use crate::control::{self, Question};
use crate::trail;

/// How many events are queued before they are flushed. An audit log drops lines when its queue is full.
const BATCH: usize = 256;

/// One thing that an operator did, as a line of the audit trail has it.
pub struct Event {
    name: &'static str,
    details: Map<String, Value>,
}

/// Where a command's events go.
#[derive(Default)]
pub enum Journal {
    /// The configuration has no audit trail.
    #[default]
    Off,
    File(PathBuf),
    /// The trail is the stdout of the running gateway whose configuration has this identity.
    Gateway(String),
}

impl Event {
    /// Makes the event `name`, whose line also has the members of the JSON object `details`, and `operator`.
    pub fn new(name: &'static str, details: Value) -> Self {
        let mut details = match details {
            Value::Object(members) => members,
            _ => Map::new(),
        };
        details.insert("operator".into(), operator().into());
        Self { name, details }
    }
}

impl Journal {
    /// Returns the journal for the audit trail of `config`.
    pub fn of(config: &Config, cx: &Context) -> Self {
        match audit_file(config, cx) {
            Some(path) => Self::File(path),
            None if config.audit.is_some() => Self::Gateway(cx.identity()),
            None => Self::Off,
        }
    }

    /// Adds a line for each event. They have happened by now, so a failure is only a warning.
    pub async fn record(&self, mut events: Vec<Event>) {
        if let Self::Gateway(identity) = self {
            let sent = send_to_gateway(identity, &events).await;
            events.drain(..sent);
        }
        let log = match self {
            _ if events.is_empty() => return,
            Self::Off => return,
            Self::File(path) => open(path),
            Self::Gateway(_) => AuditLog::new(std::io::stderr()),
        };
        let log = match log {
            Ok(log) => log,
            Err(error) => {
                tracing::warn!(%error, "this is done, but is not in the audit trail");
                return;
            }
        };
        for batch in events.chunks(BATCH) {
            for event in batch {
                log.record(event.name, &event.details);
            }
            log.flush().await;
        }
        if log.lost() > 0 {
            tracing::warn!(
                lost = log.lost(),
                "this is done, but is not in the audit trail"
            );
        }
    }
}

/// Lists the configured audit file and its rotated files, oldest first.
pub fn files(config: &Config, cx: &Context) -> Vec<PathBuf> {
    match audit_file(config, cx) {
        Some(path) => trail::with_rotated(&path),
        None => Vec::new(),
    }
}

/// Returns the revision that the latest command in the trail left the seat registry at.
pub fn seat_revision(config: &Config, cx: &Context) -> Option<u64> {
    let mut latest = None;
    let read = trail::read(&files(config, cx), "\"revision\":", |line, _| {
        if line.operator.is_some() && line.revision.is_some() {
            latest = line.revision;
        }
        Ok(())
    });
    read.ok()?;
    latest
}

/// Returns the users whom the trail has as blocked, and who have no entry at all in `blocks`.
pub fn lost_blocks(config: &Config, cx: &Context, blocks: &[Block]) -> BTreeSet<String> {
    let mut users = BTreeSet::new();
    _ = trail::read(&files(config, cx), r#""event":"user-"#, |line, _| {
        match &*line.event {
            "user-block" => users.insert(line.caller.to_string()),
            "user-unblock" => users.remove(&*line.caller),
            _ => false,
        };
        Ok(())
    });
    for block in blocks {
        users.remove(&block.user);
    }
    users
}

/// Returns the ids of the grants that the trail has as revoked.
pub fn revoked_grants(config: &Config, cx: &Context) -> HashSet<String> {
    let mut ids = HashSet::new();
    _ = trail::read(&files(config, cx), r#""event":"revocation""#, |line, _| {
        if *line.event == *"revocation" {
            ids.insert(line.grant.to_string());
        }
        Ok(())
    });
    ids
}

/// Has the running gateway write `events`, and returns how many of them it took.
async fn send_to_gateway(identity: &str, events: &[Event]) -> usize {
    for (sent, event) in events.iter().enumerate() {
        let question = Question::Record(event.name.into(), event.details.clone());
        let answers = control::ask::<bool>(identity, &question).await;
        if !answers.is_ok_and(|answers| answers.contains(&true)) {
            return sent;
        }
    }
    events.len()
}

fn open(path: &Path) -> Result<AuditLog, ConfigError> {
    let is_new = !path.exists();
    let log = AuditLog::open(path);
    // If root creates the file, the gateway's user must still be able to open it.
    if is_new && let Ok(folder) = path.with_file_name(".").metadata() {
        _ = std::os::unix::fs::lchown(path, Some(folder.uid()), None);
    }
    log
}

/// Returns the name that the environment gives for whoever runs the command. It is not verified.
fn operator() -> String {
    for variable in ["SEATGATE_OPERATOR", "SUDO_USER", "USER"] {
        if let Ok(name) = std::env::var(variable) {
            return name;
        }
    }
    format!("uid {}", rustix::process::getuid().as_raw())
}
